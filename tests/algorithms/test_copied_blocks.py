"""The discriminator, TRPO and SAC blocks train in a plain Gymnasium loop, copied without the rest of their script."""

import importlib
import re

import gymnasium as gym
import numpy as np
import torch
from demonstrations import record_episodes
from project_paths import ROOT
from torch import nn
from toy_envs import POINT

ENV_KWARGS = {"max_episode_steps": 10, "speed": 0.3}


def import_blocks(script, block_names, directory, monkeypatch):
    """A module that contains only the script's imports and the named shared blocks."""
    source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    imports = re.findall(r"(?m)^(?:import \S+.*|from \S+ import .*)\n", source)
    sections = {section.splitlines()[0]: section for section in re.split(r"(?m)^(?=# --- )", source)}
    blocks = [sections[f"# --- shared: {name} ---"] for name in block_names]
    (directory / f"{script}_blocks.py").write_text("".join(imports + blocks), encoding="utf-8")
    monkeypatch.syspath_prepend(directory)
    return importlib.import_module(f"{script}_blocks")


@torch.no_grad()
def collect_episodes(blocks, envs, policy, seed):
    """One episode from each environment, as time-major Transitions and their rewards."""
    obs, _ = envs.reset(seed=seed)
    steps = []
    for _ in range(10):
        actions = policy.sample_actions(torch.tensor(obs)).numpy()
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        steps.append((obs, actions, next_obs, terminated, terminated | truncated, np.float32(rewards)))
        obs = next_obs
    *columns, rewards = (torch.tensor(np.concatenate(column)) for column in zip(*steps, strict=True))
    return blocks.Transitions(*columns), rewards


@torch.no_grad()
def measure_final_distance(policy):
    """The mean distance from the origin after an episode. It is 0.77 initially."""
    episodes = record_episodes(POINT, 20, lambda obs: policy(torch.tensor(obs)).numpy(), **ENV_KWARGS)
    return np.mean([np.linalg.norm(episode["observations"][-1]) for episode in episodes])


def test_copied_discriminator_and_trpo_imitate(tmp_path, monkeypatch):
    names = ["discriminator", "policy", "trpo", "gae", "networks"]
    blocks = import_blocks("gaifo", names, tmp_path, monkeypatch)
    expert_obs = torch.tensor(np.concatenate([x["observations"][1:] for x in record_episodes(POINT, 20, **ENV_KWARGS)]))
    normalizer = blocks.Normalizer(expert_obs)
    policy = blocks.Policy(normalizer, 2, [], 16, -1.0)
    critic, discriminator = (nn.Sequential(normalizer, blocks.mlp(2, 32, 1), nn.Flatten(0)) for _ in range(2))
    trpo = blocks.TRPO(policy, critic, torch.optim.Adam(critic.parameters(), 1e-2), 0.7, 0.9, 2)
    optimizer = torch.optim.Adam(discriminator.parameters(), 1e-2)
    envs = gym.make_vec(POINT, 16, **ENV_KWARGS)
    for iteration in range(20):
        batch, _ = collect_episodes(blocks, envs, policy, seed=16 * iteration)
        expert_batches = expert_obs[torch.randint(200, (2, 160))]
        blocks.update_discriminator(discriminator, optimizer, 0.1, expert_batches, batch.next_obs.expand(2, -1, -1))
        rewards = discriminator(batch.next_obs).detach()
        trpo.update(batch, rewards.view(10, 16), rewards, max_kl=0.03)
    assert measure_final_distance(policy) < 0.2


def test_copied_sac_maximizes_the_reward(tmp_path, monkeypatch):
    blocks = import_blocks("sac_expert", ["sac", "networks", "replay-buffer"], tmp_path, monkeypatch)
    policy = blocks.SquashedPolicy(blocks.Normalizer(torch.zeros(1, 2)), 2, 16)
    sac = blocks.SAC(policy, 2, 32, 1e-2, 0.5, 0.2, 0.02)
    buffer = blocks.ReplayBuffer(2, 2, 1000, torch.device("cpu"))
    buffer.add(*collect_episodes(blocks, gym.make_vec(POINT, 50, **ENV_KWARGS), policy, seed=0))
    for _ in range(70):
        sac.update(lambda: buffer.sample(64))
    assert measure_final_distance(policy) < 0.2
