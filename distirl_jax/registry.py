"""One record for each algorithm. It is plain data, so reading it does not import JAX."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from annotated_types import Ge

from distirl_jax.errors import ConfigError
from distirl_jax.settings import (
    DemonstratorSettings,
    LearnerSettings,
    NetworkSettings,
    ObjectiveSettings,
    OptimizerSettings,
    RewardSettings,
    get_setting_names,
)

type Output = Literal["policy", "reward", "critic"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """What the library must know about an algorithm before importing it.

    Attributes:
      name: The value of `Config.algorithm`.
      entry_point: "module:function", where the function returns an `algorithms.Algorithm`.
      settings: The fields of `Config` that it reads, besides `steps`, `history` and those of the
        diagnostics. Changing any other is an error, so that no setting is silently ignored.
      defaults: The settings whose defaults it overrides.
      constraints: Stricter Pydantic annotations for some of its settings.
      components: The custom components that it accepts, named as the arguments of `fit`.
      outputs: What its models have learned.
      spaces: Whether observations and actions must both be "continuous", or both "finite".
      supports_extra_data: Whether it accepts `extra_data`.
      supports_batch_sharding: Whether its losses support `parallel="batch"`.
      solves_mdp: Whether it solves the Bellman equation of a finite MDP. Such an algorithm accepts
        `transitions`, learns risk levels and has bootstrap intervals.
      requires_environment: Whether it trains in an environment, and not through `fit`.
    """

    name: str
    entry_point: str
    settings: Collection[str]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    constraints: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    components: Collection[str] = ("optimizer", "networks")
    outputs: tuple[Output, ...] = ("policy",)
    spaces: Literal["any", "continuous", "finite"] = "any"
    supports_extra_data: bool = False
    supports_batch_sharding: bool = False
    solves_mdp: bool = False
    requires_environment: bool = False


_SPECS: dict[str, AlgorithmSpec] = {}


def register_algorithm(spec: AlgorithmSpec) -> None:
    """Makes an algorithm available as `Config(algorithm=spec.name)`.

    Args:
      spec: Its record. Registering an equal record again has no effect.

    Raises:
      ConfigError: If another algorithm has that name.
    """
    if _SPECS.setdefault(spec.name, spec) != spec:
        raise ConfigError(f"another algorithm is already registered as {spec.name!r}")


def get_algorithm_spec(name: str) -> AlgorithmSpec:
    """Returns the record of the algorithm called `name`, or raises `ConfigError`."""
    if name not in _SPECS:
        raise ConfigError(f"algorithm={name!r} is not registered; choose from {', '.join(_SPECS)}")
    return _SPECS[name]


def get_algorithm_specs() -> list[AlgorithmSpec]:
    """Returns every record, in the order of registration."""
    return list(_SPECS.values())


# With `off_policy`, these replace DistIRL's defaults under every preset.
OFF_POLICY_DEFAULTS: dict[str, Any] = {
    "off_policy": True,
    "residual_critic": False,
    "objective_weight": 0.25,
    "policy_layers": (128, 128),
    "critic_layers": (128, 128),
    "batch_size": 128,
    "policy_learning_rate": 1e-3,
    "critic_learning_rate": 2e-3,
    "reward_learning_rate": 5e-4,
    "policy_weight_decay": 0.1,
    "huber_threshold": 1.0,
    "held_out": 0.0,
}
_PRIOR_SETTINGS = {"reward_range", "prior_mean", "prior_scale", "kl_weight"}
_REWARD_NETWORK_SETTINGS = {"reward_layers", "reward_learning_rate", "reward_weight_decay"}
_QUANTILE_CRITIC_SETTINGS = {"quantiles", "target_rate", "huber_threshold"}
_POLICY_AND_CRITIC_SETTINGS = (
    get_setting_names(NetworkSettings, OptimizerSettings)
    - _REWARD_NETWORK_SETTINGS
    - _QUANTILE_CRITIC_SETTINGS
)
# The baselines have a scalar critic, and none of DistIRL's additions. docs/benchmark.md says how
# their defaults were chosen.
_BASELINE_DEFAULTS: dict[str, Any] = {
    "risk": "neutral",
    "backup": "return",
    "quantiles": 1,
    "comparison_noise": 0.0,
    "policy_layers": (256, 128),
    "policy_weight_decay": 0.3,
}

register_algorithm(
    AlgorithmSpec(
        name="distirl",
        entry_point="distirl_jax.algorithms.distirl.update:build_algorithm",
        settings=get_setting_names(
            DemonstratorSettings,
            RewardSettings,
            ObjectiveSettings,
            LearnerSettings,
            NetworkSettings,
            OptimizerSettings,
        )
        - {"partial_pooling", "uncertainty_weight"},
        components={
            *("family", "distortion", "networks", "optimizer"),
            *("critic_loss", "policy_loss", "reward_loss", "update"),
        },
        outputs=("policy", "reward", "critic"),
        supports_extra_data=True,
        supports_batch_sharding=True,
    )
)
register_algorithm(
    AlgorithmSpec(
        name="exact",
        entry_point="distirl_jax.algorithms.exact:build_algorithm",
        settings=get_setting_names(DemonstratorSettings, RewardSettings) - {"backup"}
        | {"absorbing", "quantiles"},
        defaults={"backup": "nested", "steps": 30_000, "quantiles": 100, "kl_weight": 1.0},
        components={"family", "distortion"},
        outputs=("policy", "reward", "critic"),
        spaces="finite",
        supports_extra_data=True,
        solves_mdp=True,
    )
)
register_algorithm(
    AlgorithmSpec(
        name="bc",
        entry_point="distirl_jax.algorithms.bc:build_algorithm",
        settings=_POLICY_AND_CRITIC_SETTINGS | {"anchor", "temperature"},
        defaults=_BASELINE_DEFAULTS | {"window": 1},
        supports_batch_sharding=True,
    )
)
register_algorithm(
    AlgorithmSpec(
        name="birl",
        entry_point="distirl_jax.algorithms.birl:build_algorithm",
        settings=_POLICY_AND_CRITIC_SETTINGS
        | _REWARD_NETWORK_SETTINGS
        | _PRIOR_SETTINGS
        | {"anchor", "temperature", "discount", "reward_family"},
        defaults=_BASELINE_DEFAULTS | {"window": 16, "kl_weight": 1.0, "temperature": 0.1},
        constraints={"window": Annotated[int, Ge(2)]},  # It reads each step's next action.
        components={"family", "optimizer", "networks"},
        outputs=("policy", "reward"),
    )
)
register_algorithm(
    AlgorithmSpec(
        name="value_dice",
        entry_point="distirl_jax.algorithms.value_dice:build_algorithm",
        settings=_POLICY_AND_CRITIC_SETTINGS | {"anchor", "discount"},
        defaults=_BASELINE_DEFAULTS
        | {
            "anchor": False,
            "policy_layers": (256, 256),
            "critic_layers": (256, 256),
            "steps": 500_000,
            "window": 1,
            "policy_learning_rate": 1e-5,
            "critic_learning_rate": 1e-3,
            "schedule": "constant",
            "policy_weight_decay": 0.0,
        },
        spaces="continuous",
    )
)
register_algorithm(
    AlgorithmSpec(
        name="ml_irl",
        entry_point="distirl_jax.algorithms.ml_irl:build_algorithm",
        settings=get_setting_names(NetworkSettings, OptimizerSettings)
        | _PRIOR_SETTINGS
        | {"temperature", "discount", "uncertainty_weight"},
        defaults=_BASELINE_DEFAULTS
        | {
            "discount": 0.97,
            "temperature": 0.1,
            "reward_family": "deterministic",
            "reward_range": (-1.0, 1.0),
            "kl_weight": 0.0,
            "reward_learning_rate": 1e-4,
            "anchor": False,
            "quantiles": 25,
            "policy_layers": (128, 128),
            "critic_layers": (128, 128),
            "window": 8,
            "policy_weight_decay": 0.0,
            "huber_threshold": 1.0,
        },
        outputs=("policy", "reward"),
        spaces="continuous",
        supports_extra_data=True,
    )
)
register_algorithm(
    AlgorithmSpec(
        name="sac",
        entry_point="distirl_jax.algorithms.sac:build_algorithm",
        settings=_POLICY_AND_CRITIC_SETTINGS
        | _QUANTILE_CRITIC_SETTINGS
        | {"risk", "temperature", "discount", "critic_objective", "env_steps", "exploration_noise"},
        defaults={
            "off_policy": True,
            "exploration_noise": 0.0,
            "backup": "return",
            "temperature": 0.2,
            "anchor": False,
            "comparison_noise": 0.0,
            "absorbing": False,
            "quantiles": 25,
            "policy_layers": (128, 128),
            "critic_layers": (128, 128),
            "reward_layers": (),
            "steps": 100_000,
            "batch_size": 128,
            "window": 4,
            "policy_learning_rate": 1e-3,
            "critic_learning_rate": 2e-3,
            "policy_weight_decay": 0.0,
            "target_rate": 0.01,
            "huber_threshold": 1.0,
            "held_out": 0.0,
        },
        components={"update"},
        requires_environment=True,
    )
)
