"""The thesis's figures, which show the effect of the trajectory count on one environment."""

from __future__ import annotations

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import style
from .estimates import align_curves, estimate_mean, get_scores
from .labels import Series, Study
from .runs import METRIC_LABELS


def list_trajectory_counts(study: Study) -> list[int]:
    return sorted({count for series in study.values() for count in series.runs_by_count})


def get_count_style(color: str, count: int, counts: list[int]) -> dict:
    """More trajectories get a darker shade of the algorithm's color, and each count has its own marker."""
    index = counts.index(count)
    darkness = np.linspace(-0.55, 0.55, len(counts))[index] if len(counts) > 1 else 0
    target = 0 if darkness > 0 else 1
    shade = (1 - abs(darkness)) * np.array(to_rgb(color)) + abs(darkness) * target
    return {"color": shade, "marker": style.MARKERS[index % len(style.MARKERS)], "markersize": 2.2, "linewidth": 0.8}


def draw_expert_line(axes: Axes, series: Series, metric: str) -> dict[str, Artist]:
    """Return the line's legend entry, or none if the expert has no score."""
    first_run = next(iter(series.runs_by_count.values()))[0]
    expert_score = first_run.get_expert_score(metric)
    return {} if expert_score is None else {"Expert": axes.axhline(expert_score, **style.EXPERT_STYLE)}


def draw_curves_by_count(env_id: str, study: Study, metric: str, column_count: int | None) -> Figure:
    figure, panels = style.create_panels(list(study), column_count, shares_y=True)
    counts = list_trajectory_counts(study)
    handles: dict[str, Artist] = {str(n): Line2D([], [], **get_count_style("0.45", n, counts)) for n in counts}
    for axes, series in zip(panels, study.values(), strict=True):
        for count, runs in series.runs_by_count.items():
            steps, values = align_curves(runs, metric)
            count_style = get_count_style(style.get_color(series.method), count, counts)
            axes.plot(steps, values.mean(0), **count_style)
            style.draw_band(axes, steps, values.min(0), values.max(0), count_style["color"])
        handles |= draw_expert_line(axes, series, metric)
        axes.set_xlabel("Demonstration samples" if series.method.algo == "bc" else "Environment steps")
        style.format_step_axis(axes)
    figure.suptitle(style.wrap_label(f"{env_id}: mean and range across seeds", 54))
    figure.supylabel(METRIC_LABELS[metric])
    style.add_legend(figure, handles, style.BELOW, title="Trajectories")
    return figure


def draw_scores_by_count(env_id: str, study: Study, metric: str, column_count: int | None) -> Figure:
    figure, panels = style.create_panels(list(study), column_count, shares_y=True)
    counts = list_trajectory_counts(study)
    seed_style: dict = {"color": "0.3", "marker": "x", "markersize": 2.5, "linestyle": ""}
    handles: dict[str, Artist] = {"Mean, 95% interval": Line2D([], [], color="0.45", marker="o")}
    handles["One seed"] = Line2D([], [], **seed_style)
    for axes, series in zip(panels, study.values(), strict=True):
        positions = [counts.index(count) for count in series.runs_by_count]
        scores = [get_scores(runs, metric) for runs in series.runs_by_count.values()]
        means, lows, highs = np.transpose([estimate_mean(samples) for samples in scores])
        axes.vlines(positions, lows, highs, color=style.get_color(series.method), linewidth=0.8)
        axes.plot(positions, means, **style.get_line_style(series.method))
        seed_positions = np.repeat(positions, [len(samples) for samples in scores]) + 0.2
        axes.plot(seed_positions, np.concatenate(scores), **seed_style)
        handles |= draw_expert_line(axes, series, metric)
        axes.set_xticks(range(len(counts)), map(str, counts))
        axes.set(xlim=(-0.5, len(counts) - 0.5), xlabel="Trajectories")
    figure.suptitle(style.wrap_label(f"{env_id}: final evaluation", 54))
    figure.supylabel(METRIC_LABELS[metric])
    style.add_legend(figure, handles, style.BELOW)
    return figure


def draw_heatmap(env_id: str, study: Study, metric: str) -> Figure:
    counts = list_trajectory_counts(study)
    labels = [style.wrap_label(label) for label in study]
    means = np.full((len(study), len(counts)), np.nan)
    for row, series in enumerate(study.values()):
        for count, runs in series.runs_by_count.items():
            means[row, counts.index(count)] = get_scores(runs, metric).mean()
    width = max(style.COLUMN_WIDTH, 0.65 + style.get_text_width(labels) + 0.35 * len(counts))
    height = 0.65 + len(labels) * (0.1 + style.LINE_HEIGHT * style.count_lines(labels))
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(means, cmap="cividis", vmin=0, vmax=100, aspect="auto")
    for (row, column), mean in np.ndenumerate(means):
        text = "-" if np.isnan(mean) else f"{mean:z.1f}"
        axes.text(column, row, text, ha="center", va="center", color="white" if mean < 55 else "black")
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_xlabel("Trajectories")
    figure.colorbar(image)
    figure.suptitle(style.wrap_label(f"{env_id}: {METRIC_LABELS[metric]}", 54))
    return figure
