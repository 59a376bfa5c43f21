"""Format results as CSV, Markdown and LaTeX. Every label is escaped, because users choose them."""

from __future__ import annotations

import csv
import math
import re
from pathlib import Path
from typing import Any

from .estimates import (
    Aggregate,
    Estimate,
    align_curves,
    describe_critical_zone,
    estimate_mean,
    get_scores,
    summarize_runs,
)
from .labels import Benchmark, Study, list_methods
from .runs import METRIC_LABELS, Run

FORMULA_PREFIXES = ("=", "+", "-", "@")
LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, [ and * would be arguments of the preceding \\.
    "*": "{*}",
}


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]$&~#])", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def format_csv_cell(value: Any) -> str:
    if isinstance(value, str):
        text = " ".join(value.split())
        return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text  # A spreadsheet would evaluate it.
    return "" if math.isnan(value) else f"{value:.10g}"


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows(map(format_csv_cell, row.values()) for row in rows)


def list_cells(studies: dict[str, Study]) -> list[tuple[dict[str, Any], list[Run]]]:
    """Return the key columns and the runs of every series and trajectory count."""
    return [
        ({"env_id": env_id, "series": label, "n_traj": count}, runs)
        for env_id, study in studies.items()
        for label, series in study.items()
        for count, runs in series.runs_by_count.items()
    ]


def get_result_rows(studies: dict[str, Study]) -> list[dict[str, Any]]:
    return [key | summarize_runs(runs) for key, runs in list_cells(studies)]


def get_curve_rows(studies: dict[str, Study]) -> list[dict[str, Any]]:
    rows = []
    for key, runs in list_cells(studies):
        for metric in METRIC_LABELS:
            steps, values = align_curves(runs, metric)
            for step, mean, low, high in zip(steps, *estimate_mean(values), strict=True):
                point = {"metric": metric, "step": step, "seeds": len(runs)}
                rows.append(key | point | {"mean": mean, "ci95_low": low, "ci95_high": high})
    return rows


def get_aggregate_rows(aggregate: Aggregate) -> list[dict[str, Any]]:
    shared_columns = {"metric": aggregate.metric, "benchmarks": len(aggregate.benchmark_names)}
    return [
        {"method": method.label} | shared_columns | {"iqm": iqm.value, "ci95_low": iqm.low, "ci95_high": iqm.high}
        for method, iqm in aggregate.iqms.items()
    ]


def format_number(value: float, decimals: int = 0) -> str:
    return "-" if math.isnan(value) else f"{value:z,.{decimals}f}"


def format_interval(low: float, high: float, decimals: int = 0) -> str:
    return "-" if math.isnan(low) else f"{format_number(low, decimals)} to {format_number(high, decimals)}"


def format_markdown_table(rows: list[list[str]]) -> str:
    """The first row is the header. The cells must already be escaped."""
    header, *body = rows
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *body])


def format_result_row(row: dict[str, Any], shows_success: bool) -> dict[str, str]:
    steps = format_number(row["steps_to_expert"])
    if 0 < row["seeds_at_expert"] < row["seeds"]:
        steps = f"{row['seeds_at_expert']} of {row['seeds']} seeds"
    cells = {
        "Series": escape_markdown(row["series"]),
        "Trajectories": str(row["n_traj"]),
        "Return": format_number(row["return_mean"], 1),
        "Std": format_number(row["return_std"], 1),
        "CV": format_number(row["cv"], 3),
        "% of expert": format_number(row["percent_of_expert"], 1),
        "95% interval": format_interval(row["ci95_low"], row["ci95_high"]),
        "Seeds": str(row["seeds"]),
        "Steps to expert": steps,
        "Seconds": format_number(row["seconds"]),
        "Eval episodes": str(row["eval_episodes"]),
    }
    if shows_success:
        cells[METRIC_LABELS["success"]] = format_number(100 * row["success_rate"], 1)
    return cells


def format_study_section(env_id: str, study: Study) -> list[str]:
    rows = get_result_rows({env_id: study})
    shows_success = not all(math.isnan(row["success_rate"]) for row in rows)
    cells = [format_result_row(row, shows_success) for row in rows]
    table = format_markdown_table([list(cells[0]), *(list(row.values()) for row in cells)])
    blocks = [f"## {escape_markdown(env_id)}", table]
    verdicts = []
    for label, series in study.items():
        returns_by_count = {count: get_scores(runs, "return") for count, runs in series.runs_by_count.items()}
        verdicts.append(f"- {escape_markdown(label)}: {describe_critical_zone(returns_by_count)}.")
    if any(len(series.runs_by_count) > 1 for series in study.values()):
        blocks += ["Is any trajectory count worse than both of its neighbors?", "\n".join(verdicts)]
    return blocks


def format_aggregate_section(aggregate: Aggregate | None) -> list[str]:
    heading = "## Across environments"
    if aggregate is None:
        return [heading, "No interquartile mean: no benchmark has a score for every method. Select runs with `--runs`."]
    rows = [["Method", f"IQM of {METRIC_LABELS[aggregate.metric]}", "95% interval"]]
    for method, iqm in aggregate.iqms.items():
        rows.append([escape_markdown(method.label), format_number(iqm.value, 1), format_interval(iqm.low, iqm.high, 1)])
    names = "; ".join(map(escape_markdown, aggregate.benchmark_names))
    return [heading, format_markdown_table(rows), f"Over the benchmarks with a score for every method: {names}."]


def format_markdown_report(studies: dict[str, Study], aggregate: Aggregate | None, exclusions: list[str]) -> str:
    blocks = [block for env_id, study in studies.items() for block in format_study_section(env_id, study)]
    blocks += format_aggregate_section(aggregate)
    if exclusions:
        blocks += ["## Left out", "\n".join(f"- {escape_markdown(line)}" for line in exclusions)]
    return "\n\n".join(blocks) + "\n"


def format_latex_mean(runs: list[Run], metric: str) -> str:
    if not runs:
        return ""
    mean = estimate_mean(get_scores(runs, metric))
    if math.isnan(mean.value):
        return "--"
    magnitude = abs(mean.value)
    decimals = 0 if magnitude >= 1000 else 2 if metric == "return" and magnitude < 10 else 1
    margin = "" if math.isnan(mean.high) else rf" \pm {mean.high - mean.value:.{decimals}f}"
    return f"${mean.value:z.{decimals}f}{margin}$"


def format_latex_iqm(iqm: Estimate) -> str:
    interval = "" if math.isnan(iqm.low) else rf" \; [{iqm.low:z.1f}, {iqm.high:z.1f}]"
    return f"${iqm.value:z.1f}{interval}$"


def format_latex_table(benchmarks: dict[str, Benchmark], metric: str, aggregate: Aggregate | None) -> str:
    """Return a booktabs tabular of methods and benchmarks, with the longer of the two lists as its rows."""
    methods = list_methods(benchmarks.values())
    rows = [[escape_latex(text) for text in [METRIC_LABELS[metric], *(method.label for method in methods)]]]
    for name, benchmark in benchmarks.items():
        rows.append([escape_latex(name), *(format_latex_mean(benchmark.get(method, []), metric) for method in methods)])
    if aggregate and len(aggregate.benchmark_names) > 1:
        notes = [] if aggregate.metric == metric else [METRIC_LABELS[aggregate.metric]]
        if len(aggregate.benchmark_names) < len(benchmarks):
            notes.append(f"{len(aggregate.benchmark_names)} of {len(benchmarks)} benchmarks")
        rows.append([escape_latex(", ".join(["IQM", *notes])), *map(format_latex_iqm, aggregate.iqms.values())])
    if len(methods) >= len(benchmarks):
        rows = [list(column) for column in zip(*rows, strict=True)]
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        r"% Needs \usepackage{booktabs}. 95% intervals: Student's t for the means, bootstrap for the IQM.",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
