"""A demonstration file's episodes as arrays, and distances between state distributions."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy.spatial.distance import cdist, pdist
from shared_blocks import MAX_DEMO_BYTES, MIN_RELATIVE_STD, check_input, flatten_steps, infer_space, wrap_errors

MAX_DISTANCE_SAMPLES = 2000
MAX_Z_SCORE = 10


class Episode(NamedTuple):
    obs: np.ndarray  # (T + 1 or T, obs_dim)
    actions: np.ndarray | None  # (T, action_dim), in the environment's units or as concatenated one-hot components
    rewards: np.ndarray | None
    terminated: Any  # As recorded, or None.

    @property
    def length(self) -> int:
        return len(self.obs) - 1 if self.actions is None else len(self.actions)

    @property
    def total_reward(self) -> float:
        """NaN unless every step has a reward."""
        return np.nan if self.rewards is None or len(self.rewards) < self.length else float(self.rewards.sum())


def infer_spaces(path: Path, content: dict) -> tuple[Any, Any]:
    """The observation and action spaces that the data implies. The second is None if there are no actions."""
    with wrap_errors(f"{path} is not a list of episodes (tools/convert.py reads other layouts)"):
        steps = content["episodes"][0]["observations"]
        if isinstance(steps, dict):
            obs_space = infer_space({key: np.asarray(column)[0] for key, column in steps.items()})
        else:
            obs_space = infer_space(np.asarray(steps)[0])
        recorded = [episode["actions"] for episode in content["episodes"] if episode.get("actions") is not None]
        if not recorded:
            return obs_space, None
        actions = np.concatenate(recorded)
        if actions.dtype.kind in "iub" and actions[0].size == 1:
            return obs_space, spaces.Discrete(int(actions.max()) - int(actions.min()) + 1, start=int(actions.min()))
        return obs_space, infer_space(actions[0])


def read_episodes(path: Path, content: dict, obs_space: Any, action_space: Any = None) -> list[Episode]:
    """Validate the episodes as the scripts do. Actions are read only if `action_space` is given."""
    episodes, byte_count = [], 0
    for index, raw in enumerate(content["episodes"]):
        with wrap_errors(f"{path}, episode {index} (check --env-id; tools/convert.py reads other layouts)"):
            obs = flatten_steps(raw["observations"], obs_space, "observations")
            actions = rewards = None
            if action_space is not None and raw.get("actions") is not None:
                actions = flatten_steps(raw["actions"], action_space, "actions")
                check_input(len(obs) - len(actions) in (0, 1), f"{len(obs)} observations have {len(actions)} actions")
            if raw.get("rewards") is not None:
                rewards = np.asarray(raw["rewards"], float).ravel()
            byte_count += 4 * obs.size  # A small pickle can reference one large array many times.
            check_input(byte_count <= MAX_DEMO_BYTES, "the unpacked file exceeds the limit of 2 GiB")
        episodes.append(Episode(obs, actions, rewards, raw.get("terminated")))
    check_input(episodes, f"{path} contains no episodes.")
    return episodes


def get_column_names(space: Any, prefix: str = "") -> list[str]:
    """A name for each column of the flattened space: `3` in a Box, or `goal[1]` in a Dict."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [name for key, child in children for name in get_column_names(child, f"{prefix}.{key}".lstrip("."))]
    return [f"{prefix}[{i}]" if prefix else str(i) for i in range(spaces.flatdim(space))]


def find_varying_columns(states: np.ndarray) -> np.ndarray:
    return states.std(0) > MIN_RELATIVE_STD * (1 + abs(states.mean(0)))


def standardize(states: np.ndarray, reference: np.ndarray) -> np.ndarray:
    std = np.where(find_varying_columns(reference), reference.std(0), 1)
    return ((states - reference.mean(0)) / std).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def sample_rows(states: np.ndarray, max_rows: int) -> np.ndarray:
    return states[np.random.default_rng(0).permutation(len(states))[:max_rows]]


def compute_energy_distance(x: np.ndarray, y: np.ndarray) -> float:
    """2 E|x - y| - E|x - x'| - E|y - y'|, per column. It is 0 only when the two distributions are equal."""
    x, y = sample_rows(x, MAX_DISTANCE_SAMPLES), sample_rows(y, MAX_DISTANCE_SAMPLES)
    within = sum(2 * pdist(rows).sum() / len(rows) ** 2 for rows in (x, y))
    return max(0.0, 2 * cdist(x, y).mean() - within) / x.shape[1] ** 0.5


def compute_distances(policy_states: np.ndarray, demo_episodes: list[np.ndarray]) -> tuple[float, float | None]:
    """The distance from the policy's states to the demonstrations', and between two halves of the demonstrations."""
    demo_states = np.concatenate(demo_episodes)
    distance = compute_energy_distance(standardize(policy_states, demo_states), standardize(demo_states, demo_states))
    if len(demo_episodes) < 2:
        return distance, None
    # Split by episode, because consecutive states are strongly correlated.
    halves = [standardize(np.concatenate(demo_episodes[offset::2]), demo_states) for offset in (0, 1)]
    return distance, compute_energy_distance(*halves)
