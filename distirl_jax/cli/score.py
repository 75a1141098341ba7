"""Write each step's reward distribution and action log-probability to a table."""

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, source
from distirl_jax.cli.results import Result
from distirl_jax.storage.tables import require_new_table_file, write_table


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "run", "The directory of a saved model")
    source.define_flags(values)
    flags.define_required_flag(values, "out", "A new .csv, .tsv or .parquet file")
    flags.define_flag(
        values, "group", str, "The group whose policy is used; by default each episode's own"
    )


def run(values: FlagValues) -> Result:
    from distirl_jax.inference.summary import get_identifiability_warning

    out = require_new_table_file(values.out)
    model = distirl.load(values.run)
    demos = source.load_data(values)
    table = distirl.score(model, demos, group=values.group)
    write_table(table, out)
    text = f"Scored {len(demos):,} steps in {demos.num_episodes:,} episode(s). Saved to {out}"
    if reason := get_identifiability_warning(model.diagnostics):
        text += (
            f"\nreward_std and the quantiles depend on the reward's standard deviation, {reason}."
        )
    data = {"out": out, "episodes": demos.num_episodes, "steps": len(demos)}
    return Result(
        text,
        data | {"columns": table.columns.tolist(), "verdict": model.diagnostics.get("verdict")},
    )
