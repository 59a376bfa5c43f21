"""inspect_demos.py warns about faults that would not stop training, and accepts valid files."""

import pickle
import re
from collections import OrderedDict

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from commands import assert_rejected, call_main
from demonstrations import drop_key, record_episodes, save_pickle
from project_paths import CARTPOLE_DEMOS, ROOT
from toy_envs import POINT, REACH

VALID_ENV_NAMES = ["Point", "WideBounds", "Unbounded", "LargeOffset", "SmallScale", "Goal", "SingleInstance"]
VALID_ENV_NAMES += ["VaryingInfo", "MultiDiscrete", "MultiBinary"]


def record_toy_episodes(name, episode_count=20, policy=None):
    return record_episodes(f"toy_envs:{name}-v0", episode_count, policy)


def transform_key(episodes, key, transform):
    return [episode | {key: transform(np.array(episode[key]))} for episode in episodes]


def load_bundled_episodes(env_id):
    return pickle.loads((ROOT / "experts" / f"{env_id}.pkl").read_bytes())["episodes"][:10]


@pytest.fixture
def get_warnings(tmp_path, capsys):
    def inspect(episodes, env_id, *flags):
        env_id = f"toy_envs:{env_id}-v0" if env_id.isalpha() and env_id != "none" else env_id
        call_main("inspect_demos", save_pickle(tmp_path / "demos.pkl", episodes), "--env-id", env_id, *flags)
        return "".join(capsys.readouterr().out.partition("Warning: ")[1:])

    return inspect


@pytest.mark.parametrize("path", sorted(ROOT.glob("experts/*.pkl")), ids=lambda path: path.stem)
def test_bundled_files_are_valid(path, capsys):
    call_main("inspect_demos", path)
    assert capsys.readouterr().out.endswith("No faults found.\n")


@pytest.mark.parametrize("name", VALID_ENV_NAMES)
def test_valid_recordings_of_unusual_environments(name, get_warnings):
    episodes = record_toy_episodes(name)
    assert not get_warnings(episodes, name) and not get_warnings(episodes, "none")


def test_valid_partial_recordings(get_warnings):
    episodes = record_toy_episodes("Point")
    assert not get_warnings(episodes[:1], "Point")
    assert not get_warnings(drop_key(record_toy_episodes("ScalarAction"), "rewards"), "ScalarAction")
    assert not get_warnings(transform_key(episodes, "observations", lambda obs: obs[:-1]), "Point")
    for env_id in ("Point", "none"):
        assert not get_warnings(drop_key(drop_key(episodes, "actions"), "rewards"), env_id)
    assert not get_warnings(record_episodes("toy_envs:DictCorridor-v0", 10), "toy_envs:DictCorridor-v0")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "none"])
def test_timeouts_stored_as_terminated(env_id, get_warnings):
    episodes = [episode | {"terminated": True} for episode in load_bundled_episodes("CartPole-v1")]
    assert re.search(r"500 steps, in episodes 0, 1, .*truncations", get_warnings(episodes, env_id))


@pytest.mark.parametrize("env_id", ["Point", "none"])
def test_one_array_recorded_many_times(env_id, get_warnings):
    episodes = transform_key(record_toy_episodes("Point"), "observations", lambda obs: 0 * obs + obs[-1])
    assert "never change" in get_warnings(episodes, env_id)


def test_one_column_that_never_changes(get_warnings):
    episodes = transform_key(
        record_toy_episodes("Point"), "observations", lambda obs: np.where([True, False], obs, obs[0])
    )
    assert "changes column 1 at most steps" in get_warnings(episodes, "Point")


def test_normalized_observations(get_warnings):
    episodes = load_bundled_episodes("Pendulum-v1")
    states = np.concatenate([episode["observations"] for episode in episodes])
    episodes = transform_key(episodes, "observations", lambda obs: (obs - states.mean(0)) / states.std(0))
    assert "normalized: mean 0 and standard deviation 1 in columns 0, 1, 2" in get_warnings(episodes, "none")
    assert "unlike the environment's in column" in get_warnings(episodes, "Pendulum-v1")


def test_a_dict_flattened_in_another_order(get_warnings):
    def flatten_manually(steps):
        return [[*step["observation"], *step["desired_goal"]] for step in steps]

    warnings = get_warnings(transform_key(record_toy_episodes("Goal"), "observations", flatten_manually), "Goal")
    assert re.search(
        r"  desired_goal\[0\]: .* 3 in the environment; it matches the environment's column observation\[0\]\n",
        warnings,
    )


class TimestampWrapper(gym.ObservationWrapper):
    """Point, with the time as a third column."""

    def __init__(self):
        super().__init__(gym.make(POINT))
        self.observation_space, self.now = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64), 1.8e9

    def observation(self, observation):
        self.now += 0.01
        return np.append(observation, self.now)


gym.register("Clocked-v0", lambda: TimestampWrapper(), max_episode_steps=50)


def test_last_weeks_timestamps(get_warnings):
    last_week = 1.8e9 - 7 * 86_400 + 0.01 * np.arange(51)
    episodes = transform_key(
        record_toy_episodes("Point"), "observations", lambda obs: np.column_stack([obs, last_week])
    )
    assert "timestamps in column 2," in get_warnings(episodes, "none")
    assert "unlike the environment's in column 2." in get_warnings(episodes, "Clocked-v0")


@pytest.mark.parametrize("env_id", ["Point", "Pendulum-v1", "CartPole-v1", "HalfCheetah-v4"])
def test_the_reset_observation_omitted(env_id, get_warnings):
    episodes = record_toy_episodes("Point") if env_id == "Point" else load_bundled_episodes(env_id)
    assert "lag by a step" in get_warnings(
        transform_key(drop_key(episodes, "rewards"), "observations", lambda x: x[1:]), env_id
    )


def test_actions_that_lead(get_warnings):
    episodes = transform_key(load_bundled_episodes("CartPole-v1"), "actions", lambda actions: np.roll(actions, -1))
    assert "lead by a step" in get_warnings(episodes, "CartPole-v1")


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(0.1, r"columns 0 \(times 10\), 1"), ([1, 0.5], r"in action column 1 \(times 2\)"), (57.3, "bounds are -1 to 1")],
)
def test_actions_in_other_units(factor, expected, get_warnings):
    warnings = get_warnings(
        transform_key(record_toy_episodes("Point"), "actions", lambda actions: actions * factor), "Point"
    )
    assert "other units" in warnings and re.search(expected, warnings)


def test_actions_left_in_the_networks_units(get_warnings):
    episodes = transform_key(record_episodes(REACH, 20), "actions", lambda actions: (actions - [5, -1]) / [5, 2])
    assert "other units, in action column 0" in get_warnings(episodes, REACH)


def test_actions_in_another_order(get_warnings):
    episodes = transform_key(
        drop_key(load_bundled_episodes("HalfCheetah-v4"), "rewards"), "actions", lambda actions: actions[:, ::-1]
    )
    assert "another order" in get_warnings(episodes, "HalfCheetah-v4")


def test_other_dynamics(get_warnings):
    warnings = get_warnings(load_bundled_episodes("Pendulum-v1"), "Pendulum-v1", "--env-kwargs", "g=0")
    assert "responds differently to these actions, most of all in column 2." in warnings


def test_constructor_arguments(get_warnings):
    assert not get_warnings(record_toy_episodes("Point"), "ActionGain", "--env-kwargs", "gain=1")
    assert get_warnings(record_toy_episodes("Point"), "ActionGain", "--env-kwargs", "gain=0.2")


def test_rewards_that_give_no_expert_return(get_warnings):
    episodes, rng = record_toy_episodes("Point"), np.random.default_rng(0)
    assert "Every reward is 0" in get_warnings(transform_key(episodes, "rewards", np.zeros_like), "Point")
    episodes[3]["rewards"] = episodes[3]["rewards"][:5]
    assert "missing for some steps of episode 3," in get_warnings(episodes, "none")
    assert "no better than random" in get_warnings(
        record_toy_episodes("Point", policy=lambda _: rng.uniform(-1, 1, 2)), "Point"
    )


def test_instances_that_share_simulator_state(get_warnings):
    warnings = get_warnings(record_toy_episodes("Point"), "SharedState")
    assert warnings == "Warning: Instances of toy_envs:SharedState-v0 share simulator state. Use --n-envs 1.\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GlobalRng", "NumPy's global generator in `reset`"),
        ("GlobalStepNoise", "Python's and NumPy's global generator in `step`, so results depend on the number of"),
    ],
)
def test_environments_that_use_global_generators(name, expected, get_warnings):
    warnings = get_warnings(record_toy_episodes("Point"), name)
    assert expected in warnings and warnings.count("Warning") == 1


def test_initial_states_outside_the_environments_range(get_warnings):
    episodes = record_episodes(POINT, 20, initial_range=5)
    assert "initial states are unlike the environment's in columns 0, 1" in get_warnings(episodes, "Point")


@pytest.mark.parametrize("env_id", ["Point", "none"])
def test_a_reset_inside_an_episode(env_id, get_warnings):
    first, second, *others = drop_key(drop_key(record_toy_episodes("Point"), "rewards"), "terminated")
    joined = {key: np.concatenate([first[key][:20], second[key][:20]]) for key in first}
    assert "reset after step 19 of episode 18" in get_warnings([*others, joined], env_id)


@pytest.mark.parametrize("env_id", ["MultiDiscrete", "none"])
def test_multi_discrete_actions_that_lag(env_id, get_warnings):
    episodes = transform_key(record_toy_episodes("MultiDiscrete"), "observations", lambda obs: obs[1:])
    assert "lag by a step" in get_warnings(episodes, env_id)


def test_a_file_cannot_choose_a_module_to_import(tmp_path, capsys, monkeypatch):
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(tmp_path)
    call_main(
        "inspect_demos",
        save_pickle(tmp_path / "d.pkl", {"env_id": "planted:A-v0", "episodes": record_toy_episodes("Point")}),
    )
    assert (
        "No environment: 20 episodes, 1,000 steps" in capsys.readouterr().out and not (tmp_path / "imported").exists()
    )


@pytest.mark.parametrize(
    ("name", "env_id"), [("CartPole-v1", "CartPole-v1"), ("Pendulum-v1", "none"), (None, "MultiBinary")]
)
def test_the_figure(name, env_id, get_warnings, tmp_path):
    episodes = load_bundled_episodes(name) if name else record_toy_episodes(env_id)
    get_warnings(episodes, env_id, "--figure", tmp_path / "audit.png")
    red, _, blue = np.moveaxis(imageio.imread(tmp_path / "audit.png")[..., :3].astype(int), -1, 0)
    assert all(half.sum() > 1000 for half in np.hsplit(blue > red + 50, 2))


def test_invalid_files_are_rejected(get_warnings, tmp_path):
    episodes = record_toy_episodes("Point", 3)
    assert "convert.py" in assert_rejected(get_warnings, [OrderedDict(episode) for episode in episodes], "Point")
    assert "no episodes" in assert_rejected(get_warnings, [], "Point")
    assert "4 columns, expected 3" in assert_rejected(
        call_main, "inspect_demos", CARTPOLE_DEMOS, "--env-id", "Pendulum-v1"
    )
    episodes[2]["observations"][7][0] = np.nan
    assert re.search("episode 2.* step 7", assert_rejected(get_warnings, episodes, "none"))
