"""Read pickles and torch.save files as plain data. A stub replaces each class or function that they name."""

import io
import math
import pickle
import re
import warnings
from collections import deque
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .arrays import ConversionError, check_size, compute_unpacked_size, is_sequence


class DtypeStub:
    """NumPy trusts a pickled dtype's state, and a forged one corrupts memory. This takes only the byte order."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.names or self.dtype.shape:
            raise ValueError("NumPy never pickles a compound type this way")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class CheckedArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if isinstance(data, list) and len(data) != math.prod(shape):
            raise ValueError("an array's item count does not match its shape")
        super().__setstate__((1, shape, dtype.dtype, is_fortran, data))


def rebuild_scalar(dtype: DtypeStub, data: bytes | str) -> Any:
    return rebuild_array(data.encode("latin1") if isinstance(data, str) else data, dtype, (1,), "C")[0]


def rebuild_array(data: bytes, dtype: DtypeStub, shape: tuple[int, ...], order: Any, axes: Any = None) -> np.ndarray:
    array = np.frombuffer(memoryview(data).tobytes(), dtype.dtype)  # A copy, since the pickle could free the original.
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


def rebuild_tensor(storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
    import torch

    return torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage).as_strided(shape, strides, offset)


def load_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


STUBS: dict[str, Any] = {
    "numpy.ndarray": lambda: None,  # Only referenced, like a defaultdict's factory below.
    "numpy.dtype": DtypeStub,
    "collections.defaultdict": lambda *_: {},
}
for core in ("numpy.core", "numpy._core"):
    STUBS[f"{core}.multiarray._reconstruct"] = lambda *_: CheckedArray(0)
    STUBS[f"{core}.multiarray.scalar"] = rebuild_scalar
    STUBS[f"{core}.numeric._frombuffer"] = rebuild_array
for builtins in ("builtins", "__builtin__"):
    STUBS[f"{builtins}.bytes"] = lambda: b""
    STUBS |= {f"{builtins}.{factory}": lambda: None for factory in ("list", "dict", "int", "float")}

# torch.load has its own versions of these, or cannot fill them.
PICKLE_STUBS: dict[str, Any] = STUBS | {
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.deque": deque,
    "torch._utils._rebuild_tensor_v2": rebuild_tensor,
    "torch.storage._load_from_bytes": load_storage,
}


def make_unsafe_object_error(name: str) -> ConversionError:
    return ConversionError(
        f"it holds {name!r:.80}, which is not plain data. Nothing was executed.\n"
        "Load it where its code is installed, and resave it with one row per step: "
        'np.savez("steps.npz", observations=o, actions=a, rewards=r, terminals=terminated, timeouts=truncated)'
    )


class PlainUnpickler(pickle._Unpickler):
    """It extends Python's unpickler because the C one lets a single damaged byte claim gigabytes."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == "imitation.data.types":
            return dict
        if f"{module}.{name}" not in PICKLE_STUBS:
            raise make_unsafe_object_error(f"{module}.{name}")
        return PICKLE_STUBS[f"{module}.{name}"]

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, DtypeStub | CheckedArray | dict):
            raise ValueError(f"it sets the state of a {type(target).__name__}")
        set_state = target.update if isinstance(target, dict) else target.__setstate__
        set_state(state)

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: load_build,
        pickle.BYTEARRAY8[0]: lambda self: self.append(self.read(int.from_bytes(self.read(8), "little"))),
    }


def to_plain_data(value: Any) -> Any:
    """Tensors as arrays, and arrays of objects as lists."""
    if isinstance(value, dict):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return to_plain_data(value.tolist()) if value.dtype == object else value
    if is_sequence(value):
        items = [to_plain_data(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if hasattr(value, "detach"):
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    return value


def read_pickle(file: Any) -> Any:
    """A recorder may dump each episode in turn into one file, which gives a list of them."""
    dumps = []
    while file.peek(1):
        dumps.append(PlainUnpickler(file, encoding="latin1").load())  # Python 2 wrote arrays' bytes as text.
    check_size(compute_unpacked_size(dumps))
    return to_plain_data(dumps if len(dumps) > 1 else dumps[0])


def read_torch(path: Path) -> Any:
    import torch

    allowed: Any = [CheckedArray, *((stub, name) for name, stub in STUBS.items())]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        raise make_unsafe_object_error(match[1] if match else "an object") from None
    check_size(compute_unpacked_size(content))
    return to_plain_data(content)
