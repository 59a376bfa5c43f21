"""Slow environments are stepped in worker processes, with the same result and without leaving any behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from commands import SUBPROCESS_ENV, assert_rejected, to_argv
from project_paths import ROOT
from toy_envs import FailingEnv
from training_runs import call_before_each_iteration, get_minimal_flags, load_weights, run_minimal

SLOW = "toy_envs:Slow-v0"
FLAGS = {"n_envs": 5, "n_steps": 12, "total_steps": 120, "threads": 2}


@pytest.fixture
def start_method(request):
    multiprocessing.set_forkserver_preload(["torch.utils.tensorboard"])  # Imported once, instead of by every worker.
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(getattr(request, "param", "fork"), force=True)
    yield
    multiprocessing.set_start_method(previous_method, force=True)


@pytest.fixture
def pid_directory(tmp_path):
    (tmp_path / "pids").mkdir()
    return tmp_path / "pids"


def get_worker_pids(pid_directory, parent_pid):
    return {int(name) for name in os.listdir(pid_directory)} - {parent_pid}


def start_command(flags, start_method):
    """Run gaifo.py as `__main__` in a new process group."""
    program = f"import multiprocessing, runpy; multiprocessing.set_start_method({start_method!r})"
    program += f"; runpy.run_path({str(ROOT / 'gaifo.py')!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, *to_argv(**flags, cuda=False)]
    return subprocess.Popen(command, env=SUBPROCESS_ENV, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"], indirect=True)
def test_workers_do_not_change_the_weights(start_method, tmp_path, reach_demos, pid_directory):
    flags = FLAGS | {"expert_reset_fraction": 0.4}
    run_minimal(
        "gaifo", tmp_path / "workers", reach_demos, SLOW, env_kwargs=[f"pid_directory={pid_directory}"], **flags
    )
    run_minimal("gaifo", tmp_path / "serial", reach_demos, **flags | {"threads": 1})
    assert len(get_worker_pids(pid_directory, os.getpid())) == 2
    assert not multiprocessing.active_children()
    assert torch.equal(load_weights(tmp_path / "workers"), load_weights(tmp_path / "serial"))


def test_spawned_workers_of_the_command_run_and_stop_on_ctrl_c(tmp_path, reach_demos, pid_directory):
    flags = get_minimal_flags("gaifo", reach_demos, SLOW) | FLAGS | {"total_steps": 10**7, "expert_reset_fraction": 0.4}
    flags |= {"env_kwargs": [f"pid_directory={pid_directory}"], "run_dir": tmp_path / "run"}
    with start_command(flags, "spawn") as process:
        while len(get_worker_pids(pid_directory, process.pid)) < 2 and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr) == (130, "")
    for pid in get_worker_pids(pid_directory, process.pid):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize("flags", [{"threads": 1}, {"n_envs": 1, "total_steps": 24}])
def test_one_thread_or_one_environment_uses_no_workers(flags, tmp_path, reach_demos, pid_directory):
    env_kwargs = [f"pid_directory={pid_directory}"]
    run_minimal("gaifo", tmp_path / "run", reach_demos, SLOW, env_kwargs=env_kwargs, **FLAGS | flags)
    assert os.listdir(pid_directory) == [str(os.getpid())]


@pytest.mark.parametrize("worker_index", [0, 1])
def test_killed_worker_gives_a_message(worker_index, start_method, tmp_path, reach_demos, pid_directory):
    def kill_worker(run, index):
        if index == 1:
            sorted(multiprocessing.active_children(), key=lambda worker: worker.pid)[worker_index].kill()

    flags = FLAGS | {"env_kwargs": [f"pid_directory={pid_directory}"]}
    with call_before_each_iteration("gaifo", kill_worker):
        message = assert_rejected(run_minimal, "gaifo", tmp_path / "run", reach_demos, SLOW, **flags)
    assert "worker" in message
    assert not multiprocessing.active_children()


def test_exception_in_a_worker_is_reported(start_method, tmp_path, reach_demos, pid_directory, monkeypatch):
    monkeypatch.setattr(FailingEnv, "steps_until_failure", 40)
    flags = FLAGS | {"env_kwargs": [f"pid_directory={pid_directory}"]}
    assert "disconnected" in assert_rejected(run_minimal, "gaifo", tmp_path / "run", reach_demos, SLOW, **flags)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("start_method", ["forkserver"], indirect=True)
def test_mujoco_divergence_in_a_worker_is_an_error(start_method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = assert_rejected(run_minimal, "ppo_expert", tmp_path / "run", None, "toy_envs:DivergingMujoco-v0", **FLAGS)
    assert "worker" in message
    assert "unstable" in message
    assert not (tmp_path / "run" / "demos.pkl").exists()
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()
