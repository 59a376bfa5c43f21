"""What a run writes, and which commands and directories it rejects."""

import errno
import fcntl
import importlib
import json
import os
import resource
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from commands import SUBPROCESS_ENV, assert_rejected, to_argv
from demonstrations import record_demo_file
from project_paths import ALGORITHMS, ROOT, SCRIPTS
from toy_envs import REACH
from training_runs import (
    MINIMAL_FLAGS,
    call_before_each_iteration,
    get_minimal_flags,
    load_weights,
    read_files,
    read_scalars,
    run_minimal,
    run_tiny,
)

TRPO_DIAGNOSTICS = ["entropy", "explained_variance", "step_fraction", "expert_accuracy", "agent_accuracy"]
DIAGNOSTICS = dict.fromkeys(["gail", "gaifo", "airl"], TRPO_DIAGNOSTICS) | {"sqil": ["entropy"]}


def test_renamed_copy_runs_in_an_empty_directory_without_mujoco(tmp_path, reach_demos):
    directory = tmp_path / "carpeta de imitación"
    directory.mkdir()
    shutil.copy(ROOT / "gaifo.py", directory / "variant.py")
    (directory / "mujoco.py").write_text("raise ImportError")
    (directory / "local_envs.py").write_text("import toy_envs")
    flags = get_minimal_flags("gaifo", reach_demos, "local_envs:Reach-v0") | {"eval_episodes": 1, "cuda": False}
    command = [sys.executable, "variant.py", *to_argv(**flags)]
    output = subprocess.run(command, cwd=directory, env=SUBPROCESS_ENV, capture_output=True, text=True, check=True)
    (run_dir,) = (directory / "runs").iterdir()
    result = json.loads((run_dir / "result.json").read_text())
    assert run_dir.name.startswith("local_envs-Reach-v0__variant__n20__s1__")
    assert (result["algo"], result["exp_name"]) == ("gaifo", "variant")
    assert run_dir.name in output.stdout
    assert not output.stderr
    run_minimal("gaifo", tmp_path / "in_process", reach_demos)
    assert torch.equal(load_weights(run_dir), load_weights(tmp_path / "in_process"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_run_directory_has_the_documented_files_keys_and_tags(script, tmp_path, reach_demos):
    flags = {"eval_episodes": 1, "n_evals": 2, "exp_name": "trial", "env_kwargs": ["max_episode_steps=4"]}
    result = run_minimal(script, tmp_path, reach_demos, **flags)
    extra_files = {"airl": {"reward.pt"}, "sac_expert": {"demos.pkl"}, "ppo_expert": {"demos.pkl"}}.get(script, set())
    files = {name for name in os.listdir(tmp_path) if not name.startswith(("events.out.tfevents", "lock"))}
    assert files == {"args.json", "source.py", "policy.pt", "result.json"} | extra_files
    assert (tmp_path / "source.py").read_bytes() == (ROOT / f"{script}.py").read_bytes()

    keys = "format_version env_id n_traj seed eval_episodes return_mean return_std expert_return random_return"
    assert {*keys.split(), "percent_of_expert", "success_rate", "seconds", "code", "args"} <= set(result)
    total_steps = MINIMAL_FLAGS[script]["total_steps"]
    assert (result["algo"], result["exp_name"], result["steps"]) == (script, "trial", total_steps)

    scalars = read_scalars(tmp_path)
    assert list(scalars["eval/episodic_return"]) == list(scalars["charts/SPS"]) == [total_steps // 2, total_steps]
    assert any(tag.startswith("losses/") for tag in scalars)
    assert {f"diagnostics/{name}" for name in DIAGNOSTICS.get(script, [])} <= set(scalars)
    if script != "bc":
        assert set(scalars["charts/episodic_length"].values()) == {4}
        assert max(scalars["charts/episodic_return"].values()) < 0


def test_logged_entropy_matches_the_closed_form(tmp_path, reach_demos):
    run_minimal("gail", tmp_path, reach_demos, log_std=-2, max_kl=0)
    expected = 2 * torch.distributions.Normal(0, torch.tensor(-2.0).exp()).entropy().item()
    assert list(read_scalars(tmp_path)["diagnostics/entropy"].values()) == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("script", "steps_per_iteration"), [("bc", 16), ("bco", 8), ("gail", 8), ("sqil", 8), ("ppo_expert", 8)]
)
def test_total_steps_is_rounded_down_to_whole_iterations(script, steps_per_iteration, tmp_path, reach_demos):
    result = run_minimal(script, tmp_path, reach_demos, total_steps=3 * steps_per_iteration - 1)
    assert result["steps"] == 2 * steps_per_iteration


@pytest.mark.parametrize("script", ["gail", "airl", "sqil", "ppo_expert"])
def test_batch_of_one_gives_finite_weights(script, tmp_path, reach_demos):
    run_minimal(script, tmp_path, reach_demos, total_steps=2, n_envs=1, n_steps=1, batch_size=1)
    assert load_weights(tmp_path).isfinite().all()


def test_finished_run_is_kept_and_other_configurations_are_rejected(tmp_path, reach_demos):
    run_dir, demos = tmp_path / "run", shutil.copy(reach_demos, tmp_path / "demos.pkl")
    run_minimal("bc", run_dir, reach_demos, lr=0.25)
    files = read_files(run_dir)
    assert run_minimal("bc", run_dir, demos, lr=0.25, threads=2)["args"]["threads"] == 1
    assert "lr was 0.25, not 0.5" in assert_rejected(run_minimal, "bc", run_dir, demos, lr=0.5)
    assert "algo was bc" in assert_rejected(run_minimal, "gail", run_dir, demos)
    os.utime(record_demo_file(demos, REACH, seed=9), (0, 0))  # Other demonstrations, with an older date
    assert "demos_digest" in assert_rejected(run_minimal, "bc", run_dir, demos, lr=0.25)
    assert read_files(run_dir) == files


def test_directory_with_other_files_is_rejected(tmp_path, reach_demos):
    (tmp_path / "policy.pt").write_text("mine")
    assert "other files" in assert_rejected(run_minimal, "bc", tmp_path, reach_demos)
    assert read_files(tmp_path) == {"policy.pt": b"mine"}


def test_directory_of_a_running_job_is_rejected(tmp_path, reach_demos):
    messages = []

    def start_second_run(run, index):
        messages.append(assert_rejected(run_minimal, "bc", tmp_path, reach_demos))

    with call_before_each_iteration("bc", start_second_run):
        run_minimal("bc", tmp_path, reach_demos)
    assert "in use" in messages[0]


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_stale_lock_on_a_filesystem_without_flock_is_ignored(error_code, tmp_path, reach_demos, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(error_code, "no locks")))
    (tmp_path / "lock").write_text("1\nanother-host\n")
    assert run_minimal("bc", tmp_path, reach_demos)["steps"] == 32


def test_run_finishes_if_only_the_checkpoint_does_not_fit_on_the_disk(tmp_path, reach_demos, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        result = run_tiny("sqil", tmp_path, reach_demos, hidden=64, total_steps=64)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint.pt" in capsys.readouterr().err
    assert result["return_mean"] < 0
    assert load_weights(tmp_path).isfinite().all()
    assert not list(tmp_path.glob("*.tmp"))


INVALID_FLAGS = [
    ({"total_steps": 3}, "--total-steps"),
    ({"eval_episodes": -1}, "--eval-episodes"),
    ({"lr": float("nan")}, "--lr"),
    ({"seed": -1}, "--seed"),
    ({"n_traj": 0}, "--n-traj"),
    ({"hidden": 0}, "--hidden"),
    ({"max_action": 0}, "--max-action"),
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_invalid_flags_are_rejected_without_creating_the_directory(script, tmp_path, reach_demos):
    module = importlib.import_module(script)
    for flags, expected_word in INVALID_FLAGS:
        flags = get_minimal_flags(script, reach_demos) | {"run_dir": tmp_path / "run", "cuda": False} | flags
        assert expected_word in assert_rejected(lambda flags=flags: module.train(module.Args(**flags)))
    if script in ALGORITHMS:
        assert "sac_expert.py" in assert_rejected(run_minimal, script, tmp_path / "run", tmp_path / "missing.pkl")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "expected_words"),
    [
        ({"env_id": "Nonexistent-v0"}, ["--env-id", "Nonexistent"]),
        ({"env_id": "no_module:Env-v0"}, ["--env-id", "no_module"]),
        ({"env_id": "toy_envs:TupleAction-v0"}, ["Tuple(", "Box"]),
        ({"env_id": "toy_envs:Image-v0"}, ["21168", "wrapper"]),
        ({"env_id": "toy_envs:ActionGain-v0"}, ["--env-kwargs", "gain"]),
        ({"env_kwargs": ["speed"]}, ["--env-kwargs", "NAME=VALUE"]),
        ({"max_action": -0.3}, ["--max-action", "-0.3"]),
        ({"max_action": "nan"}, ["--max-action", "nan"]),
    ],
)
def test_invalid_environment_is_rejected_with_the_cause(flags, expected_words, tmp_path, reach_demos):
    message = assert_rejected(run_minimal, "bc", tmp_path / "run", reach_demos, **flags)
    assert all(word in message for word in expected_words), message
    assert not list(tmp_path.iterdir())
