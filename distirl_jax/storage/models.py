"""Reads and writes a `ModelRecord`: JSON for people to read, and orbax arrays in `weights/`."""

import contextlib
import json
from pathlib import Path

import numpy as np

from distirl_jax.errors import RunError
from distirl_jax.storage import migrations
from distirl_jax.storage.checkpoints import load_arrays, save_arrays
from distirl_jax.storage.directories import (
    RUN_FILE,
    START_FILE,
    Directory,
    translate_storage_errors,
)
from distirl_jax.storage.paths import PathLike, write_text
from distirl_jax.storage.records import FORMAT_VERSION, Arrays, ModelRecord
from distirl_jax.storage.remote import open_directory

_WEIGHTS, _DIAGNOSTICS, _DYNAMICS = "weights", "diagnostics.json", "transitions.npz"
_COVERAGE, _BASELINE = "footprint.npz", "cloned"
# The first is deleted first, so that a partly deleted model does not look complete.
_MODEL_FILES = RUN_FILE, _WEIGHTS, _DIAGNOSTICS, _DYNAMICS, _COVERAGE, _BASELINE
SWEEP_TABLE = "sweep.csv"


class DamagedModelError(RunError):
    """A model's files exist but cannot be decoded, or fail their checksums."""


def write_model(path: PathLike, record: ModelRecord) -> None:
    """Writes a model into a directory or a bucket that contains none."""
    directory = open_directory(path)
    if any(directory.iterate_files(_MODEL_FILES)):
        raise RunError(f"{path} already holds a model, or part of one; choose another directory")
    replace_model(directory, record)


def replace_model(directory: Directory, record: ModelRecord) -> None:
    """Writes a model in place of any existing one. After a failure, the write can be retried."""
    directory.remove_entries(_MODEL_FILES)
    try:
        with directory.open_for_writing() as path:
            _write_record(path, record)
    except BaseException:
        with contextlib.suppress(RunError):
            directory.remove_entries(_MODEL_FILES)
        raise


def read_model(path: PathLike) -> ModelRecord:
    """Reads a model of any released format, and migrates it to the current one."""
    directory = open_directory(path)
    if not contains_model(directory):
        raise RunError(f"{path} holds no model: {_explain_missing_model(directory)}")
    with (
        translate_storage_errors(f"cannot read {path}"),
        directory.open_local_copy(_MODEL_FILES) as local_copy,
        translate_storage_errors(f"the model in {path} is damaged", DamagedModelError),
    ):
        return _read_record(local_copy, directory)


def contains_model(directory: Directory) -> bool:
    """Returns whether a model has been committed to `directory`."""
    has_run_file = directory.contains_file(RUN_FILE)
    return has_run_file and RUN_FILE not in migrations.list_uncommitted_files(directory)


def list_model_directories(path: str) -> list[str]:
    """Returns `[path]` or, for a sweep, the directories of its runs that have a model."""
    directory = open_directory(path)
    if not directory.contains_file(SWEEP_TABLE):
        return [path]
    parts = sorted(name.partition("/") for name in directory.iterate_files())
    return [f"{path.rstrip('/')}/{entry}" for entry, _, name in parts if name == RUN_FILE]


def require_readable(format_version: int, directory: Directory) -> None:
    """Raises `RunError` if `format_version` is newer than this release."""
    if format_version > FORMAT_VERSION:
        raise RunError(f"{directory} was written by a newer distirl_jax; upgrade to open it")


def _write_record(path: Path, record: ModelRecord) -> None:
    path.mkdir(exist_ok=True)
    save_arrays(path / _WEIGHTS, record.weights)
    write_text(path / _DIAGNOSTICS, json.dumps(record.diagnostics, ensure_ascii=False))
    if record.dynamics:
        np.savez_compressed(path / _DYNAMICS, allow_pickle=False, **record.dynamics)
    if record.coverage:
        np.savez_compressed(path / _COVERAGE, allow_pickle=False, **record.coverage)
    if record.baseline:
        _write_record(path / _BASELINE, record.baseline)
    # Written last, because it marks the model as complete.
    write_text(path / RUN_FILE, json.dumps(record.description, indent=1, ensure_ascii=False))


def _read_record(path: Path, source: Directory) -> ModelRecord:
    description = json.loads((path / RUN_FILE).read_bytes())
    require_readable(description["format_version"], source)
    diagnostics = {}
    if migrations.has_diagnostics_file(description["format_version"]):
        diagnostics = json.loads((path / _DIAGNOSTICS).read_bytes())
    record = ModelRecord(
        description=description,
        weights=load_arrays(path / _WEIGHTS),
        diagnostics=diagnostics,
        dynamics=_read_optional_arrays(path / _DYNAMICS),
        coverage=_read_optional_arrays(path / _COVERAGE),
        baseline=_read_record(path / _BASELINE, source) if (path / _BASELINE).exists() else None,
    )
    return migrations.migrate_model(record)


def _read_optional_arrays(path: Path) -> Arrays | None:
    if not path.exists():
        return None
    with np.load(path) as arrays:
        return dict(arrays)


def _explain_missing_model(directory: Directory) -> str:
    if directory.contains_file(SWEEP_TABLE):
        return f"it is a sweep; open one of the directories that its {SWEEP_TABLE} names"
    if directory.contains_file(START_FILE):
        return "its run is not finished; resume it"
    return f"there is no {RUN_FILE}"
