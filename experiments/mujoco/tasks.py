"""Tasks (an environment and demonstrations), and how to fit and evaluate a model on one."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import distirl_jax as distirl
from distirl_jax.envs.rollouts import Episode, open_environments, run_episodes
from distirl_jax.pipeline import fit_configs, split_arguments
from experiments import tables

RISKY_ENV_IDS = "RiskyHalfCheetah-v0", "RiskyHopper-v0", "RiskyWalker2d-v0"
# The overrides of `--quick`.
QUICK_SETTINGS = {
    "steps": 2,
    "batch_size": 16,
    "policy_layers": (8,),
    "critic_layers": (8,),
    "reward_layers": (8,),
}
# As in `distirl.evaluate`, so that both start from the same states.
_FIRST_RESET_SEED = 1000
_MAX_PARALLEL_ENVS = 20


class ImitationTask(NamedTuple):
    """An imitation problem.

    Attributes:
      env_id: The Gymnasium environment that evaluates the policy.
      demos: The training data.
      demonstrator_return: The denominator of the normalized return.
      ranking_demos: Episodes with true rewards that evaluate the learned reward. Never trained on.
    """

    env_id: str
    demos: distirl.Demonstrations
    demonstrator_return: float
    ranking_demos: distirl.Demonstrations | None = None


class RecordedSource(NamedTuple):
    """The files or Minari ids of a task whose demonstrations have recorded rewards."""

    source: str
    env_id: str
    ranking_source: str | None = None


def get_robot_name(env_id: str) -> str:
    """Returns "Hopper" for "RiskyHopper-v0" or "Hopper-v5"."""
    return env_id.removeprefix("Risky").split("-")[0]


def collect_demonstrations(
    env_id: str, episode_count: int, model: distirl.Model | None = None
) -> distirl.Demonstrations:
    """Records episodes of `model`, or of the packaged demonstrator, with sampled actions."""
    with tempfile.TemporaryDirectory() as directory, jax.default_device("cpu"):
        return distirl.collect(env_id, Path(directory, "demos"), model, episodes=episode_count)


@functools.cache
def load_risky_task(env_id: str, quick: bool = False) -> ImitationTask:
    """Collects ten demonstrations, and reads the return that `demonstrators.py` measured."""
    demos = collect_demonstrations(env_id, 1 if quick else 10)
    demonstrators = tables.read_results("demonstrators").set_index("task")
    return ImitationTask(env_id, demos, demonstrators.at[env_id, "sampled_return"])


@functools.cache
def load_recorded_task(recorded: RecordedSource) -> ImitationTask:
    """Loads a task whose demonstrator's return is the mean return of its demonstrations."""
    demos = distirl.load_demonstrations(recorded.source)
    ranking_demos = None
    if recorded.ranking_source:
        ranking_demos = distirl.load_demonstrations(recorded.ranking_source)
    return ImitationTask(
        recorded.env_id, demos, demos.episode_sums(demos.rewards).mean(), ranking_demos
    )


def split_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits `settings` into fields of `Config`, and the callable custom components of `fit`."""
    components = {name: value for name, value in settings.items() if callable(value)}
    return {name: settings[name] for name in settings if name not in components}, components


def get_quick_settings(algorithm: str) -> dict[str, Any]:
    """Returns those of `QUICK_SETTINGS` that `algorithm` reads. It rejects the others."""
    used_settings = distirl.Config(algorithm=algorithm).used_settings
    return {name: value for name, value in QUICK_SETTINGS.items() if name in used_settings}


def fit_models(
    task: ImitationTask,
    all_settings: Sequence[dict[str, Any]],
    seeds: range,
    quick: bool,
    **fit_options: Any,
) -> list[distirl.Model]:
    """Fits several settings and seeds together, without the held-out diagnostic.

    Args:
      task: Supplies the demonstrations.
      all_settings: For each model, fields of `Config` and the custom components, which all share.
      seeds: The training seeds.
      quick: Whether to apply `QUICK_SETTINGS`.
      **fit_options: Further arguments of `distirl.fit`.

    Returns:
      The final models, in the order of `all_settings`.
    """
    configs = {}
    for index, (settings, _) in enumerate(map(split_settings, all_settings)):
        if quick:
            settings |= get_quick_settings(distirl.Config(**settings).algorithm)
        configs[str(index)] = distirl.Config(held_out=0, **settings)
    _, components = split_settings(all_settings[0])
    arguments = split_arguments({"seed": seeds[0], "seeds": len(seeds)} | components | fit_options)
    with fit_configs(task.demos, configs, *arguments) as (models, _):
        return models


def split_seeds(model: distirl.Model) -> dict[int, distirl.Model]:
    """Returns each seed's own model, on the CPU, where one simulator step's query is cheapest."""
    agents = jax.device_put(model.agents, jax.devices("cpu")[0])
    members = dataclasses.replace(model, agents=agents).members
    return dict(zip(model.run_info["seeds"], members, strict=True))


def evaluate_model(model: distirl.Model, task: ImitationTask, quick: bool = False) -> tables.Row:
    """Evaluates the deterministic policy on 20 episodes, and the reward on `task.ranking_demos`.

    Args:
      model: A model with one seed.
      task: Supplies the environment and the demonstrator's return.
      quick: Whether to run only one episode.

    Returns:
      The mean return, the normalized return, the returns' CVaR at 0.1, the fraction of unsafe steps
      and `compute_return_correlation`. A metric that does not apply is NaN.
    """
    result = distirl.evaluate(model, task.env_id, episodes=1 if quick else 20)
    correlation = np.nan
    if task.ranking_demos is not None and "reward" in model.learned:
        correlation = compute_return_correlation(model, task.ranking_demos)
    return {
        "return": result.mean,
        "normalized_return": result.mean / task.demonstrator_return,
        "cvar": result.cvar(0.1),
        "unsafe": np.nan if result.unsafe_fractions is None else result.unsafe_fractions[0],
        "correlation": correlation,
    }


def evaluate_seeds(model: distirl.Model, task: ImitationTask, quick: bool) -> list[tables.Row]:
    """Returns a row for each seed of `model`, with its return and its fraction of unsafe steps."""
    rows = []
    for seed, member in split_seeds(model).items():
        metrics = evaluate_model(member, task, quick)
        rows.append(
            {"seed": seed} | {x: metrics[x] for x in ("return", "normalized_return", "unsafe")}
        )
    return rows


def compute_return_correlation(model: distirl.Model, demos: distirl.Demonstrations) -> float:
    """Computes Pearson's r, over episodes, between the summed mean reward and the true return."""
    learned_returns = demos.episode_sums(model.reward(demos.observations, demos.actions).mean)
    return np.corrcoef(learned_returns, demos.episode_sums(demos.rewards))[0, 1]


def run_policy(
    model: distirl.Model, env_id: str, episode_count: int, *, sample: bool = False
) -> list[Episode]:
    """Runs episodes with sampled or deterministic actions, from `distirl.evaluate`'s seeds."""
    policy = functools.partial(model.act, key=np.random.default_rng(0) if sample else None)
    episodes: list[Episode] = []
    with open_environments(env_id, min(episode_count, _MAX_PARALLEL_ENVS)) as envs:
        for start in range(0, episode_count, len(envs)):
            active_envs = envs[: episode_count - start]
            episodes += run_episodes(policy, active_envs, _FIRST_RESET_SEED + start)
    return episodes


def compute_returns(episodes: list[Episode]) -> np.ndarray:
    """Computes each episode's undiscounted return, shape [episodes]."""
    return np.array([sum(episode.rewards) for episode in episodes])
