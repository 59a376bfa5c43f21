"""The supervised losses, PPO's loss, the normalizers and the sampler, against closed forms and NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import make_identity_normalizer, make_transitions, set_constant_output
from torch import tensor

import bc
import bco
import ppo_expert


def test_cloning_loss_of_box_actions_is_a_laplace_log_likelihood():
    policy = bc.Policy(make_identity_normalizer(2), 2, [], 4)
    policy.log_std.data.fill_(math.log(2))
    set_constant_output(policy.net, 1.0, 0.0)
    loss = bc.compute_cloning_loss(policy, torch.zeros(1, 2), tensor([[-1.0, 0.0]]))
    assert loss.item() == pytest.approx(2 / 2 + 2 * math.log(2 * 2))


def test_cloning_loss_of_discrete_actions_sums_over_components():
    policy = bc.Policy(make_identity_normalizer(2), 5, [2, 3], 4)
    set_constant_output(policy.net, *np.log([1, 3, 2, 1, 7]).tolist())
    loss = bc.compute_cloning_loss(policy, torch.zeros(1, 2), tensor([[0.0, 1, 1, 0, 0]]))
    assert loss.item() == pytest.approx(-math.log(0.75 * 0.2))


def test_inverse_model_of_box_actions():
    model = bco.InverseModel(2, 2, [], 4)
    set_constant_output(model.net, 0.5, 0.0)
    batch = make_transitions([0])._replace(actions=tensor([[1.0, -0.5]]))
    assert model.compute_loss(batch).item() == pytest.approx(0.25)
    assert model.infer_actions(batch).tolist() == [[0.5, 0]]


def test_inverse_model_of_discrete_actions():
    model = bco.InverseModel(2, 4, [2, 2], 4)
    set_constant_output(model.net, *np.log([1, 3, 4, 1]).tolist())
    batch = make_transitions([0])._replace(actions=tensor([[1.0, 0, 1, 0]]))
    assert model.compute_loss(batch).item() == pytest.approx(-math.log(0.25 * 0.8))
    assert model.infer_actions(batch)[0].tolist() == pytest.approx([0.25, 0.75, 0.8, 0.2])


def test_ppo_clips_only_improvements():
    log_ratios, advantages = tensor([2.0, 2.0, 0.5, 0.5]).log(), tensor([1.0, -1.0, 1.0, -1.0])
    loss = ppo_expert.compute_clipped_loss(log_ratios, torch.zeros(4), advantages, 0.2)
    assert loss.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)


@given(st.integers(3, 100), st.floats(-100, 100), st.floats(0.01, 100), st.integers(0, 1000))
def test_normalizers_match_numpy(row_count, mean, std, seed):
    data = np.random.default_rng(seed).normal(mean, std, (row_count, 3)).astype(np.float32)
    running_normalizer = ppo_expert.RunningNormalizer(3)
    for chunk in tensor(data).tensor_split([1, row_count // 2 + 1]):
        running_normalizer.update(chunk)
    for normalizer in (running_normalizer, bc.Normalizer(tensor(data))):
        np.testing.assert_allclose(normalizer.mean, data.mean(0, dtype=float), atol=1e-9)
        np.testing.assert_allclose(normalizer.std, data.std(0, dtype=float))


def test_constant_column_stays_bounded_when_it_later_varies():
    normalizer = bc.Normalizer(torch.full((1000, 1), 123.456))
    assert normalizer(tensor([[124.456], [1e9]])).flatten().tolist() == pytest.approx([1, 10])


def test_sampler_draws_in_proportion_to_the_weights():
    indices = bc.make_sampler(tensor([1.0, 0, 6, 3]))((4, 10_000))
    assert (indices.flatten().bincount() / 40_000).tolist() == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.01)


def test_sampler_accepts_more_rows_than_torch_multinomial():
    weights = torch.zeros(17_000_000, dtype=torch.bool)
    weights[-2:] = True
    assert set(bc.make_sampler(weights)(100).tolist()) == {16_999_998, 16_999_999}
