"""Each diff in the docs applies to today's code, and does what its section says."""

import re
import runpy
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_rejected
from demonstrations import record_demo_file, record_episodes, save_pickle
from edited_scripts import import_edited_script
from project_paths import ROOT
from toy_envs import POINT, PointEnv
from training_runs import TINY_ROLLOUTS, read_scalars, run_script

AMP_HEADING = "Mix in the environment's reward"
SHORT_RUN = {"total_steps": 8000, "n_envs": 16, "n_steps": 20, "gamma": 0.8}


def read_code_block(page, heading):
    """The first fenced block under the heading."""
    section = (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"# {heading}\n")[1]
    return re.search(r"^```\w+\n(.*?)^```", section, re.M | re.S)[1]


def parse_diff(diff, source):
    """An (old, new) replacement per hunk. Each hunk has one existing line, where `...` matches the line's rest."""
    replacements = []
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines()
        (existing_line,) = [line[1:] for line in lines if not line.startswith("+")]
        pattern = re.escape(existing_line.removesuffix("...")) + (".*" if existing_line.endswith("...") else "")
        matches = re.findall(f"^{pattern}(?:  #.*)?\n", source, re.M)
        assert len(matches) == 1, f"{existing_line!r} matches {len(matches)} lines, expected 1"
        new_lines = [{"+": f"{line[1:]}\n", " ": matches[0], "-": ""}[line[0]] for line in lines]
        replacements.append((f"\n{matches[0]}", "".join(["\n", *new_lines])))
    return replacements


def import_recipe(heading, directory):
    source = (ROOT / "gaifo.py").read_text(encoding="utf-8")
    return import_edited_script("gaifo", directory, *parse_diff(read_code_block("contributing.md", heading), source))


@pytest.fixture
def register_env():
    """A function that registers an entry point for this test only, and returns its id."""

    def register_entry_point(name, entry_point):
        gym.register(f"{name}-v0", entry_point, max_episode_steps=20)
        return f"{name}-v0"

    with mock.patch.dict(gym.registry):
        yield register_entry_point


def test_added_metric_is_logged(tmp_path, point_demos):
    script = import_recipe("Log a metric", tmp_path).__name__
    flags = {"total_steps": 2048, "log_std": 0, "eval_episodes": 0}
    run_script(script, tmp_path / "run", env_id=POINT, demos=point_demos, **flags)
    # The initial actions are nearly standard normal, so 32% of them exceed 1.
    assert read_scalars(tmp_path / "run")["diagnostics/clipped_fraction"] == {2048: pytest.approx(0.32, abs=0.03)}


class SplitObjectiveEnv(PointEnv):
    """Only the first action moves the point, and only the second earns reward. So each needs its own objective."""

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position[1] = 0
        return self.get_obs(), {}

    def step(self, action):
        obs, *_ = super().step(action * [3, 0])
        return obs, -abs(float(action[1]) - 0.5), False, False, {"is_success": abs(obs[0]) < 0.15}


def test_amp_imitates_and_maximizes_the_environment_reward(tmp_path, register_env):
    env_id = register_env("SplitObjective", SplitObjectiveEnv)
    demos = record_demo_file(tmp_path / "demos.pkl", env_id)
    script = import_recipe(AMP_HEADING, tmp_path).__name__
    result = run_script(script, tmp_path / "run", env_id=env_id, demos=demos, eval_episodes=20, **SHORT_RUN)
    assert result["success_rate"] >= 0.9  # 0.15 for a policy that does not move
    assert result["return_mean"] > -3  # -10 for a second action of 0


def test_amp_discriminator_regresses_to_plus_and_minus_one(tmp_path):
    module = import_recipe(AMP_HEADING, tmp_path)
    discriminator = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Flatten(0))
    optimizer = torch.optim.SGD(discriminator.parameters(), 0.1)
    module.update_discriminator(discriminator, optimizer, 0, torch.ones(30, 4, 1), -torch.ones(30, 4, 1))
    assert discriminator(torch.tensor([[1.0], [-1.0]])).tolist() == pytest.approx([1, -1], abs=1e-3)


def test_amp_absorbing_reward_is_the_weighted_style_reward(tmp_path, monkeypatch):
    module, differences = import_recipe(AMP_HEADING, tmp_path), []

    class RecordingTRPO(module.TRPO):
        def update(self, batch, rewards, absorbing_rewards, max_kl):
            differences.extend((rewards.flatten() - absorbing_rewards)[batch.terminated].tolist())
            return super().update(batch, rewards, absorbing_rewards, max_kl)

    monkeypatch.setattr(module, "TRPO", RecordingTRPO)
    env_id = "toy_envs:TerminatingCorridor-v0"  # The terminal transition has an environment reward of 1.
    demos = record_demo_file(tmp_path / "demos.pkl", env_id)
    flags = TINY_ROLLOUTS | {"entropy": 0, "gamma": 0.8, "eval_episodes": 0}  # The lower bound is inactive.
    run_script(module.__name__, tmp_path / "run", env_id=env_id, demos=demos, **flags)
    assert differences
    assert differences == pytest.approx([0.5] * len(differences))


def test_ppo_learns_without_trpo_steps(tmp_path):
    script = import_recipe("Replace TRPO by PPO", tmp_path).__name__
    demos = record_demo_file(tmp_path / "demos.pkl", POINT)
    result = run_script(script, tmp_path / "run", env_id=POINT, demos=demos, eval_episodes=20, **SHORT_RUN)
    assert result["percent_of_expert"] > 90
    tags = read_scalars(tmp_path / "run")
    assert "losses/value_loss" in tags
    assert "diagnostics/step_fraction" not in tags


def test_set_observation_enables_expert_resets(tmp_path, register_env):
    source = read_code_block("your-own-environment.md", "1. Register the environment").partition("gym.register")[0]
    ((old, new),) = parse_diff(read_code_block("your-own-environment.md", "Resets to expert states"), source)
    (tmp_path / "original.py").write_text(source, encoding="utf-8")
    (tmp_path / "edited.py").write_text(source.replace(old, new), encoding="utf-8")
    original_class, edited_class = (runpy.run_path(tmp_path / name)["Dock"] for name in ("original.py", "edited.py"))
    positions = set()

    class RecordingDock(edited_class):
        def step(self, action):
            positions.add(tuple(self.position))
            return super().step(action)

    original_id, edited_id = register_env("OriginalDock", original_class), register_env("EditedDock", RecordingDock)
    episodes = record_episodes(original_id, 5, lambda obs: (-5 * obs).clip(-1, 1))
    demos = save_pickle(tmp_path / "demos.pkl", episodes)
    flags = TINY_ROLLOUTS | {"demos": demos, "expert_reset_fraction": 0.5, "eval_episodes": 0}
    assert "set_observation" in assert_rejected(run_script, "gaifo", tmp_path / "original", env_id=original_id, **flags)
    run_script("gaifo", tmp_path / "edited", env_id=edited_id, **flags)
    expert_positions = set(map(tuple, np.concatenate([episode["observations"] for episode in episodes])))
    assert len(positions & expert_positions) >= 3  # Two environments run at least four short episodes each.
