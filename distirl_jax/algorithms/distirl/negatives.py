"""Negative samplers: each yields the state-action pairs of one learner's side of Eq. 2."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.state import Noise
from distirl_jax.data.batch import Batch
from distirl_jax.policies import ActionSample, Categorical

# Broad samples exceed the batch's range by this fraction of it, on each side.
_RANGE_EXTENSION = 0.25
_EARLIER_STATE_FRACTION = 0.25
_ASCENT_STEPS, _ASCENT_STEP_SIZE = 3, 0.5


class StateActions(NamedTuple):
    """The states and windows of `batch`, with `actions` in place of its own."""

    batch: Batch
    actions: ActionSample


# Returns None if the batch lacks the sampler's data.
type NegativeSampler = Callable[[NetworkAgent, Batch, Noise], StateActions | None]


def sample_policy_actions(agent: NetworkAgent, batch: Batch, noise: Noise) -> StateActions:
    """Samples the policy in the batch's states, as the paper does."""
    return StateActions(batch, agent.sample_actions(batch.observations, batch.groups, noise.action))


def sample_reward_softmax(agent: NetworkAgent, batch: Batch, noise: Noise) -> StateActions:
    """Samples softmax(M(r) / T) over discrete actions.

    A cloned policy does not depend on the reward, so its samples give the reward no signal.
    """
    values = agent.apply_risk_measure(agent.rewards(batch.observations, None), batch.groups)
    policy = Categorical(values / agent.hyperparameters.temperature)
    return StateActions(batch, policy.sample(noise.action))


def sample_extra_data(agent: NetworkAgent, batch: Batch, noise: Noise) -> StateActions | None:
    """Takes the recorded pairs of the extra data, if there is any."""
    if batch.extra is None:
        return None
    return StateActions(batch.extra, agent.to_action_sample(batch.extra.actions))


def sample_noisy_policy_actions(agent: NetworkAgent, batch: Batch, noise: Noise) -> StateActions:
    """Adds Gaussian noise to the continuous actions of a cloned policy.

    Without the noise, those are distributed like the demonstrator's and give the reward no signal.
    """
    actions = sample_policy_actions(agent, batch, noise).actions.actions
    actions += _sample_noise_scale(agent, noise) * noise.action_perturbation
    return StateActions(batch, agent.to_action_sample(jnp.clip(actions, -1, 1)))


def sample_broad_states(agent: NetworkAgent, batch: Batch, noise: Noise) -> Array:
    """Corrupts each row's state, in anything from one coordinate to all. Discrete ones are uniform.

    A row draws a uniform U, and replaces each coordinate with probability U² by a uniform value in
    the batch's extended range. It adds noise to the other coordinates.
    """
    space, levels = agent.structure.spaces.observations, ndtr(noise.observation_perturbation)
    if space.discrete:
        return to_indices(noise.observation_perturbation[:, 0], space.size)
    observations = batch.devices.gather(batch.observations, axis=0)
    low, high = jnp.min(observations, axis=0), jnp.max(observations, axis=0)
    low, high = low - _RANGE_EXTENSION * (high - low), high + _RANGE_EXTENSION * (high - low)
    # On either side of `probability`, a level is again uniform, and so also supplies the value.
    probability = jnp.clip(ndtr(noise.learner_reward) ** 2, 1e-3, 1 - 1e-3)
    replacements = low + (high - low) * levels / probability
    unit_noise = math.sqrt(12) * ((levels - probability) / (1 - probability) - 0.5)
    nearby = batch.observations + _sample_noise_scale(agent, noise) * unit_noise
    return jnp.where(levels < probability, replacements, nearby)


def sample_negative_states(
    agent: NetworkAgent, batch: Batch, noise: Noise, broad_states: Array
) -> Array:
    """Returns the learner's side of the state term: extra data, or else what a learner would find.

    That is `broad_states`, half of them moved towards a higher reward; and earlier states of the
    demonstrations, in which a learner that makes no progress would earn as much as an imitator.
    """
    select_rows = jax.vmap(jnp.where)
    if batch.extra and (steps := batch.extra.multistep):
        return select_rows(steps.is_demonstration, broad_states, batch.extra.observations)
    if batch.extra:
        return batch.extra.observations
    states = broad_states
    if not agent.structure.spaces.observations.discrete:
        states = states.at[1::2].set(_ascend_state_term(agent, states[1::2]))
    if batch.earlier_observations is None:
        return states
    is_earlier = ndtr(noise.demonstrated_reward[:, 0]) < _EARLIER_STATE_FRACTION
    return select_rows(is_earlier, batch.earlier_observations, states)


def compute_state_rewards(agent: NetworkAgent, features: Array) -> Float[Array, "rows"]:
    """Returns the reward's location without its action term."""
    return agent.hyperparameters.prior.constrain_location(agent.apply_state_term(features))


def to_indices(normal_scores: Array, index_count: int) -> Array:
    """Converts standard normal samples to uniform indices below `index_count`."""
    return jnp.minimum(jnp.int32(ndtr(normal_scores) * index_count), index_count - 1)


def _ascend_state_term(agent: NetworkAgent, states: Array) -> Array:
    agent = jax.lax.stop_gradient(agent)
    compute_gradients = jax.grad(lambda x: jnp.sum(compute_state_rewards(agent, x)))
    step_size = _ASCENT_STEP_SIZE / agent.hyperparameters.prior.scale
    return jax.lax.fori_loop(
        0, _ASCENT_STEPS, lambda _, x: x + step_size * compute_gradients(x), states
    )


def _sample_noise_scale(agent: NetworkAgent, noise: Noise) -> Float[Array, "rows 1"]:
    return agent.hyperparameters.comparison_noise * ndtr(noise.perturbation_scale)
