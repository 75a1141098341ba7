"""The samples that a state reward needs on a finite task, drawn from its transitions.

A state reward is the same for every action in a state, so actions differ only in their successors.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float, Int

from distirl_jax import losses
from distirl_jax.algorithms.distirl.negatives import to_indices
from distirl_jax.algorithms.distirl.reward import RewardComparison
from distirl_jax.algorithms.distirl.termination import ZeroTerminalValue
from distirl_jax.algorithms.state import Noise
from distirl_jax.data.batch import Batch
from distirl_jax.data.transition_sampler import invert_cumulative

_HORIZON = 16
# Each step samples a successor, an action and a reward.
ROLLOUT_NOISE_SIZE = 3 * _HORIZON


def select_recorded_transitions(batch: Batch, noise: Noise) -> Batch:
    """Trains the critic on the batch as it is."""
    return batch


def sample_uniform_transitions(batch: Batch, noise: Noise) -> Batch:
    """Trains the critic on uniform state-action pairs, since rollouts can reach any."""
    assert batch.dynamics is not None
    state_count, action_count, _ = batch.dynamics.successors.shape
    states = to_indices(noise.rollout[:, 0], state_count)
    actions = to_indices(noise.rollout[:, 1], action_count)
    successors = batch.dynamics.sample(states, actions, ndtr(noise.rollout[:, 2]))
    return batch._replace(
        observations=states,
        actions=actions,
        next_observations=successors % state_count,
        terminals=successors == state_count,
        has_next=jnp.ones_like(batch.has_next),
        extra=None,
    )


def rollout_term(comparison: RewardComparison) -> Float[Array, ""]:
    """Computes Eq. 3 and the risk gap between two rollouts of the policy from each row's state.

    The expert's rollout starts with the demonstrated action. Both use the same noise, so their
    difference estimates the gradient of that action's log-likelihood.
    """
    agent, batch, noise = comparison.agent, comparison.batch, comparison.noise
    hyperparameters, group_count = agent.hyperparameters, len(batch.continues)
    states = jnp.arange(agent.structure.spaces.observations.size)
    rewards = jax.tree.map(lambda x: x[:, 0], agent.rewards(states, None))
    adjusted = hyperparameters.risk_weights @ agent.compute_reward_quantiles(rewards).T
    discounts = hyperparameters.discount ** jnp.arange(1, _HORIZON + 1)
    # After termination, a step earns the offset and its part of the terminal value.
    absorbing_rewards = agent.value_offsets.value[batch.groups, None]
    if not isinstance(agent.structure.objective.termination, ZeroTerminalValue):
        absorbing_rewards += (1 - hyperparameters.discount) * agent.reward["terminal_value"]

    def evaluate_rollouts(first_actions: Array) -> tuple[Array, Array]:
        visited, is_active = _sample_rollouts(comparison, first_actions)
        visited_rewards = jax.tree.map(lambda x: x[visited], rewards)
        samples = visited_rewards.transform(noise.rollout[:, 2 * _HORIZON :, None])[..., 0]
        returns, values = (
            jnp.where(is_active, x, absorbing_rewards) @ discounts
            for x in (samples, adjusted[batch.groups[:, None], visited])
        )
        return batch.devices.gather(returns.reshape(group_count, -1), axis=1), jnp.mean(values)

    expert_returns, expert_value = evaluate_rollouts(batch.actions)
    learner_returns, learner_value = evaluate_rollouts(comparison.negatives[0].actions.actions)
    violation = jnp.mean(jax.vmap(losses.dominance_violation)(expert_returns, learner_returns))
    return (
        hyperparameters.dominance_weight * violation
        + hyperparameters.risk_gap * (learner_value - expert_value)
        + hyperparameters.kl_weight * jnp.mean(rewards.kl(hyperparameters.prior))
    )


def _sample_rollouts(
    comparison: RewardComparison, first_actions: Int[Array, "rows"]
) -> tuple[Int[Array, "rows steps"], Bool[Array, "rows steps"]]:
    """Returns the states that follow each row's, and whether the episode is still running."""
    agent, batch, noise = comparison.agent, comparison.batch, comparison.noise
    dynamics = batch.dynamics
    assert dynamics is not None
    groups, states = jnp.indices((len(batch.continues), dynamics.state_count))
    logits = agent.policy_distribution(states.ravel(), groups.ravel())[0].reshape(*states.shape, -1)
    cumulative_policies = jnp.cumsum(jax.nn.softmax(logits), axis=-1)

    def take_step(carry: tuple, levels: Float[Array, "2 rows"]) -> tuple[tuple, tuple]:
        states, actions, is_active = carry
        successors = dynamics.sample(states, actions, levels[0])
        is_active &= successors != dynamics.state_count
        states = successors % dynamics.state_count
        actions = invert_cumulative(cumulative_policies[batch.groups, states], levels[1])
        return (states, actions, is_active), (states, is_active)

    start = batch.observations, first_actions, jnp.ones_like(batch.terminals)
    levels = ndtr(noise.rollout[:, : 2 * _HORIZON]).T.reshape(_HORIZON, 2, -1)
    _, steps = jax.lax.scan(take_step, start, levels)
    return steps[0].T, steps[1].T
