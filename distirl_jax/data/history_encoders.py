"""Encoders of states that consist of the last few observations."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from distirl_jax.data.arrays import as_array
from distirl_jax.data.encodings import JointLabelEncoder, LabelEncoder, StandardScaler
from distirl_jax.errors import DataError

# Marks a lag from before the start of an episode, or an unknown label.
NO_LABEL = -1


@dataclasses.dataclass(eq=False)
class HistoryEncoder(LabelEncoder):
    """Maps the names of label histories, such as "57>116", to indices.

    Every suffix of a state is a state too, down to each single label. Any other history is encoded
    as its longest suffix that is a state.

    Attributes:
      length: The maximum number of labels in a history.
      separator: Joins the labels of a name, oldest first. No label contains it.
      base_labels: The labels of single observations, in sorted order.
      is_joint: Whether a single observation is a vector of integers.
    """

    length: int
    separator: str
    base_labels: Sequence[Any]
    is_joint: bool

    @functools.cached_property
    def base(self) -> LabelEncoder:
        """The encoder of single observations."""
        encoder_class = JointLabelEncoder if self.is_joint else LabelEncoder
        return encoder_class(self.name, np.array(self.base_labels))

    @functools.cached_property
    def lags(self) -> Int[np.ndarray, "states length"]:
        """Each state's indices in `base`, newest first, padded with `NO_LABEL`."""
        return self._parse_names(self.labels)

    @functools.cached_property
    def suffixes(self) -> Int[np.ndarray, "states length"]:
        """Column k has the state of each state's last k + 1 labels, or of all if it has fewer."""
        lengths = range(1, self.length + 1)
        return np.stack([self.find_states(self.lags[:, :k]) for k in lengths], axis=1)

    def as_labels(self, values: Any) -> np.ndarray:
        array = as_array(self.name, values)
        if array.dtype.kind != "U":
            example = max(self.labels[:100].tolist(), key=len)
            raise DataError(
                f"{self.name}: with history={self.length}, a state is a name such as {example!r}, "
                f"not {array.dtype}; convert the recent observations with model.build_state"
            )
        return super().as_labels(array)

    def find_states(self, lags: Int[np.ndarray, "rows lags"]) -> Int[np.ndarray, "rows"]:
        """Returns the state of each row's longest known suffix. `lags[:, 0]` must be labels."""
        keys, children = self._trie
        states, is_matching = np.full(len(lags), NO_LABEL), np.ones(len(lags), bool)
        for labels in lags.T:
            requested = self._compute_trie_keys(states, labels)
            positions = np.minimum(np.searchsorted(keys, requested), len(keys) - 1)
            is_matching &= (labels != NO_LABEL) & (keys[positions] == requested)
            states = np.where(is_matching, children[positions], states)
        return states

    @functools.cached_property
    def _trie(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of (a state without its oldest label, that label), and their states."""
        _, has_parent, parent_names = np.strings.partition(self.labels, self.separator)
        parents = np.where(has_parent != "", np.searchsorted(self.labels, parent_names), NO_LABEL)
        oldest = self.lags[np.arange(self.size), np.sum(self.lags != NO_LABEL, axis=1) - 1]
        keys = self._compute_trie_keys(parents, oldest)
        return np.sort(keys), np.argsort(keys)

    def _compute_trie_keys(self, states: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return states.astype(np.int64) * self.base.size + labels

    def _parse_names(self, names: np.ndarray) -> np.ndarray:
        indices = {str(label): index for index, label in enumerate(self.base_labels)}
        lags = np.full((len(names), self.length), NO_LABEL, np.int32)
        for row, name in zip(lags, names.tolist(), strict=True):
            labels = name.split(self.separator)[::-1][: self.length]
            row[: len(labels)] = [indices.get(label, NO_LABEL) for label in labels]
        return lags

    def _search_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, is_known = super()._search_labels(labels)
        if (rows := np.flatnonzero(~is_known)).size:
            names, inverse = np.unique_inverse(labels[rows])
            states = self.find_states(self._parse_names(names))[inverse]
            indices[rows], is_known[rows] = np.maximum(states, 0), states != NO_LABEL
        return indices, is_known


class HistoryScaler(StandardScaler):
    """Standardizes observations that are stacked along a first axis of time, oldest first."""

    @classmethod
    def create(cls, base: StandardScaler, length: int) -> Self:
        """Returns the scaler that treats each of `length` observations as `base` does."""
        shapes = {key: (length, *shape) for key, shape in base.shapes.items()}
        columns = np.arange(base.size)
        blocks = np.split(columns, np.cumsum([np.prod(x, dtype=int) for x in base.shapes.values()]))
        columns = np.concatenate([np.tile(block, length) for block in blocks])
        return cls(shapes, base.mean[columns], base.scale[columns])

    @property
    def length(self) -> int:
        """The number of observations in a history."""
        return next(iter(self.shapes.values()))[0]

    @functools.cached_property
    def base(self) -> StandardScaler:
        """The scaler of single observations."""
        shapes = {key: tuple(shape[1:]) for key, shape in self.shapes.items()}
        columns = np.arange(self.size)
        blocks = np.split(columns, np.cumsum([np.prod(x) for x in self.shapes.values()]))
        columns = np.concatenate([block[: len(block) // self.length] for block in blocks])
        return StandardScaler(shapes, self.mean[columns], self.scale[columns])

    @functools.cached_property
    def window_columns(self) -> Int[np.ndarray, "size"]:
        """The index of each column in `length` outputs of `base`, concatenated oldest first."""
        key_offsets = np.cumsum([np.prod(x, dtype=int) for x in self.base.shapes.values()])
        blocks = np.split(np.arange(self.size).reshape(self.length, -1), key_offsets, axis=1)
        return np.concatenate([block.ravel() for block in blocks])


def get_base_encoder(encoder: LabelEncoder | StandardScaler) -> LabelEncoder | StandardScaler:
    """Returns the encoder of single observations, which is `encoder` if it has no history."""
    return encoder.base if isinstance(encoder, HistoryEncoder | HistoryScaler) else encoder


def get_history_length(encoder: LabelEncoder | StandardScaler) -> int:
    """Returns the number of observations in the states of `encoder`."""
    return encoder.length if isinstance(encoder, HistoryEncoder | HistoryScaler) else 1


def get_suffixes(encoder: LabelEncoder | StandardScaler) -> np.ndarray | None:
    """Returns `HistoryEncoder.suffixes`, or None unless the states are histories of labels."""
    return encoder.suffixes if isinstance(encoder, HistoryEncoder) else None
