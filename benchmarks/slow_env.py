"""A simulator that computes for 1 ms a step, for timing worker processes and evaluation.

python tools/bench.py --env-id benchmarks.slow_env:SlowPendulum-v0 --demos experts/Pendulum-v1.pkl --threads 1 2
"""

import time
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

STEP_SECONDS = 0.001


class SlowPendulum(PendulumEnv):
    def step(self, action: Any) -> tuple:
        deadline = time.process_time() + STEP_SECONDS
        while time.process_time() < deadline:  # A sleep would not occupy a core.
            pass
        return super().step(action)


gym.register("SlowPendulum-v0", f"{__name__}:SlowPendulum", max_episode_steps=200)
