"""Files written by earlier releases: release-1 by commit 477a87a, and release-2 by commit 0068e49.

Each directory's commands.json has the command behind each run. release-2/numpy-constant is from a copy of bc.py
whose `forward` multiplies the normalized observation by np.sqrt(2).
"""

import importlib
import json
import shlex
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from checkpoint_formats import convert_checkpoint, count_steps
from commands import assert_rejected, call_main
from demonstrations import record_episodes
from edited_scripts import import_edited_script
from play import load_policy
from project_paths import ROOT
from reports.runs import read_runs
from torch.utils._pytree import tree_leaves
from toy_envs import REACH
from training_runs import get_tiny_flags, run_script, run_tiny

import airl
import sac_expert

DATA = ROOT / "tests/data"
COMMANDS = {
    f"{release}/{name}": command.split()
    for release in ("release-1", "release-2")
    for name, command in json.loads((DATA / release / "commands.json").read_bytes()).items()
}
UNFINISHED = [name for name in COMMANDS if "/unfinished/" in name]
FINISHED = [name for name in COMMANDS if "/finished/" in name]


@pytest.fixture
def copy_run(tmp_path, monkeypatch):
    """A function that copies a run with its inputs, enters the copy, and returns the run's relative path."""

    def copy(name):
        release, run_dir = name.split("/", 1)
        shutil.copytree(DATA / release, tmp_path / release, ignore=shutil.ignore_patterns("unfinished"))
        shutil.copytree(DATA / name, tmp_path / name, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path / release)
        return Path(run_dir)

    return copy


def read_json(path):
    return json.loads(path.read_bytes())


def migrate_run(run_dir, capsys):
    """Returns the printed command's script and flags, and the whole output."""
    capsys.readouterr()
    call_main("migrate", run_dir)
    output = capsys.readouterr().out
    (command,) = [line for line in output.splitlines() if line.startswith("python ")]
    _, script, *flags = shlex.split(command)
    assert Path(script).is_file()
    return [Path(script).stem, *flags], output


def record_resumed_runs(script, monkeypatch):
    """A list that receives the step and a copy of the state that each of the script's runs resumes from."""
    module, resumed = importlib.import_module(script), []

    class RecordedRun(module.Run):
        def load_checkpoint(self):
            super().load_checkpoint()
            for optimizer in (x for x in self.state if isinstance(x, torch.optim.Optimizer)):
                for param in optimizer.param_groups[0]["params"]:
                    assert not param.requires_grad or optimizer.state[param]["exp_avg_sq"].shape == param.shape
            leaves = tree_leaves([component.state_dict() for component in self.state])
            resumed.append((self.step, [leaf.clone() for leaf in leaves if torch.is_tensor(leaf)]))

    monkeypatch.setattr(module, "Run", RecordedRun)
    return resumed


def list_preserved_tensors(checkpoint, name):
    """The old tensors that a resumed run must have. The others belong to removed or reshaped parts."""
    skipped = ("optimiser.lr", ".sums", ".clip")
    if name.startswith("release-1/unfinished/sqil-discrete"):
        skipped += ("learner.", "policy.net.4")
    state = {key: tensor for key, tensor in checkpoint["parts"].items() if not any(x in key for x in skipped)}
    if "replay.rows" in state:
        state["replay.rows"] = state["replay.rows"][: state["replay.n_added"]]
    if name.startswith(("release-1/unfinished/gail", "release-1/unfinished/gaifo")):  # A new input, with no weight.
        for key in ("discriminator.net.0.weight", "optimiser.0", "optimiser.6"):
            state[key] = torch.nn.functional.pad(state[key], (0, 1))
    return state


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_printed_command_resumes_the_whole_state(name, copy_run, capsys, monkeypatch):
    run_dir = copy_run(name)
    command, output = migrate_run(run_dir, capsys)
    if name.startswith("release-1") and "_expert" not in name:  # These runs have no event files.
        assert "Add --demos" in output
        command += [flag for flag in COMMANDS[name] if flag.startswith(("--demos", "--frozen-reward"))]
    resumed = record_resumed_runs(command[0], monkeypatch)
    call_main(*command, "--no-cuda", "--threads=1")

    ((step, tensors),) = resumed
    checkpoint, flags = torch.load(DATA / name / "checkpoint.pt"), read_json(DATA / name / "args.json")
    two_iterations = {"bc": 512, "bco": 120}.get(flags["algo"], 128)
    assert step == (checkpoint["progress"][0] if name.startswith("release-1") else two_iterations)
    for key, expected in list_preserved_tensors(checkpoint, name).items():
        assert any(torch.equal(tensor, expected.to(tensor)) for tensor in tensors), key
    result = read_json(run_dir / "result.json")
    assert result["steps"] == flags["total_steps"]
    shared_flags = flags.keys() & result["args"].keys() - {"n_traj"}
    assert {flag: result["args"][flag] for flag in shared_flags} == {flag: flags[flag] for flag in shared_flags}
    backup = run_dir / f"checkpoint-{checkpoint['format_version']}.pt"
    assert backup.read_bytes() == (DATA / name / "checkpoint.pt").read_bytes()


@pytest.mark.parametrize(
    "name", [name for name in UNFINISHED if name.startswith("release-1") or "discrete" not in name]
)
def test_the_original_command_resumes_and_every_changed_value_is_listed(name, copy_run, capsys):
    run_dir = copy_run(name)
    command = [*COMMANDS[name], "--run-dir", run_dir]
    _, output = migrate_run(run_dir, capsys)
    call_main(*command)
    assert "Starting from step 0" not in capsys.readouterr().out
    old_flags, new_flags = read_json(DATA / name / "args.json"), read_json(run_dir / "result.json")["args"]
    for flag in old_flags.keys() & new_flags.keys() - {"n_traj", "weight_decay"}:
        if old_flags[flag] != new_flags[flag]:
            assert f"--{flag.replace('_', '-')}: {old_flags[flag]} to {new_flags[flag]}\n" in output


def test_migration_is_required_repeatable_and_keeps_the_runs_identity(copy_run, capsys):
    name = "release-2/unfinished/gail"
    run_dir = copy_run(name)
    assert "migrate.py" in assert_rejected(call_main, *COMMANDS[name], "--run-dir", run_dir)
    with filelock.FileLock(run_dir / "lock"):
        assert "still training" in assert_rejected(call_main, "migrate", run_dir)
    command, _ = migrate_run(run_dir, capsys)
    assert migrate_run(run_dir, capsys)[0] == command
    assert "seed" in assert_rejected(call_main, *command, "--seed=2")


def test_adams_moments_and_hyperparameters_keep_their_meaning():
    run_dir = DATA / "release-2/unfinished/bco"
    checkpoint, flags = torch.load(run_dir / "checkpoint.pt"), read_json(run_dir / "args.json")
    _, policy_optimizer, _, model_optimizer, _ = convert_checkpoint(checkpoint, flags)["state"]
    for optimizer, lr, weight_decay in [(policy_optimizer, 0.01, 0.01), (model_optimizer, 0.003, 0)]:
        (group,) = optimizer["param_groups"]
        assert (group["lr"].item(), group["weight_decay"]) == pytest.approx((lr, weight_decay))
        assert all(state["step"] == 10 and state["exp_avg_sq"].min() >= 0 for state in optimizer["state"].values())
        assert min(state["exp_avg"].min() for state in optimizer["state"].values()) < 0


@pytest.mark.parametrize(("name", "expected"), [("sqil", 3 * 512), ("sqil-discrete", 3 * 128), ("gail", 3 * 2048)])
def test_default_iteration_lengths_are_resolved(name, expected):
    run_dir = DATA / "release-2/unfinished" / name
    flags = read_json(run_dir / "args.json") | {"n_steps": 0}
    assert count_steps(3, torch.load(run_dir / "checkpoint.pt")["parts"], flags) == expected


def test_a_full_replay_buffer_is_valid_at_a_larger_capacity():
    run_dir = DATA / "release-2/unfinished/sac_expert"
    checkpoint = torch.load(run_dir / "checkpoint.pt")
    checkpoint["parts"]["replay.n_added"] = torch.tensor(128 + 5)  # Five rows were overwritten, so row 5 is the oldest.
    buffer = sac_expert.ReplayBuffer(2, 2, 1000, torch.device("cpu"))
    buffer.load_state_dict(convert_checkpoint(checkpoint, read_json(run_dir / "args.json"))["state"][-1])
    rows = checkpoint["parts"]["replay._extra_state"]
    assert torch.equal(buffer.get_extra_state(), torch.cat([rows[5:], rows[:5]]))


def test_a_corrupt_run_is_left_unchanged(copy_run):
    run_dir = copy_run("release-2/unfinished/bc")
    (run_dir / "checkpoint.pt").write_bytes(b"truncated")
    contents = {path: path.read_bytes() for path in run_dir.iterdir()}
    assert "checkpoint.pt" in assert_rejected(call_main, "migrate", run_dir)
    assert contents == {path: path.read_bytes() for path in run_dir.iterdir() if path.name != "lock"}
    assert "args.json" in assert_rejected(call_main, "migrate", "missing")
    assert not Path("missing").exists()


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_unchanged(name, copy_run):
    run_dir, result = copy_run(name), read_json(DATA / name / "result.json")
    call_main("migrate", run_dir)
    episodes = record_episodes(result["env_id"], 2, load_policy(run_dir), seed=0)
    assert np.mean([episode["rewards"].sum() for episode in episodes]) == pytest.approx(result["return_mean"], rel=1e-4)
    if name.startswith("release-2") or name.endswith("bc"):  # The first release's AIRL had other defaults.
        call_main(*COMMANDS[name], "--run-dir", run_dir)
    assert all((run_dir / path.name).read_bytes() == path.read_bytes() for path in (DATA / name).iterdir())


@pytest.mark.parametrize("name", ["release-1/finished/bc", "release-2/finished/bc", "release-2/finished/airl"])
def test_a_policy_initializes_a_new_run(name, reach_demos, tmp_path):
    result = run_tiny("gaifo", tmp_path, reach_demos, init_policy=DATA / name, max_kl=0)
    assert result["return_mean"] == pytest.approx(read_json(DATA / name / "result.json")["return_mean"], rel=1e-4)


def test_a_policy_with_a_numpy_constant_loads_and_initializes_a_new_run(reach_demos, tmp_path):
    run_dir = DATA / "release-2/numpy-constant"
    expected = pytest.approx(read_json(run_dir / "result.json")["return_mean"], rel=1e-4)
    episodes = record_episodes(REACH, 2, load_policy(run_dir), seed=0)
    assert np.mean([episode["rewards"].sum() for episode in episodes]) == expected
    edit = "self.net(self.normalise(obs))", "self.net(self.normalise(obs) * np.sqrt(2))"
    script = import_edited_script("gaifo", tmp_path, edit).__name__
    flags = get_tiny_flags("gaifo", reach_demos) | {"init_policy": run_dir, "max_kl": 0}
    assert run_script(script, tmp_path / "run", **flags)["return_mean"] == expected


@pytest.mark.parametrize(
    ("name", "expected"),  # As each release computed them.
    [
        ("release-1/finished/airl", [-0.627989, -0.597051]),
        ("release-1/finished/airl-state-only", [-0.093012, -0.301281]),
        ("release-2/finished/airl", [-0.547602, -0.572178]),
        ("release-2/finished/airl-state-only", [-0.123852, -0.264049]),
    ],
)
def test_a_reward_opens_unchanged(name, expected):
    frozen = airl.load_reward(DATA / name / "reward.pt", airl.Task(REACH))
    rewards = frozen.reward(torch.tensor([[0.1, -0.2], [0.5, 0.7]]), torch.tensor([[0.3, 1.0], [-1.0, 0.0]]))
    assert rewards.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("release", "run_count"), [("release-1", 3), ("release-2", 5)])
def test_finished_runs_are_read_for_plots(release, run_count):
    runs, exclusions = read_runs([DATA / release / "finished"])
    assert (len(runs), exclusions) == (run_count, [])
