"""The transitions that training collects."""

import functools

import numpy as np
import pytest
import torch
from networks import make_identity_normalizer
from toy_envs import REACH, RECORDED_POINT
from training_runs import run_minimal

from gaifo import FlatEnv, Policy, Task, collect_rollouts


def start_rollouts(env_id, n_envs, n_steps):
    task = Task(env_id)
    policy = Policy(make_identity_normalizer(task.obs_dim), task.action_dim, task.action_sizes, 8, 0.0)
    return collect_rollouts(task, [functools.partial(FlatEnv, task)] * n_envs, policy, n_steps, threads=1)


def test_no_transition_spans_a_reset():
    batch, rewards, _ = next(start_rollouts(REACH, n_envs=4, n_steps=50))
    assert batch.done.sum() >= 8
    assert not batch.terminated.any()
    torch.testing.assert_close(batch.next_obs, batch.obs + 0.2 * batch.actions.clamp(-1, 1), atol=1e-6, rtol=0)
    torch.testing.assert_close(rewards, -batch.next_obs.norm(dim=1).float())
    assert torch.equal((batch.obs[4:] == batch.next_obs[:-4]).all(1), ~batch.done[:-4])


def test_episodes_are_staggered_and_only_complete_ones_are_logged():
    rollouts = start_rollouts("toy_envs:Constant-v0", n_envs=5, n_steps=1)
    for step in range(1, 11):
        batch, _, metrics = next(rollouts)
        assert batch.done.sum() == 1
        assert metrics == ({"charts/episodic_return": 5, "charts/episodic_length": 5} if step % 5 == 0 else {})


@pytest.mark.parametrize("script", ["gaifo", "sqil"])
def test_a_quarter_of_the_environments_run_short_episodes(script, tmp_path, point_demos, recorded_episodes):
    flags = {"env_kwargs": ["max_episode_steps=1000"], "n_envs": 4, "n_steps": 240, "total_steps": 960}
    run_minimal(script, tmp_path, point_demos, RECORDED_POINT, **flags)
    lengths = [len(episode["actions"]) for episode in recorded_episodes]
    assert (lengths.count(240), lengths.count(100)) == (3, 2)


def test_restart_every_limits_all_training_episodes(tmp_path, point_demos, recorded_episodes):
    run_minimal("sqil", tmp_path, point_demos, RECORDED_POINT, restart_every=3)
    assert np.max([len(episode["actions"]) for episode in recorded_episodes]) == 3
