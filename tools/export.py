"""Write any script's policy as an ONNX model, from a batch of raw observations to actions in the environment's units.

python tools/export.py runs/my-run --out policy.onnx
"""

import contextlib
import copy
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parent))
from policy_file import LeafSpace, SavedPolicy, decode_categories, iterate_leaves, load_policy, read_obs_space

INSTALL_COMMAND = "pip install onnx onnxscript onnxruntime"
N_SAMPLED_INPUTS = 16
TOLERANCE = 1e-3  # A fraction of the action range. Rounding errors are far smaller, and a wrong graph's far larger.
MAX_ROUNDING_ERROR = 2e-4  # Of the network's output. Above it, the model keeps float64.


class Actor(nn.Module):
    """The policy in tensor functions only, with one input for each leaf of the observation space."""

    def __init__(self, policy: SavedPolicy, leaves: list[LeafSpace]) -> None:
        super().__init__()
        self.policy = policy
        self.leaves = leaves

    def flatten(self, inputs: tuple[Tensor, ...]) -> Tensor:
        pieces = []
        for leaf, batch in zip(self.leaves, inputs, strict=True):
            piece = batch.reshape(batch.shape[0], -1)
            if leaf.is_one_hot:
                components, values = map(torch.tensor, leaf.get_one_hot_columns())
                piece = piece.long().index_select(1, components) == values
            pieces.append(piece.double())
        return torch.cat(pieces, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        output, space = self.policy.network(self.flatten(inputs)), self.policy.action_space
        if self.policy.is_discrete:
            categories = self.policy.action_categories
            logits = output.split([len(values) for values in categories], -1)
            actions = torch.stack([component.argmax(-1) for component in logits], -1)
            actions = actions + torch.tensor([int(values[0]) for values in categories])
        else:
            low, high = map(torch.tensor, self.policy.action_range)
            lower_bound, upper_bound = map(torch.tensor, self.policy.action_bounds)
            actions = low + (output.double() + 1) / 2 * (high - low)
            actions = actions.maximum(lower_bound).minimum(upper_bound)
        return actions.to(getattr(torch, space.dtype)).reshape(-1, *space.shape)


def get_input_leaves(policy: SavedPolicy) -> list[LeafSpace]:
    if policy.obs_leaves:
        return policy.obs_leaves
    from shared_blocks import serialize_space

    try:
        return list(iterate_leaves(serialize_space(read_obs_space(policy.env_id))))
    except ValueError:
        print(f"Note: format 1 stores no spaces and {policy.env_id} cannot be created, so the input is flattened.")
        return [LeafSpace((), "Box", "float32", [policy.obs_dim])]


def make_test_inputs(policy: SavedPolicy, leaves: list[LeafSpace]) -> tuple[Tensor, ...]:
    """The stored observations, and samples near the training data. Far from it, clipping would hide a wrong graph."""
    mean, std = np.zeros(policy.obs_dim), np.ones(policy.obs_dim)
    if len(policy.example_obs):
        mean, std = policy.example_obs.mean(0), policy.example_obs.std(0)
    with contextlib.suppress(KeyError, ValueError):  # An edited script may have another normalizer.
        mean[:], std[:] = (policy.weights[f"normalise.{name}"].numpy() for name in ("mean", "std"))
    samples = np.random.default_rng(0).normal(mean, std, (N_SAMPLED_INPUTS, policy.obs_dim))
    rows, inputs = np.concatenate([policy.example_obs, samples]), []
    for leaf in leaves:
        width = len(leaf.get_one_hot_columns()[0]) if leaf.is_one_hot else leaf.size
        batch, rows = rows[:, :width], rows[:, width:]
        if leaf.is_one_hot:
            batch = np.array([decode_categories(row, leaf.get_categories()) for row in batch])
        inputs.append(torch.tensor(batch.astype(leaf.dtype).reshape(-1, *leaf.shape)))
    return tuple(inputs)


def run_row_by_row(policy: SavedPolicy, obs: Tensor) -> Tensor:
    return torch.cat([policy.network(row[None].clone()) for row in obs])


def supports_batches(policy: SavedPolicy, obs: Tensor) -> bool:
    """The calls were traced on one observation, so a size such as len(x) is the constant 1 in them."""
    expected = run_row_by_row(policy, obs)
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        outputs = policy.network(obs.clone())
        return outputs.shape == expected.shape and outputs.allclose(expected, rtol=1e-3, atol=1e-5)
    return False


def needs_float64(policy: SavedPolicy, obs: Tensor) -> bool:
    """Whether errors of float32's precision in the observation change the output, as they do for a latitude."""
    signs = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], obs.shape))
    expected = run_row_by_row(policy, obs)
    outputs = run_row_by_row(policy, obs * (1 + signs * torch.finfo(torch.float32).eps))
    return bool((outputs - expected).abs().max() > MAX_ROUNDING_ERROR * expected.abs().max().clamp(min=1))


def convert_to_float32(graph: Any) -> None:
    """Replace float64 by float32 in every type, constant and cast of an ONNX graph."""
    from onnx import TensorProto, numpy_helper

    tensors = list(graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name in ("to", "dtype", "stash_type") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("t"):
            tensors.append(attribute.t)
        if attribute.HasField("g"):
            convert_to_float32(attribute.g)
    for tensor in tensors:
        if tensor.data_type == TensorProto.DOUBLE:
            with np.errstate(over="ignore"):  # A bound that overflows is rightly infinite.
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def restore_float64_inputs(graph: Any, leaves: list[LeafSpace]) -> None:
    """Make each input of a float64 space take the environment's own observations, through one cast."""
    from onnx import TensorProto, helper

    for value, leaf in zip(graph.input, leaves, strict=True):
        if leaf.dtype == "float64":
            cast_name = f"{value.name}/float32"
            for node in graph.node:
                node.input[:] = [cast_name if name == value.name else name for name in node.input]
            graph.node.insert(0, helper.make_node("Cast", [value.name], [cast_name], to=TensorProto.FLOAT))
            value.type.tensor_type.elem_type = TensorProto.DOUBLE


def wrap_in_scan(model: Any) -> None:
    """Turn a model of one observation into a model of a batch, with ONNX's Scan."""
    from onnx import compose, helper, numpy_helper

    def add_batch_axis(value: Any) -> Any:
        tensor = value.type.tensor_type
        shape = ["batch", *(size.dim_value for size in tensor.shape.dim[1:])]
        return helper.make_tensor_value_info(value.name, tensor.elem_type, shape)

    inputs = [add_batch_axis(value) for value in model.graph.input]
    outputs = [add_batch_axis(value) for value in model.graph.output]
    body = compose.add_prefix_graph(model.graph, "body/")
    scan_inputs = [f"scan/{value.name}" for value in inputs]
    nodes = [
        *(helper.make_node("Unsqueeze", [value.name, "axis"], [f"scan/{value.name}"]) for value in inputs),
        helper.make_node("Scan", scan_inputs, ["scan/action"], body=body, num_scan_inputs=len(inputs)),
        helper.make_node("Squeeze", ["scan/action", "axis"], ["action"]),
    ]
    axis = numpy_helper.from_array(np.array([1], np.int64), "axis")
    model.graph.CopyFrom(helper.make_graph(nodes, "policy", inputs, outputs, [axis]))


def convert_to_onnx(actor: Actor, inputs: tuple[Tensor, ...]) -> Any:
    is_batched = supports_batches(actor.policy, actor.flatten(inputs))
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            actor.eval(),
            inputs if is_batched else tuple(tensor[:1] for tensor in inputs),
            input_names=[leaf.name for leaf in actor.leaves],
            output_names=["action"],
            dynamic_shapes=(tuple({0: batch} for _ in inputs),) if is_batched else None,
            optimize=False,  # The optimizer removes a shift that is merely close to 0, or a scale close to 1.
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, which contain local paths.
    if not is_batched:
        wrap_in_scan(model)
    return model


def get_dtype(value: Any) -> np.dtype:
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def matches_policy(model: Any, actor: Actor, inputs: tuple[Tensor, ...]) -> bool:
    """Whether the model, under ONNX Runtime, returns the actions that load_policy does."""
    import onnxruntime

    policy = actor.policy
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    pairs = zip(model.graph.input, inputs, strict=True)
    feed = {value.name: batch.numpy().astype(get_dtype(value)) for value, batch in pairs}
    (actions,) = session.run(None, feed)
    expected = np.array([policy.act(row) for row in actor.flatten(inputs).numpy()])
    margin = 0 if policy.is_discrete else TOLERANCE * np.ptp(policy.action_range, 0).reshape(policy.action_space.shape)
    return actions.shape == expected.shape and np.allclose(actions, expected, rtol=0, atol=margin)


def build_model(actor: Actor, float32_inputs: bool) -> Any:
    """The checked model, in float32 if that is precise enough. None if it does not match the policy."""
    inputs = make_test_inputs(actor.policy, actor.leaves)
    model = convert_to_onnx(actor, inputs)
    if not needs_float64(actor.policy, actor.flatten(inputs)):
        float32_model = copy.deepcopy(model)
        convert_to_float32(float32_model.graph)
        if not float32_inputs:
            restore_float64_inputs(float32_model.graph, actor.leaves)
        if matches_policy(float32_model, actor, inputs):
            return float32_model
    if not matches_policy(model, actor, inputs):
        return None
    print("Note: float32 cannot resolve this policy's observations or actions, so the model contains float64.")
    return model


def export_policy(run: Path, /, out: Path = Path("policy.onnx"), float32_inputs: bool = False) -> None:
    """Write a policy as an ONNX model, after checking its actions under ONNX Runtime.

    Args:
        run: A policy.pt, or its run directory.
        out: A new file for the model.
        float32_inputs: Take float32 even if the observation space is float64, for runtimes without that type.
    """
    import onnxruntime  # noqa: F401
    import onnxscript  # noqa: F401  # Report a missing package before the slow part.

    if out.exists():
        raise ValueError(f"--out must be a new file, and {out} already exists.")
    policy = load_policy(run)
    actor = Actor(policy, get_input_leaves(policy))
    try:
        model = build_model(actor, float32_inputs)
    except Exception as error:  # The exporter and the runtime raise many types.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"ONNX cannot express this policy: {cause:.300}\nUse load_policy, or other layers.") from error
    if model is None:
        raise ValueError("The ONNX model's actions differ from the policy's, so it was not written. Use load_policy.")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(model.SerializeToString())
    print(f"Model: {out}")
    values, leaves = [*model.graph.input, *model.graph.output], [*actor.leaves, policy.action_space]
    for value, leaf in zip(values, leaves, strict=True):
        print(f"  {value.name}: {get_dtype(value)} [{', '.join(['batch', *map(str, leaf.shape)])}]")


def main() -> None:
    sys.path.append(os.getcwd())  # For an env_id of the form module:Env-v0
    try:
        tyro.cli(export_policy)
    except ModuleNotFoundError as error:
        sys.exit(f"Exporting needs {error.name}. Run: {INSTALL_COMMAND}")
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
