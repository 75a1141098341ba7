"""`RewardDistribution`: the answer to `Model.reward`."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import special

from distirl_jax.distributions import RewardFamily
from distirl_jax.errors import DataError
from distirl_jax.inference import queries

type RandomSource = PRNGKeyArray | np.random.Generator


@dataclasses.dataclass(frozen=True, eq=False)
class RewardDistribution:
    """The reward of one state and action, or of a batch of them, in the user's units.

    Seeds are combined by averaging their quantiles, so `std` is the reward's own standard
    deviation. `disagreement` is the standard deviation of the seeds' means.
    """

    mean: np.ndarray
    std: np.ndarray
    skewness: np.ndarray
    disagreement: np.ndarray
    _per_seed: RewardFamily = dataclasses.field(repr=False)
    _scale: float = dataclasses.field(repr=False)

    def quantile(self, levels: Any) -> np.ndarray:
        """Computes quantiles.

        Args:
          levels: One level or an array of them, strictly between 0 and 1.

        Returns:
          An array of shape `mean.shape + levels.shape`.
        """
        levels = np.asarray(levels, np.float32)
        if not np.all((levels > 0) & (levels < 1)):
            raise DataError(f"quantile levels must lie strictly between 0 and 1, not {levels}")
        # On the host: outside `jit`, JAX compiles each of the 30 operations of its own `ndtri`.
        normal_scores = special.ndtri(levels.ravel())
        normal_scores = np.broadcast_to(normal_scores, (self.mean.size, levels.size))
        return self._transform_scores(normal_scores).reshape(self.mean.shape + levels.shape)[()]

    def sample(self, key: RandomSource) -> np.ndarray:
        """Samples one reward for each row.

        Args:
          key: A JAX key or a NumPy generator.

        Returns:
          An array of the shape of `mean`.
        """
        normal_scores = to_numpy_generator(key).standard_normal((self.mean.size, 1), np.float32)
        return self._transform_scores(normal_scores).reshape(self.mean.shape)[()]

    def _transform_scores(self, normal_scores: np.ndarray) -> np.ndarray:
        query = queries.transform_normal_scores
        return queries.apply_in_batches(query, self._scale, self._per_seed, normal_scores)


def to_numpy_generator(key: RandomSource) -> np.random.Generator:
    """Returns a generator on the host, where sampling a new number of rows does not compile."""
    if isinstance(key, np.random.Generator):
        return key
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(key)))
    except TypeError:
        raise DataError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}") from None
