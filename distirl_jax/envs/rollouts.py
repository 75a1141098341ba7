"""Running a policy in Gymnasium environments."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from distirl_jax.data.encoders import Encoders
from distirl_jax.environments import make_env
from distirl_jax.envs.spaces import check_spaces

type EnvFactory = str | Callable[[], gym.Env]

# For environments that set no time limit.
MAX_EPISODE_STEPS = 10_000
# The reset seed of the first episode of an evaluation.
EVALUATION_SEED = 1000


class Episode(NamedTuple):
    """A rollout, with one more observation than steps. `unsafe` is empty if `info` lacks it."""

    observations: list[Any]
    actions: list[np.ndarray]
    rewards: list[float]
    terminations: list[bool]
    unsafe: list[bool]


def run_episodes(
    policy: Callable[[Any], np.ndarray],
    envs: Sequence[gym.Env],
    first_seed: int,
    build_state: Callable[[list[Any]], Any] = lambda observations: observations[-1],
) -> list[Episode]:
    """Runs one episode in each environment, with one batched call of the policy for each step.

    Args:
      policy: Maps a batch of states to a batch of actions.
      envs: Copies of one environment.
      first_seed: Environment `i` is reset with the seed `first_seed + i`.
      build_state: Maps an episode's observations so far to its state, like `Model.build_state`.

    Returns:
      The episodes, in the order of `envs`.
    """
    initial_observations = (env.reset(seed=first_seed + i)[0] for i, env in enumerate(envs))
    episodes = [Episode([copy.deepcopy(x)], [], [], [], []) for x in initial_observations]
    running, space = list(zip(envs, episodes, strict=True)), envs[0].action_space
    for _ in range((envs[0].spec and envs[0].spec.max_episode_steps) or MAX_EPISODE_STEPS):
        states = (build_state(episode.observations) for _, episode in running)
        actions = policy(jax.tree.map(lambda *rows: np.stack(rows), *states))
        if isinstance(space, gym.spaces.Box):  # Recorded actions often exceed the true bounds.
            actions = np.clip(actions, space.low, space.high)
        continues = [_record_step(*x, action) for x, action in zip(running, actions, strict=True)]
        running = list(itertools.compress(running, continues))
        if not running:
            break
    return episodes


def _record_step(env: gym.Env, episode: Episode, action: np.ndarray) -> bool:
    """Appends one step of `env` to `episode`, and returns whether the episode continues."""
    observation, reward, terminated, truncated, info = env.step(action)
    episode.observations.append(copy.deepcopy(observation))  # An environment may reuse its array.
    episode.actions.append(action)
    episode.rewards.append(float(reward))
    episode.terminations.append(bool(terminated))
    if "unsafe" in info:
        episode.unsafe.append(bool(info["unsafe"]))
    return not (terminated or truncated)


@contextlib.contextmanager
def open_environments(
    env: EnvFactory, env_count: int, encoders: Encoders | None = None
) -> Iterator[list[gym.Env]]:
    """Creates copies of an environment, and closes them on exit.

    Args:
      env: A Gymnasium id, or a function that creates the environment.
      env_count: Number of copies.
      encoders: If given, the environment's spaces must match them.

    Yields:
      The environments.
    """
    factory = functools.partial(make_env, env) if isinstance(env, str) else env
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(factory())
        if encoders is not None:
            check_spaces(first, encoders)
        yield [first, *(stack.enter_context(factory()) for _ in range(env_count - 1))]
