"""plot.py's files and figures, on runs with chosen results."""

import csv
import os
import sys

import numpy as np
import pytest
from commands import assert_rejected, call_main
from matplotlib.figure import Figure
from synthetic_runs import write_run, write_runs

T_QUANTILE = 12.7062047  # Student's t at 97.5%, for two samples
GAIL = {"algo": "gail"}


@pytest.fixture
def figures(monkeypatch):
    """Collect the figures by file stem instead of rendering them."""
    collected = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: collected.update({path.stem: figure}))
    return collected


def run_plot(directory, *flags):
    call_main("plot", "--runs", directory, "--out", directory / "out", *flags)
    return directory / "out"


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def get_legend_colors(figure):
    (legend,) = figure.legends
    return {text.get_text(): line.get_color() for text, line in zip(legend.texts, legend.legend_handles, strict=True)}


def test_tables_and_learning_curves_match_hand_computed_values(tmp_path, figures):
    write_runs(
        tmp_path,
        {"return_mean": 200.0},
        GAIL | {"return_mean": 420.0, "curve": {500: 100, 1000: 490}},
        GAIL | {"return_mean": 500.0, "curve": {500: 120, 1000: 500}},
    )
    output_dir = run_plot(tmp_path)
    bc_row, gail_row = read_csv(output_dir / "results.csv")
    assert (bc_row["series"], bc_row["ci95_low"], bc_row["success_rate"]) == ("BC", "", "")
    expected = {"return_mean": 460, "return_std": 50, "cv": 50 / 460, "percent_of_expert": 90, "steps_to_expert": 1000}
    expected |= {"seeds": 2, "ci95_low": 460 - 40 * T_QUANTILE, "eval_episodes": 20}
    assert {key: float(gail_row[key]) for key in expected} == pytest.approx(expected)
    markdown = (output_dir / "results.md").read_text(encoding="utf-8")
    assert "| GAIL | 2 | 460.0 | 50.0 | 0.109 | 90.0 | -48 to 968 | 2 | 1,000 | 0 | 20 |" in markdown
    assert "BC & $200.0$ \\\\\nGAIL & $460.0 \\pm 508.2$ \\\\\n" in (output_dir / "results.tex").read_text()
    points = {(row["series"], row["metric"], row["step"]): row for row in read_csv(output_dir / "curves.csv")}
    assert float(points["GAIL", "return", "500"]["ci95_high"]) == pytest.approx(110 + 10 * T_QUANTILE)
    assert points["GAIL", "normalized", "1000"]["mean"] == "98.75"
    assert [(row["method"], row["iqm"]) for row in read_csv(output_dir / "iqm.csv")] == [("BC", "25"), ("GAIL", "90")]

    (axes,) = figures["learning-curves"].axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[200, 200], [110, 495], [500, 500]]  # BC, GAIL, expert
    band = axes.collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(495 + 5 * T_QUANTILE)
    assert [text.get_text() for text in figures["CartPole-v1-heatmap"].axes[0].texts] == ["25.0", "90.0"]


def test_color_depends_on_the_algorithm_and_style_on_the_variant(tmp_path, figures):
    resets = GAIL | {"args": {"expert_reset_fraction": 0.7}}
    write_runs(tmp_path / "all", {}, GAIL, resets, {"algo": "sqil"})
    run_plot(tmp_path / "all")
    colors = get_legend_colors(figures["learning-curves"])
    assert colors["GAIL"] == colors["GAIL + expert resets"] and len(set(colors.values())) == 4
    _, plain_line, resets_line, *_ = figures["learning-curves"].axes[0].lines
    assert plain_line.get_linestyle() != resets_line.get_linestyle()
    assert plain_line.get_marker() != resets_line.get_marker()

    write_runs(tmp_path / "one", {"algo": "sqil"})
    run_plot(tmp_path / "one")
    for stem in ("learning-curves", "iqm", "performance-profiles", "CartPole-v1-returns"):
        assert figures[stem].axes[0].lines[0].get_color() == colors["SQIL"], stem


def test_success_rate_is_tabulated_and_drawn_where_it_exists(tmp_path, figures):
    maze = GAIL | {"env_id": "Maze-v0", "success_rate": 0.85, "success_curve": {500: 0.25, 1000: 0.75}}
    write_runs(tmp_path, maze, GAIL)
    output_dir = run_plot(tmp_path, "--metric", "success")
    assert [row["success_rate"] for row in read_csv(output_dir / "results.csv")] == ["", "0.85"]
    assert "| 20 | 85.0 |" in (output_dir / "results.md").read_text(encoding="utf-8")
    assert "GAIL & $85.0$ \\\\" in (output_dir / "results.tex").read_text()
    (axes,) = figures["learning-curves"].axes
    assert axes.get_title() == "Maze-v0"
    assert [list(line.get_ydata()) for line in axes.lines] == [[25, 75]]


def test_runs_without_a_percentage_are_drawn_by_return(tmp_path, figures):
    write_runs(tmp_path, GAIL | {"expert_return": None, "percent_of_expert": None, "curve": {1: np.nan, 1000: 7}})
    output_dir = run_plot(tmp_path)
    assert [list(line.get_ydata()) for line in figures["learning-curves"].axes[0].lines] == [[7]]
    assert [text.get_text() for text in figures["CartPole-v1-heatmap"].axes[0].texts] == ["-"]
    assert "iqm" not in figures and "No interquartile mean" in (output_dir / "results.md").read_text(encoding="utf-8")


def test_critical_zone_is_reported(tmp_path, figures):
    returns = {5: (400, 401), 20: (100, 101), 50: (400, 402)}
    write_runs(tmp_path, *({"n_traj": n, "return_mean": value} for n in returns for value in returns[n]))
    assert "- BC: a dip at 20 trajectories" in (run_plot(tmp_path) / "results.md").read_text(encoding="utf-8")
    assert list(figures["CartPole-v1-returns"].axes[0].lines[0].get_ydata()) == [400.5, 100.5, 401]


def test_labels_stay_text_in_every_format(tmp_path):
    label = r"=a|$\b{$&_%"
    write_runs(tmp_path, GAIL | {"exp_name": label}, GAIL | {"exp_name": "_x"}, GAIL | {"exp_name": "[y]"})
    output_dir = run_plot(tmp_path, "--format", "svg")
    for name, column in (("results", "series"), ("curves", "series"), ("iqm", "method")):
        assert read_csv(output_dir / f"{name}.csv")[0][column] == f"'{label}"
    assert r"| =a\|\$\\b{\$\&\_% |" in (output_dir / "results.md").read_text(encoding="utf-8")
    latex = (output_dir / "results.tex").read_text()
    assert r"=a\textbar{}\$\textbackslash{}b\{\$\&\_\% & " in latex and "\n{[}y] & " in latex
    stems = ["learning-curves", "iqm", "performance-profiles"]
    for stem in [*stems, "CartPole-v1-curves", "CartPole-v1-returns", "CartPole-v1-heatmap"]:
        svg = (output_dir / f"{stem}.svg").read_text(encoding="utf-8")
        assert f"<!-- {label.replace('&', '&amp;')} -->" in svg and "<!-- _x -->" in svg, stem


def test_several_run_directories_are_combined(tmp_path, figures):
    write_runs(tmp_path, {}, {}, GAIL)
    call_main("plot", "--runs", tmp_path / "0", tmp_path / "1", "--out", tmp_path / "out")
    assert [(row["series"], row["seeds"]) for row in read_csv(tmp_path / "out/results.csv")] == [("BC", "2")]


def test_a_closed_pipe_is_not_an_error(tmp_path, figures, monkeypatch):
    write_runs(tmp_path, {}, {"algo": "sac_expert"})
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as stdout, open(os.dup(write_descriptor), "w") as stderr:
        monkeypatch.setattr(sys, "stdout", stdout)
        monkeypatch.setattr(sys, "stderr", stderr)
        run_plot(tmp_path)
    assert len(figures) == 6


def test_invalid_input_is_rejected(tmp_path):
    assert "no finished" in assert_rejected(run_plot, tmp_path)
    write_run(tmp_path)
    assert "success_rate" in assert_rejected(run_plot, tmp_path, "--metric", "success")
    assert "--columns" in assert_rejected(run_plot, tmp_path, "--columns", "0")
    assert "--out" in assert_rejected(call_main, "plot", "--runs", tmp_path, "--out", tmp_path / "result.json")
