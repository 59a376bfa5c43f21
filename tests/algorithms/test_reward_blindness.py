"""Imitation depends on the demonstrations, and never on the environment's reward."""

import pickle

import pytest
import torch
from demonstrations import drop_key, record_episodes, save_pickle
from project_paths import ALGORITHMS, CARTPOLE_DEMOS
from toy_envs import REACH
from training_runs import load_weights, run_minimal


def train_weights(script, run_dir, episodes, env_id=REACH, **flags):
    run_minimal(script, run_dir, save_pickle(run_dir.with_suffix(".pkl"), episodes), env_id, **flags)
    return load_weights(run_dir)


@pytest.mark.parametrize("name", ["Reach", "CartPole"])
@pytest.mark.parametrize("script", ALGORITHMS)
def test_weights_depend_on_the_demos_and_not_on_the_reward(script, name, tmp_path):
    env_id = REACH if name == "Reach" else "CartPole-v1"
    episodes = (
        record_episodes(REACH, 3) if name == "Reach" else pickle.loads(CARTPOLE_DEMOS.read_bytes())["episodes"][:3]
    )
    # Reversed episodes contain the same states, so the normalizer alone cannot explain a change.
    reversed_episodes = [episode | {"observations": episode["observations"][::-1]} for episode in episodes]
    random_reward_id = f"toy_envs:RandomReward{name}-v0"
    weights = train_weights(script, tmp_path / "true", episodes, env_id, n_evals=2)
    blind_weights = train_weights(
        script, tmp_path / "random", drop_key(episodes, "rewards"), random_reward_id, n_evals=2
    )
    reversed_weights = train_weights(script, tmp_path / "reversed", reversed_episodes, env_id, n_evals=2)
    assert torch.equal(weights, blind_weights)
    assert not torch.equal(weights[-50:], reversed_weights[-50:])


@pytest.mark.parametrize("script", ["bco", "gaifo"])
def test_observation_only_algorithms_never_read_actions(script, tmp_path):
    episodes = record_episodes(REACH, 3)
    weights = train_weights(script, tmp_path / "with", episodes)
    assert torch.equal(weights, train_weights(script, tmp_path / "without", drop_key(episodes, "actions")))
    assert torch.equal(weights, train_weights(script, tmp_path / "invalid", [x | {"actions": "?"} for x in episodes]))


def test_frozen_reward_is_the_only_training_signal(tmp_path, reach_demos):
    def train_on_reward(name, env_name, reward_seed):
        frozen_reward = tmp_path / str(reward_seed) / "reward.pt"
        run_minimal("airl", tmp_path / name, None, f"toy_envs:{env_name}-v0", frozen_reward=frozen_reward)
        return load_weights(tmp_path / name)

    for seed in (1, 2):
        run_minimal("airl", tmp_path / str(seed), reach_demos, seed=seed)
    weights = train_on_reward("true", "Reversed", 1)
    assert torch.equal(weights, train_on_reward("random", "RandomRewardReversed", 1))
    assert not torch.equal(weights[-50:], train_on_reward("other", "Reversed", 2)[-50:])
