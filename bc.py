"""BC: behavioural cloning. Supervised learning of the expert's action a in each state s, with no interaction.

    The policy π maximises   E_expert[log π(a|s)]

Pomerleau, "Efficient Training of Artificial Neural Networks for Autonomous Navigation", 1991.
https://doi.org/10.1162/neco.1991.3.1.88

    python bc.py --n-traj 20

Departures from the paper, which steers a car from camera images:
- The policy is a distribution, categorical or Laplace, fitted to standardised states exactly as they were recorded.
- Weight decay keeps it smooth just off the demonstrations, where its own errors take it.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.4,<2", "mujoco<4.3", "tyro>=1", "tensorboard", "tqdm"]
# ///

from __future__ import annotations

import ast
import contextlib
import copy
import errno
import functools
import hashlib
import json
import math
import os
import pickle
import random
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, flatdim, flatten
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Clone an expert's actions."""

    env_id: str = "HalfCheetah-v4"  # Gymnasium task; module:Env-v0 imports the module first; none makes no task
    env_kwargs: tuple[str, ...] = ()  # NAME=VALUE arguments for the task's constructor
    demos: Path | None = None  # demonstration file (default: experts/<env-id>.pkl beside this script)
    n_traj: int | None = None  # episodes to learn from, drawn by the seed (default: all)
    subsample: Count = 1  # keep one transition in this many
    init_policy: Path | None = None  # a run whose policy to start from, which makes this run a hybrid
    max_action: float | None = None  # largest size of an action (default: the bounds, or a far smaller range in demos)
    total_steps: Count = 2_000_000  # demonstration samples to train on, repeats included
    seed: Whole = 1  # seed of the networks and the task
    run_dir: Path | None = None  # run folder, resumed if unfinished (default: a new one under runs/)
    cuda: bool = True  # use CUDA when present
    cuda_graphs: bool = True  # on CUDA, replay updates as captured graphs
    threads: int = torch.get_num_threads()  # cores to use
    eval_episodes: Whole = 20  # episodes of the final evaluation; 0 turns all evaluation off
    n_evals: Count = 4  # points on the evaluation curve

    batch_size: Count = 256  # samples per gradient step
    hidden: Count = 128  # width of the hidden layers
    lr: Amount = 1e-2  # initial learning rate, annealed to zero
    weight_decay: Amount = 0.3  # AdamW's decoupled weight decay
    validate_for: Share = 0.5  # share of the run for which a tenth of the episodes is held out, given 10 or more


def task_defaults(task: Task) -> dict:
    if task.discrete:
        return {"total_steps": 200_000}
    if task.obs_dim < 8:  # The demonstrations cover a small space well, and smoothing would only blur them.
        return {"total_steps": 500_000, "weight_decay": 0.01}
    return {}


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Makes every copy of the task, for training and for evaluation. Add your wrappers here."""
    return gym.make(env_id, **kwargs)


# --- shared: cloned-policy ---
class Policy(nn.Module):
    """π(a|s): categorical over one-hot actions, or a Laplace distribution for Box actions."""

    def __init__(self, normalise: Normalise, task: Task, hidden: int) -> None:
        super().__init__()
        self.normalise = normalise
        self.net = mlp(task.obs_dim, hidden, task.act_dim, gain=0.1)
        self.log_std = None if task.discrete else nn.Parameter(torch.full((task.act_dim,), -1.0))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits, or the central action. Evaluation and the saved policy act on this alone."""
        return self.net(self.normalise(obs))


# --- shared: cloning ---
def cloning_loss(policy: Policy, obs: Tensor, actions: Tensor) -> Tensor:
    """-E[log π(a|s)]. For Box actions it is a Laplace distribution's, up to a constant."""
    if policy.log_std is None:
        return F.cross_entropy(policy(obs), actions)
    # This fits the actions' median. Bounds skew an expert's noise, which moves their mean but not their median.
    return ((policy(obs) - actions).abs() / policy.log_std.exp() + policy.log_std).sum(-1).mean()


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# --- Training ---
def train(args: Args) -> dict:
    device, graphs = set_up(args.seed, args.cuda, args.cuda_graphs)
    task = make_task(args)
    flags = vars(args) | ({"eval_episodes": 0} if args.env_id == "none" else {})
    expert, facts = load_demos(flags, task, device, needs={"actions"})
    policy = Policy(Normalise(expert.obs), task, args.hidden).to(device)
    facts |= start_from(args.init_policy, policy, task)
    obs, actions, *_ = scale_actions(expert, task, args.max_action, narrow=not args.init_policy)
    optimiser = Adam(policy.parameters(), args.lr, args.weight_decay)
    envs = Envs(task)
    ends = expert.ended.cpu().nonzero() + 1
    first_held_out = int(ends[-1 - len(ends) // 10]) if len(ends) >= 10 else len(obs)
    n_rows = torch.tensor(0, device=device)  # A tensor, so that a CUDA graph sees it change.

    def clone() -> Tensor:
        rows = torch.randint(2**62, (args.batch_size,), device=device) % n_rows
        return optimiser.minimise(cloning_loss(policy, obs.index_select(0, rows), actions.index_select(0, rows)))

    update = graphed(clone, graphs)

    def iterate(progress: float) -> dict:
        """One gradient step. The held-out episodes join the others later, so that no data goes unused."""
        validating = progress < args.validate_for and first_held_out < len(obs)
        if validating and round(progress * args.total_steps / args.batch_size) % 50 == 0:
            held_out = (column[first_held_out:][:10_000].cpu() for column in (obs, actions))
            envs.metrics["losses/validation_loss"] = cloning_loss(frozen_copy(policy), *held_out)
        n_rows.fill_(first_held_out if validating else len(obs))
        optimiser.anneal(cosine(progress))
        return {"cloning_loss": update()}

    return run("bc", flags, facts, envs, iterate, args.batch_size, {"policy": policy, "optimiser": optimiser})


def main() -> None:
    run_command(Args, lambda args: task_defaults(make_task(args)), train)


# --- shared: networks ---
ADAM: dict = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)
CONSTANT = 1e-10  # A column that varies by less than this share of its size is left in its own units.


def mlp(n_inputs: int, hidden: int, n_outputs: int, gain: float = 1.0) -> nn.Sequential:
    """Two hidden ReLU layers. `gain` scales the initial outputs."""
    last = nn.Linear(hidden, n_outputs)
    last.weight.data *= gain
    last.bias.data *= gain
    return nn.Sequential(nn.Linear(n_inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), last)


class Normalise(nn.Module):
    """Standardises each column as in `data`, and clips it so that unseen states stay bounded."""

    def __init__(self, data: Tensor, clip: float = 10) -> None:
        super().__init__()
        std, mean = torch.std_mean(data.double(), 0, correction=0)  # float32 would blur a latitude's last digits.
        self.mean = nn.Buffer(mean)
        self.std = nn.Buffer(torch.where(std > CONSTANT * (1 + mean.abs()), std, 1))
        self.clip = clip

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).float().clamp(-self.clip, self.clip)


class Adam(nn.Module):
    """PyTorch's fused AdamW step. On networks this small, `torch.optim.AdamW` spends longer on its bookkeeping."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.weights = [weight for weight in parameters if weight.requires_grad]
        self.initial_lr = lr
        self.settings: dict = ADAM | {"weight_decay": weight_decay}
        self.lr = self.weights[0].new_tensor(lr)  # A tensor, so that a CUDA graph sees it change.
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.counts = [weight.new_zeros(()) for weight in self.weights]
        for i, tensor in enumerate(self.means + self.squares + self.counts):
            self.register_buffer(str(i), tensor)  # Puts it in checkpoints.

    @torch.no_grad()
    def minimise(self, loss: Tensor) -> Tensor:
        """Take one step down the loss, changing only this optimiser's weights."""
        slopes = [slope.contiguous() for slope in torch.autograd.grad(loss, self.weights, materialize_grads=True)]
        adamw(self.weights, slopes, self.means, self.squares, [], self.counts, lr=self.lr, **self.settings)
        return loss.detach()

    def anneal(self, fraction: float) -> None:
        self.lr.fill_(self.initial_lr * fraction)


# --- shared: transitions ---
class Transitions(NamedTuple):
    """One row per step. The task's reward is kept out of it."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor  # The true successor, never the start of the next episode.
    terminated: Tensor  # The task ended the episode.
    ended: Tensor  # The task or a time limit did.


# --- shared: action-range ---
def scale_actions(expert: Transitions, task: Task, max_action: float | None, narrow: bool) -> Transitions:
    """Put the expert's actions within [-1, 1]. Where they use under a quarter of the bounds, `narrow` those first."""
    actions = expert.actions.cpu().numpy()
    if not task.discrete:
        if max_action:
            task.low, task.high = np.clip([task.low, task.high], -max_action, max_action)
        actions = actions.clip(task.low, task.high)
        loose = (np.ptp(actions, 0) < task.high / 4 - task.low / 4) & (narrow and not max_action)
        task.low, task.high = np.where(loose, [actions.min(0), actions.max(0)], [task.low, task.high])
        actions = (2 * actions - task.low - task.high) / (task.high - task.low).clip(1e-30)
    return expert._replace(actions=torch.tensor(actions).float().to(expert.obs.device))


# --- You can stop reading here. Nothing below affects what is learned. ---
def make_task(args: Args) -> Task:
    """The task, or for `--env-id none` one with the spaces that the demonstrations show."""
    if args.env_id != "none":
        return Task(args.env_id, args.env_kwargs)
    require(args.demos, "--env-id none takes its spaces from --demos.")
    episodes, stand_in = read_demo_file(Path(str(args.demos)))["episodes"], gym.Env[Any, Any]()
    with refusing(f"{args.demos} shows no spaces", 'Each episode needs "observations" and "actions".'):
        steps = episodes[0]["observations"]
        if isinstance(steps, dict):
            steps = [{key: np.asarray(column)[0] for key, column in steps.items()}]
        stand_in.observation_space = space_of(np.asarray(steps)[0])
        actions = np.concatenate([episode["actions"] for episode in episodes])
        stand_in.action_space = space_of(actions[0])
        if actions.dtype.kind in "iu" and actions[0].size == 1 and np.ptp(actions) < 100:  # A few whole numbers.
            stand_in.action_space = Discrete(int(np.ptp(actions)) + 1, start=int(actions.min()))
    return Task("none", stand_in=stand_in)


def space_of(value: Any) -> Any:
    if isinstance(value, dict):
        return gym.spaces.Dict({key: space_of(part) for key, part in value.items()})
    return Box(-np.inf, np.inf, np.shape(value), np.result_type(np.asarray(value), np.float32).type)


# --- shared: one-env ---
class Envs:
    """One copy of the task, which is made for the first evaluation."""

    def __init__(self, task: Task) -> None:
        self.task, self.simulator = task, contextlib.ExitStack()
        self.env = functools.cache(lambda: self.simulator.enter_context(task.make()))
        self.metrics: dict = {}

    @torch.inference_mode()
    def play(self, act: Callable, seeds: range) -> Iterator:
        """The return and length of the episode that starts from each seed."""
        for seed in seeds:
            obs, _ = self.env().reset(seed=seed)
            rewards, ended = [], False
            while not ended:
                stop_if_asked()
                require(np.isfinite(obs).all(), "An observation went non-finite.")
                (action,) = self.task.to_env(act(torch.tensor(obs[None])).numpy())
                obs, reward, terminated, truncated, _ = self.env().step(action)
                rewards.append(float(reward))
                ended = terminated or truncated or len(rewards) == self.task.horizon
            yield sum(rewards), len(rewards)


# --- shared: devices ---
def set_up(seed: int, cuda: bool, cuda_graphs: bool) -> tuple[torch.device, bool]:
    """Seed every generator that a network or a simulator may draw from. Returns the device, and `graphed`'s switch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    cuda = cuda and torch.cuda.is_available()
    return torch.device("cuda" if cuda else "cpu"), cuda and cuda_graphs


def frozen_copy(network: nn.Module) -> Any:
    """The network to act with. It is on the CPU, because a trip to the GPU would cost more than the step."""
    return copy.deepcopy(network).cpu().eval().requires_grad_(False)


def graphed(update: Callable, enabled: bool) -> Callable:
    """Replay `update` as one CUDA graph. It takes tensors of fixed shapes, and never reads one on the host."""
    if not enabled:
        return update
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    n_calls, static_inputs, outputs = 0, [], None

    def replay(*inputs: Tensor) -> Any:
        nonlocal n_calls, static_inputs, outputs
        n_calls += 1
        if n_calls <= 4:  # Three real updates warm up the side stream, and the fourth is captured on it.
            static_inputs = [tensor.clone() for tensor in inputs]
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream) if n_calls == 4 else torch.cuda.stream(stream):
                outputs = update(*static_inputs)
            torch.cuda.synchronize()
        if n_calls >= 4:
            for static, tensor in zip(static_inputs, inputs, strict=True):
                static.copy_(tensor)
            graph.replay()
        return outputs

    return replay


# --- shared: refusals ---
class Refusal(Exception):
    """Something that the user can put right. The command prints it without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextlib.contextmanager
def refusing(problem: str, advice: str) -> Iterator:
    """Turns any error into a refusal, for input that can be wrong in too many ways to list."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, Refusal | OSError) else repr(error)
        raise Refusal(f"{problem}: {cause:.400}.\n{advice}") from error


# --- shared: task ---
class Task:
    """A Gymnasium task as the networks see it: observations are flat, and actions are one-hot or within [-1, 1]."""

    def __init__(self, env_id: str, env_kwargs: Iterable[str] = (), stand_in: Any = None) -> None:
        with refusing(f"Cannot use {env_id}", "--env-id takes Env-v0 or module:Env-v0; --env-kwargs, NAME=VALUE."):
            self.env_id, self.kwargs = env_id, dict(map(parse_pair, env_kwargs))
            env: Any = stand_in or make_env(env_id, **self.kwargs)
            env.close()
            self.obs_space, self.act_space = env.observation_space, env.action_space
            self.obs_dim, self.act_dim = flatdim(self.obs_space), flatdim(self.act_space)
        self.spec, space = env.spec, self.act_space
        self.time_limit = env.spec and env.spec.max_episode_steps
        self.horizon = self.time_limit or 10_000  # Even an endless episode must stop.
        self.discrete = isinstance(space, Discrete)
        box = isinstance(space, Box) and space.dtype.kind == "f"
        require(box or self.discrete, f"{env_id} has actions {space}. Supported: Discrete, or a Box of floats.")
        require(self.obs_dim <= 4000, f"{env_id} has over 4,000 observations. Add a wrapper that makes features.")
        self.low: Any = space.low.ravel() if box else -1
        self.high: Any = space.high.ravel() if box else 1

    def make(self) -> gym.Env:
        return gym.wrappers.FlattenObservation(make_env(self.env_id, **self.kwargs))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the networks' actions, in the task's units."""
        if self.discrete:
            return actions.argmax(-1) + self.act_space.start
        scaled = (self.low + (actions + 1) / 2 * (self.high - self.low)).clip(self.low, self.high)
        return scaled.astype(self.act_space.dtype).reshape(-1, *self.act_space.shape)


def parse_pair(pair: str) -> tuple:
    """NAME=VALUE, where the value is a Python literal or else text."""
    name, text = pair.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return name, text


# --- shared: demo-file ---
MAX_DEMO_BYTES = 2**31
CONVERT = "For other layouts, use tools/convert.py."


class Pickled:
    """Stands in for a pickled NumPy array or dtype. NumPy trusts a pickle's state, so it gets only the raw data."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def decode(self, data: Any, shape: Any = (), order: Any = "C") -> np.ndarray:  # As a dtype.
        flat = np.fromiter(data, object) if type(data) is list else np.frombuffer(data, self.state[1] + self.args[0])
        return flat.reshape(shape, order=order)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:  # As an array.
        _version, shape, dtype, fortran, data = self.state
        return dtype.decode(data, shape, "F" if fortran else "C")

    def __iter__(self) -> Iterator:
        return iter(np.asarray(self))


class DataUnpickler(pickle._Unpickler):
    """Imports nothing that the file names, so a downloaded file cannot run code."""

    dispatch: ClassVar = pickle._Unpickler.dispatch | {  # Or one damaged byte of a length could claim gigabytes.
        pickle.BYTEARRAY8[0]: lambda self: self.append(self.read(int.from_bytes(self.read(8), "little")))
    }

    def find_class(self, module: str, name: str) -> Any:
        builders: dict = dict.fromkeys(["ndarray", "dtype", "_reconstruct"], Pickled)
        builders |= {"encode": str.encode, "bytes": lambda: b""}  # How protocol 2 stores bytes.
        builders["scalar"] = lambda dtype, data: dtype.decode(data).item()
        builders["_frombuffer"] = lambda data, dtype, *layout: dtype.decode(data, *layout)
        require(name in builders, f"it holds {module}.{name}, which is not plain data and was not run")
        return builders[name]


def read_demo_file(path: Path) -> dict:
    """The file as a dict with a list of "episodes", which are not yet checked."""
    with refusing(f"Cannot read {path}", f"Is it empty or cut short? {CONVERT}"), path.open("rb") as file:
        require(path.stat().st_size <= MAX_DEMO_BYTES, "it is over the limit of 2 GiB")
        require(b"git-lfs" not in file.peek()[:30], "it is a Git LFS pointer. Fetch the data with `git lfs pull`")
        content = DataUnpickler(file).load()
        content = content if isinstance(content, dict) else {"episodes": content}
        require(content.get("format_version", 1) <= 1, "its format_version is newer than this script")
        return content | {"episodes": list(content["episodes"])}


def as_rows(steps: Any, space: Any, key: str) -> np.ndarray:
    """One flat row per step, whether it was recorded as the task gave it, as a dict of arrays or flattened."""
    if isinstance(steps, dict):
        steps = [dict(zip(steps, row, strict=True)) for row in zip(*map(np.asarray, steps.values()), strict=True)]
    rows = np.zeros((0, 0))
    with contextlib.suppress(TypeError, ValueError):
        rows = np.asarray(steps, float)
        rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
    if isinstance(space, Discrete) and rows.shape[1] == 1:
        rows = 1.0 * (rows == space.start + np.arange(space.n))
        rows[~rows.any(1)] = np.nan
    elif not isinstance(space, Box) and rows.shape[1] != flatdim(space):
        rows = np.array([flatten(space, step) for step in steps], float)
    require(rows.shape[1] == flatdim(space), f"{key} must be {flatdim(space)} numbers a step, not {rows.shape[1]}")
    valid = (abs(rows) < 1e38).all(1)
    require(valid.all(), f"{key} are NaN, infinite or outside their space at step {valid.argmin()}")
    return rows


# --- shared: demos ---
def read_episode(raw: dict, task: Task, needs: set[str]) -> Transitions:
    """One episode's columns of `Transitions`. Those that the method does not need are left blank."""
    obs = as_rows(raw["observations"], task.obs_space, "observations")
    actions = blank = obs[:, :0]
    if "actions" in needs:
        require(raw.get("actions") is not None, "there are no actions. BCO and GAIfO learn without them")
        actions = as_rows(raw["actions"], task.act_space, "actions")
        require(len(obs) - len(actions) in (0, 1), f"there are {len(obs)} observations but {len(actions)} actions")
    # An episode that fills the time limit timed out, even if the usual `done` flag calls it terminated.
    terminated = "terminated" in needs and len(actions) < (task.time_limit or math.inf) and raw.get("terminated")
    require(terminated in (True, False), '"terminated" must be True if the task ended the episode, or else False')
    next_obs = obs[1:] if "next_obs" in needs else blank[: len(actions)]
    last = np.arange(length := len(next_obs)) == length - 1
    return Transitions(*map(torch.tensor, (obs[:length], actions[:length], next_obs, last & bool(terminated), last)))


def load_demos(flags: dict, task: Task, device: torch.device, needs: set[str]) -> tuple[Transitions, dict]:
    """The chosen episodes' transitions, with actions in the task's units; and facts about them for result.json."""
    path = Path(flags["demos"] or Path(__file__).parent / "experts" / f"{task.env_id}.pkl")
    expert_command = f"{'ppo' if task.discrete else 'sac'}_expert.py --env-id {task.env_id}"
    require(path.is_file(), f"There is no file {path}.\n`python {expert_command}` records one for --demos.")
    content = read_demo_file(path)
    recorded_on = content.get("env_id") or task.env_id
    episodes, returns, size = [], [], 0
    for i, raw in enumerate(content["episodes"]):
        with refusing(f"{path} (recorded on {recorded_on}), episode {i}, as a demonstration of {task.env_id}", CONVERT):
            episode = read_episode(raw, task, needs)
            rewards = np.asarray(raw.get("rewards"), float)
            size += 4 * (episode.obs.numel() + episode.actions.numel())  # A small pickle can repeat one large array.
            require(size <= MAX_DEMO_BYTES, "the file unpacks to over the limit of 2 GiB")
        episodes.append(episode)
        returns.append(rewards.sum() if rewards.size >= len(episode.obs) - 1 else math.nan)
        task.horizon = task.time_limit or max(task.horizon, len(episode.obs))
    n_traj = len(episodes) if flags["n_traj"] is None else flags["n_traj"]
    require(1 <= n_traj <= len(episodes), f"--n-traj must be between 1 and the {len(episodes)} episodes in {path}.")
    rng = np.random.default_rng(flags["seed"])
    chosen = [episodes[i] for i in rng.permutation(len(episodes))[:n_traj]]
    expert = Transitions(*map(torch.cat, zip(*chosen, strict=True)))
    every = flags["subsample"]
    kept = torch.cat([torch.arange(len(episode.obs)) % every == rng.integers(every) for episode in chosen])
    kept |= expert.terminated
    require(kept.any(), f"The chosen episodes of {path} hold no transition.")
    moves = any(episode.obs.diff(dim=0).any() for episode in episodes) or expert.ended.all()
    require(moves, f"The observations in {path} never change. If the task reuses one array, record copies of it.")
    if recorded_on != task.env_id != "none":
        print(f"Note: the demonstrations were recorded on {recorded_on}, and this run is on {task.env_id}.")
    if flags["eval_episodes"] != 0 and starts_differ(task, np.concatenate([episode.obs[:1] for episode in episodes])):
        print("Note: the demonstrations' first states are unlike the task's. tools/inspect_demos.py shows how.")
    stated = content.get("expert_return")
    measured = np.mean(returns) if any(returns) else None  # Rewards of 0 throughout mean that none were recorded.
    facts = {"n_traj": n_traj, "demos_digest": digest(path.read_bytes())}
    facts["expert_return"] = stated if isinstance(stated, int | float) else measured
    facts |= {"terminated_share": int(expert.terminated.sum()) / n_traj, "episode_length": len(expert.obs) / n_traj}
    return Transitions(*(column[kept].to(device) for column in expert)), facts


def starts_differ(task: Task, demonstrated: np.ndarray) -> bool:
    """Whether, in some column, many demonstrations start far outside the range of the task's own starts."""
    with contextlib.suppress(Exception), task.make() as env:  # A faulty simulator must not stop an offline method.
        starts = np.array([env.reset(seed=2**32 + i)[0] for i in range(10)], float)
        far = abs(demonstrated - starts.mean(0)) > 1.5 * np.ptp(starts, 0) + 1e-7 * abs(demonstrated) + 1e-9
        return far.mean(0).max() > 0.4
    return False


# --- shared: init-policy ---
INDEXING: list = [slice, (Ellipsis, "builtins.Ellipsis")]  # What an edited policy's calls may hold besides tensors.


def start_from(path: Path | None, policy: nn.Module, task: Task) -> dict:
    """Give the policy the weights, widths, normaliser and action range of a saved one. Returns facts about it."""
    if not path:
        return {}
    with refusing(f"Cannot start from {path}", "--init-policy needs the same spaces and the same kinds of layer."):
        with torch.serialization.safe_globals(INDEXING):
            saved = torch.load(Path(path, "policy.pt") if os.path.isdir(path) else path, weights_only=True)
        require(("low" in saved["actions"]) != task.discrete, f"{saved['env_id']} has another kind of action")
        restore(policy, saved, task, torch.zeros(1, task.obs_dim))
    return {"started_from": saved.get("algo", "a saved policy")}


def restore(network: nn.Module, saved: dict, task: Task, example: Tensor) -> None:
    """Load saved weights of any width, and check that the network then computes what the saved one did."""
    shape, fits = frozen_copy(network)(example).shape, False
    with contextlib.suppress(KeyError, RuntimeError):
        for name, tensor in network.state_dict(keep_vars=True).items():
            tensor.data = saved["weights"][name].to(tensor)
        output = frozen_copy(network)(example)
        fits = output.shape == shape and output.allclose(saved.get("output", output), atol=1e-4)
    require(fits, f"its layers, or the sizes of {saved['env_id']}'s observations or actions, differ from those here")
    if "low" in saved.get("actions", {}):
        task.low, task.high = (np.ravel(saved["actions"][end]).clip(task.low, task.high) for end in ("low", "high"))


# --- shared: saved-policy ---
class Trace(torch.overrides.TorchFunctionMode):
    """Lists every PyTorch call with its tensors. That describes a network of any layers, and holds no code."""

    def __init__(self) -> None:
        self.calls: list = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "memory_format"}  # Unpicklable.
        result = function(*args, **kwargs)
        self.calls.append((torch.overrides.resolve_name(function), args, kwargs, result))
        return result


def describe(space: Any) -> Any:
    """A space as plain data, so that a saved policy needs no simulator."""
    if isinstance(space, gym.spaces.Dict):
        return {key: describe(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [describe(part) for part in space]
    sizes = [np.asarray(getattr(space, name, 0)).tolist() for name in ("shape", "start", "n", "nvec")]
    return type(space).__name__, str(space.dtype), *sizes


def action_range(task: Task) -> dict:
    return {} if task.discrete else {"low": task.low.tolist(), "high": task.high.tolist()}


def saved_policy(policy: nn.Module, task: Task) -> dict:
    """What tools/play.py needs to act as the policy does."""
    example = torch.zeros(1, task.obs_dim).double()
    with Trace() as trace:
        output = policy(example)
    saved = {"weights": policy.state_dict(), "input": example, "calls": trace.calls, "output": output}
    saved |= {"observation_space": describe(task.obs_space), "action_space": describe(task.act_space)}
    wrappers = [wrapper.name for wrapper in getattr(task.spec, "additional_wrappers", ())]
    return saved | {"actions": action_range(task), "wrappers": wrappers}


# --- shared: folder ---
# What a resumed run may change. Its input files are known by their digests.
FREE = ("run_dir", "demos", "frozen_reward", "expert_return", "cuda", "cuda_graphs", "threads", "eval_episodes")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def as_json(content: Any) -> Any:
    """Plain data, with null for a number that is not finite."""
    return json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)


def write(path: Path, content: Any) -> None:
    """Write and then rename, so that a crash or a full disk leaves the earlier file whole."""
    temporary = Path(f"{path}.tmp")
    with refusing(f"Cannot write {path}", "Free some space, then resume."), contextlib.ExitStack() as stack:
        stack.callback(temporary.unlink, missing_ok=True)
        with temporary.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(as_json(content), indent=2).encode())
            else:
                (torch.save if path.suffix == ".pt" else pickle.dump)(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def claim(folder: Path, settings: dict, stack: contextlib.ExitStack) -> dict | None:
    """Lock a folder that is new or holds this same run. Returns its result if it has one."""
    record, result = folder / "args.json", folder / "result.json"
    identity = {name: value for name, value in as_json(settings).items() if name not in FREE}
    with refusing(f"Cannot use {folder}", "Choose another --run-dir. Nothing in this one was changed."):
        folder.mkdir(parents=True, exist_ok=True)
        require(record.exists() or {*os.listdir(folder)} <= {"lock", "args.json.tmp"}, "it holds other files")
        try:
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=0))
        except OSError as error:  # Some clusters' filesystems have no locks.
            require(not isinstance(error, filelock.Timeout), "it is in use by another run")
        if not record.exists():
            write(record, identity)
    with refusing(f"{record} is damaged or is another run's", "Choose another --run-dir. This one is unchanged."):
        old = json.loads(record.read_bytes())
        changes = [f"{name} was {old[name]}, not {now}" for name, now in identity.items() if old.get(name, now) != now]
        require(not changes, "; ".join(changes))
        return json.loads(result.read_bytes()) if result.exists() else None


def generators() -> list:
    return [torch, torch.cuda] if torch.cuda.is_initialized() else [torch]


def resume(path: Path, parts: nn.Module) -> tuple[int, float]:
    """Load the checkpoint, if any. Returns the iterations and seconds behind it."""
    if not path.exists():
        return 0, 0
    with refusing(f"Cannot resume from {path}", "If it is damaged, delete it to start again."):
        saved = torch.load(path, "cpu", weights_only=True)
        require(saved["format_version"] == 2, "it is from another release. Run tools/migrate.py on its folder")
        parts.load_state_dict(saved["parts"])
    for module, state in zip(generators(), saved["rng"], strict=False):
        module.set_rng_state(state)
    return saved["progress"]


# --- shared: run ---
CHECKPOINT_SECONDS = 60
CODE = re.sub(r"\s*#.*", "", Path(__file__).read_text("utf-8"))  # Part of a run's identity, without the comments.


def run(
    algo: str, flags: dict, facts: dict, envs: Envs, iterate: Callable, stride: int | range, parts: dict, **hooks: Any
) -> dict:
    """Call `iterate` with the share of training done, once per `stride` steps. Returns result.json.

    On the way it logs, evaluates and checkpoints `parts`. `hooks` may hold `until`, which ends training on a point of
    the evaluation curve, and `export`, which is given the folder and the result before the run counts as finished.
    """
    facts = {"algo": algo, "env_id": flags["env_id"], "seed": flags["seed"], "code": digest(CODE.encode())} | facts
    name = f"{flags['env_id']}__{algo}__n{facts['n_traj']}__s{flags['seed']}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(flags["run_dir"] or Path("runs", re.sub(r"[^\w.-]", "-", name)))
    steps = stride if isinstance(stride, range) else range(stride, flags["total_steps"] + 1, stride)
    modules, policy, n_episodes = nn.ModuleDict(parts), parts["policy"], flags["eval_episodes"]
    if n_episodes is None:  # As many as take a twentieth of training's steps.
        n_episodes = int(np.clip(flags["total_steps"] / 20 / facts.get("episode_length", envs.task.horizon), 10, 100))
    require(n_episodes >= 0, "--eval-episodes must be at least 0.")

    def save() -> None:
        state = modules.state_dict()
        require(all(x.isfinite().all() for x in state.values()), "Training went non-finite. The checkpoint is kept.")
        checkpoint = {"format_version": 2, "parts": state, "rng": [module.get_rng_state() for module in generators()]}
        write(folder / "checkpoint.pt", checkpoint | {"progress": (done, time.time() - started)})
        source = {"format_version": 2, "algo": algo, "env_id": flags["env_id"], "env_kwargs": flags["env_kwargs"]}
        write(folder / "policy.pt", source | saved_policy(frozen_copy(policy), envs.task))
        writer.flush()

    def evaluate(seeds: range) -> np.ndarray:
        outcomes = np.array([*envs.play(frozen_copy(policy), seeds)]).T
        writer.add_scalar("eval/episodic_return", outcomes[0].mean(), step)
        writer.flush()
        return outcomes

    with contextlib.closing(envs.simulator), contextlib.ExitStack() as stack:
        require(steps, f"--total-steps is too small for one update. The minimum is {steps.start}.")
        if finished := claim(folder, flags | facts, stack):
            print(f"{folder} is already finished.")
            return finished
        done, seconds = resume(folder / "checkpoint.pt", modules)
        step, started, saved_at = [0, *steps][done], time.time() - seconds, time.time()
        print(f"Run folder: {folder}\nStarting from step {step:,}. After a stop, give it to --run-dir to resume.")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # Networks this small leave the cores to the simulator.
        writer = stack.enter_context(SummaryWriter(folder, purge_step=step + 1))  # Hides the steps to be repeated.
        writer.add_text("hyperparameters", f"    {json.dumps(as_json(flags))}")
        try:
            for next_step in tqdm(steps[done:], initial=done, total=len(steps), disable=None):
                losses = iterate(step / steps[-1])
                done, step = done + 1, next_step
                if done * 200 % len(steps) < 200:  # True 200 times in a run.
                    require(all(loss.isfinite() for loss in losses.values()), "A loss went non-finite.")
                    envs.metrics |= {f"losses/{name}": loss.item() for name, loss in losses.items()}
                    envs.metrics["charts/SPS"] = step / (time.time() - started)
                    while envs.metrics:
                        writer.add_scalar(*envs.metrics.popitem(), step)
                if n_episodes and done < len(steps) and done * flags["n_evals"] % len(steps) < flags["n_evals"]:
                    returns, _ = evaluate(range(10**6, 10**6 + math.ceil(min(5, n_episodes / 20))))
                    if "until" in hooks and hooks["until"](returns.mean()):
                        break
                if time.time() > saved_at + CHECKPOINT_SECONDS:
                    save()
                    saved_at = time.time()
                stop_if_asked()
        finally:  # Whatever stopped the training, and whatever happens in the evaluation, the work is kept.
            save()
        result = {"format_version": 1, "steps": step, "eval_episodes": n_episodes, "args": flags} | facts
        result |= dict.fromkeys(["return_mean", "return_std", "random_return", "percent_of_expert"])
        if n_episodes:
            result |= score(envs, evaluate(range(n_episodes)), facts.get("expert_return"))
        if "export" in hooks:
            hooks["export"](folder, result)
        result["seconds"] = time.time() - started
        write(folder / "result.json", result)  # Marks the run as finished.
        (folder / "checkpoint.pt").unlink()
        return as_json(result)


def score(envs: Envs, outcomes: np.ndarray, expert: float | None) -> dict:
    """The mean return, and where it lies between a random policy's and the expert's, unless that would mislead."""
    returns, lengths = outcomes
    task, rng, mean = envs.task, np.random.default_rng(0), returns.mean()
    space, learned_range = task.act_space, (task.low, task.high)
    if not task.discrete and np.all(space.high < space.low + 100):  # Random means within the task's own bounds.
        task.low, task.high = space.low.ravel(), space.high.ravel()
    seeds = range(len(returns))[: max(5, len(returns) // 5)]
    floor, _ = np.array([*envs.play(lambda x: torch.tensor(rng.uniform(-1, 1, (len(x), task.act_dim))), seeds)]).T
    task.low, task.high = learned_range
    result = {"return_mean": mean, "return_std": returns.std(), "random_return": floor.mean()}
    summary = f"Return {mean:,.1f} ± {returns.std():,.1f}"
    cut_short = not task.time_limit and lengths.max() == task.horizon
    if expert is not None and expert > floor.mean() + floor.std() and not cut_short:
        result["percent_of_expert"] = 100 * (mean - floor.mean()) / (expert - floor.mean())
        summary += f", {result['percent_of_expert']:.1f}% of the expert's {expert:,.1f}"
    print(f"{summary}." if np.isfinite(mean) else "There is no return to report: a reward was NaN or infinite.")
    return result


# --- shared: command ---
Count = Annotated[int, 1, math.inf]  # A flag of these types must be at least the first number, and under the second.
Whole = Annotated[int, 0, 2**63]
Amount = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]
STOPS: list[int | str] = []  # Exit codes or messages. They wait for a moment when the run's state is whole.


def stop_if_asked() -> None:
    if STOPS:
        raise SystemExit(STOPS.pop())


def on_signal(number: int, _: Any) -> None:
    STOPS.append(128 + number)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.


def on_mujoco_warning(text: str) -> None:
    if "unstable" in text:  # MuJoCo would hide it with a reset.
        STOPS.append(text)


def stored_numbers(args: Any) -> dict:
    """The numeric flags that an unfinished run began with. They are its defaults, even in a later release."""
    with contextlib.suppress(TypeError, OSError, ValueError):
        if (args.run_dir / "checkpoint.pt").exists():
            stored = json.loads((args.run_dir / "args.json").read_bytes())
            return {name: stored[name] for name in vars(args) if type(stored.get(name)) in (int, float)}
    return {}


def run_command(args_class: Any, defaults: Callable, train: Callable) -> None:
    """Parse the flags twice, for the task and then with its defaults, and train."""
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & {*dir(signal)}:
        signal.signal(getattr(signal, name), on_signal)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # Not every console has Greek letters.
    sys.path.append(os.getcwd())  # Finds the module of module:Env-v0.
    warnings.filterwarnings("ignore", ".*is out of date")  # The demonstrations decide the version.
    with contextlib.suppress(ImportError):
        import mujoco

        mujoco.set_mju_user_warning(on_mujoco_warning)
    try:
        first, _ = tyro.cli(args_class, add_help=False, return_unknown_args=True)
        values = stored_numbers(first)
        with contextlib.suppress(Refusal):  # `train` repeats it, and --help must work without a task.
            values = defaults(first) | values
        args = tyro.cli(args_class, default=args_class(first.env_id, **values))
        for name, hint in get_type_hints(args_class, include_extras=True).items():
            if hint in (Count, Whole, Amount, Share):
                least, limit = hint.__metadata__
                flag = f"--{name.replace('_', '-')}"
                require(least <= getattr(args, name) < limit, f"{flag} must be at least {least} and under {limit}.")
        train(args)
    except Refusal as refusal:
        sys.exit(str(refusal))
    except OSError as error:  # TensorBoard's log can be the first to meet a full disk.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"Cannot write: {error}. Free some space, then resume.")
        raise


if __name__ == "__main__":
    main()
