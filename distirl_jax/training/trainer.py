"""`train_models`: trains problems that share a compiled program together, with checkpoints."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from distirl_jax import distributed, pytrees
from distirl_jax.algorithms.base import load_algorithm
from distirl_jax.algorithms.problem import Problem
from distirl_jax.errors import DivergenceError
from distirl_jax.inference.model import Model, RunInfo
from distirl_jax.storage.run_directory import RunDirectory
from distirl_jax.training.capacity import choose_slice_size
from distirl_jax.training.identity import compute_data_fingerprint
from distirl_jax.training.loop import (
    CheckpointPolicy,
    Progress,
    ProgressCallback,
    run_training_loop,
)
from distirl_jax.training.metrics import open_metric_log
from distirl_jax.training.options import RunOptions
from distirl_jax.training.return_curves import ReturnEvaluator, open_evaluator
from distirl_jax.training.runs import TrainingRun, init_states
from distirl_jax.training.sharding import DeviceLayout

type DirectoryOpener = Callable[[int], contextlib.AbstractContextManager[RunDirectory | None]]
type Finalizer = Callable[[Model, Problem, RunDirectory | None], Model]


def train_models(
    problems: Sequence[Problem],
    options: RunOptions,
    layout: DeviceLayout,
    open_directory: DirectoryOpener,
    finalize: Finalizer,
) -> list[Model | DivergenceError]:
    """Trains every seed of every problem, in slices that fit in memory and share a program.

    Args:
      problems: Problems on the same data.
      options: The seeds, the slice size and the progress callback.
      layout: The devices.
      open_directory: Locks the run directory of the problem at an index, if it has one.
      finalize: Completes a trained model, while its directory is still locked.

    Returns:
      For each problem, its model or, if every seed diverged, the error.
    """
    results: dict[int, Model | DivergenceError] = {}
    for indices in _group_by(range(len(problems)), lambda i: problems[i].compilation_key):
        first = problems[indices[0]]
        algorithm = load_algorithm(first)
        data = algorithm.prepare_data(first)
        if layout.devices > 1:  # Otherwise device 0 would hold this copy beside its replica.
            data = jax.device_get(data)
        slice_size = options.slice_size or len(indices)
        if options.slice_size is None and len(indices) > 1:
            with algorithm.context():
                slice_size = choose_slice_size(
                    first,
                    init_states(algorithm, first, data, options.seed_range),
                    layout.run_shard_count,
                )
        # Slices are as equal as possible, because each size compiles.
        for slice_indices in np.array_split(indices, math.ceil(len(indices) / slice_size)):
            with contextlib.ExitStack() as stack:
                runs, evaluator = {}, stack.enter_context(open_evaluator(options, first.encoders))
                with algorithm.context():
                    for i in slice_indices.tolist():
                        directory = stack.enter_context(open_directory(i))
                        runs[i] = TrainingRun(
                            algorithm, problems[i], data, options.seed_range, directory
                        )
                    _train_runs(list(runs.values()), layout, options, evaluator)
                results |= {i: _finish_run(run, layout, finalize) for i, run in runs.items()}
    return [results[index] for index in range(len(problems))]


def train_local_model(
    problem: Problem,
    seeds: Sequence[int],
    directory: RunDirectory | None,
    checkpoint_name: str,
    on_progress: ProgressCallback,
) -> Model:
    """Trains one problem on one device, with no metric files and no communication between hosts."""
    algorithm = load_algorithm(problem)
    data = algorithm.prepare_data(problem)
    with algorithm.context():
        run = TrainingRun(algorithm, problem, data, seeds, directory, checkpoint_name)
        policy = None
        if directory:
            policy = CheckpointPolicy(directory.checkpoint_every, run.checkpoints.save)
        run.states = run_training_loop(
            algorithm.update,
            run.states,
            data,
            problem.config.steps,
            on_progress,
            checkpoint_policy=policy,
        )
    return run.build_model()


def _train_runs(
    runs: list[TrainingRun],
    layout: DeviceLayout,
    options: RunOptions,
    evaluator: ReturnEvaluator | None,
) -> None:
    first_steps = [run.first_step for run in runs]
    distributed.require_same_on_all_hosts({"the checkpoint step in out": first_steps})
    # The steps differ only if a job was killed between the saves of two runs.
    for aligned_runs in _group_by(runs, lambda run: run.first_step):
        _train_aligned_runs(aligned_runs, layout, options, evaluator)


def _train_aligned_runs(
    runs: list[TrainingRun],
    layout: DeviceLayout,
    options: RunOptions,
    evaluator: ReturnEvaluator | None,
) -> None:
    """Trains runs that are at the same step. It stops early if every seed diverges."""
    first, is_primary = runs[0], distributed.is_primary_process()

    def handle_progress(progress: Progress) -> None:
        metrics = pytrees.split_tree(progress.metrics, len(runs))
        per_run = [progress._replace(metrics=run_metrics) for run_metrics in metrics]
        for log, run_progress in zip(metric_logs, per_run, strict=False):
            log.write_progress(run_progress)
        if options.on_progress and is_primary:
            options.on_progress(progress)
        for run, run_progress in zip(runs, per_run, strict=True):
            run.record_progress(run_progress)
        if not any(run.has_finite_seed for run in runs):
            raise DivergenceError

    def save_checkpoints(step: int, states: Any) -> None:
        per_run = pytrees.split_tree(states, len(runs))
        for run, log, run_states in zip(runs, metric_logs, per_run, strict=True):
            log.upload_files()  # First, so that a checkpoint's metrics are never missing.
            run.checkpoints.save(step, run_states)

    policy = None
    if first.directory:
        policy = CheckpointPolicy(
            first.directory.checkpoint_every,
            lambda step, states: distributed.run_on_primary(lambda: save_checkpoints(step, states)),
        )
    # The logs exit normally after a divergence, which uploads the metrics that show it.
    with contextlib.ExitStack() as stack, contextlib.suppress(DivergenceError):
        metric_logs = [
            stack.enter_context(open_metric_log(run, options.wandb_project))
            for run in runs
            if is_primary
        ]
        collector = None
        if simulator := first.problem.simulator:
            collector = stack.enter_context(
                simulator.open_collector(first.problem, first.seeds, len(runs))
            )
        states = run_training_loop(
            first.algorithm.update,
            pytrees.concatenate_trees([run.states for run in runs]),
            first.data,
            first.problem.config.steps,
            handle_progress,
            checkpoint_policy=policy,
            layout=layout,
            before_chunk=collector,
            evaluation_policy=evaluator.build_policy(runs) if evaluator else None,
        )
        for run, run_states in zip(runs, pytrees.split_tree(states, len(runs)), strict=True):
            run.states = run_states


def _finish_run(
    run: TrainingRun, layout: DeviceLayout, finalize: Finalizer
) -> Model | DivergenceError:
    try:
        model = run.build_model()
    except DivergenceError as error:
        return error
    problem = run.problem
    run_info = model.run_info | RunInfo(
        steps=problem.config.steps,
        resumed_from_step=run.first_step,
        custom_components=list(problem.components.get_supplied()),
        devices=layout.devices,
        parallel=layout.parallel,
        hosts=jax.process_count(),
        backend=jax.default_backend(),
        episodes=problem.demos.num_episodes,
        transitions=len(problem.demos),
        extra_transitions=len(problem.extra_data or ()),
        env_steps=problem.replay_shape.row_count,
        terminations=int(problem.demos.terminals.sum()),
        assumed_goal=problem.assumes_goal,
        data_fingerprint=compute_data_fingerprint(problem),
        seconds=round(run.checkpoint_metadata.get("seconds", 0.0), 2),
        final_metrics=run.checkpoint_metadata.get("metrics", {}),
    )
    return finalize(dataclasses.replace(model, run_info=run_info), problem, run.directory)


def _group_by[Item](items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())
