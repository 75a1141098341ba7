"""Write a model's policy and reward as JAX or ONNX files, which run without this package."""

from pathlib import Path

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags
from distirl_jax.cli.results import Result


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "run", "The directory of a saved model")
    flags.define_required_flag(values, "out", "A new or empty directory for the files")
    flags.define_flag(
        values, "format", "jax", "jax, or onnx, which requires the extra of that name"
    )


def run(values: FlagValues) -> Result:
    distirl.export(distirl.load(values.run), values.out, values.format)
    text = f"Exported to {values.out}; export.json there describes each function."
    files = sorted(path.name for path in Path(values.out).expanduser().iterdir())
    return Result(text, {"out": values.out, "files": files})
