"""Time bare MuJoCo, the eight scripts and their peers, one after another. Run it on an idle machine.

python tools/bench.py --threads 1 2 --peer-python /path/to/peers/bin/python
"""

from __future__ import annotations

import json
import math
import os
import shlex
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from shared_blocks import Refusal, Task, check_input, read_demo_file, wrap_errors

from benchmarks.stopwatch import ProcessUsage, measure_process

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ("gail", "gaifo", "airl", "bc", "bco", "sqil", "sac_expert", "ppo_expert")
PEERS = dict.fromkeys(["gail", "airl", "bc", "sqil"], "imitation")
PEERS |= dict.fromkeys(["sac_expert", "ppo_expert"], "Stable-Baselines3")
GOAL_NOTE = """For scripts and peers alike, seconds run from the launch of the process, so they include start-up,
and the clock stops during evaluation. The goal is reached by the first mean return, over the same 5 episodes, that is
at least as high. Resolution is the time since the evaluation before it."""
RATE_NOTE = """Seconds are wall time for the whole process. Rates cover training, without start-up and evaluation.
A SAC update is two critic steps and one policy step; its rate includes the time spent in the environments.
Bare mujoco.batch steps 128 simulations under uniform random controls, and never resets them.
In physics is the fraction of training spent in mujoco.batch, so it compares with bare MuJoCo on the run's own states.
Evaluation is its fraction of the whole process."""


@dataclass
class Args:
    """Print Markdown tables of the time to reach a return, and of training rates."""

    scripts: tuple[str, ...] = SCRIPTS  # scripts to time
    tables: tuple[Literal["goal", "rate"], ...] = ("goal", "rate")  # goal stops at the goal; rate runs to the end
    env_id: str = "HalfCheetah-v4"  # Gymnasium id; the PPO expert always runs CartPole-v1 to 500
    demos: Path | None = None  # demonstration file (default: the bundled one)
    n_traj: int = 20  # number of expert episodes, or all if the file has fewer
    total_steps: int | None = None  # replaces each script's default
    flags: str = ""  # further flags of every script, such as --flags="--max-kl 0.1 --hidden 128"
    goal: float = 5700  # target return of the imitation algorithms
    expert_goal: float = 6000  # target return of the SAC expert
    n_evals: int = 250  # evaluations per full run in the goal table
    threads: tuple[int, ...] = (1,)  # thread counts to time each script with
    start_method: Literal["fork", "spawn", "forkserver"] | None = None  # of worker processes (default: Python's)
    cuda: bool = False  # also time each script on CUDA, with the last thread count
    cpu_time: bool = False  # measure CPU time, which other processes disturb less; needs --threads 1
    seed: int = 1  # seed of every run
    peer_python: Path | None = None  # interpreter with imitation and Stable-Baselines3, which get one thread
    peer_seconds: float = 60  # timeout of each peer's training


class Timing(NamedTuple):
    """One run. Times are in seconds since launch, without evaluation."""

    startup: float
    curve: list[tuple[int, float, float]]  # (step, time, return)
    iteration_count: int
    usage: ProcessUsage
    result: dict  # A finished script's result.json
    evaluation_seconds: float = 0
    physics_seconds: float = 0

    @property
    def steps_per_second(self) -> float:
        step, seconds, _ = self.curve[-1]
        return step / (seconds - self.startup)


def measure_bare_rate(task: Task, threads: int, cpu_time: bool) -> float:
    """Steps per second of `mujoco.batch` alone. NaN if it is missing or the environment is not MuJoCo's."""
    try:
        from mujoco.batch import Batch
    except ImportError:  # It is new in MuJoCo 4.2.
        return math.nan
    with gym.make(task.env_id) as wrapped:
        env: Any = wrapped.unwrapped
    if not isinstance(getattr(env, "model", None), mujoco.MjModel):
        return math.nan
    batch = Batch(env.model, 128, threads)
    low, high = env.model.actuator_ctrlrange.T
    controls = np.random.default_rng(0).uniform(low, high, (1000, 128, env.model.nu))
    clock = time.process_time if cpu_time else time.perf_counter
    start, step_count = clock(), 0
    while step_count < len(controls) and clock() < start + 5:
        batch.ctrl[:] = controls[step_count]
        batch.step(nstep=env.frame_skip)
        step_count += 1
    return 128 * step_count / (clock() - start)


def get_env_and_goal(script: str, args: Args) -> tuple[str, float]:
    if script == "ppo_expert":
        return "CartPole-v1", 500
    return args.env_id, args.expert_goal if script == "sac_expert" else args.goal


def sample_episodes(args: Args) -> list[dict]:
    """The episodes that the scripts sample with this seed."""
    episodes = read_demo_file(args.demos or ROOT / "experts" / f"{args.env_id}.pkl")["episodes"]
    indices = np.random.default_rng(args.seed).permutation(len(episodes))
    return [episodes[index] for index in indices[: args.n_traj]]


def write_episodes(episodes: list[dict], directory: Path) -> None:
    """The peers' NumPy cannot read NumPy 2's pickles."""
    for index, episode in enumerate(episodes):
        with wrap_errors("The peers need observations and actions in every episode"):
            arrays = {key: episode[key] for key in ("observations", "actions", "terminated")}
        np.savez(directory / f"{index:06}.npz", **arrays)


def time_run(python: Any, runner: str, config: dict, directory: Path, threads: int) -> Timing:
    (directory / "config.json").write_text(json.dumps(config))
    usage = measure_process([python, ROOT / "benchmarks" / runner, directory], threads)
    timing = json.loads((directory / "timing.json").read_bytes())
    origin = 0 if config["cpu_time"] else usage.launch_time
    curve = [(step, clock - origin, value) for step, clock, value in timing["curve"]]
    result_path = directory / "run" / "result.json"
    result = json.loads(result_path.read_bytes()) if result_path.exists() else {}
    startup, totals = timing["training_start"] - origin, (timing["paused_seconds"], timing["physics_seconds"])
    return Timing(startup, curve, timing["iteration_count"], usage, result, *totals)


def time_script(script: str, threads: int, cuda: bool, stop_at_goal: bool, args: Args) -> Timing:
    env_id, goal = get_env_and_goal(script, args)
    options: dict = {"env-id": env_id, "seed": args.seed, "threads": threads, "total-steps": args.total_steps}
    if not script.endswith("expert"):
        options |= {"demos": args.demos, "n-traj": len(sample_episodes(args))}
    if stop_at_goal:
        options["n-evals"] = args.n_evals
    elif script.endswith("expert"):
        options["target-return"] = goal
    with tempfile.TemporaryDirectory() as directory:
        options["run-dir"] = Path(directory, "run")
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        flags += ["--cuda" if cuda else "--no-cuda", *shlex.split(args.flags)]
        config = {"script": script, "flags": flags, "goal": goal if stop_at_goal else None, "cpu_time": args.cpu_time}
        config["start_method"] = args.start_method
        return time_run(sys.executable, "run_script.py", config, Path(directory), threads)


def time_peer(script: str, args: Args) -> Timing:
    env_id, goal = get_env_and_goal(script, args)
    config = {"algo": script, "env_id": env_id, "seed": args.seed, "goal": goal}
    config |= {"timeout": args.peer_seconds, "cpu_time": args.cpu_time}
    with tempfile.TemporaryDirectory() as directory:
        if not script.endswith("expert"):
            write_episodes(sample_episodes(args), Path(directory))
        return time_run(args.peer_python, "run_peer.py", config, Path(directory), threads=1)


def format_number(value: float | None, spec: str) -> str:
    return "" if value is None or math.isnan(value) else format(value, spec)


def format_goal_cells(timing: Timing, goal: float) -> dict[str, str]:
    """A run stops at the goal, so only its last evaluation can have reached it."""
    step, seconds, episodic_return = timing.curve[-1]
    previous_seconds = timing.curve[-2][1] if len(timing.curve) > 1 else timing.startup
    reached = episodic_return >= goal
    return {
        "Seconds to goal": f"{seconds:.1f}" if reached else f"over {seconds:.1f}",
        "Resolution": f"{seconds - previous_seconds:.2f}" if reached else "",
        "Start-up": f"{timing.startup:.1f}",
        "Steps": f"{step:,}",
        "Steps/s": f"{timing.steps_per_second:,.0f}",
        "Return": f"{episodic_return:,.0f}",
    }


def count_sac_updates(timing: Timing) -> float:
    """The number of calls of the learner's `update`, or NaN for a script that is not off-policy."""
    if timing.result["algo"] not in ("sac_expert", "sqil"):
        return math.nan
    flags, steps_per_iteration = timing.result["args"], timing.result["steps"] / timing.iteration_count
    warmup_iterations = math.ceil(flags.get("learning_starts", 1) / steps_per_iteration) - 1
    return flags["n_updates"] * max(0, timing.iteration_count - warmup_iterations)


def format_rate_cells(timing: Timing, bare_rate: float) -> dict[str, str]:
    step, seconds, _ = timing.curve[-1]
    update_rate = count_sac_updates(timing) / (seconds - timing.startup)
    return {
        "Seconds": f"{timing.usage.seconds:.1f}",
        "Start-up": f"{timing.startup:.1f}",
        "Steps": f"{step:,}",
        "Steps/s": f"{timing.steps_per_second:,.0f}",
        "Of bare": format_number(timing.steps_per_second / bare_rate, ".0%"),
        "In physics": format_number(timing.physics_seconds / (seconds - timing.startup) or None, ".0%"),
        "Evaluation": f"{timing.evaluation_seconds / timing.usage.seconds:.0%}",
        "SAC updates/s": format_number(update_rate, ",.0f"),
        "Return": format_number(timing.result["return_mean"], ",.0f"),
        "MB": f"{timing.usage.peak_megabytes:.0f}",
    }


def list_devices(args: Args) -> list[tuple[str, int, bool]]:
    """The label, thread count and CUDA flag of each row of a script."""
    devices = [(str(threads), threads, False) for threads in args.threads]
    if args.cuda:
        devices.append((f"{args.threads[-1]} + CUDA", args.threads[-1], True))
    return devices


def measure_goal_rows(args: Args) -> Iterator[dict[str, str]]:
    for script in args.scripts:
        _, goal = get_env_and_goal(script, args)
        for label, threads, cuda in list_devices(args):
            timing = time_script(script, threads, cuda, True, args)
            yield {"Program": f"{script}.py", "Threads": label} | format_goal_cells(timing, goal)
        if args.peer_python and script in PEERS:
            name = f"{PEERS[script]} {script.removesuffix('_expert').upper()}"
            yield {"Program": name, "Threads": "1"} | format_goal_cells(time_peer(script, args), goal)


def measure_rate_rows(args: Args, bare_rates: dict[int, float]) -> Iterator[dict[str, str]]:
    for script in args.scripts:
        for label, threads, cuda in list_devices(args):
            timing = time_script(script, threads, cuda, False, args)
            bare_rate = math.nan if script in ("bc", "ppo_expert") else bare_rates[threads]  # They step no MuJoCo.
            yield {"Program": f"{script}.py", "Threads": label} | format_rate_cells(timing, bare_rate)


def print_table(rows: Iterator[dict[str, str]], note: str) -> None:
    """Print each row as soon as it is measured."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n|---{'|--:' * (len(row) - 1)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)
    print(f"\n{note}\n")


def check_args(args: Args) -> None:
    unknown = sorted(set(args.scripts) - set(SCRIPTS))
    check_input(not unknown, f"--scripts takes {', '.join(SCRIPTS)}; got {', '.join(unknown)}.")
    check_input(min(args.threads, default=0) >= 1, f"--threads takes counts of at least 1, got {args.threads}.")
    check_input(args.n_traj >= 1, f"--n-traj must be at least 1, got {args.n_traj}.")
    check_input(not args.cuda or torch.cuda.is_available(), "--cuda needs a GPU, and PyTorch finds none.")
    is_serial = args.threads == (1,) and not args.cuda
    check_input(is_serial or not args.cpu_time, "--cpu-time needs --threads 1 and --no-cuda.")
    if args.peer_python:
        check_input(shutil.which(args.peer_python), f"--peer-python {args.peer_python} is not an executable.")


def run_benchmark(args: Args) -> None:
    check_args(args)
    task = Task(args.env_id)
    if args.cpu_time:
        print("Rates, start-up and times to the goal are in CPU time.\n")
    if "goal" in args.tables:
        print_table(measure_goal_rows(args), GOAL_NOTE)
    if "rate" in args.tables:
        bare_rates = {threads: measure_bare_rate(task, threads, args.cpu_time) for threads in args.threads}
        for threads, rate in bare_rates.items():
            if not math.isnan(rate):
                print(f"Bare mujoco.batch on {threads} thread(s): {rate:,.0f} steps/s.\n")
        print_table(measure_rate_rows(args, bare_rates), RATE_NOTE)


def main() -> None:
    sys.path.append(os.getcwd())  # For --env-id module:Env-v0
    warnings.filterwarnings("ignore", ".*is out of date")  # The demonstrations determine the version.
    mujoco.set_mju_user_warning(lambda _: None)  # Warnings about Gymnasium's models would interrupt the table.
    try:
        run_benchmark(tyro.cli(Args))
    except Refusal as error:
        sys.exit(str(error))
