"""Which statistics of the reward the figures show, and at which states and actions."""

from typing import Any

import numpy as np
import pandas as pd

from distirl_jax.data.arrays import take_rows
from distirl_jax.data.coverage import EncodedStateActions
from distirl_jax.inference.model import Model
from distirl_jax.inference.reward_distribution import RewardDistribution
from distirl_jax.inference.summary import PRIOR_ONLY, get_identifiability_warning
from distirl_jax.reports.drawing import format_label

# The diagnostics' queries have this size. Each other size would compile a program of its own,
# which takes longer than all of the report's drawing.
QUERY_ROW_COUNT = 1024


def get_statistic_titles(model: Model) -> dict[str, str]:
    """Returns the title of each statistic to show, with the primary one first.

    Under one risk measure, choices identify only the risk-adjusted reward. The standard deviation
    then mirrors the mean, so neither is shown.
    """
    diagnostics = model.diagnostics
    if not diagnostics.get("has_spread"):
        return {"mean": "Mean"}
    if diagnostics["verdict"] == PRIOR_ONLY:
        risks_differ = np.ptp(_get_risk_weights(model), axis=0).max() > 1e-5
        group = (
            f"\nof group {format_label(model.encoders.groups.labels[0])}" if risks_differ else ""
        )
        return {"risk_adjusted": f"Risk-adjusted reward{group}"}
    caveat = "\n(not identified)" if get_identifiability_warning(diagnostics) else ""
    titles = {"mean": "Mean", "std": f"Standard deviation{caveat}"}
    if model.reward_family.num_outputs > 2:
        titles["skewness"] = f"Skewness{caveat}"
    return titles


def query_rewards(model: Model, observations: Any, actions: np.ndarray) -> RewardDistribution:
    """Calls `model.reward` on a batch that is repeated to at least `QUERY_ROW_COUNT` rows."""
    rows = np.arange(max(len(actions), QUERY_ROW_COUNT)) % len(actions)
    return model.reward(take_rows(observations, rows), actions[rows])


def compute_statistics(
    model: Model, observations: Any, actions: np.ndarray
) -> dict[str, np.ndarray]:
    """Computes the statistics of `get_statistic_titles` for a batch, each of shape [rows]."""
    reward, titles = query_rewards(model, observations, actions), get_statistic_titles(model)
    if "risk_adjusted" not in titles:
        return {name: getattr(reward, name)[: len(actions)] for name in titles}
    weights = _get_risk_weights(model)[0]
    values = reward.quantile(model.quantile_levels) @ weights if np.ptp(weights) else reward.mean
    return {"risk_adjusted": values[: len(actions)]}


def format_pair(model: Model, state: Any, action: Any) -> str:
    """Names whichever of `state` and `action` is a label that the reward depends on."""
    names = []
    if model.encoders.observations.discrete:
        names.append(f"state {format_label(state, 14)}")
    if model.encoders.actions.discrete and model.config.reward_inputs != "state":
        names.append(f"action {format_label(action, 14)}")
    separator = "\n" if sum(map(len, names)) > 26 else ", "
    return separator.join(names)


def build_visited_table(model: Model) -> pd.DataFrame:
    """Returns the visited rows of a finite task's reward table, with the statistics to show."""
    # A reward of the state alone has no action column, and is the same for any action.
    table = pd.DataFrame(
        {"action": model.encoders.labels[1][0]} | (model.diagnostics["cells"] or {})
    )
    table = table[table["visits"] > 0]
    states, actions = (np.array(table[name].tolist()) for name in ("state", "action"))
    return table.assign(**compute_statistics(model, states, actions))


def get_centroids(model: Model) -> EncodedStateActions:
    """Returns the centroids of the demonstrated steps, for a model that has `coverage`."""
    assert model.coverage is not None
    return EncodedStateActions(model.coverage.centroids, model.coverage.centroid_label_codes)


def _get_risk_weights(model: Model) -> np.ndarray:
    """Returns each group's risk measure as weights, shape [groups, quantiles]."""
    return np.asarray(model.agents.hyperparameters.risk_weights).mean(axis=0)
