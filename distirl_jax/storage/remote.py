"""Directories in object stores, where a single object is atomic but there is no rename or lock."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from distirl_jax.errors import RunError
from distirl_jax.storage.directories import (
    COMMIT_FILES,
    Directory,
    LocalDirectory,
    translate_storage_errors,
)
from distirl_jax.storage.paths import PathLike

_SCHEMES = ("gs://", "s3://", "az://")


def open_directory(path: PathLike) -> Directory:
    """Returns the `Directory` for a local path or a bucket URL, without creating it."""
    if isinstance(path, Directory):
        return path
    location = os.fspath(path)
    if "://" not in location:
        return LocalDirectory(str(Path(location).expanduser().resolve()))
    if not location.startswith(_SCHEMES):
        raise RunError(f"{location}: a bucket URL starts with one of {', '.join(_SCHEMES)}")
    return BucketDirectory(location.rstrip("/"))


def read_file(path: str) -> bytes:
    """Returns the contents of a local file or a bucket's object, or raises `RunError`."""
    parent, name = os.path.split(path)
    if (contents := open_directory(parent).read_bytes(name)) is None:
        raise RunError(f"{path}: no such file")
    return contents


class BucketDirectory(Directory):
    """The objects under a URL prefix.

    A job that loses ownership can still have one upload or one deletion in progress. The writes
    are conditional, so that such an upload cannot replace an object of the new owner.
    """

    def iterate_files(self, entries: Collection[str] | None = None) -> Iterator[str]:
        if entries is not None and not entries:
            return
        prefix = f"{self.location.partition('://')[2]}/"
        with translate_storage_errors(f"cannot read {self}"):
            keys = [key.lstrip("/") for key in self._get_file_system().find(self.location)]
        names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
        directories = {str(parent) for name in names for parent in PurePosixPath(name).parents}
        for name in names:
            # Consoles and sync tools store an empty marker object for each directory.
            is_marker = name in directories or name.rpartition("/")[2] == ""
            if not is_marker and (entries is None or _is_within(name, entries)):
                yield name

    def read_bytes(self, name: str) -> bytes | None:
        url = f"{self}/{name}"
        with translate_storage_errors(f"cannot read {url}"), contextlib.suppress(FileNotFoundError):
            return self._get_file_system().cat_file(url)
        return None

    def write_bytes(self, name: str, contents: bytes) -> None:
        self.require_ownership()
        self._write_object(f"{self}/{name}", contents)

    def remove_entries(self, entries: Collection[str]) -> None:
        names = sort_for_upload(self.iterate_files(entries))[::-1]
        if names:
            self.require_ownership()  # After the listing, which then has no file of a new owner.
        for name in names:
            with (
                translate_storage_errors(f"cannot delete {self}/{name}"),
                contextlib.suppress(FileNotFoundError),
            ):
                self._get_file_system().rm_file(f"{self}/{name}")

    @contextlib.contextmanager
    def open_local_copy(self, entries: Collection[str] | None = None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_copy = Path(temporary_directory).resolve()
            for name in self.iterate_files(entries):
                path = (local_copy / name).resolve()  # An object's name may contain "..".
                contents = self.read_bytes(name)
                if contents is not None and path.is_relative_to(local_copy):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(contents)
            yield local_copy

    def upload_files(self, local_copy: Path) -> None:
        names = sort_for_upload(LocalDirectory(str(local_copy)).iterate_files())
        for index, name in enumerate(names):
            if index == 0 or name.endswith(COMMIT_FILES):
                self.require_ownership()
            self._write_object(f"{self}/{name}", (local_copy / name).read_bytes())

    def _write_object(self, url: str, contents: bytes) -> None:
        with translate_storage_errors(f"cannot write to {url}"):
            try:
                self._create_or_replace_object(url, contents)
            except OSError:  # Another job's request may have changed or deleted the object.
                self.require_ownership()
                self._create_or_replace_object(url, contents)

    def _create_or_replace_object(self, url: str, contents: bytes) -> None:
        try:
            self._get_file_system().pipe_file(url, contents, mode="create")
        except FileExistsError:
            self._replace_object(url, contents)

    def _replace_object(self, url: str, contents: bytes) -> None:
        """Overwrites an object. On GCS, only if it has not changed since the ownership check."""
        file_system = self._get_file_system()
        generation = file_system.info(url).get("generation")
        self.require_ownership()
        condition = {"if_generation_match": generation} if generation else {}
        file_system.pipe_file(url, contents, **condition)

    def _get_file_system(self) -> Any:
        from etils.epath.backend import fsspec_backend

        file_system = fsspec_backend.fs(self.location)
        # By default listings never expire, which would hide the writes of other processes.
        file_system.invalidate_cache()
        return file_system


def sort_for_upload(names: Iterable[str]) -> list[str]:
    """Orders file names so that each of `COMMIT_FILES` follows the files that it covers."""
    return sorted(names, key=lambda name: (name.endswith(COMMIT_FILES), -name.count("/"), name))


def _is_within(name: str, entries: Collection[str]) -> bool:
    return any(name == entry or name.startswith(f"{entry}/") for entry in entries)
