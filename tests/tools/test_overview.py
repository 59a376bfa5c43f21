"""tools/overview.py shows every seed, and never merges runs of different configurations."""

import pytest
from commands import assert_rejected, call_main
from matplotlib.figure import Figure
from synthetic_runs import write_run


@pytest.fixture
def flags(tmp_path):
    write_run(tmp_path / "runs/a", seed=2, return_mean=100.0)
    write_run(tmp_path / "runs/b", seed=1, args={"n_evals": 50})
    write_run(tmp_path / "runs/c", algo="gaifo", started_from="bco", return_mean=500.0)
    write_run(tmp_path / "runs/d", env_id="Own|$\\x$-v0", percent_of_expert=None)
    return ["--runs", tmp_path / "runs", "--out", tmp_path / "out/overview.png"]


@pytest.fixture
def figures(monkeypatch):
    collected = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: collected.append(figure))
    return collected


def read_table(capsys):
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in capsys.readouterr().out.splitlines()]


def test_table_lists_every_seed_and_the_published_score(flags, tmp_path, capsys):
    (tmp_path / "paper.csv").write_text("task,method,percent\nCartPole-v1,BC,61\n", encoding="utf-8-sig")
    call_main("overview", *flags, "--published", tmp_path / "paper.csv")
    header, _, cartpole_row, own_row = read_table(capsys)
    assert header == ["Environment", "BC", "GAIfO after BCO"]
    assert cartpole_row == ["CartPole-v1", "80 · 0 (61)", "100"]
    assert own_row == [r"Own\|\$\\x\$-v0", "-", ""]
    assert (tmp_path / "out/overview.png").read_bytes().startswith(b"\x89PNG")


def test_figure_shows_every_seed_and_marks_missing_cells(flags, figures, tmp_path):
    write_run(tmp_path / "runs/e", seed=3, return_mean=-700.0)
    call_main("overview", *flags)
    cartpole_axes, own_axes = figures[0].axes
    assert [list(line.get_xdata()) for line in cartpole_axes.lines] == [[80, 0, -200], [100], [100, 100]]
    assert [bar.get_width() for bar in cartpole_axes.patches] == [-40, 100]
    assert cartpole_axes.get_xlim()[0] < -200
    assert [text.get_text() for text in own_axes.texts] == ["no score", "not run"]


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"demos_digest": "0" * 16}, "CartPole-v1, bundled 000000"),
        ({"demos_digest": "0" * 16, "expert_return": 501.0}, "CartPole-v1, expert return 501"),
        ({"n_traj": 5}, "CartPole-v1, 5 episodes"),
        ({"args": {"env_kwargs": ["gear=2"]}}, "CartPole-v1, gear=2"),
        ({"args": {"lr": 1}}, "BC (lr=1)"),
        ({"args": {"expert_reset_fraction": 0.7}}, "BC + expert resets"),
        ({"code": "edited"}, "BC (code edited)"),
        ({"eval_episodes": 50}, r"BC (eval\_episodes=50)"),
    ],
)
def test_different_configurations_get_their_own_cell(overrides, name, flags, figures, tmp_path, capsys):
    write_run(tmp_path / "runs/e", seed=3, return_mean=300.0, **overrides)
    call_main("overview", *flags)
    assert {"80 · 0", "50", name} <= {cell for row in read_table(capsys) for cell in row}


@pytest.mark.parametrize(
    ("text", "cause"), [("task;method;percent\na;b;1\n", "columns"), ("task,method,percent\nAnt,BC,1\n", "BC on Ant")]
)
def test_invalid_published_scores_are_rejected(text, cause, flags, tmp_path):
    (tmp_path / "paper.csv").write_text(text)
    assert cause in assert_rejected(call_main, "overview", *flags, "--published", tmp_path / "paper.csv")
