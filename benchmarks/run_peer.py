"""One timed run of `imitation` or Stable-Baselines3, in their own interpreter.

time_scripts.py starts it with a directory that holds config.json and, for imitation, one .npz file per episode.
"""

import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imitation
import numpy as np
from imitation.algorithms import bc, sqil
from imitation.algorithms.adversarial.airl import AIRL
from imitation.algorithms.adversarial.gail import GAIL
from imitation.data.types import Trajectory
from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
from imitation.rewards.reward_nets import BasicRewardNet, BasicShapedRewardNet
from imitation.util import logger
from imitation.util.networks import RunningNorm
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.stopwatch import Stopwatch

N_ENVS = 8  # imitation's default
EVAL_EPISODES = 5
EVAL_SEED = 10**6  # With EVAL_EPISODES, the episodes of the scripts' evaluation curves.
EVAL_GROWTH = 1.02  # Evaluate whenever the step count has grown by this factor.

Learner = tuple[Any, Callable[[], object], int]  # A policy, a function that trains it, and the steps of one call.


def read_tuned_config(algo: str) -> dict[str, Any]:
    """The hyperparameters that imitation ships for HalfCheetah."""
    directory = Path(imitation.__file__).parent / "scripts/config/tuned_hps"
    return json.loads((directory / f"{algo}_seals_half_cheetah_best_hp_eval.json").read_bytes())


def read_trajectory(path: Path, env: Any) -> Trajectory:
    with np.load(path) as episode:
        actions = episode["actions"].astype(env.action_space.dtype)
        return Trajectory(episode["observations"].astype(np.float32), actions, None, bool(episode["terminated"]))


def make_adversarial_learner(algo: str, env: Any, seed: int, **kwargs: Any) -> Learner:
    config = read_tuned_config(algo)
    n_steps = config["rl"]["batch_size"]
    ppo_kwargs = config["rl"]["rl_kwargs"] | {"n_steps": n_steps // N_ENVS}
    policy_kwargs = {"features_extractor_class": NormalizeFeaturesExtractor}
    model = PPO(FeedForward32Policy, env, seed=seed, device="cpu", policy_kwargs=policy_kwargs, **ppo_kwargs)
    trainer_class, net_class = (GAIL, BasicRewardNet) if algo == "gail" else (AIRL, BasicShapedRewardNet)
    reward_net = net_class(env.observation_space, env.action_space, normalize_input_layer=RunningNorm)
    kwargs |= config["algorithm_kwargs"] | {"allow_variable_horizon": True}
    trainer = trainer_class(venv=env, gen_algo=model, reward_net=reward_net, **kwargs)
    return model, lambda: trainer.train(n_steps), n_steps


def make_learner(algo: str, env_id: str, seed: int) -> Learner:
    env = make_vec_env(env_id, N_ENVS if algo in ("gail", "airl") else 1, seed)
    if algo.endswith("expert"):
        model = (SAC if algo == "sac_expert" else PPO)("MlpPolicy", env, seed=seed, device="cpu")
        return model, lambda: model.learn(2048, reset_num_timesteps=False), 2048
    demonstrations = [read_trajectory(path, env) for path in sorted(Path().glob("*.npz"))]
    kwargs = {"demonstrations": demonstrations, "custom_logger": logger.configure(Path.cwd(), [])}
    if algo == "bc":
        kwargs |= {"observation_space": env.observation_space, "action_space": env.action_space}
        config = read_tuned_config("bc")["bc"]
        kwargs |= {name: config[name] for name in ("batch_size", "l2_weight", "optimizer_kwargs")}
        cloner = bc.BC(rng=np.random.default_rng(seed), device="cpu", **kwargs)
        return cloner.policy, lambda: cloner.train(n_batches=1000, progress_bar=False), 1000 * config["batch_size"]
    if algo == "sqil":
        rl_kwargs = {"seed": seed, "device": "cpu"}
        trainer = sqil.SQIL(venv=env, policy="MlpPolicy", rl_algo_class=SAC, rl_kwargs=rl_kwargs, **kwargs)
        return trainer.policy, lambda: trainer.train(total_timesteps=512, reset_num_timesteps=False), 512
    return make_adversarial_learner(algo, env, seed, **kwargs)


def train_until_goal(algo: str, env_id: str, seed: int, goal: float, timeout: float, cpu_time: bool) -> Stopwatch:
    stopwatch = Stopwatch(cpu_time)
    policy, train, steps_per_call = make_learner(algo, env_id, seed)
    eval_envs = make_vec_env(env_id, EVAL_EPISODES)
    stopwatch.start_training()
    step, eval_step, episodic_return, timed_out = 0, 0, -math.inf, False
    while episodic_return < goal and not timed_out:
        train()
        step += steps_per_call
        timed_out = stopwatch.get_time() - stopwatch.training_start >= timeout
        if step >= EVAL_GROWTH * eval_step or timed_out:
            with stopwatch.pause():
                eval_envs.seed(EVAL_SEED)
                episodic_return, _ = evaluate_policy(policy, eval_envs, EVAL_EPISODES, deterministic=True)
            stopwatch.add_evaluation(step, episodic_return)
            eval_step = step
    return stopwatch


if __name__ == "__main__":
    os.chdir(sys.argv[1])  # imitation writes its logs to the working directory.
    train_until_goal(**json.loads(Path("config.json").read_bytes())).save(Path("timing.json"))
