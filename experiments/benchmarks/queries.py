"""Times a model's queries."""

import timeit
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import distirl_jax as distirl
from experiments import tables
from experiments.benchmarks.step import sample_demonstrations

_ENV_COUNT = 64
_EPISODE_COUNT = 20
_EPISODE_LENGTH = 200


class ConstantEnv(gym.Env):
    """Always returns the first observation of `demos`, so that timings exclude any simulation."""

    def __init__(self, demos: distirl.Demonstrations) -> None:
        self.observation, self.step_count = demos.observations[0], 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.observation.shape)
        if demos.actions.ndim == 1:
            self.action_space = gym.spaces.Discrete(demos.actions.max() + 1)
        else:
            self.action_space = gym.spaces.Box(-1, 1, demos.actions.shape[1:])

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        return self.observation, 0.0, False, self.step_count == _EPISODE_LENGTH, {}


class ConstantVectorEnv(gym.vector.VectorEnv):
    """`env_count` copies of `ConstantEnv`, whose episodes never end."""

    def __init__(self, demos: distirl.Demonstrations, env_count: int) -> None:
        single_env, self.num_envs = ConstantEnv(demos), env_count
        self.single_observation_space = single_env.observation_space
        self.single_action_space = single_env.action_space
        self.observations, self.zeros = demos.observations[:env_count], np.zeros(env_count, bool)

    def reset(self, *, seed=None, options=None):
        return self.observations, {}

    def step(self, actions):
        return self.observations, self.zeros, self.zeros, self.zeros, {}


def time_call(function: Callable[[], Any], repeat_count: int) -> float:
    """Returns the median seconds of `repeat_count` calls, after one warm-up call."""
    function()
    return float(np.median(timeit.repeat(function, number=1, repeat=repeat_count)))


def time_wrapper(env: Any, model: distirl.Model, actions: Any) -> float:
    """Returns the seconds that `LearnedReward` adds to a step of `env`."""
    wrapped = distirl.LearnedReward(env, model)
    wrapped.reset(seed=0)
    wrapped_seconds = time_call(lambda: wrapped.step(actions), 1000)
    return wrapped_seconds - time_call(lambda: env.step(actions), 1000)


def measure_queries(inputs: str, actions: str, seed_count: int, **settings: Any) -> tables.Row:
    """Measures the latency of single queries and steps, and the throughput of whole datasets."""
    demos = sample_demonstrations(inputs, actions)
    model = distirl.fit(demos, distirl.Config(steps=1, held_out=0, **settings), seeds=seed_count)
    observation, action = demos.observations[0], demos.actions[0]
    policy_count = 1 if seed_count == 1 else seed_count + 1  # Each seed, and the pooled policy.
    evaluation_seconds = time_call(
        lambda: distirl.evaluate(model, lambda: ConstantEnv(demos), episodes=_EPISODE_COUNT), 1
    )
    vector_env = ConstantVectorEnv(demos, _ENV_COUNT)
    vector_seconds = time_wrapper(vector_env, model, demos.actions[:_ENV_COUNT])
    return {
        "inputs": inputs,
        "actions": actions,
        "seeds": seed_count,
        "act_us": 1e6 * time_call(lambda: model.act(observation), 1000),
        "reward_us": 1e6 * time_call(lambda: model.reward(observation, action), 300),
        "wrapper_us": 1e6 * time_wrapper(ConstantEnv(demos), model, action),
        "vector_wrapper_us": 1e6 * vector_seconds / _ENV_COUNT,
        "score_rate": len(demos) / time_call(lambda: distirl.score(model, demos), 7),
        "evaluate_rate": policy_count * _EPISODE_COUNT * _EPISODE_LENGTH / evaluation_seconds,
    }
