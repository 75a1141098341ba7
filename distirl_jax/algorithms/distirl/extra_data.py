"""How strongly each row of extra data is imitated, as judged by the reward and the critic."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from distirl_jax.agents import Groups
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.state import TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.policies import select_by_index

# The shortfall, in prior scales for each step, that halves a row's weight; and the sigmoid's width.
_HALF_WEIGHT_SHORTFALL, _SIGMOID_WIDTH = 1.2, 0.2
# Before this fraction of the steps, the reward and the critic cannot yet rank rows.
_WARMUP_FRACTION = 0.1


def compute_imitation_weights(state: TrainState, batch: Batch) -> Float[Array, "rows"]:
    """Weights each row of `batch.extra` by how its lookahead compares with the demonstrations.

    The reference is the demonstrations, not the other rows, so poor data gets no weight at all. The
    row alone would not do, because good and poor episodes start alike.

    Args:
      state: Supplies M(r) and E[Z]. No gradient reaches it.
      batch: A minibatch with extra data.

    Returns:
      Weights in [0, 1], shape [rows].
    """
    assert batch.extra is not None and batch.extra.lookahead is not None
    agent, lookahead, groups = state.agent, batch.extra.lookahead, batch.groups
    expert_scores = _compute_transition_scores(agent, batch.observations, batch.actions, groups)
    group_means = jnp.mean(expert_scores.reshape(len(batch.continues), -1, 2), axis=1)
    references = batch.devices.mean(group_means)[groups]
    lookahead_scores = jax.vmap(_compute_transition_scores, (None, 1, 1, None))(
        agent, lookahead.observations, lookahead.actions, groups
    )
    gaps = jnp.mean(jnp.min(lookahead_scores - references, axis=-1), axis=0)
    logits = (gaps / agent.hyperparameters.prior.scale + _HALF_WEIGHT_SHORTFALL) / _SIGMOID_WIDTH
    is_warm = state.step >= _WARMUP_FRACTION * agent.hyperparameters.steps
    return jax.lax.stop_gradient(jnp.where(is_warm, jax.nn.sigmoid(logits), 0.0))


def compute_weighted_loss(
    expert_losses: Float[Array, "rows"],
    extra_losses: Float[Array, "rows"],
    imitation_weights: Float[Array, "rows"],
    batch: Batch,
) -> Float[Array, ""]:
    """Averages per-transition losses over the demonstrations and the extra data.

    Args:
      expert_losses: Losses on the demonstrations, shape [rows]. Each has weight 1.
      extra_losses: Losses on `batch.extra`, shape [rows].
      imitation_weights: Weights in [0, 1] for `extra_losses`, shape [rows].
      batch: Supplies the ratio of the datasets' sizes, which scales the weights, and the devices.

    Returns:
      The scalar weighted mean.
    """
    assert batch.extra is not None and batch.extra.lookahead is not None
    weights = imitation_weights * batch.extra.lookahead.weights
    total_weight = 1 + batch.devices.mean(jnp.mean(weights))
    return jnp.mean(expert_losses + weights * extra_losses) / total_weight


def _compute_transition_scores(
    agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
) -> Float[Array, "rows 2"]:
    """Returns each row's M(r), and its (1 − γ) E[Z], which is the value for each remaining step."""
    rewards = agent.apply_risk_measure(agent.rewards(observations, actions), groups)
    values, _ = agent.compute_action_values(observations, actions, groups, risk_neutral=True)
    scores = jnp.stack([rewards, values * (1 - agent.hyperparameters.discount)], axis=-1)
    return select_by_index(scores, actions)
