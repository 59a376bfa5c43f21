"""Rebuild a network from the PyTorch calls traced in a policy.pt. Only the functions listed here are executed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

NAMESPACES = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.functional": torch.functional,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}

# Each is allowed in any namespace, and so is its in-place variant. None samples in evaluation mode, takes a
# callback, or accesses a file or raw memory.
LAYERS = """
    linear bilinear embedding embedding_bag one_hot conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d lp_pool2d lp_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d layer_norm rms_norm batch_norm group_norm instance_norm local_response_norm normalize dropout
    dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout pad interpolate fold unfold pixel_shuffle
    pixel_unshuffle channel_shuffle grid_sample affine_grid scaled_dot_product_attention multi_head_attention_forward
    gru lstm rnn_tanh rnn_relu gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell
"""
ACTIVATIONS = """
    relu relu6 leaky_relu prelu rrelu elu selu celu gelu glu silu mish tanh sigmoid logsigmoid hardtanh hardsigmoid
    hardswish hardshrink softshrink tanhshrink softplus softsign threshold softmax softmin log_softmax
"""
ARITHMETIC = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod neg negative positive abs
    absolute sign sgn copysign pow square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logaddexp logit
    expit xlogy erf erfc erfinv sin cos tan asin acos atan atan2 arcsin arccos arctan arctan2 sinh cosh asinh acosh
    atanh arctanh sinc hypot deg2rad rad2deg floor ceil round trunc frac clamp clip clamp_min clamp_max maximum minimum
    fmax fmin lerp addcmul addcdiv nan_to_num where masked_fill heaviside eq ne lt le gt ge isnan isinf isfinite
    isclose logical_and logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_not bitwise_xor matmul mm bmm
    mv dot vdot inner outer addmm addmv baddbmm einsum tensordot cross kron cdist cosine_similarity pairwise_distance
    sum mean prod std var std_mean var_mean norm vector_norm max min amax amin aminmax argmax argmin median logsumexp
    all any cumsum cumprod diff sort argsort topk bucketize searchsorted fft ifft rfft irfft view_as_real angle
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __rtruediv__ __rdiv__
    __itruediv__ __idiv__ __floordiv__ __rfloordiv__ __ifloordiv__ __mod__ __rmod__ __imod__ __pow__ __rpow__ __ipow__
    __matmul__ __rmatmul__ __neg__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __iand__
    __ior__ __invert__
"""
SHAPES_AND_INDEXING = """
    __getitem__ __setitem__ view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze t transpose
    swapaxes swapdims permute movedim moveaxis expand expand_as broadcast_to broadcast_tensors repeat repeat_interleave
    tile cat concat concatenate stack hstack vstack dstack column_stack chunk split split_with_sizes tensor_split hsplit
    unbind narrow select index_select index_add index_copy index_fill gather scatter scatter_add take_along_dim flip
    roll tril triu diag diagonal diag_embed meshgrid atleast_1d atleast_2d clone contiguous detach copy fill zero cpu to
    type type_as float double half bfloat16 long int bool tensor as_tensor zeros ones full empty eye arange linspace
    logspace zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_tensor
"""
PURE_FUNCTIONS = frozenset(f"{LAYERS} {ACTIVATIONS} {ARITHMETIC} {SHAPES_AND_INDEXING}".split())
PROPERTIES = {f"torch.Tensor.{name}.__get__": name for name in ("T", "mT", "data", "real", "imag")}

# The results of these queries are constants in the later calls, so they must not depend on the observation.
SHAPE_QUERIES = {"shape", "size", "numel", "nelement", "nbytes", "stride", "is_contiguous", "__len__"}
TYPE_QUERIES = {"dim", "ndimension", "type", "is_floating_point", "is_complex", "__get__"}
PRINTING = {"__repr__", "__format__"}
# The number of their outputs depends on the input's shape.
SPLITS = {"unbind", "split", "chunk"}
# Their output has the first argument's shape, whatever the shape of the indices.
SCATTERS = {"index_add", "index_copy", "index_fill", "scatter", "scatter_add"}

Network = Callable[[Tensor], Tensor]


class Operation(NamedTuple):
    function: Callable
    get_args: Callable[[list], list]  # Both take the tensors computed so far.
    get_kwargs: Callable[[list], dict]


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_tensors(item)
    elif isinstance(value, slice):
        yield from iterate_tensors([value.start, value.stop, value.step])


def get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Dependencies:
    """Tracks which traced tensors have values, and which have shapes, that depend on the observation."""

    def __init__(self, obs: Tensor) -> None:
        self.storages = {get_storage_address(obs)}  # By storage, because views share their values.
        self.dynamic_shape_ids: set[int] = set()

    def has_dynamic_value(self, value: Any) -> bool:
        return any(get_storage_address(tensor) in self.storages for tensor in iterate_tensors(value))

    def has_dynamic_shape(self, value: Any) -> bool:
        return any(id(tensor) in self.dynamic_shape_ids for tensor in iterate_tensors(value))

    def returns_dynamic_shape(self, function: str, args: tuple, kwargs: dict) -> bool:
        if function in SCATTERS or (function.endswith("_") and not function.endswith("__")):
            return self.has_dynamic_shape(args[:1])
        if self.has_dynamic_shape([args, kwargs]):
            return True
        if function == "arange" or (function in ("where", "one_hot") and len(args) + len(kwargs) == 1):
            return self.has_dynamic_value([args, kwargs])
        if function in ("repeat_interleave", "tensor_split"):
            return self.has_dynamic_value([args[1:] or args, kwargs])
        tensors = [tensor for tensor in iterate_tensors([args, kwargs]) if self.has_dynamic_value(tensor)]
        if function == "__getitem__":
            masks = [index for index in iterate_tensors(args[1]) if index.dtype in (torch.bool, torch.uint8)]
            return self.has_dynamic_value(masks)
        return any(tensor.ndim == 0 and not tensor.is_floating_point() for tensor in tensors)  # It may be a size.

    def add_call(self, function: str, args: tuple, kwargs: dict, outputs: list[Tensor]) -> None:
        if self.returns_dynamic_shape(function, args, kwargs):
            self.dynamic_shape_ids.update(id(tensor) for tensor in outputs if tensor.ndim)
        if self.has_dynamic_value([args, kwargs]):
            self.storages.update(map(get_storage_address, outputs or args[:1]))


def find_allowed_function(name: str) -> Callable | None:
    if name in PROPERTIES:
        return lambda tensor: getattr(tensor, PROPERTIES[name])
    namespace, _, function = name.rpartition(".")
    if namespace in NAMESPACES and (function in PURE_FUNCTIONS or function.removesuffix("_") in PURE_FUNCTIONS):
        return getattr(NAMESPACES[namespace], function, None)
    return None


def compile_template(template: Any, indices: dict[int, int]) -> Callable[[list], Any]:
    """A function that returns `template` with each traced tensor replaced by its value in the current call."""
    if not any(id(tensor) in indices for tensor in iterate_tensors(template)):
        return lambda _: template
    if isinstance(template, Tensor):
        index = indices[id(template)]
        return lambda values: values[index]
    if isinstance(template, dict):
        getters_by_key = {key: compile_template(item, indices) for key, item in template.items()}
        return lambda values: {key: get(values) for key, get in getters_by_key.items()}
    if isinstance(template, slice):
        raise ValueError("it slices by a computed tensor")
    container = list if isinstance(template, list) else tuple
    getters = [compile_template(item, indices) for item in template]
    return lambda values: container([get(values) for get in getters])


def run_operations(operations: list[Operation], get_output: Callable[[list], Tensor], obs: Tensor) -> Tensor:
    values = [obs]
    for function, get_args, get_kwargs in operations:
        result = function(*get_args(values), **get_kwargs(values))
        if isinstance(result, Tensor):
            values.append(result)
        else:
            values.extend(iterate_tensors(result))
    return get_output(values)


def describe_host_read(function: str) -> str:
    if function in ("numpy", "__array__"):
        return "it passes a tensor through NumPy"
    if function in ("__bool__", "is_nonzero", "equal", "allclose"):
        return "it branches on a tensor's value"
    return f"it reads a tensor's value into Python, with {function:.40}"


def compile_calls(calls: list[tuple], traced_input: Tensor, traced_output: Tensor) -> Network:
    """The function from `traced_input` to `traced_output`. A tensor that no call produced is a constant."""
    dependencies = Dependencies(traced_input)
    indices, value_count, operations = {id(traced_input): 0}, 1, []
    for name, args, kwargs, result in calls:
        kwargs = kwargs or {}
        outputs = list(iterate_tensors(result))
        is_dynamic = dependencies.has_dynamic_value([args, kwargs])
        function = str(name).rpartition(".")[2]
        query = str(name).removesuffix(".__get__").rpartition(".")[2]
        if query in SHAPE_QUERIES | SPLITS and dependencies.has_dynamic_shape([args, kwargs]):
            raise ValueError(f"it uses {query} on a tensor whose shape depends on the observation, as after a mask")
        if not outputs and function != "__setitem__":
            if is_dynamic and function not in SHAPE_QUERIES | TYPE_QUERIES | PRINTING:
                raise ValueError(describe_host_read(function))
            continue
        if name is None and not is_dynamic:  # PyTorch's own reparameterizations, such as weight normalization.
            continue
        allowed_function = find_allowed_function(str(name))
        if allowed_function is None:
            raise ValueError(f"it calls {name or 'a private function'!s:.80}, which is not a known pure function")
        operations.append(Operation(allowed_function, *(compile_template(x, indices) for x in (args, kwargs))))
        dependencies.add_call(function, args, kwargs, outputs)
        for tensor in outputs:
            indices[id(tensor)] = value_count
            value_count += 1
    if not dependencies.has_dynamic_value(traced_output):
        raise ValueError("part of it runs outside PyTorch's Python functions, as TorchScript does")
    return functools.partial(run_operations, operations, compile_template(traced_output, indices))


def rebuild_network(saved: dict[str, Any]) -> Network:
    """The network, from a float64 batch of one observation to its output. Raises ValueError with the reason if none."""
    network = compile_calls(saved["calls"], saved["input"], saved["output"])
    constants = list(iterate_tensors(saved["calls"]))
    versions = [tensor._version for tensor in constants]
    rng_state = torch.get_rng_state()
    with torch.no_grad(), torch.random.fork_rng([]):
        outputs = torch.cat([network(obs[None].to(saved["input"], copy=True)) for obs in saved["example_obs"]])
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise ValueError("it samples random numbers in evaluation mode")
    if versions != [tensor._version for tensor in constants]:
        raise ValueError("it modifies its own state in forward")
    expected = saved["example_outputs"]
    atol = 1e-4 * max(1, float(expected.abs().max()))  # Rounding errors grow with the largest logit.
    if outputs.shape != expected.shape or not outputs.allclose(expected, rtol=1e-3, atol=atol):
        raise ValueError("its calls do not reproduce the outputs saved with them")
    return network
