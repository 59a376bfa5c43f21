"""Demonstration files as users save them give the same transitions as a clean file, or a rejection with the cause."""

import copy
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from commands import assert_rejected
from demonstrations import drop_key, record_episodes, save_pickle
from hypothesis import given
from hypothesis import strategies as st
from project_paths import ALGORITHMS
from toy_envs import CORRIDOR, REACH
from training_runs import load_weights, read_scalars, run_minimal

import gail

DICT_CORRIDOR = "toy_envs:DictCorridor-v0"


@pytest.fixture
def load_demos(tmp_path):
    """A function from a file's content, or its bytes, to the expert's transitions and their metadata."""

    def load_content(content, env_id=REACH, columns=("actions", "next_obs", "terminated"), **flags):
        path = tmp_path / "demos.pkl"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return gail.load_demos(gail.Args(demos=path, **flags), gail.Task(env_id), torch.device("cpu"), set(columns))

    return load_content


def map_values(episodes, function, keys=("observations", "actions", "rewards")):
    return [episode | {key: function(episode[key]) for key in keys} for episode in episodes]


def assert_same_demos(actual, expected):
    torch.testing.assert_close(tuple(actual[0]), tuple(expected[0]), atol=0, rtol=0)
    assert actual[1]["expert_return"] == pytest.approx(expected[1]["expert_return"])


def make_numbered_episodes(lengths):
    """Episodes whose observations are (episode index, step). Those of odd index terminate."""
    return [
        {"observations": [[i, t] for t in range(length + 1)], "actions": [[5, -1]] * length, "terminated": i % 2 == 1}
        for i, length in enumerate(lengths)
    ]


EQUIVALENT_FORMS = {
    "lists": lambda x: map_values(x, np.ndarray.tolist),
    "list of arrays": lambda x: map_values(x, list),
    "float64": lambda x: map_values(x, np.float64),
    "big-endian": lambda x: map_values(x, lambda array: array.astype(">f4")),
    "Fortran order": lambda x: map_values(x, np.asfortranarray),
    "object arrays": lambda x: map_values(x, lambda array: array.astype(object)),
    "extra keys": lambda x: {
        "episodes": [episode | {"infos": np.array([{}])} for episode in x],
        "note": b"",
        "date": np.array(["2027"], "M8"),
        "author": np.array(["me"]),
        "size": np.int64(3),
    },
    "NumPy flag": lambda x: map_values(x, np.bool_, ["terminated"]),
    "no flag at the time limit": lambda x: drop_key(x, "terminated"),
    "truncations flagged as terminations": lambda x: map_values(x, lambda _: True, ["terminated"]),
    "NumPy 1": lambda x: pickle.dumps(x, 2).replace(b"numpy._core", b"numpy.core"),
    **{f"protocol {number}": lambda x, number=number: pickle.dumps(x, number) for number in (2, 3, 4, 5)},
}


@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_equivalent_forms_give_the_same_transitions(form, load_demos):
    episodes = map_values(record_episodes(REACH, 3), np.float32)
    expected = load_demos({"format_version": 1, "env_id": REACH, "episodes": episodes})
    assert_same_demos(load_demos(EQUIVALENT_FORMS[form](episodes)), expected)


def test_transposed_3d_array_at_protocol_5(tmp_path):
    observations = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    path = save_pickle(tmp_path / "demos.pkl", [{"observations": observations}], protocol=5)
    np.testing.assert_array_equal(gail.read_demo_file(path)["episodes"][0]["observations"], observations)


@pytest.mark.parametrize("function", [np.float64, lambda values: np.array(values)[:, None]], ids=["floats", "columns"])
def test_discrete_values_as_floats_or_columns(function, load_demos):
    episodes = record_episodes(CORRIDOR, 3)
    expert, metadata = load_demos(map_values(episodes, function, ["actions", "observations"]), CORRIDOR)
    assert_same_demos((expert, metadata), load_demos(episodes, CORRIDOR))
    assert torch.equal(expert.actions.argmax(1) - 1, (3 - expert.obs.argmax(1)).sign())


def test_one_dimensional_box_actions(load_demos):
    episodes = record_episodes("Pendulum-v1", 1, lambda obs: obs[:1] * 2)
    expert, _ = load_demos(map_values(episodes, np.ravel, ["actions"]), "Pendulum-v1")
    assert torch.equal(expert.actions, 2 * expert.obs[:, :1])


DICT_FORMS = {
    "list of dicts": list,
    "array of dicts": np.array,
    "dict of arrays": lambda steps: {key: np.array([step[key] for step in steps]) for key in steps[0]},
}


@pytest.mark.parametrize("form", DICT_FORMS)
def test_dict_observations_match_flat_rows(form, load_demos):
    def flatten_steps(steps):
        return np.array([[*np.eye(7)[step["cell"] - 2], *step["position"]] for step in steps])

    episodes = record_episodes(DICT_CORRIDOR, 2)
    expected = load_demos(map_values(episodes, flatten_steps, ["observations"]), DICT_CORRIDOR)
    assert_same_demos(load_demos(map_values(episodes, DICT_FORMS[form], ["observations"]), DICT_CORRIDOR), expected)


def test_tuple_observations_as_steps_or_as_one_array(load_demos):
    episodes = record_episodes("Blackjack-v1", 9, lambda obs: int(obs[0] < 17))
    expert, metadata = load_demos(episodes, "Blackjack-v1")
    assert_same_demos(load_demos(map_values(episodes, np.array, ["observations"]), "Blackjack-v1"), (expert, metadata))
    assert expert.obs.shape[1] == 32 + 11 + 2
    assert (expert.obs.sum(1) == 3).all()


def test_actions_outside_the_bounds_are_clipped(tmp_path):
    for name, extreme_action in (("outside", [99, -99]), ("inside", [10, -3])):
        episode = {"observations": np.eye(4, 2), "actions": [[0, 1], [7.5, -2], extreme_action], "terminated": False}
        run_minimal("bc", tmp_path / name, save_pickle(tmp_path / "demos.pkl", [episode]))
    assert torch.equal(load_weights(tmp_path / "outside"), load_weights(tmp_path / "inside"))


def test_episodes_without_the_final_observation(load_demos):
    episodes = map_values(record_episodes(REACH, 2), lambda obs: obs[:-1], ["observations"])
    assert len(load_demos(episodes, columns=["actions"])[0].obs) == 40
    assert len(load_demos(episodes)[0].obs) == 38


def test_no_transition_spans_two_episodes(load_demos):
    @given(st.lists(st.sampled_from([1, 2, 37, 100]), min_size=1, max_size=5), st.integers(0, 99))
    def check_lengths(lengths, seed):
        expert, _ = load_demos(make_numbered_episodes(lengths), "toy_envs:EndlessReach-v0", seed=seed)
        assert (expert.next_obs - expert.obs).tolist() == [[0, 1]] * sum(lengths)
        terminal_observations = [[i, length] for i, length in enumerate(lengths) if i % 2]
        assert sorted(expert.next_obs[expert.terminated].tolist()) == terminal_observations

    check_lengths()


def test_n_traj_is_exact_nested_and_sampled_by_the_seed(load_demos):
    def select_episodes(n_traj, seed):
        return set(load_demos(make_numbered_episodes([3] * 30), n_traj=n_traj, seed=seed)[0].obs[:, 0].tolist())

    assert len(select_episodes(5, seed=1)) == 5
    assert select_episodes(5, seed=1) < select_episodes(10, seed=1)
    assert select_episodes(5, seed=1) != select_episodes(5, seed=2)


def test_expert_return_is_stated_or_averaged_or_absent(load_demos, tmp_path):
    episodes = record_episodes(REACH, 3)
    assert load_demos({"episodes": episodes, "expert_return": np.float32(7)})[1]["expert_return"] == 7
    mean_return = np.mean([episode["rewards"].sum() for episode in episodes])
    assert load_demos(episodes, n_traj=1)[1]["expert_return"] == pytest.approx(mean_return)
    demos = save_pickle(tmp_path / "unrewarded.pkl", drop_key(episodes, "rewards"))
    assert run_minimal("bc", tmp_path / "run", demos)["expert_return"] is None


@pytest.mark.parametrize(("lengths", "expected_return"), [([4, 8], 6), ([4, 4], None)])
def test_short_episodes_without_flags_count_as_whole_only_if_their_lengths_differ(lengths, expected_return, tmp_path):
    episodes = [
        {key: episode[key][:length] for key in ("observations", "actions")} | {"rewards": np.ones(length)}
        for episode, length in zip(record_episodes(REACH, 2), lengths, strict=True)
    ]
    demos = save_pickle(tmp_path / "demos.pkl", episodes)
    assert run_minimal("bc", tmp_path / "run", demos)["expert_return"] == expected_return


def test_subsampling_keeps_every_kth_step_and_every_termination(load_demos):
    expert, _ = load_demos(make_numbered_episodes([18] * 40), subsample=6)
    assert expert.terminated.sum() == 20
    assert (expert.next_obs - expert.obs == torch.tensor([0, 1])).all()
    offsets = set()
    for i in range(40):
        steps = expert.obs[expert.obs[:, 0] == i, 1].tolist()
        assert set(steps) == {*range(int(steps[0]), 18, 6), *[17] * (i % 2)}
        offsets.add(steps[0])
    assert offsets == set(range(6))


@pytest.mark.parametrize(("episode_count", "subsample"), [(9, 1), (10, 1), (10, 20)])
def test_bc_validates_on_held_out_episodes(episode_count, subsample, tmp_path):
    rng = np.random.default_rng(0)  # Noise can be memorized, but not predicted.
    length = 10 * subsample
    episodes = [
        {"observations": rng.normal(size=(length, 8)), "actions": rng.integers(4, size=length)}
        for _ in range(episode_count)
    ]
    demos = save_pickle(tmp_path / "demos.pkl", episodes)
    run_minimal("bc", tmp_path / "run", demos, "none", total_steps=7680, batch_size=64, hidden=64, subsample=subsample)
    scalars = read_scalars(tmp_path / "run")
    assert list(scalars["losses/cloning_loss"].values())[-1] < 0.5
    if episode_count < 10:
        assert "losses/validation_loss" not in scalars
    else:
        assert list(scalars["losses/validation_loss"].values())[-1] > np.log(4)


def test_demos_from_another_environment_version_give_a_notice(load_demos, capsys):
    episode = {"observations": np.eye(3, 17), "actions": np.ones((2, 6)), "terminated": False}
    assert len(load_demos({"env_id": "HalfCheetah-v4", "episodes": [episode]}, "HalfCheetah-v5")[0].obs) == 2
    (notice,) = capsys.readouterr().out.splitlines()
    assert "HalfCheetah-v4" in notice
    assert "HalfCheetah-v5" in notice


@pytest.mark.parametrize("script", ALGORITHMS)
def test_constant_columns_give_finite_weights(script, tmp_path):
    observations = [[step / 10, 0.5] for step in range(11)]
    episode = {"observations": observations, "actions": [[10, -7], [0, -7]] * 5, "terminated": False}
    run_minimal(script, tmp_path / "run", save_pickle(tmp_path / "demos.pkl", [episode]))
    assert load_weights(tmp_path / "run").isfinite().all()


@pytest.mark.parametrize(
    ("script", "required_keys"),
    [
        ("bc", ["actions"]),
        ("bco", []),
        ("gaifo", ["terminated"]),
        *[(script, ["actions", "terminated"]) for script in ("gail", "airl", "sqil")],
    ],
)
def test_each_script_requires_only_the_keys_it_uses(script, required_keys, tmp_path):
    episodes = [{key: x[key] for key in ["observations", *required_keys]} for x in make_numbered_episodes([5, 5])]
    assert run_minimal(script, tmp_path / "run", save_pickle(tmp_path / "demos.pkl", episodes))["n_traj"] == 2
    for key in required_keys:
        demos = save_pickle(tmp_path / "demos.pkl", drop_key(episodes, key))
        assert key in assert_rejected(run_minimal, script, tmp_path / "rejected", demos)
    assert not (tmp_path / "rejected").exists()


def record_corrupted_episodes(key, step, value, env_id=REACH):
    episodes = record_episodes(env_id, 3)
    episodes[2][key] = np.array(episodes[2][key], float)
    episodes[2][key][step] = value
    return episodes


class Reduced:
    """Pickles as the given result of `__reduce__`."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def make_malformed_array(*state):
    return [{"observations": Reduced(*np.empty(0).__reduce__()[:2], state)}]


POINTERLESS_OBJECT_DTYPE = Reduced(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
HOPPER_DEMOS = {"env_id": "Hopper-v4", "episodes": [{"observations": np.ones((3, 11)), "actions": np.ones((2, 3))}]}
INVALID_FILES = {
    "another environment": (lambda: HOPPER_DEMOS, ["Hopper-v4", "Reach-v0", "11", "expected 2"]),
    "NaN": (lambda: record_corrupted_episodes("observations", 7, np.nan), ["episode 2", "observations", "step 7"]),
    "infinity": (lambda: record_corrupted_episodes("actions", 3, np.inf), ["episode 2", "actions", "step 3"]),
    "beyond float32": (lambda: record_corrupted_episodes("observations", 3, 1e300), ["episode 2", "step 3"]),
    "reused array": (lambda: map_values(record_episodes(REACH, 2), lambda x: [x[-1]] * len(x)), ["copy"]),
    "lengths": (
        lambda: map_values(record_episodes(REACH, 1), lambda x: x[:9], ["actions"]),
        ["episode 0", "21 observations but 9 actions"],
    ),
    "ragged": (lambda: [{"observations": [[1, 2], [3]]}], ["episode 0", "observations"]),
    "no actions": (lambda: drop_key(record_episodes(REACH, 1), "actions"), ["BCO", "GAIfO"]),
    "flag as text": (lambda: map_values(make_numbered_episodes([5]), str, ["terminated"]), ['"terminated"']),
    "empty": (lambda: b"", ["demos.pkl"]),
    "truncated": (lambda: pickle.dumps(record_episodes(REACH, 2))[:-40], ["demos.pkl"]),
    "no episodes": (list, ["demos.pkl", "episodes"]),
    "Git LFS": (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", ["Git LFS"]),
    "newer format": (lambda: {"format_version": 2}, ["format_version", "newer"]),
    "another layout": (lambda: [{"observation": np.ones((3, 2))}], ["observations", "tools/convert.py"]),
    "code": (lambda: [Reduced(os.mkdir, ("executed",))], ["tools/convert.py", "mkdir"]),
    "malformed dtype": (lambda: make_malformed_array(1, (1,), POINTERLESS_OBJECT_DTYPE, False, b"\1" * 8), ["demos"]),
    "malformed shape": (lambda: make_malformed_array(1, (10**6,), np.dtype("O"), False, [1]), ["demos.pkl"]),
    "malformed array": (lambda: [{"observations": Reduced(np.ndarray, ((1,), "O", b"\1" * 8))}], ["demos.pkl"]),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_is_rejected_with_the_cause(case, load_demos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_content, expected_words = INVALID_FILES[case]
    message = assert_rejected(load_demos, make_content()).replace(str(tmp_path), "")
    assert all(word in message for word in expected_words), message
    assert not (tmp_path / "executed").exists()


def test_corrupted_memo_index_allocates_no_memory(load_demos):
    content = b"\x80\x04]r" + (2**22).to_bytes(4, "little") + b"."
    tracemalloc.start()
    try:
        assert_rejected(load_demos, content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**22


@pytest.mark.parametrize(("key", "value"), [("actions", 2), ("actions", 0.5), ("observations", 1)])
def test_discrete_value_outside_its_space_is_rejected(key, value, load_demos):
    message = assert_rejected(load_demos, record_corrupted_episodes(key, 4, value, CORRIDOR), CORRIDOR)
    assert all(word in message for word in ("episode 2", key, "step 4"))


@pytest.mark.parametrize("n_traj", [4, 0, -1])
def test_n_traj_out_of_range_is_rejected(n_traj, load_demos):
    message = assert_rejected(load_demos, record_episodes(REACH, 3), n_traj=n_traj)
    assert all(word in message for word in ("--n-traj", "3", str(n_traj)))


def test_size_limit_applies_to_the_file_and_to_its_contents(load_demos, tmp_path, monkeypatch):
    with (tmp_path / "sparse.pkl").open("wb") as file:
        file.truncate(gail.MAX_DEMO_BYTES + 1)
    assert "2 GiB" in assert_rejected(gail.read_demo_file, tmp_path / "sparse.pkl")
    monkeypatch.setattr(gail, "MAX_DEMO_BYTES", 10_000)
    assert "limit" in assert_rejected(load_demos, record_episodes(REACH, 1) * 1000)  # Pickle stores the episode once.


ARBITRARY_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1 ", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1 ", max_size=2), inner, max_size=2),
    max_leaves=6,
)


@pytest.mark.parametrize("env_id", [REACH, DICT_CORRIDOR])
def test_arbitrary_value_is_rejected_or_leaves_the_transitions_unchanged(env_id, load_demos):
    valid = {"format_version": 1, "env_id": env_id, "expert_return": 1.0, "episodes": record_episodes(env_id, 1)}
    expected, _ = load_demos(valid, env_id)
    outcomes = set()

    @given(st.sampled_from([*valid, *valid["episodes"][0]]), ARBITRARY_VALUES)
    def check_value(key, value):
        content = copy.deepcopy(valid)
        (content if key in content else content["episodes"][0])[key] = value
        try:
            expert, _ = load_demos(content, env_id)
        except gail.Refusal:
            outcomes.add("rejected")
        else:
            outcomes.add("loaded")
            torch.testing.assert_close(tuple(expert), tuple(expected))

    check_value()
    assert outcomes == {"rejected", "loaded"}
