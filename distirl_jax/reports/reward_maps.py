"""A finite task's reward: as a state-by-action heat map, on a grid, or at given coordinates."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distirl_jax.inference.model import Model
from distirl_jax.reports.drawing import (
    GRAY,
    MAP_MARGINS,
    add_colorbar,
    create_panels,
    format_label,
    get_color_options,
    measure_width,
    set_labels,
    set_tick_labels,
)
from distirl_jax.reports.reward_statistics import build_visited_table, get_statistic_titles

MAX_LABELS = 60
_EXTREME_COUNT = 5
_MAX_ACTION_PANELS = 6
_MAX_ANNOTATED_GRID_SIZE = 10
_MAX_FIGURE_WIDTH = 11


def plot_reward_matrix(model: Model) -> Figure:
    """Draws a heat map of states by actions for each statistic."""
    table, titles = build_visited_table(model), get_statistic_titles(model)
    state_labels, action_labels = model.encoders.labels
    has_actions = "action" in (model.diagnostics["cells"] or {})
    extremes = select_extreme_rows(table, list(titles), _EXTREME_COUNT)
    states = _select_labels(state_labels, table, extremes, "state")
    actions = _select_labels(
        action_labels if has_actions else action_labels[:1], table, extremes, "action"
    )
    state_texts = [format_label(state) for state in states]
    action_texts = [format_label(action) for action in actions] if has_actions else ["any"]
    width, height = max(0.11 * len(actions) + 0.6, 1.9), 0.11 * len(states) + 1.2
    margins = MAP_MARGINS._replace(left=measure_width(state_texts) + 0.4)
    action_width = measure_width(action_texts)
    is_rotated = action_width + 0.05 > width / len(actions)
    if is_rotated:
        margins = margins._replace(bottom=action_width + 0.4)
    column_count = max(int(_MAX_FIGURE_WIDTH // (width + margins.left + margins.right)), 1)
    figure, panels = create_panels(len(titles), column_count, (width, height), margins)
    for panel, (statistic, title) in zip(panels, titles.items(), strict=True):
        matrix = table.pivot(index="state", columns="action", values=statistic)
        _draw_heat_map(
            panel, matrix.reindex(index=states, columns=actions).to_numpy(float), statistic
        )
        set_tick_labels(panel.yaxis, state_texts)
        set_tick_labels(panel.xaxis, action_texts, rotation=90 if is_rotated else 0)
        set_labels(panel, title, "Action", "State")
    return figure


def plot_reward_grid(model: Model) -> Figure:
    """Draws each statistic on the grid that was inferred from the transitions."""
    positions, titles = np.array(model.diagnostics["grid"]), get_statistic_titles(model)
    table = build_visited_table(model)
    figure, panels = create_panels(
        len(titles), 3, (2.7, 2.7), MAP_MARGINS._replace(left=0.1, bottom=0.1)
    )
    for panel, (statistic, title) in zip(panels, titles.items(), strict=True):
        averages = _average_by_position(model, table, statistic, positions)
        values = np.full(positions.max(axis=0) + 1, np.nan)
        values[*averages.index.to_frame().to_numpy().T] = averages
        _draw_heat_map(panel, values, statistic)
        panel.set(xticks=[], yticks=[], aspect="equal")
        set_labels(panel, title)
        if max(values.shape) <= _MAX_ANNOTATED_GRID_SIZE:
            box = {"facecolor": "white", "alpha": 0.6, "linewidth": 0, "pad": 1}
            for label, (row, column) in zip(model.encoders.labels[0], positions, strict=True):
                panel.text(
                    column, row, format_label(label), ha="center", va="center", size=7, bbox=box
                )
    return figure


def plot_reward_coordinates(model: Model) -> Figure:
    """Draws each statistic at the user's `state_coordinates`, for each action if there are few."""
    coordinates = model.diagnostics["coordinates"] or []
    positions = np.array([x or [np.nan, np.nan] for x in coordinates], float)
    table, titles = build_visited_table(model), get_statistic_titles(model)
    facets = {"": table}
    has_actions = "action" in (model.diagnostics["cells"] or {})
    if has_actions and table["action"].nunique() <= _MAX_ACTION_PANELS:
        facets = {f", action {format_label(x, 14)}": rows for x, rows in table.groupby("action")}
    distinct = pd.DataFrame(positions).dropna().drop_duplicates()
    style: dict[str, Any] = {"s": np.clip(9_000 / len(distinct), 3, 150), "linewidths": 0}
    figure, panels = create_panels(len(titles) * len(facets), 2, (3.2, 3.0), MAP_MARGINS)
    for panel, (statistic, suffix) in zip(panels, itertools.product(titles, facets), strict=True):
        averages = _average_by_position(model, facets[suffix], statistic, positions)
        x, y = averages.index.to_frame().to_numpy().T
        panel.scatter(distinct[0], distinct[1], color=GRAY, **style)
        colors = get_color_options(statistic)
        points = panel.scatter(x, y, c=averages, **colors, **style)
        if suffix:  # The actions' panels share a scale, so that they can be compared.
            points.norm.autoscale(table[statistic].to_numpy())
        add_colorbar(panel, points)
        set_labels(panel, titles[statistic] + suffix, "x", "y")
    return figure


def select_extreme_rows(table: pd.DataFrame, columns: list[str], row_count: int) -> pd.Index:
    """Returns the index of the `row_count` highest and lowest rows in each of `columns`."""
    selectors = table.nlargest, table.nsmallest
    extremes = [select(row_count, name) for name in columns for select in selectors]
    return pd.concat(extremes).index.unique()


def _select_labels(
    labels: np.ndarray, table: pd.DataFrame, extremes: pd.Index, column: str
) -> np.ndarray:
    """Returns at most `MAX_LABELS` labels: those of the extreme rows, then the most visited."""
    if len(labels) <= MAX_LABELS:
        return labels
    priorities = table.groupby(column)["visits"].sum().astype(float)
    priorities.loc[table.loc[extremes, column].unique()] = np.inf
    return np.sort(priorities.nlargest(MAX_LABELS).index)


def _average_by_position(
    model: Model, table: pd.DataFrame, statistic: str, positions: np.ndarray
) -> pd.Series:
    """Averages a column over the visits to each distinct row of `positions` [states, 2]."""
    states, _ = model.encoders.observations.encode(table["state"])
    keys = list(positions[states].T)
    totals = (table[statistic] * table["visits"]).groupby(keys).sum()
    return totals / table["visits"].groupby(keys).sum()


def _draw_heat_map(panel: Axes, values: np.ndarray, statistic: str) -> None:
    colors = get_color_options(statistic)
    add_colorbar(panel, panel.imshow(values, aspect="auto", interpolation="nearest", **colors))
    panel.spines[:].set_visible(False)
