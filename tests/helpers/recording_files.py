"""Helpers of the converter's tests: episodes, the layouts and containers to write them in, and the command."""

import json
import pickle
from collections import OrderedDict, defaultdict

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import torch
from commands import assert_rejected, call_main
from demonstrations import save_pickle


class SpacesOnlyEnv(gym.Env):
    """The converter only reads an environment's spaces and time limit, so this cannot be reset or stepped."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def register_spaces(name, observation_space, action_space, time_limit):
    kwargs = {"observation_space": observation_space, "action_space": action_space}
    gym.register(f"Convert{name}-v0", f"{__name__}:SpacesOnlyEnv", max_episode_steps=time_limit, kwargs=kwargs)
    return f"Convert{name}-v0"


def make_box(*shape):
    return gym.spaces.Box(-9, 9, shape, np.float64)


TIME_LIMIT = 12
BOX_ENV = register_spaces("Box", make_box(3), make_box(2), TIME_LIMIT)
DISCRETE_ENV = register_spaces("Discrete", make_box(3), gym.spaces.Discrete(4), TIME_LIMIT)


def make_episodes(endings=((5, True), (TIME_LIMIT, False), (7, True)), discrete=False, seed=0):
    """One episode of noise for each (length, terminated)."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(length + 1, 3)),
            "actions": rng.integers(4, size=length) if discrete else rng.normal(size=(length, 2)),
            "rewards": rng.normal(size=length),
            "terminated": terminated,
        }
        for length, terminated in endings
    ]


def drop_final_obs(episodes):
    return [episode | {"observations": episode["observations"][:-1]} for episode in episodes]


def select_columns(episode, names):
    """`names` is such as "obs=o act=a": each name, and which column of the episode goes under it."""
    steps = np.arange(len(episode["actions"]))
    last = steps == steps[-1]
    columns = {
        "o": episode["observations"][:-1],
        "all_o": episode["observations"],
        "next_o": episode["observations"][1:],
        "a": episode["actions"],
        "r": episode["rewards"],
        "terminated": last & episode["terminated"],
        "truncated": last & (not episode["terminated"]),
        "last": last,
        "first": steps == 0,
        "step": steps,
    }
    return {name: columns[column] for name, column in (pair.split("=") for pair in names.split())}


def group_by_episode(episodes, names):
    return [select_columns(episode, names) for episode in episodes]


def group_by_key(episodes, names):
    groups = group_by_episode(episodes, names)
    return {name: [group[name] for group in groups] for name in groups[0]}


def concatenate_columns(episodes, names):
    return {name: np.concatenate(arrays) for name, arrays in group_by_key(episodes, names).items()}


def make_episode_ids(episodes):
    return np.repeat(np.arange(len(episodes)), [len(episode["actions"]) for episode in episodes])


def stack_with_padding(episodes, names):
    def pad(rows, episode):
        return np.concatenate([rows, np.zeros((TIME_LIMIT - len(episode["actions"]), *rows.shape[1:]), rows.dtype)])

    return {name: np.stack(list(map(pad, arrays, episodes))) for name, arrays in group_by_key(episodes, names).items()}


def stack_streams(streams):
    """Flat arrays of equal length, as (steps, environments, ...)."""
    return {name: np.stack([stream[name] for stream in streams], axis=1) for name in streams[0]}


def merge_axes(arrays):
    return {name: rows.reshape(-1, *rows.shape[2:]) for name, rows in arrays.items()}


def write_pickle(path, content):
    return save_pickle(path.with_suffix(".pkl"), content)


def write_old_pickle(path, content):
    return save_pickle(path.with_suffix(".pkl"), OrderedDict(content) if isinstance(content, dict) else content, 2)


def write_new_pickle(path, content):
    return save_pickle(
        path.with_suffix(".pkl"), defaultdict(list, content) if isinstance(content, dict) else content, 5
    )


def write_npy(path, content):
    np.save(path.with_suffix(".npy"), content)
    return path.with_suffix(".npy")


def write_npz(path, content):
    np.savez_compressed(path.with_suffix(".npz"), **content)
    return path.with_suffix(".npz")


def write_hdf5(path, content):
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file.update(content)
    return path.with_suffix(".h5")


def write_torch(path, content):
    torch.save(content, path.with_suffix(".pt"))
    return path.with_suffix(".pt")


def to_tensors(content):
    return {name: torch.tensor(rows) for name, rows in content.items()}


def write_tensors(path, content):
    return write_torch(path, to_tensors(content))


def write_pickled_tensors(path, content):
    return write_pickle(path, to_tensors(content))


def write_parquet(path, content):
    pyarrow.parquet.write_table(pa.table({k: v.tolist() for k, v in content.items()}), path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def write_arrow(path, content):
    pyarrow.feather.write_feather(pa.table({k: v.tolist() for k, v in content.items()}), path.with_suffix(".arrow"))
    return path.with_suffix(".arrow")


def to_json(content):
    return json.dumps(content, default=lambda array: array.tolist())


def write_json(path, content):
    path.with_suffix(".json").write_text(to_json(content))
    return path.with_suffix(".json")


def write_json_lines(path, content):
    rows = [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    path.with_suffix(".jsonl").write_text("".join(f"{to_json(row)}\n" for row in rows))
    return path.with_suffix(".jsonl")


def write_csv(path, content):
    columns = {}
    for name, rows in content.items():
        columns |= {name: rows} if rows.ndim == 1 else {f"{name}_{i}": column for i, column in enumerate(rows.T)}
    pyarrow.csv.write_csv(pa.table(columns), path.with_suffix(".csv"))
    return path.with_suffix(".csv")


def convert_file(source, flags="", env_id=BOX_ENV):
    """Writes out.pkl in the working directory, and returns its contents."""
    task = ["--env-id", env_id] if env_id else []
    call_main("convert", source, "--out", "out.pkl", *task, *flags.split())
    with open("out.pkl", "rb") as file:
        return pickle.load(file)


def convert(source, flags="", env_id=BOX_ENV):
    return convert_file(source, flags, env_id)["episodes"]


def get_error(source, flags="", env_id=BOX_ENV):
    return assert_rejected(convert, source, flags, env_id)
