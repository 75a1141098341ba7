"""Summarize the episodes and spaces that a data source loads as."""

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import source
from distirl_jax.cli.results import Result


def define_flags(values: FlagValues) -> None:
    source.define_flags(values)


def run(values: FlagValues) -> Result:
    from distirl_jax.data.summary import count_episodes, summarize_demonstrations

    demos = source.load_data(values)
    # Fitting the encoders raises the same data errors as training would.
    encoders = distirl.Encoders.fit(demos)
    summary = summarize_demonstrations(demos, encoders, names=True)
    lines = [f"{topic:14}" + f"\n{'':14}".join(items) for topic, items in summary.items()]
    data = count_episodes(demos) | {"encoders": encoders.to_json(), "summary": summary}
    return Result("\n".join(lines), data)
