"""The exact algorithm: L-BFGS on the posterior of a finite MDP's rewards, in float64."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from distirl_jax.algorithms.base import Algorithm
from distirl_jax.algorithms.exact_diagnostics import check_convergence, describe_estimate
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import SEARCHING_METRIC, Metrics
from distirl_jax.config import LEARNED_RISKS
from distirl_jax.data.history_encoders import get_suffixes
from distirl_jax.pytrees import stack_trees, unstack_tree
from distirl_jax.tabular import pooling
from distirl_jax.tabular.agent import ExactAgent
from distirl_jax.tabular.features import build_linear_rewards
from distirl_jax.tabular.likelihood import ExactObjective, ExactParameters, ExactSolution
from distirl_jax.tabular.planning import cast_floats, plan_agent, solve_values
from distirl_jax.tabular.search import MAX_STARTS, Point, Search, StoppingRule, sample_start
from distirl_jax.tabular.sufficient_statistics import SufficientStatistics

# The gradient's root mean square, in preconditioned coordinates, at which a start ends. Between
# these bounds it grows with the number of parameters, whose last digits cost more and matter less.
_MIN_TOLERANCE, _MAX_TOLERANCE, _TOLERANCE_PER_PARAMETER = 1e-4, 6e-3, 1e-7
# A refit only supplies a held-out score or one bootstrap draw, so it can be rougher.
_REFIT_TOLERANCE_FACTOR, _MAX_REFIT_TOLERANCE = 30, 0.04
# The Bellman solver's tolerance, relative to the search's.
_SOLVER_TOLERANCE_FACTOR = 0.03
# In nats for each parameter: 1/500 of the gap within which two starts agree.
_MIN_DECREASE_AT_KINKS = 1e-5


class ExactData(struct.PyTreeNode):
    """An objective, where to start on it, and when to stop.

    Attributes:
      estimates: The center of the starting points.
      standard_errors: Rough ones, which precondition the search.
    """

    objective: ExactObjective
    estimates: ExactParameters
    standard_errors: ExactParameters
    stopping_rule: StoppingRule

    def for_refit(self) -> Self:
        """Returns the data for a rougher search from one start."""
        tolerance = _REFIT_TOLERANCE_FACTOR * float(np.asarray(self.stopping_rule.gradient_norm))
        rule = _build_stopping_rule(self.objective, min(tolerance, _MAX_REFIT_TOLERANCE), 1)
        return self.replace(stopping_rule=rule)

    def sample(self, key: PRNGKeyArray) -> Self:
        """Returns all of the data: an exact fit has no minibatches."""
        return self


class ExactState(struct.PyTreeNode):
    """One seed's state. The flattened parameters are `center + preconditioner * point`."""

    search: Search
    center: Point
    preconditioner: Point
    key: PRNGKeyArray
    step: Int[Array, ""]

    def to_parameters(self, point: Point, data: ExactData) -> ExactParameters:
        """Converts a point of the search to parameters."""
        return ravel_pytree(data.estimates)[1](self.center + self.preconditioner * point)


def build_algorithm() -> Algorithm:
    """Returns the record of `algorithm="exact"`."""
    return Algorithm(
        prepare_data, _init_from_problem, update, _build_agents, _diagnose_states, jax.enable_x64
    )


@jax.enable_x64()
def prepare_data(
    problem: Problem, *, step_weights: np.ndarray | None = None, temperature_only: bool = False
) -> ExactData:
    """Builds a finite problem's objective, and estimates the scales of its prior.

    Args:
      problem: A finite problem for this algorithm.
      step_weights: How much each demonstrated choice counts, shape [steps]. By default 1.
      temperature_only: Whether the groups share one risk measure and each learns its temperature.

    Returns:
      The data, in float64 NumPy arrays.
    """
    assert problem.dynamics is not None
    config, structure = problem.config, problem.tabular_structure
    transitions = problem.dynamics.transitions
    hyperparameters = cast_floats(problem.hyperparameters, np.float64).replace(
        discount=config.discount
    )
    if temperature_only:
        weights = hyperparameters.risk_weights
        shared_weights = np.broadcast_to(weights.mean(axis=0), weights.shape)
        hyperparameters = hyperparameters.replace(risk_weights=shared_weights)
    steps = problem.tabular_transitions
    if step_weights is not None:
        steps = dataclasses.replace(steps, weights=step_weights)
    statistics = SufficientStatistics.create(steps, transitions, structure.state_reward)
    model = statistics, structure, hyperparameters
    if problem.features is not None:
        rewards = build_linear_rewards(problem.features, *model, problem.encoders.rewards.scale)
    elif config.partial_pooling:
        suffixes = get_suffixes(problem.encoders.observations)
        rewards = pooling.build_pooled_table(transitions, *model, suffixes)
    else:
        rewards = pooling.build_independent_table(*model)

    group_errors = 1 / np.sqrt(1 + statistics.choices.sum(axis=(1, 2)))
    zeros = np.zeros_like(group_errors)
    estimates = ExactParameters(rewards.estimates, zeros, zeros, None, None)  # type: ignore[arg-type]
    errors = ExactParameters(rewards.standard_errors, group_errors, group_errors, None, None)  # type: ignore[arg-type]
    if (information := rewards.offset_information) is not None:
        offsets = np.zeros_like(information.choices)
        scale_error = 1 / np.sqrt(1 + np.sum(np.minimum(information.choices, 2)))
        estimates = estimates._replace(offsets=offsets, log_offset_scale=0.0)  # type: ignore[arg-type]
        errors = errors._replace(offsets=offsets + 1, log_offset_scale=scale_error)
    objective = ExactObjective(
        statistics,
        rewards.parameterization,
        hyperparameters,
        learn_temperatures=np.array(temperature_only or config.temperature is None),  # type: ignore[arg-type]
        prior_shifts=jax.tree.map(np.zeros_like, estimates),
        offset_information=information,
        structure=structure,
        learned_risks=tuple(x if x in LEARNED_RISKS else None for x in problem.group_risks),
    )
    parameter_count = sum(np.size(x) for x in jax.tree.leaves(estimates))
    tolerance = np.clip(_TOLERANCE_PER_PARAMETER * parameter_count, _MIN_TOLERANCE, _MAX_TOLERANCE)
    data = ExactData(
        objective, estimates, errors, _build_stopping_rule(objective, tolerance, MAX_STARTS)
    )
    return jax.tree.map(np.asarray, data)


def update(state: ExactState, data: ExactData, key: PRNGKeyArray) -> tuple[ExactState, Metrics]:
    """Takes one L-BFGS iteration, unless the search has finished.

    Args:
      state: One seed's state.
      data: The result of `prepare_data`.
      key: Draws the next starting point, if the current start ends.

    Returns:
      The next state, and the metrics: the lowest loss per step, and whether the search continues.
    """
    state = state.replace(search=_advance_search(state, data, key), step=state.step + 1)
    loss = jnp.minimum(state.search.best.loss, state.search.descent.current.loss)
    loss_per_step = loss / jnp.sum(data.objective.statistics.choices)
    return state, {"loss": loss_per_step, SEARCHING_METRIC: jnp.float32(~state.search.finished)}


# Seeds run in sequence: under vmap, each would wait for the slowest in every inner loop.
@jax.custom_batching.sequential_vmap
def _advance_search(state: ExactState, data: ExactData, key: PRNGKeyArray) -> Search:
    def compute_loss(point: Point, values: Array) -> tuple[Array, Array]:
        tolerance = _SOLVER_TOLERANCE_FACTOR * data.stopping_rule.gradient_norm
        return data.objective.compute_loss(state.to_parameters(point, data), values, tolerance)

    return state.search.advance(compute_loss, key, data.stopping_rule)


@jax.jit
def init_state(key: PRNGKeyArray, data: ExactData) -> ExactState:
    """Returns one seed's state before its first iteration. Seeds differ only in their starts."""
    center, preconditioner = (ravel_pytree(x)[0] for x in (data.estimates, data.standard_errors))
    structure = data.objective.structure
    values = jnp.zeros((structure.group_count, structure.state_count + 1))
    search = Search.create(sample_start(key, center), values)
    return ExactState(search, center, preconditioner, key, jnp.int32(0))


def resample_data(
    data: ExactData,
    problem: Problem,
    step_weights: Float[np.ndarray, "steps"],
    rng: np.random.Generator,
) -> ExactData:
    """Returns the data of one bootstrap refit, with the same prior scales.

    Args:
      data: The problem's data.
      problem: The problem.
      step_weights: Each demonstrated step's positive weight, shape [steps].
      rng: Draws the centers of the priors.

    Returns:
      The reweighted data, with the same shapes.
    """
    assert problem.mdp is not None
    structure = problem.tabular_structure
    steps = dataclasses.replace(problem.tabular_transitions, weights=step_weights)
    transitions = problem.mdp.build_dynamics(steps, structure.terminal_mode).transitions
    objective = data.objective.replace(
        statistics=SufficientStatistics.create(steps, transitions, structure.state_reward),
        prior_shifts=jax.tree.map(lambda x: rng.normal(size=x.shape), data.estimates),
    )
    return data.replace(objective=objective)


@jax.jit
def get_estimate(state: ExactState, data: ExactData) -> tuple[ExactParameters, ExactSolution]:
    """Returns one seed's best parameters so far, and the model that they stand for."""
    parameters = state.to_parameters(state.search.get_result().point, data)
    solution = data.objective.build_solution(parameters)
    table, prior = data.objective.parameterization.to_bounded_table(solution.reward_table)
    hyperparameters = solution.hyperparameters.replace(prior=prior)
    return parameters, solution.replace(reward_table=table, hyperparameters=hyperparameters)


def _build_stopping_rule(
    objective: ExactObjective, tolerance: float, max_starts: int
) -> StoppingRule:
    # Near a kink the loss creeps down for a long time. A smooth loss should reach `tolerance`.
    min_decrease = tolerance**2 / 100
    if objective.has_kinks:
        min_decrease = max(10 * tolerance**2, _MIN_DECREASE_AT_KINKS)
    return StoppingRule(*map(np.asarray, (tolerance, min_decrease, max_starts)))


def _init_from_problem(key: PRNGKeyArray, problem: Problem, data: ExactData) -> ExactState:
    return init_state(key, data)


@jax.enable_x64()
def _build_agents(states: ExactState, problem: Problem, data: ExactData) -> ExactAgent:
    assert problem.dynamics is not None
    solutions = [get_estimate(state, data)[1] for state in unstack_tree(states)]
    return stack_trees([plan_agent(x, problem.dynamics.transitions) for x in solutions])


@jax.enable_x64()
def _diagnose_states(states: ExactState, problem: Problem, data: ExactData) -> dict[str, Any]:
    assert problem.dynamics is not None
    per_seed = sorted(unstack_tree(states), key=lambda state: state.search.best.loss)
    estimates = [get_estimate(state, data) for state in per_seed]
    values = [solve_values(solution, problem.dynamics.transitions)[0] for _, solution in estimates]
    residual = float(np.max([x.residual for x in values]))
    diagnostics = check_convergence([state.search for state in per_seed], data.objective, residual)
    if not diagnostics["converged"]:
        return diagnostics
    log_policy = np.asarray(values[0].log_policy[:, :-1])
    return diagnostics | describe_estimate(problem, data.objective, estimates[0][0], log_policy)
