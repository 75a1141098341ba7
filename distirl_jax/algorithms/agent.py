"""`NetworkAgent`: the parameters of the reward, the critic and the policy, and their functions."""

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from distirl_jax.agents import Agent, Groups, SoftValue
from distirl_jax.distributions import RewardFamily
from distirl_jax.hyperparameters import Hyperparameters
from distirl_jax.networks import Params, Readout
from distirl_jax.policies import ActionSample, Categorical, Policy, TanhGaussian, select_by_index

if TYPE_CHECKING:  # The structure's loss terms are functions of the agent.
    from distirl_jax.algorithms.structure import Structure

# Termination is rare, so its log-odds start low.
INITIAL_TERMINATION_LOGIT = -4.0


class NetworkAgent(Agent):
    """Flax parameters, including those of lookup tables that are trained by gradient descent.

    Attributes:
      critic: The quantile critic's parameters. It learns values minus `value_offsets / (1 − γ)`,
        which keeps its outputs small however long the horizon is.
      policy: The tanh-Gaussian policy's parameters. Empty if actions are discrete.
      reward: `network`, the reward network's parameters; `state_term`, if the reward has one; and
        those of the objective's `termination`.
      value_offsets: The running mean of each group's critic targets, shape [groups].
      excess_premiums: The running mean of E[r] − M(r) on each group's demonstrations, minus the
        prior's, shape [groups]. None unless the objective has an absorbing state.
      action_mask: With finite states and actions, the pairs that the policy may choose.
    """

    critic: Params
    policy: Params
    reward: Params
    value_offsets: SoftValue
    structure: Structure = struct.field(pytree_node=False)
    action_mask: Bool[Array, "states actions"] | None = None
    excess_premiums: Float[Array, "groups"] | None = None

    @classmethod
    def create(
        cls, key: PRNGKeyArray, structure: Structure, hyperparameters: Hyperparameters
    ) -> Self:
        """Initializes the networks of `structure` at random.

        Args:
          key: Determines the initial parameters.
          structure: The spaces, the networks and the objective.
          hyperparameters: The traced settings. A single row of `risk_weights` serves all groups.

        Returns:
          One seed's agent.
        """
        critic_key, policy_key, reward_key = jax.random.split(key, 3)
        spaces, networks = structure.spaces, structure.networks
        observations, groups = spaces.observations.create_zeros(1), jnp.zeros(1, jnp.int32)
        inputs = observations, spaces.actions.create_zeros(1), groups
        policy = networks.policy.init(policy_key, observations, groups) if networks.policy else {}
        mask_shape = spaces.observations.size, spaces.actions.size
        risk_weights = jnp.broadcast_to(
            hyperparameters.risk_weights, (spaces.group_count, networks.quantile_count)
        )
        termination = structure.objective.termination
        reward = {"network": networks.reward.init(reward_key, *inputs)}
        if networks.state_term:
            state_key = jax.random.fold_in(reward_key, 1)
            features = spaces.observations.to_features(observations)
            reward["state_term"] = networks.state_term.init(state_key, features, None, groups)
        return cls(
            hyperparameters=hyperparameters.replace(risk_weights=risk_weights),
            critic=networks.critic.init(critic_key, *inputs),
            policy=policy,
            reward=reward | termination.init_params(spaces.group_count),
            excess_premiums=termination.init_excess_premiums(spaces.group_count),
            value_offsets=SoftValue(*jnp.zeros((2, spaces.group_count), jnp.float32)),
            structure=structure,
            action_mask=jnp.ones(mask_shape, bool) if spaces.finite else None,
        )

    @property
    def reward_family(self) -> type[RewardFamily]:
        return self.structure.networks.family

    @property
    def entropy_weight(self) -> Float[Array, ""]:
        """The weight of the policy's entropy in Eq. 6."""
        temperature = self.hyperparameters.temperature
        if self.structure.spaces.actions.discrete:
            return temperature
        return temperature * self.hyperparameters.entropy_scale

    def apply_reward_network(
        self, observations: Array, actions: Array | None, *, with_state_term: bool = True
    ) -> tuple[RewardFamily, Float[Array, "rows actions"]]:
        """Evaluates the reward network.

        Args:
          observations, actions: Encoded rows. Discrete `actions` are not read.
          with_state_term: Whether to add any state term to the family's first output.

        Returns:
          q(r | s, a) and the log-odds of termination, both with batch shape [rows, actions]. The
          action axis has length 1 if actions are continuous.
        """
        networks, spaces = self.structure.networks, self.structure.spaces
        groups = jnp.zeros(len(observations), jnp.int32)
        outputs: Any = networks.reward.apply(self.reward["network"], observations, actions, groups)
        shape = len(observations), spaces.actions.axis_size, outputs.shape[-1]
        outputs = jnp.broadcast_to(outputs, shape)  # A state reward has one entry for all actions.
        parameters = networks.reward_output_scale * outputs[..., :-1]
        if with_state_term and networks.state_term:
            shifts = self.apply_state_term(spaces.observations.to_features(observations))
            parameters += shifts[:, None, None] * jax.nn.one_hot(0, parameters.shape[-1])
        rewards = self.reward_family.from_outputs(parameters, self.hyperparameters.prior)
        return rewards, outputs[..., -1] + INITIAL_TERMINATION_LOGIT

    def apply_state_term(self, features: Float[Array, "rows size"]) -> Float[Array, "rows"]:
        """Returns the state term, from standardized or one-hot observations."""
        network: Any = self.structure.networks.state_term
        groups = jnp.zeros(len(features), jnp.int32)
        return network.apply(self.reward["state_term"], features, None, groups)[:, 0, 0]

    def rewards(self, observations: Array, actions: Array | None) -> RewardFamily:
        return self.apply_reward_network(observations, actions)[0]

    def get_prior_rewards(self) -> RewardFamily:
        """Returns the family's approximation of the prior, batch shape [1, 1]."""
        outputs = jnp.zeros((1, 1, self.reward_family.num_outputs))
        return self.reward_family.from_outputs(outputs, self.hyperparameters.prior)

    def compute_risk_premiums(
        self, rewards: RewardFamily, groups: Groups
    ) -> Float[Array, "rows actions"]:
        """Returns E[r] − M(r) under each row's group's risk measure."""
        means = jnp.mean(self.compute_reward_quantiles(rewards), axis=-1)
        return means - self.apply_risk_measure(rewards, groups)

    def apply_critic(
        self,
        observations: Array,
        actions: Array | None,
        groups: Groups,
        readout: Readout | None = None,
        *,
        differentiate_continuation: bool = True,
    ) -> Any:
        """Evaluates the critic. A residual critic adds the reward to its network's quantiles.

        Args:
          observations, actions, groups: Encoded rows.
          readout: Each group's linear map of the outputs.
          differentiate_continuation: Whether the network, too, has a gradient in `actions`.

        Returns:
          The quantiles and then the backup's auxiliary values, shape [rows, actions, outputs], or
          their product with `readout`.
        """
        critic, backup = self.structure.networks.critic, self.structure.objective.backup
        inputs = actions if differentiate_continuation else jax.lax.stop_gradient(actions)
        outputs: Any = critic.apply(self.critic, observations, inputs, groups, readout)
        if not backup.residual:
            return outputs
        quantiles = backup.compute_reward_part(self, self.rewards(observations, actions), groups)
        reward_part = jnp.pad(quantiles, [(0, 0), (0, 0), (0, backup.auxiliary_size)])
        return outputs + (reward_part if readout is None else reward_part @ readout[groups])

    def compute_action_values(
        self,
        observations: Array,
        actions: Array | None,
        groups: Groups,
        *,
        risk_neutral: bool = False,
        differentiate_continuation: bool = True,
    ) -> SoftValue:
        """Computes M(Z(s, a)) without forming the critic's quantiles.

        Args:
          observations, actions, groups: Encoded rows. Discrete `actions` are not read.
          risk_neutral: Whether to compute E[Z(s, a)] instead.
          differentiate_continuation: As for `apply_critic`.

        Returns:
          The values relative to `value_offsets`, and their entropy bonuses, shape [rows, actions].
        """
        outputs = self.apply_critic(
            observations,
            actions,
            groups,
            self.build_readout(risk_neutral),
            differentiate_continuation=differentiate_continuation,
        )
        return SoftValue(*jnp.unstack(outputs, axis=-1))

    def return_quantiles(
        self, observations: Array, actions: Array, groups: Groups
    ) -> Float[Array, "rows quantiles"]:
        backup, offsets = self.structure.objective.backup, self.value_offsets
        quantiles = backup.compute_return_quantiles(self, observations, actions, groups)
        offset = (offsets.value - offsets.entropy_bonus) / (1 - self.hyperparameters.discount)
        return select_by_index(quantiles, actions) + offset[groups, None]

    def policy_distribution(self, observations: Array, groups: Groups) -> Policy:
        """Returns the policy network's output or softmax(M(Z) / T), the exact solution of Eq. 6."""
        if self.structure.networks.policy:
            return self.apply_policy_network(observations, groups)
        risk_neutral = self.structure.objective.backup.risk_neutral_policy
        values, _ = self.compute_action_values(
            observations, None, groups, risk_neutral=risk_neutral
        )
        mask = True if self.action_mask is None else self.action_mask[observations]
        return Categorical(jnp.where(mask, values / self.hyperparameters.temperature, -jnp.inf))

    def apply_policy_network(self, observations: Array, groups: Groups) -> TanhGaussian:
        """Returns the policy over continuous actions."""
        network: Any = self.structure.networks.policy
        return network.apply(self.policy, observations, groups)

    def to_action_sample(self, actions: Array) -> ActionSample:
        """Returns the deterministic sample that takes `actions`."""
        return ActionSample.from_actions(actions, self.structure.spaces.actions.axis_size)

    def build_readout(self, risk_neutral: bool) -> Float[Array, "groups outputs 2"]:
        """Returns the linear map from the critic's outputs to a `SoftValue`."""
        weights = self.hyperparameters.risk_weights
        if risk_neutral:
            weights = jnp.full_like(weights, 1 / self.structure.networks.quantile_count)
        return self.structure.objective.backup.build_readout(weights, risk_neutral)
