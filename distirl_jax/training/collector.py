"""`Collector`: fills each run's replay buffer from its own environments, between chunks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.distirl.negatives import to_indices
from distirl_jax.algorithms.problem import Problem
from distirl_jax.algorithms.state import TrainState
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.replay import ReplayBuffer, Transitions
from distirl_jax.data.sampling import OFFLINE_FRACTION
from distirl_jax.envs.vector import EncodedVectorEnv
from distirl_jax.training.loop import CHUNK_STEPS

# Without demonstrations, each environment first takes this many steps with uniform actions.
UNIFORM_STEPS = 400
# The correlation of a continuous action's noise between consecutive steps. At a high control
# frequency, independent noise averages out before it moves the body.
_NOISE_CORRELATION = 0.7

_append_rows = jax.jit(jax.vmap(ReplayBuffer.append), donate_argnums=0)


class Collector:
    """A `ChunkHook`. Its result depends only on the states, so a resumed run continues exactly.

    All randomness derives from a run's seed and its number of collected steps. The environments'
    states are not stored: they are rebuilt by repeating the actions of the unfinished episodes.

    Args:
      problem: Supplies the settings and the shape of the buffers.
      envs: The environments of the first run, then those of the second, and so on.
      seeds: The seed of each run.
      on_full: Called with the buffers, stacked over runs, and their encoders once they are full.
    """

    def __init__(
        self,
        problem: Problem,
        envs: EncodedVectorEnv,
        seeds: Sequence[int],
        on_full: Callable[[ReplayBuffer, Encoders], None] | None = None,
    ) -> None:
        self._config, self._shape = problem.config, problem.replay_shape
        self._encoders = problem.encoders
        self._envs, self._seeds, self._on_full = envs, seeds, on_full
        self._correlation = 0.0 if problem.encoders.actions.discrete else _NOISE_CORRELATION
        self._uniform_step_count = UNIFORM_STEPS if self._config.spec.requires_environment else 0
        self._running_returns = np.zeros(len(seeds) * self._shape.env_count)
        self._is_started = False

    def __call__(self, states: TrainState) -> tuple[TrainState, dict[str, np.ndarray]]:
        replay: Any = states.replay
        start = int(replay.row_count[0]) // self._shape.env_count
        end = self.count_scheduled_steps(int(states.step[0]))
        if not self._is_started:
            replay, self._is_started = self._restore_episodes(replay, start), True
        if end > start:
            replay = self._collect_steps(states.agent, replay, range(start, end))
            if self._on_full and end == self._shape.step_count:
                self._on_full(replay, self._encoders)
        metrics = {"env_steps": np.asarray(replay.row_count)}
        if replay.transitions.rewards is not None:
            metrics["return"] = np.mean(np.asarray(replay.last_returns), axis=1)
        return states.replace(replay=replay), metrics

    def count_scheduled_steps(self, update_step: int) -> int:
        """Returns how many steps each environment has taken before the update `update_step`."""
        chunk_count, total = math.ceil(self._config.steps / CHUNK_STEPS), self._shape.step_count
        offline_count = 0 if self._uniform_step_count else int(OFFLINE_FRACTION * chunk_count)
        online_count = max(update_step // CHUNK_STEPS + 1 - offline_count, 0)
        initial = min(self._uniform_step_count, total)
        return initial + (total - initial) * online_count // (chunk_count - offline_count)

    def _collect_steps(self, agents: NetworkAgent, replay: ReplayBuffer, steps: range) -> Any:
        noise, last_returns = np.asarray(replay.noise), np.array(replay.last_returns).ravel()
        rngs = [np.random.default_rng([seed, steps.start]) for seed in self._seeds]
        states, rows = self._envs.get_states(), []
        for step in steps:
            is_uniform = step < self._uniform_step_count
            correlation = 0.0 if is_uniform else self._correlation
            samples = np.stack([rng.standard_normal(noise.shape[1:], np.float32) for rng in rngs])
            noise = correlation * noise + math.sqrt(1 - correlation**2) * samples
            run_states = states.reshape(*noise.shape[:2], *states.shape[1:])
            actions = _sample_actions(
                agents, run_states, noise, self._config.exploration_noise, is_uniform
            )
            actions = np.concatenate(np.asarray(actions))
            next_states, rewards, terminals, has_ended = self._envs.step(actions)
            rows.append(Transitions(states, actions, next_states, terminals, ~has_ended, rewards))
            self._running_returns += rewards
            states = next_states
            if has_ended.any():
                last_returns[has_ended] = self._running_returns[has_ended]
                self._reset_envs(has_ended, step + 1)
                states = self._envs.get_states()
        transitions = jax.tree.map(self._stack_by_run, *rows)
        if replay.transitions.rewards is None:
            transitions = transitions._replace(rewards=None)
        replay = replay.replace(noise=noise, last_returns=last_returns.reshape(noise.shape[:2]))
        return _append_rows(replay, transitions)

    def _stack_by_run(self, *steps: np.ndarray) -> np.ndarray:
        """Converts arrays of shape [runs × envs, ...] to one of shape [runs, steps × envs, ...]."""
        shape = len(self._seeds), self._shape.env_count, *steps[0].shape[1:]
        return np.concatenate([step.reshape(shape) for step in steps], axis=1)

    def _reset_envs(self, mask: np.ndarray, first_steps: np.ndarray | int) -> None:
        """Resets the environments in `mask`, with seeds derived from the episodes' first steps."""
        seeds: list[int | None] = [None] * len(mask)
        for index in np.flatnonzero(mask).tolist():
            run, env = divmod(index, self._shape.env_count)
            entropy = [self._seeds[run], int(np.broadcast_to(first_steps, mask.shape)[index])]
            sequence = np.random.SeedSequence(entropy, spawn_key=(env,))
            seeds[index] = int(sequence.generate_state(1)[0] >> 1)
        self._envs.reset(seeds)
        self._running_returns[mask] = 0.0

    def _restore_episodes(self, replay: ReplayBuffer, step_count: int) -> ReplayBuffer:
        """Returns each environment to its state after `step_count` steps, or ends its episode."""
        stored, env_count = replay.transitions, self._shape.env_count

        def split_by_env(column: Array) -> np.ndarray:
            by_step = np.asarray(column).reshape(len(column), *self._shape, *column.shape[2:])
            return np.concatenate(by_step[:, :step_count].swapaxes(1, 2))

        actions, continues = split_by_env(stored.actions), split_by_env(stored.continues)
        first_steps = np.max(~continues * np.arange(1, step_count + 1), axis=1, initial=0)
        self._reset_envs(np.ones(len(first_steps), bool), first_steps)
        unfinished = np.flatnonzero(first_steps < step_count).tolist()
        if not unfinished:
            return replay
        returns = [self._envs.repeat_actions(i, actions[i, first_steps[i] :]) for i in unfinished]
        self._running_returns[unfinished] = np.array(returns, float)  # None becomes NaN.
        errors = self._envs.get_states() != split_by_env(stored.next_observations)[:, -1]
        # An environment that its seed does not determine arrives elsewhere.
        differs = errors.reshape(len(errors), -1).any(axis=1) | np.isnan(self._running_returns)
        differs &= first_steps < step_count
        if not differs.any():
            return replay
        self._reset_envs(differs, step_count)
        runs, envs = np.divmod(np.flatnonzero(differs), env_count)
        continues = np.array(stored.continues)
        continues[runs, (step_count - 1) * env_count + envs] = False
        return replay.replace(transitions=stored.replace(continues=continues))


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, 0, None, None))
def _sample_actions(
    agent: NetworkAgent,
    states: Array,
    noise: Float[Array, "envs noise_size"],
    exploration_noise: float,
    is_uniform: bool,
) -> Array:
    spaces = agent.structure.spaces
    groups = jnp.arange(len(states)) % spaces.group_count
    actions = agent.sample_actions(states, groups, noise).actions
    if spaces.actions.discrete:
        return jnp.where(is_uniform, to_indices(noise[:, 0], spaces.actions.size), actions)
    # A diverged seed must not pass NaN to its environments, whose error would stop every seed.
    perturbed = jnp.clip(jnp.nan_to_num(actions) + exploration_noise * noise, -1, 1)
    return jnp.where(is_uniform, 2 * ndtr(noise) - 1, perturbed)
