"""List a demonstration file's episodes, check it and its environment for faults, and plot its states and actions.

python tools/inspect_demos.py experts/HalfCheetah-v4.pkl --figure audit.png
"""

import contextlib
import os
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.append(str(Path(__file__).parent))
from diagnostics import file_checks
from diagnostics.env_checks import check_against_env
from diagnostics.states import Episode, get_column_names, infer_spaces, read_episodes
from shared_blocks import Refusal, Task, read_demo_file, wrap_errors


@dataclass
class Args:
    demos: tyro.conf.Positional[Path]
    """A file in LeanIL's format."""
    env_id: str | None = None
    """The environment, which is reset and stepped. none checks the file alone. Default: the one that the file names."""
    env_kwargs: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Arguments for the environment's constructor, each as NAME=VALUE."""
    figure: Path | None = None
    """An image file for the states' first two principal components and the action histograms."""


def make_task(args: Args, recorded_env_id: Any) -> Task | None:
    env_kwargs = [pair for pairs in args.env_kwargs for pair in pairs]
    if args.env_id:
        return None if args.env_id == "none" else Task(args.env_id, env_kwargs)
    if isinstance(recorded_env_id, str) and ":" not in recorded_env_id:  # A file must not choose a module to import.
        with contextlib.suppress(Refusal):
            return Task(recorded_env_id, env_kwargs)
    print(f"The file's env_id, {recorded_env_id!r:.100}, cannot be created here. Pass --env-id for more checks.")
    return None


def print_episodes(episodes: list[Episode]) -> None:
    print("episode   steps      return  terminated")
    for index, episode in enumerate(episodes):
        total_reward = "-" if np.isnan(episode.total_reward) else f"{episode.total_reward:,.1f}"
        terminated = "unknown" if episode.terminated is None else episode.terminated
        print(f"{index:7} {episode.length:7} {total_reward:>11}  {terminated!s:.10}")


def summarize_episodes(episodes: list[Episode]) -> str:
    returns = np.array([episode.total_reward for episode in episodes])
    summary = f"{len(episodes)} episodes, {sum(episode.length for episode in episodes):,} steps"
    return summary if np.isnan(returns).any() else f"{summary}, return {returns.mean():,.1f} ± {returns.std():,.1f}"


def inspect_demos(args: Args) -> None:
    content = read_demo_file(args.demos)
    task = make_task(args, content.get("env_id"))
    obs_space, action_space = (task.obs_space, task.encoded_space) if task else infer_spaces(args.demos, content)
    episodes = read_episodes(args.demos, content, obs_space, action_space)
    print_episodes(episodes)
    summary = f"{task.env_id if task else 'No environment'}: {summarize_episodes(episodes)}"
    print(summary)

    names = np.array(get_column_names(obs_space))
    time_limit = task.time_limit if task else None
    faults = [
        *file_checks.check_observations(episodes, names),
        *file_checks.check_terminations(episodes, time_limit),
        *file_checks.check_rewards(episodes),
        *file_checks.check_motion(episodes, time_limit, has_env=task is not None),
    ]
    if task:
        with wrap_errors(f"Cannot compare the file with {task.env_id} (--env-id none checks the file alone)"):
            faults += check_against_env(episodes, task, names)
    print("\n".join(f"Warning: {fault}" for fault in faults) or "No faults found.")
    if args.figure:
        from diagnostics.figures import plot_coverage, save_figure  # Matplotlib is slow to import.

        save_figure(plot_coverage(episodes, action_space), f"{args.demos.name} ({summary})", args.figure)


def main() -> None:
    sys.path.append(os.getcwd())  # Finds the module of module:Env-v0.
    warnings.filterwarnings("ignore", ".*is out of date")  # The demonstrations determine the version.
    with contextlib.suppress(ImportError):
        import mujoco

        mujoco.set_mju_user_warning(lambda _: None)  # The default handler writes a log to the working directory.
    try:
        inspect_demos(tyro.cli(Args, description=__doc__))
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
