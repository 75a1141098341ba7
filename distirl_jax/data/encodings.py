"""Converts between the user's units or labels and the networks' inputs and outputs.

`encode` takes one row or a batch, and returns a batch and whether the input was a single row.
`rescale` and `ActionScaler.decode` also accept JAX arrays, for exported functions.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from distirl_jax.data.arrays import (
    Column,
    as_array,
    as_column,
    flatten_keys,
    get_arrays_by_key,
    is_whole,
)
from distirl_jax.data.keys import Shape
from distirl_jax.errors import DataError

# Larger inputs could overflow a network's float32 arithmetic.
MAX_Z_SCORE = 1e15
# Large arrays are processed in blocks of this many values, so that float64 copies stay small.
_BLOCK_VALUES = 2**17


@dataclasses.dataclass(eq=False)
class LabelEncoder:
    """Maps integer or text labels to their indices in sorted order."""

    name: str
    labels: np.ndarray
    discrete: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return len(self.labels)

    def encode(self, values: Any) -> tuple[np.ndarray, bool]:
        """Returns int32 indices of shape [rows], and whether `values` was a single label."""
        # The fast path for control loops. An unknown label falls through to the checks below.
        if isinstance(values, int | np.integer) and values in self._indices_by_label:
            return np.array([self._indices_by_label[values]], np.int32), True
        labels = self.as_labels(values)
        indices, is_known = self._search_labels(labels.ravel())
        if not is_known.all():
            raise DataError(f"{self.name}: unknown label {labels.flat[is_known.argmin()].item()!r}")
        return indices, labels.ndim == 0

    def lookup(self, values: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns indices of shape [rows], 0 for unknown labels, and a mask of the known ones."""
        indices, is_known = self._search_labels(self.as_labels(values).ravel())
        return indices * is_known, is_known

    def decode(self, indices: np.ndarray) -> np.ndarray:
        return self.labels[indices]

    def as_labels(self, values: Any) -> np.ndarray:
        """Validates one label or a batch, and returns it in the form of `labels`."""
        array = as_array(self.name, values)
        if array.shape[1:] not in ((), (1,)):
            raise DataError(f"{self.name}: expected one label per row, not shape {array.shape}")
        return array

    @functools.cached_property
    def _indices_by_label(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.labels.tolist())}

    def _search_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, is_known = np.zeros(len(labels), np.int32), np.zeros(len(labels), bool)
        if (labels.dtype.kind == "U") == (self.labels.dtype.kind == "U"):
            for rows in _iterate_row_slices(len(labels), 1):
                indices[rows] = np.minimum(
                    np.searchsorted(self.labels, labels[rows]), self.size - 1
                )
                is_known[rows] = self.labels[indices[rows]] == labels[rows]
        return indices, is_known


class JointLabelEncoder(LabelEncoder):
    """Maps integer vectors, such as MultiDiscrete actions, to one index each.

    `labels` names each vector as text, for example "0,2". `encode` accepts a vector, a batch of
    vectors, a tuple of components or that text. `decode` returns vectors.
    """

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        """The components of each label, shape [labels, components]."""
        return np.array([label.split(",") for label in self.labels.tolist()], np.int64)

    def decode(self, indices: np.ndarray) -> np.ndarray:
        return self.vectors[indices]

    def as_labels(self, values: Any) -> np.ndarray:
        array = as_array(self.name, values)
        if array.dtype.kind == "U":
            return super().as_labels(array)
        array = array.T if isinstance(values, tuple) else array
        width = self.vectors.shape[1]
        if array.ndim not in (1, 2) or array.shape[-1] != width or not is_whole(array):
            raise DataError(
                f"{self.name}: expected {width} integers, or a batch of them, "
                f"not {array.dtype} of shape {array.shape}"
            )
        vectors, inverse = np.unique(array.reshape(-1, width), axis=0, return_inverse=True)
        return format_joint_labels(vectors)[inverse].reshape(array.shape[:-1])


def format_joint_labels(vectors: np.ndarray) -> np.ndarray:
    """Converts whole numbers of shape [rows, components] to text labels of shape [rows]."""
    return np.array([",".join(map(str, row)) for row in vectors.astype(np.int64).tolist()], str)


@dataclasses.dataclass(eq=False)
class StandardScaler:
    """Standardizes observations as one vector, in which a dict's keys are in sorted order."""

    shapes: dict[str, Shape]
    mean: np.ndarray
    scale: np.ndarray
    discrete: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return len(self.mean)

    def encode(self, values: Any) -> tuple[np.ndarray, bool]:
        """Returns float32 z-scores of shape [rows, size], and whether `values` was one row."""
        if (vector := _flatten_single_row(values, self.shapes)) is not None:
            # The fast path for control loops. Invalid input falls through to the checks below.
            z_scores = self.rescale(vector)
            if z_scores.dot(z_scores) < MAX_Z_SCORE:
                return z_scores[None].astype(np.float32), True
        if "" not in self.shapes and self._has_tuple_keys:
            values = flatten_keys(values, tuple)
        matrices, is_single = flatten_to_matrices(
            "observations", as_column("observations", values), self.shapes
        )
        encoded = np.empty((len(matrices[0]), self.size), np.float32)
        for rows, block in iterate_float_blocks(matrices):
            z_scores = self.rescale(block)
            if np.abs(z_scores).max() > MAX_Z_SCORE:
                row_index = rows.start + np.abs(z_scores).max(axis=1).argmax()
                raise DataError(
                    f"observations[{row_index}] has |z-score| {np.abs(z_scores).max():.3g}, "
                    f"above the float32-safe limit {MAX_Z_SCORE:.0e}"
                )
            encoded[rows] = z_scores
        return encoded, is_single

    def rescale(self, vectors: Any) -> Any:
        return (vectors - self.mean) / self.scale

    def decode(self, z_scores: np.ndarray) -> Any:
        offsets = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        matrices = np.split(self.mean + self.scale * z_scores, offsets[:-1], axis=1)
        arrays = {
            k: x.reshape(-1, *self.shapes[k]) for k, x in zip(self.shapes, matrices, strict=True)
        }
        return arrays.get("", arrays)

    @functools.cached_property
    def _has_tuple_keys(self) -> bool:
        """Whether some keys are the indices of a Tuple space."""
        return any(segment.isdigit() for key in self.shapes for segment in key.split("/"))


@dataclasses.dataclass(eq=False)
class ActionScaler:
    """Scales continuous actions to vectors in [−1, 1], and clips those outside the bounds.

    `binary_dimensions` has (column, lower, upper) for each column, such as a gripper's, that took
    only two values. Such a column is decoded to the nearer value.
    """

    shape: Shape
    low: np.ndarray
    high: np.ndarray
    dtype: str
    binary_dimensions: Sequence[tuple[int, float, float]] = ()
    discrete: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return len(self.low)

    @functools.cached_property
    def centers(self) -> np.ndarray:
        return (self.low + self.high) / 2

    @functools.cached_property
    def half_widths(self) -> np.ndarray:
        """Half of each dimension's range; 1 for a constant dimension."""
        return np.where(self.high > self.low, (self.high - self.low) / 2, 1.0)

    def encode(self, values: Any) -> tuple[np.ndarray, bool]:
        # The fast path for control loops. Invalid input falls through to the checks below.
        vector = _flatten_single_row(values, {"": self.shape})
        if vector is not None and all(map(math.isfinite, vector.tolist())):
            return self.rescale(vector)[None].astype(np.float32), True
        matrices, is_single = flatten_to_matrices(
            "actions", as_array("actions", values), {"": self.shape}
        )
        encoded = np.empty(matrices[0].shape, np.float32)
        for rows, block in iterate_float_blocks(matrices):
            encoded[rows] = self.rescale(block)
        return encoded, is_single

    def rescale(self, vectors: Any) -> Any:
        return (vectors.clip(self.low, self.high) - self.centers) / self.half_widths

    def decode(self, actions: Any, xp: Any = np) -> Any:
        values = self.centers + self.half_widths * actions
        for column, lower, upper in self.binary_dimensions:
            snapped = xp.where(values > (lower + upper) / 2, upper, lower)
            values = xp.where(np.arange(self.size) == column, snapped, values)
        values = xp.minimum(xp.maximum(values, self.low), self.high)  # Faster than clip.
        return values.astype(self.dtype).reshape(-1, *self.shape)


def _flatten_single_row(values: Any, shapes: dict[str, Shape]) -> np.ndarray | None:
    """Returns one row of float arrays, or a flat dict of them, as a float64 vector. Else None."""
    arrays, vectors = values if type(values) is dict else {"": values}, []
    for key, shape in shapes.items():
        array = arrays.get(key)
        if type(array) is not np.ndarray or array.dtype.kind != "f" or array.shape != tuple(shape):
            return None
        vectors.append(array.ravel())
    return (vectors[0] if len(vectors) == 1 else np.concatenate(vectors)).astype(np.float64)


def _iterate_row_slices(row_count: int, width: int) -> Iterator[slice]:
    block_rows = max(_BLOCK_VALUES // width, 1)
    return (slice(start, start + block_rows) for start in range(0, row_count, block_rows))


def iterate_float_blocks(matrices: list[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields row slices of the concatenated matrices, in float64 to resolve large offsets."""
    for rows in _iterate_row_slices(len(matrices[0]), sum(matrix.shape[1] for matrix in matrices)):
        yield rows, np.concatenate([matrix[rows] for matrix in matrices], axis=1, dtype=np.float64)


def flatten_to_matrices(
    name: str, column: Column, shapes: dict[str, Shape]
) -> tuple[list[np.ndarray], bool]:
    """Checks a column against the expected shapes, and flattens each row.

    Args:
      name: The column's name, for error messages.
      column: One row or a batch.
      shapes: The shape of one row under each key.

    Returns:
      A matrix [rows, values] for each key, and whether `column` was a single row.
    """
    arrays, matrices, batch_shapes = get_arrays_by_key(column), [], set()
    for key, shape in shapes.items():
        if key not in arrays:
            reason = f"the key {key!r} is missing" if key else "expected an array, not a dict"
            raise DataError(f"{name}: {reason}")
        array, shape = arrays[key], tuple(shape)
        if array.dtype.kind == "U" or shape not in (array.shape, array.shape[1:]):
            raise DataError(
                f"{name}/{key}".rstrip("/") + f": expected numbers of shape {shape}, or a batch "
                f"of them, not {array.dtype} of shape {array.shape}"
            )
        batch_shapes.add(array.shape[: array.ndim - len(shape)])
        matrices.append(array.reshape(-1, math.prod(shape)))
    if len(batch_shapes) > 1:
        raise DataError(f"{name}: the keys differ in their number of rows")
    return matrices, batch_shapes == {()}
