"""The learned reward, shaped for a learner that has no absorbing state and no entropy bonus.

Such a learner maximizes the expected discounted sum up to termination. The model's demonstrator
also earns an entropy bonus, is averse to bad transitions, and keeps earning after termination.
Omitting any of these makes the learner stall beside a goal or terminate early, so a step's shaped
reward is

    reward + correction − the absorbing state's reward + (at termination) the terminal reward.

The correction turns the soft, risk-sensitive Bellman equation into the ordinary one with the same
optimal actions.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from distirl_jax.agents import Agent, Groups
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.inference import queries
from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import ASSUMED_GOAL
from distirl_jax.tabular.agent import ExactAgent

REWARD_KINDS = ("risk_adjusted", "mean", "sample")
type ShapedRewards = dict[str, Float[Array, "rows"]]


class AbsorbingRewards(NamedTuple):
    """The absorbing state's reward for each step, risk-adjusted and on average, and for entry."""

    risk_adjusted: Float[Array, "groups"]
    mean: Float[Array, "groups"]
    entry: Float[Array, "groups"]


class ShapingInputs(NamedTuple):
    """Encoded transitions, with the standard normal scores of their sampled rewards."""

    observations: Array
    actions: Array
    next_observations: Array
    groups: Groups
    normal_scores: Float[Array, "rows 1"]


class NetworkShaping(NamedTuple):
    """The shaping terms of a `NetworkAgent`."""

    @classmethod
    def create(cls, model: Model) -> Self:
        if model.run_info.get("assumed_goal"):
            warnings.warn(ASSUMED_GOAL, stacklevel=4)
        return cls()

    def compute_absorbing_rewards(self, agent: NetworkAgent) -> AbsorbingRewards:
        objective, bonus = agent.structure.objective, agent.value_offsets.entropy_bonus
        if not agent.structure.spaces.actions.discrete:  # The shaped reward has no entropy bonus.
            bonus = jnp.zeros_like(bonus)
        # No data shows the absorbing state's risk. With any other premium than the demonstrations'
        # average, the kinds "mean" and "sample" would gain or lose a constant by terminating.
        premiums = agent.compute_risk_premiums(agent.get_prior_rewards(), jnp.arange(len(bonus)))
        level = objective.termination.get_step_rewards(agent) + bonus
        assert agent.excess_premiums is not None
        levels = objective.backup.split_level(level, premiums[:, 0] + agent.excess_premiums)
        return AbsorbingRewards(*levels, entry=bonus)

    def compute_correction(self, agent: NetworkAgent, inputs: ShapingInputs) -> Array:
        observations, actions, _, groups, _ = inputs
        if not agent.structure.spaces.actions.discrete:  # The entropy bonus is negligible.
            return jnp.zeros(len(groups))
        backup, temperature = agent.structure.objective.backup, agent.hyperparameters.temperature
        correction = _compute_entropy_correction(agent, inputs, temperature)
        return correction + backup.compute_shaping_term(agent, observations, actions, groups)

    def compute_terminal_rewards(
        self, shaper: RewardShaper, inputs: ShapingInputs
    ) -> ShapedRewards:
        values = _average_seeds(self._compute_terminal_values, shaper.agents, inputs)
        return dict.fromkeys(REWARD_KINDS, shaper.absorbing.entry[inputs.groups] + values)

    def _compute_terminal_values(self, agent: NetworkAgent, inputs: ShapingInputs) -> Array:
        observations, actions, next_observations, groups, _ = inputs
        objective = agent.structure.objective
        values = objective.termination.compute_entry_values(agent, observations, actions)
        if objective.uses_rollouts:  # A terminal state has a reward, and so a value, of its own.
            next_values, _ = agent.compute_action_values(next_observations, None, groups)
            values = jnp.where(next_observations == observations, values, next_values.max(axis=1))
        return agent.hyperparameters.discount * values


class ExactShaping(NamedTuple):
    """The shaping terms of an `ExactAgent`.

    Attributes:
      can_terminate: The pairs that terminate with some probability under the model's dynamics.
      terminal_weights: The discounted number of steps for which a terminal state gives its reward.
    """

    can_terminate: Bool[Array, "states actions"]
    terminal_weights: Float[Array, "states"]

    @classmethod
    def create(cls, model: Model) -> Self:
        assert model.dynamics is not None
        edges, discount = model.dynamics.transitions, model.config.discount
        state_reward = model.config.reward_inputs == "state"
        self_loops = state_reward and model.config.absorbing
        sources = edges.pairs // edges.num_actions
        leaves = edges.successors != (sources if self_loops else edges.num_states)
        is_terminal = ~np.isin(np.arange(edges.num_states), sources[leaves]) & state_reward
        terminal_pairs = edges.pairs[np.append(is_terminal, True)[edges.successors]]
        can_terminate = np.isin(np.arange(edges.action_mask.size), terminal_pairs).reshape(
            edges.shape
        )
        weight = discount / (1 - discount) if self_loops else discount
        return cls(jnp.asarray(can_terminate), jnp.asarray(is_terminal * weight, jnp.float32))

    def compute_absorbing_rewards(self, agent: ExactAgent) -> AbsorbingRewards:
        temperatures = agent.group_parameters.temperatures
        rewards = agent.rewards(jnp.array([agent.structure.state_count]), None)
        risk_adjusted = agent.apply_risk_measure(rewards, jnp.arange(len(temperatures)))[:, 0]
        mean = jnp.mean(agent.compute_reward_quantiles(rewards)[0, 0])
        bonus = temperatures * np.log(agent.structure.action_count)
        return AbsorbingRewards(risk_adjusted + bonus, mean + bonus, jnp.zeros_like(bonus))

    def compute_correction(self, agent: ExactAgent, inputs: ShapingInputs) -> Array:
        index = inputs.groups, inputs.observations, inputs.actions
        risk_premium = agent.action_values[index] - jnp.mean(agent.value_quantiles[index], axis=-1)
        temperatures = agent.group_parameters.temperatures[inputs.groups]
        offsets = agent.choice_offsets[inputs.observations, inputs.actions]
        return _compute_entropy_correction(agent, inputs, temperatures) + risk_premium + offsets

    def compute_terminal_rewards(
        self, shaper: RewardShaper, inputs: ShapingInputs
    ) -> ShapedRewards:
        observations, actions, next_observations, groups, _ = inputs
        next_actions = queries.compute_deterministic_actions(
            shaper.agents, next_observations, groups
        )
        next_inputs = inputs._replace(observations=next_observations, actions=next_actions)
        next_rewards = _compute_step_rewards(shaper, next_inputs)
        next_rewards["sample"] = next_rewards["mean"]  # Over many steps, samples average out.
        weights = self.terminal_weights[next_observations] * (next_observations != observations)
        # A termination that the model never saw is no shortcut to the absorbing state, which may be
        # a goal. It is worth what the model expected to follow.
        expected = _average_seeds(self._compute_future_value, shaper.agents, inputs)
        expected -= shaper.absorbing.risk_adjusted[groups] * self._get_horizon(shaper)
        can_terminate = self.can_terminate[observations, actions]
        return {k: jnp.where(can_terminate, weights * x, expected) for k, x in next_rewards.items()}

    def _get_horizon(self, shaper: RewardShaper) -> Array:
        discount = shaper.agents.hyperparameters.discount[0]
        return discount / (1 - discount)

    def _compute_future_value(self, agent: ExactAgent, inputs: ShapingInputs) -> Array:
        """Returns γ E[V(s′)]."""
        quantiles = agent.value_quantiles[inputs.groups, inputs.observations, inputs.actions]
        offset = agent.value_offsets.value[inputs.groups] / (1 - agent.hyperparameters.discount)
        offset -= agent.choice_offsets[inputs.observations, inputs.actions]
        return jnp.mean(quantiles, axis=-1) + offset - _compute_risk_adjusted(agent, inputs)


class RewardShaper(NamedTuple):
    """The arrays of a model that `compute_shaped_rewards` reads."""

    agents: Any
    shaping: NetworkShaping | ExactShaping
    absorbing: AbsorbingRewards
    reward_scale: Float[Array, ""]

    @classmethod
    def create(cls, model: Model) -> Self:
        """Builds the shaper of a model that has a critic."""
        model.require("critic")
        shaping = (ExactShaping if model.dynamics else NetworkShaping).create(model)
        absorbing = AbsorbingRewards(*jnp.zeros((3, model.encoders.groups.size)))
        if model.config.absorbing:
            absorbing = _compute_absorbing_rewards(shaping, model.agents)
        reward_scale = jnp.float32(model.encoders.rewards.scale)
        return cls(jax.device_put(model.agents), shaping, absorbing, reward_scale)

    @property
    def reads_next_observations(self) -> bool:
        """Whether a terminal step's shaped reward depends on its next observation."""
        return (
            isinstance(self.shaping, ExactShaping) or self.agents.structure.objective.uses_rollouts
        )

    @property
    def is_risk_neutral(self) -> bool:
        """Whether the risk measure equals the mean, as judged on the absorbing state."""
        return np.allclose(self.absorbing.risk_adjusted, self.absorbing.mean, atol=1e-4)


@queries.compile_query
def compute_shaped_rewards(
    shaper: RewardShaper,
    observations: Array,
    actions: Array,
    next_observations: Array,
    terminated: Bool[Array, "rows"] | None,
    groups: Groups,
    normal_scores: Float[Array, "rows 1"],
) -> ShapedRewards:
    """Computes the shaped reward of encoded transitions.

    Args:
      shaper: The model's arrays.
      observations, actions: Encoded rows.
      next_observations: Read only to find a terminal state. Where one is unknown, repeat the row's
        own observation.
      terminated: Whether each row terminates its episode, shape [rows]. None if no row does.
      groups: Each row's group index, shape [rows].
      normal_scores: Standard normal samples for the kind "sample", shape [rows, 1].

    Returns:
      Each of `REWARD_KINDS` in the user's units, shape [rows].
    """
    inputs = ShapingInputs(observations, actions, next_observations, groups, normal_scores)
    rewards = _compute_step_rewards(shaper, inputs)
    if terminated is not None:
        terminal_rewards = shaper.shaping.compute_terminal_rewards(shaper, inputs)
        rewards = {kind: x + terminated * terminal_rewards[kind] for kind, x in rewards.items()}
    return {kind: shaper.reward_scale * x for kind, x in rewards.items()}


def _compute_step_rewards(shaper: RewardShaper, inputs: ShapingInputs) -> ShapedRewards:
    """Returns the shaped rewards of a step that does not terminate."""
    agents, absorbing, groups = shaper.agents, shaper.absorbing, inputs.groups
    correction = _average_seeds(shaper.shaping.compute_correction, agents, inputs)
    risk_adjusted = _average_seeds(_compute_risk_adjusted, agents, inputs)
    rewards, moments = queries.compute_rewards(agents, inputs.observations, inputs.actions)
    samples = queries.transform_normal_scores(1.0, rewards, inputs.normal_scores)[:, 0]
    return {
        "risk_adjusted": risk_adjusted + correction - absorbing.risk_adjusted[groups],
        "mean": moments["mean"] + correction - absorbing.mean[groups],
        "sample": samples + correction - absorbing.mean[groups],
    }


def _compute_entropy_correction(
    agent: NetworkAgent | ExactAgent, inputs: ShapingInputs, temperatures: Array
) -> Array:
    """Returns V(s) − max Q(s, ·) for discrete actions, minus a penalty on impossible ones."""
    logits = agent.policy_distribution(inputs.observations, inputs.groups)[0]
    advantages = logits - logits.max(axis=-1, keepdims=True)
    correction = temperatures * jnp.log(jnp.exp(advantages).sum(axis=-1))
    if agent.action_mask is None:
        return correction
    # A learner can try an impossible action, whose reward was never fitted.
    is_possible = agent.action_mask[inputs.observations, inputs.actions]
    return correction - jnp.where(is_possible, 0, 2 * agent.hyperparameters.prior.half_range)


def _compute_risk_adjusted(agent: Agent, inputs: ShapingInputs) -> Array:
    rewards = agent.select_rewards(inputs.observations, inputs.actions)
    rewards = jax.tree.map(lambda parameter: parameter[:, None], rewards)
    return agent.apply_risk_measure(rewards, inputs.groups)[:, 0]


@queries.compile_query
def _compute_absorbing_rewards(
    shaping: NetworkShaping | ExactShaping, agents: Any
) -> AbsorbingRewards:
    return _average_seeds(shaping.compute_absorbing_rewards, agents)


def _average_seeds(function: Callable[..., Any], agents: Any, *arguments: Any) -> Any:
    """Returns the mean over seeds of `function(agent, *arguments)`."""
    results = jax.vmap(lambda agent: function(agent, *arguments))(agents)
    return jax.tree.map(lambda values: values.mean(axis=0), results)
