"""A run's metrics: which writers receive them, and how those continue after a resume."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from distirl_jax.storage.directories import Directory, translate_storage_errors
from distirl_jax.training.loop import Progress
from distirl_jax.training.metric_writers import (
    CSVWriter,
    MetricRow,
    MetricWriter,
    TensorBoardWriter,
    WandbWriter,
)
from distirl_jax.training.runs import TrainingRun

_METRICS_FILE, _EVENTS_DIRECTORY = "metrics.csv", "tensorboard"


@dataclasses.dataclass
class MetricLog:
    """Passes one run's metrics to its writers. Their files lie in `local_copy` of `directory`."""

    seeds: Sequence[int]
    directory: Directory | None
    local_copy: Path = Path()
    writers: list[MetricWriter] = dataclasses.field(default_factory=list)

    def write_progress(self, progress: Progress) -> None:
        """Records one row for each seed."""
        if not self.writers:
            return
        rows = [
            MetricRow(progress.step, seed, {name: x[i] for name, x in progress.metrics.items()})
            for i, seed in enumerate(self.seeds)
        ]
        with translate_storage_errors(f"cannot write to {self.directory or 'wandb_project'}"):
            for writer in self.writers:
                writer.write_rows(rows)

    def upload_files(self) -> None:
        """Copies the files to the run's bucket, if it is in one."""
        if self.directory:
            self.directory.upload_files(self.local_copy)


@contextlib.contextmanager
def open_metric_log(run: TrainingRun, wandb_project: str | None) -> Iterator[MetricLog]:
    """Continues a run's metrics, and uploads their files when the block exits without an error.

    `metrics.csv` is the record. Every other writer starts afresh, and first receives its rows.

    Args:
      run: The run. Stored rows after its `first_step` are dropped. Without a directory, it has no
        metric files.
      wandb_project: If set, the project that also receives the metrics.

    Yields:
      The log.
    """
    directory = run.directory.files if run.directory else None
    log = MetricLog(run.seeds, directory)
    stored_rows: list[MetricRow] = []
    with contextlib.ExitStack() as local_files:
        with contextlib.ExitStack() as open_writers:

            def add_writer(writer: MetricWriter) -> None:
                log.writers.append(open_writers.enter_context(contextlib.closing(writer)))
                if stored_rows:
                    writer.write_rows(stored_rows)

            if directory:
                path = local_files.enter_context(directory.open_local_copy([_METRICS_FILE]))
                log.local_copy, table = path, CSVWriter(path / _METRICS_FILE)
                add_writer(table)
                with translate_storage_errors(f"cannot rewrite {directory}/{_METRICS_FILE}"):
                    directory.remove_entries([_EVENTS_DIRECTORY])
                    stored_rows = table.truncate_rows(run.first_step)
                    add_writer(TensorBoardWriter(path / _EVENTS_DIRECTORY))
            if wandb_project:
                settings = dataclasses.asdict(run.problem.config) | {"seeds": run.seeds}
                name = directory.name if directory else None
                add_writer(WandbWriter(wandb_project, name, settings))
            yield log
        log.upload_files()
