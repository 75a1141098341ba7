"""`sweep`: fits every combination of some settings' values, with every seed, in few programs."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import optax
import pandas as pd

from distirl_jax import distributed
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.errors import ConfigError, DivergenceError
from distirl_jax.inference.model import Model
from distirl_jax.networks import Networks
from distirl_jax.pipeline import fit_configs, split_arguments
from distirl_jax.storage.models import SWEEP_TABLE

_MAX_COMBINATIONS = 10_000
_OPTIMIZER_SETTINGS = (
    *("critic_learning_rate", "policy_learning_rate", "reward_learning_rate"),
    *("policy_weight_decay", "reward_weight_decay", "schedule"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The result of `sweep`.

    Attributes:
      settings: Each combination of the swept values.
      models: The model of each combination, or None if all of its seeds diverged.
      table: A row for each combination and seed.
    """

    settings: list[dict[str, Any]]
    models: list[Model | None] = dataclasses.field(repr=False)
    table: pd.DataFrame = dataclasses.field(repr=False)

    def model(self, **values: Any) -> Model:
        """Looks up a model.

        Args:
          **values: Swept values that identify exactly one combination.

        Returns:
          That combination's model.
        """
        matches = [
            model
            for combination, model in zip(self.settings, self.models, strict=True)
            if all(combination.get(name) == value for name, value in values.items())
        ]
        if len(matches) != 1:
            raise ConfigError(f"{len(matches)} of the sweep's combinations have {values}, not one")
        if matches[0] is None:
            raise DivergenceError(f"every seed of {values} diverged")
        return matches[0]

    def summary(self) -> str:
        """Returns a table of each combination's final metrics, averaged over its seeds."""
        runs = self.table.drop(columns=[*self.settings[0], "seed"]).groupby("folder")
        means = runs.mean().assign(diverged=runs["diverged"].sum())
        table = means.reset_index().to_string(index=False, float_format="{:.4g}".format, na_rep="")
        return f"Final metrics, averaged over the seeds that did not diverge:\n{table}"


def sweep(
    demos: Demonstrations,
    config: Config | None = None,
    over: Mapping[str, Iterable[Any]] | None = None,
    **arguments: Any,
) -> Sweep:
    """Fits `config` with each combination of values. Those of equal shapes share one program.

    Args:
      demos: The demonstrations.
      config: The other settings. `held_out` and `bootstrap` are 0 unless it sets them explicitly.
      over: Settings and their values, such as `{"risk": ["neutral", "cvar:0.1"]}`.
      **arguments: Those of `fit`, and `slice_size`: the maximum number of combinations to train at
        once, by default as many as fit in memory. In `out`, each combination is an ordinary run.

    Returns:
      The models, and a table of their final metrics.
    """
    combinations = _expand_combinations(over)
    _require_sweepable(combinations[0].keys(), arguments)
    options, problem_arguments = split_arguments(arguments)
    shared: dict[str, Any] = {"held_out": 0.0, "bootstrap": 0}
    shared |= (config or Config()).explicit_settings
    configs = [Config(**shared | combination) for combination in combinations]
    if len(set(configs)) < len(configs):
        raise ConfigError("a sweep lists the same value twice")

    labels = [{k: _format_value(getattr(x, k)) for k in combinations[0]} for x in configs]
    named_configs = {_format_run_name(i, labels): config for i, config in enumerate(configs)}
    with fit_configs(demos, named_configs, options, problem_arguments, labels) as (results, root):
        models = [_get_model_or_warn(*pair) for pair in zip(named_configs, results, strict=True)]
        table = pd.DataFrame(
            label | {"seed": seed, "folder": name} | _get_seed_results(model, seed)
            for label, name, model in zip(labels, named_configs, models, strict=True)
            for seed in options.seed_range
        )
        if root:
            distributed.run_on_primary(lambda: root.write_table(SWEEP_TABLE, table))
    if not any(models):
        raise DivergenceError("every seed of every combination diverged; lower the learning rates")
    return Sweep(combinations, models, table)


def _expand_combinations(over: Mapping[str, Iterable[Any]] | None) -> list[dict[str, Any]]:
    if not isinstance(over, Mapping) or not over:
        raise ConfigError(
            'over must map settings to values, as in {"risk": ["neutral", "cvar:0.1"]}'
        )
    axes = {}
    for name, values in over.items():
        is_collection = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        axes[name] = list(values) if is_collection else []
        if not axes[name]:
            raise ConfigError(f"a sweep requires a list of values for {name}, not {values!r}")
    if (count := math.prod(map(len, axes.values()))) > _MAX_COMBINATIONS:
        raise ConfigError(
            f"{count:,} combinations are over a sweep's limit of {_MAX_COMBINATIONS:,}"
        )
    return [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]


def _require_sweepable(names: Iterable[str], arguments: Mapping[str, Any]) -> None:
    """Raises `ConfigError` if a custom component replaces a swept setting."""
    replaced_by = {"risk": "distortion", "reward_family": "family"}
    replaced_by = {k: x for k, x in replaced_by.items() if arguments.get(x) is not None}
    if isinstance(networks := arguments.get("networks"), Networks):
        replaced_by |= {f"{k}_layers": "networks" for k, x in networks._asdict().items() if x}
    if isinstance(arguments.get("optimizer"), optax.GradientTransformation):
        replaced_by |= dict.fromkeys(_OPTIMIZER_SETTINGS, "optimizer")
    for name in names:
        if name in replaced_by:
            raise ConfigError(f"{name} cannot be swept, because {replaced_by[name]}= replaces it")


def _get_model_or_warn(name: str, result: Model | DivergenceError) -> Model | None:
    if isinstance(result, Model):
        return result
    warnings.warn(f"{name} has no model: {result}", stacklevel=1)
    return None


def _get_seed_results(model: Model | None, seed: int) -> dict[str, Any]:
    if model is None or seed not in model.run_info["seeds"]:
        return {"diverged": True}
    # The prefix keeps a metric apart from a setting of the same name.
    metrics = {f"final_{k}": x for k, x in model.run_info["final_metrics"][str(seed)].items()}
    if held_out := model.diagnostics["held_out"]:
        metrics["held_out_log_likelihood"] = held_out["log_likelihood"]
    if "converged" in model.diagnostics:
        metrics["converged"] = model.diagnostics["converged"]
    return {"diverged": False} | metrics


def _format_value(value: Any) -> Any:
    """Formats a setting for one cell of a table: layers as 64x64, group risks as NAME=RISK."""
    if not isinstance(value, tuple):
        return value
    if any(isinstance(item, tuple) for item in value):
        return " ".join(map("=".join, value))
    return "x".join(map(str, value))


def _format_run_name(index: int, labels: list[dict[str, Any]]) -> str:
    text = ",".join(f"{name}={value}" for name, value in labels[index].items())
    sanitized = re.sub(r"[^\w=,.+-]", "_", text, flags=re.ASCII)[:120]
    return f"{index:0{len(str(len(labels) - 1))}}_{sanitized}"
