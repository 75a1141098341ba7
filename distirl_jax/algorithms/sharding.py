"""Losses that shard their batch over devices.

Every device samples the whole batch and its noise. A sharded loss still has the value and the
gradient of the whole batch, so it composes with losses that are not sharded.
"""

import functools

import jax
from jaxtyping import Array, Float

from distirl_jax.algorithms.state import Loss, Metrics, Noise, TrainState
from distirl_jax.data.batch import Batch


def shard_over_devices(loss: Loss) -> Loss:
    """Decorates a loss so that each device evaluates it on its own rows.

    Args:
      loss: A mean over rows. Any other reduction in it must go through `batch.devices`.

    Returns:
      A loss with the same value, metrics and gradient on every device.
    """

    @functools.wraps(loss)
    def sharded_loss(
        state: TrainState, batch: Batch, noise: Noise
    ) -> tuple[Float[Array, ""], Metrics]:
        params = {name: getattr(state.agent, name) for name in ("critic", "policy", "reward")}
        agent = state.agent.replace(**batch.devices.mean_gradient(params))
        value, metrics = loss(state.replace(agent=agent), *get_local_shard(batch, noise))
        return batch.devices.mean(value), batch.devices.mean(metrics)

    return sharded_loss


def get_local_shard(batch: Batch, noise: Noise) -> tuple[Batch, Noise]:
    """Returns this device's windows of every group, and their noise."""
    if batch.devices.name is None:
        return batch, noise

    def shard_column(column: Array) -> Array:
        windows = column.reshape(*batch.continues.shape, *column.shape[1:])
        return jax.lax.collapse(batch.devices.get_local_shard(windows, axis=1), 0, 3)

    def shard_batch(whole: Batch) -> Batch:
        rows = jax.tree.map(shard_column, whole._replace(continues=None, extra=None, dynamics=None))  # type: ignore[arg-type]
        continues = batch.devices.get_local_shard(whole.continues, axis=1)
        return rows._replace(
            continues=continues,
            extra=whole.extra and shard_batch(whole.extra),
            dynamics=whole.dynamics,
        )

    return shard_batch(batch), jax.tree.map(shard_column, noise)
