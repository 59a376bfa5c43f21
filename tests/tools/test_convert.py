"""Episodes written in another tool's layout convert back exactly, or are rejected with the flag that resolves it."""

import contextlib
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import recording_files as files
from demonstrations import record_episodes
from hypothesis import given, settings
from hypothesis import strategies as st
from recording_files import (
    BOX_ENV,
    DISCRETE_ENV,
    TIME_LIMIT,
    concatenate_columns,
    convert,
    convert_file,
    drop_final_obs,
    get_error,
    group_by_episode,
    group_by_key,
    make_box,
    make_episode_ids,
    make_episodes,
    merge_axes,
    register_spaces,
    stack_streams,
    stack_with_padding,
    write_csv,
    write_hdf5,
    write_npz,
    write_pickle,
)

SOURCE = Path("source")
PICKLES = [write_pickle, files.write_old_pickle, files.write_new_pickle, files.write_npy, files.write_torch]
PICKLES_AND_JSON = [*PICKLES, files.write_json]
ARRAYS = [*PICKLES_AND_JSON, write_npz, write_hdf5, files.write_tensors, files.write_pickled_tensors]
TABLES = [*ARRAYS, files.write_parquet, files.write_arrow, files.write_json_lines, write_csv]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_lengths(episodes):
    return np.array([len(episode["actions"]) for episode in episodes])


def drop_rewards(episodes):
    return [{key: value for key, value in episode.items() if key != "rewards"} for episode in episodes]


def to_step_list(episodes):
    arrays = concatenate_columns(episodes, "obs=o action=a reward=r next_obs=next_o done=last")
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def to_iq_learn(episodes):
    arrays = group_by_key(episodes, "states=o next_states=next_o actions=a rewards=r dones=last")
    return {name: list(map(tuple, lists)) for name, lists in arrays.items()} | {
        "lengths": get_lengths(episodes).tolist()
    }


def to_imitation(episodes):
    per_episode = {"indices": get_lengths(episodes).cumsum()[:-1], "terminal": np.ones(len(episodes), bool)}
    return concatenate_columns(episodes, "obs=all_o acts=a rews=r") | per_episode


def to_robomimic(episodes):
    groups = group_by_episode(episodes, "obs/state=o next_obs/state=next_o actions=a rewards=r dones=last")
    return {f"data/demo_{i}/{name}": rows for i, group in enumerate(groups) for name, rows in group.items()}


def to_d3rlpy_2(episodes):
    return {f"{name}_{i}": rows for i, episode in enumerate(episodes) for name, rows in episode.items()}


def to_lerobot(episodes):
    names = "observation.state=o action=a next.reward=r next.done=terminated frame_index=step"
    return concatenate_columns(episodes, names) | {"episode_index": make_episode_ids(episodes)}


def make_flat_layout(names):
    return lambda episodes: concatenate_columns(episodes, names)


# Each layout's function, its containers, and whether it keeps the observation after an episode's last step.
LAYOUTS = {
    "own": (lambda episodes: {"episodes": episodes}, PICKLES_AND_JSON, True),
    "cs285": (
        lambda e: group_by_episode(e, "observation=o next_observation=next_o action=a reward=r terminal=last"),
        PICKLES_AND_JSON,
        True,
    ),
    "object array": (lambda episodes: {"arr_0": np.array(episodes)}, [write_npz], True),
    "list of steps": (to_step_list, PICKLES_AND_JSON, True),
    "steps in episodes": (lambda episodes: [to_step_list([e]) for e in episodes], [write_pickle], True),
    "iq-learn": (to_iq_learn, PICKLES_AND_JSON, True),
    "imitation": (to_imitation, ARRAYS, True),
    "robomimic": (to_robomimic, [write_hdf5], True),
    "d3rlpy 2": (to_d3rlpy_2, [write_hdf5, write_npz], True),
    "padded": (lambda e: stack_with_padding(e, "obs=all_o acs=a rews=r dones=last"), ARRAYS, True),
    "padded with lengths": (
        lambda e: stack_with_padding(e, "states=o actions=a rewards=r dones=last") | {"lengths": get_lengths(e)},
        ARRAYS,
        False,
    ),
    "lerobot": (to_lerobot, TABLES[:-1], False),
    "d4rl": (
        make_flat_layout("observations=o actions=a rewards=r terminals=terminated timeouts=truncated"),
        TABLES,
        False,
    ),
    "no timeouts": (make_flat_layout("observations=o actions=a rewards=r terminals=terminated"), TABLES, False),
    "d3rlpy 1": (
        make_flat_layout("observations=o actions=a rewards=r terminals=terminated episode_terminals=last"),
        TABLES,
        False,
    ),
    "tianshou": (
        make_flat_layout("obs=o act=a rew=r obs_next=next_o terminated=terminated truncated=truncated done=last"),
        TABLES,
        True,
    ),
    "buffer": (make_flat_layout("State=o Action=a Reward=r nextState=next_o Done=terminated"), TABLES, True),
    "spinning up": (make_flat_layout("obs=o obs2=next_o act=a rew=r done=last"), [write_npz], True),
    "step counter": (make_flat_layout("obs=o action=a reward=r terminated=terminated t=step"), TABLES, False),
}


def check_layout(layout, write, episodes, env_id, flags=""):
    arrange, _, keeps_final = LAYOUTS[layout]
    converted = convert(write(SOURCE, arrange(episodes)), flags, env_id)
    np.testing.assert_equal(converted, episodes if keeps_final else drop_final_obs(episodes))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_converts_from_each_container(layout):
    for i, write in enumerate(LAYOUTS[layout][1]):
        check_layout(layout, write, make_episodes(discrete=i % 2), DISCRETE_ENV if i % 2 else BOX_ENV)
        Path("out.pkl").unlink()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(st.integers(2, TIME_LIMIT), min_size=1, max_size=12), st.booleans(), st.integers(0, 999))
def test_random_episodes_convert_back_exactly(data, lengths, discrete, seed):
    episodes = make_episodes([(length, length < TIME_LIMIT) for length in lengths], discrete, seed)
    layout = data.draw(st.sampled_from(list(LAYOUTS)))
    write = data.draw(st.sampled_from(LAYOUTS[layout][1]))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        check_layout(layout, write, episodes, DISCRETE_ENV if discrete else BOX_ENV, "--early-ends terminated")


def test_the_file_and_the_report(capsys):
    episodes = make_episodes()
    content = concatenate_columns(episodes, "obs=o act=a rew=r done=last battery=step") | {"expert_return": 7}
    demos = convert_file(write_pickle(SOURCE, content))
    assert demos | {"episodes": 0} == {"format_version": 1, "env_id": BOX_ENV, "expert_return": 7, "episodes": 0}
    assert Path("out.pkl").read_bytes().startswith(b"\x80\x04") and b"recording" not in Path("out.pkl").read_bytes()
    report = capsys.readouterr().out
    mean_return = np.mean([episode["rewards"].sum() for episode in episodes])
    assert "Read actions from act.\n" in report and "Ignored battery.\n" in report
    assert f"3 episodes, 2 terminated, mean return {mean_return:.1f}" in report


def test_next_observations_show_the_cuts_that_no_flag_does():
    episodes = make_episodes([(TIME_LIMIT - 1, False), (4, True), (TIME_LIMIT - 1, False), (TIME_LIMIT + 3, False)])
    source = write_npz(
        SOURCE, concatenate_columns(episodes, "obs=o actions=a rewards=r next_obs=next_o terminals=terminated")
    )
    assert "would have 15 steps, but the time limit is 12" in get_error(source)
    np.testing.assert_equal(convert(source, "--time-limit 15"), episodes)


@pytest.mark.parametrize("arrange", [merge_axes, dict], ids=["interleaved", "steps by environments"])
@pytest.mark.parametrize("names", ["next_obs=next_o", ""])
def test_environments_that_are_interleaved_are_separated(arrange, names):
    episodes = make_episodes([(5, True), (7, True), (TIME_LIMIT, False), (3, True), (9, False)])
    names += " obs=o actions=a rewards=r terminals=terminated"
    source = write_npz(
        SOURCE,
        arrange(
            stack_streams([concatenate_columns(part, names) for part in (episodes[:2], episodes[2:3], episodes[3:])])
        ),
    )
    if "next" in names:
        np.testing.assert_equal(convert(source), episodes)
    else:
        np.testing.assert_equal(convert(source, "--n-envs 3"), drop_final_obs(episodes))


@pytest.mark.parametrize("label", ["episode", "env_index"])
def test_labeled_rows_that_are_interleaved_are_gathered(label):
    episodes = make_episodes([(6, True), (6, True)])
    streams = [
        concatenate_columns([e], "obs=o action=a reward=r terminated=last") | {label: np.full(6, i)}
        for i, e in enumerate(episodes)
    ]
    np.testing.assert_equal(convert(write_csv(SOURCE, merge_axes(stack_streams(streams)))), drop_final_obs(episodes))


def test_two_logs_that_reuse_episode_numbers_stay_separate():
    episodes = make_episodes()
    content = concatenate_columns(episodes, "obs=o action=a reward=r done=last step=step") | {
        "episode": make_episode_ids(episodes) % 2
    }
    np.testing.assert_equal(convert(write_csv(SOURCE, content)), drop_final_obs(episodes))


def test_a_shuffled_buffer_is_rejected_or_kept_as_single_steps():
    content = concatenate_columns(
        make_episodes([(TIME_LIMIT, False)] * 9), "obs=o actions=a next_obs=next_o terminals=terminated"
    )
    order = np.random.default_rng(0).permutation(9 * TIME_LIMIT)
    source = write_npz(SOURCE, {name: rows[order] for name, rows in content.items()})
    assert "shuffled" in get_error(source)
    next_observations = [episode["observations"][1:] for episode in convert(source, "--n-envs 1")]
    np.testing.assert_equal(np.concatenate(next_observations), content["next_obs"][order])


def test_missing_rows_end_an_episode():
    content = concatenate_columns(make_episodes([(TIME_LIMIT, False)]), "obs=o action=a step=step")
    source = write_csv(SOURCE, {name: np.delete(rows, 4, axis=0) for name, rows in content.items()})
    first, second = convert(source, "--early-ends terminated")
    assert (len(first["actions"]), first["terminated"], len(second["actions"])) == (4, False, 7)


def test_a_reset_stored_as_the_last_next_observation_is_omitted():
    episodes = make_episodes()
    content = concatenate_columns(episodes, "obs=o actions=a rewards=r dones=last")
    source = write_npz(SOURCE, content | {"next_obs": np.roll(content["obs"], -1, axis=0)})
    np.testing.assert_equal(convert(source), drop_final_obs(episodes))


@pytest.mark.parametrize("has_rewards", [True, False])
def test_a_reset_stored_as_a_step_of_its_own_is_omitted(has_rewards):
    episodes = make_episodes([(5, True), (TIME_LIMIT, False), (7, True), (3, True)])
    content = concatenate_columns(episodes, "actions=a rewards=r dones=last")
    content = {name: np.insert(rows, get_lengths(episodes).cumsum()[:-1], 0, axis=0) for name, rows in content.items()}
    observations = concatenate_columns(episodes, "obs=all_o")["obs"]
    content |= {"obs": observations[:-1], "next_obs": observations[1:]}
    source = write_npz(SOURCE, content)
    if has_rewards:
        np.testing.assert_equal(convert(source), episodes)
    else:
        assert "--autoreset" in get_error(source, "--rewards none")
        np.testing.assert_equal(convert(source, "--rewards none --autoreset next-step"), drop_rewards(episodes))


@pytest.mark.parametrize("marks", ["episode_starts=first", "dones=last"])
@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--early-ends terminated", True),
        ("--early-ends truncated", False),
        ("--early-ends unknown", None),
        ("--time-limit 5", False),
    ],
)
def test_an_early_end_requires_a_flag(marks, flags, ending):
    source = write_npz(SOURCE, concatenate_columns(make_episodes([(5, False)] * 3), f"obs=o actions=a {marks}"))
    assert "--early-ends" in get_error(source)
    assert [episode.get("terminated") for episode in convert(source, flags)] == [ending] * 3


def test_gymnasiums_terminated_is_trusted():
    episodes = make_episodes([(5, True)] * 3)
    np.testing.assert_equal(convert(write_pickle(SOURCE, episodes)), episodes)


@pytest.mark.parametrize("marks", ["terminals=last", "episode_starts=first"])
def test_an_unfinished_last_episode_is_kept(marks):
    content = {
        name: rows[:-3] for name, rows in concatenate_columns(make_episodes(), f"obs=o actions=a {marks}").items()
    }
    converted = convert(write_npz(SOURCE, content | {"episode_returns": np.ones(2)}), "--early-ends terminated")
    assert [(len(e["actions"]), e["terminated"]) for e in converted] == [(5, True), (TIME_LIMIT, False), (4, False)]


def test_a_done_flag_that_stays_set_is_one_end():
    episodes = make_episodes()
    groups = group_by_episode(episodes, "obs=all_o actions=a rewards=r dones=terminated")
    for group in groups:
        group["dones"][-3:] = group["dones"][-1]
    np.testing.assert_equal(convert(write_pickle(SOURCE, groups)), episodes)


def test_the_unused_part_of_a_buffer_is_dropped(capsys):
    episodes = make_episodes([(5, True), (3, False)])
    content = concatenate_columns(episodes, "obs=o actions=a rewards=r next_obs=next_o terminated=terminated")
    source = write_npz(SOURCE, {name: np.concatenate([rows, 0 * rows]) for name, rows in content.items()})
    np.testing.assert_equal(convert(source), episodes)
    assert "8 unused rows" in capsys.readouterr().out


def test_a_final_row_without_an_action_is_the_final_observation():
    episodes = make_episodes([(TIME_LIMIT, False)] * 2)
    content = concatenate_columns(episodes, "action=a reward=r")
    content = {name: np.insert(rows, [TIME_LIMIT, 2 * TIME_LIMIT], np.nan, axis=0) for name, rows in content.items()}
    content |= concatenate_columns(episodes, "obs=all_o") | {"episode": np.repeat([0, 1], TIME_LIMIT + 1)}
    np.testing.assert_equal(convert(write_csv(SOURCE, content)), episodes)


def test_unknown_names_require_flags():
    episodes = make_episodes()
    source = write_csv(SOURCE, concatenate_columns(episodes, "joint=o u=a pay=r fell=terminated stop=last"))
    assert "joint_0" in get_error(source)
    assert "u_0" in get_error(source, "--observations joint_*")
    assert "also contains pay, fell, stop" in get_error(source, "--observations joint_* --actions u_0 u_1")
    converted = convert(source, "--observations joint_* --actions 3:5 --rewards pay --terminals fell --ends stop")
    np.testing.assert_equal(converted, drop_final_obs(episodes))


def test_columns_are_sorted_by_number():
    columns = {f"obs{i}": np.full(2, i + 0.5) for i in (10, *range(10))} | {"done": np.array([0, 1])}
    assert convert(write_csv(SOURCE, columns), env_id=None)[0]["observations"][0].tolist() == [
        i + 0.5 for i in range(11)
    ]


def test_a_bare_array_of_states_and_actions():
    episodes = make_episodes([(TIME_LIMIT, False)] * 2, discrete=True)
    source = files.write_npy(SOURCE, np.stack([np.c_[e["observations"][:-1], e["actions"]] for e in episodes]))
    flags = "--observations 0:3 --actions 3:4"
    assert flags in get_error(source, env_id=DISCRETE_ENV)
    expected = drop_rewards(drop_final_obs(episodes))
    np.testing.assert_equal(convert(source, flags, DISCRETE_ENV), expected)


def test_lists_of_states():
    episodes = make_episodes([(TIME_LIMIT, False), (TIME_LIMIT - 1, False)])
    source = write_pickle(SOURCE, [list(episode["observations"]) for episode in episodes])
    np.testing.assert_equal(
        convert(source), [{"observations": e["observations"], "terminated": False} for e in episodes]
    )


def test_tuples_of_transitions():
    episodes = make_episodes()
    source = write_pickle(SOURCE, [tuple(step.values()) for step in to_step_list(episodes)])
    converted = convert(source, "--observations 0 --actions 1 --rewards 2 --next-observations 3 --terminals 4")
    np.testing.assert_equal(converted, episodes)


def test_a_directory_with_a_file_for_each_episode():
    episodes = make_episodes([(length, True) for length in range(1, 12)])
    SOURCE.mkdir()
    for i, group in enumerate(group_by_episode(episodes, "obs=o next_obs=next_o action=a reward=r done=last")):
        write_csv(SOURCE / f"run{i}_day1", group)
    np.testing.assert_equal(convert(SOURCE), episodes)


def to_dict_observations(episodes):
    groups = group_by_episode(episodes, "obs=all_o actions=a terminated=terminated")
    return [group | {"obs": {"speed": group["obs"][:, 2], "goal": group["obs"][:, :2]}} for group in groups]


def test_keys_are_flattened_in_gymnasiums_order_or_in_the_one_given():
    episodes = make_episodes()
    source = write_pickle(SOURCE, to_dict_observations(episodes))
    env_id = register_spaces(
        "Keys", gym.spaces.Dict([("speed", make_box(1)), ("goal", make_box(2))]), make_box(2), TIME_LIMIT
    )
    np.testing.assert_equal(
        convert(source, env_id=env_id)[1]["observations"], episodes[1]["observations"][:, [2, 0, 1]]
    )
    Path("out.pkl").unlink()
    assert "order" in get_error(source)
    np.testing.assert_equal(
        convert(source, "--observations obs/goal obs/speed")[1]["observations"], episodes[1]["observations"]
    )


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1"])
def test_discrete_and_tuple_observations(env_id):
    episodes = record_episodes(env_id, 5, lambda _: 1)
    space = gym.make(env_id).observation_space
    for converted, episode in zip(convert(write_pickle(SOURCE, episodes), env_id=env_id), episodes, strict=True):
        if isinstance(space, gym.spaces.Tuple):
            episode["observations"] = [gym.spaces.flatten(space, step) for step in episode["observations"]]
        np.testing.assert_equal(converted, episode)


@pytest.mark.parametrize("env_id", [None, "none"])
def test_without_an_environment_no_environment_is_made(env_id, monkeypatch):
    monkeypatch.delattr(gym, "make")
    episodes = drop_final_obs(make_episodes(discrete=True))
    content = concatenate_columns(make_episodes(discrete=True), "obs=o action=a reward=r done=last")
    del episodes[1]["terminated"]  # The longest may have met a time limit.
    demos = convert_file(write_csv(SOURCE, content), env_id=env_id)
    np.testing.assert_equal(demos, {"format_version": 1, "episodes": episodes})
    assert demos["episodes"][0]["actions"].dtype == np.int64


def test_without_an_environment_keys_are_kept():
    episodes = make_episodes()
    observations = episodes[0]["observations"]
    converted = convert(write_pickle(SOURCE, to_dict_observations(episodes)), env_id=None)
    np.testing.assert_equal(converted[0]["observations"], {"goal": observations[:, :2], "speed": observations[:, 2:]})


def test_arguments_reach_the_environment():
    source = write_pickle(SOURCE, [{"obs": [0, 63], "actions": [1], "terminated": True}])
    assert "from 0 to 15" in get_error(source, env_id="FrozenLake-v1")
    assert convert(source, "--env-kwargs map_name=8x8", "FrozenLake-v1")[0]["observations"].tolist() == [0, 63]


@pytest.fixture(scope="module")
def cartpole_episodes():
    """CartPole's real motion, stopped after 60 steps, or 57."""
    episodes = record_episodes("CartPole-v1", 8, lambda obs: int(obs @ [0.1, 0.5, 10, 2] > 0))
    return [
        {
            "observations": e["observations"][: n + 1],
            "actions": e["actions"][:n],
            "rewards": e["rewards"][:n],
            "terminated": False,
        }
        for e, n in zip(episodes, [60] * 6 + [57, 60], strict=True)
    ]


def test_headerless_files_are_cut_where_the_observations_jump(cartpole_episodes):
    for name, rows in concatenate_columns(cartpole_episodes, "states.csv=o moves.csv=a").items():
        np.savetxt(name, rows)
    assert "--jumps cut, for 8 episodes of 57 to 60 steps" in get_error(
        "states.csv", "--actions moves.csv", "CartPole-v1"
    )
    converted = convert("states.csv", "--actions moves.csv --jumps cut --early-ends truncated", "CartPole-v1")
    np.testing.assert_equal([e["observations"] for e in converted], [e["observations"][:-1] for e in cartpole_episodes])


@pytest.mark.parametrize(("time_limit", "step"), [(500, "59 of episode 0,"), (60, "56 of episode 6,")])
def test_a_reset_that_nothing_marks_is_detected(cartpole_episodes, time_limit, step):
    source = write_npz(SOURCE, concatenate_columns(cartpole_episodes, "obs=o actions=a terminals=terminated"))
    assert f"reset after step {step} " in get_error(source, f"--time-limit {time_limit}", "CartPole-v1")
    assert len(convert(source, f"--time-limit {time_limit} --jumps keep", "CartPole-v1")) == -(-477 // time_limit)


def test_next_observations_that_are_only_shifted_by_a_row_hide_no_reset(cartpole_episodes):
    content = concatenate_columns(cartpole_episodes[:6], "obs=o actions=a rewards=r dones=terminated")
    source = write_npz(SOURCE, content | {"next_obs": np.roll(content["obs"], -1, axis=0)})
    assert "reset after step 59 " in get_error(source, env_id=None)
    np.testing.assert_equal(convert(source, "--time-limit 60", "CartPole-v1"), drop_final_obs(cartpole_episodes[:6]))


def test_resets_at_the_time_limit_are_accepted(cartpole_episodes):
    source = write_npz(SOURCE, concatenate_columns(cartpole_episodes[:7], "obs=o actions=a terminals=terminated"))
    assert get_lengths(convert(source, "--time-limit 60", "CartPole-v1")).tolist() == [60] * 6 + [57]


@pytest.mark.parametrize("arrange", [merge_axes, dict], ids=["interleaved", "steps by environments"])
def test_environments_that_are_interleaved_are_detected(cartpole_episodes, arrange):
    streams = [concatenate_columns(cartpole_episodes[i : i + 2], "obs=o actions=a timeouts=last") for i in (0, 2, 4)]
    assert "--n-envs 3" in get_error(write_npz(SOURCE, arrange(stack_streams(streams))), env_id="CartPole-v1")


ROWS, DONES = np.arange(15.0).reshape(5, 3), np.arange(5) == 4


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ({"frames": ROWS}, "", "frames (5, 3)"),
        ({"obs": ROWS}, "", "where episodes end"),
        ({"obs": ROWS}, "--lengths 3", "add up to 3"),
        ({"obs": ROWS}, "--lengths 0", "at least 1"),
        ({"obs": ROWS}, "--rewards pay", "matches nothing"),
        ({"obs": ROWS, "dones": DONES[:3]}, "", "5 observations but 3 dones"),
        ({"obs": ROWS, "dones": 0.5 * DONES}, "", "must be 0 or 1"),
        ({"obs": ROWS, "dones": np.ones(5)}, "", "one row long"),
        ({"obs": ROWS, "states": ROWS, "dones": DONES}, "", "any of obs, states"),
        ({"obs": ROWS[:, :2], "dones": DONES}, "", "2 columns, expected 3"),
        ({"obs": ROWS, "actions": ROWS, "dones": DONES}, "", "3 columns, expected 2"),
        ({"obs": ROWS, "rewards": np.where(DONES, np.inf, 0), "dones": DONES}, "", "infinite value at step 4"),
        ([{"obs": ROWS, "rewards": DONES}, {"obs": ROWS}], "", "only some"),
        ({"obs": [], "actions": []}, "", "contains nothing"),
    ],
)
def test_invalid_content_is_rejected(content, flags, expected):
    assert expected in get_error(write_pickle(SOURCE, content), flags)
    assert [path.name for path in Path().iterdir()] == ["source.pkl"]
