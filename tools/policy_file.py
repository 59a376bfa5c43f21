"""Load any script's policy.pt as a function from an observation to an action. No code in the file is executed."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING or not __package__:
    from policy_calls import rebuild_network
else:
    from .policy_calls import rebuild_network

FORMAT_VERSION = 3
REWRITE_HINT = "Write Policy.forward with PyTorch's tensor functions only, and torch.where(condition, a, b) to branch."


class LeafSpace(NamedTuple):
    """A space other than Dict and Tuple, and the keys that lead to it inside those."""

    keys: tuple
    kind: str
    dtype: str
    shape: list[int]
    start: Any = 0
    n: Any = 0
    nvec: Any = 0

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.keys)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_one_hot(self) -> bool:
        """Whether Gymnasium flattens it to one-hot components."""
        return self.kind in ("Discrete", "MultiDiscrete")

    def get_categories(self) -> list[np.ndarray]:
        """The possible values of each component. A Box has none."""
        if self.kind == "Box":
            return []
        if self.kind == "MultiBinary":
            return [np.arange(2)] * self.size
        counts = np.ravel(self.n if self.kind == "Discrete" else self.nvec)
        return [start + np.arange(count) for start, count in zip(np.ravel(self.start), counts, strict=True)]

    def get_one_hot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """For each one-hot column, the index of its component and the value that it represents."""
        categories = self.get_categories()
        return np.repeat(np.arange(self.size), list(map(len, categories))), np.concatenate(categories)


def iterate_leaves(serialized: Any, keys: tuple = ()) -> Iterator[LeafSpace]:
    """The leaves of a serialized space, in the order in which Gymnasium flattens them."""
    if isinstance(serialized, tuple):
        leaf = LeafSpace(keys, *serialized)
        if leaf.kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
            raise ValueError(f"its observations contain a {leaf.kind} space, which only Gymnasium can flatten")
        yield leaf
    else:
        for key, child in serialized.items() if isinstance(serialized, dict) else enumerate(serialized):
            yield from iterate_leaves(child, (*keys, key))


def make_flattener(leaves: list[LeafSpace]) -> Callable[[Any], np.ndarray]:
    encodings = [(leaf, leaf.get_one_hot_columns() if leaf.is_one_hot else None) for leaf in leaves]

    def flatten(observation: Any) -> np.ndarray:
        pieces = []
        for leaf, one_hot_columns in encodings:
            value = observation
            for key in leaf.keys:
                value = value[key]
            piece = np.asarray(value, np.float64).ravel()
            if len(piece) != leaf.size:
                raise ValueError(f"{leaf.name} has {len(piece)} elements, expected {leaf.size}")
            if one_hot_columns:
                components, values = one_hot_columns
                piece = (piece[components] == values).astype(np.float64)
                if piece.sum() != leaf.size:
                    raise ValueError(f"{leaf.name} is {value}, which is outside its space")
            pieces.append(piece)
        return np.concatenate(pieces)

    return flatten


def decode_categories(scores: np.ndarray, categories: list[np.ndarray]) -> np.ndarray:
    """The value with the highest score in each component, from the components' concatenated scores."""
    chosen, offset = [], 0
    for values in categories:
        chosen.append(values[scores[offset : offset + len(values)].argmax()])
        offset += len(values)
    return np.array(chosen)


@dataclass
class SavedPolicy:
    """Call it with one raw observation, to get one deterministic action for `env.step`."""

    env_id: str
    network: Callable[[Tensor], Tensor]  # From a flat float64 batch to logits, or to actions scaled to [-1, 1].
    weights: dict[str, Tensor]
    obs_dim: int
    obs_leaves: list[LeafSpace] | None  # Format 1 describes only Box observations.
    action_space: LeafSpace
    action_range: np.ndarray  # (2, action_dim), the actions that -1 and 1 are scaled to. Only for Box actions.
    action_bounds: np.ndarray  # (2, action_dim), never exceeded. Only for Box actions.
    example_obs: np.ndarray  # (n, obs_dim), real observations. Formats 1 and 2 have none.
    env_kwargs: tuple[str, ...] = ()
    spec_kwargs: dict[str, str] = field(default_factory=dict)  # The repr of each argument that the environment got.
    wrappers: tuple[str, ...] = ()
    horizon: int | None = None

    @property
    def is_discrete(self) -> bool:
        return self.action_space.kind != "Box"

    @functools.cached_property
    def action_categories(self) -> list[np.ndarray]:
        return self.action_space.get_categories()

    @functools.cached_property
    def flatten(self) -> Callable[[Any], Any]:
        if self.obs_leaves:
            return make_flattener(self.obs_leaves)
        from gymnasium.spaces import flatten

        return functools.partial(flatten, read_obs_space(self.env_id))

    def __call__(self, observation: Any) -> Any:
        if isinstance(observation, np.ndarray) and observation.shape == (self.obs_dim,):
            return self.act(observation)
        try:
            flat_obs = self.flatten(observation)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"The policy, from {self.env_id}, cannot read this observation: {error!r}.") from error
        return self.act(flat_obs)

    def act(self, flat_obs: np.ndarray) -> Any:
        batch = np.array(flat_obs, np.float64, ndmin=2)  # A copy, because an edited network may work in place.
        output = self.network(torch.from_numpy(batch)).detach().numpy()[0]
        if self.is_discrete:
            return self.to_env_action(decode_categories(output, self.action_categories))
        low, high = self.action_range
        return self.to_env_action(low + (output + 1) / 2 * (high - low))

    def to_env_action(self, action: np.ndarray) -> Any:
        """Clip a flat action to the bounds, and give it the action space's shape and dtype."""
        if self.action_space.kind == "Discrete":
            return int(action[0])
        if not self.is_discrete:
            action = action.clip(self.action_bounds[0], self.action_bounds[1])
        return action.astype(self.action_space.dtype).reshape(self.action_space.shape)


def read_obs_space(env_id: str) -> Any:
    """Format 1 stores neither the order of a Dict's keys nor the start of a Discrete, so create the environment."""
    import gymnasium as gym

    try:
        with warnings.catch_warnings(action="ignore"), gym.make(env_id) as env:
            return env.observation_space
    except Exception as error:
        raise ValueError(f"format 1 stores no spaces, and {env_id} cannot be created. Flatten it first") from error


def get_action_range(saved: dict[str, Any]) -> np.ndarray:
    return np.array([np.ravel(saved["actions"].get(name, [])) for name in ("low", "high")], np.float64)


def parse_format_1(saved: dict[str, Any]) -> SavedPolicy:
    """Every network of that format is a normalizer and two hidden ReLU layers."""
    weights, actions = saved["weights"], saved["actions"]
    mean, std, clip = weights["normalise.mean"], weights["normalise.std"], float(weights["normalise.clip"])
    first, second, last = ((weights[f"net.{i}.weight"], weights[f"net.{i}.bias"]) for i in (0, 2, 4))
    if "start" in actions:
        action_space = LeafSpace((), "Discrete", "int64", [], actions["start"], len(last[1]))
    else:
        action_space = LeafSpace((), "Box", actions["dtype"], list(np.shape(actions["low"])))
    is_squashed = saved["squashed"]

    def run_network(obs: Tensor) -> Tensor:
        x = ((obs.float() - mean) / std).clamp(-clip, clip)
        x = F.linear(x, *first).relu()
        x = F.linear(x, *second).relu()
        x = F.linear(x, *last)
        return x[:, : action_space.size].tanh() if is_squashed else x

    return SavedPolicy(
        env_id=saved["env_id"],
        network=run_network,
        weights=weights,
        obs_dim=len(mean),
        obs_leaves=[LeafSpace((), "Box", "float32", [len(mean)])] if saved["box_observations"] else None,
        action_space=action_space,
        action_range=get_action_range(saved),
        action_bounds=get_action_range(saved),
        example_obs=np.zeros((0, len(mean))),
    )


def parse_traced_format(saved: dict[str, Any]) -> SavedPolicy:
    """Formats 2 and 3, which store the calls of a forward pass."""
    obs_dim = saved["input"].shape[1]
    obs_leaves = list(iterate_leaves(saved["observation_space"]))
    calls = [(name, replace_numpy(args), kwargs, result) for name, args, kwargs, result in saved["calls"]]
    if saved["format_version"] == 2:  # It was traced on zeros, and clips to the action range.
        examples = {"example_obs": torch.zeros_like(saved["input"]), "example_outputs": saved["output"]}
        example_obs, action_bounds = np.zeros((0, obs_dim)), get_action_range(saved)
        if saved["env_id"] == "none":  # The stored dtype is not the data's.
            obs_leaves = [leaf._replace(dtype="float64") for leaf in obs_leaves]
    else:
        examples = {}
        example_obs, action_bounds = saved["example_obs"].numpy(), np.array(saved["action_bounds"], np.float64)
    return SavedPolicy(
        env_id=saved["env_id"],
        network=rebuild_network(saved | examples | {"calls": calls}),
        weights=saved["weights"],
        obs_dim=obs_dim,
        obs_leaves=obs_leaves,
        action_space=LeafSpace((), *saved["action_space"]),
        action_range=get_action_range(saved),
        action_bounds=action_bounds,
        example_obs=example_obs,
        env_kwargs=tuple(saved["env_kwargs"]),
        spec_kwargs=saved.get("spec_kwargs", {}),
        wrappers=tuple(saved["wrappers"]),
        horizon=saved.get("horizon"),
    )


class PickledNumpy:
    """Replaces a NumPy dtype or array in a call's arguments, because NumPy does not validate a pickle's state."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def decode(self, data: bytes) -> np.ndarray:  # For a dtype
        return np.frombuffer(data, self.state[1] + self.args[0])

    def to_tensor(self) -> Tensor:  # For an array
        _version, shape, dtype, is_fortran, data = self.state
        return torch.tensor(dtype.decode(data).reshape(shape, order="F" if is_fortran else "C"))


def replace_numpy(value: Any) -> Any:
    if isinstance(value, PickledNumpy):
        return value.to_tensor()
    return type(value)(map(replace_numpy, value)) if type(value) in (list, tuple) else value


# The objects that indexing, reductions and constants such as np.sqrt(2) leave in the calls.
SAFE_GLOBALS: list[Any] = [slice, range, (Ellipsis, "builtins.Ellipsis"), *torch.return_types.all_return_types]
SAFE_GLOBALS += [
    (lambda dtype, data: dtype.decode(data).item(), "numpy._core.multiarray.scalar"),
    *((PickledNumpy, f"numpy.{name}") for name in ("dtype", "ndarray", "_core.multiarray._reconstruct")),
]


def read_policy_file(path: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals(SAFE_GLOBALS):
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            return saved | {"format_version": int(saved["format_version"]), "actions": saved["actions"]}
        except Exception as error:  # A corrupt file can raise any type.
            message = f"{path} is not a policy.pt ({type(error).__name__}). Give that file, or its run directory."
            with contextlib.suppress(Exception):
                name, *_ = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                message = f"{path} contains {name:.80}, which is not plain data and was not run.\n{REWRITE_HINT}"
            raise ValueError(message) from error


def load_policy(path: str | Path) -> SavedPolicy:
    """A function from one raw observation to one deterministic action for `env.step`.

    `path` is a policy.pt or its run directory. Raises ValueError if it is not, or if the policy cannot be rebuilt.
    """
    path = Path(path, "policy.pt") if Path(path).is_dir() else Path(path)
    saved = read_policy_file(path)
    version = saved["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}; this tool reads up to {FORMAT_VERSION}. Update LeanIL.")
    try:
        return parse_format_1(saved) if version == 1 else parse_traced_format(saved)
    except ValueError as error:
        raise ValueError(f"The policy in {path} cannot be rebuilt: {error}.\n{REWRITE_HINT}") from error
    except Exception as error:
        raise ValueError(f"{path} is corrupt, or its calls fail in this PyTorch: {error!r:.200}.") from error
