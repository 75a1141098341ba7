"""A continuous task's reward, over the one or two dimensions at a time that it depends on most.

The remaining dimensions take their values from the centroids of the demonstrated steps. A slice
through a single point would leave the data almost everywhere.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.contour import QuadContourSet
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distirl_jax.data.arrays import take_rows
from distirl_jax.data.coverage import EncodedStateActions
from distirl_jax.data.encodings import ActionScaler, StandardScaler
from distirl_jax.inference.model import Model
from distirl_jax.reports.drawing import (
    GRAY,
    Margins,
    add_colorbar,
    create_panels,
    format_label,
    get_color_options,
    set_labels,
)
from distirl_jax.reports.reward_statistics import (
    QUERY_ROW_COUNT,
    compute_statistics,
    format_pair,
    get_centroids,
    get_statistic_titles,
)

_GRID_SIZE, _CURVE_POINT_COUNT = 24, 128
_NEIGHBOR_COUNT = 12
_CONTOUR_COUNT = 12
_MAX_CURVES = 6
_MAX_RANKED_DIMENSIONS = 512
_RANKING_ROW_COUNT, _MIN_ROWS_PER_DIMENSION = 4096, 32

type Statistics = dict[str, np.ndarray]


class Dimension(NamedTuple):
    """A column of the encoded vectors. Its value in the user's units is `center + scale * x`."""

    column: int
    name: str
    center: float
    scale: float
    is_action: bool

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self.center + self.scale * values


class Projection(NamedTuple):
    """The reward on a grid over some dimensions, in the user's units."""

    dimensions: tuple[Dimension, ...]
    axes: list[Float[np.ndarray, "size"]]
    centroid_positions: list[Float[np.ndarray, "centroids"]]
    statistics: Statistics
    support_distances: Float[np.ndarray, "*sizes"]  # Up to 1 within the support.


def plot_reward_projections(model: Model) -> Figure:
    """Draws each statistic over each pair of up to three dimensions, or along the only one."""
    dimensions = list_dimensions(model)
    if len(dimensions) == 1:
        return _plot_curves(model, dimensions[0])
    pairs = itertools.combinations(_select_dimensions(model, dimensions), 2)
    projections = [_compute_projection(model, pair, _GRID_SIZE) for pair in pairs]
    titles, column_count = get_statistic_titles(model), len(projections)
    figure, panels = create_panels(
        len(titles) * column_count, column_count, (2.2, 2.2), Margins(right=0.05, top=0.25), 1.0
    )
    rows = itertools.batched(panels, column_count, strict=True)
    for row, (statistic, title) in zip(rows, titles.items(), strict=True):
        values = np.concatenate(
            [x.statistics[statistic][x.support_distances <= 1] for x in projections]
        )
        levels = MaxNLocator(_CONTOUR_COUNT).tick_values(values.min(), values.max())
        for panel, projection in zip(row, projections, strict=True):
            contours = _draw_map(panel, projection, statistic, levels)
            set_labels(panel, "", *(dimension.name for dimension in projection.dimensions))
        add_colorbar(row[-1], contours).set_label(title, fontsize=9)
    return figure


def list_dimensions(model: Model) -> list[Dimension]:
    """Returns the continuous dimensions of the reward's input."""
    observations, actions = model.encoders.observations, model.encoders.actions
    fields: list[tuple[str, float, float, bool]] = []
    if isinstance(observations, StandardScaler):
        names = [
            f"{format_label(key or 'observation')}{list(index or (0,))}"
            for key, shape in observations.shapes.items()
            for index in np.ndindex(*shape)
        ]
        fields += zip(names, observations.mean, observations.scale, itertools.repeat(False))
    if isinstance(actions, ActionScaler) and not (fields and model.config.reward_inputs == "state"):
        names = [f"action[{index}]" for index in range(actions.size)]
        fields += zip(names, actions.centers, actions.half_widths, itertools.repeat(True))
    return [Dimension(column, *values) for column, values in enumerate(fields)]


def _select_dimensions(model: Model, dimensions: list[Dimension]) -> list[Dimension]:
    """Returns the two most important of the observation, and the most important of the rest."""
    dimensions = dimensions[-_MAX_RANKED_DIMENSIONS:]
    importances = _compute_importances(model, np.array([x.column for x in dimensions]))
    ranked = [dimensions[index] for index in np.argsort(-importances, kind="stable")]
    selected = [x for x in ranked if not x.is_action][:2]
    return (selected + [x for x in ranked if x not in selected])[:3]


def _compute_importances(
    model: Model, columns: Int[np.ndarray, "columns"]
) -> Float[np.ndarray, "columns"]:
    """Returns the permutation importance: the reward's mean absolute change, over centroids."""
    centroids = get_centroids(model)
    row_count = max(_RANKING_ROW_COUNT // len(columns), _MIN_ROWS_PER_DIMENSION)
    indices, donors = np.random.default_rng(0).integers(len(centroids.vectors), size=(2, row_count))
    columns = columns[:, None, None]
    values = centroids.vectors[donors[:, None], columns]
    permuted = _evaluate_modified_centroids(model, indices, columns, values)
    original = compute_statistics(model, *centroids.decode(model.encoders))
    names = original.keys() - {"skewness"}  # The others have the reward's unit.
    return np.sum([np.abs(permuted[x] - original[x][indices]).mean(axis=1) for x in names], axis=0)


def _compute_projection(model: Model, dimensions: tuple[Dimension, ...], size: int) -> Projection:
    """Averages the reward at each grid point over the centroids that are nearest to it."""
    columns = np.array([dimension.column for dimension in dimensions])
    positions = get_centroids(model).vectors[:, columns]
    axes, support_radius = _create_axes(model, dimensions, size)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)[..., None, :]
    distances = np.linalg.norm(points - positions, axis=-1)
    neighbors = np.argsort(distances, axis=-1)[..., :_NEIGHBOR_COUNT]
    distances = np.take_along_axis(distances, neighbors, axis=-1)
    # A weight falls to 0 as its centroid leaves the neighbors, so that the map is continuous.
    weights = distances[..., -1:] ** 2 - distances**2 + 1e-9
    statistics = _evaluate_modified_centroids(model, neighbors, columns, points)
    return Projection(
        dimensions=dimensions,
        axes=list(map(Dimension.decode, dimensions, axes, strict=True)),
        centroid_positions=list(map(Dimension.decode, dimensions, positions.T, strict=True)),
        statistics={name: np.average(x, -1, weights) for name, x in statistics.items()},
        support_distances=distances[..., 0] / support_radius,
    )


def _create_axes(
    model: Model, dimensions: tuple[Dimension, ...], size: int
) -> tuple[list[np.ndarray], float]:
    """Returns each dimension's encoded grid, and the radius of the support around a centroid."""
    assert model.coverage is not None
    centroids = model.coverage.centroids
    # The plotted dimensions' part of the steps' root mean square distance from their centroids.
    radius = float(model.coverage.radius) * math.sqrt(len(dimensions) / centroids.shape[1])
    axes = []
    for dimension in dimensions:
        values, margin = centroids[:, dimension.column].tolist(), 2 * radius
        low, high = (-1, 1) if dimension.is_action else (min(values) - margin, max(values) + margin)
        axes.append(np.linspace(low, high, size))
    # At least the grid's spacing, so that no centroid falls between the grid points.
    return axes, max(radius, *(axis[1] - axis[0] for axis in axes))


def _evaluate_modified_centroids(
    model: Model,
    indices: Int[np.ndarray, "*#batch"],
    columns: Int[np.ndarray, "*#batch modified"],
    values: Float[np.ndarray, "*#batch modified"],
) -> Statistics:
    """Computes the statistics of the centroids `indices`, with `columns` set to `values`."""
    arrays = np.broadcast_arrays(indices[..., None], columns, values)
    batch_shape = arrays[0].shape[:-1]
    indices, columns, values = (x.reshape(-1, x.shape[-1]) for x in arrays)
    centroids, results = get_centroids(model), []
    for start in range(0, len(indices), QUERY_ROW_COUNT):  # Bounds the memory for wide vectors.
        rows = slice(start, start + QUERY_ROW_COUNT)
        pairs = EncodedStateActions(*(x[indices[rows, 0]] for x in centroids))
        np.put_along_axis(pairs.vectors, columns[rows], values[rows], axis=1)
        results.append(compute_statistics(model, *pairs.decode(model.encoders)))
    return {x: np.concatenate([y[x] for y in results]).reshape(batch_shape) for x in results[0]}


def _draw_map(
    panel: Axes, projection: Projection, statistic: str, levels: Sequence[float]
) -> QuadContourSet:
    values = projection.statistics[statistic].T.clip(levels[0], levels[-1])
    contours = panel.contourf(*projection.axes, values, levels, **get_color_options(statistic))
    distances = projection.support_distances.T
    panel.contourf(*projection.axes, distances, [1, distances.max() + 1], colors=GRAY, alpha=0.85)
    panel.plot(*projection.centroid_positions, ".", color="black", alpha=0.55, markersize=1.5)
    return contours


def _plot_curves(model: Model, dimension: Dimension) -> Figure:
    """Draws a curve for each of the first demonstrated labels of the discrete state or action."""
    assert model.coverage is not None
    (axis,), support_radius = _create_axes(model, (dimension,), _CURVE_POINT_COUNT)
    distances = np.abs(axis[:, None] - model.coverage.centroids[:, dimension.column]).min(axis=1)
    curves = {}
    for label_code in model.coverage.label_codes[:_MAX_CURVES]:
        vectors = np.tile(axis[:, None], model.coverage.centroids.shape[1])
        pairs = EncodedStateActions(vectors, np.full(len(axis), label_code)).decode(model.encoders)
        label = format_pair(model, *(take_rows(column, 0) for column in pairs))
        curves[label] = compute_statistics(model, *pairs)
    titles, positions = get_statistic_titles(model), dimension.decode(axis)
    figure, panels = create_panels(len(titles), 3, margins=Margins(top=0.45))
    for panel, (statistic, title) in zip(panels, titles.items(), strict=True):
        band: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "linewidth": 0}
        panel.fill_between(positions, 0, 1, distances > support_radius, color=GRAY, **band)
        for label, statistics in curves.items():
            panel.plot(positions, statistics[statistic], label=label)
        set_labels(panel, title, dimension.name)
    if len(curves) > 1:
        panels[0].legend(fontsize=8, frameon=False)
    return figure
