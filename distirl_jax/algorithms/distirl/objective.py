"""The objective of Algorithm 1. `build_objective` is the only code that reads its flags."""

from collections.abc import Callable
from typing import NamedTuple

from distirl_jax import losses
from distirl_jax.algorithms.distirl import (
    backups,
    critic,
    negatives,
    off_policy,
    policy,
    reward,
    rollouts,
    state_term,
    termination,
)
from distirl_jax.algorithms.distirl.terms import LossTerm
from distirl_jax.algorithms.spaces import Spaces
from distirl_jax.config import Config
from distirl_jax.errors import ConfigError

# Margins are a convention and a stated risk may be wrong, so direct evidence outweighs them.
_GROUP_WEIGHT, _RECORDED_REWARD_WEIGHT = 10.0, 50.0
_GOAL_PROBABILITIES = {"auto": None, "goal": 1.0, "failure": 0.0}


class Objective(NamedTuple):
    """What the three losses consist of. It is static and hashable.

    Attributes:
      backup: The critic's Bellman targets.
      termination: The value of what follows a terminal step.
      select_transitions: Maps a batch and its noise to the rows that the critic is trained on.
      negative_samplers: The learner's sides of the dominance loss. The first is the policy's.
      return_estimator: Reduces a window's sampled rewards to one return.
      critic_terms, policy_terms, reward_terms: The summands of each loss.
      has_state_term: Whether the reward has a state term.
      uses_margin: Whether the dominance loss has a margin, and the same noise on both sides.
      needs_continuation: Whether the policy's gradient passes through the critic's network even
        without extra data.
      off_policy: Whether the critic and the policy train on the learner's own transitions.
    """

    backup: backups.Backup
    termination: termination.Termination
    select_transitions: Callable
    negative_samplers: tuple[negatives.NegativeSampler, ...]
    return_estimator: Callable
    critic_terms: tuple[LossTerm, ...]
    policy_terms: tuple[LossTerm, ...]
    reward_terms: tuple[LossTerm, ...]
    has_state_term: bool
    uses_margin: bool
    needs_continuation: bool
    off_policy: bool

    @property
    def uses_interpolation(self) -> bool:
        """Whether a gradient penalty reads `Noise.interpolation`."""
        return self.has_state_term or self._has_reward_term(reward.action_gradient_term)

    @property
    def uses_rollouts(self) -> bool:
        """Whether the reward's samples come from a finite task's transitions."""
        return self._has_reward_term(rollouts.rollout_term)

    @property
    def rollout_noise_size(self) -> int:
        """The width of `Noise.rollout`."""
        return rollouts.ROLLOUT_NOISE_SIZE if self.uses_rollouts else 0

    def _has_reward_term(self, function: Callable) -> bool:
        return any(term.function is function for term in self.reward_terms)


class _ResolvedFlags(NamedTuple):
    """The flags that depend on the spaces as well as on the config."""

    uses_cloning: bool
    has_state_term: bool
    uses_rollouts: bool


def build_objective(config: Config, spaces: Spaces) -> Objective:
    """Selects the loss terms, the backup and the negative samplers that a config asks for.

    Args:
      config: The settings. Finite spaces need neither cloning nor a state term.
      spaces: The encoded spaces.

    Returns:
      The objective. Equal configs and spaces give equal objectives.
    """
    state_only = config.reward_inputs == "state"
    flags = _ResolvedFlags(
        uses_cloning=config.anchor and not spaces.finite,
        has_state_term=config.comparison_noise > 0 and not spaces.finite,
        uses_rollouts=state_only and spaces.finite and not config.off_policy,
    )
    backup = _build_backup(config, spaces, flags)
    select_transitions = rollouts.select_recorded_transitions
    if flags.uses_rollouts:
        select_transitions = rollouts.sample_uniform_transitions
    negative_samplers = _build_negative_samplers(spaces, flags)
    if config.off_policy:
        select_transitions = off_policy.select_learner_transitions
        negative_samplers = negative_samplers[0], off_policy.sample_learner_windows
    return Objective(
        backup=backup,
        termination=_build_termination(config, spaces),
        select_transitions=select_transitions,
        negative_samplers=negative_samplers,
        # The risk gap is a mean over steps, so the returns beside it must be too.
        return_estimator=losses.window_mean_return if config.risk_gap else losses.window_return,
        critic_terms=_build_critic_terms(config, spaces, flags),
        policy_terms=_build_policy_terms(config, spaces, flags),
        reward_terms=(
            *_build_comparison_terms(config, spaces, flags),
            *_build_identification_terms(config, spaces),
            *_build_termination_terms(config, spaces),
        ),
        has_state_term=flags.has_state_term,
        # A discrete policy can equal the demonstrator's, so a margin would only bias its reward.
        uses_margin=config.dominance_margin > 0 and not spaces.actions.discrete,
        needs_continuation=state_only or not backup.residual,
        off_policy=config.off_policy,
    )


def _build_backup(config: Config, spaces: Spaces, flags: _ResolvedFlags) -> backups.Backup:
    select_actions = backups.select_policy_actions
    if config.real_transitions or config.off_policy or flags.uses_rollouts:
        select_actions = backups.select_recorded_actions
    options = {
        "bootstraps_extra_data_actions": flags.uses_cloning,
        "residual": config.residual_critic and not spaces.actions.discrete,
        "mean_only": config.critic_objective == "td",
        # A state reward oscillates if the policy lags behind it, and a table is stable anyway.
        "uses_target_critic": not (flags.uses_rollouts and spaces.tabular),
    }
    if config.backup == "return":
        return backups.ReturnBackup(select_actions, **options)
    return backups.NestedBackup(
        select_actions,
        risk_neutral_policy=flags.uses_cloning or (config.off_policy and not spaces.finite),
        separates_premium=not spaces.finite,
        **options,
    )


def _build_termination(config: Config, spaces: Spaces) -> termination.Termination:
    if not config.absorbing:
        return termination.ZeroTerminalValue()
    if spaces.finite:
        return termination.TabularAbsorbingState()
    return termination.AbsorbingState(_GOAL_PROBABILITIES[config.termination])


def _build_negative_samplers(
    spaces: Spaces, flags: _ResolvedFlags
) -> tuple[negatives.NegativeSampler, ...]:
    sampler: negatives.NegativeSampler = negatives.sample_policy_actions
    if flags.uses_cloning and spaces.actions.discrete:
        sampler = negatives.sample_reward_softmax
    elif flags.uses_cloning and flags.has_state_term:
        sampler = negatives.sample_noisy_policy_actions
    if spaces.finite or flags.has_state_term:
        return (sampler,)
    return sampler, negatives.sample_extra_data


def _build_critic_terms(
    config: Config, spaces: Spaces, flags: _ResolvedFlags
) -> tuple[LossTerm, ...]:
    regression = {"quantile": critic.quantile_term, "td": critic.temporal_difference_term}
    terms = [LossTerm(regression[config.critic_objective])]
    if config.backup == "nested":
        terms.append(LossTerm(critic.entropy_bonus_term))
    if config.backup == "nested" and not spaces.finite:
        terms.append(LossTerm(critic.later_premium_term))
    if flags.uses_rollouts:  # Its transitions cover every action, and are not demonstrations.
        return tuple(terms)
    if config.real_transitions and spaces.tabular and not config.off_policy:
        terms.append(LossTerm(critic.untried_action_term))
    if config.anchor and spaces.actions.discrete and not spaces.tabular:
        terms.append(LossTerm(critic.cloning_term))
    return tuple(terms)


def _build_policy_terms(
    config: Config, spaces: Spaces, flags: _ResolvedFlags
) -> tuple[LossTerm, ...]:
    if spaces.actions.discrete:  # The softmax of the critic minimizes Eq. 6 exactly.
        return ()
    if config.off_policy and not flags.uses_cloning:
        return (LossTerm(off_policy.learner_objective_term),)
    if config.off_policy:
        has_simulator = config.env_steps > 0
        return (
            LossTerm(
                off_policy.demonstration_cloning_term
                if has_simulator
                else off_policy.log_cloning_term
            ),
            LossTerm(off_policy.normalized_objective_term, ("objective_weight",)),
        )
    if not flags.uses_cloning:
        return (LossTerm(policy.risk_objective_term),)
    return (
        LossTerm(policy.cloning_term),
        LossTerm(policy.error_scaled_risk_objective_term, ("objective_weight",)),
    )


def _build_comparison_terms(
    config: Config, spaces: Spaces, flags: _ResolvedFlags
) -> list[LossTerm]:
    """Returns the reward's terms that compare the demonstrations with negative samples."""
    if flags.uses_rollouts:
        if config.reward_objective != "dominance":
            raise ConfigError("a state reward on finite spaces requires reward_objective=dominance")
        return [LossTerm(rollouts.rollout_term), LossTerm(reward.kl_term, (0.0,), "kl")]
    mismatch = {"dominance": reward.dominance_term, "mean": reward.mean_matching_term}
    terms = [
        LossTerm(mismatch[config.reward_objective], ("dominance_weight",)),
        LossTerm(reward.kl_term, ("kl_weight",), "kl"),
    ]
    if spaces.actions.discrete and config.risk_gap:
        terms.append(LossTerm(reward.risk_gap_term, ("risk_gap",), "risk_gap"))
    if not spaces.actions.discrete and config.gradient_penalty:
        terms.append(
            LossTerm(reward.action_gradient_term, ("dominance_weight", "gradient_penalty"))
        )
    if flags.has_state_term:
        state_mismatch = state_term.state_dominance_term
        if config.off_policy and config.reward_objective == "mean":
            state_mismatch = state_term.state_mean_matching_term
        terms.append(LossTerm(state_mismatch, ("dominance_weight",), "state_loss"))
        terms.append(LossTerm(state_term.state_kl_term, ("kl_weight",)))
    elif not spaces.finite:
        terms.append(LossTerm(reward.extra_data_ranking_term, metric_name="extra_loss"))
    return terms


def _build_identification_terms(config: Config, spaces: Spaces) -> list[LossTerm]:
    """Returns the reward's terms that identify its standard deviation."""
    terms = []
    if config.risk_gap and spaces.group_count > 1 and not spaces.finite:
        weight = (_GROUP_WEIGHT, "risk_gap", "temperature")
        terms.append(LossTerm(reward.group_term, weight, "group_loss"))
    if config.use_rewards:
        terms.append(
            LossTerm(reward.recorded_reward_term, (_RECORDED_REWARD_WEIGHT,), "outcome_loss")
        )
    return terms


def _build_termination_terms(config: Config, spaces: Spaces) -> list[LossTerm]:
    if not config.absorbing:
        return []
    if spaces.finite:
        return [LossTerm(termination.terminal_value_term)]
    return [
        LossTerm(termination.absorbing_reward_term, ("dominance_weight",)),
        LossTerm(termination.goal_term, ("dominance_weight",)),
    ]
