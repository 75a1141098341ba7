"""Measures and formats the tables whose cells are a task, some settings and an episode count.

All of these tables use one result file, so a cell that two of them show is measured once.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import pandas as pd
from absl import app, flags

from distirl_jax.hyperparameters import TRACED_SETTINGS
from experiments import tables
from experiments.mujoco import options, tasks

RESULTS_NAME = "mujoco"


class Cell(NamedTuple):
    """One entry of a table, which is a mean over seeds.

    Attributes:
      row: The row's heading.
      column: The column's heading.
      task_name: The id of a risk-sensitive environment, or the name of a recorded source.
      settings: Fields of `Config` and custom components.
      episode_count: The number of demonstrations to train on, or None for all.
    """

    row: str
    column: str
    task_name: str
    settings: dict[str, Any]
    episode_count: int | None = None

    @property
    def key(self) -> tables.Row:
        """The columns that identify the cell's rows in the result file."""
        assignments = " ".join(
            f"{name}={getattr(value, '__name__', value)}".replace(" ", "")
            for name, value in sorted(self.settings.items())
        )
        return {
            "task": self.task_name,
            "episodes": self.episode_count or 0,
            "settings": assignments or "-",
        }


def measure_cells(
    cells: Sequence[Cell], seeds: range, sources: Mapping[str, tasks.RecordedSource], quick: bool
) -> list[tables.Row]:
    """Fits cells of one task and episode count together, and returns a row for each seed."""
    task_name, episode_count = cells[0].task_name, cells[0].episode_count
    if task_name in sources:
        task = tasks.load_recorded_task(sources[task_name])
    else:
        task = tasks.load_risky_task(task_name, quick)
    episode_count = episode_count and min(episode_count, task.demos.num_episodes)
    all_settings = [cell.settings for cell in cells]
    models = tasks.fit_models(task, all_settings, seeds, quick, episodes=episode_count)
    return [
        cell.key | {"seed": seed} | tasks.evaluate_model(member, task, quick)
        for cell, model in zip(cells, models, strict=True)
        for seed, member in tasks.split_seeds(model).items()
    ]


def build_jobs(
    cells: Iterable[Cell], sources: Mapping[str, tasks.RecordedSource], run: options.Options
) -> list[tables.Job]:
    """Builds jobs for the seeds that the result file lacks. Cells of one program share a job."""
    groups = collections.defaultdict(dict)
    for cell in cells:
        seeds = run.get_missing_seeds(cell.key)
        static = {k: x for k, x in cell.settings.items() if k not in TRACED_SETTINGS - {"steps"}}
        if seeds:
            program = tuple(cell._replace(settings=static).key.values())
            groups[program, seeds][cell.key["settings"]] = cell
    return [
        functools.partial(measure_cells, list(group.values()), seeds, sources, run.quick)
        for (_, seeds), group in groups.items()
    ]


def build_rows(
    cells: Sequence[Cell],
    results: pd.DataFrame,
    metric: str = "normalized_return",
    format_spec: str = ".2f",
    published: Mapping[str, str] = MappingProxyType({}),
) -> list[tables.Row]:
    """Arranges each cell's mean and interval in rows, for `tables.format_markdown_table`.

    Args:
      cells: The table's cells.
      results: The contents of the result file.
      metric: The column of `results` to show.
      format_spec: The format of the numbers.
      published: The paper's values by row heading, for an additional column.

    Returns:
      For each row, its texts by column heading.
    """
    rows: dict[str, tables.Row] = {}
    empty_cells = dict.fromkeys((cell.column for cell in cells), "")
    for cell in cells:
        values = tables.select_rows(results, cell.key)[metric].dropna()
        row = rows.setdefault(cell.row, {"": cell.row} | empty_cells)
        row[cell.column] = tables.format_mean_interval(values, format_spec)
    for heading in rows.keys() & published:
        rows[heading]["Published"] = published[heading]
    return list(rows.values())


def run_table_script(build_cells: Callable[..., list[Cell]], *, recorded: bool = False) -> None:
    """Parses the command line, measures the cells that it selects, and prints the table.

    Args:
      build_cells: Returns the table's cells. If `recorded`, it takes the names of the tasks.
      recorded: Whether the demonstrations come from `--data`, not from the packaged demonstrators.
    """

    def main(_: list[str]) -> None:
        values, run = flags.FLAGS, options.parse_options()
        sources = options.parse_sources(values.data, values.ranked) if recorded else {}
        cells = build_cells(list(sources)) if recorded else build_cells()
        selected = [
            cell
            for cell in cells
            if (not values.rows or cell.row in values.rows)
            and (not values.columns or cell.column in values.columns)
        ]
        if not selected:
            raise app.UsageError(f"--rows={values.rows} --columns={values.columns} select no cell")
        if run.quick:
            selected = [selected[0], selected[-1]]
        tables.run_jobs(run.output_path, build_jobs(selected, sources, run), values.workers)
        print(tables.format_markdown_table(build_rows(cells, pd.read_csv(run.output_path))))

    options.define_flags(RESULTS_NAME)
    options.define_workers_flag()
    if recorded:
        options.define_source_flags()
    flags.DEFINE_list("rows", [], "Measure only the rows with these headings")
    flags.DEFINE_list("columns", [], "Measure only the columns with these headings")
    app.run(main)
