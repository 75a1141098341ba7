"""The record that declares an algorithm, and the gradient step that network algorithms share."""

import contextlib
import pkgutil
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from distirl_jax.agents import Agent
from distirl_jax.algorithms.optimizers import build_optimizer
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import Loss, Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.networks import Params

type NetworkName = Literal["critic", "policy", "reward"]


class Algorithm(NamedTuple):
    """The functions that the training loop calls. It knows nothing else about an algorithm.

    Attributes:
      prepare_data: `(problem) -> data`, a pytree whose `sample(key)` returns a batch. The runs
        of a sweep share it, so it must not depend on `problem.hyperparameters` or their settings.
      init: `(key, problem, data) -> state` for one seed. The state is a pytree
        with the fields `key` and `step`.
      update: `(state, batch, key) -> (state, metrics)`, pure. It increments `state.step`.
      build_agents: `(states, problem, data) -> agents`, both stacked over seeds.
      diagnose: `(states, problem, data) -> dict`, the algorithm's own entries of the diagnostics.
      context: Returns a context in which states are initialized, restored and updated.
    """

    prepare_data: Callable[[Problem], Any]
    init: Callable[[PRNGKeyArray, Problem, Any], Any]
    update: Callable[[Any, Any, PRNGKeyArray], tuple[Any, Metrics]]
    build_agents: Callable[[Any, Problem, Any], Agent]
    diagnose: Callable[[Any, Problem, Any], dict[str, Any]] = lambda states, problem, data: {}
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


def load_algorithm(problem: Problem) -> Algorithm:
    """Imports the algorithm that `problem.config` names, with any custom update in place.

    Args:
      problem: Supplies the algorithm's name and the custom components.

    Returns:
      The algorithm's record.
    """
    algorithm = pkgutil.resolve_name(problem.config.spec.entry_point)()
    return algorithm._replace(update=problem.components.update or algorithm.update)


def apply_gradients(
    state: TrainState,
    network_name: NetworkName,
    loss: Loss,
    batch: Batch,
    noise: Noise,
    *,
    gradient_state: TrainState | None = None,
) -> tuple[TrainState, Metrics]:
    """Takes one optimizer step on one of the agent's networks.

    Args:
      state: The state to update. Its step count is not incremented.
      network_name: "critic", "policy" or "reward": the parameters to differentiate and update.
      loss: A pure function `(state, batch, noise) -> (scalar loss, metrics)`.
      batch: The loss's batch.
      noise: The loss's noise.
      gradient_state: Supplies the other networks' parameters to the loss. By default `state` does.

    Returns:
      The updated state, and the loss's metrics.
    """
    loss_state = gradient_state or state

    def compute_loss(params: Params) -> tuple[Array, Metrics]:
        agent = loss_state.agent.replace(**{network_name: params})
        return loss(loss_state.replace(agent=agent), batch, noise)

    params = getattr(state.agent, network_name)
    (value, metrics), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
    optimizer = build_optimizer(
        state.optimizer,
        _get_learning_rate(state, network_name),
        _get_weight_decay(state, network_name),
        state.agent.hyperparameters.momentum,
    )
    updates, optimizer_state = optimizer.update(
        gradients,
        state.optimizer_states[network_name],
        params,
        # For optimizers such as line searches. The compiler removes them for the others.
        value=value,
        grad=gradients,
        value_fn=lambda params: compute_loss(params)[0],
    )
    agent = state.agent.replace(**{network_name: optax.apply_updates(params, updates)})
    optimizer_states = state.optimizer_states | {network_name: optimizer_state}
    return state.replace(agent=agent, optimizer_states=optimizer_states), metrics


def _get_learning_rate(state: TrainState, network_name: NetworkName) -> Array:
    hyperparameters, schedule = state.agent.hyperparameters, state.agent.structure.schedule
    learning_rate = getattr(hyperparameters, f"{network_name}_learning_rate")
    if schedule == "cosine":  # optax cannot trace `decay_steps`, so the step is normalized.
        return learning_rate * optax.cosine_decay_schedule(1, 1)(state.step / hyperparameters.steps)
    if schedule == "inverse_sqrt" and network_name == "reward":
        return learning_rate / jnp.sqrt(state.step + 1)
    return learning_rate


def _get_weight_decay(state: TrainState, network_name: NetworkName) -> Array | float:
    # Decay smooths a network between its samples, and finite spaces have nothing between them.
    if network_name == "critic" or state.agent.structure.spaces.finite:
        return 0.0
    return getattr(state.agent.hyperparameters, f"{network_name}_weight_decay")
