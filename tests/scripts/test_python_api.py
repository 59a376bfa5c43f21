"""Importing a script, and the requirements of its command."""

import concurrent.futures
import importlib
import io
import json
import signal
import sys
import warnings

import pytest
import torch
from commands import call_main
from demonstrations import record_demo_file
from project_paths import SCRIPTS
from toy_envs import CORRIDOR, REACH
from training_runs import get_minimal_flags, load_weights, run_script


def get_global_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return [*sys.path], [*warnings.filters], handlers, torch.get_num_threads()


@pytest.mark.parametrize("script", SCRIPTS)
def test_train_matches_the_command_and_changes_no_global_state(script, tmp_path):
    env_id = REACH if script == "sac_expert" else CORRIDOR  # Discrete actions have their own defaults.
    flags = get_minimal_flags(script, str(record_demo_file(tmp_path / "demos.pkl", env_id, 3)), env_id)
    command_result = run_script(script, tmp_path / "command", **flags, threads=2)
    module = importlib.import_module(script)
    args = module.Args(**flags, run_dir=str(tmp_path / "python"), cuda=False, threads=2, n_evals=1)
    torch.set_num_threads(3)
    global_state = get_global_state()
    result = module.train(args)
    assert get_global_state() == global_state
    assert result == json.loads((tmp_path / "python" / "result.json").read_text())
    assert result["args"] == command_result["args"] | {"run_dir": args.run_dir}
    assert torch.equal(load_weights(tmp_path / "python"), load_weights(tmp_path / "command"))
    with pytest.raises(module.Refusal):
        module.train(module.Args(env_id="Nonexistent-v0"))


def test_train_works_in_a_thread_and_returns_a_finished_result(tmp_path, reach_demos):
    from bc import Args, train

    args = Args(**get_minimal_flags("bc", reach_demos), run_dir=tmp_path, cuda=False)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(train, args).result()
    assert result["steps"] == 32
    assert train(args) == result


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_prints_on_a_cp1252_console(script, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    with pytest.raises(SystemExit, match="0"):
        call_main(script, "--help")
    assert b"--total-steps" in console.buffer.getvalue()
