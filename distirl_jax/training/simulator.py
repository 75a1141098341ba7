"""`Simulator`: the environments that a problem trains in."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import gymnasium as gym
import jax
import numpy as np

from distirl_jax.algorithms.problem import Problem
from distirl_jax.data.declared_spaces import declare_space
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.readers.messages import prefix_errors
from distirl_jax.data.replay import ReplayBuffer
from distirl_jax.envs.rollouts import EnvFactory, Episode, open_environments
from distirl_jax.envs.vector import EncodedVectorEnv
from distirl_jax.errors import ConfigError
from distirl_jax.training.collector import Collector

# An id or a factory for all seeds, or one for each seed.
type EnvSource = EnvFactory | Sequence[EnvFactory]

# They are stepped in turn, in this process.
MAX_ENV_COUNT = 10_000


@dataclasses.dataclass(frozen=True)
class Simulator:
    """Creates environments when training starts.

    Attributes:
      factories: One for all seeds, or one for each seed.
      reads_rewards: Whether the algorithm is given the environments' rewards.
      on_full: As for `Collector`.
    """

    factories: tuple[EnvFactory, ...]
    reads_rewards: bool = False
    on_full: Callable[[ReplayBuffer, Encoders], None] | None = None

    @classmethod
    def create(cls, env: EnvSource, seed_count: int, **options: Any) -> Self:
        """Validates the argument `env` of `fit`. `options` are the other attributes."""
        factories = tuple(env) if isinstance(env, list | tuple) else (env,)
        if not all(isinstance(x, str) or callable(x) for x in factories):
            raise ConfigError(
                "env must be a Gymnasium id or a function that creates an environment, because "
                f"training needs several copies; got {type(env).__name__}"
            )
        if len(factories) not in (1, seed_count):
            raise ConfigError(f"env has {len(factories)} entries, but seeds={seed_count}")
        return cls(factories, **options)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        """Identifies the first environment: by its id or, if it has none, by its class."""
        return self._description[0]

    @property
    def spaces(self) -> dict[str, gym.Space]:
        """The first environment's "state" and "action" spaces."""
        return self._description[1]

    def declare_spaces(self, demos: Demonstrations) -> Demonstrations:
        """Gives `demos` the environment's spaces, since the learner goes where they do not."""
        declared = {"state": demos.observation_space, "action": demos.action_space}
        with prefix_errors("env"):
            for role, space in self.spaces.items():
                if declared[role] is None:
                    demos = declare_space(demos, role, space, self.name)
        return demos

    @contextlib.contextmanager
    def open_collector(
        self, problem: Problem, seeds: Sequence[int], problem_count: int = 1
    ) -> Iterator[Collector]:
        """Creates the environments of stacked runs, and closes them on exit.

        Args:
          problem: The first of the problems that train together.
          seeds: The seeds of each problem.
          problem_count: The number of problems.

        Yields:
          The hook of the training loop.
        """
        env_count, run_seeds = problem.replay_shape.env_count, list(seeds) * problem_count
        if env_count * len(run_seeds) > MAX_ENV_COUNT:
            raise ConfigError(
                f"{len(run_seeds):,} runs with {env_count} environments each exceed the limit of "
                f"{MAX_ENV_COUNT:,} environments; lower seeds or slice_size"
            )
        with contextlib.ExitStack() as stack:
            envs = []
            for factory in self.factories * (len(run_seeds) // len(self.factories)):
                envs += stack.enter_context(open_environments(factory, env_count, problem.encoders))
            vector_env = EncodedVectorEnv(envs, problem.encoders, reads_rewards=self.reads_rewards)
            yield Collector(problem, vector_env, run_seeds, self.on_full)

    @functools.cached_property
    def _description(self) -> tuple[str, dict[str, gym.Space]]:
        with open_environments(self.factories[0], 1) as (env,):
            name = env.spec.id if env.spec else type(env.unwrapped).__name__
            return name, {"state": env.observation_space, "action": env.action_space}


def convert_episodes(episodes: Sequence[Episode], simulator: Simulator) -> Demonstrations:
    """Returns episodes that were run in `simulator` as demonstrations, without their rewards."""

    def stack_observations(rows: slice) -> Any:
        observations = (x for episode in episodes for x in episode.observations[rows])
        return jax.tree.map(lambda *leaves: np.stack(leaves), *observations)

    return Demonstrations.from_arrays(
        stack_observations(slice(None, -1)),
        np.concatenate([x.actions for x in episodes]),
        next_observations=stack_observations(slice(1, None)),
        terminals=np.concatenate([x.terminations for x in episodes]),
        episodes=np.repeat(np.arange(len(episodes)), [len(x.actions) for x in episodes]),
        observation_space=simulator.spaces["state"],
        action_space=simulator.spaces["action"],
    )
