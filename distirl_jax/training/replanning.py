"""Trains a new critic and policy on a network model's frozen reward, for other risk measures."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from distirl_jax import pytrees, risk
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.base import load_algorithm
from distirl_jax.algorithms.problem import CustomComponents, Problem
from distirl_jax.algorithms.state import Metrics, Noise, TrainState
from distirl_jax.config import Config
from distirl_jax.data.batch import Batch
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import NO_GROUPS
from distirl_jax.data.extra_data import as_extra_data
from distirl_jax.data.history import add_history
from distirl_jax.envs.rollouts import open_environments, run_episodes
from distirl_jax.envs.vector import TrainingEnv
from distirl_jax.errors import ConfigError
from distirl_jax.inference.model import Model
from distirl_jax.inference.queries import compile_query
from distirl_jax.networks import TABLE_GAIN
from distirl_jax.settings import RewardSettings, get_setting_names
from distirl_jax.training.capacity import translate_oom_errors
from distirl_jax.training.loop import ProgressCallback, run_training_loop
from distirl_jax.training.problems import require_demonstrations, validate_learner_source
from distirl_jax.training.runs import TrainingRun
from distirl_jax.training.simulator import EnvSource, Simulator, convert_episodes

# These determine what the reward's parameters mean, so they cannot change.
_REWARD_SETTINGS = get_setting_names(RewardSettings) | {
    *("reward_layers", "smooth_reward", "comparison_noise", "absorbing", "termination"),
    *("history", "precision", "backup"),
}
_INHERITED_SETTINGS = "discount", "temperature", "entropy_scale", "quantiles"
# In a simulator, cloning only initializes the policy. With logs, it keeps the policy near them.
_SIMULATOR_DEFAULTS = {"env_steps": 50_000, "objective_weight": 3.0}
_LOG_DEFAULTS = {"objective_weight": 0.6}
_TAIL_LEVEL = 0.1
# The frontier is measured on the last tenth of the replay buffer, up to this many rows.
_MAX_FRONTIER_ROWS = 5000


def train_replanned_models(
    model: Model,
    risks: Sequence[str],
    *,
    demos: Demonstrations | None = None,
    extra_data: Any = None,
    env: EnvSource | None = None,
    on_progress: ProgressCallback | None = None,
    **settings: Any,
) -> list[Model]:
    """Trains every risk measure and every seed of `model` in one vmapped program.

    Args:
      model: A model with a reward network.
      risks: The risk measures.
      demos, extra_data, env, on_progress, **settings: As for `Model.replan`.

    Returns:
      A model for each risk measure, with one group and with the reward of `model`.
    """
    model.require("reward")
    if extra_data is None and env is None:
        raise ConfigError(
            "replanning a network model requires env or extra_data, because only the learner's "
            "own transitions show where other actions lead"
        )
    seeds = model.run_info["seeds"]
    simulator = None if env is None else Simulator.create(env, len(seeds))
    extra_data = None if extra_data is None else as_extra_data(extra_data)
    settings = (_SIMULATOR_DEFAULTS if simulator else _LOG_DEFAULTS) | settings
    if simulator and model.encoders.actions.discrete:
        settings = {"anchor": False} | settings  # Cloning would act on the critic, at full weight.
    configs = [_build_config(model.config, name, settings) for name in risks]
    validate_learner_source(configs[0], simulator, extra_data)
    recorded_step_count = 0
    if demos is None and simulator:
        demos = _record_own_episodes(model, simulator, configs[0].env_steps // 2)
        recorded_step_count = len(demos)
    demos = extra_data if demos is None else demos
    require_demonstrations(demos)

    encoders = dataclasses.replace(model.encoders, groups=NO_GROUPS)
    networks = model.agents.structure.networks
    problem = Problem(
        demos=add_history(as_extra_data(demos), encoders.observations),
        config=configs[0],
        encoders=encoders,
        components=CustomComponents(
            family=networks.family, networks=networks.custom_bodies, reward_loss=_get_zero_loss
        ),
        extra_data=extra_data and add_history(extra_data, encoders.observations),
        simulator=simulator,
    )
    env_steps = configs[0].env_steps - recorded_step_count
    problems = [problem.with_config(dataclasses.replace(x, env_steps=env_steps)) for x in configs]
    with translate_oom_errors():
        runs = _train_runs(model, problems, on_progress)

    diagnostics = model.diagnostics.copy()
    diagnostics.pop("risk_frontier", None)
    if simulator and len(risks) > 1:
        diagnostics["risk_frontier"] = _compute_frontier(runs)
    run_info = model.run_info.copy()
    run_info.pop("calibration", None)
    # `env_steps` continues to describe the fit that learned the reward.
    run_info["replanning_env_steps"] = recorded_step_count + problems[0].replay_shape.row_count
    return [
        dataclasses.replace(
            trained,
            run_info=run_info | trained.run_info,
            diagnostics=diagnostics,
            coverage=model.coverage,
        )
        for trained in (run.build_model() for run in runs)
    ]


def _build_config(original: Config, risk_name: str, settings: dict[str, Any]) -> Config:
    fixed = {"off_policy": True, "reward_learning_rate": 0.0, "algorithm": "distirl"}
    if locked := sorted(settings.keys() & {*_REWARD_SETTINGS, *fixed, "group_risk"}):
        raise ConfigError(f"replanning keeps the reward, so it cannot change {', '.join(locked)}")
    return original.copy_settings(
        *_REWARD_SETTINGS, *_INHERITED_SETTINGS, **settings | fixed, risk=risk_name
    )


def _record_own_episodes(model: Model, simulator: Simulator, max_step_count: int) -> Demonstrations:
    """Records one episode of each group's policy, for the new policy to start from."""
    groups, rng = model.encoders.groups.labels, np.random.default_rng(0)
    time_limit = max(max_step_count // len(groups), 1)
    episodes = []
    with open_environments(simulator.factories[0], 1, model.encoders) as (env,):
        limited_env = gym.wrappers.TimeLimit(TrainingEnv(env, reads_rewards=False), time_limit)
        for index, group in enumerate(groups):
            policy = functools.partial(model.act, key=rng, group=group)
            episodes += run_episodes(policy, [limited_env], index, model.build_state)
    return convert_episodes(episodes, simulator)


def _train_runs(
    model: Model, problems: list[Problem], on_progress: ProgressCallback | None
) -> list[TrainingRun]:
    first, seeds = problems[0], model.run_info["seeds"]
    algorithm = load_algorithm(first)
    data = algorithm.prepare_data(first)
    runs = [TrainingRun(algorithm, problem, data, seeds, None) for problem in problems]
    states = pytrees.concatenate_trees([_copy_reward(x.states, model.agents) for x in runs])
    with contextlib.ExitStack() as stack:
        collector = first.simulator and stack.enter_context(
            first.simulator.open_collector(first, seeds, len(runs))
        )
        states = run_training_loop(
            algorithm.update,
            states,
            data,
            first.config.steps,
            on_progress or (lambda progress: None),
            before_chunk=collector,
        )
    for run, run_states in zip(runs, pytrees.split_tree(states, len(runs)), strict=True):
        run.states = run_states
    return runs


@jax.jit
@jax.vmap
def _copy_reward(state: TrainState, source: NetworkAgent) -> TrainState:
    agent, reward = state.agent, dict(source.reward)
    if "absorbing_reward" in reward:
        # It is a risk-adjusted value, so only its distance from the prior's value carries over.
        gap = jnp.mean(reward["absorbing_reward"] - _compute_prior_levels(source) / TABLE_GAIN)
        reward["absorbing_reward"] = gap + _compute_prior_levels(agent) / TABLE_GAIN
    return state.replace(agent=agent.replace(reward=reward, action_mask=source.action_mask))


def _compute_prior_levels(agent: NetworkAgent) -> Float[Array, "groups"]:
    backup = agent.structure.objective.backup
    groups = jnp.arange(agent.structure.spaces.group_count)
    return backup.compute_expected_reward(agent, agent.get_prior_rewards(), groups)[:, 0]


def _get_zero_loss(state: TrainState, batch: Batch, noise: Noise) -> tuple[Array, Metrics]:
    return jnp.zeros(()), {}


def _compute_frontier(runs: list[TrainingRun]) -> dict[str, Any]:
    """Returns `diagnostics["risk_frontier"]`: each policy's mean and tail return, over seeds."""
    row_count = runs[0].problem.replay_shape.row_count
    rows = np.s_[:, -min(max(row_count // 10, 1), _MAX_FRONTIER_ROWS) :]
    returns = []
    for run in runs:
        stored = run.states.replay.transitions
        per_seed = _estimate_returns(
            run.states.agent, stored.observations[rows], stored.actions[rows]
        )
        returns.append(np.nanmean(per_seed, axis=0) * run.problem.encoders.rewards.scale)
    means, tails = np.transpose(returns).tolist()
    risks = [run.problem.config.risk for run in runs]
    return {"risk": risks, "mean": means, "tail": tails, "tail_level": _TAIL_LEVEL}


@compile_query
@jax.vmap
def _estimate_returns(
    agent: NetworkAgent, observations: Array, actions: Array
) -> Float[Array, "2"]:
    """Returns the average E[r] and the average CVaR of r, each divided by 1 − γ."""
    quantiles = agent.compute_reward_quantiles(agent.select_rewards(observations, actions))
    weights = risk.distortion_weights(risk.cvar(_TAIL_LEVEL), quantiles.shape[-1])
    averages = jnp.stack([jnp.mean(quantiles), jnp.mean(quantiles @ weights)])
    return averages / (1 - agent.hyperparameters.discount)
