"""Upgrade a run that an earlier release left unfinished, and print the command that resumes it.

python tools/migrate.py runs/my-run
"""

import contextlib
import importlib
import json
import os
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import filelock
import mujoco
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

sys.path.append(str(Path(__file__).parent))
from checkpoint_formats import COMPONENTS, convert_checkpoint
from shared_blocks import Refusal, check_input, wrap_errors

UNLIMITED = 1e30  # As --max-action, it keeps the environment's bounds, which the first release never narrowed.
LOGGED_ONLY_FLAGS = ("demos", "frozen_reward", "eval_episodes")  # The event files have them, and args.json may not.
IDENTITY_KEYS = ("algo", "demos_digest", "reward_digest")
# A resume must match these even if they differ from the defaults: they select the data or the networks' shapes.
FIXED_FLAGS = ("seed", "n_traj", "subsample", "hidden", "max_action", "target_return")


def get_added_flags(flags: dict) -> dict:
    """Values for the flags that the first release lacked, with which its run continues as it began."""
    by_algo = {"bc": {"validate_for": 0.0}, "bco": {"buffer_size": flags["total_steps"]}}
    return {"max_action": UNLIMITED} | by_algo.get(flags["algo"], {})


def read_logged_flags(run_dir: Path) -> dict:
    events = EventAccumulator(str(run_dir)).Reload()
    with contextlib.suppress(KeyError):  # The event files were deleted.
        logged = json.loads(events.Tensors("hyperparameters/text_summary")[-1].tensor_proto.string_val[0])
        return {name: logged[name] for name in LOGGED_ONLY_FLAGS if name in logged}
    return {}


def get_defaults(script: Any, flags: dict) -> dict:
    """The script's defaults for this run's environment. A default that cannot be determined here is None."""
    defaults = vars(script.Args())
    if hasattr(script, "task_defaults"):
        with contextlib.suppress(script.Refusal):
            defaults |= script.task_defaults(script.Task(flags["env_id"], flags.get("env_kwargs", ())))
    return defaults


def format_command(script: Any, flags: dict, run_dir: Path) -> str:
    argv = ["python", min(script.__file__, os.path.relpath(script.__file__), key=len)]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            argv += [f"--{flag}", *value] if value else []
        elif value is not None and (name, value) != ("n_traj", 0):  # --frozen-reward stores n_traj 0.
            argv.append(f"--{flag}={value}")
    return shlex.join([*argv, f"--run-dir={run_dir}"])


def print_instructions(script: Any, flags: dict, changed_defaults: dict, run_dir: Path) -> None:
    print("To resume with the values that the run began with, run this in its original working directory:\n")
    print(format_command(script, flags, run_dir), end="\n\n")
    if hasattr(script.Args, "demos") and "demos" not in flags:
        print("The event files are missing. Add --demos or --frozen-reward, if the original command had it.")
    if flags.get("init_policy"):
        print(
            "With --init-policy, the action range may now differ: it covers the demonstrations, and bounds only clip."
        )
    if changed_defaults:
        print("The original command also resumes it. Where that command does not set them, these values then change:")
    for name, default in changed_defaults.items():
        print(f"  --{name.replace('_', '-')}: {flags[name]} to {'its default' if default is None else default}")


def replace_files(run_dir: Path, version: int, checkpoint: dict, config: dict) -> None:
    """Keep both originals. checkpoint.pt is replaced last, so an interrupted migration can be repeated."""
    for name, backup_name in [("args.json", f"args-{version}.json"), ("checkpoint.pt", f"checkpoint-{version}.pt")]:
        if not (run_dir / backup_name).exists():
            shutil.copy(run_dir / name, run_dir / "backup.tmp")
            os.replace(run_dir / "backup.tmp", run_dir / backup_name)
    (run_dir / "args.json.tmp").write_text(json.dumps(config, indent=2))
    torch.save(checkpoint, run_dir / "checkpoint.pt.tmp")
    for name in ("args.json", "checkpoint.pt"):
        os.replace(run_dir / f"{name}.tmp", run_dir / name)


def upgrade_run(run_dir: Path) -> None:
    checkpoint = torch.load(run_dir / "checkpoint.pt", "cpu", weights_only=True)
    version = checkpoint["format_version"]
    is_current = version == 3
    if is_current:  # If it was migrated before, print the command again.
        version = next((number for number in (2, 1) if (run_dir / f"args-{number}.json").exists()), None)
        print(f"{run_dir} needs no migration.")
        if version is None:
            return
    check_input(version in (1, 2), f"it has format_version {version}. Update LeanIL")
    backup = run_dir / f"args-{version}.json"
    stored = json.loads((backup if backup.exists() else run_dir / "args.json").read_bytes())
    check_input(stored["algo"] in COMPONENTS, f"its algo is {stored['algo']}, expected one of {', '.join(COMPONENTS)}")
    script = importlib.import_module(stored["algo"])
    defaults = get_defaults(script, stored)
    flags = {name: value for name, value in (stored | read_logged_flags(run_dir)).items() if name in defaults}
    added_flags = get_added_flags(stored) if version == 1 else {}
    flags |= added_flags

    # The run does not record which flags were set. So args.json stops fixing any that a default may have supplied.
    numeric_flags = [name for name, value in flags.items() if type(value) in (int, float)]
    free_flags = [name for name in numeric_flags if name not in FIXED_FLAGS or flags[name] == UNLIMITED]
    changed_defaults = {name: defaults[name] for name in free_flags if flags[name] != defaults[name]}
    config = {name: value for name, value in (stored | flags).items() if name in (*flags, *IDENTITY_KEYS)}
    config = {name: value for name, value in config.items() if name not in changed_defaults}
    for name in ("weight_decay", "eval_episodes"):  # The optimizer's state restores one; the other trains nothing.
        changed_defaults.pop(name, None)
    if not is_current:
        replace_files(run_dir, version, convert_checkpoint(checkpoint, stored), config)
        print(f"Migrated {run_dir}. The originals are checkpoint-{version}.pt and args-{version}.json.")
    print_instructions(script, flags, changed_defaults, run_dir)


def migrate_run(run_dir: Path, /) -> None:
    """Upgrade an unfinished run's checkpoint, keeping the original, and print the command that resumes it.

    Args:
        run_dir: The run directory.
    """
    if (run_dir / "result.json").exists():
        print(f"{run_dir} is finished, and needs no migration.")
        return
    for name in ("args.json", "checkpoint.pt"):
        check_input((run_dir / name).is_file(), f"Cannot migrate {run_dir}: it has no {name}.")
    with wrap_errors(f"Cannot migrate {run_dir}'s checkpoint.pt and args.json"), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(run_dir / "lock", timeout=0))
        except OSError as error:  # Some cluster filesystems have no locks.
            check_input(not isinstance(error, filelock.Timeout), "the run is still training")
        upgrade_run(run_dir)


def main() -> None:
    sys.path.append(os.getcwd())  # For an env_id of the form module:Env-v0
    warnings.filterwarnings("ignore", ".*is out of date")
    mujoco.set_mju_user_warning(lambda _: None)  # The environment is created only for its spaces.
    try:
        tyro.cli(migrate_run)
    except Refusal as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
