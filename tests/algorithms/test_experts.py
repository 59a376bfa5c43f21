"""The expert scripts stop at their target, and record true episodes."""

import pickle

import numpy as np
import pytest
from commands import assert_rejected
from play import load_policy
from training_runs import LEARNING_FLAGS, run_minimal, run_script

EXPERTS = ["sac_expert", "ppo_expert"]


def read_demos(run_dir):
    return pickle.loads((run_dir / "demos.pkl").read_bytes())


def test_ppo_stops_at_its_target_and_records_true_episodes(tmp_path):
    flags = LEARNING_FLAGS["ppo_expert"] | {"gamma": 0.95, "total_steps": 32_000, "n_evals": 50, "eval_episodes": 20}
    flags |= {"env_id": "CartPole-v1", "env_kwargs": ["max_episode_steps=100"], "target_return": 90, "n_traj": 3}
    result = run_script("ppo_expert", tmp_path, **flags)
    demos = read_demos(tmp_path)
    assert result["steps"] < 16_000
    assert result["return_mean"] == demos["expert_return"] > 75
    assert len(demos["episodes"]) == 3
    for episode in demos["episodes"]:
        velocities, actions = episode["observations"][:, 1], episode["actions"]
        np.testing.assert_array_equal(np.diff(velocities) > 0, actions == 1)  # Action 1 accelerates to the right.
        assert episode["rewards"].sum() == len(actions)
        assert episode["terminated"] == (len(actions) < 100)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("script", EXPERTS)
def test_recorded_actions_are_in_the_units_of_the_environment(script, deterministic, tmp_path):
    run_minimal(script, tmp_path, None, deterministic=deterministic)
    policy = load_policy(tmp_path)
    for episode in read_demos(tmp_path)["episodes"]:
        displacements = 0.2 * (episode["actions"] - [5, -1]) / [5, 2]
        np.testing.assert_allclose(np.diff(episode["observations"], axis=0), displacements, atol=1e-6)
        policy_actions = [policy(obs) for obs in episode["observations"][:-1]]
        assert np.allclose(episode["actions"], policy_actions, atol=1e-5) == deterministic
        assert episode["terminated"] is False


@pytest.mark.parametrize("env_id", ["toy_envs:DictCorridor-v0", "toy_envs:MultiBinary-v0"])
def test_recorded_demos_are_read_by_the_algorithms(env_id, tmp_path):
    expert = run_minimal("ppo_expert", tmp_path / "expert", None, env_id, eval_episodes=1)
    result = run_minimal("gail", tmp_path / "run", tmp_path / "expert" / "demos.pkl", env_id)
    assert (result["n_traj"], result["expert_return"]) == (2, expert["return_mean"])


@pytest.mark.parametrize(("target_return", "is_missed"), [(1, True), (-1000, False)])
def test_missed_target_return_gives_a_warning(target_return, is_missed, tmp_path, capsys):
    result = run_minimal("sac_expert", tmp_path, None, target_return=target_return, eval_episodes=1, n_evals=2)
    assert result["steps"] == (16 if is_missed else 8)
    assert ("--target-return" in "".join(capsys.readouterr())) == is_missed


@pytest.mark.parametrize("script", EXPERTS)
def test_target_return_without_evaluation_is_rejected(script, tmp_path):
    assert "--eval-episodes" in assert_rejected(run_minimal, script, tmp_path, None, target_return=0, eval_episodes=0)
