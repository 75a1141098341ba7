"""The data and the initial `TrainState` of every algorithm that trains a `NetworkAgent`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.base import Algorithm
from distirl_jax.algorithms.distirl.critic import critic_loss
from distirl_jax.algorithms.distirl.policy import policy_loss
from distirl_jax.algorithms.distirl.reward import reward_loss
from distirl_jax.algorithms.exact_estimates import estimate_temperature, impute_rewards
from distirl_jax.algorithms.optimizers import Optimizer, build_optimizer
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import Loss, TrainState, Update
from distirl_jax.algorithms.structure import Structure
from distirl_jax.config import Config
from distirl_jax.data.dataset import Dataset
from distirl_jax.data.transition_sampler import TransitionSampler
from distirl_jax.hyperparameters import Hyperparameters

_STATIC_COMPONENTS = ("optimizer", "critic_loss", "policy_loss", "reward_loss")


def init(
    key: PRNGKeyArray,
    structure: Structure,
    hyperparameters: Hyperparameters,
    *,
    optimizer: Optimizer = optax.adamw,
    critic_loss: Loss = critic_loss,
    policy_loss: Loss = policy_loss,
    reward_loss: Loss = reward_loss,
) -> TrainState:
    """Initializes one seed's training state.

    Args:
      key: Determines the initial parameters and `state.key`.
      structure: The networks and the objective.
      hyperparameters: The traced settings.
      optimizer: An optax optimizer, or a function of the learning rate that returns one.
      critic_loss, policy_loss, reward_loss: The three losses that `update` minimizes.

    Returns:
      The state at step 0.
    """
    agent_key, key = jax.random.split(key)
    agent = NetworkAgent.create(agent_key, structure, hyperparameters)
    init_optimizer = build_optimizer(optimizer, 0.0, 0.0).init
    return TrainState(
        agent=agent,
        target_critic=agent.critic,
        optimizer_states={
            name: init_optimizer(getattr(agent, name)) for name in ("critic", "policy", "reward")
        },
        key=key,
        step=jnp.zeros((), jnp.int32),
        optimizer=optimizer,
        critic_loss=critic_loss,
        policy_loss=policy_loss,
        reward_loss=reward_loss,
    )


def build_network_algorithm(update: Update) -> Algorithm:
    """Completes an update of a `TrainState` to an `Algorithm` on minibatches of the demonstrations.

    Args:
      update: A pure function `(state, batch, key) -> (state, metrics)`.

    Returns:
      The record, whose other functions can be replaced with `_replace`.
    """
    return Algorithm(prepare_dataset, _init_from_problem, update, lambda states, *_: states.agent)


def prepare_dataset(problem: Problem) -> Dataset:
    """Encodes a problem's demonstrations and extra data, and places them on the device."""
    config = problem.config
    demos = impute_rewards(problem) if problem.mdp and config.use_rewards else problem.demos
    dataset = Dataset.create(
        demos, problem.encoders, config.batch_size, config.window, problem.extra_data
    )
    tests_goal = config.env_steps > 0 and problem.assumes_goal
    dataset = dataset.replace(off_policy=config.off_policy, tests_goal=tests_goal)
    if problem.mdp and problem.structure.objective.uses_rollouts:
        mode = problem.tabular_structure.terminal_mode
        transitions = problem.mdp.build_dynamics(problem.tabular_transitions, mode).transitions
        dataset = dataset.replace(dynamics=TransitionSampler.create(transitions))
    return dataset.pad_rows(problem.padded_row_count) if problem.padded_row_count else dataset


# It runs once a fit, so optimizing it would take a thousand times as long as it would save.
_compiled_init = jax.jit(
    init,
    static_argnames=("structure", *_STATIC_COMPONENTS),
    compiler_options={"xla_backend_optimization_level": 0},
)


def _init_from_problem(key: PRNGKeyArray, problem: Problem, data: object) -> TrainState:
    hyperparameters, custom = problem.hyperparameters, problem.components.get_supplied()
    if problem.mdp and problem.config.temperature is None:
        # Gradient descent does not learn it, and a guess would bias the unmeasured rewards.
        temperature = problem.compute_once(_estimate_temperature, problem.config)
        hyperparameters = hyperparameters.replace(temperature=temperature)
    components = {name: custom[name] for name in _STATIC_COMPONENTS if name in custom}
    state = _compiled_init(key, problem.structure, hyperparameters, **components)
    state = state.replace(replay=problem.create_replay_buffer())
    action_mask = problem.mdp.action_mask if problem.mdp else None
    return state.replace(agent=state.agent.replace(action_mask=action_mask))


def _estimate_temperature(problem: Problem, config: Config) -> np.float32:
    return estimate_temperature(problem.with_config(config))
