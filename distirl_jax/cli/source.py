"""The flags that select a source of demonstrations and its reader options."""

import dataclasses
from typing import Any

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags
from distirl_jax.data.options import ReaderOptions

_OPTION_FIELDS = dataclasses.fields(ReaderOptions)
FLAG_NAMES = ("data", *(field.name for field in _OPTION_FIELDS))


def define_flags(values: FlagValues, *, required: bool = True) -> None:
    """Defines `--data` and one flag for each reader option."""
    help_text = "An .npz, .npy, HDF5 or table file; a directory; or a Minari id"
    if required:
        flags.define_required_flag(values, "data", help_text, flags.InputPath())
    else:
        flags.define_flag(values, "data", flags.InputPath(), help_text)
    for field in _OPTION_FIELDS:
        kind = flags.InputPath() if field.name == "metadata" else field.metadata["kind"]
        flags.define_flag(values, field.name, str if kind is list else kind, field.metadata["help"])


def load_data(values: FlagValues, flag_name: str = "data") -> distirl.Demonstrations:
    """Loads the source that the flag `flag_name` names, with the reader options."""
    return distirl.load_demonstrations(values[flag_name].value, **_get_reader_options(values))


def load_extra_data(values: FlagValues) -> distirl.Demonstrations | None:
    """Loads `--extra_data`, if set, with the reader options that apply to it."""
    from distirl_jax.data import extra_data

    if values.extra_data is None:
        return None
    return extra_data.load_extra_data(values.extra_data, _get_reader_options(values))


def _get_reader_options(values: FlagValues) -> dict[str, Any]:
    return {field.name: values[field.name].value for field in _OPTION_FIELDS}
