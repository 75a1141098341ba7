"""Figures of a choice model: its coefficients, and its fit to the observed choices."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from distirl_jax.errors import ConfigError
from distirl_jax.inference.model import Model
from distirl_jax.reports.drawing import BLUE, GRAY, create_panels, create_row_panels, set_labels

MAX_COEFFICIENTS = 60


def plot_coefficients(model: Model) -> Figure:
    """Plots the coefficients of a fit with `reward_features`, with their 95% intervals.

    Args:
      model: An exact fit with features.

    Returns:
      A figure with a row for each of the first 60 features.
    """
    if not (columns := model.diagnostics.get("coefficients")):
        raise ConfigError("this model has no coefficients; fit it with reward_features")
    table = pd.DataFrame(columns).set_index("feature").astype(float).head(MAX_COEFFICIENTS)
    figure, (panel,) = create_row_panels(table.index)
    rows = np.arange(len(table))
    panel.axvline(0, color=GRAY)
    panel.hlines(rows, table["ci_low"], table["ci_high"], color=BLUE)
    panel.plot(table["estimate"], rows, "o", color=BLUE, markersize=4)
    set_labels(panel, x="Coefficient")
    return figure


def plot_choice_fit(model: Model) -> Figure:
    """Plots observed against fitted choice probabilities.

    Args:
      model: A fit to finite states and actions.

    Returns:
      A point for each group, state and action, whose area grows with the state's visits.
    """
    if not (columns := model.diagnostics.get("choice_fit")):
        raise ConfigError("this model has no choice frequencies; they require a finite task")
    table = pd.DataFrame(columns)
    areas = 3 + 60 * table["state_visits"] / table["state_visits"].max()
    figure, (panel,) = create_panels(1, panel_size=(3.0, 3.0))
    panel.axline((0, 0), slope=1, color=GRAY, zorder=0)
    panel.scatter(table["fitted"], table["observed"], areas, color=BLUE, alpha=0.45, linewidths=0)
    panel.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal")
    set_labels(panel, x="Fitted probability", y="Observed frequency")
    return figure
