"""Helpers that the figures share. None uses pyplot or changes matplotlib's global settings.

Figures have fixed margins. A layout engine measures every text several times, and so takes longer
than the drawing itself.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

BLUE, ORANGE, RED, GRAY = "#1f6fb2", "#e08214", "#c0392b", "#d4d4d4"
_COLORMAPS = {"risk_adjusted": "viridis", "mean": "viridis", "std": "magma", "skewness": "RdBu_r"}
_MAX_LABEL_LENGTH = 24
_TICK_FONT_SIZE = 8
_POINTS_PER_INCH = 72
# Beyond these powers of ten, ticks share an exponent, so that they fit the margins.
_POWER_LIMITS = (-3, 6)


class Margins(NamedTuple):
    """The space around each panel, in inches. The defaults fit numeric ticks and one-line texts."""

    left: float = 0.75
    bottom: float = 0.5
    right: float = 0.2
    top: float = 0.35


MAP_MARGINS = Margins(right=0.75, top=0.45)


def create_figure(size: tuple[float, float]) -> Figure:
    """Creates a figure of `size` inches without a layout engine, whatever the user's `rcParams`."""
    return Figure(size, layout="none")  # type: ignore[arg-type]  # The stub lacks this value.


def create_panels(
    panel_count: int,
    column_count: int = 3,
    panel_size: tuple[float, float] = (2.5, 1.9),
    margins: Margins = Margins(),  # noqa: B008 (immutable)
    legend_width: float = 0,
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with a grid of panels.

    Args:
      panel_count: The number of panels.
      column_count: The maximum number in a row.
      panel_size: The width and the height of each one's data area, in inches.
      margins: The space for its ticks and labels.
      legend_width: Inches to add on the figure's right, for a legend or a shared colorbar.

    Returns:
      The figure, and its panels row by row.
    """
    column_count = min(column_count, panel_count)
    row_count = math.ceil(panel_count / column_count)
    horizontal_gap, vertical_gap = margins.left + margins.right, margins.bottom + margins.top
    width = column_count * (panel_size[0] + horizontal_gap) + legend_width
    height = row_count * (panel_size[1] + vertical_gap)
    figure = create_figure((width, height))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=margins.left / width,
        right=1 - (margins.right + legend_width) / width,
        bottom=margins.bottom / height,
        top=1 - margins.top / height,
        wspace=horizontal_gap / panel_size[0],
        hspace=vertical_gap / panel_size[1],
    )
    panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        _format_ticks(panel)
        for axis, length in zip((panel.xaxis, panel.yaxis), panel_size, strict=True):
            axis.set_major_locator(_create_locator(length))
    return figure, panels


def set_labels(panel: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Sets the title and the axis labels of `panel`."""
    # Given `y`, matplotlib does not measure the panel's contents to position the title.
    panel.set_title(title, fontsize=10, y=1)
    panel.set_xlabel(x, fontsize=9)
    panel.set_ylabel(y, fontsize=9)


def get_color_options(statistic: str) -> dict[str, Any]:
    """Returns the `cmap` and the `norm` for a statistic of the reward. Missing values are gray."""
    return {
        "cmap": colormaps[_COLORMAPS[statistic]].with_extremes(bad=GRAY),
        "norm": CenteredNorm() if statistic == "skewness" else None,
    }


def add_colorbar(panel: Axes, mappable: ScalarMappable) -> Colorbar:
    """Adds a colorbar to the right of `panel`, where it needs 0.75 inches."""
    width, height = np.divide(panel.bbox.size, panel.figure.dpi)
    bar_panel = panel.inset_axes((1 + 0.08 / width, 0, 0.11 / width, 1))
    colorbar = panel.figure.colorbar(mappable, cax=bar_panel, ticks=_create_locator(height))
    colorbar.outline.set_visible(False)
    bar_panel.tick_params(labelsize=_TICK_FONT_SIZE)
    return colorbar


def format_label(label: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Shortens a user's label in the middle, and escapes matplotlib's math delimiter."""
    text = "".join(x if x.isprintable() else " " for x in str(label))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[-(max_length // 2 - 1) :]}"
    return text.replace("$", r"\$")


def measure_width(texts: Iterable[str]) -> float:
    """Returns the width in inches of the widest of `texts` as a tick label."""
    font = FontProperties(size=_TICK_FONT_SIZE)
    # A character that the font lacks is drawn by the browser, about as wide as an "M".
    texts = ("".join(x if x.isascii() else "M" for x in text) for text in texts)
    widths = (text_to_path.get_text_width_height_descent(x, font, ismath=False)[0] for x in texts)
    return 1.08 * max(widths) / _POINTS_PER_INCH  # Hinting widens text at a low resolution.


def set_tick_labels(axis: Any, texts: list[str], rotation: int = 0) -> None:
    """Puts `texts` at the positions 0, 1, ... of a matplotlib axis."""
    font_size = float(np.clip(400 / len(texts), 6, _TICK_FONT_SIZE))
    axis.set_ticks(range(len(texts)), texts, fontsize=font_size, rotation=rotation)
    axis.set_tick_params(length=0)


def create_row_panels(labels: Iterable[Any], panel_count: int = 1) -> tuple[Figure, list[Axes]]:
    """Creates panels whose y positions 0, 1, ... are rows with the user's `labels`, top down."""
    texts = [format_label(label, 40) for label in labels]
    panel_size = max(4.5 / panel_count, 2.9), 0.25 * (len(texts) + 1)
    margins = Margins(left=measure_width(texts) + 0.25, right=0.3, top=0.15)
    figure, panels = create_panels(panel_count, 2, panel_size, margins)
    for panel in panels:
        panel.set_yticks(range(len(texts)), texts)
        panel.set_ylim(len(texts) - 0.4, -0.6)
    return figure, panels


def _format_ticks(panel: Axes) -> None:
    panel.tick_params(labelsize=_TICK_FONT_SIZE)
    panel.ticklabel_format(scilimits=_POWER_LIMITS)
    for axis in panel.xaxis, panel.yaxis:
        # Right-aligned, so that the y axis's exponent is in the margin and clear of the title.
        axis.get_offset_text().set(fontsize=_TICK_FONT_SIZE, horizontalalignment="right")


def _create_locator(axis_length: float) -> MaxNLocator:
    """Spaces ticks by about half an inch. Each tick takes a millisecond to draw."""
    return MaxNLocator(int(np.clip(axis_length / 0.55, 4, 6)), steps=[1, 2, 5, 10])
