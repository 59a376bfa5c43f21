"""Draw and tabulate finished runs: learning curves, interquartile means, performance profiles and the thesis's figures.

python plot.py --runs runs/grid --out figures --format pdf
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import matplotlib
import tyro
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).resolve().parent / "tools"))
from reports import comparison_figures, console, tables, trajectory_figures
from reports.estimates import Aggregate, aggregate_benchmarks
from reports.labels import Benchmark, Study, group_into_benchmarks, group_into_studies
from reports.runs import read_runs
from reports.style import RC_PARAMS

CACHE_FILE_NAME = ".curves-cache.json"


@dataclass
class Args:
    """Draw and tabulate every finished run under the given directories."""

    runs: tuple[Path, ...] = (Path("runs"),)  # directories to search, at any depth
    out: Path = Path("figures")  # output directory for the figures and tables
    format: Literal["png", "pdf", "svg"] = "png"  # file format of the figures
    metric: Literal["return", "normalized", "success"] = "return"  # metric of the figures and of results.tex
    columns: int | None = None  # panels per row (default: 2, or 4 for more than six panels)


def get_percent_metric(metric: str) -> str:
    """Returns have no common scale, so the heatmap and the aggregates use the normalized score instead."""
    return "normalized" if metric == "return" else metric


def has_scores(benchmark: Benchmark, metric: str) -> bool:
    return any(math.isfinite(run.get_score(metric)) for runs in benchmark.values() for run in runs)


def draw_figures(
    args: Args, studies: dict[str, Study], benchmarks: dict[str, Benchmark], aggregate: Aggregate | None
) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with its file stem."""
    yield "learning-curves", comparison_figures.draw_learning_curves(benchmarks, args.metric, args.columns)
    if aggregate:
        yield "iqm", comparison_figures.draw_iqms(aggregate)
        yield "performance-profiles", comparison_figures.draw_performance_profiles(aggregate)
    env_ids = {runs[0].configuration.env_id for benchmark in benchmarks.values() for runs in benchmark.values()}
    for env_id in sorted(env_ids):
        study, stem = studies[env_id], re.sub(r"[^\w.-]", "-", env_id)
        yield f"{stem}-curves", trajectory_figures.draw_curves_by_count(env_id, study, args.metric, args.columns)
        yield f"{stem}-returns", trajectory_figures.draw_scores_by_count(env_id, study, args.metric, args.columns)
        yield f"{stem}-heatmap", trajectory_figures.draw_heatmap(env_id, study, get_percent_metric(args.metric))


def write_report(args: Args) -> None:
    console.check_column_count(args.columns)
    runs, exclusions = read_runs(args.runs, cache_path=args.out / CACHE_FILE_NAME)
    console.report_exclusions(exclusions)
    console.check_runs(runs, args.runs)
    console.check_metric(runs, args.metric)
    studies = group_into_studies(runs)
    benchmarks = {name: group for name, group in group_into_benchmarks(runs).items() if has_scores(group, args.metric)}
    aggregate = aggregate_benchmarks(benchmarks, get_percent_metric(args.metric))

    args.out.mkdir(parents=True, exist_ok=True)
    report = tables.format_markdown_report(studies, aggregate, exclusions)
    (args.out / "results.md").write_text(report, encoding="utf-8")
    (args.out / "results.tex").write_text(tables.format_latex_table(benchmarks, args.metric, aggregate), "utf-8")
    tables.write_csv(args.out / "results.csv", tables.get_result_rows(studies))
    tables.write_csv(args.out / "curves.csv", tables.get_curve_rows(studies))
    if aggregate:
        tables.write_csv(args.out / "iqm.csv", tables.get_aggregate_rows(aggregate))
    with matplotlib.rc_context(RC_PARAMS):
        for stem, figure in draw_figures(args, studies, benchmarks, aggregate):
            figure.savefig(args.out / f"{stem}.{args.format}")
    console.print_text(f"{report}\nFigures and tables: {args.out}", sys.stdout)


def main() -> None:
    try:
        write_report(tyro.cli(Args))
    except OSError as error:
        sys.exit(f"Cannot write the figures and tables: {error}. Choose another --out.")


if __name__ == "__main__":
    main()
