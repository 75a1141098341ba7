"""Write a run's report: one HTML page with its figures and diagnostics."""

from typing import Any

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags
from distirl_jax.cli.results import Result
from distirl_jax.errors import ConfigError


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "run", "The directory of a saved model")
    flags.define_flag(values, "out", str, "A new file, in place of report.html in that directory")
    flags.define_flag(values, "figures", str, "png or pdf: also write each figure as a file")
    flags.define_repeatable_flag(values, "pair", "STATE,ACTION: labels of a reward density to plot")


def run(values: FlagValues) -> Result:
    pairs = _parse_pairs(distirl.load(values.run), values.pair) if values.pair else None
    path = distirl.report(values.run, values.out, figures=values.figures, pairs=pairs)
    return Result(f"Report: {path}", {"report": path})


def _parse_pairs(model: distirl.Model, texts: list[str]) -> list[tuple[Any, Any]]:
    if not model.encoders.finite:
        raise ConfigError("--pair requires labels; pass vectors to report(pairs=...) in Python")
    states, actions = ({str(x): x for x in labels} for labels in model.encoders.labels)

    def parse_pair(text: str) -> tuple[Any, Any]:
        # A label may contain a comma, so every split is tried.
        for comma in (i for i, character in enumerate(text) if character == ","):
            if text[:comma] in states and text[comma + 1 :] in actions:
                return states[text[:comma]], actions[text[comma + 1 :]]
        raise ConfigError(f"--pair expects STATE,ACTION in the data's labels, got {text!r}")

    return [parse_pair(text) for text in texts]
