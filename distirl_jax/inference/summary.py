"""A fit's diagnostics as text, which claims no more than its verdict."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distirl_jax.inference.diagnostics import Diagnostics

PRIOR_ONLY = "prior only"
CONTRASTS = "contrasts, given the risks you stated"
MEASURED = "measured"
NO_REWARD = "no reward"
ASSUMED_GOAL = (
    "Most episodes terminate and none has a success mark, so the data does not say whether "
    "termination is the goal or a failure. The exported reward treats it as the goal; if it is a "
    "failure, such as a fall, fit with termination=failure (termination=goal confirms the default)."
)
BASELINE_NAMES = {"counting": "empirical frequencies", "cloning": "behaviour cloning"}

# A row of the reward table with fewer recorded rewards has no measured standard deviation.
MIN_ROW_OUTCOMES = 2

_MAX_LISTED = 20
_MIN_COMMON_VISITS = 10
# A sign-flip test on fewer clusters cannot reach 5%.
_MIN_CLUSTERS = 5
# In logits. Smaller choice offsets change probabilities by less than about 20%.
_MIN_REPORTED_OFFSET_SCALE = 0.2
_NO_HELD_OUT = "Held-out prediction: skipped. It needs test_data, or held_out and several episodes."
_METRIC_TITLES = {
    "log_likelihood": "Log-likelihood per step (higher is better)",
    "action_error": "Action error (lower is better)",
}
_STEP_COUNT_NOTES = {
    "untried_steps": 'Included: {:,} step(s) whose action impossible="untried" rules out.',
    "impossible_steps": "Excluded: {:,} step(s) whose action is masked.",
    "unknown_steps": "Excluded: {:,} step(s) with an unknown label.",
}
_CONVERGENCE_FAILURES = {
    "steps": "the search had not ended at the last step, so raise steps",
    "bellman_residual": "the Bellman equation is not solved, so lower the discount",
    "gradient_norm": "the gradient is not zero",
    "start_loss_gap": "no two starts reached the same minimum",
}


def format_summary(run_info: dict[str, Any], diagnostics: Diagnostics) -> str:
    """Describes a fit.

    Args:
      run_info: The model's `run_info`.
      diagnostics: Its diagnostics, which may be empty.

    Returns:
      Lines of at most 100 characters, with the results first. Each paragraph starts with its topic,
      and its other lines are indented.
    """
    if "demonstrator" in run_info:
        return f"A demonstrator, trained in its environment for {run_info['steps']:,} updates."
    if "steps" not in run_info:
        return "The baseline of another model, cloned from the same demonstrations."
    if "transitions" not in run_info:
        return f"Trained by a custom loop for {run_info['steps']:,} steps, without diagnostics."
    lines = []
    if not is_converged(diagnostics):
        lines.append(format_convergence(diagnostics))
    elif diagnostics:
        lines += _format_coefficients(diagnostics)
        if held_out := diagnostics["held_out"]:
            lines += format_held_out(held_out)
        lines.append(format_verdict(diagnostics))
        lines += _format_reward_checks(diagnostics)
        if diagnostics["verdict"] != NO_REWARD:
            lines += _format_groups(diagnostics["groups"])
        lines += _format_exact_fit(diagnostics)
        if not held_out:
            lines.append(_NO_HELD_OUT)
    lines += _format_training(run_info)
    if "choice_fit" in diagnostics and "converged" not in diagnostics:
        lines.append("States and actions are finite: algorithm=exact is faster and more accurate.")
    return wrap_lines(lines)


def wrap_lines(lines: Iterable[str]) -> str:
    """Joins `lines`, and wraps each at 100 characters with a hanging indent."""
    return "\n".join(
        textwrap.fill(
            line, 100, subsequent_indent="    " if line[0] == " " else "  ", break_on_hyphens=False
        )
        for line in lines
    )


def is_converged(diagnostics: Diagnostics) -> bool:
    """Returns False only for an exact fit that failed its convergence checks."""
    return diagnostics.get("converged", True)


def format_convergence(diagnostics: Diagnostics) -> str:
    """Returns whether an exact fit converged, with the evidence."""
    record = diagnostics["convergence"]
    residual, gradient_norm, loss_gap = (
        "unknown" if value is None else f"{value:.1e}"
        for value in (record["bellman_residual"], record["gradient_norm"], record["start_loss_gap"])
    )
    kink_note = " (the loss has kinks)" if record["has_kinks"] else ""
    evidence = (
        f"Bellman residual {residual}, gradient norm {gradient_norm}{kink_note}, loss gap between "
        f"the best two of {record['start_count']} starts {loss_gap}"
    )
    if diagnostics["converged"]:
        return f"Converged in {record['iterations']:,} iterations: {evidence}."
    reason = _CONVERGENCE_FAILURES[record["failed_checks"][0]]
    return f"NOT CONVERGED: {reason}. Do not use this fit's rewards. {evidence}."


def format_verdict(diagnostics: Diagnostics) -> str:
    """Returns the verdict on the reward's standard deviation, and what it means."""
    verdict, reward_table = diagnostics["verdict"], diagnostics["cells"]
    temperature_test = diagnostics["temperature_only"]
    if verdict == NO_REWARD:
        return "Reward: none. This algorithm learns only a policy."
    if not diagnostics["has_spread"]:
        return "Reward: deterministic, so it has no standard deviation."
    if verdict == MEASURED:
        meaning = f"It rests on {diagnostics['recorded_outcomes']:,} recorded rewards. "
        if reward_table:
            meaning += _format_outcome_coverage(reward_table, diagnostics["num_cells"])
        else:
            meaning += "Away from them it is extrapolated."
    elif temperature_test and temperature_test["sufficient"]:
        meaning = format_temperature_test(temperature_test)
        meaning += " So this fit is no evidence of any reward variance."
    elif verdict == PRIOR_ONLY:
        meaning = (
            "Choices under one risk measure identify the risk-adjusted reward, but cannot separate "
            "a high variance from a low mean. That takes recorded rewards (use_rewards) or groups "
            "with different risk measures (group_risk)."
        )
    else:
        meaning = (
            f"{format_temperature_test(temperature_test)} Only differences between standard "
            "deviations are identified; their level comes from the prior."
        )
    return f"Reward standard deviation: {verdict}. {meaning}".strip()


def get_identifiability_warning(diagnostics: Diagnostics) -> str | None:
    """Returns a clause that says why the standard deviation is not identified, or None."""
    if (diagnostics.get("temperature_only") or {}).get("sufficient"):
        return "for which there is no evidence: the groups may differ only in temperature"
    if diagnostics.get("has_spread") and diagnostics["verdict"] == PRIOR_ONLY:
        return "which is prior only"
    return None


def is_own_baseline(held_out: dict[str, Any]) -> bool:
    """Returns whether `diagnostics["held_out"]` compares behaviour cloning with itself."""
    return held_out["log_likelihood"] == held_out.get("baseline_log_likelihood")


def format_held_out(held_out: dict[str, Any]) -> Iterator[str]:
    """Yields the lines that describe `diagnostics["held_out"]`, or the same metrics of `assess`."""
    baseline = BASELINE_NAMES.get(held_out.get("baseline", ""))
    if is_own_baseline(held_out):
        baseline = None
    yield f"Held-out prediction: {format_likelihood_gain(held_out) if baseline else ''}"
    for name, title in _METRIC_TITLES.items():
        if name in held_out:
            value = held_out.get(f"baseline_{name}") if baseline else None
            against = "" if value is None else f", against {value:.4f} for {baseline}"
            yield f"  {title}: {held_out[name]:.4f}{against}."
    source = ""
    if split_by := held_out.get("split_by"):
        length = f" of {held_out['fit_steps']:,} steps" if "fit_steps" in held_out else ""
        source = f" that a separate fit{length} left out, split by {split_by}"
        source = " of test_data" if split_by == "test_data" else source
    yield f"  Measured on {held_out['episodes']:,} episode(s){source}."
    for name, template in _STEP_COUNT_NOTES.items():
        if name in held_out:
            yield f"  {template.format(held_out[name])}"


def format_likelihood_gain(held_out: dict[str, Any]) -> str:
    """Compares a model with its baseline. A difference needs an interval that excludes 0."""
    baseline, interval = BASELINE_NAMES[held_out["baseline"]], held_out.get("gain_interval")
    if held_out.get("calibrated") is False:
        return "The policy was not calibrated on held-out data, so rely on the action error."
    if interval is None:
        return f"Too little is held out to tell whether the policy differs from {baseline}."
    low, high = interval
    relation = "better than" if low > 0 else "worse than" if high < 0 else "about as well as"
    return (
        f"The policy predicts {relation} {baseline} (95% interval of the gain in log-likelihood "
        f"per step: {low:.3g} to {high:.3g})."
    )


def format_temperature_test(test: dict[str, Any] | None) -> str:
    """Describes `diagnostics["temperature_only"]`."""
    if test is None:
        return "Whether the groups differ only in temperature was not checked on held-out data."
    evidence = (
        f"held-out log-likelihood per step {test['log_likelihood']:.4f}, against "
        f"{test['full_log_likelihood']:.4f} for the full model; p = {test['p_value']:.2g} over "
        f"{test['units']} {test['split_by']}(s)"
    )
    if not test["sufficient"]:
        return f"A difference in temperature alone explains the groups less well ({evidence})."
    if test["units"] < _MIN_CLUSTERS:
        return f"Too little is held out to rule out a difference in temperature alone ({evidence})."
    temperatures = list(test["relative_temperatures"].items())[:_MAX_LISTED]
    return (
        f"The groups may differ only in temperature ({evidence}; relative temperatures "
        f"{', '.join(f'{name} {value:.2f}' for name, value in temperatures)})."
    )


def _format_outcome_coverage(reward_table: dict[str, list[Any]], row_count: int) -> str:
    names = "outcomes", "mean", "std", "recorded_mean", "recorded_std"
    columns = np.array([reward_table[name] for name in names], float)
    counts, mean, std, recorded_mean, recorded_std = columns
    errors = np.maximum(np.abs(mean - recorded_mean), np.abs(std - recorded_std))
    # An error counts if it is beyond sampling error, and large enough to matter.
    max_errors = recorded_std * (0.1 + 4 / np.sqrt(counts + 1)) + 0.01 * np.max(std + np.ptp(mean))
    text = ""
    if unmeasured_count := row_count - np.sum(counts >= MIN_ROW_OUTCOMES):
        text += f"{unmeasured_count:,} of {row_count:,} rows of the reward table have fewer than "
        text += "two, and are inferred from other rows, the choices and the prior. "
    if misfit_count := np.sum((counts >= _MIN_COMMON_VISITS) & (errors > max_errors)):
        text += f"In {misfit_count:,} rows the fit contradicts the outcomes, so the model is "
        text += "misspecified there: try risk=learn:wang, or use recorded_mean and recorded_std."
    return text


def _format_groups(groups: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, group in list(groups.items())[:_MAX_LISTED]:
        clauses = [f"{'' if 'level' in group else 'assumed '}risk measure {group['risk']}"]
        for key in ("level", "temperature"):
            if key in group:
                clauses.append(f"fitted {key} {group[key]:.3g}")
            if interval := group.get(f"{key}_interval"):
                clauses[-1] += f" (95% interval {interval[0]:.3g} to {interval[1]:.3g})"
        title = f"Group {name} ({group['steps']:,} steps)" if name else "Demonstrator"
        yield f"{title}: {', '.join(clauses)}."
    if len(groups) > _MAX_LISTED:
        yield f"{len(groups) - _MAX_LISTED} more groups are in the diagnostics."


def _format_exact_fit(diagnostics: Diagnostics) -> Iterator[str]:
    if "converged" not in diagnostics:
        return
    yield (
        f"Exact fit: total log-likelihood of the choices {diagnostics['log_likelihood']:,.3f}, "
        f"{diagnostics['parameter_count']:,} parameters, AIC {diagnostics['aic']:,.1f}, "
        f"BIC {diagnostics['bic']:,.1f}."
    )
    yield f"  {format_convergence(diagnostics)}"
    if (scale := diagnostics.get("choice_offset_scale") or 0) >= _MIN_REPORTED_OFFSET_SCALE:
        yield (
            f"  The recorded rewards do not explain the choices fully: the rest has a standard "
            f"deviation of {scale:.2g} in log-odds, and is in the policy but not in the rewards."
        )


def _format_coefficients(diagnostics: Diagnostics) -> Iterator[str]:
    if not (coefficients := diagnostics.get("coefficients")):
        return
    names = "feature", "estimate", "standard_error", "ci_low", "ci_high"
    rows = list(zip(*(coefficients[name] for name in names), strict=True))
    identified = [row for row in rows if row[1] is not None]
    yield f"Coefficients, as estimate ± standard error ({diagnostics['standard_errors']}):"
    for row in identified[:_MAX_LISTED]:
        yield "  {}: {:.5g} ± {:.4g} (95% interval {:.4g} to {:.4g}).".format(*row)
    if len(identified) > _MAX_LISTED:
        yield f"  {len(identified) - _MAX_LISTED} more are in model.coefficients."
    if unidentified := [row[0] for row in rows if row[1] is None]:
        yield f"  Not identified (collinear, or without effect): {', '.join(unidentified)}."


def _format_reward_checks(diagnostics: Diagnostics) -> Iterator[str]:
    if reward_fit := diagnostics.get("reward_fit"):
        yield (
            f"Correlation of the mean learned reward with the recorded reward: "
            f"{reward_fit['correlation']:.2f}, over {reward_fit['steps']:,} training steps."
        )
    agreement = diagnostics["seed_agreement"]
    if agreement["mean"] is not None:
        text = f"Correlation between seeds: {agreement['mean']:.2f} for the reward's mean"
        # Seeds that share a prior agree on a standard deviation that the data does not identify.
        if agreement["std"] is not None and not get_identifiability_warning(diagnostics):
            text += f", {agreement['std']:.2f} for its standard deviation"
        yield f"{text}."
    if reward_table := diagnostics["cells"]:
        row_type = "state-action pairs" if "action" in reward_table else "states"
        unlisted_count = diagnostics["num_cells"] - len(reward_table["visits"])
        visits = np.pad(reward_table["visits"], (0, unlisted_count))
        median = np.median(visits)
        yield f"Reward table: {len(visits):,} {row_type}, with a median of {median:,.0f} visits."
        if rare_count := np.sum(visits < _MIN_COMMON_VISITS):
            yield (
                f"  Rows with fewer than {_MIN_COMMON_VISITS} visits: {rare_count:,}, of which "
                f"{np.sum(visits == 0):,} were never visited."
            )
        if bootstrap := diagnostics["bootstrap"]:
            yield "  Intervals: {refits} bootstrap refits, resampled by {by}.".format_map(bootstrap)


def _format_training(run_info: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Training: {len(run_info['seeds'])} seed(s) on {run_info['transitions']:,} transitions in "
        f"{run_info['episodes']:,} episode(s); {run_info['seconds']:.0f} s on "
        f"{run_info['backend']}."
    )
    if extra_count := run_info.get("extra_transitions"):
        yield f"  It also used {extra_count:,} transitions of extra data."
    if env_step_count := run_info.get("env_steps"):
        yield f"  It also used {env_step_count:,} environment steps."
    if diverged := run_info.get("diverged"):
        yield f"  {len(diverged):,} more seed(s) diverged, and are excluded."
    if "replanned" in run_info:
        yield (
            f"  The policy was since replanned for {', '.join(run_info['replanned'])}. The "
            "diagnostics are those of the original fit."
        )
    if run_info.get("assumed_goal"):
        yield ASSUMED_GOAL
