"""Extract the episodes of a table in LeanIL's format, check them, and determine how each ended."""

import math
from typing import Any

import numpy as np
from diagnostics.motion import MAX_COLLISION_SCORE, Trajectories

from .arrays import ConversionError, format_range
from .boundaries import COLUMN_HINT
from .environment import EnvInfo, encode_actions, encode_observations, to_float
from .fields import END_ROLES, get_option
from .table import Table, are_equal_rows, get_lengths

Episodes = list[dict[str, Any]]


def is_real_valued(obs: np.ndarray) -> bool:
    """Integer observations can coincide by chance."""
    return bool((obs[:1000] != np.floor(obs[:1000])).any())


def find_valid_final_observations(table: Table) -> np.ndarray:
    """The last rows whose next observation is not a constant, a copy, or the following episode's first observation."""
    obs, next_obs, ends = table["observations"], table["next_observations"], table["episode_ends"]
    is_filler = table.get_flags("unknown_finals") | ~np.isfinite(next_obs).all(1)
    if is_real_valued(obs):
        # A goal such as (1, 1) is also constant, but it is reached by an ordinary move.
        moves = abs(next_obs - obs).max(1)
        is_far = (moves > 2 * moves[~ends].max(initial=0)) & (obs.shape[1] > 1)
        is_constant = are_equal_rows(next_obs, next_obs[:, :1]) & (is_far | (next_obs[:, 0] == 0))
        for is_match in (is_constant, are_equal_rows(next_obs, obs)):
            is_filler |= is_match & (not is_match[~ends].any())
    is_reset = table.find_continued_rows()
    has_successor = ends & ~table["group_ends"]
    if not has_successor.any():
        has_successor = np.append(ends[:-1], False)
    if is_reset[has_successor].any() and (is_reset | is_filler)[has_successor].all():
        return np.zeros_like(ends)  # Including the rows with no successor to compare with.
    return ends & ~is_filler & ~(is_reset & is_real_valued(obs))


def extract_episodes(table: Table, env: EnvInfo | None, drops_final: bool) -> Episodes:
    """`drops_final` discards every final observation."""
    for role in ("observations", "actions", "rewards"):
        if role in table and not (is_finite := np.isfinite(table[role])).all():
            raise ConversionError(
                f"its {role} have a missing or infinite value at step {np.nonzero(~is_finite)[0][0]}.\n"
                f"Check {get_option(role)}. Actions and rewards are omitted if their flag's value is `none`."
            )
    obs, ends = table["observations"], table["episode_ends"]
    has_final = np.zeros_like(ends)
    if "next_observations" in table:
        has_final = find_valid_final_observations(table) & (not drops_final)
        if dropped_count := (ends & ~has_final).sum():
            table.notes.append(f"Omitted {dropped_count:,} final observations that may be resets or filler.")
        final_obs = table["next_observations"][has_final]
        obs = np.insert(obs.astype(np.result_type(obs, final_obs)), np.flatnonzero(has_final) + 1, final_obs, axis=0)
    obs_counts = get_lengths(ends) + has_final[ends]
    if np.mean(obs_counts == 1) > (0.5 if is_real_valued(obs) else 0.9):  # Card games do have one-step episodes.
        raise ConversionError("most episodes would be one row long. Check --terminals, --episode-ids and --n-envs.")
    columns = {"observations": np.split(encode_observations(obs, env), obs_counts.cumsum()[:-1])}
    offsets = np.flatnonzero(ends[:-1]) + 1
    if "actions" in table:
        columns["actions"] = np.split(encode_actions(table["actions"], env), offsets)
    if "rewards" in table:
        columns["rewards"] = np.split(to_float(table["rewards"]), offsets)
    return [dict(zip(columns, arrays, strict=True)) for arrays in zip(*columns.values(), strict=True)]


def check_no_resets(
    trajectories: Trajectories, are_ends_stated: bool, fits_time_limit: bool, jumps: str, n_envs: int | None
) -> None:
    if trajectories.ends_with_resets():
        raise ConversionError(
            "the last transition of most episodes jumps like a reset.\n"
            "Pass --autoreset same-step to omit the final observations. If the jumps are real steps, see --help."
        )
    # With a wrong n_envs, rows jump between environments, which can be less distinct than a reset.
    max_threshold = MAX_COLLISION_SCORE if (n_envs or 1) > 1 else math.inf
    if reset := trajectories.find_inner_reset(are_ends_stated and jumps == "ask", fits_time_limit, max_threshold):
        advice = COLUMN_HINT + (", or pass --jumps cut." if jumps == "ask" else ".")
        raise ConversionError(
            f"its observations jump like a reset after step {reset[1]:,} of episode {reset[0]:,}, but nothing marks "
            f"an end there.\n{advice} If the jump is a real step, see --help."
        )


def check_action_alignment(trajectories: Trajectories, padding_row: str) -> None:
    """`padding_row` is the flag's value. Actuator delay resembles early actions, so only `first` checks for those."""
    if padding_row == "first" and trajectories.is_action_shifted(-1, is_suspected=True):
        raise ConversionError("with first-row padding, each action precedes its effect by a step. Check --padding-row.")
    is_suspected = padding_row == "last"
    if padding_row == "ask" and trajectories.actions is not None and len(trajectories.first_rows) > 2:
        is_suspected = not trajectories.actions[trajectories.first_rows].any()  # The zeros may be padding.
    if padding_row != "first" and trajectories.is_action_shifted(1, is_suspected):
        raise ConversionError(
            "each row's action seems to be the one that led to its observation, not the one that followed it.\n"
            "Pass --padding-row first. If the actions are aligned, see --help."
        )


def find_terminations(
    table: Table, time_limit: int | None, early_ends: str, is_exact: bool, has_env: bool
) -> list[bool | None]:
    """Whether each episode terminated, or None if unknown. `is_exact` states that terminals exclude truncations."""
    lengths = get_lengths(table["episode_ends"])

    def get_episode_flags(*roles: str) -> np.ndarray:
        return np.logical_or.reduceat(table.get_flags(*roles), lengths.cumsum() - lengths)

    # Many tools also flag a timeout as terminal.
    is_terminated = ~get_episode_flags("timeouts", "interruptions") & (lengths < (time_limit or np.inf))
    is_ambiguous = is_terminated.copy()
    if "terminals" in table or "dones" in table:
        is_terminated &= get_episode_flags("terminals" if "terminals" in table else "dones")
        is_longest = is_terminated & (lengths == lengths.max())
        if is_exact or len(table.keys() & END_ROLES) > 1:
            is_ambiguous[:] = False
        elif early_ends in ("terminated", "truncated"):
            is_ambiguous = is_terminated
        else:  # With one flag for both endings, the longest episodes may have reached the recording's own limit.
            are_mostly_longest = is_longest.sum() >= 3 and is_longest.mean() >= 0.8
            is_ambiguous = is_longest & (are_mostly_longest or not (has_env or time_limit))
    if has_env and early_ends == "ask" and is_ambiguous.any():
        limit = f", before the time limit of {time_limit:,}" if time_limit else ""
        raise ConversionError(
            f"it does not state why {is_ambiguous.sum():,} of {len(lengths):,} episodes end after "
            f"{format_range(lengths[is_ambiguous])} steps{limit}.\nPass --early-ends terminated if the environment "
            "ended them, or --early-ends truncated if the recording stopped."
        )
    answer = {"terminated": True, "truncated": False}.get(early_ends)
    return np.where(is_ambiguous, np.array(answer), is_terminated.astype(object)).tolist()
