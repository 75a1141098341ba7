"""The stored form of a model and of the command that trained it, as plain data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # `--help` imports this module.
    import numpy as np

FORMAT_VERSION = 4

type Arrays = dict[str, np.ndarray]


class ModelRecord(NamedTuple):
    """The contents of a model's files.

    Attributes:
      description: `run.json`: the format version, the settings, the encoders and `run_info`.
      weights: `weights/`: the agents' arrays by their path, stacked over seeds.
      diagnostics: `diagnostics.json`.
      dynamics: `transitions.npz`, for an exact fit.
      coverage: `footprint.npz`.
      baseline: `cloned/`.
    """

    description: dict[str, Any]
    weights: Arrays
    diagnostics: dict[str, Any]
    dynamics: Arrays | None
    coverage: Arrays | None
    baseline: ModelRecord | None


class Command(NamedTuple):
    """The command that starts or resumes a run.

    Attributes:
      description: Its `name` and `flags`, stored as `command` in `start.json` and `run.json`. It
        has local paths, so it is no part of a `Model`, and `save` and `export` never copy it.
      check_identity: Called with the run's identity before anything is trained or written.
    """

    description: dict[str, Any]
    check_identity: Callable[[dict[str, Any]], None] | None = None
