"""The training loop: compiled chunks of steps, vmapped over runs, with callbacks between them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distirl_jax.algorithms.state import SEARCHING_METRIC, Metrics, TrainState, Update
from distirl_jax.data.dataset import Dataset
from distirl_jax.distributed import translate_collective_errors
from distirl_jax.training.capacity import choose_vmap_width
from distirl_jax.training.sharding import DeviceLayout
from distirl_jax.training.signals import defer_signals

CHUNK_STEPS = 100
# The name, or with groups the prefix, of the metrics of an `EvaluationPolicy`.
RETURN_METRIC = "eval_return"


class Progress(NamedTuple):
    """The state of training after a chunk.

    Attributes:
      step: The number of completed steps.
      steps: The total number of steps.
      metrics: Means over the chunk's steps, each of shape [runs].
    """

    step: int
    steps: int
    metrics: dict[str, np.ndarray]


type ProgressCallback = Callable[[Progress], None]
# Maps the states to new ones and to metrics of shape [runs]. What it stores in the states, such as
# a replay buffer's new rows, is checkpointed with them.
type ChunkHook = Callable[[TrainState], tuple[TrainState, dict[str, np.ndarray]]]


class CheckpointPolicy(NamedTuple):
    """Has the loop call `save(step, states)` at multiples of `interval` and at the last step."""

    interval: int
    save: Callable[[int, TrainState], None]


class EvaluationPolicy(NamedTuple):
    """Has the loop report `evaluate(states)` at multiples of `interval` and at the last step."""

    interval: int
    evaluate: Callable[[TrainState], dict[str, np.ndarray]]


def train_step(update: Update, state: TrainState, data: Dataset) -> tuple[TrainState, Metrics]:
    """Samples a batch and applies `update`, with keys that depend only on the seed and the step."""
    sample_key, update_key = jax.random.split(jax.random.fold_in(state.key, state.step))
    if (replay := getattr(state, "replay", None)) is not None:
        data = data.replace(extra=replay.transitions)
    return update(state, data.sample(sample_key), update_key)


@functools.partial(jax.jit, static_argnames="update", donate_argnames="states")
def run_chunk(
    update: Update, states: TrainState, data: Dataset, steps: int
) -> tuple[TrainState, Metrics]:
    """Advances every run by `steps` steps.

    Args:
      update: The algorithm's `(state, batch, key) -> (state, metrics)`.
      states: Training states with a leading axis of runs. Their buffers are donated.
      data: The training data, which all runs share.
      steps: The number of steps. It is traced, so all values share one compilation.

    Returns:
      The new states, and the metrics averaged over the steps, each of shape [runs].
    """
    run_count, vmap_width = len(states.step), choose_vmap_width(states)
    # An axis of length 1 would only lengthen the trace and the compilation.
    batch_shape = [size for size in (run_count // vmap_width, vmap_width) if size > 1]
    single_step = functools.partial(train_step, update)
    # Jitted, so that `eval_shape` and the loop share one trace.
    run_step = jax.jit(jax.vmap(single_step, (0, None)) if vmap_width > 1 else single_step)

    def accumulate_step(_: int, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        states, means = carry
        states, metrics = run_step(states, data)
        return states, jax.tree.map(lambda mean, value: mean + value / steps, means, metrics)

    def advance_runs(states: TrainState) -> tuple[TrainState, Metrics]:
        means = jax.tree.map(jnp.zeros_like, run_step.eval_shape(states, data)[1])
        return jax.lax.fori_loop(0, steps, accumulate_step, (states, means))

    states = jax.tree.map(lambda leaf: leaf.reshape((*batch_shape, *leaf.shape[1:])), states)
    results = advance_runs(states) if vmap_width == run_count else jax.lax.map(advance_runs, states)
    return jax.tree.map(
        lambda leaf: leaf.reshape(run_count, *leaf.shape[len(batch_shape) :]), results
    )


def run_training_loop(
    update: Update,
    states: TrainState,
    data: Dataset,
    steps: int,
    on_progress: ProgressCallback = lambda progress: None,
    *,
    checkpoint_policy: CheckpointPolicy | None = None,
    layout: DeviceLayout = DeviceLayout(),  # noqa: B008 (frozen)
    before_chunk: ChunkHook | None = None,
    evaluation_policy: EvaluationPolicy | None = None,
) -> TrainState:
    """Trains all runs from their current step until step `steps`.

    Args:
      update: The algorithm's `(state, batch, key) -> (state, metrics)`.
      states: Training states with a leading axis of runs. Their buffers are donated.
      data: The training data, which all runs share.
      steps: The step at which training ends.
      on_progress: Called after each chunk of at most `CHUNK_STEPS` steps.
      checkpoint_policy: When and how to save. If set, SIGINT and SIGTERM take effect only after
        the current chunk has been saved.
      layout: The devices to use.
      before_chunk: Called before each chunk. It requires a layout of one device.
      evaluation_policy: When and how to compute further metrics.

    Returns:
      The final states, with a leading axis of runs.
    """
    step, run_count = int(np.asarray(states.step)[0]), len(states.step)
    states, data = layout.scatter_runs(states, run_count), layout.replicate_data(data)
    run_sharded_chunk = layout.map_over_devices(run_chunk)
    interval = checkpoint_policy.interval if checkpoint_policy else steps
    intervals = CHUNK_STEPS, interval, evaluation_policy.interval if evaluation_policy else steps
    while step < steps:
        chunk_steps = min(steps - step, *(x - step % x for x in intervals))
        step += chunk_steps
        with (
            defer_signals(enabled=checkpoint_policy is not None) as deferred_signals,
            translate_collective_errors(),
        ):
            states, hook_metrics = before_chunk(states) if before_chunk else (states, {})
            states, metrics = run_sharded_chunk(update, states, data, chunk_steps)
            metrics = jax.device_get(layout.gather_runs(metrics, run_count)) | hook_metrics
            # The metric is a mean, which one finished step lowers by at least 1 / CHUNK_STEPS.
            if np.all(metrics.get(SEARCHING_METRIC, 1) < 1 - 0.5 / CHUNK_STEPS):
                steps = step
            if evaluation_policy and (step % evaluation_policy.interval == 0 or step == steps):
                metrics |= evaluation_policy.evaluate(layout.gather_runs(states, run_count))
            on_progress(Progress(step, steps, metrics))
            is_stopping = layout.is_true_on_any_host(bool(deferred_signals))
            if checkpoint_policy and (is_stopping or step % interval == 0 or step == steps):
                checkpoint_policy.save(step, layout.gather_runs(states, run_count))
        if is_stopping and not deferred_signals:  # Another host received the signal.
            raise KeyboardInterrupt
    return layout.gather_runs(states, run_count)
