"""Interrupted and failed runs keep their last checkpoint, and resume from it."""

import errno
import importlib
import math
import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch
from commands import assert_rejected
from project_paths import SCRIPTS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import DivergingEnv, FailingEnv
from training_runs import (
    call_before_each_iteration,
    get_episodic_flags,
    get_minimal_flags,
    load_weights,
    read_files,
    run_minimal,
    run_script,
    run_until_interrupted,
    seed_iteration,
)

import bc
import gaifo

FAILING = "toy_envs:Failing-v0"


def assert_resuming_changes_nothing(script, directory, flags):
    """State that is missing from the checkpoint would change the final weights."""
    with call_before_each_iteration(script, seed_iteration):
        run_script(script, directory / "uninterrupted", **flags)
        run_until_interrupted(script, directory / "resumed", 2, **flags)
        interrupted_weights = load_weights(directory / "resumed")
        run_script(script, directory / "resumed", **flags)
    assert torch.equal(load_weights(directory / "resumed"), load_weights(directory / "uninterrupted"))
    assert not torch.equal(load_weights(directory / "resumed"), interrupted_weights)
    assert not (directory / "resumed" / "checkpoint.pt").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_resumed_run_matches_an_uninterrupted_run(script, tmp_path, reach_demos, capsys):
    flags = get_episodic_flags(script, reach_demos, iteration_count=4) | {"bc_steps": 2 if script == "gail" else None}
    assert_resuming_changes_nothing(script, tmp_path, flags)
    assert "from step 40" in capsys.readouterr().out


def test_resumed_run_does_not_repeat_training_episodes(tmp_path, point_demos, recorded_episodes):
    flags = get_minimal_flags("gaifo", point_demos, "toy_envs:RecordedPoint-v0")
    run_until_interrupted("gaifo", tmp_path, 1, **flags)
    run_script("gaifo", tmp_path, **flags)
    seeds = [episode["seed"] for episode in recorded_episodes if len(episode["actions"]) == 4]
    assert len(seeds) == len(set(seeds)) == 4


def test_killed_run_resumes_and_logs_each_step_once(tmp_path, reach_demos):
    def kill_after_checkpoint(run, index):
        bc.CHECKPOINT_INTERVAL = -1 if index == 0 else math.inf  # Two iterations are logged after the checkpoint.
        if index == 3:
            run.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    flags = {"total_steps": 80, "n_evals": 5, "eval_episodes": 1}
    with call_before_each_iteration("bc", kill_after_checkpoint):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=run_minimal, args=("bc", tmp_path, reach_demos), kwargs=flags)
        process.start()
        process.join()
    assert process.exitcode == -signal.SIGKILL
    (event_file,) = tmp_path.glob("events.*")
    event_file.rename(tmp_path / "events.out.tfevents.0")  # Names sort by the second of creation, which can be equal.
    run_minimal("bc", tmp_path, reach_demos, **flags)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("eval/episodic_return")
    assert [event.step for event in events] == [16, 32, 48, 64, 80]


def test_ignored_sighup_stays_ignored(tmp_path, reach_demos):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As nohup does
    try:
        with call_before_each_iteration("bc", lambda run, index: signal.raise_signal(signal.SIGHUP)):
            assert run_minimal("bc", tmp_path, reach_demos)["steps"] == 32
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.parametrize("script", ["bc", "airl", "ppo_expert"])
def test_failed_final_evaluation_loses_no_training(script, tmp_path, reach_demos, monkeypatch):
    monkeypatch.setattr(FailingEnv, "fails_evaluation", True)
    with pytest.raises(ConnectionError):
        run_minimal(script, tmp_path, reach_demos, FAILING, eval_episodes=1)
    trained_weights = load_weights(tmp_path)
    monkeypatch.setattr(FailingEnv, "fails_evaluation", False)
    with call_before_each_iteration(script, lambda run, index: pytest.fail("training was repeated")):
        assert run_minimal(script, tmp_path, reach_demos, FAILING, eval_episodes=1)["return_mean"] < 0
    assert torch.equal(load_weights(tmp_path), trained_weights)


def test_non_finite_observation_stops_the_run_and_keeps_the_checkpoint(tmp_path, reach_demos, monkeypatch):
    def start_diverging(run, index):
        if index == 1:
            monkeypatch.setattr(DivergingEnv, "steps_until_failure", 0)

    monkeypatch.setattr(gaifo, "CHECKPOINT_INTERVAL", -1)
    with call_before_each_iteration("gaifo", start_diverging):
        assert "not finite" in assert_rejected(run_minimal, "gaifo", tmp_path, reach_demos, "toy_envs:Diverging-v0")
    monkeypatch.undo()
    assert run_minimal("gaifo", tmp_path, reach_demos, "toy_envs:Diverging-v0")["steps"] == 16


@pytest.mark.parametrize(("script", "flag"), [("bc", "lr"), ("gaifo", "discriminator_lr"), ("sqil", "lr")])
def test_diverged_training_is_an_error_and_saves_no_nan(script, flag, tmp_path, reach_demos, monkeypatch):
    monkeypatch.setattr(importlib.import_module(script), "CHECKPOINT_INTERVAL", -1)
    flags = {flag: 1e17, "total_steps": 64}
    assert "not finite" in assert_rejected(run_minimal, script, tmp_path, reach_demos, **flags)
    assert not (tmp_path / "result.json").exists()
    assert not (tmp_path / "policy.pt").exists() or load_weights(tmp_path).isfinite().all()


def test_full_disk_leaves_the_earlier_files_intact(tmp_path, reach_demos, monkeypatch):
    flags = get_minimal_flags("bc", reach_demos)
    run_until_interrupted("bc", tmp_path, 1, **flags)
    files = read_files(tmp_path)
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "No space left" in assert_rejected(run_script, "bc", tmp_path, **flags)
    assert files.items() <= read_files(tmp_path).items()
    assert not list(tmp_path.glob("*.tmp"))
    assert run_script("bc", tmp_path, **flags)["steps"] == 32


def test_full_disk_during_logging_gives_a_message(tmp_path, reach_demos):
    with mock.patch.object(bc.SummaryWriter, "add_scalar", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "No space left" in assert_rejected(run_minimal, "bc", tmp_path, reach_demos)


@pytest.mark.parametrize(("name", "size"), [("checkpoint.pt", 0), ("checkpoint.pt", 100), ("args.json", 100)])
def test_truncated_file_is_named_and_nothing_is_changed(name, size, tmp_path, reach_demos):
    flags = get_minimal_flags("bc", reach_demos)
    run_until_interrupted("bc", tmp_path, 1, **flags)
    os.truncate(tmp_path / name, size)
    files = read_files(tmp_path)
    assert name in assert_rejected(run_script, "bc", tmp_path, **flags)
    assert read_files(tmp_path) == files


def test_unfinished_run_rejects_other_flags(tmp_path, reach_demos):
    run_until_interrupted("bc", tmp_path, 1, **get_minimal_flags("bc", reach_demos), lr=0.25)
    assert "lr was 0.25" in assert_rejected(run_minimal, "bc", tmp_path, reach_demos)


def test_checkpoint_holds_only_the_used_rows_of_the_replay_buffer(tmp_path, reach_demos):
    flags = get_minimal_flags("sqil", reach_demos) | {"total_steps": 400_000, "buffer_size": 400_000}
    run_until_interrupted("sqil", tmp_path, 1, **flags)
    assert (tmp_path / "checkpoint.pt").stat().st_size < 200_000
