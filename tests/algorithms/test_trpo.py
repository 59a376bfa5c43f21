"""TRPO, GAE and the policy's distributions, against dense solves, direct sums and closed forms."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import make_identity_normalizer
from torch import nn
from torch.distributions import kl_divergence
from torch.nn.utils import parameters_to_vector

import gaifo
from gaifo import TRPO, MultiCategorical, Policy, Transitions, compute_gae, solve_conjugate_gradient

ACTION_SIZES = {"Box": [], "MultiDiscrete": [3, 2]}


class EncoderPolicy(Policy):
    """A user's edit: an encoder that is registered last, a frozen layer and an unused layer."""

    def __init__(self, *args):
        super().__init__(*args)
        self.encoder = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2), nn.Dropout(0.5))
        self.unused = nn.Linear(1, 1)

    def forward(self, obs):
        return self.net(self.encoder(obs).tanh())


def make_trpo(policy):
    critic = nn.Sequential(gaifo.mlp(2, 4, 1, output_gain=0), nn.Flatten(0))
    return TRPO(policy, critic, torch.optim.SGD(critic.parameters(), 0.01), 0.9, 0.9, 1)


@pytest.fixture(params=itertools.product([Policy, EncoderPolicy], ACTION_SIZES), ids=lambda x: x[0].__name__ + x[1])
def problem(request):
    """A TRPO in float64, a batch and its advantages."""
    policy_class, space_name = request.param
    action_sizes = ACTION_SIZES[space_name]
    policy = policy_class(make_identity_normalizer(2), sum(action_sizes) or 2, action_sizes, 3, 0.0).double()
    policy.normalise = nn.Identity()
    for param in policy.parameters():
        param.data.normal_(0, 0.5)
    trpo = make_trpo(policy)
    obs = torch.randn(40, 2).double()
    return trpo, Transitions(obs, policy.sample_actions(obs).detach(), None, None, None), torch.randn(40).double()


def get_trainable_params(policy):
    return {name: param for name, param in policy.named_parameters() if param.requires_grad}


def compute_log_probs(vector, policy, batch):
    """log π(a|s) with the trainable parameters in `vector`, written out without torch.distributions."""
    params = get_trainable_params(policy)
    chunks = vector.split([param.numel() for param in params.values()])
    params = {name: chunk.view_as(params[name]) for name, chunk in zip(params, chunks, strict=True)}
    output = torch.func.functional_call(policy, params, batch.obs)
    if policy.action_sizes:
        log_probs = torch.cat([logits.log_softmax(-1) for logits in output.split(policy.action_sizes, -1)], -1)
        return (log_probs * batch.actions).sum(-1)
    z_scores = (batch.actions - output) / params["log_std"].exp()
    return (-(z_scores**2) / 2 - params["log_std"] - math.log(2 * math.pi) / 2).sum(-1)


def compute_dense_fisher(vector, policy, obs):
    """E[∇ log π ∇ log πᵀ], by exact summation over the actions, or by Gauss-Hermite quadrature."""
    if policy.action_sizes:
        one_hots = itertools.product(*(torch.eye(size).double() for size in policy.action_sizes))
        actions = [torch.cat(components).expand(len(obs), -1) for components in one_hots]
    else:
        nodes = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1]).double() * math.sqrt(3)] * 2)
        actions = [(policy(obs) + policy.log_std.exp() * node).detach() for node in nodes]
    batch = Transitions(obs.repeat(len(actions), 1), torch.cat(actions), None, None, None)
    if policy.action_sizes:
        weights = compute_log_probs(vector, policy, batch).exp()
    else:
        weights = torch.cartesian_prod(*[torch.tensor([1, 4, 1]).double() / 6] * 2).prod(1).repeat_interleave(len(obs))
    scores = torch.func.jacrev(compute_log_probs)(vector, policy, batch)
    return scores.T @ (weights[:, None] * scores) / len(obs)


def get_vector(policy):
    return parameters_to_vector(get_trainable_params(policy).values()).detach()


def test_direction_matches_a_dense_fisher_solve(problem, monkeypatch):
    trpo, batch, advantages = problem
    # A large sample and more iterations make the estimate of the Fisher matrix and the solve accurate.
    monkeypatch.setattr(gaifo, "MINIBATCH_SIZE", 4000)
    monkeypatch.setattr(gaifo, "solve_conjugate_gradient", functools.partial(solve_conjugate_gradient, n_iterations=30))
    vector = get_vector(trpo.policy)
    fisher = compute_dense_fisher(vector, trpo.policy, batch.obs) + gaifo.CG_DAMPING * torch.eye(len(vector))
    gradient = torch.func.grad(lambda x: (compute_log_probs(x, trpo.policy, batch) * advantages).mean())(vector)
    solution = torch.linalg.solve(fisher, gradient)
    expected = solution * (2 / (solution @ fisher @ solution)).sqrt()
    assert (trpo.compute_direction(batch, advantages) - expected).norm() < 0.03 * expected.norm()
    assert torch.cosine_similarity(gradient, expected, 0) < 0.99  # The plain gradient would not pass.


@given(st.integers(1, 8), st.integers(0, 1000))
def test_conjugate_gradient_matches_a_dense_solve(size, seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, size))
    matrix = torch.tensor(factor @ factor.T + np.eye(size))
    vector = torch.tensor(rng.normal(size=size))
    solution = solve_conjugate_gradient(matrix.mv, vector)
    torch.testing.assert_close(solution, torch.linalg.solve(matrix, vector), atol=1e-7, rtol=1e-6)


def test_log_prob_and_samples_match_closed_forms(problem):
    trpo, batch, _ = problem
    policy = trpo.policy
    log_probs = policy.get_distribution(batch.obs).log_prob(batch.actions)
    torch.testing.assert_close(log_probs, compute_log_probs(get_vector(policy), policy, batch))
    samples, output = policy.sample_actions(batch.obs[:1].expand(20_000, -1)).double(), policy(batch.obs[0])
    if policy.action_sizes:
        expected_mean = torch.cat([logits.softmax(-1) for logits in output.split(policy.action_sizes)])
    else:
        expected_mean = output
        torch.testing.assert_close(samples.std(0), policy.log_std.exp(), atol=0, rtol=0.03)
    torch.testing.assert_close(samples.mean(0), expected_mean, atol=0.05, rtol=0)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 1000))
def test_multi_categorical_entropy_and_kl_sum_over_components(sizes, seed):
    logits, other_logits = torch.tensor(np.random.default_rng(seed).normal(0, 3, (2, 5, sum(sizes))))
    log_p, log_q = (torch.cat([y.log_softmax(-1) for y in x.split(sizes, -1)], -1) for x in (logits, other_logits))
    distribution = MultiCategorical(logits, sizes)
    torch.testing.assert_close(distribution.entropy(), -(log_p.exp() * log_p).sum(-1))
    kl = kl_divergence(distribution, MultiCategorical(other_logits, sizes))
    torch.testing.assert_close(kl, (log_p.exp() * (log_p - log_q)).sum(-1))


def test_line_search_shortens_a_step_that_leaves_the_trust_region(problem):
    trpo, batch, advantages = problem
    old_vector = get_vector(trpo.policy)
    old_distribution = trpo.policy.get_distribution(batch.obs)
    direction = 5 * trpo.compute_direction(batch, advantages)
    metrics = trpo.run_line_search(batch, advantages, direction, max_kl=0.01)
    new_vector = get_vector(trpo.policy)
    assert 0.002 < kl_divergence(old_distribution, trpo.policy.get_distribution(batch.obs)).mean() <= 0.01
    log_ratios = compute_log_probs(new_vector, trpo.policy, batch) - compute_log_probs(old_vector, trpo.policy, batch)
    assert (log_ratios.exp() * advantages).mean() > advantages.mean()
    torch.testing.assert_close(new_vector - old_vector, metrics["diagnostics/step_fraction"] * 0.1 * direction)


@pytest.mark.parametrize("factor", [0, -1], ids=["zero gradient", "descent direction"])
def test_step_without_improvement_is_skipped(problem, factor):
    trpo, batch, advantages = problem
    old_vector = get_vector(trpo.policy)
    metrics = trpo.run_line_search(batch, advantages, trpo.compute_direction(batch, factor * advantages), 1e-4)
    assert metrics["diagnostics/step_fraction"] == 0
    assert torch.equal(get_vector(trpo.policy), old_vector)


@given(st.integers(1, 9), st.integers(1, 3), st.floats(0, 0.99), st.floats(0, 1), st.integers(0, 1000))
def test_gae_matches_the_direct_sum(n_steps, n_envs, gamma, gae_lambda, seed):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, n_steps, n_envs))
    terminated, truncated = rng.random((2, n_steps, n_envs)) < 0.2
    expected = np.zeros_like(rewards)
    for t, i in np.ndindex(n_steps, n_envs):
        for k in range(t, n_steps):
            delta = rewards[k, i] + gamma * (7 if terminated[k, i] else next_values[k, i]) - values[k, i]
            expected[t, i] += (gamma * gae_lambda) ** (k - t) * delta
            if terminated[k, i] or truncated[k, i]:
                break
    columns = values, values, next_values, terminated, terminated | truncated
    batch = Transitions(*(torch.tensor(column).flatten() for column in columns))
    advantages, targets = compute_gae(nn.Identity(), batch, torch.tensor(rewards), torch.tensor(7.0), gamma, gae_lambda)
    np.testing.assert_allclose(advantages, expected.ravel(), atol=1e-5)
    np.testing.assert_allclose(targets, (expected + values).ravel(), atol=1e-5)


@pytest.mark.parametrize("offset", [-1.0, 1.0])
def test_absorbing_reward_decides_the_advantage_of_terminating(offset):
    trpo = make_trpo(Policy(make_identity_normalizer(2), 2, [], 4, 0.0))
    obs, terminated = torch.zeros(2, 2), torch.tensor([True, False])
    batch = Transitions(obs, torch.randn(2, 2), obs, terminated, terminated)
    advantages, _ = trpo.update_critic(batch, torch.full((1, 2), 7.0), torch.tensor(7 + offset))
    assert advantages.tolist() == pytest.approx([offset, -offset])


def test_explained_variance_is_zero_for_a_constant_critic():
    trpo = make_trpo(Policy(make_identity_normalizer(2), 2, [], 4, 0.0))
    obs, terminated = torch.randn(8, 2), torch.zeros(8, dtype=torch.bool)
    _, metrics = trpo.update_critic(
        Transitions(obs, obs, obs, terminated, terminated), torch.randn(4, 2), torch.zeros(8)
    )
    assert metrics["diagnostics/explained_variance"].item() == pytest.approx(0, abs=1e-6)
