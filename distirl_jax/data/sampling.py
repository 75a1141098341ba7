"""Samples minibatches of a `Dataset`."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from distirl_jax.data.batch import Batch, Lookahead, MultiStep
from distirl_jax.data.dataset import Dataset

# However much extra data there is, it outweighs the demonstrations by at most this factor.
_MAX_EXTRA_WEIGHT = 10.0
_LOOKAHEAD_STEPS, _LOOKAHEAD_ROWS = 200, 4
# The fraction of off-policy training that reads the demonstrations alone, before the rest starts.
OFFLINE_FRACTION = 0.1
# One in this many of the learner's rows is a demonstration.
_DEMONSTRATION_STRIDE = 4
# Termination is a failure if the first tenth of the replay buffer has it at more than this multiple
# of the demonstrations' rate.
_MAX_GOAL_RATE_RATIO = 1.5


def sample(data: Dataset, key: PRNGKeyArray) -> Batch:
    """Samples a minibatch whose windows start at uniform rows and wrap around within their group.

    Args:
      data: The dataset.
      key: Determines the rows.

    Returns:
      A batch of groups × windows × window rows.
    """
    windows, groups = _sample_windows(data, key), jnp.arange(len(data.group_sizes))
    if data.extra is None and data.max_groups and len(groups) > data.max_groups:
        groups = jax.random.permutation(jax.random.fold_in(key, 2), groups)[: data.max_groups]
        windows = windows[groups]
    batch = _gather_rows(data, data, windows, groups)
    if (extra := data.extra) is None:
        earlier = _sample_earlier_observations(data, windows.ravel(), jax.random.fold_in(key, 3))
        return batch._replace(earlier_observations=earlier)
    rows_key, lookahead_key = jax.random.split(jax.random.fold_in(key, 1))
    if data.off_policy:
        learner = sample_multistep(extra, rows_key, windows.shape)
        demonstrated = _gather_multistep(data, windows, is_demonstration=True)
        learner = _mix_rows(learner, demonstrated, extra)._replace(devices=data.devices)
        if data.tests_goal:
            assert batch.goal_probabilities is not None
            probabilities = batch.goal_probabilities * _compute_goal_likelihood(data, extra)
            batch = batch._replace(goal_probabilities=probabilities)
        return batch._replace(extra=learner)
    windows = _sample_windows(extra, rows_key).reshape(windows.shape)
    ratio = extra.group_sizes.sum() / data.group_sizes.sum()
    lookahead = _sample_lookahead(
        extra, windows.ravel(), jnp.minimum(ratio, _MAX_EXTRA_WEIGHT), lookahead_key
    )
    extra_batch = _gather_rows(extra, data, windows, groups)
    return batch._replace(extra=extra_batch._replace(lookahead=lookahead))


def sample_multistep(data: Dataset, key: PRNGKeyArray, shape: tuple[int, ...]) -> Batch:
    """Samples multi-step transitions, from independent and uniform first steps.

    Args:
      data: Extra data, or the transitions of a replay buffer.
      key: Determines the rows.
      shape: The groups, windows and window of the batch. It has as many rows as their product.

    Returns:
      A batch whose rows span a window, or fewer steps if the episode or the data ends first.
    """
    group_count = len(data.group_sizes)
    groups = jnp.arange(shape[0])[:, None, None] % group_count
    rows = jax.random.randint(key, shape, 0, data.group_sizes[0]) * group_count + groups
    return _gather_multistep(data, rows, is_demonstration=False)


def _gather_multistep(
    data: Dataset, first_rows: Int[Array, "groups windows steps"], *, is_demonstration: bool
) -> Batch:
    first, offsets = first_rows.reshape(-1, 1), jnp.arange(first_rows.shape[-1])
    rows = first + data.step_stride * offsets[:-1]
    continues = data.continues[rows] & (rows + data.step_stride < data.group_sizes.sum())
    lengths = 1 + jnp.sum(jnp.cumprod(continues, axis=1, dtype=jnp.int32), axis=1)
    rows = first + data.step_stride * jnp.minimum(offsets, lengths[:, None] - 1)
    has_rewards = data.rewards is not None and not is_demonstration
    steps = MultiStep(
        observations=data.observations[rows],
        actions=data.actions[rows],
        rewards=data.rewards[rows] if has_rewards else None,  # type: ignore[index]
        lengths=lengths,
        is_demonstration=jnp.full(len(rows), is_demonstration),
    )
    return Batch(
        observations=steps.observations[:, 0],
        actions=steps.actions[:, 0],
        next_observations=data.next_observations[rows[:, -1]],
        terminals=data.terminals[rows[:, -1]],
        has_next=data.has_next[rows[:, -1]],
        groups=jnp.arange(len(rows)) // first_rows[0].size,
        continues=jnp.zeros(first_rows.shape, bool),
        multistep=steps,
    )


def _mix_rows(learner: Batch, demonstrated: Batch, extra: Dataset) -> Batch:
    """Replaces some of the learner's rows with demonstrated ones, or all if `extra` is empty."""
    indices = jnp.arange(len(learner.actions))
    mask = ((indices + 1) % _DEMONSTRATION_STRIDE == 0) | (extra.group_sizes.sum() == 0)
    mixed = jax.tree.map(
        lambda *options: jax.vmap(jnp.where)(mask, *options),
        *(x._replace(continues=None) for x in (demonstrated, learner)),  # type: ignore[arg-type]
    )
    return mixed._replace(continues=learner.continues)


def _compute_goal_likelihood(data: Dataset, replay: Dataset) -> Float[Array, ""]:
    """Returns 1, or nearly 0 if the initial policy terminates much sooner than the demonstrator."""
    initial_rate = jnp.mean(replay.terminals[: math.ceil(len(replay.terminals) / 10)])
    demonstrated_rate = jnp.sum(data.terminals) / jnp.sum(data.group_sizes)
    # Not 0, which would remove the terminal rows from the loss that lowers the goal's reward.
    return jnp.where(initial_rate > _MAX_GOAL_RATE_RATIO * demonstrated_rate, 1e-3, 1.0)


def _sample_earlier_observations(
    data: Dataset, rows: Int[Array, "rows"], key: PRNGKeyArray
) -> Array:
    """Samples the step at the fraction U² of the way to each row, for a uniform U."""
    assert data.step_indices is not None
    indices = data.step_indices[rows]
    offsets = jnp.int32(indices * jax.random.uniform(key, rows.shape, jnp.float32) ** 2)
    return data.observations[rows - indices + offsets]


def _sample_lookahead(
    extra: Dataset, rows: Int[Array, "rows"], weight: Array, key: PRNGKeyArray
) -> Lookahead:
    assert extra.last_rows is not None
    last, stride = extra.last_rows[rows], _LOOKAHEAD_STEPS // _LOOKAHEAD_ROWS
    offsets = jax.random.randint(key, (len(rows), 1), 0, stride) + stride * jnp.arange(
        _LOOKAHEAD_ROWS
    )
    later = jnp.minimum(rows[:, None] + offsets, last[:, None])
    return Lookahead(
        next_actions=extra.actions[jnp.minimum(rows + 1, last)],
        observations=extra.observations[later],
        actions=extra.actions[later],
        weights=jnp.full(len(rows), weight, jnp.float32),
    )


def _sample_windows(data: Dataset, key: PRNGKeyArray) -> Int[Array, "groups windows steps"]:
    sizes = data.group_sizes[:, None, None]
    starts = jax.random.randint(key, (len(sizes), data.window_count, 1), 0, sizes)
    return jnp.cumsum(sizes, axis=0) - sizes + (starts + jnp.arange(data.window)) % sizes


def _gather_rows(
    source: Dataset,
    data: Dataset,
    windows: Int[Array, "groups windows steps"],
    groups: Int[Array, "groups"],
) -> Batch:
    """Gathers rows of `source`, which is `data` or its extra data."""
    rows = windows.ravel()
    groups, observations = jnp.repeat(groups, windows[0].size), source.observations[rows]
    return Batch(
        observations=observations,
        actions=source.actions[rows],
        next_observations=source.next_observations[rows],
        terminals=source.terminals[rows],
        has_next=source.has_next[rows],
        groups=groups,
        continues=source.continues[windows],
        untried=None if data.untried is None else data.untried[groups, observations],
        rewards=None if source.rewards is None else source.rewards[rows],
        devices=data.devices,
        goal_probabilities=jax.tree.map(lambda column: column[rows], source.goal_probabilities),
        dynamics=source.dynamics,
    )
