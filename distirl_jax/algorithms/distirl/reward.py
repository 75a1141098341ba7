"""The reward's loss: the dominance violation and the KL divergence (Eq. 3), and its other terms."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, Float

from distirl_jax import losses
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.distirl.negatives import (
    StateActions,
    compute_state_rewards,
    sample_broad_states,
    sample_negative_states,
)
from distirl_jax.algorithms.distirl.terms import sum_terms
from distirl_jax.algorithms.sharding import shard_over_devices
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.distributions import RewardFamily
from distirl_jax.policies import ActionSample

# The losses that only regularize use every fourth row.
REGULARIZER_STRIDE = 4


class RewardOutputs(NamedTuple):
    """The reward without its state term, on the expert's pairs or on one sampler's pairs."""

    actions: ActionSample
    rewards: RewardFamily
    returns: Float[Array, "groups windows"]
    risk_adjusted: Float[Array, "rows actions"]
    termination_logits: Float[Array, "rows actions"]
    kl: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class RewardComparison:
    """The input of every term. `negatives` has the policy's side first, then any extra data's.

    The properties are computed once, because XLA does not merge repeated backward passes.
    """

    agent: NetworkAgent
    batch: Batch
    noise: Noise
    expert: RewardOutputs
    negatives: list[RewardOutputs]

    @functools.cached_property
    def expert_rewards(self) -> RewardFamily:
        """The whole reward distribution of each demonstrated pair, batch shape [rows]."""
        return self.agent.select_rewards(self.batch.observations, self.batch.actions)

    @functools.cached_property
    def broad_states(self) -> Array:
        """One broad sample for each row."""
        return sample_broad_states(self.agent, self.batch, self.noise)

    @functools.cached_property
    def state_features(self) -> Float[Array, "2 rows size"]:
        """The two sides of the state term: the demonstrated states, and the negative ones."""
        negative = sample_negative_states(self.agent, self.batch, self.noise, self.broad_states)
        space = self.agent.structure.spaces.observations
        return jnp.stack([space.to_features(x) for x in (self.batch.observations, negative)])

    @functools.cached_property
    def state_rewards(self) -> Float[Array, "2 rows"]:
        """The location that the state term alone gives each of `state_features`."""
        features = jax.lax.collapse(self.state_features, 0, 2)
        return compute_state_rewards(self.agent, features).reshape(2, -1)


@shard_over_devices
def reward_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes the reward's loss: Eq. 3, plus the objective's other terms.

    Args:
      state: One seed's state.
      batch: A minibatch.
      noise: The update's noise.

    Returns:
      The scalar loss, and metrics that include `dominance_violation` and `kl`.
    """
    agent, objective = state.agent, state.agent.structure.objective
    expert_pairs = StateActions(batch, agent.to_action_sample(batch.actions))
    expert = compute_reward_outputs(agent, expert_pairs, noise.demonstrated_reward)
    scores = noise.demonstrated_reward if objective.uses_margin else noise.learner_reward
    negatives = [
        compute_reward_outputs(agent, jax.lax.stop_gradient(pairs), scores)
        for sampler in objective.negative_samplers
        if (pairs := sampler(agent, batch, noise)) is not None
    ]
    comparison = RewardComparison(agent, batch, noise, expert, negatives)
    loss, metrics = sum_terms(objective.reward_terms, comparison, agent.hyperparameters)
    return loss, metrics | {"dominance_violation": _compute_violation(expert, negatives[0])}


def compute_reward_outputs(
    agent: NetworkAgent, pairs: StateActions, normal_scores: Float[Array, "rows 1"]
) -> RewardOutputs:
    """Runs the reward network on one side's pairs, and sums its samples over windows.

    Args:
      agent: Supplies the reward network and the objective's `return_estimator`.
      pairs: The states, actions and windows of one side of Eq. 2.
      normal_scores: Standard normal samples that determine the rewards, shape [rows, 1].

    Returns:
      The reward without its state term, and the sampled return of each window.
    """
    (batch, actions), hyperparameters = pairs, agent.hyperparameters
    rewards, termination_logits = agent.apply_reward_network(
        batch.observations, actions.actions, with_state_term=False
    )
    samples = actions.select_sampled(rewards.transform(normal_scores[:, None]))

    def estimate_return(rewards: Array, continues: Array) -> Array:
        estimator = agent.structure.objective.return_estimator
        return estimator(rewards, continues, hyperparameters.discount)

    windows = samples.reshape(batch.continues.shape)
    returns = jax.vmap(jax.vmap(estimate_return))(windows, batch.continues)
    return RewardOutputs(
        actions=actions,
        rewards=rewards,
        returns=batch.devices.gather(returns, axis=1),  # Sorting needs all of them on each device.
        risk_adjusted=agent.apply_risk_measure(rewards, batch.groups),
        termination_logits=termination_logits,
        kl=jnp.mean(rewards.kl(hyperparameters.prior)),
    )


def dominance_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Sums the dominance violation (Eq. 2) over the negative samplers."""
    hyperparameters, margin = comparison.agent.hyperparameters, jnp.zeros(())
    if comparison.agent.structure.objective.uses_margin:
        margin = hyperparameters.dominance_margin * hyperparameters.prior.scale
    violations = [_compute_violation(comparison.expert, x, margin) for x in comparison.negatives]
    return jnp.sum(jnp.stack(violations))


def mean_matching_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Compares only the mean returns, as in the ablation of Table 3."""
    gaps = [jnp.mean(x.returns - comparison.expert.returns) for x in comparison.negatives]
    return jnp.sum(jnp.stack(gaps))


def action_gradient_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes δ² · mean ‖∂E[r]/∂a‖² between the expert's and the policy's actions.

    δ², their mean squared distance, makes the penalty independent of the demonstrator's precision.
    """
    agent, batch = comparison.agent, comparison.batch
    observations = batch.observations[::REGULARIZER_STRIDE]

    def compute_means(actions: Array) -> Float[Array, "rows"]:
        rewards, _ = agent.apply_reward_network(observations, actions, with_state_term=False)
        return jnp.mean(agent.compute_reward_quantiles(rewards)[:, 0], axis=-1)

    actions = comparison.negatives[0].actions.actions
    segments = batch.actions, actions, ndtr(comparison.noise.interpolation)
    distance = batch.devices.mean(jnp.mean(jnp.sum((actions - batch.actions) ** 2, axis=-1)))
    penalty = losses.gradient_penalty(compute_means, *(x[::REGULARIZER_STRIDE] for x in segments))
    return distance * penalty / agent.hyperparameters.prior.scale


def kl_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes KL(q ‖ p₀): its mean on the expert's and the policy's pairs, plus that on others."""
    learner, *others = comparison.negatives
    return (comparison.expert.kl + learner.kl) / 2 + sum(x.kl for x in others)


def risk_gap_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes the mean of M(r) over the policy's pairs minus that over the expert's.

    Its gradient is the one-step part of a risk-sensitive demonstrator's likelihood gradient, and it
    vanishes once the policy acts like the demonstrator.
    """
    return jnp.mean(_compute_risk_gaps(comparison.expert, comparison.negatives[0]))


def extra_data_ranking_term(comparison: RewardComparison) -> Float[Array, ""] | None:
    """Computes the log loss of ranking M(r) lower on extra data than on the demonstrations.

    It stands in for the state term, whose margin the imitation weights rely on.
    """
    if comparison.batch.extra is None:
        return None
    scale = comparison.agent.hyperparameters.prior.scale
    gaps = _compute_risk_gaps(comparison.expert, comparison.negatives[-1])
    return scale * jnp.mean(jax.nn.softplus(gaps / scale))


def group_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Classifies a row's group from M(r) / T under each group's risk measure.

    The mean reward cancels between groups, so only the standard deviation can explain why a
    risk-averse group avoids what a risk-neutral one does.
    """
    agent, batch = comparison.agent, comparison.batch
    quantiles = agent.compute_reward_quantiles(comparison.expert_rewards)
    risk_weights = batch.select_groups(agent.hyperparameters.risk_weights)
    logits = quantiles @ risk_weights.T / agent.hyperparameters.temperature
    labels = jnp.repeat(jnp.arange(len(risk_weights)), batch.continues[0].size)
    logits, labels = (batch.devices.gather(x, axis=0) for x in (logits, labels))
    return losses.group_classification_loss(logits, labels)


def recorded_reward_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes the family's regression loss, as a mean over the rows with a recorded reward."""
    batch = comparison.batch
    assert batch.rewards is not None
    is_recorded, values = ~jnp.isnan(batch.rewards), jnp.nan_to_num(batch.rewards)
    errors = comparison.expert_rewards.regression_loss(values[:, None])[:, 0]
    fraction = batch.devices.mean(jnp.mean(is_recorded, dtype=jnp.float32))
    return jnp.mean(jnp.where(is_recorded, errors, 0.0)) / jnp.where(fraction > 0, fraction, 1)


def _compute_violation(
    expert: RewardOutputs, negative: RewardOutputs, margin: ArrayLike = 0.0
) -> Float[Array, ""]:
    compute_violations = jax.vmap(losses.dominance_violation, in_axes=(0, 0, None))
    return jnp.mean(compute_violations(expert.returns, negative.returns, margin))


def _compute_risk_gaps(positive: RewardOutputs, negative: RewardOutputs) -> Float[Array, "rows"]:
    positive_values, negative_values = (
        x.actions.expectation(x.risk_adjusted) for x in (positive, negative)
    )
    return negative_values - positive_values
