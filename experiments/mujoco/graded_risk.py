"""Replanning at five risk levels, on a task whose reward's standard deviation grows with velocity.

One model is fitted to a neutral and an averse group, from their choices alone or with their
recorded rewards. A policy's objective is the sum, over an episode, of the true reward's risk
measure at each step. `--train_demonstrator=DIRECTORY` trains the averse demonstrator instead.
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from absl import app, flags
from scipy import stats

import distirl_jax as distirl
from distirl_jax.environments import make_env
from distirl_jax.envs.risky import compute_graded_std
from experiments import tables
from experiments.mujoco import options, simulator, tasks

RESULTS_NAME = "graded_risk"
ENV_ID, _BASE_ENV_ID = "GradedHalfCheetah-v0", "HalfCheetah-v5"
# CVaR levels, from risk neutral to the averse group's. The best velocity is 5 / premium, if the
# robot can reach it: no limit, 6.3, 3.9, 3.0 and 2.4.
LEVELS = (1.0, 0.5, 0.25, 0.125, 0.05)
COMPARED_LEVEL = 0.25
METHOD_HEADINGS = {
    "choices": "Replanned, from choices",
    "rewards": "Replanned, with recorded rewards",
    "true": "SAC on the true distribution",
    "averse": "Clone of the averse group",
    "neutral": "Clone of the neutral group",
}
# The noise has zero mean, so the base environment's demonstrator is the risk-neutral one.
_DEMONSTRATOR_IDS = {"averse": ENV_ID, "neutral": _BASE_ENV_ID}
_VELOCITY_COLUMN, _VELOCITY_BIN_WIDTH = 8, 0.5


def compute_premium(level: float) -> float:
    """Returns the mean minus the CVaR at `level`, of a standard normal distribution."""
    return stats.norm.pdf(stats.norm.ppf(level)) / level


class RiskAdjustedReward(gym.Wrapper):
    """Replaces HalfCheetah's reward with the CVaR at `level` of the graded task's."""

    def __init__(self, level: float) -> None:
        super().__init__(make_env(_BASE_ENV_ID))
        self._premium = compute_premium(level)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        adjusted = float(reward) - self._premium * compute_graded_std(info["x_velocity"])
        return observation, adjusted, terminated, truncated, info


def train_true_agent(level: float, **settings: Any) -> distirl.Model:
    """Trains SAC on the true reward distribution's CVaR at each step."""
    env = functools.partial(RiskAdjustedReward, level)
    return distirl.train_demonstrator(env, risk="neutral", **settings)


@functools.cache
def collect_groups(quick: bool) -> distirl.Demonstrations:
    """Records ten episodes of each packaged demonstrator, with their noisy rewards."""
    parts = {
        group: tasks.collect_demonstrations(
            ENV_ID, 1 if quick else 10, distirl.load_demonstrator(x)
        )
        for group, x in _DEMONSTRATOR_IDS.items()
    }
    names = "observations", "actions", "next_observations", "rewards"
    return distirl.Demonstrations.from_arrays(
        **{name: np.concatenate([getattr(x, name) for x in parts.values()]) for name in names},
        groups=np.repeat(list(parts), [len(x) for x in parts.values()]),
        episode_length=1000,
        action_space=parts["averse"].action_space,
    )


def compute_std_correlation(model: distirl.Model, demos: distirl.Demonstrations) -> float:
    """Computes Spearman's ρ between the true and learned standard deviation, over velocity bins."""
    stds = pd.Series(model.reward(demos.observations, demos.actions).std)
    bins = np.round(np.abs(demos.observations[:, _VELOCITY_COLUMN]) / _VELOCITY_BIN_WIDTH)
    means = stds.groupby(bins).mean()
    return stats.spearmanr(means.index, means).statistic


def evaluate_policies(model: distirl.Model, level: float, quick: bool) -> list[tables.Row]:
    """Returns each seed's mean velocity, and its objective at `level`."""
    rows = []
    for seed, member in zip(model.run_info["seeds"], model.members, strict=True):
        env = functools.partial(RiskAdjustedReward, level)
        episodes = tasks.run_policy(member, env, 1 if quick else 5)
        velocity = np.mean([np.array(x.observations)[:, _VELOCITY_COLUMN] for x in episodes])
        objective = tasks.compute_returns(episodes).mean()
        rows.append(
            {
                "seed": seed,
                "level": level,
                "velocity": velocity,
                "objective": objective,
                "spearman": np.nan,
            }
        )
    return rows


def measure_method(method: str, env_steps: int, seeds: range, quick: bool) -> list[tables.Row]:
    """Returns a row for each seed and, if `method` replans, for each level."""
    settings = {"env_steps": env_steps, "steps": env_steps // 2}
    if quick:
        settings = tasks.get_quick_settings("sac") | {"env_steps": 100}
    if method == "true":
        model = train_true_agent(COMPARED_LEVEL, seeds=len(seeds), **settings)
        return evaluate_policies(model, COMPARED_LEVEL, quick)
    demos = collect_groups(quick)
    if method in _DEMONSTRATOR_IDS:
        task = tasks.ImitationTask(ENV_ID, demos.select(demos.groups == method), np.nan)
        model = tasks.fit_models(task, [{"algorithm": "bc"}], seeds, quick)[0]
        return evaluate_policies(model, COMPARED_LEVEL, quick)

    fit_settings = {
        "risk": f"cvar:{LEVELS[-1]}",
        "group_risk": {"neutral": "neutral"},
        "use_rewards": method == "rewards",
    }
    task = tasks.ImitationTask(ENV_ID, demos, np.nan)
    model = tasks.fit_models(task, [fit_settings], seeds, quick)[0]
    correlations = [compute_std_correlation(member, demos) for member in model.members]
    replanned = model.replan([f"cvar:{x}" for x in LEVELS], demos=demos, env=ENV_ID, **settings)
    return [
        row | {"spearman": correlations[model.run_info["seeds"].index(row["seed"])]}
        for level, policies in zip(LEVELS, replanned, strict=True)
        for row in evaluate_policies(policies, level, quick)
    ]


def format_table(results: pd.DataFrame) -> str:
    """Formats each method's velocities, and its objective at `COMPARED_LEVEL`."""
    rows = []
    for method, selected in results.groupby("method", sort=False):
        compared = selected[selected["level"] == COMPARED_LEVEL]
        row = {"": METHOD_HEADINGS[method]}
        row[f"Objective at CVaR {COMPARED_LEVEL}"] = tables.format_mean_interval(
            compared["objective"], ".0f"
        )
        if compared["spearman"].notna().any():
            row["Spearman"] = tables.format_mean_interval(compared["spearman"], show_count=False)
        for level, velocities in selected.groupby("level", sort=False)["velocity"]:
            row[f"Velocity, {level:g}"] = tables.format_mean_interval(
                velocities, ".1f", show_count=False
            )
        rows.append(row)
    return tables.format_markdown_table(rows)


def main(_: list[str]) -> None:
    values, (output_path, seeds, quick) = flags.FLAGS, options.parse_options()
    if values.train_demonstrator:
        train_true_agent(LEVELS[-1], steps=40_000).save(values.train_demonstrator)
        return
    for method in values.methods:
        measure = functools.partial(measure_method, method, values.env_steps, seeds, quick)
        tables.load_or_measure(
            output_path, {"method": method, "env_steps": values.env_steps}, measure
        )
    print(format_table(pd.read_csv(output_path)))


if __name__ == "__main__":
    options.define_flags(RESULTS_NAME)
    flags.FLAGS.set_default("seeds", tables.MIN_SEED_COUNT)
    flags.DEFINE_multi_enum("methods", list(METHOD_HEADINGS), list(METHOD_HEADINGS), "Methods")
    flags.DEFINE_integer("env_steps", simulator.DEFAULT_ENV_STEPS, "Environment steps of each run")
    flags.DEFINE_string("train_demonstrator", None, "Directory for a new averse demonstrator")
    app.run(main)
