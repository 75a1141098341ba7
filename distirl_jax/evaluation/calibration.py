"""Fitting the calibration of a model and its baseline, as part of the held-out diagnostic."""

import dataclasses
from typing import Any

import numpy as np

from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.evaluation import offline
from distirl_jax.evaluation.scoring import get_step_groups
from distirl_jax.inference.calibration import (
    TEMPERATURE_SCALES,
    Calibration,
    fit_calibration,
    mix_with_uniform,
)
from distirl_jax.inference.model import Model


def compute_calibrated_metrics(
    model: Model, baseline_model: Model, demos: Demonstrations
) -> dict[str, Any]:
    """Calibrates two single-seed policies on held-out episodes, and compares them there.

    The likelihoods are cross-fitted: each half of the steps uses the other half's calibration.

    Args:
      model: A model that was not fitted to `demos`.
      baseline_model: Its baseline.
      demos: The held-out episodes.

    Returns:
      The keys of `compute_held_out_metrics`, with `calibration` and `baseline_calibration`. A
      finite task has neither, because its policy is a table that cannot extrapolate.
    """
    if model.encoders.finite or len(demos) < 2:
        return offline.compute_held_out_metrics(model, baseline_model, demos)
    step_metrics, calibrations = [], {}
    for key, policy in (("calibration", model), ("baseline_calibration", baseline_model)):
        calibrations[key], log_likelihoods = cross_fit_calibration(policy, demos)
        step_metrics.append(
            offline.compute_step_metrics(policy, demos) | {"log_likelihood": log_likelihoods}
        )
    return offline.summarize_step_metrics(model, demos, *step_metrics) | calibrations


def apply_calibration(model: Model) -> Model:
    """Returns `model` with the calibrations of its held-out diagnostic, if that has any."""
    metrics = model.diagnostics.get("held_out") or {}
    if "calibration" not in metrics:
        return model
    baseline_model = model.cloned and _set_calibration(
        model.cloned, metrics["baseline_calibration"]
    )
    return _set_calibration(
        dataclasses.replace(model, cloned=baseline_model), metrics["calibration"]
    )


def _set_calibration(model: Model, calibration: Calibration) -> Model:
    return dataclasses.replace(model, run_info=model.run_info | {"calibration": calibration})


def cross_fit_calibration(model: Model, demos: Demonstrations) -> tuple[Calibration, np.ndarray]:
    """Returns the calibration on all steps, and each step's cross-fitted log-likelihood."""
    log_probs = model.compute_tempered_log_probs(
        demos.observations, demos.actions, TEMPERATURE_SCALES, group=get_step_groups(model, demos)
    )
    if demos.num_episodes > 1:
        is_first_half = demos.episode_index % 2 == 0
    else:
        is_first_half = np.arange(len(demos)) < len(demos) // 2
    log_likelihoods = np.empty(len(demos))
    for rows in (is_first_half, ~is_first_half):
        calibration = fit_calibration(log_probs[~rows], model.encoders)
        column = np.searchsorted(TEMPERATURE_SCALES, calibration["temperature_scale"])
        log_likelihoods[rows] = mix_with_uniform(
            log_probs[rows, column], calibration["uniform_weight"], model.encoders
        )
    log_likelihoods -= model.encoders.log_action_volume
    return fit_calibration(log_probs, model.encoders), log_likelihoods
