"""The reported numbers: which episodes they come from, and when a percentage is omitted."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from demonstrations import record_demo_file, record_episodes, save_pickle
from play import load_policy
from project_paths import ALGORITHMS
from toy_envs import POINT, REACH, RECORDED_POINT, CountingEnv
from training_runs import call_before_each_iteration, load_weights, read_scalars, run_minimal


def get_seeds(episodes):
    """The seeds of the episodes that ran to the time limit."""
    return [episode["seed"] for episode in episodes if len(episode["actions"]) == 2]


@pytest.mark.parametrize("script", ["bc", "bco", "gaifo", "sqil", "ppo_expert"])
def test_evaluation_does_not_change_training(script, tmp_path, point_demos):
    env_id, flags = "toy_envs:GlobalStepNoise-v0", {"env_kwargs": ["max_episode_steps=10"]}
    run_minimal(script, tmp_path / "none", point_demos, env_id, n_evals=1, **flags)
    run_minimal(script, tmp_path / "frequent", point_demos, env_id, eval_episodes=3, n_evals=10, **flags)
    assert len(read_scalars(tmp_path / "frequent")["eval/episodic_return"]) == 2
    assert torch.equal(load_weights(tmp_path / "none"), load_weights(tmp_path / "frequent"))


@pytest.mark.parametrize(("env_id", "episode_count"), [("CartPole-v1", 53), ("Hopper-v5", 3), (REACH, 3)])
def test_return_matches_plain_gymnasium(env_id, episode_count, tmp_path):
    action_space = gym.make(env_id).action_space
    action_space.seed(0)
    demos = record_demo_file(tmp_path / "demos.pkl", env_id, 2, lambda _: action_space.sample(), max_episode_steps=20)
    flags = {"eval_episodes": episode_count, "env_kwargs": ["max_episode_steps=20"]}
    result = run_minimal("gail", tmp_path / "run", demos, env_id, **flags)
    episodes = record_episodes(env_id, episode_count, load_policy(tmp_path / "run"), seed=0, max_episode_steps=20)
    returns = [episode["rewards"].sum() for episode in episodes]
    assert len(set(returns)) > 1
    assert (result["return_mean"], result["return_std"]) == pytest.approx((np.mean(returns), np.std(returns)))


def test_all_algorithms_share_the_default_episodes_and_baseline(tmp_path, point_demos, recorded_episodes):
    flags = {"eval_episodes": None, "env_kwargs": ["max_episode_steps=2"]}
    protocols = set()
    for script in ALGORITHMS:
        recorded_episodes.clear()
        result = run_minimal(script, tmp_path / script, point_demos, RECORDED_POINT, **flags)
        assert set(range(result["eval_episodes"])) <= set(get_seeds(recorded_episodes))
        protocols.add((result["eval_episodes"], round(result["random_return"], 6)))
    assert len(protocols) == 1


@pytest.mark.parametrize("script", ["bc", "gaifo"])
def test_every_curve_point_uses_the_same_five_episodes(script, tmp_path, point_demos):
    frozen = {"lr": 0} if script == "bc" else {"max_kl": 0}
    run_minimal(script, tmp_path, point_demos, POINT, n_evals=2, eval_episodes=1, **frozen)
    episodes = record_episodes(POINT, 5, load_policy(tmp_path), seed=10**6)
    expected = np.mean([episode["rewards"].sum() for episode in episodes])
    assert list(read_scalars(tmp_path)["eval/episodic_return"].values()) == pytest.approx([expected] * 2, rel=1e-5)


def test_training_seeds_are_distinct_and_apart_from_evaluation_seeds(tmp_path, point_demos, recorded_episodes):
    for seed in (1, 2):
        run_minimal("gaifo", tmp_path / str(seed), point_demos, RECORDED_POINT, n_envs=4, seed=seed)
    seeds = [episode["seed"] for episode in recorded_episodes if len(episode["actions"]) > 3]
    assert len(seeds) == len(set(seeds)) >= 8
    assert min(seeds) >= 2**32


def test_percentage_follows_its_definition(tmp_path, reach_demos):
    result = run_minimal("bc", tmp_path, reach_demos, eval_episodes=100)
    action_space = gym.make(REACH).action_space
    action_space.seed(0)
    random_episodes = record_episodes(REACH, 200, lambda _: action_space.sample())
    random_returns = [episode["rewards"].sum() for episode in random_episodes]
    standard_error = np.std(random_returns) / np.sqrt(20)
    assert result["random_return"] == pytest.approx(np.mean(random_returns), abs=3 * standard_error)
    expert_return = np.mean([episode["rewards"].sum() for episode in record_episodes(REACH, 20)])
    fraction = (result["return_mean"] - result["random_return"]) / (expert_return - result["random_return"])
    assert result["percent_of_expert"] == pytest.approx(100 * fraction)


def test_success_rate_matches_plain_gymnasium(tmp_path, point_demos, reach_demos):
    flags = {"env_kwargs": ["max_episode_steps=9"], "total_steps": 3000, "eval_episodes": 20}
    result = run_minimal("bc", tmp_path / "point", point_demos, POINT, **flags)
    episodes = record_episodes(POINT, 20, load_policy(tmp_path / "point"), seed=0, max_episode_steps=9)
    expected = np.mean([np.linalg.norm(episode["observations"][-1]) < 0.05 for episode in episodes])
    assert 0 < expected < 1
    assert result["success_rate"] == pytest.approx(expected)
    assert "eval/success_rate" in read_scalars(tmp_path / "point")
    assert run_minimal("bc", tmp_path / "reach", reach_demos, eval_episodes=1)["success_rate"] is None
    assert "eval/success_rate" not in read_scalars(tmp_path / "reach")


UNUSABLE_REWARDS = {
    "zeros": np.zeros_like,
    "partial": lambda rewards: rewards[:5],
    "None": lambda rewards: [None, *rewards[1:]],
    "infinite": lambda rewards: rewards * np.inf,
}


@pytest.mark.parametrize("case", UNUSABLE_REWARDS)
def test_unusable_rewards_give_no_percentage(case, tmp_path):
    episodes = [x | {"rewards": UNUSABLE_REWARDS[case](x["rewards"])} for x in record_episodes(REACH, 3)]
    result = run_minimal("bc", tmp_path / "run", save_pickle(tmp_path / "demos.pkl", episodes), eval_episodes=1)
    assert result["percent_of_expert"] is None
    assert result["expert_return"] is None


def test_expert_no_better_than_random_gives_no_percentage(tmp_path):
    action_space = gym.make(REACH).action_space
    action_space.seed(0)
    demos = record_demo_file(tmp_path / "demos.pkl", REACH, policy=lambda _: action_space.sample())
    assert run_minimal("bc", tmp_path / "run", demos, eval_episodes=25)["percent_of_expert"] is None


@pytest.mark.parametrize(
    ("recorded_length", "time_limit", "has_percentage"), [(10, 50, False), (50, 20, False), (20, 20, True)]
)
def test_percentage_needs_episodes_of_the_same_length(recorded_length, time_limit, has_percentage, tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", POINT, max_episode_steps=recorded_length)
    flags = {"env_kwargs": [f"max_episode_steps={time_limit}"], "eval_episodes": 5}
    result = run_minimal("bc", tmp_path / "run", demos, POINT, **flags)
    assert (result["percent_of_expert"] is not None) == has_percentage


def test_episode_without_a_time_limit_runs_to_its_own_end(tmp_path, point_demos):
    flags = {"env_kwargs": ["episode_length=300"], "eval_episodes": 1, "total_steps": 3000}
    result = run_minimal("bc", tmp_path, point_demos, "toy_envs:SelfTruncating-v0", **flags)
    assert 280 < result["return_mean"] <= 300


def test_endless_episode_is_truncated_and_gives_no_percentage(tmp_path):
    def shorten_horizon(run, index):
        run.task.horizon = 30

    episode = {"observations": [[0], [1], [2]], "actions": [[0], [1]], "rewards": [9e9, 9e9], "terminated": False}
    demos = save_pickle(tmp_path / "demos.pkl", [episode])
    with call_before_each_iteration("bc", shorten_horizon):
        result = run_minimal("bc", tmp_path / "run", demos, "toy_envs:Endless-v0", eval_episodes=1)
    assert result["return_mean"] == 30
    assert result["percent_of_expert"] is None


def test_horizon_without_a_time_limit_covers_the_longest_demonstration(tmp_path):
    episode = {"observations": np.arange(12_001.0)[:, None], "actions": np.zeros((12_000, 1))}
    run_minimal("bc", tmp_path / "run", save_pickle(tmp_path / "demos.pkl", [episode]), "toy_envs:Endless-v0")
    assert torch.load(tmp_path / "run" / "policy.pt", weights_only=True)["horizon"] == 12_000


def test_nan_reward_gives_valid_json(tmp_path, reach_demos):
    run_minimal("gail", tmp_path, reach_demos, "toy_envs:NanReward-v0", eval_episodes=1)
    assert json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)["return_mean"] is None


def test_evaluation_takes_only_the_documented_steps(tmp_path, reach_demos):
    CountingEnv.call_counts.clear()
    result = run_minimal("gail", tmp_path, reach_demos, "toy_envs:Counting-v0", n_evals=2, eval_episodes=30)
    evaluation_steps = 20 * (30 + 6 + 2 * 5)  # The final episodes, the random baseline and the curve
    probe_steps = CountingEnv.call_counts["step"] - result["steps"] - evaluation_steps
    assert 0 <= probe_steps < 20
