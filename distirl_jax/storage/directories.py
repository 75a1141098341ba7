"""The file operations that runs and models need, and their implementation on a local disk."""

import abc
import contextlib
import dataclasses
import shutil
import textwrap
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from distirl_jax.errors import DistIRLError, RunError
from distirl_jax.storage.paths import atomic_write

OWNER_FILE = ".owner"
RUN_FILE, START_FILE = "run.json", "start.json"
CHECKSUM_FILE = "checksums.sha256"
# Each is written after the other files of its directory, and marks that directory as complete.
COMMIT_FILES = CHECKSUM_FILE, RUN_FILE


class Ownership(NamedTuple):
    """A job's claim on a directory, valid while its `OWNER_FILE` contains `token`."""

    directory: Directory
    token: bytes


@dataclasses.dataclass(frozen=True)
class Directory(abc.ABC):
    """A directory that need not exist. File names are relative to it, with `/` as separator.

    Attributes:
      location: An absolute path or a URL.
      ownership: If set, writes and deletions raise `RunError` once another job has claimed the
        directory. Subdirectories inherit it.
    """

    location: str
    ownership: Ownership | None = None

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, location=f"{self.location}/{name}".rstrip("/"))

    @property
    def name(self) -> str:
        """The last component of `location`."""
        return self.location.rpartition("/")[2]

    @abc.abstractmethod
    def iterate_files(self, entries: Collection[str] | None = None) -> Iterator[str]:
        """Yields the names of all files, recursively, or only those in the top-level `entries`."""

    @abc.abstractmethod
    def read_bytes(self, name: str) -> bytes | None:
        """Returns the contents of a file, or None if it does not exist."""

    @abc.abstractmethod
    def write_bytes(self, name: str, contents: bytes) -> None:
        """Creates or replaces a file atomically."""

    @abc.abstractmethod
    def remove_entries(self, entries: Collection[str]) -> None:
        """Deletes the named files and subdirectories, if they exist."""

    @abc.abstractmethod
    def open_local_copy(
        self, entries: Collection[str] | None = None
    ) -> contextlib.AbstractContextManager[Path]:
        """Provides a local directory that has the top-level `entries` (by default, all)."""

    @abc.abstractmethod
    def upload_files(self, local_copy: Path) -> None:
        """Stores the files of a directory from `open_local_copy`, with `COMMIT_FILES` last."""

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        """Yields a local directory whose new files are stored here when the block exits."""
        self.require_ownership()
        with translate_storage_errors(f"cannot write to {self}"), self.open_local_copy(()) as path:
            path.mkdir(parents=True, exist_ok=True)
            yield path
            self.upload_files(path)

    def contains_file(self, name: str) -> bool:
        """Returns whether the top-level file `name` exists."""
        return name in self.iterate_files([name])

    def claim_ownership(self) -> Self:
        """Revokes any other job's ownership, and returns this directory with the new one."""
        token = uuid.uuid4().hex.encode()
        self.write_bytes(OWNER_FILE, token)
        return dataclasses.replace(self, ownership=Ownership(self, token))

    def require_ownership(self) -> None:
        """Raises `RunError` if another job has claimed the directory since this one did."""
        if self.ownership is None:
            return
        directory, token = self.ownership
        if directory.read_bytes(OWNER_FILE) != token:
            raise RunError(f"another job has taken over {directory}")


class LocalDirectory(Directory):
    """A directory on a mounted file system. It is its own local copy."""

    def iterate_files(self, entries: Collection[str] | None = None) -> Iterator[str]:
        root = Path(self)
        with translate_storage_errors(f"cannot read {self}"):
            for top in [root] if entries is None else [root / entry for entry in entries]:
                if top.is_file():
                    yield top.relative_to(root).as_posix()
                for parent, _, names in top.walk():
                    yield from ((parent / name).relative_to(root).as_posix() for name in names)

    def read_bytes(self, name: str) -> bytes | None:
        path = Path(self, name)
        with translate_storage_errors(f"cannot read {path}"):
            return path.read_bytes() if path.is_file() else None

    def write_bytes(self, name: str, contents: bytes) -> None:
        self.require_ownership()
        with atomic_write(Path(self, name)) as temporary_path:
            temporary_path.write_bytes(contents)

    def remove_entries(self, entries: Collection[str]) -> None:
        self.require_ownership()
        with translate_storage_errors(f"cannot write to {self}"):
            for path in (Path(self, entry) for entry in entries):
                if path.is_dir(follow_symlinks=False):
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def open_local_copy(
        self, entries: Collection[str] | None = None
    ) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(Path(self))

    def upload_files(self, local_copy: Path) -> None:
        """Does nothing, since the files were written in place."""


@contextlib.contextmanager
def translate_storage_errors(
    message: str, error_class: type[RunError] = RunError
) -> Iterator[None]:
    """Converts any exception but a `DistIRLError` to one line that starts with `message`."""
    try:
        yield
    except DistIRLError:
        raise
    except Exception as error:  # Orbax and each bucket client have exception types of their own.
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise error_class(f"{message}: {textwrap.shorten(reason, 700)}") from error
