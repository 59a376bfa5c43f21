"""The discriminators, their loss and their rewards, against closed forms."""

import math

import numpy as np
import pytest
import torch
from networks import make_identity_normalizer, make_transitions, set_constant_output
from torch import nn, tensor
from training_runs import load_weights, run_minimal

import airl
import gaifo
import gail


def make_linear_discriminator(*weights):
    discriminator = nn.Sequential(nn.Linear(len(weights), 1, bias=False), nn.Flatten(0))
    discriminator[0].weight.data = tensor([weights])
    return discriminator


def test_loss_and_accuracies():
    discriminator = make_linear_discriminator(1.0)
    expert_logits, agent_logits = tensor([[0.8, 0.4], [0.1, 0.3]]).logit().view(2, 1, 2, 1)
    optimizer = torch.optim.SGD(discriminator.parameters(), lr=0)
    metrics = gail.update_discriminator(discriminator, optimizer, 1.0, expert_logits, agent_logits)
    assert metrics["losses/discriminator_loss"].item() == pytest.approx(-np.log([0.8, 0.4, 0.9, 0.7]).sum() / 2)
    assert metrics["diagnostics/expert_accuracy"] == 0.5
    assert metrics["diagnostics/agent_accuracy"] == 1


def test_gradient_penalty_of_a_linear_logit_is_weight_decay():
    """On zero inputs the cross-entropy has no gradient, and the penalty is the squared norm of the weights."""
    discriminator = make_linear_discriminator(3.0, -4.0)
    optimizer = torch.optim.SGD(discriminator.parameters(), lr=0.1)
    gail.update_discriminator(discriminator, optimizer, 0.5, torch.zeros(2, 5, 2), torch.zeros(2, 5, 2))
    assert discriminator[0].weight[0].tolist() == pytest.approx([3 * 0.9**2, -4 * 0.9**2])


def test_logit_converges_to_the_log_density_ratio():
    discriminator = make_linear_discriminator(0.0, 0.0)
    expert_batch, agent_batch = torch.eye(2)[[0, 0, 0, 1]], torch.eye(2)[[0, 0, 1, 1]]
    optimizer = torch.optim.SGD(discriminator.parameters(), lr=3)
    gail.update_discriminator(discriminator, optimizer, 0, expert_batch.expand(30, 4, 2), agent_batch.expand(30, 4, 2))
    assert discriminator(torch.eye(2)).tolist() == pytest.approx([math.log(3 / 2), math.log(1 / 2)], abs=1e-4)


def test_termination_loses_at_most_the_maximum_cost():
    logits = tensor([0.0, -900.0, 903.0, -1.0])
    absorbing_logits = gail.compute_absorbing_logits(logits, True, gamma=0.9)
    assert absorbing_logits[[0, 2, 3]].tolist() == [0, 903, -1]
    cost = sum((logits.mean() - absorbing_logits[1]).item() * 0.9**step for step in range(300))
    assert cost == pytest.approx(gail.MAX_TERMINATION_COST)
    assert (gail.compute_absorbing_logits(logits, False, gamma=0.9) == absorbing_logits[1]).all()


@pytest.mark.parametrize(
    ("module", "inputs"), [(gail, {"obs", "actions", "terminated"}), (gaifo, {"obs", "next_obs", "terminated"})]
)
def test_discriminator_depends_only_on_its_inputs(module, inputs):
    batch, other_batch = make_transitions([0, 0, 0]), make_transitions([1, 1, 1])
    discriminator = module.Discriminator(batch, 8)
    logits = discriminator(discriminator.get_features(batch))
    for name, column in other_batch._asdict().items():
        other_logits = discriminator(discriminator.get_features(batch._replace(**{name: column})))
        assert torch.equal(logits, other_logits) == (name not in inputs), name


def test_apprenticeship_costs_match_their_closed_forms():
    expert, agent = tensor([[1.0], [3.0]]), tensor([[-4.0], [2.0]])  # The means of (x, x²/2) are (2, 2.5) and (-1, 5).
    expected = np.array([[-4, 8], [2, 2]]) @ [3, -2.5] / math.hypot(3, 2.5)
    assert gail.compute_linear_logits(expert, agent, "linear").tolist() == pytest.approx(expected)
    assert gail.compute_linear_logits(expert, agent, "convex").tolist() == [-4, 2]
    assert gail.compute_linear_logits(expert, tensor([[-4.0], [6.0]]), "convex").tolist() == [-8, -18]


def test_airl_logit_is_shaped_reward_plus_entropy_bonus():
    discriminator = airl.Discriminator(make_identity_normalizer(2), 2, 8, gamma=0.9, state_only=False)
    set_constant_output(discriminator.g, 2.0)
    set_constant_output(discriminator.h, 5.0)
    logits = discriminator(discriminator.get_features(make_transitions([0, 1]), tensor([0.25, 0.5])))
    assert logits.tolist() == pytest.approx([2 + 0.9 * 5 - 5 + 0.25, 2 - 5 + 0.5])  # No potential after termination


@pytest.mark.parametrize("state_only", [False, True])
def test_airl_reward_is_g_and_ignores_actions_if_state_only(state_only):
    discriminator = airl.Discriminator(make_identity_normalizer(2), 2, 8, 0.9, state_only)
    set_constant_output(discriminator.h, 0.0)
    batch = make_transitions([0, 0])
    rewards = discriminator.reward(batch.obs, batch.actions)
    torch.testing.assert_close(rewards, discriminator(discriminator.get_features(batch, torch.zeros(2))))
    assert torch.equal(rewards, discriminator.reward(batch.obs, -batch.actions)) == state_only


def test_airl_entropy_bonus_can_clip_the_mean_like_the_action():
    policy = airl.Policy(make_identity_normalizer(2), 2, [], 4, log_std=0.0)
    set_constant_output(policy.net, 3.0, -3.0)
    batch = make_transitions([0])._replace(actions=tensor([[1.0, -1.0]]))
    log_normalizer = math.log(2 * math.pi)
    assert airl.compute_entropy_bonus(policy, batch, 0.5, bound=1).item() == pytest.approx(0.5 * log_normalizer)
    assert airl.compute_entropy_bonus(policy, batch, 0.5).item() == pytest.approx(0.5 * (4 + log_normalizer))


def test_airl_reservoir_holds_all_batches_equally_and_keeps_rows_intact():
    reservoir = airl.ReservoirBuffer(make_transitions([0]), 4000, favors_early_batches=False)
    for index in range(4):
        obs = torch.full((4000, 2), float(index))
        batch = reservoir.add(airl.Transitions(obs, obs + 10, obs + 20, obs[:, 0] == 2, obs[:, 0] > 1))
    fractions = batch.obs[:, 0].long().bincount() / 8000
    assert fractions.tolist() == pytest.approx([0.125, 0.125, 0.125, 0.625], abs=0.015)  # Half are the latest batch.
    assert torch.equal(batch.next_obs, batch.actions + 10)
    assert torch.equal(batch.terminated, batch.obs[:, 0] == 2)


@pytest.mark.parametrize("batch_count", [100, 1000])
def test_airl_reservoir_can_weight_batches_by_the_harmonic_series(batch_count):
    reservoir = airl.ReservoirBuffer(make_transitions([0]), 4000, favors_early_batches=True)
    for index in range(batch_count):
        obs = torch.full((4000, 2), float(index))
        reservoir.add(airl.Transitions(obs, obs, obs, obs[:, 0] < 0, obs[:, 0] < 0))
    weights = 1 / torch.arange(1, batch_count + 1)
    expected_fraction = (weights[:10].sum() / weights.sum()).item()
    assert (reservoir.obs[:, 0] < 10).float().mean().item() == pytest.approx(expected_fraction, abs=0.05)


@pytest.mark.parametrize("script", ["gail", "gaifo", "airl"])
def test_penalty_flag_changes_training(script, tmp_path, reach_demos):
    for penalty in (0, 10):
        run_minimal(script, tmp_path / str(penalty), reach_demos, penalty=penalty)
    assert not torch.equal(load_weights(tmp_path / "0"), load_weights(tmp_path / "10"))
