"""Result tables: CSV files that scripts append to and resume from, and their Markdown form."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags, logging
from scipy import stats

RESULTS_DIRECTORY = Path(__file__).parent / "results"
DEFAULT_SEED_COUNT, MIN_SEED_COUNT = 5, 3

type Row = dict[str, Any]
type Job = Callable[[], list[Row]]


def get_results_path(name: str) -> Path:
    """Returns the path of the committed result table called `name`."""
    return RESULTS_DIRECTORY / f"{name}.csv"


def read_results(name: str) -> pd.DataFrame:
    """Reads the committed result table called `name`."""
    return pd.read_csv(get_results_path(name))


def define_output_flag(name: str) -> None:
    """Defines `--out`, whose default is the committed result table called `name`."""
    flags.DEFINE_string("out", str(get_results_path(name)), "CSV file to append the results to")


def define_draws_flag(default_draw_count: int) -> None:
    """Defines `--draws`."""
    flags.DEFINE_integer("draws", default_draw_count, "Number of independently seeded datasets")


def select_rows(results: pd.DataFrame, key: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the rows of `results` that have the value in `key` in each of its columns."""
    return results[(results[list(key)] == pd.Series(key)).all(axis=1)]


def load_or_measure(
    path: str | Path, key: Row, measure: Callable[[], Row | list[Row]]
) -> pd.DataFrame:
    """Returns the rows for `key`, and measures and appends them if the file has none.

    Args:
      path: The CSV file, which need not exist.
      key: Column names and the values that identify the measurement.
      measure: Returns the remaining columns of one row, or of several.

    Returns:
      The rows, rounded to four decimals.
    """
    logging.set_verbosity(logging.ERROR)
    if not (stored_rows := read_stored_rows(path, key)).empty:
        return stored_rows
    measured = measure()
    measured_rows = [measured] if isinstance(measured, dict) else measured
    return append_rows(path, [key | row for row in measured_rows])


def read_stored_rows(path: str | Path, key: Row) -> pd.DataFrame:
    """Returns the rows for `key` in the CSV file `path`, which need not exist."""
    return select_rows(pd.read_csv(path), key) if Path(path).exists() else pd.DataFrame()


def append_rows(path: str | Path, rows: Sequence[Row]) -> pd.DataFrame:
    """Appends `rows` to the CSV file `path`, rounded to four decimals, and returns them."""
    frame = pd.DataFrame(rows).round(4)
    frame.to_csv(path, mode="a", header=not Path(path).exists(), index=False)
    return frame


def run_jobs(path: str | Path, jobs: Sequence[Job], worker_count: int) -> None:
    """Runs `jobs` in `worker_count` processes, and appends each one's rows as it finishes."""
    if worker_count == 1:
        for job in jobs:
            append_rows(path, job())
        return
    # JAX's threads do not survive a fork.
    with futures.ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        results = [pool.submit(job) for job in jobs]
        for result in futures.as_completed(results):
            if not result.exception():
                append_rows(path, result.result())
    for result in results:
        result.result()  # Raises a job's error only now, so that the others' rows are kept.


def run_variants(
    path: str | Path, measure: Callable[..., Row], variants: Mapping[str, Row], draw_count: int
) -> None:
    """Measures each variant on each draw, and prints the means and standard deviations.

    Args:
      path: The CSV file. Rows that it already has are not measured again.
      measure: Called as `measure(draw, **arguments)`. Returns one row.
      variants: Each variant's name and keyword arguments.
      draw_count: Number of draws, which are numbered from 0.
    """
    rows = [
        load_or_measure(
            path, {"variant": name, "draw": draw}, functools.partial(measure, draw, **arguments)
        )
        for name, arguments in variants.items()
        for draw in range(draw_count)
    ]
    by_variant = pd.concat(rows).drop(columns="draw").groupby("variant", sort=False)
    print(by_variant.agg(["mean", "std"]).round(4).to_string())


def run_variant_script(
    results_name: str,
    measure: Callable[..., Row],
    variants: Mapping[str, Row],
    *,
    default_draw_count: int,
) -> None:
    """Parses `--variants`, `--draws` and `--out`, and calls `run_variants` with them."""

    def main(_: list[str]) -> None:
        selected = {name: variants[name] for name in flags.FLAGS.variants}
        run_variants(flags.FLAGS.out, measure, selected, flags.FLAGS.draws)

    flags.DEFINE_list("variants", list(variants), "Variants to measure")
    define_draws_flag(default_draw_count)
    define_output_flag(results_name)
    app.run(main)


def format_mean_interval(
    values: Sequence[float], format_spec: str = ".2f", *, show_count: bool = True
) -> str:
    """Formats the mean of `values` ± the half-width of its 95% Student's t interval.

    Args:
      values: Independent measurements, shape [values].
      format_spec: The format of both numbers.
      show_count: Whether to append the count in parentheses, unless it is `DEFAULT_SEED_COUNT`.

    Returns:
      The text. One value has no interval, and no values give "not run".
    """
    value_count = len(values)
    if value_count == 0:
        return "not run"
    text = f"{np.mean(values):{format_spec}}"
    if value_count > 1:
        half_width = stats.t.ppf(0.975, value_count - 1) * stats.sem(values)
        text += f" ± {half_width:{format_spec}}"
    if show_count and value_count != DEFAULT_SEED_COUNT:
        text += f" ({value_count})"
    return text


def format_markdown_table(rows: Sequence[Row]) -> str:
    """Formats `rows` as a Markdown table with a column for each key, in order of appearance."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    body = [[row.get(heading, "") for heading in headings] for row in rows]
    return "\n".join(map(_format_markdown_row, [headings, ["---"] * len(headings), *body]))


def _format_markdown_row(cells: Iterable[Any]) -> str:
    # A line break would end the table, and a pipe would end the cell.
    escaped = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"
