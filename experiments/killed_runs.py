"""Checks that a run killed at random times, and resumed each time, equals an uninterrupted run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import distirl_jax as distirl
from experiments import tables

# Small networks and frequent checkpoints, so that many kills interrupt a save.
TRAINING_FLAGS = [
    *("--seeds=2", "--steps=6000", "--checkpoint_every=100", "--batch_size=32", "--quantiles=10"),
    *("--policy_layers=16", "--critic_layers=16", "--reward_layers=16"),
]


def write_demonstrations(path: Path) -> None:
    """Writes ten episodes of 50 steps to the .npz file `path`."""
    observations = np.random.default_rng(0).normal(size=(500, 3))
    terminals = np.arange(500) % 50 == 49
    np.savez(path, observations=observations, actions=np.tanh(observations), terminals=terminals)


def run_training(arguments: list[str], run_directory: Path, timeout: float | None = None) -> bool:
    """Runs `distirl train --resume`.

    Args:
      arguments: The other flags of the command.
      run_directory: The value of `--out`.
      timeout: Seconds from the first progress output to SIGKILL. None lets the run finish.

    Returns:
      Whether the process was killed.
    """
    command = [sys.executable, "-m", "distirl_jax", "train", f"--out={run_directory}", "--resume"]
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as process:
        first_byte = process.stderr.read(1)
        try:
            _, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            return True
    if process.returncode:
        raise RuntimeError((first_byte + stderr).decode())
    return False


def read_run_outputs(run_directory: Path) -> tuple:
    """Reads a finished run's weights, diagnostics and metrics, in a form that `==` compares."""
    model = distirl.load(run_directory)
    weights = [np.asarray(array).tobytes() for array in jax.tree.leaves(model.agents)]
    return weights, model.diagnostics, (run_directory / "metrics.csv").read_bytes()


def measure_resumption(
    seed: int, kill_count: int, max_timeout: float, training_flags: list[str] = TRAINING_FLAGS
) -> tables.Row:
    """Kills a run up to `kill_count` times, each after a wait below `max_timeout` seconds."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "demos.npz")
        interrupted = Path(directory, "interrupted")
        uninterrupted = Path(directory, "uninterrupted")
        write_demonstrations(data_path)
        arguments = [f"--data={data_path}", *training_flags]
        row = {"kills": 0, "during_save": 0, "during_diagnostics": 0}
        for timeout in np.random.default_rng(seed).uniform(0, max_timeout, kill_count):
            if run_training(arguments, interrupted, timeout):
                row["kills"] += 1
                row["during_save"] += any(interrupted.rglob("*.orbax-checkpoint-tmp"))
                row["during_diagnostics"] += any(interrupted.glob("checkpoints/*held_out*"))
        run_training(arguments, interrupted)
        run_training(arguments, uninterrupted)
        return row | {"identical": read_run_outputs(interrupted) == read_run_outputs(uninterrupted)}


def main(_: list[str]) -> None:
    arguments = {"kill_count": flags.FLAGS.kills, "max_timeout": flags.FLAGS.max_timeout}
    tables.run_variants(flags.FLAGS.out, measure_resumption, {"sigkill": arguments}, draw_count=1)


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 20, "Number of times to kill the run")
    flags.DEFINE_float("max_timeout", 1.2, "Maximum seconds from the first progress to a kill")
    tables.define_output_flag("killed_runs")
    app.run(main)
