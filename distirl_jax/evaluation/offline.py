"""Evaluation without a simulator, on recorded episodes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy  # Its submodules load on first use, which keeps scipy.stats out of the import time.

from distirl_jax.algorithms.problem import Problem
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.episode_matching import EpisodeMatches
from distirl_jax.errors import DataError
from distirl_jax.evaluation.resampling import get_group_and_subject_indices
from distirl_jax.evaluation.scoring import get_step_groups, select_known_steps
from distirl_jax.evaluation.statistics import compute_clustered_interval, probability_of_improvement
from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import format_held_out, wrap_lines

type StepMetrics = dict[str, np.ndarray]

_MIN_RANKED_EPISODES = 3
_METRIC_NAMES = ("log_likelihood", "action_error")


@dataclasses.dataclass(frozen=True)
class Assessment:
    """The result of `assess`. A value is None where the model or the data cannot supply it.

    Attributes:
      held_out: The metrics of the model and its baseline, with the keys of
        `diagnostics["held_out"]`. If `unseen` is 0, they are that diagnostic itself.
      episodes: Number of episodes.
      unseen: Number of episodes that match no training episode. None if that cannot be verified
        for all of them.
      return_correlation: Spearman's, over episodes, of the mean learned reward with the return.
      success_auc: The probability that a successful episode has a higher mean learned reward than
        a failed one.
      seen: Number of episodes that match a training episode, and are excluded from `held_out`.
    """

    held_out: dict[str, Any] | None
    episodes: int
    unseen: int | None
    return_correlation: float | None
    success_auc: float | None
    seen: int

    def summary(self) -> str:
        """Formats the assessment as text."""
        return wrap_lines([*self._format_action_metrics(), *self._format_ranking()])

    def _format_action_metrics(self) -> Iterator[str]:
        if self.held_out is None:
            yield (
                f"Held-out prediction: skipped. All {self.episodes:,} episode(s) match the "
                "training data; give others."
            )
            return
        yield from format_held_out(self.held_out)
        if self.seen == self.episodes:
            yield (
                f"  That is the run's own diagnostic, because all {self.seen:,} given episode(s) "
                "match the training data."
            )
        elif self.seen:
            yield f"  Excluded: {self.seen:,} episode(s) that match the training data."
        if self.unseen is None:
            yield "  The model cannot verify that the episodes are new."

    def _format_ranking(self) -> Iterator[str]:
        if self.return_correlation is None and self.success_auc is None:
            return
        yield f"Ranking of all {self.episodes:,} episode(s) by their mean learned reward:"
        if self.return_correlation is not None:
            yield f"  Spearman correlation with the recorded return: {self.return_correlation:.3f}."
        if self.success_auc is not None:
            yield f"  Probability that a success ranks above a failure: {self.success_auc:.3f}."
            if self.success_auc <= 0.5:
                yield "  That ranking is no better than chance."


def assess(model: Model, demos: Demonstrations, *, group: str | None = None) -> Assessment:
    """Evaluates a model's actions against its baseline's, and its reward's ranking of episodes.

    Args:
      model: The model to evaluate.
      demos: Recorded episodes. The action metrics exclude those that match the training data.
      group: The group whose policy is used. By default, each episode's own.

    Returns:
      The metrics, with a `summary()`.
    """
    model.require_convergence()
    seen, uncertain = match_training_episodes(model, demos)
    if seen.all():
        held_out = get_held_out_metrics(model)
    else:
        baseline = model if model.config.algorithm == "bc" else model.cloned
        held_out = compute_held_out_metrics(model, baseline, demos.select(~seen), group)
    return Assessment(
        held_out,
        demos.num_episodes,
        None if uncertain.any() else int(np.sum(~seen)),
        *_compute_ranking_metrics(model, demos),
        seen=int(seen.sum()),
    )


def match_training_episodes(model: Model, demos: Demonstrations) -> EpisodeMatches:
    """Finds the episodes of `demos` that `model` was fitted to."""
    if model.coverage is None:
        return EpisodeMatches.create_unknown(demos.num_episodes)
    return model.coverage.match_episodes(demos, model.encoders)


def is_uncalibrated(model: Model) -> bool:
    """Returns whether `model` is a network whose likelihood was not calibrated on held-out data."""
    return not model.encoders.finite and "calibration" not in model.run_info


def get_held_out_metrics(model: Model) -> dict[str, Any] | None:
    """Returns `diagnostics["held_out"]`, or None if the policy has since been replanned."""
    return None if "replanned" in model.run_info else model.diagnostics.get("held_out")


def record_untried_actions(model: Model, problem: Problem) -> Model:
    """Returns `model`, with `untried_action_count` if `problem` has `impossible="untried"`.

    That diagnostic is the mean number of actions that are ruled out in a demonstrated state.
    """
    if not (problem.mdp and problem.mdp.excludes_untried):
        return model
    visits = problem.tabular_transitions.count().sum(axis=(0, 2))
    count = float(np.average(np.sum(~problem.mdp.action_mask, axis=1), weights=visits))
    diagnostics = model.diagnostics | {"untried_action_count": count}
    return dataclasses.replace(model, diagnostics=diagnostics)


def compute_held_out_metrics(
    model: Model, baseline_model: Model | None, demos: Demonstrations, group: str | None = None
) -> dict[str, Any]:
    """Compares two policies on episodes that neither was fitted to.

    Args:
      model: The model to evaluate.
      baseline_model: The model to compare it with, if any.
      demos: The episodes.
      group: The group whose policy is used. By default, each episode's own.

    Returns:
      The keys of `diagnostics["held_out"]`, except `split_by`. If the model's likelihood is not
      calibrated, `calibrated` is present and false.
    """
    models = [model] if baseline_model is None else [model, baseline_model]
    # The baseline has the model's action mask.
    step_metrics = [
        include_untried_steps(compute_step_metrics(x, demos, group), model) for x in models
    ]
    metrics = summarize_step_metrics(model, demos, *step_metrics)
    return metrics | {"calibrated": False} if is_uncalibrated(model) else metrics


def summarize_step_metrics(
    model: Model, demos: Demonstrations, metrics: StepMetrics, baseline: StepMetrics | None = None
) -> dict[str, Any]:
    """Averages step metrics over the steps to which both policies give a positive probability.

    Args:
      model: Determines the baseline's name.
      demos: The steps. The gain's interval is clustered by their subjects, or else episodes.
      metrics: The result of `compute_step_metrics` for the model.
      baseline: The same for its baseline, if it has one.

    Returns:
      The means, the counts of excluded and untried steps and, with a baseline, `gain_interval`.
    """
    gains = metrics["log_likelihood"]
    combined = gains if baseline is None else gains + baseline["log_likelihood"]
    valid = np.isfinite(combined)
    if not valid.any():
        raise DataError("every action of these episodes is masked or has an unknown label")
    summary: dict[str, Any] = {name: float(metrics[name][valid].mean()) for name in _METRIC_NAMES}
    masks = {"impossible_steps": np.isneginf(combined), "unknown_steps": np.isnan(combined)}
    masks["untried_steps"] = valid & metrics.get("is_untried", False)
    summary |= {name: int(mask.sum()) for name, mask in masks.items() if mask.any()}
    if baseline is not None:
        subjects = get_group_and_subject_indices(demos)[1]
        clusters = subjects[demos.episode_index] if subjects.any() else demos.episode_index
        gains = gains[valid] - baseline["log_likelihood"][valid]
        summary |= {
            f"baseline_{name}": float(baseline[name][valid].mean()) for name in _METRIC_NAMES
        }
        summary["baseline"] = "counting" if model.encoders.finite else "cloning"
        summary["gain_interval"] = compute_clustered_interval(gains, clusters[valid])
    return summary | {"episodes": demos.num_episodes, "steps": len(demos)}


def compute_step_metrics(
    model: Model, demos: Demonstrations, group: str | None = None
) -> StepMetrics:
    """Computes each step's metrics under each seed's own policy, and averages them over seeds.

    The pooled policy is not used, because pooling alone would make the model with more seeds win.

    Args:
      model: The model to evaluate.
      demos: The steps.
      group: The group whose policy is used. By default, each episode's own.

    Returns:
      `log_likelihood` and `action_error`, each of shape [steps], with NaN for an unknown label.
    """
    known = select_known_steps(model, demos)
    groups = get_step_groups(model, demos, group, known.mask)
    log_probs, errors = np.where(np.stack([known.mask] * 2), 0.0, np.nan)
    for member in model.members:
        predicted = member.act(known.observations, group=groups)
        errors[known.mask] += _compute_action_errors(model, predicted, known.actions)
        log_probs[known.mask] += member.action_log_prob(
            known.observations, known.actions, group=groups
        )
    seed_count = len(model.members)
    return {"log_likelihood": log_probs / seed_count, "action_error": errors / seed_count}


def include_untried_steps(metrics: StepMetrics, model: Model) -> StepMetrics:
    """Gives a likelihood to the steps that `impossible="untried"` rules out.

    Omitting them would credit a model for ruling out actions that do occur. Its policy instead
    gives those steps their observed frequency, divided equally among a state's untried actions.

    Args:
      metrics: The result of `compute_step_metrics`.
      model: The model whose action mask the policy has.

    Returns:
      The metrics and the mask `is_untried`, or `metrics` itself if no step is untried.
    """
    log_likelihoods = metrics["log_likelihood"]
    is_untried = np.isneginf(log_likelihoods)
    if "untried_action_count" not in model.diagnostics or not is_untried.any():
        return metrics
    fraction = is_untried.sum() / np.sum(~np.isnan(log_likelihoods))
    untried_probability = fraction / max(model.diagnostics["untried_action_count"], 1)
    log_likelihoods = np.where(is_untried, 0, log_likelihoods)
    log_likelihoods += np.log(np.where(is_untried, untried_probability, 1 - fraction))
    return metrics | {"log_likelihood": log_likelihoods, "is_untried": is_untried}


def _compute_action_errors(model: Model, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns 1 for a wrong label, or the mean squared error with `actual` scaled to [−1, 1]."""
    encoder = model.encoders.actions
    if encoder.discrete:
        return encoder.encode(predicted)[0] != encoder.encode(actual)[0]
    predicted, actual = (np.reshape(x, (len(actual), -1)) for x in (predicted, actual))
    # Not the model's own bounds, which differ between the models of a comparison.
    half_ranges = np.ptp(actual, axis=0) / 2
    return np.mean(((predicted - actual) / np.where(half_ranges > 0, half_ranges, 1)) ** 2, axis=1)


def _compute_ranking_metrics(
    model: Model, demos: Demonstrations
) -> tuple[float | None, float | None]:
    """Ranks by the mean reward. Its offset is arbitrary, so its sum would rank episode lengths."""
    if "reward" not in model.learned:
        return None, None
    known, rewards = select_known_steps(model, demos), np.zeros(len(demos))
    rewards[known.mask] = model.reward(known.observations, known.actions).mean
    step_counts = demos.episode_sums(known.mask)
    mean_rewards = demos.episode_sums(rewards) / np.maximum(step_counts, 1)
    correlation = auc = None
    if demos.rewards is not None:
        has_return = (step_counts > 0) & (demos.episode_sums(~np.isnan(demos.rewards)) > 0)
        returns = demos.episode_sums(np.nan_to_num(demos.rewards))
        samples = mean_rewards[has_return], returns[has_return]
        if has_return.sum() >= _MIN_RANKED_EPISODES and np.ptp(samples, axis=1).all():
            correlation = float(scipy.stats.spearmanr(*samples).statistic)
    if demos.successes is not None:
        successes = mean_rewards[(step_counts > 0) & demos.successes]
        failures = mean_rewards[(step_counts > 0) & ~demos.successes]
        if len(successes) and len(failures):
            auc = probability_of_improvement(successes, failures)
    return correlation, auc
