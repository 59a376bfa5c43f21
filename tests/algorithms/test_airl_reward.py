"""AIRL's reward: what the policy maximizes, what is saved, and its transfer to other dynamics."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_rejected
from demonstrations import record_episodes
from networks import make_transitions
from toy_envs import REACH
from training_runs import LEARNING_FLAGS, measure_learning, run_minimal, run_script

import airl


def test_policy_maximizes_the_logit_of_the_saved_discriminator(tmp_path, reach_demos, monkeypatch):
    updates = []

    class RecordingTRPO(airl.TRPO):
        def update(self, batch, rewards, *args):
            updates.append((batch, rewards.flatten(), self.policy.get_distribution(batch.obs).log_prob(batch.actions)))
            return super().update(batch, rewards, *args)

    monkeypatch.setattr(airl, "TRPO", RecordingTRPO)
    run_minimal("airl", tmp_path, reach_demos, temperature=0.3, gamma=0.9)
    batch, rewards, log_probs = updates[-1]
    saved = airl.load_reward(tmp_path / "reward.pt", airl.Task(REACH))
    potentials, next_potentials = (saved.h(saved.normalise(obs))[:, 0] for obs in (batch.obs, batch.next_obs))
    exp_f = (saved.reward(batch.obs, batch.actions) + 0.9 * next_potentials - potentials).exp()
    probabilities = exp_f / (exp_f + log_probs.exp() ** 0.3)
    torch.testing.assert_close(rewards, probabilities.log() - (1 - probabilities).log(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("state_only", [False, True])
def test_saved_reward_ignores_actions_if_state_only(state_only, tmp_path, reach_demos):
    run_minimal("airl", tmp_path, reach_demos, state_only=state_only)
    saved, batch = airl.load_reward(tmp_path / "reward.pt", airl.Task(REACH)), make_transitions([0, 0])
    assert torch.equal(saved.reward(batch.obs, batch.actions), saved.reward(batch.obs, -batch.actions)) == state_only


def test_state_only_reward_transfers_to_reversed_actions(tmp_path):
    assert measure_learning("airl", tmp_path, REACH, state_only=True) > 0.9
    flags = {"env_id": "toy_envs:Reversed-v0", "frozen_reward": tmp_path / "run" / "reward.pt", "eval_episodes": 20}
    result = run_script("airl", tmp_path / "reversed", **LEARNING_FLAGS["airl"], **flags)
    expert_return = np.mean([episode["rewards"].sum() for episode in record_episodes(REACH, 20, seed=0)])
    assert (result["return_mean"] - result["random_return"]) / (expert_return - result["random_return"]) > 0.9


def test_invalid_frozen_reward_is_rejected(tmp_path, reach_demos):
    run_minimal("airl", tmp_path / "source", reach_demos)
    reward_path = tmp_path / "source" / "reward.pt"
    torch.save(torch.load(reward_path) | {"format_version": 99}, tmp_path / "newer.pt")
    cases = [
        ({"frozen_reward": tmp_path / "source" / "policy.pt"}, "policy.pt"),
        ({"frozen_reward": tmp_path / "missing.pt"}, "No such file"),
        ({"frozen_reward": tmp_path / "newer.pt"}, "release"),
        ({"frozen_reward": reward_path, "env_id": "CartPole-v1"}, "CartPole-v1"),
        ({"frozen_reward": reward_path, "env_id": "toy_envs:MultiBinary-v0"}, "MultiBinary-v0"),
        ({"frozen_reward": reward_path, "n_traj": 3}, "--n-traj"),
        ({"frozen_reward": reward_path, "expert_reset_fraction": 0.5}, "--expert-reset-fraction"),
    ]
    for flags, expected_word in cases:
        assert expected_word in assert_rejected(run_minimal, "airl", tmp_path / "run", None, **flags)
    assert not (tmp_path / "run").exists()


def test_heavy_pendulum_has_a_third_of_the_acceleration():
    def measure_acceleration(env_id):
        env = gym.make(env_id)
        env.reset(seed=0)
        env.unwrapped.state = np.zeros(2)
        return env.step(np.float32([2]))[0][2]

    expected = measure_acceleration("Pendulum-v1") / 3
    assert measure_acceleration("changed_tasks:HeavyPendulum-v0") == pytest.approx(expected)
