"""Converts observations to states that hold the last `history` of them.

A history of labels is a name such as "57>116", which is shorter at the start of an episode and
after a gap. A history of vectors has a first axis of time, and there repeats the first observation.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from distirl_jax.data.arrays import (
    Column,
    as_column,
    compare_rows,
    flatten_keys,
    map_column,
    take_rows,
)
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encodings import JointLabelEncoder, LabelEncoder, StandardScaler
from distirl_jax.data.history_encoders import (
    NO_LABEL,
    HistoryEncoder,
    HistoryScaler,
    get_base_encoder,
    get_history_length,
)
from distirl_jax.errors import DataError

type ObservationEncoder = LabelEncoder | StandardScaler

MAX_HISTORY_STATES = 1_000_000
# Names use the first of these that no label contains. The last is ASCII's unit separator.
_SEPARATORS = (">", "→", "»", "\x1f")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HistoryDemonstrations(Demonstrations):
    """Demonstrations whose observations are histories. `source` has the single observations."""

    source: Demonstrations

    def select(self, episodes: np.ndarray) -> Self:
        return dataclasses.replace(super().select(episodes), source=self.source.select(episodes))


class HistoryWindows:
    """Builds the encoded states of running episodes, with one row for each episode.

    A *window* holds an episode's last encoded observations, oldest first, in one row.
    """

    def __init__(self, encoder: ObservationEncoder) -> None:
        self._encoder, self._length = encoder, get_history_length(encoder)
        self.base = get_base_encoder(encoder)

    def start_windows(self, encoded: np.ndarray) -> np.ndarray:
        """Returns the windows of episodes whose first observations `base` has encoded."""
        if isinstance(self._encoder, HistoryEncoder):
            return np.column_stack([np.full((len(encoded), self._length - 1), NO_LABEL), encoded])
        return np.tile(encoded, self._length)

    def shift_windows(self, windows: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """Returns the windows after one more observation, which `base` has encoded."""
        if self._length == 1:
            return encoded
        newest = encoded.reshape(len(encoded), windows.shape[1] // self._length)
        return np.concatenate([windows[:, newest.shape[1] :], newest], axis=1)

    def get_states(self, windows: np.ndarray) -> np.ndarray:
        """Returns what the model's encoder would give for each window's history."""
        if isinstance(self._encoder, HistoryEncoder):
            return self._encoder.find_states(windows[:, ::-1]).astype(np.int32)
        if isinstance(self._encoder, HistoryScaler):
            return windows.take(self._encoder.window_columns, axis=1)
        return windows


def fit_history_encoder(
    base: ObservationEncoder, datasets: Sequence[Demonstrations], length: int
) -> HistoryEncoder | HistoryScaler:
    """Builds the encoder of histories.

    Args:
      base: The encoder of single observations.
      datasets: Of labels, the states are the histories that occur in these, and their suffixes.
      length: The number of observations in a history.

    Returns:
      The encoder.

    Raises:
      DataError: If there are more than `MAX_HISTORY_STATES` states.
    """
    if isinstance(base, StandardScaler):
        return HistoryScaler.create(base, length)
    base_labels = base.labels.tolist()
    text = "".join(map(str, base_labels))
    separator = next((x for x in _SEPARATORS if x not in text), None)
    if separator is None:
        raise DataError(f"history requires a separator that no label contains: {_SEPARATORS}")
    names = np.array(sorted(map(str, base_labels)))
    encoder = HistoryEncoder(
        base.name, names, length, separator, base_labels, isinstance(base, JointLabelEncoder)
    )
    for demos in datasets:
        for columns in _iterate_names(demos, encoder):
            names = np.unique(np.concatenate([names, *map(np.unique, columns)]))
            if len(names) > MAX_HISTORY_STATES:
                raise DataError(
                    f"history={length} gives more than the limit of {MAX_HISTORY_STATES:,} states; "
                    "lower it"
                )
    return dataclasses.replace(encoder, labels=np.array(names.tolist()))


def add_history(demos: Demonstrations, encoder: ObservationEncoder) -> Demonstrations:
    """Replaces each observation with its history, as `encoder` takes it.

    Args:
      demos: The demonstrations. If they already have histories, they are returned unchanged.
      encoder: A model's encoder of observations. Without a history it changes nothing.

    Returns:
      The same steps and episodes. No history spans a gap or the start of an episode.
    """
    if isinstance(demos, HistoryDemonstrations):
        return demos
    states: Any
    next_states: Any
    if isinstance(encoder, HistoryEncoder):
        ((states, next_states),) = collections.deque(_iterate_names(demos, encoder), maxlen=1)
    elif isinstance(encoder, HistoryScaler):
        states, next_states = _stack_vectors(demos, encoder.length)
    else:
        return demos
    fields = {field.name: getattr(demos, field.name) for field in dataclasses.fields(demos)}
    fields |= {"observations": states, "next_observations": next_states, "observation_space": None}
    return HistoryDemonstrations(**fields, source=demos)


def remove_history(demos: Demonstrations) -> Demonstrations:
    """Inverts `add_history`."""
    return demos.source if isinstance(demos, HistoryDemonstrations) else demos


def build_state(observations: Any, encoder: ObservationEncoder) -> Any:
    """Implements `Model.build_state`, which describes `observations` and the result."""
    length = get_history_length(encoder)
    if isinstance(observations, Mapping):
        columns: Any = take_rows(as_column("observations", observations), slice(-length, None))
        steps = zip(*columns.values(), strict=True)
        observations = [dict(zip(columns, step, strict=True)) for step in steps]
    is_sequence = isinstance(observations, Sequence) and not isinstance(observations, str)
    if not (is_sequence or np.ndim(observations)) or len(observations) == 0:
        raise DataError("observations: expected a sequence of at least one, oldest first")
    recent = [observations[i] for i in range(-min(length, len(observations)), 0)]
    if isinstance(encoder, HistoryEncoder):
        return encoder.separator.join(_format_labels(x, encoder).item() for x in recent)
    if isinstance(encoder, HistoryScaler):
        rows = [flatten_keys(x, () if "" in encoder.shapes else tuple) for x in recent]
        padded = [rows[0]] * (length - len(rows)) + rows
        stacked = {key: np.stack([x[key] for x in padded]) for key in padded[0]}
        return stacked.get("", stacked)
    return recent[-1]


def _iterate_names(
    demos: Demonstrations, encoder: HistoryEncoder
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each step's state and next state, with histories of length 2, 3 and so on."""
    labels = states = _format_labels(demos.observations, encoder)
    next_suffixes = encoder.separator + _format_labels(demos.next_observations, encoder)
    depths, has_next = _count_earlier_steps(demos), _has_next_observation(demos)
    for lag in range(1, encoder.length):
        next_states = states + next_suffixes
        states = np.where(depths >= lag, np.roll(labels, lag) + encoder.separator + states, states)
        yield states, np.where(has_next, next_states, states)


def _format_labels(values: Any, encoder: HistoryEncoder) -> np.ndarray:
    """Returns labels as text, shape [rows]. An unknown label never reads as a known history."""
    labels, inverse = np.unique_inverse(encoder.base.as_labels(values).ravel())
    indices, is_known = encoder.base.lookup(labels)
    names = [
        str(encoder.base_labels[index]) if known else str(label).replace(encoder.separator, "?")
        for label, index, known in zip(labels.tolist(), indices, is_known, strict=True)
    ]
    return np.array(names)[inverse]


def _stack_vectors(demos: Demonstrations, length: int) -> tuple[Column, Column]:
    lags = np.minimum(np.arange(length)[::-1], _count_earlier_steps(demos)[:, None])
    states = take_rows(demos.observations, np.arange(len(demos))[:, None] - lags)
    lacks_next = ~_has_next_observation(demos)

    def shift_history(history: np.ndarray, newest: np.ndarray) -> np.ndarray:
        shifted = np.concatenate([history[:, 1:], newest[:, None]], axis=1)
        shifted[lacks_next] = history[lacks_next]
        return shifted

    return states, map_column(shift_history, states, demos.next_observations)


def _count_earlier_steps(demos: Demonstrations) -> np.ndarray:
    """Returns the number of steps since the last gap or episode start, shape [steps]."""
    rows = np.arange(len(demos))
    return rows - np.maximum.accumulate(np.where(np.roll(demos.continues, 1), 0, rows))


def _has_next_observation(demos: Demonstrations) -> np.ndarray:
    """A terminal step whose next observation was not recorded repeats its own observation."""
    repeats = compare_rows(demos.observations, demos.next_observations)
    return demos.has_next & ~(demos.terminals & repeats)
