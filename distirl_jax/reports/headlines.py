"""The few numbers that a report starts with, each with its label."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import BASELINE_NAMES, is_own_baseline
from distirl_jax.reports.run_figures import get_return_columns

MAX_RETURN_GROUPS = 6


class Headline(NamedTuple):
    """A number as text, what it measures, and its unit, interval or reference value."""

    label: str
    value: str
    detail: str


def iterate_headlines(model: Model, metrics: pd.DataFrame | None) -> Iterator[Headline]:
    """Yields the headline numbers that the run has, the most direct measure first.

    Args:
      model: A fitted model.
      metrics: The contents of its run's `metrics.csv`, if any.

    Yields:
      The headlines. Those of the original policy are omitted if the model was replanned.
    """
    diagnostics = model.diagnostics
    if "replanned" not in model.run_info:
        if metrics is not None:
            yield from _iterate_return_headlines(metrics, model.run_info["seeds"])
        if held_out := diagnostics.get("held_out"):
            yield from _iterate_held_out_headlines(held_out, model.encoders.actions.discrete)
    if "aic" in diagnostics:
        detail = f"{diagnostics['parameter_count']:,} parameters; AIC {diagnostics['aic']:,.1f}"
        yield Headline("Total log-likelihood", f"{diagnostics['log_likelihood']:,.1f}", detail)
    if reward_fit := diagnostics.get("reward_fit"):
        usage = "used in training" if model.config.use_rewards else "not used in training"
        detail = f"Pearson, learned with recorded ({usage}), over {reward_fit['steps']:,} steps"
        yield Headline("Reward correlation", f"{reward_fit['correlation']:.2f}", detail)
    if (correlation := diagnostics.get("seed_agreement", {}).get("mean")) is not None:
        detail = "Pearson correlation between the seeds' mean rewards"
        yield Headline("Seed agreement", f"{correlation:.2f}", detail)


def _iterate_return_headlines(metrics: pd.DataFrame, seeds: list[int]) -> Iterator[Headline]:
    metrics = metrics[metrics["seed"].isin(seeds)]
    for column, group in list(get_return_columns(metrics.columns).items())[:MAX_RETURN_GROUPS]:
        step = metrics.loc[metrics[column].notna(), "step"].max()
        returns = metrics.loc[metrics["step"] == step, column]
        if returns.empty:
            continue
        detail = f"in the environment, at training step {step:,}"
        if len(returns) > 1:
            low, high = _format_return(returns.min()), _format_return(returns.max())
            detail += f"; mean of {len(returns)} seeds, from {low} to {high}"
        label = f"Return of group {group}" if group else "Return"
        yield Headline(label, _format_return(returns.mean()), detail)


def _iterate_held_out_headlines(held_out: dict[str, Any], is_discrete: bool) -> Iterator[Headline]:
    error_unit = "fraction of wrong actions" if is_discrete else "MSE of actions scaled to ±1"
    rows = [("action_error", "Held-out action error", error_unit, ".3g")]
    if held_out.get("calibrated", True):
        rows.insert(0, ("log_likelihood", "Held-out log-likelihood", "nats per step", ".3f"))
    for key, label, detail, number_format in (row for row in rows if row[0] in held_out):
        if not is_own_baseline(held_out):
            baseline_value = format(held_out[f"baseline_{key}"], number_format)
            detail += f"; {baseline_value} for {BASELINE_NAMES[held_out['baseline']]}"
        yield Headline(label, format(held_out[key], number_format), detail)


def _format_return(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
