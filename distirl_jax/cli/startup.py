"""Process-wide settings that shorten a command: JAX's persistent cache and garbage collection."""

import atexit
import contextlib
import gc
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from absl.flags import FlagValues

_CACHE_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_CACHE_DEFAULTS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(256 * 2**20),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
}
_READ_ERROR, _WRITE_ERROR = (
    f"Error {x} persistent compilation cache" for x in ("reading", "writing")
)
_MULTI_HOST_FLAGS = "coordinator", "detect_hosts"
# Imports and traces allocate millions of long-lived objects, and every collection visits them.
_GC_THRESHOLD = 3_000_000


@contextlib.contextmanager
def configure_process(values: FlagValues) -> Iterator[None]:
    """Runs a command with a higher threshold for garbage collection and the default cache.

    It changes nothing if JAX is already imported, because the process is then another program's.
    """
    is_own_process = "jax" not in sys.modules
    if is_own_process:
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)  # Skips the collections of the interpreter's shutdown.
    # Only process 0 writes entries, so it alone would skip the autotuning that GPU hosts share.
    is_multi_host = any(name in values and values[name].value for name in _MULTI_HOST_FLAGS)
    uses_cache = is_own_process and not is_multi_host
    with use_default_cache() if uses_cache else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def use_default_cache() -> Iterator[None]:
    """Points JAX, which must not be imported yet, to a size-limited cache of the user's own.

    JAX's environment variables take precedence. A failure of this cache is not reported: the
    program is compiled instead.
    """
    directory = None if _CACHE_DIRECTORY_VARIABLE in os.environ else _create_cache_directory()
    if directory is None:
        yield
        return
    for name, value in (_CACHE_DEFAULTS | {_CACHE_DIRECTORY_VARIABLE: str(directory)}).items():
        os.environ.setdefault(name, value)
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        if str(message).startswith(_READ_ERROR):
            _clear_cache(directory)  # JAX never overwrites an entry, even a truncated one.
        elif not str(message).startswith(_WRITE_ERROR):
            show_warning(message, *arguments, **keywords)

    with warnings.catch_warnings():
        warnings.showwarning = handle_warning
        yield


def _create_cache_directory() -> Path | None:
    """Returns None unless only this user can write to the directory, since its entries are code."""
    try:
        directory = platformdirs.user_cache_path("distirl_jax", appauthor=False)
        directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError, RuntimeError:  # The latter if the user has no home directory.
        return None
    is_private = os.name != "posix" or (
        status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return directory if is_private and os.access(directory, os.W_OK) else None


def _clear_cache(directory: Path) -> None:
    with contextlib.suppress(OSError):
        for path in [*directory.glob("*-cache"), *directory.glob("*-atime")]:
            path.unlink(missing_ok=True)
