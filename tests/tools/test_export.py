"""Under ONNX Runtime, an exported policy acts on a batch as load_policy does on each observation."""

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import assert_rejected, call_main
from demonstrations import record_episodes, save_pickle
from gymnasium import spaces
from play import load_policy
from project_paths import ROOT
from saved_policies import (
    NESTED_SPACE,
    REACH_ACTIONS,
    CustomNetwork,
    save_format_1,
    save_linear_policy,
    save_network,
    train_bc,
)
from torch import nn
from toy_envs import CORRIDOR, POINT
from training_runs import run_tiny

POINTS = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)


def assert_exports(path, output_dir, observations, inputs=None, has_float64=False):
    """Export, compare with load_policy on a batch of one and on the whole batch, and return the actions."""
    out = output_dir / "policy.onnx"
    call_main("export", path, "--out", out, "--float32-inputs")
    session = onnxruntime.InferenceSession(out)
    inputs = inputs or {"observation": np.array(observations)}
    expected = np.array([*map(load_policy(path), observations)])
    assert len(np.unique(expected, axis=0)) > 1
    for batch_size in (1, len(observations)):
        (actions,) = session.run(["action"], {name: batch[:batch_size] for name, batch in inputs.items()})
        np.testing.assert_allclose(actions, expected[:batch_size], atol=1e-4, strict=True)
    model = onnx.shape_inference.infer_shapes(onnx.load(out), check_type=True)
    assert (f"elem_type: {onnx.TensorProto.DOUBLE}\n" in str(model)) == has_float64
    return actions


def test_a_squashed_policy(tmp_path):
    run_tiny("sac_expert", tmp_path / "run", None, hidden=16)
    assert_exports(tmp_path / "run", tmp_path, POINTS)


def test_a_float64_space_takes_its_own_observations_through_one_cast(tmp_path):
    save_linear_policy(tmp_path / "policy.pt", spaces.Box(-9, 9, (2,), np.float64))
    call_main("export", tmp_path, "--out", tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": np.float64(POINTS)})
    np.testing.assert_allclose(actions, [*map(load_policy(tmp_path), POINTS)], atol=1e-4)
    model = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "policy.onnx"))
    assert str(model).count(f"elem_type: {onnx.TensorProto.DOUBLE}\n") == 1


def test_discrete_observations_and_actions(tmp_path):
    train_bc(tmp_path, CORRIDOR, record_episodes(CORRIDOR, 20), total_steps=10_000)
    assert assert_exports(tmp_path / "run", tmp_path, range(2, 9)).tolist() == [1, 1, 1, 0, -1, -1, -1]


@pytest.mark.parametrize("space", [NESTED_SPACE["a"], spaces.MultiBinary([2, 2])], ids=lambda x: type(x).__name__)
def test_actions_with_several_discrete_components(space, tmp_path):
    save_linear_policy(tmp_path / "policy.pt", spaces.Box(-9, 9, (2,)), space)
    assert all(map(space.contains, assert_exports(tmp_path, tmp_path, 3 * POINTS)))


def test_each_leaf_of_the_observation_space_is_an_input(tmp_path):
    save_linear_policy(tmp_path / "policy.pt", NESTED_SPACE)
    batch = [NESTED_SPACE.sample() for _ in range(5)]
    inputs = {f"observation.{key}": np.array([obs[key] for obs in batch]) for key in ("a", "switches")}
    inputs |= {f"observation.z.{i}": np.array([obs["z"][i] for obs in batch]) for i in (0, 1)}
    assert_exports(tmp_path, tmp_path, batch, inputs)


def test_float32_data_without_an_environment_and_max_action(tmp_path):
    episodes = [
        episode | {"observations": np.float32(episode["observations"])} for episode in record_episodes(POINT, 9)
    ]
    train_bc(tmp_path, "none", episodes, max_action=0.3, total_steps=5000)
    assert abs(assert_exports(tmp_path / "run", tmp_path, POINTS)).max() == np.float32(0.3)


@pytest.mark.parametrize(("name", "dtype"), [("LargeOffset", np.float64), ("SmallScale", np.float32)])
def test_float64_is_kept_only_if_a_column_needs_it(name, dtype, tmp_path):
    episodes = record_episodes(f"toy_envs:{name}-v0", 10)
    train_bc(tmp_path, "none", episodes, total_steps=10_000)
    observations = episodes[0]["observations"].astype(dtype)
    assert_exports(tmp_path / "run", tmp_path, observations, has_float64=dtype == np.float64)


def test_format_1_with_dict_observations(tmp_path):
    env_id = "toy_envs:DictCorridor-v0"
    save_format_1(tmp_path / "policy.pt", env_id, 9, REACH_ACTIONS, 4, squashed=True, box_observations=False)
    batch = [gym.make(env_id).observation_space.sample() for _ in range(5)]
    inputs = {f"observation.{key}": np.array([obs[key] for obs in batch]) for key in ("cell", "position")}
    assert_exports(tmp_path, tmp_path, batch, inputs)


def test_format_2_with_a_numpy_constant(tmp_path):
    assert_exports(ROOT / "tests/data/release-2/numpy-constant", tmp_path, POINTS)


def test_a_network_with_a_traced_batch_size(tmp_path):
    layer = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.LayerNorm(4), nn.Flatten())
    network = CustomNetwork(lambda x, layer: layer(x.view(len(x), 2, 4)), layer)
    assert_exports(save_network(network, tmp_path / "policy.pt"), tmp_path, POINTS)


def test_a_rejected_export_writes_nothing(tmp_path):
    path = save_network(CustomNetwork(lambda x, _: torch.erfinv(x.tanh())), tmp_path / "policy.pt")
    out = tmp_path / "policy.onnx"
    assert "ONNX cannot express" in assert_rejected(call_main, "export", path, "--out", out)
    assert "policy.pt" in assert_rejected(call_main, "export", save_pickle(tmp_path / "other", []), "--out", out)
    assert not out.exists()
    out.write_text("existing")
    assert "already exists" in assert_rejected(call_main, "export", path, "--out", out)
    assert out.read_text() == "existing"
