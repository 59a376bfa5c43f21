"""--init-policy starts from a saved policy, or names the mismatch."""

import pytest
from commands import assert_rejected
from demonstrations import record_demo_file
from edited_scripts import import_edited_script
from project_paths import ALGORITHMS
from toy_envs import CORRIDOR, POINT, REACH
from training_runs import get_minimal_flags, run_minimal, run_script

STEP_SIZE_FLAGS = dict.fromkeys(ALGORITHMS, "lr") | dict.fromkeys(["gail", "gaifo", "airl"], "max_kl")


@pytest.mark.parametrize(
    ("script", "env_id"), [*[(script, REACH) for script in ALGORITHMS], ("sqil", "toy_envs:MultiDiscrete-v0")]
)
def test_run_with_zero_step_size_acts_as_its_source(script, env_id, tmp_path):
    source_script = "sac_expert" if (script, env_id) == ("sqil", REACH) else "bco"
    source_demos = record_demo_file(tmp_path / "source.pkl", env_id, 3)
    source = run_minimal(source_script, tmp_path / "source", source_demos, env_id, hidden=24, seed=5, eval_episodes=1)
    flags = {"init_policy": tmp_path / "source", STEP_SIZE_FLAGS[script]: 0, "eval_episodes": 1}
    result = run_minimal(
        script, tmp_path / "run", record_demo_file(tmp_path / "demos.pkl", env_id, 2, seed=9), env_id, **flags
    )
    assert result["return_mean"] == pytest.approx(source["return_mean"])
    assert result["started_from"] == source_script


def test_fine_tuning_on_narrow_demos_keeps_the_source_action_range(tmp_path):
    env_id = "toy_envs:WideBounds-v0"
    source = run_minimal(
        "bc", tmp_path / "source", record_demo_file(tmp_path / "wide.pkl", env_id), env_id, eval_episodes=1
    )
    narrow_demos = record_demo_file(tmp_path / "narrow.pkl", env_id, 3, lambda obs: -0.1 * obs)
    result = run_minimal(
        "bc", tmp_path / "run", narrow_demos, env_id, init_policy=tmp_path / "source/policy.pt", lr=0, eval_episodes=1
    )
    assert result["return_mean"] == pytest.approx(source["return_mean"])


def test_fine_tuning_on_wide_demos_escapes_a_narrow_source(tmp_path, point_demos):
    narrow_demos = record_demo_file(tmp_path / "narrow.pkl", POINT, initial_range=0.05)
    run_minimal("bc", tmp_path / "source", narrow_demos, POINT, env_kwargs=["initial_range=0.05"], total_steps=2000)
    flags = {"init_policy": tmp_path / "source", "total_steps": 20_000, "batch_size": 128, "eval_episodes": 20}
    assert run_minimal("bc", tmp_path / "run", point_demos, POINT, **flags)["percent_of_expert"] > 95


def test_source_whose_forward_uses_a_numpy_scalar_is_read(tmp_path, reach_demos):
    edit = ("return self.net(self.normalise(obs))", "return self.net(self.normalise(obs)) / np.sqrt(2)")
    script = import_edited_script("bc", tmp_path, edit).__name__
    flags = get_minimal_flags("bc", reach_demos) | {"eval_episodes": 1}
    source = run_script(script, tmp_path / "source", **flags)
    result = run_script(script, tmp_path / "run", **flags, init_policy=tmp_path / "source", lr=0)
    assert result["return_mean"] == pytest.approx(source["return_mean"])


def test_retrained_source_is_another_configuration(tmp_path, reach_demos):
    for seed in (1, 2):
        run_minimal("bc", tmp_path / str(seed), reach_demos, seed=seed)
    run_minimal("bc", tmp_path / "run", reach_demos, init_policy=tmp_path / "1")
    (tmp_path / "2" / "policy.pt").replace(tmp_path / "1" / "policy.pt")
    assert "init_policy" in assert_rejected(
        run_minimal, "bc", tmp_path / "run", reach_demos, init_policy=tmp_path / "1"
    )


def test_incompatible_sources_are_rejected(tmp_path, reach_demos):
    run_minimal("bc", tmp_path / "discrete", record_demo_file(tmp_path / "cells.pkl", CORRIDOR, 2), CORRIDOR)
    run_minimal("ppo_expert", tmp_path / "other_sizes", None, "Pendulum-v1", n_traj=1)
    run_minimal("sqil", tmp_path / "squashed", reach_demos)
    same_sizes = "toy_envs:MultiBinary-v0"
    run_minimal("bc", tmp_path / "binary", record_demo_file(tmp_path / "binary.pkl", same_sizes, 2), same_sizes)
    tanh_script = import_edited_script("bc", tmp_path, ("nn.ReLU()", "nn.Tanh()")).__name__
    run_script(tanh_script, tmp_path / "tanh", **get_minimal_flags("bc", reach_demos))
    for source in ("discrete", "other_sizes", "squashed", "binary", "tanh", "missing"):
        message = assert_rejected(run_minimal, "gail", tmp_path / "run", reach_demos, init_policy=tmp_path / source)
        assert str(tmp_path / source) in message
    assert not (tmp_path / "run").exists()
