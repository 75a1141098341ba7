"""The entry point: selects the command, parses its flags and prints errors as one line."""

import contextlib
import importlib
import re
import signal
import sys
import warnings
from collections.abc import Sequence

from absl import flags

import distirl_jax
from distirl_jax.cli.config_files import apply_config_files
from distirl_jax.cli.flags import define_common_flags, format_help, require_flags
from distirl_jax.cli.results import Result, format_json
from distirl_jax.cli.startup import configure_process
from distirl_jax.errors import ConfigError, ConvergenceWarning, DistIRLError

_FAILURE_STATUS = 3
_BYTE_ORDER_MARK = "\ufeff"
# Each is a module with a one-line docstring, `define_flags(values)` and `run(values)`, which
# returns a `Result`, or None in a process that prints nothing.
_COMMAND_NAMES = "demo inspect train report evaluate compare score replan contrast export collect"
COMMANDS = {
    name: importlib.import_module(f"distirl_jax.cli.{name}") for name in _COMMAND_NAMES.split()
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. Invalid input exits with status 2."""
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # Each command either refuses an unconverged fit or says so in its result.
            warnings.simplefilter("ignore", ConvergenceWarning)
            _run_command(list(sys.argv[1:] if arguments is None else arguments))
    except (DistIRLError, flags.Error, OSError) as error:
        print("distirl:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        print("distirl: interrupted", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if interrupt.args else signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _raise_interrupt(signal_number: int, _: object) -> None:
    """Makes preemption unwind as Ctrl-C does."""
    raise KeyboardInterrupt(signal_number)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    text = re.sub(r"\x1b\[\d+m|WARN: ", "", str(message))  # Gymnasium adds these.
    print("warning:", text, file=sys.stderr)


def _run_command(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "help"):
        print("usage: distirl COMMAND [--FLAG=VALUE ...]\n")
        print(*(f"  {key:10}{command.__doc__}" for key, command in COMMANDS.items()), sep="\n")
        print("\n`distirl COMMAND --help` lists a command's flags.")
        return
    if name == "--version":
        print(distirl_jax.__version__)
        return
    if name not in COMMANDS:
        raise ConfigError(f"unknown command {name!r}; choose from {', '.join(COMMANDS)}")

    command, values = COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    define_common_flags(values)
    if {"--help", "-h"} & set(arguments):
        print(f"usage: distirl {name} [--FLAG=VALUE ...]\n\n{command.__doc__}\n")
        print(format_help(values))
        return
    _parse_arguments(values, arguments)
    apply_config_files(values, name)
    require_flags(values)
    # With `--json`, whatever else is printed, even by a library or an environment, is progress.
    stream = sys.stderr if values.json else sys.stdout
    with contextlib.redirect_stdout(stream), configure_process(values):
        result = command.run(values)
    if result is not None:
        _print_result(result, as_json=values.json)


def _parse_arguments(values: flags.FlagValues, arguments: list[str]) -> None:
    try:
        lines = values.read_flags_from_files(arguments)
        # absl reads a byte order mark as part of a flag file's first line.
        lines = [x for x in lines if not x.startswith(f"{_BYTE_ORDER_MARK}#")]
        positional = values([x.removeprefix(_BYTE_ORDER_MARK) for x in lines])[1:]
    except UnicodeDecodeError:
        raise ConfigError("--flagfile is not UTF-8 text") from None
    except ValueError as error:  # absl raises it for `--noFLAG=VALUE`.
        raise ConfigError(str(error)) from None
    if positional:
        raise ConfigError(f"unexpected argument {positional[0]!r}; flags are written --FLAG=VALUE")


def _print_result(result: Result, *, as_json: bool) -> None:
    if result.text or as_json:
        print(format_json(result.data) if as_json else result.text)
    if result.failure:
        print("distirl:", result.failure, file=sys.stderr)
        sys.exit(_FAILURE_STATUS)
