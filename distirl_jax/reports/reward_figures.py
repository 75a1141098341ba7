"""The public figures of the learned reward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import special

from distirl_jax.data.arrays import take_rows
from distirl_jax.data.coverage import EncodedStateActions
from distirl_jax.errors import ConfigError
from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import MEASURED
from distirl_jax.reports import reward_maps, reward_projections
from distirl_jax.reports.drawing import BLUE, GRAY, Margins, create_panels, set_labels
from distirl_jax.reports.reward_statistics import (
    build_visited_table,
    compute_statistics,
    format_pair,
    get_centroids,
    query_rewards,
)

_MIN_VISITS = 10
_DENSITY_LEVELS = special.ndtr(np.linspace(-3, 3, 121))
_SYNTHETIC_PAIR_COUNT = 256
_EXTREME_TITLES = {
    "risk_adjusted": ("Highest risk-adjusted", "Lowest risk-adjusted"),
    "mean": ("Highest mean", "Lowest mean"),
    "std": ("Highest standard deviation", "Lowest standard deviation"),
}


class _QuantileCurve(NamedTuple):
    """The reward of one state and action, with its `quantiles` at `_DENSITY_LEVELS`."""

    title: str
    mean: float
    quantiles: np.ndarray


def plot_rewards(model: Model) -> Figure:
    """Plots the reward's mean, standard deviation and skewness, or the risk-adjusted reward.

    The risk-adjusted reward replaces the others if the data identifies nothing else. Regions
    without data are gray.

    Args:
      model: A model with a reward.

    Returns:
      Heat maps for finite states and actions, and otherwise maps over the continuous dimensions
      that the reward depends on most, or curves if there is only one.
    """
    model.require_convergence().require("reward")
    if not has_data_coverage(model):
        raise ConfigError("this model was stored without the coverage of its data; refit it")
    if not model.encoders.finite:
        return reward_projections.plot_reward_projections(model)
    if model.diagnostics.get("coordinates"):
        return reward_maps.plot_reward_coordinates(model)
    if model.diagnostics.get("grid"):
        return reward_maps.plot_reward_grid(model)
    return reward_maps.plot_reward_matrix(model)


def plot_densities(model: Model, pairs: Sequence[tuple[Any, Any]] | None = None) -> Figure:
    """Plots the reward's probability density at some states and actions.

    Args:
      model: A model with a reward.
      pairs: The (state, action) pairs. By default, those with the most extreme rewards.

    Returns:
      A figure with a panel for each pair, on common axes.
    """
    model.require_convergence().require("reward")
    curves = _query_pairs(model, pairs) if pairs else _query_extreme_pairs(model)
    margins = Margins(left=0.6, top=0.35 + 0.17 * max(x.title.count("\n") for x in curves))
    figure, panels = create_panels(len(curves), 4, (1.75 if len(curves) > 2 else 2.1, 1.4), margins)
    for panel, (title, mean, quantiles) in zip(panels, curves, strict=True):
        if extent := np.ptp(quantiles):
            density = np.gradient(_DENSITY_LEVELS) / np.maximum(
                np.gradient(quantiles), 1e-5 * extent
            )
            panel.fill_between(quantiles, density, color=BLUE, alpha=0.6, linewidth=0)
        panel.axvline(mean, color="black", linewidth=1)
        set_labels(panel, title, "Reward", "Density" if panel is panels[0] else "")
    limits = np.array([panel.axis() for panel in panels])
    for panel in panels:
        panel.set(xlim=(limits[:, 0].min(), limits[:, 1].max()), ylim=(0, limits[:, 3].max()))
    return figure


def plot_reward_fit(model: Model) -> Figure:
    """Plots the recorded rewards against the learned reward.

    Args:
      model: A model with a reward, whose demonstrations had recorded rewards.

    Returns:
      A figure with the mean and the 10% to 90% range of the recorded rewards in bins of the learned
      mean. If the model was fitted to them, a second panel checks its standard deviation.
    """
    if not (bins := model.diagnostics.get("reward_fit")):
        raise ConfigError("this model has no diagnostics['reward_fit']; it needs recorded rewards")
    is_measured = model.diagnostics["verdict"] == MEASURED
    figure, panels = create_panels(2 if is_measured else 1, panel_size=(3.4, 2.3))
    means, low, high = bins["learned_mean"], bins["recorded_low"], bins["recorded_high"]
    panels[0].vlines(means, low, high, color=BLUE, alpha=0.35, linewidth=3)
    panels[0].plot(means, bins["recorded_mean"], "o", color=BLUE, markersize=4)
    title = f"Pearson correlation {bins['correlation']:.2f}"
    set_labels(panels[0], title, "Learned mean reward", "Recorded reward")
    if model.config.use_rewards:  # Otherwise the two axes have different units.
        panels[0].axline((means[0], means[0]), slope=1, color=GRAY, zorder=0)
    if is_measured:
        stds = bins["learned_std"]
        panels[1].plot(stds, bins["residual_rms"], "o", color=BLUE, markersize=4)
        set_labels(panels[1], "", "Learned standard deviation", "RMS of recorded − learned mean")
        panels[1].axline((stds[0], stds[0]), slope=1, color=GRAY, zorder=0)
    return figure


def has_data_coverage(model: Model) -> bool:
    """Returns whether `model` records which states and actions were demonstrated."""
    return bool(model.diagnostics.get("cells") if model.encoders.finite else model.coverage)


def _query_pairs(model: Model, pairs: Sequence[tuple[Any, Any]]) -> list[_QuantileCurve]:
    rewards = [model.reward(*pair) for pair in pairs]
    return [
        _QuantileCurve(format_pair(model, *pair), float(x.mean), x.quantile(_DENSITY_LEVELS))
        for pair, x in zip(pairs, rewards, strict=True)
    ]


def _query_extreme_pairs(model: Model) -> list[_QuantileCurve]:
    observations, actions = _get_candidate_pairs(model)
    statistics = compute_statistics(model, observations, actions)
    rows: dict[str, Any] = {}
    for name, (highest, lowest) in _EXTREME_TITLES.items():
        if name in statistics:
            rows |= {highest: statistics[name].argmax(), lowest: statistics[name].argmin()}
    indices = np.array(list(rows.values()))
    observations, actions = take_rows(observations, indices), actions[indices]
    rewards = query_rewards(model, observations, actions)
    quantiles, curves = rewards.quantile(_DENSITY_LEVELS), []
    for row, title in enumerate(rows):
        pair = format_pair(model, take_rows(observations, row), actions[row])
        curves.append(_QuantileCurve(f"{title}\n{pair}".strip(), rewards.mean[row], quantiles[row]))
    return curves


def _get_candidate_pairs(model: Model) -> tuple[Any, np.ndarray]:
    if not has_data_coverage(model):
        return _sample_pairs(model)
    if not model.encoders.finite:
        return get_centroids(model).decode(model.encoders)
    table = build_visited_table(model)
    table = table[table["visits"] >= min(_MIN_VISITS, table["visits"].median())]
    return table["state"].to_numpy(), table["action"].to_numpy()


def _sample_pairs(model: Model) -> tuple[Any, np.ndarray]:
    """Samples labels, actions in their bounds, and observations within one standard deviation."""
    rng, encoders = np.random.default_rng(0), (model.encoders.observations, model.encoders.actions)
    vector_size = sum(encoder.size for encoder in encoders if not encoder.discrete)
    code_count = math.prod(encoder.size for encoder in encoders if encoder.discrete)
    vectors = rng.uniform(-1, 1, (_SYNTHETIC_PAIR_COUNT, vector_size))
    label_codes = rng.integers(code_count, size=_SYNTHETIC_PAIR_COUNT)
    return EncodedStateActions(vectors, label_codes).decode(model.encoders)
