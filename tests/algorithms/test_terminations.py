"""Episodes end when the expert's do: no algorithm has a bias toward survival or toward termination."""

import numpy as np
import pytest
import torch
from demonstrations import record_demo_file, record_episodes, save_pickle
from play import load_policy
from training_runs import LEARNING_FLAGS, run_minimal, run_script

import gail
import sqil

REWARD_ALGORITHMS = ["gail", "gaifo", "airl", "sqil"]


def balance_pole(obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def drop_pole(obs):
    return int(obs[2] < 0)


def balance_pole_off_center(obs):
    """The cart drifts, and leaves the track after about 173 steps."""
    return int(obs[2] + 0.5 * obs[3] > 0.06)


def train_on_expert(script, directory, env_id, expert, time_limit, **flags):
    demos = record_demo_file(directory / "demos.pkl", env_id, 20, expert, max_episode_steps=time_limit)
    flags = LEARNING_FLAGS[script] | {"env_kwargs": [f"max_episode_steps={time_limit}"], "eval_episodes": 10} | flags
    return run_script(script, directory / "run", env_id=env_id, demos=demos, **flags)


@pytest.mark.parametrize("script", REWARD_ALGORITHMS)
def test_expert_that_survives_is_imitated(script, tmp_path):
    result = train_on_expert(script, tmp_path, "CartPole-v1", balance_pole, time_limit=100, gamma=0.9)
    assert result["return_mean"] > 95


@pytest.mark.parametrize("script", REWARD_ALGORITHMS)
def test_expert_that_fails_is_imitated_and_not_improved_on(script, tmp_path):
    total_steps = LEARNING_FLAGS[script]["total_steps"] // 2
    result = train_on_expert(script, tmp_path, "CartPole-v1", drop_pole, 100, gamma=0.9, total_steps=total_steps)
    policy = load_policy(tmp_path / "run")
    observations = np.concatenate([x["observations"][:-1] for x in record_episodes("CartPole-v1", 10, drop_pole)])
    assert np.mean([policy(obs) == drop_pole(obs) for obs in observations]) > 0.85
    assert result["return_mean"] < 15


def test_gail_fails_about_as_late_as_the_expert(tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", "CartPole-v1", 20, balance_pole_off_center)
    result = run_script(
        "gail", tmp_path / "run", env_id="CartPole-v1", demos=demos, total_steps=100_000, eval_episodes=10
    )
    assert result["return_mean"] == pytest.approx(result["expert_return"], rel=0.35)


@pytest.mark.parametrize("time_limit", [5, 6])
@pytest.mark.parametrize("script", REWARD_ALGORITHMS)
def test_expert_that_terminates_at_the_time_limit_is_imitated(script, time_limit, tmp_path):
    total_steps = LEARNING_FLAGS[script]["total_steps"] // 4
    env_id = "toy_envs:TerminatingCorridor-v0"
    assert train_on_expert(script, tmp_path, env_id, None, time_limit, total_steps=total_steps)["return_mean"] == 1


def save_episodes(path, terminated_count):
    """40 episodes of 100 steps for EndlessReach-v0, of which `terminated_count` terminate."""
    episode = {"observations": np.linspace([0, 0], [1, 1], 101), "actions": [[5, -1]] * 100}
    return save_pickle(path, [episode | {"terminated": index < terminated_count} for index in range(40)])


def sample_sqil_expert_batch(directory, monkeypatch, terminated_count, **flags):
    """The terminated flags and the rewards of the expert's half of a large batch."""
    samples = []

    class RecordingSAC(sqil.LogitSAC):
        def update(self, sample_batch):
            samples.append(sample_batch())
            return {}

    monkeypatch.setattr(sqil, "LogitSAC", RecordingSAC)
    demos = save_episodes(directory / "demos.pkl", terminated_count)
    run_minimal("sqil", directory / "run", demos, "toy_envs:EndlessReach-v0", batch_size=20_000, loss="logit", **flags)
    batch, rewards = samples[0]
    return batch.terminated[:20_000], rewards[:20_000]


@pytest.mark.parametrize("subsample", [1, 20])
def test_sqil_samples_terminations_at_their_true_rate(subsample, tmp_path, monkeypatch):
    terminated, _ = sample_sqil_expert_batch(tmp_path, monkeypatch, 40, subsample=subsample)
    assert terminated.float().mean().item() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize(("terminated_count", "absorbing_step_count"), [(10, 0), (30, 300)])
def test_sqil_rewards_the_absorbing_state_if_most_episodes_terminate(
    terminated_count, absorbing_step_count, tmp_path, monkeypatch
):
    terminated, rewards = sample_sqil_expert_batch(tmp_path, monkeypatch, terminated_count, gamma=0.9)
    expected = sum(0.9**step for step in range(absorbing_step_count + 1))
    assert rewards[terminated].unique().item() == pytest.approx(expected)
    assert rewards[~terminated].unique().item() == 1


@pytest.mark.parametrize("subsample", [1, 20])
def test_discriminator_oversamples_terminations_independently_of_subsampling(subsample, tmp_path, monkeypatch):
    inputs = []

    class RecordingDiscriminator(gail.Discriminator):
        def forward(self, features):
            inputs.append(features)
            return super().forward(features)

    monkeypatch.setattr(gail, "Discriminator", RecordingDiscriminator)
    demos = save_episodes(tmp_path / "demos.pkl", terminated_count=40)
    run_minimal("gail", tmp_path / "run", demos, "toy_envs:EndlessReach-v0", batch_size=10_000, subsample=subsample)
    terminated_count = torch.count_nonzero(inputs[0][:, -1]).item()  # The agent never terminates here.
    expected = gail.TERMINAL_WEIGHT / (gail.TERMINAL_WEIGHT + 99)
    assert terminated_count / 10_000 == pytest.approx(expected, abs=0.02)
