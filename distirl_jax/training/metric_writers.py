"""The destinations of a run's metrics: a CSV file, TensorBoard and Weights & Biases."""

import abc
import contextlib
import csv
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distirl_jax.storage.directories import translate_storage_errors
from distirl_jax.storage.paths import atomic_write


class MetricRow(NamedTuple):
    """One seed's metrics at one step. A value is a number, or its text from a stored row."""

    step: int
    seed: int
    values: Mapping[str, Any]

    def get_tagged_scalars(self) -> dict[str, float]:
        """Returns the finite values, under tags that group the seeds of each metric."""
        scalars = {f"{name}/seed_{self.seed}": float(x) for name, x in self.values.items()}
        return {tag: value for tag, value in scalars.items() if math.isfinite(value)}


class MetricWriter(abc.ABC):
    """A destination of metrics. The rows of one run arrive in the order of their steps."""

    @abc.abstractmethod
    def write_rows(self, rows: Sequence[MetricRow]) -> None:
        """Appends rows. Their metrics may differ from those of earlier rows."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Releases the destination."""


class CSVWriter(MetricWriter):
    """Appends to a file with the columns step, seed and one for each metric, which may be empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: list[str] = []

    def truncate_rows(self, last_step: int) -> list[MetricRow]:
        """Drops the stored rows after `last_step` and any incomplete one, and returns the rest."""
        records = [x for x in self._read_complete_records() if int(x["step"]) <= last_step]
        if records:
            self._replace_records(list(records[0]), records)
        else:
            self._path.unlink(missing_ok=True)
        return [
            MetricRow(int(x.pop("step")), int(x.pop("seed")), {k: v for k, v in x.items() if v})
            for x in records
        ]

    def write_rows(self, rows: Sequence[MetricRow]) -> None:
        names = (name for row in rows for name in row.values)
        columns = list(dict.fromkeys(["step", "seed", *self._columns, *names]))
        if columns != self._columns:
            self._replace_records(columns, self._read_complete_records())
        with self._path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writerows({**row.values, "step": row.step, "seed": row.seed} for row in rows)

    def _read_complete_records(self) -> list[dict[str, str]]:
        text = self._path.read_text("utf-8") if self._path.exists() else ""
        return list(csv.DictReader(text.split("\n")[:-1]))

    def _replace_records(self, columns: list[str], records: list[dict[str, str]]) -> None:
        with (
            atomic_write(self._path) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(records)
        self._columns = columns


class TensorBoardWriter(MetricWriter):
    """Writes one event file in `directory`, which it creates with the first row."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._event_writer: Any = None

    def write_rows(self, rows: Sequence[MetricRow]) -> None:
        # `SummaryWriter` writes in a thread, whose failure on a full disk would block training.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        if self._event_writer is None:
            self._directory.mkdir(exist_ok=True)
            self._event_writer = EventsWriter(str(self._directory / "events"))
        for step, scalars in _merge_seeds(rows).items():
            event = Event(step=step, wall_time=time.time())
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._event_writer.write_event(event)
        self._event_writer.flush()

    def close(self) -> None:
        if self._event_writer is not None:
            with contextlib.suppress(OSError):  # Each write was flushed, and has raised already.
                self._event_writer.close()


class WandbWriter(MetricWriter):
    """Logs to a new Weights & Biases run, whose mode and account follow its `WANDB_*` variables.

    Args:
      project: The project's name.
      name: The run's name, or None for a generated one.
      config: The settings, as JSON data.
    """

    def __init__(self, project: str, name: str | None, config: dict[str, Any]) -> None:
        import wandb

        # By default it would also send the console's output, the command line, the git state, the
        # installed packages and the machine's details.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            host="",
            save_code=False,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
            x_save_requirements=False,
            quiet=True,
        )
        with translate_storage_errors(f"cannot start a run in wandb_project={project}"):
            # "create_new" allows the runs of a sweep to be open together.
            self._run = wandb.init(
                project=project, name=name, config=config, settings=settings, reinit="create_new"
            )

    def write_rows(self, rows: Sequence[MetricRow]) -> None:
        for step, scalars in _merge_seeds(rows).items():
            self._run.log(scalars, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


def _merge_seeds(rows: Sequence[MetricRow]) -> dict[int, dict[str, float]]:
    """Returns the tagged scalars of all seeds, by step."""
    return {
        step: {tag: value for row in step_rows for tag, value in row.get_tagged_scalars().items()}
        for step, step_rows in itertools.groupby(rows, lambda row: row.step)
    }
