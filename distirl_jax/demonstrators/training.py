"""`train_demonstrator`: SAC on an environment's reward, run by the same trainer as `fit`."""

import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from flax import traverse_util

from distirl_jax.algorithms.problem import MIN_ENV_COUNT
from distirl_jax.algorithms.sac import ReplayUpdate
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.replay import ReplayBuffer
from distirl_jax.envs.rollouts import Episode, open_environments, run_episodes
from distirl_jax.errors import ConfigError, DivergenceError
from distirl_jax.inference.model import Model
from distirl_jax.pipeline import ROOT_RUN, fit_configs
from distirl_jax.storage.paths import PathLike, atomic_write, require_new_file
from distirl_jax.training.collector import UNIFORM_STEPS
from distirl_jax.training.identity import read_resumed_identity
from distirl_jax.training.loop import CHUNK_STEPS, ProgressCallback
from distirl_jax.training.options import RunOptions
from distirl_jax.training.simulator import EnvSource, Simulator, convert_episodes
from distirl_jax.validation import NonNegativeFloat, validate

_ENV_STEPS_PER_CHUNK = 320
# The encoders are fitted to at least this many steps with uniform actions.
_ENCODER_STEPS = 1000


def train_demonstrator(
    env: EnvSource,
    *,
    seed: int = 0,
    seeds: int = 1,
    dropped: int = 1,
    ramp: float = 0.0,
    optimism: float = 1.0,
    replay: str | os.PathLike[str] | None = None,
    out: PathLike | None = None,
    checkpoint_every: int = 10_000,
    resume: bool = False,
    on_progress: ProgressCallback | None = None,
    **settings: Any,
) -> Model:
    """Trains a policy that maximizes a risk measure of the return, by distributional SAC.

    Args:
      env: A Gymnasium id, a function that creates the environment, or a list with one for each
        seed. Continuous actions must be bounded.
      seed, seeds, out, checkpoint_every, resume: As for `fit`.
      dropped: The number of highest target quantiles to discard. More is more pessimistic.
      ramp: The fraction of the updates over which the objective moves from the mean to `risk`.
      optimism: The initial shift of a risk-seeking Wang distortion that is composed with the
        objective's and decays to zero. It lets the policy leave a safe local optimum.
      replay: A new .npz file for every transition, without rewards: extra data for `fit`.
      on_progress: Called after each chunk of updates. The metrics include `return`.
      **settings: Fields of `Config`, which override the defaults of `algorithm="sac"`. By default,
        `env_steps` is 4,000 plus 3.2 for each update.

    Returns:
      A model of the final policies, without a reward.
    """
    validate("ramp", ramp, NonNegativeFloat)
    validate("optimism", optimism, NonNegativeFloat)
    options = RunOptions(
        seed=seed,
        seeds=seeds,
        out=out,
        checkpoint_every=checkpoint_every,
        resume=resume,
        on_progress=on_progress,
    )
    config = Config(algorithm="sac", **settings)
    if not config.env_steps:
        env_steps = _ENV_STEPS_PER_CHUNK * math.ceil(config.steps / CHUNK_STEPS)
        config = dataclasses.replace(config, env_steps=MIN_ENV_COUNT * UNIFORM_STEPS + env_steps)
    if dropped not in range(config.quantiles):
        raise ConfigError(f"dropped must be from 0 to {config.quantiles - 1}, not {dropped!r}")
    if replay and config.history > 1:
        raise ConfigError(f"replay requires history=1, not {config.history}")
    on_full = None
    if replay:
        # Only a run that has started can have written the file.
        path = Path(replay) if read_resumed_identity(options) else require_new_file(replay)
        on_full = functools.partial(_save_replay, path)

    simulator = Simulator.create(env, options.seeds, reads_rewards=True, on_full=on_full)
    arguments = {"env": simulator, "update": ReplayUpdate(dropped, ramp, optimism)}
    demos = _record_uniform_actions(simulator)
    with fit_configs(demos, {ROOT_RUN: config}, options, arguments) as ((model,), _):
        if isinstance(model, DivergenceError):
            raise model
    run_info = model.run_info.copy()
    run_info["demonstrator"] = {"dropped": dropped, "ramp": ramp, "optimism": optimism}
    # The diagnostics and the coverage describe only the uniform actions.
    return dataclasses.replace(model, run_info=run_info, diagnostics={}, coverage=None)


def _record_uniform_actions(simulator: Simulator) -> Demonstrations:
    """Records the episodes that the encoders are fitted to. They are the same for every seed."""
    action_space = simulator.spaces["action"]
    if isinstance(action_space, gym.spaces.Box) and not action_space.is_bounded():
        raise ConfigError(f"training a demonstrator requires bounded actions, not {action_space}")
    action_space.seed(0)
    episodes: list[Episode] = []
    with open_environments(simulator.factories[0], 1) as envs:
        while sum(len(x.actions) for x in episodes) < _ENCODER_STEPS:
            episodes += run_episodes(
                lambda _: np.array([action_space.sample()]), envs, first_seed=len(episodes)
            )
    return convert_episodes(episodes, simulator)


def _save_replay(path: Path, buffers: ReplayBuffer, encoders: Encoders) -> None:
    """Writes one environment after another, so that the rows of an episode are consecutive."""
    stored = buffers.transitions

    def order_by_env(column: Any) -> np.ndarray:
        shape = len(column), -1, stored.step_stride, *column.shape[2:]
        return np.asarray(column).reshape(shape).swapaxes(1, 2).reshape(-1, *column.shape[2:])

    columns = {
        "observations": encoders.observations.decode(order_by_env(stored.observations)),
        "next_observations": encoders.observations.decode(order_by_env(stored.next_observations)),
        "actions": encoders.actions.decode(order_by_env(stored.actions)),
        "terminals": order_by_env(stored.terminals),
    }
    arrays: dict[str, Any] = {
        name: x.astype(np.float32) if x.dtype.kind == "f" else x
        for name, x in traverse_util.flatten_dict(columns, sep="/").items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)
