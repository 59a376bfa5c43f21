"""The converter opens each container as its tool wrote it, runs no code from it, and keeps to the size limit."""

import json
import os
import pickle
import re
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import recording_files as files
import torch
from demonstrations import record_episodes, save_pickle
from minari.data_collector import EpisodeBuffer
from project_paths import ROOT
from recording_files import (
    concatenate_columns,
    convert,
    get_error,
    make_box,
    make_episodes,
    register_spaces,
    select_columns,
)

SOURCE = Path("source")
STEPS = "obs=o next_obs=next_o action=a reward=r done=last"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


class ForgedArray:
    def __reduce__(self):
        rebuild, arguments, _ = np.empty(0).__reduce__()
        return rebuild, arguments, (1, (99,), np.dtype(object), False, [1])  # Would read past the list's end.


def test_a_directory_that_imitation_saved():
    """imitation 1.0.1's serialize.save wrote it from these episodes."""
    expected = [
        {
            "observations": np.arange(4 * (length + 1)).reshape(-1, 4) / 64 + i,
            "actions": np.arange(length) % 2,
            "rewards": np.ones(length),
            "terminated": terminated,
        }
        for i, (length, terminated) in enumerate([(3, True), (5, False), (2, True)])
    ]
    np.testing.assert_equal(convert(ROOT / "tests/data/imitation-1.0", env_id="CartPole-v1"), expected)


@pytest.mark.parametrize("write", [files.write_npy, files.write_pickle])
def test_imitations_trajectories_are_read_without_it(write):
    episodes = make_episodes()
    trajectory = type("TrajectoryWithRew", (), {"__module__": "imitation.data.types"})
    content = [trajectory() for _ in episodes]
    for item, episode in zip(content, episodes, strict=True):
        vars(item).update(select_columns(episode, "obs=all_o acts=a rews=r"), terminal=True, infos=None)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("imitation", "imitation.data.types"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(TrajectoryWithRew=trajectory))
        source = write(SOURCE, content)
    np.testing.assert_equal(convert(source), episodes)


def write_minari(episodes, env_id, arrange=np.asarray, **options):
    buffers = [
        EpisodeBuffer(
            observations=arrange(episode["observations"]),
            **select_columns(episode, "actions=a rewards=r terminations=terminated truncations=truncated"),
        )
        for episode in episodes
    ]
    env = gym.make(env_id)
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("test/set-v0", buffers, env, **options)
    return "test/set-v0"


@pytest.mark.parametrize("source", ["test/set-v0", "test/set-v0/data", "test/set-v0/data/main_data.hdf5"])
def test_minari_with_tuple_observations(source, monkeypatch, tmp_path):
    episodes = record_episodes("Blackjack-v1", 12, lambda obs: int(obs[0] < 17))
    write_minari(episodes, "Blackjack-v1", lambda steps: tuple(np.transpose(steps)))
    if source == "test/set-v0":  # As an id, not as a directory
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
    space = gym.make("Blackjack-v1").observation_space
    expected = [e | {"observations": [gym.spaces.flatten(space, obs) for obs in e["observations"]]} for e in episodes]
    np.testing.assert_equal(convert(source, env_id="Blackjack-v1"), expected)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_with_nested_dict_observations(data_format):
    env_id = register_spaces(
        data_format,
        gym.spaces.Dict(arm=gym.spaces.Dict(x=make_box(1), y=make_box(1)), goal=make_box(1)),
        make_box(2),
        12,
    )
    episodes = make_episodes()

    def to_nested_dict(rows):
        return {"goal": rows[:, 2:], "arm": {"y": rows[:, 1:2], "x": rows[:, :1]}}

    source = write_minari(episodes, env_id, to_nested_dict, data_format=data_format)
    np.testing.assert_equal(convert(source, env_id=env_id), episodes)


def test_minari_does_not_make_the_environment_that_a_dataset_names():
    source = write_minari(record_episodes("CartPole-v1", 1, lambda _: 0), "CartPole-v1")
    path = Path(source, "data", "metadata.json")
    metadata = json.loads(path.read_text())
    del metadata["observation_space"]
    path.write_text(json.dumps(metadata))
    assert "Nothing was executed" in get_error(source, env_id="CartPole-v1")


def test_torchs_format_before_zip():
    episodes = make_episodes()
    torch.save(files.to_tensors(concatenate_columns(episodes, STEPS)), SOURCE, _use_new_zipfile_serialization=False)
    np.testing.assert_equal(convert(SOURCE), episodes)


@pytest.mark.parametrize("write", [files.write_npz, files.write_json, files.write_csv])
def test_hidden_files_in_a_directory_are_ignored(write):
    episodes = make_episodes()
    SOURCE.mkdir()
    for index, columns in enumerate(files.group_by_episode(episodes, STEPS)):
        path = write(SOURCE / f"episode_{index}", columns)
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
    np.testing.assert_equal(convert(SOURCE), episodes)


def test_hdf5_links_are_followed():
    episodes = make_episodes()
    columns = concatenate_columns(episodes, STEPS)
    other = files.write_hdf5(Path("other"), {"controls": columns["action"]})
    with h5py.File("linked.h5", "w") as file:
        file.update({f"archive/{index}_x": columns[name] for index, name in enumerate(["reward", "done"])})
        file.update(obs=columns["obs"], next_obs=columns["next_obs"], done=file["archive/1_x"])
        file.update(reward=h5py.SoftLink("/archive/0_x"), action=h5py.ExternalLink(other, "controls"))
        file["archive/cycle"] = h5py.SoftLink("/")
    np.testing.assert_equal(convert("linked.h5"), episodes)
    Path("out.pkl").unlink()
    other.unlink()
    assert re.search("action is a broken link.*other.h5", get_error("linked.h5"))


def test_episodes_dumped_one_after_another():
    episodes = make_episodes()
    SOURCE.write_bytes(b"".join(map(pickle.dumps, episodes)))
    np.testing.assert_equal(convert(SOURCE), episodes)


CLEAN = "obs0,obs1,action,reward,done\n-0.5,0.25,2,-1,0\n-0.25,0.125,0,-1.5,0\n0.5,1e-05,2,-1,1\n"
SPREADSHEETS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces under a comment": "# " + CLEAN.replace(",", "   "),
    "padded cells": CLEAN.replace(",", " , ").upper(),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "title and units": "Run 7,,,,\n,,,,\n" + CLEAN.replace("done\n", "done\nm,m/s,,,\n"),
    "empty rows and columns": CLEAN.replace("\n", ",\n,,,,,\n"),
    "booleans": CLEAN.replace(",0\n", ", FALSE\n").replace(",1\n", ", TRUE\n"),
    "reversed columns": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    "index and notes": "".join(f"{i or ''},{line},note\n" for i, line in enumerate(CLEAN.splitlines())),
    "vectors in cells": 'obs,action,reward,done\n"[-0.5, 0.25]",2,-1,0\n[-0.25  0.125],0,-1.5,0\n[ 0.5 1e-05],2,-1,1',
    "wrapped cells": 'obs,action,reward,done\n"[-0.5\n0.25]",2,-1,0\n"[-0.25\n0.125]",0,-1.5,0\n"[0.5\n1e-05]",2,-1,1',
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_csv_as_a_spreadsheet_saves_it(form):
    Path("log.CSV").write_bytes(SPREADSHEETS[form].encode())
    observations = [[-0.5, 0.25], [-0.25, 0.125], [0.5, 1e-5]]
    expected = {"observations": observations, "actions": [2, 0, 2], "rewards": [-1, -1.5, -1], "terminated": True}
    np.testing.assert_equal(convert("log.CSV", env_id="MountainCar-v0"), [expected])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.pkl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.pkl", b"", "empty"),
        ("a.pkl", pickle.dumps(make_episodes())[:-50], "truncated"),
        ("a.pkl", pickle.dumps({"obs": ForgedArray()}), "does not match"),
        ("a.json", b'{"obs": [[0.5, 0', "not valid JSON"),
        ("a.jsonl", b'{"obs": [0.5, 0]}\n\n{"obs": [0.5, 0],}\n', "line 3"),
        ("a.csv", CLEAN.replace(",1\n", ",\n").encode(), "dones contain nan at row 2"),
        ("a.gz", b"\x1f\x8b\x08", "Unpack it"),
        ("a.csv", CLEAN.replace("-0.25", "#REF!").encode(), "obs0 must be numbers such as -1.5"),
        ("a.csv", CLEAN.replace("-0.25", "").encode(), "missing or infinite value at step 1"),
        ("a.csv", CLEAN.replace(",0,-1.5", ",7,-1.5").encode(), "actions contain 7"),
        ("a.csv", CLEAN.replace("obs1", "obs0").encode(), "two columns"),
        ("a.csv", CLEAN.replace("reward,", "").encode(), "does not match"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_rejected_and_nothing_is_written(name, content, expected):
    Path(name).write_bytes(content)
    assert expected in get_error(name, env_id="MountainCar-v0")
    assert os.listdir() == [name]


@pytest.mark.parametrize("write", [files.write_pickle, files.write_npy, files.write_npz, files.write_torch])
@pytest.mark.parametrize("key", ["obs", "arr_0"])
def test_no_code_is_run(write, key):
    message = get_error(write(SOURCE, {key: np.array([Payload()])}))
    assert "Nothing was executed" in message and "np.savez" in message and not Path("executed").exists()


def test_arrays_that_are_not_needed_are_not_read():
    episodes = make_episodes()
    objects = {"infos": np.array([Payload()]), "extras": np.array([Payload()])}
    np.testing.assert_equal(convert(files.write_npz(SOURCE, concatenate_columns(episodes, STEPS) | objects)), episodes)
    Path("out.pkl").unlink()
    with h5py.File(files.write_hdf5(SOURCE, concatenate_columns(episodes, STEPS)), "a") as file:
        file.create_dataset("camera", (24, 2**40), "u1", chunks=(1, 64))
    np.testing.assert_equal(convert(SOURCE.with_suffix(".h5")), episodes)


def write_huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("obs", (2**40, 3), "f4", chunks=(64, 3))


def write_huge_npz(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("obs.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (2**40, 3)})


def write_huge_pickle(path):
    save_pickle(path, [[[[[0.5] * 1000] * 1000] * 1000] * 1000])


def write_huge_tensor(path):
    torch.save({"obs": torch.zeros(1, 3).expand(2**40, 3)}, path)


@pytest.mark.parametrize("write", [write_huge_hdf5, write_huge_npz, write_huge_pickle, write_huge_tensor])
def test_a_small_file_that_unpacks_past_the_limit_is_rejected(write):
    write(SOURCE)
    assert "limit of 2 GiB" in get_error(SOURCE)


@pytest.mark.parametrize("write", [files.write_parquet, files.write_arrow, files.write_csv, files.write_npz])
def test_a_table_past_the_limit_is_rejected_though_its_large_column_is_ignored(write, monkeypatch):
    monkeypatch.setattr("recordings.arrays.MAX_BYTES", 50_000)
    assert "the limit" in get_error(write(SOURCE, {"unknown": np.zeros(50_000)}))


def test_an_existing_file_is_not_overwritten():
    Path("out.pkl").write_text("mine")
    assert "already exists" in get_error(files.write_pickle(SOURCE, make_episodes()))
    assert Path("out.pkl").read_text() == "mine"


def test_a_missing_source_environment_or_package_is_named(monkeypatch):
    assert "no file" in get_error("typo.npz")
    assert "no file" in get_error("typo/set-v0")
    source = files.write_hdf5(SOURCE, concatenate_columns(make_episodes(), STEPS))
    assert "--env-id" in get_error(source, env_id="Typo-v0")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "pip install" in get_error(source)


def test_it_runs_in_a_package_without_torch_and_leaves_only_its_output():
    Path("log.csv").write_text(CLEAN)
    command = [sys.executable, "-X", "importtime", "-m", "tools.convert", "log.csv", "--out", "new/demos.pkl"]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, capture_output=True)
    assert b" numpy\n" in process.stderr and b" torch\n" not in process.stderr
    assert sorted(map(Path.as_posix, Path().rglob("*"))) == ["log.csv", "new", "new/demos.pkl"]
