"""PPO: train an expert on the environment's reward, then record its demonstrations. For Box and discrete actions.

The policy π raises the probability of an action a in a state s if its advantage A is positive. Clipping removes the
incentive to move the ratio ρ = π(a|s) / π_old(a|s) more than ε from 1.

    π maximizes   E[ min(ρ A, clip(ρ, 1 - ε, 1 + ε) A) ]

Schulman et al., "Proximal Policy Optimization Algorithms", 2017. https://arxiv.org/abs/1707.06347

    python ppo_expert.py --env-id CartPole-v1 --target-return 500

Differences from the paper:
- Observations, rewards and advantages are standardized. The zero reward after a termination is shifted with the rest,
  which leaves the optimal policy unchanged.
- Minibatches are sampled with replacement, not in epochs, so that every update has the same shape.
- The networks use ReLU, not tanh, and the learning rate is annealed to zero in every environment.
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
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train a PPO expert, and write its demonstrations to demos.pkl in the run directory."""

    env_id: str = "HalfCheetah-v4"  # Gymnasium id; module:Env-v0 imports the module first
    env_kwargs: tuple[str, ...] = ()  # NAME=VALUE arguments of the environment's constructor
    n_traj: int = 100  # number of episodes to record
    deterministic: bool = False  # record the policy's deterministic actions instead of sampled ones
    target_return: float | None = None  # stop when the deterministic return reaches this
    max_action: float | None = None  # clip actions to ±max_action
    total_steps: int | None = None  # maximum number of environment steps (default: 2M, or 100k for discrete actions)
    seed: int = 1  # random seed
    exp_name: str = Path(__file__).stem  # label of this experiment in plots
    run_dir: Path | None = None  # output directory, resumed if unfinished (default: a new one under runs/)
    cuda: bool = True  # use CUDA if available
    cuda_graphs: bool = True  # capture the updates as CUDA graphs
    threads: int = torch.get_num_threads()  # number of CPU cores for simulation
    eval_episodes: int = 100  # episodes of the final evaluation; 0 disables evaluation
    n_evals: int = 20  # number of points on the evaluation curve, where the target return is checked

    n_envs: int | None = None  # number of parallel environments (default: 64, or 32 for discrete actions)
    n_steps: int = 0  # steps per environment per iteration; 0 selects 2048 / n_envs, or 512 / n_envs if discrete
    n_updates: int | None = None  # updates per iteration (default: 32, or 16 for discrete actions)
    batch_size: int = 256  # samples per update
    hidden: int = 64  # hidden layer size
    lr: float | None = None  # initial learning rate (default: 0.001, or 0.002 for discrete actions)
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalized advantage estimation
    clip: float = 0.2  # clipping range epsilon

    def __post_init__(self) -> None:
        check_range(self, "n_traj n_evals n_envs n_updates batch_size hidden", low=1)
        check_range(self, "seed eval_episodes n_steps lr gae_lambda clip")
        check_range(self, "gamma", high=0.999999)
        if self.target_return is not None:  # Evaluation during training needs a second instance.
            can_evaluate = self.eval_episodes and self.n_envs != 1
            check_input(can_evaluate, "--target-return needs --eval-episodes > 0, --n-envs > 1.")


def task_defaults(task: Task) -> dict:
    if task.is_discrete:
        return {"total_steps": 100_000, "n_envs": 32, "n_updates": 16, "lr": 2e-3}
    return {"total_steps": 2_000_000, "n_envs": 64, "n_updates": 32, "lr": 1e-3}


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Create every training and evaluation environment. Add wrappers here."""
    return gym.make(env_id, **kwargs)


def compute_clipped_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-L_CLIP, the paper's equation 7."""
    ratios = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


def train(args: Args) -> dict:
    device, capture = configure_torch(args.seed, args.cuda, args.cuda_graphs)
    task = Task(args.env_id, args.env_kwargs, args.max_action)
    args = apply_defaults(args, task_defaults(task))

    normalizer, reward_normalizer = RunningNormalizer(task.obs_dim), RunningNormalizer(1).to(device)
    policy = Policy(normalizer, task.action_dim, task.action_sizes, args.hidden, log_std=-0.5).to(device)
    critic = nn.Sequential(normalizer, mlp(task.obs_dim, args.hidden, 1, output_gain=0), nn.Flatten(0)).to(device)
    optimizer = make_optimizer([*policy.parameters(), *critic.parameters()], args.lr)

    @capture
    def update_networks(batch: Transitions, rewards: Tensor) -> dict:
        mean = reward_normalizer.mean.float()
        scale = 5 * (1 - args.gamma) / mean.hypot(reward_normalizer.std.float())  # Divides by the root mean square.
        terminal_value = -scale * mean / (1 - args.gamma)  # Reward 0 after a termination, shifted like the rest.
        rewards = scale * (rewards - mean)
        advantages, returns = compute_gae(critic, batch, rewards, terminal_value, args.gamma, args.gae_lambda)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        old_log_probs = policy.get_distribution(batch.obs).log_prob(batch.actions).detach()
        for indices in torch.randint(len(returns), (args.n_updates, args.batch_size), device=device):
            log_probs = policy.get_distribution(batch.obs[indices]).log_prob(batch.actions[indices])
            policy_loss = compute_clipped_loss(log_probs, old_log_probs[indices], advantages[indices], args.clip)
            value_loss = F.mse_loss(critic(batch.obs[indices]), returns[indices])
            optimizer.zero_grad()
            (policy_loss + value_loss).backward()
            optimizer.step()
        return {"losses/policy_loss": policy_loss.detach(), "losses/value_loss": value_loss.detach()}

    n_steps = args.n_steps or math.ceil((512 if task.is_discrete else 2048) / args.n_envs)
    rollouts = collect_rollouts(task, [functools.partial(FlatEnv, task)] * args.n_envs, policy, n_steps, args.threads)
    state, metadata = [policy, critic, reward_normalizer, optimizer], {"n_traj": args.n_traj, "expert_return": None}
    with Run("ppo_expert", args, task, policy, state, metadata) as run, contextlib.closing(rollouts):
        for progress in run.iterate(n_steps * args.n_envs):
            set_learning_rate(optimizer, args.lr * (1 - progress))

            # 1. Sample transitions from the policy.
            batch, rewards, metrics = next(rollouts)
            reward_normalizer.update(rewards[:, None])

            # 2. Estimate the advantages, and take several steps on the clipped loss.
            metrics |= update_networks(batch, rewards.view(n_steps, -1))
            normalizer.update(batch.obs)  # After the update, so that π_old is the policy that acted.
            if is_target_reached(run, run.end_iteration(metrics)):
                break
        rollouts.close()
        return run.finish(functools.partial(record_demos, run))


# --- shared: policy ---
class Policy(nn.Module):
    """π(a|s): a diagonal Gaussian, or one categorical distribution for each entry of `action_sizes`."""

    def __init__(self, normalizer: Any, action_dim: int, action_sizes: list, hidden_size: int, log_std: float) -> None:
        super().__init__()
        self.normalise, self.action_sizes = normalizer, action_sizes  # "normalise" is a key of stored policies.
        self.net = mlp(len(normalizer.mean), hidden_size, action_dim, output_gain=0.1)
        self.log_std: Any = None if action_sizes else nn.Parameter(torch.full((action_dim,), float(log_std)))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits or the mean action. Evaluation and the saved policy use only this."""
        return self.net(self.normalise(obs))

    def get_distribution(self, obs: Tensor) -> Distribution:
        if self.action_sizes:
            return MultiCategorical(self(obs), self.action_sizes)
        normal = Normal(self(obs), self.log_std.exp(), validate_args=False)  # Validation breaks CUDA graph capture.
        return Independent(normal, 1, validate_args=False)

    def sample_actions(self, obs: Tensor) -> Tensor:
        """Called at every environment step, where building a Distribution would cost more than the network."""
        if self.action_sizes:
            return sample_one_hot(self(obs), self.action_sizes)
        return torch.normal(self(obs), self.log_std.exp())


class MultiCategorical(Independent):
    """Independent categorical components. Logits and one-hot actions are (N, sum(sizes))."""

    def __init__(self, logits: Tensor, sizes: list[int]) -> None:
        self.sizes = sizes
        super().__init__(Categorical(logits=self.pad(logits), validate_args=False), 1, validate_args=False)

    def pad(self, x: Tensor) -> Tensor:
        """Reshape to (N, len(sizes), max(sizes)). The padding has probability 0."""
        return nn.utils.rnn.pad_sequence(list(x.T.split(self.sizes)), padding_value=-1e9).permute(2, 1, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(self.pad(value).argmax(-1))


@torch.distributions.register_kl(MultiCategorical, MultiCategorical)
def compute_categorical_kl(p: Any, q: Any) -> Tensor:
    """Unlike PyTorch's KL of Categorical, this needs no masks, and stays finite if a probability underflows."""
    return (p.base_dist.probs * (p.base_dist.logits - q.base_dist.logits)).sum((-2, -1))


# --- shared: gae ---
@torch.no_grad()
def compute_gae(
    critic: nn.Module, batch: Transitions, rewards: Tensor, terminal_values: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """The advantages A_t = Σ (γλ)^k δ_{t+k}, and the critic's targets, both (N,). `rewards` is (n_steps, n_envs)."""
    values = critic(batch.obs)
    next_values = torch.where(batch.terminated, terminal_values, critic(batch.next_obs))  # Truncation bootstraps.
    advantages = rewards + (gamma * next_values - values).view_as(rewards)  # δ_t
    discounts = gamma * gae_lambda * ~batch.done.view_as(rewards)
    for t in reversed(range(len(rewards) - 1)):
        advantages[t].addcmul_(discounts[t], advantages[t + 1])
    return advantages.flatten(), advantages.flatten() + values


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


# --- shared: one-hot ---
def sample_one_hot(logits: Tensor, sizes: list[int]) -> Tensor:
    perturbed = logits - torch.empty_like(logits).exponential_().log()  # The Gumbel-max trick
    return torch.cat([F.one_hot(x.argmax(-1), x.shape[-1]) for x in perturbed.split(sizes, -1)], -1).float()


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


# --- shared: mujoco ---
# Unobserved root coordinates, the field and index of the x position, and the healthy ranges of the first observations.
MUJOCO_BODIES: dict = {
    "HalfCheetahEnv": (1, "qpos", 0, []),
    "SwimmerEnv": (2, "qpos", 0, []),
    "HopperEnv": (1, "qpos", 0, ["z", "angle"] + 9 * ["state"]),
    "Walker2dEnv": (1, "qpos", 0, ["z", "angle"]),
    "AntEnv": (2, "xpos", 3, ["z"]),
    "HumanoidEnv": (2, "subtree_com", 3, ["z"]),
}


class MujocoVectorEnv(gym.vector.VectorEnv):
    """Gymnasium's locomotion environments, stepped by one multithreaded call with identical results."""

    def __init__(self, env_fns: list[Callable], threads: int) -> None:
        import mujoco.batch

        instances = {env_fn: env_fn() for env_fn in set(env_fns)}  # These provide the constants and initial states.
        self.envs = [instances[env_fn] for env_fn in env_fns]
        self.max_steps = np.array([env.max_steps for env in self.envs])
        env = self.env = self.envs[0].unwrapped
        self.n_skipped, self.x_field, self.x_index, healthy = MUJOCO_BODIES[type(env).__name__]
        self.low, self.high = np.reshape([getattr(env, f"_healthy_{name}_range") for name in healthy], (-1, 2)).T
        self.healthy_reward, self.ctrl_weight = env._healthy_reward if healthy else 0, env._ctrl_cost_weight
        self.obs = np.zeros((len(env_fns), *env.observation_space.shape))
        self.x, self.elapsed_steps = np.zeros((2, len(env_fns)))
        self.has_contacts = self.obs.shape[1] > env.model.nq + env.model.nv
        self.compute_contacts, self.get_obs = mujoco.mj_rnePostConstraint, env._get_obs
        env.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND.value  # One robot is one island.
        self.batch = mujoco.batch.Batch(env.model, len(env_fns), threads, persistent=self.has_contacts)
        self.x_view = self.batch.bind(self.x_field).reshape(len(env_fns), -1)[:, self.x_index]

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        self.obs = self.obs.copy()
        for i in np.flatnonzero(options["reset_mask"]).tolist():
            self.obs[i], _ = self.envs[i].reset(seed=seed + i)
            data = self.envs[i].unwrapped.data
            self.batch.state[i] = self.elapsed_steps[i] = 0
            self.batch.qpos[i], self.batch.qvel[i] = data.qpos, data.qvel
            self.x[i] = getattr(data, self.x_field).flat[self.x_index]
        return self.obs, {}

    def step(self, actions: np.ndarray) -> tuple:
        env, batch = self.env, self.batch
        batch.ctrl[:] = actions
        batch.step(nstep=env.frame_skip)
        check_input(not batch.warning[:, 3:6].any(), "The simulation is unstable.")
        self.elapsed_steps += 1
        obs = np.concatenate([batch.qpos[:, self.n_skipped :], batch.qvel], 1)
        is_healthy = ((self.low < obs[:, : len(self.low)]) & (obs[:, : len(self.low)] < self.high)).all(1)
        rewards = getattr(env, "_forward_reward_weight", 1) / env.dt * (self.x_view - self.x)
        self.x[:] = self.x_view
        rewards += self.healthy_reward * (is_healthy | env.__module__.endswith("v4"))  # v4 rewards the terminal step.
        rewards -= self.ctrl_weight * np.square(actions).sum(1)
        if len(self.low) > 1:  # Hopper and Walker2d clip the observed velocities.
            obs[:, -env.model.nv :] = batch.qvel.clip(-10, 10)
        self.obs = np.empty_like(self.obs) if self.has_contacts else obs
        for i in range(len(actions) if self.has_contacts else 0):  # Batch does not compute contact forces.
            batch.get_data(i, env.data)
            self.compute_contacts(env.model, env.data)
            self.obs[i] = self.get_obs()
            rewards[i] -= getattr(env, "contact_cost", 0)
        terminated = ~is_healthy & (self.elapsed_steps != self.envs[0].task.time_limit)
        return self.obs, rewards, terminated, self.elapsed_steps >= self.max_steps, {}


def make_vector_env(task: Task, env_fns: list[Callable], threads: int) -> Any:
    if task.is_builtin and not task.spec.kwargs:
        with contextlib.suppress(ImportError, KeyError, AttributeError):  # Another environment or library version
            return MujocoVectorEnv(env_fns, max(1, min(len(env_fns), threads)))
    return make_generic_vector_env(task, env_fns, threads)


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
