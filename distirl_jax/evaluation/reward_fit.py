"""The learned reward against the rewards that the demonstrations recorded."""

from typing import Any

import numpy as np

from distirl_jax.data.arrays import take_rows
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.inference.model import Model

_SAMPLE_ROW_COUNT = 4096
_MAX_BIN_COUNT = 20
# Only bins are stored, so that a model holds no single step of its data.
_MIN_ROWS_PER_BIN = 10


def compare_rewards(model: Model, demos: Demonstrations) -> dict[str, Any] | None:
    """Compares the learned reward with the recorded one, on a sample of the demonstrated steps.

    Args:
      model: A model with a reward.
      demos: Its demonstrations.

    Returns:
      The result of `summarize_reward_fit`, or None if fewer than 30 rewards are recorded.
    """
    if demos.rewards is None:
        return None
    rows = np.flatnonzero(np.isfinite(demos.rewards))
    if len(rows) < 3 * _MIN_ROWS_PER_BIN:
        return None
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_ROW_COUNT), replace=False)
    learned = model.reward(take_rows(demos.observations, rows), demos.actions[rows])
    return summarize_reward_fit(learned.mean, learned.std, demos.rewards[rows])


def summarize_reward_fit(
    means: np.ndarray, stds: np.ndarray, recorded: np.ndarray
) -> dict[str, Any] | None:
    """Summarizes recorded rewards in equal-count bins of the learned moments.

    Binning by the learned value puts a calibrated model on the diagonal, however noisy the
    recorded rewards are.

    Args:
      means, stds: The learned moments, shape [steps] each.
      recorded: The recorded rewards, shape [steps].

    Returns:
      None if `means` or `recorded` is constant. Otherwise `steps`, the Pearson `correlation` of
      the two, and lists with a value for each bin. By `learned_mean` there are `recorded_mean`
      and its 10% and 90% quantiles `recorded_low` and `recorded_high`; by `learned_std` there is
      `residual_rms`, the root mean square of `recorded - means`.
    """
    means, stds, recorded = (np.asarray(x, float) for x in (means, stds, recorded))
    if not (np.ptp(means) > 0 and np.ptp(recorded) > 0):
        return None
    bin_count = min(len(means) // _MIN_ROWS_PER_BIN, _MAX_BIN_COUNT)
    mean_bins, std_bins = (
        np.array_split(np.argsort(x, kind="stable"), bin_count) for x in (means, stds)
    )
    columns = {
        "learned_mean": [means[rows].mean() for rows in mean_bins],
        "recorded_mean": [recorded[rows].mean() for rows in mean_bins],
        "recorded_low": [np.quantile(recorded[rows], 0.1) for rows in mean_bins],
        "recorded_high": [np.quantile(recorded[rows], 0.9) for rows in mean_bins],
        "learned_std": [stds[rows].mean() for rows in std_bins],
        "residual_rms": [np.mean((recorded[rows] - means[rows]) ** 2) ** 0.5 for rows in std_bins],
    }
    summary = {"steps": len(means), "correlation": float(np.corrcoef(means, recorded)[0, 1])}
    return summary | {name: np.array(values).tolist() for name, values in columns.items()}
