"""The row convention: which observation each action and reward belongs to, and which rows are padding.

An episode of T steps has T + 1 observations. A recording with one row per observation pads the actions and rewards:

    padding_row   first row        middle rows             last row           as in
    none          o[0] a[0] r[0]   o[t] a[t]   r[t]        o[T-1] a r         D4RL, replay buffers
    last          o[0] a[0] r[0]   o[t] a[t]   r[t]        o[T] - -           RLDS, next-step autoreset
    first         o[0] -    -      o[t] a[t-1] r[t-1]      o[T] a r           Dreamer, TD-MPC2

With `last`, the rewards alone may be padded in the first row, as in dm_env.
"""

import numpy as np

from .arrays import ConversionError
from .fields import END_ROLES
from .table import Table, get_lengths

MAX_BLANK_FRACTION = 0.01


def get_edge_rows(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last rows of episodes. Flagged ones are preferred, since other episodes may be incomplete."""
    first_rows, last_rows = np.roll(table["episode_ends"], 1), table["episode_ends"]
    flagged_first, flagged_last = first_rows & table.get_flags("starts"), last_rows & table.get_flags(*END_ROLES)
    return flagged_first if flagged_first.any() else first_rows, flagged_last if flagged_last.any() else last_rows


def find_blank_rows(table: Table, role: str) -> np.ndarray:
    """The rows whose value is zero or NaN. Every row of a missing column is blank."""
    return ~np.nan_to_num(table.get(role, np.zeros(table.row_count))).reshape(table.row_count, -1).any(1)


def is_blank_only_at(is_blank: np.ndarray, rows: np.ndarray) -> bool:
    return bool(is_blank[rows].all() and is_blank[~rows].sum() < MAX_BLANK_FRACTION * (~rows).sum())


def is_improbably_blank(is_blank: np.ndarray, rows: np.ndarray) -> bool:
    """Padding is one row. A teleoperator who is idle at the start or the end leaves several."""
    is_idle = is_blank[np.roll(rows, 1 if rows[0] else -1)].mean() > 0.75
    return bool(is_blank[rows].all() and not is_idle and is_blank.mean() ** rows.sum() < MAX_BLANK_FRACTION)


def infer_padding_row(table: Table, time_limit: int | None, has_rlds_names: bool) -> str:
    """NaN is always padding. Zero may be a real action, so it also takes RLDS's names or a row beyond the limit."""
    first_rows, last_rows = get_edge_rows(table)
    max_rows = get_lengths(table["episode_ends"]).max()
    if "actions" in table and np.isnan(table["actions"][first_rows]).all():
        return "first"
    if "actions" in table and np.isnan(table["actions"][last_rows]).all():
        return "last"
    if "next_observations" in table or table.keys().isdisjoint(("actions", "rewards")):
        return "none"
    has_extra_row = max_rows - 1 == time_limit
    has_no_action, has_no_reward = find_blank_rows(table, "actions"), find_blank_rows(table, "rewards")
    if "actions" not in table:
        is_padded = has_extra_row or has_rlds_names or np.isnan(table["rewards"][first_rows | last_rows]).any()
        return "last" if is_padded else "none"
    is_blank = has_no_action & has_no_reward
    may_pad_first = is_blank[first_rows].all()
    may_pad_last = has_no_action[last_rows].all() or is_blank_only_at(has_no_reward, last_rows)
    if has_extra_row or (has_rlds_names and (max_rows != time_limit or may_pad_first or may_pad_last)):
        if is_blank_only_at(has_no_action, first_rows):
            return "first"
        if not may_pad_first and (may_pad_last or (has_rlds_names and has_extra_row)):
            return "last"
    elif max_rows == time_limit or not (
        is_blank_only_at(is_blank, first_rows)
        or is_blank_only_at(is_blank, last_rows)
        or is_blank_only_at(has_no_action, last_rows)
        or is_blank_only_at(has_no_reward, first_rows)
        or ("rewards" not in table and any(is_improbably_blank(is_blank, rows) for rows in (first_rows, last_rows)))
    ):
        return "none"
    options = []
    if may_pad_first or not (may_pad_last or has_rlds_names):
        options.append("--padding-row first if each row's action led to its observation (Dreamer)")
    if may_pad_last or not may_pad_first:
        options.append("--padding-row last if each row's action followed its observation (RLDS)")
    raise ConversionError(
        "it seems to have one row per observation, so that one action per episode is padding.\n"
        f"Pass {', or '.join(options)}. If every row is a real step, see --help."
    )


def align_rows(table: Table, padding_row: str, time_limit: int | None) -> np.ndarray:
    """Move each action and reward to the row of the observation that preceded it. Returns a mask of the padding."""
    ends = table["episode_ends"]
    if padding_row not in ("first", "last"):  # Some episodes may still end with a row that has no action.
        return ends & np.isnan(table["actions"]).all(1) if "actions" in table else np.zeros_like(ends)
    first_rows, last_rows = get_edge_rows(table)
    if padding_row == "first" and "actions" in table:
        table["actions"] = np.roll(table["actions"], -1, axis=0)
    if "rewards" in table:
        has_no_reward = find_blank_rows(table, "rewards")
        is_padded_first = has_no_reward[first_rows].all() and not has_no_reward[last_rows].all()
        if padding_row == "first" or is_padded_first or np.isnan(table["rewards"][first_rows]).all():
            table["rewards"] = np.roll(table["rewards"], -1)
    row_counts = get_lengths(ends)
    if row_counts.max() == time_limit:  # The dropped row was a real step, so these episodes reached the limit.
        table["interruptions"] = table.get_flags("interruptions") | np.repeat(row_counts == time_limit, row_counts)
    return ends


def drop_padding_rows(table: Table, is_padding: np.ndarray) -> None:
    """Each such row's observation becomes the preceding row's next observation, and its flags move there too."""
    if "next_observations" not in table:
        table["next_observations"] = np.roll(table["observations"], -1, axis=0)
        table["unknown_finals"] = ~np.roll(is_padding, -1)
    follows_step = is_padding & ~np.roll(table["episode_ends"], 1)
    for role in table.keys() & {*END_ROLES, "interruptions", "episode_ends", "group_ends"}:
        table[role] = table[role] | np.roll(table[role] & follows_step, -1)
    table.select_rows(~is_padding)
