"""Record a demonstrator's episodes as a Minari dataset, optionally training it first."""

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags
from distirl_jax.cli.results import Result
from distirl_jax.errors import ConfigError
from distirl_jax.validation import PositiveInt, validate


def define_flags(values: FlagValues) -> None:
    flags.define_required_flag(values, "env", "A Gymnasium id, such as RiskyHopper-v0")
    flags.define_required_flag(
        values, "out", "A new directory, or a Minari id such as mine/hopper-v0"
    )
    flags.define_flag(values, "episodes", 10, "Number of episodes")
    flags.define_flag(values, "seed", 0, "Seed of the episodes, and of any training")
    flags.define_flag(
        values, "sample", True, "Sample actions; --nosample takes the deterministic ones"
    )
    flags.define_flag(
        values, "run", str, "Record this saved model, not the pretrained one for --env"
    )
    flags.define_flag(values, "steps", int, "Train a new demonstrator for this many updates")
    flags.define_flag(values, "risk", "cvar:0.05", "The new demonstrator's risk measure")
    flags.define_flag(values, "replay", str, "A new .npz file for its replay buffer")


def run(values: FlagValues) -> Result:
    from distirl_jax.demonstrators.recording import resolve_dataset_directory
    from distirl_jax.training.progress import open_progress_bar

    training, directory = values.steps is not None, resolve_dataset_directory(values.out)
    if training and values.run:
        raise ConfigError("give --steps to train a demonstrator or --run to load one, not both")
    for name in ("risk", "replay"):
        if values[name].present and not training:
            raise ConfigError(f"--{name} is for training a new demonstrator; add --steps")
    validate("episodes", values.episodes, PositiveInt)
    model = distirl.load(values.run).require_convergence() if values.run else None
    if training:
        with open_progress_bar() as on_progress:
            settings = flags.get_flag_values(values, "steps", "risk", "seed", "replay")
            model = distirl.train_demonstrator(values.env, on_progress=on_progress, **settings)
    options = flags.get_flag_values(values, "episodes", "seed", "sample")
    demos = distirl.collect(values.env, values.out, model, **options)
    returns = demos.episode_sums(demos.rewards)
    lines = [
        f"Recorded {len(demos):,} steps in {demos.num_episodes:,} episode(s).",
        f"Mean return: {returns.mean():.1f} (standard deviation {returns.std():.1f})",
        f"Saved to {directory}",
    ]
    data = {"out": directory, "episodes": len(returns), "steps": len(demos), "returns": returns}
    if model and training:
        data["demonstrator"] = directory / "demonstrator"
        model.save(directory / "demonstrator")
        lines.append(f"The demonstrator is in {data['demonstrator']}")
    return Result("\n".join(lines), data)
