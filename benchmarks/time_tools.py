"""Time start-up and each tool as a whole process, on a small input and a large one. Run it on an idle machine.

python tools/bench_tools.py
"""

from __future__ import annotations

import json
import pickle
import shutil
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from policy_file import load_policy
from torch.utils.tensorboard import SummaryWriter

from benchmarks.stopwatch import measure_process

ROOT = Path(__file__).resolve().parent.parent
LOGGED_SCALAR_COUNT = 2400  # A full GAIL run logs 12 scalars 200 times.


@dataclass(frozen=True)
class Size:
    env_id: str  # environment with Box observations and actions
    n_episodes: int  # number of episodes in the recording
    n_runs: int  # number of runs to plot


SMALL = Size("Pusher-v5", 5, 3)
LARGE = Size("Humanoid-v4", 2000, 1000)


def record_random_episodes(env: gym.Env, n_episodes: int) -> list[dict]:
    episodes = []
    env.action_space.seed(0)
    for seed in range(n_episodes):
        obs, _ = env.reset(seed=seed)
        episode: dict = {"observations": [obs], "actions": [], "rewards": []}
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            episode["observations"].append(obs)
            episode["actions"].append(action)
            episode["rewards"].append(reward)
        episodes.append(episode | {"terminated": terminated})
    return episodes


def write_recordings(episodes: list[dict], directory: Path) -> None:
    """The same steps in three files: lists of per-step arrays, flat arrays and a table."""
    (directory / "lists.pkl").write_bytes(pickle.dumps(episodes))
    obs = np.concatenate([episode["observations"][:-1] for episode in episodes])
    actions = np.concatenate([episode["actions"] for episode in episodes])
    ids = np.repeat(np.arange(len(episodes)), [len(episode["actions"]) for episode in episodes])
    np.savez(directory / "flat.npz", obs=obs, actions=actions, episode=ids)
    names = [*(f"obs{i}" for i in range(obs.shape[1])), *(f"action{i}" for i in range(actions.shape[1])), "episode"]
    rows = np.column_stack([obs, actions, ids])
    np.savetxt(directory / "table.csv", rows, "%.7g", ",", header=",".join(names), comments="")


def copy_run(run_dir: Path, output_dir: Path, n_runs: int) -> None:
    """Copy a one-iteration run, with its log padded to the size of a full run's."""
    with SummaryWriter(run_dir) as writer:
        for step in range(LOGGED_SCALAR_COUNT):
            writer.add_scalar("losses/discriminator_loss", 0, step)
    result = json.loads((run_dir / "result.json").read_bytes())
    for seed in range(n_runs):
        copy = shutil.copytree(run_dir, output_dir / str(seed), ignore=shutil.ignore_patterns("*.pt"))
        (copy / "result.json").write_text(json.dumps(result | {"seed": seed}))


def time_program(program: str, *flags: Any) -> str:
    return f"{measure_process([sys.executable, ROOT / program, *flags], threads=1).seconds:.1f} s"


def measure_tools(size: Size, directory: Path, run: Callable[..., str] = time_program) -> dict[str, str]:
    """One column of the table. `run` executes a program and returns its cell."""
    with warnings.catch_warnings(action="ignore"), gym.make(size.env_id) as env:
        episodes = record_random_episodes(env, size.n_episodes)
    write_recordings(episodes, directory)
    env_flag = f"--env-id={size.env_id}"
    obs = episodes[0]["observations"][0]
    step_count = sum(len(episode["actions"]) for episode in episodes)
    column = {"Input": f"{size.env_id}, {step_count:,} steps of {obs.size} observations"}
    column["`gail.py --help`"] = run("gail.py", env_flag, "--help")
    for name in ("lists.pkl", "flat.npz", "table.csv"):
        output_flag = f"--out={directory / name}.out"
        cell = run("tools/convert.py", directory / name, env_flag, output_flag, "--early-ends=terminated")
        column[f"Convert `{name}`"] = cell
    demos, run_dir = directory / "lists.pkl.out", directory / "run"
    column["Inspect"] = run("tools/inspect_demos.py", demos)
    gail = "gail.py", env_flag, "--total-steps=2048", "--eval-episodes=1", "--n-evals=1", "--no-cuda"
    column["`gail.py`, one iteration"] = run(*gail, f"--demos={demos}", f"--run-dir={run_dir}")
    column["The same, from `lists.pkl`"] = run(*gail, f"--demos={directory / 'lists.pkl'}", f"--run-dir={run_dir}-2")
    policy = load_policy(run_dir)
    call_seconds = timeit.timeit(lambda: policy(obs), number=2000) / 2000
    column["A loaded policy's call"] = f"{call_seconds * 1e6:.0f} µs"
    column["Play 10 episodes"] = run("tools/play.py", run_dir)
    column["Export"] = run("tools/export.py", run_dir, f"--out={directory / 'policy.onnx'}")
    copy_run(run_dir, directory / "runs", size.n_runs)
    plot = "plot.py", f"--runs={directory / 'runs'}", f"--out={directory / 'figures'}"
    column["Plot"] = f"{run(*plot)} for {size.n_runs:,} runs"
    column["Plot again, from the cache"] = run(*plot)
    return column


def print_times(small: Size = SMALL, large: Size = LARGE) -> None:
    """Print a Markdown table of the times."""
    columns = []
    for size in (small, large):
        with tempfile.TemporaryDirectory() as directory:
            columns.append(measure_tools(size, Path(directory)))
    print("| | Small | Large |\n|---|--:|--:|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


def main() -> None:
    tyro.cli(print_times)
