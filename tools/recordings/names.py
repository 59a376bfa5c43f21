"""Flatten a recording's nested content into named arrays. The first axis of each counts steps or episodes."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from .arrays import ConversionError, format_names, get_first_item, get_natural_sort_key, get_shape, is_sequence
from .fields import NUMBERED_NAME, VECTOR_ROLES, NamedArrays, get_role

MAX_RECORD_LENGTH = 8


def name_arrays(content: Any, path: str = "") -> NamedArrays:
    """Nested keys are joined by "/". A list of records, which may be steps or episodes, becomes one list per key."""
    if path and isinstance(content, tuple) and len({get_shape(item)[:1] for item in content}) > 1:
        content = list(content)  # These are episodes: the components of a Tuple observation have equal lengths.
    content = transpose_records(content)
    if field_names := getattr(getattr(content, "dtype", None), "names", None):
        content = {name: content[name] for name in field_names}
    if not isinstance(content, dict):
        if content is None or (is_sequence(content) and get_first_item(content) is None):
            return {}
        return {path: content} if path else name_columns(content)
    arrays = {}
    if not any(get_role(word) in VECTOR_ROLES for word in path.split("/")):
        content = nest_numbered_arrays(content)
        episode_keys = find_episode_keys(content)
        arrays = name_arrays([content.pop(key) for key in episode_keys], path)
    for key, value in content.items():
        name = str(key).removeprefix("_index_")  # Minari's name for a component of a Tuple.
        children = name_arrays(value, f"{path}/{name}" if path else name)
        if duplicates := children.keys() & arrays.keys():
            raise ConversionError(f"it contains {format_names(duplicates)} twice. Resave it with unique names.")
        arrays |= children
    return arrays


def is_record(value: Any, sibling: Any = None) -> bool:
    """(state, action, reward) is a record, but a sequence of similar items is a vector or a list of episodes."""
    if not isinstance(value, list | tuple) or len(value) > MAX_RECORD_LENGTH:
        return isinstance(value, dict)
    shapes = [get_shape(item) for item in value if item is not None and get_shape(item) != (0,)]
    if len(set(shapes)) < 2 or (len({shape[1:] for shape in shapes}) == 1 and len(shapes[0]) > 1):
        return False
    if isinstance(value, tuple) or len(set(map(len, shapes))) > 1:
        return True
    # Vectors of unequal lengths are episodes of scalars, unless a sibling repeats the same lengths.
    return isinstance(sibling, list) and shapes == list(map(get_shape, sibling))


def transpose_records(value: Any, sibling: Any = None) -> Any:
    """Turn lists of records, at any depth, into one dict of lists."""
    if is_record(value, sibling):
        return value if isinstance(value, dict) else dict(enumerate(value))
    if not is_sequence(value) or not len(value):
        return value
    sibling = value[-1] if len(value) > 1 else None
    if not isinstance(transpose_records(get_first_item(value), sibling), dict):
        return value
    records: list[Any] = [{} if item is None else transpose_records(item, sibling) for item in value]
    if not all(isinstance(record, dict) for record in records):
        return value
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def are_similar_matrices(values: list[Any]) -> bool:
    row_shapes = {get_shape(value)[1:] for value in values}
    return len(row_shapes) == 1 and row_shapes != {()} and not any(map(is_sequence, values))


def find_episode_keys(content: dict[Any, Any]) -> list[Any]:
    """The keys of episodes stored as demo_0, demo_1, ..., in order."""
    keys_by_pattern = defaultdict(list)
    for key in sorted(content, key=get_natural_sort_key):
        keys_by_pattern[re.sub(r"\d+", "#", re.sub(r"[0-9a-f]{32}", "0", str(key)))].append(key)  # Dreamer adds a UUID.
    for pattern, keys in keys_by_pattern.items():
        if "#" not in pattern or pattern == "arr_#" or get_role(pattern.replace("#", "")) in VECTOR_ROLES:
            continue
        values = [content[key] for key in keys]
        are_records = all(isinstance(transpose_records(value), dict) for value in values)
        if are_records or (pattern != "#" and len(keys) == len(content) and are_similar_matrices(values)):
            return keys
    return []


def nest_numbered_arrays(content: dict[Any, Any]) -> dict[Any, Any]:
    """A copy in which d3rlpy's observations_0, actions_0, observations_1, ... are grouped by episode."""
    matches = {key: match for key in content if (match := NUMBERED_NAME.fullmatch(str(key)))}
    obs = {int(match[2]): content[key] for key, match in matches.items() if get_role(match[1]) == "observations"}
    nested = dict(content)
    if 0 in obs and are_similar_matrices(list(obs.values())):
        for key, match in matches.items():
            if int(match[2]) in obs:
                nested.setdefault(f"episode_{match[2]}", {})[match[1]] = nested.pop(key)
    return nested


def name_columns(content: Any) -> NamedArrays:
    """Name the last axis of a bare array, or of a list of arrays, "0", "1", ..."""
    shape = get_shape(content)
    if len(shape) < 2:
        return {"0": content} if shape else {}
    if is_sequence(content) and len(shape) > 2:
        matrices = [np.asarray(episode) for episode in content]
        if len({matrix.shape[1:] for matrix in matrices}) > 1:
            return {str(index): matrix for index, matrix in enumerate(matrices)}
        return {str(index): [matrix[..., index] for matrix in matrices] for index in range(shape[-1])}
    if is_sequence(content) and len(set(map(len, content))) > 1:
        return {"0": content}
    return {str(index): column for index, column in enumerate(np.moveaxis(np.asarray(content), -1, 0))}
