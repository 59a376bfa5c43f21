"""SQIL: soft Q imitation learning. Off-policy RL that pays 1 for the expert's transitions and 0 for the agent's own.

Reddy, Dragan and Levine, "SQIL: Imitation Learning via Reinforcement Learning with Sparse Rewards", 2020.
https://arxiv.org/abs/1905.11108

    min_Q  δ²(expert transitions, r = 1) + δ²(agent transitions, r = 0),   δ = Q(s, a) - (r + γ V_soft(s'))

As in the paper, Box actions use SAC and Discrete actions use soft Q-learning.

Departures from the paper:
- A terminated episode continues in an absorbing state (Kostrikov et al., 2019). Rewards of 0 and 1 would otherwise
  pay the agent to survive, even where the expert ends the episode early.
- The temperature is low, and SAC tunes it: at the paper's 1, entropy outweighs rewards this small.
- Many environments step together, with far fewer updates than steps. The critics use LayerNorm.
- With Box actions the critics learn Q's logit by cross-entropy, and the entropy bonus is the actor's alone. Under the
  paper's squared error Q is flat wherever the policy is far from the expert. `--loss paper` selects it.
- The critics learn from slightly noisy actions, and on Hopper, Walker2d and Ant from noisy states. Otherwise they
  memorise the demonstrations, and pay for them in spikes so narrow that the policy cannot find them.
- On CartPole Q has weight decay. Otherwise it fits the demonstrations closely and often ranks actions wrongly just
  beyond them, where the policy has to recover.
- A quarter of the environments restart every 100 steps. With few starts seen, the deterministic policy can stall at
  one. On HalfCheetah the others restart every 300.
- The learning rates shrink to zero, so that the final policy is a settled one.

    python sqil.py --n-traj 20
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11,<2.15", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2", "tyro>=1", "tensorboard", "tqdm"
# ]
# ///

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import json
import math
import os
import pickle
import re
import shlex
import signal
import sqlite3
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import mujoco
import mujoco.batch
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Imitate an expert with SQIL. Some defaults depend on the task: see task_defaults."""

    env_id: str = "HalfCheetah-v4"
    """Gymnasium task; module:Env-v0 imports the module first"""
    demos: Path | None = None
    """demonstration file (default: experts/<env-id>.pkl beside this script)"""
    n_traj: int | None = None
    """episodes to learn from, drawn by the seed (default: all)"""
    total_steps: int = 300_000
    """environment steps to train for"""
    seed: int = 1
    """seed of the networks and the environments"""
    run_dir: Path | None = None
    """run folder, resumed if unfinished (default: a new one under runs/)"""
    cuda: bool = True
    """use CUDA when present"""
    cuda_graphs: bool = True
    """on CUDA, replay updates as captured graphs"""
    threads: int = torch.get_num_threads()
    """cores to use"""
    eval_episodes: int = 100
    """episodes of the final evaluation"""
    n_evals: int = 20
    """points on the evaluation curve"""

    n_envs: int = 32
    """environments stepped together"""
    n_steps: int = 8
    """steps of each environment per iteration"""
    n_updates: int = 8
    """updates per iteration; one of SAC's is two critic steps and one actor step"""
    buffer_size: int = 500_000
    """the agent's transitions kept for replay"""
    batch_size: int = 128
    """transitions from each side per gradient step"""
    hidden: int = 128
    """width of the two hidden layers"""
    lr: float = 1e-3
    """initial learning rate"""
    gamma: float = 0.97
    """discount γ"""
    tau: float = 0.05
    """step τ of the target networks"""
    temperature: float = 0.02
    """entropy temperature α; with Box actions, only its initial value"""
    weight_decay: float = 0.0
    """with Discrete actions, the decay of Q's weights"""
    loss: Literal["logit", "paper"] = "logit"
    """with Box actions, the critics' loss: cross-entropy on Q's logit, or the paper's squared error"""
    action_noise: float = 0.1
    """with Box actions, the spread of the noise on the actions that the critics learn from"""
    state_noise: float = 0.0
    """the spread of a shift given to both s and s', in the demonstrations' standard deviations"""
    restart_every: int = 0
    """cut training episodes to this many steps; 0 leaves them whole"""


def task_defaults(task: Task) -> dict[str, Any]:
    if task.discrete:
        smooth = {"weight_decay": 0.5, "lr": 3e-3, "gamma": 0.98} if task.env_id.startswith("CartPole") else {}
        return {"total_steps": 50_000, "n_envs": 16, "n_evals": 10, "hidden": 64, "temperature": 0.1, **smooth}
    if task.env_id.startswith("HalfCheetah"):  # It never terminates, so a flipped one would fill the buffer.
        return {"total_steps": 1_000_000, "n_envs": 64, "gamma": 0.95, "action_noise": 0.05, "restart_every": 300}
    if task.env_id.startswith(("Hopper", "Walker2d", "Ant")):
        return {"gamma": 0.98, "state_noise": 0.2}
    return {"total_steps": 100_000} if task.obs_dim < 8 else {}


def half_and_half(expert: Transitions, agent: Transitions) -> tuple[Transitions, Tensor]:
    """One batch from both sides, with SQIL's rewards: 1 for the expert's transitions, 0 for the agent's."""
    rewards = torch.cat([torch.ones_like(expert.obs[:, 0]), torch.zeros_like(agent.obs[:, 0])])
    return Transitions(*map(torch.cat, zip(expert, agent, strict=True))), rewards


def absorbing_value(expert_rate: Tensor, agent_rate: Tensor, gamma: float) -> Tensor:
    """V of the absorbing state, given how often each side terminates: its mean reward is the expert's share of it."""
    return expert_rate / (expert_rate + agent_rate).clamp(min=1e-12) / (1 - gamma)


def blur(batch: Transitions, action_noise: float, state_noise: Tensor) -> Transitions:
    """Widens each transition into a small cloud. s and s' move together, or every error would seem to heal itself."""
    actions = batch.actions + action_noise * torch.randn_like(batch.actions)
    shift = state_noise * torch.randn_like(batch.obs)
    return batch._replace(obs=batch.obs + shift, actions=actions, next_obs=batch.next_obs + shift)


class SoftQPolicy(nn.Module):
    """Q(s, ·) for Discrete actions, and with it the policy π(a|s) ∝ exp(Q(s, a) / α)."""

    squashed = False  # Tells a reader of policy.pt that no tanh follows the network.

    def __init__(self, normalise: Normalise, task: Task, hidden: int, temperature: float) -> None:
        super().__init__()
        self.normalise, self.net, self.temperature = normalise, mlp(task.obs_dim, hidden, task.act_dim), temperature

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(self.normalise(obs))

    def sample(self, obs: Tensor) -> Tensor:
        return sample_one_hot(self(obs) / self.temperature)

    def soft_value(self, obs: Tensor) -> Tensor:
        """V(s) = α log Σ exp(Q(s, a) / α)."""
        return self.temperature * (self(obs) / self.temperature).logsumexp(-1)


class SoftQLearning(nn.Module):
    """Minimises the squared soft Bellman error, the paper's equation 1."""

    def __init__(self, q: SoftQPolicy, lr: float, gamma: float, tau: float, weight_decay: float) -> None:
        super().__init__()
        self.q, self.target_q, self.gamma, self.tau = q, copy.deepcopy(q).requires_grad_(False), gamma, tau
        self.optimiser = Adam(q.parameters(), lr, weight_decay)

    def anneal(self, fraction: float) -> None:
        self.optimiser.anneal(fraction)

    def update(self, sample: Callable[[], tuple[Transitions, Tensor]], terminal_value: Tensor) -> Losses:
        batch, rewards = sample()
        next_value = torch.where(batch.terminated, terminal_value, self.target_q.soft_value(batch.next_obs))
        q = (self.q(batch.obs) * batch.actions).sum(-1)
        q_loss = self.optimiser.minimise(F.mse_loss(q, rewards + self.gamma * next_value))
        move_towards(self.target_q, self.q, self.tau)
        return {"q_loss": q_loss, "value": q.detach().mean()}


# --- shared block: sac ---
class SquashedPolicy(nn.Module):
    """π(a|s): a Gaussian with state-dependent spread, squashed into [-1, 1] by tanh."""

    squashed = True  # Tells a reader of policy.pt to apply the tanh.

    def __init__(self, normalise: Normalise, task: Task, hidden: int) -> None:
        super().__init__()
        self.normalise, self.net = normalise, mlp(task.obs_dim, hidden, 2 * task.act_dim, gain=0.1)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action."""
        return self.net(self.normalise(obs)).chunk(2, -1)[0].tanh()

    def sample_with_log_prob(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(self.normalise(obs)).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh²u), finite for large u
        return u.tanh(), (log_gaussian - log_slope).sum(-1)

    def sample(self, obs: Tensor) -> Tensor:
        return self.sample_with_log_prob(obs)[0]


class TwinQ(nn.Module):
    """Two critics Q(s, a), computed as one batched product. LayerNorm bounds their values on unseen actions."""

    def __init__(self, n_inputs: int, hidden: int) -> None:
        super().__init__()

        def initial(n_in: int, *shape: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(2, *shape) - 1) / n_in**0.5)  # As nn.Linear starts.

        self.w1, self.b1 = initial(n_inputs, n_inputs, hidden), initial(n_inputs, 1, hidden)
        self.w2, self.b2 = initial(hidden, hidden, hidden), initial(hidden, 1, hidden)
        self.w3, self.b3 = initial(hidden, 1, hidden), initial(hidden, 1)
        self.norm = nn.LayerNorm(hidden).requires_grad_(False)  # Frozen, so the twins share no trained weight.

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([states, actions], -1).expand(2, -1, -1)
        x = self.norm(torch.baddbmm(self.b1, x, self.w1)).relu_()
        x = self.norm(torch.baddbmm(self.b2, x, self.w2)).relu_()
        return (x * self.w3).sum(-1) + self.b3


def move_towards(target: nn.Module, source: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new.detach(), tau)


class SAC(nn.Module):
    """Soft actor-critic's updates, for any source of transitions and rewards."""

    def __init__(
        self, policy: SquashedPolicy, task: Task, hidden: int, lr: float, gamma: float, tau: float, temperature: float
    ) -> None:
        super().__init__()
        device = policy.normalise.mean.device
        self.policy, self.gamma, self.tau, self.target_entropy = policy, gamma, tau, -task.act_dim
        self.q = TwinQ(task.obs_dim + task.act_dim, hidden).to(device)
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(temperature, device=device).log())
        self.q_optimiser = Adam(self.q.parameters(), lr)
        self.policy_optimiser = Adam([*policy.parameters(), self.log_alpha], lr)

    def anneal(self, fraction: float) -> None:
        self.q_optimiser.anneal(fraction)
        self.policy_optimiser.anneal(fraction)

    def soft_value(self, q: TwinQ, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A sample of V(s) = E[min Q(s, a) - α log π(a|s)], and of log π."""
        actions, log_prob = self.policy.sample_with_log_prob(obs)
        return q(self.policy.normalise(obs), actions).amin(0) - self.log_alpha.detach().exp() * log_prob, log_prob

    def critic_step(self, batch: Transitions, rewards: Tensor, terminal_value: Tensor | float) -> Tensor:
        """Move both critics towards r + γ V(s'), where V uses the target critics."""
        with torch.no_grad():
            next_value, _ = self.soft_value(self.target_q, batch.next_obs)
            target = rewards + self.gamma * torch.where(batch.terminated, terminal_value, next_value)
        q = self.q(self.policy.normalise(batch.obs), batch.actions)
        return self.q_optimiser.minimise((q - target).square().mean())

    def update(self, sample: Callable[[], tuple[Transitions, Tensor]], terminal_value: Tensor | float) -> Losses:
        """Two critic steps, then one step of the actor, the temperature and the target critics."""
        for _ in range(2):
            batch, rewards = sample()
            q_loss = self.critic_step(batch, rewards, terminal_value)
        value, log_prob = self.soft_value(self.q, batch.obs)
        entropy = -log_prob.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self.target_entropy)  # Raises α while the entropy is under its target.
        self.policy_optimiser.minimise(-value.mean() + alpha_loss)
        move_towards(self.target_q, self.q, self.tau)
        return {"q_loss": q_loss, "value": value.detach().mean(), "alpha": self.log_alpha.detach().exp()}


# --- end of shared block: sac ---


class LogitSAC(SAC):
    """SAC whose critics output the logit of (1 - γ) Q, a share that rewards of 0 and 1 keep within [0, 1].

    Away from the expert Q is nearly 0, and a squared error cannot tell "nearer" from "further" there. A logit can.
    """

    def critic_step(self, batch: Transitions, rewards: Tensor, terminal_value: Tensor | float) -> Tensor:
        states, next_states = self.policy.normalise(batch.obs), self.policy.normalise(batch.next_obs)
        with torch.no_grad():
            next_share = self.target_q(next_states, self.policy.sample(batch.next_obs)).amin(0).sigmoid()
            next_share = torch.where(batch.terminated, (1 - self.gamma) * terminal_value, next_share)
            target = (1 - self.gamma) * rewards + self.gamma * next_share
        logits = self.q(states, batch.actions)
        return self.q_optimiser.minimise(F.binary_cross_entropy_with_logits(logits, target.expand_as(logits)))


def train(args: Args) -> dict[str, Any]:
    """The paper's algorithm 1: act, store the transitions with reward 0, then learn from half-and-half batches."""
    device = set_up(args.seed, args.cuda, torch_threads=1)  # Networks this small leave the cores to the physics.
    task = Task(args.env_id, args.threads)
    needs = {"actions", "next_obs", "terminated"}
    expert, facts = load_demos(args.demos, task, args.n_traj, args.seed, device, needs)
    normalise = Normalise(task.obs_dim).update(expert.obs)
    policy: SoftQPolicy | SquashedPolicy
    learner: SoftQLearning | SAC
    if task.discrete:
        policy = SoftQPolicy(normalise, task, args.hidden, args.temperature).to(device)
        learner = SoftQLearning(policy, args.lr, args.gamma, args.tau, args.weight_decay)
    else:
        policy = SquashedPolicy(normalise, task, args.hidden).to(device)
        sac_class = LogitSAC if args.loss == "logit" else SAC
        learner = sac_class(policy, task, args.hidden, args.lr, args.gamma, args.tau, args.temperature)
    replay = Replay(task, min(args.buffer_size, args.total_steps), device)

    def sample() -> tuple[Transitions, Tensor]:
        expert_side = Transitions(*minibatch(args.batch_size, *expert))
        agent_side, _ = replay.sample(args.batch_size)
        batch, rewards = half_and_half(expert_side, agent_side)
        return blur(batch, 0 if task.discrete else args.action_noise, args.state_noise * normalise.std), rewards

    update = graphed(lambda terminal_value: learner.update(sample, terminal_value), device, args.cuda_graphs)
    steps, expert_rate = args.n_envs * args.n_steps, expert.terminated.float().mean()
    require_steps(args.total_steps, steps)
    with Run("sqil", vars(args), task, facts, policy, learner=learner, replay=replay) as run:
        envs = training_envs(task, args.n_envs, practise_starts=True, restart_every=args.restart_every)
        while run.fits(steps):
            batch, rewards = rollout(envs, policy, args.n_steps)
            replay.add(batch, torch.zeros_like(rewards))  # The task's reward is dropped here.
            agent_rate = replay.sample(4096)[0].terminated.float().mean()
            terminal_value = absorbing_value(expert_rate, agent_rate, args.gamma)
            learner.anneal(run.pace(hold=0.5))
            for _ in range(args.n_updates):
                losses = update(terminal_value)
            run.advance(steps, losses, envs.finished_returns)
        return run.finish()


def main() -> None:
    train(parse_args(Args, task_defaults))


# The method ends here. The rest is plumbing that the other scripts share.


# --- shared block: sampling ---
def sample_one_hot(logits: Tensor) -> Tensor:
    choice = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1, keepdim=True)  # Gumbel-argmax
    return torch.zeros_like(logits).scatter_(-1, choice, 1.0)


def minibatch(size: int, *columns: Tensor) -> list[Tensor]:
    """The same random rows of each column, drawn with replacement."""
    index = torch.randint(len(columns[0]), (size,), device=columns[0].device)
    return [column.index_select(0, index) for column in columns]


# --- end of shared block: sampling ---


# --- shared block: replay ---
class Replay(nn.Module):
    """The latest transitions, on the device. It is a module so that checkpoints include it."""

    rows: Tensor
    n_added: Tensor

    def __init__(self, task: Task, capacity: int, device: torch.device) -> None:
        super().__init__()
        self.widths = [task.obs_dim, task.act_dim, task.obs_dim, 1, 1, 1]
        self.register_buffer("rows", torch.zeros(capacity, sum(self.widths), device=device))
        self.register_buffer("n_added", torch.tensor(0, device=device))

    def add(self, batch: Transitions, rewards: Tensor) -> None:
        rows = torch.column_stack([*batch, rewards])[-len(self.rows) :]
        self.rows[(self.n_added + torch.arange(len(rows), device=rows.device)) % len(self.rows)] = rows
        self.n_added += len(rows)

    def sample(self, n: int) -> tuple[Transitions, Tensor]:
        # The count stays a tensor, so that a captured graph sees the buffer grow.
        index = torch.randint(2**62, (n,), device=self.rows.device) % self.n_added.clamp(max=len(self.rows))
        obs, actions, next_obs, terminated, ended, rewards = self.rows.index_select(0, index).split(self.widths, -1)
        return Transitions(obs, actions, next_obs, terminated[:, 0] > 0, ended[:, 0] > 0), rewards[:, 0]


# --- end of shared block: replay ---


# --- shared block: networks ---
Losses = dict[str, Tensor]
ADAM_SETTINGS: dict[str, Any] = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)


def mlp(n_inputs: int, hidden: int, n_outputs: int, gain: float = 1.0) -> nn.Sequential:
    """Two hidden ReLU layers. `gain` scales the initial outputs."""
    last = nn.Linear(hidden, n_outputs)
    last.weight.data *= gain
    last.bias.data *= gain
    return nn.Sequential(nn.Linear(n_inputs, hidden), nn.ReLU(True), nn.Linear(hidden, hidden), nn.ReLU(True), last)


class Normalise(nn.Module):
    """Standardises each column by all the data given to `update`, and clips it so that unseen states stay bounded."""

    mean: Tensor
    std: Tensor
    clip: Tensor
    sums: Tensor

    def __init__(self, size: int, clip: float = 10.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("clip", torch.tensor(clip))
        self.register_buffer("sums", torch.zeros(3, size, dtype=torch.float64))  # Σ1, Σx, Σx²

    def update(self, x: Tensor) -> Normalise:
        self.to(x.device)
        for chunk in x.split(65_536):  # Bounds the memory of the float64 copies.
            self.sums += torch.stack([(chunk.double() ** power).sum(0) for power in range(3)])
        mean, mean_square = self.sums[1:] / self.sums[0]
        variance = mean_square - mean**2
        self.mean.copy_(mean)
        self.std.copy_(torch.where(variance > 1e-12 * (1 + mean_square), variance.sqrt(), 1))  # Constant columns: 1.
        return self

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-self.clip, self.clip)


class Adam(nn.Module):
    """PyTorch's fused AdamW step with its state in buffers, where checkpoints and CUDA graphs find it.

    On networks this small, `torch.optim.AdamW` spends longer on bookkeeping than on the step.
    """

    lr: Tensor

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.weights = [parameter for parameter in parameters if parameter.requires_grad]
        self.initial_lr = lr
        self.settings: dict[str, Any] = ADAM_SETTINGS | {"weight_decay": weight_decay}
        self.register_buffer("lr", self.weights[0].new_tensor(lr))
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.counts = [weight.new_zeros(()) for weight in self.weights]
        for i, tensor in enumerate(self.means + self.squares + self.counts):
            self.register_buffer(str(i), tensor)

    def minimise(self, loss: Tensor) -> Tensor:
        """Take one step down the loss, changing only this optimiser's weights."""
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.weights)]
        with torch.no_grad():
            adamw(self.weights, gradients, self.means, self.squares, [], self.counts, lr=self.lr, **self.settings)
        return loss.detach()

    def anneal(self, fraction: float) -> None:
        self.lr.fill_(self.initial_lr * fraction)


def graphed(update: Callable[..., Any], device: torch.device, enabled: bool) -> Callable[..., Any]:
    """On CUDA, launch all of `update`'s kernels at once, as a captured graph. Elsewhere, `update` itself.

    `update` takes tensors of fixed shapes and never reads one on the host. Each call overwrites the last one's outputs.
    """
    if device.type != "cuda" or not enabled:
        return update
    graph, stream, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count()
    captured: dict[str, Any] = {}

    def replay(*inputs: Tensor) -> Any:
        if next(calls) < 3:  # Capture needs a warm-up on a side stream. These are real updates, so none is added.
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                outputs = update(*inputs)
            torch.cuda.synchronize()
            return outputs
        if not captured:
            captured["inputs"] = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(graph, stream=stream):
                captured["outputs"] = update(*captured["inputs"])
        for static, tensor in zip(captured["inputs"], inputs, strict=True):
            static.copy_(tensor)
        graph.replay()
        return captured["outputs"]

    return replay


# --- end of shared block: networks ---


# --- shared block: task ---
MUJOCO_WARNINGS: list[str] = []  # Collected here, or MuJoCo writes a log into the working folder.


class Task:
    """A Gymnasium task as the networks see it: observations are flat, and actions are one-hot or within [-1, 1]."""

    def __init__(self, env_id: str, threads: int = 1) -> None:
        self.env_id, self.threads = env_id, threads
        warnings.filterwarnings("ignore", ".*is out of date")  # The demonstrations decide the version.
        mujoco.set_mju_user_warning(MUJOCO_WARNINGS.append)
        sys.path.append(os.getcwd())  # Finds the module of module:Env-v0.
        try:
            env: Any = gym.make(env_id)
        except (gym.error.Error, ImportError, ValueError) as error:
            sys.exit(f"Cannot make {env_id}: {error}\n--env-id takes a registered Gymnasium id, or module:Env-v0.")
        self.obs_space: Any = env.observation_space
        self.act_space: Any = env.action_space
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self.horizon = self.time_limit or 1000  # Episodes must end.
        env.close()
        self.discrete = isinstance(self.act_space, gym.spaces.Discrete)
        space = env.action_space
        box = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f" and space.is_bounded()
        if not (self.discrete or box) or not self.obs_space.is_np_flattenable:
            sys.exit(
                f"{env_id} has actions {self.act_space} and observations {self.obs_space}.\n"
                "Supported: Discrete or bounded float Box actions, and observations that flatten to one vector."
            )
        self.obs_dim, self.act_dim = gym.spaces.flatdim(self.obs_space), gym.spaces.flatdim(self.act_space)
        if box:
            low, high = self.act_space.low.ravel(), self.act_space.high.ravel()
            self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the networks' actions, in the environment's units."""
        if self.discrete:
            return actions.argmax(-1) + self.act_space.start
        scaled = (self.centre + self.radius * actions).reshape(-1, *self.act_space.shape)
        return scaled.clip(self.act_space.low, self.act_space.high).astype(self.act_space.dtype)


# --- end of shared block: task ---


# --- shared block: environments ---
FAST_SIMULATORS: dict[str, Callable[[Task, int], Any]] = {}


class Transitions(NamedTuple):
    """One row per step. The task's reward is kept out of it."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor  # The true successor, never the start of the next episode.
    terminated: Tensor  # The task ended the episode.
    ended: Tensor  # The task or the time limit did.


def gymnasium_vector(task: Task, n: int) -> Any:
    flat = isinstance(task.obs_space, gym.spaces.Box) and len(task.obs_space.shape) == 1
    wrappers = [] if flat else [gym.wrappers.FlattenObservation]
    return gym.make_vec(task.env_id, n, "sync", {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}, wrappers)


class Envs:
    """`n` copies of a task that restart themselves. Copy i is seeded with `seed + i`."""

    def __init__(self, task: Task, n: int, seed: int) -> None:
        self.task, self.simulator = task, FAST_SIMULATORS.get(task.env_id, gymnasium_vector)(task, n)
        self.obs = self.simulator.reset(seed=seed)[0].astype(np.float32)
        self.clocks, self.limits, self.returns = np.zeros(n, int), np.full(n, task.horizon), np.zeros(n)
        self.finished_returns: list[float] = []

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Next observations, terminated, ended and rewards. `self.obs` moves on to the new episode where one ended."""
        next_obs, rewards, terminated, truncated, _ = self.simulator.step(self.task.to_env(actions))
        self.obs = next_obs = next_obs.astype(np.float32)
        unstable = any("unstable" in warning for warning in MUJOCO_WARNINGS)  # MuJoCo hides it with a reset.
        MUJOCO_WARNINGS.clear()
        if unstable or not np.isfinite(next_obs).all():
            sys.exit(f"The simulation of {self.task.env_id} went non-finite. The last checkpoint is kept.")
        self.clocks += 1
        self.returns += rewards
        ended = terminated | truncated | (self.clocks >= self.limits)
        if ended.any():
            whole = ended & ~np.isnan(self.returns) & (self.limits == self.task.horizon)
            self.finished_returns += self.returns[whole].tolist()
            self.clocks[ended], self.returns[ended] = 0, 0
            self.obs = self.simulator.reset(options={"reset_mask": ended})[0].astype(np.float32)
        return next_obs, terminated, ended, rewards


def on_cpu(policy: Any) -> Any:
    """The policy to act with: a round trip to the GPU for every step would cost more than the step."""
    return policy if policy.normalise.mean.is_cpu else copy.deepcopy(policy).cpu()


@torch.inference_mode()
def evaluate(task: Task, act: Callable[[Tensor], Tensor], n_episodes: int, seed: int) -> np.ndarray:
    """The returns of the episodes that start from seeds `seed`, `seed + 1`, ..."""
    envs, returns, running = Envs(task, n_episodes, seed), np.zeros(n_episodes), np.ones(n_episodes, bool)
    while running.any():
        *_, ended, rewards = envs.step(act(torch.from_numpy(envs.obs)).numpy())
        returns += rewards * running
        running &= ~ended
    return returns


def random_return(task: Task) -> float:
    """The mean return of uniform actions, which is 0% of expert."""
    rng = np.random.default_rng(0)
    return evaluate(task, lambda obs: torch.tensor(rng.uniform(-1, 1, (len(obs), task.act_dim))), 20, seed=0).mean()


# --- end of shared block: environments ---


# --- shared block: rollout ---
def training_envs(task: Task, n: int, practise_starts: bool = False, restart_every: int = 0) -> Envs:
    envs = Envs(task, n, seed=int(torch.randint(2**32, 2**62, ())))  # Far from the evaluation seeds.
    envs.clocks += np.arange(n) * task.horizon // n  # Staggered, so each batch covers all phases of an episode.
    envs.returns[1:] = np.nan  # That cuts their first episodes short, so these are not reported.
    if restart_every:  # The first still plays whole episodes, for the training curve.
        envs.limits[1:] = min(task.horizon, restart_every)
        envs.clocks %= envs.limits
    if practise_starts:  # Long episodes show few starts, and a deterministic policy can stall at one it has not seen.
        envs.limits[1::4] = envs.limits[1::4].clip(max=100)
    return envs


def rollout(envs: Envs, policy: Any, n_steps: int, act: Any = None) -> tuple[Transitions, Tensor]:
    """Transitions in time-major order, on the policy's device; and apart from them, the task's rewards.

    The policy samples its actions, unless `act(policy, obs)` is given to choose them.
    """
    actor, steps = on_cpu(policy), []
    with torch.inference_mode():
        for _ in range(n_steps):
            obs = torch.from_numpy(envs.obs)
            actions = (act(actor, obs) if act else actor.sample(obs)).numpy()
            steps.append((obs.numpy(), actions, *envs.step(actions)))
    *columns, rewards = (torch.from_numpy(np.concatenate(column)) for column in zip(*steps, strict=True))
    device = policy.normalise.mean.device
    return Transitions(*(column.to(device) for column in columns)), rewards.float().to(device)


# --- end of shared block: rollout ---


# --- shared block: batched-mujoco ---
class BatchedMujoco:
    """Gymnasium's locomotion tasks, stepped in one multi-threaded call. Delete this block and only speed changes."""

    def __init__(self, task: Task, n: int) -> None:
        env: Any = gym.make(task.env_id)
        self.env = env.unwrapped  # The source of every constant and every initial state.
        self.env.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND.value  # One robot is one island.
        self.batch = mujoco.batch.Batch(self.env.model, n, min(task.threads, n))
        self.qpos, self.qvel, self.ctrl = self.batch.qpos, self.batch.qvel, self.batch.ctrl
        self.n_hidden = self.env.model.nq + self.env.model.nv - task.obs_dim  # Leading x, or x and y.
        self.max_speed = 10 if task.env_id.startswith(("Hopper", "Walker2d")) else np.inf
        self.pays_for_last_step = task.env_id.endswith("v4")
        self.ant = task.env_id.startswith("Ant")  # Its progress is measured at the torso, one substep late.
        self.x, self.live_x = np.zeros(n), self.batch.xpos[:, 1, 0] if self.ant else self.qpos[:, 0]
        parts = ["z", "angle"] + ["state"] * (task.obs_dim - 2)  # Each observation has a healthy range, or none.
        ranges = [getattr(self.env, f"_healthy_{part}_range", (-np.inf, np.inf)) for part in parts]
        self.low, self.high = np.array(ranges).T

    def observe(self) -> np.ndarray:
        return np.concatenate([self.qpos[:, self.n_hidden :], self.qvel.clip(-self.max_speed, self.max_speed)], 1)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            self.generators = [np.random.default_rng(seed + i) for i in range(len(self.x))]
        for i in np.flatnonzero(options["reset_mask"]) if options else range(len(self.x)):
            self.env.np_random = self.generators[i]
            self.env.reset()
            mujoco.mj_getState(self.env.model, self.env.data, self.batch.state[i], mujoco.mjtState.mjSTATE_INTEGRATION)
            self.x[i] = self.env.data.xpos[1, 0] if self.ant else self.env.data.qpos[0]
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool, dict]:
        self.ctrl[:] = actions
        self.batch.step(nstep=self.env.frame_skip)
        speed, self.x = (self.live_x - self.x) / self.env.dt, self.live_x.copy()
        control_cost = self.env._ctrl_cost_weight * np.square(actions).sum(1)
        rewards = getattr(self.env, "_forward_reward_weight", 1) * speed - control_cost
        terminated = np.zeros(len(actions), bool)
        if hasattr(self.env, "_healthy_reward"):
            state = np.concatenate([self.qpos[:, self.n_hidden :], self.qvel], 1)
            terminated = ~((self.low < state) & (state < self.high)).all(1)
            rewards += self.env._healthy_reward * (~terminated | self.pays_for_last_step)
        return self.observe(), rewards, terminated, False, {}


FAST_SIMULATORS |= {f"{name}-v{v}": BatchedMujoco for name in ("HalfCheetah", "Hopper", "Walker2d") for v in (4, 5)}
FAST_SIMULATORS["Ant-v4"] = BatchedMujoco
# --- end of shared block: batched-mujoco ---


# --- shared block: demo-file ---
MAX_DEMO_BYTES = 2**31
CONVERT = "To convert another tool's demonstrations, use tools/convert.py."


class ArrayUnpickler(pickle._Unpickler):
    """Builds only built-in types and NumPy arrays, so a downloaded file cannot run code.

    It extends Python's unpickler because the C one lets a single damaged byte claim gigabytes.
    """

    advice = CONVERT
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        scalar: Any = np.float64().__reduce_ex__(5)[0]  # These two builders have no public name.
        from_buffer: Any = np.empty(1).__reduce_ex__(5)[0]
        allowed = {
            "numpy.ndarray": None,  # Only ever named, as the argument of _reconstruct.
            "numpy.dtype": lambda code, *_: np.dtype(code, copy=True),
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy._core.multiarray.scalar": lambda dtype, data: scalar(dtype, data),
            "numpy._core.numeric._frombuffer": lambda data, *layout: from_buffer(memoryview(data).tobytes(), *layout),
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "__builtin__.bytes": lambda: b"",
        }
        if (key := f"{module}.{name}".replace("numpy.core", "numpy._core")) not in allowed:
            sys.exit(f"The file holds {key!r:.80}, which is not plain data. Nothing was executed.\n{self.advice}")
        return allowed[key]

    def load_build(self) -> None:
        """NumPy trusts the state it is given, and a forged one corrupts memory."""
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.dtype):  # Take only the byte order.
            own: Any = target.__reduce__()[2]
            state = [own[0], state[1], *own[2:]]
        elif isinstance(state[-1], list) and len(state[-1]) != math.prod(map(int, state[-4])):
            raise ValueError("an array's contents do not fit its shape")
        target.__setstate__(tuple(state))

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: lambda self: self.load_build(),
        pickle.BYTEARRAY8[0]: lambda self: self.append(self.read(int.from_bytes(self.read(8), "little"))),
    }


def read_demo_file(path: Path) -> dict[str, Any]:
    """The file's contents as a dict with a list of "episodes", which are not yet checked."""
    try:
        if path.stat().st_size > MAX_DEMO_BYTES:
            sys.exit(f"{path} is over the limit of {MAX_DEMO_BYTES >> 30} GiB. Save fewer episodes.")
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                sys.exit(f"{path} is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
            content = ArrayUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise anything.
        sys.exit(f"Cannot read {path}: it is empty, cut short or not a pickle ({error!r:.100}).\n{CONVERT}")
    content = content if isinstance(content, dict) else {"episodes": content}
    version, episodes = content.get("format_version", 1), content.get("episodes")
    if not isinstance(version, int | np.integer) or version > 1:
        sys.exit(f"{path} has format_version {version!r:.20}, newer than the 1 this script reads. Update LeanIL.")
    if not isinstance(episodes, list | tuple) or not all(isinstance(e, dict) and "observations" in e for e in episodes):
        sys.exit(f'{path} is not a list of episodes, each a dict with "observations".\n{CONVERT}')
    return content


def flat_observations(obs: Any, space: Any) -> Any:
    """Discrete, Dict and Tuple observations as vectors, unless they were recorded that way."""
    if isinstance(obs, dict):
        obs = [dict(zip(obs, values, strict=True)) for values in zip(*obs.values(), strict=True)]
    if isinstance(space, gym.spaces.Box):
        return obs
    if isinstance(obs[0], list | np.ndarray) and len(obs[0]) == gym.spaces.flatdim(space):
        return obs
    if isinstance(space, gym.spaces.Discrete):
        return np.reshape(obs, (len(obs), 1)) == space.start + np.arange(space.n)
    return [gym.spaces.flatten(space, step) for step in obs]


def require_all(valid_steps: Any, problem: str) -> None:
    if not valid_steps.all():
        raise ValueError(f"{problem} at step {valid_steps.argmin()}")


def check_episode(episode: dict[str, Any], task: Task, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of `keys` that the episode has, as float32 (steps, width) in the networks' units; else a ValueError."""
    widths = {"observations": task.obs_dim, "actions": 1 if task.discrete else task.act_dim, "rewards": 1}
    arrays: dict[str, np.ndarray] = {}
    for key in (key for key in keys if episode.get(key) is not None):
        try:
            values = flat_observations(episode[key], task.obs_space) if key == "observations" else episode[key]
            with np.errstate(over="ignore"):
                array = arrays[key] = np.asarray(values, np.float32).reshape(len(values), -1)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ValueError(f"{key} must be numbers, with one row of one length per step ({error})") from None
        if array.shape[1] != widths[key]:
            raise ValueError(f"{key} have shape {array.shape[1:]}, but {task.env_id} needs ({widths[key]},)")
        require_all(np.isfinite(array).all(1), f"{key} hold NaN or infinity")
        space = {"observations": task.obs_space, "actions": task.act_space}.get(key)
        if isinstance(space, gym.spaces.Discrete):
            if key == "actions":
                arrays[key] = (array == space.start + np.arange(space.n)).astype(np.float32)
            require_all(arrays[key].any(1), f"{key} hold a value outside {space}")
    n_obs = len(arrays.get("observations", []))
    for key, array in arrays.items():
        if len(array) not in (n_obs - 1, n_obs):
            counts, step = f"{n_obs} observations but {len(array)} {key}", min(map(len, arrays.values()))
            raise ValueError(f"{counts}: they part at step {step}. T steps need T + 1 and T")
    if "actions" in arrays and not task.discrete:
        arrays["actions"] = ((arrays["actions"] - task.centre) / task.radius.clip(1e-12)).clip(-1, 1).astype(np.float32)
    return arrays


# --- end of shared block: demo-file ---


# --- shared block: demos ---
def load_demos(
    path: Path | None, task: Task, n_traj: int | None, seed: int, device: torch.device, needs: set[str]
) -> tuple[Transitions, dict[str, Any]]:
    """The chosen episodes' transitions, and facts about them for result.json.

    `needs` says which of "actions", "next_obs" and "terminated" the method uses. The others are left blank.
    """
    path = path or Path(__file__).parent / "experts" / f"{task.env_id}.pkl"
    if not path.is_file():
        command = f"python {'ppo' if task.discrete else 'sac'}_expert.py --env-id {task.env_id}"
        sys.exit(f"There is no file {path}.\nMake demonstrations with `{command}`, then give its demos.pkl to --demos.")
    content = read_demo_file(path)
    recorded_on, count = str(content.get("env_id") or task.env_id), len(content["episodes"])
    n_traj = count if n_traj is None else n_traj
    if not 1 <= n_traj <= count:
        sys.exit(f"--n-traj must be at least 1 and at most the {count} episodes in {path}, not {n_traj}.")
    episodes, returns, size = [], [], 0
    for i, episode in enumerate(content["episodes"]):
        try:
            arrays = check_episode(episode, task, ["observations", "rewards", *needs & {"actions"}])
            episodes.append(episode_transitions(arrays, episode.get("terminated"), task.horizon, needs))
        except ValueError as error:
            sys.exit(f"{path} (recorded on {content.get('env_id', 'an unnamed task')}), episode {i}: {error}.")
        size += sum(array.nbytes for array in arrays.values())  # A small pickle can repeat one large array.
        if size > MAX_DEMO_BYTES:
            sys.exit(f"{path} unpacks to over the limit of {MAX_DEMO_BYTES >> 30} GiB. Save fewer episodes.")
        returns.append(arrays["rewards"].sum(dtype=float) if "rewards" in arrays else math.nan)
    if recorded_on != task.env_id:
        print(f"Note: the demonstrations were recorded on {recorded_on}, and this run is on {task.env_id}.")
    chosen = [episodes[i] for i in np.random.default_rng(seed).permutation(count)[:n_traj]]
    expert = Transitions(*(torch.from_numpy(np.concatenate(column)).to(device) for column in zip(*chosen, strict=True)))
    if not len(expert.obs):
        sys.exit(f"The chosen episodes of {path} hold no transition: this method needs two observations in a row.")
    stated = content.get("expert_return")
    expert_return = float(stated if isinstance(stated, int | float | np.integer | np.floating) else np.mean(returns))
    facts = {"n_traj": n_traj, "demos_digest": hashlib.sha256(path.read_bytes()).hexdigest()[:16]}
    return expert, facts | {"expert_return": expert_return if math.isfinite(expert_return) else None}


def episode_transitions(arrays: dict[str, np.ndarray], terminated: Any, horizon: int, needs: set[str]) -> tuple:
    """The columns of `Transitions` for one checked episode."""
    obs = arrays["observations"]
    if "actions" in needs and "actions" not in arrays:
        raise ValueError("there are no actions. BCO (bco.py) and GAIfO (gaifo.py) learn without them")
    if "terminated" not in needs or (terminated is None and len(obs) >= horizon):
        terminated = False
    if not isinstance(terminated, int | float | np.generic) or terminated not in (0, 1):
        raise ValueError('"terminated" must be True if the task ended this episode, or False if it was cut short')
    length = len(obs) - 1 if "next_obs" in needs else len(arrays["actions"])
    blank = obs[:length, :0]
    actions = arrays["actions"][:length] if "actions" in needs else blank
    next_obs = obs[1:] if "next_obs" in needs else blank
    last = np.arange(length) == length - 1
    return obs[:length], actions, next_obs, last & bool(terminated), last


# --- end of shared block: demos ---


# --- shared block: run ---
FINAL_SEED, CURVE_SEED, CURVE_EPISODES, CHECKPOINT_SECONDS = 0, 1_000_000, 5, 60
FLAG_RANGES = {"seed": (0, 2**63), "restart_every": (0, 2**63), "gamma": (0, 1), "hold": (0, 1), "log_std": (-20, 2)}


def parse_args(args_class: Callable[..., Any], task_defaults: Callable[[Task], dict] = lambda _: {}) -> Any:
    """Parse twice: once for the task, then again with that task's defaults."""
    defaults = args_class(**task_defaults(Task(tyro.cli(args_class).env_id)))
    args = tyro.cli(args_class, default=defaults)
    for name, value in vars(args).items():
        default = getattr(defaults, name)
        is_count = type(default) is int and default > 0
        least, limit = FLAG_RANGES.get(name, (1 if is_count else 0, 2**63))
        if type(default) in (int, float) and not least <= value < limit:
            sys.exit(f"--{name.replace('_', '-')} must be at least {least} and under {limit:.0g}, not {value}.")
    return args


def set_up(seed: int, cuda: bool, torch_threads: int) -> torch.device:
    torch.manual_seed(seed)
    torch.set_num_threads(torch_threads)
    return torch.device("cuda" if cuda and torch.cuda.is_available() else "cpu")


def require_steps(total_steps: int, minimum: int) -> None:
    if total_steps < minimum:
        sys.exit(f"--total-steps {total_steps} is too small for one update. The minimum is {minimum}.")


class Run:
    """The run folder, and what happens between updates: progress bar, logs, evaluation, checkpoints and stops.

    `flags` are recorded, and give run_dir, seed, total_steps, n_evals and eval_episodes. `facts` go into result.json.
    The policy and the other `parts` are checkpointed, and restored here if the folder holds an unfinished run.
    """

    def __init__(
        self, algo: str, flags: dict[str, Any], task: Task, facts: dict[str, Any], policy: Any, **parts: nn.Module
    ) -> None:
        self.flags, self.task, self.policy = json.loads(json.dumps(flags, default=str)), task, policy
        self.facts = {"algo": algo, "env_id": task.env_id, "seed": flags["seed"], **facts}
        self.parts, self.total_steps = nn.ModuleDict({"policy": policy, **parts}), flags["total_steps"]
        name = f"{task.env_id}__{algo}__n{facts['n_traj']}__s{flags['seed']}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(flags["run_dir"] or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        self.claim_folder()
        self.step, seconds, self.stop_signal = 0, 0.0, 0
        self.evaluated_at, self.curve_return = -1, math.nan  # The evaluation curve's latest point.
        if (self.dir / "checkpoint.pt").exists():
            checkpoint = torch.load(self.dir / "checkpoint.pt", map_location="cpu", weights_only=True)
            self.parts.load_state_dict(checkpoint["parts"])
            torch.set_rng_state(checkpoint["rng"])
            self.step, self.evaluated_at, self.curve_return, seconds = checkpoint["progress"]
            print(f"Resuming from step {self.step:,}.")
        self.started, self.saved_at = time.monotonic() - seconds, time.monotonic()

    def claim_folder(self) -> None:
        """Stop unless the folder is new, or holds this same run, unfinished and not running."""
        record = self.dir / "args.json"
        free = ("run_dir", "demos", "frozen_reward", "cuda", "cuda_graphs", "threads")  # Paths and hardware may change.
        identity = {name: value for name, value in (self.flags | self.facts).items() if name not in free}
        if not record.exists() and any(path.name not in ("lock", "args.json.tmp") for path in self.dir.glob("*")):
            sys.exit(f"{self.dir} holds other files. Choose a new or empty --run-dir.")
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            self.lock = sqlite3.connect(self.dir / "lock", timeout=0)  # A portable lock that dies with its process.
            self.lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except (OSError, sqlite3.Error) as error:
            sys.exit(f"{self.dir} is in use by another run, or cannot be written: {error}")
        if not record.exists():
            self.write(record.name, json.dumps(identity, indent=2).encode())
        old = json.loads(record.read_bytes())
        changes = [f"{name} was {old[name]}, not {now}" for name, now in identity.items() if old.get(name, now) != now]
        if changes:
            self.lock.close()
            sys.exit(f"{self.dir} holds a different run: {'; '.join(changes)}. Choose another --run-dir.")
        if (self.dir / "result.json").exists():
            self.lock.close()
            print(f"{self.dir} is already finished.")
            sys.exit(0)

    def __enter__(self) -> Run:
        self.writer = SummaryWriter(str(self.dir), purge_step=self.step + 1)  # Hides points after the checkpoint.
        self.writer.add_text("hyperparameters", "    " + json.dumps(self.flags))
        self.bar = tqdm(total=self.total_steps, initial=self.step, unit=" steps", unit_scale=True, disable=None)
        self.handlers = {number: signal.signal(number, self.on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        for resource in (self.bar, self.writer, self.lock):
            resource.close()

    def on_signal(self, number: int, _: object) -> None:
        self.stop_signal = number  # Acted on between updates, when the state is whole.
        signal.signal(number, signal.SIG_DFL)  # A second one does not wait.

    def write(self, name: str, content: Any) -> None:
        """Write bytes, or anything `torch.save` takes. A failure leaves the earlier file whole."""
        temporary = self.dir / f"{name}.tmp"
        try:
            with temporary.open("wb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.dir / name)
        except (OSError, RuntimeError) as error:
            temporary.unlink(missing_ok=True)
            sys.exit(f"Cannot write {self.dir / name} ({error}). Free some space, then resume with --run-dir.")

    def fits(self, steps: int) -> bool:
        return self.step + steps <= self.total_steps

    def pace(self, hold: float = 0.0) -> float:
        """A factor on step sizes. It is 1 for the first `hold` of the run, then falls to 0 at the end."""
        return min(1, (1 - self.step / self.total_steps) / (1 - hold))

    def advance(self, steps: int, losses: Losses, finished_returns: list[float]) -> None:
        """Count one iteration, and do whatever has come due."""
        before, self.step = self.step, self.step + steps
        self.bar.update(steps)

        def due(times_per_run: int) -> bool:
            return self.step * times_per_run // self.total_steps > before * times_per_run // self.total_steps

        if due(200):
            self.require_finite(losses)
            for name, loss in losses.items():
                self.writer.add_scalar(f"losses/{name}", loss.item(), self.step)
            self.writer.add_scalar("charts/SPS", self.step / (time.monotonic() - self.started), self.step)
            if finished_returns:
                self.writer.add_scalar("charts/episodic_return", np.mean(finished_returns), self.step)
                finished_returns.clear()
        if due(self.flags["n_evals"]):
            self.extend_curve()
        if self.stop_signal or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            self.require_finite(losses | self.parts.state_dict())
            self.writer.flush()
            self.saved_at = time.monotonic()
            progress = self.step, self.evaluated_at, self.curve_return, self.saved_at - self.started
            state = {"parts": self.parts.state_dict(), "rng": torch.get_rng_state(), "progress": progress}
            self.write("checkpoint.pt", {"format_version": 1, **state})
        if self.stop_signal:
            self.bar.close()
            print(f"Stopped. To resume, repeat the command with --run-dir {shlex.quote(str(self.dir))}")
            sys.exit(128 + self.stop_signal)

    def require_finite(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                sys.exit(f"{name} went non-finite by step {self.step:,}. The last checkpoint is kept.")

    def extend_curve(self) -> None:
        self.curve_return = float(evaluate(self.task, on_cpu(self.policy), CURVE_EPISODES, CURVE_SEED).mean())
        self.evaluated_at = self.step
        self.writer.add_scalar("eval/episodic_return", self.curve_return, self.step)
        self.writer.flush()
        self.bar.set_postfix_str(f"return {self.curve_return:,.0f}")

    @functools.cached_property
    def final_returns(self) -> np.ndarray:
        self.require_finite(self.policy.state_dict())
        return evaluate(self.task, on_cpu(self.policy), self.flags["eval_episodes"], FINAL_SEED)

    def finish(self) -> dict[str, Any]:
        """Evaluate and save the final policy, then write result.json, which marks the run as finished."""
        task, space, mean, std = self.task, self.task.act_space, self.final_returns.mean(), self.final_returns.std()
        if self.evaluated_at != self.step:
            self.extend_curve()
        self.bar.close()
        saved = {"format_version": 1, "env_id": task.env_id, "weights": on_cpu(self.policy).state_dict()}
        saved |= {"squashed": self.policy.squashed, "box_observations": isinstance(task.obs_space, gym.spaces.Box)}
        if task.discrete:
            saved["actions"] = {"start": int(space.start)}
        else:
            saved["actions"] = {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
        self.write("policy.pt", saved)

        expert, floor = self.facts["expert_return"], random_return(task)
        percent = None if expert in (None, floor) else 100 * (mean - floor) / (expert - floor)
        result = {"format_version": 1, **self.facts, "steps": self.step, "return_mean": mean, "return_std": std}
        result |= {"random_return": floor, "percent_of_expert": percent, "seconds": time.monotonic() - self.started}
        result["args"] = self.flags
        self.write("result.json", json.dumps(result, indent=2).encode())
        (self.dir / "checkpoint.pt").unlink(missing_ok=True)
        share = "" if percent is None else f", {percent:.1f}% of the expert's {expert:,.1f}"
        print(f"Return {mean:,.1f} ± {std:,.1f}{share}, after {self.step:,} steps in {result['seconds']:.0f} s.")
        print(f"Run folder: {self.dir}")
        return result


# --- end of shared block: run ---


if __name__ == "__main__":
    main()
