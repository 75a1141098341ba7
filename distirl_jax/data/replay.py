"""`ReplayBuffer`: extra data that grows while one run's environments are stepped."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from distirl_jax.data.dataset import Dataset
from distirl_jax.data.encoders import Encoders


class ReplayShape(NamedTuple):
    """The number of steps that each of a run's environments takes, and the number of those."""

    step_count: int
    env_count: int

    @property
    def row_count(self) -> int:
        """The number of transitions in the full buffer."""
        return self.step_count * self.env_count


class Transitions(NamedTuple):
    """Encoded steps, named like the columns of `Dataset`. Row i is of environment i % envs."""

    observations: ArrayLike
    actions: ArrayLike
    next_observations: ArrayLike
    terminals: Bool[ArrayLike, "rows"]
    continues: Bool[ArrayLike, "rows"]
    rewards: Float[ArrayLike, "rows"] | None


class ReplayBuffer(struct.PyTreeNode):
    """One run's transitions, and the rest of what its collection resumes from.

    Attributes:
      transitions: Preallocated rows, of which the first `row_count` are filled.
      noise: Each environment's latest exploration noise.
      last_returns: The return of each environment's last episode, if rewards are read.
    """

    transitions: Dataset
    noise: Float[Array, "envs noise_size"]
    last_returns: Float[Array, "envs"]

    @classmethod
    def create(cls, shape: ReplayShape, encoders: Encoders, *, has_rewards: bool) -> Self:
        """Allocates an empty buffer.

        Args:
          shape: Its capacity. `shape.env_count` is a multiple of the number of groups, and
            environment i follows the policy of group i % groups.
          encoders: Supply the shapes of the rows, and the groups.
          has_rewards: Whether it stores the environment's rewards.

        Returns:
          The buffer.
        """

        def allocate_column(encoder: Any) -> Array:
            if encoder.discrete:
                return jnp.zeros(shape.row_count, jnp.int32)
            return jnp.zeros((shape.row_count, encoder.size), jnp.float32)

        flags = jnp.zeros(shape.row_count, bool)
        transitions = Dataset(
            observations=allocate_column(encoders.observations),
            actions=allocate_column(encoders.actions),
            next_observations=allocate_column(encoders.observations),
            terminals=flags,
            has_next=~flags,
            continues=flags,
            group_sizes=jnp.zeros(encoders.groups.size, jnp.int32),
            untried=None,
            window_count=0,
            window=0,
            rewards=jnp.zeros(shape.row_count, jnp.float32) if has_rewards else None,
            step_stride=shape.env_count,
        )
        noise_size = 1 if encoders.actions.discrete else encoders.actions.size
        noise = jnp.zeros((shape.env_count, noise_size), jnp.float32)
        return cls(transitions, noise, jnp.zeros(shape.env_count, jnp.float32))

    @property
    def row_count(self) -> Int[Array, "*runs"]:
        """The number of filled rows."""
        return self.transitions.group_sizes.sum(axis=-1)

    def append(self, rows: Transitions) -> Self:
        """Returns the buffer with `rows` after its filled ones. It does not wrap around."""
        stored = self.transitions
        insert = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=self.row_count, axis=0
        )
        columns = {
            k: jax.tree.map(insert, getattr(stored, k), x) for k, x in rows._asdict().items()
        }
        group_sizes = stored.group_sizes + jnp.size(rows.terminals) // len(stored.group_sizes)
        return self.replace(transitions=stored.replace(**columns, group_sizes=group_sizes))
