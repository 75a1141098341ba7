"""Evaluate a model by its returns in an environment, or on recorded episodes."""

from typing import Any

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, source
from distirl_jax.cli.results import Result
from distirl_jax.errors import ConfigError


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "run", "The directory of a saved model")
    flags.define_rollout_flags(values)
    source.define_flags(values, required=False)


def run(values: FlagValues) -> Result:
    if not (values.env or values.data):
        raise ConfigError(
            "give --env to run the policy, or --data to evaluate it on recorded episodes"
        )
    options = flags.parse_rollout_flags(values)
    model, texts = distirl.load(values.run), []
    data: dict[str, Any] = {}
    if values.data:
        data["assessment"] = distirl.assess(model, source.load_data(values), group=values.group)
        texts.append(data["assessment"].summary())
    if values.env:
        result = distirl.evaluate(model, values.env, **options)
        statistics = {name: getattr(result, name) for name in ("mean", "interval", "iqm")}
        data["evaluation"] = {"env": values.env, **statistics, "cvar": result.cvar()} | vars(result)
        texts.append(result.summary())
    return Result("\n\n".join(texts), data)
