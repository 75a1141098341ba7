"""Sharding of runs, or of their minibatches, over devices with `pmap`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import numpy as np

from distirl_jax import distributed
from distirl_jax.device_axis import DeviceAxis
from distirl_jax.errors import ConfigError
from distirl_jax.pytrees import from_arrays, map_on_host, to_arrays
from distirl_jax.validation import PositiveInt, validate

_AXIS_NAME = "devices"


@dataclasses.dataclass(frozen=True)
class DeviceLayout:
    """The assignment of work to devices. With one device, nothing is sharded.

    Attributes:
      devices: The number of devices, over all hosts.
      parallel: With "seeds", each device trains different runs, padded with duplicates to a
        multiple of `devices`. With "batch", each trains all runs on a shard of every minibatch.
    """

    devices: int = 1
    parallel: str = "seeds"

    @classmethod
    def create(cls, devices: int | None, parallel: str, run_count: int) -> Self:
        """Validates a layout against the available devices.

        Args:
          devices: The number of devices. None means one, or all devices in a multi-host job.
          parallel: "seeds" or "batch".
          run_count: The number of runs, which is seeds times settings.

        Returns:
          The layout.
        """
        available_count, is_multi_host = jax.device_count(), jax.process_count() > 1
        if devices is None:
            devices = available_count if is_multi_host else 1
        validate("devices", devices, PositiveInt)
        validate("parallel", parallel, Literal["seeds", "batch"])
        if devices > available_count:
            raise ConfigError(
                f"devices={devices} exceeds the {available_count} {jax.default_backend()} "
                "device(s) that JAX sees; lower devices"
            )
        if is_multi_host and devices < available_count:
            raise ConfigError(
                f"devices={devices}, but a multi-host job uses all {available_count}; omit devices"
            )
        if parallel == "seeds" and devices > run_count:
            raise ConfigError(
                f"devices={devices} exceeds the {run_count} run(s); lower devices, raise seeds or "
                "set parallel=batch"
            )
        return cls(devices, parallel)

    @property
    def shards_batch(self) -> bool:
        """Whether each device holds a shard of the minibatch."""
        return self.devices > 1 and self.parallel == "batch"

    @property
    def run_shard_count(self) -> int:
        """The number of shards into which the runs are divided."""
        return 1 if self.shards_batch else self.devices

    def scatter_runs[Tree](self, states: Tree, run_count: int) -> Tree:
        """Converts leaves of shape [runs, ...] to [local devices, runs per device, ...]."""
        if self.devices == 1:
            return jax.device_put(states)
        runs_per_device = math.ceil(run_count / self.run_shard_count)
        shape = jax.process_count(), len(self._local_devices), runs_per_device
        run_indices = np.resize(np.arange(run_count), shape)[jax.process_index()]
        return map_on_host(lambda array: array[run_indices], states)

    def gather_runs[Tree](self, tree: Tree, run_count: int) -> Tree:
        """Inverts `scatter_runs`. All hosts must call it, and each receives all runs."""
        if self.devices == 1:
            return tree
        if self.shards_batch:
            return map_on_host(lambda array: array[0], tree)
        shards = distributed.all_gather_arrays(to_arrays(tree))
        arrays = {name: np.concatenate(array)[:run_count] for name, array in shards.items()}
        return from_arrays(arrays, tree)

    def replicate_data(self, data: Any) -> Any:
        """Transfers one copy of `data` to each local device, as a leading axis of every leaf."""
        if self.devices == 1:
            return jax.device_put(data)
        if self.shards_batch:
            data = data.replace(devices=DeviceAxis(_AXIS_NAME))
        mesh = jax.sharding.Mesh(self._local_devices, _AXIS_NAME)
        # A broadcast view allocates nothing. Flax's `replicate` stacks all copies on one device.
        views = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (mesh.size, *np.shape(leaf))), jax.device_get(data)
        )
        return jax.device_put(views, jax.NamedSharding(mesh, jax.P(_AXIS_NAME)))

    def map_over_devices(self, run_chunk: Callable[..., Any]) -> Callable[..., Any]:
        """Adapts `run_chunk(update, states, data, steps)` to scattered and replicated inputs."""
        if self.devices > 1:
            return _build_pmap(run_chunk, self.devices)
        default_sharding = jax.device_put(0).sharding

        def run_committed_chunk(update: Any, states: Any, data: Any, steps: int) -> Any:
            # A chunk's outputs may be committed, and `jit` compiles again if that differs.
            states = jax.device_put(states, default_sharding)
            return run_chunk(update, states, data, steps)

        return run_committed_chunk

    def is_true_on_any_host(self, condition: bool) -> bool:
        """Returns the logical OR of `condition` over the hosts that take part in this layout."""
        return condition if self.devices == 1 else any(distributed.all_gather_json(condition))

    @property
    def _local_devices(self) -> list[jax.Device]:
        return jax.local_devices()[: self.devices]


@functools.cache
def _build_pmap(run_chunk: Callable[..., Any], device_count: int) -> Callable[..., Any]:
    return jax.pmap(
        run_chunk,
        _AXIS_NAME,
        in_axes=(None, 0, 0, None),
        static_broadcasted_argnums=0,
        donate_argnums=1,
        devices=jax.devices()[:device_count],
    )
