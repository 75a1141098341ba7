"""The fields of `Config`, in groups, with their constraints, defaults and help."""

import dataclasses
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, MaxLen

from distirl_jax.validation import (
    FiniteFloat,
    Fraction,
    FractionBelowOne,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

HiddenSizes = Annotated[tuple[Annotated[PositiveInt, Le(65_536)], ...], MaxLen(100)]


def get_setting_names(*groups: type) -> frozenset[str]:
    """Returns the names of the settings in `groups`, which are classes of this module."""
    return frozenset(field.name for group in groups for field in dataclasses.fields(group))


def _define_setting(default: Any, help_text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help_text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemonstratorSettings:
    """The model of the demonstrator."""

    risk: str = _define_setting(
        "cvar:0.05",
        "Risk measure: neutral, cvar:LEVEL, var:LEVEL, wang:SHIFT or power:ETA; "
        "with use_rewards also learn:cvar or learn:wang",
    )
    group_risk: tuple[tuple[str, str], ...] = _define_setting(
        (), "NAME=RISK: the risk measure of one group"
    )
    history: Annotated[PositiveInt, Le(64)] = _define_setting(
        1, "Number of most recent observations that make up a state"
    )
    discount: FractionBelowOne = _define_setting(0.99, "Discount factor")
    temperature: PositiveFloat | None = _define_setting(1.0, "Weight of the policy's entropy")
    backup: Literal["nested", "return"] = _define_setting(
        "nested", "Apply the risk measure at each step, or to the whole return"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardSettings:
    """The reward distribution and its prior."""

    reward_family: Literal["gaussian", "skew_normal", "quantile", "deterministic"] = (
        _define_setting("gaussian", "Family of reward distributions")
    )
    reward_inputs: Literal["state_action", "state"] = _define_setting(
        "state_action", "Inputs of the reward"
    )
    use_rewards: bool = _define_setting(
        False, "Also fit the recorded rewards; NaN marks a missing value"
    )
    reward_range: tuple[FiniteFloat, FiniteFloat] | None = _define_setting(
        (-5.0, 5.0), "Bounds on the reward's location"
    )
    prior_mean: FiniteFloat | None = _define_setting(0.0, "Mean of the Gaussian reward prior")
    prior_scale: PositiveFloat | None = _define_setting(
        1.0, "Standard deviation of the reward prior"
    )
    partial_pooling: bool = _define_setting(
        True, "Exact fits: state and action effects, with prior scales estimated from the data"
    )
    kl_weight: NonNegativeFloat = _define_setting(0.01, "Weight of the KL divergence to the prior")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """The terms of the losses. docs/method.md gives the reason for each."""

    dominance_weight: NonNegativeFloat = _define_setting(0.1, "Weight of the dominance violation")
    dominance_margin: NonNegativeFloat = _define_setting(
        0.25, "Continuous actions: margin of the dominance violation, in prior scales"
    )
    gradient_penalty: NonNegativeFloat = _define_setting(
        2.5, "Continuous actions: weight of the penalty on the reward's action gradient"
    )
    smooth_reward: bool = _define_setting(
        False, "Continuous actions: SiLU activations and smaller outputs in the reward network"
    )
    residual_critic: bool = _define_setting(
        True, "Continuous actions: the critic is the reward plus a learned continuation"
    )
    entropy_scale: NonNegativeFloat = _define_setting(
        0.005, "Continuous actions: the entropy bonus has the weight temperature * entropy_scale"
    )
    reward_objective: Literal["dominance", "mean"] = _define_setting(
        "dominance", "Statistic that compares the expert's and the learner's returns"
    )
    critic_objective: Literal["quantile", "td"] = _define_setting(
        "quantile", "Quantile regression, or temporal-difference learning of the mean"
    )
    risk_gap: NonNegativeFloat = _define_setting(
        1.0, "Weight of the discrete actions' risk gap and of the group loss; 0 disables them"
    )
    real_transitions: bool = _define_setting(
        True, "Train the critic on the demonstrated actions, not the policy's"
    )
    anchor: bool = _define_setting(True, "Regularize the policy with behaviour cloning")
    objective_weight: NonNegativeFloat = _define_setting(
        1e-3, "With anchor: weight of the risk objective, relative to the squared action error"
    )
    comparison_noise: NonNegativeFloat = _define_setting(
        1.0, "Maximum noise on the reward's negative samples; 0 also removes its state term"
    )
    absorbing: bool = _define_setting(True, "Learn the reward of the absorbing state")
    termination: Literal["auto", "goal", "failure"] = _define_setting(
        "auto",
        "Meaning of the demonstrations' terminal steps; auto follows their success marks or, "
        "without marks, takes them for the goal if most episodes terminate",
    )
    uncertainty_weight: NonNegativeFloat = _define_setting(
        10.0, "ml_irl: penalty on the dynamics ensemble's uncertainty"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The learner's own transitions, from a simulator or from extra data."""

    env_steps: Annotated[int, Ge(0), Le(2**31 - 1)] = _define_setting(
        0, "With env: maximum number of environment steps of each seed"
    )
    off_policy: bool = _define_setting(
        False,
        "Train the critic and the policy by off-policy RL on the learner's transitions; "
        "env_steps turns it on",
    )
    exploration_noise: NonNegativeFloat = _define_setting(
        0.1, "With env: standard deviation of the noise on continuous actions, scaled to [-1, 1]"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The sizes of the networks."""

    quantiles: Annotated[PositiveInt, Le(10_000)] = _define_setting(
        32, "Number of quantiles of the critic"
    )
    policy_layers: HiddenSizes = _define_setting((256, 128, 64), "Hidden sizes of the policy")
    critic_layers: HiddenSizes = _define_setting((64, 64), "Hidden sizes of the critic")
    reward_layers: HiddenSizes = _define_setting((64, 64), "Hidden sizes of the reward")
    precision: Literal["float32", "bfloat16"] = _define_setting(
        "float32", "Type of the operands of the networks' matrix products"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Minibatches and optimization."""

    steps: Annotated[PositiveInt, Le(2**31 - 1)] = _define_setting(10_000, "Number of updates")
    batch_size: Annotated[PositiveInt, Le(1_000_000)] = _define_setting(
        256, "Transitions in a minibatch"
    )
    window: Annotated[PositiveInt, Le(10_000)] = _define_setting(
        4, "Maximum number of steps in a sampled return"
    )
    policy_learning_rate: NonNegativeFloat = _define_setting(3e-3, "Learning rate of the policy")
    critic_learning_rate: NonNegativeFloat = _define_setting(3e-3, "Learning rate of the critic")
    reward_learning_rate: NonNegativeFloat = _define_setting(1e-3, "Learning rate of the reward")
    momentum: FractionBelowOne = _define_setting(0.9, "Beta1 of the default AdamW optimizer")
    schedule: Literal["cosine", "constant", "inverse_sqrt"] = _define_setting(
        "cosine", "Learning-rate schedule; inverse_sqrt decays only the reward's (Theorem 5.6)"
    )
    policy_weight_decay: NonNegativeFloat = _define_setting(0.4, "Weight decay of the policy")
    reward_weight_decay: NonNegativeFloat = _define_setting(0.5, "Weight decay of the reward")
    target_rate: Fraction = _define_setting(0.02, "Polyak averaging rate of the target critic")
    huber_threshold: PositiveFloat = _define_setting(0.01, "Kappa of the quantile Huber loss")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiagnosticsSettings:
    """The additional fits behind the diagnostics."""

    held_out: FractionBelowOne = _define_setting(
        0.2,
        "Fraction of the subjects that a separate fit is tested on; 0 skips that fit. Unless this "
        "is set, that fit may stop after a fifth of the steps",
    )
    bootstrap: Annotated[int, Ge(5), Le(100_000)] | Literal[0] = _define_setting(
        20, "Number of refits for an exact fit's intervals, at least 5; 0 skips them"
    )


SETTING_GROUPS = (
    DemonstratorSettings,
    RewardSettings,
    ObjectiveSettings,
    LearnerSettings,
    NetworkSettings,
    OptimizerSettings,
    DiagnosticsSettings,
)
