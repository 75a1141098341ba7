"""Traceable forms of the encoders, which the exported functions include.

A compiled function cannot raise, so `encode` also returns which rows are valid. It takes any
leading batch axes.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from distirl_jax.data.arrays import flatten_keys
from distirl_jax.data.encodings import MAX_Z_SCORE, ActionScaler, LabelEncoder, StandardScaler
from distirl_jax.data.history_encoders import HistoryEncoder
from distirl_jax.errors import DataError


def get_invalid_label() -> int:
    """Returns the output for an invalid row. −1 would silently index the last label."""
    return int(jnp.iinfo(jnp.result_type(int)).min)


@dataclasses.dataclass(frozen=True)
class LabelExportEncoder:
    """Integer labels are passed unchanged, and text as its index in the sorted labels."""

    encoder: LabelEncoder

    @property
    def as_index(self) -> bool:
        labels = self.encoder.labels
        return labels.dtype.kind == "U" or int(labels[-1]) >= 2**63

    @property
    def codes(self) -> np.ndarray:
        return np.arange(self.encoder.size) if self.as_index else self.encoder.labels.astype(int)

    def needs_x64(self, max_rounding_error: float) -> bool:
        return bool(self.codes[0] <= -(2**31) or self.codes[-1] >= 2**31)

    def get_shape_dtype(self, batch_shape: tuple[Any, ...]) -> Any:
        return jax.ShapeDtypeStruct(batch_shape, jnp.result_type(int))

    def encode(self, labels: Any) -> tuple[Array, Array]:
        codes, labels = jnp.asarray(self.codes), jnp.asarray(labels)
        indices = jnp.zeros(labels.shape, jnp.int32)
        # A binary search without a loop primitive, which a graph cannot hold.
        for bit in reversed(range((len(codes) - 1).bit_length())):
            candidates = jnp.minimum(indices + 2**bit, len(codes) - 1)
            indices = jnp.where(codes[candidates] <= labels, candidates, indices)
        return indices, codes[indices] == labels

    def decode(self, index: Array, valid: Array) -> Array:
        return jnp.where(valid, jnp.asarray(self.codes)[index], get_invalid_label())

    def to_json(self) -> dict[str, Any]:
        passed_as = "index" if self.as_index else "label"
        description = {"passed_as": passed_as, "labels": self.encoder.labels.tolist()}
        if isinstance(self.encoder, HistoryEncoder):
            description["separator"] = self.encoder.separator
        return description


@dataclasses.dataclass(frozen=True)
class VectorExportEncoder:
    """Arrays in the user's shapes and units, or a dict of them."""

    role: str
    encoder: StandardScaler | ActionScaler

    @property
    def shapes(self) -> dict[str, Any]:
        encoder = self.encoder
        return encoder.shapes if isinstance(encoder, StandardScaler) else {"": encoder.shape}

    def needs_x64(self, max_rounding_error: float) -> bool:
        """Returns whether float32 rounds some value by more than this fraction of its scale."""
        if isinstance(self.encoder, ActionScaler):
            center, scale = self.encoder.centers, self.encoder.half_widths
        else:
            center, scale = self.encoder.mean, self.encoder.scale
        limits = np.finfo(np.float32)
        underresolved = np.abs(center) * limits.eps + limits.tiny > max_rounding_error * scale
        return bool(np.any(underresolved | (scale > max_rounding_error * limits.max)))

    def get_shape_dtype(self, batch_shape: tuple[Any, ...]) -> Any:
        dtype = jnp.result_type(float)
        specs = {k: jax.ShapeDtypeStruct((*batch_shape, *x), dtype) for k, x in self.shapes.items()}
        return specs.get("", specs)

    def encode(self, values: Any) -> tuple[Array, Array]:
        arrays = flatten_keys(values, () if "" in self.shapes else tuple)
        vectors = jnp.concatenate([self._flatten_rows(arrays, key) for key in self.shapes], axis=-1)
        encoded = self.encoder.rescale(vectors)
        valid = jnp.all(jnp.isfinite(vectors) & (jnp.abs(encoded) <= MAX_Z_SCORE), axis=-1)
        # An invalid row's NaN could otherwise become an index, or reach a gradient.
        return jnp.where(valid[..., None], encoded, 0).astype(jnp.float32), valid

    def decode(self, actions: Array, valid: Array) -> Array:
        assert isinstance(self.encoder, ActionScaler)
        encoder = dataclasses.replace(self.encoder, dtype=jnp.result_type(float).name)
        vectors = encoder.decode(actions, jnp).reshape(actions.shape)
        return jnp.where(valid[..., None], vectors, jnp.nan).reshape((*valid.shape, *encoder.shape))

    def _flatten_rows(self, arrays: dict[str, Any], key: str) -> Array:
        name, shape = f"{self.role}/{key}".rstrip("/"), tuple(self.shapes[key])
        if key not in arrays:
            raise DataError(f"{name}: expected an array of shape {shape}, or a batch of them")
        array = jnp.asarray(arrays[key])
        batch_shape = array.shape[: array.ndim - len(shape)]
        if array.shape != (*batch_shape, *shape):
            raise DataError(f"{name}: expected shape {shape}, or a batch of it, not {array.shape}")
        return array.reshape(*batch_shape, math.prod(shape))

    def to_json(self) -> dict[str, Any]:
        if isinstance(encoder := self.encoder, ActionScaler):
            return {
                "passed_as": "array",
                "low": encoder.low.tolist(),
                "high": encoder.high.tolist(),
            }
        return {"passed_as": "array" if "" in self.shapes else "dict"}


type ExportEncoder = LabelExportEncoder | VectorExportEncoder


def build_export_encoder(
    role: str, encoder: LabelEncoder | StandardScaler | ActionScaler
) -> ExportEncoder:
    """Returns the traceable form of `encoder`. Errors name `role`."""
    if isinstance(encoder, LabelEncoder):
        return LabelExportEncoder(encoder)
    return VectorExportEncoder(role, encoder)
