"""Behaviour cloning. With discrete actions, the critic's network holds the policy's logits."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from distirl_jax.algorithms.base import Algorithm, NetworkName, apply_gradients
from distirl_jax.algorithms.initialization import build_network_algorithm
from distirl_jax.algorithms.sharding import shard_over_devices
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.losses import gaussian_cloning_loss
from distirl_jax.policies import TanhGaussian


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="bc"`."""
    return build_network_algorithm(update)


def update(state: TrainState, batch: Batch, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
    """Takes one gradient step on the cloning loss.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations.
      key: The source of the update's noise.

    Returns:
      The new state, and the metric `loss`.
    """
    structure = state.agent.structure
    network_name: NetworkName = "critic" if structure.spaces.actions.discrete else "policy"
    noise = Noise.draw(key, structure, len(batch.actions))
    state, metrics = apply_gradients(state, network_name, cloning_loss, batch, noise)
    return state.increment_step(), metrics


@shard_over_devices
def cloning_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes the mean cross-entropy or, for continuous actions, `gaussian_cloning_loss`.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations.
      noise: Unused.

    Returns:
      The scalar loss, a mean over rows, and the metric `loss`.
    """
    policy = state.agent.policy_distribution(batch.observations, batch.groups)
    if isinstance(policy, TanhGaussian):
        loss = jnp.mean(gaussian_cloning_loss(policy, batch.actions))
    else:
        loss = -jnp.mean(policy.log_prob(batch.actions))
    return loss, {"loss": loss}
