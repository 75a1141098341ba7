"""A run's report: one HTML file that needs no network and runs no script."""

import base64
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

import distirl_jax
from distirl_jax.errors import ConfigError
from distirl_jax.inference.model import Model, load
from distirl_jax.inference.summary import (
    BASELINE_NAMES,
    format_likelihood_gain,
    format_verdict,
    get_identifiability_warning,
    is_own_baseline,
)
from distirl_jax.reports import (
    choice_figures,
    reward_figures,
    reward_maps,
    reward_projections,
    run_figures,
)
from distirl_jax.reports.headlines import MAX_RETURN_GROUPS, iterate_headlines
from distirl_jax.reports.reward_statistics import build_visited_table, get_statistic_titles
from distirl_jax.storage.paths import (
    PathLike,
    atomic_write,
    require_empty_directory,
    require_new_file,
    write_text,
)
from distirl_jax.storage.remote import open_directory
from distirl_jax.validation import validate

_PAGE_FILE, _FIGURES_DIRECTORY, _METRICS_FILE = "report.html", "figures", "metrics.csv"
_EXTREME_ROW_COUNT = 3
_FREQUENT_ROW_COUNT = 8


def report(
    run: PathLike,
    out: str | os.PathLike[str] | None = None,
    *,
    figures: str | None = None,
    pairs: Sequence[tuple[Any, Any]] | None = None,
    **components: Any,
) -> str:
    """Writes `report.html` in the directory of a run or a saved model.

    Args:
      run: That directory, or a bucket URL.
      out: A new file to write instead.
      figures: "png" or "pdf": also write each figure, in the directory `figures` beside the page
        or, with `out`, in one that is named after it.
      pairs: The (state, action) pairs whose reward densities are shown.
      **components: The model's custom `family` and `networks`, as for `load`.

    Returns:
      The path of the page.
    """
    validate("figures", figures, Literal["png", "pdf", None])
    page_path = require_new_file(out) if out else None
    if page_path and page_path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"the report is a web page, so out={out} should end in .html")
    if page_path and figures:
        require_empty_directory(_get_figures_path(page_path))
    return write_report(load(run, **components), run, page_path, figures, pairs)


def write_report(
    model: Model,
    run: PathLike,
    out: Path | None = None,
    figures: str | None = None,
    pairs: Sequence[tuple[Any, Any]] | None = None,
) -> str:
    """Does the work of `report`, for valid arguments and the `model` that is stored in `run`."""
    directory = open_directory(run)
    with directory.open_local_copy([_METRICS_FILE]) as local_copy:
        metrics = _read_metrics(local_copy / _METRICS_FILE)
    # An unconverged fit gets only its curves.
    plots = _plot_results(model, pairs) if model.converged else {}
    plots |= _plot_metrics(metrics)
    html = _render_page(model, directory.name, metrics, plots)

    def write_files(page_path: Path, figures_path: Path) -> None:
        write_text(page_path, html)
        if figures:
            for name, figure in plots.items():
                save_figure(figure, figures_path / f"{name}.{figures}")

    if out:
        write_files(out, _get_figures_path(out))
        return os.fspath(out)
    with directory.open_for_writing() as path:
        write_files(path / _PAGE_FILE, path / _FIGURES_DIRECTORY)
    return f"{os.fspath(run).rstrip('/')}/{_PAGE_FILE}"


def save_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` atomically, in the format that the extension of `path` names."""
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=200)


def _get_figures_path(page_path: Path) -> Path:
    return page_path.with_name(f"{page_path.stem}_{_FIGURES_DIRECTORY}")


def _read_metrics(path: Path) -> pd.DataFrame | None:
    return pd.read_csv(path) if path.exists() and path.stat().st_size else None


def _plot_metrics(metrics: pd.DataFrame | None) -> dict[str, Figure]:
    """Plots the return in the environment, and the training metrics, if they have two steps."""
    if metrics is None or metrics["step"].nunique() < 2:
        return {}
    return_columns = list(run_figures.get_return_columns(metrics.columns))
    plots = {"curves": run_figures.plot_curves(metrics.drop(columns=return_columns))}
    if return_columns:
        columns = ["step", "seed", *return_columns[:MAX_RETURN_GROUPS]]
        plots["evaluation"] = run_figures.plot_curves(metrics[columns])
    return plots


def _plot_results(model: Model, pairs: Sequence[Any] | None) -> dict[str, Figure]:
    """Plots each figure for which the model has data."""
    plots = {}
    if "reward" in model.learned and reward_figures.has_data_coverage(model):
        plots["rewards"] = reward_figures.plot_rewards(model)
    if pairs or (plots and model.diagnostics["has_spread"]):
        plots["densities"] = reward_figures.plot_densities(model, pairs)
    for name, diagnostic, plot in (
        ("coefficients", "coefficients", choice_figures.plot_coefficients),
        ("choices", "choice_fit", choice_figures.plot_choice_fit),
        ("reward_fit", "reward_fit", reward_figures.plot_reward_fit),
        ("returns", "returns", run_figures.plot_returns),
        ("held_out", "held_out", run_figures.plot_held_out),
    ):
        if model.diagnostics.get(diagnostic):
            plots[name] = plot(model)
    if frontier := model.diagnostics.get("risk_frontier"):
        plots["risk_frontier"] = run_figures.plot_risk_frontier(frontier)
    return plots


def _render_page(
    model: Model, name: str, metrics: pd.DataFrame | None, plots: dict[str, Figure]
) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    diagnostics, statistics = model.diagnostics, get_statistic_titles(model)
    reward_columns = {key: title for key, title in statistics.items() if key != "skewness"}
    reward_rows, has_unvisited_rows = [], False
    if "rewards" in plots and model.encoders.finite:
        reward_rows = _select_reward_rows(model, next(iter(statistics)))
        cells, (states, actions) = diagnostics["cells"] or {}, model.encoders.labels
        row_count = len(states) * (len(actions) if "action" in cells else 1)
        has_unvisited_rows = sum(visits > 0 for visits in cells["visits"]) < row_count
        if "std" in statistics and "std_difference" in cells:
            reward_columns["std_difference"] = "Its difference from the most visited row"
    return templates.get_template("page.html").render(
        name=name,
        model=model,
        diagnostics=diagnostics,
        version=distirl_jax.__version__,
        plots=plots,
        encode_data_url=_encode_data_url,
        headlines=list(iterate_headlines(model, metrics)),
        is_own_baseline=is_own_baseline,
        baseline_names=BASELINE_NAMES,
        verdict=diagnostics and format_verdict(diagnostics),
        is_std_unidentified=diagnostics and get_identifiability_warning(diagnostics),
        gain=(held_out := diagnostics.get("held_out")) and format_likelihood_gain(held_out),
        statistics=statistics,
        reward_columns=reward_columns,
        reward_rows=reward_rows,
        has_unvisited_rows=has_unvisited_rows,
        settings=model.config.explicit_settings,
        max_return_groups=MAX_RETURN_GROUPS,
        max_labels=reward_maps.MAX_LABELS,
        max_coefficients=choice_figures.MAX_COEFFICIENTS,
        dimension_count=len(reward_projections.list_dimensions(model)),
    )


def _select_reward_rows(model: Model, statistic: str) -> list[dict[Any, Any]]:
    table = build_visited_table(model)
    extremes = reward_maps.select_extreme_rows(table, [statistic], _EXTREME_ROW_COUNT)
    rows = extremes.union(table.nlargest(_FREQUENT_ROW_COUNT, "visits").index)
    return table.loc[rows].sort_values(statistic, ascending=False).to_dict("records")


def _encode_data_url(figure: Figure) -> str:
    """Encodes an SVG image, in which no script can run. The browser renders its text."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
