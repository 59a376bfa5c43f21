"""Test whether a file's actions explain its transitions under a linear model of the environment's first steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from shared_blocks import Task

from .file_checks import LAG_WARNING, format_list
from .states import Episode, find_varying_columns

EARLY_STEP_COUNT = 8  # This soon after a reset, the file and the environment are in similar states.
MAX_LOSS_RATIO = 0.6  # Another interpretation of the actions must reduce the loss to this fraction.
MAX_VALID_LOSS = 15  # Published experts' episodes have 1 to 4.
CANDIDATE_GAINS = np.geomspace(0.01, 100, 41)
LEAD_WARNING = "The actions lead by a step: each belongs to the next observation, as when the first action is omitted."


class Transitions(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    deltas: np.ndarray  # next_obs - obs


class LinearDynamics:
    """A ridge regression of the observation's change, for the columns that the action clearly affects."""

    def __init__(self, transitions: Transitions) -> None:
        inputs = np.hstack([transitions.obs, transitions.actions])
        self.input_mean = inputs.mean(0)
        input_std = np.where(find_varying_columns(inputs), inputs.std(0), np.inf)
        x = (inputs - self.input_mean) / input_std
        y = transitions.deltas - transitions.deltas.mean(0)
        weights = np.linalg.solve(x.T @ x + 1e-3 * len(x) * np.eye(x.shape[1]), x.T @ y)
        obs_dim = transitions.obs.shape[1]
        # The lower bounds keep rounding error from counting as a fault where the environment is exactly linear.
        noise_variance = (y - x @ weights).var(0) + 1e-3 * y.var(0) + (1e-7 * transitions.obs.mean(0)) ** 2
        self.columns = (x[:, obs_dim:] @ weights[obs_dim:]).var(0) > noise_variance
        self.noise_std = noise_variance[self.columns] ** 0.5
        self.bias = transitions.deltas.mean(0)[self.columns]
        self.weights = weights[:, self.columns] / input_std[:, None]
        self.action_weights = self.weights[obs_dim:]

    def compute_errors(self, transitions: Transitions) -> np.ndarray:
        """In standard deviations of the model's error on the environment."""
        predicted = self.bias + (np.hstack([transitions.obs, transitions.actions]) - self.input_mean) @ self.weights
        return (transitions.deltas[:, self.columns] - predicted) / self.noise_std

    def compute_loss(self, transitions: Transitions) -> float:
        """About 2 for the environment's own transitions. It is a geometric mean, so that no column dominates."""
        return float(np.exp(np.log1p((self.compute_errors(transitions) ** 2).mean(0)).mean()))

    def fit_gains(self, transitions: Transitions) -> np.ndarray:
        """The factor on each action column that best explains the transitions."""
        terms = transitions.actions[:, None, :] * (self.action_weights / self.noise_std).T
        errors = self.compute_errors(transitions)
        return 1 + np.linalg.lstsq(terms.reshape(errors.size, -1), errors.ravel(), rcond=1e-3)[0]


def get_early_transitions(episodes: list[Episode], offset: int) -> Transitions | None:
    """The file's first steps, each with the action recorded `offset` rows later. Every offset gets the same steps."""
    rows = [
        (episode.obs[t], episode.actions[t + offset], episode.obs[t + 1] - episode.obs[t])
        for episode in episodes[:1000]
        if episode.actions is not None
        for t in range(1, min(EARLY_STEP_COUNT, episode.length - 1))
    ]
    return Transitions(*map(np.array, zip(*rows, strict=True))) if len(rows) >= 10 else None


def format_gain_warning(columns: np.ndarray, gains: np.ndarray) -> str:
    factors = format_list("action column", (f"{i} (times {float(f'{gains[i]:.1g}'):g})" for i in columns))
    return f"The actions seem to be in other units, or another order. They act as if rescaled, in {factors}."


def check_dynamics(episodes: list[Episode], task: Task, reference: Transitions, names: np.ndarray) -> Iterator[str]:
    """Whether shifted or rescaled actions explain the file's transitions much better than the recorded ones."""
    model = LinearDynamics(reference)
    recorded, following, preceding = (get_early_transitions(episodes, offset) for offset in (0, 1, -1))
    if not (recorded and following and preceding and model.columns.any()):
        return

    def compute_loss(transitions: Transitions, gains: Any = 1) -> float:
        return model.compute_loss(transitions._replace(actions=(gains * transitions.actions).clip(*task.action_bounds)))

    losses = {LAG_WARNING: compute_loss(following), LEAD_WARNING: compute_loss(preceding)}
    if not task.is_discrete:
        # A common gain also explains actions that were clipped to the bounds, which a linear fit cannot.
        common_gain = min(CANDIDATE_GAINS, key=lambda gain: compute_loss(recorded, gain))
        for gains in (model.fit_gains(recorded), np.full(task.action_dim, common_gain)):
            if len(columns := np.flatnonzero((gains < 0.6) | (gains > 1.6))):
                losses[format_gain_warning(columns, gains)] = compute_loss(recorded, gains)
    warning, min_loss = min(losses.items(), key=lambda item: item[1])
    if min_loss < min(MAX_LOSS_RATIO * compute_loss(recorded), MAX_VALID_LOSS):
        yield warning
    elif compute_loss(recorded) > MAX_VALID_LOSS:
        worst_columns = names[model.columns][np.argsort(-(model.compute_errors(recorded) ** 2).mean(0))[:3]]
        yield (
            f"The environment responds differently to these actions, most of all in "
            f"{format_list('column', worst_columns)}. Check the actions' units and order, and --env-kwargs."
        )
