"""Updates stay on their device and never read it on the host, as CUDA graphs require. `cuda` tests need a GPU."""

import gc
import importlib
import weakref
from unittest import mock

import pytest
import torch
from demonstrations import record_demo_file
from project_paths import SCRIPTS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_envs import REACH
from training_runs import (
    TINY_FLAGS,
    call_before_each_iteration,
    get_episodic_flags,
    load_weights,
    measure_learning,
    run_minimal,
    run_script,
    run_tiny,
    run_until_interrupted,
    seed_iteration,
)

import gaifo

aten = torch.ops.aten
MULTI_DISCRETE = "toy_envs:MultiDiscrete-v0"
TERMINATING = "toy_envs:TerminatingCorridor-v0"
DISCRETE_SCRIPTS = [script for script in SCRIPTS if script != "sac_expert"]
DEFAULT_CASES = [(script, REACH) for script in SCRIPTS] + [(script, MULTI_DISCRETE) for script in DISCRETE_SCRIPTS]
# Between them, these cases run every update function with Box and with discrete actions.
META_CASES = [
    *[(script, REACH, {}) for script in ("bc", "bco", "gaifo", "sqil", "sac_expert", "ppo_expert")],
    *[(script, MULTI_DISCRETE, {}) for script in ("bco", "sqil")],
    ("gail", MULTI_DISCRETE, {"bc_steps": 1}),
    ("airl", REACH, {"bc_steps": 1}),
]
CUDA_CASES = [
    *[(script, env_id, {}) for script, env_id in DEFAULT_CASES],
    *[(script, TERMINATING, {}) for script in DISCRETE_SCRIPTS],
    ("gail", REACH, {"bc_steps": 2, "cost": "convex"}),
    ("airl", REACH, {"bc_steps": 2, "state_only": True}),
    ("sqil", REACH, {"loss": "paper"}),
]


class SimulatedGpu(TorchDispatchMode):
    """Makes the meta device, which holds no values, behave like a GPU.

    Outside a captured function, host reads get a constant. Inside one, a host read or a CPU tensor is an error.
    """

    is_capturing = False
    captured_call_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        allows_cpu_indices = op is aten.index.Tensor and args[0].is_meta
        if op not in (aten._to_copy.default, aten.copy_.default) and not allows_cpu_indices:
            assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, f"{op} mixes devices"
        if self.is_capturing:
            assert all(tensor.is_meta for tensor in tensors), f"{op} uses a CPU tensor"
        elif op is aten._local_scalar_dense.default and args[0].is_meta:
            return True
        elif op is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif op is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            return args[0]
        return None if op is aten._fused_adamw_.tensor_lr else op(*args, **kwargs)  # It has no meta kernel.

    def capture(self, function):
        input_shapes = set()

        def call_captured(*inputs):
            assert all(leaf.is_meta for leaf in tree_leaves(inputs))
            input_shapes.add(tuple(leaf.shape for leaf in tree_leaves(inputs)))
            assert len(input_shapes) == 1
            self.captured_call_count += 1
            self.is_capturing = True
            outputs = function(*inputs)
            self.is_capturing = False
            return outputs

        return call_captured


@pytest.mark.parametrize(("script", "env_id", "flags"), META_CASES)
def test_every_update_runs_on_the_meta_device(script, env_id, flags, tmp_path, monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(
        importlib.import_module(script), "configure_torch", lambda *_: (torch.device("meta"), gpu.capture)
    )
    monkeypatch.setattr(importlib.import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_: None)
    demos = record_demo_file(tmp_path / "demos.pkl", env_id, 2)
    with gpu:
        run_minimal(script, tmp_path / "run", demos, env_id, eval_episodes=int(script == "bc"), **flags)
    assert gpu.captured_call_count >= 2


@pytest.mark.parametrize("function", [lambda x: x.item(), lambda x: x.cpu(), lambda x: x + torch.ones(1)])
def test_simulated_gpu_detects_host_access(function):
    with SimulatedGpu() as gpu, pytest.raises((AssertionError, RuntimeError)):
        gpu.capture(function)(torch.ones(1, device="meta"))


def test_earlier_graphs_are_destroyed_before_a_capture(monkeypatch):
    """TRPO holds its graphs in a reference cycle, and destroying one during a capture is a CUDA error."""
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    earlier = gaifo.TRPO(torch.nn.Linear(1, 1), None, None, 0.9, 0.9, 1, gaifo.capture_cuda_graph)
    reference = weakref.ref(earlier)
    gc.collect()  # Moves it to the oldest generation, as a whole run would.
    del earlier
    is_destroyed = gaifo.capture_cuda_graph(lambda: reference() is None)
    assert [is_destroyed() for _ in range(4)][-1]


@pytest.mark.cuda
def test_graph_reads_new_inputs_and_runs_each_call_once():
    total = torch.zeros((), device="cuda")
    accumulate = gaifo.capture_cuda_graph(lambda x: total.add_(x).clone())
    totals = [accumulate(torch.tensor(float(i), device="cuda")).item() for i in range(1, 8)]
    assert totals == [1, 3, 6, 10, 15, 21, 28]


@pytest.mark.cuda
@pytest.mark.parametrize(("script", "env_id", "flags"), CUDA_CASES)
def test_captured_updates_match_eager_updates(script, env_id, flags, tmp_path):
    demos = record_demo_file(tmp_path / "demos.pkl", env_id)
    flags = flags | {"cuda": True, "total_steps": 2 * TINY_FLAGS[script]["total_steps"]}  # Capture is on call 4.
    run_tiny(script, tmp_path / "captured", demos, env_id, cuda_graphs=True, **flags)
    run_tiny(script, tmp_path / "eager", demos, env_id, cuda_graphs=False, **flags)
    captured_weights = load_weights(tmp_path / "captured")
    assert captured_weights.is_cpu
    torch.testing.assert_close(captured_weights, load_weights(tmp_path / "eager"), atol=1e-3, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(("script", "env_id"), DEFAULT_CASES)
def test_script_learns_on_cuda(script, env_id, tmp_path):
    assert measure_learning(script, tmp_path, env_id, cuda=True) > 0.9


@pytest.mark.cuda
def test_reward_learned_on_cuda_trains_on_either_device(tmp_path, reach_demos):
    run_tiny("airl", tmp_path / "source", reach_demos, cuda=True)
    for cuda in (True, False):
        flags = {"frozen_reward": tmp_path / "source" / "reward.pt", "cuda": cuda, "total_steps": 512}
        assert run_tiny("airl", tmp_path / str(cuda), None, **flags)["steps"] == 512


@pytest.mark.cuda
@pytest.mark.parametrize("script", ["bc", "gail", "sqil"])
def test_initial_policy_of_another_size_loads_on_cuda(script, tmp_path, reach_demos):
    source = run_tiny(script, tmp_path / "source", reach_demos, hidden=24)
    flags = {"init_policy": tmp_path / "source", "max_kl" if script == "gail" else "lr": 0, "cuda": True}
    result = run_tiny(script, tmp_path / "run", reach_demos, **flags)
    assert result["return_mean"] == pytest.approx(source["return_mean"])


@pytest.mark.cuda
@pytest.mark.parametrize("script", SCRIPTS)
def test_resumed_cuda_run_matches_an_uninterrupted_run(script, tmp_path, reach_demos):
    flags = get_episodic_flags(script, reach_demos, iteration_count=12) | {"cuda": True}
    with call_before_each_iteration(script, seed_iteration):
        run_script(script, tmp_path / "uninterrupted", **flags)
        run_until_interrupted(script, tmp_path / "resumed", 6, **flags)
        run_script(script, tmp_path / "resumed", **flags)
    expected = load_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("script", SCRIPTS)
def test_checkpoint_resumes_on_the_other_device(script, first_device, second_device, tmp_path, reach_demos):
    flags = get_episodic_flags(script, reach_demos, iteration_count=12)
    run_until_interrupted(script, tmp_path, 6, cuda=first_device == "cuda", **flags)
    checkpoint_weights = load_weights(tmp_path)
    resumed_weights = []

    def record_weights(run, index):
        resumed_weights.append(torch.cat([x.flatten().double() for x in run.policy.state_dict().values()]))

    with call_before_each_iteration(script, record_weights):
        run_script(script, tmp_path, cuda=second_device == "cuda", **flags)
    assert [weights.device.type for weights in resumed_weights] == [second_device] * 6
    assert torch.equal(resumed_weights[0].cpu(), checkpoint_weights)
    assert not torch.equal(load_weights(tmp_path), checkpoint_weights)
