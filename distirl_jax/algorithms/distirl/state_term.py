"""The losses of the reward's state term, which makes the reward meaningful far from the data."""

import functools

import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from distirl_jax import losses
from distirl_jax.algorithms.distirl.negatives import compute_state_rewards, to_indices
from distirl_jax.algorithms.distirl.reward import (
    REGULARIZER_STRIDE,
    RewardComparison,
)

# In prior scales.
STATE_MARGIN = 2.0
# The number of coordinates at which the gradient penalty has the weight 1. A weaker penalty gives
# a step at the edge of the data, with no slope towards it.
_REFERENCE_SIZE = 4
_VARIANCE_WEIGHT = 0.2


def state_dominance_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes the dominance violation of the state term, and its regularizer."""
    margin = STATE_MARGIN * comparison.agent.hyperparameters.prior.scale
    expert, negative = comparison.batch.devices.gather(comparison.state_rewards, axis=1)
    return losses.dominance_violation(expert, negative, margin) + _compute_regularizer(comparison)


def state_mean_matching_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Compares only the state term's means, as in the ablation of Table 3."""
    expert, negative = comparison.state_rewards
    return jnp.mean(negative - expert) + _compute_regularizer(comparison)


def _compute_regularizer(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes the gradient penalty and, without extra data, the variance on the demonstrations.

    A broad sample may differ in a single coordinate, so the penalty is then a mean over them. The
    variance keeps a learner from beating the demonstrator by repeating its best-rewarded states.
    """
    agent, scale = comparison.agent, comparison.agent.hyperparameters.prior.scale
    segments = *comparison.state_features, ndtr(comparison.noise.interpolation)
    compute_rewards = functools.partial(compute_state_rewards, agent)
    penalty = losses.gradient_penalty(compute_rewards, *(x[::REGULARIZER_STRIDE] for x in segments))
    if comparison.batch.extra is None:
        penalty *= _REFERENCE_SIZE / comparison.state_features.shape[-1]
        expert = comparison.batch.devices.gather(comparison.state_rewards[0], axis=0)
        penalty += _VARIANCE_WEIGHT * jnp.var(expert)
    return penalty / scale


def state_kl_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes the KL divergence of the state term, plus that of the action term on broad samples.

    The second part keeps the action term and the standard deviation at the prior far from the data.
    """
    agent, prior = comparison.agent, comparison.agent.hyperparameters.prior
    state_kl = jnp.mean(((comparison.state_rewards - prior.mean) / prior.scale) ** 2) / 2
    rewards, _ = agent.apply_reward_network(*sample_broad_pairs(comparison), with_state_term=False)
    return state_kl + jnp.mean(rewards.kl(prior))


def sample_broad_pairs(comparison: RewardComparison) -> tuple[Array, Array]:
    """Returns some of the broad states, with uniform actions."""
    space, scores = comparison.agent.structure.spaces.actions, comparison.noise.next_action
    actions = to_indices(scores[:, 0], space.size) if space.discrete else 2 * ndtr(scores) - 1
    return comparison.broad_states[::REGULARIZER_STRIDE], actions[::REGULARIZER_STRIDE]
