"""Computes the diagnostics of a fit, as plain data. docs/evaluation.md describes the keys."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from distirl_jax.algorithms.problem import Problem
from distirl_jax.config import LEARNED_RISKS
from distirl_jax.data.arrays import take_rows
from distirl_jax.data.coverage import DataCoverage
from distirl_jax.data.episode_matching import hash_episodes
from distirl_jax.data.summary import summarize_demonstrations
from distirl_jax.distributed import is_primary_process
from distirl_jax.errors import ConvergenceWarning, DistIRLError, RunError
from distirl_jax.evaluation.calibration import apply_calibration
from distirl_jax.evaluation.choice_fit import compare_choices
from distirl_jax.evaluation.offline import (
    compute_held_out_metrics,
    match_training_episodes,
    record_untried_actions,
)
from distirl_jax.evaluation.refits import Refits
from distirl_jax.evaluation.return_distributions import compute_return_distributions
from distirl_jax.evaluation.reward_fit import compare_rewards
from distirl_jax.evaluation.reward_table import (
    BootstrapSamples,
    build_reward_table,
    get_reward_mask,
)
from distirl_jax.evaluation.statistics import compute_log_t_interval, compute_t_interval
from distirl_jax.evaluation.temperature_test import run_temperature_test
from distirl_jax.inference.diagnostics import Diagnostics
from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import (
    CONTRASTS,
    MEASURED,
    NO_REWARD,
    PRIOR_ONLY,
    format_convergence,
)
from distirl_jax.storage.run_directory import RunDirectory
from distirl_jax.tabular.grids import infer_grid_coordinates
from distirl_jax.tabular.pooling import has_distinct_risk_measures
from distirl_jax.training.capacity import translate_oom_errors
from distirl_jax.training.options import RunOptions

_SAMPLE_ROW_COUNT = 4096
_MIN_OUTCOMES = 10


def compute_diagnostics(
    model: Model, problem: Problem, options: RunOptions, directory: RunDirectory | None
) -> Model:
    """Runs the diagnostics' refits.

    Args:
      model: The trained model, with any diagnostics that its algorithm supplies.
      problem: Its problem.
      options: Supplies the progress callback.
      directory: Where the refits keep their checkpoints.

    Returns:
      The model with its diagnostics, its data coverage and its baseline.
    """
    if not model.converged:
        warnings.warn(format_convergence(model.diagnostics), ConvergenceWarning, stacklevel=1)
        config = dataclasses.replace(problem.config, held_out=0, bootstrap=0)
        problem = problem.with_config(config, test_data=None)
    # Every host runs the refits by itself, so that none waits long for another.
    reporting = (options.on_check, directory) if is_primary_process() else ()
    refits = Refits(problem, model.run_info["seeds"][0], *reporting)
    needs_baseline = problem.config.held_out or problem.test_data is not None
    model = dataclasses.replace(
        model,
        diagnostics=model.diagnostics | cast(Diagnostics, _diagnose_model(model, refits)),
        coverage=problem.compute_once(_compute_coverage),
        cloned=refits.fit_baseline("cloning, all", problem) if needs_baseline else None,
    )
    model = apply_calibration(record_untried_actions(model, problem))
    if problem.test_data is not None:
        metrics = _run_optional_diagnostic(functools.partial(_evaluate_test_data, model, problem))
        model.diagnostics["held_out"] = metrics
    return model


def _diagnose_model(model: Model, refits: Refits) -> dict[str, Any]:
    problem = refits.problem
    rows = np.random.default_rng(0).integers(len(problem.demos), size=_SAMPLE_ROW_COUNT)
    pairs = take_rows(problem.demos.observations, rows), problem.demos.actions[rows]
    rewards = [member.reward(*pairs) for member in model.members if "reward" in model.learned]
    has_spread = bool(rewards and rewards[0].std.any())
    outcomes = problem.encoders.rewards.encode(problem.demos.rewards)
    outcome_count = 0 if outcomes is None else int(np.isfinite(outcomes).sum())
    verdict = PRIOR_ONLY if rewards else NO_REWARD
    if has_spread:
        verdict = _get_verdict(problem, outcome_count)

    held_out = temperature_test = samples = None
    # Beside a test set, the fold is needed only to calibrate a network's policy.
    if refits.folds and (problem.test_data is None or not problem.encoders.finite):
        held_out = _run_optional_diagnostic(refits.evaluate_first_fold)
    if refits.folds and verdict == CONTRASTS:
        temperature_test = _run_optional_diagnostic(functools.partial(run_temperature_test, refits))
    if temperature_test and temperature_test["sufficient"]:
        verdict = PRIOR_ONLY
    if problem.config.spec.solves_mdp and problem.config.bootstrap:
        samples = _run_optional_diagnostic(refits.run_bootstrap)

    diagnostics = {
        "verdict": verdict,
        "has_spread": has_spread,
        "recorded_outcomes": outcome_count,
        "held_out": held_out,
        "temperature_only": temperature_test,
        "seed_agreement": {
            name: _compute_mean_correlation([getattr(reward, name) for reward in rewards])
            for name in ("mean", "std")
        },
        "bootstrap": samples and {"refits": len(samples["mean"]), "by": refits.clusters.name},
        "groups": _describe_groups(problem, model, samples),
        "cells": None,
        "num_cells": 0,
        "grid": None,
        "returns": None,
        "data": problem.compute_once(_summarize_data),
    }
    if not rewards or not model.converged:
        return diagnostics
    diagnostics["returns"] = compute_return_distributions(model, problem.demos)
    diagnostics["reward_fit"] = compare_rewards(model, problem.demos)
    if problem.mdp:
        steps = problem.tabular_transitions
        diagnostics |= compare_choices(model, problem) | {
            "cells": build_reward_table(problem, model, steps, verdict, samples),
            "num_cells": int(get_reward_mask(problem).sum()),
            "grid": infer_grid_coordinates(problem.encoders.labels[0], steps),
            "coordinates": problem.state_coordinates,
        }
    return diagnostics


def _compute_coverage(problem: Problem) -> DataCoverage:
    return DataCoverage.create(problem.demos, problem.encoders, problem.extra_data)


def _summarize_data(problem: Problem) -> dict[str, Any]:
    return summarize_demonstrations(problem.demos, problem.encoders, names=False)


def _evaluate_test_data(model: Model, problem: Problem) -> dict[str, Any]:
    """Scores the test episodes, except those that are also in the training data."""
    assert problem.test_data is not None
    seen = match_training_episodes(model, problem.test_data).seen
    if seen.all():
        raise RunError("every episode of test_data is in the training data")
    if seen.any():
        message = f"test_data: {seen.sum():,} episode(s) are in the training data, and are excluded"
        warnings.warn(message, stacklevel=1)
    test_data = problem.test_data.select(~seen)
    metrics = compute_held_out_metrics(model, model.cloned or model, test_data)
    digest = hashlib.sha256(np.sort(hash_episodes(test_data))).hexdigest()
    return metrics | {"split_by": "test_data", "episodes_digest": digest}


def _run_optional_diagnostic(diagnostic: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
    """Returns None with a warning if the diagnostic fails, so that the model is not lost."""
    try:
        with translate_oom_errors():
            result = diagnostic()
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(result) if not isinstance(x, str)):
            raise RunError("its result is not finite")
    except DistIRLError as error:
        warnings.warn(f"a diagnostic is skipped: {error}", stacklevel=4)
        return None
    return result


def _get_verdict(problem: Problem, outcome_count: int) -> str:
    if outcome_count >= _MIN_OUTCOMES:
        return MEASURED
    is_stated = not set(problem.group_risks) & set(LEARNED_RISKS)
    is_std_fitted = problem.features is None or problem.features.log_std is not None
    has_contrasts = is_stated and has_distinct_risk_measures(problem.hyperparameters)
    return CONTRASTS if has_contrasts and is_std_fitted else PRIOR_ONLY


def _compute_mean_correlation(per_seed: list[np.ndarray]) -> float | None:
    if len(per_seed) < 2 or not np.ptp(per_seed, axis=1).all():
        return None
    return float(np.corrcoef(per_seed)[np.triu_indices(len(per_seed), 1)].mean())


def _describe_groups(
    problem: Problem, model: Model, samples: BootstrapSamples | None
) -> dict[str, dict[str, Any]]:
    episode_groups = problem.encoders.group_index(problem.demos)
    learned = jax.device_get(getattr(model.agents, "group_parameters", None))
    if not model.converged:
        learned = None
    groups = {}
    for index, name in enumerate(problem.encoders.groups.labels.tolist()):
        risk = problem.group_risks[index]
        lengths = problem.demos.episode_lengths[episode_groups == index]
        groups[name] = group = {"risk": risk, "episodes": len(lengths), "steps": int(lengths.sum())}
        if learned is not None and risk in LEARNED_RISKS:
            group["level"] = level = float(learned.risk_levels[:, index].mean())
            if samples:
                limits = (0, 1) if risk == "learn:cvar" else (-np.inf, np.inf)
                interval = compute_t_interval(level, samples["risk_levels"][:, index])
                group["level_interval"] = interval.clip(*limits).tolist()
        if learned is not None and problem.config.temperature is None:
            temperature = learned.temperatures[:, index].mean() * problem.encoders.rewards.scale
            group["temperature"] = float(temperature)
            if samples:
                interval = compute_log_t_interval(temperature, samples["temperatures"][:, index])
                group["temperature_interval"] = interval.tolist()
    return groups
