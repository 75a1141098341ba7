"""The types of a minibatch."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from distirl_jax.data.transition_sampler import TransitionSampler
from distirl_jax.device_axis import DeviceAxis


class Lookahead(NamedTuple):
    """The steps that follow each row of extra data, and the row's maximum weight.

    `observations` and `actions` have the axes [rows, later rows]. The later rows are spread over
    the next 200 steps, and repeat the last step before a discontinuity.
    """

    next_actions: Array
    observations: Array
    actions: Array
    weights: Float[Array, "rows"]


class MultiStep(NamedTuple):
    """Each row and the steps after it, up to a window. A shorter sequence repeats its last step.

    Attributes:
      observations, actions, rewards: Shape [rows, window, ...]. `rewards` may be None.
      lengths: The number of distinct steps.
      is_demonstration: Whether the steps are demonstrated ones.
    """

    observations: Array
    actions: Array
    rewards: Float[Array, "rows window"] | None
    lengths: Int[Array, "rows"]
    is_demonstration: Bool[Array, "rows"]


class Batch(NamedTuple):
    """A minibatch: windows of consecutive rows, with equally many windows from each of its groups.

    Every row is a recorded transition, sampled uniformly from its group.

    Attributes:
      has_next: Whether the row's next observation is known.
      continues: Whether the next row is the episode's next step. Its shape is the windows' layout.
      untried: With finite spaces, the actions that the row's group never took in the row's state.
      rewards: The recorded rewards, with NaN where missing, if they are in use.
      devices: The axis over which a loss may shard the rows.
      extra: Equally many rows of any extra data, which the groups share.
      lookahead: Set on `extra` only, unless training is off-policy.
      multistep: Set on `extra` if training is off-policy. Its rows are then independent, and their
        `next_observations`, `terminals` and `has_next` are those of each sequence's last step.
      goal_probabilities: For a terminal row, the probability that it reached the episode's goal:
        its success mark or, without marks, the fraction of the episodes that terminate. Else 0.
      dynamics: The transitions of a finite task, if the objective samples them.
      earlier_observations: Without `extra`, a random one of each row's episode up to that step.
    """

    observations: Array
    actions: Array
    next_observations: Array
    terminals: Bool[Array, "rows"]
    has_next: Bool[Array, "rows"]
    groups: Int[Array, "rows"]
    continues: Bool[Array, "groups windows steps"]
    untried: Bool[Array, "rows actions"] | None = None
    rewards: Float[Array, "rows"] | None = None
    devices: DeviceAxis = DeviceAxis()
    extra: Batch | None = None
    lookahead: Lookahead | None = None
    goal_probabilities: Float[Array, "rows"] | None = None
    dynamics: TransitionSampler | None = None
    multistep: MultiStep | None = None
    earlier_observations: Array | None = None

    def select_groups(self, values: Array) -> Array:
        """Returns the entries of `values`, shape [all groups, ...], of the batch's own groups."""
        return values if len(values) == len(self.continues) else values[self._get_group_indices()]

    def replace_groups(self, values: Array, entries: Array) -> Array:
        """Returns `values` with `entries` in place of those that `select_groups` returns."""
        if len(values) == len(self.continues):
            return entries
        return values.at[self._get_group_indices()].set(entries)

    def _get_group_indices(self) -> Int[Array, "groups"]:
        return self.groups.reshape(len(self.continues), -1)[:, 0]
