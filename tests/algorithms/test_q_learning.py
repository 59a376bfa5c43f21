"""SAC and soft Q-learning, against closed forms."""

import math

import numpy as np
import pytest
import torch
from networks import make_identity_normalizer, make_transitions, set_constant_output
from torch import distributions, tensor

import sqil


class FixedSamplePolicy(sqil.SquashedPolicy):
    def sample_with_log_prob(self, obs):
        return torch.zeros(len(obs), 2), torch.full((len(obs),), -2.0)


def make_sac(sac_class=sqil.SAC, policy_class=sqil.SquashedPolicy, lr=1e-2, tau=0.25):
    return sac_class(policy_class(make_identity_normalizer(2), 2, 16), 2, 16, lr, 0.9, tau, 0.5)


def set_constant_values(critic, *values):
    critic.w3.data.zero_()
    critic.b3.data = tensor(values)[:, None]


def test_batch_is_half_expert_with_reward_one():
    expert, agent = make_transitions([0, 1]), make_transitions([0, 1])
    batch, rewards = sqil.concat_batches(expert, agent, terminal_bonus=9.0)
    assert rewards.tolist() == [1, 10, 0, 0]
    assert torch.equal(batch.obs, torch.cat([expert.obs, agent.obs]))


def test_soft_bellman_error():
    policy = sqil.CategoricalPolicy(make_identity_normalizer(2), [2], 4)
    learner = sqil.SoftQLearning(policy, sqil.Args(temperature=0.5, gamma=0.9, loss="paper", hidden=4, lr=0.1))
    soft_value = 0.5 * math.log(math.exp(1 / 0.5) + math.exp(2 / 0.5))  # Of Q = (1, 2) at α = 0.5
    set_constant_output(policy.net, 1 / 0.5, 2 / 0.5)
    set_constant_output(learner.critic[1], soft_value)
    set_constant_output(learner.target_critic[1], 3.0)
    metrics = learner.update(lambda: (make_transitions([0, 1])._replace(actions=torch.eye(2)), tensor([1.0, 0.0])))
    assert metrics["losses/q_loss"].item() == pytest.approx(((1 - 1 - 0.9 * 3) ** 2 + 2**2) / 2)
    assert learner.target_critic(torch.zeros(1, 2)).item() != pytest.approx(3, abs=1e-6)


def test_sac_target_uses_the_lower_critic_and_the_entropy():
    sac = make_sac(policy_class=FixedSamplePolicy)
    set_constant_values(sac.critic, 1.0, 2.0)
    set_constant_values(sac.target_critic, 5.0, 4.0)
    expected = np.mean([(q - target) ** 2 for q in (1, 2) for target in (1 + 0.9 * (4 + 0.5 * 2), 0)])
    assert sac.compute_critic_loss(make_transitions([0, 1]), tensor([1.0, 0.0])).item() == pytest.approx(expected)


def test_logit_critic_is_stationary_at_the_bellman_value():
    sac = make_sac(sqil.LogitSAC)
    scaled_values = tensor([2.0, 1 + 0.9 * 2]) * (1 - 0.9)  # Of a terminal and of a continuing transition
    set_constant_values(sac.target_critic, scaled_values[0].logit(), 9.0)
    for terminated, reward, value in ((1, 2.0, scaled_values[0]), (0, 1.0, scaled_values[1])):
        set_constant_values(sac.critic, value.logit() - 1, value.logit())
        loss = sac.compute_critic_loss(make_transitions([terminated]), tensor([reward]))
        (gradient,) = torch.autograd.grad(loss, sac.critic.b3)
        assert gradient[0] < -0.01
        assert gradient[1].item() == pytest.approx(0, abs=1e-6)


def test_squashed_log_prob_matches_torch_distributions():
    policy = sqil.SquashedPolicy(make_identity_normalizer(2), 2, 4)
    set_constant_output(policy.net, 0.5, -0.3, -1.0, -0.5)
    actions, log_probs = policy.sample_with_log_prob(torch.zeros(50, 2))
    gaussian = distributions.Normal(tensor([0.5, -0.3]), tensor([-1.0, -0.5]).exp())
    expected = distributions.TransformedDistribution(gaussian, distributions.TanhTransform()).log_prob(actions)
    torch.testing.assert_close(log_probs, expected.sum(-1), atol=1e-4, rtol=1e-4)


def test_target_critics_follow_by_tau():
    sac = make_sac(tau=0.25)
    old_weights = sac.target_critic.w1.clone()
    sac.update(lambda: (make_transitions([0, 1]), tensor([1.0, 0.0])))
    assert not torch.allclose(sac.critic.w1, old_weights)
    torch.testing.assert_close(sac.target_critic.w1, 0.75 * old_weights + 0.25 * sac.critic.w1)


@pytest.mark.parametrize(("log_std", "alpha_rises"), [(-5.0, True), (-0.5, False)])
def test_temperature_rises_only_below_the_target_entropy(log_std, alpha_rises):
    sac = make_sac()
    set_constant_output(sac.policy.net, 0.0, 0.0, log_std, log_std)
    metrics = sac.update(lambda: (make_transitions([0] * 64), torch.zeros(64)))
    assert (metrics["losses/alpha"] > 0.5) == alpha_rises


def test_transition_noise_shifts_both_observations_equally():
    batch = make_transitions([0] * 2000)
    noisy = sqil.add_transition_noise(batch, 0.1, tensor([0.0, 2.0]))
    torch.testing.assert_close(noisy.next_obs - noisy.obs, batch.next_obs - batch.obs)
    assert (noisy.obs - batch.obs).std(0).tolist() == pytest.approx([0, 2], rel=0.1)
    assert (noisy.actions - batch.actions).std().item() == pytest.approx(0.1, rel=0.1)


def test_replay_buffer_keeps_the_latest_transitions_intact():
    buffer, batch = sqil.ReplayBuffer(2, 2, 4, torch.device("cpu")), make_transitions([0, 1, 0, 0, 1, 0])
    for rows in (slice(0, 3), slice(3, 6)):
        buffer.add(sqil.Transitions(*(column[rows] for column in batch)), torch.arange(6.0)[rows])
        samples, indices = buffer.sample(200)  # Each reward is its row's index.
        assert set(indices.tolist()) == set(range(max(0, rows.stop - 4), rows.stop))
        torch.testing.assert_close([*samples], [column[indices.long()] for column in batch], check_dtype=False)
