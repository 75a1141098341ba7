"""ValueDICE (Kostrikov, Nachum and Tompson 2020), offline. The critic's only output is its ν."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from distirl_jax.algorithms.base import Algorithm, apply_gradients
from distirl_jax.algorithms.initialization import build_network_algorithm
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch

# The weights of the authors' two regularizers.
_GRADIENT_PENALTY_WEIGHT, _ORTHOGONALITY_WEIGHT = 10.0, 1e-4


class _StateActions(NamedTuple):
    observations: Array
    actions: Array


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="value_dice"`."""
    return build_network_algorithm(update)


def update(state: TrainState, batch: Batch, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
    """Takes simultaneous gradient steps: ν minimizes the objective and the policy maximizes it.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations.
      key: The source of the update's noise.

    Returns:
      The new state, and the metrics `divergence` and `action_error`.
    """
    initial_state, noise = state, Noise.draw(key, state.agent.structure, len(batch.actions))
    state, critic_metrics = apply_gradients(state, "critic", _critic_loss, batch, noise)
    state, policy_metrics = apply_gradients(
        state, "policy", _policy_loss, batch, noise, gradient_state=initial_state
    )
    return state.increment_step(), critic_metrics | policy_metrics


def compute_objective(state: TrainState, batch: Batch, noise: Noise) -> Float[Array, ""]:
    """Computes log E[exp(ν(s, a) − γ ν(s′, π))] − (1 − γ) E[ν(s, π)].

    Its minimum over ν is −KL(d^π ‖ d^E). As in the authors' code, every demonstrated state counts
    as an initial state. After termination ν is zero.

    Args:
      state: One seed's state.
      batch: A minibatch of demonstrations. The first term omits rows without a next state.
      noise: Supplies the policy's actions.

    Returns:
      The scalar objective.
    """
    discount = state.agent.hyperparameters.discount
    expert_values, initial_values, next_values = (
        _apply_nu(state, pairs, batch) for pairs in _sample_pairs(state, batch, noise)
    )
    residuals = expert_values - discount * ~batch.terminals * next_values
    mask = batch.has_next | ~batch.has_next.any()
    log_mean = jax.nn.logsumexp(residuals, where=mask) - jnp.log(jnp.sum(mask))
    return log_mean - (1 - discount) * jnp.mean(initial_values)


def _critic_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Adds (‖∇ν‖ − 1)² at random points between expert pairs and the policy's pairs."""
    expert_pairs, _, next_pairs = _sample_pairs(state, batch, noise)
    # The authors pair each row with an independent one from the replay buffer. Offline, the
    # policy's action in another row's next state takes its place.
    fractions = ndtr(noise.learner_reward)
    interpolated = jax.tree.map(
        lambda expert, learner: fractions * expert + (1 - fractions) * learner[::-1],
        expert_pairs,
        next_pairs,
    )
    gradients = jax.grad(lambda pairs: jnp.sum(_apply_nu(state, pairs, batch)))(interpolated)
    norms = jnp.sqrt(sum(jnp.sum(x**2, axis=-1) for x in gradients) + 1e-12)
    objective = compute_objective(state, batch, noise)
    penalty = _GRADIENT_PENALTY_WEIGHT * jnp.mean((norms - 1) ** 2)
    return objective + penalty, {"divergence": -objective}


def _policy_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Float[Array, ""], Metrics]:
    """Adds the squared off-diagonal entries of WᵀW, for each kernel W, to minus the objective."""
    kernels = [leaf for leaf in jax.tree.leaves(state.agent.policy) if leaf.ndim == 2]
    penalty = sum(jnp.sum((x.T @ x * (1 - jnp.eye(x.shape[1]))) ** 2) for x in kernels)
    actions = state.agent.apply_policy_network(batch.observations, batch.groups).mode()
    metrics = {"action_error": jnp.mean((actions - batch.actions) ** 2)}
    return _ORTHOGONALITY_WEIGHT * penalty - compute_objective(state, batch, noise), metrics


def _sample_pairs(
    state: TrainState, batch: Batch, noise: Noise
) -> tuple[_StateActions, _StateActions, _StateActions]:
    """Returns the expert's pairs, and the policy's in the same states and in the next states."""
    sample = state.agent.sample_actions(batch.observations, batch.groups, noise.action)
    next_sample = state.agent.sample_actions(
        batch.next_observations, batch.groups, noise.next_action
    )
    return (
        _StateActions(batch.observations, batch.actions),
        _StateActions(batch.observations, sample.actions),
        _StateActions(batch.next_observations, next_sample.actions),
    )


def _apply_nu(state: TrainState, pairs: _StateActions, batch: Batch) -> Float[Array, "rows"]:
    return state.agent.apply_critic(*pairs, batch.groups)[:, 0, 0]
