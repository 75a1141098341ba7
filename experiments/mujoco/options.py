"""The command-line flags that the MuJoCo scripts share."""

import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from experiments import tables
from experiments.mujoco.tasks import RecordedSource

_ENV_IDS_BY_KEYWORD = {
    "halfcheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "cartpole": "CartPole-v1",
}


class Options(NamedTuple):
    """The values of the flags that `define_flags` defines."""

    output_path: Path
    seeds: range
    quick: bool

    def get_missing_seeds(self, key: tables.Row) -> range:
        """Returns the seeds after those that the result file has for `key`."""
        stored_rows = tables.read_stored_rows(self.output_path, key)
        return self.seeds[0 if stored_rows.empty else stored_rows["seed"].max() + 1 :]

    def build_jobs(
        self, measure: Callable[..., list[tables.Row]], keys: Iterable[tables.Row]
    ) -> list[tables.Job]:
        """Builds a call of `measure(key, seeds, quick)` for each key that lacks seeds."""
        return [
            functools.partial(measure, key, seeds, self.quick)
            for key in keys
            if (seeds := self.get_missing_seeds(key))
        ]


def define_flags(results_name: str) -> None:
    """Defines the flags of `Options`. The default of `--out` is the table `results_name`."""
    flags.DEFINE_integer("seeds", tables.DEFAULT_SEED_COUNT, "Number of seeds")
    flags.DEFINE_bool("quick", False, "Smoke test: tiny fits, written to a temporary file")
    tables.define_output_flag(results_name)


def parse_options() -> Options:
    """Reads the flags of `define_flags`. `--quick` never defaults to the committed results."""
    values = flags.FLAGS
    output_path = Path(values.out)
    if values.quick and not values["out"].present:
        output_path = Path(tempfile.mkdtemp(), "quick.csv")
    return Options(output_path, range(1 if values.quick else values.seeds), values.quick)


def define_workers_flag() -> None:
    """Defines `--workers`, the `worker_count` of `tables.run_jobs`."""
    flags.DEFINE_integer("workers", 1, "Number of processes", lower_bound=1)


def define_source_flags() -> None:
    """Defines `--data` and `--ranked`, the arguments of `parse_sources`."""
    flags.DEFINE_list("data", None, "Minari ids or files: SOURCE or SOURCE=ENV_ID", required=True)
    flags.DEFINE_string("ranked", None, "HalfCheetah episodes of mixed quality, never trained on")


def parse_sources(items: Iterable[str], ranking_source: str | None) -> dict[str, RecordedSource]:
    """Parses the values of `--data` and `--ranked`.

    Args:
      items: Each is SOURCE=ENV_ID, or a SOURCE whose name contains that of its environment.
      ranking_source: Episodes that evaluate the rewards learned on HalfCheetah.

    Returns:
      The sources by task name, which is the file's stem or the Minari id.
    """
    sources = {}
    for item in items:
        source, _, env_id = item.partition("=")
        env_id = env_id or _infer_env_id(source)
        task_name = Path(source).stem if Path(source).is_file() else source
        sources[task_name] = RecordedSource(
            source, env_id, ranking_source if env_id == "HalfCheetah-v5" else None
        )
    return sources


def _infer_env_id(source: str) -> str:
    for keyword, env_id in _ENV_IDS_BY_KEYWORD.items():
        if keyword in source.lower():
            return env_id
    raise app.UsageError(f"--data: cannot infer the environment of {source}; write {source}=ENV_ID")
