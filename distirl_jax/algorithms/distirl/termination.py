"""What follows a terminal step: nothing, or an absorbing state with a learned reward."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from distirl_jax import losses
from distirl_jax.agents import Groups, SoftValue
from distirl_jax.algorithms.agent import INITIAL_TERMINATION_LOGIT, NetworkAgent
from distirl_jax.algorithms.distirl.reward import RewardComparison, RewardOutputs
from distirl_jax.algorithms.distirl.state_term import STATE_MARGIN, sample_broad_pairs
from distirl_jax.algorithms.sharding import get_local_shard
from distirl_jax.algorithms.state import Noise, TrainState
from distirl_jax.data.batch import Batch
from distirl_jax.distributions import RewardFamily
from distirl_jax.networks import TABLE_GAIN, Params
from distirl_jax.policies import ActionSample, select_by_index

_AVERAGING_RATE = 0.05
# With this weight, most steps beat the absorbing reward by the margin, and none by much more.
_ABSORBING_KL_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True)
class ZeroTerminalValue:
    """The return stops at termination, so the sign of the reward biases the episode's length."""

    def init_params(self, group_count: int) -> Params:
        """Returns the entries that this class adds to `agent.reward`."""
        return {"terminal_value": jnp.zeros((), jnp.float32)}

    def init_excess_premiums(self, group_count: int) -> Float[Array, "groups"] | None:
        """Returns the initial `agent.excess_premiums`."""
        return None

    def get_step_rewards(self, agent: NetworkAgent) -> Float[Array, "groups"]:
        """Returns what each step after termination adds to the targets, without entropy bonus."""
        return agent.value_offsets.value - agent.value_offsets.entropy_bonus

    def compute_entry_values(
        self, agent: NetworkAgent, observations: Array, actions: Array
    ) -> Float[Array, "rows"]:
        """Returns the value of terminating with each pair, beyond `get_step_rewards` for ever."""
        return jnp.full(len(observations), agent.reward["terminal_value"])

    def compute_terminal_values(
        self, agent: NetworkAgent, batch: Batch, actions: ActionSample
    ) -> Float[Array, "rows 1"]:
        """Returns the value of terminating in each row, relative to the critic's offsets."""
        offsets = agent.value_offsets.value - agent.value_offsets.entropy_bonus
        excess = (self.get_step_rewards(agent) - offsets) / (1 - agent.hyperparameters.discount)
        entry_values = self.compute_entry_values(agent, batch.observations, actions.actions)
        return (excess[batch.groups] + entry_values)[:, None]

    def get_entropy_bonus(self, bonuses: Float[Array, "rows 1"], batch: Batch) -> Float[Array, ""]:
        """Returns the entropy bonus after a terminal step: none."""
        return jnp.zeros(())

    def update_averages(self, state: TrainState, batch: Batch, noise: Noise) -> dict[str, Any]:
        """Returns the agent's running means that change, by field name: none."""
        return {}


@dataclasses.dataclass(frozen=True)
class TabularAbsorbingState(ZeroTerminalValue):
    """The absorbing state of a finite task, whose value the risk gap learns like any table entry.

    It is measured from the critic's offsets, so a constant added to every reward changes no action.
    """

    def init_excess_premiums(self, group_count: int) -> Float[Array, "groups"]:
        return jnp.zeros(group_count, jnp.float32)

    def get_entropy_bonus(self, bonuses: Float[Array, "rows 1"], batch: Batch) -> Float[Array, ""]:
        """Returns the entropy bonus after a terminal step: the mean of the batch's `bonuses`."""
        return batch.devices.mean(jnp.mean(bonuses))

    def update_averages(self, state: TrainState, batch: Batch, noise: Noise) -> dict[str, Any]:
        """Moves `value_offsets` and `excess_premiums` towards their means in this batch."""
        agent, objective = state.agent, state.agent.structure.objective
        batch, noise = get_local_shard(batch, noise)

        def average_groups(values: Array) -> Float[Array, "groups"]:
            means = values.reshape(len(batch.continues), -1).mean(1, jnp.float32)
            return batch.devices.mean(means)

        transitions = objective.select_transitions(batch, noise)
        targets = objective.backup.compute_targets(state, transitions, noise)
        means = SoftValue(average_groups(targets.values), average_groups(targets.entropy_bonus))
        rate = _AVERAGING_RATE / self._get_offset_sensitivity(
            agent, average_groups(batch.terminals)
        )
        rewards = agent.rewards(batch.observations, batch.actions)
        premiums = agent.compute_risk_premiums(rewards, batch.groups)
        premiums -= agent.compute_risk_premiums(agent.get_prior_rewards(), batch.groups)
        excess = average_groups(select_by_index(premiums, batch.actions))

        def update_average(averages: Any, batch_means: Any, rate: Array | float) -> Any:
            selected = jax.tree.map(batch.select_groups, averages)
            moved = optax.incremental_update(batch_means, selected, rate)
            return jax.tree.map(batch.replace_groups, averages, moved)

        return {
            "value_offsets": update_average(agent.value_offsets, means, rate),
            "excess_premiums": update_average(agent.excess_premiums, excess, _AVERAGING_RATE),
        }

    def _get_offset_sensitivity(self, agent: NetworkAgent, termination_rates: Array) -> Array:
        """Returns how fast the mean target minus the offset falls as the offset rises."""
        return jnp.ones_like(termination_rates)


@dataclasses.dataclass(frozen=True)
class AbsorbingState(TabularAbsorbingState):
    """An absorbing state whose reward the dominance loss learns, for a reward network.

    Its reward is `absorbing_reward`, plus `goal_reward` times the terminal step's similarity to
    those that reached the goal. Like table entries, both are scaled by `TABLE_GAIN`.

    Attributes:
      goal_probability: The probability that a demonstrated termination was the goal. If None, the
        batch supplies it.
    """

    goal_probability: float | None = None

    def init_params(self, group_count: int) -> Params:
        return super().init_params(group_count) | {
            "absorbing_reward": jnp.zeros(group_count, jnp.float32),
            "goal_reward": jnp.zeros((), jnp.float32),
            "goal_log_odds": jnp.zeros((), jnp.float32),
        }

    def get_step_rewards(self, agent: NetworkAgent) -> Float[Array, "groups"]:
        return TABLE_GAIN * agent.reward["absorbing_reward"]

    def compute_entry_values(
        self, agent: NetworkAgent, observations: Array, actions: Array
    ) -> Float[Array, "rows"]:
        _, logits = agent.apply_reward_network(observations, actions, with_state_term=False)
        similarities = _compute_goal_similarities(agent, select_by_index(logits, actions))
        goal_rewards = jax.nn.relu(TABLE_GAIN * agent.reward["goal_reward"]) * similarities
        return agent.reward["terminal_value"] + goal_rewards / (1 - agent.hyperparameters.discount)

    def get_goal_probabilities(self, batch: Batch) -> Float[Array, "rows"]:
        """Returns the probability that each row terminates at the demonstrator's goal."""
        if self.goal_probability is None and batch.goal_probabilities is not None:
            return batch.goal_probabilities
        return batch.terminals * (self.goal_probability or 0.0)

    def _get_offset_sensitivity(self, agent: NetworkAgent, termination_rates: Array) -> Array:
        discount = agent.hyperparameters.discount
        return 1 + termination_rates * discount / (1 - discount)


type Termination = ZeroTerminalValue | TabularAbsorbingState | AbsorbingState


def terminal_value_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Fits the odds of termination, and lowers its value while the policy would terminate more."""

    def compute_termination_rate(outputs: RewardOutputs) -> Array:
        return jnp.mean(outputs.actions.expectation(jax.nn.sigmoid(outputs.termination_logits)))

    expert, hyperparameters = comparison.expert, comparison.agent.hyperparameters
    terminal_value = comparison.agent.reward["terminal_value"]
    excess = compute_termination_rate(comparison.negatives[0]) - compute_termination_rate(expert)
    logits = expert.actions.select_sampled(expert.termination_logits)
    return (
        jnp.mean(optax.sigmoid_binary_cross_entropy(logits, comparison.batch.terminals))
        + hyperparameters.discount * jax.lax.stop_gradient(excess) * terminal_value
        + hyperparameters.kl_weight * 0.5 * (terminal_value / hyperparameters.prior.scale) ** 2
    )


def absorbing_reward_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes Eq. 3 for `absorbing_reward`, which the steps that do not terminate must dominate.

    Those steps are the broad samples, or the demonstrated ones if there is no state term.
    """
    agent = comparison.agent
    hyperparameters, objective = agent.hyperparameters, agent.structure.objective
    if objective.has_state_term:
        rewards = agent.select_rewards(*sample_broad_pairs(comparison))
    else:
        rewards = comparison.expert_rewards
    levels, scale = objective.termination.get_step_rewards(agent), hyperparameters.prior.scale
    groups = comparison.batch.select_groups(jnp.arange(len(levels)))
    levels = comparison.batch.select_groups(levels)
    step_rewards = jax.vmap(_compute_step_rewards, (None, None, 0))(agent, rewards, groups[:, None])
    violations = jax.vmap(losses.dominance_violation, (0, 0, None))(
        step_rewards, jnp.broadcast_to(levels[:, None], step_rewards.shape), STATE_MARGIN * scale
    )
    prior_levels = objective.backup.compute_expected_reward(
        agent, agent.get_prior_rewards(), groups
    )
    kl = jnp.mean(((levels - prior_levels[:, 0]) / scale) ** 2) / 2
    return jnp.mean(violations) + _ABSORBING_KL_WEIGHT * scale * kl


def goal_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Classifies the steps that reach the goal, and adds the dominance violation of `goal_reward`.

    With the probability that termination was the goal, its reward must dominate the demonstrated
    steps', or the demonstrator would have continued. Otherwise `goal_reward` must not be positive.
    """
    agent, batch, expert = comparison.agent, comparison.batch, comparison.expert
    termination: Any = agent.structure.objective.termination
    probabilities = termination.get_goal_probabilities(batch)
    labels, logits = probabilities > 0, expert.actions.select_sampled(expert.termination_logits)
    classification = optax.sigmoid_binary_cross_entropy(logits, labels)
    classification += optax.sigmoid_binary_cross_entropy(_get_goal_log_odds(agent), labels)

    label_rate = batch.devices.mean(jnp.mean(labels, dtype=jnp.float32))

    def average_goal_rows(values: Array) -> Float[Array, ""]:
        total = batch.devices.mean(jnp.mean(jax.lax.stop_gradient(values) * labels))
        return total / jnp.maximum(label_rate, 1e-9)

    prior, goal_reward = agent.hyperparameters.prior, TABLE_GAIN * agent.reward["goal_reward"]
    # The upper bound keeps the reward finite if terminal steps cannot be told from the others.
    gain = jnp.minimum(goal_reward, 2 * prior.half_range)
    gain *= average_goal_rows(_compute_goal_similarities(agent, logits))
    levels = jax.lax.stop_gradient(termination.get_step_rewards(agent))[batch.groups]
    step_rewards = _compute_step_rewards(agent, comparison.expert_rewards, batch.groups)
    shortfall = jnp.mean(jax.nn.relu(step_rewards + STATE_MARGIN * prior.scale - levels - gain))
    probability = average_goal_rows(probabilities)
    violation = probability * shortfall + (1 - probability) * jax.nn.relu(gain)
    return jnp.mean(classification) + violation


def _get_goal_log_odds(agent: NetworkAgent) -> Float[Array, ""]:
    return TABLE_GAIN * agent.reward["goal_log_odds"] + INITIAL_TERMINATION_LOGIT


def _compute_goal_similarities(agent: NetworkAgent, logits: Array) -> Array:
    """Maps the log-odds of reaching the goal to [0, 1): zero unless above an average step's."""
    return jax.nn.relu(jnp.tanh((logits - _get_goal_log_odds(agent)) / 2))


def _compute_step_rewards(
    agent: NetworkAgent, rewards: RewardFamily, groups: Groups
) -> Float[Array, "rows"]:
    """Returns what each row's reward adds to the critic's targets. No gradient reaches it."""
    rewards = jax.tree.map(lambda x: jax.lax.stop_gradient(x[:, None]), rewards)
    return agent.structure.objective.backup.compute_expected_reward(agent, rewards, groups)[:, 0]
