"""Trains a new SAC agent from scratch on the learned reward, and on two reference rewards.

The agent never sees the demonstrations or the fitted policy. It is risk neutral, and is evaluated
on the environment's true reward.
"""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from absl import app, flags

import distirl_jax as distirl
from distirl_jax.environments import make_env
from experiments import tables
from experiments.mujoco import options, tasks

RESULTS_NAME = "retraining"
REWARD_HEADINGS = {
    "learned": "Learned reward",
    "environment": "True reward (control)",
    "nearest": "Nearest-neighbour reward",
}
DEFAULT_STEPS = 60_000


class NearestNeighborReward(gym.Wrapper):
    """Replaces the reward by 5 exp(−d), which is positive and so never favours termination.

    Here d is the root mean square difference, in standard deviations of the demonstrated
    observations, between the new observation and the nearest demonstrated one.
    """

    def __init__(self, env: gym.Env, observations: np.ndarray) -> None:
        super().__init__(env)
        self._mean, self._scale = observations.mean(axis=0), observations.std(axis=0)
        self._points = ((observations - self._mean) / self._scale).astype(np.float32)
        self._squared_norms = np.sum(self._points**2, axis=1)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        point = ((observation - self._mean) / self._scale).astype(np.float32)
        squared_distance = np.min(self._squared_norms - self._points @ (2 * point)) + point @ point
        reward = 5 * np.exp(-np.sqrt(max(squared_distance, 0) / len(point)))
        return observation, float(reward), terminated, truncated, info


def build_env_factories(
    reward_name: str, task: tasks.ImitationTask, seeds: range, quick: bool
) -> list[Callable[[], gym.Env]]:
    """Returns, for each seed, a function that creates the environment with `reward_name`."""
    if reward_name == "learned":
        (model,) = tasks.fit_models(task, [{}], seeds, quick)
        return [
            lambda member=member: distirl.LearnedReward(make_env(task.env_id), member)
            for member in tasks.split_seeds(model).values()
        ]
    if reward_name == "nearest":
        observations = task.demos.observations
        return [lambda: NearestNeighborReward(make_env(task.env_id), observations)] * len(seeds)
    return [lambda: make_env(task.env_id)] * len(seeds)


def measure_agents(key: tables.Row, seeds: range, quick: bool) -> list[tables.Row]:
    """Trains and evaluates an agent for each seed, on a reward that is fitted with that seed."""
    task = tasks.load_risky_task(key["task"], quick)
    settings = tasks.get_quick_settings("sac") if quick else {"steps": key["steps"]}
    factories = build_env_factories(key["reward"], task, seeds, quick)
    agents = distirl.train_demonstrator(
        factories, seed=seeds[0], seeds=len(seeds), risk="neutral", **settings
    )
    return [key | row for row in tasks.evaluate_seeds(agents, task, quick)]


def format_table(results: pd.DataFrame) -> str:
    """Formats the normalized returns, with a row for each reward and number of updates."""
    rows = []
    for steps, (name, heading) in itertools.product(
        sorted(set(results["steps"])), REWARD_HEADINGS.items()
    ):
        selected = tables.select_rows(results, {"reward": name, "steps": steps})
        if selected.empty:
            continue
        row = {"": heading, "Updates": f"{steps:,}"}
        for env_id in sorted(set(results["task"])):
            values = selected.loc[selected["task"] == env_id, "normalized_return"]
            row[tasks.get_robot_name(env_id)] = tables.format_mean_interval(values)
        rows.append(row)
    return tables.format_markdown_table(rows)


def main(_: list[str]) -> None:
    values, run = flags.FLAGS, options.parse_options()
    env_ids = values.tasks[:1] if run.quick else values.tasks
    keys = [
        {"reward": reward_name, "task": env_id, "steps": values.steps}
        for reward_name, env_id in itertools.product(values.rewards, env_ids)
    ]
    tables.run_jobs(run.output_path, run.build_jobs(measure_agents, keys), values.workers)
    print(format_table(pd.read_csv(run.output_path)))


if __name__ == "__main__":
    options.define_flags(RESULTS_NAME)
    options.define_workers_flag()
    flags.DEFINE_multi_enum("rewards", list(REWARD_HEADINGS), list(REWARD_HEADINGS), "Rewards")
    flags.DEFINE_list("tasks", list(tasks.RISKY_ENV_IDS), "Ids of the environments")
    flags.DEFINE_integer("steps", DEFAULT_STEPS, "Number of updates of each agent")
    app.run(main)
