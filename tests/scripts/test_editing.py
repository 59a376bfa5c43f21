"""Edits that users make to a copy of a script."""

import json
import math

import numpy as np
import pytest
import torch
from commands import assert_rejected
from demonstrations import record_episodes
from edited_scripts import import_edited_script
from play import load_policy
from toy_envs import POINT, REACH
from training_runs import get_minimal_flags, load_weights, read_scalars, run_minimal, run_script, run_until_interrupted

MAKE_ENV = "return gym.make(env_id, **kwargs)"
FORWARD = "return self.net(self.normalise(obs))"
END_ITERATION = "            run.end_iteration(metrics)\n"
NEW_FLAGS = """    shift: float = -0.5
    layer_count: int = 2
    ceiling: float = math.inf
    sizes: tuple[int, ...] = (1, 2)
    notes: Path = Path("notes.txt")
    pattern_flag: re.RegexFlag = re.IGNORECASE
"""


def run_edited(script, directory, demos, *replacements, **flags):
    """Run an edited copy in `directory / "run"`."""
    module = import_edited_script(script, directory, *replacements)
    return run_script(module.__name__, directory / "run", **get_minimal_flags(script, demos) | flags)


def compute_replayed_return(run_dir, env_id, episode_count, **env_kwargs):
    episodes = record_episodes(env_id, episode_count, load_policy(run_dir), seed=0, **env_kwargs)
    return np.mean([episode["rewards"].sum() for episode in episodes])


@pytest.mark.parametrize("script", ["bc", "gaifo"])
def test_wrapper_in_make_env_applies_everywhere(script, tmp_path, reach_demos):
    edit = (MAKE_ENV, "return gym.wrappers.TransformReward(gym.make(env_id, **kwargs), lambda _: 7.0)")
    result = run_edited(script, tmp_path, reach_demos, edit, eval_episodes=1, env_kwargs=["max_episode_steps=4"])
    assert result["return_mean"] == result["random_return"] == 7 * 4
    returns = [values for tag, values in read_scalars(tmp_path / "run").items() if tag.endswith("episodic_return")]
    assert {value for values in returns for value in values.values()} == {7 * 4}


def test_new_flags_of_any_type_need_no_other_edit(tmp_path, reach_demos):
    script = import_edited_script("bc", tmp_path, ("    seed: int = 1", NEW_FLAGS + "    seed: int = 1")).__name__
    for _ in range(2):  # The second call must recognize the directory as this run's.
        run_script(script, tmp_path / "run", **get_minimal_flags("bc", reach_demos), layer_count=0)
    args = json.loads((tmp_path / "run" / "result.json").read_text(), parse_constant=pytest.fail)["args"]
    assert (args["shift"], args["layer_count"], args["sizes"], args["notes"]) == (-0.5, 0, [1, 2], "notes.txt")


def test_checkpoint_survives_comments_and_blank_lines_but_not_code_changes(tmp_path, reach_demos):
    run_until_interrupted("bc", tmp_path / "run", 1, **get_minimal_flags("bc", reach_demos), exp_name="bc")
    message = assert_rejected(run_edited, "bc", tmp_path, reach_demos, ("nn.ReLU()", "nn.Tanh()"), exp_name="bc")
    assert "code was" in message
    comment_edit = ("def train(", "\n# A comment.\ndef train(")
    result = run_edited("bc", tmp_path, reach_demos, comment_edit, exp_name="bc")
    assert result["code"] == run_minimal("bc", tmp_path / "original", reach_demos)["code"]


def test_python_and_nan_metrics_are_logged(tmp_path, reach_demos):
    new_metrics = (
        '            metrics |= {"new/float": 0.5, "new/nan": math.nan, "new/tensor": logits.mean() * 0 / 0}\n'
    )
    run_edited("gaifo", tmp_path, reach_demos, (END_ITERATION, new_metrics + END_ITERATION))
    scalars = read_scalars(tmp_path / "run")
    assert scalars["new/float"] == {8: 0.5, 16: 0.5}
    assert math.isnan(scalars["new/nan"][16])
    assert math.isnan(scalars["new/tensor"][16])


def test_clip_grad_norm_takes_effect(tmp_path, reach_demos):
    edit = ("optimizer.step()", "nn.utils.clip_grad_norm_(policy.parameters(), 0); optimizer.step()")
    run_edited("bc", tmp_path, reach_demos, edit, weight_decay=0)
    run_minimal("bc", tmp_path / "untrained", reach_demos, lr=0)
    assert torch.equal(load_weights(tmp_path / "run"), load_weights(tmp_path / "untrained"))


def test_lr_scheduler_takes_effect(tmp_path, reach_demos):
    scheduler = "    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0)\n"
    edits = [
        ("    with Run(", scheduler + "    with Run("),
        ("[policy, optimizer]", "[policy, optimizer, scheduler]"),
        (END_ITERATION, "            scheduler.step()\n" + END_ITERATION),
    ]
    run_edited("bc", tmp_path, reach_demos, *edits, total_steps=64)
    run_minimal("bc", tmp_path / "one_update", reach_demos, total_steps=16)
    assert torch.equal(load_weights(tmp_path / "run"), load_weights(tmp_path / "one_update"))


def test_changed_layers_are_saved_with_the_policy(tmp_path, reach_demos):
    result = run_edited(
        "gaifo", tmp_path, reach_demos, ("nn.ReLU()", "nn.LayerNorm(hidden_size), nn.SiLU()"), eval_episodes=2
    )
    assert result["return_mean"] == pytest.approx(compute_replayed_return(tmp_path / "run", REACH, 2))


def test_data_dependent_branch_is_saved_or_fails_to_load(tmp_path, point_demos):
    branch = """output = self.net(self.normalise(obs))
        rows = torch.where(obs[:, 0] < 0)[0]
        if len(rows):
            output = output.index_fill(0, rows, 1.0)
        return output"""
    result = run_edited("bc", tmp_path, point_demos, (FORWARD, branch), env_id=POINT, eval_episodes=4)
    try:
        replayed_return = compute_replayed_return(tmp_path / "run", POINT, 4)
    except ValueError as error:
        assert "policy.pt" in str(error)
    else:
        assert replayed_return == pytest.approx(result["return_mean"])
