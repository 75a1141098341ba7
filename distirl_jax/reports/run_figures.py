"""Figures of runs: training curves, return distributions, held-out likelihood and comparisons."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from distirl_jax.errors import ConfigError
from distirl_jax.evaluation.return_distributions import LEVELS
from distirl_jax.inference.model import Model
from distirl_jax.reports.drawing import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    Margins,
    create_panels,
    create_row_panels,
    format_label,
    measure_width,
    set_labels,
)
from distirl_jax.training.loop import RETURN_METRIC

_MAX_CURVES = 16
# In nats per step. A narrower axis would make a negligible difference look large.
_MIN_AXIS_HALF_WIDTH = 0.02
# Each column's axis label, and the value that means no difference.
_COMPARISON_COLUMNS = {
    "gain": ("Log-likelihood gain over the baseline", 0.0),
    "iqm": ("Interquartile mean return", None),
    "improvement": ("Probability of improvement over the first run", 0.5),
    "aic": ("AIC; lower is better", None),
}


def plot_curves(metrics: pd.DataFrame) -> Figure:
    """Plots training curves: the first 16 seeds, and the median of all.

    Args:
      metrics: The contents of a run's `metrics.csv`.

    Returns:
      A figure with a panel for each metric.
    """
    names = metrics.columns.drop(["step", "seed", "searching"], errors="ignore")
    panel_size = (2.4, 1.3) if len(names) > 1 else (5.0, 2.2)
    figure, panels = create_panels(len(names), 3, panel_size)
    for panel, name in zip(panels, names, strict=True):
        # A metric may be logged at only some of the steps.
        curves = metrics.pivot(index="step", columns="seed", values=name).dropna(how="all")
        curves = curves.where(np.isfinite(curves))
        steps, medians = curves.index.to_numpy(), curves.median(axis=1).to_numpy()
        panel.plot(steps, curves.to_numpy()[:, :_MAX_CURVES], color=BLUE, alpha=0.35, linewidth=0.8)
        panel.plot(steps, medians, color=BLUE, marker="." if len(curves) < 30 else "")
        panel.locator_params("x", integer=True)
        set_labels(panel, _format_metric_title(name), "Training step")
    return figure


def get_return_columns(names: Iterable[str]) -> dict[str, str]:
    """Maps each of the metrics `names` that is a return in the environment to its group, or ""."""
    parts = {name: name.partition("/") for name in names}
    return {name: group for name, (prefix, _, group) in parts.items() if prefix == RETURN_METRIC}


def plot_returns(model: Model) -> Figure:
    """Plots the demonstrator's and the learner's return distributions, and the dominance violation.

    Args:
      model: A model with a reward.

    Returns:
      A figure with the two cumulative distribution functions for each group.
    """
    model.require("reward")
    if not (groups := model.diagnostics.get("returns")):
        raise ConfigError("this model was stored without its return distributions; refit it")
    figure, panels = create_panels(
        len(groups), 3, (2.4, 1.9) if len(groups) > 1 else (4.5, 2.0), Margins(top=0.5)
    )
    for panel, (group, quantiles) in zip(panels, groups.items(), strict=True):
        expert, learner = np.array(quantiles["demonstrator"]), np.array(quantiles["learner"])
        upper = np.maximum(learner, expert)
        panel.plot(expert, LEVELS, color=ORANGE, linewidth=2.5, label="Demonstrator")
        panel.plot(learner, LEVELS, color=BLUE, linewidth=1.2, linestyle="--", label="Learner")
        panel.fill_betweenx(LEVELS, expert, upper, color=RED, alpha=0.5, lw=0, label="Violation")
        title = f"Dominance violation {np.mean(upper - expert):.2g}"
        title = f"Group {format_label(group)}\n{title}" if group else title
        x_label = f"Learned return over {model.config.window} steps"
        set_labels(panel, title, x_label, "Cumulative probability")
    panels[0].legend(fontsize=8, frameon=False, loc="upper left")
    return figure


def plot_held_out(model: Model) -> Figure:
    """Plots the held-out log-likelihood of the model and of its baseline.

    Args:
      model: A model with `diagnostics["held_out"]`.

    Returns:
      A figure with both values, and the 95% interval of their difference.
    """
    if not (metrics := model.diagnostics.get("held_out")):
        raise ConfigError("nothing was held out of this fit")
    figure, (panel,) = create_row_panels(["This model", "Baseline"])
    baseline_value = metrics["baseline_log_likelihood"]
    panel.axvline(baseline_value, color=GRAY)
    if interval := metrics.get("gain_interval"):
        panel.plot(baseline_value + np.array(interval), [0, 0], color=BLUE)
    panel.scatter([baseline_value, metrics["log_likelihood"]], [1, 0], c=[ORANGE, BLUE], zorder=3)
    panel.update_datalim([(baseline_value + sign * _MIN_AXIS_HALF_WIDTH, 0) for sign in (-1, 1)])
    panel.margins(x=0.15)
    set_labels(panel, x="Held-out log-likelihood (nats per step); higher is better")
    return figure


def plot_risk_frontier(frontier: Mapping[str, Any]) -> Figure:
    """Plots mean return against tail risk, for policies that were replanned at several risks.

    Args:
      frontier: A replanned model's `diagnostics["risk_frontier"]`: a list each of the `risk`
        measures, their policies' `mean` return and `tail` return, which counts only the
        worst `tail_level` of each step's reward distribution.

    Returns:
      A figure with a point for each risk measure, joined in the given order.
    """
    risks = [format_label(risk) for risk in frontier["risk"]]
    legend_width = measure_width(risks) + 0.6
    figure, (panel,) = create_panels(1, 1, (3.6, 2.8), Margins(top=0.2), legend_width)
    panel.plot(frontier["tail"], frontier["mean"], color=GRAY)
    # A legend, because labels at the points overlap where risk levels give the same policy.
    colors = colormaps["viridis"](np.linspace(0.9, 0, len(risks)))
    for *point, risk, color in zip(frontier["tail"], frontier["mean"], risks, colors, strict=True):
        panel.plot(*point, "o", color=color, label=risk)
    panel.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    panel.margins(0.1)
    x_label = f"Tail return (each step's worst {100 * frontier['tail_level']:g}%); higher is safer"
    set_labels(panel, x=x_label, y="Mean return")
    return figure


def plot_comparison(table: pd.DataFrame) -> Figure:
    """Plots a comparison of runs.

    Args:
      table: The result of `compare`.

    Returns:
      A figure with a panel for each statistic, with its 95% intervals.
    """
    names = [name for name in _COMPARISON_COLUMNS if name in table]
    figure, panels = create_row_panels(table["run"], len(names))
    rows = np.arange(len(table))
    for panel, name in zip(panels, names, strict=True):
        x_label, null_value = _COMPARISON_COLUMNS[name]
        if null_value is not None:
            panel.axvline(null_value, color=GRAY)
        if f"{name}_low" in table:
            panel.hlines(rows, table[f"{name}_low"], table[f"{name}_high"], color=BLUE)
        panel.plot(table[name], rows, "o", color=BLUE)
        set_labels(panel, x=x_label)
    return figure


def _format_metric_title(name: str) -> str:
    if (group := get_return_columns([name]).get(name)) is not None:
        return f"Return of group {format_label(group, 18)}" if group else "Return"
    title = "KL to the prior" if name == "kl" else name.replace("_", " ").capitalize()
    return format_label(title, 36)
