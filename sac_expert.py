"""SAC: train an expert on the environment's reward r, then record its demonstrations. For Box actions.

Two critics learn the value Q(s, a) of action a in state s, and the policy π ascends their gradient. γ is the discount.

    π maximizes   E_π[ Σ γ^t (r - α log π(a|s)) ],   with the temperature α tuned to hold π's entropy at a target

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications", 2018. https://arxiv.org/abs/1812.05905

    python sac_expert.py --env-id HalfCheetah-v4 --target-return 6000

Differences from the paper, all to learn in minutes on a CPU:
- There is one critic update per 8 environment steps and one policy update per 16, not one of each per step.
- The critics use LayerNorm, observations are standardized, rewards are scaled, and the learning rate is higher.
- τ is 0.05. With slower target critics, the effective horizon stays short for longer.
- γ is 0.98, α starts low, the first steps use the initial policy, and the replay buffer is smaller.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.4,<2", "mujoco<4.3", "tyro>=1", "tensorboard", "tqdm",
#                 "filelock>=4"]
# ///

from __future__ import annotations

import argparse
import ast
import contextlib
import copy
import errno
import functools
import gc
import hashlib
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim, flatten
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train a SAC expert, and write its demonstrations to demos.pkl in the run directory."""

    env_id: str = "HalfCheetah-v4"  # Gymnasium id; module:Env-v0 imports the module first
    env_kwargs: tuple[str, ...] = ()  # NAME=VALUE arguments of the environment's constructor
    n_traj: int = 100  # number of episodes to record
    deterministic: bool = False  # record the policy's deterministic actions instead of sampled ones
    target_return: float | None = None  # stop when the deterministic return reaches this
    max_action: float | None = None  # clip actions to ±max_action
    total_steps: int | None = None  # maximum number of environment steps (default: 200k, or 1M with a target return)
    seed: int = 1  # random seed
    exp_name: str = Path(__file__).stem  # label of this experiment in plots
    run_dir: Path | None = None  # output directory, resumed if unfinished (default: a new one under runs/)
    cuda: bool = True  # use CUDA if available
    cuda_graphs: bool = True  # capture the updates as CUDA graphs
    threads: int = torch.get_num_threads()  # number of CPU cores for simulation
    eval_episodes: int = 100  # episodes of the final evaluation; 0 disables evaluation
    n_evals: int | None = None  # evaluation points, where the target return is checked (default: 25, or 50 with one)

    n_envs: int = 16  # number of parallel environments
    n_steps: int = 0  # steps per environment per iteration; 0 selects 128 / n_envs
    n_updates: int = 8  # updates per iteration, each of two critic steps and one policy step
    learning_starts: int = 4_000  # environment steps before the first update
    buffer_size: int = 400_000  # capacity of the replay buffer
    batch_size: int = 256  # samples per gradient step
    hidden: int = 256  # hidden layer size
    lr: float = 1e-3  # learning rate
    gamma: float = 0.98  # discount factor
    reward_scale: float = 0.1  # factor on the environment's reward
    tau: float = 0.05  # Polyak coefficient of the target critics
    temperature: float = 0.02  # initial entropy coefficient alpha

    def __post_init__(self) -> None:
        check_range(self, "n_traj n_evals n_envs n_updates learning_starts buffer_size batch_size hidden", low=1)
        check_range(self, "total_steps", low=self.learning_starts)
        check_range(self, "seed eval_episodes n_steps lr reward_scale temperature")
        check_range(self, "gamma tau", high=1)
        if self.target_return is not None:  # Evaluation during training needs a second instance.
            can_evaluate = self.eval_episodes and self.n_envs != 1
            check_input(can_evaluate, "--target-return needs --eval-episodes > 0, --n-envs > 1.")


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Create every training and evaluation environment. Add wrappers here."""
    return gym.make(env_id, **kwargs)


def train(args: Args) -> dict:
    device, capture = configure_torch(args.seed, args.cuda, args.cuda_graphs)
    task = Task(args.env_id, args.env_kwargs, args.max_action)
    check_input(not task.is_discrete, f"SAC needs Box actions, got {task.action_space}. Use ppo_expert.py.")
    total_steps, n_evals = (200_000, 25) if args.target_return is None else (1_000_000, 50)
    args = apply_defaults(args, {"total_steps": total_steps, "n_evals": n_evals})

    normalizer = RunningNormalizer(task.obs_dim)
    policy = SquashedPolicy(normalizer, task.action_dim, args.hidden).to(device)
    sac = SAC(policy, task.action_dim, args.hidden, args.lr, args.gamma, args.tau, args.temperature)
    buffer = ReplayBuffer(task.obs_dim, task.action_dim, min(args.buffer_size, args.total_steps), device)
    update_sac = capture(lambda: sac.update(lambda: buffer.sample(args.batch_size)))

    n_steps = args.n_steps or math.ceil(128 / args.n_envs)
    rollouts = collect_rollouts(task, [functools.partial(FlatEnv, task)] * args.n_envs, policy, n_steps, args.threads)
    state, metadata = [sac, *sac.optimizers, buffer], {"n_traj": args.n_traj, "expert_return": None}
    with Run("sac_expert", args, task, policy, state, metadata) as run, contextlib.closing(rollouts):
        for _ in run.iterate(n_steps * args.n_envs):
            # 1. Sample transitions from the policy, and store them.
            batch, rewards, metrics = next(rollouts)
            buffer.add(batch, args.reward_scale * rewards)
            normalizer.update(batch.obs)

            # 2. Update the critics, the policy and α on minibatches from the buffer.
            if device.type == "cpu":  # Run selects one thread, but these networks are large enough for more.
                torch.set_num_threads(max(1, args.threads))
            for _ in range(args.n_updates if run.step >= args.learning_starts else 0):
                metrics |= update_sac()
            if is_target_reached(run, run.end_iteration(metrics)):
                break
        rollouts.close()
        return run.finish(functools.partial(record_demos, run))


# --- shared: sac ---
class SquashedPolicy(nn.Module):
    """π(a|s): a Gaussian with a state-dependent standard deviation, squashed into [-1, 1] by tanh."""

    def __init__(self, normalizer: Normalizer, action_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.normalise = normalizer  # This name is a key of stored policies.
        self.net = mlp(len(normalizer.mean), hidden_size, 2 * action_dim, output_gain=0.1)

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action. Evaluation and the saved policy use only this."""
        mean, _ = self.net(self.normalise(obs)).chunk(2, -1)
        return mean.tanh()

    def get_gaussian(self, obs: Tensor) -> Normal:
        mean, log_std = self.net(self.normalise(obs)).chunk(2, -1)
        return Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)  # Validation breaks CUDA graph capture.

    def sample_actions(self, obs: Tensor) -> Tensor:
        return self.get_gaussian(obs).rsample().tanh()

    def sample_with_log_prob(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        gaussian = self.get_gaussian(obs)
        sample = gaussian.rsample()
        log_jacobian = 2 * (math.log(2) - sample - F.softplus(-2 * sample))  # log(1 - tanh²), without underflow
        return sample.tanh(), (gaussian.log_prob(sample) - log_jacobian).sum(-1)


class TwinCritic(nn.Module):
    """Two networks Q(s, a), evaluated as one batched product. LayerNorm bounds their values on unseen actions."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()

        def make_parameter(fan_in: int, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(2, *shape).uniform_(-1, 1) / fan_in**0.5)  # nn.Linear's initialization

        self.w1 = make_parameter(input_size, input_size, hidden_size)
        self.b1 = make_parameter(input_size, 1, hidden_size)
        self.w2 = make_parameter(hidden_size, hidden_size, hidden_size)
        self.b2 = make_parameter(hidden_size, 1, hidden_size)
        self.w3 = make_parameter(hidden_size, 1, hidden_size)
        self.b3 = make_parameter(hidden_size, 1)
        self.norm = nn.LayerNorm(hidden_size).requires_grad_(False)  # Frozen, so the twins share no trained weight.

    def forward(self, normalized_obs: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([normalized_obs, actions], -1).expand(2, -1, -1)
        x = self.norm(torch.baddbmm(self.b1, x, self.w1)).relu_()
        x = self.norm(torch.baddbmm(self.b2, x, self.w2)).relu_()
        return (x * self.w3).sum(-1) + self.b3  # (2, N)


@torch.no_grad()
def polyak_update(source: nn.Module, target: nn.Module, tau: float) -> None:
    for source_param, target_param in zip(source.parameters(), target.parameters(), strict=True):
        target_param.lerp_(source_param, tau)


class SAC(nn.Module):
    """The updates of soft actor-critic (Haarnoja et al., 2018), for any source of transitions and rewards."""

    def __init__(
        self, policy: SquashedPolicy, action_dim: int, hidden: int, lr: float, gamma: float, tau: float, alpha: float
    ) -> None:
        super().__init__()
        device = policy.normalise.mean.device
        self.policy, self.gamma, self.tau, self.target_entropy = policy, gamma, tau, -action_dim
        self.critic = TwinCritic(len(policy.normalise.mean) + action_dim, hidden).to(device)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(alpha, device=device).log())
        self.actor_params = [param for param in (*policy.parameters(), self.log_alpha) if param.requires_grad]
        self.optimizers = [make_optimizer(self.critic.parameters(), lr), make_optimizer(self.actor_params, lr)]

    def compute_soft_value(self, critic: TwinCritic, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A sample of V(s) = E[min Q(s, a) - α log π(a|s)], and its log π."""
        actions, log_probs = self.policy.sample_with_log_prob(obs)
        q_values = critic(self.policy.normalise(obs), actions).amin(0)
        return q_values - self.log_alpha.detach().exp() * log_probs, log_probs

    def compute_critic_loss(self, batch: Transitions, rewards: Tensor) -> Tensor:
        """The squared error of both critics from r + γ V(s'), where V uses the target critics."""
        with torch.no_grad():
            next_values, _ = self.compute_soft_value(self.target_critic, batch.next_obs)
            targets = rewards + self.gamma * next_values * ~batch.terminated
        return (self.critic(self.policy.normalise(batch.obs), batch.actions) - targets).square().mean()

    def update(self, sample_batch: Callable[[], tuple[Transitions, Tensor]]) -> dict:
        """Two critic updates, then one update of the policy, the temperature α and the target critics."""
        critic_optimizer, actor_optimizer = self.optimizers
        for _ in range(2):
            batch, rewards = sample_batch()
            q_loss = self.compute_critic_loss(batch, rewards)
            critic_optimizer.zero_grad()
            q_loss.backward()
            critic_optimizer.step()
        values, log_probs = self.compute_soft_value(self.critic, batch.obs)
        entropy = -log_probs.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self.target_entropy)  # Raises α while the entropy is below its target.
        actor_optimizer.zero_grad()
        (alpha_loss - values.mean()).backward(inputs=self.actor_params)
        actor_optimizer.step()
        polyak_update(self.critic, self.target_critic, self.tau)
        metrics = {"losses/q_loss": q_loss.detach(), "losses/value": values.detach().mean()}
        return metrics | {"losses/alpha": self.log_alpha.detach().exp(), "diagnostics/entropy": entropy}


# --- shared: networks ---
MIN_RELATIVE_STD = 1e-10  # A column that varies by less is constant, and is not scaled.


class Transitions(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    actions: Tensor  # (N, action_dim), one-hot or scaled to [-1, 1]
    next_obs: Tensor  # (N, obs_dim), the final observation if the episode is done, never the reset observation
    terminated: Tensor  # (N,)
    done: Tensor  # (N,), terminated or truncated


def mlp(input_size: int, hidden_size: int, output_size: int, output_gain: float = 1.0) -> nn.Sequential:
    output_layer = nn.Linear(hidden_size, output_size)
    output_layer.weight.data *= output_gain
    output_layer.bias.data *= output_gain
    hidden_layers = [nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, hidden_size), nn.ReLU()]
    return nn.Sequential(*hidden_layers, output_layer)


class Normalizer(nn.Module):
    """Standardizes each column with the statistics of `data`, in float64, and clips the result."""

    def __init__(self, data: Tensor, clip: float = 10) -> None:
        super().__init__()
        std, mean = torch.std_mean(data.double(), 0, correction=0)
        self.mean = nn.Buffer(mean)
        self.std = nn.Buffer(torch.where(std > MIN_RELATIVE_STD * (1 + mean.abs()), std, 1))
        self.clip = clip

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).float().clamp(-self.clip, self.clip)


def make_optimizer(params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> torch.optim.AdamW:
    params = list(params)
    lr_tensor = params[0].new_tensor(lr)  # A CUDA graph would freeze a Python float.
    return torch.optim.AdamW(params, lr_tensor, weight_decay=weight_decay, fused=True, capturable=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    if "initial_lr" not in optimizer.param_groups[0]:  # Otherwise an LR scheduler controls this optimizer.
        optimizer.param_groups[0]["lr"].fill_(lr)


# --- shared: running-normalizer ---
class RunningNormalizer(Normalizer):
    """Tracks the mean and variance of all the data passed to `update`."""

    def __init__(self, size: int) -> None:
        super().__init__(torch.zeros(1, size))
        self.count = nn.Buffer(torch.tensor(0))
        self.variance = nn.Buffer(torch.zeros_like(self.mean))

    def update(self, x: Tensor) -> None:
        self.count.add_(len(x))
        weight = len(x) / self.count.double()
        variance, mean = torch.var_mean(x.double(), 0, correction=0)
        self.variance.lerp_(variance + (1 - weight) * (mean - self.mean) ** 2, weight)
        self.mean.lerp_(mean, weight)
        std = self.variance.sqrt()
        self.std.copy_(torch.where(std > MIN_RELATIVE_STD * (1 + self.mean.abs()), std, 1))


# --- shared: replay-buffer ---
class ReplayBuffer(nn.Module):
    """The latest transitions and their rewards, on the device. Checkpoints hold only the rows in use."""

    def __init__(self, obs_dim: int, action_dim: int, capacity: int, device: torch.device) -> None:
        super().__init__()
        self.column_sizes = [obs_dim, action_dim, obs_dim, 1, 1, 1]
        self.rows = torch.empty(capacity, sum(self.column_sizes), device=device)
        self.n_added = nn.Buffer(torch.tensor(0, device=device))  # A CUDA graph would freeze a Python int.
        self.origin = nn.Buffer(self.rows.new_zeros(obs_dim).double())  # Offsets from it stay precise in float32.

    def add(self, batch: Transitions, rewards: Tensor) -> None:
        self.origin.copy_(torch.where(self.n_added == 0, batch.obs[0], self.origin))
        batch = batch._replace(obs=batch.obs - self.origin, next_obs=batch.next_obs - self.origin)
        rows = torch.column_stack([*batch, rewards])[-len(self.rows) :].float()
        self.rows[(self.n_added + torch.arange(len(rows), device=rows.device)) % len(self.rows)] = rows
        self.n_added.add_(len(rows))

    def sample(self, batch_size: int) -> tuple[Transitions, Tensor]:
        indices = torch.randint(2**62, (batch_size,), device=self.rows.device) % self.n_added.clamp(max=len(self.rows))
        obs, actions, next_obs, terminated, done, rewards = self.rows[indices].split(self.column_sizes, -1)
        batch = Transitions(obs + self.origin, actions, next_obs + self.origin, terminated[:, 0] > 0, done[:, 0] > 0)
        return batch, rewards[:, 0]

    def get_extra_state(self) -> Tensor:
        return self.rows[: int(self.n_added)].clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.rows[: len(state)] = state


# --- shared: rollouts ---
def collect_rollouts(task: Task, env_fns: list[Callable], policy: Any, n_steps: int, threads: int) -> Generator:
    """Yield time-major Transitions, the environment's rewards and metrics, for `n_steps` per environment."""
    n_envs, device = len(env_fns), next(policy.parameters()).device
    actor = copy_to_cpu(policy)  # A GPU round trip per step costs more than this forward pass.
    stagger_steps = np.arange(n_envs) * task.horizon // n_envs  # One truncation each, so a batch covers all phases.
    done, step_count, episode_rewards = np.ones(n_envs, bool), 0, []
    with contextlib.closing(make_vector_env(task, env_fns, threads)) as envs:
        while True:
            actor.load_state_dict(policy.state_dict())
            steps, metrics = [], {}
            for _ in range(n_steps):
                if done.any():  # Training seeds are disjoint from evaluation seeds.
                    obs, _ = envs.reset(seed=int(torch.randint(2**32, 2**62, ())), options={"reset_mask": done})
                with torch.inference_mode():
                    actions = actor.sample_actions(torch.from_numpy(obs)).numpy()
                next_obs, rewards, terminated, truncated, _ = envs.step(task.to_env_actions(actions))
                step_count += 1
                done = terminated | truncated | (stagger_steps == step_count)
                steps.append((obs, actions, next_obs, terminated, done, np.float32(rewards)))
                obs = next_obs
                episode_rewards.append(rewards[0])
                if done[0]:
                    metrics["charts/episodic_return"] = sum(episode_rewards)
                    metrics["charts/episodic_length"] = len(episode_rewards)
                    episode_rewards = []
            *columns, rewards = (torch.as_tensor(np.concatenate(x), device=device) for x in zip(*steps, strict=True))
            task.example_obs = obs
            yield Transitions(*columns), rewards, metrics


# --- The algorithm ends here. The rest is environments, file formats and logging. ---
def make_vector_env(task: Task, env_fns: list[Callable], threads: int) -> Any:
    return make_generic_vector_env(task, env_fns, threads)


# --- shared: expert ---
def is_target_reached(run: Run, curve_return: float) -> bool:
    """Whether the evaluation curve has reached target_return, confirmed on seeds outside the final evaluation."""
    target = run.args.target_return
    if target is None or not curve_return >= target:
        return False
    return run.evaluate(range(CURVE_SEEDS.start, CURVE_SEEDS.start + run.n_episodes))["return_mean"] >= target


def record_demos(run: Run, result: dict) -> None:
    """Write n_traj episodes of the policy to demos.pkl."""
    task, actor, episodes = run.task, copy_to_cpu(run.policy), []
    act = actor if run.args.deterministic else actor.sample_actions
    with FlatEnv(task) as env:
        for seed in torch.randint(2**32, 2**62, (run.args.n_traj,)).tolist():
            observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
            terminated = truncated = False
            while not (terminated or truncated):
                actions.append(task.to_env_actions(act(torch.tensor(observations[-1][None])).numpy())[0])
                obs, reward, terminated, truncated, _ = env.step(actions[-1])
                observations.append(obs)
                rewards.append(reward)
            episode = {
                "observations": np.array(observations),
                "actions": np.array(actions),
                "rewards": np.array(rewards),
            }
            episodes.append(episode | {"terminated": bool(terminated)})
    result["expert_return"] = expert_return = result["return_mean"]
    demos = {"format_version": 1, "env_id": task.env_id, "expert_return": expert_return, "episodes": episodes}
    save_atomically(run.directory / "demos.pkl", pickle.dumps(demos))
    print(f"Recorded {len(episodes)} episodes of mean return {np.mean([np.sum(x['rewards']) for x in episodes]):,.1f}.")
    if None not in (run.args.target_return, expert_return) and expert_return < run.args.target_return:
        print(f"Warning: the return {expert_return:,.1f} is below --target-return {run.args.target_return}.")


# --- shared: utilities ---
class Refusal(Exception):
    """Invalid user input. The command line prints the message without a traceback."""


def check_input(condition: Any, message: str) -> None:
    if not condition:
        raise Refusal(message)


def check_range(args: Any, names: str, low: float = 0, high: float = 1e18) -> None:
    for name in names.split():
        value, flag = getattr(args, name), name.replace("_", "-")
        check_input(value is None or low <= value <= high, f"--{flag} must be in [{low}, {high}], got {value}.")


@contextlib.contextmanager
def wrap_errors(context: str) -> Iterator:
    """Re-raise any exception as a Refusal whose message starts with `context`."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, Refusal | OSError) else repr(error)
        raise Refusal(f"{context}: {cause:.500}") from error


def apply_defaults(args: Any, defaults: dict) -> Any:
    return replace(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


def configure_torch(seed: int, cuda: bool, cuda_graphs: bool) -> tuple[torch.device, Callable]:
    """Seed the generators. Returns the device, and a decorator that captures a CUDA graph if they are enabled."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if cuda and torch.cuda.is_available():
        return torch.device("cuda"), capture_cuda_graph if cuda_graphs else lambda function: function
    return torch.device("cpu"), lambda function: function


def copy_to_cpu(module: nn.Module) -> Any:
    return copy.deepcopy(module).cpu().eval().requires_grad_(False)


def capture_cuda_graph(function: Callable) -> Callable:
    """Replay `function` as a CUDA graph. Its tensors need static shapes, and it must not read them on the host."""
    gc.collect()  # An earlier run's graph would invalidate a capture if it were collected during it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    call_count, static_inputs, outputs = 0, (), None

    def replay_graph(*inputs: Any) -> Any:
        nonlocal call_count, static_inputs, outputs
        call_count += 1
        if call_count <= 4:  # Three real calls warm up the side stream, and the fourth is captured.
            static_inputs = tree_map(torch.clone, inputs)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream) if call_count == 4 else torch.cuda.stream(stream):
                outputs = function(*static_inputs)
            torch.cuda.synchronize()
        if call_count >= 4:
            tree_map(Tensor.copy_, static_inputs, inputs)
            graph.replay()
        return outputs

    return replay_graph


# --- shared: task ---
class Task:
    """An environment's id, arguments and spaces. Networks see flat observations, and one-hot or [-1, 1] actions."""

    def __init__(self, env_id: str, env_kwargs: Iterable[str] = (), max_action: Any = None, stub: Any = None) -> None:
        with wrap_errors(f"Cannot create --env-id {env_id} with --env-kwargs {list(env_kwargs)} (NAME=VALUE)"):
            self.env_id, self.kwargs = env_id, dict(map(parse_kwarg, env_kwargs))
            env: Any = stub or make_env(env_id, **self.kwargs)
            env.close()
            self.spec, self.obs_space, self.action_space = env.spec, env.observation_space, env.action_space
            self.obs_dim = flatdim(self.obs_space)
        check_input(self.obs_dim <= 4000, f"{env_id} has obs_dim {self.obs_dim} > 4,000. Add a feature wrapper.")
        self.example_obs = np.zeros((1, self.obs_dim))  # Replaced by real observations, to verify the saved policy.
        self.time_limit = getattr(env.spec, "max_episode_steps", None)
        self.horizon = self.time_limit or 10_000
        is_unwrapped = re.match(r"<TimeLimit<OrderEnforcing<PassiveEnvChecker<\w+<[^<]*$", str(env))
        self.is_builtin = bool(is_unwrapped) and env.unwrapped.__module__.startswith("gymnasium.envs.")

        space = self.action_space
        space = self.encoded_space = MultiDiscrete(np.full(space.shape, 2)) if isinstance(space, MultiBinary) else space
        self.is_discrete = isinstance(space, Discrete | MultiDiscrete)
        is_supported = self.is_discrete or (isinstance(space, Box) and space.dtype.kind == "f")
        check_input(is_supported, f"{env_id} has actions {space}; expected a float Box or a discrete space.")
        self.action_dim = flatdim(space)
        self.action_sizes = np.ravel(getattr(space, "nvec", getattr(space, "n", []))).tolist()  # Empty for a Box.
        bounds = np.array([np.ravel(getattr(space, "low", -1)), np.ravel(getattr(space, "high", 1))], float)
        is_valid = max_action is None or (max_action > 0 and np.all(abs(np.clip(0, *bounds)) <= max_action))
        check_input(is_valid, f"--max-action must be positive and overlap {space}, got {max_action}.")
        self.action_bounds = bounds.clip(-max_action, max_action) if max_action else bounds  # These only clip.
        is_bounded = np.ptp(self.action_bounds, 0) < (math.inf if max_action else 100)
        self.action_range: Any = np.where(is_bounded, self.action_bounds, math.nan)  # -1 and 1 are scaled to these.

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        check_input(np.isfinite(actions).all(), "The policy's output is not finite. Lower the learning rates.")
        if self.is_discrete:
            components = np.split(actions, np.cumsum(self.action_sizes[:-1], dtype=int), -1)
            actions = np.stack([x.argmax(-1) for x in components], -1) + np.ravel(self.encoded_space.start)
        else:
            low, high = self.action_range
            actions = (low + (actions + 1) / 2 * (high - low)).clip(*self.action_bounds)
        return actions.astype(self.action_space.dtype).reshape(-1, *self.action_space.shape)


def parse_kwarg(pair: str) -> tuple[str, Any]:
    """Parse NAME=VALUE, where VALUE is a Python literal or a string."""
    name, text = pair.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return name, text


class FlatEnv(gym.Wrapper):
    """The environment with flat, finite observations, a step limit, and only the success flag in `info`."""

    def __init__(self, task: Task, max_steps: float = math.inf) -> None:
        super().__init__(make_env(task.env_id, **task.kwargs))
        self.task, self.max_steps = task, min(max_steps, task.horizon)
        self.observation_space = Box(-np.inf, np.inf, (task.obs_dim,), np.float64)
        mujoco_warnings = getattr(getattr(self.unwrapped, "data", None), "warning", None)
        self.divergence_counts = getattr(mujoco_warnings, "number", [])[3:6]  # Of qpos, qvel and qacc

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        random.seed(seed)  # Some environments draw from the global generators.
        np.random.seed(seed % 2**32)
        self.elapsed_steps = 0
        obs, info = self.env.reset(seed=seed)
        check_input(isinstance(info, dict), "info is not a dict")
        return flatten(self.task.obs_space, obs), {}

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        row: Any = flatten(self.task.obs_space, obs)
        is_finite = np.isfinite(row).all() and not any(self.divergence_counts)
        check_input(is_finite, "The simulation is unstable, or an observation is not finite.")
        self.elapsed_steps += 1
        terminated = terminated and self.elapsed_steps != self.task.time_limit  # The same rule as in parse_episode.
        success = float(info.get("is_success", info.get("success", math.nan)))
        return row, float(reward), terminated, truncated or self.elapsed_steps >= self.max_steps, {"success": success}


def measure_step_time(task: Task) -> float:
    """The seconds per step. It also rejects an environment that cannot be stepped."""
    check_input(np.isfinite(task.action_range).all(), f"{task.action_space} is over 100 wide. Set --max-action.")
    action = task.to_env_actions(np.zeros((1, task.action_dim)))[0]
    with wrap_errors(f"{task.env_id} needs reset(seed) -> (obs, info) and a step with 5 results"), FlatEnv(task) as env:
        times = timeit.repeat(lambda: env.step(action), lambda: env.reset(seed=2**32), repeat=3, number=1)
    return min(times)


def redirect_mujoco_warnings() -> None:
    """Show each MuJoCo warning once, instead of writing MUJOCO_LOG.TXT."""
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass|capturable=True|simulation is unstable)")
    with contextlib.suppress(ImportError):
        import mujoco

        mujoco.set_mju_user_warning(functools.cache(warnings.warn))


# --- shared: workers ---
def run_worker(pipe: Any, parent_pipe: Any, make_envs: Callable, shard: slice) -> None:
    """Serve (seed, reset mask) and (None, actions) requests for the environments in `shard`, until the pipe closes."""
    parent_pipe.close()
    redirect_mujoco_warnings()
    try:
        with contextlib.closing(make_envs()) as envs:
            while True:
                seed, batch = pipe.recv()
                if seed is None:
                    obs, *results, _ = envs.step(batch[shard])
                elif batch[shard].any():
                    obs, _ = envs.reset(seed=seed + shard.start, options={"reset_mask": batch[shard]})
                pipe.send([obs, *results] if seed is None else [obs])
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(OSError):
            pipe.send(repr(error))


class ShardedVectorEnv(gym.vector.VectorEnv):
    """One process per core. AsyncVectorEnv's process per environment spends more on messages than a core gains."""

    def __init__(self, env_fns: list[Callable], n_workers: int) -> None:
        self.workers = {}  # By pipe
        for indices in np.array_split(range(len(env_fns)), n_workers):
            shard = slice(int(indices[0]), indices[-1] + 1)
            pipe, worker_pipe = multiprocessing.Pipe()
            make_envs: Any = functools.partial(gym.vector.SyncVectorEnv, env_fns[shard], autoreset_mode="Disabled")
            worker_args = worker_pipe, pipe, gym.vector.utils.CloudpickleWrapper(make_envs), shard
            self.workers[pipe] = multiprocessing.Process(target=run_worker, args=worker_args, daemon=True)
            self.workers[pipe].start()
            worker_pipe.close()

    def call_workers(self, seed: int | None, batch: np.ndarray) -> tuple:
        with wrap_errors("A worker process failed (--threads 1 uses none)"):
            for pipe in self.workers:
                pipe.send((seed, batch))
            replies = [pipe.recv() for pipe in self.workers]
            errors = [reply for reply in replies if isinstance(reply, str)]
            check_input(not errors, "".join(errors[:1]))
        return *map(np.concatenate, zip(*replies, strict=True)), {}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        return self.call_workers(seed, options["reset_mask"])

    def step(self, actions: np.ndarray) -> tuple:
        return self.call_workers(None, actions)

    def close_extras(self, **kwargs: Any) -> None:
        for pipe, worker in reversed(self.workers.items()):  # A forked worker holds the earlier pipes open.
            pipe.close()
            worker.join(timeout=5)


def make_generic_vector_env(task: Task, env_fns: list[Callable], threads: int) -> Any:
    """A vector environment without autoreset: callers reset with options={"reset_mask": ...}."""
    if min(len(env_fns), threads) > 1 and len(env_fns) * measure_step_time(task) > 0.002:
        return ShardedVectorEnv(env_fns, min(len(env_fns), threads))
    with wrap_errors(f"Cannot create {len(env_fns)} instances of {task.env_id} (try --n-envs 1)"):
        return gym.vector.SyncVectorEnv(env_fns, autoreset_mode="Disabled")


# --- shared: policy-file ---
class CallTracer(torch.overrides.TorchFunctionMode):
    """Records the PyTorch calls of a forward pass, which describe any architecture without pickling code."""

    def __init__(self) -> None:
        self.calls: list = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "memory_format"}  # Not picklable.
        result = function(*args, **kwargs)
        self.calls.append((torch.overrides.resolve_name(function), args, kwargs, result))
        return result


def serialize_space(space: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: serialize_space(subspace) for key, subspace in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [serialize_space(subspace) for subspace in space]
    sizes = [np.asarray(getattr(space, name, 0)).tolist() for name in ("shape", "start", "n", "nvec")]
    return type(space).__name__, str(space.dtype), *sizes


def serialize_policy(policy: nn.Module, task: Task) -> dict:
    """The contents of policy.pt, which tools/play.py and tools/export.py read."""
    policy = copy_to_cpu(policy)
    example_obs = torch.tensor(task.example_obs[:32])
    traced_input = example_obs[:1].clone()
    with CallTracer() as tracer:
        traced_output = policy(traced_input)
    return {
        "format_version": 3,
        "env_id": task.env_id,
        "horizon": task.horizon,
        "spec_kwargs": {name: repr(value) for name, value in getattr(task.spec, "kwargs", {}).items()},
        "wrappers": [wrapper.name for wrapper in getattr(task.spec, "additional_wrappers", ())],
        "observation_space": serialize_space(task.obs_space),
        "action_space": serialize_space(task.action_space),
        "actions": {} if task.is_discrete else dict(zip(["low", "high"], task.action_range.tolist(), strict=True)),
        "action_bounds": task.action_bounds.tolist(),
        "weights": policy.state_dict(),
        "input": traced_input,
        "calls": tracer.calls,
        "output": traced_output,
        "example_obs": example_obs,
        "example_outputs": policy(example_obs.clone()),
    }


# --- shared: run ---
CHECKPOINT_INTERVAL = 30  # Seconds
RESUME_IGNORED_ARGS = "run_dir demos init_policy frozen_reward expert_return cuda cuda_graphs threads eval_episodes"
CURVE_SEEDS = range(10**6, 10**6 + 5)  # The final evaluation uses seeds from 0.
SOURCE_CODE = Path(__file__).read_bytes()


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def compute_code_digest(source: bytes) -> str:
    return compute_digest(ast.unparse(ast.parse(source)).encode())  # Ignores comments and layout.


def to_json_value(value: Any) -> Any:
    """Convert paths to strings, and NaN and infinity to None."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def save_atomically(path: Path, content: Any) -> None:
    temporary = Path(f"{path}.tmp")
    with wrap_errors(f"Cannot write {path} (is the disk full?)"), contextlib.ExitStack() as stack:
        stack.callback(temporary.unlink, missing_ok=True)
        with temporary.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def evaluate_policy(task: Task, act: Callable, seeds: range, threads: int) -> dict:
    """Statistics of one episode per seed, from environments that training does not use."""
    # Instances of a user's environment might share simulator state, so only Gymnasium's own run in parallel.
    n_envs = math.ceil(len(seeds) / math.ceil(len(seeds) / 50)) if task.is_builtin else 1
    outcomes = np.zeros((len(seeds[::n_envs]), 3, n_envs))
    with torch.random.fork_rng([]), contextlib.ExitStack() as stack:  # Training's generators must not advance.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        envs = make_vector_env(task, [functools.partial(FlatEnv, task)] * n_envs, threads)
        stack.callback(envs.close)
        for seed, (returns, lengths, successes) in zip(seeds[::n_envs], outcomes, strict=True):
            is_running, done = np.ones((2, n_envs), bool)
            while is_running.any():
                if done.any():
                    obs, _ = envs.reset(seed=seed, options={"reset_mask": done})
                obs, rewards, terminated, truncated, info = envs.step(act(torch.from_numpy(obs)))
                returns[is_running] += rewards[is_running]
                lengths += is_running
                np.copyto(successes, info.get("success", math.nan), where=is_running)
                done = terminated | truncated
                is_running &= ~done
    returns, lengths, successes = np.hstack(list(outcomes))[:, : len(seeds)]
    success_rate = None if np.isnan(successes).all() else np.nan_to_num(successes).mean()
    return dict(return_mean=returns.mean(), return_std=returns.std(), success_rate=success_rate, length=lengths.max())


class Run(contextlib.ExitStack):
    """A run directory: TensorBoard logs, evaluation, checkpoints of `state`, policy.pt and result.json."""

    def __init__(self, algo: str, args: Any, task: Task, policy: nn.Module, state: list, metadata: dict) -> None:
        super().__init__()
        self.args, self.task, self.policy, self.state = args, task, policy, state
        self.metadata = {"algo": algo, "exp_name": args.exp_name, "env_id": args.env_id, "seed": args.seed} | metadata
        self.metadata["code"] = compute_code_digest(SOURCE_CODE)
        name = f"{args.env_id}__{args.exp_name}__n{metadata['n_traj']}__s{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.directory = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        default_episodes = min(max(20_000 // task.horizon, 20), 100)  # The same for all algorithms.
        self.n_episodes = default_episodes if args.eval_episodes is None else args.eval_episodes
        self.step, self.start_time, self.checkpoint_time = 0, time.time(), time.time()
        self.metrics: dict = {}

    def claim_directory(self) -> None:
        """Lock the directory, and check that it is empty or belongs to a run with this configuration."""
        path, config = self.directory / "args.json", to_json_value(vars(self.args) | self.metadata)
        with wrap_errors(f"Cannot use --run-dir {self.directory}"):
            self.directory.mkdir(parents=True, exist_ok=True)
            names = {name.partition(".")[0] for name in os.listdir(self.directory)}
            check_input(path.exists() or names <= {"lock", "args"}, "it contains other files")
            try:
                self.enter_context(filelock.FileLock(self.directory / "lock", timeout=0, fallback_to_soft=False))
            except OSError as error:  # Some cluster filesystems have no locks.
                check_input(not isinstance(error, filelock.Timeout), "it is in use by another run")
            if not path.exists() or names - {"events"} == {"lock", "args", "source"}:  # Nothing was saved yet.
                save_atomically(path, json.dumps(config, indent=2).encode())
                save_atomically(self.directory / "source.py", SOURCE_CODE)
        with wrap_errors(f"{path} is damaged, or belongs to another run"):
            stored = json.loads(path.read_bytes())
            if not (self.directory / "source.py").exists():  # Earlier releases computed the digest differently.
                stored.pop("code", None)
            compared = sorted(config.keys() & stored.keys() - set(RESUME_IGNORED_ARGS.split()))
            changes = [f"{key} was {stored[key]}, not {config[key]}" for key in compared if stored[key] != config[key]]
            check_input("algo" in stored and not changes, "; ".join(changes))

    def iterate(self, steps_per_iteration: int, first_steps: int = 0) -> Iterator[float]:
        """Resume from the checkpoint, if any, and yield the completed fraction before each remaining iteration."""
        steps = self.steps = range(first_steps or steps_per_iteration, self.args.total_steps + 1, steps_per_iteration)
        check_input(steps, f"--total-steps must be at least {steps.start}, got {self.args.total_steps}.")
        if self.n_episodes or hasattr(self.args, "n_envs"):  # Otherwise the environment is never stepped.
            measure_step_time(self.task)
        self.claim_directory()
        if (self.directory / "result.json").exists():
            return
        self.load_checkpoint()
        print(f"Run directory: {self.directory}\nStarting from step {self.step:,}. To resume, pass it as --run-dir.")
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # The networks are small, so the cores go to the simulation.
        self.writer = self.enter_context(SummaryWriter(self.directory, purge_step=self.step + 1))
        self.writer.add_text("hyperparameters", f"    {json.dumps(to_json_value(vars(self.args)))}")
        for step in tqdm([step for step in steps if step > self.step], disable=None):
            progress, self.step = self.step / steps[-1], step
            yield progress

    def end_iteration(self, metrics: dict) -> float:
        """Log, evaluate and checkpoint, each when it is due. Returns the evaluation return, or NaN if there is none."""
        count, n_iterations = self.steps.index(self.step) + 1, len(self.steps)
        self.metrics |= metrics
        if count * 200 % n_iterations < 200:  # True 200 times per run.
            self.metrics["charts/SPS"] = self.step / (time.time() - self.start_time)
            while self.metrics:
                self.writer.add_scalar(*self.metrics.popitem(), self.step)
        if time.time() > self.checkpoint_time + CHECKPOINT_INTERVAL:
            self.save_checkpoint()
        is_due = count < n_iterations and count * self.args.n_evals % n_iterations < self.args.n_evals
        can_evaluate = self.n_episodes and getattr(self.args, "n_envs", None) != 1  # It needs a second instance.
        return self.log_evaluation() if is_due and can_evaluate else math.nan

    def evaluate(self, seeds: range) -> dict:
        task, actor = self.task, copy_to_cpu(self.policy)
        return evaluate_policy(task, lambda obs: task.to_env_actions(actor(obs).numpy()), seeds, self.args.threads)

    def log_evaluation(self) -> float:
        score = self.evaluate(CURVE_SEEDS)
        self.writer.add_scalar("eval/episodic_return", score["return_mean"], self.step)
        if score["success_rate"] is not None:
            self.writer.add_scalar("eval/success_rate", score["success_rate"], self.step)
        self.writer.flush()
        return score["return_mean"]

    def save_checkpoint(self) -> None:
        self.checkpoint_time = time.time()
        check_input(parameters_to_vector(self.policy.parameters()).isfinite().all(), "The policy is not finite.")
        source = {"algo": self.metadata["algo"], "env_kwargs": self.args.env_kwargs}
        save_atomically(self.directory / "policy.pt", source | serialize_policy(self.policy, self.task))
        checkpoint: dict = {"format_version": 3, "step": self.step, "seconds": time.time() - self.start_time}
        checkpoint["state"] = [component.state_dict() for component in self.state]
        try:
            save_atomically(self.directory / "checkpoint.pt", checkpoint)
        except Refusal as error:  # The policy is saved, so training can still finish.
            print(error, file=sys.stderr)
        self.writer.flush()

    def load_checkpoint(self) -> None:
        if (path := self.directory / "checkpoint.pt").exists():
            with wrap_errors(f"Cannot resume from {path} (delete it to start again)"):
                checkpoint = torch.load(path, next(self.policy.parameters()).device, weights_only=True)
                check_input(checkpoint["format_version"] == 3, "it is from another release. Run tools/migrate.py")
                for component, state_dict in zip(self.state, checkpoint["state"], strict=True):
                    component.load_state_dict(state_dict)
            self.step = checkpoint["step"]
            self.start_time -= checkpoint["seconds"]
            torch.manual_seed(hash((self.args.seed, self.step)))  # A resumed run must not repeat random numbers.

    def finish(self, save_outputs: Callable = lambda result: None) -> dict:
        """Evaluate the final policy, and write result.json, which marks the run as finished."""
        if not (path := self.directory / "result.json").exists():
            self.save_checkpoint()
            result: dict = {"format_version": 1, "steps": self.step, "eval_episodes": self.n_episodes} | self.metadata
            result |= dict.fromkeys(["return_mean", "return_std", "random_return", "percent_of_expert", "success_rate"])
            result |= to_json_value(self.compute_score()) if self.n_episodes else {}
            save_outputs(result)
            result |= {"seconds": time.time() - self.start_time, "args": vars(self.args)}
            save_atomically(path, json.dumps(to_json_value(result), indent=2).encode())
            (self.directory / "checkpoint.pt").unlink(missing_ok=True)
        print(f"{self.directory} is finished.")
        with wrap_errors(f"Cannot read {path}"):
            return json.loads(path.read_bytes())

    def compute_score(self) -> dict:
        """The return, and its percentage between a random policy's and the expert's, unless that would mislead."""
        self.log_evaluation()
        score, expert_return = self.evaluate(range(self.n_episodes)), self.metadata["expert_return"]
        task, rng = Task(self.args.env_id, self.args.env_kwargs, self.args.max_action), np.random.default_rng(0)
        task = task if np.isfinite(task.action_range).all() else self.task  # The bounds before narrowing, if any

        def act_randomly(obs: Tensor) -> np.ndarray:
            return task.to_env_actions(rng.uniform(-1, 1, (len(obs), task.action_dim)))

        seeds = range(self.n_episodes)[: max(5, self.n_episodes // 5)]
        baseline = evaluate_policy(self.task, act_randomly, seeds, self.args.threads)
        random_return = score["random_return"] = baseline["return_mean"]
        is_complete = score.pop("length") < self.task.horizon or self.task.time_limit
        if expert_return is not None and expert_return > random_return + baseline["return_std"] and is_complete:
            score["percent_of_expert"] = 100 * (score["return_mean"] - random_return) / (expert_return - random_return)
        print(", ".join(f"{name} {value:,.2f}" for name, value in score.items() if value is not None))
        return score


# --- shared: main ---
def main() -> None:
    sys.path.append(os.getcwd())  # For --env-id module:Env-v0
    redirect_mujoco_warnings()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # tyro keeps only the last of a repeated flag.
    parser.add_argument("--env-kwargs", "--env_kwargs", nargs="*", action="extend")
    try:
        args = tyro.cli(Args)
        args.env_kwargs = tuple(parser.parse_known_args()[0].env_kwargs or args.env_kwargs)
        train(args)
    except (Refusal, KeyboardInterrupt) as error:
        sys.exit(str(error) or 130)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # TensorBoard can be the first to fill a disk.
            raise
        sys.exit(f"Cannot write the log: {error}. Free some space, then resume.")


if __name__ == "__main__":
    main()
