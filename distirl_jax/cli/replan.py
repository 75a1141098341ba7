"""Keep a model's reward, solve it for another risk measure or other dynamics, and save that."""

from typing import Any

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, source
from distirl_jax.cli.results import Result
from distirl_jax.errors import ConfigError
from distirl_jax.storage.paths import require_empty_directory

_CHANGE_FLAGS = "risk", "transitions", "temperature", "env", "extra_data"


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "run", "The directory of a model with a reward")
    flags.define_required_flag(values, "out", "A new or empty directory for the new model")
    flags.define_flag(
        values,
        "risk",
        str,
        "The new risk measure, such as cvar:0.2. Several, with commas, are trained together and "
        "saved in a subdirectory each",
    )
    flags.define_flag(values, "transitions", str, "Exact fits: a file of new transitions")
    flags.define_flag(values, "temperature", float, "The new temperature")
    flags.define_flag(values, "env", str, "Network models: a Gymnasium id to train in")
    flags.define_flag(values, "env_steps", int, "Its maximum number of steps; by default 50,000")
    flags.define_flag(
        values,
        "extra_data",
        str,
        "Network models: logged transitions to train on, read like --data",
    )
    flags.define_flag(values, "steps", int, "Network models: number of updates")
    source.define_flags(values, required=False)


def run(values: FlagValues) -> Result:
    if all(values[name].value is None for name in _CHANGE_FLAGS):
        raise ConfigError(f"give at least one of --{', --'.join(_CHANGE_FLAGS)}")
    out = values.out if "://" in values.out else require_empty_directory(values.out)
    risks: list[Any] = [name.strip() for name in values.risk.split(",")] if values.risk else [None]
    names = "transitions", "temperature", "env", "env_steps", "steps"
    options = {k: x for k, x in flags.get_flag_values(values, *names).items() if x is not None}

    from distirl_jax.reports.page import write_report
    from distirl_jax.training.progress import open_progress_bar

    with open_progress_bar() as on_progress:
        models = distirl.load(values.run).replan(
            risks,
            demos=source.load_data(values) if values.data else None,
            extra_data=source.load_extra_data(values),
            on_progress=on_progress,
            **options,
        )
    # A colon is not valid in a file name on Windows.
    paths = [f"{out}/{name.replace(':', '_')}" if len(risks) > 1 else out for name in risks]
    paths_by_risk = dict(zip(risks, paths, strict=True))
    for model, path in zip(models, paths, strict=True):
        model.save(path)  # All before any report, whose failure must not lose a model.
    lines, reports = [], {}
    for model, (risk, path) in zip(models, paths_by_risk.items(), strict=True):
        reports[risk] = write_report(model, path)
        changes = ", ".join(model.run_info["replanned"])
        lines += [f"Replanned for {changes}. Saved to {path}", f"Report: {reports[risk]}"]
    data: dict[str, Any] = {"models": paths_by_risk, "reports": reports}
    if len(models) == 1:
        data = {"replanned": models[0].run_info["replanned"], "report": reports[risks[0]]}
    return Result("\n".join(lines), {"out": out} | data)
