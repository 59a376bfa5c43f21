"""Action bounds, --max-action, and action spaces other than a plain Box."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from commands import assert_rejected
from demonstrations import record_demo_file, record_episodes, save_pickle
from play import load_policy
from project_paths import ALGORITHMS, SCRIPTS
from toy_envs import POINT, REACH, RECORDED_POINT
from training_runs import load_weights, run_minimal

WIDE_BOUNDS = "toy_envs:WideBounds-v0"
SHORT_EVALUATION = {"eval_episodes": 1, "env_kwargs": ["max_episode_steps=20"]}


def get_largest_action(episodes):
    return max(np.abs(action).max() for episode in episodes for action in episode["actions"])


@pytest.mark.parametrize("script", SCRIPTS)
def test_max_action_is_never_exceeded(script, tmp_path, point_demos, recorded_episodes):
    run_minimal(script, tmp_path, point_demos, RECORDED_POINT, max_action=0.25, **SHORT_EVALUATION)
    assert 0.2 < get_largest_action(recorded_episodes) <= 0.25


def test_max_action_is_never_exceeded_with_a_frozen_reward(tmp_path, point_demos, recorded_episodes):
    run_minimal("airl", tmp_path / "source", point_demos, POINT)
    flags = {"frozen_reward": tmp_path / "source" / "reward.pt", "max_action": 0.25} | SHORT_EVALUATION
    run_minimal("airl", tmp_path / "run", None, RECORDED_POINT, **flags)
    assert 0.2 < get_largest_action(recorded_episodes) <= 0.25


@pytest.mark.parametrize("script", ["bc", "gaifo"])
def test_max_action_clips_an_initial_policy_without_rescaling_it(script, tmp_path, point_demos):
    run_minimal("bc", tmp_path / "source", point_demos, POINT, total_steps=1600)
    frozen = {"lr": 0} if script == "bc" else {"max_kl": 0}
    run_minimal(script, tmp_path / "run", point_demos, POINT, init_policy=tmp_path / "source", max_action=0.5, **frozen)
    source, clipped = load_policy(tmp_path / "source"), load_policy(tmp_path / "run")
    observations = np.linspace([-1, 1], [1, -1], 41)
    source_actions = np.array([source(obs) for obs in observations])
    assert np.abs(source_actions).max() > 0.9
    np.testing.assert_allclose([clipped(obs) for obs in observations], source_actions.clip(-0.5, 0.5), atol=1e-6)


def test_max_action_below_the_lower_bound_is_rejected(tmp_path, point_demos, monkeypatch):
    monkeypatch.setattr(toy_envs.WideBoundsEnv, "action_space", gym.spaces.Box(2, 10, (2,)))
    message = assert_rejected(run_minimal, "gaifo", tmp_path / "run", point_demos, WIDE_BOUNDS, max_action=1)
    assert "max_action" in message.replace("-", "_")


@pytest.mark.parametrize(
    ("script", "bound"), [*[(script, np.inf) for script in SCRIPTS], ("bc", np.finfo(np.float32).max), ("bco", 100)]
)
def test_unbounded_actions_take_their_range_from_demos_or_max_action(script, bound, tmp_path, point_demos, monkeypatch):
    monkeypatch.setattr(toy_envs.WideBoundsEnv, "action_space", gym.spaces.Box(-bound, bound, (2,)))
    flags = {}
    if script not in ("bc", "gail", "airl", "sqil"):
        assert "--max-action" in assert_rejected(run_minimal, script, tmp_path / "rejected", point_demos, WIDE_BOUNDS)
        flags = {"max_action": 1}
    run_minimal(script, tmp_path / "wide", point_demos, WIDE_BOUNDS, **flags)
    run_minimal(script, tmp_path / "point", point_demos, POINT)
    obs = np.array([0.3, -0.6])
    np.testing.assert_allclose(load_policy(tmp_path / "wide")(obs), load_policy(tmp_path / "point")(obs))


def test_random_baseline_does_not_depend_on_the_demonstrated_actions(tmp_path, reach_demos):
    narrow_demos = record_demo_file(tmp_path / "narrow.pkl", REACH, 3, lambda obs: np.float32([5, -1] - 0.1 * obs))
    narrow = run_minimal("bc", tmp_path / "narrow", narrow_demos, eval_episodes=1)
    wide = run_minimal("bc", tmp_path / "wide", reach_demos, eval_episodes=1)
    assert narrow["random_return"] == wide["random_return"]


@pytest.mark.parametrize("script", ["bc", "gail"])
def test_scalar_actions_recorded_as_a_list_train(script, tmp_path):
    env_id = "toy_envs:ScalarAction-v0"
    episodes = [x | {"actions": [np.array(action) for action in x["actions"]]} for x in record_episodes(env_id, 3)]
    result = run_minimal(
        script, tmp_path / "run", save_pickle(tmp_path / "demos.pkl", episodes), env_id, eval_episodes=2
    )
    replayed = record_episodes(env_id, 2, load_policy(tmp_path / "run"), seed=0)
    assert result["return_mean"] == pytest.approx(np.mean([episode["rewards"].sum() for episode in replayed]))


class UnevenMultiDiscreteEnv(toy_envs.PointEnv):
    """A two-dimensional MultiDiscrete space, whose components differ in size and start."""

    action_space = gym.spaces.MultiDiscrete([[3, 2], [5, 1]], start=[[-1, 4], [-2, 7]], dtype=np.int32)

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(action[:, 0] / [1, 2])

    def get_expert_action(self, obs):
        move = np.rint((-10 * obs).clip(-1, 1) * [1, 2])
        return np.int32([[move[0], 4 + (obs[0] > obs[1])], [move[1], 7]])


gym.register("UnevenMultiDiscrete-v0", UnevenMultiDiscreteEnv, max_episode_steps=20)


def test_bc_clones_each_component_of_an_uneven_multi_discrete_space(tmp_path):
    episodes = record_episodes("UnevenMultiDiscrete-v0", 30)
    demos = save_pickle(tmp_path / "demos.pkl", episodes)
    run_minimal("bc", tmp_path / "run", demos, "UnevenMultiDiscrete-v0", total_steps=20_000, batch_size=128, hidden=32)
    policy = load_policy(tmp_path / "run")
    matches = [
        policy(obs) == action for x in episodes for obs, action in zip(x["observations"], x["actions"], strict=False)
    ]
    assert np.mean(matches, 0).min() > 0.9


@pytest.mark.parametrize("script", ["bco", "airl", "sqil"])
def test_sampled_actions_stay_in_an_uneven_multi_discrete_space(script, tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", "UnevenMultiDiscrete-v0", 3)
    result = run_minimal(script, tmp_path / "run", demos, "UnevenMultiDiscrete-v0", eval_episodes=1)  # `step` asserts.
    assert result["return_mean"] < 0


@pytest.mark.parametrize("env_id", ["toy_envs:MultiDiscrete-v0", "toy_envs:MultiBinary-v0", "UnevenMultiDiscrete-v0"])
def test_ppo_records_actions_that_reproduce_its_episodes(env_id, tmp_path):
    run_minimal("ppo_expert", tmp_path, None, env_id)
    env = gym.make(env_id).unwrapped
    for episode in pickle.loads((tmp_path / "demos.pkl").read_bytes())["episodes"]:
        env.reset()
        env.position = episode["observations"][0]
        replayed = [env.step(action)[0] for action in episode["actions"]]
        np.testing.assert_allclose(replayed, episode["observations"][1:], atol=1e-6)


class TwoCategoryEnv(toy_envs.MultiBinaryEnv):
    action_space = gym.spaces.MultiDiscrete([2, 2])


gym.register("TwoCategory-v0", TwoCategoryEnv, max_episode_steps=50)


@pytest.mark.parametrize("script", [*ALGORITHMS, "ppo_expert"])
def test_multi_binary_trains_like_components_of_two_categories(script, tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", "toy_envs:MultiBinary-v0", 3)
    run_minimal(script, tmp_path / "binary", demos, "toy_envs:MultiBinary-v0")
    run_minimal(script, tmp_path / "categorical", demos, "TwoCategory-v0")
    assert torch.equal(load_weights(tmp_path / "binary"), load_weights(tmp_path / "categorical"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "toy_envs:MultiDiscrete-v0", "toy_envs:MultiBinary-v0"])
def test_sac_rejects_discrete_actions(env_id, tmp_path):
    assert "ppo_expert.py" in assert_rejected(run_minimal, "sac_expert", tmp_path, None, env_id)
