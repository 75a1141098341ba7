"""Statistics of sampled returns, and confidence intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # Its submodules load on first use, which keeps scipy.stats out of the import time.
from scipy import special


def compute_trimmed_mean(values: np.ndarray, low: float, high: float) -> float:
    """Averages the empirical quantile function between two levels. From 0 to α that is the CVaR.

    >>> compute_trimmed_mean(np.array([4.0, 0.0, 2.0, 100.0]), 0.25, 0.75)
    3.0

    Args:
      values: A sample of any shape.
      low: The lower quantile level.
      high: The upper quantile level.

    Returns:
      The mean, in which a value that straddles a level has a fractional weight.
    """
    ordered = np.sort(values, axis=None)
    edges = np.clip(np.linspace(0, 1, len(ordered) + 1), low, high)
    return float(np.diff(edges) @ ordered / (high - low))


def compute_interquartile_mean(values: np.ndarray) -> float:
    """Returns the mean of the middle half of `values`, which may have any shape."""
    return compute_trimmed_mean(values, 0.25, 0.75)


def probability_of_improvement(values: np.ndarray, reference: np.ndarray) -> float:
    """Computes P(value > reference value) + P(tie) / 2, the normalized Mann-Whitney U.

    >>> probability_of_improvement(np.array([1, 3]), np.array([0, 1]))
    0.875

    Args:
      values: A sample, shape [values].
      reference: The sample to compare with, shape [references].

    Returns:
      A probability over all pairs.
    """
    test = scipy.stats.mannwhitneyu(values, reference, method="asymptotic")
    return float(test.statistic / (len(values) * len(reference)))


def compute_clustered_interval(values: np.ndarray, clusters: np.ndarray) -> list[float] | None:
    """Computes Student's 95% interval for a mean, with a cluster-robust standard error.

    Args:
      values: Values that are independent only between clusters, shape [rows].
      clusters: Each value's cluster id, shape [rows].

    Returns:
      The lower and the upper bound, or None if there is only one cluster.
    """
    sums = np.bincount(np.unique_inverse(clusters).inverse_indices, values - values.mean())
    if (cluster_count := len(sums)) < 2:
        return None
    standard_error = np.sqrt(np.sum(sums**2) * cluster_count / (cluster_count - 1)) / len(values)
    critical_values = special.stdtrit(cluster_count - 1, [0.025, 0.975])
    return (values.mean() + critical_values * standard_error).tolist()


def compute_bootstrap_interval(
    statistic: Callable[..., Any], *returns: np.ndarray, resample_count: int = 9999
) -> tuple[float, float]:
    """Computes a 95% percentile bootstrap interval for a statistic of runs' returns.

    Each run's seeds are resampled independently. All policies are evaluated on the same episodes,
    so the episodes are resampled jointly.

    Args:
      statistic: Maps one array for each run to a scalar.
      *returns: Each run's returns, shape [seeds, episodes].
      resample_count: Number of bootstrap resamples.

    Returns:
      The lower and the upper bound.
    """

    def compute_statistic(episodes: np.ndarray, *seeds: np.ndarray) -> float:
        return statistic(*(x[rows][:, episodes] for x, rows in zip(returns, seeds, strict=True)))

    # SciPy requires two observations in each sample, so a single index is repeated.
    sizes = returns[0].shape[1], *map(len, returns)
    low, high = scipy.stats.bootstrap(
        [np.arange(max(size, 2)) % size for size in sizes],
        compute_statistic,
        n_resamples=resample_count,
        vectorized=False,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(low), float(high)


def compute_t_interval(estimate: Any, samples: np.ndarray) -> np.ndarray:
    """Computes a 95% interval from the standard deviation of bootstrap samples.

    That needs far fewer samples than their percentiles do.

    Args:
      estimate: The point estimates, shape [*estimates].
      samples: Their bootstrap samples, shape [samples, *estimates].

    Returns:
      The lower and the upper bounds, shape [2, *estimates].
    """
    critical_values = special.stdtrit(len(samples) - 1, [0.025, 0.975])
    return estimate + np.multiply.outer(critical_values, samples.std(axis=0, ddof=1))


def compute_log_t_interval(estimate: Any, samples: np.ndarray) -> np.ndarray:
    """Applies `compute_t_interval` on the logarithmic scale, for positive quantities.

    Args:
      estimate: Positive point estimates, shape [*estimates].
      samples: Their bootstrap samples, shape [samples, *estimates].

    Returns:
      The lower and the upper bounds, shape [2, *estimates].
    """
    return estimate * np.exp(compute_t_interval(0.0, np.log(samples + 1e-12)))
