"""Compare methods across environments: one figure and one table that show every seed's % of expert.

python tools/overview.py --runs runs --out figures/overview.png
"""

from __future__ import annotations

import csv
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import matplotlib
import tyro

sys.path.append(str(Path(__file__).resolve().parent))
from reports import console
from reports.estimates import get_scores
from reports.labels import Benchmark, group_into_benchmarks, list_methods
from reports.overview_figure import Published, draw_overview
from reports.runs import read_runs
from reports.style import RC_PARAMS
from reports.tables import escape_markdown, format_markdown_table


@dataclass
class Args:
    """Draw every finished run, with a panel per benchmark, and print the same scores as a Markdown table."""

    runs: tuple[Path, ...] = (Path("runs"),)  # directories to search, at any depth
    out: Path = Path("figures/overview.png")  # output file; its suffix selects PNG, PDF or SVG
    published: Path | None = None  # CSV file of scores to show beside the runs, with columns task, method and percent
    metric: Literal["normalized", "success"] = "normalized"  # % of expert, or the success rate
    columns: int | None = None  # panels per row (default: up to 5)


def read_published(path: Path, benchmarks: dict[str, Benchmark]) -> Published:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            published = {(row["task"], row["method"]): float(row["percent"]) for row in csv.DictReader(file)}
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"{path} must be a CSV file with the columns task, method and percent: {error!r:.100}.")
    for name, label in published:
        if label not in [method.label for method in benchmarks.get(name, {})]:
            sys.exit(f"{path} names {label} on {name}, which has no run. Use the names printed without --published.")
    return published


def format_table(benchmarks: dict[str, Benchmark], metric: str, published: Published) -> str:
    methods = list_methods(benchmarks.values())
    rows = [["Environment", *(escape_markdown(method.label) for method in methods)]]
    for name, benchmark in benchmarks.items():
        row = [escape_markdown(name)]
        for method in methods:
            scores = get_scores(benchmark.get(method, []), metric)
            cell = " · ".join("-" if math.isnan(score) else str(round(score)) for score in scores)
            row.append(f"{cell} ({published[name, method.label]:.0f})" if (name, method.label) in published else cell)
        rows.append(row)
    return format_markdown_table(rows)


def write_overview(args: Args) -> None:
    console.check_column_count(args.columns)
    runs, exclusions = read_runs(args.runs, needs_curves=False)
    console.report_exclusions(exclusions)
    console.check_runs(runs, args.runs)
    console.check_metric(runs, args.metric)
    benchmarks = group_into_benchmarks(runs)
    published = read_published(args.published, benchmarks) if args.published else {}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(RC_PARAMS):
        draw_overview(benchmarks, args.metric, published, args.columns).savefig(args.out)
    console.print_text(format_table(benchmarks, args.metric, published), sys.stdout)


def main() -> None:
    try:
        write_overview(tyro.cli(Args))
    except (OSError, ValueError) as error:  # Matplotlib raises ValueError for an unknown file suffix.
        sys.exit(f"Cannot draw the overview: {error}.")


if __name__ == "__main__":
    main()
