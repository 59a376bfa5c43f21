"""Reorder a flat table whose rows interleave several environments or episodes."""

from typing import Any

import numpy as np
from diagnostics import motion

from .arrays import ConversionError, get_shape
from .fields import END_ROLES, NamedArrays
from .table import Table, get_lengths

MAX_STRIDE = 4096


def group_by_label(table: Table, role: str) -> None:
    """Split each group by the column `role`, and sort the rows by step number if no step number repeats."""
    labels = table[role]
    if (is_missing := (labels != labels) | np.equal(labels, np.array(None))).any():
        raise ConversionError(f"its {role} are empty at row {is_missing.argmax()}. Fill in every row.")
    group_ids = np.cumsum(table["group_ends"]) - table["group_ends"]
    keys = group_ids * table.row_count + np.unique(labels, return_inverse=True)[1]
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    ids = first_rows[inverse]  # Numbered in order of appearance.
    order = np.arange(table.row_count)
    if "step_numbers" in table:
        by_step = np.lexsort((table["step_numbers"], ids))
        increments = np.diff(table["step_numbers"][by_step])[np.diff(ids[by_step]) == 0]
        if increments.all() and 2 * (increments == 1).sum() >= len(increments):  # A counter, not a time
            order = by_step
    # Concatenated logs reuse their ids, so rows with one id are gathered only if the ids alternate.
    if role == "env_ids" or np.median(get_lengths(np.diff(ids[order], append=-1) != 0)) == 1:
        order = order[np.argsort(ids[order], kind="stable")]
    if (np.diff(order) != 1).any():
        table.select_rows(order)
    table["group_ends"] = np.diff(ids[order], append=-1) != 0


def compute_continued_fraction(table: Table, stride: int) -> float:
    """The fraction of the first unflagged rows whose next observation is the observation `stride` rows later."""
    sample = Table({role: column[: motion.MAX_FIT_ROWS + stride] for role, column in table.items()})
    is_continued = sample.find_continued_rows(stride)[:-stride][~sample.get_flags(*END_ROLES)[:-stride]]
    return float(is_continued.mean()) if len(is_continued) else float(stride == 1)


def count_envs(table: Table) -> int:
    """The number of interleaved environments. Next observations state it; a statistical estimate is only suggested."""
    if "next_observations" not in table:
        if (env_count := motion.estimate_env_count(table["observations"], table.get("actions"))) == 1:
            return 1
        fix = "Add a column of episode ids" if table.row_count % env_count else f"Pass --n-envs {env_count}"
        raise ConversionError(f"its rows seem to interleave {env_count} environments.\n{fix}. If not, see --help.")
    for stride in range(1, min(MAX_STRIDE, table.row_count // 2) + 1):
        if compute_continued_fraction(table, stride) > 0.75:
            return stride
    if compute_continued_fraction(table, 1) < 0.5:
        raise ConversionError(
            "its next observations are not the observations of later rows, as in a shuffled buffer.\n"
            "Pass --n-envs 1 to keep the steps as separate short episodes, which is enough for BC."
        )
    return 1


def is_time_major(columns: dict[str, np.ndarray], width: int, n_envs: int | None) -> bool:
    """Whether arrays of shape (length, width, ...), given with those axes merged, are (steps, environments, ...)."""
    obs = columns["observations"]
    if n_envs is None and "next_observations" in columns:
        table = Table(columns, group_ends=np.zeros(len(obs), bool))
        return compute_continued_fraction(table, width) > max(0.5, compute_continued_fraction(table, 1) + 0.25)
    if n_envs == width:
        return True
    labels = np.arange(len(obs)) % width
    if n_envs or (len(obs) >= 4 * width and motion.is_interleaved(obs, columns.get("actions"), labels)):
        raise ConversionError(f"its second axis has length {width}. If it counts environments, pass --n-envs {width}.")
    return False


def check_no_id_column(table: Table, columns: NamedArrays) -> None:
    """Look for an unnamed id: a column that alternates, and distinguishes rows of equal time or smooths the motion."""
    samples = {name: np.asarray(column[: motion.MAX_FIT_ROWS]).astype(str) for name, column in columns.items()}
    times: Any = next((samples[name] for name in samples if "time" in name.lower()), table.get("step_numbers"))
    times_repeat = times is not None and np.mean(times[1:] == times[:-1]) > 0.4
    for name, labels in samples.items():
        if 4 * len(set(labels)) > len(labels) or np.mean(labels[1:] != labels[:-1]) < 0.5:
            continue
        is_key = times_repeat and len(set(zip(times, labels, strict=False))) == len(labels)
        if is_key or motion.is_interleaved(table["observations"], table.get("actions"), labels):
            raise ConversionError(f"its rows alternate between values of {name}. Pass --episode-ids {name}")


def check_time_order(table: Table) -> None:
    """Time decreases only where an episode starts. Next observations would instead split rows that are out of order."""
    times = table.get("step_numbers", table.get("times"))
    if times is None or times.dtype.kind not in "iufM" or "next_observations" in table:
        return
    is_decreasing = (times[1:] < times[:-1]) & (times[1:] > times.min())
    if 4 * (is_decreasing & ~table.get_flags("group_ends", *END_ROLES)[:-1]).sum() > table.row_count:
        raise ConversionError("its rows are not in time order. Sort them by episode and time, or check --episode-ids.")


def separate_streams(table: Table, n_envs: int | None, ignored: NamedArrays) -> Table:
    columns = {name: value for name, value in ignored.items() if get_shape(value) == (table.row_count,)}
    if time_name := next((name for name in columns if name.lower() in ("time", "timestamp")), None):
        table["times"] = np.asarray(columns[time_name])
    if "env_ids" not in table or (table["env_ids"] == table["env_ids"][0]).all():
        if n_envs is None and "episode_ids" not in table:
            check_no_id_column(table, columns)
            n_envs = count_envs(table)
        elif n_envs and table.row_count % n_envs:
            raise ConversionError(f"its {table.row_count:,} rows are not a multiple of n_envs = {n_envs}.")
        table["env_ids"] = np.arange(table.row_count) % (n_envs or 1)
    if (table["env_ids"] != table["env_ids"][0]).any():
        group_by_label(table, "env_ids")
        table.notes.append(f"Separated the rows of {table['group_ends'].sum()} environments.")
    if "episode_ids" in table:
        group_by_label(table, "episode_ids")
        table.groups_are_episodes = True
    check_time_order(table)
    return table
