"""Find and validate finished runs, and give a reason for each one that is excluded."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .event_logs import EVENT_FILE_PATTERN, RETURN_TAG, SUCCESS_TAG, Point, read_evaluation_logs, select_curve

NON_HYPERPARAMETERS = {
    *("seed", "n_traj"),  # These vary within a series.
    *("run_dir", "cuda", "cuda_graphs", "threads"),  # These do not change the experiment.
    *(
        "env_id",
        "env_kwargs",
        "demos",
        "init_policy",
        "exp_name",
        "eval_episodes",
    ),  # Configuration has fields for these.
}
REQUIRED_NUMBERS = ("n_traj", "seed", "steps", "return_mean", "return_std", "seconds")
OPTIONAL_NUMBERS = ("expert_return", "random_return", "percent_of_expert", "success_rate")
METRIC_LABELS = {"return": "Return", "normalized": "% of expert", "success": "Success rate (%)"}


class Family(NamedTuple):
    """The properties that a label always states."""

    algo: str
    exp_name: str
    started_from: str
    has_bc_pretraining: bool
    has_expert_resets: bool


class Protocol(NamedTuple):
    """How a run was evaluated."""

    is_current: bool  # Version 0.2.0 and earlier used other episodes for the curve's last point than for the rest.
    episode_count: int


class Configuration(NamedTuple):
    """What the runs of one series have in common. An empty string means none, or not recorded."""

    env_id: str
    env_kwargs: str
    demos_digest: str
    code: str
    family: Family
    protocol: Protocol
    hyperparameters: tuple[tuple[str, str], ...]


@dataclass
class Run:
    directory: Path
    result: dict[str, Any]
    configuration: Configuration
    points: list[Point] = field(default_factory=list)

    def normalize_return(self, episode_return: float) -> float:
        """Return % of expert, or NaN if the script reported none."""
        expert_return = self.result["expert_return"]
        random_return = self.result["random_return"]
        if None in (expert_return, random_return, self.result["percent_of_expert"]):
            return math.nan
        if expert_return <= random_return:  # Version 0.1.0 reported a percentage in this case too.
            return math.nan
        return 100 * (episode_return - random_return) / (expert_return - random_return)

    def get_score(self, metric: str) -> float:
        """Return the final evaluation's value of metric, or NaN if the run has none."""
        if metric == "success":
            success_rate = self.result.get("success_rate")
            return math.nan if success_rate is None else 100 * success_rate
        episode_return = self.result["return_mean"]
        return self.normalize_return(episode_return) if metric == "normalized" else episode_return

    def get_expert_score(self, metric: str) -> float | None:
        """Demonstration files do not record successes."""
        return {"return": self.result["expert_return"], "normalized": 100, "success": None}[metric]

    def get_curve(self, metric: str) -> dict[int, float]:
        if metric == "success":
            return {step: 100 * value for step, value in select_curve(self.points, SUCCESS_TAG).items()}
        curve = select_curve(self.points, RETURN_TAG)
        if metric == "normalized":
            return {step: self.normalize_return(value) for step, value in curve.items()}
        return curve

    def get_finish_time(self) -> float:
        """Unlike a file's modification time, the log's wall time survives copying."""
        return max((wall_time for *_, wall_time in self.points), default=0)

    def get_duplicate_key(self) -> tuple[Configuration, int, int]:
        return self.configuration, self.result["n_traj"], self.result["seed"]


def get_configuration(result: dict[str, Any], ignored_args: Sequence[str]) -> Configuration:
    args = result["args"]
    env_kwargs = {pair.partition("=")[0]: pair for pair in args.get("env_kwargs", ())}  # The last value applies.
    names = sorted(args.keys() - NON_HYPERPARAMETERS - set(ignored_args))
    family = Family(
        algo=result["algo"],
        exp_name=str(result.get("exp_name") or result["algo"]),
        started_from=str(result.get("started_from") or ""),
        has_bc_pretraining=bool(args.get("bc_steps")),
        has_expert_resets=bool(args.get("expert_reset_fraction")),
    )
    return Configuration(
        env_id=result["env_id"],
        env_kwargs=" ".join(sorted(env_kwargs.values())),
        demos_digest=result["demos_digest"],
        code=result.get("code", ""),
        family=family,
        protocol=Protocol("exp_name" in result, int(result.get("eval_episodes") or args["eval_episodes"])),
        hyperparameters=tuple((name, str(args[name])) for name in names),
    )


def get_exclusion_reason(result: dict[str, Any]) -> str | None:
    if result["algo"].endswith("_expert"):
        return "an expert's run"
    if result["args"].get("frozen_reward"):
        return "trained on a frozen reward"
    if result["return_mean"] is None:
        is_evaluated = result.get("eval_episodes", result["args"]["eval_episodes"]) != 0
        return "no return: a reward was NaN or infinite" if is_evaluated else "no return: it was not evaluated"
    return None


def check_result(result: dict[str, Any]) -> None:
    numbers = [result[key] for key in REQUIRED_NUMBERS] + [result[key] or 0 for key in OPTIONAL_NUMBERS]
    strings = result["env_id"], result["demos_digest"], result.get("code", "")
    if not all(map(math.isfinite, numbers)) or not all(isinstance(value, str) for value in strings):
        raise ValueError("result.json has an invalid value")


def read_run(directory: Path, ignored_args: Sequence[str]) -> Run:
    """Return a finished run, or raise a ValueError with the reason for excluding it."""
    if not (directory / "result.json").exists():
        raise ValueError("unfinished")
    try:
        result = json.loads((directory / "result.json").read_bytes(), parse_constant=lambda _: None)  # NaN is null.
        if not (reason := get_exclusion_reason(result)):
            result.setdefault("success_rate", None)
            check_result(result)
            return Run(directory, result, get_configuration(result, ignored_args))
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        reason = f"damaged ({error!r:.80})"
    raise ValueError(reason)


def find_run_directories(roots: Sequence[Path]) -> dict[Path, str]:
    """Return every run directory under roots, with its name for messages."""
    patterns = ("args.json", "result.json", EVENT_FILE_PATTERN)
    names = {}
    for root in roots:
        for directory in sorted({path.parent for pattern in patterns for path in root.rglob(pattern)}):
            names[directory] = str(directory.relative_to(root) if len(roots) == 1 else directory)
    return names


def read_runs(
    roots: Sequence[Path], needs_curves: bool = True, cache_path: Path | None = None
) -> tuple[list[Run], list[str]]:
    """Return the newest run of each configuration and seed, and a message for every excluded run."""
    names = find_run_directories(roots)
    runs, reasons = [], {}
    for directory in names:
        try:
            runs.append(read_run(directory, () if needs_curves else ["n_evals"]))
        except ValueError as reason:
            reasons[directory] = str(reason)

    key_counts = Counter(run.get_duplicate_key() for run in runs)
    runs_with_logs = [run for run in runs if needs_curves or key_counts[run.get_duplicate_key()] > 1]
    logs = read_evaluation_logs([run.directory for run in runs_with_logs], cache_path)
    for run, points in zip(runs_with_logs, logs, strict=True):
        run.points = points

    newest_runs: dict[tuple, Run] = {}
    for run in sorted(runs, key=Run.get_finish_time, reverse=True):
        if needs_curves and max(run.get_curve("return"), default=-1) != run.result["steps"]:
            reasons[run.directory] = f"damaged (the TensorBoard log has no evaluation at step {run.result['steps']})"
        elif (newest := newest_runs.setdefault(run.get_duplicate_key(), run)) is not run:
            reasons[run.directory] = f"replaced by {names[newest.directory]}, a newer run of the same seed"
    exclusions = [f"{names[directory]}: {reason}" for directory, reason in sorted(reasons.items())]
    return [run for run in runs if run.directory not in reasons], exclusions
