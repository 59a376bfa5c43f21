"""Find the last row of each episode."""

import contextlib

import numpy as np
from diagnostics import motion

from .arrays import ConversionError, format_names, format_range
from .fields import END_ROLES, NamedArrays
from .table import Table, get_lengths

COLUMN_HINT = "Select a column with --ends, --starts or --episode-ids"
MARK_HINT = f"{COLUMN_HINT}, or give --lengths STEPS."
MIN_CUT_LENGTH = 3  # Jumps in consecutive rows are not resets.


def compute_jump_scores(table: Table) -> np.ndarray:
    return motion.compute_jump_scores(table["observations"], table.get("actions"), table["episode_ends"])


def merge_sticky_flags(table: Table, stated_ends: np.ndarray) -> None:
    """robomimic and LeRobot keep `done` set from the first success until the episode's end."""
    is_flagged = table.get_flags(*END_ROLES)
    inner_rows = np.flatnonzero(is_flagged & ~stated_ends)
    stop_rows = np.flatnonzero(~is_flagged | stated_ends)
    reaches_end = is_flagged[stop_rows[np.searchsorted(stop_rows, inner_rows)]]
    if 2 * reaches_end.sum() > len(inner_rows):
        for role in table.keys() & END_ROLES:
            table[role] = (table[role] | np.roll(table[role] & ~stated_ends, 1)) & stated_ends


def mark_stated_ends(table: Table) -> bool:
    """Set episode_ends from groups, flags, step numbers and next observations. Returns whether they mark timeouts."""
    ends = table["group_ends"] | np.roll(table.get_flags("starts"), -1)
    is_complete = table.groups_are_episodes or "starts" in table
    if is_complete:
        merge_sticky_flags(table, ends)
    ends |= table.get_flags(*END_ROLES)
    if "step_numbers" in table:
        increments = np.diff(table["step_numbers"].astype(float), append=table["step_numbers"][-1] + 1.0)
        if np.mean(increments == 1) >= 0.5:
            if (gaps := (increments > 1) & ~ends).any():
                table.notes.append(f"Split episodes at {gaps.sum():,} gaps in the step numbers.")
            table["interruptions"] = table.get_flags("interruptions") | gaps
            is_complete |= bool((increments <= 0).any())
            ends |= gaps | (increments <= 0)
    if "next_observations" in table:
        is_continued = table.find_continued_rows()
        if table.groups_are_episodes and np.mean(is_continued | ends) < 0.5:
            raise ConversionError("its next observations differ from the following rows. Check --next-observations.")
        ends |= ~is_continued
    if "actions" in table and (ends == table["group_ends"]).all():  # Only the padding may mark the episodes.
        is_padding = np.isnan(table["actions"]).all(1)
        if is_padding[0] or is_padding[-1]:
            ends |= np.roll(is_padding, -1) if is_padding[0] else is_padding
            is_complete = True
    table["episode_ends"] = ends
    return is_complete or bool(table.get_flags("timeouts", "ends").any())


def has_reset_rows(table: Table, rows: np.ndarray) -> bool:
    """Whether the row after each of the flagged `rows` holds only the final observation, as in next-step autoreset."""
    if not len(rows) or ("next_observations" in table and not table.find_continued_rows()[rows].all()):
        return False
    if "actions" in table and np.isnan(table["actions"][rows + 1]).all():
        return not np.isnan(table["actions"][0]).all()  # Otherwise they are padded first rows.
    rewards = np.nan_to_num(table.get("rewards", np.zeros(table.row_count)))
    if rewards[rows + 1].any():  # A step that only resets has no reward.
        return False
    if table.groups_are_episodes and table["group_ends"][rows + 1].all():
        return True
    scores = compute_jump_scores(table)
    score_at_flag, score_after_flag = np.median(scores[rows]), np.median(scores[rows + 1])
    if score_at_flag > max(motion.POSSIBLE_RESET_SCORE, score_after_flag):
        return False
    are_only_zero_rewards = len(rows) > 2 and (rewards == 0).sum() == len(rows)
    if are_only_zero_rewards or score_after_flag > motion.POSSIBLE_RESET_SCORE * max(score_at_flag, 1):
        return True
    if "next_observations" not in table:
        return False
    raise ConversionError(
        "each episode's last next observation is also the following row's observation, so one transition is a reset.\n"
        "Pass --autoreset same-step if the flagged row resets, or --autoreset next-step if the following row does."
    )


def mark_reset_rows(table: Table, autoreset: str) -> np.ndarray:
    """Extend each flagged episode by its reset row, if the recording has those. Returns a mask of them."""
    next_is_start = table["group_ends"] | np.roll(table.get_flags("starts"), -1)
    is_extended = table.get_flags(*END_ROLES) & ~next_is_start
    if autoreset == "same-step" or (autoreset == "ask" and not has_reset_rows(table, np.flatnonzero(is_extended))):
        return np.zeros_like(is_extended)
    table["episode_ends"] = (table["episode_ends"] & ~is_extended) | np.roll(is_extended, 1)
    return np.roll(is_extended, 1)


def find_periodic_ends(ends: np.ndarray, period: int) -> np.ndarray:
    """The other rows that are a multiple of `period` rows after the preceding end."""
    rows = np.arange(len(ends))
    first_rows = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    return ((rows - first_rows + 1) % period == 0) & ~ends


def find_jump_ends(table: Table) -> np.ndarray:
    """The unmarked resets that the observations show."""
    ends = table["episode_ends"]
    scores = compute_jump_scores(table)
    resets = motion.find_resets(scores) & ~ends
    lengths = get_lengths(ends | resets)
    period = int(np.median(lengths))
    periodic_ends = find_periodic_ends(ends, period)
    # Equal lengths also locate the resets that happen to look like ordinary steps.
    if not (get_lengths(ends) % period).any() and 2 * resets[periodic_ends].sum() > periodic_ends.sum():
        resets = periodic_ends
    is_too_short = (get_lengths(ends | resets) < MIN_CUT_LENGTH) & resets[ends | resets]
    if is_too_short.any() or not (scores.any() or table.groups_are_episodes):
        raise ConversionError(f"its observations show no distinct resets, so --jumps cannot split it.\n{MARK_HINT}")
    return resets


def find_timeout_ends(table: Table, max_rows: int, jumps: str) -> np.ndarray:
    """The rows where the time limit expires, unless the recording continues smoothly through them."""
    ends = find_periodic_ends(table["episode_ends"], max_rows)
    if jumps == "keep" or not ends.any():
        return ends
    if get_lengths(table["episode_ends"]).max() == max_rows + 1:  # The extra row is padding, not another episode.
        return np.zeros_like(ends)
    scores = compute_jump_scores(table)
    if scores.any():
        return ends & (np.median(scores[ends]) > motion.ORDINARY_SCORE)
    return ends & ("next_observations" not in table)


def check_ends_are_marked(table: Table, time_limit: int | None, ignored: NamedArrays) -> None:
    has_end_column = not table.keys().isdisjoint(END_ROLES)
    if (has_end_column and time_limit) or table.get_flags(*END_ROLES).any() or "next_observations" in table:
        return
    if (table["episode_ends"] != table["group_ends"]).any():
        return
    advice = MARK_HINT
    with contextlib.suppress(ConversionError):
        lengths = get_lengths(table["episode_ends"] | find_jump_ends(table))
        if len(lengths) > table["episode_ends"].sum() and lengths.max() - 1 <= (time_limit or np.inf):
            advice += f" Or pass --jumps cut, for {len(lengths):,} episodes of {format_range(lengths)} steps."
    others = f" It also contains {format_names(ignored)}." if ignored else ""
    raise ConversionError(f"nothing marks where episodes end in its {table.row_count:,} rows.{others}\n{advice}")
