"""One demonstration plus extra data: the demonstrator's replay buffer, or random transitions.

Replay buffers are too large to commit, so this trains its own demonstrators in `--train`.
"""

import functools

import numpy as np
import pandas as pd
from absl import app, flags

import distirl_jax as distirl
from distirl_jax.envs.rollouts import open_environments, run_episodes
from experiments import tables
from experiments.mujoco import demonstrators, options, tasks
from experiments.mujoco.methods import BASELINES, BC_WITH_DEFAULT_NETWORK

ENV_IDS = [*tasks.RISKY_ENV_IDS, "HalfCheetah-v5"]
# Each method's settings and extra data. "pooled" appends the replay buffer to the demonstration.
METHODS = {
    "Default with the replay buffer": ({}, "replay"),
    "Default with random steps": ({}, "random"),
    "Default alone": ({}, None),
    "BC on the demonstration": (BC_WITH_DEFAULT_NETWORK, None),
    "BC on everything": (BC_WITH_DEFAULT_NETWORK, "pooled"),
    "ML-IRL with the replay buffer": (BASELINES["ML-IRL"], "replay"),
}
_DEMONSTRATOR_STEPS = 60_000
_RANDOM_TRANSITION_COUNT = 50_000


@functools.cache
def load_task(
    env_id: str, directory: str, quick: bool
) -> tuple[tasks.ImitationTask, distirl.Demonstrations]:
    """Returns a task with the first demonstration, whatever its return, and the replay buffer."""
    model = demonstrators.load_or_train_demonstrator(
        env_id, directory, quick, steps=_DEMONSTRATOR_STEPS
    )
    demos = tasks.collect_demonstrations(env_id, 1, model)
    episodes = tasks.run_policy(model, env_id, 1 if quick else 100, sample=True)
    replay_buffer = distirl.load_demonstrations(demonstrators.get_replay_path(directory, env_id))
    return tasks.ImitationTask(env_id, demos, tasks.compute_returns(episodes).mean()), replay_buffer


@functools.cache
def collect_random_transitions(env_id: str, min_count: int) -> distirl.Demonstrations:
    """Runs a uniform policy for whole episodes, until there are `min_count` transitions."""
    rng, episodes = np.random.default_rng(0), []
    with open_environments(env_id, 10) as envs:

        def sample_actions(observations: np.ndarray) -> np.ndarray:
            return rng.uniform(-1, 1, (len(observations), *envs[0].action_space.shape))

        while sum(len(episode.actions) for episode in episodes) < min_count:
            episodes += run_episodes(sample_actions, envs, len(episodes))
    return distirl.Demonstrations.from_arrays(
        np.concatenate([episode.observations[:-1] for episode in episodes]),
        np.concatenate([episode.actions for episode in episodes]),
        next_observations=np.concatenate([episode.observations[1:] for episode in episodes]),
        terminals=np.concatenate([episode.terminations for episode in episodes]),
    )


def pool_transitions(
    demos: distirl.Demonstrations, replay_buffer: distirl.Demonstrations
) -> distirl.Demonstrations:
    """Concatenates both datasets, with only the fields that a replay buffer has."""
    field_names = "observations", "actions", "next_observations", "terminals"
    demos = distirl.Demonstrations.from_arrays(
        **{name: getattr(demos, name) for name in field_names}
    )
    return distirl.Demonstrations.join({"demos": demos, "replay": replay_buffer})


def measure_method(directory: str, key: tables.Row, seeds: range, quick: bool) -> list[tables.Row]:
    """Fits and evaluates the seeds of one of `METHODS` on one task."""
    env_id = key["task"]
    task, replay_buffer = load_task(env_id, directory, quick)
    settings, extra_data_kind = METHODS[key["method"]]
    extra_data = None
    match extra_data_kind:
        case "replay":
            extra_data = replay_buffer
        case "random":
            extra_data = collect_random_transitions(
                env_id, 1 if quick else _RANDOM_TRANSITION_COUNT
            )
        case "pooled":
            task = task._replace(demos=pool_transitions(task.demos, replay_buffer))
    (model,) = tasks.fit_models(task, [settings], seeds, quick, extra_data=extra_data)
    metrics = model.run_info["final_metrics"]
    return [
        key
        | {"seed": seed}
        | tasks.evaluate_model(member, task, quick)
        | {
            "demonstrator_return": task.demonstrator_return,
            "imitation_weight": metrics[str(seed)].get("extra_merit", np.nan),
        }
        for seed, member in tasks.split_seeds(model).items()
    ]


def format_table(results: pd.DataFrame) -> str:
    """Formats the normalized returns, with a row for each method and a column for each task."""
    rows = []
    for method in METHODS:
        row = {"": method}
        for env_id in ENV_IDS:
            selected = tables.select_rows(results, {"method": method, "task": env_id})
            row[f"`{env_id}`"] = tables.format_mean_interval(selected["normalized_return"])
        rows.append(row)
    returns = results.groupby("task")["demonstrator_return"].first()
    return_row = {f"`{env_id}`": f"{value:.0f}" for env_id, value in returns.items()}
    return tables.format_markdown_table([*rows, {"": "Demonstrator's return"} | return_row])


def main(_: list[str]) -> None:
    run = options.parse_options()
    keys = [
        {"task": env_id, "method": method}
        for env_id in ENV_IDS[: 1 if run.quick else None]
        for method in flags.FLAGS.rows or METHODS
    ]
    jobs = run.build_jobs(functools.partial(measure_method, flags.FLAGS.train), keys)
    tables.run_jobs(run.output_path, jobs, worker_count=1)  # The jobs share their demonstrators.
    print(format_table(pd.read_csv(run.output_path)))


if __name__ == "__main__":
    options.define_flags("extra_data")
    flags.DEFINE_string("train", None, "Directory for the demonstrators", required=True)
    flags.DEFINE_list("rows", [], "Measure only the rows with these headings")
    app.run(main)
