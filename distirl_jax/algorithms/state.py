"""What passes through an update: the training state, a batch's noise and the metrics."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.optimizers import Optimizer
from distirl_jax.data.batch import Batch
from distirl_jax.data.replay import ReplayBuffer
from distirl_jax.networks import Params

if TYPE_CHECKING:  # The structure's loss terms are functions of the state.
    from distirl_jax.algorithms.structure import Structure

# An update may report 1 under this name until it has finished, and 0 afterwards. The training loop
# then ends with the chunk in which the last run finishes.
SEARCHING_METRIC = "searching"

type Metrics = dict[str, Float[Array, ""]]
type Loss = Callable[[TrainState, Batch, Noise], tuple[Float[Array, ""], Metrics]]
type Update = Callable[[TrainState, Batch, PRNGKeyArray], tuple[TrainState, Metrics]]


class Noise(NamedTuple):
    """Every standard normal sample of one update, which leaves the losses deterministic."""

    action: Float[Array, "rows action_size"]
    next_action: Float[Array, "rows action_size"]
    demonstrated_reward: Float[Array, "rows 1"]
    learner_reward: Float[Array, "rows 1"]
    perturbation_scale: Float[Array, "rows 1"]
    observation_perturbation: Float[Array, "rows observation_size"]
    action_perturbation: Float[Array, "rows action_size"]
    interpolation: Float[Array, "rows 1"]
    rollout: Float[Array, "rows rollout_size"]

    @classmethod
    def draw(cls, key: PRNGKeyArray, structure: Structure, row_count: int) -> Self:
        """Samples the noise for one batch.

        Args:
          key: The update's key.
          structure: Determines the widths. A field that the objective does not read has width 0.
          row_count: The number of rows in the batch.

        Returns:
          Arrays of shape [row_count, width].
        """
        spaces = structure.spaces.observations, structure.spaces.actions
        observation_size, action_size = (0 if x.discrete else x.size for x in spaces)
        objective, perturbation_sizes = structure.objective, [0, 0, 0]
        if objective.has_state_term:
            perturbation_sizes = [1, max(observation_size, 1), action_size]
        sizes = [max(action_size, 1), max(action_size, 1), 1, 1, *perturbation_sizes]
        sizes += [int(objective.uses_interpolation), objective.rollout_noise_size]
        # One call, because each costs a loop on a CPU and a kernel launch on an accelerator.
        samples = jax.random.normal(key, (row_count, sum(sizes)), np.float32)
        return cls(*jnp.split(samples, np.cumsum(sizes[:-1]), axis=1))


class TrainState(struct.PyTreeNode):
    """One seed's whole state: enough to continue training exactly."""

    agent: NetworkAgent
    target_critic: Params
    optimizer_states: dict[str, optax.OptState]
    key: PRNGKeyArray
    step: Int[Array, ""]
    optimizer: Optimizer = struct.field(pytree_node=False)
    critic_loss: Loss = struct.field(pytree_node=False)
    policy_loss: Loss = struct.field(pytree_node=False)
    reward_loss: Loss = struct.field(pytree_node=False)
    replay: ReplayBuffer | None = None

    @property
    def target_agent(self) -> NetworkAgent:
        """The agent with the target critic in place of its critic."""
        return self.agent.replace(critic=self.target_critic)

    def update_target_critic(self) -> Self:
        """Moves the target critic towards the critic by Polyak averaging."""
        critic, rate = self.agent.critic, self.agent.hyperparameters.target_rate
        return self.replace(
            target_critic=optax.incremental_update(critic, self.target_critic, rate)
        )

    def increment_step(self) -> Self:
        """Counts one update. The schedules and the training loop's keys depend on the count."""
        return self.replace(step=self.step + 1)
