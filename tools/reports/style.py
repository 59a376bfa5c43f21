"""The colors, line styles, sizes and layout that all figures share."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .labels import Method

COLUMN_WIDTH = 3.4  # inches, one column of a two-column paper
PANEL_WIDTH = COLUMN_WIDTH / 2
LINE_HEIGHT = 0.125  # inches per line of text
CHARACTER_WIDTH = 0.056  # inches, an average at the font size below
# In the order of ALGORITHM_NAMES, from Okabe and Ito's colorblind-safe palette. The last two are for other algorithms.
COLORS = ("#E69F00", "#CC79A7", "#0072B2", "#D55E00", "#009E73", "#56B4E9", "#000000", "#999999")
# The lengths are coprime, so 35 variants of one algorithm get distinct combinations.
LINE_STYLES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)))
MARKERS = ("o", "^", "s", "D", "v", "P", "*")
ABOVE, BELOW = "outside upper center", "outside lower center"
EXPERT_STYLE: dict[str, Any] = {"color": "0.15", "linestyle": (0, (2, 2)), "linewidth": 0.7}
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a label is text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "savefig.dpi": 200,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "axes.labelpad": 2,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.constrained_layout.h_pad": 0.03,
    "figure.constrained_layout.w_pad": 0.03,
    "figure.titlesize": 7.5,
    "figure.labelsize": 7,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 2.6,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
    "legend.borderaxespad": 0.2,
    "lines.linewidth": 1,
    "lines.markersize": 2.6,
    "lines.markeredgewidth": 0.6,
    **{f"{axis}tick.{name}": 2 for axis in "xy" for name in ("major.size", "major.pad")},
    **{f"{axis}tick.major.width": 0.5 for axis in "xy"},
    **{f"{axis}tick.labelsize": 6.5 for axis in "xy"},
}


def get_color(method: Method) -> str:
    return COLORS[min(method.algorithm_index, len(COLORS) - 1)]


def get_marker_style(method: Method) -> dict[str, Any]:
    color = get_color(method)
    marker = MARKERS[method.variant_index % len(MARKERS)]
    return {"color": color, "marker": marker, "markerfacecolor": "white" if method.variant_index else color}


def get_line_style(method: Method) -> dict[str, Any]:
    return get_marker_style(method) | {"linestyle": LINE_STYLES[method.variant_index % len(LINE_STYLES)]}


def wrap_label(label: str, line_length: int = 27) -> str:
    return textwrap.fill(label, line_length, break_on_hyphens=False)


def wrap_title(title: str, line_length: int) -> str:
    """Break lines after commas first, then at spaces, then inside an env_id such as module:LunarLander-v3."""
    lines = []
    for part in title.split(", ") if len(title) > line_length else [title]:
        lines.append("")
        for word in re.findall(r".+?(?:[\s:/]+|(?<=[a-z])(?=[A-Z])|$)", part):
            if lines[-1] and len(lines[-1] + word.rstrip()) > line_length:
                lines.append("")
            lines[-1] += word
    return "\n".join(wrap_label(line, line_length) for line in lines)


def count_lines(labels: Iterable[str]) -> int:
    return max(label.count("\n") + 1 for label in labels)


def get_text_width(labels: Iterable[str]) -> float:
    return CHARACTER_WIDTH * max(len(line) for label in labels for line in label.split("\n"))


def choose_column_count(panel_count: int, requested_count: int | None) -> int:
    """Up to six panels fit one column of a paper, and more take the width of the page."""
    return min(panel_count, requested_count or (2 if panel_count <= 6 else 4))


def create_panels(titles: list[str], column_count: int | None, shares_y: bool = False) -> tuple[Figure, list[Axes]]:
    column_count = choose_column_count(len(titles), column_count)
    row_count = math.ceil(len(titles) / column_count)
    titles = [wrap_title(title, 24 if column_count > 1 else 54) for title in titles]
    panel_height = (1.25 if column_count > 1 else 1.7) + LINE_HEIGHT * count_lines(titles)
    size = max(COLUMN_WIDTH, PANEL_WIDTH * column_count), row_count * panel_height + 0.25
    figure = Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(row_count, column_count, sharey=shares_y, squeeze=False).flat)
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title)
        axes.grid(axis="y")
        axes.locator_params("y", nbins=5, steps=[1, 2, 2.5, 5, 10])
    for axes in panels[len(titles) :]:
        axes.remove()
    return figure, panels[: len(titles)]


def add_legend(figure: Figure, handles: dict[str, Artist], location: Any, title: str | None = None) -> None:
    """Add a legend at ABOVE or BELOW, and make the figure taller by the legend's height."""
    labels = [wrap_label(label, 50) for label in handles]
    entry_width = get_text_width(labels) + 0.42
    max_column_count = max(1, int(figure.get_figwidth() / entry_width))
    row_count = math.ceil(len(labels) / max_column_count)
    column_count = math.ceil(len(labels) / row_count)
    figure.legend(handles.values(), labels, loc=location, ncols=column_count, title=title)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (row_count * count_lines(labels) + bool(title)))


def format_step_axis(axes: Axes) -> None:
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("x", nbins=3, steps=[1, 2, 2.5, 5, 10])


def draw_band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, color: Any, **options: Any) -> None:
    axes.fill_between(x, low, high, color=color, alpha=0.14, linewidth=0, **options)
