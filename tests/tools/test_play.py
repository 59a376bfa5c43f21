"""A saved policy acts on plain Gymnasium as it did in its run, and play.py reports its return."""

import os
import re
import shutil
import subprocess
import sys

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from commands import SUBPROCESS_ENV, assert_rejected, call_main
from demonstrations import record_demo_file, record_episodes
from edited_scripts import import_edited_script
from gymnasium import spaces
from play import load_policy
from project_paths import CARTPOLE_DEMOS, ROOT, SCRIPTS
from saved_policies import NESTED_SPACE, REACH_ACTIONS, save_format_1, save_linear_policy, train_bc
from toy_envs import CORRIDOR, POINT, REACH, RECORDED_POINT
from training_runs import run_script, run_tiny

MAKE_ENV = "return gym.make(env_id, **kwargs)"
CASES = [(script, REACH) for script in SCRIPTS] + [
    ("sqil", "toy_envs:DictCorridor-v0"),
    ("bc", CORRIDOR),
    ("gail", "toy_envs:MultiDiscrete-v0"),
    ("bc", "toy_envs:MultiBinary-v0"),
    ("bc", "toy_envs:ScalarAction-v0"),
]


@pytest.fixture
def run_play(capsys):
    """A function that runs play.py, and returns the numbers on each printed line by the line's first word."""

    def run(*argv):
        capsys.readouterr()
        call_main("play", *argv)
        lines = capsys.readouterr().out.replace(",", "").splitlines()
        return {line.split()[0]: [*map(float, re.findall(r"-?\d+\.?\d*", line))] for line in lines}

    return run


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("script", "env_id"), CASES)
def test_loaded_policy_reproduces_the_runs_return(script, env_id, cuda, run_play, tmp_path):
    run_dir = tmp_path / "run"
    result = run_tiny(script, run_dir, record_demo_file(tmp_path / "demos", env_id, 3), env_id, cuda=cuda)
    episodes = record_episodes(env_id, 2, load_policy(run_dir / "policy.pt"), seed=0)
    assert np.mean([episode["rewards"].sum() for episode in episodes]) == pytest.approx(result["return_mean"], rel=1e-4)
    assert run_play(run_dir, "--episodes=2")["Return"][0] == pytest.approx(result["return_mean"], abs=0.06)
    assert all(tensor.is_cpu for tensor in torch.load(run_dir / "policy.pt", weights_only=True)["weights"].values())


@pytest.mark.parametrize(
    "space", [NESTED_SPACE, NESTED_SPACE["a"], NESTED_SPACE["z"], *NESTED_SPACE["z"]], ids=lambda x: type(x).__name__
)
def test_observations_are_flattened_as_in_gymnasium(space, tmp_path):
    network, _ = save_linear_policy(tmp_path / "policy.pt", space)
    policy = load_policy(tmp_path)
    for obs in (space.sample() for _ in range(10)):
        output = network(torch.tensor(spaces.flatten(space, obs))).numpy()
        np.testing.assert_allclose(policy(obs), (2 + 2 * output).clip(0, 4).reshape(2, 3), atol=1e-5, strict=True)
    with pytest.raises(ValueError, match="cannot read this observation"):
        policy(99)


def test_each_component_of_a_discrete_action_is_its_own_argmax(tmp_path):
    space = spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[0, 5], [-2, 1]])
    network, _ = save_linear_policy(tmp_path / "policy.pt", spaces.Box(-9, 9, (3,)), space)
    policy = load_policy(tmp_path)
    for obs in 5 * torch.randn(20, 3):
        indices = [logits.argmax().item() for logits in network(obs).split([2, 3, 4, 2])]
        expected = np.int32(np.reshape(indices, (2, 2)) + space.start)
        np.testing.assert_array_equal(policy(obs.numpy()), expected, strict=True)


def test_loader_needs_only_two_files_and_importing_play_has_no_side_effects(tmp_path):
    save_linear_policy(tmp_path / "policy.pt", spaces.Discrete(3))
    for name in ("policy_file.py", "policy_calls.py"):
        shutil.copy(ROOT / "tools" / name, tmp_path)
    program = f"""
import sys
from policy_file import load_policy
load_policy(".")(1)
assert not {{"gymnasium", "tyro"}} & set(sys.modules)
sys.path.append({str(ROOT)!r})
original_path = list(sys.path)
from tools.play import load_policy
load_policy(".")(1)
assert sys.path == original_path and not {{"mujoco", "bc"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=SUBPROCESS_ENV, check=True)


@pytest.mark.parametrize("squashed", [False, True])
def test_format_1_with_box_spaces(squashed, tmp_path):
    network = save_format_1(tmp_path / "policy.pt", "missing:Env-v0", 2, REACH_ACTIONS, 2 + 2 * squashed, squashed)
    policy = load_policy(tmp_path)
    for obs in np.random.default_rng(0).normal(size=(10, 2)):
        scaled_action = np.tanh(network(obs)[:2]) if squashed else network(obs).clip(-1, 1)
        np.testing.assert_allclose(policy(obs), [5, -1] + scaled_action * [5, 2], atol=1e-5)


def test_format_1_needs_the_environment_only_to_flatten(tmp_path):
    space = gym.make("toy_envs:DictCorridor-v0").observation_space
    observations = [space.sample() for _ in range(20)]
    rows = [spaces.flatten(space, obs) for obs in observations]
    for env_id, inputs in [("toy_envs:DictCorridor-v0", observations), ("missing:Env-v0", rows)]:
        network = save_format_1(tmp_path / "policy.pt", env_id, 9, {"start": -1}, 3, box_observations=False)
        assert [*map(load_policy(tmp_path), inputs)] == [network(row).argmax() - 1 for row in rows]
    with pytest.raises(ValueError, match="Flatten it first"):
        load_policy(tmp_path)(observations[0])


def test_a_policy_file_cannot_execute_code(tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    path = tmp_path / "policy.pt"
    save_linear_policy(path, spaces.Discrete(3))
    saved = torch.load(path)
    for call in [DirectoryMaker(), ("torch.save", (saved["input"], str(tmp_path / "created")), None, torch.zeros(1))]:
        torch.save(saved | {"calls": [call, *saved["calls"]]}, path)
        assert re.search(r"mkdir|torch\.save", assert_rejected(call_main, "play", path))
    assert not (tmp_path / "created").exists()


def test_a_newer_or_altered_file_is_rejected(tmp_path):
    path = tmp_path / "policy.pt"
    save_linear_policy(path, spaces.Discrete(3))
    saved = torch.load(path)
    torch.save(saved | {"format_version": 4}, path)
    assert "Update LeanIL" in assert_rejected(call_main, "play", path)
    saved["example_outputs"][-1] += 0.01
    torch.save(saved, path)
    assert "do not reproduce the outputs" in assert_rejected(call_main, "play", path)


def test_env_kwargs_override_the_runs(run_play, tmp_path):
    result = train_bc(tmp_path, "toy_envs:ActionGain-v0", record_episodes(POINT, 20), env_kwargs="gain=0.2")
    run_dir = tmp_path / "run"
    assert run_play(run_dir, "--episodes=3")["Return"][0] == pytest.approx(result["return_mean"], abs=0.06)
    assert run_play(run_dir, "--env-kwargs", "gain=-1")["Return"][0] < -100
    assert run_play(run_dir, "--env-id", POINT)["Success"] == [100]
    repeated = run_play(run_dir, "--env-kwargs", "max_episode_steps=2", "--env-kwargs", "gain=-1")
    assert repeated == run_play(run_dir, "--env-kwargs", "max_episode_steps=2", "gain=-1")
    assert repeated["Return"][0] > -3


@pytest.mark.parametrize("arguments", ["speed=0.02", "max_episode_steps=7"])
def test_arguments_added_in_make_env_are_reproduced(arguments, run_play, tmp_path):
    script = import_edited_script("bc", tmp_path, (MAKE_ENV, f"return gym.make(env_id, {arguments}, **kwargs)"))
    result = train_bc(tmp_path, POINT, record_episodes(POINT, 5, max_episode_steps=7), script.__name__, total_steps=256)
    assert run_play(tmp_path / "run", "--episodes=3")["Return"][0] == pytest.approx(result["return_mean"], abs=0.06)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("return gym.make(env_id, speed=np.full(2, 0.02))", "speed=array"),
        ("return gym.wrappers.ClipReward(gym.make(env_id), -0.1, 0)", "ClipReward"),
    ],
)
def test_an_environment_that_cannot_be_recreated_is_rejected(statement, expected, run_play, tmp_path):
    script = import_edited_script("bc", tmp_path, (MAKE_ENV, statement))
    train_bc(tmp_path, POINT, record_episodes(POINT, 2), script.__name__, total_steps=256)
    assert expected in assert_rejected(call_main, "play", tmp_path / "run")
    assert "Return" in run_play(tmp_path / "run", "--env-id", POINT)


def test_the_default_horizon_is_ten_thousand_steps(run_play, tmp_path):
    save_format_1(tmp_path / "policy.pt", "toy_envs:Endless-v0", 1, {"low": [-1], "high": [1], "dtype": "f4"}, 1)
    assert run_play(tmp_path, "--episodes=1")["Return"][0] == 10_000


def test_a_longer_horizon_of_the_run_is_kept(run_play, tmp_path):
    rng = np.random.default_rng(0)
    episode = {"observations": rng.normal(size=(10_501, 1)), "actions": rng.uniform(-1, 1, (10_500, 1))}
    train_bc(tmp_path, "toy_envs:Endless-v0", [episode | {"terminated": False}], total_steps=256, eval_episodes=0)
    assert run_play(tmp_path / "run", "--episodes=1")["Return"][0] == 10_500


@pytest.mark.parametrize("env_id", ["toy_envs:GlobalRng-v0", "toy_envs:GlobalStepNoise-v0"])
def test_global_generators_are_seeded_as_in_the_run(env_id, run_play, tmp_path):
    result = train_bc(tmp_path, env_id, record_episodes(POINT, 2), total_steps=256)
    assert run_play(tmp_path / "run", "--episodes=3")["Return"][0] == pytest.approx(result["return_mean"], abs=0.06)


@pytest.mark.parametrize("flags", [[], ["--random-actions=1"], ["--obs-noise=5"]])
def test_no_action_exceeds_max_action(flags, recorded_episodes, tmp_path):
    train_bc(tmp_path, RECORDED_POINT, record_episodes(POINT, 5), max_action=0.3, total_steps=5000, eval_episodes=0)
    recorded_episodes.clear()
    call_main("play", tmp_path / "run", *flags)
    assert 0.29 < np.abs([episode["actions"] for episode in recorded_episodes]).max() <= np.float32(0.3)


@pytest.mark.parametrize("env_id", ["toy_envs:Unbounded-v0", "toy_envs:MultiDiscrete-v0", "toy_envs:MultiBinary-v0"])
def test_random_actions_are_valid_and_worse_than_the_policy(env_id, run_play, tmp_path):
    result = train_bc(tmp_path, env_id, record_episodes(env_id, 10), total_steps=10_000)
    assert -100 < run_play(tmp_path / "run", "--random-actions=1")["Return"][0] < 2 * result["return_mean"]


def test_a_policy_trained_without_an_environment_keeps_full_precision(tmp_path):
    episodes = [episode | {"observations": episode["observations"] + 1e8} for episode in record_episodes(POINT, 20)]
    train_bc(tmp_path, "none", episodes)
    np.testing.assert_allclose(load_policy(tmp_path / "run")(1e8 + np.array([0.6, -0.6])), [-1, 1], atol=0.2)
    assert "--env-id" in assert_rejected(call_main, "play", tmp_path / "run")


@pytest.mark.parametrize("env_id", [REACH, CORRIDOR])
def test_a_policy_trained_without_an_environment_plays_on_one(env_id, run_play, tmp_path):
    episodes = record_episodes(env_id, 20, seed=0)
    if env_id == CORRIDOR:
        episodes = [
            episode | {"observations": np.eye(7)[np.array(episode["observations"]) - 2]} for episode in episodes
        ]
    train_bc(tmp_path, "none", episodes)
    expert_return = np.mean([episode["rewards"].sum() for episode in episodes[:10]])
    assert run_play(tmp_path / "run", "--env-id", env_id)["Return"][0] == pytest.approx(expert_return, rel=0.3)


@pytest.mark.parametrize("env_id", ["toy_envs:Goal-v0", "none"])
def test_success_rate_and_distance_rank_policies(env_id, run_play, tmp_path):
    train_bc(tmp_path, env_id, record_episodes("toy_envs:Goal-v0", 20))
    flags = [tmp_path / "run", "--env-id=toy_envs:Goal-v0", "--episodes=20", "--demos", tmp_path / "demos.pkl"]
    good, noisy, uniform = (run_play(*flags, "--random-actions", fraction) for fraction in (0, 0.6, 1))
    assert good["Success"] == [100] and uniform["Success"][0] <= 10
    assert noisy["Success"][0] < noisy["Success"][1]  # It passes through the goal more often than it stays there.
    assert 3 * good["Distance"][0] < noisy["Distance"][0] < uniform["Distance"][0] / 3
    assert 0 < good["Distance"][1] < noisy["Distance"][0]


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    run_script("bc", run_dir, env_id="CartPole-v1", demos=CARTPOLE_DEMOS, total_steps=50_000, eval_episodes=0)
    return run_dir


def test_changed_environments(cartpole_run, run_play):
    def get_return(*flags):
        return run_play(cartpole_run, "--episodes=2", *flags)["Return"][0]

    assert get_return() == 500
    assert get_return("--env-id", "CartPole-v0") == 200
    assert get_return("--env-kwargs", "max_episode_steps=30", "sutton_barto_reward=false") == 30
    assert get_return("--obs-noise", 5) < 100


def test_the_figure_shows_both_sets_of_states(cartpole_run, tmp_path):
    flags = [cartpole_run, "--episodes=1", "--demos", CARTPOLE_DEMOS, "--figure", tmp_path / "states.png"]
    call_main("play", *flags)
    red, _, blue = np.moveaxis(imageio.imread(tmp_path / "states.png")[..., :3].astype(int), -1, 0)
    assert (blue > red + 100).sum() > 100 and (red > blue + 100).sum() > 100
    assert "new image" in assert_rejected(call_main, "play", *flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--env-id", "Pendulum-v1"], "obs_dim 4"),
        (["--env-id", "toy_envs:TupleAction-v0"], "Tuple"),
        (["--env-kwargs", "color=red"], "color"),
        (["--demos", ROOT / "experts/Pendulum-v1.pkl"], "expected 4"),
        (["--video", "video.txt"], ".mp4"),
        (["--random-actions", 2], "--random-actions"),
        (["--obs-noise", "nan"], "--obs-noise"),
    ],
)
def test_invalid_flags_are_rejected(flags, expected, cartpole_run):
    assert expected in assert_rejected(call_main, "play", cartpole_run, *flags)


def test_a_directory_without_a_policy_is_rejected(tmp_path):
    assert "policy.pt" in assert_rejected(call_main, "play", tmp_path)


def assert_shows_the_robot(video):
    frames = imageio.mimread(video)
    assert len(frames) >= 4 and frames[0].std() > 5 and (frames[0] != frames[-1]).any()
    red, _, blue = np.moveaxis(frames[-1][..., :3].astype(int), -1, 0)
    assert (red > blue + 40).sum() > 100  # The brown pole or cheetah is still in the frame.


def test_mp4_video(cartpole_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MUJOCO_GL", "egl")  # Otherwise play.py would set it for the later tests too.
    call_main("play", cartpole_run, "--episodes=1", "--video-seconds=1", "--video", tmp_path / "video.mp4")
    assert_shows_the_robot(tmp_path / "video.mp4")


def test_mujoco_video_without_a_display(tmp_path):
    run_script("bc", tmp_path / "run", env_id="HalfCheetah-v4", n_traj=1, total_steps=200_000, eval_episodes=0)
    flags = ["--episodes=1", "--video-seconds=2", "--video=video.gif", "--env-kwargs", "width=200", "height=200"]
    headless = {name: value for name, value in SUBPROCESS_ENV.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    subprocess.run([sys.executable, ROOT / "tools/play.py", "run", *flags], cwd=tmp_path, env=headless, check=True)
    assert_shows_the_robot(tmp_path / "video.gif")
