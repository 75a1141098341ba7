"""Measures and prints the tables of docs/performance.md. Run it on an idle machine."""

import json
import os
import platform
import subprocess
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from absl import app, flags, logging

from experiments import tables
from experiments.benchmarks import formatting, queries, step
from experiments.benchmarks.step import Case

CASES = [
    *(Case(quantiles, seeds) for quantiles in (200, 32) for seeds in (1, 16)),
    *(Case(quantiles, inputs="humanoid") for quantiles in (200, 32)),
    *(Case(quantiles, actions="discrete") for quantiles in (200, 32)),
    *(Case(family=name) for name in ("skew_normal", "quantile", "deterministic")),
    Case(precision="bfloat16"),
]
ACCELERATOR_CASES = [Case(seeds=64), Case(seeds=64, precision="bfloat16")]
# Arguments of `queries.measure_queries`.
QUERY_CASES = [
    ("small", "continuous", 1),
    ("small", "continuous", 5),
    ("humanoid", "continuous", 1),
    ("small", "discrete", 1),
]


def measure_d3rlpy(python_path: str, case: Case, round_count: int) -> tables.Row:
    """Runs `d3rlpy_step.py` in the interpreter `python_path`, and summarizes its timings."""
    device = "cpu:0" if jax.default_backend() == "cpu" else "cuda:0"
    arguments = case.quantiles, *step.INPUT_SIZES[case.inputs], round_count, device
    command = [python_path, Path(__file__).with_name("d3rlpy_step.py"), *map(str, arguments)]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    milliseconds = json.loads(stdout.splitlines()[-1])
    return {"d3rlpy_ms": np.median(milliseconds), "d3rlpy_sd": np.std(milliseconds)}


def measure_steps(cases: list[Case] | None = None) -> list[tables.Row]:
    """Times `cases`, or else every case that suits the default device."""
    round_count, d3rlpy_python = flags.FLAGS.rounds, flags.FLAGS.d3rlpy
    on_cpu, rows = jax.default_backend() == "cpu", []
    for case in cases or (CASES if on_cpu else CASES + ACCELERATOR_CASES):
        row = step.measure_step(case, 48 if on_cpu else 200 * case.seeds, round_count)
        if d3rlpy_python and case.has_baselines and case.seeds == 1:
            row |= measure_d3rlpy(d3rlpy_python, case, round_count)
        rows.append(row)
    return rows


# By result file: the measuring function, and the functions that format its tables.
BENCHMARKS = {
    "step": (measure_steps, [formatting.format_baseline_table, formatting.format_variant_table]),
    "default_step": (
        lambda: [step.measure_default_step(x, 100, flags.FLAGS.rounds) for x in step.INPUT_SIZES],
        [formatting.format_default_step_table],
    ),
    "queries": (
        lambda: [queries.measure_queries(*case) for case in QUERY_CASES],
        [formatting.format_query_table],
    ),
    "accelerator_step": (
        lambda: measure_steps(ACCELERATOR_CASES[:1]),
        [formatting.format_baseline_table],
    ),
}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}; {os.cpu_count()} {platform.machine()} cores")
    output_directory = Path(flags.FLAGS.out)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in flags.FLAGS.parts:
        measure, formatters = BENCHMARKS[name]
        results = pd.DataFrame(measure()).round(4)
        results.to_csv(output_directory / f"{name}.csv", index=False)
        for format_table in formatters:
            print(f"\n{format_table(results)}", flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("d3rlpy", None, "Python interpreter of an environment that has d3rlpy")
    flags.DEFINE_integer("rounds", 7, "Number of timed calls of each implementation")
    flags.DEFINE_list(
        "parts", ["step", "default_step", "queries"], f"Any of {', '.join(BENCHMARKS)}"
    )
    flags.DEFINE_string("out", str(tables.RESULTS_DIRECTORY), "Directory of the result files")
    app.run(main)
