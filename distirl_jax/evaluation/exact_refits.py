"""Further exact fits of one problem, from one start and without checkpoints or progress."""

import jax
import numpy as np

from distirl_jax.algorithms import exact
from distirl_jax.algorithms.problem import Problem
from distirl_jax.errors import RunError
from distirl_jax.inference import queries
from distirl_jax.inference.model import Model
from distirl_jax.pytrees import stack_trees, unstack_tree
from distirl_jax.tabular.likelihood import ExactSolution
from distirl_jax.tabular.planning import cast_floats, plan_agent
from distirl_jax.training.loop import run_chunk
from distirl_jax.training.runs import init_states
from distirl_jax.training.sharding import DeviceLayout

_CHUNK_ITERATIONS = 5


def fit_exact_model(problem: Problem, seed: int, data: exact.ExactData | None = None) -> Model:
    """Fits a model without diagnostics.

    Args:
      problem: A problem for the exact algorithm.
      seed: Determines the starting point.
      data: By default, `exact.prepare_data(problem)`.

    Returns:
      The model of one seed.
    """
    assert problem.dynamics is not None
    solution = _run_search(problem, data or exact.prepare_data(problem), seed)
    agents = jax.device_put(stack_trees([plan_agent(solution, problem.dynamics.transitions)]))
    return Model(agents, problem.encoders, problem.config, {"seeds": [seed]})


def sample_bootstrap_fit(
    problem: Problem, data: exact.ExactData, step_weights: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Fits reweighted steps, with the centers of the priors redrawn.

    Args:
      problem: A problem for the exact algorithm.
      data: `exact.prepare_data(problem)`.
      step_weights: Each step's weight, shape [steps].
      rng: Draws the centers and the starting point.

    Returns:
      In encoded units, `mean`, `std` and the first group's `risk_adjusted`, shape [states, actions
      or 1], and `temperatures` and `risk_levels`, shape [groups].
    """
    data = exact.resample_data(data, problem, step_weights, rng)
    solution = cast_floats(_run_search(problem, data, int(rng.integers(2**31))), np.float32)
    return jax.device_get(_summarize_solution(solution))


@jax.jit
def _summarize_solution(solution: ExactSolution) -> dict[str, jax.Array]:
    risk_adjusted = {"risk_adjusted": solution.compute_risk_adjusted_rewards()[0, :-1]}
    moments = queries.compute_table_moments(solution)
    return moments | risk_adjusted | solution.group_parameters._asdict()


def _run_search(problem: Problem, data: exact.ExactData, seed: int) -> ExactSolution:
    """Uses the training loop's own compiled chunk, so that nothing compiles again."""
    algorithm, run_local_chunk = exact.build_algorithm(), DeviceLayout().map_over_devices(run_chunk)
    with algorithm.context():
        data = jax.device_put(data.for_refit())
        states = init_states(algorithm, problem, data, [seed])
        for _ in range(0, problem.config.steps, _CHUNK_ITERATIONS):
            states, _ = run_local_chunk(algorithm.update, states, data, _CHUNK_ITERATIONS)
            if np.asarray(states.search.finished).all():
                return jax.device_get(exact.get_estimate(unstack_tree(states)[0], data)[1])
    raise RunError(f"a refit did not converge within steps={problem.config.steps}")
