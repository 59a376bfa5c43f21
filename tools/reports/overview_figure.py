"""The overview: a panel per benchmark, a bar per method and a marker per seed."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from . import style
from .estimates import get_scores
from .labels import Benchmark, Method, list_methods
from .runs import METRIC_LABELS

PANEL_WIDTH = 1.12  # inches
MAX_DEFAULT_COLUMNS = 5
PUBLISHED_STYLE: dict = {"color": "black", "marker": "x", "markersize": 4, "markeredgewidth": 0.9, "linestyle": ""}

Published = dict[tuple[str, str], float]  # Scores from other sources, by benchmark name and method label.


def draw_bar(axes: Axes, row: int, method: Method, scores: np.ndarray) -> None:
    color = style.get_color(method)
    if method.variant_index:
        axes.barh(row, scores.mean(), 0.72, facecolor=to_rgba(color, 0.12), edgecolor=color, linewidth=0.5)
    else:
        axes.barh(row, scores.mean(), 0.78, facecolor=to_rgba(color, 0.45))
    offsets = np.linspace(-0.2, 0.2, len(scores)) if len(scores) > 1 else np.zeros(1)  # Equal scores stay visible.
    axes.plot(scores, row + offsets, linestyle="", markersize=2.3, **style.get_marker_style(method))


def draw_panel(
    axes: Axes, name: str, benchmark: Benchmark, methods: list[Method], metric: str, published: Published
) -> None:
    for row, method in enumerate(methods):
        scores = get_scores(benchmark.get(method, []), metric)
        if np.isfinite(scores).any():
            draw_bar(axes, row, method, scores)
        else:
            text = "no score" if len(scores) else "not run"
            axes.annotate(text, (0, row), (3, 0), textcoords="offset points", va="center", color="0.55", size=5.5)
        if (name, method.label) in published:
            axes.plot(published[name, method.label], row, **PUBLISHED_STYLE)
    if metric == "normalized":
        axes.axvline(100, zorder=1.5, **style.EXPERT_STYLE)
    # All panels have the same limits, unless one has scores outside them.
    lowest_score, highest_score = axes.dataLim.intervalx
    axes.set_xlim(min(-4, lowest_score - 4), max(120 if metric == "normalized" else 104, highest_score + 4))
    axes.set_ylim(len(methods) - 0.4, -0.6)
    axes.locator_params("x", nbins=3, steps=[1, 2, 5, 10])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def draw_overview(
    benchmarks: dict[str, Benchmark], metric: str, published: Published, column_count: int | None
) -> Figure:
    row_count = math.ceil(len(benchmarks) / (column_count or MAX_DEFAULT_COLUMNS))
    column_count = min(len(benchmarks), column_count or math.ceil(len(benchmarks) / row_count))
    names = sorted(benchmarks, key=lambda name: -len(benchmarks[name]))  # Rows of similar panels have fewer gaps.
    panel_rows = [names[start : start + column_count] for start in range(0, len(names), column_count)]
    methods_by_row = [list_methods(benchmarks[name] for name in row) for row in panel_rows]
    labels = {method: style.wrap_label(method.label) for method in list_methods(benchmarks.values())}
    titles = {name: style.wrap_title(name, 20) for name in names}

    bar_count = sum(map(len, methods_by_row))
    height = style.LINE_HEIGHT * bar_count * style.count_lines(labels.values())
    height += 0.25 + row_count * (0.25 + style.LINE_HEIGHT * style.count_lines(titles.values()))
    width = max(style.COLUMN_WIDTH, style.get_text_width(labels.values()) + PANEL_WIDTH * column_count)
    figure = Figure(figsize=(width, height), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count, height_ratios=list(map(len, methods_by_row)))
    for row, (row_names, methods) in enumerate(zip(panel_rows, methods_by_row, strict=True)):
        for column, name in enumerate(row_names):
            axes = figure.add_subplot(grid[row, column], title=titles[name])
            draw_panel(axes, name, benchmarks[name], methods, metric, published)
            tick_labels = [labels[method] for method in methods if column == 0]
            axes.set_yticks(range(len(tick_labels)), tick_labels)

    handles: dict[str, Artist] = {"Mean": Patch(facecolor="0.75")}
    handles["One seed"] = Line2D([], [], color="0.35", marker="o", markersize=2.3, linestyle="")
    if metric == "normalized":
        handles["Expert"] = Line2D([], [], **style.EXPERT_STYLE)
    if published:
        handles["Published"] = Line2D([], [], **PUBLISHED_STYLE)
    figure.supxlabel(METRIC_LABELS[metric])
    style.add_legend(figure, handles, style.ABOVE)
    return figure
