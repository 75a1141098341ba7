"""A model's queries as pure JAX functions of the user's units and labels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import ndtri

from distirl_jax.errors import ConfigError, DataError
from distirl_jax.inference import queries, reward_shaping
from distirl_jax.inference.exporting.encoders import build_export_encoder
from distirl_jax.inference.model import Model

type Signature = tuple[Callable[..., Any], dict[str, Any]]


class PureFunctions:
    """A model's policy and reward as functions that work under `jit`, `vmap` and `grad`.

    Each takes one row, or any leading batch axes that broadcast. Integer labels stand for
    themselves, and text labels are indices in the sorted labels. A row with an unknown label, NaN
    or infinity gets NaN, or the lowest integer as a discrete action.

    Args:
      model: The model. The functions include its encoders and pool its seeds.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._functions = model.require_convergence(), ExportFunctions(model)

    def policy(self, observations: Any, *, group: Any = None) -> Array:
        """Computes the deterministic actions of `Model.act`.

        Args:
          observations: An array or a dict of arrays, shape [*batch, *observation].
          group: The group's name, if the model has several. It is not traced.

        Returns:
          The actions, shape [*batch, *action].
        """
        return self._functions.compute_actions(observations, self._encode_group(group))

    def reward(self, observations: Any, actions: Any) -> dict[str, Array]:
        """Computes the reward distribution of `Model.reward`.

        Args:
          observations, actions: Shapes [*batch, *observation] and [*batch, *action].

        Returns:
          `mean`, `std`, `skewness` and `disagreement`, shape [*batch], and `quantiles` at
          `Model.quantile_levels`, shape [*batch, quantiles].
        """
        self._model.require("reward")
        return self._functions.compute_rewards(observations, actions)

    def shaped_reward(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        terminated: Any,
        *,
        group: Any = None,
    ) -> dict[str, Array]:
        """Computes the reward of `LearnedReward`, which a planner or a learner should maximize.

        Args:
          observations, actions: Shapes [*batch, *observation] and [*batch, *action].
          next_observations: Like `observations`. Only a finite task's terminal states are read.
          terminated: Whether each step terminates its episode, shape [*batch].
          group: The group's name, if the model has several. It is not traced.

        Returns:
          The kinds `risk_adjusted` and `mean`, shape [*batch].
        """
        self._model.require("critic")
        transition = observations, actions, next_observations, terminated
        return self._functions.compute_shaped_rewards(*transition, self._encode_group(group))

    def _encode_group(self, group: Any) -> np.ndarray:
        indices, is_single = self._model.encoders.encode_group(group)
        return indices[0] if is_single else indices


class ExportFunctions:
    """The functions behind `PureFunctions` and the exported files. Groups are traced indices.

    Args:
      model: The model.
      max_rounding_error: If float32 would round an input by more than this fraction of its scale,
        `x64` is true, and the functions must be traced with 64-bit types enabled.
    """

    def __init__(self, model: Model, max_rounding_error: float = 1e-3) -> None:
        self.model, self.levels = model, model.quantile_levels
        if "critic" in model.learned:
            self.shaper = reward_shaping.RewardShaper.create(model)
        self.encoders = {
            role: build_export_encoder(role, getattr(model.encoders, role))
            for role in ("observations", "actions", "groups")
        }
        self._model_x64 = jax.enable_x64.value
        self._needs_x64 = any(x.needs_x64(max_rounding_error) for x in self.encoders.values())
        self.x64 = self._model_x64 or self._needs_x64

    def get_signatures(self, *batch_shape: Any) -> dict[str, Signature]:
        """Returns the function of each learned output, and the shapes of its arguments by name."""
        observations, actions, groups = (
            encoder.get_shape_dtype(batch_shape) for encoder in self.encoders.values()
        )
        group = {"groups": groups} if self.model.encoders.groups.size > 1 else {}
        pair = {"observations": observations, "actions": actions}
        terminated = jax.ShapeDtypeStruct(batch_shape, bool)
        outcome = {"next_observations": observations, "terminated": terminated}
        signatures: dict[str, Signature] = {
            "policy": (self.compute_actions, {"observations": observations} | group),
            "reward": (self.compute_rewards, pair),
            "critic": (self.compute_shaped_rewards, pair | outcome | group),
        }
        return {output: signatures[output] for output in self.model.learned}

    def compute_actions(self, observations: Any, groups: Any = 0) -> Array:
        """Returns the pooled deterministic action for each row."""
        columns, valid = self._encode_columns(observations=observations, groups=groups)
        actions = self._map_rows(
            lambda *row: queries.compute_deterministic_actions(self.model.agents, *row),
            columns,
            valid.shape,
        )
        return self.encoders["actions"].decode(actions, valid)

    def compute_rewards(self, observations: Any, actions: Any) -> dict[str, Array]:
        """Returns the moments of each row's reward, and its quantiles at `levels`."""

        def compute_row(*row: Array) -> dict[str, Array]:
            per_seed, moments = queries.compute_rewards(self.model.agents, *row)
            scale, normal_scores = self.model.encoders.rewards.scale, ndtri(self.levels)[None]
            quantiles = queries.transform_normal_scores(scale, per_seed, normal_scores)
            return queries.scale_moments(moments, scale) | {"quantiles": quantiles}

        columns, valid = self._encode_columns(observations=observations, actions=actions)
        return _mask_invalid_rows(self._map_rows(compute_row, columns, valid.shape), valid)

    def compute_shaped_rewards(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        terminated: Any,
        groups: Any = 0,
    ) -> dict[str, Array]:
        """Returns the deterministic kinds of `LearnedReward` for each transition."""

        def compute_row(*row: Array) -> dict[str, Array]:
            arguments = *row, jnp.zeros((1, 1), jnp.float32)  # The normal score is not used.
            rewards = reward_shaping.compute_shaped_rewards(self.shaper, *arguments)
            return {kind: rewards[kind] for kind in ("risk_adjusted", "mean")}

        terminated = jnp.asarray(terminated, bool)
        (states, actions, groups), valid = self._encode_columns(
            terminated.shape, observations=observations, actions=actions, groups=groups
        )
        next_states = states
        if self.shaper.reads_next_observations:
            (encoded,), is_known = self._encode_columns(valid.shape, observations=next_observations)
            next_states = jnp.where(is_known, encoded, states)
        columns = [states, actions, next_states, jnp.broadcast_to(terminated, valid.shape), groups]
        return _mask_invalid_rows(self._map_rows(compute_row, columns, valid.shape), valid)

    def _encode_columns(
        self, batch_shape: tuple[Any, ...] = (), **columns: Any
    ) -> tuple[list[Array], Array]:
        """Returns the encoded columns and the mask of valid rows, broadcast to one batch shape."""
        if self._needs_x64 and not jax.enable_x64.value:
            raise ConfigError(
                "32 bits cannot resolve this model's inputs; call it under jax.enable_x64()"
            )
        results = [self.encoders[role].encode(values) for role, values in columns.items()]
        batch_shapes = [valid.shape for _, valid in results]
        try:
            batch_shape = jnp.broadcast_shapes(batch_shape, *batch_shapes)
        except ValueError:
            raise DataError(
                f"the arguments' batch shapes do not broadcast: {batch_shapes}"
            ) from None
        encoded = [jnp.broadcast_to(x, batch_shape + x.shape[valid.ndim :]) for x, valid in results]
        masks = [jnp.broadcast_to(valid, batch_shape) for _, valid in results]
        return encoded, jnp.stack(masks).all(axis=0)

    def _map_rows(
        self, query: Callable[..., Any], columns: list[Array], batch_shape: tuple[Any, ...]
    ) -> Any:
        """Applies `query` to batches of one row, because a symbolic batch has no `len`."""

        def apply_to_row(*row: Array) -> Any:
            return jax.tree.map(lambda outputs: outputs[0], query(*(x[None] for x in row)))

        function = apply_to_row
        for _ in batch_shape:
            function = jax.vmap(function)
        # JAX caches constants across a change of precision, so tracing the model in another than
        # its own would fail, or break its later queries.
        with jax.enable_x64(self._model_x64):
            return function(*columns)


def _mask_invalid_rows(outputs: dict[str, Array], valid: Array) -> dict[str, Array]:
    return {name: jnp.where(valid.T, values.T, jnp.nan).T for name, values in outputs.items()}
