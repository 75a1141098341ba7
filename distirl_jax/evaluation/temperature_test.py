"""Tests the null model of any groups: they share a reward and differ only in temperature."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distirl_jax.algorithms import exact
from distirl_jax.algorithms.exact_estimates import to_exact_problem
from distirl_jax.algorithms.problem import Problem
from distirl_jax.data.arrays import take_rows
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.evaluation.exact_refits import fit_exact_model
from distirl_jax.evaluation.refits import Refits, to_bc_problem
from distirl_jax.evaluation.resampling import compute_sign_flip_p_value
from distirl_jax.evaluation.scoring import get_step_groups
from distirl_jax.inference import queries
from distirl_jax.inference.model import Model
from distirl_jax.tabular.frequencies import compute_corrected_policy

SIGNIFICANCE_LEVEL = 0.05
_TEMPERATURE_SCALES = 2.0 ** np.linspace(-6, 6, 97, dtype=np.float32)
_MAX_ROWS = 50_000


class FoldComparison(NamedTuple):
    """Each held-out step's log probability under both models, and the null model's temperatures."""

    full_log_probs: np.ndarray
    null_log_probs: np.ndarray
    temperatures: np.ndarray


def run_temperature_test(refits: Refits) -> dict[str, Any]:
    """Tests the stated risk measures against the null model, for the key `temperature_only`."""
    if refits.problem.mdp:
        return _run_test(refits, _compare_exact_fits, refits.folds)
    return _run_test(refits, _compare_networks, refits.folds[:1])


def run_group_difference_test(refits: Refits) -> dict[str, Any]:
    """Tests any difference between a finite problem's groups against the null model."""
    return _run_test(refits, _compare_with_counts, refits.folds)


def _run_test(
    refits: Refits, compare: Callable[[Refits, np.ndarray], FoldComparison], folds: list[np.ndarray]
) -> dict[str, Any]:
    """The null model is sufficient unless the full one predicts held-out clusters better."""
    results = refits.map_in_threads("temperature only", functools.partial(compare, refits), folds)
    full, null = np.hstack([(x.full_log_probs, x.null_log_probs) for x in results])
    lengths = refits.problem.demos.episode_lengths
    clusters = np.hstack(
        [np.repeat(refits.clusters.episode_clusters[x], lengths[x]) for x in folds]
    )
    # Under impossible="untried", both models may rule out a held-out step.
    is_possible = np.isfinite(full + null)
    full, null, clusters = full[is_possible], null[is_possible], clusters[is_possible]
    gains = np.bincount(np.unique_inverse(clusters).inverse_indices, full - null)
    p_value = compute_sign_flip_p_value(gains, refits.rng)
    log_temperatures = np.log([x.temperatures for x in results]).mean(axis=0)
    relative_temperatures = np.exp(log_temperatures - log_temperatures.mean()).tolist()
    names = refits.problem.encoders.groups.labels.tolist()
    return {
        "sufficient": p_value > SIGNIFICANCE_LEVEL,
        "p_value": p_value,
        "log_likelihood": float(null.mean()),
        "full_log_likelihood": float(full.mean()),
        "relative_temperatures": dict(zip(names, relative_temperatures, strict=True)),
        "split_by": refits.clusters.name,
        "units": len(gains),
    }


def _compare_exact_fits(refits: Refits, fold: np.ndarray) -> FoldComparison:
    """Both models are exact whatever the algorithm is, so that neither loses by its optimizer."""
    problem = to_exact_problem(refits.problem).select_episodes(~fold)
    null_model, temperatures = _fit_null_model(problem, refits.seed)
    full_model = fit_exact_model(problem, refits.seed)
    test_demos = refits.problem.demos.select(fold)
    full, null = (_compute_log_probs(model, test_demos) for model in (full_model, null_model))
    return FoldComparison(full, null, temperatures)


def _compare_with_counts(refits: Refits, fold: np.ndarray) -> FoldComparison:
    """The full model is the null model, corrected by each group's own counts."""
    problem = refits.problem.select_episodes(~fold)
    test_steps = refits.problem.select_episodes(fold).tabular_transitions
    model, temperatures = _fit_null_model(problem, refits.seed)
    groups, states, actions = np.indices(test_steps.shape).reshape(3, -1)
    null = queries.apply_in_batches(
        queries.compute_log_probs, model.agents, states, actions, groups
    )
    null = null.reshape(test_steps.shape).astype(float)
    full = compute_corrected_policy(np.exp(null), problem.tabular_transitions.count())
    with np.errstate(divide="ignore"):
        full_log_probs = np.log(full[test_steps.indices])
    return FoldComparison(full_log_probs, null[test_steps.indices], temperatures)


def _compare_networks(refits: Refits, fold: np.ndarray) -> FoldComparison:
    """The null model is one cloned policy, with a temperature for each group."""
    problem, demos = refits.problem, refits.problem.demos
    shared_problem = to_bc_problem(refits.first_fold_fit.problem).merge_groups()
    shared_model = refits.fit_model("shared policy", shared_problem)

    def compute_tempered_log_probs(rows: np.ndarray) -> np.ndarray:
        pairs = take_rows(demos.observations, rows), demos.actions[rows]
        return shared_model.compute_tempered_log_probs(*pairs, _TEMPERATURE_SCALES)

    groups = problem.encoders.group_index(demos)[demos.episode_index]
    is_held_out = fold[demos.episode_index]
    training_rows = refits.rng.permutation(np.flatnonzero(~is_held_out))[:_MAX_ROWS]
    totals = np.zeros((problem.encoders.groups.size, len(_TEMPERATURE_SCALES)))
    np.add.at(totals, groups[training_rows], compute_tempered_log_probs(training_rows))
    columns, test_rows = totals.argmax(axis=1), np.flatnonzero(is_held_out)
    test_log_probs = compute_tempered_log_probs(test_rows)
    null = test_log_probs[np.arange(len(test_rows)), columns[groups[test_rows]]]
    full = _compute_log_probs(refits.first_fold_fit.model, demos.select(fold))
    null -= shared_model.encoders.log_action_volume
    return FoldComparison(full, null, _TEMPERATURE_SCALES[columns])


def _fit_null_model(problem: Problem, seed: int) -> tuple[Model, np.ndarray]:
    model = fit_exact_model(problem, seed, exact.prepare_data(problem, temperature_only=True))
    return model, np.asarray(model.agents.group_parameters.temperatures)[0]


def _compute_log_probs(model: Model, demos: Demonstrations) -> np.ndarray:
    groups = get_step_groups(model, demos)
    return model.action_log_prob(demos.observations, demos.actions, group=groups).astype(float)
