"""Named arrays as orbax directories with checksums, and the training checkpoints made of them."""

import contextlib
import hashlib
import json
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import chex
import jax
import numpy as np
from absl import logging
from flax import serialization, traverse_util

from distirl_jax.pytrees import from_arrays, to_arrays
from distirl_jax.storage import migrations
from distirl_jax.storage.directories import (
    CHECKSUM_FILE,
    Directory,
    LocalDirectory,
    translate_storage_errors,
)
from distirl_jax.storage.paths import write_text

_ORBAX_METADATA_FILE = "_CHECKPOINT_METADATA"
_ORBAX_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"
# Orbax takes half a millisecond for each array, so a checkpoint's small ones are stored as one.
_PACKED_ARRAYS, _MAX_PACKED_BYTES = "small_arrays_msgpack", 2**20
# A file of a checkpoint. The suffix is added by `Checkpoints.save`, or by orbax while it writes.
_CHECKPOINT_FILE = re.compile(r"(?P<entry>(?P<step>\d+)(\.[^/]+)?)/(?P<name>.+)")


class ChecksumError(Exception):
    """A stored file is missing or differs from its checksum."""


class Checkpoints:
    """The two latest checkpoints of one training job, in subdirectories named by step.

    A checkpoint is committed once its checksum file exists. A job deletes a checkpoint only after
    it has committed a later one, so one remains however the job is interrupted or taken over.

    Attributes:
      metadata: JSON data that `save` stores and `restore` replaces.
    """

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.metadata: dict[str, Any] = {}
        self._latest_entry: str | None = None

    def restore[Tree](self, initial_states: Tree) -> Tree:
        """Returns the states of the latest intact checkpoint, or `initial_states` if there is none.

        A checkpoint that fails its checksums is skipped with a warning.
        """
        for entry, array_directory in self.list_committed():
            checkpoint = self.directory / entry
            with (
                translate_storage_errors(f"cannot read the checkpoint {checkpoint}"),
                self.directory.open_local_copy([entry]) as local_copy,
            ):
                try:
                    arrays = _unpack_arrays(load_arrays(local_copy / entry / array_directory))
                except ChecksumError as error:
                    warnings.warn(
                        f"skipping damaged checkpoint {checkpoint}: {error}", stacklevel=1
                    )
                    continue
                template = to_arrays(initial_states)
                arrays = migrations.migrate_checkpoint(arrays, template)
                chex.assert_trees_all_equal_shapes(arrays, template)
                orbax_metadata = json.loads(
                    (local_copy / entry / _ORBAX_METADATA_FILE).read_bytes()
                )
            self.metadata, self._latest_entry = orbax_metadata["custom_metadata"], entry
            return from_arrays(arrays, initial_states)
        return initial_states

    def save(self, step: int, states: Any) -> None:
        """Commits a checkpoint, then deletes the earlier ones except for its predecessor."""
        steps_by_entry = {file["entry"]: int(file["step"]) for file in self._list_files()}
        entry = str(step)
        if entry in steps_by_entry:  # It is damaged, or a previous job is about to commit it.
            entry = f"{step}.{uuid.uuid4().hex[:8]}"
        with self.directory.open_for_writing() as path:
            save_arrays(path / entry, _pack_arrays(to_arrays(states)), self.metadata)
        earlier_entries = {name for name, other in steps_by_entry.items() if other <= step}
        self.directory.remove_entries(earlier_entries - {self._latest_entry})
        self._latest_entry = entry

    def list_committed(self) -> list[tuple[str, str]]:
        """Returns each committed checkpoint's name and subdirectory of arrays, latest first."""
        commit_files = {CHECKSUM_FILE: ""} | migrations.CHECKPOINT_COMMIT_FILES
        return [
            (file["entry"], commit_files[file["name"]])
            for file in sorted(self._list_files(), key=lambda file: -int(file["step"]))
            if file["name"] in commit_files and not file["entry"].endswith(_ORBAX_TEMPORARY_SUFFIX)
        ]

    def _list_files(self) -> list[re.Match[str]]:
        return list(filter(None, map(_CHECKPOINT_FILE.fullmatch, self.directory.iterate_files())))


def save_arrays(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, Any] | None = None
) -> None:
    """Writes an orbax checkpoint, and then its checksums in the format of `sha256sum`.

    Args:
      path: An absolute path that does not exist yet.
      arrays: The arrays, by name.
      metadata: JSON data to store as orbax's `custom_metadata`.
    """
    with _open_checkpointer() as checkpointer:
        checkpointer.save(path, arrays, custom_metadata=metadata)
    # Orbax needs only its existence, and writes the absolute path into it. Models are shared.
    write_text(path / "commit_success.txt", "")
    names = sorted(LocalDirectory(str(path)).iterate_files())
    lines = [f"{_compute_checksum(path / name)}  {name}\n" for name in names]
    write_text(path / CHECKSUM_FILE, "".join(lines))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads an orbax checkpoint, after verifying its checksums if it has any.

    Args:
      path: The absolute path of the checkpoint's directory.

    Returns:
      The arrays, by name. Nested keys are joined with dots.

    Raises:
      ChecksumError: If a file is missing or has changed.
    """
    if (path / CHECKSUM_FILE).exists():
        _verify_checksums(path)
    else:
        _verify_readable(path)
    with _open_checkpointer() as checkpointer:
        return traverse_util.flatten_dict(checkpointer.restore(path), sep=".")


def _pack_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    small = {name: x for name, x in arrays.items() if x.nbytes <= _MAX_PACKED_BYTES}
    packed = np.frombuffer(serialization.msgpack_serialize(small), np.uint8)
    return {name: x for name, x in arrays.items() if name not in small} | {_PACKED_ARRAYS: packed}


def _unpack_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if (packed := arrays.pop(_PACKED_ARRAYS, None)) is None:
        return arrays
    return arrays | serialization.msgpack_restore(packed.tobytes())


def _verify_checksums(path: Path) -> None:
    lines = (path / CHECKSUM_FILE).read_text("ascii", errors="replace").splitlines()
    if not lines:
        raise ChecksumError(f"{path.name}/{CHECKSUM_FILE} is empty")
    for line in lines:
        expected, _, name = line.partition("  ")
        if not (path / name).is_file():
            raise ChecksumError(f"{path.name}/{name} is missing")
        if _compute_checksum(path / name) != expected:
            raise ChecksumError(f"{path.name}/{name} does not match its SHA-256 checksum")


def _verify_readable(path: Path) -> None:
    """Reads each value in turn. Orbax reads concurrently, and prints a traceback per failure."""
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    store = tensorstore.KvStore.open(spec).result()
    for key in store.list().result():
        store.read(key).result()


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _open_checkpointer() -> Iterator[Any]:
    """Yields an orbax checkpointer that logs nothing and synchronizes with no other host."""
    import orbax.checkpoint as ocp

    # Every host holds all of the arrays.
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.FATAL)
    try:
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            yield checkpointer
    finally:
        logging.set_verbosity(verbosity)
