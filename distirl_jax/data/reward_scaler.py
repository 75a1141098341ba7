"""Scales recorded rewards for training."""

import dataclasses
from typing import Self

import numpy as np

from distirl_jax.errors import DataError

# If the mean is more standard deviations than this, float32 cannot resolve the variation.
_MAX_STANDARDIZED_MEAN = 300
_MAX_PRIOR_SCALE = 3.0


@dataclasses.dataclass(frozen=True)
class RewardScaler:
    """Divides rewards by `scale`. It does not shift them, which would revalue termination.

    The default reward range is `mean ± half_range * scale`, and covers every recorded reward.
    """

    mean: float = 0.0
    scale: float = 1.0
    recorded: bool = False
    half_range: float = 5.0

    @classmethod
    def fit(cls, rewards: np.ndarray | None) -> Self:
        """Fits to recorded rewards of shape [steps], in which NaN is missing."""
        if rewards is None or np.isnan(rewards).all():
            raise DataError("use_rewards is set, but the data has no recorded rewards")
        recorded = rewards[~np.isnan(rewards)].astype(np.float64)
        mean = float(recorded.mean())
        scale = float(recorded.std()) if np.ptp(recorded) else abs(mean) or 1.0
        if abs(mean) > _MAX_STANDARDIZED_MEAN * scale:
            raise DataError(
                f"rewards: the standard deviation is only {scale:.3g} around the mean {mean:.6g}; "
                "subtract the mean"
            )
        half_range = max(cls.half_range, 1.25 * float(np.abs(recorded - mean).max()) / scale)
        return cls(mean, scale, True, half_range)

    @property
    def default_prior_scale(self) -> float:
        """The prior's default scale: above 1 if the rewards are heavy-tailed, up to a limit."""
        return min(self.half_range / RewardScaler.half_range, _MAX_PRIOR_SCALE)

    def encode(self, rewards: np.ndarray | None) -> np.ndarray | None:
        """Returns scaled rewards, or None unless `recorded`. Training has no other access."""
        return np.float32(rewards / self.scale) if self.recorded and rewards is not None else None  # type: ignore[return-value]
