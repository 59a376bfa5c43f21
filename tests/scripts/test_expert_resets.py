"""--expert-reset-fraction starts some training episodes from demonstrated observations."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_rejected
from demonstrations import record_demo_file, record_episodes, save_pickle
from play import load_policy
from toy_envs import LOCOMOTION_ENV_IDS, POINT, REACH, GoalEnv, PointEnv, ReachEnv
from training_runs import load_weights, run_minimal

import gaifo


class RecordedReachEnv(ReachEnv):
    """Appends the first position and the length of each stepped episode to `episodes`."""

    episodes = None

    def reset(self, seed=None, options=None):
        self.episode = None
        return super().reset(seed=seed)

    def step(self, action):
        if self.episode is None:
            self.episode = {"start": tuple(self.position), "length": 0}
            self.episodes.append(self.episode)
        self.episode["length"] += 1
        return super().step(action)


class SettableGoalEnv(GoalEnv):
    def set_observation(self, obs):
        self.position = obs["observation"] - obs["desired_goal"]
        return self.get_obs()


class InexactEnv(PointEnv):
    def set_observation(self, obs):
        self.position = obs / 2
        return self.get_obs()


gym.register("RecordedReach-v0", RecordedReachEnv, max_episode_steps=1000)
gym.register("SettableGoal-v0", SettableGoalEnv, max_episode_steps=50)
gym.register("Inexact-v0", InexactEnv, max_episode_steps=50)


@pytest.mark.parametrize(
    ("script", "fraction", "expert_env_count"),
    [("gail", 0.5, 2), ("gaifo", 0.75, 3), ("airl", 0.25, 1), ("sqil", 0.5, 2), ("gaifo", 0, 0)],
)
def test_fraction_of_environments_runs_short_episodes_from_expert_states(
    script, fraction, expert_env_count, tmp_path, reach_demos, monkeypatch
):
    monkeypatch.setattr(RecordedReachEnv, "episodes", [])
    flags = {"expert_reset_fraction": fraction, "n_envs": 4, "n_steps": 80, "total_steps": 320}
    result = run_minimal(script, tmp_path, reach_demos, "RecordedReach-v0", **flags)
    expert_states = {tuple(obs) for episode in record_episodes(REACH, 20) for obs in episode["observations"]}
    episodes = [episode for episode in RecordedReachEnv.episodes if episode["start"] in expert_states]
    assert sum(episode["length"] for episode in episodes) == 80 * expert_env_count
    assert len({episode["start"] for episode in episodes}) >= 2 * expert_env_count
    assert result["args"]["expert_reset_fraction"] == fraction


def test_evaluation_starts_from_the_initial_states_of_the_environment(tmp_path, reach_demos):
    result = run_minimal("gaifo", tmp_path, reach_demos, expert_reset_fraction=1, n_envs=4, eval_episodes=4)
    episodes = record_episodes(REACH, 4, load_policy(tmp_path), seed=0)
    assert result["return_mean"] == pytest.approx(np.mean([episode["rewards"].sum() for episode in episodes]))


def test_set_observation_receives_an_observation_of_the_original_space(tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", "SettableGoal-v0", 2)
    for fraction in (0, 0.5):
        run_minimal("gaifo", tmp_path / str(fraction), demos, "SettableGoal-v0", expert_reset_fraction=fraction)
    assert not torch.equal(load_weights(tmp_path / "0"), load_weights(tmp_path / "0.5"))


@pytest.mark.parametrize("env_id", LOCOMOTION_ENV_IDS)
def test_mujoco_body_continues_the_demonstration_from_an_expert_state(env_id):
    task = gaifo.Task(env_id)
    action = np.linspace(-0.05, 0.1, task.action_dim, dtype=np.float32)  # Velocities stay below the clipping limit.
    (episode,) = record_episodes(env_id, 1, lambda _: action, max_episode_steps=6)
    expert_obs = episode["observations"]
    make_expert_env = functools.partial(gaifo.ExpertResetEnv, task, expert_obs[1:-1])
    envs, generic_env = gaifo.make_vector_env(task, [make_expert_env] * 3, threads=1), make_expert_env()
    assert isinstance(envs, gaifo.MujocoVectorEnv)
    obs, _ = envs.reset(seed=0, options={"reset_mask": np.ones(3, bool)})
    next_obs, *_ = envs.step(np.tile(action, (3, 1)))
    for i in range(3):
        (step,) = np.flatnonzero(np.isclose(expert_obs, obs[i]).all(1))
        np.testing.assert_allclose(next_obs[i], expert_obs[step + 1], atol=0.01, rtol=0.01)  # The solver starts cold.
        np.testing.assert_array_equal(generic_env.reset(seed=i)[0], obs[i])
        np.testing.assert_array_equal(generic_env.step(action)[0], next_obs[i])


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "expected_length"),
    [
        ("HalfCheetah-v5", [], 16),  # dt is 0.05.
        ("HalfCheetah-v5", ["frame_skip=2"], 40),
        ("HalfCheetah-v5", ["frame_skip=10"], 16),
        ("HalfCheetah-v5", ["max_episode_steps=7"], 7),
        ("Walker2d-v5", ["frame_skip=1"], 100),  # dt is 0.002.
    ],
)
def test_episode_from_an_expert_state_lasts_a_simulated_duration(env_id, env_kwargs, expected_length):
    expert_obs, _ = gym.make(env_id).reset(seed=0)
    env = gaifo.ExpertResetEnv(gaifo.Task(env_id, env_kwargs), expert_obs[None])
    env.reset(seed=0)
    truncations = [env.step(np.zeros(6))[3] for _ in range(expected_length)]
    assert truncations == [False] * (expected_length - 1) + [True]


@pytest.mark.parametrize(
    ("env_id", "flags", "expected_word"),
    [
        (POINT, {}, "set_observation"),
        ("Inexact-v0", {}, "observation differs"),
        (REACH, {"n_envs": 1}, "--n-envs"),
        (REACH, {"expert_reset_fraction": 1.5}, "1.5"),
        (REACH, {"expert_reset_fraction": -0.1}, "-0.1"),
    ],
)
def test_unsupported_use_is_rejected_before_training(env_id, flags, expected_word, tmp_path, reach_demos):
    flags = {"expert_reset_fraction": 0.5} | flags
    message = assert_rejected(run_minimal, "gaifo", tmp_path / "run", reach_demos, env_id, **flags)
    assert "--expert-reset-fraction" in message
    assert expected_word in message
    assert not (tmp_path / "run").exists()


def test_mujoco_body_with_transformed_observations_is_rejected(tmp_path, monkeypatch):
    def make_env(env_id):
        return gym.wrappers.TransformObservation(gym.make(env_id), np.negative, None)

    monkeypatch.setattr(gaifo, "make_env", make_env)
    demos = save_pickle(tmp_path / "demos.pkl", [{"observations": np.eye(3, 11), "terminated": False}])
    message = assert_rejected(run_minimal, "gaifo", tmp_path / "run", demos, "Hopper-v5", expert_reset_fraction=0.5)
    assert "--expert-reset-fraction" in message


def test_observations_that_the_mujoco_body_cannot_reproduce_are_rejected(tmp_path):
    (episode,) = record_episodes("Hopper-v5", 1, lambda _: np.ones(3), max_episode_steps=6)
    episode["observations"] = np.degrees(episode["observations"][1:])  # Hopper clips observed velocities to ±10.
    demos = save_pickle(tmp_path / "demos.pkl", [episode])
    message = assert_rejected(run_minimal, "gaifo", tmp_path / "run", demos, "Hopper-v5", expert_reset_fraction=0.5)
    assert "--expert-reset-fraction" in message
