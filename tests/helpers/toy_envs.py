"""Small environments with known solutions. `NameEnv` has the id `toy_envs:Name-v0`.

`get_expert_action(obs)` is a scripted expert. Stored runs in tests/data depend on ReachEnv and CorridorEnv.
"""

import collections
import functools
import os
import random
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

REACH = "toy_envs:Reach-v0"
POINT = "toy_envs:Point-v0"
CORRIDOR = "toy_envs:Corridor-v0"
RECORDED_POINT = "toy_envs:RecordedPoint-v0"
LOCOMOTION_BODIES = ["HalfCheetah", "Swimmer", "Hopper", "Walker2d", "Ant", "Humanoid"]
LOCOMOTION_ENV_IDS = [f"{body}-v{version}" for body in LOCOMOTION_BODIES for version in (4, 5)]


def register_env(max_episode_steps):
    def register_class(env_class):
        gym.register(env_class.__name__.removesuffix("Env") + "-v0", env_class, max_episode_steps=max_episode_steps)
        return env_class

    return register_class


# --- Reach: 20 steps, with asymmetric action bounds ---
@register_env(20)
class ReachEnv(gym.Env):
    """Steer a point to the origin. The action bounds are [0, 10] x [-3, 1], and `step` asserts them."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(np.float32([0, -3]), np.float32([10, 1]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.position = self.position + 0.2 * (action - [5, -1]) / [5, 2]
        return self.position.copy(), -float(np.linalg.norm(self.position)), False, False, {}

    def set_observation(self, obs):
        """For --expert-reset-fraction."""
        self.position = np.array(obs)
        return self.position.copy()

    @staticmethod
    def get_expert_action(obs):
        return np.float32([5, -1] + np.clip(-3 * obs, -1, 1) * [5, 2])


@register_env(20)
class ReversedEnv(ReachEnv):
    """Each action has the opposite effect."""

    def step(self, action):
        return super().step(np.float32([10, -2]) - action)


@register_env(20)
class DivergingEnv(ReachEnv):
    """Returns NaN observations after `steps_until_failure` steps, counted over all instances."""

    steps_until_failure = np.inf

    def step(self, action):
        DivergingEnv.steps_until_failure -= 1
        obs, *results = super().step(action)
        return obs * (np.nan if DivergingEnv.steps_until_failure < 0 else 1), *results


@register_env(20)
class FailingEnv(ReachEnv):
    """Raises after `steps_until_failure` steps in this process, or on the seeds of the final evaluation."""

    steps_until_failure = np.inf
    fails_evaluation = False

    def reset(self, seed=None, options=None):
        if self.fails_evaluation and seed is not None and seed < 1000:
            raise ConnectionError("the simulator is disconnected")
        return super().reset(seed=seed)

    def step(self, action):
        FailingEnv.steps_until_failure -= 1
        if FailingEnv.steps_until_failure < 0:
            raise ConnectionError("the simulator is disconnected")
        return super().step(action)


@register_env(20)
class SlowEnv(FailingEnv):
    """Takes 1 ms per step, and creates a file in `pid_directory` for each process that steps it."""

    def __init__(self, pid_directory):
        self.pid_directory = Path(pid_directory)

    def step(self, action):
        (self.pid_directory / str(os.getpid())).touch()
        time.sleep(0.001)
        return super().step(action)


@register_env(20)
class DivergingMujocoEnv(ReachEnv):
    """Takes 1 ms per step. Its MuJoCo simulation diverges after 6 steps, and its observations stay finite."""

    def __init__(self):
        import mujoco

        body = "<body><freejoint/><geom size='1'/></body>"
        self.model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        self.data = mujoco.MjData(self.model)
        self.step_model = functools.partial(mujoco.mj_step, self.model, self.data)

    def step(self, action):
        time.sleep(0.001)
        self.step_model()
        if self.data.time > 5 * self.model.opt.timestep:
            self.data.qvel[:] = 1e12
        return super().step(action)

    def reset(self, seed=None, options=None):
        self.data.time = 0
        return super().reset(seed=seed)


@register_env(20)
class CountingEnv(ReachEnv):
    """Counts the calls of each method, over all instances."""

    call_counts: ClassVar = collections.Counter()

    def __init__(self):
        self.call_counts["init"] += 1

    def reset(self, seed=None, options=None):
        self.call_counts["reset"] += 1
        return super().reset(seed=seed)

    def step(self, action):
        self.call_counts["step"] += 1
        return super().step(action)

    def close(self):
        self.call_counts["close"] += 1


@register_env(20)
class ImageEnv(ReachEnv):
    observation_space = Box(0, 255, (84, 84, 3), np.uint8)


# --- Point: 50 steps, with `is_success` in `info` ---
@register_env(50)
class PointEnv(gym.Env):
    """Steer a point to the origin. `max_seen_action` is the largest action that this instance received."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-1, 1, (2,))

    def __init__(self, initial_range=1.0, speed=0.1):
        self.initial_range = initial_range
        self.speed = speed
        self.max_seen_action = 0.0

    def get_obs(self):
        return self.position.copy()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.initial_range * self.np_random.uniform(-1, 1, 2)
        self.elapsed_steps = 0
        return self.get_obs(), {}

    def step(self, action):
        self.max_seen_action = max(self.max_seen_action, np.abs(action).max())
        self.position = self.position + self.speed * np.clip(action, -1, 1)
        self.elapsed_steps += 1
        distance = float(np.linalg.norm(self.position))
        return self.get_obs(), -distance, False, False, {"is_success": distance < 0.05}

    def get_expert_action(self, obs):
        return (-3 * obs).clip(-1, 1).astype(np.float32)


@register_env(50)
class ScalarActionEnv(PointEnv):
    action_space = Box(-1, 1, ())

    def step(self, action):
        return super().step(np.array([action, 0]))

    def get_expert_action(self, obs):
        return np.array(super().get_expert_action(obs)[0])


@register_env(50)
class MultiDiscreteEnv(PointEnv):
    action_space = MultiDiscrete([3, 3])

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(np.asarray(action) - 1)

    def get_expert_action(self, obs):
        return 1 - (np.sign(obs) * (abs(obs) > 0.05)).astype(int)


@register_env(50)
class MultiBinaryEnv(PointEnv):
    action_space = MultiBinary(2)

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(2.0 * np.asarray(action) - 1)

    def get_expert_action(self, obs):
        return (obs < 0).astype(np.int8)


@register_env(50)
class WideBoundsEnv(PointEnv):
    """The action bounds are 100 times wider than the useful range."""

    action_space = Box(-100, 100, (2,))


@register_env(50)
class UnboundedEnv(PointEnv):
    action_space = Box(-np.inf, np.inf, (2,))


@register_env(50)
class ActionGainEnv(PointEnv):
    """The constructor has a required argument."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def step(self, action):
        return super().step(self.gain * action)

    def get_expert_action(self, obs):
        return super().get_expert_action(obs) / self.gain


@register_env(50)
class LargeOffsetEnv(PointEnv):
    """Latitude and longitude within 40 m, which float32 cannot resolve."""

    OFFSET = np.array([48.85, 122.35])

    def get_obs(self):
        return 2e-4 * self.position + self.OFFSET

    def get_expert_action(self, obs):
        return super().get_expert_action((obs - self.OFFSET) / 2e-4)


@register_env(50)
class SmallScaleEnv(PointEnv):
    def get_obs(self):
        return 1e-7 * self.position

    def get_expert_action(self, obs):
        return super().get_expert_action(obs / 1e-7)


@register_env(50)
class GoalEnv(PointEnv):
    """Gymnasium flattens these keys in alphabetical order, not in the order written."""

    observation_space = Dict({"observation": PointEnv.observation_space, "desired_goal": PointEnv.observation_space})

    def get_obs(self):
        goal = np.array([3.0, 4.0])
        return {"observation": self.position + goal, "desired_goal": goal}

    def get_expert_action(self, obs):
        return super().get_expert_action(obs["observation"] - obs["desired_goal"])


@register_env(50)
class ReusedArrayEnv(PointEnv):
    """Returns the same array object from every call, so a recording without copies repeats one row."""

    def __init__(self):
        super().__init__()
        self.obs = np.zeros(2)

    def get_obs(self):
        self.obs[:] = self.position
        return self.obs


@register_env(50)
class VaryingInfoEnv(PointEnv):
    """The values in `info` change shape and type between steps."""

    def step(self, action):
        *results, _ = super().step(action)
        contacts = np.zeros(self.np_random.integers(3))
        return *results, {"contacts": contacts, "hit": 3 if self.position[0] > 0 else None}


@register_env(50)
class SingleInstanceEnv(PointEnv):
    """Only one instance can be open at a time, as with a license, a port or a robot."""

    is_open = False

    def __init__(self):
        if SingleInstanceEnv.is_open:
            raise RuntimeError("the simulator is in use")
        super().__init__()
        SingleInstanceEnv.is_open = True

    def close(self):
        SingleInstanceEnv.is_open = False


@register_env(50)
class SharedStateEnv(PointEnv):
    """All instances in a process move the same point, as with a physics engine's default client."""

    shared_position = None

    @property
    def position(self):
        return SharedStateEnv.shared_position

    @position.setter
    def position(self, value):
        SharedStateEnv.shared_position = value


@register_env(50)
class GlobalRngEnv(PointEnv):
    """Draws initial states from NumPy's global generator, ignoring `seed`."""

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.random.uniform(-1, 1, 2)
        return self.get_obs(), {}


@register_env(50)
class GlobalStepNoiseEnv(GlobalRngEnv):
    """Also draws transition noise from the global generators of NumPy and Python."""

    def step(self, action):
        self.position = self.position + 0.01 * np.array([np.random.normal(), random.gauss()])
        return super().step(action)


@register_env(None)
class SelfTruncatingEnv(PointEnv):
    """Has no registered time limit, and truncates after `episode_length` steps. The reward is 1 near the origin."""

    def __init__(self, episode_length=3000):
        super().__init__()
        self.episode_length = episode_length

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, float(reward > -0.2), False, self.elapsed_steps >= self.episode_length, {}


# --- Discrete actions ---
@register_env(20)
class CorridorEnv(gym.Env):
    """Move to the middle cell and stay there. Both spaces are Discrete, with a nonzero `start`."""

    observation_space = Discrete(7, start=2)
    action_space = Discrete(3, start=-1)

    def get_obs(self):
        return self.cell

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(2, 9))
        return self.get_obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.cell = int(np.clip(self.cell + action, 2, 8))
        return self.get_obs(), float(self.cell == 5), False, False, {}

    @staticmethod
    def get_expert_action(obs):
        return int(np.sign(5 - obs))


@register_env(20)
class DictCorridorEnv(CorridorEnv):
    observation_space = Dict(cell=CorridorEnv.observation_space, position=Box(0, 1, (2,)))

    def get_obs(self):
        return {"cell": self.cell, "position": np.float32([self.cell / 8, 1])}

    @staticmethod
    def get_expert_action(obs):
        return CorridorEnv.get_expert_action(obs["cell"])


@register_env(50)
class TerminatingCorridorEnv(gym.Env):
    """The expert terminates on step 5, with a reward of 1."""

    observation_space = Box(-100, 100, (1,), np.int64)
    action_space = Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.array([0]), {}

    def step(self, action):
        self.position = max(0, self.position + 2 * int(action) - 1)
        terminated = self.position == 5
        return np.array([self.position]), float(terminated), terminated, False, {}

    @staticmethod
    def get_expert_action(obs):
        return 1


@register_env(50)
class OldResetEnv(CartPoleEnv):
    """`reset` returns only the observation, as in Gym before 0.26."""

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0]


# --- One state ---
@register_env(5)
class ConstantEnv(gym.Env):
    """One state, with a reward of 1 on every step."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), 1.0, False, False, {}


@register_env(5)
class TupleActionEnv(ConstantEnv):
    """An action space that no script supports."""

    action_space = gym.spaces.Tuple([Discrete(2), Box(-1, 1, (1,))])


class EpisodeRecorder(gym.Wrapper):
    """Appends each episode's seed, observations and actions to `episodes`, which all instances share."""

    episodes: ClassVar = []

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        self.episode = {"seed": seed, "observations": [obs], "actions": []}
        self.episodes.append(self.episode)
        return obs, info

    def step(self, action):
        obs, *results = self.env.step(action)
        self.episode["observations"].append(obs)
        self.episode["actions"].append(np.copy(action))
        return obs, *results


def add_random_reward(env):
    """Replace the reward by noise."""
    rng = np.random.default_rng(0)
    return gym.wrappers.TransformReward(env, lambda _: rng.normal(0, 100))


gym.register("SetPoint-v0", PointEnv, max_episode_steps=2000)  # The expert is at the origin for 99% of an episode.
gym.register("Endless-v0", ConstantEnv)
gym.register("EndlessReach-v0", ReachEnv)
gym.register("NanReward-v0", lambda: gym.wrappers.TransformReward(ReachEnv(), lambda _: np.nan), max_episode_steps=20)
gym.register("RandomRewardReach-v0", lambda: add_random_reward(ReachEnv()), max_episode_steps=20)
gym.register("RandomRewardReversed-v0", lambda: add_random_reward(ReversedEnv()), max_episode_steps=20)
gym.register("RandomRewardCartPole-v0", lambda: add_random_reward(CartPoleEnv()), max_episode_steps=500)
gym.register("RecordedPoint-v0", lambda **kwargs: EpisodeRecorder(PointEnv(**kwargs)), max_episode_steps=50)
