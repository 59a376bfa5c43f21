"""Statistical tests of whether rows are consecutive steps: resets, interleaved environments and misaligned actions.

Each fits a one-step dynamics model by least squares. `obs` and `actions` have one row per observation.
This module does not import torch, because convert.py uses it.
"""

from typing import Any

import numpy as np

MAX_FIT_ROWS = 10_000
MIN_ROWS_PER_COLUMN = 20
MAX_COLUMNS = 32
MAX_QUADRATIC_COLUMNS = 4
MIN_CHANGE_FRACTION = 0.25
MIN_MOVE = 1e-3  # In standard deviations.
MAX_ENV_COUNT = 128
MAX_PREDICTABLE_ERROR = 0.5  # The mean absolute error of a model of standardized white noise is 0.8.

# Jump scores are in units of the 90th percentile of the prediction error.
ORDINARY_SCORE = 3.0
POSSIBLE_RESET_SCORE = 7.0  # Resets exceed it, and so do some collisions.
LIKELY_RESET_SCORE = 25.0
MAX_COLLISION_SCORE = 200.0


def standardize_columns(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    mean = values[:MAX_FIT_ROWS].mean(0, dtype=float)
    std = values[:MAX_FIT_ROWS].std(0, dtype=float)
    return ((values - mean) / np.where(std > 0, std, 1)).astype(np.float32)


def select_states(obs: np.ndarray) -> np.ndarray | None:
    """The standardized real-valued columns that change at most steps, or None if there is too little data."""
    sample = obs[:MAX_FIT_ROWS].astype(float)
    changes = sample[1:] != sample[:-1]
    is_changing = changes.sum(0) > MIN_CHANGE_FRACTION * changes.any(1).sum()
    columns = np.flatnonzero(is_changing & (sample != np.floor(sample)).any(0))[:MAX_COLUMNS]
    if not len(columns) or len(sample) < MIN_ROWS_PER_COLUMN * (len(columns) + 1):
        return None
    return standardize_columns(obs[:, columns])


def select_fit_rows(states: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """The first rows after which the state moves, or none if there are too few. A state at rest fits any model."""
    is_moving = abs(np.diff(states, axis=0)).max(1) > MIN_MOVE
    rows = np.flatnonzero(is_moving & ~is_excluded[: len(is_moving)])[:MAX_FIT_ROWS]
    return rows if len(rows) >= MIN_ROWS_PER_COLUMN * states.shape[1] else rows[:0]


def make_features(states: np.ndarray, actions: np.ndarray | None) -> np.ndarray:
    features = [states, np.ones((len(states), 1), np.float32)]
    if states.shape[1] <= MAX_QUADRATIC_COLUMNS:
        left, right = np.triu_indices(states.shape[1])
        features.append(states[:, left] * states[:, right])
    if actions is not None:
        features.append(standardize_columns(actions[:, :MAX_COLUMNS]))
    return np.hstack(features)


def compute_residuals(inputs: np.ndarray, targets: np.ndarray, fit_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The residuals of a trimmed least-squares fit to `fit_rows`, and the matrix that whitens them."""
    x, y, is_inlier = inputs[fit_rows], targets[fit_rows], np.ones(len(fit_rows), bool)
    for _ in range(4):  # Resets would bias the fit, so each iteration excludes the largest residuals.
        weights = np.linalg.lstsq(x[is_inlier], y[is_inlier], rcond=1e-5)[0]
        residuals = y - x @ weights
        variances, directions = np.linalg.eigh(residuals[is_inlier].T.astype(float) @ residuals[is_inlier] / len(x))
        whitening = (directions / np.sqrt(variances.clip(0) + MIN_MOVE**2)).astype(np.float32)
        distances = np.linalg.norm(residuals @ whitening, axis=1)
        is_inlier = distances <= np.quantile(distances, 0.95)
    return targets - inputs @ weights, whitening


def compute_mean_errors(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return abs(compute_residuals(inputs, targets, np.arange(len(inputs)))[0]).mean(0)


def compute_jump_scores(obs: np.ndarray, actions: np.ndarray | None, is_last: np.ndarray) -> np.ndarray:
    """For each row, how much the move to the next row resembles a reset. All zeros if `obs` is not predictable."""
    states = select_states(obs)
    if states is None:
        return np.zeros(len(obs))
    fit_rows = select_fit_rows(states, is_last)
    if not len(fit_rows):
        return np.zeros(len(obs))
    residuals, whitening = compute_residuals(make_features(states, actions)[:-1], states[1:], fit_rows)
    if abs(residuals[fit_rows]).mean() > MAX_PREDICTABLE_ERROR:
        return np.zeros(len(obs))
    errors = np.linalg.norm(residuals @ whitening, axis=1)
    errors /= max(np.quantile(errors[fit_rows], 0.9), 1)
    # A collision also has a large error, but only a reset moves toward the first initial state.
    start_distances = np.linalg.norm(states - states[0], axis=1)
    start_distance_ratio = start_distances[:-1] / (start_distances[1:] + 0.3 * np.median(start_distances) + 1e-6)
    return np.append(errors * start_distance_ratio.clip(0.5, 9), 0)


def find_resets(scores: np.ndarray) -> np.ndarray:
    """A mask of the rows above the widest gap between large scores and the rest."""
    large = np.sort(scores[scores > POSSIBLE_RESET_SCORE])
    if not len(large):
        return np.zeros(len(scores), bool)
    next_smaller = np.append(max(scores[scores <= POSSIBLE_RESET_SCORE].max(), 1), large[:-1])
    return scores >= large[(large / next_smaller).argmax()]


def is_interleaved(obs: np.ndarray, actions: np.ndarray | None, labels: np.ndarray) -> bool:
    """Whether a row predicts the next row with the same label much better than the adjacent row."""
    states = select_states(obs[:MAX_FIT_ROWS])
    if states is None:
        return False
    features = make_features(states, None if actions is None else actions[: len(states)])
    adjacent_error, grouped_error = (
        compute_mean_errors(features[order[:-1]], states[order[1:]]).mean()
        for order in (np.arange(len(states)), np.argsort(labels[: len(states)], kind="stable"))
    )
    return bool(adjacent_error > max(0.1, 2 * grouped_error))


def estimate_env_count(obs: np.ndarray, actions: np.ndarray | None) -> int:
    """The number of environments whose rows seem to be interleaved."""
    states = select_states(obs[: MAX_FIT_ROWS // 2])
    if states is None:
        return 1
    strides = range(1, min(MAX_ENV_COUNT, len(states) // 4) + 1)
    best_stride = min(strides, key=lambda stride: abs(states[stride:] - states[:-stride]).mean())
    divisors = (count for count in range(2, best_stride + 1) if best_stride % count == 0)
    return next((count for count in divisors if is_interleaved(obs, actions, np.arange(MAX_FIT_ROWS) % count)), 1)


class Trajectories:
    """Episodes concatenated with one row per observation. `actions` may have one row fewer per episode, or be None."""

    def __init__(self, obs: list[np.ndarray], actions: list[Any]) -> None:
        self.obs = np.concatenate(obs).reshape(sum(map(len, obs)), -1)
        self.first_rows = np.cumsum([0, *map(len, obs)])[:-1]
        self.is_last = np.roll(np.isin(np.arange(len(self.obs)), self.first_rows), -1)
        self.actions = None
        if all(rows is not None and len(rows) for rows in actions):
            padded = [np.concatenate([a, a[-1:]])[: len(o)] for o, a in zip(obs, actions, strict=True)]
            self.actions = np.concatenate(padded).reshape(len(self.obs), -1)
        self.scores = compute_jump_scores(self.obs, self.actions, self.is_last)
        known_scores = self.scores[self.is_last][:-1]
        self.reset_score = float(np.median(known_scores)) if len(known_scores) else 0.0

    def find_inner_reset(self, are_ends_stated: bool, fits_time_limit: bool, max_threshold: float = np.inf) -> Any:
        """(episode, step) of the first reset inside an episode, or None. Stated ends take more evidence to overrule."""
        min_score = LIKELY_RESET_SCORE if are_ends_stated or not self.reset_score else POSSIBLE_RESET_SCORE
        threshold = np.clip(self.reset_score / 2, min_score, max_threshold)
        is_reset = self.scores > threshold
        if are_ends_stated and len(self.first_rows) == 1 and (states := select_states(self.obs)) is not None:
            # No known reset gives a scale, so a smaller jump counts if it lands near the initial state.
            distances = np.linalg.norm(states - states[0], axis=1)
            is_reset |= (self.scores > POSSIBLE_RESET_SCORE) & np.roll(distances < np.median(distances) / 3, -1)
        rows = np.flatnonzero(is_reset & ~self.is_last)
        if are_ends_stated:  # A reset is a single spike, unlike saturation or a sustained contact.
            rows = rows[self.scores[rows] > 3 * np.maximum(self.scores[rows - 1], self.scores[rows + 1])]
        if are_ends_stated and (fits_time_limit or len(rows) <= len(self.first_rows)):
            rows = rows[self.scores[rows] > MAX_COLLISION_SCORE]
        if not len(rows):
            return None
        episode = int(np.searchsorted(self.first_rows, rows[0], side="right")) - 1
        return episode, int(rows[0] - self.first_rows[episode])

    def ends_with_resets(self) -> bool:
        """Whether the last transition of most episodes is a reset, as with same-step autoreset."""
        scores = self.scores[np.roll(self.is_last, -1) & ~self.is_last]
        return len(scores) > 1 and bool(np.median(scores) > max(LIKELY_RESET_SCORE, self.reset_score / 2))

    def is_action_shifted(self, offset: int, is_suspected: bool = False) -> bool:
        """Whether each move follows much better from the action `offset` (1 or -1) rows later than from its own."""
        states = select_states(self.obs[:MAX_FIT_ROWS])
        is_near_end = self.is_last | np.roll(self.is_last, 1) | np.roll(self.is_last, -1)
        if states is None or self.actions is None or not len(rows := select_fit_rows(states, is_near_end)):
            return False
        own_errors, shifted_errors = (
            compute_mean_errors(make_features(states[rows], self.actions[rows + shift]), states[rows + 1])
            for shift in (0, offset)
        )
        error_ratio = np.exp(np.log((shifted_errors + MIN_MOVE) / (own_errors + MIN_MOVE)).mean())
        if is_suspected:
            return bool(error_ratio < 0.85)
        # A smooth policy's next action reveals the next state, so a predictable action is weaker evidence.
        action_errors = compute_mean_errors(make_features(states[rows], None), standardize_columns(self.actions[rows]))
        return bool(error_ratio < 0.6 * action_errors.mean())
