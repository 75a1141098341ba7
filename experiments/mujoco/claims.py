"""The MuJoCo tables of docs/results.md, with the paper's published values beside ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from experiments import tables
from experiments.mujoco import (
    cloning,
    convergence,
    demonstrators,
    extra_data,
    figures,
    readings,
    retraining,
    simulator,
    study,
    table1,
    table2,
    table3,
    table7,
    table8,
    variants,
)
from experiments.mujoco.methods import PRESETS


def _format_normalized_returns(
    returns_by_row: Mapping[str, Sequence[float]], demonstrator_returns: Sequence[float]
) -> dict[str, str]:
    return {
        heading: ", ".join(f"{value:.2f}" for value in np.divide(returns, demonstrator_returns))
        for heading, returns in returns_by_row.items()
    }


def _format_cells(cells: list[study.Cell], **row_options: Any) -> str:
    """Formats only the cells that have enough seeds for a meaningful interval."""
    results = tables.read_results(study.RESULTS_NAME)
    cells = [x for x in cells if len(tables.select_rows(results, x.key)) >= tables.MIN_SEED_COUNT]
    return tables.format_markdown_table(study.build_rows(cells, results, **row_options))


# Triples are for HalfCheetah, Hopper and Walker2d. The paper's DistIRL is beside both presets.
_RISKY_DEMONSTRATOR_RETURNS = tuple(demonstrators.PUBLISHED_RETURNS.values())
_PUBLISHED_TABLE1 = _format_normalized_returns(
    dict.fromkeys(PRESETS, (3469, 886, 1526))
    | {
        "Quantile reward": (3294, 747, 1211),
        "BC": (2828, 346, 1321),
        "ValueDICE": (1259, 260, 798),
        "ML-IRL": (826, 192, 240),
    },
    _RISKY_DEMONSTRATOR_RETURNS,
)
_PUBLISHED_TABLE2 = _format_normalized_returns(
    dict.fromkeys(PRESETS, (7779, 3411, 4570))
    | {"BC": (623, 3236, 2822), "ValueDICE": (4935, 3073, 3191), "ML-IRL": (11231, 3347, 4201)},
    (12175, 3512, 5384),
)
_PUBLISHED_TABLE3 = dict(
    zip(table3.VARIANT_NAMES, ("1.00", "0.67", "0.33", "0.22", "0.22", "0.00"), strict=True)
)
_TABLE7_RETURNS = 3540, 3384, 2851, 3539, 3423, 3082, 2670, 2850, 3439, 1755, 445
_PUBLISHED_TABLE7 = _format_normalized_returns(
    {risk: [value] for risk, value in zip(table7.RISK_MEASURES, _TABLE7_RETURNS, strict=True)},
    _RISKY_DEMONSTRATOR_RETURNS[:1],
)
_TABLE8_RETURNS = {5: (3441, 889, 1291), 3: (3502, 893, 1144), 1: (3238, 749, 1152)}
_PUBLISHED_TABLE8 = _format_normalized_returns(
    {
        f"{preset} ({episode_count})": returns
        for preset in PRESETS
        for episode_count, returns in _TABLE8_RETURNS.items()
    },
    _RISKY_DEMONSTRATOR_RETURNS,
)
_RANKING_CELLS = variants.build_cells([variants.HALF_CHEETAH])

TABLE_FORMATTERS: dict[str, Callable[[], str]] = {
    "table1": lambda: _format_cells(table1.build_cells(), published=_PUBLISHED_TABLE1),
    "table2": lambda: _format_cells(table2.build_cells(), published=_PUBLISHED_TABLE2),
    "table3": lambda: _format_cells(table3.build_cells(), published=_PUBLISHED_TABLE3),
    "table7": lambda: _format_cells(table7.build_cells(), published=_PUBLISHED_TABLE7),
    "table8": lambda: _format_cells(table8.build_cells(), published=_PUBLISHED_TABLE8),
    "readings": lambda: _format_cells(readings.build_cells()),
    "recordings": lambda: _format_cells(variants.build_cells()),
    "unsafe": lambda: _format_cells(table1.build_cells(), metric="unsafe", format_spec=".1%"),
    "ranking": lambda: _format_cells(_RANKING_CELLS, metric="correlation", format_spec=".3f"),
    "cloning": lambda: cloning.format_table(tables.read_results(study.RESULTS_NAME)),
    "convergence": lambda: convergence.format_table(tables.read_results("convergence")),
    "retraining": lambda: retraining.format_table(tables.read_results("retraining")),
    "simulator": lambda: simulator.format_table(tables.read_results("simulator")),
    "demonstrators": lambda: demonstrators.format_table(tables.read_results("demonstrators")),
    "extra_data": lambda: extra_data.format_table(tables.read_results("extra_data")),
    "returns": lambda: figures.format_table(tables.read_results("returns")),
}
