"""Checks of a demonstration file against its environment's own resets and steps."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from shared_blocks import FlatEnv, Task

from .dynamics import EARLY_STEP_COUNT, Transitions, check_dynamics
from .file_checks import LAG_WARNING, MAX_LISTED_NAMES, find_changing_columns, format_list
from .isolation import FIRST_SEED, check_global_rngs, check_shared_state
from .states import Episode, find_varying_columns

RESET_COUNT = 100
RANDOM_EPISODE_COUNT = 10
RESAMPLED_ACTION_FRACTION = 0.25


class EnvSamples(NamedTuple):
    initial_states: np.ndarray
    second_states: np.ndarray
    transitions: Transitions


def format_range(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    if low == high:
        return f"{low:.6g}"
    digits = 3 + int(np.log10(max(1, abs(high) / (high - low))))  # Enough to distinguish the two.
    return f"{low:.{digits}g} to {high:.{digits}g}"


def to_env_action(row: np.ndarray, task: Task) -> Any:
    """`row` is one-hot, or in the environment's units."""
    if task.is_discrete:
        return task.to_env_actions(row[None])[0]
    return row.astype(task.action_space.dtype).reshape(task.action_space.shape)


def iterate_random_actions(task: Task, recorded: np.ndarray | None) -> Iterator[np.ndarray]:
    """Uniform within the bounds, or within the recorded range where the bounds are much wider."""
    rng = np.random.default_rng(0)
    while task.is_discrete:
        yield np.concatenate([np.arange(size) == rng.integers(size) for size in task.action_sizes], dtype=float)
    low, high = np.nan_to_num(task.action_bounds, neginf=-1, posinf=1)
    if recorded is not None:
        recorded = recorded.clip(*task.action_bounds)
        is_narrow = np.ptp(recorded, 0) < np.ptp(task.action_bounds / 4, 0)
        low, high = np.where(is_narrow, [recorded.min(0), recorded.max(0)], [low, high])
    while True:
        yield rng.uniform(low, high)


def iterate_action_sequences(task: Task, episodes: list[Episode], recorded: np.ndarray | None) -> Iterator[Iterable]:
    """The episodes' first actions. Some are resampled, so that their effect can be separated from the state's."""
    if recorded is None:
        yield from itertools.repeat(iterate_random_actions(task, None))
        return
    rng = np.random.default_rng(0)
    for actions in itertools.cycle(episode.actions for episode in episodes if episode.actions is not None):
        sequence = actions[:EARLY_STEP_COUNT].copy()
        indices = np.flatnonzero(rng.random(len(sequence) - 1) < RESAMPLED_ACTION_FRACTION) + 1
        sequence[indices] = rng.choice(recorded, len(indices))
        yield sequence.clip(*task.action_bounds)


def sample_env(env: FlatEnv, task: Task, action_sequences: Iterator[Iterable]) -> EnvSamples:
    initial_states, second_states, rows = [], [], []
    for index, actions in enumerate(itertools.islice(action_sequences, RESET_COUNT)):
        obs = np.array(env.reset(seed=FIRST_SEED + index)[0], float)
        initial_states.append(obs)
        for step, action in enumerate(itertools.islice(actions, EARLY_STEP_COUNT)):
            next_obs, _, terminated, truncated, _ = env.step(to_env_action(action, task))
            rows.append((obs, action, next_obs - obs))
            obs = np.array(next_obs, float)
            if step == 0:
                second_states.append(obs)
            if terminated or truncated:
                break
    transitions = Transitions(*map(np.array, zip(*rows, strict=True)))
    return EnvSamples(np.array(initial_states), np.array(second_states), transitions)


def find_outlying_columns(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The columns in which many values lie well outside the reference's range."""
    margin = np.ptp(reference, 0) / 4 + 2e-7 * abs(values) + 1e-12  # The second term is float32's rounding error.
    return ((values < reference.min(0) - margin) | (values > reference.max(0) + margin)).mean(0) > 0.4


def find_mismatched_columns(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The columns that are outlying, or whose standard deviation is much smaller than the reference's."""
    both_vary = find_varying_columns(values) & (np.ptp(reference, 0) > 1e-6)
    is_narrow = both_vary & (len(values) >= 10) & (10 * values.std(0) < reference.std(0))
    return find_outlying_columns(values, reference) | is_narrow


def find_matching_column(values: np.ndarray, reference: np.ndarray, indices: np.ndarray) -> int | None:
    """The reference column, among `indices`, from whose distribution the vector `values` could have been drawn."""
    candidates = reference[:, indices]
    repeated = np.repeat(values[:, None], len(indices), 1)
    is_match = ~find_mismatched_columns(repeated, candidates)
    is_match &= find_varying_columns(repeated) == find_varying_columns(candidates)
    if not is_match.any():
        return None
    return indices[is_match][abs(candidates[:, is_match].mean(0) - values.mean()).argmin()]


def describe_initial_states(recorded: np.ndarray, reference: np.ndarray, names: np.ndarray) -> str:
    # A constant initial value is not a fault in itself, but it may be one of two swapped columns.
    is_constant = ~find_varying_columns(recorded) & find_varying_columns(reference) & (len(recorded) > 1)
    indices = np.flatnonzero(find_mismatched_columns(recorded, reference) | is_constant)
    columns = format_list("column", names[indices])
    lines = [f"The initial states are unlike the environment's in {columns}. Check units and order."]
    for index in indices[:MAX_LISTED_NAMES]:
        line = f"  {names[index]}: {format_range(recorded[:, index])} in the file, "
        line += f"{format_range(reference[:, index])} in the environment"
        match = find_matching_column(recorded[:, index], reference, indices)
        lines.append(line if match is None else f"{line}; it matches the environment's column {names[match]}")
    return "\n".join(lines)


def check_action_bounds(actions: np.ndarray, task: Task) -> Iterator[str]:
    """An unclipped Gaussian also exceeds the bounds, but not this often or this far."""
    low, high = task.action_bounds
    excess = abs(actions - actions.clip(low, high))
    excess_fraction = (excess > 1e-6).mean(0)
    is_far = (excess > 2 * (high - low)).mean(0) > 0.1
    is_normalized = (abs(actions).max() <= 1) & (excess_fraction > 0.1)
    is_frequent = (excess_fraction > 0.6) & (excess_fraction.mean() > 0.6)
    if len(indices := np.flatnonzero(is_far | is_normalized | is_frequent)):
        index = indices[0]
        yield (
            f"The actions seem to be in other units, in {format_list('action column', indices)}: column {index} ranges "
            f"from {format_range(actions[:, index])}, and its bounds are {low[index]:g} to {high[index]:g}."
        )


def check_expert_return(env: FlatEnv, task: Task, episodes: list[Episode], actions: Iterator) -> Iterator[str]:
    expert_returns = np.array([episode.total_reward for episode in episodes])
    if not np.isfinite(expert_returns).all() or not expert_returns.any():
        return
    random_returns = np.zeros(RANDOM_EPISODE_COUNT)
    for index in range(RANDOM_EPISODE_COUNT):
        env.reset(seed=FIRST_SEED + index)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(to_env_action(next(actions), task))
            random_returns[index] += reward
    if expert_returns.mean() <= random_returns.mean() + random_returns.std():
        yield (
            f"The episodes' return, {expert_returns.mean():,.1f}, is no better than random actions' "
            f"{random_returns.mean():,.1f} ± {random_returns.std():,.1f}. Check the expert and the rewards."
        )


def check_against_env(episodes: list[Episode], task: Task, names: np.ndarray) -> Iterator[str]:
    recorded_actions = [episode.actions for episode in episodes if episode.actions is not None]
    actions = np.concatenate(recorded_actions) if recorded_actions else None
    with FlatEnv(task) as env:
        samples = sample_env(env, task, iterate_action_sequences(task, episodes, actions))
        yield from check_expert_return(env, task, episodes, iterate_random_actions(task, actions))
    probe_action = to_env_action(samples.transitions.actions[0], task)
    yield from check_shared_state(task, probe_action)
    yield from check_global_rngs(task, probe_action)
    bounds_warnings = [] if actions is None or task.is_discrete else [*check_action_bounds(actions, task)]
    yield from bounds_warnings
    is_changing = find_changing_columns(episodes)
    if not is_changing.any():
        return

    # Each of these faults would also trigger the later checks, so only the first is reported.
    initial_states = np.array([episode.obs[0] for episode in episodes])
    is_outlying = find_outlying_columns(initial_states, samples.initial_states)
    obs, _, deltas = samples.transitions
    is_frozen = ((abs(deltas) > 1e-6 * (1 + abs(obs))).mean(0) > 0.5) & ~is_changing
    if is_outlying.any() and not find_mismatched_columns(initial_states, samples.second_states).any():
        columns = format_list("column", names[is_outlying])
        yield f"{LAG_WARNING}\n  The initial states match the environment's second states, in {columns}."
    elif find_mismatched_columns(initial_states, samples.initial_states).any():
        yield describe_initial_states(initial_states, samples.initial_states, names)
    elif is_frozen.any():
        columns = format_list("column", names[is_frozen])
        yield f"The environment changes {columns} at most steps, but the file never does. Copy any reused array."
    elif not bounds_warnings:
        yield from check_dynamics(episodes, task, samples.transitions, names)
