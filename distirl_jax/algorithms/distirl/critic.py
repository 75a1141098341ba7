"""The critic's loss: quantile regression on one-step targets (Eq. 10), and its other terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from distirl_jax.algorithms.distirl.backups import BellmanTargets
from distirl_jax.algorithms.distirl.extra_data import (
    compute_imitation_weights,
    compute_weighted_loss,
)
from distirl_jax.algorithms.distirl.terms import sum_terms
from distirl_jax.algorithms.sharding import shard_over_devices
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.losses import quantile_huber_loss


class Regression(NamedTuple):
    """The critic's outputs on one batch, and their fixed targets, relative to the offsets."""

    batch: Batch
    outputs: Float[Array, "rows actions outputs"]
    quantiles: Float[Array, "rows quantiles"]
    targets: BellmanTargets

    @classmethod
    def create(cls, state: TrainState, batch: Batch, targets: BellmanTargets) -> Regression:
        """Runs the critic at the actions of `targets`."""
        agent, targets = state.agent, jax.lax.stop_gradient(targets)
        offsets = jax.tree.map(lambda x: x[batch.groups, None], agent.value_offsets)
        targets = targets._replace(
            values=targets.values - offsets.value,
            entropy_bonus=targets.entropy_bonus - offsets.entropy_bonus,
        )
        outputs = agent.apply_critic(batch.observations, targets.actions.actions, batch.groups)
        quantile_count = agent.structure.networks.quantile_count
        quantiles = targets.actions.select_sampled(outputs)[:, :quantile_count]
        return cls(batch, outputs, quantiles, targets)

    @property
    def mean_errors(self) -> Float[Array, "rows"]:
        """The mean target minus the mean quantile."""
        return jnp.mean(self.targets.values, axis=-1) - jnp.mean(self.quantiles, axis=-1)

    def average_rows(self, losses: Float[Array, "rows"]) -> Float[Array, ""]:
        """Averages `losses`, with zero for the rows that have no next state."""
        return jnp.mean(losses * self.batch.has_next)


class CriticOutputs(NamedTuple):
    """The input of every term: a regression on the demonstrations, then one on any extra data."""

    state: TrainState
    regressions: list[Regression]


@shard_over_devices
def critic_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes the critic's loss: Eq. 10 on the backup's targets, plus the objective's other terms.

    Args:
      state: One seed's state.
      batch: A minibatch.
      noise: The update's noise.

    Returns:
      The scalar loss, a mean over rows, and the metric `critic_error`.
    """
    objective = state.agent.structure.objective
    backup, batch = objective.backup, objective.select_transitions(batch, noise)
    regressions = [
        Regression.create(state, source, backup.compute_targets(state, source, noise))
        for source in (batch, batch.extra)
        if source is not None
    ]
    return compute_regression_loss(state, regressions)


def compute_regression_loss(
    state: TrainState, regressions: list[Regression]
) -> tuple[Float[Array, ""], Metrics]:
    """Sums the objective's critic terms. `critic_error` is that of the first regression."""
    terms = state.agent.structure.objective.critic_terms
    loss, metrics = sum_terms(terms, CriticOutputs(state, regressions), state.agent.hyperparameters)
    first = regressions[0]
    return loss, metrics | {"critic_error": first.average_rows(jnp.abs(first.mean_errors))}


def quantile_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Computes the quantile Huber loss (Eq. 10)."""
    threshold = outputs.state.agent.hyperparameters.huber_threshold
    compute_losses = jax.vmap(quantile_huber_loss, in_axes=(0, 0, None))
    return _sum_scalars(
        [
            x.average_rows(compute_losses(x.quantiles, x.targets.values, threshold))
            for x in outputs.regressions
        ]
    )


def temporal_difference_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Regresses every quantile on the mean target, as in the ablation of Table 3."""

    def compute_loss(regression: Regression) -> Array:
        errors = regression.quantiles - jnp.mean(regression.targets.values, -1, keepdims=True)
        return regression.average_rows(jnp.mean(errors**2, axis=-1) / 2)

    return _sum_scalars([compute_loss(x) for x in outputs.regressions])


def entropy_bonus_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Regresses the critic's last output on the entropy bonus, with the weight of one quantile."""

    def compute_loss(regression: Regression) -> Array:
        bonus = regression.targets.actions.select_sampled(regression.outputs)[:, -1]
        losses = optax.huber_loss(bonus - regression.targets.entropy_bonus[:, 0])
        return regression.average_rows(losses) / regression.quantiles.shape[-1]

    return _sum_scalars([compute_loss(x) for x in outputs.regressions])


def later_premium_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Regresses the critic's second-to-last output on the risk premiums of later transitions."""

    def compute_loss(regression: Regression) -> Array:
        premium = regression.targets.actions.select_sampled(regression.outputs)[:, -2:-1]
        losses = optax.huber_loss(premium, regression.targets.later_premium)[:, 0]
        return regression.average_rows(losses) / regression.quantiles.shape[-1]

    return _sum_scalars([compute_loss(x) for x in outputs.regressions])


def untried_action_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Values an action that the data never takes as the recorded action, with its own reward.

    No transition trains that entry of the table, which would otherwise ignore the reward.
    """
    agent = outputs.state.agent

    def compute_loss(regression: Regression) -> Array:
        batch, predictions, taken = regression.batch, regression.outputs, regression.targets.actions
        rewards = agent.apply_risk_measure(agent.rewards(batch.observations, None), batch.groups)
        advantages = (rewards - taken.select_sampled(rewards)[:, None])[..., None]
        is_quantile = jnp.arange(predictions.shape[-1]) < regression.quantiles.shape[-1]
        targets = taken.select_sampled(predictions)[:, None] + jnp.where(is_quantile, advantages, 0)
        errors = optax.huber_loss(predictions - jax.lax.stop_gradient(targets))
        return jnp.mean(jnp.sum(jnp.mean(errors, axis=-1), axis=-1, where=batch.untried))

    return _sum_scalars([compute_loss(x) for x in outputs.regressions])


def cloning_term(outputs: CriticOutputs) -> Float[Array, ""]:
    """Computes the softmax policy's cross-entropy: a network's only signal on untaken actions."""
    state, agent = outputs.state, outputs.state.agent

    def compute_losses(regression: Regression) -> Float[Array, "rows"]:
        batch, quantile_count = regression.batch, regression.quantiles.shape[-1]
        # The gradient shifts an action's quantiles together, so that it does not reshape them.
        means = jnp.mean(regression.outputs[..., :quantile_count], axis=-1)
        shift = means / agent.hyperparameters.temperature
        logits = agent.policy_distribution(batch.observations, batch.groups)[0]
        logits = jax.lax.stop_gradient(logits - shift) + shift
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.actions)

    expert_losses, *extra_losses = map(compute_losses, outputs.regressions)
    batch = outputs.regressions[0].batch
    if batch.multistep is not None:
        is_cloned = batch.multistep.is_demonstration
        return jnp.mean(expert_losses * is_cloned) / batch.devices.mean(jnp.mean(is_cloned))
    if not extra_losses:
        return jnp.mean(expert_losses)
    weights = compute_imitation_weights(state, batch)
    return compute_weighted_loss(expert_losses, extra_losses[0], weights, batch)


def _sum_scalars(losses: list[Array]) -> Float[Array, ""]:
    return sum(losses[1:], losses[0])
