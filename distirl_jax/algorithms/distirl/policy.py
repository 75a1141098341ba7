"""The policy's loss: a distortion risk measure of the return plus entropy (Eq. 6), and cloning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from distirl_jax.algorithms.distirl.extra_data import (
    compute_imitation_weights,
    compute_weighted_loss,
)
from distirl_jax.algorithms.distirl.terms import sum_terms
from distirl_jax.algorithms.sharding import shard_over_devices
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.losses import action_error, gaussian_cloning_loss
from distirl_jax.policies import TanhGaussian


class PolicyOutputs(NamedTuple):
    """The input of every term: the policy in the demonstrated states and in any extra data's."""

    state: TrainState
    batch: Batch
    noise: Noise
    policy: TanhGaussian
    extra_policy: TanhGaussian | None


@shard_over_devices
def policy_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes −mean(M(Z(s, a ~ π)) + T · entropy) (Eq. 6), plus the objective's other terms.

    Args:
      state: One seed's state.
      batch: A minibatch.
      noise: The update's noise.

    Returns:
      The scalar loss, and the metrics `entropy` and `action_error`. With discrete actions the loss
      is zero: the softmax of the critic minimizes it exactly, and has no parameters.
    """
    agent, extra = state.agent, batch.extra
    policy = agent.policy_distribution(batch.observations, batch.groups)
    actions = policy.sample(noise.action)
    metrics = {"entropy": jnp.mean(actions.entropy)}
    if not isinstance(policy, TanhGaussian):
        agreement = agent.to_action_sample(batch.actions).select_sampled(actions.probabilities)
        return jnp.zeros(()), metrics | {"action_error": 1 - jnp.mean(agreement)}

    metrics["action_error"] = jnp.mean(action_error(policy, batch.actions))
    extra_policy = None
    if extra is not None:
        extra_policy = agent.apply_policy_network(extra.observations, extra.groups)
    if extra is not None and extra.lookahead is not None:
        metrics["extra_merit"] = jnp.mean(compute_imitation_weights(state, batch))
    outputs = PolicyOutputs(state, batch, noise, policy, extra_policy)
    terms = agent.structure.objective.policy_terms
    loss, term_metrics = sum_terms(terms, outputs, agent.hyperparameters)
    return loss, metrics | term_metrics


def risk_objective_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Computes minus Eq. 6, averaged over the demonstrated states and any extra data's."""
    loss = _compute_risk_objective(outputs, outputs.policy, outputs.batch)
    if outputs.extra_policy is None or outputs.batch.extra is None:
        return loss
    return (loss + _compute_risk_objective(outputs, outputs.extra_policy, outputs.batch.extra)) / 2


def error_scaled_risk_objective_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Computes minus Eq. 6 times the action error, to clone a precise expert precisely."""
    error = jnp.mean(action_error(outputs.policy, outputs.batch.actions))
    scale = jax.lax.stop_gradient(outputs.batch.devices.mean(error))
    return scale * _compute_risk_objective(outputs, outputs.policy, outputs.batch)


def cloning_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Clones the demonstrations, and each row of any extra data by its imitation weight."""
    batch = outputs.batch
    expert_losses = gaussian_cloning_loss(outputs.policy, batch.actions)
    if outputs.extra_policy is None or batch.extra is None:
        return jnp.mean(expert_losses)
    extra_losses = gaussian_cloning_loss(outputs.extra_policy, batch.extra.actions)
    weights = compute_imitation_weights(outputs.state, batch)
    return compute_weighted_loss(expert_losses, extra_losses, weights, batch)


def _compute_risk_objective(outputs: PolicyOutputs, policy: TanhGaussian, batch: Batch) -> Array:
    agent, sample = outputs.state.agent, policy.sample(outputs.noise.action)
    # Demonstrations alone do not show where another action leads, so the continuation's action
    # gradient would be noise.
    uses_continuation = (
        agent.structure.objective.needs_continuation or outputs.batch.extra is not None
    )
    values, _ = agent.compute_action_values(
        batch.observations,
        sample.actions,
        batch.groups,
        differentiate_continuation=uses_continuation,
    )
    return -jnp.mean(values[:, 0] + agent.entropy_weight * sample.entropy)
