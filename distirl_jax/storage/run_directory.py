"""The output directory of a run or a sweep: owned by one job, and resumed only by an equal one."""

import contextlib
import dataclasses
import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from distirl_jax import distributed
from distirl_jax.errors import RunError
from distirl_jax.storage import migrations, models, tables
from distirl_jax.storage.checkpoints import Checkpoints
from distirl_jax.storage.directories import (
    OWNER_FILE,
    START_FILE,
    Directory,
    LocalDirectory,
    translate_storage_errors,
)
from distirl_jax.storage.paths import TEMPORARY_PREFIX, PathLike
from distirl_jax.storage.records import ModelRecord
from distirl_jax.storage.remote import open_directory

MAIN_FIT = "fit"
_LOCK_FILE, _LEASE_FILE = ".lock", ".lease"
_LEASE_SECONDS = 30.0
_NO_FLOCK_ERRORS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_CONTROL_FILES = START_FILE, OWNER_FILE, _LOCK_FILE, _LEASE_FILE, migrations.JOURNAL_FILE
# The entries of an identity that are hashes, whose values would tell the user nothing.
_INPUT_DIFFERENCES = {
    "data_fingerprint": "other data or transitions",
    "features": "other reward features",
    "test_data": "other test_data",
    "state_coordinates": "other state_coordinates",
}


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """An output directory that this job owns.

    Attributes:
      files: Its contents. Only the primary process may modify them.
      checkpoint_every: The number of steps between checkpoints.
      command: The description of the command that runs the job, or None for Python code.
    """

    files: Directory
    checkpoint_every: int
    command: dict[str, Any] | None = None

    def get_checkpoints(self, name: str) -> Checkpoints:
        """Returns the checkpoints of the main fit or of a diagnostic's refit."""
        return Checkpoints(self.files / "checkpoints" / re.sub(r"\W+", "_", name))

    def write_table(self, name: str, columns: Any) -> None:
        """Creates or replaces the table `name`. `columns` is as for `tables.write_table`."""
        with self.files.open_for_writing() as path:
            tables.write_table(columns, path / name)

    def write_model(self, record: ModelRecord) -> None:
        """Creates or replaces the run's model, whose `run.json` also gets the command."""
        description = record.description | ({"command": self.command} if self.command else {})
        models.replace_model(self.files, record._replace(description=description))

    def lock_subdirectory(
        self, name: str, identity: dict[str, Any]
    ) -> contextlib.AbstractContextManager[RunDirectory]:
        """Locks the directory of one of a sweep's runs, starting or resuming it."""
        return lock_run_directory(
            self.files / name, identity, True, self.checkpoint_every, self.command
        )


@contextlib.contextmanager
def lock_run_directory(
    out: PathLike,
    identity: dict[str, Any],
    resume: bool,
    checkpoint_every: int,
    command: dict[str, Any] | None = None,
) -> Iterator[RunDirectory]:
    """Makes this job the only writer of an output directory. All hosts must call it.

    A local directory that a live job has locked is refused. A bucket has no locks, so a resuming
    job takes it over, and the previous job fails at its next write.

    Args:
      out: A local path or a bucket URL.
      identity: The JSON data that determines the run's result, stored as `start.json`.
      resume: Whether to accept a directory that was started with an equal `identity`.
      checkpoint_every: The number of steps between checkpoints.
      command: The command's description. It is stored beside `identity`, in place of that of an
        earlier job, since the inputs may have moved.

    Yields:
      The directory.
    """
    directory = open_directory(out)

    def acquire_directory() -> None:
        nonlocal directory
        _require_compatible(directory, identity, resume)  # Before a lock file is added to it.
        if isinstance(directory, LocalDirectory):
            stack.enter_context(_hold_file_lock(Path(directory)))
        if directory.ownership is None:  # A sweep's runs inherit the ownership of its directory.
            directory = directory.claim_ownership()
            directory.remove_entries(migrations.list_uncommitted_files(directory))
            directory.remove_entries([migrations.JOURNAL_FILE])
        if not _require_compatible(directory, identity, resume):
            _write_start_file(directory, identity, command)
            stack.enter_context(_remove_if_unused_after_error(directory))
        elif command:
            stored = json.loads(directory.read_bytes(START_FILE) or b"")
            if stored.get("command") != command:
                _write_start_file(directory, stored, command)

    with contextlib.ExitStack() as stack:
        distributed.run_on_primary(acquire_directory)
        yield RunDirectory(directory, checkpoint_every, command)


def read_run_identity(path: PathLike) -> dict[str, Any] | None:
    """Returns the migrated contents of a run's `start.json`, or None if there is no such file."""
    directory = open_directory(path)
    contents = directory.read_bytes(START_FILE)
    if contents is None:
        return None
    with translate_storage_errors(f"{directory}/{START_FILE} is damaged"):
        identity = json.loads(contents)
        models.require_readable(identity.get("format_version", 0), directory)
    return migrations.migrate_run_identity(identity)


def list_identity_differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """Describes each entry of `identity` that differs in `stored`, after "it was started with"."""
    return [
        _INPUT_DIFFERENCES.get(name, f"{name}={stored.get(name)}, not {value}")
        for name, value in json.loads(json.dumps(identity)).items()
        if name != "format_version" and stored.get(name) != value
    ]


def _write_start_file(
    directory: Directory, identity: dict[str, Any], command: dict[str, Any] | None
) -> None:
    contents = identity | ({"command": command} if command else {})
    directory.write_bytes(START_FILE, json.dumps(contents, indent=1, ensure_ascii=False).encode())


def _require_compatible(directory: Directory, identity: dict[str, Any], resume: bool) -> bool:
    """Returns whether there is a run to resume, or raises if the directory holds anything else."""
    has_results = _contains_results(directory)  # First, because a live job writes them last.
    is_started = directory.contains_file(START_FILE)
    # A job that was killed before its first step has left nothing to lose, and a live one holds
    # the lock. In a bucket the two cannot be distinguished.
    is_reusable = isinstance(directory, LocalDirectory) and directory.contains_file(OWNER_FILE)
    if (is_reusable or not is_started) and not has_results:
        return False
    if not is_started:
        raise RunError(
            f"{directory} is not empty and has no run to resume; choose a new output directory"
        )
    if not resume:
        raise RunError(
            f"{directory} is not empty; choose a new output directory, or set resume to continue "
            "its run"
        )
    if differences := list_identity_differences(read_run_identity(directory) or {}, identity):
        raise RunError(f"cannot resume {directory}: it was started with {'; '.join(differences)}")
    return True


def _contains_results(directory: Directory) -> bool:
    return any(
        name not in _CONTROL_FILES and not name.startswith(TEMPORARY_PREFIX)
        for name in directory.iterate_files()
    )


@contextlib.contextmanager
def _remove_if_unused_after_error(directory: Directory) -> Iterator[None]:
    """Lets a job that fails before its first result be retried with other settings."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RunError, OSError):
            if not _contains_results(directory):
                directory.remove_entries(_CONTROL_FILES)
        raise


@contextlib.contextmanager
def _hold_file_lock(path: Path) -> Iterator[None]:
    """Locks a directory. One that this call creates is removed afterwards if it is empty."""
    with translate_storage_errors(f"cannot write to {path}"):
        is_new = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = _acquire_file_lock(path)
        except filelock.Timeout:
            raise RunError(f"{path} is in use by a job that is still running") from None
    try:
        with lock:
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                path.rmdir()


def _acquire_file_lock(path: Path) -> filelock.AcquireReturnProxy:
    """Acquires a lock that does not outlive its process: `flock`, or else a renewed lease."""
    try:
        return filelock.FileLock(path / _LOCK_FILE, fallback_to_soft=False).acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRORS:
            raise
    # A lease of another host expires once it has been seen unchanged for its whole duration.
    lease = filelock.SoftFileLease(path / _LEASE_FILE, lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)
