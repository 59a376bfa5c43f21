"""An environment with changed dynamics, for testing whether a learned reward transfers.

python airl.py --env-id tools.changed_tasks:HeavyPendulum-v0 --frozen-reward runs/pendulum/reward.pt
"""

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv


class HeavyPendulum(PendulumEnv):
    """Pendulum-v1 with three times the mass and the same torque limit, so the swing-up takes longer."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.m = 3.0


gym.register("HeavyPendulum-v0", f"{__name__}:HeavyPendulum", max_episode_steps=200)
