"""Arrange flat, stacked or grouped arrays as one table, whose rows are in time order within each group."""

import itertools
import math
import operator
import re
from typing import Any

import numpy as np

from .arrays import ConversionError, format_names, get_first_item, get_shape, is_sequence
from .environment import EnvInfo
from .fields import END_ROLES, FLAG_ROLES, LABEL_ROLES, PER_EPISODE_ROLES, VECTOR_ROLES, Fields, NamedArrays, get_option
from .streams import is_time_major, separate_streams
from .table import Table

Group = dict[str, np.ndarray]  # By role. The observations may have one more row than the other arrays.
OPTIONAL_ROLES = (*LABEL_ROLES, *PER_EPISODE_ROLES)  # These are omitted if their shape does not fit the layout.


def to_numbers(value: Any, name: str) -> np.ndarray:
    if isinstance(value, ConversionError):
        raise value
    if value is None:
        raise ConversionError(f"only some of its episodes have {name}. Resave it with {name} in all or none.")
    if is_sequence(value):
        missing_row = np.full(get_shape(get_first_item(value)), np.nan, np.float32)
        value = [missing_row if row is None else row for row in value]
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (ValueError, TypeError) as error:
        raise ConversionError(f"{name} must be numbers such as -1.5, in rows of one length: {error!s:.200}") from None


def read_role(role: str, arrays: NamedArrays) -> np.ndarray:
    """A matrix for observations and actions, whose arrays are concatenated. A vector or a scalar for other roles."""
    if role in LABEL_ROLES:
        return np.ravel(next(iter(arrays.values())))
    parts = [to_numbers(value, name) for name, value in arrays.items()]
    if role not in VECTOR_ROLES and len(parts) == 1 and math.prod(parts[0].shape[1:]) == 1:
        return parts[0].reshape(parts[0].shape[:1])
    if role in VECTOR_ROLES and len({part.shape[:1] for part in parts}) == 1 and parts[0].ndim:
        return np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts])
    raise ConversionError(f"{format_names(arrays)} must have one value per step. Check {get_option(role)}.")


def read_group(fields: Fields, env: EnvInfo | None, select: Any = lambda value: value) -> Group:
    """`select` extracts the group's rows from each array."""
    group = {role: read_role(role, {name: select(x) for name, x in arrays.items()}) for role, arrays in fields.items()}
    expected_widths = {"observations": env.obs_widths, "actions": env.action_widths} if env else {}
    for role, widths in (expected_widths | {"next_observations": group["observations"].shape[1:]}).items():
        if role in group and len(group[role]) and group[role].shape[1] not in widths:
            raise ConversionError(
                f"its {role} ({format_names(fields[role])}) have {group[role].shape[1]} columns, "
                f"expected {widths[0]}.\nCheck --env-id, or select other arrays with {get_option(role)}."
            )
    return group


def get_leading_shape(value: Any) -> tuple[int, ...]:
    """The lengths of the first two axes. A list whose items differ in length has no second axis."""
    is_ragged = is_sequence(value) and len({get_shape(item)[:1] for item in value}) > 1
    return get_shape(value)[: 1 if is_ragged else 2]


def has_group_axis(fields: Fields, env: EnvInfo | None) -> bool:
    """Whether the arrays have two leading axes, such as episodes and steps, rather than one."""
    obs_lists = filter(is_sequence, fields["observations"].values())
    if any(len({get_shape(item)[:1] for item in items} - {()}) > 1 for items in obs_lists):
        return True
    shapes = {role: get_shape(next(iter(arrays.values()))) for role, arrays in fields.items()}
    if any(math.prod(shapes.get(role, ())[1:2]) > 1 for role in ("rewards", *FLAG_ROLES)):
        return True
    obs_shapes = [get_shape(value) for value in fields["observations"].values()]
    if min(map(len, obs_shapes)) < 2 or len({shape[:2] for shape in obs_shapes}) > 1:
        return False
    for axis_count in (1, 2):
        if env and sum(math.prod(shape[axis_count:]) for shape in obs_shapes) in env.obs_widths:
            return axis_count == 2
    row_count = obs_shapes[0][1]
    if len(shapes.get("rewards", (0, 0))) == 1 or row_count == 1:
        return False
    if "actions" in shapes and shapes["actions"][1:2] not in ((row_count,), (row_count - 1,)):
        return False
    are_columns = all(re.search(r"(^|[^/\d])\d+\]?$", name) for name in fields["observations"])
    return max(map(len, obs_shapes)) > 2 or (are_columns and len(obs_shapes) > 1)


def select_fields(fields: Fields, shape: tuple[int, ...]) -> Fields:
    """The roles whose arrays all have the leading axes `shape`."""
    return {
        role: arrays
        for role, arrays in fields.items()
        if all(get_leading_shape(value)[: len(shape)] == shape for value in arrays.values())
    }


def merge_leading_axes(value: Any) -> Any:
    if is_sequence(get_first_item(value)):
        return list(itertools.chain(*value))
    return np.reshape(value, (-1, *get_shape(value)[2:]))


def count_rows(group: Group) -> int:
    """The number of rows, excluding an extra final observation."""
    obs_count = len(group["observations"])
    roles = [role for role in ("next_observations", "actions", "rewards", *FLAG_ROLES) if np.ndim(group.get(role, 0))]
    counts = {len(group[role]) for role in roles} or {obs_count}
    if counts not in ({obs_count}, {obs_count - 1}):
        others = format_names(f"{len(group[role])} {role}" for role in roles)
        raise ConversionError(f"it has {obs_count} observations but {others}. Expected T or T + 1, and T of the rest.")
    return counts.pop()


def count_used_rows(group: Group) -> int:
    """Excludes the trailing rows of a fixed-size array that repeat one row after the episode's end, or are blank."""
    obs, row_count = group["observations"], count_rows(group)
    flags = [np.nan_to_num(group[role]) for role in END_ROLES if np.ndim(group.get(role, 0))]
    end_rows = np.flatnonzero(np.any(flags, axis=0))
    if len(end_rows) and end_rows[0] < row_count - 1 and (obs[min(end_rows[0] + 1, len(obs) - 2) :] == obs[-1]).all():
        return int(end_rows[0]) + 1
    if obs.dtype.kind != "f" or obs.shape[1] == 1 or not row_count or np.nan_to_num(obs[-1]).any():
        return row_count
    blank_count = int(np.append(np.nan_to_num(obs[::-1]).any(1), True).argmax())
    ends_at_last_row = end_rows[end_rows >= row_count - blank_count - 1].tolist() == [row_count - 1]
    has_steps = any(np.nan_to_num(group[role][-blank_count:]).any() for role in group.keys() & {"actions", "rewards"})
    return row_count if ends_at_last_row or has_steps else max(row_count - blank_count, 0)


def get_stated_lengths(group: Group, lengths: tuple[int, ...]) -> Any:
    """The episode lengths of a flat array, from --lengths or from the recording, or None."""
    row_count = min(len(group[role]) for role in (*VECTOR_ROLES, "rewards") if role in group)
    if lengths:
        return lengths * max(row_count // lengths[0], 1) if len(lengths) == 1 else lengths
    if "indices" in group and group["indices"].size < row_count:  # imitation's .npz
        if group.keys().isdisjoint(("actions", "rewards")):
            row_count -= group["indices"].size + 1
        return np.diff(np.ravel(group["indices"]), prepend=0, append=row_count)
    if "ends" in group and group["ends"].size < row_count - 1:  # End offsets instead of flags
        return np.diff(np.ravel(group.pop("ends")), prepend=0)
    return np.ravel(group["lengths"]) if "lengths" in group and group["lengths"].size < row_count else None


def split_by_lengths(group: Group, lengths: np.ndarray) -> list[Group]:
    """Each array has one row per step, perhaps with one more per episode. Flags may have one row per episode."""
    step_count, pieces = lengths.sum(), {}
    for role, rows in group.items():
        if rows.ndim and lengths.min() > 0 and len(rows) in (step_count, step_count + len(lengths)):
            pieces[role] = np.split(rows, np.cumsum(lengths + (len(rows) > step_count))[:-1])
        elif role in FLAG_ROLES and rows.shape == lengths.shape:
            pieces[role] = list(rows)
        elif role not in OPTIONAL_ROLES:
            raise ConversionError(
                f"it has {len(np.atleast_1d(rows)):,} {role}, but the episode lengths add up to {step_count:,}.\n"
                "List each episode's step count after --lengths."
            )
    return [dict(zip(pieces, arrays, strict=True)) for arrays in zip(*pieces.values(), strict=True)]


def join_groups(groups: list[Group], used_counts: Any = None, are_episodes: bool = True) -> Table:
    """Concatenate the first `used_counts` rows of the groups. An extra final observation becomes a next observation."""
    row_counts = np.array([count_rows(group) for group in groups])
    has_final = row_counts < [len(group["observations"]) for group in groups]
    counts = row_counts if used_counts is None else np.minimum(row_counts, used_counts)
    if not counts.any():
        raise ConversionError("it contains no episodes.")
    table = Table(group_ends=np.isin(np.arange(counts.sum()), counts.cumsum() - 1))
    table.groups_are_episodes = are_episodes
    if unused_count := (row_counts - counts).sum():
        table.notes.append(f"Dropped {unused_count:,} unused rows.")
    if are_episodes and has_final[counts > 0].any() and "next_observations" not in groups[0]:
        groups = [group | {"next_observations": np.roll(group["observations"], -1, axis=0)} for group in groups]
        table["unknown_finals"] = np.repeat(~has_final, counts)
    for role in groups[0].keys() - PER_EPISODE_ROLES:
        pieces = []
        for group, count in zip(groups, counts, strict=True):
            if count and group[role].ndim:
                pieces.append(group[role][:count])
            elif count and role in FLAG_ROLES:  # One flag for a whole episode belongs to its last row.
                pieces.append(group[role] * (np.arange(count) == count - 1))
        if sum(map(len, pieces)) == counts.sum() and len({piece.shape[1:] for piece in pieces}) == 1:
            table[role] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        elif role not in LABEL_ROLES:
            raise ConversionError(f"its {role} must have one row per step, of one width. Check {get_option(role)}.")
    if "step_numbers" in table and table["step_numbers"].dtype.kind not in "iuf":
        del table["step_numbers"]
    table.decode_flags()
    return table


def build_flat_table(group: Group, lengths: tuple[int, ...], n_envs: int | None, ignored: NamedArrays) -> Table:
    if (stated_lengths := get_stated_lengths(group, lengths)) is not None:
        return join_groups(split_by_lengths(group, np.array(stated_lengths, int)))
    has_final = len(group["observations"]) > count_rows(group)
    has_scalar_flag = any(not group[role].ndim for role in group.keys() & FLAG_ROLES)
    if has_scalar_flag or (has_final and group.keys().isdisjoint((*FLAG_ROLES, *LABEL_ROLES))):
        return join_groups([group])
    table = join_groups([group], count_used_rows(group), are_episodes=False)
    if "returns" in group and table.get_flags("starts").sum() == group["returns"].size + 1:
        table["interruptions"] = table["group_ends"]  # stable-baselines stores a return for each finished episode.
    return separate_streams(table, n_envs, ignored)


def build_table(
    fields: Fields, env: EnvInfo | None, lengths: tuple[int, ...], n_envs: int | None, ignored: NamedArrays
) -> Table:
    """`ignored` holds the arrays without a role."""
    if not has_group_axis(fields, env):
        return build_flat_table(read_group(fields, env), lengths, n_envs, ignored)
    for arrays in fields.values():  # Reads each HDF5 dataset once, not once per group.
        arrays |= {name: np.asarray(value) for name, value in arrays.items() if hasattr(value, "shape")}
    shape = get_leading_shape(next(iter(fields["observations"].values())))
    is_stacked = len(shape) == 2
    required_roles = fields.keys() - OPTIONAL_ROLES
    stacked = select_fields(fields, shape)
    if is_stacked and n_envs != 1 and required_roles <= stacked.keys():
        merged = read_group(stacked, env, merge_leading_axes)
        if is_time_major(merged, shape[1], n_envs):
            return build_flat_table(merged, lengths, shape[1], {})
    grouped = select_fields(fields, shape[:1])
    if missing_roles := required_roles - grouped.keys():
        raise ConversionError(f"it has {shape[0]} episodes of observations, but not of {format_names(missing_roles)}.")
    if len(lengths) not in (0, 1, shape[0]):
        raise ConversionError(f"it contains {shape[0]} episodes, but --lengths lists {len(lengths)}.")
    groups = [read_group(grouped, env, operator.itemgetter(index)) for index in range(shape[0])]
    if not lengths and all(np.size(group.get("lengths", ())) == 1 for group in groups):
        lengths = tuple(int(group["lengths"].item()) for group in groups)
    elif not lengths and is_stacked:
        lengths = tuple(map(count_used_rows, groups))
    return join_groups(groups, lengths or None)
