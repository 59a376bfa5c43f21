"""After an edit to a script's network, the saved policy acts as in the run, or loading it raises with the reason."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from demonstrations import record_episodes
from edited_scripts import import_edited_script
from play import load_policy
from saved_policies import CustomNetwork, save_network
from torch import nn
from toy_envs import REACH
from training_runs import get_tiny_flags, run_script

LAYERS = "nn.Sequential(*hidden_layers, output_layer)"
FORWARD = "self.net(self.normalise(obs))"
EDITS = {
    "tanh": ("nn.ReLU()", "nn.Tanh()"),
    "third_layer": (LAYERS, "nn.Sequential(*hidden_layers, nn.Linear(hidden_size, hidden_size), output_layer)"),
    "layer_norm": (LAYERS, "nn.Sequential(*hidden_layers, nn.LayerNorm(hidden_size), output_layer)"),
    "dropout": (LAYERS, "nn.Sequential(*hidden_layers, nn.Dropout(0.2), output_layer)"),
    "numpy_constant": (FORWARD, "self.net(np.sqrt(2) * self.normalise(obs))"),
}


@pytest.mark.parametrize(
    ("script", "edit"), [*(("gaifo", edit) for edit in EDITS), ("bc", "dropout"), ("sqil", "tanh")]
)
def test_an_edited_scripts_policy_reproduces_the_runs_return(script, edit, reach_demos, tmp_path):
    module = import_edited_script(script, tmp_path, EDITS[edit])
    result = run_script(module.__name__, tmp_path / "run", **get_tiny_flags(script, reach_demos))
    episodes = record_episodes(REACH, 2, load_policy(tmp_path / "run"), seed=0)
    assert np.mean([episode["rewards"].sum() for episode in episodes]) == pytest.approx(result["return_mean"], rel=1e-5)


def apply_layer(x, layer):
    return layer(x)


def modify_in_place(x, _):
    y = torch.zeros(len(x), 8)
    y[:, :4] = x[..., 4:]
    y[:, 1].mul_(3)
    y += x
    return y


def modify_a_view(x, _):
    y = torch.zeros(len(x), 2)
    y[:, 0].add_(x[:, 0])
    return y


def assign_by_mask(x, layer):
    mask = x[:, 0] > 0
    x[mask] = layer(x[mask])
    return x.view(len(x), -1)


def assign_by_indices(x, layer):
    indices = torch.where(x[:, 0] > 0)[0]
    return x.index_copy(0, indices, layer(x[indices])).view(len(x), -1)


ACTIVATIONS = [
    *(nn.CELU, nn.ELU, nn.GELU, nn.GLU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU),
    *(nn.LogSigmoid, nn.Mish, nn.PReLU, nn.ReLU6, nn.RReLU, nn.SELU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Softshrink),
    *(nn.Softsign, nn.Tanhshrink, nn.AlphaDropout),
]
CONVOLUTION = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.MaxPool1d(2), nn.Flatten())
NETWORKS = {activation.__name__: (apply_layer, activation()) for activation in ACTIVATIONS} | {
    "spectral_norm": (apply_layer, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "norms": (apply_layer, nn.Sequential(nn.BatchNorm1d(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), nn.Softmax(-1))),
    "weight_norm": (apply_layer, nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "convolution": (apply_layer, CONVOLUTION),
    "residual": (lambda x, layer: x + layer(x), nn.Linear(8, 8)),
    "gru": (lambda x, layer: layer(x.view(len(x), 2, 4))[0][:, -1], nn.GRU(4, 4, batch_first=True)),
    "attention": (
        lambda x, layer: layer(x.view(-1, 2, 4)).mean(1),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ),
    "fourier": (lambda x, _: torch.cat([x[..., :1].sin(), (x @ torch.eye(8).T).cos()], dim=-1), None),
    "operators": (lambda x, _: torch.where(x > 0, 1 - x**2, 2 / (1 + abs(x))), None),
    "named_results": (lambda x, _: x - x.max(-1, keepdim=True).values, None),
    "numpy_constants": (lambda x, _: x[:, np.array([3, 1])] / np.sqrt(8), None),
    "constant_mask": (lambda x, _: x[:, torch.arange(8) > 3].view(len(x), -1).chunk(2, -1)[1], None),
    "in_place": (modify_in_place, None),
    "view": (modify_a_view, None),
    "mask": (assign_by_mask, nn.Linear(8, 8)),
    "indices": (assign_by_indices, nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_standard_layers_are_rebuilt(name, tmp_path):
    network = CustomNetwork(*NETWORKS[name]).eval().requires_grad_(False)
    policy = load_policy(save_network(network, tmp_path / "policy.pt"))
    observations = 3 * torch.randn(16, 2).double()
    expected = [5, -1] + network(observations).numpy() * [5, 2]
    np.testing.assert_allclose([policy(obs) for obs in observations.numpy()], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x if x.sum() > 0 else -x, "branches on a tensor"),
        (lambda x, _: torch.from_numpy(np.sin(x.numpy())), "NumPy"),
        (lambda x, _: x / x.norm().item(), "with item"),
        (lambda x, _: x.lgamma(), "torch.Tensor.lgamma"),
        (lambda x, _: x + torch.randn_like(x), "randn_like"),
        (lambda x, _: F.dropout(x), "random numbers"),
        (lambda x, layer: x + layer.bias.add_(x[0]), "its own state"),
        (lambda x, _: x - x.mean(0), "do not reproduce"),
        # No stored observation takes these branches, so only the analysis of shapes can reject them.
        (lambda x, _: -x if len(torch.where(x[:, 0] > 99)[0]) else x, "__len__ on a tensor whose shape"),
        (lambda x, _: -x if x[x > 99].numel() else x, "numel on a tensor whose shape"),
        (lambda x, layer: -x if layer(x[x[:, 0] > 99]).shape[0] else x, "shape on a tensor whose shape"),
        (lambda x, _: x + sum(x[x > 99]), "unbind on a tensor whose shape"),
        (lambda x, _: x * torch.arange(1 + (x > 99).sum()).size(0), "size on a tensor whose shape"),
    ],
)
def test_a_network_that_cannot_be_rebuilt_is_rejected(function, reason, tmp_path):
    path = save_network(CustomNetwork(function, nn.Linear(8, 8)), tmp_path / "policy.pt")
    with pytest.raises(ValueError, match=f"cannot be rebuilt: .*{reason}"):
        load_policy(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_rejected(tmp_path):
    path = save_network(
        CustomNetwork(lambda x, layer: torch.jit.script(layer)(x), nn.Linear(8, 8)), tmp_path / "policy.pt"
    )
    with pytest.raises(ValueError, match="TorchScript"):
        load_policy(path)
