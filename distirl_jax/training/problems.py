"""Builds problems, and validates their settings against the data before anything compiles."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from distirl_jax.algorithms.problem import CustomComponents, Problem
from distirl_jax.config import Config, parse_risk
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.encodings import StandardScaler
from distirl_jax.data.extra_data import as_extra_data, extend_encoders
from distirl_jax.data.history import add_history, fit_history_encoder
from distirl_jax.data.sources import load_demonstrations
from distirl_jax.errors import ConfigError, DataError
from distirl_jax.tabular.grids import read_state_coordinates
from distirl_jax.tabular.histories import HistoryMDP
from distirl_jax.tabular.mdp import TabularMDP
from distirl_jax.training.reward_features import adapt_config_to_features, read_features

# Each is held about six times: itself, its target, its gradient and the optimizer's moments.
_MAX_CRITIC_ENTRIES = 200_000_000
# SAC's encoders are fitted to uniform actions, which barely change some observation dimensions.
_MIN_OBSERVATION_SCALE = 0.1


def build_problems(
    demos: Demonstrations,
    configs: Sequence[Config],
    *,
    seed_count: int = 1,
    episodes: int | None = None,
    extra_data: Any = None,
    env: Any = None,
    env_steps: int | None = None,
    transitions: Any = None,
    impossible: Any = None,
    reward_features: Any = None,
    std_features: Any = None,
    test_data: Any = None,
    state_coordinates: Any = None,
    **components: Any,
) -> list[Problem]:
    """Builds one validated problem for each config. Those that encode the data alike share it.

    Args:
      demos: The demonstrations.
      configs: The settings of each problem.
      seed_count: How many seeds each will train, for the limit on memory.
      episodes, extra_data, env, env_steps, transitions, impossible: As for `fit`.
      reward_features, std_features, test_data, state_coordinates: As for `fit`.
      **components: The fields of `CustomComponents`.

    Returns:
      The problems, in the order of `configs`.
    """
    require_demonstrations(demos)
    demos = demos if episodes is None else demos.first(episodes)
    simulator = None
    if env is not None:
        from distirl_jax.training.simulator import Simulator  # Offline fits need no Gymnasium.

        simulator = env if isinstance(env, Simulator) else Simulator.create(env, seed_count)
        demos = simulator.declare_spaces(demos)
    extra_data = None if extra_data is None else as_extra_data(extra_data)
    if test_data is not None and not isinstance(test_data, Demonstrations):
        test_data = load_demonstrations(test_data)
    custom_components = CustomComponents(**components)
    encoded: dict[tuple[bool, bool, int], Problem] = {}
    problems = []
    for config in configs:
        if env_steps is not None:
            config = dataclasses.replace(config, env_steps=env_steps)
        if reward_features is not None or std_features is not None:
            config = adapt_config_to_features(config, reward_features, std_features)
        _validate_algorithm(config, custom_components, extra_data, transitions)
        validate_learner_source(config, simulator, extra_data)
        key = config.use_rewards, config.uses_transitions, config.history
        if key not in encoded:
            encoders, mdp = _encode_data(demos, config, extra_data, transitions, impossible)
            problem = Problem(demos, config, encoders, mdp, custom_components, extra_data)
            encoded[key] = _add_history(problem) if config.history > 1 else problem
        problem = encoded[key].with_config(config, simulator=simulator)
        _validate_problem(problem, seed_count)
        problem = dataclasses.replace(
            problem,
            features=read_features(problem, reward_features, std_features),
            test_data=test_data,
            state_coordinates=_read_coordinates(state_coordinates, problem.encoders),
        )
        # Building these validates the groups' names and any custom networks. It also caches them
        # before an algorithm's context, such as 64-bit mode, can change their rounding.
        _ = problem.hyperparameters, problem.compilation_key
        problems.append(problem)
    return problems


def require_demonstrations(demos: Any) -> None:
    """Raises `DataError` unless `demos` is a `Demonstrations`."""
    if not isinstance(demos, Demonstrations):
        raise DataError("expected Demonstrations: read a file with load_demonstrations first")


def validate_batch_sharding(problem: Problem, device_count: int) -> None:
    """Raises `ConfigError` unless the problem's minibatch can be sharded over the devices."""
    config = problem.config
    if not config.spec.supports_batch_sharding:
        raise ConfigError(
            f"algorithm={config.algorithm} cannot shard a minibatch; use parallel=seeds"
        )
    row_count = config.window * problem.encoders.groups.size
    if max(config.batch_size // row_count, 1) % device_count:
        raise ConfigError(
            f"parallel=batch gives each of {device_count} devices whole windows of every group, so "
            f"batch_size must be a multiple of {row_count * device_count}, not {config.batch_size}"
        )


def _encode_data(
    demos: Demonstrations,
    config: Config,
    extra_data: Demonstrations | None,
    transitions: Any,
    impossible: Any,
) -> tuple[Encoders, TabularMDP | None]:
    encoders = Encoders.fit(demos, use_rewards=config.use_rewards)
    if config.spec.requires_environment and isinstance(encoders.observations, StandardScaler):
        scale = np.maximum(encoders.observations.scale, _MIN_OBSERVATION_SCALE)
        scaler = dataclasses.replace(encoders.observations, scale=scale)
        encoders = dataclasses.replace(encoders, observations=scaler)
    if extra_data is not None:
        encoders = extend_encoders(encoders, extra_data, declared=demos.action_space is not None)
    if not encoders.finite:
        if impossible is not None or transitions is not None:
            name = "transitions" if impossible is None else "impossible"
            raise DataError(f"{name} requires states and actions that are labels, not vectors")
        return encoders, None
    _validate_critic_size(config, encoders, seed_count=1)  # Before any table is allocated.
    transitions = transitions if config.uses_transitions else "counted"
    mdp = TabularMDP.create(demos, encoders, transitions, impossible, extra_data)
    return mdp.encoders, mdp


def _add_history(problem: Problem) -> Problem:
    """Converts a problem on single observations to one on their histories."""
    datasets = [x for x in (problem.demos, problem.extra_data) if x is not None]
    encoder = fit_history_encoder(problem.encoders.observations, datasets, problem.config.history)
    encoders = dataclasses.replace(problem.encoders, observations=encoder)
    _validate_critic_size(problem.config, encoders, seed_count=1)  # Before any table is allocated.
    extra_data = problem.extra_data and add_history(problem.extra_data, encoder)
    return dataclasses.replace(
        problem,
        demos=add_history(problem.demos, encoder),
        encoders=encoders,
        mdp=problem.mdp and HistoryMDP.from_base(problem.mdp, encoders, extra_data),
        extra_data=extra_data,
    )


def _read_coordinates(source: Any, encoders: Encoders) -> list[list[float] | None] | None:
    if source is None:
        return None
    if not encoders.finite:
        raise DataError("state_coordinates requires states and actions that are labels")
    return read_state_coordinates(source, encoders)


def _validate_algorithm(
    config: Config, components: CustomComponents, extra_data: Any, transitions: Any
) -> None:
    spec, prefix = config.spec, f"algorithm={config.algorithm}"
    if unsupported := [name for name in components.get_supplied() if name not in spec.components]:
        raise ConfigError(f"{prefix} does not accept a custom {' or '.join(unsupported)}")
    defaults, used = config.copy_settings("preset", "algorithm"), config.used_settings
    changed = [k for k, x in config.explicit_settings.items() if x != getattr(defaults, k)]
    if unused := [name for name in changed if name not in used]:
        raise ConfigError(f"{prefix} does not use {', '.join(unused)}; omit or reset that")
    if extra_data is not None and not spec.supports_extra_data:
        raise ConfigError(f"{prefix} does not use extra_data")
    if transitions is not None and not config.uses_transitions:
        raise ConfigError(
            f"{prefix} does not use transitions; they are for algorithm=exact "
            "or reward_inputs=state"
        )


def validate_learner_source(config: Config, simulator: Any, extra_data: Any) -> None:
    """Raises `ConfigError` unless the settings match the source of the learner's transitions."""
    if config.spec.requires_environment and not (simulator and simulator.reads_rewards):
        raise ConfigError(
            f"algorithm={config.algorithm} trains in an environment: use train_demonstrator"
        )
    if simulator is None:
        if config.env_steps:
            raise ConfigError(f"env_steps={config.env_steps} requires env")
        if config.off_policy and extra_data is None:
            raise ConfigError("off_policy requires env or extra_data")
        return
    if "env_steps" not in config.spec.settings:
        raise ConfigError(f"algorithm={config.algorithm} does not use env")
    if not config.env_steps:
        raise ConfigError("env requires env_steps, the maximum number of environment steps")
    if not config.off_policy or extra_data is not None:
        raise ConfigError("env cannot be combined with extra_data or with off_policy=False")
    if config.held_out:
        raise ConfigError(
            f"held_out={config.held_out} would need a second run in env; set it to 0, and pass "
            "test_data instead"
        )


def _validate_problem(problem: Problem, seed_count: int) -> None:
    config, encoders = problem.config, problem.encoders
    if config.env_steps and not problem.replay_shape.step_count:
        raise ConfigError(
            f"env_steps={config.env_steps} is less than one step of each of "
            f"{problem.replay_shape.env_count} environments"
        )
    prefix = f"algorithm={config.algorithm} requires observations and actions that are"
    if config.spec.spaces == "finite" and not encoders.finite:
        raise DataError(f"{prefix} labels, not vectors")
    has_labels = encoders.observations.discrete or encoders.actions.discrete
    if config.spec.spaces == "continuous" and has_labels:
        raise DataError(f"{prefix} vectors, not labels")
    _validate_reward_range(config, encoders)
    _validate_critic_size(config, encoders, seed_count)
    _warn_unresolved_risks(config)


def _warn_unresolved_risks(config: Config) -> None:
    for risk in {config.risk, *dict(config.group_risk).values()}:
        name, levels = parse_risk(risk)
        if name in ("cvar", "var") and levels[0] * config.quantiles < 0.5:
            message = f"{config.quantiles} quantiles are too few to resolve {risk}; raise quantiles"
            warnings.warn(message, stacklevel=5)


def _validate_reward_range(config: Config, encoders: Encoders) -> None:
    if not config.use_rewards or config.reward_range is None:
        return
    (low, high), scaler = config.reward_range, encoders.rewards
    if not low <= scaler.mean <= high or scaler.scale > (high - low) / 2:
        raise ConfigError(
            f"reward_range={config.reward_range} is too narrow for recorded rewards of about "
            f"{scaler.mean:.3g} ± {scaler.scale:.3g}; omit it, and it is derived from them"
        )


def _validate_critic_size(config: Config, encoders: Encoders, seed_count: int) -> None:
    observations, actions, groups = encoders.observations, encoders.actions, encoders.groups
    if not actions.discrete:
        return
    sizes = [f"{groups.size:,} groups"] if groups.size > 1 else []
    row_count = config.critic_layers[-1] if config.critic_layers else observations.size
    if observations.discrete:
        sizes.append(f"{observations.size:,} states")
        row_count = observations.size * groups.size
    entry_count = seed_count * max(row_count, config.batch_size) * actions.size * config.quantiles
    if entry_count > _MAX_CRITIC_ENTRIES:
        raise DataError(
            f"{' and '.join([*sizes, f'{actions.size:,} actions'])} require a critic of "
            f"{entry_count:,} entries, over the limit of {_MAX_CRITIC_ENTRIES:,}; if they are "
            "measurements and not labels, store them as floats, else lower "
            f"history={config.history}, "
            f"seeds={seed_count}, batch_size={config.batch_size} or quantiles={config.quantiles}"
        )
