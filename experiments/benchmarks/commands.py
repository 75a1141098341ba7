"""Times whole `distirl train` commands side by side. Run it on an idle machine.

This process never imports JAX, which would reserve an accelerator's memory.
"""

import compileall
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags

from experiments import tables
from experiments.benchmarks.formatting import format_command_table

CHECKOUT = Path(__file__).parents[2]
_IMPORTS = "import jax, flax.linen, optax, distrax, orbax.checkpoint"
_ROW_COUNT, _OBSERVATION_SIZE, _ACTION_SIZE = 10_000, 17, 6
_TRAIN = "-m", "distirl_jax", "train"


class Command(NamedTuple):
    """One row of a table. Its time is divided by that of the table's first row.

    Attributes:
      arguments: Those of `python`. A `train` command gets a new `--out`.
      is_warm: Whether it keeps the compilation cache of the previous command. Else it has none.
      checkout: The directory from which `distirl_jax` is imported.
    """

    name: str
    arguments: Sequence[str]
    is_warm: bool = False
    checkout: Path = CHECKOUT


def write_demonstrations(path: Path, episode_length: int = 1000, group_count: int = 1) -> Path:
    """Writes random demonstrations with HalfCheetah's sizes, and returns `path`."""
    rng, rows = np.random.default_rng(0), np.arange(_ROW_COUNT)
    observations = rng.normal(size=(_ROW_COUNT, _OBSERVATION_SIZE))
    noise = rng.normal(0, 0.3, (_ROW_COUNT, _ACTION_SIZE))
    columns = {
        "observations": observations,
        "actions": np.tanh(observations[:, :_ACTION_SIZE] + noise),
        "timeouts": (rows + 1) % episode_length == 0,
    }
    if group_count > 1:
        columns["groups"] = rows // episode_length % group_count
    np.savez(path, **columns)
    return path


def list_start_up_commands(data_path: Path, directory: Path) -> list[Command]:
    """One step without diagnostics, which measures imports, compilation and the report."""
    arguments = *_TRAIN, f"--data={data_path}", "--steps=1", "--held_out=0"
    return [
        Command(f"`{_IMPORTS}`", ["-c", _IMPORTS]),
        Command("`distirl --help`", ["-m", "distirl_jax", "--help"]),
        Command("`distirl train`, one step", arguments),
        Command("The same, with a warm compilation cache", arguments, is_warm=True),
        *_list_baseline_commands("One step", arguments),
    ]


def list_diagnostics_commands(data_path: Path, directory: Path) -> list[Command]:
    """The default command, with and without its diagnostics."""
    arguments = *_TRAIN, f"--data={data_path}"
    return [
        Command("`distirl train --held_out=0`", [*arguments, "--held_out=0"]),
        Command("`distirl train`", arguments),
        *_list_baseline_commands("`distirl train`", arguments),
    ]


def list_sweep_commands(data_path: Path, directory: Path) -> list[Command]:
    """Sweeps of one step, whose time is the host's and the compiler's."""

    def build_command(setting_count: int, seed_count: int) -> Command:
        values = ",".join(f"{x:g}" for x in np.geomspace(0.001, 1, setting_count))
        arguments = f"--sweep=kl_weight={values}", f"--seeds={seed_count}", "--steps=1"
        name = f"{setting_count} × {seed_count} (settings × seeds), one step"
        return Command(name, [*_TRAIN, f"--data={data_path}", *arguments])

    return [build_command(*shape) for shape in ((1, 1), (64, 1), (128, 8))]


def list_group_commands(data_path: Path, directory: Path) -> list[Command]:
    """A short fit to the same steps, as one group and as 1,000."""
    paths = {x: write_demonstrations(directory / f"{x}_groups.npz", 10, x) for x in (1, 1000)}
    arguments = *_TRAIN, "--steps=500", "--held_out=0"
    return [
        Command(f"{count:,} group(s), 500 steps", [*arguments, f"--data={path}"])
        for count, path in paths.items()
    ]


def list_bus_commands(data_path: Path, directory: Path) -> list[Command]:
    """The exact fit of docs/studies.md, with its diagnostics."""
    if flags.FLAGS.bus is None:
        raise app.UsageError("the part bus_command requires --bus")
    files = {"data": "group4", "transitions": "transitions", "reward_features": "features"}
    paths = [f"--{k}={Path(flags.FLAGS.bus, f'bus_{x}.csv').resolve()}" for k, x in files.items()]
    arguments = *_TRAIN, *paths, "--risk=neutral", "--discount=0.9999"
    return [
        Command("The bus-engine command", arguments),
        Command("The same, with a warm compilation cache", arguments, is_warm=True),
        *_list_baseline_commands("The bus-engine command", arguments),
    ]


def list_paper_commands(data_path: Path, directory: Path) -> list[Command]:
    """64 seeds of 5,000 steps at the paper's sizes. It is meant for an accelerator."""
    arguments = *_TRAIN, f"--data={data_path}", "--preset=paper_literal", "--seeds=64"
    return [
        Command("64 seeds of `paper_literal`, `--held_out=0`", [*arguments, "--held_out=0"]),
        Command("The same, with a warm cache", [*arguments, "--held_out=0"], is_warm=True),
        Command("With the default diagnostics, and no cache", arguments),
    ]


# By result file: a function of the data's path and of a directory for further files.
PARTS: dict[str, Callable[[Path, Path], list[Command]]] = {
    "start_up": list_start_up_commands,
    "default_command": list_diagnostics_commands,
    "sweep_commands": list_sweep_commands,
    "group_commands": list_group_commands,
    "bus_command": list_bus_commands,
    "paper_command": list_paper_commands,
}


def measure_commands(commands: list[Command], round_count: int, directory: Path) -> pd.DataFrame:
    """Runs the commands in alternation.

    Args:
      commands: The commands. The first is the reference.
      round_count: The number of runs of each.
      directory: Holds their caches and outputs.

    Returns:
      For each command, the median `seconds` and `cpu_seconds`, and the `ratio` to the reference.
    """
    rows, cache_directory = [], ""
    for command in commands * round_count:
        if not command.is_warm:
            cache_directory = tempfile.mkdtemp(dir=directory)
        rows.append({"command": command.name} | _time_command(command, directory, cache_directory))
        print("{command}: {seconds:.2f} s".format_map(rows[-1]), file=sys.stderr, flush=True)
    results = pd.DataFrame(rows).groupby("command", sort=False, as_index=False).median()
    return results.assign(ratio=results["seconds"] / results["seconds"][0], rounds=round_count)


def _time_command(command: Command, directory: Path, cache_directory: str) -> tables.Row:
    environment = {k: x for k, x in os.environ.items() if "COMPILATION_CACHE" not in k}
    environment.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(command.checkout), os.environ.get("PYTHONPATH", "")]),
        "XDG_CACHE_HOME": cache_directory,
        "MPLCONFIGDIR": str(directory / "matplotlib"),  # Its font list is not part of a cold start.
    }
    with tempfile.TemporaryDirectory(dir=directory) as working_directory:
        arguments = [*command.arguments, *(["--out=run"] if "train" in command.arguments else [])]
        start_time, start_cpu_time = time.perf_counter(), _get_child_cpu_seconds()
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=working_directory,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        seconds = time.perf_counter() - start_time
    if process.returncode:
        raise RuntimeError(f"{command.name} failed:\n{process.stderr[-2000:]}")
    return {"seconds": seconds, "cpu_seconds": _get_child_cpu_seconds() - start_cpu_time}


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _list_baseline_commands(name: str, arguments: Sequence[str]) -> list[Command]:
    if flags.FLAGS.baseline is None:
        return []
    checkout = Path(flags.FLAGS.baseline).resolve()
    return [Command(f"{name}, in the baseline checkout", arguments, checkout=checkout)]


def main(_: list[str]) -> None:
    compileall.compile_dir(CHECKOUT / "distirl_jax", quiet=2)  # As an installation does.
    output_directory = Path(flags.FLAGS.out)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data_path = Path(flags.FLAGS.data or write_demonstrations(directory / "demos.npz"))
        parts = {x: PARTS[x](data_path.resolve(), directory) for x in flags.FLAGS.parts}
        warm_up = Command("Warm-up", ["-c", f"{_IMPORTS}, pandas, matplotlib.figure"])
        _time_command(warm_up, directory, name)
        for part, commands in parts.items():
            round_count = flags.FLAGS.rounds or (3 if part == "start_up" else 1)
            results = measure_commands(commands, round_count, directory).round(4)
            results.to_csv(output_directory / f"{part}.csv", index=False)
            print(f"\n{format_command_table(results)}", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("parts", ["start_up", "default_command"], f"Any of {', '.join(PARTS)}")
    flags.register_validator("parts", lambda parts: set(parts) <= set(PARTS), "unknown part")
    flags.DEFINE_string("data", None, "Demonstrations; by default, random ones")
    flags.DEFINE_string("bus", None, "The directory of the three tables of experiments/bus.py")
    flags.DEFINE_string("baseline", None, "Another checkout, which runs the same commands")
    flags.DEFINE_integer("rounds", None, "Runs of each command; by default 3 for start_up, else 1")
    flags.DEFINE_string("out", str(tables.RESULTS_DIRECTORY), "Directory of the result files")
    app.run(main)
