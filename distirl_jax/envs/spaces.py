"""Validation of a Gymnasium environment's spaces against a model's encoders."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from distirl_jax.data.encoders import Encoders
from distirl_jax.data.encodings import ActionScaler, LabelEncoder, StandardScaler
from distirl_jax.data.history_encoders import get_base_encoder
from distirl_jax.errors import ConfigError

_ARRAY_SPACES = gym.spaces.Box, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


def get_single_spaces(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    """Returns the observation space and the action space of one environment of `env`."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def check_spaces(env: gym.Env | VectorEnv, encoders: Encoders) -> None:
    """Raises `ConfigError` unless the spaces of `env` match `encoders`."""
    observation_space, action_space = get_single_spaces(env)
    _check_space("observation", observation_space, get_base_encoder(encoders.observations))
    _check_space("action", action_space, encoders.actions)


def _check_space(
    role: str, space: gym.Space, encoder: LabelEncoder | StandardScaler | ActionScaler
) -> None:
    if isinstance(encoder, LabelEncoder):
        expected = f"{encoder.size} labels, {encoder.labels[0]} to {encoder.labels[-1]}"
        matches = all(map(space.contains, encoder.decode(np.arange(encoder.size)).tolist()))
    else:
        shapes = encoder.shapes if isinstance(encoder, StandardScaler) else {"": encoder.shape}
        expected = ", ".join(f"{key} of shape {tuple(x)}".strip() for key, x in shapes.items())
        expected = f"vectors {expected}"
        matches = isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
        if "" in shapes:
            matches = isinstance(space, _ARRAY_SPACES) and space.shape == tuple(shapes[""])
        if isinstance(encoder, ActionScaler):  # A continuous action is valid only in a Box.
            matches &= isinstance(space, gym.spaces.Box)
    if not matches:
        actual = " ".join(str(space).split())
        raise ConfigError(
            f"the environment's {role} space is {actual}, but the model's {role}s are {expected}"
        )
