"""The figures of inspect_demos.py and play.py."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from matplotlib import rc_context
from matplotlib.figure import Figure
from shared_blocks import wrap_errors

from .states import Episode, sample_rows, standardize

MAX_POINTS = 20_000
MAX_HISTOGRAMS = 24


def compute_principal_axes(standardized: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The first two principal components, as columns, and an axis label for each."""
    padded = np.pad(standardized, [(0, 0), (0, 1)])  # A single column still gets two axes.
    variances, vectors = np.linalg.eigh(padded.T @ padded)
    fractions = variances[:-3:-1] / max(variances.sum(), 1e-12)
    return vectors[:-1, :-3:-1], [f"PC {i + 1} ({fraction:.0%} of variance)" for i, fraction in enumerate(fractions)]


def get_categories(space: Any) -> list[np.ndarray]:
    """The possible values of each component of a discrete action."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return [start + np.arange(size) for start, size in zip(np.ravel(space.start), np.ravel(sizes), strict=True)]


def plot_actions(figure: Any, actions: np.ndarray, space: Any) -> None:
    """One histogram for each component of the action."""
    component_count = min(math.prod(space.shape), MAX_HISTOGRAMS)
    column_count = math.ceil(component_count**0.5)
    for index in range(component_count):
        axes = figure.add_subplot(math.ceil(component_count / column_count), column_count, index + 1)
        axes.set(title=f"Action {index}" if space.shape else "Actions")
        if isinstance(space, spaces.Box):
            axes.hist(actions[:, index], 40)
            axes.set(yticks=[])
            for bound in (space.low.flat[index], space.high.flat[index]):
                if abs(bound) <= 10 * abs(actions[:, index]).max():  # A distant bound would leave one visible bin.
                    axes.axvline(bound, color="gray", linestyle=":")
        else:
            categories = get_categories(space)
            offset = sum(map(len, categories[:index]))
            axes.bar(categories[index].astype(str), actions[:, offset : offset + len(categories[index])].sum(0))


def plot_coverage(episodes: list[Episode], action_space: Any) -> Figure:
    """The states on their first two principal components, and the distribution of the actions."""
    states = sample_rows(np.concatenate([episode.obs for episode in episodes]), MAX_POINTS)
    steps = sample_rows(np.concatenate([np.arange(len(episode.obs)) for episode in episodes]), MAX_POINTS)
    standardized = standardize(states, states)
    directions, labels = compute_principal_axes(standardized)
    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    axes = left.subplots()
    points = axes.scatter(*(standardized @ directions).T, c=steps, s=3, linewidths=0)
    left.colorbar(points, label="step of the episode")
    axes.set(title="State coverage", xlabel=labels[0], ylabel=labels[1])
    if actions := [episode.actions for episode in episodes if episode.actions is not None]:
        plot_actions(right, np.concatenate(actions), action_space)
    else:
        right.text(0.5, 0.5, "No actions recorded", ha="center")
    return figure


def plot_comparison(policy_states: np.ndarray, demo_states: np.ndarray) -> Figure:
    """Both sets of states, side by side on the demonstrations' first two principal components."""
    directions, labels = compute_principal_axes(standardize(sample_rows(demo_states, MAX_POINTS), demo_states))
    figure = Figure(figsize=(10, 5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    layers = [(left, demo_states, "tab:blue"), (right, demo_states, "lightgray"), (right, policy_states, "tab:orange")]
    for axes, states, color in layers:
        points = standardize(sample_rows(states, MAX_POINTS), demo_states) @ directions
        axes.scatter(*points.T, color=color, s=4, linewidths=0)
    left.set(title="Demonstrations", xlabel=labels[0], ylabel=labels[1])
    right.set(title="Policy, over the demonstrations in gray", xlabel=labels[0])
    return figure


def save_figure(figure: Figure, title: str, path: Path) -> None:
    with wrap_errors(f"Cannot write --figure {path} (expected a .png, .svg or .pdf file)"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with rc_context({"text.parse_math": False}):
            figure.suptitle(title)
            figure.savefig(path, dpi=120)
    print(f"Figure: {path}")
