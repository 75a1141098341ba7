"""From configs to saved models: what `fit` and `sweep` share."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from distirl_jax import distributed
from distirl_jax.algorithms.problem import Problem
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.errors import ConfigError, DivergenceError
from distirl_jax.evaluation.diagnostics import compute_diagnostics
from distirl_jax.inference.model import Model, load
from distirl_jax.inference.serialization import to_record
from distirl_jax.storage.models import DamagedModelError, contains_model
from distirl_jax.storage.run_directory import (
    MAIN_FIT,
    RunDirectory,
    lock_run_directory,
    read_run_identity,
)
from distirl_jax.training.capacity import require_sufficient_memory, translate_oom_errors
from distirl_jax.training.identity import (
    build_run_identity,
    read_resumed_identity,
    restore_stored_defaults,
)
from distirl_jax.training.options import RunOptions
from distirl_jax.training.problems import build_problems, validate_batch_sharding
from distirl_jax.training.sharding import DeviceLayout
from distirl_jax.training.trainer import train_models

# The name of a run that is stored in `out` itself, not in a subdirectory of a sweep.
ROOT_RUN = ""


@contextlib.contextmanager
def fit_configs(
    demos: Demonstrations,
    configs: Mapping[str, Config],
    options: RunOptions,
    problem_arguments: Mapping[str, Any],
    sweep_labels: list[dict[str, Any]] | None = None,
) -> Iterator[tuple[list[Model | DivergenceError], RunDirectory | None]]:
    """Validates, trains, diagnoses and saves a model for each config that has none yet.

    Args:
      demos: The demonstrations.
      configs: The configs, by the name of their subdirectory in `options.out`.
      options: How to train them.
      problem_arguments: The keyword arguments of `build_problems`.
      sweep_labels: Each config's swept values, which become part of a sweep's identity.

    Yields:
      Each config's model or divergence, and the output directory, which is still locked.
    """
    with distributed.record_failure(), translate_oom_errors():
        run_count = len(configs) * options.seeds
        layout = DeviceLayout.create(options.devices, options.parallel, run_count)
        resumed_configs = restore_stored_defaults(configs, options)
        problems = build_problems(
            demos, resumed_configs, seed_count=options.seeds, **problem_arguments
        )
        for problem in problems:
            require_sufficient_memory(problem, options.seeds, layout.devices)
            if problem.simulator and layout.devices > 1:
                raise ConfigError(f"training with env uses one device, not {layout.devices}")
            if layout.shards_batch:
                validate_batch_sharding(problem, layout.devices)
        named_problems = dict(zip(configs, problems, strict=True))
        with _lock_output_directory(problems[0], options, sweep_labels) as root:
            yield _fit_problems(named_problems, options, layout, root), root


@contextlib.contextmanager
def _lock_output_directory(
    problem: Problem, options: RunOptions, sweep_labels: list[dict[str, Any]] | None
) -> Iterator[RunDirectory | None]:
    stored = read_resumed_identity(options)
    identity = build_run_identity(problem, options, stored) | {"sweep": sweep_labels}
    shared_options = {
        "out": options.out is not None,
        "resume": options.resume,
        "checkpoint_every": options.checkpoint_every,
        "parallel": options.parallel,
    }
    distributed.require_same_on_all_hosts(identity | shared_options)
    command, check_identity = options.command or (None, None)
    if check_identity:
        check_identity(identity)
    if options.out is None:
        yield None
        return
    with lock_run_directory(
        options.out, identity, options.resume, options.checkpoint_every, command
    ) as root:
        yield root


def _fit_problems(
    problems: dict[str, Problem],
    options: RunOptions,
    layout: DeviceLayout,
    root: RunDirectory | None,
) -> list[Model | DivergenceError]:
    results: dict[str, Model | DivergenceError] = {}
    for name, problem in problems.items():
        if root and (model := _load_finished_model(root, name, problem)) is not None:
            results[name] = model
    distributed.require_same_on_all_hosts({"the list of finished runs in out": list(results)})
    pending = [name for name in problems if name not in results]

    def open_directory(index: int) -> contextlib.AbstractContextManager[RunDirectory | None]:
        name = pending[index]
        if root is None or name == ROOT_RUN:
            return contextlib.nullcontext(root)
        stored = read_run_identity(root.files / name)
        return root.lock_subdirectory(name, build_run_identity(problems[name], options, stored))

    def finalize(model: Model, problem: Problem, directory: RunDirectory | None) -> Model:
        model = compute_diagnostics(model, problem, options, directory)
        if directory:
            distributed.run_on_primary(lambda: _save_results(model, directory))
        return model

    models = train_models([problems[x] for x in pending], options, layout, open_directory, finalize)
    results.update(zip(pending, models, strict=True))
    return [results[name] for name in problems]


def _load_finished_model(root: RunDirectory, name: str, problem: Problem) -> Model | None:
    """Returns None if the run has no model, or a damaged one that a checkpoint can replace."""
    directory = dataclasses.replace(root, files=root.files / name)
    if not contains_model(directory.files):
        return None
    components = problem.components
    try:
        return load(directory.files, family=components.family, networks=components.networks)
    except DamagedModelError as error:
        if not directory.get_checkpoints(MAIN_FIT).list_committed():
            raise
        warnings.warn(f"{error}; rebuilding it from the latest checkpoint", stacklevel=1)
        return None


def _save_results(model: Model, directory: RunDirectory) -> None:
    if reward_table := model.diagnostics["cells"]:
        directory.write_table("rewards.csv", reward_table)
    if coefficients := model.diagnostics.get("coefficients"):
        directory.write_table("coefficients.csv", coefficients)
    directory.write_model(to_record(model))


def split_arguments(arguments: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """Splits the keyword arguments of `fit` into `RunOptions` and those of `build_problems`."""
    option_names = {field.name for field in dataclasses.fields(RunOptions)}
    options = RunOptions(**{k: x for k, x in arguments.items() if k in option_names})
    return options, {k: x for k, x in arguments.items() if k not in option_names}
