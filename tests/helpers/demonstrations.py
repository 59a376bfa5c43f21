"""Record demonstrations with plain Gymnasium, and write them as users do."""

import copy
import pickle

import gymnasium as gym
import numpy as np


def record_episode(env, policy, seed):
    obs, _ = env.reset(seed=seed)
    observations, actions, rewards = [copy.deepcopy(obs)], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(policy(obs))
        obs, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(copy.deepcopy(obs))
        rewards.append(reward)
    return {
        "observations": np.array(observations) if isinstance(obs, np.ndarray) else observations,
        "actions": np.array(actions),
        "rewards": np.array(rewards),
        "terminated": bool(terminated),
    }


def record_episodes(env_id, episode_count, policy=None, seed=500, **env_kwargs):
    """Episodes on consecutive seeds, in the environment's dtypes. `policy` defaults to `get_expert_action`."""
    with gym.make(env_id, **env_kwargs) as env:
        policy = policy or env.unwrapped.get_expert_action
        return [record_episode(env, policy, seed + index) for index in range(episode_count)]


def save_pickle(path, content, protocol=4):
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def record_demo_file(path, env_id, episode_count=20, policy=None, **env_kwargs):
    return save_pickle(path, record_episodes(env_id, episode_count, policy, **env_kwargs))


def drop_key(episodes, key):
    return [{name: value for name, value in episode.items() if name != key} for episode in episodes]
