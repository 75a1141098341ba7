"""Distributional soft actor-critic on given rewards, for demonstrators and for Offline ML-IRL."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from distirl_jax import risk
from distirl_jax.algorithms.base import Algorithm, apply_gradients
from distirl_jax.algorithms.distirl.backups import BellmanTargets
from distirl_jax.algorithms.distirl.critic import Regression, compute_regression_loss
from distirl_jax.algorithms.initialization import build_network_algorithm
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.data.sampling import sample_multistep

_TARGET_ENTROPY_PER_DIMENSION = -0.5
# With discrete actions, the target is this fraction of the uniform policy's entropy.
_TARGET_ENTROPY_FRACTION = 0.5
_TEMPERATURE_LEARNING_RATE = 3e-4
# The fraction of the updates over which the optimism decays to zero.
_OPTIMISM_FRACTION = 0.8


class BootstrapBatch(NamedTuple):
    """Transitions of any number of steps k, whose target is `rewards + discounts · value`.

    Attributes:
      transitions: `rewards` are discounted sums over the k steps, and `next_observations` follow
        the last of them.
      discounts: γᵏ, or zero if the last step terminates.
    """

    transitions: Batch
    discounts: Float[Array, "rows"]


class ReplaySampler(struct.PyTreeNode):
    """The data of `algorithm="sac"`. The training loop sets `extra` to each run's replay buffer."""

    batch_shape: tuple[int, int, int] = struct.field(pytree_node=False)
    extra: Any = None

    def sample(self, key: PRNGKeyArray) -> Batch:
        """Returns multi-step transitions with rewards."""
        return sample_multistep(self.extra, key, self.batch_shape)


@dataclasses.dataclass(frozen=True)
class ReplayUpdate:
    """`update` on a `ReplaySampler`'s batch. `train_demonstrator` describes the attributes."""

    dropped: int = 1
    ramp: float = 0.0
    optimism: float = 1.0

    @property
    def __name__(self) -> str:
        """Identifies the update in a run's `start.json`."""
        return repr(self)

    def __call__(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[TrainState, Metrics]:
        steps, hyperparameters = batch.multistep, state.agent.hyperparameters
        assert steps is not None and steps.rewards is not None
        discount, offsets = hyperparameters.discount, jnp.arange(steps.rewards.shape[1])
        rewards = jnp.sum(
            discount**offsets * steps.rewards, 1, where=offsets < steps.lengths[:, None]
        )
        discounts = discount**steps.lengths * ~batch.terminals
        final_weights, progress = hyperparameters.risk_weights, state.step / hyperparameters.steps
        weights = compute_scheduled_risk_weights(
            final_weights[0], progress, self.ramp, self.optimism
        )
        state, metrics = update(
            _set_hyperparameters(state, risk_weights=weights[None]),
            BootstrapBatch(batch._replace(rewards=rewards), discounts),
            key,
            dropped=self.dropped,
        )
        return _set_hyperparameters(state, risk_weights=final_weights), metrics


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="sac"`."""

    def prepare_data(problem: Problem) -> ReplaySampler:
        batch_size, window = problem.config.batch_size, problem.config.window
        return ReplaySampler((1, batch_size // window, window))

    return build_network_algorithm(ReplayUpdate())._replace(prepare_data=prepare_data)


def update(
    state: TrainState, batch: BootstrapBatch, key: PRNGKeyArray, *, dropped: int = 1
) -> tuple[TrainState, Metrics]:
    """Updates the critic, the policy and then the temperature, which holds the entropy constant.

    Args:
      state: One seed's state.
      batch: A minibatch with rewards.
      key: The source of the update's noise.
      dropped: The number of highest target quantiles to discard. This offsets the policy's
        exploitation of the critic's errors without a second critic (Kuznetsov et al. 2020).

    Returns:
      The new state, and the metrics `critic_error`, `entropy` and `temperature`.
    """
    transitions = batch.transitions
    noise = Noise.draw(key, state.agent.structure, len(transitions.actions))
    critic_loss = functools.partial(_critic_loss, discounts=batch.discounts, dropped=dropped)
    state, metrics = apply_gradients(state, "critic", critic_loss, transitions, noise)
    state, policy_metrics = apply_gradients(state, "policy", _policy_loss, transitions, noise)

    agent, actions = state.agent, state.agent.structure.spaces.actions
    target_entropy = _TARGET_ENTROPY_PER_DIMENSION * actions.size
    if actions.discrete:
        target_entropy = _TARGET_ENTROPY_FRACTION * math.log(actions.size)
    excess = jnp.clip(policy_metrics["entropy"] - target_entropy, -1, 1)
    temperature = agent.hyperparameters.temperature * jnp.exp(-_TEMPERATURE_LEARNING_RATE * excess)
    state = (
        _set_hyperparameters(state, temperature=temperature).update_target_critic().increment_step()
    )
    return state, metrics | policy_metrics | {"temperature": temperature}


def compute_scheduled_risk_weights(
    final_weights: Float[Array, "quantiles"], progress: ArrayLike, ramp: float, optimism: float
) -> Float[Array, "quantiles"]:
    """Computes the weights of the policy's objective at one point of training.

    Args:
      final_weights: The weights of the configured risk measure, shape [quantiles].
      progress: The fraction of the updates that is complete.
      ramp, optimism: As in `train_demonstrator`.

    Returns:
      Weights that sum to 1, shape [quantiles].
    """
    fraction = jnp.where(jnp.less(progress, ramp), jnp.divide(progress, ramp), 1.0)
    distortion = risk.distortion_from_weights(
        fraction * final_weights + (1 - fraction) / len(final_weights)
    )
    risk_seeking = risk.wang(-optimism * jnp.maximum(1 - progress / _OPTIMISM_FRACTION, 0.0))
    return risk.distortion_weights(lambda x: distortion(risk_seeking(x)), len(final_weights))


def _set_hyperparameters(state: TrainState, **values: Array) -> TrainState:
    hyperparameters = state.agent.hyperparameters.replace(**values)
    return state.replace(agent=state.agent.replace(hyperparameters=hyperparameters))


def _critic_loss(
    state: TrainState, batch: Batch, noise: Noise, *, discounts: Array, dropped: int
) -> tuple[Float[Array, ""], Metrics]:
    """Computes Eq. 10 on the targets r + discount · (Z(s′, a′) + T · entropy)."""
    assert batch.rewards is not None
    target, next_observations = state.target_agent, batch.next_observations
    next_sample = target.sample_actions(next_observations, batch.groups, noise.next_action)
    next_quantiles = target.apply_critic(next_observations, next_sample.actions, batch.groups)
    kept_count = target.structure.networks.quantile_count - dropped
    next_values = next_sample.select_sampled(next_quantiles)[:, :kept_count]
    next_values += target.hyperparameters.temperature * next_sample.entropy[:, None]
    values = batch.rewards[:, None] + discounts[:, None] * next_values
    targets = BellmanTargets(target.to_action_sample(batch.actions), values, jnp.zeros(()))
    return compute_regression_loss(state, [Regression.create(state, batch, targets)])


def _policy_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Computes −mean(M(Z(s, a ~ π)) + T · entropy) (Eq. 6)."""
    agent = state.agent
    sample = agent.sample_actions(batch.observations, batch.groups, noise.action)
    values, _ = agent.compute_action_values(batch.observations, sample.actions, batch.groups)
    entropy = jnp.mean(sample.entropy)
    loss = -jnp.mean(sample.expectation(values)) - agent.hyperparameters.temperature * entropy
    return loss, {"entropy": entropy}
