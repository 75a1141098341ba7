"""Transfers a learned reward to changed dynamics, beside the policy that was learned with it.

The reward is fitted offline, to ten demonstrations under the original dynamics. The agent on the
learned reward starts from a clone of the transferred policy, and the control from scratch.
"""

import functools
import itertools

import gymnasium as gym
import pandas as pd
from absl import app, flags

import distirl_jax as distirl
from distirl_jax.environments import make_env
from experiments import tables
from experiments.mujoco import options, simulator, tasks

RESULTS_NAME = "transfer"
AGENT_HEADINGS = {
    "policy": "Transferred policy",
    "learned": "Trained on the learned reward",
    "environment": "SAC on the true reward",
}
# The entries of MuJoCo's model that each change multiplies, and the factor.
CHANGES = {
    "masses × 1.5": ({"body_mass": ..., "body_inertia": ...}, 1.5),
    "friction × 0.5": ({"geom_friction": ...}, 0.5),
    "first motor × 0.5": ({"actuator_gear": 0}, 0.5),
}
_CHANGE_NAMES = dict(zip(("masses", "friction", "motor"), CHANGES, strict=True))


def make_changed_env(env_id: str, change: str) -> gym.Env:
    """Creates the environment `env_id`, with the dynamics of `CHANGES[change]`."""
    env, (entries, factor) = make_env(env_id), CHANGES[change]
    for name, index in entries.items():
        getattr(env.unwrapped.model, name)[index] *= factor
    return env


@functools.cache
def fit_original_model(env_id: str, seeds: range, quick: bool) -> distirl.Model:
    """Fits the default model under the original dynamics."""
    task = tasks.load_risky_task(env_id, quick)
    return tasks.fit_models(task, [{}], seeds, quick)[0]


def measure_agent(
    agent_name: str, env_id: str, change: str, env_steps: int, seeds: range, quick: bool
) -> list[tables.Row]:
    """Evaluates each seed of one agent under the changed dynamics, on the true reward."""
    env = functools.partial(make_changed_env, env_id, change)
    settings = {"env_steps": env_steps, "steps": env_steps // 2}
    if quick:
        settings = tasks.get_quick_settings("sac") | {"env_steps": 100}
    if agent_name == "environment":
        model = distirl.train_demonstrator(env, seeds=len(seeds), risk="neutral", **settings)
    else:
        model = fit_original_model(env_id, seeds, quick)
        if agent_name == "learned":
            model = model.replan(env=env, **settings)
    task = tasks.load_risky_task(env_id, quick)._replace(env_id=env)
    return tasks.evaluate_seeds(model, task, quick)


def format_table(results: pd.DataFrame) -> str:
    """Formats the returns, divided by the demonstrator's under the original dynamics."""
    rows = []
    for (env_id, change), selected in results.groupby(["task", "change"], sort=False):
        row = {"Task": tasks.get_robot_name(env_id), "Change": change}
        for name, heading in AGENT_HEADINGS.items():
            values = selected.loc[selected["agent"] == name, "normalized_return"]
            row[heading] = tables.format_mean_interval(values)
        rows.append(row)
    return tables.format_markdown_table(rows)


def main(_: list[str]) -> None:
    values, (output_path, seeds, quick) = flags.FLAGS, options.parse_options()
    changes = [_CHANGE_NAMES[name] for name in values.changes[: 1 if quick else None]]
    for agent_name, env_id, change in itertools.product(values.agents, values.tasks, changes):
        key = {"agent": agent_name, "task": env_id, "change": change, "env_steps": values.env_steps}
        measure = functools.partial(measure_agent, *key.values(), seeds, quick)
        tables.load_or_measure(output_path, key, measure)
    print(format_table(pd.read_csv(output_path)))


if __name__ == "__main__":
    options.define_flags(RESULTS_NAME)
    flags.FLAGS.set_default("seeds", tables.MIN_SEED_COUNT)
    flags.DEFINE_multi_enum("agents", list(AGENT_HEADINGS), list(AGENT_HEADINGS), "Agents")
    flags.DEFINE_multi_enum("changes", list(_CHANGE_NAMES), list(_CHANGE_NAMES), "Changes")
    flags.DEFINE_list("tasks", ["RiskyHopper-v0"], "Ids of the environments")
    flags.DEFINE_integer("env_steps", simulator.DEFAULT_ENV_STEPS, "Environment steps of each seed")
    app.run(main)
