"""Checks of a demonstration file alone. Each yields a warning for a fault that would not stop training."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .motion import Trajectories
from .states import Episode, find_varying_columns

MAX_LISTED_NAMES = 6
UNIX_TIME_RANGES = [(1e9 * unit, 3e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]  # 2001 to 2065, in s, ms, µs and ns.
LAG_WARNING = "The actions lag by a step, as when the reset's observation is omitted. Record it first."


def format_list(noun: str, names: Iterable[Any]) -> str:
    names = [*map(str, names)]
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(names[:MAX_LISTED_NAMES])}{suffix}"


def find_changing_columns(episodes: list[Episode]) -> np.ndarray:
    return np.any([(episode.obs != episode.obs[0]).any(0) for episode in episodes], 0)


def check_observations(episodes: list[Episode], names: np.ndarray) -> Iterator[str]:
    if any(len(episode.obs) > 2 for episode in episodes) and not find_changing_columns(episodes).any():
        yield "The observations never change within an episode. If the environment reuses one array, record copies."

    states = np.concatenate([episode.obs for episode in episodes])
    is_standardized = (abs(states.mean(0)) < 0.05) & (abs(states.std(0) - 1) < 0.05)
    if is_standardized.sum() > find_varying_columns(states).sum() / 2:
        columns = format_list("column", names[is_standardized])
        yield f"The observations look normalized: mean 0 and standard deviation 1 in {columns}. Record raw values."

    initial_states = np.array([episode.obs[0] for episode in episodes])
    is_monotonic = np.all([(np.diff(episode.obs, axis=0) >= 0).all(0) for episode in episodes], 0)
    is_date = np.any([((low < initial_states) & (initial_states < high)).all(0) for low, high in UNIX_TIME_RANGES], 0)
    if (is_timestamp := is_monotonic & is_date).any():
        columns = format_list("column", names[is_timestamp])
        yield f"There are timestamps in {columns}, and the policy will never see those values again. Omit them."


def check_terminations(episodes: list[Episode], time_limit: int | None) -> Iterator[str]:
    """Without a time limit, the maximum length is used if most episodes have exactly that length."""
    max_length = max(episode.length for episode in episodes)
    longest = [index for index, episode in enumerate(episodes) if episode.length >= (time_limit or max_length)]
    flagged = [index for index in longest if np.all(episodes[index].terminated)]
    if len(flagged) <= len(longest) / 2:  # An episode may occasionally terminate on its last allowed step.
        return
    if time_limit:
        yield (
            f'"terminated" is True at the time limit of {time_limit} steps, in {format_list("episode", flagged)}. '
            "The scripts read these as truncations. Store the environment's `terminated`, not `done`."
        )
    elif len(flagged) > max(2, len(episodes) / 2):
        yield (
            f'"terminated" is True after exactly {max_length} steps, in {format_list("episode", flagged)}. '
            "If these are truncations, store False."
        )


def check_rewards(episodes: list[Episode]) -> Iterator[str]:
    rewards = [episode.rewards for episode in episodes if episode.rewards is not None]
    incomplete = [index for index, episode in enumerate(episodes) if not np.isfinite(episode.total_reward)]
    if rewards and incomplete:
        yield f"Rewards are missing for some steps of {format_list('episode', incomplete)}, so no return is known."
    elif rewards and not np.concatenate(rewards).any():
        yield "Every reward is 0, so there is no expert return. Training does not need one."


def check_motion(episodes: list[Episode], time_limit: int | None, has_env: bool) -> Iterator[str]:
    """The converter's statistical checks. With an environment, dynamics.py has a more sensitive test of lag."""
    trajectories = Trajectories([episode.obs for episode in episodes], [episode.actions for episode in episodes])
    fits_time_limit = max(episode.length for episode in episodes) <= (time_limit or 0)
    if reset := trajectories.find_inner_reset(are_ends_stated=True, fits_time_limit=fits_time_limit):
        yield f"The observations jump like a reset after step {reset[1]:,} of episode {reset[0]:,}. Split it there."
    if trajectories.ends_with_resets():
        yield "The last transition of most episodes jumps like a reset. Record the final observation before resetting."
    if not has_env and trajectories.is_action_shifted(1):
        yield LAG_WARNING
