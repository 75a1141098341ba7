"""Gymnasium wrappers that replace the environment's reward with a model's."""

import dataclasses
import warnings
from typing import Any, Literal

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from jaxtyping import Array

from distirl_jax.data.encodings import LabelEncoder
from distirl_jax.data.history import HistoryWindows
from distirl_jax.envs.spaces import check_spaces, get_single_spaces
from distirl_jax.errors import ConfigError, DataError
from distirl_jax.inference import queries, reward_shaping
from distirl_jax.inference.graphs.numpy_backend import HostQuery
from distirl_jax.inference.model import Model
from distirl_jax.inference.summary import PRIOR_ONLY
from distirl_jax.validation import validate

_SPACES_HINT = "fit with the environment's observation_space and action_space in the demonstrations"


class LearnedReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Returns the learned reward, shaped for a standard RL agent with the model's discount.

    The environment's own reward is kept in `info["env_reward"]`.

    Args:
      env: The environment to wrap. For a vector environment, with any autoreset mode, the result is
        a vector wrapper that computes all rewards of a step in one batch.
      model: A model with a reward and a critic.
      kind: "risk_adjusted" applies the demonstrator's risk measure, and leads to the model's
        policy. "mean" is risk neutral. "sample" is a random draw, for a risk-sensitive agent.
      group: The group whose risk measure and values are used, if the model has several.
    """

    def __new__(cls, env: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(env, VectorEnv):
            return VectorLearnedReward(env, *arguments, **keywords)
        return super().__new__(cls)

    def __init__(
        self, env: gym.Env, model: Model, kind: str = "risk_adjusted", group: str | None = None
    ) -> None:
        self._rewards = _RewardSource(env, model, kind, group)
        gym.utils.RecordConstructorArgs.__init__(
            self, model=model, kind=kind, group=group, _disable_deepcopy=True
        )
        gym.Wrapper.__init__(self, env)
        self._windows: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._rewards.seed_samples(seed)
        self._windows = self._rewards.start_windows(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._windows is None:
            raise gym.error.ResetNeeded("call reset before step")
        source, windows = self._rewards, self._windows
        actions, _ = source.encoders.actions.encode(action)
        observation, env_reward, terminated, truncated, info = self.env.step(action)
        try:
            self._windows = source.shift_windows(windows, observation)
        except DataError:
            if not (terminated or truncated):  # No action follows an episode's last observation.
                raise
        if terminated:
            rewards = source.compute_terminal_rewards(
                windows, actions, np.ones(1, bool), observation
            )
        else:
            rewards = source.compute_step_rewards(windows, actions)
        return observation, rewards.item(), terminated, truncated, info | {"env_reward": env_reward}


class VectorLearnedReward(VectorWrapper):
    """`LearnedReward` for a vector environment. A step that only resets has the reward 0."""

    def __init__(
        self, env: VectorEnv, model: Model, kind: str = "risk_adjusted", group: str | None = None
    ) -> None:
        self._rewards = _RewardSource(env, model, kind, group)
        super().__init__(env)
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_in_same_step = mode == AutoresetMode.SAME_STEP
        self._windows: Any = None
        self._is_running = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        reset_mask = (options or {}).get("reset_mask")  # The environment removes it from `options`.
        observations, info = self.env.reset(seed=seed, options=options)
        self._rewards.seed_samples(seed)
        if reset_mask is None or self._windows is None:
            self._windows = self._rewards.start_windows(observations)
            self._is_running[:] = True
        else:
            self._start_episodes(observations, reset_mask)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._windows is None:
            raise gym.error.ResetNeeded("call reset before step")
        source, steps = self._rewards, self._is_running
        # An environment that resets ignores its action, which therefore need not be valid.
        stepped_actions = _select_rows(self.single_action_space, actions, steps)
        encoded_actions, _ = source.encoders.actions.encode(stepped_actions)
        observations, env_rewards, terminations, truncations, info = self.env.step(actions)

        rewards, windows = np.zeros(self.num_envs), self._windows[steps]
        terminated = np.asarray(terminations, bool)
        if terminated.any():
            final_observations = self._get_final_observations(observations, info, terminated)
            rewards[steps] = source.compute_terminal_rewards(
                windows, encoded_actions, terminated[steps], final_observations
            )
        elif steps.any():
            rewards[steps] = source.compute_step_rewards(windows, encoded_actions)

        has_ended = terminated | np.asarray(truncations, bool)
        self._is_running = continues = steps & ~has_ended
        if continues.any():
            selected = _select_rows(self.single_observation_space, observations, continues)
            self._windows[continues] = source.shift_windows(self._windows[continues], selected)
        self._start_episodes(observations, has_ended if self._resets_in_same_step else ~steps)
        info = info | {"env_reward": env_rewards, "_env_reward": np.ones(self.num_envs, bool)}
        return observations, rewards, terminations, truncations, info

    def _start_episodes(self, observations: Any, mask: np.ndarray) -> None:
        if mask.any():
            selected = _select_rows(self.single_observation_space, observations, mask)
            self._windows[mask] = self._rewards.start_windows(selected)
            self._is_running[mask] = True

    def _get_final_observations(self, observations: Any, info: Any, terminated: np.ndarray) -> Any:
        """Returns the observations at which episodes terminated, if the reward reads them."""
        if not self._rewards.reads_next_observations:
            return None
        if self._resets_in_same_step:
            return list(info["final_obs"][terminated])
        return _select_rows(self.single_observation_space, observations, terminated)


class _RewardSource:
    """Encodes observations and computes the rewards of a batch of steps, for both wrappers."""

    def __init__(
        self, env: gym.Env | VectorEnv, model: Model, kind: str, group: str | None
    ) -> None:
        validate("kind", kind, Literal[*reward_shaping.REWARD_KINDS])
        check_spaces(env, model.encoders)
        encoder, (_, space) = model.encoders.actions, get_single_spaces(env)
        if isinstance(encoder, LabelEncoder) and getattr(space, "n", 0) > encoder.size:
            raise ConfigError(
                f"the model has only {encoder.size} actions of {space}; {_SPACES_HINT}"
            )
        group_index, _ = model.encoders.encode_group(group)
        shaper = reward_shaping.RewardShaper.create(model)
        if (
            kind != "risk_adjusted"
            and not shaper.is_risk_neutral
            and model.diagnostics.get("verdict") == PRIOR_ONLY
        ):
            warnings.warn(
                f"the standard deviation is prior only, so kind={kind!r} omits part of the reward; "
                "use kind='risk_adjusted', or fit with risk='neutral'",
                stacklevel=3,
            )
        self.encoders, self.reads_next_observations = model.encoders, shaper.reads_next_observations
        self._history = HistoryWindows(model.encoders.observations)
        self._rng = np.random.default_rng() if kind == "sample" else None
        # Few steps terminate, so the others have a query without the terminal reward.
        shared = _RewardQuery(shaper, group_index, kind)
        self._step_query = HostQuery(_compute_rewards, shared)
        self._terminal_query = HostQuery(_compute_rewards, shared)

    def seed_samples(self, seed: int | list[int | None] | None) -> None:
        """Seeds the kind "sample" with a stream that is independent of the environment's."""
        seeds = [x for x in (seed if isinstance(seed, list) else [seed]) if x is not None]
        if self._rng is not None and seeds:
            self._rng = np.random.default_rng(seeds).spawn(1)[0]

    def start_windows(self, observations: Any) -> np.ndarray:
        return self._history.start_windows(self._encode_observations(observations))

    def shift_windows(self, windows: np.ndarray, observations: Any) -> np.ndarray:
        return self._history.shift_windows(windows, self._encode_observations(observations))

    def compute_step_rewards(self, windows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns the rewards of steps of which none terminates."""
        states = self._history.get_states(windows)
        return self._step_query(states, actions, self._sample_normal_scores(len(states)))

    def compute_terminal_rewards(
        self,
        windows: np.ndarray,
        actions: np.ndarray,
        terminated: np.ndarray,
        final_observations: Any,
    ) -> np.ndarray:
        """Returns the rewards of all steps. Those that terminated have a final observation each."""
        states = self._history.get_states(windows)
        next_states = states.copy()
        if self.reads_next_observations:
            assert isinstance(self._history.base, LabelEncoder)
            labels, is_known = self._history.base.lookup(final_observations)
            final_states = self._history.get_states(
                self._history.shift_windows(windows[terminated], labels)
            )
            # A terminal state that was not demonstrated is passed as the step's own state.
            next_states[terminated] = np.where(is_known, final_states, states[terminated])
        normal_scores = self._sample_normal_scores(len(states))
        return self._terminal_query(states, actions, normal_scores, next_states, terminated)

    def _sample_normal_scores(self, row_count: int) -> np.ndarray:
        if self._rng is None:  # They are not read. Unlike floats, booleans leave a query cacheable.
            return np.zeros((row_count, 1), bool)
        return self._rng.standard_normal((row_count, 1), np.float32)

    def _encode_observations(self, observations: Any) -> np.ndarray:
        try:
            return self._history.base.encode(observations)[0]
        except DataError as error:
            hint = f"; {_SPACES_HINT}" if self._history.base.discrete else ""
            raise DataError(f"LearnedReward cannot encode the observation: {error}{hint}") from None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RewardQuery:
    shaper: reward_shaping.RewardShaper
    group_index: np.ndarray
    kind: str = dataclasses.field(metadata={"static": True})


@queries.compile_query
def _compute_rewards(
    query: _RewardQuery,
    states: Array,
    actions: Array,
    normal_scores: Array,
    next_states: Array | None = None,
    terminated: Array | None = None,
) -> Array:
    groups = jnp.broadcast_to(query.group_index, len(states))
    normal_scores = normal_scores.astype(jnp.float32)
    columns: Any = states, actions, next_states, terminated, groups, normal_scores
    return reward_shaping.compute_shaped_rewards(query.shaper, *columns)[query.kind]


def _select_rows(single_space: gym.Space, batch: Any, mask: np.ndarray) -> Any:
    """Returns the elements of `single_space` in `batch` where `mask` is true."""
    if mask.all():
        return batch
    if isinstance(single_space, gym.spaces.Dict | gym.spaces.Tuple):
        return jax.tree.map(lambda array: array[mask], batch)
    return np.asarray(batch)[mask]
