"""Estimates from an exact fit, for a finite problem that another algorithm trains."""

import dataclasses

import jax
import numpy as np

from distirl_jax.algorithms import exact
from distirl_jax.algorithms.problem import CustomComponents, Problem
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.tabular.likelihood import ExactSolution
from distirl_jax.tabular.planning import cast_floats


def to_exact_problem(problem: Problem) -> Problem:
    """Returns a finite problem with the same model of the demonstrators, for an exact fit."""
    if problem.config.spec.solves_mdp:
        return problem
    config = problem.config.copy_settings(
        *("risk", "group_risk", "discount", "temperature", "absorbing", "use_rewards"),
        *("reward_family", "reward_range", "prior_mean", "prior_scale", "history"),
        algorithm="exact",
    )
    components = CustomComponents(problem.components.family, problem.components.distortion)
    return problem.with_config(config, components=components)


def estimate_temperature(problem: Problem) -> np.float32:
    """Returns the geometric mean of the temperatures that an exact fit learns for the groups."""
    temperatures = _estimate_solution(problem).group_parameters.temperatures
    return np.exp(np.log(temperatures).mean())


def impute_rewards(problem: Problem) -> Demonstrations:
    """Fills in the rewards of the pairs that have none recorded, with samples from an exact fit.

    A gradient-based update would otherwise use those pairs to absorb whatever the recorded rewards
    do not explain of the choices, and could predict them worse than the prior does.

    Args:
      problem: A finite problem with `use_rewards`.

    Returns:
      Its demonstrations, with the recorded rewards unchanged.
    """
    steps, demos = problem.tabular_transitions, problem.demos
    assert demos.rewards is not None
    is_unmeasured = ~np.isin(steps.pairs, steps.pairs[~np.isnan(demos.rewards)])
    if not is_unmeasured.any():
        return demos
    distributions = _estimate_solution(problem).get_rewards(steps.pairs[is_unmeasured])
    rewards = demos.rewards.copy()
    rewards[is_unmeasured] = (
        distributions.sample(jax.random.key(0)) * problem.encoders.rewards.scale
    )
    return dataclasses.replace(demos, rewards=rewards)


def _estimate_solution(problem: Problem) -> ExactSolution:
    """Fits any finite problem exactly, from one start, and returns the result in float32."""
    exact_problem = to_exact_problem(problem)
    with jax.enable_x64():
        data = exact.prepare_data(exact_problem).for_refit()
        state, jitted_update = exact.init_state(jax.random.key(0), data), jax.jit(exact.update)
        while not state.search.finished and state.step < exact_problem.config.steps:
            state, _ = jitted_update(state, data, state.key)
        return cast_floats(exact.get_estimate(state, data)[1], np.float32)
