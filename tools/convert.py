"""Convert another tool's recording to LeanIL's demonstrations. Nothing in the recording is executed.

python tools/convert.py expert.npz --env-id CartPole-v1 --out demos.pkl

It prints what it read and what it ignored. If a recording is ambiguous, it writes nothing and names the flag to pass.
"""

import gc
import itertools
import math
import pickle
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

sys.path.append(str(Path(__file__).parent))
from diagnostics.motion import Trajectories
from recordings import boundaries, convention
from recordings.arrays import ConversionError, check_size, compute_unpacked_size, format_names, format_range, get_shape
from recordings.environment import EnvInfo, decode_actions
from recordings.episodes import Episodes, check_action_alignment, check_no_resets, extract_episodes, find_terminations
from recordings.fields import SPELLINGS, Fields, NamedArrays, assign_roles, parse_name
from recordings.layout import build_table
from recordings.names import name_arrays
from recordings.readers import read_recording
from recordings.table import Table

RLDS_NAME = re.compile(r"(is_?first|is_?last|step_?type)s?$", re.IGNORECASE)


@dataclass
class Args:
    source: tyro.conf.Positional[str]
    """A pickle, .npy, .npz, HDF5, torch.save, CSV, JSON, Parquet or Arrow file, a directory, or a Minari dataset id."""
    out: Path
    """The file to write, which must not exist."""
    env_id: str = "none"
    """The environment of the recording, for its spaces and time limit. With none, no environment is created."""
    env_kwargs: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Arguments for the environment's constructor, each as NAME=VALUE."""

    observations: tuple[str, ...] = ()
    """Keys or columns, in order: names, wildcards such as 'joint_*', or indices such as 0:4."""
    actions: tuple[str, ...] = ()
    """Likewise. This flag and the next seven also take a second file, or none to omit the array."""
    next_observations: tuple[str, ...] = ()
    """The observation after each step."""
    rewards: tuple[str, ...] = ()
    """The reward of each step."""
    terminals: tuple[str, ...] = ()
    """A flag on each step where an episode terminated."""
    timeouts: tuple[str, ...] = ()
    """A flag on each step where an episode was truncated."""
    ends: tuple[str, ...] = ()
    """A flag on each episode's last row, however it ended."""
    starts: tuple[str, ...] = ()
    """A flag on each episode's first row."""
    episode_ids: tuple[str, ...] = ()
    """The number or name of each row's episode."""

    lengths: tuple[int, ...] = ()
    """The row count of every episode, or of each episode."""
    time_limit: int | None = None
    """The recording's time limit, if it differs from the environment's."""
    early_ends: Literal["ask", "terminated", "truncated", "unknown"] = "ask"
    """How episodes shorter than the time limit ended, where the recording does not state it."""
    padding_row: Literal["ask", "none", "first", "last"] = "ask"
    """The row of each episode that has no real action. first: a row's action led to its observation (Dreamer).
    last: it followed the observation (RLDS). none: every row is a step."""
    jumps: Literal["ask", "cut", "keep"] = "ask"
    """Where observations jump like a reset, cut ends the episode. keep asserts that the jumps are real steps."""
    check_alignment: bool = True
    """Reject actions that statistically seem to belong to the adjacent row."""
    n_envs: int | None = None
    """The number of environments whose rows are interleaved. 1 asserts that they are not."""
    autoreset: Literal["ask", "same-step", "next-step"] = "ask"
    """The autoreset mode of the vector environment that was recorded."""


def read_fields(args: Args, arrays: NamedArrays, env: EnvInfo | None) -> Fields:
    patterns = {role: names for role, names in vars(args).items() if role in SPELLINGS and role != "lengths" and names}
    external_fields = {}
    for role, (first, *others) in patterns.items():
        if not others and first not in arrays and Path(first).is_file():
            if role == "observations":
                raise ConversionError("--observations takes keys or columns. Give their file as the source.")
            external = name_arrays(read_recording(first))
            names = [name for name in external if (parsed := parse_name(name)) and parsed.role == role]
            external_fields[role] = {f"{Path(first).name}:{name}": external[name] for name in names or external}
    return assign_roles(arrays, patterns | dict.fromkeys(external_fields, ("none",)), env) | external_fields


def split_table(table: Table, args: Args, fields: Fields, ignored: NamedArrays) -> bool:
    """Set the episode ends, and leave one row per step. Returns whether the recording states every end."""
    are_ends_stated = boundaries.mark_stated_ends(table)
    is_padding = boundaries.mark_reset_rows(table, args.autoreset)
    if args.jumps == "cut":
        table["episode_ends"] |= boundaries.find_jump_ends(table)
    elif not are_ends_stated:
        if args.jumps == "ask":
            boundaries.check_ends_are_marked(table, args.time_limit, ignored)
        if args.time_limit:
            has_padding = bool(is_padding.any()) or args.padding_row in ("first", "last")
            table["episode_ends"] |= boundaries.find_timeout_ends(table, args.time_limit + has_padding, args.jumps)
    are_ends_stated |= "next_observations" in table

    padding_row: str = args.padding_row
    if padding_row == "ask" and (table.groups_are_episodes or not is_padding.any()):
        has_rlds_names = any(RLDS_NAME.search(name) for arrays in fields.values() for name in arrays)
        padding_row = convention.infer_padding_row(table, args.time_limit, has_rlds_names)
    is_padding |= convention.align_rows(table, padding_row, args.time_limit)
    if is_padding.any():
        side = "first" if padding_row == "first" else "last"
        table.notes.append(f"Read the {side} row of {is_padding.sum():,} episodes as having a padding action.")
        convention.drop_padding_rows(table, is_padding)
    return are_ends_stated


def check_episodes(episodes: Episodes, args: Args, are_ends_stated: bool) -> None:
    """The invariants of the result, whichever layout and flags produced it."""
    check_size(compute_unpacked_size(episodes))
    trajectories = Trajectories([x["observations"] for x in episodes], [x.get("actions") for x in episodes])
    step_counts = [len(episode.get("actions", episode["observations"][1:])) for episode in episodes]
    fits_time_limit = max(step_counts) <= (args.time_limit or 0)
    if args.jumps != "keep":
        check_no_resets(trajectories, are_ends_stated, fits_time_limit, args.jumps, args.n_envs)
    if args.time_limit and not fits_time_limit:
        raise ConversionError(
            f"episode {np.argmax(step_counts)} would have {max(step_counts):,} steps, but the time limit is "
            f"{args.time_limit:,}.\n{boundaries.COLUMN_HINT}, or give the recording's own limit with --time-limit."
        )
    if args.check_alignment:
        check_action_alignment(trajectories, args.padding_row)


def restore_keys(episodes: Episodes, arrays: NamedArrays) -> None:
    """Without an environment, the order of a Dict observation's keys is unknown, so it stays a dict."""
    keys = [parsed.suffix if (parsed := parse_name(name)) else "" for name in arrays]
    if len(keys) < 2 or any(key.count("/") != 1 or key[1:].isdigit() for key in keys):
        return
    for axis_count in (1, 2):  # The first axis counts either steps or episodes.
        widths = [math.prod(get_shape(value)[axis_count:]) for value in arrays.values()]
        if sum(widths) == episodes[0]["observations"].shape[1]:
            break
    for episode in episodes:
        blocks = np.split(episode["observations"], np.cumsum(widths)[:-1], axis=1)
        episode["observations"] = {key[1:]: block.copy() for key, block in zip(keys, blocks, strict=True)}


def summarize_episodes(episodes: Episodes) -> str:
    key, unit = ("actions", "steps") if "actions" in episodes[0] else ("observations", "observations")
    text = f"{len(episodes)} episodes, {sum(episode.get('terminated', False) for episode in episodes)} terminated"
    if "rewards" in episodes[0]:
        text += f", mean return {np.mean([episode['rewards'].sum(dtype=float) for episode in episodes]):,.1f}"
    return f"{text}. Each has {format_range([len(episode[key]) for episode in episodes])} {unit}."


def convert_recording(args: Args) -> tuple[dict[str, Any], list[str]]:
    """The content of the demonstration file, and the lines of the report."""
    env = None if args.env_id.lower() == "none" else EnvInfo(args.env_id, [*itertools.chain(*args.env_kwargs)])
    args.time_limit = args.time_limit or (env.time_limit if env else None)
    demos: dict[str, Any] = {"format_version": 1} | ({"env_id": args.env_id} if env else {})
    arrays = name_arrays(read_recording(args.source))
    if "expert_return" in arrays and not get_shape(arrays["expert_return"]):
        demos["expert_return"] = float(np.asarray(arrays.pop("expert_return")))
    fields = read_fields(args, arrays, env)
    check_size(compute_unpacked_size(fields))
    ignored = {name: value for name, value in arrays.items() if not any(name in used for used in fields.values())}
    table = build_table(fields, env, args.lengths, args.n_envs, ignored)
    if env and "actions" in table:
        table["actions"] = decode_actions(table["actions"], env)
    are_ends_stated = split_table(table, args, fields, ignored)
    episodes = extract_episodes(table, env, drops_final=args.autoreset == "same-step")
    check_episodes(episodes, args, are_ends_stated)

    # Gymnasium's "terminated" excludes timeouts. "terminal" and "done" often include them.
    is_exact = "terminals" in fields and bool(args.terminals or "terminat" in str([*fields["terminals"]]).lower())
    terminations = find_terminations(table, args.time_limit, args.early_ends, is_exact, env is not None)
    for episode, terminated in zip(episodes, terminations, strict=True):
        if terminated is not None:
            episode["terminated"] = terminated
    if unknown_count := terminations.count(None):
        table.notes.append(f"Omitted `terminated` from {unknown_count:,} episodes of unknown ending. See --early-ends.")

    report = [f"Read {role.replace('_', ' ')} from {format_names(used)}." for role, used in fields.items()]
    report.append(f"Ignored {format_names(ignored, max_count=200)}.")
    report += [*table.notes, f"Wrote {args.out}: {summarize_episodes(episodes)}"]
    if env is None and not args.observations:
        restore_keys(episodes, fields["observations"])
    return demos | {"episodes": episodes}, report


def save_atomically(demos: dict[str, Any], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            with Path(directory, path.name).open("wb") as file:
                pickle.dump(demos, file, protocol=4)
            Path(file.name).replace(path)
    except OSError as error:
        sys.exit(f"Cannot write {path}: {error}")


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if args.out.exists():
        sys.exit(f"{args.out} already exists. Choose another --out.")
    if any(number is not None and number < 1 for number in (*args.lengths, args.time_limit, args.n_envs)):
        sys.exit("--lengths, --time-limit and --n-envs must be at least 1.")
    gc.set_threshold(1_000_000)  # Otherwise garbage collection takes half the time on a file with an array per step.
    try:
        demos, report = convert_recording(args)
    except ConversionError as error:
        sys.exit(f"Cannot convert {args.source}: {error}")
    except ImportError as error:
        sys.exit(f'Cannot convert {args.source}: {error}.\nInstall the readers: pip install pyarrow "minari[hdf5]"')
    except Exception as error:  # A corrupt file can make its library raise anything.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        sys.exit(f"Cannot convert {args.source}: it is corrupt, truncated or in an unknown layout ({cause:.200}).")
    save_atomically(demos, args.out)
    print("\n".join(report))


if __name__ == "__main__":
    main()
