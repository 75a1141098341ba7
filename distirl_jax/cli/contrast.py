"""Test whether groups differ, and contrast their risk-adjusted rewards. No risk is assumed."""

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags, source
from distirl_jax.cli.results import Result
from distirl_jax.storage.tables import require_new_table_file, write_table


def define_flags(values: FlagValues) -> None:
    source.define_flags(values)
    flags.define_flag(values, "out", str, "A new .csv, .tsv or .parquet file for all contrasts")
    flags.define_flag(
        values, "permutations", 1999, "Number of permutations of the subjects' groups"
    )
    flags.define_flag(values, "seed", 0, "Seed of the permutations and splits")
    flags.define_mdp_flags(values)
    setting_names = "history", "discount", "temperature", "reward_inputs", "held_out"
    flags.define_config_flags(values, setting_names)


def run(values: FlagValues) -> Result:
    config, out = flags.parse_config(values), values.out and require_new_table_file(values.out)
    options = flags.get_flag_values(values, "permutations", "seed", "transitions", "impossible")
    contrast = distirl.contrast_groups(source.load_data(values), config, **options)
    text = contrast.summary()
    if out:
        write_table(contrast.table, out)
        text += f"\nSaved to {out}"
    return Result(text, vars(contrast) | {"out": out})
