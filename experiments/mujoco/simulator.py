"""Imitation from one demonstration and a simulator, beside cloning and mean matching.

Every method is given the first episode of a task's demonstrations, and never the task's reward.
"""

import functools
import itertools

import pandas as pd
from absl import app, flags

from experiments import tables
from experiments.mujoco import options, tasks

RESULTS_NAME = "simulator"
METHOD_HEADINGS = {"distirl": "DistIRL", "mean": "Mean matching", "bc": "Cloning, offline"}
_METHOD_SETTINGS = {"distirl": {}, "mean": {"reward_objective": "mean"}, "bc": {"algorithm": "bc"}}
DEFAULT_ENV_STEPS = 50_000


def measure_method(
    method: str, task: tasks.ImitationTask, env_steps: int, seeds: range, quick: bool
) -> list[tables.Row]:
    """Trains all seeds in one program, and evaluates each seed's final policy."""
    fit_options = {"episodes": 1}
    if env_steps:
        fit_options |= {"env": task.env_id, "env_steps": 20 if quick else env_steps}
    settings = _METHOD_SETTINGS[method].copy()
    model = tasks.fit_models(task, [settings], seeds, quick, **fit_options)[0]
    return tasks.evaluate_seeds(model, task, quick)


def format_table(results: pd.DataFrame) -> str:
    """Formats the normalized returns, with a row for each task."""
    rows = []
    for task_name, task_results in results.groupby("task", sort=False):
        row = {"Task": f"`{task_name}`"}
        for (method, env_steps), selected in task_results.groupby(["method", "env_steps"]):
            heading = METHOD_HEADINGS[method] + (f", {env_steps:,} steps" if env_steps else "")
            row[heading] = tables.format_mean_interval(selected["normalized_return"])
        rows.append(row)
    return tables.format_markdown_table(rows)


def main(_: list[str]) -> None:
    values, (output_path, seeds, quick) = flags.FLAGS, options.parse_options()
    loaders = {x: functools.partial(tasks.load_risky_task, x, quick) for x in values.tasks}
    if values.data:
        sources = options.parse_sources(values.data, None)
        loaders = {k: functools.partial(tasks.load_recorded_task, x) for k, x in sources.items()}
    for method, name in itertools.product(values.methods, list(loaders)[: 1 if quick else None]):
        env_steps = 0 if method == "bc" else values.env_steps

        def measure(
            method: str = method, name: str = name, env_steps: int = env_steps
        ) -> list[tables.Row]:
            return measure_method(method, loaders[name](), env_steps, seeds, quick)

        key = {"method": method, "task": name, "env_steps": env_steps}
        tables.load_or_measure(output_path, key, measure)
    print(format_table(pd.read_csv(output_path)))


if __name__ == "__main__":
    options.define_flags(RESULTS_NAME)
    flags.FLAGS.set_default("seeds", tables.MIN_SEED_COUNT)
    flags.DEFINE_multi_enum("methods", list(METHOD_HEADINGS), list(METHOD_HEADINGS), "Methods")
    flags.DEFINE_list("tasks", list(tasks.RISKY_ENV_IDS), "Ids of the environments")
    flags.DEFINE_list("data", None, "Recordings to use instead: SOURCE or SOURCE=ENV_ID")
    flags.DEFINE_integer("env_steps", DEFAULT_ENV_STEPS, "Environment steps of each seed")
    app.run(main)
