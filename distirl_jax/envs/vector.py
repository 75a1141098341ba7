"""`EncodedVectorEnv`: a Gymnasium vector environment in a model's encoded spaces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distirl_jax.data.encoders import Encoders
from distirl_jax.data.history import HistoryWindows
from distirl_jax.envs.rollouts import MAX_EPISODE_STEPS


class StepResult(NamedTuple):
    """One step of every environment. Each array has a leading axis of environments."""

    next_states: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    has_ended: np.ndarray


class TrainingEnv(gym.Wrapper):
    """Clips actions, ensures a time limit and, unless `reads_rewards`, returns rewards of zero.

    It drops `info`, which a vector environment would take as long to merge as MuJoCo to step.
    """

    def __init__(self, env: gym.Env, reads_rewards: bool) -> None:
        has_time_limit = env.spec and env.spec.max_episode_steps
        super().__init__(env if has_time_limit else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS))
        self._reads_rewards = reads_rewards

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if isinstance(space := self.action_space, gym.spaces.Box):
            action = np.minimum(np.maximum(action, space.low), space.high)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward if self._reads_rewards else 0.0, terminated, truncated, {}


class EncodedVectorEnv:
    """Steps environments together. It resets one only on request, with an explicit seed.

    Args:
      envs: Environments with equal spaces. The caller closes them.
      encoders: Encode the states, which are histories if `encoders` has them, and the actions.
      reads_rewards: If False, every reward is zero, and the environments' own are not read.
    """

    def __init__(self, envs: Sequence[gym.Env], encoders: Encoders, *, reads_rewards: bool) -> None:
        # An automatic reset could overwrite a final observation whose array the environment reuses.
        self._envs = gym.vector.SyncVectorEnv(
            [lambda env=env: TrainingEnv(env, reads_rewards) for env in envs],  # type: ignore[misc]
            autoreset_mode=gym.vector.AutoresetMode.DISABLED,
        )
        self._encoders = encoders
        self._history = HistoryWindows(encoders.observations)
        self._windows: Any = None

    def get_states(self) -> np.ndarray:
        """Returns the encoded current states, shape [envs, ...]."""
        return self._history.get_states(self._windows).copy()

    def reset(self, seeds: Sequence[int | None]) -> None:
        """Starts an episode in each environment whose entry of `seeds` is not None."""
        mask = np.array([seed is not None for seed in seeds])
        observations, _ = self._envs.reset(seed=list(seeds), options={"reset_mask": mask})
        windows = self._history.start_windows(self._encode_observations(observations))
        if self._windows is not None:
            windows[~mask] = self._windows[~mask]
        self._windows = windows

    def step(self, actions: np.ndarray) -> StepResult:
        """Applies encoded actions, shape [envs, ...]. An episode that ends requires a reset."""
        decoded: Any = self._encoders.actions.decode(actions)
        if isinstance(self._envs.single_action_space, gym.spaces.Tuple):
            decoded = tuple(decoded.T)
        observations, rewards, terminals, timeouts, _ = self._envs.step(decoded)
        encoded = self._encode_observations(observations)
        self._windows = self._history.shift_windows(self._windows, encoded)
        return StepResult(self.get_states(), rewards, terminals, terminals | timeouts)

    def repeat_actions(self, index: int, actions: np.ndarray) -> float | None:
        """Applies encoded `actions`, shape [steps, ...], in turn to environment `index` alone.

        Returns:
          The sum of the rewards, or None if the episode ended.
        """
        env, row, total_reward = self._envs.envs[index], slice(index, index + 1), 0.0
        for action in self._encoders.actions.decode(actions):
            observation, reward, terminated, truncated, _ = env.step(action)
            encoded = self._encode_observations(observation)
            self._windows[row] = self._history.shift_windows(self._windows[row], encoded)
            total_reward += float(reward)
            if terminated or truncated:
                return None
        return total_reward

    def _encode_observations(self, observations: Any) -> np.ndarray:
        return self._history.base.encode(observations)[0]
