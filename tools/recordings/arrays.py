"""The converter's error type and size limit, and functions on nested lists of arrays."""

import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

MAX_BYTES = 2**31


class ConversionError(Exception):
    """The cause and the fix, in one or two lines."""


def check_size(byte_count: float) -> None:
    if byte_count > MAX_BYTES:
        raise ConversionError(f"its unpacked size exceeds the limit of {MAX_BYTES / 2**30:g} GiB. Save fewer episodes.")


def compute_unpacked_size(value: Any, cache: dict[int, float] | None = None) -> float:
    """A pickle can reference one list many times, so each list is measured once and counted at every reference."""
    if isinstance(value, dict):
        items: Any = value.values()
    elif is_sequence(value):
        items = value.flat if isinstance(value, np.ndarray) else value
    else:
        return getattr(value, "nbytes", 8)
    cache = {} if cache is None else cache
    if id(value) not in cache:
        cache[id(value)] = 8 + sum(compute_unpacked_size(item, cache) for item in items)
    return cache[id(value)]


def collect_within_limit(items: Iterable[Any]) -> list[Any]:
    """Stops reading `items` as soon as their total size exceeds the limit."""
    collected, byte_count = [], 0.0
    for item in items:
        byte_count += compute_unpacked_size(item)
        check_size(byte_count)
        collected.append(item)
    return collected


def is_sequence(value: Any) -> bool:
    """Whether the items are Python objects, which may differ in shape."""
    return isinstance(value, list | tuple | deque) or (isinstance(value, np.ndarray) and value.dtype == object)


def get_first_item(sequence: Any) -> Any:
    return next((item for item in sequence if item is not None), None)


def get_shape(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists according to their first items."""
    if is_sequence(value):
        return (len(value), *get_shape(get_first_item(value)))
    return tuple(getattr(value, "shape", None) or ())


def get_natural_sort_key(name: Any) -> list[Any]:
    """Sorts demo_2 before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def format_names(names: Iterable[str], max_count: int = 16) -> str:
    single_line_names = [" ".join(name.split())[:60] for name in names]
    suffix = f" and {len(single_line_names) - max_count} more" if len(single_line_names) > max_count else ""
    return ", ".join(single_line_names[:max_count]) + suffix or "nothing"


def format_range(values: Any) -> str:
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"
