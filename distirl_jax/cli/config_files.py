"""Reads `--config`, and the flags of a run that `--resume` continues, into a command's flags."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from distirl_jax.cli import run_records, source
from distirl_jax.errors import ConfigError
from distirl_jax.storage.directories import translate_storage_errors
from distirl_jax.storage.remote import read_file

# Repeatable flags whose items are KEY=VALUE, with the function that splits an item.
_KEYED_FLAGS = {"group_risk": str.rpartition, "sweep": str.partition}
# A resumed job may have other hardware, so a command that has its own `--data` chooses these too.
_LAYOUT_FLAGS = ("devices", "parallel")


def apply_config_files(values: flags.FlagValues, command_name: str) -> None:
    """Sets the flags that the command line omits: from `--config`, then from a resumed run.

    Args:
      values: The command's flags, after the command line has been parsed.
      command_name: Only `train` takes all of a run's flags. To other commands, `seed` and
        `episodes` mean something else, so they take only the data source and reader options.
    """
    if run_records.is_record(values.config):
        _apply_repeated_run(values, command_name)
    elif values.config is not None:
        _apply_flags(values, _read_toml(values.config), values.config)
    if "resume" in values and values.resume and values.out:
        _apply_resumed_run(values)


def _apply_repeated_run(values: flags.FlagValues, command_name: str) -> None:
    record = run_records.read_record(values.config)
    if not record.flags:
        raise ConfigError(f"{record.path} {run_records.NO_COMMAND}; give a finished run's run.json")
    source_names = [name for name in source.FLAG_NAMES if name in values]
    _apply_record(values, record, record.flags if command_name == "train" else source_names)


def _apply_resumed_run(values: flags.FlagValues) -> None:
    if record := run_records.read_resumed_record(values.out):
        excluded = _LAYOUT_FLAGS if values.data else ()
        _apply_record(values, record, [name for name in record.flags if name not in excluded])
    elif not values.data:
        raise ConfigError(f"{values.out} has no run to resume; to start one, add --data")


def _read_toml(path: str) -> dict[str, Any]:
    if Path(path).is_dir():  # So is the empty path.
        raise ConfigError(f"--config={path} is neither a file nor the directory of a run")
    with translate_storage_errors(f"--config={path} is not valid TOML"):
        return tomllib.loads(read_file(path).decode("utf-8-sig"))


def _apply_record(
    values: flags.FlagValues, record: run_records.RunRecord, names: Collection[str]
) -> None:
    _apply_flags(values, {k: x for k, x in record.flags.items() if k in names}, record.path)
    run_records.require_inputs(values, record)


def _apply_flags(values: flags.FlagValues, entries: Mapping[str, Any], path: str) -> None:
    """Parses each entry as the argument of its flag, unless that flag has been set already."""
    overridden = {name for name in values if values[name].present}
    swept = {_get_key("sweep", item) for item in values.sweep} if "sweep" in values else set()
    for name, value in entries.items():
        if name not in values:
            (closest,) = difflib.get_close_matches(name, values, n=1, cutoff=0)
            raise ConfigError(f"{path}: unknown flag {name!r}; the closest is {closest!r}")
        if name == "config":
            raise ConfigError(f"{path}: one config file cannot include another")
        flag = values[name]
        arguments = _format_arguments(value, is_repeatable=isinstance(flag, flags.MultiFlag))
        if name in _KEYED_FLAGS:
            keys = {_get_key(name, item) for item in flag.value or ()}
            if name == "sweep":  # One value overrides a sweep, except that group risks add up.
                keys |= overridden - _KEYED_FLAGS.keys()
            arguments = [item for item in arguments if _get_key(name, item) not in keys]
        elif name in overridden | swept:
            continue
        try:
            for argument in arguments:
                flag.parse(argument)
        except flags.Error as error:
            raise ConfigError(f"{path}: {error}") from None


def _get_key(name: str, item: str) -> str:
    return _KEYED_FLAGS[name](item, "=")[0]


def _format_arguments(value: Any, *, is_repeatable: bool) -> list[str]:
    """Returns the argument of each occurrence of a flag, as the command line would have it."""
    if is_repeatable and isinstance(value, dict):
        return [f"{key}={_join_items(item, ',x')}" for key, item in value.items()]
    if is_repeatable and isinstance(value, list):
        return list(map(str, value))
    return [_join_items(value, ",:")]


def _join_items(value: Any, separators: str) -> str:
    """Joins nested lists, with one of `separators` for each level."""
    if not (isinstance(value, list) and separators):
        return str(value)
    return separators[0].join(_join_items(item, separators[1:]) for item in value)
