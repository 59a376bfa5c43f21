"""AIRL: adversarial inverse reinforcement learning. It imitates the expert, and recovers a reusable reward.

A discriminator D estimates the probability that a transition (s, a, s') comes from the expert, not from the policy π.
D consists of a reward g and a potential h, which absorbs the shaping that depends on the dynamics. γ is the discount.

    logit D = f - α log π(a|s),   with f = g(s, a) + γ h(s') - h(s) and a temperature α
    D maximizes   E_expert[log D] + E_π[log(1 - D)]
    π maximizes   E_π[logit D],   which equals -KL(ρ_π ‖ ρ_expert) at the optimal D, for transition distributions ρ

Fu, Luo and Levine, "Learning Robust Rewards with Adversarial Inverse Reinforcement Learning", 2018.
https://arxiv.org/abs/1710.11248

    python airl.py --n-traj 20

Differences from the paper:
- α is 0.02, in D and in the reward. The paper has 1 in D, with which the standard deviation of clipped actions grows.
- g is a network, not linear (appendix D.1), and it sees the action unless `--state-only` is set.
- Half of the policy's samples for D come from the whole run, not from its last 20 iterations (appendix D.3).
  With `--state-only` they favor its start, because a reward that transfers must still rank a poor policy's states.
- D takes several updates per iteration, with a gradient penalty.
- In D's loss, log π uses clipped actions and means, because the expert's actions are recorded clipped.
- Termination leads to an absorbing state (Kostrikov et al., 2019). D sees the terminated flag, and oversamples it.
- Rewards are centered and scaled, and TRPO estimates the Fisher matrix on 256 states.
- Learning rates and the trust region are annealed to zero.
- A quarter of the environments are truncated after 100 steps, which oversamples initial states.
- Action bounds over 4 times the span of the expert's actions are narrowed to that span.
- `--bc-steps`, `--init-policy` and `--expert-reset-fraction` borrow other methods, and are off by default.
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
from operator import length_hint
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim, flatten
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Laplace, Normal, kl_divergence
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train a policy and a reward from expert states and actions with AIRL."""

    env_id: str = "HalfCheetah-v4"  # Gymnasium id; module:Env-v0 imports the module first
    env_kwargs: tuple[str, ...] = ()  # NAME=VALUE arguments of the environment's constructor
    demos: Path | None = None  # demonstration file (default: experts/<env-id>.pkl beside this script)
    n_traj: int | None = None  # number of expert episodes, sampled by the seed (default: all)
    subsample: int = 1  # keep every K-th expert transition
    init_policy: Path | None = None  # run directory or policy.pt to initialize the policy from
    max_action: float | None = None  # clip actions to ±max_action
    total_steps: int = 2_000_000  # number of environment steps
    seed: int = 1  # random seed
    exp_name: str = Path(__file__).stem  # label of this experiment in plots
    run_dir: Path | None = None  # output directory, resumed if unfinished (default: a new one under runs/)
    cuda: bool = True  # use CUDA if available
    cuda_graphs: bool = True  # capture the updates as CUDA graphs
    threads: int = torch.get_num_threads()  # number of CPU cores for simulation
    eval_episodes: int | None = None  # episodes of the final evaluation; 0 disables evaluation (default: 20 to 100)
    n_evals: int = 10  # number of points on the evaluation curve

    n_envs: int = 32  # number of parallel environments
    n_steps: int = 0  # steps per environment per iteration; 0 selects 2048 / n_envs
    expert_reset_fraction: float = 0.0  # fraction of environments that start from expert states; 0.7 is recommended
    hidden: int = 64  # hidden layer size
    log_std: float = -1.0  # initial log standard deviation of Box actions
    hold: float = 0.5  # fraction of training before annealing starts
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalized advantage estimation
    max_kl: float = 0.03  # initial KL constraint of TRPO
    temperature: float = 0.02  # coefficient alpha of the policy's entropy
    lr: float = 3e-3  # initial learning rate of the critic
    value_steps: int = 8  # critic updates per iteration
    discriminator_lr: float = 3e-3  # initial learning rate of the discriminator
    discriminator_steps: int = 4  # discriminator updates per iteration
    batch_size: int = 256  # expert samples, and policy samples, per discriminator update
    penalty: float = 0.1  # gradient penalty coefficient
    state_only: bool = False  # make g a function of the state alone, which transfers to other dynamics
    frozen_reward: Path | None = None  # reward.pt of an earlier run: train a new policy on its g, without an expert
    bc_steps: int = 0  # behavioral cloning updates before the first rollout; above 0, the run is a hybrid with BC

    def __post_init__(self) -> None:
        check_range(self, "subsample n_evals n_envs hidden value_steps discriminator_steps batch_size", low=1)
        check_range(self, "seed eval_episodes n_steps max_kl temperature lr discriminator_lr penalty bc_steps")
        check_range(self, "expert_reset_fraction gae_lambda", high=1)
        check_range(self, "hold gamma", high=0.999999)


def task_defaults(task: Task) -> dict:
    """No default of AIRL depends on the spaces."""
    return {}


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Create every training and evaluation environment. Add wrappers here."""
    return gym.make(env_id, **kwargs)


class Discriminator(nn.Module):
    """Maps the features (s, a, s', terminated, -α log π) of a transition to the logit of D."""

    def __init__(self, normalizer: Normalizer, action_dim: int, hidden: int, gamma: float, state_only: bool) -> None:
        super().__init__()
        obs_dim = len(normalizer.mean)
        self.normalise, self.gamma = normalizer, gamma  # "normalise", "g" and "h" are keys of stored rewards.
        self.feature_sizes = [obs_dim, action_dim, obs_dim, 1, 1]
        self.g_input_size = obs_dim if state_only else obs_dim + action_dim
        self.g = mlp(self.g_input_size, hidden, 1)
        self.h = mlp(obs_dim, hidden, 1)
        self.absorbing_reward = nn.Buffer(torch.tensor(0.0))  # g of the absorbing state

    def get_features(self, batch: Transitions, entropy_bonus: Tensor) -> Tensor:
        obs, next_obs = self.normalise(batch.obs), self.normalise(batch.next_obs)
        actions = batch.actions.clamp(-1, 1)  # As the environment received them.
        return torch.column_stack([obs, actions, next_obs, batch.terminated, entropy_bonus])

    def forward(self, features: Tensor) -> Tensor:
        """f - α log π, with f from the paper's equation 4. The absorbing state's potential is 0."""
        obs, _, next_obs, terminated, entropy_bonus = features.split(self.feature_sizes, -1)
        h, next_h = self.h(torch.cat([obs, next_obs])).chunk(2)
        f = self.g(features[:, : self.g_input_size]) + self.gamma * (1 - terminated) * next_h - h
        return (f + entropy_bonus).squeeze(-1)

    def reward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """g, for raw observations, and actions that are one-hot or in [-1, 1]."""
        features = torch.cat([self.normalise(obs), actions.clamp(-1, 1)], -1)
        return self.g(features[..., : self.g_input_size]).squeeze(-1)


class ReservoirBuffer(nn.Module):
    """A sample of all batches so far. Without it g forgets the states that the policy has left behind."""

    def __init__(self, example: Transitions, size: int, favors_early_batches: bool) -> None:
        super().__init__()
        self.favors_early_batches = favors_early_batches
        self.n_batches = nn.Buffer(example.actions.new_zeros(()))
        for name, column in example._asdict().items():
            self.register_buffer(name, column.new_zeros(size, *column.shape[1:]))

    def add(self, batch: Transitions) -> Transitions:
        """Store random rows of the batch. Returns the batch and the stored rows together."""
        self.n_batches.add_(1)
        probability = 1 / self.n_batches  # All batches have the same weight.
        if self.favors_early_batches:  # The k-th has a weight of about 1/k, so that a long run does not flatten g.
            probability /= 1 + self.n_batches.log()
        is_stored = torch.rand_like(batch.actions[:, 0]) < probability
        stored = [self.get_buffer(name) for name in Transitions._fields]
        for old, new in zip(stored, batch, strict=True):
            old.copy_(torch.where(is_stored[:, None] if new.dim() > 1 else is_stored, new, old))
        return Transitions(*map(torch.cat, zip(batch, stored, strict=True)))


@torch.no_grad()
def compute_entropy_bonus(policy: Policy, batch: Transitions, temperature: float, bound: float = math.inf) -> Tensor:
    """-α log π(a|s), with Box actions and their means clipped to ±bound."""
    distribution: Any = policy.get_distribution(batch.obs)
    if not policy.action_sizes:
        distribution.base_dist.loc = distribution.mean.clamp(-bound, bound)
    return -temperature * distribution.log_prob(batch.actions.clamp(-bound, bound))


# --- shared: discriminator ---
TERMINAL_WEIGHT = 30  # Terminal transitions are rare, so both sides oversample them by this factor.
MAX_TERMINATION_COST = 50  # Upper bound on the discounted reward that a termination loses.


def update_discriminator(
    discriminator: nn.Module, optimizer: Any, penalty: float, expert_batches: Tensor, agent_batches: Tensor
) -> dict:
    """Minimize -E_expert[log D] - E_π[log(1 - D)] + penalty · E[|∇ logit|²]. Batches are (n_updates, N, n_features)."""
    for expert_batch, agent_batch in zip(expert_batches, agent_batches, strict=True):
        expert_logits, agent_logits = discriminator(torch.cat([expert_batch, agent_batch])).chunk(2)
        loss = (F.softplus(-expert_logits) + F.softplus(agent_logits)).mean()
        interpolated = torch.lerp(expert_batch, agent_batch, torch.rand_like(agent_batch[:, :1])).requires_grad_()
        (gradient,) = torch.autograd.grad(discriminator(interpolated).sum(), interpolated, create_graph=True)
        optimizer.zero_grad()
        (loss + penalty * gradient.square().sum(-1).mean()).backward()
        optimizer.step()
    return {
        "losses/discriminator_loss": loss.detach(),
        "diagnostics/expert_accuracy": (expert_logits > 0).float().mean(),
        "diagnostics/agent_accuracy": (agent_logits < 0).float().mean(),
    }


def compute_absorbing_logits(logits: Tensor, expert_terminates: Any, gamma: float) -> Tensor:
    """The logit of the absorbing state after each transition: that of the transition itself, with a lower bound."""
    lower_bound = logits.mean() - MAX_TERMINATION_COST * (1 - gamma)
    return logits.clamp(min=lower_bound) if expert_terminates else lower_bound.expand_as(logits)


# --- Training ---
def train(args: Args) -> dict:
    if args.frozen_reward:
        return train_on_frozen_reward(args, Path(args.frozen_reward))
    device, capture = configure_torch(args.seed, args.cuda, args.cuda_graphs)
    task = Task(args.env_id, args.env_kwargs, args.max_action)
    args = apply_defaults(args, task_defaults(task))
    expert, metadata = load_demos(args, task, device, columns={"actions", "next_obs", "terminated"})

    policy = Policy(Normalizer(expert.obs), task.action_dim, task.action_sizes, args.hidden, args.log_std).to(device)
    metadata |= load_initial_policy(args.init_policy, policy, task)
    expert = scale_expert_actions(expert, task, not args.max_action, bool(args.init_policy))
    critic = nn.Sequential(Normalizer(expert.obs), mlp(task.obs_dim, args.hidden, 1), nn.Flatten(0)).to(device)
    critic_optimizer = make_optimizer(critic.parameters(), args.lr)
    trpo = TRPO(policy, critic, critic_optimizer, args.gamma, args.gae_lambda, args.value_steps, capture)
    discriminator = Discriminator(Normalizer(expert.obs), task.action_dim, args.hidden, args.gamma, args.state_only)
    optimizer = make_optimizer(discriminator.to(device).parameters(), args.discriminator_lr)
    train_discriminator = capture(functools.partial(update_discriminator, discriminator, optimizer, args.penalty))
    sample_expert = make_sampler(torch.where(expert.terminated, TERMINAL_WEIGHT / args.subsample, 1))

    def sample_features(transitions: Transitions, sample_indices: Callable) -> Tensor:
        indices = sample_indices(args.discriminator_steps * args.batch_size)
        samples = Transitions(*(column[indices] for column in transitions))
        entropy_bonus = compute_entropy_bonus(policy, samples, args.temperature, bound=1)
        return discriminator.get_features(samples, entropy_bonus).unflatten(0, (-1, args.batch_size))

    n_steps = args.n_steps or math.ceil(2048 / args.n_envs)
    env_fns = make_env_fns(task, args.n_envs, expert.obs, args.expert_reset_fraction)
    rollouts = collect_rollouts(task, env_fns, policy, n_steps, args.threads)
    reservoir = ReservoirBuffer(expert, n_steps * args.n_envs, favors_early_batches=args.state_only)
    state = [policy, critic, critic_optimizer, discriminator, optimizer, reservoir]
    with Run("airl", args, task, policy, state, metadata) as run, contextlib.closing(rollouts):
        for progress in run.iterate(n_steps * args.n_envs):
            if progress == 0:
                pretrain_policy(policy, expert, args.bc_steps)
            anneal_factor = min(1, (1 - progress) / (1 - args.hold))
            set_learning_rate(optimizer, args.discriminator_lr * anneal_factor)
            set_learning_rate(critic_optimizer, args.lr * anneal_factor)

            # 1. Sample transitions from the policy. The environment's reward is only logged.
            batch, _, metrics = next(rollouts)

            # 2. Train the discriminator to separate them, and earlier ones, from the expert's.
            agent = reservoir.add(batch)
            sample_agent = make_sampler(torch.where(agent.terminated, TERMINAL_WEIGHT, 1))
            metrics |= train_discriminator(sample_features(expert, sample_expert), sample_features(agent, sample_agent))

            # 3. Take a TRPO step on the discriminator's logit.
            entropy_bonus = compute_entropy_bonus(policy, batch, args.temperature)
            rewards = discriminator(discriminator.get_features(batch, entropy_bonus)).detach()
            absorbing_rewards = compute_absorbing_logits(rewards, expert.terminated.any(), args.gamma)
            if batch.terminated.any():  # Their mean is saved with g.
                total = (absorbing_rewards * batch.terminated).sum()
                discriminator.absorbing_reward.copy_(total / batch.terminated.sum())
            metrics |= trpo.update(batch, rewards.view(n_steps, -1), absorbing_rewards, args.max_kl * anneal_factor)
            run.end_iteration(metrics)
        rollouts.close()
        return run.finish(lambda _: save_reward(run.directory / "reward.pt", discriminator, task))


def train_on_frozen_reward(args: Args, path: Path) -> dict:
    """Train a new policy on g - α log π. h is not used, because it depends on the original dynamics."""
    for name in "demos", "n_traj", "bc_steps", "state_only", "init_policy", "expert_reset_fraction":
        check_input(not getattr(args, name), f"--frozen-reward cannot be combined with --{name.replace('_', '-')}.")
    device, capture = configure_torch(args.seed, args.cuda, args.cuda_graphs)
    task = Task(args.env_id, args.env_kwargs, args.max_action)
    frozen = load_reward(path, task).to(device)
    policy = Policy(frozen.normalise, task.action_dim, task.action_sizes, args.hidden, args.log_std).to(device)
    critic = nn.Sequential(frozen.normalise, mlp(task.obs_dim, args.hidden, 1), nn.Flatten(0)).to(device)
    critic_optimizer = make_optimizer(critic.parameters(), args.lr)
    trpo = TRPO(policy, critic, critic_optimizer, args.gamma, args.gae_lambda, args.value_steps, capture)

    n_steps = args.n_steps or math.ceil(2048 / args.n_envs)
    env_fns = make_env_fns(task, args.n_envs, expert_obs=torch.empty(0), fraction=0)
    rollouts = collect_rollouts(task, env_fns, policy, n_steps, args.threads)
    state = [policy, critic, critic_optimizer]
    metadata = {"n_traj": 0, "expert_return": None, "reward_digest": compute_digest(path.read_bytes())}
    with Run("airl", args, task, policy, state, metadata) as run, contextlib.closing(rollouts):
        for progress in run.iterate(n_steps * args.n_envs):
            anneal_factor = min(1, (1 - progress) / (1 - args.hold))
            set_learning_rate(critic_optimizer, args.lr * anneal_factor)
            batch, _, metrics = next(rollouts)
            rewards = frozen.reward(batch.obs, batch.actions) + compute_entropy_bonus(policy, batch, args.temperature)
            max_kl = args.max_kl * anneal_factor
            run.end_iteration(metrics | trpo.update(batch, rewards.view(n_steps, -1), frozen.absorbing_reward, max_kl))
        rollouts.close()
        return run.finish()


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


# --- shared: trpo ---
CG_DAMPING = 0.1  # Added to the diagonal of the Fisher matrix F.
MINIBATCH_SIZE = 256  # Samples per critic update, and per estimate of F.
VALUE_SCALE = 5  # Rewards are centered and scaled by VALUE_SCALE (1 - γ), so values have one magnitude for any γ.


@dataclass
class TRPO:
    """Trust region policy optimization (Schulman et al., 2015), with a critic V(s) for the advantages."""

    policy: Any  # A module with get_distribution(obs)
    critic: nn.Module
    critic_optimizer: torch.optim.Optimizer
    gamma: float
    gae_lambda: float
    n_critic_updates: int
    capture: Callable = lambda function: function  # Optionally turns a function into a CUDA graph.

    def __post_init__(self) -> None:
        self.policy.eval()  # Dropout would make the KL divergence stochastic.
        self.params = [param for param in self.policy.parameters() if param.requires_grad]
        self.update_critic = self.capture(self.update_critic)  # type: ignore[method-assign]
        self.compute_direction = self.capture(self.compute_direction)  # type: ignore[method-assign]

    def update(self, batch: Transitions, rewards: Tensor, absorbing_rewards: Tensor, max_kl: float) -> dict:
        """One iteration. `rewards` is (n_steps, n_envs); `absorbing_rewards` is paid per step after a termination."""
        advantages, metrics = self.update_critic(batch, rewards, absorbing_rewards)
        return metrics | self.run_line_search(batch, advantages, self.compute_direction(batch, advantages), max_kl)

    def update_critic(self, batch: Transitions, rewards: Tensor, absorbing_rewards: Tensor) -> tuple[Tensor, dict]:
        terminal_values = VALUE_SCALE * (absorbing_rewards - rewards.mean())
        scaled = VALUE_SCALE * (1 - self.gamma) * (rewards - rewards.mean())
        advantages, returns = compute_gae(self.critic, batch, scaled, terminal_values, self.gamma, self.gae_lambda)
        for indices in torch.randint(len(returns), (self.n_critic_updates, MINIBATCH_SIZE), device=returns.device):
            loss = F.mse_loss(self.critic(batch.obs[indices]), returns[indices])
            self.critic_optimizer.zero_grad()
            loss.backward()
            self.critic_optimizer.step()
        metrics = {"losses/value_loss": loss.detach(), "losses/reward": rewards.mean()}
        metrics["diagnostics/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
        return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8), metrics

    def compute_gradient(self, output: Tensor, **kwargs: Any) -> Tensor:
        gradients = torch.autograd.grad(output, self.params, materialize_grads=True, **kwargs)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def compute_direction(self, batch: Transitions, advantages: Tensor) -> Tensor:
        """The natural gradient x = F⁻¹g, scaled to ½ xᵀFx = 1. F is the Hessian of KL(π_old ‖ π)."""
        log_probs = self.policy.get_distribution(batch.obs).log_prob(batch.actions)
        gradient = self.compute_gradient((log_probs * advantages).mean())
        obs = batch.obs[torch.randint(len(advantages), (MINIBATCH_SIZE,), device=advantages.device)]
        with torch.no_grad():
            old_distribution = self.policy.get_distribution(obs)
        kl = kl_divergence(old_distribution, self.policy.get_distribution(obs)).mean()
        kl_gradient = self.compute_gradient(kl, create_graph=True)

        def compute_fisher_product(vector: Tensor) -> Tensor:
            return self.compute_gradient(kl_gradient @ vector, retain_graph=True) + CG_DAMPING * vector

        direction = solve_conjugate_gradient(compute_fisher_product, gradient)
        return direction * (2 / (direction @ gradient).clamp(min=1e-20)).sqrt()  # xᵀFx = xᵀg

    @torch.no_grad()
    def run_line_search(self, batch: Transitions, advantages: Tensor, direction: Tensor, max_kl: float) -> dict:
        """Backtrack until the surrogate objective improves and KL ≤ max_kl. The last candidate is no step."""
        old_params = parameters_to_vector(self.params)
        old_distribution = self.policy.get_distribution(batch.obs)
        old_log_probs = old_distribution.log_prob(batch.actions)
        for step_fraction in [0.7**i for i in range(10)] + [0]:
            new_params = old_params + step_fraction * math.sqrt(max_kl) * direction
            for param, values in zip(self.params, new_params.split([p.numel() for p in self.params]), strict=True):
                param.copy_(values.view_as(param))  # In place, because CUDA graphs hold these addresses.
            distribution = self.policy.get_distribution(batch.obs)
            improvement = ((distribution.log_prob(batch.actions) - old_log_probs).expm1() * advantages).mean()
            kl = kl_divergence(old_distribution, distribution).mean()
            if kl <= max_kl and improvement > 0:
                break
        entropy = distribution.entropy().mean()
        return {"losses/kl": kl, "diagnostics/step_fraction": step_fraction, "diagnostics/entropy": entropy}


def solve_conjugate_gradient(matrix_vector_product: Callable, b: Tensor, n_iterations: int = 10) -> Tensor:
    """Approximately solve Ax = b, given only the function v -> Av."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(n_iterations):
        product = matrix_vector_product(direction)
        residual_norm, curvature = residual @ residual, direction @ product
        step_size = torch.where(curvature > 1e-20, residual_norm / curvature, 0)
        x = x + step_size * direction
        residual = residual - step_size * product
        direction = residual + residual @ residual / residual_norm.clamp(min=1e-20) * direction
    return x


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


# --- shared: cloning ---
def compute_cloning_loss(policy: Any, obs: Tensor, actions: Tensor) -> Tensor:
    """-E[log π(a|s)], for a categorical distribution per component or a Laplace distribution with a learned scale."""
    if sizes := policy.action_sizes:
        return torch.stack([*map(F.cross_entropy, policy(obs).split(sizes, -1), actions.split(sizes, -1))]).sum()
    # The Laplace location is the median action, which clipping does not shift. It does shift the mean.
    return -Laplace(policy(obs), policy.log_std.exp(), validate_args=False).log_prob(actions).sum(-1).mean()


def get_cosine_lr_scale(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# --- shared: pretraining ---
def pretrain_policy(policy: Policy, expert: Transitions, n_updates: int) -> None:
    """Behavioral cloning. It also fits the standard deviation, because large noise would destroy a fast gait."""
    optimizer = make_optimizer(policy.parameters(), lr=1e-2, weight_decay=0.3)
    for update in range(n_updates):
        set_learning_rate(optimizer, 1e-2 * get_cosine_lr_scale(update / n_updates))
        indices = torch.randint(len(expert.obs), (MINIBATCH_SIZE,), device=expert.obs.device)
        optimizer.zero_grad()
        compute_cloning_loss(policy, expert.obs[indices], expert.actions[indices]).backward()
        optimizer.step()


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


# --- shared: sampler ---
def make_sampler(weights: Tensor) -> Callable[[Any], Tensor]:
    """A function from a shape to indices drawn in proportion to `weights`. torch.multinomial stops at 2²⁴ rows."""
    cdf = weights.double().cumsum(0)
    return lambda shape: torch.searchsorted(cdf, cdf[-1] * torch.rand(shape, dtype=cdf.dtype, device=cdf.device))


# --- shared: one-hot ---
def sample_one_hot(logits: Tensor, sizes: list[int]) -> Tensor:
    perturbed = logits - torch.empty_like(logits).exponential_().log()  # The Gumbel-max trick
    return torch.cat([F.one_hot(x.argmax(-1), x.shape[-1]) for x in perturbed.split(sizes, -1)], -1).float()


# --- shared: action-range ---
def scale_expert_actions(expert: Transitions, task: Task, can_narrow: bool, has_initial_policy: bool) -> Transitions:
    """Scale the actions to [-1, 1], after narrowing any bounds that are over 4 times their span."""
    actions = expert.actions.cpu().numpy()
    if not task.is_discrete:
        bounds, actions = task.action_bounds, actions.clip(*task.action_bounds)
        span = np.array([actions.min(0), actions.max(0)])
        narrowed = np.where(can_narrow & (np.ptp(span, 0) < np.ptp(bounds / 4, 0)), span, bounds)
        is_covered = (span.clip(*task.action_range) == span).all(0)  # If so, an initial policy keeps its range.
        low, high = task.action_range = np.where(has_initial_policy & is_covered, task.action_range, narrowed)
        task.action_bounds = task.action_range.clip(*bounds)
        actions = (2 * actions - low - high) / (high - low).clip(1e-30)
    return expert._replace(actions=torch.tensor(actions).float().to(expert.obs.device))


# --- shared: short-episodes ---
SHORT_EPISODE_STEPS = 100  # Every fourth environment is truncated this early, which oversamples initial states.
EXPERT_RESET_SECONDS = 0.8  # Simulated duration of the episodes from expert states. Shorter ones end before a fall.
EXPERT_RESET_STEPS = 16, 100  # Bounds of their length. An environment without a `dt` gets the lower one.


def make_env_fns(task: Task, n_envs: int, expert_obs: Tensor, fraction: float, max_steps: float = math.inf) -> list:
    """One constructor per training environment. The last `fraction` start from expert states, but never the first."""
    full_env = functools.partial(FlatEnv, task, max_steps)
    short_env = functools.partial(FlatEnv, task, min(max_steps, SHORT_EPISODE_STEPS))
    expert_env = functools.partial(ExpertResetEnv, task, expert_obs.cpu().numpy())
    n_expert_envs = min(math.ceil(fraction * n_envs), n_envs - 1)
    if fraction:
        check_input(n_expert_envs, "--expert-reset-fraction needs --n-envs of at least 2, got 1.")
        with wrap_errors(f"{task.env_id} does not support --expert-reset-fraction"), expert_env() as env:
            for seed in range(10):
                env.reset(seed=2**32 + seed)
    env_fns = [short_env if i % 4 == 1 else full_env for i in range(n_envs - n_expert_envs)]
    return env_fns + [expert_env] * n_expert_envs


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
def save_reward(path: Path, discriminator: Discriminator, task: Task) -> None:
    frozen = copy_to_cpu(discriminator)
    saved = {"format_version": 1, "env_id": task.env_id, "gamma": frozen.gamma, "weights": frozen.state_dict()}
    saved["actions"] = {} if task.is_discrete else dict(zip(["low", "high"], task.action_range.tolist(), strict=True))
    save_atomically(path, saved | {"output": frozen(torch.zeros(1, sum(frozen.feature_sizes)))})


def load_reward(path: str | Path, task: Task) -> Discriminator:
    """The frozen discriminator in a run's reward.pt. `task` gets its action range."""
    with wrap_errors(
        f"--frozen-reward {path} must be a reward.pt with this script's layers and {task.env_id}'s spaces"
    ):
        saved = torch.load(path, weights_only=True)
        check_input(saved["format_version"] == 1 and "gamma" in saved, "it is not a reward of this release")
        g_weight = next(tensor for name, tensor in saved["weights"].items() if name.startswith("g."))
        normalizer = Normalizer(torch.zeros(1, task.obs_dim))
        frozen = Discriminator(normalizer, task.action_dim, 1, saved["gamma"], g_weight.shape[-1] == task.obs_dim)
        for name, tensor in frozen.state_dict(keep_vars=True).items():
            tensor.data = saved["weights"][name].to(tensor)
        output = frozen.eval().requires_grad_(False)(torch.zeros(1, sum(frozen.feature_sizes)))
        check_input(output.allclose(saved.get("output", output), atol=1e-4), "its layers differ")
        if "low" in saved.get("actions", {}):
            task.action_range = np.reshape([saved["actions"]["low"], saved["actions"]["high"]], (2, task.action_dim))
            task.action_bounds = task.action_range.clip(*task.action_bounds)
    return frozen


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


# --- shared: expert-resets ---
class ExpertResetEnv(FlatEnv):
    """Starts from a random expert observation, through the environment's set_observation(obs) -> obs."""

    def __init__(self, task: Task, expert_obs: np.ndarray) -> None:
        super().__init__(task)
        dt = getattr(self.unwrapped, "dt", None) or math.inf
        self.max_steps = min(self.max_steps, np.clip(round(EXPERT_RESET_SECONDS / dt), *EXPERT_RESET_STEPS))
        self.expert_obs = expert_obs

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        obs, space = self.expert_obs[np.random.randint(len(self.expert_obs))], self.task.obs_space
        env: Any = self.env
        while type(env).__name__ in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker"):
            env = env.env
        if type(env).__name__ in MUJOCO_BODIES and not hasattr(env, "set_observation"):
            n_skipped = MUJOCO_BODIES[type(env).__name__][0] * env._exclude_current_positions_from_observation
            state = np.concatenate([env.data.qpos[:n_skipped], obs])[: env.model.nq + env.model.nv]
            env.set_state(state[: env.model.nq], state[env.model.nq :])
            actual: Any = env._get_obs()[: len(state) - n_skipped]  # Any further columns depend on the previous step.
        else:
            actual = flatten(space, env.set_observation(gym.spaces.unflatten(space, obs.copy())))
        is_equal = abs(actual - obs[: len(actual)]) <= 1e-5 * (1 + abs(actual))
        check_input(is_equal.all(), "After setting an expert state, the observation differs from the expert's")
        return obs, {}


# --- shared: loading ---
MAX_DEMO_BYTES = 2**31


class Placeholder:
    """Receives a pickled object's state in place of its class. NumPy would trust the state of a dtype."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.dtype = np.dtype(self.args[0]).newbyteorder(state[1]) if isinstance(self.args[0], str) else None


class PickledArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, data = state
        check_input(isinstance(data, bytes) or len(data) == math.prod(shape), "an array is truncated")
        super().__setstate__((version, shape, np.dtype(dtype), is_fortran, data))


class DataUnpickler(pickle._Unpickler):
    """Builds only builtin containers and NumPy arrays, so a file cannot execute code."""

    dispatch: ClassVar = pickle._Unpickler.dispatch | {  # Otherwise, as in C, a damaged length allocates gigabytes.
        pickle.BYTEARRAY8[0]: lambda self: self.append(self.read(int.from_bytes(self.read(8), "little")))
    }

    def find_class(self, module: str, name: str) -> Any:
        allowed: dict = {"ndarray": None, "_reconstruct": lambda *_: PickledArray(0), "dtype": Placeholder}
        allowed["scalar"] = lambda dtype, data: np.frombuffer(data, dtype).item()
        allowed["_frombuffer"] = lambda *args: np._core.numeric._frombuffer(*args)  # type: ignore[attr-defined]
        allowed |= {"encode": str.encode, "bytes": lambda: b""}  # Protocol 2
        check_input(name in allowed, f"{module}.{name} is not plain data, and was not run")
        return allowed[name]


def read_demo_file(path: Path) -> dict:
    check_input(path.is_file(), f"{path} is not a file. Set --demos; sac_expert.py and ppo_expert.py record one.")
    with wrap_errors(f"Cannot read {path} (tools/convert.py reads other formats)"), path.open("rb") as file:
        check_input(path.stat().st_size <= MAX_DEMO_BYTES, "it exceeds the limit of 2 GiB")
        check_input(b"git-lfs" not in file.peek()[:30], "it is a Git LFS pointer. Run `git lfs pull`")
        content = DataUnpickler(file).load()
        content = content if isinstance(content, dict) else {"episodes": content}
        check_input(content.get("format_version", 1) <= 1, "its format_version is newer than this script")
        return content | {"episodes": list(content["episodes"])}


def flatten_steps(steps: Any, space: Any, key: str) -> np.ndarray:
    """One float64 row per step, from flat rows, a dict of arrays or the environment's own values."""
    if isinstance(steps, dict):
        steps = [dict(zip(steps, values, strict=True)) for values in zip(*steps.values(), strict=True)]
    rows = np.zeros((0, 0))
    with contextlib.suppress(TypeError, ValueError):
        rows = np.array(steps, float, order="C").reshape(len(steps), -1)
    if isinstance(space, Discrete | MultiDiscrete) and rows.shape[1] == np.size(space.start):
        sizes = np.ravel(getattr(space, "nvec", flatdim(space)))
        rows = 1.0 * ((rows - np.ravel(space.start)).repeat(sizes, 1) == np.hstack([range(n) for n in sizes]))
        rows[rows.sum(1) < len(sizes)] = np.nan
    elif not isinstance(space, Box) and rows.shape[1] != flatdim(space):
        rows = np.array([flatten(space, step) for step in steps], float)
    check_input(rows.shape[1] == flatdim(space), f"{key} have {rows.shape[1]} columns, expected {flatdim(space)}")
    is_valid = (abs(rows) < 1e38).all(1)
    check_input(is_valid.all(), f"{key} at step {is_valid.argmin()} are NaN, infinite or outside their space")
    return rows


def parse_episode(episode: dict, task: Task, columns: set[str], rows: slice) -> tuple[Transitions, int]:
    """The transitions in `rows` and the terminal one, and the step count. Only `columns` are read."""
    check_input("observations" in episode, 'it has no "observations". tools/convert.py reads other layouts')
    obs = flatten_steps(episode["observations"], task.obs_space, "observations")
    has_final_obs = len(obs) != (length_hint(episode.get("actions")) or length_hint(episode.get("rewards")))
    actions, terminated = obs[: len(obs) - has_final_obs, :0], False
    if "actions" in columns:
        check_input(episode.get("actions") is not None, "it has no actions. BCO and GAIfO do not need them")
        actions = flatten_steps(episode["actions"], task.encoded_space, "actions")
        check_input(len(obs) - len(actions) in (0, 1), f"it has {len(obs)} observations but {len(actions)} actions")
    if "terminated" in columns and len(actions) < (task.time_limit or math.inf):  # The time limit is a truncation.
        terminated = episode.get("terminated", False if len(obs) == task.time_limit else None)
        check_input(terminated in (True, False), '"terminated" must be True or False')
    next_obs = obs[1:] if "next_obs" in columns else actions[:, :0]
    is_terminal = (np.arange(len(next_obs)) == len(next_obs) - 1) & bool(terminated)
    indices = np.union1d(np.arange(len(next_obs))[rows], np.flatnonzero(is_terminal))
    arrays = obs[indices], actions[indices], next_obs[indices], is_terminal[indices], indices == indices[-1:]
    return Transitions(*map(torch.from_numpy, arrays)), len(actions)


def load_demos(args: Any, task: Task, device: torch.device, columns: set[str]) -> tuple[Transitions, dict]:
    """The transitions of `n_traj` episodes, with actions in the environment's units, and metadata for result.json."""
    path = Path(args.demos or Path(__file__).parent / "experts" / f"{task.env_id}.pkl")
    content, rng = read_demo_file(path), np.random.default_rng(args.seed)
    order, env_id = rng.permutation(len(content["episodes"])), content.get("env_id")
    n_traj = len(order) if args.n_traj is None else args.n_traj
    check_input(1 <= n_traj <= len(order), f"--n-traj is {n_traj}, but {path} has {len(order)} episodes.")
    episodes, outcomes, size = [], [], 0
    for index, raw in enumerate(content["episodes"]):
        with wrap_errors(f"Cannot use episode {index} of {path} (env_id {env_id}) on {task.env_id}"):
            rows = slice(rng.integers(args.subsample), None, args.subsample)
            episode, length = parse_episode(raw, task, columns, rows)
            size += 4 * length * (task.obs_dim + episode.actions.shape[1])  # A small pickle can repeat a large array.
            check_input(size <= MAX_DEMO_BYTES, "the file unpacks to over the limit of 2 GiB")
            rewards = np.asarray(raw.get("rewards"), float)
            flag = math.nan if raw.get("terminated") is None else np.any(raw["terminated"])
            outcomes.append((rewards.sum() if rewards.size >= length - 1 else math.nan, length, flag))
        episodes.append(episode)
        task.horizon = task.time_limit or max(task.horizon, length)
    expert = Transitions(*(torch.cat(x).to(device) for x in zip(*(episodes[i] for i in order[:n_traj]), strict=True)))
    check_input(len(expert.obs), f"The selected episodes of {path} have no transitions.")
    is_moving = expert.done.all() or any(episode.obs.diff(dim=0).any() for episode in episodes)
    check_input(is_moving, f"The observations in {path} never change. If the environment reuses an array, copy it.")
    if env_id and task.env_id not in (env_id, "none"):
        print(f"Note: the demonstrations were recorded on {env_id}, and this run is on {task.env_id}.")
    task.example_obs = expert.obs[:: len(expert.obs) // 32 + 1].cpu().numpy()
    expert_return = compute_expert_return(content.get("expert_return"), outcomes, task.time_limit)
    return expert, {"n_traj": n_traj, "demos_digest": compute_digest(path.read_bytes()), "expert_return": expert_return}


def compute_expert_return(stated_return: Any, outcomes: list[tuple], time_limit: int | None) -> float | None:
    """The stated or mean return, or None if the episodes' (return, length, terminated) do not match the time limit."""
    returns, lengths, flags = np.array(outcomes, float).T
    terminated = np.nan_to_num(flags, nan=np.ptp(lengths)) > 0  # Without flags, unequal lengths imply terminations.
    shortfall = (time_limit or lengths) - lengths
    is_whole = (shortfall >= 0) & ((shortfall <= 1) | terminated)
    if is_whole.mean() <= 0.8:
        return None
    if isinstance(stated_return, int | float):
        return stated_return
    return returns[is_whole].mean() if returns.any() else None  # Rewards that are all 0 were not recorded.


def load_initial_policy(path: Path | None, policy: Any, task: Task) -> dict:
    """Load a saved policy's weights, of any hidden size, and its action range. Returns metadata for result.json."""
    if path is None:
        return {"init_policy_digest": None}
    path, example = Path(path, "policy.pt") if os.path.isdir(path) else Path(path), torch.zeros(1, task.obs_dim)
    with wrap_errors(f"--init-policy {path} must have this script's layers and {task.env_id}'s spaces"):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)  # Only its traced calls use these.
        with torch.serialization.safe_globals([(Placeholder, name) for name in names]):
            saved = torch.load(path, weights_only=True)
        check_input(("low" in saved["actions"]) != task.is_discrete, f"{saved['env_id']} has another kind of action")
        normalizer = copy.deepcopy(policy.normalise)
        for name, tensor in policy.state_dict(keep_vars=True).items():
            tensor.data = saved["weights"][name].to(tensor)
        output = copy_to_cpu(policy)(saved.get("input", example)).view(1, task.action_dim)
        check_input(output.allclose(saved.get("output", output), atol=1e-4), "its layers differ")
    is_wider = normalizer.std > 10 * policy.normalise.std  # The saved statistics would clip most of such a column.
    for new, old in zip(normalizer.buffers(), policy.normalise.buffers(), strict=True):
        old.copy_(torch.where(is_wider & (normalizer.std != 1), new, old))
    if not task.is_discrete:
        task.action_range = np.reshape([saved["actions"]["low"], saved["actions"]["high"]], (2, -1))
    return {"started_from": saved.get("algo", "a policy"), "init_policy_digest": compute_digest(path.read_bytes())}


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
