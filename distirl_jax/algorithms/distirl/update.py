"""DistIRL's three-way update (Algorithm 1)."""

import functools

from jaxtyping import PRNGKeyArray

from distirl_jax.algorithms.base import Algorithm, apply_gradients
from distirl_jax.algorithms.distirl.off_policy import update_value_offsets
from distirl_jax.algorithms.initialization import build_network_algorithm
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch


def update(state: TrainState, batch: Batch, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
    """Runs one iteration of Algorithm 1: a gradient step on the critic, the policy and the reward.

    Line 5 draws all samples first, so all three gradients are taken at the initial state. Each loss
    runs the forward passes that it needs, and the compiler merges those that repeat.

    Args:
      state: One seed's state.
      batch: A minibatch, from `sample`.
      key: Determines the update's `Noise`.

    Returns:
      The next state, and scalar metrics by name.
    """
    initial_state, structure = state, state.agent.structure
    noise = Noise.draw(key, structure, len(batch.actions))
    minimize = functools.partial(apply_gradients, batch=batch, noise=noise, gradient_state=state)

    state, critic_metrics = minimize(state, "critic", state.critic_loss)  # Eq. 10
    state, policy_metrics = minimize(state, "policy", state.policy_loss)  # Eq. 6
    state, reward_metrics = minimize(state, "reward", state.reward_loss)  # Eq. 3

    averages = structure.objective.termination.update_averages(initial_state, batch, noise)
    if averages and structure.objective.off_policy:
        averages["value_offsets"] = update_value_offsets(initial_state.agent, batch)
    state = state.replace(agent=state.agent.replace(**averages))
    metrics = critic_metrics | policy_metrics | reward_metrics
    return state.update_target_critic().increment_step(), metrics


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="distirl"`."""
    return build_network_algorithm(update)
