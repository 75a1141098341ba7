"""The critic's Bellman targets: of the whole return (Eq. 9), or nested (Eq. 23)."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float

from distirl_jax.agents import Groups, SoftValue
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.state import Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.distributions import RewardFamily
from distirl_jax.policies import ActionSample, select_by_index
from distirl_jax.risk import risk_measure

# Returns the actions at which the critic is trained, and the normal scores of their rewards.
type ActionSelector = Callable[[NetworkAgent, Batch, Noise], tuple[ActionSample, Array]]


class BellmanTargets(NamedTuple):
    """For each row: the action that is trained, and the targets of the critic's outputs."""

    actions: ActionSample
    values: Float[Array, "rows targets"]
    entropy_bonus: Float[Array, "rows 1"]
    later_premium: Float[Array, "rows 1"] | None = None


class _NextStateValues(NamedTuple):
    next_value: SoftValue
    next_entropy_bonus: Float[Array, "rows 1"]
    next_premium: Float[Array, "rows 1"] | float = 0.0


def select_recorded_actions(
    agent: NetworkAgent, batch: Batch, noise: Noise
) -> tuple[ActionSample, Array]:
    """Trains the critic on the recorded transitions."""
    return agent.to_action_sample(batch.actions), noise.demonstrated_reward


def select_policy_actions(
    agent: NetworkAgent, batch: Batch, noise: Noise
) -> tuple[ActionSample, Array]:
    """Trains the critic on the policy's actions with the recorded next states, as in §4.3."""
    actions = agent.sample_actions(batch.observations, batch.groups, noise.action)
    return actions, noise.learner_reward


@dataclasses.dataclass(frozen=True)
class Backup(abc.ABC):
    """A Bellman operator, and the meaning that it gives the critic's outputs.

    Attributes:
      select_actions: Which actions the critic is trained on.
      bootstraps_extra_data_actions: Whether extra data bootstraps from its own next actions. A
        cloned policy means nothing far from the demonstrations.
      risk_neutral_policy: Whether a discrete policy is a softmax of E[Z], not of M(Z). Cloning must
        constrain the quantity that the backup bootstraps, or that quantity drifts.
      residual: Whether the critic is the reward plus a network's continuation.
      mean_only: Whether the critic learns only the mean, as in the ablation of Table 3.
      uses_target_critic: Whether the next values come from the target critic, or from the critic.
    """

    select_actions: ActionSelector
    bootstraps_extra_data_actions: bool = False
    risk_neutral_policy: bool = False
    residual: bool = False
    mean_only: bool = False
    uses_target_critic: bool = True

    @property
    def auxiliary_size(self) -> int:
        """The number of the critic's outputs that follow its quantiles."""
        return 0

    def compute_targets(self, state: TrainState, batch: Batch, noise: Noise) -> BellmanTargets:
        """Applies the operator to the target critic, on a batch of demonstrations or extra data."""
        if batch.multistep is None:
            return self._compute_one_step_targets(state, batch, noise)
        return self._compute_multistep_targets(state, batch, noise)

    def _compute_multistep_targets(
        self, state: TrainState, batch: Batch, noise: Noise
    ) -> BellmanTargets:
        """Adds the earlier steps' rewards, and mean entropy bonuses, to the last step's targets."""
        agent, discount, steps = state.agent, state.agent.hyperparameters.discount, batch.multistep
        assert steps is not None
        last = batch._replace(observations=steps.observations[:, -1], actions=steps.actions[:, -1])
        targets = self._compute_one_step_targets(state, last, noise)
        assert targets.later_premium is not None

        def sample_rewards(observations: Array, actions: Array, offset: Array) -> Array:
            normal_scores = jnp.roll(noise.learner_reward, offset, axis=0)  # Independent by step.
            sample = agent.to_action_sample(actions)
            return self._sample_rewards(agent, observations, sample, batch.groups, normal_scores)

        offsets = jnp.arange(steps.actions.shape[1] - 1)
        rewards = jax.vmap(sample_rewards, (1, 1, 0), 1)(
            steps.observations[:, :-1], steps.actions[:, :-1], offsets
        )[..., 0]
        # The critic learns values relative to the offsets, which each step must therefore subtract.
        value_offset, bonus_offset = (x[batch.groups, None] for x in agent.value_offsets)
        earlier_count = steps.lengths[:, None] - 1
        excess = discount**offsets * (rewards - value_offset + bonus_offset)
        excess = jnp.sum(excess, axis=1, keepdims=True, where=offsets < earlier_count)
        factor = discount**earlier_count
        return BellmanTargets(
            agent.to_action_sample(batch.actions),
            value_offset + excess + factor * (targets.values - value_offset),
            bonus_offset + factor * (targets.entropy_bonus - bonus_offset),
            factor * targets.later_premium,
        )

    def _compute_one_step_targets(
        self, state: TrainState, batch: Batch, noise: Noise
    ) -> BellmanTargets:
        agent, discount = state.agent, state.agent.hyperparameters.discount
        uses_recorded_actions = self.bootstraps_extra_data_actions and batch.lookahead is not None
        actions, normal_scores = self.select_actions(agent, batch, noise)
        next_agent = state.target_agent if self.uses_target_critic else agent
        next_actions = next_agent.sample_actions(
            batch.next_observations, batch.groups, noise.next_action
        )
        if uses_recorded_actions:
            next_actions = _prefer_recorded_next_actions(agent, next_actions, batch)
        reward = self._sample_rewards(
            agent, batch.observations, actions, batch.groups, normal_scores
        )
        next_value, next_bonus, next_premium = self._evaluate_next_states(
            next_agent, batch, next_actions
        )

        termination = agent.structure.objective.termination
        terminal_value = termination.compute_terminal_values(agent, batch, actions)
        if uses_recorded_actions:
            bonus_offsets = agent.value_offsets.entropy_bonus[batch.groups, None]
            next_bonus = bonus_offsets / jnp.maximum(discount, 1e-6)
        terminal_bonus = termination.get_entropy_bonus(next_bonus, batch)

        terminals = batch.terminals[:, None]
        next_bonus = jnp.where(terminals, terminal_bonus, next_bonus)
        future_value = jnp.where(terminals, terminal_value, next_value.value) + next_bonus
        future_bonus = jnp.where(terminals, 0.0, next_value.entropy_bonus) + next_bonus
        later_premium = discount * jnp.where(terminals, 0.0, next_premium)
        values = reward + discount * future_value
        return BellmanTargets(actions, values, discount * future_bonus, later_premium)

    def _sample_rewards(
        self,
        agent: NetworkAgent,
        observations: Array,
        actions: ActionSample,
        groups: Groups,
        normal_scores: Float[Array, "rows 1"],
    ) -> Float[Array, "rows 1"]:
        """Returns what each row's reward adds to its targets."""
        rewards = agent.rewards(observations, actions.actions)
        targets = self._compute_reward_targets(agent, rewards, groups, normal_scores)
        return actions.select_sampled(targets)

    def compute_reward_part(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions quantiles"]:
        """Returns what a residual critic adds to its network's quantiles."""
        expected = self.compute_expected_reward(agent, rewards, groups)
        return jnp.repeat(expected[..., None], agent.structure.networks.quantile_count, axis=-1)

    @abc.abstractmethod
    def build_readout(
        self, weights: Float[Array, "groups quantiles"], risk_neutral: bool
    ) -> Float[Array, "groups outputs 2"]:
        """Extends the quantiles' weights to the linear map from all outputs to a `SoftValue`."""

    @abc.abstractmethod
    def split_level(self, level: Array, premium: Array) -> tuple[Array, Array]:
        """Returns M(r) and E[r] of a reward that adds `level` to the targets and has `premium`."""

    @abc.abstractmethod
    def compute_return_quantiles(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows actions quantiles"]:
        """Converts the critic's outputs to return quantiles without entropy bonus or offset."""

    @abc.abstractmethod
    def compute_shaping_term(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows"]:
        """Returns this backup's part of the shaped reward, for discrete actions."""

    @abc.abstractmethod
    def compute_expected_reward(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions"]:
        """Returns what `rewards` contribute to the targets, on average."""

    @abc.abstractmethod
    def _compute_reward_targets(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups, normal_scores: Array
    ) -> Float[Array, "rows actions 1"]:
        """Returns what `rewards` add to the targets, given `normal_scores` of shape [rows, 1]."""

    @abc.abstractmethod
    def _evaluate_next_states(
        self, agent: NetworkAgent, batch: Batch, next_actions: ActionSample
    ) -> _NextStateValues: ...


@dataclasses.dataclass(frozen=True)
class ReturnBackup(Backup):
    """Eq. 9: Z = r + γ Z(s′, a′), the distribution of the whole return, with no entropy in it."""

    def compute_reward_part(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions quantiles"]:
        if self.mean_only:
            return super().compute_reward_part(agent, rewards, groups)
        return agent.compute_reward_quantiles(rewards)

    def build_readout(
        self, weights: Float[Array, "groups quantiles"], risk_neutral: bool
    ) -> Float[Array, "groups outputs 2"]:
        return jnp.stack([weights, jnp.zeros_like(weights)], axis=-1)

    def split_level(self, level: Array, premium: Array) -> tuple[Array, Array]:
        return level - premium, level

    def compute_return_quantiles(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows actions quantiles"]:
        return jnp.sort(agent.apply_critic(observations, actions, groups), axis=-1)

    def compute_shaping_term(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows"]:
        """Returns minus the entropy bonus, which these values do not include."""
        probabilities = jax.nn.softmax(agent.policy_distribution(observations, groups)[0])
        return -agent.entropy_weight * jnp.sum(entr(probabilities), axis=-1)

    def compute_expected_reward(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions"]:
        return jnp.mean(agent.compute_reward_quantiles(rewards), axis=-1)

    def _compute_reward_targets(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups, normal_scores: Array
    ) -> Float[Array, "rows actions 1"]:
        return rewards.transform(normal_scores[:, None])

    def _evaluate_next_states(
        self, agent: NetworkAgent, batch: Batch, next_actions: ActionSample
    ) -> _NextStateValues:
        outputs = agent.apply_critic(batch.next_observations, next_actions.actions, batch.groups)
        no_bonus = jnp.zeros((len(outputs), 1))
        next_value = SoftValue(next_actions.select_sampled(outputs), no_bonus)
        return _NextStateValues(next_value, no_bonus)


@dataclasses.dataclass(frozen=True)
class NestedBackup(Backup):
    """Eq. 23. The target varies with s′ alone, so M of the critic is M(r) + γ M_s′[V(s′)].

    Attributes:
      separates_premium: Whether the quantiles bootstrap from E[Z], and one more output sums the
        risk premiums E[Z] − M(Z) of later transitions. A network's quantiles include its own error,
        which would compound until the values diverge if the premiums fed back into them.
    """

    separates_premium: bool = False

    @property
    def auxiliary_size(self) -> int:
        """The later premiums, if they are separate, and then the entropy bonus."""
        return 2 if self.separates_premium else 1

    def build_readout(
        self, weights: Float[Array, "groups quantiles"], risk_neutral: bool
    ) -> Float[Array, "groups outputs 2"]:
        weights = jnp.pad(weights, [(0, 0), (0, self.auxiliary_size)])
        if self.separates_premium and not risk_neutral:
            weights = weights.at[:, -2].set(-1.0)
        return jnp.stack([weights, jnp.zeros_like(weights).at[:, -1].set(1.0)], axis=-1)

    def split_level(self, level: Array, premium: Array) -> tuple[Array, Array]:
        return level, level + premium

    def compute_return_quantiles(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows actions quantiles"]:
        outputs = agent.apply_critic(observations, actions, groups)
        quantiles, auxiliary = jnp.split(outputs, [-self.auxiliary_size], axis=-1)
        quantiles = jnp.sort(quantiles, axis=-1) - jnp.sum(auxiliary, axis=-1, keepdims=True)
        return quantiles + agent.compute_reward_deviations(observations, actions, groups)

    def compute_shaping_term(
        self, agent: NetworkAgent, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows"]:
        """Returns the risk premium of the coming transition, as the policy values it."""
        if self.risk_neutral_policy:
            return jnp.zeros(len(groups))
        quantiles = agent.apply_critic(observations, None, groups)[..., : -self.auxiliary_size]
        values = risk_measure(quantiles, agent.hyperparameters.risk_weights[groups, None])
        return select_by_index(values - jnp.mean(quantiles, axis=-1), actions)

    def compute_expected_reward(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions"]:
        return agent.apply_risk_measure(rewards, groups)

    def _compute_reward_targets(
        self, agent: NetworkAgent, rewards: RewardFamily, groups: Groups, normal_scores: Array
    ) -> Float[Array, "rows actions 1"]:
        return agent.apply_risk_measure(rewards, groups)[..., None]

    def _evaluate_next_states(
        self, agent: NetworkAgent, batch: Batch, next_actions: ActionSample
    ) -> _NextStateValues:
        next_pairs = batch.next_observations, next_actions.actions, batch.groups
        readout = agent.build_readout(risk_neutral=False)
        if self.separates_premium:
            readout = jnp.concatenate([agent.build_readout(risk_neutral=True), readout], axis=-1)
        # The bootstrapped value and its bonus, and then the risk-adjusted ones if those differ.
        outputs = jnp.unstack(agent.apply_critic(*next_pairs, readout), axis=-1)
        value, bonus, adjusted = (next_actions.expectation(outputs[x])[:, None] for x in (0, 1, -2))
        next_bonus = agent.entropy_weight * next_actions.entropy
        return _NextStateValues(SoftValue(value, bonus), next_bonus[:, None], value - adjusted)


def _prefer_recorded_next_actions(
    agent: NetworkAgent, sampled: ActionSample, batch: Batch
) -> ActionSample:
    """Uses any recorded next action, so that no value leaves the data's support."""
    assert batch.lookahead is not None
    recorded = agent.to_action_sample(batch.lookahead.next_actions)
    return jax.tree.map(
        lambda *options: jax.vmap(jnp.where)(batch.continues.ravel(), *options), recorded, sampled
    )
