"""The benchmarks report what a run did. No test depends on the machine's speed."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_rejected, call_main, to_argv
from demonstrations import record_demo_file
from mujoco.batch import Batch
from toy_envs import REACH, ReachEnv
from training_runs import get_tiny_flags, read_scalars, run_tiny

import gaifo
from benchmarks import record_experts, run_script, stopwatch, time_scripts, time_tools


def parse_tables(output):
    """The only row of each Markdown table, as a dict."""
    lines = [[cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.startswith("| ")]
    return [dict(zip(header, row, strict=True)) for header, row in zip(lines[::2], lines[1::2], strict=True)]


def test_both_tables_report_the_scripts_run(capsys):
    call_main("bench", "--scripts=bc", "--env-id=CartPole-v1", "--flags=--total-steps 10240", "--goal=100")
    goal_row, rate_row = parse_tables(capsys.readouterr().out)
    assert (rate_row["Program"], rate_row["Steps"]) == ("bc.py", "10,240")
    assert 100 < float(rate_row["Return"]) <= 500
    assert 0 < float(rate_row["Start-up"]) < float(rate_row["Seconds"])
    assert int(goal_row["Steps"].replace(",", "")) < 10_240 and float(goal_row["Return"]) >= 100
    assert 0 < float(goal_row["Start-up"]) <= float(goal_row["Seconds to goal"])


@pytest.fixture
def time_gaifo(reach_demos, monkeypatch):
    """A function that runs the benchmark's driver in this process. What the driver replaces is then restored."""
    for owner, name in [(gaifo, "Run"), (gaifo, "evaluate_policy"), (sys, "argv")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(run_dir, goal):
        flags = get_tiny_flags("gaifo", reach_demos) | {"run_dir": run_dir, "n_evals": 4, "threads": 1, "cuda": False}
        return run_script.run_script("gaifo", to_argv(**flags), goal, cpu_time=False)

    return run


def test_the_clock_counts_training_steps_and_no_evaluation(time_gaifo, tmp_path, monkeypatch):
    env_steps, step_env = [], ReachEnv.step
    monkeypatch.setattr(ReachEnv, "step", lambda env, action: env_steps.append(1) or step_env(env, action))
    monkeypatch.setattr(time, "time", lambda: float(len(env_steps)))  # Each environment step takes one second.
    watch = time_gaifo(tmp_path, goal=None)
    assert len(env_steps) > 256 + 4 * 5 * 20
    assert [(step, clock - watch.training_start) for step, clock, _ in watch.curve] == [
        (n, n) for n in (64, 128, 192, 256)
    ]
    logged = read_scalars(tmp_path)["eval/episodic_return"]
    assert {step: value for step, _, value in watch.curve} == pytest.approx(logged)


def test_physics_time_counts_the_batched_steps_of_training_only(time_gaifo, tmp_path, monkeypatch):
    calls, step_batch = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *args, **kwargs: calls.append(1) or step_batch(*args, **kwargs))
    monkeypatch.setattr(time, "time", lambda: float(len(calls)))  # Each batched step takes one second.
    flags = {"env_id": "Hopper-v4", "n_envs": 4, "n_steps": 16, "total_steps": 128, "eval_episodes": 1, "cuda": False}
    watch = run_script.run_script("gaifo", to_argv(run_dir=tmp_path, **flags), None, cpu_time=False)
    assert watch.physics_seconds == 128 / 4
    assert watch.paused_seconds == len(calls) - 128 / 4 > 0


def test_training_stops_at_the_first_evaluation_that_reaches_the_goal(time_gaifo, tmp_path):
    assert [step for step, _, _ in time_gaifo(tmp_path, goal=-1000).curve] == [64]
    assert not (tmp_path / "result.json").exists()


def test_a_missed_goal_is_reported_as_a_lower_bound():
    timing = time_scripts.Timing(1.0, [(100, 2.0, 5.0), (400, 5.0, 9.0)], 4, None, {})
    reached, missed = (time_scripts.format_goal_cells(timing, goal) for goal in (9, 10))
    assert (reached["Seconds to goal"], reached["Resolution"], reached["Steps/s"]) == ("5.0", "3.00", "100")
    assert missed["Seconds to goal"] == "over 5.0"


def test_sac_updates_are_counted_from_learning_starts(tmp_path):
    result = run_tiny("sac_expert", tmp_path, None, learning_starts=100, hidden=4, eval_episodes=0)
    timing = time_scripts.Timing(0, [], 4, None, result)
    assert time_scripts.count_sac_updates(timing) == 6  # Two updates after each of the steps 128, 192 and 256.


def test_peak_memory_excludes_the_benchmarks_own():
    usage = stopwatch.measure_process([sys.executable, "-c", "data = b'x' * 50_000_000"], threads=1)
    assert 45 < usage.peak_megabytes < 100


def test_there_is_no_bare_rate_without_mujoco_batch(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert np.isnan(time_scripts.measure_bare_rate(time_scripts.Task("HalfCheetah-v5"), 1, cpu_time=False))


def test_the_peers_get_the_episodes_that_the_scripts_sample(tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", REACH, 5)
    time_scripts.write_episodes(
        time_scripts.sample_episodes(time_scripts.Args(demos=demos, n_traj=2, seed=3)), tmp_path
    )
    written = np.concatenate([np.load(path)["observations"][:-1] for path in sorted(tmp_path.glob("*.npz"))])
    args = gaifo.Args(env_id=REACH, demos=demos, n_traj=2, seed=3)
    expert, _ = gaifo.load_demos(args, gaifo.Task(REACH), torch.device("cpu"), columns={"next_obs"})
    np.testing.assert_array_equal(written, expert.obs)


@pytest.mark.parametrize(
    "flags",
    [["--env-id", "Missing-v0"], ["--peer-python", "missing/python"], ["--scripts", "dqn"], ["--threads", "0"]],
)
def test_invalid_flags_are_rejected(flags):
    assert flags[1] in assert_rejected(call_main, "bench", *flags)


def test_every_timed_tool_runs_on_the_recording(tmp_path):
    def run_in_process(program, *flags):
        if "--help" not in flags:
            call_main(Path(program).stem, *flags)
        return ""

    time_tools.measure_tools(time_tools.Size("Pendulum-v1", 3, 2), tmp_path, run_in_process)
    for name in ("lists.pkl", "flat.npz", "table.csv"):
        episodes = pickle.loads((tmp_path / f"{name}.out").read_bytes())["episodes"]
        assert len(episodes) == 3 and all(len(episode["actions"]) in (199, 200) for episode in episodes)
    assert json.loads((tmp_path / "run/result.json").read_bytes())["steps"] == 2048
    assert (tmp_path / "policy.onnx").exists()
    assert "GAIL,3,2," in (tmp_path / "figures/results.csv").read_text()


def test_an_expert_is_recorded_from_its_weights_without_executing_its_file(tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    rng = np.random.default_rng(0)
    hidden, output = ({"W": rng.normal(size=shape), "b": rng.normal(size=(1, shape[1]))} for shape in [(11, 4), (4, 2)])
    network = {
        "obsnorm": {"Standardizer": {"mean_1_D": np.ones((1, 11)), "meansq_1_D": np.full((1, 11), 5.0)}},
        "hidden": {"FeedforwardNet": {"layer_0": {"AffineLayer": hidden}}},
        "out": {"AffineLayer": output},
    }
    path = tmp_path / "hw1/experts/Reacher-v2.pkl"
    path.parent.mkdir(parents=True)
    path.write_bytes(pickle.dumps({"GaussianPolicy": network, "extra": DirectoryMaker()}, protocol=2))
    record_experts.record_experts(homework=tmp_path, out=tmp_path, only=("suite/Reacher-v4",), episodes=1)
    (episode,) = pickle.loads((tmp_path / "suite/Reacher-v4.pkl").read_bytes())["episodes"]
    features = np.tanh((episode["observations"][:-1] - 1) / 2 @ hidden["W"] + hidden["b"])
    np.testing.assert_allclose(episode["actions"], (features @ output["W"] + output["b"]).clip(-1, 1), atol=1e-4)
    np.testing.assert_allclose(episode["observations"][0], gym.make("Reacher-v4").reset(seed=5000)[0], atol=1e-6)
    assert not (tmp_path / "created").exists()
