"""Figures with all methods on the same axes: learning curves, interquartile means and performance profiles."""

from __future__ import annotations

import functools

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import style
from .estimates import Aggregate, align_curves, bootstrap_strata, compute_profile, estimate_mean, get_scores
from .labels import Benchmark, Method, list_methods
from .runs import METRIC_LABELS

MAX_MARKERS_PER_LINE = 10
THRESHOLD_COUNT = 200


def get_curve_style(method: Method) -> dict:
    """BC takes no environment steps, so its final score is a horizontal line without markers."""
    return style.get_line_style(method) | ({"marker": ""} if method.algo == "bc" else {})


def draw_benchmark_curves(axes: Axes, benchmark: Benchmark, metric: str) -> None:
    plotted_values: list[float] = []
    for method, runs in benchmark.items():
        color = style.get_color(method)
        if method.algo == "bc":
            steps, values = np.array([0, 1]), np.tile(get_scores(runs, metric)[:, None], 2)
            transform = axes.get_yaxis_transform()
        else:
            steps, values = align_curves(runs, metric)
            transform = axes.transData
        mean = estimate_mean(values)
        marker_interval = max(1, len(steps) // MAX_MARKERS_PER_LINE)
        axes.plot(steps, mean.value, transform=transform, markevery=marker_interval, **get_curve_style(method))
        style.draw_band(axes, steps, mean.low, mean.high, color, transform=transform)
        plotted_values += filter(np.isfinite, [*values.flat, *get_scores(runs, metric)])
    if (expert_score := runs[0].get_expert_score(metric)) is not None:
        axes.axhline(expert_score, **style.EXPERT_STYLE)
        plotted_values.append(expert_score)
    # With few seeds a band can be far wider than the data, so the seeds' own values set the limits.
    margin = 0.06 * np.ptp(plotted_values) or 1
    axes.set_ylim(min(plotted_values) - margin, max(plotted_values) + margin)
    style.format_step_axis(axes)
    if all(method.algo == "bc" for method in benchmark):
        axes.set_xticks([])


def draw_learning_curves(benchmarks: dict[str, Benchmark], metric: str, column_count: int | None) -> Figure:
    figure, panels = style.create_panels(list(benchmarks), column_count)
    for axes, benchmark in zip(panels, benchmarks.values(), strict=True):
        draw_benchmark_curves(axes, benchmark, metric)
    methods = list_methods(benchmarks.values())
    handles: dict[str, Artist] = {method.label: Line2D([], [], **get_curve_style(method)) for method in methods}
    examples = [runs[0] for benchmark in benchmarks.values() for runs in benchmark.values()]
    if any(run.get_expert_score(metric) is not None for run in examples):
        handles["Expert"] = Line2D([], [], **style.EXPERT_STYLE)
    figure.supxlabel("Environment steps")
    figure.supylabel(METRIC_LABELS[metric])
    style.add_legend(figure, handles, style.ABOVE)
    return figure


def describe_benchmarks(aggregate: Aggregate) -> str:
    names = aggregate.benchmark_names
    return style.wrap_label(names[0], 40) if len(names) == 1 else f"{len(names)} benchmarks"


def draw_iqms(aggregate: Aggregate) -> Figure:
    labels = [style.wrap_label(method.label) for method in aggregate.iqms]
    row_height = 0.05 + style.LINE_HEIGHT * style.count_lines(labels)
    figure = Figure(figsize=(style.COLUMN_WIDTH, 0.55 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    for row, (method, iqm) in enumerate(aggregate.iqms.items()):
        color = style.get_color(method)
        axes.plot([iqm.low, iqm.high], [row, row], color=color, linewidth=5, alpha=0.4, solid_capstyle="butt")
        axes.plot(iqm.value, row, markersize=4, **style.get_marker_style(method))
    if aggregate.metric == "normalized":
        axes.axvline(100, **style.EXPERT_STYLE)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(METRIC_LABELS[aggregate.metric])
    axes.grid()
    figure.suptitle(f"Interquartile mean on {describe_benchmarks(aggregate)}")
    return figure


def draw_performance_profiles(aggregate: Aggregate) -> Figure:
    figure, (axes,) = style.create_panels([f"Performance profiles on {describe_benchmarks(aggregate)}"], 1)
    highest_score = max(stratum.max() for strata in aggregate.scores.values() for stratum in strata)
    thresholds = np.linspace(0, max(100, highest_score), THRESHOLD_COUNT)
    handles: dict[str, Artist] = {}
    for index, (method, strata) in enumerate(aggregate.scores.items()):
        profile = bootstrap_strata(strata, functools.partial(compute_profile, thresholds=thresholds))
        marker_interval = THRESHOLD_COUNT // 5
        marker_offset = marker_interval * index // len(aggregate.scores)  # Coinciding profiles stay visible.
        line_style: dict = style.get_line_style(method) | {"markevery": (marker_offset, marker_interval)}
        (handles[method.label],) = axes.plot(thresholds, profile.value, drawstyle="steps-post", **line_style)
        style.draw_band(axes, thresholds, profile.low, profile.high, style.get_color(method), step="post")
    axes.set(xlim=(0, 1.02 * thresholds[-1]), ylim=(-0.03, 1.03))
    axes.set(xlabel=f"Threshold τ: {METRIC_LABELS[aggregate.metric]}", ylabel="Fraction of runs above τ")
    style.add_legend(figure, handles, style.BELOW)
    return figure
