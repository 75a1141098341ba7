"""Flags that commands share, and a flag for every setting of Config."""

import dataclasses
import inspect
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

from absl import flags

from distirl_jax.config import Config, get_setting_field
from distirl_jax.data.options import ReaderOptions
from distirl_jax.errors import ConfigError
from distirl_jax.registry import get_algorithm_specs
from distirl_jax.settings import SETTING_GROUPS, get_setting_names

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


@dataclasses.dataclass(frozen=True)
class InputPath:
    """The type of a flag that names an input file or directory, or else one of `keywords`."""

    keywords: Collection[str] = ()


class _StringFlag(flags.Flag):
    """absl's own validators would run before `--config` can supply a required flag."""

    def __init__(self, name: str, help_text: str, path: InputPath | None, required: bool) -> None:
        help_text += " (required)" if required else ""
        super().__init__(flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, help_text)
        self.path, self.required = path, required


def define_flag(values: flags.FlagValues, name: str, default: Any, help_text: str) -> None:
    """Defines a flag with the type of `default`. If `default` is a type, the default is None.

    A flag that names an input takes an `InputPath` as `default`, so that a run can find the input
    from any working directory.
    """
    if isinstance(default, InputPath):
        values[name] = _StringFlag(name, help_text, default, required=False)
        return
    flag_type, default = (default, None) if isinstance(default, type) else (type(default), default)
    if flag_type is tuple:
        default = ",".join(map(str, default))
    _DEFINERS[flag_type](name, default, help_text, flag_values=values)


def define_required_flag(
    values: flags.FlagValues, name: str, help_text: str, path: InputPath | None = None
) -> None:
    """Defines a string flag that must not be empty. With `path`, it names an input."""
    values[name] = _StringFlag(name, help_text, path, required=True)


def define_repeatable_flag(values: flags.FlagValues, name: str, help_text: str) -> None:
    """Defines a string flag whose value is the list of its occurrences."""
    flags.DEFINE_multi_string(name, [], help_text, flag_values=values)
    values[name].help = f"{help_text}; repeatable"  # Replaces absl's longer suffix.


def define_common_flags(values: flags.FlagValues) -> None:
    """Defines the flags that every command has. absl itself expands `--flagfile`."""
    help_text = "A TOML file of flags, or a run's run.json or directory; other flags override it"
    define_flag(values, "config", str, help_text)
    define_flag(values, "flagfile", str, "A text file with one --FLAG=VALUE on each line")
    define_flag(values, "json", False, "Print the result as JSON")


def define_mdp_flags(values: flags.FlagValues) -> None:
    """Defines the flags that describe a finite MDP."""
    define_flag(
        values,
        "transitions",
        InputPath(("counted", "next_state")),
        "For exact fits: counted, next_state, an .npy of [state, action, next state], or a table "
        "with the columns state, action, next_state and probability",
    )
    define_flag(
        values,
        "impossible",
        InputPath(("stay", "untried")),
        "Masked actions: stay, untried, or a table of state, action",
    )


def define_rollout_flags(values: flags.FlagValues) -> None:
    """Defines the flags of an evaluation in an environment."""
    define_flag(values, "env", str, "A Gymnasium id, such as Hopper-v5")
    define_flag(values, "episodes", 20, "Episodes for each policy in that environment")
    define_flag(values, "seed", 1000, "Reset seed of the first episode")
    define_flag(values, "group", str, "The group whose policy is used, if the model has several")


def parse_rollout_flags(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the keyword arguments of `evaluate`."""
    require_flag_dependency(values, ("episodes", "seed"), "env")
    return get_flag_values(values, "episodes", "seed", "group")


def get_flag_values(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """Returns the values of the flags `names`, as keyword arguments."""
    return {name: values[name].value for name in names}


def is_path_flag(flag: flags.Flag) -> bool:
    """Returns whether `flag` was defined with an `InputPath`."""
    return isinstance(flag, _StringFlag) and flag.path is not None


def is_on_command_line(flag: flags.Flag) -> bool:
    """Returns whether the command line or a `--flagfile` set `flag`, and not only `--config`."""
    return not flag.using_default_value


def resolve_value(flag: flags.Flag) -> Any:
    """Returns a flag's value, with an input's path made absolute. A Minari id is no path."""
    if isinstance(flag, _StringFlag) and flag.path and flag.value not in ("", *flag.path.keywords):
        path = Path(str(flag.value)).expanduser()
        # Symbolic links are kept: their names may have the extension that selects the reader.
        return str(path.absolute()) if path.exists() else flag.value
    return flag.value


def require_flags(values: flags.FlagValues) -> None:
    """Raises `ConfigError` if a required flag is missing or empty."""
    for name in values:
        flag = values[name]
        if isinstance(flag, _StringFlag) and flag.required and not flag.value:
            raise ConfigError(f"--{name} is required")


def require_flag_dependency(
    values: flags.FlagValues, names: Collection[str], required: str
) -> None:
    """Raises `ConfigError` if one of the flags `names` is given without the flag `required`."""
    for name in names:
        if values[name].present and not values[required].present:
            raise ConfigError(f"--{name} needs --{required}")


def define_config_flags(values: flags.FlagValues, names: Collection[str] = ()) -> None:
    """Defines a flag for each setting of `Config`, or for those in `names`."""
    for field in dataclasses.fields(Config):
        if names and field.name not in names:
            continue
        help_text = field.metadata["help"]
        if field.name == "group_risk":
            define_repeatable_flag(values, field.name, help_text)
        else:
            if choices := _get_choices(field):
                help_text += f": one of {', '.join(choices)}"
            define_flag(values, field.name, field.default, help_text)


def _get_choices(field: dataclasses.Field) -> list[str]:
    if field.name == "algorithm":
        return [spec.name for spec in get_algorithm_specs() if not spec.requires_environment]
    return [choice for choice in get_args(field.type) if isinstance(choice, str)]


def parse_config(values: flags.FlagValues, **overrides: Any) -> Config:
    """Builds a `Config` from the flags that were given, so that the preset supplies the rest."""
    fields = [x for x in dataclasses.fields(Config) if x.name in values and values[x.name].present]
    return Config(
        **{field.name: _parse_setting(field, values[field.name].value) for field in fields}
        | overrides
    )


def parse_sweep(values: flags.FlagValues) -> dict[str, list[Any]]:
    """Parses each `--sweep=FIELD=V1,V2`. Within one value, a list is written 64x64."""
    grid = {}
    for item in values.sweep:
        name, _, value_list = item.partition("=")
        field = get_setting_field(name)
        if not value_list:
            raise ConfigError(f"--sweep expects FIELD=V1,V2, got {item!r}")
        if name in grid or (values[name].present and name != "group_risk"):
            raise ConfigError(f"{name} is given twice; list all of its values in one --sweep")
        grid[name] = [
            _parse_sweep_value(values, field, text.strip()) for text in value_list.split(",")
        ]
    return grid


def _parse_sweep_value(values: flags.FlagValues, field: dataclasses.Field, text: str) -> Any:
    if field.name == "group_risk":
        return _parse_setting(field, [*values.group_risk, text])
    if isinstance(field.default, tuple):
        return _parse_setting(field, text.split("x"))
    try:
        return values[field.name].parser.parse(text)
    except ValueError:
        raise ConfigError(f"--sweep: {text!r} is not a valid value for {field.name}") from None


def format_help(values: flags.FlagValues) -> str:
    """Formats the command's own flags, then the readers' options, then each group of settings."""
    titles = {field.name: "Reading the data" for field in dataclasses.fields(ReaderOptions)}
    for group in SETTING_GROUPS:
        title = inspect.cleandoc(group.__doc__ or "").partition(".")[0]
        titles |= dict.fromkeys(get_setting_names(group), title)
    sections: dict[str, list[str]] = {}
    for name in values:
        sections.setdefault(titles.get(name, "Flags"), []).append(_format_flag(values[name]))
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())


def _format_flag(flag: flags.Flag) -> str:
    default = (flag.default_as_str or "").strip("'[]")
    usage = f"--{flag.name}={default}" if default else f"--{flag.name}"
    return f"  {usage}\n" + textwrap.indent(textwrap.fill(flag.help, 90), " " * 6)


def _parse_setting(field: dataclasses.Field, value: Any) -> Any:
    if field.name == "group_risk":
        for item in value:
            if "=" not in item:
                raise ConfigError(f"--group_risk expects NAME=RISK, got {item!r}")
        return dict(item.rsplit("=", 1) for item in value)
    if not isinstance(field.default, tuple):
        return value
    item_type = type(field.default[0])
    try:
        return tuple(map(item_type, value))
    except ValueError:
        raise ConfigError(
            f"--{field.name} expects a list of {item_type.__name__}, got {value}"
        ) from None
