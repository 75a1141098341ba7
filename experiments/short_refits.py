"""Compares the held-out diagnostic's short fits with fits of full length, on the same fold."""

from pathlib import Path

import pandas as pd
from absl import app, flags

import distirl_jax as distirl
from distirl_jax.evaluation import calibration, refits
from distirl_jax.inference.summary import format_likelihood_gain
from distirl_jax.training.problems import build_problems
from experiments import tables


def measure_lengths(source: str, seed: int) -> list[tables.Row]:
    """Returns the diagnostic as `fit` computes it, and with all steps if that one is shorter."""
    (problem,) = build_problems(distirl.load_demonstrations(source), [distirl.Config()])
    fits = refits.Refits(problem, seed)
    results = [fits.evaluate_first_fold()]
    if "fit_steps" in results[0]:
        full_problem = problem.select_episodes(~fits.folds[0])
        models = [fits.fit_model("", x) for x in (full_problem, refits.to_bc_problem(full_problem))]
        test_demos = problem.demos.select(fits.folds[0])
        results.append(calibration.compute_calibrated_metrics(*models, test_demos))
    return [
        {
            "steps": metrics.get("fit_steps", problem.config.steps),
            "log_likelihood": metrics["log_likelihood"],
            "action_error": metrics["action_error"],
            **metrics["calibration"],
            "verdict": format_likelihood_gain(metrics),
        }
        for metrics in results
    ]


def format_table(results: pd.DataFrame) -> str:
    """Formats one row for each data set, seed and length."""
    return tables.format_markdown_table(
        [
            {
                "Data": f"`{row.data}`",
                "Seed": row.seed,
                "Steps": f"{row.steps:,}",
                "Log-likelihood": f"{row.log_likelihood:.2f}",
                "Action error": f"{row.action_error:.3g}",
                "Temperature scale": f"{row.temperature_scale:.2f}",
                "Verdict": row.verdict,
            }
            for row in results.itertuples()
        ]
    )


def main(_: list[str]) -> None:
    seed, out = flags.FLAGS.seed, flags.FLAGS.out
    for source in flags.FLAGS.data:
        key = {"data": Path(source).name, "seed": seed}
        tables.load_or_measure(out, key, lambda source=source: measure_lengths(source, seed))
    print(format_table(pd.read_csv(out)))


if __name__ == "__main__":
    flags.DEFINE_list("data", None, "Sources of demonstrations", required=True)
    flags.DEFINE_integer("seed", 0, "Seed of the fold and of the fits")
    tables.define_output_flag("short_refits")
    app.run(main)
