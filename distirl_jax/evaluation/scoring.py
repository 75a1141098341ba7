"""A model's reward and action likelihood at each step of some demonstrations."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distirl_jax.data.arrays import take_rows
from distirl_jax.data.coverage import EncodedStateActions
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encodings import LabelEncoder
from distirl_jax.data.history import add_history
from distirl_jax.errors import DataError
from distirl_jax.inference.model import Model

DEFAULT_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


class KnownSteps(NamedTuple):
    """The steps whose state and action a model can encode. `mask` has shape [all steps]."""

    mask: np.ndarray
    observations: Any
    actions: np.ndarray


def score(
    model: Model,
    demos: Demonstrations,
    *,
    levels: Sequence[float] = DEFAULT_LEVELS,
    group: str | None = None,
) -> pd.DataFrame:
    """Scores each step: its reward, its action's log-probability and its distance from the data.

    Args:
      model: The model that scores.
      demos: The steps to score. Those with a label that the model lacks get NaN, and a warning.
      levels: The levels of the reward's quantiles.
      group: The group whose policy is used. By default, each episode's own.

    Returns:
      A row for each step, in the order of the source. The first columns identify the step: its
      zero-based `row` in the source, its `episode` and `step`, and any `group`, `subject` and
      `state` and `action` labels.
    """
    model.require_convergence()
    demos = add_history(demos, model.encoders.observations)
    known = select_known_steps(model, demos)
    pairs = known.observations, known.actions
    columns: dict[str, np.ndarray] = {}
    if "reward" in model.learned:
        reward = model.reward(*pairs)
        quantiles = zip(levels, reward.quantile(levels).T, strict=True)
        columns |= {"reward_mean": reward.mean, "reward_std": reward.std}
        columns |= {f"reward_q{100 * level:02g}": values for level, values in quantiles}
        columns["reward_disagreement"] = reward.disagreement
    groups = get_step_groups(model, demos, group, known.mask)
    columns["action_log_prob"] = model.action_log_prob(*pairs, group=groups)
    if model.coverage:
        encoded = EncodedStateActions.create(demos, model.encoders, known.mask)
        columns["distance"] = model.coverage.compute_distances(encoded)
    if not known.mask.all():
        warnings.warn(
            f"{np.sum(~known.mask):,} step(s) have an unknown label and are not scored; the first "
            f"is {_format_unknown_step(demos, known.mask)}",
            stacklevel=2,
        )
    scores = pd.DataFrame(columns, index=np.flatnonzero(known.mask))
    table = pd.DataFrame(_get_identifier_columns(model, demos)).join(scores)
    return table.sort_values("row", kind="stable", ignore_index=True)


def select_known_steps(model: Model, demos: Demonstrations) -> KnownSteps:
    """Selects the steps whose labels `model` has, or raises `DataError` if there are none."""
    demos, mask = add_history(demos, model.encoders.observations), np.ones(len(demos), bool)
    for encoder, values in _get_label_columns(model, demos).values():
        mask &= encoder.lookup(values)[1]
    if not mask.any():
        raise DataError(
            f"every step has an unknown label, as in {_format_unknown_step(demos, mask)}"
        )
    rows = slice(None) if mask.all() else mask  # A slice does not copy.
    return KnownSteps(mask, take_rows(demos.observations, rows), demos.actions[rows])


def get_step_groups(
    model: Model, demos: Demonstrations, group: str | None = None, rows: Any = slice(None)
) -> Any:
    """Returns the `group` argument of a query about `rows`: `group`, or else each step's own."""
    if group is None and demos.groups is not None and model.encoders.groups.size > 1:
        return demos.groups[demos.episode_index[rows]]
    return group


def _get_label_columns(model: Model, demos: Demonstrations) -> dict[str, tuple[LabelEncoder, Any]]:
    columns = {
        "state": (model.encoders.observations, demos.observations),
        "action": (model.encoders.actions, demos.actions),
    }
    return {
        name: (encoder, values)
        for name, (encoder, values) in columns.items()
        if isinstance(encoder, LabelEncoder)
    }


def _get_identifier_columns(model: Model, demos: Demonstrations) -> dict[str, Any]:
    episodes = demos.episode_index
    columns = {
        "row": demos.source_row_index,
        "episode": episodes if demos.names is None else demos.episode_ids[episodes],
        "step": demos.step_index,
    }
    for name, labels in (("group", demos.groups), ("subject", demos.subjects)):
        if labels is not None:
            columns[name] = labels[episodes]
    for name, (encoder, values) in _get_label_columns(model, demos).items():
        columns[name] = encoder.as_labels(values).ravel()
    return columns


def _format_unknown_step(demos: Demonstrations, known_mask: np.ndarray) -> str:
    steps = np.flatnonzero(~known_mask)
    step = steps[demos.source_row_index[steps].argmin()]
    columns = {"state": demos.observations, "action": demos.actions}
    labels = [
        f"{name} {values[step].tolist()!r}"
        for name, values in columns.items()
        if isinstance(values, np.ndarray) and values.dtype.kind != "f"
    ]
    return ", ".join([f"row {demos.source_row_index[step]}", *labels])
