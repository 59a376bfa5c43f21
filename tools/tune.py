"""Search any script's flags with Optuna: TPE, with median pruning on the evaluation curve.

python tools/tune.py gaifo --search max-kl=0.005:0.1:log hidden=32,64 --trials 20 -- --env-id CartPole-v1 --n-traj 5
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import optuna
import tyro
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

sys.path.append(str(Path(__file__).resolve().parent))
from reports.event_logs import read_curve
from shared_blocks import compute_code_digest

ROOT = Path(__file__).resolve().parent.parent
FIRST_TRIAL_SEED = 10_000  # Trial i uses this + i, so no trial has used the confirmation seeds.
MAX_CONSECUTIVE_FAILURES = 3
POLL_INTERVAL = 0.2  # seconds
FILE_FLAGS = ("demos", "init-policy", "frozen-reward")

Ranges = dict[str, BaseDistribution]


@dataclass
class Args:
    """Search a script's flags for the highest final return. Arguments after -- go to every run."""

    script: tyro.conf.Positional[str]
    """an algorithm's name, such as gaifo, or a script's path"""
    search: tuple[str, ...]
    """ranges: FLAG=LOW:HIGH (integers if both bounds are), FLAG=LOW:HIGH:log, or FLAG=A,B,C"""
    trials: int = 20
    """total number of trials, including those already in the study"""
    out: Path = Path("runs/tune")
    """output directory for the runs and the study's storage, which is resumed if present"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """held-out seeds on which the best hyperparameters are run again"""


def parse_range(text: str) -> tuple[str, BaseDistribution]:
    flag, _, values = text.lstrip("-").partition("=")
    try:
        if "," in values:
            return flag, CategoricalDistribution(values.split(","))
        low, high = values.removesuffix(":log").split(":")
        if all(bound.lstrip("-").replace("_", "").isdigit() for bound in (low, high)):
            return flag, IntDistribution(int(low), int(high), log=values.endswith(":log"))
        return flag, FloatDistribution(float(low), float(high), log=values.endswith(":log"))
    except ValueError as error:
        sys.exit(f"Cannot parse the range {text!r} ({error}). Write FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B,C.")


def format_flags(params: dict[str, object]) -> list[str]:
    templates = {"true": "--{}", "false": "--no-{}"}
    return [templates.get(str(value).lower(), "--{}={}").format(flag, value) for flag, value in params.items()]


def get_flag_values(fixed_args: list[str], ranges: Ranges) -> dict[str, list[str]]:
    """Return the fixed or categorical values of each flag, by its name with hyphens."""
    values = {}
    for argument, next_argument in itertools.pairwise([*fixed_args, ""]):
        if argument.startswith("--"):
            flag, equals, value = argument[2:].partition("=")
            values[flag.replace("_", "-")] = [value if equals else next_argument]
    for flag, distribution in ranges.items():
        values[flag.replace("_", "-")] = list(getattr(distribution, "choices", ()))
    return values


def compute_input_digests(script: Path, values: dict[str, list[str]]) -> dict[str, str]:
    """Return a digest of the script, without its comments and formatting, and of each file that its runs may read."""
    try:
        digests = {script.name: compute_code_digest(script.read_bytes())}
    except (SyntaxError, ValueError) as error:
        sys.exit(f"{script} is not valid Python: {error}.")
    files = {value: Path(value) for flag in FILE_FLAGS for value in values.get(flag, [])}
    if "demos" not in values:
        for path in script.parent.glob("experts/*.pkl"):
            if "env-id" not in values or path.stem in values["env-id"]:
                files[f"experts/{path.name}"] = path
    for name, path in files.items():
        path = path / "policy.pt" if path.is_dir() else path
        if path.is_file():  # The script itself rejects a missing file.
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def check_same_inputs(study: optuna.Study, digests: dict[str, str], output_dir: Path) -> None:
    """Trials on other code or data cannot be compared, so they must not join a study with complete trials."""
    if not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
        study.set_user_attr("digests", digests)
    recorded = study.user_attrs.get("digests")
    if recorded is None:
        sys.exit(f"{output_dir} does not record which script and demonstrations its trials used. Choose another --out.")
    if changed := [name for name, digest in digests.items() if recorded.get(name, digest) != digest]:
        sys.exit(
            f"{' and '.join(changed)} changed since the trials in {output_dir}. Undo that, or choose another --out."
        )


def read_error_summary(log_path: Path) -> str:
    """Return one line: tyro's boxed error message, or else the end of the log."""
    log = log_path.read_text(encoding="utf-8", errors="replace")
    _, box, box_text = log.rpartition("╭")
    reason = box_text if box else " ".join(log.splitlines()[-2:])
    return re.sub(r"[\s─-╿]+", " ", reason).strip()[:400]


def run_script(command: list[str], seed: int, run_dir: Path, trial: optuna.Trial | None = None) -> float:
    """Return the run's final return. If trial is given, report the evaluation curve to it, and stop if it is pruned."""
    log_path = run_dir.with_name(f"{run_dir.name}.log")
    reported_count = 0
    with log_path.open("a") as log:
        command = [sys.executable, *command, f"--seed={seed}", f"--run-dir={run_dir}"]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        is_running = True
        while trial and is_running:
            time.sleep(POLL_INTERVAL)
            is_running = process.poll() is None
            for point in list(read_curve(run_dir).values())[reported_count:]:
                reported_count += 1
                trial.report(point, reported_count)
            if is_running and trial.should_prune():
                raise optuna.TrialPruned
        process.wait()
    finally:
        process.terminate()
        process.wait()
    if process.returncode:
        raise ChildProcessError(f"{log_path}:\n{read_error_summary(log_path)}")
    final_return = json.loads((run_dir / "result.json").read_bytes())["return_mean"]
    if final_return is None:
        raise ChildProcessError(
            f"{log_path}:\nThe run has no return. Check the environment for a NaN or infinite reward."
        )
    return final_return


def open_study(output_dir: Path, definition: dict[str, object]) -> optuna.Study:
    output_dir.mkdir(parents=True, exist_ok=True)
    journal = str(output_dir / "study.jsonl")
    lock = JournalFileOpenLock(journal)  # The default is a symbolic link, which needs privileges on Windows.
    storage = optuna.storages.JournalStorage(JournalFileBackend(journal, lock))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3)
    study = optuna.create_study(
        storage=storage,
        sampler=optuna.samplers.TPESampler(),
        pruner=pruner,
        study_name="leanil",
        direction="maximize",
        load_if_exists=True,
    )
    if study.get_trials(states=[TrialState.COMPLETE]) and study.user_attrs["definition"] != definition:
        sys.exit(f"{output_dir} contains another search: {study.user_attrs['definition']}. Choose another --out.")
    study.set_user_attr("definition", definition)
    return study


def run_search(args: Args, fixed_args: list[str]) -> None:
    script = Path(args.script) if Path(args.script).is_file() else ROOT / f"{args.script.removesuffix('.py')}.py"
    if not script.is_file():
        sys.exit(f"There is no script {args.script}.")
    ranges = dict(map(parse_range, args.search))
    command = [str(script), *fixed_args]
    values = get_flag_values(fixed_args, ranges)
    if args.trials < 1 or not args.seeds or not ranges or "seed" in values or "run-dir" in values:
        sys.exit("Give at least one range, trial and seed, and leave --seed and --run-dir to the search.")
    if "0" in values.get("eval-episodes", []) or "none" in values.get("env-id", []):
        sys.exit("The search compares returns, so it needs an environment and --eval-episodes above 0.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = open_study(args.out, {"script": script.name, "search": sorted(args.search), "flags": fixed_args})
    failure_count = 0
    while len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])) < args.trials:
        check_same_inputs(study, compute_input_digests(script, values), args.out)  # Files can change between trials.
        trial = study.ask(ranges)
        flags = format_flags(trial.params)
        run_dir = args.out / f"trial-{trial.number}"
        try:
            value = run_script(command + flags, FIRST_TRIAL_SEED + trial.number, run_dir, trial)
            study.tell(trial, value)
            outcome = f"return {value:,.1f}"
            failure_count = 0
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
            outcome = "pruned"
            failure_count = 0
        except ChildProcessError as error:
            study.tell(trial, state=TrialState.FAIL)
            outcome = f"failed, see {run_dir}.log"
            failure_count += 1
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                sys.exit(f"{failure_count} consecutive trials failed. See {error}")
        print(f"Trial {trial.number} ({shlex.join(flags)}): {outcome}", flush=True)

    command += format_flags(study.best_params)
    returns = []
    for seed in args.seeds:
        check_same_inputs(study, compute_input_digests(script, values), args.out)
        returns.append(run_script(command, seed, args.out / f"best-{study.best_trial.number}-s{seed}"))
    print(f"The best trial returned {study.best_value:,.1f}, which is biased upward. On seeds {list(args.seeds)}:")
    print(f"{', '.join(f'{value:,.1f}' for value in returns)}; mean {statistics.mean(returns):,.1f}")
    print(shlex.join(["python", *command]))


def main() -> None:
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    try:
        run_search(tyro.cli(Args, args=sys.argv[1:separator_index]), sys.argv[separator_index + 1 :])
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to resume the study.")
    except ChildProcessError as error:
        sys.exit(f"The best hyperparameters failed on a held-out seed. See {error}")
    except OSError as error:
        sys.exit(f"{error}. Check that --out can be written, then repeat the command to resume.")


if __name__ == "__main__":
    main()
