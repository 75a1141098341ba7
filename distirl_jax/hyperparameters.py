"""The settings that are traced, so that changing them does not recompile."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from distirl_jax import risk
from distirl_jax.config import LEARNED_RISKS, Config, parse_risk
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.reward_scaler import RewardScaler
from distirl_jax.distributions import RewardPrior
from distirl_jax.errors import ConfigError


class Hyperparameters(struct.PyTreeNode):
    """The numeric settings of `Config` as arrays, in encoded reward units."""

    risk_weights: Float[Array, "groups quantiles"]
    prior: RewardPrior
    discount: Float[Array, ""]
    temperature: Float[Array, ""]
    kl_weight: Float[Array, ""]
    dominance_weight: Float[Array, ""]
    dominance_margin: Float[Array, ""]
    gradient_penalty: Float[Array, ""]
    entropy_scale: Float[Array, ""]
    risk_gap: Float[Array, ""]
    objective_weight: Float[Array, ""]
    comparison_noise: Float[Array, ""]
    steps: Float[Array, ""]
    policy_learning_rate: Float[Array, ""]
    critic_learning_rate: Float[Array, ""]
    reward_learning_rate: Float[Array, ""]
    momentum: Float[Array, ""]
    policy_weight_decay: Float[Array, ""]
    reward_weight_decay: Float[Array, ""]
    target_rate: Float[Array, ""]
    huber_threshold: Float[Array, ""]

    @classmethod
    def create(
        cls,
        config: Config,
        encoders: Encoders | None = None,
        distortion: risk.Distortion | None = None,
    ) -> Self:
        """Converts a config's numeric settings to arrays.

        Args:
          config: The settings.
          encoders: The groups and the reward scale. Required with `group_risk` or `use_rewards`.
          distortion: Replaces `config.risk`, for the groups that `group_risk` does not name.

        Returns:
          Scalars, and `risk_weights` of shape [groups, quantiles].
        """
        if encoders is None and (config.group_risk or config.use_rewards):
            raise ConfigError(
                "group_risk and use_rewards depend on the data: "
                "call Hyperparameters.create(config, encoders)"
            )
        groups = encoders.groups.labels.tolist() if encoders else [""]
        scaler = encoders.rewards if encoders else RewardScaler()
        scalars = {name: getattr(config, name) for name in _SCALAR_SETTINGS}
        scalars["temperature"] = _encode_setting(config.temperature, scaler, 1.0)
        risk_weights = _compute_risk_weights(config, groups, distortion)
        prior, scalars = jax.tree.map(np.float32, (_build_prior(config, scaler), scalars))
        return jax.device_put(cls(risk_weights, prior, **scalars))


_SCALAR_SETTINGS = {x.name for x in dataclasses.fields(Hyperparameters)} - {"risk_weights", "prior"}
TRACED_SETTINGS = frozenset(
    _SCALAR_SETTINGS | {"risk", "group_risk", "reward_range", "prior_mean", "prior_scale"}
)


def parse_distortion(text: str) -> risk.Distortion:
    """Returns the distortion that `text` names. A risk that is to be learned starts as neutral."""
    name, arguments = parse_risk(text)
    return getattr(risk, "neutral" if name in LEARNED_RISKS else name)(*arguments)


def _compute_risk_weights(
    config: Config, groups: list[str], distortion: risk.Distortion | None
) -> Float[Array, "groups quantiles"]:
    overrides = dict(config.group_risk)
    if unknown := sorted(overrides.keys() - groups):
        known = f"the groups are {', '.join(groups)}" if any(groups) else "the data has no groups"
        raise ConfigError(f"group_risk names {unknown[0]!r}, but {known}")
    distortions: dict[str | None, risk.Distortion] = {
        text: parse_distortion(text) for text in overrides.values()
    }
    distortions[None] = distortion or parse_distortion(config.risk)
    weights = {k: risk.distortion_weights(x, config.quantiles) for k, x in distortions.items()}
    return jnp.stack([weights[overrides.get(name)] for name in groups], dtype=np.float32)


def _build_prior(config: Config, scaler: RewardScaler) -> RewardPrior:
    center = scaler.mean / scaler.scale
    default_range = center + np.array([-scaler.half_range, scaler.half_range])
    return RewardPrior(
        _encode_setting(config.prior_mean, scaler, center),
        _encode_setting(config.prior_scale, scaler, scaler.default_prior_scale),
        *_encode_setting(config.reward_range, scaler, default_range),
    )


def _encode_setting(value: Any, scaler: RewardScaler, default: Any) -> Any:
    return default if value is None else np.divide(value, scaler.scale)
