"""Compare runs in one table and plot, by likelihood or by return."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, source
from distirl_jax.cli.results import Result
from distirl_jax.errors import ConfigError
from distirl_jax.storage.paths import create_numbered_directory, require_empty_directory
from distirl_jax.storage.tables import write_table

if TYPE_CHECKING:
    import pandas as pd

# The first of these columns that a table has ranks the runs. The sign makes higher values better.
_RANKINGS = {
    "iqm": (1, "Highest return (interquartile mean)"),
    "log_likelihood": (1, "Highest held-out log-likelihood per step"),
    "gain": (1, "Highest gain in held-out log-likelihood over its baseline"),
    "aic": (-1, "Lowest AIC"),
}
_COLUMN_LEGENDS = {
    "action_error": "the fraction of wrong labels, or the mean squared error of scaled actions",
    "log_likelihood": "per held-out step",
    "gain": "log_likelihood minus the baseline's; gain_low to gain_high is its 95% interval",
    "fit_steps": "the training steps of the held-out fit and of its baseline",
    "untried_steps": 'included steps whose action impossible="untried" rules out',
    "impossible_steps": "excluded steps whose action is masked",
    "unknown_steps": "excluded steps with an unknown label",
    "total_log_likelihood": "of all choices in the training data",
    "mean": "the mean return",
    "iqm": "the interquartile mean of the returns; iqm_low to iqm_high is its 95% interval",
    "improvement": "the probability that a seed's mean return exceeds one of the first run's",
}


def define_flags(values: FlagValues) -> None:
    help_text = "The directory of a run or a sweep; the first is the reference (required)"
    flags.define_repeatable_flag(values, "runs", help_text)
    flags.define_flag(values, "out", str, "A new directory for the table and the plot")
    flags.define_rollout_flags(values)
    source.define_flags(values, required=False)


def run(values: FlagValues) -> Result:
    import pandas as pd

    from distirl_jax.reports.page import save_figure
    from distirl_jax.storage.models import list_model_directories

    out = values.out and require_empty_directory(values.out)
    options = flags.parse_rollout_flags(values)
    directories = [
        directory for name in _parse_runs(values.runs) for directory in list_model_directories(name)
    ]
    if len({os.path.realpath(x) for x in directories}) < len(directories):
        raise ConfigError("--runs names the same run twice")
    models = {directory: distirl.load(directory) for directory in directories}
    demos = source.load_data(values) if values.data else None
    table = distirl.compare(models, env=values.env, data=demos, **options)
    tests = pd.DataFrame(table.attrs["likelihood_ratio_tests"])
    lines = _format_table(table)
    if len(tests):
        lines.append("\nLikelihood-ratio tests of nested features:")
        lines.append(tests.to_string(index=False, float_format=_format_number))

    out = out or create_numbered_directory("distirl-compare")
    figure = distirl.plot_comparison(table)
    write_table(table, out / "compare.csv")
    if len(tests):
        write_table(tests, out / "likelihood_ratio_tests.csv")
    for extension in ("png", "pdf"):
        save_figure(figure, out / f"compare.{extension}")
    data = {"runs": table, "likelihood_ratio_tests": tests, "out": out}
    return Result("\n".join([*lines, f"Saved to {out}"]), data)


def _format_table(table: pd.DataFrame) -> list[str]:
    """Returns the best run, the table, and the meaning of its columns."""
    comparable = table.drop(columns="log_likelihood") if "fit_steps" in table else table
    column = next(name for name in _RANKINGS if name in comparable)
    sign, title = _RANKINGS[column]
    best = table.loc[(sign * table[column]).idxmax()]
    return [
        f"{title}: {best['run']}, with {_format_number(best[column])}.\n",
        table.to_string(index=False, na_rep="", float_format=_format_number) + "\n",
        *(f"{name}: {_COLUMN_LEGENDS[name]}." for name in table if name in _COLUMN_LEGENDS),
    ]


def _format_number(value: float) -> str:
    """Keeps one decimal of a large total, such as an AIC, whose differences matter."""
    return f"{value:.1f}" if abs(value) >= 1000 else f"{value:.4g}"


def _parse_runs(runs: list[str]) -> list[str]:
    """Also accepts `--runs=A,B`, unless that is one directory, as a sweep's runs may be named."""
    if len(runs) == 1 and not Path(runs[0]).expanduser().is_dir():
        return [name.strip() for name in runs[0].split(",")]
    return runs
