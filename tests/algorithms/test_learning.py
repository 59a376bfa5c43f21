"""Each script learns its small environments, with Box and with discrete actions."""

import numpy as np
import pytest
from demonstrations import record_demo_file, record_episodes
from play import load_policy
from project_paths import SCRIPTS
from toy_envs import REACH
from training_runs import measure_learning, run_minimal, run_script

# A linear cost is refitted exactly in each iteration, so the policy oscillates unless its steps are small.
SMALL_STEPS = {"total_steps": 19_200, "hold": 0, "max_kl": 0.02}


@pytest.mark.parametrize("script", SCRIPTS)
def test_box_actions_are_learned(script, tmp_path):
    assert measure_learning(script, tmp_path, REACH) > 0.9


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "sac_expert"])
def test_multi_discrete_actions_are_learned(script, tmp_path):
    assert measure_learning(script, tmp_path, "toy_envs:MultiDiscrete-v0") > 0.9


@pytest.mark.parametrize(
    ("script", "env_id"),
    [("bc", "toy_envs:DictCorridor-v0"), ("sqil", "toy_envs:Corridor-v0"), ("bco", "toy_envs:MultiBinary-v0")],
)
def test_other_spaces_are_learned(script, env_id, tmp_path):
    assert measure_learning(script, tmp_path, env_id) > 0.9


@pytest.mark.parametrize(
    ("script", "flags", "minimum_score"),
    [
        ("sqil", {"loss": "paper"}, 0.9),
        ("gaifo", {"reward": "paper"}, 0.9),
        ("gail", {"cost": "linear"} | SMALL_STEPS, 0.75),
        ("gail", {"cost": "convex"} | SMALL_STEPS, 0.75),
    ],
    ids=["squared Bellman error", "Jensen-Shannon reward", "linear cost", "convex cost"],
)
def test_objectives_of_the_papers_are_learned(script, flags, minimum_score, tmp_path):
    assert measure_learning(script, tmp_path, REACH, **flags) > minimum_score


@pytest.mark.parametrize("script", ["gail", "airl"])
def test_bc_steps_clone_the_expert_before_the_first_rollout(script, tmp_path):
    assert measure_learning(script, tmp_path, REACH, bc_steps=100, total_steps=320, max_kl=0) > 0.9


def test_bco_zero_runs_one_iteration(tmp_path, reach_demos):
    assert run_minimal("bco", tmp_path, reach_demos, alpha=0, pre_steps=8, total_steps=100)["steps"] == 8


def test_bc_fits_the_approach_to_a_set_point(tmp_path):
    env_id = "toy_envs:SetPoint-v0"
    demos = record_demo_file(tmp_path / "demos.pkl", env_id)
    run_script("bc", tmp_path / "run", env_id=env_id, demos=demos, eval_episodes=0)
    expert_cost, cost = (
        -np.mean([episode["rewards"].sum() for episode in record_episodes(env_id, 3, policy, seed=0)])
        for policy in (None, load_policy(tmp_path / "run"))
    )
    assert cost < 2 * expert_cost


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
def test_bundled_demos_teach_their_environment(env_id, tmp_path):
    result = run_script("bc", tmp_path, env_id=env_id, n_traj=10, total_steps=50_000, hidden=64, eval_episodes=5)
    assert result["percent_of_expert"] > 85
