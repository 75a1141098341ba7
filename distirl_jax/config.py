"""`Config`: a preset, an algorithm's defaults and explicit settings, resolved and validated."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from typing import Any, Literal

from distirl_jax.errors import ConfigError
from distirl_jax.registry import OFF_POLICY_DEFAULTS, AlgorithmSpec, get_algorithm_spec
from distirl_jax.settings import (
    DemonstratorSettings,
    DiagnosticsSettings,
    LearnerSettings,
    NetworkSettings,
    ObjectiveSettings,
    OptimizerSettings,
    RewardSettings,
    get_setting_names,
)
from distirl_jax.validation import FiniteFloat, Fraction, validate

# Without cloning, the policy learns from the reward's action gradient alone. That needs a larger
# and smoother reward network, which follows the policy closely.
_UNANCHORED_DEFAULTS: dict[str, Any] = {
    "smooth_reward": True,
    "reward_layers": (128, 128),
    "reward_learning_rate": 3e-3,
    "reward_weight_decay": 0.0,
    "momentum": 0.5,
    "window": 1,
}
# These values disable the additions that make Algorithm 1 learn with continuous actions.
_LITERAL_OBJECTIVE: dict[str, Any] = {
    "dominance_margin": 0.0,
    "gradient_penalty": 0.0,
    "smooth_reward": False,
    "residual_critic": False,
    "entropy_scale": 1.0,
}
_WITHOUT_EXTENSIONS: dict[str, Any] = {
    "backup": "return",
    "temperature": 0.1,
    "target_rate": 0.005,
    "huber_threshold": 1.0,
    "risk_gap": 0.0,
    "real_transitions": False,
    "anchor": False,
    "comparison_noise": 0.0,
    "absorbing": False,
}
# Each preset lists the defaults that it overrides.
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": _WITHOUT_EXTENSIONS | _UNANCHORED_DEFAULTS | {"entropy_scale": 0.05},
    "paper_literal": _WITHOUT_EXTENSIONS
    | _LITERAL_OBJECTIVE
    | {
        "steps": 5_000,
        "batch_size": 512,
        "window": 8,
        "quantiles": 200,
        "policy_layers": (256, 128),
        "critic_layers": (256, 128),
        "reward_layers": (128, 128),
        "policy_learning_rate": 3e-4,
        "critic_learning_rate": 3e-4,
        "reward_learning_rate": 3e-4,
        "schedule": "constant",
        "policy_weight_decay": 0.0,
        "reward_weight_decay": 0.0,
        "dominance_weight": 1.0,
    },
}
LEARNED_RISKS = ("learn:cvar", "learn:wang")

_RISK_LEVEL_TYPES = {"cvar": Fraction, "var": Fraction, "wang": FiniteFloat, "power": FiniteFloat}
# With `use_rewards` these default to None, which means "derive it from the recorded rewards".
_REWARD_SCALE_SETTINGS = ("temperature", "reward_range", "prior_mean", "prior_scale")
_COMMON_SETTINGS = get_setting_names(DiagnosticsSettings) | {
    "preset",
    "algorithm",
    "steps",
    "history",
}


@dataclasses.dataclass(frozen=True)
class _DefaultsRecord:
    """Declares `Config`'s first field: the settings that took their default, with their values.

    `dataclasses.replace` passes its own keyword arguments, and then the other fields in order. The
    position of `_defaults` therefore separates the replaced settings from the copied ones.
    """

    _defaults: dataclasses.InitVar[Mapping[str, Any] | None] = None


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Config(
    DiagnosticsSettings,
    OptimizerSettings,
    NetworkSettings,
    LearnerSettings,
    ObjectiveSettings,
    RewardSettings,
    DemonstratorSettings,
    _DefaultsRecord,
):
    """Every setting of a fit. Explicit settings override the algorithm's and the preset's defaults.

    A config records which settings are explicit, because only the others follow the preset or the
    algorithm in a sweep. Copying and saving preserve that record, and equality includes it.

    >>> config = Config(preset="paper_literal", steps=100)
    >>> config.quantiles, config.steps
    (200, 100)
    >>> dataclasses.replace(config, preset="default").explicit_settings
    {'preset': 'default', 'steps': 100}
    """

    preset: str = dataclasses.field(
        default="default",
        metadata={
            "help": "default; paper for Algorithm 1 without cloning; paper_literal as printed"
        },
    )
    algorithm: str = dataclasses.field(
        default="distirl", metadata={"help": "The three-way update, exact likelihood or a baseline"}
    )

    def __init__(self, **settings: Any) -> None:
        explicit = _select_explicit_settings(settings)
        defaults = {k: x for k, x in resolve_defaults(explicit).items() if k not in explicit}
        vars(self).update(defaults, **explicit, _defaults=defaults)
        self._validate_combination()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The settings that were passed explicitly."""
        names = _FIELDS.keys() - vars(self)["_defaults"]
        return {name: getattr(self, name) for name in sorted(names)}

    @property
    def spec(self) -> AlgorithmSpec:
        """The registry's record of `algorithm`."""
        return get_algorithm_spec(self.algorithm)

    @property
    def uses_transitions(self) -> bool:
        """Whether the fit reads a finite task's given or counted transition probabilities."""
        return self.spec.solves_mdp or self.reward_inputs == "state"

    @property
    def used_settings(self) -> dict[str, Any]:
        """The settings that the algorithm or the diagnostics read."""
        names = _COMMON_SETTINGS.union(self.spec.settings)
        return {name: getattr(self, name) for name in _FIELDS if name in names}

    def copy_settings(self, *names: str, **overrides: Any) -> Config:
        """Builds a config from some of this one's settings.

        Args:
          *names: The settings to copy.
          **overrides: Further settings.

        Returns:
          A config in which every other setting has its default.
        """
        copied = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return Config(**copied | overrides)

    def _get_identity(self) -> tuple[Any, ...]:
        explicit_names = frozenset(self.explicit_settings) - {"preset", "algorithm"}
        return *(getattr(self, name) for name in _FIELDS), explicit_names

    def _validate_combination(self) -> None:
        for name, annotation in self.spec.constraints.items():
            validate(f"algorithm={self.algorithm}: {name}", getattr(self, name), annotation)
        for name in _REWARD_SCALE_SETTINGS:
            if getattr(self, name) is None and not self.use_rewards:
                raise ConfigError(f"{name}=None requires use_rewards")
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ConfigError(f"reward_range={self.reward_range}: the lower bound must come first")
        if self.window > self.batch_size:
            raise ConfigError(f"window={self.window} exceeds batch_size={self.batch_size}")
        for risk in _get_risks(vars(self)):
            if parse_risk(risk)[0] not in LEARNED_RISKS:
                continue
            if not self.use_rewards:
                raise ConfigError(
                    f"{risk} requires use_rewards, because choices alone cannot distinguish risk "
                    "aversion from a low reward; to test whether groups differ, use "
                    "`distirl contrast` or contrast_groups"
                )
            if not self.spec.solves_mdp:
                raise ConfigError(f"{risk} requires algorithm=exact")


_FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def resolve_defaults(explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every setting's default, under the preset and algorithm that `explicit` selects."""
    preset = validate("preset", explicit.get("preset", "default"), Literal[*PRESETS])
    learns_risk = any(risk in LEARNED_RISKS for risk in _get_risks(explicit))
    is_state_reward = explicit.get("reward_inputs") == "state" and not explicit.get("env_steps")
    needs_mdp = learns_risk or is_state_reward
    default_algorithm = "exact" if needs_mdp else "distirl"
    spec = get_algorithm_spec(explicit.get("algorithm", default_algorithm))

    defaults: dict[str, Any] = {name: field.default for name, field in _FIELDS.items()}
    defaults |= PRESETS[preset]
    if (preset, spec.name, explicit.get("anchor")) == ("default", "distirl", False):
        defaults |= _UNANCHORED_DEFAULTS
    if "off_policy" in spec.settings and explicit.get("off_policy", explicit.get("env_steps")):
        steps = max(explicit.get("env_steps", 0) // 2, defaults["steps"])
        defaults |= OFF_POLICY_DEFAULTS | {"steps": steps}
    defaults |= {k: x for k, x in _LITERAL_OBJECTIVE.items() if k not in spec.settings}
    if explicit.get("use_rewards"):
        defaults |= dict.fromkeys(_REWARD_SCALE_SETTINGS)
        if spec.solves_mdp:
            defaults["risk"] = "learn:wang"  # A misspecified risk would bias the fitted rewards.
    elif spec.solves_mdp:
        defaults["reward_range"] = (-20.0, 20.0)  # Actions that are never taken need low rewards.
    return defaults | dict(spec.defaults) | {"algorithm": default_algorithm}


def restore_config(settings: Mapping[str, Any], explicit_names: Collection[str]) -> Config:
    """Rebuilds a stored config with exactly its stored values, whatever the defaults are now."""
    values = {name: _validate_setting(name, value) for name, value in settings.items()}
    defaults = {k: x for k, x in _infer_defaults(values).items() if k not in explicit_names}
    return Config(_defaults=defaults, **values)


def get_setting_field(name: str) -> dataclasses.Field:
    """Returns the field of `Config` called `name`, or raises `ConfigError` with the closest."""
    if name not in _FIELDS:
        (closest,) = difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0)
        raise ConfigError(f"unknown setting {name!r}; the closest is {closest!r}")
    return _FIELDS[name]


def parse_risk(risk: str) -> tuple[str, tuple[float, ...]]:
    """Splits a risk measure's text into the name of its distortion and the arguments.

    >>> parse_risk("cvar:0.05"), parse_risk("neutral"), parse_risk("learn:wang")
    (('cvar', (0.05,)), ('neutral', ()), ('learn:wang', ()))
    """
    if risk in ("neutral", *LEARNED_RISKS):
        return risk, ()
    name, _, text = str(risk).partition(":")
    try:
        level_type, level = _RISK_LEVEL_TYPES[name], float(text)
    except KeyError, ValueError:
        raise ConfigError(
            f"unknown risk {risk!r}: write neutral, cvar:0.05, var:0.05, wang:0.5, power:-2, "
            "learn:cvar or learn:wang"
        ) from None
    return name, (validate(f"{name} level", level, level_type),)


def _select_explicit_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Validates the arguments of `Config`, and drops those that are only copied defaults."""
    values = {k: _validate_setting(k, x) for k, x in arguments.items() if k != "_defaults"}
    if "_defaults" in arguments:
        replaced = list(arguments)[: list(arguments).index("_defaults")]
        defaults = {k: x for k, x in arguments["_defaults"].items() if k not in replaced}
    elif values.keys() == _FIELDS.keys():  # As from `dataclasses.asdict`.
        defaults = _infer_defaults(values)
    else:
        defaults = {}
    return dict(item for item in values.items() if item not in defaults.items())


def _infer_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults behind resolved settings. The algorithm counts as explicit."""
    return {name: x for name, x in resolve_defaults(values).items() if name != "algorithm"}


def _validate_setting(name: str, value: Any) -> Any:
    return validate(name, value, get_setting_field(name).type)


def _get_risks(settings: Mapping[str, Any]) -> list[str]:
    return [settings.get("risk", "neutral"), *dict(settings.get("group_risk", ())).values()]
