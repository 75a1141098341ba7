"""Fit a model to demonstrations and save it, or one for each setting of a sweep."""

import dataclasses
import shlex
import sys
import warnings

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, run_records, source
from distirl_jax.cli.results import Result

# The arguments of `fit` that are flags of the same name, with their defaults and help.
_FIT_FLAGS = {
    "reward_features": (
        flags.InputPath(),
        "A table of state, action and one column for each feature, "
        "in which the reward's mean is linear. It selects the exact algorithm",
    ),
    "std_features": (flags.InputPath(), "Likewise for the reward's log standard deviation"),
    "state_coordinates": (
        flags.InputPath(),
        "A table of state, x and y, for the report's reward maps",
    ),
    "env": (str, "A Gymnasium id: also train on the learner's own steps in it, up to --env_steps"),
    "episodes": (int, "Use only this many episodes, from the start"),
    "seeds": (1, "Number of seeds, trained in parallel"),
    "seed": (0, "The first seed"),
    "resume": (
        False,
        "Continue the run in --out with its recorded flags, or start it if there is none",
    ),
    "checkpoint_every": (1000, "Steps between checkpoints"),
    "eval_env": (str, "A Gymnasium id: log each seed's return in it. It never affects training"),
    "eval_every": (1000, "Steps between evaluations in --eval_env"),
    "eval_episodes": (5, "Episodes of each evaluation in --eval_env"),
    "wandb_project": (
        str,
        "Also log to this Weights & Biases project. It is not recorded for --resume",
    ),
    "devices": (int, "Number of devices; by default one, or all of several hosts'"),
    "parallel": ("seeds", "What is sharded over the devices: seeds or batch"),
}
# Likewise for `connect`.
_CONNECT_FLAGS = {
    "coordinator": (str, "HOST:PORT of process 0, for a job on several hosts"),
    "num_processes": (int, "Number of processes in that job"),
    "process_id": (int, "Index of this process, from 0"),
    "detect_hosts": (False, "Detect those three from Slurm or a TPU pod's metadata server"),
    "peer_timeout": (60, "Seconds without a process's heartbeat before the job fails"),
}
# A run records every other flag. Repeating someone's run must not send data to their project.
_UNRECORDED_FLAGS = ("wandb_project", "out", "resume", "config", "json", *_CONNECT_FLAGS)
# Large tables, which `--json` leaves to the run's diagnostics.json.
_TABLE_DIAGNOSTICS = ("cells", "choice_fit", "action_counts", "returns", "grid", "coordinates")


def define_flags(values: FlagValues) -> None:
    source.define_flags(values)
    flags.define_flag(
        values,
        "extra_data",
        flags.InputPath(),
        "More transitions, of any quality, read like --data",
    )
    flags.define_flag(
        values, "test_data", flags.InputPath(), "A test set for the final model, read like --data"
    )
    flags.define_required_flag(
        values, "out", "A new or empty directory for the run, or a bucket's URL"
    )
    for name, (default, help_text) in (_FIT_FLAGS | _CONNECT_FLAGS).items():
        flags.define_flag(values, name, default, help_text)
    flags.define_repeatable_flag(values, "sweep", "FIELD=V1,V2: fit every combination of values")
    flags.define_flag(
        values, "slice_size", int, "Maximum number of a sweep's settings trained at once"
    )
    flags.define_mdp_flags(values)
    flags.define_config_flags(values)


def run(values: FlagValues) -> Result | None:
    grid = flags.parse_sweep(values)
    config = flags.parse_config(values, **{name: items[0] for name, items in grid.items()})
    flags.require_flag_dependency(values, ["slice_size"], "sweep")
    flags.require_flag_dependency(values, ["eval_every", "eval_episodes"], "eval_env")

    from distirl_jax.training.options import RunOptions

    # Validated here too, so that an invalid value is reported before JAX and the data are loaded.
    RunOptions(**flags.get_flag_values(values, "seeds", "seed", "checkpoint_every", "slice_size"))
    if any(values[name].present for name in _CONNECT_FLAGS):
        distirl.connect(**flags.get_flag_values(values, *_CONNECT_FLAGS))
    options = flags.get_flag_values(values, *_FIT_FLAGS, "out", "transitions", "impossible")
    options["command"] = run_records.build_command(values, _UNRECORDED_FLAGS)

    from distirl_jax import distributed
    from distirl_jax.training.progress import open_diagnostic_bars, open_progress_bar

    if not distributed.is_primary_process():
        warnings.simplefilter("ignore")
    try:
        with (
            distributed.record_failure(),
            open_progress_bar() as on_progress,
            open_diagnostic_bars() as on_check,
        ):
            demos = source.load_data(values)
            options |= {
                "extra_data": source.load_extra_data(values),
                "test_data": source.load_data(values, "test_data") if values.test_data else None,
                "on_progress": on_progress,
                "on_check": on_check,
            }
            result: distirl.Sweep | distirl.Model
            if grid:
                result = distirl.sweep(demos, config, grid, slice_size=values.slice_size, **options)
            else:
                result = distirl.fit(demos, config, **options)
    except KeyboardInterrupt:
        command = shlex.join(["distirl", "train", f"--out={values.out}", "--resume"])
        print(f"To continue from the last checkpoint: {command}", file=sys.stderr)
        raise
    if not distributed.is_primary_process():
        return None
    if isinstance(result, distirl.Model):
        return _describe_model(result, values.out)
    return _describe_sweep(result, values.out)


def _describe_model(model: distirl.Model, out: str) -> Result:
    from distirl_jax.reports.page import write_report

    report_path = write_report(model, out)
    data = {
        "out": out,
        "report": report_path,
        "diagnostics": {k: x for k, x in model.diagnostics.items() if k not in _TABLE_DIAGNOSTICS},
        "run_info": model.run_info,
        "config": dataclasses.asdict(model.config),
    }
    text = f"{model.summary()}\nSaved to {out}\nReport: {report_path}"
    return Result(text, data, _format_failure([model]))


def _describe_sweep(sweep: distirl.Sweep, out: str) -> Result:
    text = f"{sweep.summary()}\nSaved to {out}"
    return Result(text, {"out": out, "runs": sweep.table}, _format_failure(sweep.models))


def _format_failure(models: list[distirl.Model | None]) -> str | None:
    failure_count = sum(model is not None and not model.converged for model in models)
    return f"{failure_count} exact fit(s) did not converge" if failure_count else None
