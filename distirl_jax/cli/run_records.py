"""The flags that a run records: how they are written, read back, and checked against a new run."""

import functools
import json
import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from absl.flags import FlagValues

from distirl_jax.cli import flags
from distirl_jax.config import restore_config
from distirl_jax.errors import ConfigError
from distirl_jax.storage.directories import RUN_FILE, START_FILE, translate_storage_errors
from distirl_jax.storage.records import FORMAT_VERSION, Command
from distirl_jax.storage.remote import open_directory, read_file

NO_COMMAND = "records no command, because Python code or an earlier release wrote it"
# Settings to which `sweep` gives other defaults.
_SWEEP_DEFAULTS = ("held_out", "bootstrap")
# The entries of a run's identity that describe its inputs. The others are its settings and seeds.
_INPUT_ENTRIES = (
    *("data_fingerprint", "features", "test_data", "state_coordinates"),
    *("custom_components", "optimizer", "distortion"),
)
_URL = re.compile(r"(?P<scheme>\w+://)(?:.*@)?(?P<location>[^?#]*).*", re.DOTALL)


class RunRecord(NamedTuple):
    """What a run's `run.json` or `start.json` says about how to repeat it.

    Attributes:
      path: That file.
      flags: The values of the flags that the run was given.
      identity: The entries of the run's identity that are known.
      unrecorded_inputs: The flags of inputs that the run had, but whose source it did not record.
    """

    path: str
    flags: dict[str, Any]
    identity: dict[str, Any]
    unrecorded_inputs: Collection[str] = ()


def build_command(values: FlagValues, excluded: Collection[str]) -> Command:
    """Records every flag of `train` that is set, with absolute paths and without credentials.

    Args:
      values: The flags.
      excluded: The flags that belong to one process or one output directory, and not to the run.

    Returns:
      The record, with a check that the run repeats the one that `--config` names, if any.
    """
    names = [name for name in values if values[name].present and name not in excluded]
    recorded = {name: _remove_credentials(flags.resolve_value(values[name])) for name in names}
    overridden = [name for name in names if flags.is_on_command_line(values[name])]
    check_identity = None
    if is_record(values.config):
        check_identity = functools.partial(_check_identity, read_record(values.config), overridden)
    return Command({"name": "train", "flags": recorded}, check_identity)


def is_record(path: str | None) -> bool:
    """Returns whether `--config=path` names a run's JSON file or directory, and not TOML."""
    return bool(path) and (str(path).lower().endswith(".json") or _find_record(path) is not None)


def read_record(path: str) -> RunRecord:
    """Reads a `run.json` or a `start.json`, or that of the directory `path`."""
    path = _find_record(path) or path
    with translate_storage_errors(f"{path} is not a run's {RUN_FILE} or {START_FILE}"):
        document = json.loads(read_file(path).decode("utf-8-sig"))
        if document["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{path} was written by a newer distirl_jax; upgrade to open it")
        if "replanned" in document.get("run_info", ()):
            raise ConfigError(
                f"{path} describes a replanned model, whose settings did not learn its reward; "
                "give the original run"
            )
        identity = _read_identity(path, document) if "run_info" in document else document
        if "command" in document:
            return RunRecord(path, _get_recorded_flags(document), identity)
        inferred = _infer_flags(document) if "run_info" in document else {}
        return RunRecord(path, inferred, identity, _list_inputs(document, identity))


def read_resumed_record(out: str) -> RunRecord | None:
    """Reads the `start.json` in the directory `out`, or returns None if no run started there."""
    directory = open_directory(out)
    if not directory.contains_file(START_FILE):
        return None
    # Resuming compares the whole identity later, with a message for each missing input.
    record = read_record(f"{directory}/{START_FILE}")
    return record._replace(unrecorded_inputs={"data"}.intersection(record.unrecorded_inputs))


def require_inputs(values: FlagValues, record: RunRecord) -> None:
    """Raises `ConfigError` if an input of the recorded run has no source, or has been moved."""
    missing = [x for x in record.unrecorded_inputs if x in values and not values[x].present]
    if missing:
        names = " and ".join(f"--{name}" for name in missing)
        others = "any reader options and transitions" if record.flags else "all of its other flags"
        raise ConfigError(f"{record.path} {NO_COMMAND}; add {names}, with {others}")
    for name, value in record.flags.items():
        if name not in values or not flags.is_path_flag(values[name]):
            continue
        if values[name].value == value and Path(value).is_absolute() and not Path(value).exists():
            raise ConfigError(
                f"{record.path} records --{name}={value}, which does not exist; give --{name} its "
                "new location"
            )


def _find_record(directory_path: Any) -> str | None:
    directory = open_directory(directory_path)
    names = filter(directory.contains_file, (RUN_FILE, START_FILE))
    return next((f"{directory_path.rstrip('/')}/{name}" for name in names), None)


def _remove_credentials(value: Any) -> Any:
    """Removes a URL's user name, password, query and fragment."""
    if isinstance(value, list):
        return list(map(_remove_credentials, value))
    return _URL.sub(r"\g<scheme>\g<location>", value) if isinstance(value, str) else value


def _read_identity(path: str, description: dict[str, Any]) -> dict[str, Any]:
    """Returns the `start.json` beside a `run.json` or, without it, the entries that both have."""
    fingerprint = description["run_info"].get("data_fingerprint")
    contents = open_directory(os.path.split(path)[0]).read_bytes(START_FILE)
    if contents and (identity := json.loads(contents))["data_fingerprint"] == fingerprint:
        return identity
    return {"format_version": description["format_version"], "data_fingerprint": fingerprint}


def _get_recorded_flags(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the recorded flags. One of a sweep's runs gets its own values in place of `sweep`."""
    recorded = document["command"]["flags"]
    if "sweep" not in recorded or document.get("sweep"):
        return recorded
    names = [*(item.partition("=")[0] for item in recorded["sweep"]), *_SWEEP_DEFAULTS]
    settings = _to_flag_values(document.get("config", document))
    recorded = {k: x for k, x in recorded.items() if k not in ("sweep", "slice_size")}
    return recorded | {name: settings[name] for name in names if name in settings}


def _infer_flags(description: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings and the seeds of a `run.json` that has no command."""
    from distirl_jax.storage.migrations import migrate_description

    description = migrate_description(description)
    config = restore_config(description["config"], description["explicit_settings"])
    settings = {k: x for k, x in config.explicit_settings.items() if k in config.used_settings}
    run_info = description["run_info"]
    seeds = [*run_info["seeds"], *(x["seed"] for x in run_info.get("diverged", ()))]
    return _to_flag_values(settings) | {"seed": min(seeds), "seeds": len(seeds)}


def _to_flag_values(settings: dict[str, Any]) -> dict[str, Any]:
    values = {k: list(x) if isinstance(x, tuple) else x for k, x in settings.items()}
    values["group_risk"] = dict(values.get("group_risk", ()))
    return {name: value for name, value in values.items() if value is not None}


def _list_inputs(document: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    inputs = {
        "data": True,
        "extra_data": document.get("run_info", {}).get("extra_transitions"),
        "reward_features": identity.get("features"),
        "env": identity.get("env"),
        "test_data": identity.get("test_data"),
        "state_coordinates": identity.get("state_coordinates"),
    }
    return [name for name, is_used in inputs.items() if is_used]


def _check_identity(record: RunRecord, overridden: list[str], identity: dict[str, Any]) -> None:
    """Reports how a new run differs from the recorded one, other than by the flags `overridden`.

    With no such flag, the user asked for an exact repeat, so a difference is an error.
    """
    from distirl_jax.storage.run_directory import list_identity_differences

    if record.identity["format_version"] < FORMAT_VERSION:
        message = (
            f"{record.path} is from an earlier release, whose results this one does not repeat"
        )
        warnings.warn(message, stacklevel=1)
        return
    names = identity.keys() & record.identity.keys()
    if names.intersection(overridden) - set(_INPUT_ENTRIES):  # Other defaults may follow a setting.
        names &= set(_INPUT_ENTRIES)
    compared = {k: x for k, x in identity.items() if k in names and k not in overridden}
    if differences := "; ".join(list_identity_differences(record.identity, compared)):
        if not overridden:
            raise ConfigError(
                f"cannot repeat {record.path}: it was started with {differences}. To train on the "
                "inputs as they are now, add --data"
            )
        message = f"this run differs from {record.path}, which was started with {differences}"
        warnings.warn(message, stacklevel=1)
