"""MuJoCo tasks with a noisy reward on unsafe steps (§6.3, after Urpí et al. 2021)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

type RewardNoise = Callable[[np.random.Generator], float]


def make_penalty_noise(penalty: float) -> RewardNoise:
    """Returns a sampler of −`penalty` with probability 0.1, and 0 otherwise."""
    return lambda rng: -penalty if rng.random() < 0.1 else 0.0


def make_skewed_noise(std: float, shape: float) -> RewardNoise:
    """Returns a sampler of Azzalini's skew-normal, with mean 0 and standard deviation `std`."""
    delta = shape / np.hypot(1, shape)
    mean = delta * np.sqrt(2 / np.pi)

    def sample_noise(rng: np.random.Generator) -> float:
        folded, symmetric = rng.standard_normal(2)
        noise = delta * abs(folded) + np.sqrt(1 - delta**2) * symmetric
        return std * (noise - mean) / np.sqrt(1 - mean**2)

    return sample_noise


def _get_velocity(observation: np.ndarray, info: dict[str, Any]) -> float:
    return info["x_velocity"]


def _get_pitch(observation: np.ndarray, info: dict[str, Any]) -> float:
    return abs(observation[1])


def compute_graded_std(velocity: Any) -> Any:
    """Returns the standard deviation of `GradedHalfCheetah-v0`'s reward: 0.1 · velocity²."""
    return 0.1 * velocity**2


class RiskSpec(NamedTuple):
    """A step of the environment `base` is unsafe if `get_measurement` exceeds `threshold`.

    Unsafe steps get the noise or, with `get_noise_scale` of the measurement, every step does.
    """

    base: str
    get_measurement: Callable[[np.ndarray, dict[str, Any]], float]
    threshold: float
    sample_noise: RewardNoise
    get_noise_scale: Callable[[float], float] | None = None


RISK_SPECS = {
    "RiskyHalfCheetah-v0": RiskSpec("HalfCheetah-v5", _get_velocity, 4.0, make_penalty_noise(70)),
    "RiskyHalfCheetahEasy-v0": RiskSpec(
        "HalfCheetah-v5", _get_velocity, 10.0, make_penalty_noise(70)
    ),
    "RiskyHopper-v0": RiskSpec("Hopper-v5", _get_pitch, 0.1, make_penalty_noise(50)),
    "RiskyWalker2d-v0": RiskSpec("Walker2d-v5", _get_pitch, 0.5, make_penalty_noise(30)),
    "SkewedHalfCheetah-v0": RiskSpec(
        "HalfCheetah-v5", _get_velocity, 3.0, make_skewed_noise(20, 4)
    ),
    "GradedHalfCheetah-v0": RiskSpec(
        "HalfCheetah-v5", _get_velocity, 4.0, np.random.Generator.normal, compute_graded_std
    ),
}


# Minari datasets store the names of this class and of `make_risky` in their environment's spec.
class Risky(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds noise to the reward, and `unsafe` to each step's info."""

    def __init__(self, env: gym.Env, name: str) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, name=name)
        gym.Wrapper.__init__(self, env)
        self.risk_spec = RISK_SPECS[name]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        spec = self.risk_spec
        measurement = spec.get_measurement(observation, info)
        unsafe = bool(measurement > spec.threshold)
        scale = spec.get_noise_scale(measurement) if spec.get_noise_scale else float(unsafe)
        noise = float(scale * spec.sample_noise(self.np_random)) if scale else 0.0
        return observation, float(reward) + noise, terminated, truncated, info | {"unsafe": unsafe}


def make_risky(name: str, **options: Any) -> gym.Env:
    """Creates the task `name` of `RISK_SPECS`, passing `options` to its base environment."""
    return Risky(gym.make(RISK_SPECS[name].base, **options).unwrapped, name)
