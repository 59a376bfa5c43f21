"""The MuJoCo fast path gives plain Gymnasium's results, and is taken only where it can."""

import functools
import sys
import warnings

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from commands import assert_rejected
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from toy_envs import LOCOMOTION_ENV_IDS
from training_runs import run_minimal

import gaifo
from gaifo import FlatEnv, MujocoVectorEnv, Task, make_vector_env


def assert_matches_gymnasium(task, step_count):
    """Step the script's vector environment beside `make_env`'s. Return it, and the number of terminations."""
    envs = make_vector_env(task, [functools.partial(FlatEnv, task)] * 2, threads=1)
    plain_envs = [gaifo.make_env(task.env_id, **task.kwargs) for _ in range(2)]
    rng = np.random.default_rng(0)
    done, reset_count, termination_count = np.ones(2, bool), 0, 0
    for step in range(step_count):
        if done.any():
            obs, _ = envs.reset(seed=2 * step, options={"reset_mask": done})
            for i in np.flatnonzero(done).tolist():
                np.testing.assert_array_equal(obs[i], plain_envs[i].reset(seed=2 * step + i)[0])
                reset_count += 1
        actions = task.to_env_actions(rng.uniform(-1.5, 1.5, (2, task.action_dim)))
        obs, rewards, terminated, truncated, _ = envs.step(actions)
        expected = zip(*(env.step(action) for env, action in zip(plain_envs, actions, strict=True)), strict=True)
        expected_obs, expected_rewards, expected_terminated, expected_truncated, _ = map(np.array, expected)
        np.testing.assert_array_equal(obs, expected_obs)
        np.testing.assert_allclose(rewards, expected_rewards, atol=1e-5)
        np.testing.assert_array_equal(terminated, expected_terminated & ~expected_truncated)  # The time limit wins.
        done = terminated | truncated
        np.testing.assert_array_equal(done, expected_terminated | expected_truncated)
        termination_count += terminated.sum()
    assert reset_count > 2
    return envs, termination_count


@pytest.mark.parametrize("env_id", LOCOMOTION_ENV_IDS)
def test_fast_path_matches_gymnasium(env_id):
    envs, termination_count = assert_matches_gymnasium(Task(env_id, ["max_episode_steps=50"]), step_count=160)
    assert isinstance(envs, MujocoVectorEnv)
    assert (termination_count > 0) == (not env_id.startswith(("HalfCheetah", "Swimmer")))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "InvertedPendulum-v5"])
def test_generic_path_matches_gymnasium(env_id):
    envs, _ = assert_matches_gymnasium(Task(env_id, ["max_episode_steps=20"]), step_count=50)
    assert not isinstance(envs, MujocoVectorEnv)


def test_thread_count_does_not_change_the_simulation():
    task, observations = Task("Ant-v5"), []
    for threads in (1, 2):
        envs = make_vector_env(task, [functools.partial(FlatEnv, task)] * 3, threads)
        envs.reset(seed=0, options={"reset_mask": np.ones(3, bool)})
        observations.append([envs.step(np.eye(3, 8, dtype=np.float32))[0] for _ in range(10)])
    np.testing.assert_array_equal(*observations)


WRAPPERS = {
    "shorter time limit": lambda env: gym.wrappers.TimeLimit(env, 7),
    "longer time limit": lambda env: gym.wrappers.TimeLimit(env, 70),
    "reward": lambda env: gym.wrappers.TransformReward(env, lambda reward: -reward),
    "action": lambda env: gym.wrappers.TransformAction(env, np.negative, env.action_space),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_in_make_env_apply(name, monkeypatch):
    monkeypatch.setattr(gaifo, "make_env", lambda env_id: WRAPPERS[name](gym.make(env_id, max_episode_steps=10)))
    assert_matches_gymnasium(Task("HalfCheetah-v5"), step_count=25)


@pytest.mark.parametrize(
    "kwarg", ["terminate_when_unhealthy=False", "exclude_current_positions_from_observation=False"]
)
def test_constructor_arguments_apply(kwarg):
    assert_matches_gymnasium(Task("Hopper-v5", [kwarg, "max_episode_steps=40"]), step_count=50)


def test_subclass_with_the_same_name_keeps_its_overrides(monkeypatch):
    subclass = type("HopperEnv", (HopperEnv,), {"healthy_reward": 7.0})
    monkeypatch.setitem(gym.registry, "Custom-v0", gym.envs.registration.EnvSpec("Custom-v0", subclass))
    assert_matches_gymnasium(Task("Custom-v0", ["max_episode_steps=5"]), step_count=10)


def test_renamed_private_attribute_of_gymnasium_keeps_terminations(monkeypatch):
    original_init = HopperEnv.__init__

    def init_with_renamed_attribute(env):
        original_init(env)
        env.renamed_z_range = vars(env).pop("_healthy_z_range")

    monkeypatch.setattr(HopperEnv, "__init__", init_with_renamed_attribute)
    monkeypatch.setattr(HopperEnv, "is_healthy", property(lambda env: env.data.qpos[1] > 0.5 + env.renamed_z_range[0]))
    _, termination_count = assert_matches_gymnasium(Task("Hopper-v5"), step_count=60)
    assert termination_count > 0


def test_mujoco_without_the_batch_module_takes_the_generic_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)  # As in MuJoCo 3
    envs, _ = assert_matches_gymnasium(Task("Hopper-v5", ["max_episode_steps=5"]), step_count=10)
    assert not isinstance(envs, MujocoVectorEnv)


@pytest.mark.parametrize("env_kwargs", [None, ["ctrl_cost_weight=0.2"]], ids=["fast path", "generic path"])
def test_diverging_simulation_stops_the_run(env_kwargs, tmp_path, monkeypatch):
    def reset_to_a_huge_velocity(env):
        env.data.qvel[:] = 1e12
        return np.zeros(17)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(HalfCheetahEnv, "reset_model", reset_to_a_huge_velocity)
    flags = {"env_id": "HalfCheetah-v4", "env_kwargs": env_kwargs}
    message = assert_rejected(run_minimal, "ppo_expert", tmp_path / "run", None, **flags)
    assert "unstable" in message
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


class SceneOverflowEnv(HalfCheetahEnv):
    """MuJoCo warns on every step that a scene has no room for the body's geoms."""

    def step(self, action):
        scene = mujoco.MjvScene(self.model, maxgeom=1)
        category = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, mujoco.MjvCamera(), category, scene)
        return super().step(action)


gym.register("SceneOverflow-v0", SceneOverflowEnv, max_episode_steps=3)


def test_other_mujoco_warnings_are_shown_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True, action="default") as shown:
        run_minimal("ppo_expert", tmp_path / "run", None, "SceneOverflow-v0")
    assert len([warning for warning in shown if "maxgeom" in str(warning.message)]) == 1
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()
