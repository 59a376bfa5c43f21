"""Small inputs and fixed networks for the numerical tests."""

import torch

from gail import Normalizer, Transitions


def make_identity_normalizer(size):
    return Normalizer(torch.zeros(1, size))


def set_constant_output(network, *outputs):
    """Make an `mlp` return `outputs` for every input."""
    network[-1].weight.data.zero_()
    network[-1].bias.data = torch.tensor(outputs)


def make_transitions(terminated, obs_dim=2, action_dim=2):
    """Random transitions, one for each flag of `terminated`."""
    obs, next_obs = torch.randn(2, len(terminated), obs_dim)
    terminated = torch.tensor(terminated).bool()
    return Transitions(obs, torch.rand(len(terminated), action_dim), next_obs, terminated, terminated)
