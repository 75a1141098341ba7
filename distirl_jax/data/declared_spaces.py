"""Applies the options `discrete`, `continuous`, `action_bounds` and `spaces_from`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distirl_jax.data import spaces
from distirl_jax.data.arrays import Column, get_arrays_by_key, is_whole, map_column
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoder_fitting import MAX_JOINT_LABELS
from distirl_jax.data.options import ReaderOptions
from distirl_jax.data.readers.messages import prefix_errors
from distirl_jax.errors import ConfigError, DataError

_SPACE_FIELDS = {"state": "observation_space", "action": "action_space"}


def apply_space_options(demos: Demonstrations, options: ReaderOptions) -> Demonstrations:
    """Gives the states and actions their stated types and spaces, and infers the unstated ones.

    Args:
      demos: What a reader returned, with labels not yet inferred.
      options: The reader options.

    Returns:
      Demonstrations whose dtypes and spaces say whether each role is discrete or continuous.
    """
    if options.spaces_from is not None:
        for role, space in _load_env_spaces(options.spaces_from).items():
            with prefix_errors("--spaces_from"):
                demos = declare_space(demos, role, space, options.spaces_from)
    for role in options.continuous or ():
        demos = _make_continuous(demos, role)
    for role in options.discrete or ():
        demos = _make_discrete(demos, role)
    if options.action_bounds is not None:
        return _bound_actions(demos, options.action_bounds)
    if demos.action_space is None and "action" not in (options.continuous or ()):
        return dataclasses.replace(demos, actions=spaces.infer_action_labels(demos.actions))
    return demos


def _get_column(demos: Demonstrations, role: str) -> Column:
    return demos.observations if role == "state" else demos.actions


def _convert_role(
    demos: Demonstrations, role: str, convert: Callable[[np.ndarray], np.ndarray], space: Any
) -> Demonstrations:
    names = ("observations", "next_observations") if role == "state" else ("actions",)
    fields: dict[str, Any] = {name: map_column(convert, getattr(demos, name)) for name in names}
    return dataclasses.replace(demos, **fields | {_SPACE_FIELDS[role]: space})


def _as_floats(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "U":
        raise DataError(f"text labels such as {array.flat[0].item()!r} cannot be continuous")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _as_labels(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    if not is_whole(array):
        index = tuple(np.argwhere(array != np.round(array))[:1].ravel()) or (0,) * array.ndim
        raise DataError(f"row {index[0]} has {array[index]}, but a label must be a whole number")
    return spaces.convert_to_labels(array)


def _make_continuous(demos: Demonstrations, role: str) -> Demonstrations:
    space = getattr(demos, _SPACE_FIELDS[role])
    return _convert_role(demos, role, _as_floats, None if spaces.get_label_ranges(space) else space)


def _make_discrete(demos: Demonstrations, role: str) -> Demonstrations:
    if isinstance(_get_column(demos, role), dict):
        raise DataError("--discrete=state does not apply to Dict observations")
    space = getattr(demos, _SPACE_FIELDS[role])
    try:
        demos = _convert_role(
            demos, role, _as_labels, space if spaces.get_label_ranges(space) else None
        )
    except DataError as error:
        raise DataError(f"--discrete={role}: {error}") from None
    states, next_states = np.asarray(demos.observations), np.asarray(demos.next_observations)
    if role == "action" or states.size == len(states):
        return demos
    from gymnasium.spaces import MultiDiscrete

    # Without a space, an integer matrix would be read as vectors.
    low = np.minimum(states.min(axis=0), next_states.min(axis=0)).astype(int)
    sizes = np.maximum(states.max(axis=0), next_states.max(axis=0)) - low + 1
    if (label_count := math.prod(sizes.ravel().tolist())) > MAX_JOINT_LABELS:
        raise DataError(
            f"--discrete=state: the columns' ranges give {label_count:,} joint labels, over the "
            f"limit of {MAX_JOINT_LABELS:,}"
        )
    return dataclasses.replace(demos, observation_space=MultiDiscrete(sizes, start=low))


def _load_env_spaces(env_id: str) -> dict[str, Any]:
    from distirl_jax.environments import make_env

    env = make_env(env_id)
    env.close()
    return {"state": env.observation_space, "action": env.action_space}


def declare_space(demos: Demonstrations, role: str, space: Any, env_id: str) -> Demonstrations:
    """Converts the "state" or "action" columns to `space`, which is that of `env_id`."""
    leaves, ranges = spaces.flatten_space(space), spaces.get_label_ranges(space)
    for key, array in get_arrays_by_key(_get_column(demos, role)).items():
        matches = key in leaves and array.dtype.kind != "U"
        if matches and ranges:
            matches = array[0].size == len(ranges) and is_whole(array)
        elif matches:
            matches = array[0].size == math.prod(leaves[key].shape or ())
        if not matches:
            raise DataError(
                f"the {role} space of {env_id} is {' '.join(str(space).split())}, "
                f"but the data has {f'{key} {array.dtype}'.strip()} of shape {array.shape[1:]}"
            )
    if ranges:
        return _convert_role(demos, role, _as_labels, space)
    if "" in leaves:  # A table gives a one-dimensional Box the shape ().
        return _convert_role(demos, role, lambda x: _as_floats(x).reshape(-1, *space.shape), space)
    return dataclasses.replace(demos, **{_SPACE_FIELDS[role]: space})


def _bound_actions(demos: Demonstrations, bounds: Sequence[str]) -> Demonstrations:
    from gymnasium.spaces import Box

    if demos.actions.dtype.kind != "f":
        raise DataError(
            "--action_bounds does not apply: the actions are labels, unless --continuous=action"
        )
    shape = demos.actions.shape[1:]
    try:
        values = np.array([float(text) for bound in bounds for text in bound.split(":")])
        pairs = np.broadcast_to(values.reshape(-1, 2), (math.prod(shape), 2))
        space = Box(pairs[:, 0].reshape(shape), pairs[:, 1].reshape(shape), shape, np.float64)
    except ValueError:
        raise ConfigError(
            f"--action_bounds is LOW,HIGH, or LOW:HIGH for each of the {math.prod(shape)} action "
            f"column(s), not {','.join(bounds)}"
        ) from None
    return dataclasses.replace(demos, action_space=space)
