"""Bayesian IRL by AVRIL (Chan and van der Schaar 2021), extended to continuous actions."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.base import Algorithm, apply_gradients
from distirl_jax.algorithms.initialization import build_network_algorithm
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.policies import select_by_index


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="birl"`."""
    return build_network_algorithm(update)


def update(state: TrainState, batch: Batch, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
    """Takes one gradient step on each network, all on the same loss.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations.
      key: The source of the update's noise.

    Returns:
      The new state, and the metrics of `avril_loss`.
    """
    initial_state, noise = state, Noise.draw(key, state.agent.structure, len(batch.actions))
    for network_name in ("critic", "policy", "reward"):
        state, metrics = apply_gradients(
            state, network_name, avril_loss, batch, noise, gradient_state=initial_state
        )
    return state.increment_step(), metrics


def avril_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes −log π(a | s) + KL(q ‖ p₀) − log q(Q(s, a) − γ Q(s′, a′) | s, a).

    Here π ∝ exp(Q / T). The last term is a mean over the rows that terminate or whose next action
    is in their window.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations, with windows of at least two steps.
      noise: Unused.

    Returns:
      The scalar loss, and the metrics `log_likelihood`, `kl` and `constraint`.
    """
    agent, hyperparameters = state.agent, state.agent.hyperparameters
    log_probs = agent.log_prob(batch.observations, batch.actions, batch.groups)
    values = _compute_action_values(agent, batch, log_probs)
    has_next_action = batch.continues.at[..., -1].set(False).ravel()
    implied_rewards = values - hyperparameters.discount * has_next_action * jnp.roll(values, -1)

    rewards = agent.select_rewards(batch.observations, batch.actions)
    mask = has_next_action | batch.terminals
    reward_log_probs = rewards.log_prob(implied_rewards[:, None])[:, 0]
    constraint = -jnp.sum(reward_log_probs * mask) / jnp.maximum(mask.sum(), 1)
    kl, log_likelihood = jnp.mean(rewards.kl(hyperparameters.prior)), jnp.mean(log_probs)
    metrics = {"log_likelihood": log_likelihood, "kl": kl, "constraint": constraint}
    return hyperparameters.kl_weight * kl - log_likelihood + constraint, metrics


def _compute_action_values(
    agent: NetworkAgent, batch: Batch, log_probs: Array
) -> Float[Array, "rows"]:
    """Returns Q(s, a) of the demonstrated pairs.

    Over continuous actions exp(Q / T) cannot be normalized, so Q is V(s) + T log π(a | s), whose
    Boltzmann policy is exactly π. The critic at the zero action serves as V.
    """
    zero_actions = jnp.zeros_like(batch.actions)
    values, _ = agent.compute_action_values(batch.observations, zero_actions, batch.groups)
    if agent.structure.spaces.actions.discrete:
        return select_by_index(values, batch.actions)
    return values[:, 0] + agent.hyperparameters.temperature * log_probs
