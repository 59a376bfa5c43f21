"""The converter never writes a transition that did not happen, and the flags that it suggests do not make it."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import recording_files as files
from demonstrations import drop_key, record_episodes
from hypothesis import given, settings
from hypothesis import strategies as st
from recording_files import concatenate_columns, convert, drop_final_obs, get_error, group_by_episode, write_npz

SOURCE = Path("source")
CARTPOLE, MOUNTAIN_CAR, PENDULUM, POINT = "CartPole-v1", "MountainCar-v0", "Pendulum-v1", "toy_envs:Point-v0"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_pendulum_action(obs):
    cos, sin, velocity = obs
    energy_error = 15 - velocity**2 / 2 - 15 * cos
    torque = -10 * np.arctan2(sin, cos) - 2 * velocity if cos > 0.85 else 2 * np.sign(velocity * energy_error)
    return np.float32([np.clip(torque, -2, 2)])


POLICIES = {
    CARTPOLE: lambda obs: int(obs[2] + 0.5 * obs[3] > 0.06),  # Falls after about 170 steps.
    MOUNTAIN_CAR: lambda obs: 2 * int(obs[1] >= 0),
    PENDULUM: get_pendulum_action,
    POINT: None,
}


@functools.cache
def get_episodes(env_id):
    return record_episodes(env_id, 8, POLICIES.get(env_id))


def pad_episode(episode, action_side, reward_side, value):
    """One row per observation, with `value` as the first or last action and reward."""
    columns = {"observation": episode["observations"]}
    for name, side in ("action", action_side), ("reward", reward_side):
        rows = episode[f"{name}s"]
        padding = np.full((1, *rows.shape[1:]), value)
        columns[name] = np.concatenate([padding, rows] if side == "first" else [rows, padding])
    return columns


def concatenate_groups(groups):
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def add_rlds_flags(columns, episode):
    is_last = np.arange(len(columns["observation"])) == len(episode["actions"])
    return columns | {"is_first": is_last[::-1], "is_last": is_last, "is_terminal": is_last & episode["terminated"]}


# --- Padded rows ---
@pytest.mark.parametrize(
    ("env_id", "reward_side"),
    [(CARTPOLE, "last"), (MOUNTAIN_CAR, "last"), (MOUNTAIN_CAR, "first"), (PENDULUM, "first")],
)
@pytest.mark.parametrize("arrange", [concatenate_groups, list])
def test_rlds_flags_need_no_options(env_id, reward_side, arrange):
    episodes = get_episodes(env_id)
    groups = [add_rlds_flags(pad_episode(episode, "last", reward_side, 0), episode) for episode in episodes]
    np.testing.assert_equal(convert(files.write_pickle(SOURCE, arrange(groups)), env_id=env_id), episodes)


def test_rlds_flags_without_padding_lose_no_step():
    episodes = get_episodes(MOUNTAIN_CAR)
    columns = concatenate_columns(episodes, "obs=o action=a reward=r is_first=first is_last=last is_terminal=last")
    source = write_npz(SOURCE, columns)
    assert "--padding-row" in get_error(source, env_id=MOUNTAIN_CAR)
    np.testing.assert_equal(convert(source, "--padding-row none", MOUNTAIN_CAR), drop_final_obs(episodes))


def test_step_types():
    episodes = get_episodes(PENDULUM)
    step_types = {"step_type": np.r_[0, np.ones(199), 2]}
    groups = [pad_episode(episode, "last", "first", 0) | step_types for episode in episodes]
    np.testing.assert_equal(convert(write_npz(SOURCE, concatenate_groups(groups)), env_id=PENDULUM), episodes)


@pytest.mark.parametrize("side", ["first", "last"])
@pytest.mark.parametrize(("env_id", "value"), [(PENDULUM, np.nan), (PENDULUM, 0), (CARTPOLE, -1), (CARTPOLE, np.nan)])
def test_padding_that_cannot_be_an_action_is_aligned(side, env_id, value):
    episodes = get_episodes(env_id)
    source = files.write_pickle(SOURCE, [pad_episode(episode, side, side, value) for episode in episodes])
    np.testing.assert_equal(convert(source, "--early-ends terminated", env_id), episodes)


def test_zero_padding_of_discrete_actions_requires_a_flag():
    episodes = get_episodes(MOUNTAIN_CAR)
    SOURCE.mkdir()
    for index, episode in enumerate(episodes):  # Dreamer's file names
        name = f"2024010{index}T120000-{'abcdefab'[index] * 32}-{len(episode['actions'])}"
        write_npz(SOURCE / name, pad_episode(episode, "first", "first", 0))
    assert "--padding-row first" in get_error(SOURCE, env_id=MOUNTAIN_CAR)
    np.testing.assert_equal(convert(SOURCE, "--padding-row first --early-ends terminated", MOUNTAIN_CAR), episodes)


@pytest.mark.parametrize("side", ["first", "last"])
def test_zero_padding_without_rewards_requires_a_flag(side):
    episodes = get_episodes(MOUNTAIN_CAR)
    source = files.write_pickle(SOURCE, drop_key([pad_episode(x, side, side, 0) for x in episodes], "reward"))
    assert re.findall(r"--padding-row (\w+)", get_error(source, env_id=MOUNTAIN_CAR)) == [side]
    converted = convert(source, f"--padding-row {side} --early-ends terminated", MOUNTAIN_CAR)
    np.testing.assert_equal(converted, drop_key(episodes, "rewards"))


def test_a_first_row_that_repeats_the_first_action_requires_a_flag():
    episodes = get_episodes(MOUNTAIN_CAR)
    groups = [pad_episode(episode, "first", "first", 0) for episode in episodes]
    for group in groups:
        group["action"][0] = group["action"][1]
    source = files.write_pickle(SOURCE, groups)
    assert "--padding-row first" in get_error(source, env_id=MOUNTAIN_CAR)
    np.testing.assert_equal(convert(source, "--padding-row first --early-ends terminated", MOUNTAIN_CAR), episodes)


def test_json_lines_whose_reset_rows_have_no_action():
    episodes = get_episodes(POINT)
    rows = []
    for episode in episodes:
        rows.append({"obs": episode["observations"][0]})
        steps = zip(episode["observations"][1:], episode["actions"], episode["rewards"], strict=True)
        rows += [{"obs": obs, "action": action, "reward": reward} for obs, action, reward in steps]
    Path("log.jsonl").write_text("\n".join(map(files.to_json, rows)))
    np.testing.assert_equal(convert("log.jsonl", env_id=POINT), episodes)


def test_parquet_with_null_actions():
    episodes = get_episodes(PENDULUM)
    columns = concatenate_groups([pad_episode(episode, "first", "first", np.nan) for episode in episodes])
    columns["action"] = np.array([None if np.isnan(row[0]) else row.tolist() for row in columns["action"]], object)
    np.testing.assert_equal(convert(files.write_parquet(SOURCE, columns), env_id=PENDULUM), episodes)


def test_a_log_without_the_reset_observation_loses_only_its_first_step():
    episodes = get_episodes(PENDULUM)
    source = write_npz(SOURCE, concatenate_columns(episodes, "obs=next_o action=a reward=r done=last"))
    assert "--padding-row first" in get_error(source, env_id=PENDULUM)
    expected = [x | {key: x[key][1:] for key in ("observations", "actions", "rewards")} for x in episodes]
    np.testing.assert_equal(convert(source, "--padding-row first", PENDULUM), expected)
    Path("out.pkl").unlink()
    assert len(convert(source, "--no-check-alignment", PENDULUM)[0]["actions"]) == 200


def test_a_wrong_padding_row_is_rejected():
    groups = [pad_episode(episode, "last", "last", 0) for episode in get_episodes(PENDULUM)]
    source = files.write_pickle(SOURCE, groups)
    assert "precedes its effect" in get_error(source, "--padding-row first", PENDULUM)
    assert "201 steps, but the time limit is 200" in get_error(source, "--padding-row none", PENDULUM)


def test_idle_steps_at_both_ends_are_not_padding():
    episodes = drop_key(files.make_episodes([(10, True)] * 8), "rewards")
    for episode in episodes:
        episode["actions"][[0, 1, -2, -1]] = 0
    source = files.write_pickle(SOURCE, drop_final_obs(episodes))
    np.testing.assert_equal(convert(source), drop_final_obs(episodes))


def test_a_zero_reward_on_the_terminal_step_is_not_padding():
    episodes = record_episodes("Acrobot-v1", 4, lambda obs: 2 * int(obs[5] > 0))
    assert all(episode["rewards"][-1] == 0 for episode in episodes)
    source = write_npz(SOURCE, concatenate_columns(episodes, "obs=o action=a reward=r terminated=terminated"))
    np.testing.assert_equal(convert(source, env_id="Acrobot-v1"), drop_final_obs(episodes))


# --- Boundaries ---
@pytest.mark.parametrize("env_id", [PENDULUM, None])
def test_jumps_cut_finds_resets_that_look_like_ordinary_steps(env_id):
    episodes = record_episodes(PENDULUM, 50, get_pendulum_action, seed=0)
    obs, actions = concatenate_columns(episodes, "obs=o actions=a").values()
    noise = np.random.default_rng(0).normal(0, 0.7, actions.shape)
    source = files.write_npy(SOURCE, np.c_[obs, actions + noise])
    converted = convert(source, "--observations 0:3 --actions 3:4 --jumps cut", env_id)
    np.testing.assert_equal([x["observations"] for x in converted], [x["observations"][:-1] for x in episodes])


@pytest.mark.parametrize("env_id", [PENDULUM, None])
def test_one_episode_id_across_resets_is_rejected(env_id):
    columns = concatenate_columns(get_episodes(PENDULUM), "observation.state=o action=a next.reward=r")
    source = files.write_parquet(SOURCE, columns | {"episode_index": np.zeros(1600, int)})
    assert "reset after step 199 of episode 0," in get_error(source, env_id=env_id)


def test_rows_sorted_by_time_require_the_id_column():
    episodes = get_episodes(MOUNTAIN_CAR)
    columns = concatenate_columns(episodes, "time=step obs=o action=a reward=r")
    columns["id"] = files.make_episode_ids(episodes)
    order = np.argsort(columns["time"], kind="stable")
    source = files.write_csv(SOURCE, {name: rows[order] for name, rows in columns.items()})
    assert get_error(source, env_id=MOUNTAIN_CAR).endswith("Pass --episode-ids id")
    assert "not a multiple" in get_error(source, "--n-envs 8 --jumps cut", MOUNTAIN_CAR)
    converted = convert(source, "--episode-ids id --early-ends terminated", MOUNTAIN_CAR)
    for episode, expected in zip(converted, drop_final_obs(episodes), strict=True):
        np.testing.assert_equal(episode | {"observations": np.float32(episode["observations"])}, expected)


@pytest.mark.parametrize("is_shuffled", [False, True], ids=["descending", "shuffled"])
def test_rows_out_of_time_order_are_rejected(is_shuffled):
    episodes = get_episodes(PENDULUM)
    columns = concatenate_columns(episodes, "timestamp=step obs=o action=a")
    columns |= {"timestamp": 0.05 * columns["timestamp"], "episode": files.make_episode_ids(episodes)}
    order = np.random.default_rng(0).permutation(1600) if is_shuffled else np.argsort(-columns["timestamp"])
    source = files.write_parquet(SOURCE, {name: rows[order] for name, rows in columns.items()})
    assert "not in time order" in get_error(source, env_id=PENDULUM)


def test_episodes_that_reuse_an_id_are_not_merged_by_their_times():
    episodes = get_episodes(PENDULUM)
    columns = concatenate_columns(episodes, "t=step obs=o action=a reward=r")
    columns["t"] = 0.05 * columns["t"] + np.random.default_rng(0).uniform(0, 0.01, 1600)
    source = write_npz(SOURCE, columns | {"episode": files.make_episode_ids(episodes) % 4})
    np.testing.assert_equal(convert(source, env_id=PENDULUM), drop_final_obs(episodes))


@pytest.mark.parametrize(
    ("write", "extras"),
    [(files.write_json, {}), (write_npz, {"step": np.arange(200)}), (write_npz, {"episode_returns": np.ones(8)})],
)
def test_steps_by_environments_are_not_read_as_episodes(write, extras):
    episodes = get_episodes(PENDULUM)
    columns = files.stack_streams(group_by_episode(episodes, "obs=o action=a reward=r done=last"))
    source = write(SOURCE, columns | extras)
    assert "--n-envs 8" in get_error(source, env_id=PENDULUM)
    np.testing.assert_equal(convert(source, "--n-envs 8", PENDULUM), drop_final_obs(episodes))


def test_an_id_column_is_found_from_the_times_alone():
    episodes = files.make_episodes()  # White noise, whose motion shows nothing
    columns = concatenate_columns(episodes, "t=step obs=o action=a reward=r done=last")
    columns["robot"] = np.array(["a", "b", "c"])[files.make_episode_ids(episodes)]
    order = np.argsort(columns["t"], kind="stable")
    source = write_npz(SOURCE, {name: rows[order] for name, rows in columns.items()})
    assert get_error(source).endswith("Pass --episode-ids robot")
    np.testing.assert_equal(convert(source, "--episode-ids robot"), drop_final_obs(episodes))


def test_episodes_are_not_split_at_a_limit_that_they_continue_through():
    source = write_npz(SOURCE, concatenate_columns(get_episodes(PENDULUM), "obs=o action=a done=last"))
    assert "200 steps, but the time limit is 150" in get_error(source, "--time-limit 150", PENDULUM)


@pytest.mark.parametrize("filler", ["zeros", "NaN", "copy", "-1"])
def test_filler_in_place_of_the_final_observation_is_omitted(filler):
    episodes = get_episodes(CARTPOLE)
    groups = group_by_episode(episodes, "obs=o new_obs=next_o actions=a rewards=r terminated=terminated")
    for group in groups[::2]:
        last_obs = group["obs"][-1]
        row = {"zeros": 0 * last_obs, "NaN": np.nan * last_obs, "copy": last_obs, "-1": 0 * last_obs - 1}[filler]
        group["new_obs"] = np.vstack([group["new_obs"][:-1], row])
    expected = [*episodes]
    expected[::2] = drop_final_obs(episodes[::2])
    np.testing.assert_equal(convert(write_npz(SOURCE, concatenate_groups(groups)), env_id=CARTPOLE), expected)


@pytest.mark.parametrize("scale", [0, 1], ids=["zeros", "copy"])
def test_filler_in_a_padding_row_is_omitted(scale):
    episodes = get_episodes(PENDULUM)
    groups = [add_rlds_flags(pad_episode(episode, "last", "last", 0), episode) for episode in episodes]
    columns = concatenate_groups(groups)
    last_rows = np.flatnonzero(columns["is_last"])
    columns["observation"][last_rows] = scale * columns["observation"][last_rows - 1]
    np.testing.assert_equal(convert(write_npz(SOURCE, columns), env_id=PENDULUM), drop_final_obs(episodes))


def test_a_goal_with_equal_coordinates_is_not_filler():
    (episode,) = files.make_episodes([(4, True)])
    episode["observations"] = np.linspace([0, 0.5, 0.25], [1, 1, 1], 5)
    np.testing.assert_equal(convert(files.write_pickle(SOURCE, [episode])), [episode])


def test_a_final_observation_from_an_unrecorded_reset_is_rejected():
    episodes, others = get_episodes(CARTPOLE)[:4], get_episodes(CARTPOLE)[4:]
    corrupted = [
        episode | {"observations": np.vstack([episode["observations"][:-1], other["observations"][0]])}
        for episode, other in zip(episodes, others, strict=True)
    ]
    source = files.write_pickle(SOURCE, corrupted)
    assert "--autoreset same-step" in get_error(source, env_id=CARTPOLE)
    np.testing.assert_equal(convert(source, "--autoreset same-step", CARTPOLE), drop_final_obs(episodes))


# --- Encodings ---
@pytest.mark.parametrize("write", [files.write_npy, files.write_json])
@pytest.mark.parametrize("env_id", [MOUNTAIN_CAR, PENDULUM])
def test_rows_of_objects(write, env_id):
    episodes = get_episodes(env_id)
    columns = concatenate_columns(episodes, "obs=o next_obs=next_o action=a reward=r done=last")
    source = write(SOURCE, np.array(list(zip(*columns.values(), strict=True)), dtype=object))
    flags = "--observations 0 --next-observations 1 --actions 2 --rewards 3 --terminals 4"
    np.testing.assert_equal(convert(source, flags, env_id), episodes)


@pytest.mark.parametrize(
    ("env_id", "sizes"),
    [(MOUNTAIN_CAR, [3]), ("toy_envs:MultiDiscrete-v0", [3, 3]), ("toy_envs:MultiBinary-v0", [2, 2])],
)
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_discrete_actions(env_id, sizes, is_one_hot):
    episodes = get_episodes(env_id)
    columns = concatenate_columns(episodes, "obs=o next_obs=next_o action=a reward=r done=last")
    components = columns["action"].reshape(-1, len(sizes)).T
    if is_one_hot:
        columns["action"] = np.hstack([np.eye(size)[values] for size, values in zip(sizes, components, strict=True)])
    converted = convert(write_npz(SOURCE, columns), env_id=env_id)
    np.testing.assert_equal(converted, episodes)
    assert converted[0]["actions"].dtype == np.int64
    Path("out.pkl").unlink()
    source = write_npz(SOURCE, columns | {"action": 0.9 * columns["action"]})
    assert ("not one-hot" if is_one_hot else "integers from 0 to") in get_error(source, env_id=env_id)


def test_terminal_codes_mark_ends_of_unknown_cause():
    episodes = files.make_episodes()
    columns = concatenate_columns(episodes, "states=o actions=a reward=r terminated=terminated truncated=truncated")
    columns["terminal"] = columns.pop("terminated") + 2 * columns.pop("truncated")
    source = write_npz(SOURCE, columns)
    assert "why 2 of 3 episodes end" in get_error(source)
    np.testing.assert_equal(convert(source, "--early-ends terminated"), drop_final_obs(episodes))


# --- Suggested flags ---
PADDINGS = [None, *((side, side, value) for side in ("first", "last") for value in (0, np.nan)), ("last", "first", 0)]
MARKERS = ["nothing", "done", "starts", "episode", "one id", "RLDS", "groups", "sorted by time", "interleaved"]


def make_recording(episodes, padding, marker):
    if padding:
        groups = [pad_episode(episode, *padding) for episode in episodes]
    else:
        groups = group_by_episode(episodes, "observation=o action=a reward=r")
    for index, (group, episode) in enumerate(zip(groups, episodes, strict=True)):
        steps = np.arange(len(group["observation"]))
        is_last = steps == steps[-1]
        group |= {
            "done": {"done": is_last},
            "starts": {"episode_start": steps == 0},
            "episode": {"episode": 0 * steps + index},
            "one id": {"episode": 0 * steps},
            "RLDS": add_rlds_flags({"observation": group["observation"]}, episode) if padding else {"last": is_last},
            "sorted by time": {"time": steps, "run": 0 * steps + index},
            "interleaved": {"time": steps, "done": is_last},
        }.get(marker, {})
    if marker == "groups":
        return groups
    columns = concatenate_groups(groups)
    order = np.argsort(columns["time"], kind="stable") if "time" in columns else slice(None)
    return {name: rows[order] for name, rows in columns.items()}


def follow_suggestions(source, flags, env_id):
    """Yield the result of every chain of suggested flags that ends without an error."""
    try:
        yield convert(source, " ".join(f"{flag} {value}" for flag, value in flags.items()), env_id)
        Path("out.pkl").unlink()
    except SystemExit as error:
        assert "corrupt" not in error.code and not Path("out.pkl").exists()
        pattern = r"(--(?:jumps|padding-row|autoreset|n-envs|time-limit|lengths)|(?<=Pass )--[a-z-]+) ([a-z0-9][\w-]*)"
        for flag, value in re.findall(pattern, error.code):
            if flag not in flags:
                yield from follow_suggestions(source, flags | {flag: value}, env_id)


def check_suggestions(env_id, episode_count, padding, marker, has_rewards, has_env):
    """Returns the number of successful conversions, each of which must be the true episodes."""
    episodes = get_episodes(env_id)[:episode_count]
    source = files.write_pickle(SOURCE, make_recording(episodes, padding, marker))
    flags = {"--early-ends": "terminated" if episodes[0]["terminated"] else "truncated"}  # Only the user knows this.
    expected = episodes if padding else drop_final_obs(episodes)
    if not has_rewards:
        flags["--rewards"] = "none"
        expected = drop_key(expected, "rewards")
    results = list(follow_suggestions(source, flags, env_id if has_env else None))
    for result in results:
        np.testing.assert_equal(result, expected)
    return len(results)


@settings(max_examples=50)
@given(st.sampled_from(list(POLICIES)), st.integers(3, 8), st.sampled_from(PADDINGS), st.sampled_from(MARKERS))
def test_every_suggested_flag_leads_to_the_true_episodes_or_another_error(env_id, episode_count, padding, marker):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        success_count = check_suggestions(env_id, episode_count, padding, marker, has_rewards=True, has_env=True)
    assert success_count or marker == "interleaved"  # Interleaved episodes of unequal lengths have no solution.
