"""Regenerates docs/reference.md, and each table in docs/ that follows `<!-- table: NAME -->`."""

import re
from collections.abc import Callable
from pathlib import Path

from experiments import (
    bus,
    history,
    interval_coverage,
    iowa,
    mouse,
    pendulum,
    reference,
    short_refits,
)
from experiments.benchmarks import commands, formatting
from experiments.mujoco import claims
from experiments.tables import read_results

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TABLE_FORMATTERS: dict[str, Callable[[], str]] = claims.TABLE_FORMATTERS | {
    "mouse_ten": lambda: mouse.format_table(read_results("mouse"), "ten"),
    "mouse_all": lambda: mouse.format_table(read_results("mouse"), "all"),
    "bus": lambda: bus.format_table(read_results("bus")),
    "interval_coverage": lambda: interval_coverage.format_table(read_results("interval_coverage")),
    "history": lambda: history.format_table(read_results("history")),
    "short_refits": lambda: short_refits.format_table(read_results("short_refits")),
    "iowa": lambda: iowa.format_model_table(read_results("iowa")),
    "iowa_studies": lambda: iowa.format_study_table(read_results("iowa")),
    "step_baselines": lambda: formatting.format_baseline_table(read_results("step")),
    "step_variants": lambda: formatting.format_variant_table(read_results("step")),
    "pendulum": lambda: pendulum.format_table(read_results("pendulum")),
    "default_step": lambda: formatting.format_default_step_table(read_results("default_step")),
    "queries": lambda: formatting.format_query_table(read_results("queries")),
    **{
        name: lambda name=name: formatting.format_command_table(read_results(name))
        for name in commands.PARTS
    },
}
# A table extends to the next blank line, so that no stale row survives a regeneration.
_TABLE_PATTERN = re.compile(r"(?P<marker><!-- table: (?P<name>\w+) -->\n)(?:.+\n)*")


def generate_page(path: Path) -> str:
    """Returns the text that the page at `path` has once it is up to date."""
    if path.name == "reference.md":
        return reference.format_page()
    return _TABLE_PATTERN.sub(
        lambda match: f"{match['marker']}{TABLE_FORMATTERS[match['name']]()}\n",
        path.read_text("utf-8"),
    )


def main() -> None:
    for path in DOCS_DIRECTORY.glob("*.md"):
        path.write_text(generate_page(path), "utf-8")


if __name__ == "__main__":
    main()
