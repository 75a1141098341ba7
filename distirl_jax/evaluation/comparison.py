"""A comparison of several models in one table."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.envs.rollouts import EnvFactory
from distirl_jax.errors import ConfigError, DataError
from distirl_jax.evaluation import offline
from distirl_jax.evaluation.likelihood_ratio import compute_likelihood_ratio_tests
from distirl_jax.evaluation.online import evaluate
from distirl_jax.evaluation.statistics import (
    compute_bootstrap_interval,
    compute_interquartile_mean,
    probability_of_improvement,
)
from distirl_jax.inference.model import Model

type Row = dict[str, Any]

# With fewer seeds, one run beats another by chance too often to estimate a probability.
_MIN_SEEDS = 3
_RESAMPLE_COUNT = 2000


def compare(
    models: Mapping[str, Model],
    *,
    env: EnvFactory | None = None,
    data: Demonstrations | None = None,
    group: str | None = None,
    episodes: int = 20,
    seed: int = 1000,
) -> pd.DataFrame:
    """Compares models by their likelihood or by their returns.

    Without `env` and `data`, it shows each fit's own held-out likelihood, and its `gain` over that
    fit's baseline. Exact fits to the same data then also get their information criteria. If the
    held-out fits were shortened unequally, `fit_steps` has their lengths, and only `gain` compares.

    Args:
      models: Two or more models by name. The first is the reference.
      env: Compare returns in this environment. `improvement` is the probability that a seed's mean
        return exceeds that of a seed of the reference; it requires three seeds of each.
      data: Compare likelihoods on these episodes, except those that any model was fitted to. `gain`
        is then over the reference.
      group: The group whose policy is used, if the models have several.
      episodes: With `env`, the number of episodes for each policy.
      seed: With `env`, the reset seed of the first episode.

    Returns:
      A row for each model, with 95% intervals in the columns `*_low` and `*_high`. Its
      `attrs["likelihood_ratio_tests"]` has a dict for each pair of fits with nested features.
    """
    if len(models) < 2:
        raise ConfigError(f"a comparison takes two runs or more, got {len(models)}")
    for name, model in models.items():
        if not model.converged:
            raise ConfigError(f"{name} has not converged, so it cannot be compared")
    sections = [[{"run": name} for name in models]]
    if data is not None:
        sections.append(_compare_likelihoods(models, data, group))
    if env is not None:
        sections.append(_compare_returns(models, env, group=group, episodes=episodes, seed=seed))
    if data is None and env is None:
        criteria = _get_information_criteria(models)
        try:
            sections += [_compare_diagnostics(models), criteria]
        except ConfigError:
            if not criteria:
                raise
            sections.append(criteria)
    table = pd.concat(map(pd.DataFrame, sections), axis=1)
    table.attrs["likelihood_ratio_tests"] = compute_likelihood_ratio_tests(models)
    return table


def _get_information_criteria(models: Mapping[str, Model]) -> list[Row]:
    """Returns no rows unless all models are exact fits of the same observations."""
    fits = [x for x in models.values() if "aic" in x.diagnostics and "replanned" not in x.run_info]
    datasets = {(*_get_data_identity(x), x.config.use_rewards) for x in fits}
    if len(fits) < len(models) or len(datasets) > 1:
        return []
    return [
        {"total_log_likelihood": x.diagnostics["log_likelihood"]}
        | {name: x.diagnostics[name] for name in ("parameter_count", "aic", "bic")}
        for x in fits
    ]


def _get_data_identity(model: Model) -> tuple[Any, ...]:
    return model.coverage and model.coverage.episodes.tobytes(), model.run_info["transitions"]


def _compare_diagnostics(models: Mapping[str, Model]) -> list[Row]:
    splits: set[tuple[Any, ...]] = set()
    rows, short_step_counts = [], []
    for name, model in models.items():
        if not (metrics := offline.get_held_out_metrics(model)):
            raise ConfigError(f"{name} has no held-out likelihood; give an environment or data")
        split = model.run_info["seeds"][0], model.config.held_out, metrics["split_by"]
        sizes = model.encoders.groups.size, metrics["episodes"], metrics.get("steps")
        if digest := metrics.get("episodes_digest"):
            # The training data matters only through the steps that a model cannot score.
            excludes_steps = "unknown_steps" in metrics or "impossible_steps" in metrics
            splits.add((_get_data_identity(model) if excludes_steps else None, digest, None))
        else:
            splits.add((_get_data_identity(model), split, sizes))
        rows.append(_to_likelihood_row(metrics))
        short_step_counts.append(metrics.get("fit_steps"))
    if len(splits) > 1:
        raise ConfigError(
            "these runs held out different episodes, as their data, test_data, groups, seed, "
            "held_out or package version differ; compare them in an environment, or on other data"
        )
    if len(set(short_step_counts)) > 1:
        warnings.warn(
            "some held-out fits stopped early, which lowers their likelihood, so compare only the "
            "gains; for fits of full length, set held_out when training",
            stacklevel=3,
        )
        for row, step_count, model in zip(rows, short_step_counts, models.values(), strict=True):
            row["fit_steps"] = step_count or model.config.steps
    return rows


def _compare_likelihoods(
    models: Mapping[str, Model], data: Demonstrations, group: str | None
) -> list[Row]:
    matches = [offline.match_training_episodes(model, data) for model in models.values()]
    seen, uncertain = np.any(matches, axis=0)
    if seen.all():
        raise DataError("a run was fitted to every one of these episodes; give others, or no data")
    if uncertain_count := np.sum(uncertain & ~seen):
        message = f"cannot verify that {uncertain_count:,} episode(s) are not in the training data"
        warnings.warn(message, stacklevel=3)
    if names := [name for name, model in models.items() if offline.is_uncalibrated(model)]:
        message = f"not calibrated on held-out data, so rely on action_error: {', '.join(names)}"
        warnings.warn(message, stacklevel=3)
    data = data.select(~seen)
    per_model = [
        offline.include_untried_steps(offline.compute_step_metrics(model, data, group), model)
        for model in models.values()
    ]
    # Every model is scored on the same steps: NaN and −inf propagate, and the other terms are 0.
    exclusions = sum(
        np.where(np.isfinite(x["log_likelihood"]), 0, x["log_likelihood"]) for x in per_model
    )
    reference = per_model[0] | {"log_likelihood": per_model[0]["log_likelihood"] + exclusions}
    reference_name = next(iter(models))
    return [
        _to_likelihood_row(
            offline.summarize_step_metrics(model, data, metrics, reference)
            | {"baseline": reference_name}
        )
        for model, metrics in zip(models.values(), per_model, strict=True)
    ]


def _to_likelihood_row(metrics: Row) -> Row:
    low, high = metrics.get("gain_interval") or (np.nan, np.nan)
    gain = metrics["log_likelihood"] - metrics["baseline_log_likelihood"]
    row = {
        name: metrics.get(name)
        for name in ("episodes", "action_error", "log_likelihood", "baseline")
    }
    count_names = "impossible_steps", "unknown_steps", "untried_steps"
    row |= {name: metrics[name] for name in count_names if name in metrics}
    return row | {"gain": gain, "gain_low": low, "gain_high": high}


def _compare_returns(models: Mapping[str, Model], env: EnvFactory, **options: Any) -> list[Row]:
    per_model = [evaluate(model, env, **options).returns for model in models.values()]
    reference, rows = per_model[0], []
    for index, returns in enumerate(per_model):
        row = {"seeds": len(returns), "mean": returns.mean()}
        row |= _estimate_with_interval("iqm", compute_interquartile_mean, returns)
        if index > 0 and min(len(returns), len(reference)) >= _MIN_SEEDS:
            row |= _estimate_with_interval("improvement", _compute_improvement, returns, reference)
        rows.append(row)
    return rows


def _compute_improvement(returns: np.ndarray, reference: np.ndarray) -> float:
    return probability_of_improvement(returns.mean(axis=1), reference.mean(axis=1))


def _estimate_with_interval(name: str, statistic: Callable[..., float], *returns: Any) -> Row:
    low, high = compute_bootstrap_interval(statistic, *returns, resample_count=_RESAMPLE_COUNT)
    return {name: statistic(*returns), f"{name}_low": low, f"{name}_high": high}
