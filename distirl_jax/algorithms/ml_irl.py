"""Offline ML-IRL (Zeng, Li, Garcia and Hong 2023): maximum likelihood in a dynamics model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from distirl_jax.algorithms import sac
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.base import Algorithm, apply_gradients
from distirl_jax.algorithms.dynamics_ensemble import DynamicsEnsemble
from distirl_jax.algorithms.initialization import build_network_algorithm, prepare_dataset
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.data.dataset import Dataset

# The fraction of real transitions in the actor-critic's minibatch, as in the authors' code.
_REAL_FRACTION = 0.05
# The fraction of the highest target quantiles that is discarded, in place of a second critic.
_DROPPED_FRACTION = 0.08


class ModelBasedBatch(NamedTuple):
    """A dataset or a minibatch of it, with the dynamics model and the weight of its uncertainty."""

    transitions: Dataset | Batch
    ensemble: DynamicsEnsemble
    uncertainty_weight: Float[Array, ""]

    def sample(self, key: PRNGKeyArray) -> ModelBasedBatch:
        """Returns a copy that holds a minibatch in place of the dataset."""
        assert isinstance(self.transitions, Dataset)
        return self._replace(transitions=self.transitions.sample(key))


class Rollouts(NamedTuple):
    """Simulated transitions. `has_next` is false in the rows after a rollout's termination."""

    transitions: Batch
    uncertainty: Float[Array, "rows"]


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="ml_irl"`."""
    algorithm = build_network_algorithm(update)  # type: ignore[arg-type]
    return algorithm._replace(prepare_data=_prepare_data)


def _prepare_data(problem: Problem) -> ModelBasedBatch:
    dataset, config = prepare_dataset(problem), problem.config
    ensemble = DynamicsEnsemble.fit(dataset, steps=max(config.steps // 4, 1))
    return ModelBasedBatch(dataset, ensemble, jnp.float32(config.uncertainty_weight))


def update(
    state: TrainState, batch: ModelBasedBatch, key: PRNGKeyArray
) -> tuple[TrainState, Metrics]:
    """Takes a likelihood step on the reward, and a SAC step on the reward minus the uncertainty.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations and any extra data, with the dynamics model.
      key: The source of the rollouts and of the update's noise.

    Returns:
      The new state, and the metrics of both steps.
    """
    expert, agent = batch.transitions, state.agent
    assert isinstance(expert, Batch)
    rollout_key, key = jax.random.split(key)
    real, window = _interleave_extra_data(expert), expert.continues.shape[-1]
    starts = real.observations[::window], real.groups[::window]
    simulated, uncertainty = simulate_rollouts(agent, batch.ensemble, *starts, window, rollout_key)

    loss = functools.partial(likelihood_loss, simulated=simulated)
    noise = Noise.draw(key, agent.structure, len(expert.actions))
    state, metrics = apply_gradients(state, "reward", loss, expert, noise)

    stride = round(1 / _REAL_FRACTION) - 1  # One real row for this many simulated ones.
    sac_batch = jax.tree.map(
        lambda *columns: jnp.concatenate(columns),
        _assign_rewards(agent, jax.tree.map(lambda column: column[::stride], real), 0.0),
        _assign_rewards(agent, simulated, batch.uncertainty_weight * uncertainty),
    )
    dropped = int(_DROPPED_FRACTION * agent.structure.networks.quantile_count)
    state, sac_metrics = sac.update(state, sac_batch, key, dropped=dropped)
    return state, metrics | sac_metrics | {"uncertainty": jnp.mean(uncertainty)}


def simulate_rollouts(
    agent: NetworkAgent,
    ensemble: DynamicsEnsemble,
    observations: Float[Array, "rollouts observation_size"],
    groups: Array,
    step_count: int,
    key: PRNGKeyArray,
) -> Rollouts:
    """Runs the policy in the dynamics model.

    Args:
      agent: Supplies the policy.
      ensemble: The dynamics model.
      observations: The initial states, shape [rollouts, observation_size].
      groups: The group of each rollout, shape [rollouts].
      step_count: The length of a rollout.
      key: The source of the policy's and the model's noise.

    Returns:
      Transitions with step_count × rollouts rows, ordered by step.
    """
    noise_shape = len(groups), agent.structure.spaces.actions.size

    def simulate_step(
        carry: tuple[Array, Array], key: PRNGKeyArray
    ) -> tuple[tuple[Array, Array], Rollouts]:
        (observations, is_running), (action_key, model_key) = carry, jax.random.split(key)
        noise = jax.random.normal(action_key, noise_shape, observations.dtype)
        actions = agent.sample_actions(observations, groups, noise).actions
        next_observations, terminals, uncertainty = ensemble.step(observations, actions, model_key)
        transitions = Batch(
            observations, actions, next_observations, terminals, is_running, groups, ~terminals
        )
        return (next_observations, is_running & ~terminals), Rollouts(transitions, uncertainty)

    carry = observations, jnp.ones(len(groups), bool)
    _, rollouts = jax.lax.scan(simulate_step, carry, jax.random.split(key, step_count))
    return jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), rollouts)


def likelihood_loss(
    state: TrainState, batch: Batch, noise: Noise, *, simulated: Batch
) -> tuple[Float[Array, ""], Metrics]:
    """Computes the mean reward of simulated steps minus that of demonstrated ones.

    Its gradient is minus that of the paper's surrogate likelihood, per step. `kl_weight` adds the
    KL divergence to the prior, which the paper does not have.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations.
      noise: Unused.
      simulated: The policy's transitions in the dynamics model.

    Returns:
      The scalar loss, and the metrics `reward_gap` and `kl`.
    """
    agent, prior = state.agent, state.agent.hyperparameters.prior
    expert, learner = (agent.select_rewards(x.observations, x.actions) for x in (batch, simulated))
    gap = jnp.mean(learner.location, where=simulated.has_next) - jnp.mean(expert.location)  # type: ignore[attr-defined]
    kl = jnp.mean(expert.kl(prior) + learner.kl(prior)) / 2
    return gap + agent.hyperparameters.kl_weight * kl, {"reward_gap": gap, "kl": kl}


def _interleave_extra_data(batch: Batch) -> Batch:
    """Flattens the windows, and takes every second one from the extra data if there is any."""
    expert = _flatten_windows(batch)
    if batch.extra is None:
        return expert
    extra = _flatten_windows(batch.extra)
    is_extra = jnp.arange(len(batch.actions)) // batch.continues.shape[-1] % 2 == 1
    return jax.tree.map(lambda x, y: jnp.where(is_extra, y.T, x.T).T, expert, extra)


def _flatten_windows(batch: Batch) -> Batch:
    """Keeps only the fields that simulated transitions have too."""
    return Batch(
        batch.observations,
        batch.actions,
        batch.next_observations,
        batch.terminals,
        batch.has_next,
        batch.groups,
        batch.continues.ravel(),
    )


def _assign_rewards(
    agent: NetworkAgent, transitions: Batch, penalties: Array | float
) -> sac.BootstrapBatch:
    """Repeats a terminal step's reward for ever, so that neither sign of it favours termination."""
    distributions = agent.select_rewards(transitions.observations, transitions.actions)
    discount, terminals = agent.hyperparameters.discount, transitions.terminals
    rewards = (distributions.location - penalties) / (1 - discount * terminals)  # type: ignore[attr-defined]
    return sac.BootstrapBatch(transitions._replace(rewards=rewards), discount * ~terminals)
