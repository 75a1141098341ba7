"""A model's queries, as compiled functions of agents stacked over seeds, in encoded units.

They use full float32 products, so that an answer does not depend on the device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from distirl_jax.agents import Agent, Groups, PolicyAgent
from distirl_jax.distributions import RewardFamily
from distirl_jax.inference import ensemble
from distirl_jax.policies import Categorical, select_by_index
from distirl_jax.tabular.likelihood import ExactSolution

# More rows overflow a processor's cache, which halves the speed.
_MAX_BATCH_ROWS = 1024


def compile_query[Query: Callable[..., Any]](query: Query) -> Query:
    """Decorates a query with `jax.jit` at the highest matrix precision."""
    return jax.jit(jax.default_matmul_precision("highest")(query))  # type: ignore[return-value]


def apply_in_batches(query: Callable[..., Any], shared: Any, *columns: Any) -> Any:
    """Runs a query in batches that bound both memory and the number of compilations.

    Batches are padded to a power of four, so any mix of sizes compiles at most six programs.

    Args:
      query: Called as `query(shared, *columns)`.
      shared: An argument without a row axis.
      *columns: Pytrees of arrays whose first axis is the rows.

    Returns:
      The query's result for all rows, in NumPy arrays.
    """
    row_count = len(columns[-1])
    if row_count == 1:  # A control loop, where microseconds count.
        result = query(shared, *columns)
        return np.array(result) if hasattr(result, "shape") else jax.tree.map(np.array, result)
    batch_size = min(4 ** ((max(row_count - 1, 0).bit_length() + 1) // 2), _MAX_BATCH_ROWS)

    def run_batch(start: int) -> Any:
        batch = jax.tree.map(
            lambda x: _pad_rows(x[start : start + batch_size], batch_size), columns
        )
        return query(shared, *batch)

    results = [run_batch(start) for start in range(0, max(row_count, 1), batch_size)]
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:row_count], *results)


@compile_query
def compute_deterministic_actions(
    agents: PolicyAgent, observations: Array, groups: Groups
) -> Array:
    """Returns the action that most seeds agree on, for each row."""
    policies = _map_seeds(lambda agent: agent.policy_distribution(observations, groups), agents)
    if isinstance(policies, Categorical):
        return jax.vmap(ensemble.select_majority_action)(policies.logits)
    return jax.vmap(ensemble.select_consensus_action)(policies.mode())


@compile_query
def sample_actions(
    agents: PolicyAgent,
    observations: Array,
    groups: Groups,
    seed_indices: Int[Array, "rows"],
    noise: Array,
) -> Array:
    """Samples each row's action from the policy of the seed at that row's index."""
    samples = _map_seeds(lambda agent: agent.sample_actions(observations, groups, noise), agents)
    return select_by_index(samples.actions, seed_indices)


@compile_query
def compute_log_probs(
    agents: PolicyAgent,
    observations: Array,
    actions: Array,
    groups: Groups,
    temperature_scale: ArrayLike = 1,
) -> Float[Array, "rows"]:
    """Returns log π(a | s) under an equal mixture of the seeds' policies."""
    log_probs = _map_seeds(
        lambda x: x.log_prob(observations, actions, groups, temperature_scale), agents
    )
    return jax.nn.logsumexp(log_probs, axis=1) - jnp.log(log_probs.shape[1])


@compile_query
def compute_log_probs_at_scales(
    agents: PolicyAgent,
    observations: Array,
    actions: Array,
    groups: Groups,
    temperature_scales: Float[ArrayLike, "scales"],
) -> Float[Array, "rows scales"]:
    """Returns `compute_log_probs` at each temperature scale. The networks run only once."""
    log_probs = functools.partial(compute_log_probs, agents, observations, actions, groups)
    return jax.vmap(log_probs, out_axes=1)(temperature_scales)


@compile_query
def compute_table_moments(solution: ExactSolution) -> dict[str, Float[Array, "states actions"]]:
    """Returns the moments of every reward of an exact solution."""
    outputs, prior = solution.reward_table[:-1, :, None], solution.hyperparameters.prior
    rewards = solution.structure.family.from_outputs(outputs, prior)
    return jax.vmap(jax.vmap(ensemble.compute_pooled_moments))(rewards)


@compile_query
def compute_rewards(
    agents: Agent, observations: Array, actions: Array
) -> tuple[RewardFamily, dict[str, Array]]:
    """Returns the reward distributions, batch shape [rows, seeds], and the ensemble's moments."""
    rewards = _map_seeds(lambda agent: agent.select_rewards(observations, actions), agents)
    return rewards, jax.vmap(ensemble.compute_pooled_moments)(rewards)


def scale_moments(moments: dict[str, Any], reward_scale: Any) -> dict[str, Any]:
    """Converts moments from encoded units to the user's."""
    return {name: x if name == "skewness" else x * reward_scale for name, x in moments.items()}


@compile_query
def transform_normal_scores(
    reward_scale: float, rewards: RewardFamily, normal_scores: Float[Array, "rows points"]
) -> Float[Array, "rows points"]:
    """Returns the ensemble's reward quantiles at standard normal scores, in the user's units."""
    return reward_scale * jax.vmap(ensemble.compute_pooled_quantiles)(rewards, normal_scores)


@compile_query
def compute_return_quantiles(
    agents: Agent, observations: Array, actions: Array, groups: Groups
) -> Float[Array, "rows quantiles"]:
    """Returns the mean over seeds of the return's quantiles."""
    quantiles = _map_seeds(lambda x: x.return_quantiles(observations, actions, groups), agents)
    return jnp.mean(quantiles, axis=1)


def _map_seeds[AgentType](function: Callable[[AgentType], Any], agents: AgentType) -> Any:
    """Applies `function` to each seed's agent. The results have the axes [rows, seeds, ...]."""
    return jax.vmap(function, out_axes=1)(agents)


def _pad_rows(column: np.ndarray, row_count: int) -> np.ndarray:
    if len(column) == row_count:
        return column
    padding = np.zeros_like(column, shape=(row_count - len(column), *column.shape[1:]))
    return np.concatenate([column, padding])
