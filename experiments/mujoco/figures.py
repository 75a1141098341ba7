"""Figures 5 and 6: each policy's return distribution and the demonstrator's, over 200 episodes."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app
from matplotlib.figure import Figure
from scipy import stats

import distirl_jax as distirl
from distirl_jax.envs.rollouts import Episode
from experiments import tables
from experiments.mujoco import options, tasks
from experiments.mujoco.methods import PRESETS, select_baselines

ENV_ID = tasks.RISKY_ENV_IDS[0]
DEMONSTRATOR = "Demonstrator"
METHODS = PRESETS | select_baselines("BIRL")


def compute_learned_return(model: distirl.Model, episode: Episode) -> float:
    """Sums the learned mean reward over `episode`. Returns NaN if the model has no reward."""
    if "reward" not in model.learned:
        return np.nan
    return model.reward(np.array(episode.observations[:-1]), np.array(episode.actions)).mean.sum()


def measure_returns(policy_name: str, quick: bool) -> list[tables.Row]:
    """Returns a row for each sampled episode, with its true return and its learned return."""
    if policy_name == DEMONSTRATOR:
        model = distirl.load_demonstrator(ENV_ID)
    else:
        task = tasks.load_risky_task(ENV_ID, quick)
        (model,) = tasks.fit_models(task, [METHODS[policy_name]], range(1), quick)
    return [
        {
            "true_return": sum(episode.rewards),
            "learned_return": compute_learned_return(model, episode),
        }
        for episode in tasks.run_policy(model, ENV_ID, 3 if quick else 200, sample=True)
    ]


def format_table(results: pd.DataFrame) -> str:
    """Formats the statistics of each policy's returns."""
    demonstrator_returns = tables.select_rows(results, {"policy": DEMONSTRATOR})["true_return"]
    rows = []
    for policy_name, episodes in results.groupby("policy", sort=False):
        returns = episodes["true_return"]
        correlation = returns.corr(episodes["learned_return"])
        rows.append(
            {
                "Policy": policy_name,
                "Mean": f"{returns.mean():.0f}",
                "Standard deviation": f"{returns.std():.0f}",
                "Skewness": f"{stats.skew(returns):.1f}",
                "Wasserstein-1": f"{stats.wasserstein_distance(returns, demonstrator_returns):.0f}",
                "r, learned and true return": "" if np.isnan(correlation) else f"{correlation:.2f}",
            }
        )
    return tables.format_markdown_table(rows)


def save_figure(results: pd.DataFrame, path: Path) -> None:
    """Plots the returns' empirical CDFs, and their quantiles against the demonstrator's."""
    levels = np.linspace(0.02, 0.98, 49)
    returns_by_policy = results.groupby("policy", sort=False)["true_return"]
    demonstrator_quantiles = returns_by_policy.get_group(DEMONSTRATOR).quantile(levels)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    cdf_axes, quantile_axes = figure.subplots(1, 2)
    for policy_name, returns in returns_by_policy:
        cdf_axes.ecdf(returns, label=policy_name)
        quantile_axes.plot(demonstrator_quantiles, returns.quantile(levels), ".-")
    cdf_axes.set(xlabel="Return", ylabel="Cumulative probability", title="Figure 5")
    cdf_axes.legend(frameon=False)
    quantile_axes.set(
        xlabel="Demonstrator's quantile", ylabel="Policy's quantile", title="Figure 6"
    )
    low, high = demonstrator_quantiles.min(), demonstrator_quantiles.max()
    quantile_axes.set_ylim(low - (high - low), high + (high - low) / 4)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main(_: list[str]) -> None:
    output_path, _, quick = options.parse_options()
    for policy_name in [DEMONSTRATOR, *(["Default"] if quick else METHODS)]:
        measure = functools.partial(measure_returns, policy_name, quick)
        tables.load_or_measure(output_path, {"policy": policy_name}, measure)
    results = pd.read_csv(output_path)
    save_figure(results, output_path.with_suffix(".png"))
    print(format_table(results))


if __name__ == "__main__":
    options.define_flags("returns")
    app.run(main)
