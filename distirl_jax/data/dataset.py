"""Encoded demonstrations on the device."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from distirl_jax.data.batch import Batch
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.transition_sampler import TransitionSampler
from distirl_jax.device_axis import DeviceAxis


class Dataset(struct.PyTreeNode):
    """All encoded transitions, sorted by group, and the shape of a minibatch.

    Attributes:
      extra: The learner's side: logged transitions, or a replay buffer's. Its groups, if it has
        any, alternate from row to row, and rows after the sum of its `group_sizes` are unfilled.
      max_groups: If there are more groups than this and no `extra`, a batch has a sample of them.
      step_indices: Each row's index in its episode.
      step_stride: The distance between the rows of consecutive steps.
      off_policy: Whether `extra` is sampled as multi-step transitions.
      tests_goal: Whether `goal_probabilities` are a guess, which a replay buffer may refute.
    """

    observations: Array
    actions: Array
    next_observations: Array
    terminals: Bool[Array, "transitions"]
    has_next: Bool[Array, "transitions"]
    continues: Bool[Array, "transitions"]
    group_sizes: Int[Array, "groups"]
    untried: Bool[Array, "groups states actions"] | None
    window_count: int = struct.field(pytree_node=False)
    window: int = struct.field(pytree_node=False)
    rewards: Float[Array, "transitions"] | None = None
    devices: DeviceAxis = DeviceAxis()
    extra: Dataset | None = None
    last_rows: Int[Array, "transitions"] | None = None
    goal_probabilities: Float[Array, "transitions"] | None = None
    dynamics: TransitionSampler | None = None
    max_groups: int | None = struct.field(default=None, pytree_node=False)
    step_indices: Int[Array, "transitions"] | None = None
    step_stride: int = struct.field(default=1, pytree_node=False)
    off_policy: bool = struct.field(default=False, pytree_node=False)
    tests_goal: bool = struct.field(default=False, pytree_node=False)

    @classmethod
    def create(
        cls,
        demos: Demonstrations,
        encoders: Encoders,
        batch_size: int,
        window: int,
        extra: Demonstrations | None = None,
    ) -> Self:
        """Encodes demonstrations and copies them to the device.

        Args:
          demos: The demonstrations.
          encoders: Their encoders. Recorded rewards are included only if these scale them.
          batch_size: The rows of a minibatch, rounded down to whole windows of every group. With
            more groups than windows, it has one window of each of a sample of the groups, or of all
            groups if the task is finite or has extra data.
          window: The rows of a window.
          extra: Extra data, in the same spaces.

        Returns:
          A pytree for `sample`.
        """
        episode_groups, lengths = encoders.group_index(demos), demos.episode_lengths
        groups = np.repeat(episode_groups, lengths)
        order = np.argsort(groups, kind="stable") if encoders.groups.size > 1 else slice(None)

        def to_device(column: np.ndarray) -> Array:
            """Blocks, so that the host never holds two encoded columns."""
            return jax.device_put(column[order]).block_until_ready()

        columns: dict[str, Any] = {
            "continues": to_device(demos.continues),
            "observations": to_device(encoders.observations.encode(demos.observations)[0]),
            "next_observations": to_device(
                encoders.observations.encode(demos.next_observations)[0]
            ),
            "actions": to_device(encoders.actions.encode(demos.actions)[0]),
            "terminals": to_device(demos.terminals),
            "has_next": to_device(demos.has_next),
            "goal_probabilities": to_device(_compute_goal_probabilities(demos)),
            "step_indices": to_device(
                np.int32(np.arange(len(demos)) - np.repeat(demos.episode_starts, lengths))
            ),
        }
        if (rewards := encoders.rewards.encode(demos.rewards)) is not None:
            columns["rewards"] = to_device(rewards)
        window_count = max(batch_size // (window * encoders.groups.size), 1)
        if extra is not None:
            row_count = window_count * window * encoders.groups.size
            breaks = np.flatnonzero(~extra.continues)
            last_rows = jnp.asarray(np.repeat(breaks, np.diff(breaks, prepend=-1)))
            extra_dataset = cls.create(
                extra, encoders.without_groups_and_rewards(), row_count, window
            )
            columns["extra"] = extra_dataset.replace(last_rows=last_rows)
        untried = None
        if encoders.finite:
            sizes = encoders.groups.size, encoders.observations.size, encoders.actions.size
            untried, has_next = np.ones(sizes, bool), demos.has_next[order]
            states, actions = (
                np.asarray(columns[x])[has_next] for x in ("observations", "actions")
            )
            untried[groups[order][has_next], states, actions] = False
            if extra is not None:
                untried &= np.asarray(columns["extra"].untried)
        return cls(
            **columns,
            group_sizes=jnp.asarray(np.bincount(episode_groups, lengths).astype(int)),
            untried=None if untried is None else jnp.asarray(untried),
            window_count=window_count,
            window=window,
            # A group's table learns nothing from the others' rows, so it needs rows in every step.
            max_groups=None if encoders.finite else max(batch_size // window, 2),
        )

    def pad_rows(self, row_count: int) -> Self:
        """Appends rows that are never sampled, to reuse the program of a dataset of `row_count`."""
        names = "observations", "actions", "next_observations", "terminals", "has_next"
        columns = {
            name: getattr(self, name)
            for name in (*names, "continues", "rewards", "goal_probabilities", "step_indices")
        }

        def pad_column(column: Array) -> Array:
            widths = [(0, row_count - len(column))] + [(0, 0)] * (column.ndim - 1)
            return jax.device_put(np.pad(column, widths))  # `jnp.pad` would compile each shape.

        return self.replace(**jax.tree.map(pad_column, columns))

    def sample(self, key: PRNGKeyArray) -> Batch:
        """Returns `sample(self, key)`."""
        from distirl_jax.data.sampling import sample  # That module imports this one.

        return sample(self, key)


def _compute_goal_probabilities(demos: Demonstrations) -> np.ndarray:
    if demos.successes is None:
        return np.float32(demos.terminals * demos.terminals.sum() / demos.num_episodes)
    return np.float32(demos.terminals & np.repeat(demos.successes, demos.episode_lengths))
