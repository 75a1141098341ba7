"""Creates Gymnasium environments by id. Importing this module registers the risky tasks."""

import contextlib
import importlib.util
from collections.abc import Iterator

import gymnasium as gym

from distirl_jax.errors import ConfigError

# `envs.risky` defines them. Gymnasium imports it when one is created.
_RISKY_ENV_IDS = (
    *("RiskyHalfCheetah-v0", "RiskyHalfCheetahEasy-v0", "SkewedHalfCheetah-v0"),
    *("RiskyHopper-v0", "RiskyWalker2d-v0", "GradedHalfCheetah-v0"),
)

for _name in _RISKY_ENV_IDS:
    gym.register(
        _name, "distirl_jax.envs.risky:make_risky", max_episode_steps=1000, kwargs={"name": _name}
    )


def make_env(env_id: str) -> gym.Env:
    """Creates the Gymnasium environment `env_id`, or raises `ConfigError`."""
    try:
        with _suppress_mujoco_warnings(env_id):
            return gym.make(env_id)
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"{env_id} requires a package that is not installed: {error}") from None
    except (gym.error.Error, ImportError) as error:
        raise ConfigError(f"cannot make the environment {env_id}: {error}") from None


@contextlib.contextmanager
def _suppress_mujoco_warnings(env_id: str) -> Iterator[None]:
    """MuJoCo's warnings about Gymnasium's model files would go to stdout and to a log file."""
    entry_point = getattr(gym.registry.get(env_id), "entry_point", None)
    uses_mujoco = env_id in _RISKY_ENV_IDS or "mujoco" in str(entry_point)
    if not uses_mujoco or not importlib.util.find_spec("mujoco"):
        yield
        return
    import mujoco

    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
