"""The static part of a config: everything that determines the compiled program."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from distirl_jax.algorithms.distirl.objective import Objective, build_objective
from distirl_jax.algorithms.spaces import Spaces
from distirl_jax.config import Config
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.history_encoders import get_history_length
from distirl_jax.distributions import FAMILIES, RewardFamily
from distirl_jax.errors import ConfigError
from distirl_jax.networks import (
    MLP,
    LayerNormMLP,
    Networks,
    PolicyNetwork,
    Space,
    StateActionNetwork,
    StateActionTable,
)

# In standard deviations of the demonstrated observations.
_SQUASH_SCALE = 2.5
_STATE_TERM_HIDDEN_SIZES = (64, 64)
# Adam's steps have a fixed size in the weights, so smaller outputs have less noise.
_SMOOTH_REWARD_OUTPUT_SCALE = 0.25
# The action space of a network that does not read actions.
_NO_ACTIONS = Space(1, discrete=True)


class Architecture(NamedTuple):
    """The flax modules, and the meaning of their outputs.

    Attributes:
      policy: None if actions are discrete, since the critic then determines the policy.
      critic: Outputs `quantile_count` quantiles and then the backup's auxiliary values.
      reward: Outputs the parameters of `family` and then the log-odds of termination.
      custom_bodies: The bodies that the user supplied.
      state_term: Maps an observation's features to a shift of the first output of `reward`.
      reward_output_scale: The factor on the family's parameters in the outputs of `reward`.
    """

    policy: PolicyNetwork | None
    critic: nn.Module
    reward: nn.Module
    family: type[RewardFamily]
    quantile_count: int
    custom_bodies: Networks
    state_term: nn.Module | None
    reward_output_scale: float


@dataclasses.dataclass(frozen=True)
class Structure:
    """Spaces, networks and objective. Runs with equal structures share one compilation."""

    spaces: Spaces
    networks: Architecture
    objective: Objective
    schedule: str

    @classmethod
    def create(
        cls,
        config: Config,
        encoders: Encoders,
        family: type[RewardFamily] | None = None,
        networks: Networks | None = None,
    ) -> Self:
        """Builds the networks and the objective that a config describes.

        Args:
          config: The settings.
          encoders: The spaces and the groups of the data.
          family: Replaces `config.reward_family`.
          networks: Replaces the built-in bodies.

        Returns:
          A hashable value, to be a static argument of `jax.jit`.
        """
        if config.use_rewards != encoders.rewards.recorded:
            raise ConfigError(
                f"the config has use_rewards={config.use_rewards}, but the encoders do not: "
                "call Encoders.fit(demos, use_rewards=config.use_rewards)"
            )
        if config.history != get_history_length(encoders.observations):
            raise ConfigError(f"the config has history={config.history}, but the encoders do not")
        spaces = Spaces.create(encoders)
        objective = build_objective(config, spaces)
        family = family or FAMILIES[config.reward_family]
        bodies = _validate_bodies(networks or Networks(), spaces)
        architecture = _build_architecture(config, spaces, objective, family, bodies)
        return cls(spaces, architecture, objective, config.schedule)


def _validate_bodies(bodies: Networks, spaces: Spaces) -> Networks:
    if not isinstance(bodies, Networks) or not all(isinstance(x, nn.Module | None) for x in bodies):
        raise ConfigError("networks must be Networks(...) of flax.linen module instances")
    try:
        hash(bodies)
    except TypeError:
        raise ConfigError(
            "networks must be hashable: use tuples, not lists, as attributes"
        ) from None
    if bodies.policy and spaces.actions.discrete:
        raise ConfigError(
            "with discrete actions the policy is a softmax of the critic: "
            "pass Networks(critic=...), not Networks(policy=...)"
        )
    return bodies


def _build_architecture(
    config: Config,
    spaces: Spaces,
    objective: Objective,
    family: type[RewardFamily],
    bodies: Networks,
) -> Architecture:
    observations, actions, group_count = spaces
    precision = config.precision

    def build_network(
        body: nn.Module | None,
        default_body: MLP,
        action_space: Space,
        output_size: int,
        squash: Callable[[Array], Array] | None = None,
    ) -> nn.Module:
        if body is None and spaces.tabular:
            sizes = default_body.group_count, observations.size, action_space.size
            return StateActionTable(*sizes, output_size)
        return StateActionNetwork(
            body or default_body,
            observations,
            action_space,
            output_size,
            precision,
            squash,
        )

    policy = None
    if not actions.discrete:
        body = bodies.policy or MLP(config.policy_layers, group_count, precision)
        policy = PolicyNetwork(body, observations, actions.size, precision, config.anchor)

    critic_class = LayerNormMLP if config.off_policy else MLP
    critic_body = critic_class(config.critic_layers, group_count, precision)
    critic_size = config.quantiles + objective.backup.auxiliary_size
    critic = build_network(bodies.critic, critic_body, actions, critic_size)

    is_squashed = objective.has_state_term and not observations.discrete
    squash = _squash_with_tanh if is_squashed else None
    is_smooth = config.smooth_reward and not actions.discrete
    reward_body = MLP(config.reward_layers, 1, precision, nn.silu if is_smooth else nn.relu)
    reward_actions = _NO_ACTIONS if config.reward_inputs == "state" else actions
    reward = build_network(
        bodies.reward, reward_body, reward_actions, family.num_outputs + 1, squash
    )

    state_term = None
    if objective.has_state_term:
        body = MLP(_STATE_TERM_HIDDEN_SIZES, 1, precision)
        features = Space(observations.size, discrete=False)
        squash = _squash_with_arcsinh if is_squashed else None
        state_term = StateActionNetwork(body, features, _NO_ACTIONS, 1, precision, squash)
    output_scale = _SMOOTH_REWARD_OUTPUT_SCALE if is_smooth else 1.0
    return Architecture(
        policy, critic, reward, family, config.quantiles, bodies, state_term, output_scale
    )


def _squash_with_tanh(observations: Array) -> Array:
    return _SQUASH_SCALE * jnp.tanh(observations / _SQUASH_SCALE)


def _squash_with_arcsinh(observations: Array) -> Array:
    """Never saturates, so the state term keeps a slope where a new agent starts, far from data."""
    return _SQUASH_SCALE * jnp.arcsinh(observations / _SQUASH_SCALE)
