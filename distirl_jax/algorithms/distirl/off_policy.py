"""The parts of the objective that read the learner's own transitions, from a simulator or logs.

With them, the data shows where another action leads, so Eq. 2 and Eq. 6 apply in full.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from distirl_jax.agents import SoftValue
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.distirl.negatives import StateActions
from distirl_jax.algorithms.distirl.policy import PolicyOutputs
from distirl_jax.algorithms.state import Noise
from distirl_jax.data.batch import Batch
from distirl_jax.data.sampling import OFFLINE_FRACTION
from distirl_jax.losses import gaussian_cloning_loss

_AVERAGING_RATE = 0.01
# The policy follows the critic after this multiple of the offline steps, and fully after one more.
_OBJECTIVE_DELAY = 1.25


def select_learner_transitions(batch: Batch, noise: Noise) -> Batch:
    """Trains the critic on the learner's rows, some of which are demonstrations."""
    assert batch.extra is not None
    return batch.extra


def sample_learner_windows(agent: NetworkAgent, batch: Batch, noise: Noise) -> StateActions:
    """Takes windows of the learner's own episodes, in the layout of the demonstrated windows."""
    assert batch.extra is not None and batch.extra.multistep is not None
    window = batch.continues.shape[-1]
    steps = jax.tree.map(lambda column: column[::window], batch.extra.multistep)
    continues = jnp.arange(1, window + 1) < steps.lengths[:, None]
    windows = batch._replace(
        observations=jax.lax.collapse(steps.observations, 0, 2),
        continues=continues.reshape(batch.continues.shape),
    )
    return StateActions(windows, agent.to_action_sample(jax.lax.collapse(steps.actions, 0, 2)))


def learner_objective_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Computes minus Eq. 6 in the learner's states."""
    assert outputs.extra_policy is not None
    agent, sample = outputs.state.agent, outputs.extra_policy.sample(outputs.noise.action)
    values = _compute_learner_values(outputs, sample.actions)
    return -jnp.mean(values + agent.entropy_weight * sample.entropy)


def normalized_objective_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Moves the deterministic actions along the critic's action gradient, scaled to an RMS of 1.

    Against cloning's squared error, a weight w then shifts an action by about w / 2, whatever the
    reward's scale and the horizon. The term starts once the critic has seen the learner's rows.
    """
    assert outputs.extra_policy is not None
    policy, state = outputs.extra_policy, outputs.state
    compute_gradients = jax.grad(lambda x: jnp.sum(_compute_learner_values(outputs, x)))
    # At sampled actions, which smooth over the critic's local optima.
    sample = jax.lax.stop_gradient(policy.sample(outputs.noise.action))
    gradients = compute_gradients(sample.actions)
    gradients *= jax.lax.rsqrt(outputs.batch.devices.mean(jnp.mean(gradients**2)) + 1e-12)
    progress = state.step / state.agent.hyperparameters.steps
    weight = jnp.clip(progress / OFFLINE_FRACTION - _OBJECTIVE_DELAY, 0, 1)
    return -weight * jnp.mean(jax.lax.stop_gradient(gradients) * policy.mode())


def demonstration_cloning_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Clones the demonstrations."""
    return jnp.mean(gaussian_cloning_loss(outputs.policy, outputs.batch.actions))


def log_cloning_term(outputs: PolicyOutputs) -> Float[Array, ""]:
    """Clones the learner's rows. Without a simulator, the critic is valid only near them."""
    assert outputs.extra_policy is not None and outputs.batch.extra is not None
    return jnp.mean(gaussian_cloning_loss(outputs.extra_policy, outputs.batch.extra.actions))


def update_value_offsets(agent: NetworkAgent, batch: Batch) -> SoftValue:
    """Moves `value_offsets` towards the mean reward and entropy bonus of the demonstrated steps.

    The mean of the targets would be too noisy, because a terminal value multiplies its error by
    1 / (1 − γ), and the learner terminates often.

    Args:
      agent: The agent before the update.
      batch: A minibatch of demonstrations.

    Returns:
      The new offsets, shape [groups].
    """
    backup, groups = agent.structure.objective.backup, batch.groups
    distributions = agent.rewards(batch.observations, batch.actions)
    rewards = backup.compute_expected_reward(agent, distributions, groups)
    rewards = agent.to_action_sample(batch.actions).select_sampled(rewards)
    bonuses = jnp.zeros_like(rewards)
    if backup.auxiliary_size and agent.structure.spaces.actions.discrete:
        log_probs = agent.log_prob(batch.observations, batch.actions, groups)
        bonuses = -agent.hyperparameters.discount * agent.entropy_weight * log_probs
    means = jax.tree.map(
        lambda rows: rows.reshape(len(batch.continues), -1).mean(axis=1),
        SoftValue(rewards + bonuses, bonuses),
    )
    return optax.incremental_update(means, agent.value_offsets, _AVERAGING_RATE)


def _compute_learner_values(outputs: PolicyOutputs, actions: Array) -> Float[Array, "rows"]:
    agent, batch = outputs.state.agent, outputs.batch.extra
    assert batch is not None
    risk_neutral = agent.structure.objective.backup.risk_neutral_policy
    values, _ = agent.compute_action_values(
        batch.observations, actions, batch.groups, risk_neutral=risk_neutral
    )
    return values[:, 0]
