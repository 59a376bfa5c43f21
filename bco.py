"""BCO: behavioural cloning from observation. It infers the expert's actions from its states, then clones them.

An inverse model M learns, from the agent's own experience, which action a takes a state s to s'. It labels each of the
expert's steps with an action â, and the policy π clones those labels.

    M maximises   E_agent[log M(a|s, s')],   then   π maximises   E_expert[log π(â|s)]

BCO(0) does this once, after acting at random. BCO(α) goes on with π, in rounds that are α times as long as the first.

Torabi, Warnell and Stone, "Behavioral Cloning from Observation", 2018. https://arxiv.org/abs/1805.01954

    python bco.py --n-traj 20

Departures from the paper:
- Rounds go on until --total-steps is spent. Stopping when the policy no longer improves would need the task's reward.
- Later rounds add fixed noise to Box actions, so that M also learns the actions beside the policy's own.
- M has a fixed spread, and LayerNorm. It sees s' - s in place of s', standardised on the agent's own transitions.
- The policy has weight decay, which keeps it smooth just off the demonstrations.
- For Box actions it is a Laplace distribution. For Discrete ones it clones M's whole distribution, not its best guess.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.4,<2", "mujoco<4.3", "tyro>=1", "tensorboard", "tqdm"]
# ///

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import errno
import functools
import hashlib
import json
import math
import multiprocessing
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
from operator import methodcaller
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
    """Imitate an expert from its states with BCO."""

    env_id: str = "HalfCheetah-v4"  # Gymnasium task; module:Env-v0 imports the module first
    env_kwargs: tuple[str, ...] = ()  # NAME=VALUE arguments for the task's constructor
    demos: Path | None = None  # demonstration file (default: experts/<env-id>.pkl beside this script)
    n_traj: int | None = None  # episodes to learn from, drawn by the seed (default: all)
    subsample: Count = 1  # keep one transition in this many
    init_policy: Path | None = None  # a run whose policy to start from, which makes this run a hybrid
    max_action: float | None = None  # largest size of an action (default: the bounds, unless they are very wide)
    total_steps: Count = 400_000  # most steps of the task to train for
    seed: Whole = 1  # seed of the networks and the task
    run_dir: Path | None = None  # run folder, resumed if unfinished (default: a new one under runs/)
    cuda: bool = True  # use CUDA when present
    cuda_graphs: bool = True  # on CUDA, replay updates as captured graphs
    threads: int = torch.get_num_threads()  # cores to use
    eval_episodes: int | None = None  # of the final evaluation; 0 turns all off (default: 10 to 100, by run length)
    n_evals: Count = 10  # points on the evaluation curve, at most one per round

    pre_steps: Count = 50_000  # steps of the first round, which acts at random
    alpha: Amount = 0.5  # length α of each later round, relative to the first; 0 gives BCO(0)
    noise: Amount = 0.2  # spread of the exploration noise in later rounds, for Box actions
    n_envs: Count = 50  # copies of the task, stepped together
    buffer_size: Count = 1_000_000  # the agent's latest transitions that M learns from
    model_steps: Count = 1000  # gradient steps of M per round
    policy_steps: Count = 500  # gradient steps of the policy per round
    batch_size: Count = 256  # samples per gradient step
    hidden: Count = 128  # width of the hidden layers
    model_lr: Amount = 3e-3  # M's learning rate at the start of each round, annealed to zero within it
    lr: Amount = 1e-2  # the policy's learning rate, annealed likewise
    weight_decay: Amount = 0.3  # AdamW's decoupled weight decay, for the policy


def task_defaults(task: Task) -> dict:
    if task.discrete:
        return {"total_steps": 20_000, "pre_steps": 5_000, "alpha": 1.0, "model_steps": 300, "policy_steps": 300}
    if task.obs_dim < 8:  # The demonstrations cover a small space well, and smoothing would only blur them.
        return {"total_steps": 100_000, "weight_decay": 0.01}
    return {}


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Makes every copy of the task, for training and for evaluation. Add your wrappers here."""
    return gym.make(env_id, **kwargs)


class InverseModel(nn.Module):
    """M(a|s, s'): the mean action, or the logits, that took s to s'."""

    def __init__(self, task: Task, hidden: int) -> None:
        super().__init__()
        self.normalise = Normalise(torch.zeros(1, 2 * task.obs_dim), clip=30)
        self.net = mlp(2 * task.obs_dim, hidden, task.act_dim)
        self.net.insert(1, nn.LayerNorm(hidden))  # The expert's states lie far from those of the first round.
        self.discrete = task.discrete

    def features(self, batch: Transitions) -> Tensor:
        return torch.cat([batch.obs, batch.next_obs - batch.obs], -1)

    def forward(self, batch: Transitions) -> Tensor:
        return self.net(self.normalise(self.features(batch)))

    def loss(self, batch: Transitions) -> Tensor:
        """-E[log M(a|s, s')], up to a constant."""
        if self.discrete:
            return F.cross_entropy(self(batch), batch.actions)
        return F.mse_loss(self(batch), batch.actions.clamp(-1, 1))

    @torch.no_grad()
    def infer(self, batch: Transitions) -> Tensor:
        """â: the mean action, or each action's probability."""
        return self(batch).softmax(-1) if self.discrete else self(batch).clamp(-1, 1)


class Explorer(nn.Module):
    """How the agent acts: at random, or as the policy does with some noise."""

    def __init__(self, policy: Policy, noise: float, at_random: bool) -> None:
        super().__init__()
        self.policy, self.noise, self.at_random = policy, noise, at_random

    def sample(self, obs: Tensor) -> Tensor:
        output = self.policy(obs)
        if self.policy.log_std is None:
            return sample_one_hot(0 * output if self.at_random else output)
        return output.uniform_(-1, 1) if self.at_random else output + self.noise * torch.randn_like(output)


def fit(update: Callable, optimiser: Adam, n_steps: int) -> Tensor:
    """Repeat `update` while the learning rate falls to zero. Returns the last loss."""
    for step in range(n_steps):
        optimiser.anneal(cosine(step / n_steps))
        loss = update()
    return loss


def train(args: Args) -> dict:
    device, graphs = set_up(args.seed, args.cuda, args.cuda_graphs)
    task = Task(args.env_id, args.env_kwargs)
    expert, facts = load_demos(vars(args), task, device, needs={"next_obs"})
    policy = Policy(Normalise(expert.obs), task, args.hidden).to(device)
    facts |= start_from(args.init_policy, policy, task)
    limit_actions(task, args.max_action)
    model = InverseModel(task, args.hidden).to(device)
    replay = Replay(task, min(args.buffer_size, args.total_steps), device)
    model_optimiser = Adam(model.parameters(), args.model_lr)
    policy_optimiser = Adam(policy.parameters(), args.lr, args.weight_decay)
    inferred_actions = torch.zeros(len(expert.obs), task.act_dim, device=device)
    envs = Envs(task, args.n_envs, args.threads)
    first, later = (math.ceil(share * args.pre_steps / args.n_envs) for share in (1, args.alpha))
    first_round = rollouts(envs, Explorer(policy, args.noise, at_random=not args.init_policy), first, device)
    later_rounds = rollouts(envs, Explorer(policy, args.noise, at_random=False), later, device)

    def model_step() -> Tensor:
        batch, _ = replay.sample(args.batch_size)
        return model_optimiser.minimise(model.loss(batch))

    def policy_step() -> Tensor:
        obs, actions = minibatch(args.batch_size, expert.obs, inferred_actions)
        return policy_optimiser.minimise(cloning_loss(policy, obs, actions))

    update_model, update_policy = graphed(model_step, graphs), graphed(policy_step, graphs)

    def iterate(progress: float) -> dict:
        """One round: act, fit M to the agent's transitions, label the expert's with it, and clone the labels."""
        batch, rewards = next(later_rounds if progress else first_round)
        replay.add(batch, torch.zeros_like(rewards))  # The task's reward is dropped here.
        model.normalise.load_state_dict(Normalise(model.features(replay.sample(20_000)[0])).state_dict())
        model_loss = fit(update_model, model_optimiser, args.model_steps)
        inferred_actions.copy_(model.infer(expert))
        return {
            "inverse_model_loss": model_loss,
            "cloning_loss": fit(update_policy, policy_optimiser, args.policy_steps),
        }

    round_ends = range(first * args.n_envs, args.total_steps + 1, later * args.n_envs or args.total_steps)
    parts = {"policy": policy, "model": model, "replay": replay}
    parts |= {"model_optimiser": model_optimiser, "policy_optimiser": policy_optimiser}
    return run("bco", vars(args), facts, envs, iterate, round_ends, parts)


def main() -> None:
    run_command(Args, lambda args: task_defaults(Task(args.env_id, args.env_kwargs)), train)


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


# --- shared: minibatch ---
def minibatch(size: int, *columns: Tensor) -> list[Tensor]:
    """The same random rows of each column, drawn with replacement."""
    rows = torch.randint(len(columns[0]), (size,), device=columns[0].device)
    return [column.index_select(0, rows) for column in columns]


# --- shared: one-hot ---
def sample_one_hot(logits: Tensor) -> Tensor:
    choice = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1, keepdim=True)  # Gumbel-argmax
    return torch.zeros_like(logits).scatter_(-1, choice, 1.0)


# --- shared: transitions ---
class Transitions(NamedTuple):
    """One row per step. The task's reward is kept out of it."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor  # The true successor, never the start of the next episode.
    terminated: Tensor  # The task ended the episode.
    ended: Tensor  # The task or a time limit did.


# --- shared: rollout ---
def rollouts(envs: Envs, policy: nn.Module, n_steps: int, device: torch.device, limits: Any = math.inf) -> Iterator:
    """Endless batches of `policy.sample`'s steps, in time-major order; each with the task's rewards apart from it.

    `limits` cuts each copy's episodes short. The first ones are staggered too, so that a batch covers every phase.
    """
    ids = np.arange(envs.n)
    cuts = np.minimum(limits, (ids + 1) / envs.n * envs.task.horizon)
    actor = frozen_copy(policy)
    while True:
        actor.load_state_dict(policy.state_dict())
        steps = []
        for _ in range(n_steps):
            for i in ids[envs.ended]:
                envs.reset(i, int(torch.randint(2**32, 2**62, ())))  # A seed far from those of evaluation.
            obs = envs.obs.copy()
            with torch.inference_mode():
                actions = actor.sample(torch.from_numpy(obs)).numpy()
            rewards, terminated = envs.step(ids, actions)
            if envs.ended[-1]:  # The last copy plays whole episodes.
                envs.metrics["charts/episodic_return"] = envs.returns[-1]
            envs.ended |= envs.clocks >= cuts
            cuts = np.where(envs.ended, limits, cuts)
            steps.append((obs, actions, envs.obs.copy(), terminated > 0, envs.ended.copy(), np.float32(rewards)))
        *columns, task_rewards = (torch.tensor(np.concatenate(x), device=device) for x in zip(*steps, strict=True))
        yield Transitions(*columns), task_rewards


# --- shared: replay ---
class Replay(nn.Module):
    """The latest transitions and their rewards, on the device. Checkpoints hold only the rows in use."""

    def __init__(self, task: Task, capacity: int, device: torch.device) -> None:
        super().__init__()
        self.widths = [task.obs_dim, task.act_dim, task.obs_dim, 1, 1, 1]
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.n_added = nn.Buffer(torch.tensor(0, device=device))  # A tensor, so that a CUDA graph sees it grow.
        self.origin = nn.Buffer(self.rows.new_zeros(task.obs_dim).double())  # Offsets from it lose little in float32.

    def add(self, batch: Transitions, rewards: Tensor) -> None:
        if self.n_added == 0:
            self.origin.copy_(batch.obs[0])
        batch = batch._replace(obs=batch.obs - self.origin, next_obs=batch.next_obs - self.origin)
        rows = torch.column_stack([*batch, rewards])[-len(self.rows) :].float()
        self.rows[(self.n_added + torch.arange(len(rows), device=rows.device)) % len(self.rows)] = rows
        self.n_added.add_(len(rows))

    def sample(self, n: int) -> tuple[Transitions, Tensor]:
        index = torch.randint(2**62, (n,), device=self.rows.device) % self.n_added.clamp(max=len(self.rows))
        obs, actions, next_obs, terminated, ended, rewards = self.rows.index_select(0, index).split(self.widths, -1)
        flags = terminated[:, 0] > 0, ended[:, 0] > 0
        return Transitions(obs + self.origin, actions, next_obs + self.origin, *flags), rewards[:, 0]

    def get_extra_state(self) -> Tensor:
        return self.rows[: int(self.n_added)].clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.rows[: len(state)] = state


# --- shared: max-action ---
def limit_actions(task: Task, max_action: float | None) -> None:
    """Without demonstrated actions, nothing shows whether wide bounds are meant or only stand in for none."""
    if max_action:
        task.low, task.high = np.clip([task.low, task.high], -max_action, max_action)
    advice = "Give the largest useful size of an action with --max-action."
    require(max_action or np.all(task.high < task.low + 100), f"{task.env_id} has very wide action bounds. {advice}")


# --- You can stop reading here. Nothing below affects what is learned. ---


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


# --- shared: envs ---
class Copies(gym.Env):
    """The copies of a task that one process steps. Each is made when first needed."""

    observation_space = action_space = Discrete(1)  # Unused, but Gymnasium's vector environments ask for them.

    def __init__(self, task: Task, ids: range) -> None:
        if multiprocessing.current_process().name.startswith("Worker<"):  # The parent decides when to stop.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.ids = ids
        self.envs: dict = collections.defaultdict(task.make)

    def serve(self, calls: dict) -> dict:
        require(str not in map(type, STOPS), "The simulation went unstable.")  # Or only this process would know.
        return {i: call(self.envs[i])[:-1] for i, call in calls.items() if i in self.ids}  # `info` is dropped.

    def close(self) -> None:
        while self.envs:
            self.envs.popitem()[1].close()


class Envs:
    """`n` copies of a task, which serve both training and evaluation. Slow ones are shared among processes."""

    def __init__(self, task: Task, n: int, threads: int) -> None:
        self.task, self.n, self.obs = task, n, np.zeros((n, task.obs_dim))
        self.clocks, self.returns, self.ended = np.zeros(n, int), np.zeros(n), np.ones(n, bool)
        self.metrics: dict = {}
        self.simulator = self.open(max(1, min(n, threads)))

    def open(self, threads: int) -> Any:
        count = threads if self.n > 1 and self.n * step_seconds(self.task) > 0.002 else 1
        vector: Any = gym.vector.AsyncVectorEnv if count > 1 else gym.vector.SyncVectorEnv
        return vector([functools.partial(Copies, self.task, range(first, self.n, count)) for first in range(count)])

    def ask(self, calls: dict) -> Any:
        replies = collections.ChainMap(*self.simulator.call("serve", calls))
        return map(np.array, zip(*map(replies.get, calls), strict=True))

    def start(self, i: int, seed: int) -> Any:
        return next(self.ask({i: methodcaller("reset", seed=seed)}))

    def advance(self, ids: np.ndarray, actions: np.ndarray) -> Any:
        return self.ask({i: methodcaller("step", action) for i, action in zip(ids.tolist(), actions, strict=True)})

    def reset(self, i: Any, seed: int) -> None:
        self.obs[i] = self.start(i, seed)
        self.clocks[i] = self.returns[i] = self.ended[i] = 0

    def step(self, ids: np.ndarray, actions: np.ndarray) -> tuple:
        stop_if_asked()
        self.obs[ids], rewards, terminated, truncated = self.advance(ids, self.task.to_env(actions))
        require(np.isfinite(self.obs).all(), "An observation went non-finite.")
        self.clocks[ids] += 1
        self.returns[ids] += rewards
        self.ended[ids] = terminated | truncated | (self.clocks[ids] >= self.task.horizon)
        return rewards, terminated

    def play(self, act: Callable, seeds: range) -> Iterator:
        """The return and length of the episode that starts from each seed."""
        while len(ids := np.arange(len(seeds[: self.n]))):
            for i in ids:
                self.reset(i, seeds[i])
            while len(running := ids[~self.ended[ids]]):
                self.step(running, act(torch.tensor(self.obs[running])).numpy())
            yield from zip(self.returns[ids], self.clocks[ids], strict=True)
            seeds = seeds[self.n :]


def step_seconds(task: Task) -> float:
    """The time of one step, or 0 if the task must stay in this process. Refuses copies that disturb each other."""
    outcomes, seconds, before = [], [], pickle.dumps((random.getstate(), np.random.get_state()))
    step = methodcaller("step", *task.to_env(np.full((1, task.act_dim), 0.5)))
    with Copies(task, range(2)) as copies:
        for ids in 4 * [[0]] + 4 * [[1, 0]]:  # The same first step: alone, and then after another copy's.
            with refusing(f"Cannot start {len(ids)} of {task.env_id}", "If only one may run, use --n-envs 1."):
                copies.serve(dict.fromkeys(ids, methodcaller("reset", seed=2**32)))
            started = time.perf_counter()
            outcomes.append(copies.serve(dict.fromkeys(ids, step))[0][0].tobytes())
            seconds.append(time.perf_counter() - started)
    disturbed = len({*outcomes[:4]}) == 1 and outcomes[0] not in outcomes[4:]
    require(not disturbed, f"Copies of {task.env_id} share one world. Use --n-envs 1.")
    # Workers would each have their own global generators, and so change the result of a task that draws from them.
    return min(seconds) if before == pickle.dumps((random.getstate(), np.random.get_state())) else 0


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
