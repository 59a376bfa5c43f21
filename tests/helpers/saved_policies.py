"""Write policy files without training, and train BC briefly, for the tests of play.py and export.py."""

from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from demonstrations import save_pickle
from gymnasium import spaces
from torch import nn
from toy_envs import REACH
from training_runs import run_script

import bc

REACH_ACTIONS = {"low": [0, -3], "high": [10, 1], "dtype": "float32"}
MATRIX_ACTIONS = spaces.Box(0, 4, (2, 3))
NESTED_SPACE = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2, 2))]),
    a=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-2, 1]]),
    switches=spaces.MultiBinary(3),
)


class CustomNetwork(nn.Module):
    """A policy for Reach that calls `function` with eight features and `layer`."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.input_layer = nn.Linear(2, 8)
        self.function = function
        self.layer = layer

    def forward(self, obs):
        return self.function(self.input_layer(obs.float()), self.layer)[:, :2].tanh()


class FloatInput(nn.Linear):
    def forward(self, obs):
        return super().forward(obs.float())


def save_network(network, path, task=None, example_obs=None):
    task = task or bc.Task(REACH)
    task.example_obs = np.asarray(torch.randn(32, task.obs_dim).double() if example_obs is None else example_obs)
    torch.save({"algo": "bc", "env_kwargs": ()} | bc.serialize_policy(network, task), path)
    return path


def save_linear_policy(path, obs_space, action_space=MATRIX_ACTIONS):
    """A random linear policy for an environment that cannot be created. Returns its network and Task."""
    env = gym.Env()
    env.observation_space, env.action_space = obs_space, action_space
    with mock.patch.object(bc, "make_env", return_value=env):
        task = bc.Task("missing_module:Env-v0")
    network = FloatInput(task.obs_dim, task.action_dim).requires_grad_(False)
    rows = [torch.tensor(spaces.flatten(obs_space, obs_space.sample())).double() for _ in range(8)]
    save_network(network, path, task, torch.stack(rows))
    return network, task


def save_format_1(path, env_id, obs_dim, actions, n_outputs, squashed=False, box_observations=True):
    """A file as the first release wrote it. Returns its network, as a function of NumPy arrays."""
    net = bc.mlp(obs_dim, 16, n_outputs, output_gain=3).requires_grad_(False)
    weights = net.state_dict(prefix="net.") | {"normalise.clip": torch.tensor(2.0)}
    weights |= {"normalise.mean": torch.full((obs_dim,), 0.25), "normalise.std": torch.full((obs_dim,), 0.5)}
    saved = {"format_version": 1, "env_id": env_id, "weights": weights, "actions": actions}
    torch.save(saved | {"squashed": squashed, "box_observations": box_observations}, path)
    return lambda row: net(torch.tensor((row - 0.25) / 0.5).float().clamp(-2, 2)).numpy()


def train_bc(directory, env_id, episodes, script="bc", **flags):
    """Write directory/demos.pkl, train in directory/run, and return the result."""
    demos = save_pickle(directory / "demos.pkl", episodes)
    flags = {"env_id": env_id, "total_steps": 25_000, "hidden": 32, "eval_episodes": 3} | flags
    return run_script(script, directory / "run", demos=demos, **flags)
