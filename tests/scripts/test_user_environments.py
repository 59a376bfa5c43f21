"""Environments as users write them give the true result, or a rejection that names the cause."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_rejected, call_main, to_argv
from demonstrations import record_demo_file, record_episodes, save_pickle
from play import load_policy
from project_paths import ALGORITHMS, SCRIPTS
from toy_envs import POINT, REACH, RECORDED_POINT, CountingEnv, SingleInstanceEnv
from training_runs import get_minimal_flags, load_weights, run_minimal, run_script

SINGLE_INSTANCE = "toy_envs:SingleInstance-v0"


@pytest.mark.parametrize("script", SCRIPTS)
def test_single_instance_environment_trains_with_one_env(script, tmp_path, point_demos, monkeypatch):
    monkeypatch.setattr(SingleInstanceEnv, "is_open", False)
    flags = {"n_envs": None if script == "bc" else 1, "n_evals": 2, "eval_episodes": 2}
    result = run_minimal(script, tmp_path, point_demos, SINGLE_INSTANCE, env_kwargs=["max_episode_steps=5"], **flags)
    assert not SingleInstanceEnv.is_open
    episodes = record_episodes(POINT, 2, load_policy(tmp_path), seed=0, max_episode_steps=5)
    assert result["return_mean"] == pytest.approx(np.mean([episode["rewards"].sum() for episode in episodes]))


def test_single_instance_environment_is_rejected_with_advice_that_works(tmp_path, point_demos, monkeypatch):
    monkeypatch.setattr(SingleInstanceEnv, "is_open", False)
    assert "--n-envs 1" in assert_rejected(run_minimal, "gaifo", tmp_path, point_demos, SINGLE_INSTANCE)
    SingleInstanceEnv.is_open = False  # As in a new process
    assert run_minimal("gaifo", tmp_path, point_demos, SINGLE_INSTANCE, n_envs=1)["steps"] == 16


def test_shared_simulator_state_does_not_falsify_the_return(tmp_path, point_demos):
    result = run_minimal("gaifo", tmp_path, point_demos, "toy_envs:SharedState-v0", eval_episodes=3)
    episodes = record_episodes(POINT, 3, load_policy(tmp_path), seed=0)
    assert result["return_mean"] == pytest.approx(np.mean([episode["rewards"].sum() for episode in episodes]))


@pytest.mark.parametrize("script", ["bco", "gaifo", "ppo_expert"])
def test_every_environment_is_closed(script, tmp_path, reach_demos):
    CountingEnv.call_counts.clear()
    run_minimal(script, tmp_path, reach_demos, "toy_envs:Counting-v0", n_evals=2, eval_episodes=1)
    assert CountingEnv.call_counts["init"] == CountingEnv.call_counts["close"] > 0


def test_bc_without_evaluation_never_steps_the_environment(tmp_path, reach_demos):
    CountingEnv.call_counts.clear()
    run_minimal("bc", tmp_path, reach_demos, "toy_envs:Counting-v0", eval_episodes=0, n_evals=4)
    assert CountingEnv.call_counts["init"] > 0
    assert CountingEnv.call_counts["step"] == 0


@pytest.mark.parametrize("name", ["VaryingInfo", "ReusedArray"])
def test_varying_info_and_reused_arrays_do_not_change_training(name, tmp_path, point_demos):
    run_minimal("gaifo", tmp_path / name, point_demos, f"toy_envs:{name}-v0")
    run_minimal("gaifo", tmp_path / "point", point_demos, POINT)
    assert torch.equal(load_weights(tmp_path / name), load_weights(tmp_path / "point"))


def test_global_generator_gives_each_seed_its_own_initial_state(tmp_path, point_demos):
    env_id = "toy_envs:GlobalRng-v0"
    result = run_minimal("bc", tmp_path, point_demos, env_id, eval_episodes=3)
    returns = []
    for seed in range(3):
        np.random.seed(seed)
        returns.append(record_episodes(env_id, 1, load_policy(tmp_path))[0]["rewards"].sum())
    assert result["return_mean"] == pytest.approx(np.mean(returns))


@pytest.mark.parametrize("script", ALGORITHMS)
def test_observation_units_do_not_change_the_policy(script, tmp_path):
    actions = []
    for name in ("Point", "LargeOffset", "SmallScale"):
        env_id = f"toy_envs:{name}-v0"
        run_minimal(script, tmp_path / name, record_demo_file(tmp_path / "demos.pkl", env_id, 3), env_id)
        actions.append(record_episodes(env_id, 1, load_policy(tmp_path / name), max_episode_steps=3)[0]["actions"])
    np.testing.assert_allclose(actions[1:], [actions[0]] * 2, atol=2e-3)


@pytest.mark.parametrize(
    "argv",
    [
        ["--env-kwargs", "speed=0.5", "initial_range=0"],
        ["--env-kwargs", "speed=0.5", "--env-kwargs", "initial_range=0"],
    ],
    ids=["one flag", "repeated flag"],
)
def test_all_env_kwargs_are_applied_and_saved(argv, tmp_path, point_demos, recorded_episodes):
    flags = get_minimal_flags("bc", point_demos, RECORDED_POINT) | {"eval_episodes": 1}
    call_main("bc", *argv, *to_argv(**flags, run_dir=tmp_path, cuda=False))
    episode = recorded_episodes[-1]
    np.testing.assert_allclose(episode["observations"][:2], [[0, 0], 0.5 * episode["actions"][0]])
    assert list(torch.load(tmp_path / "policy.pt", weights_only=True)["env_kwargs"]) == ["speed=0.5", "initial_range=0"]


@pytest.mark.parametrize(("script", "eval_episodes"), [("bc", 1), ("gaifo", 0), ("ppo_expert", 0)])
def test_old_reset_api_is_rejected_before_training(script, eval_episodes, tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", "CartPole-v1", 2, lambda _: 0)
    message = assert_rejected(
        run_minimal, script, tmp_path / "run", demos, "toy_envs:OldReset-v0", eval_episodes=eval_episodes
    )
    assert "reset" in message.replace("OldReset", "")
    assert not (tmp_path / "run").exists()


def balance_pole(obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


@pytest.mark.parametrize(
    ("env_id", "expert"), [(REACH, None), ("CartPole-v1", balance_pole), ("toy_envs:Goal-v0", None)]
)
def test_bc_trains_without_an_environment(env_id, expert, tmp_path, monkeypatch):
    episodes = record_episodes(env_id, 10, expert)
    demos = save_pickle(tmp_path / "demos.pkl", episodes)
    with monkeypatch.context() as patch:
        patch.setattr(gym, "make", pytest.fail)
        result = run_script("bc", tmp_path / "run", env_id="none", demos=demos, total_steps=30_000, hidden=32)
    assert result["return_mean"] is None
    returns = [episode["rewards"].sum() for episode in record_episodes(env_id, 2, load_policy(tmp_path / "run"))]
    assert returns == pytest.approx([episode["rewards"].sum() for episode in episodes[:2]], abs=1)
