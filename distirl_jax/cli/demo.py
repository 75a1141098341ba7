"""Fit a built-in gridworld and Pendulum with the three-way update, and plot the rewards."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

import distirl_jax as distirl
from distirl_jax.cli import flags
from distirl_jax.cli.results import Result
from distirl_jax.storage.paths import create_numbered_directory
from distirl_jax.validation import Seed, validate

_GRIDWORLD_EPISODE_COUNT, _PENDULUM_EPISODE_COUNT = 30, 50
_PENDULUM_ACTION_NOISE = 0.3
_FIGURE_FILE = "demo.png"
_ACTION_SYMBOLS = {"down": "v", "left": "<", "right": ">", "stay": "o", "up": "^"}


def define_flags(values: FlagValues) -> None:
    flags.define_flag(values, "steps", 3000, "Number of updates of each fit")
    flags.define_flag(values, "seed", 0, "Seed of the demonstrations and of the fits")


def run(values: FlagValues) -> Result:
    validate("seed", values.seed, Seed)

    from distirl_jax.reports.demo_figure import plot_demo
    from distirl_jax.reports.page import save_figure

    directory = create_numbered_directory("distirl-demo")
    gridworld_model, gridworld = _run_gridworld(values.steps, values.seed, directory)
    pendulum_model, returns = _run_pendulum(values.steps, values.seed)
    figure_path = directory / _FIGURE_FILE
    save_figure(plot_demo(gridworld_model, pendulum_model, **returns), figure_path)
    return Result(
        f"\nBoth learned rewards: {figure_path}\nThe gridworld's report: {gridworld['report']}",
        {"gridworld": gridworld, "pendulum": returns, "figure": str(figure_path)},
    )


def _run_gridworld(steps: int, seed: int, directory: Path) -> tuple[distirl.Model, dict[str, Any]]:
    """Prints the learned reward and policies, and returns the model and those results."""
    import numpy as np

    from distirl_jax.envs.gridworld import CVAR_LEVELS, RISKY_GOAL, SAFE_GOAL, SIZE, Gridworld

    gridworld, states = Gridworld(), np.arange(SIZE**2)
    config = distirl.Config(
        algorithm="distirl",
        reward_inputs="state",
        steps=steps,
        discount=gridworld.discount,
        temperature=gridworld.temperature,
        group_risk={name: f"cvar:{level}" for name, level in CVAR_LEVELS.items()},
        held_out=0,
    )
    print(
        "A slippery grid has two goals with a mean reward of 1. The standard deviation is 1 at\n"
        "the top right goal and 0 at the bottom right one. Three groups with different risk\n"
        f"measures demonstrate {_GRIDWORLD_EPISODE_COUNT} episodes each."
    )
    distortions = {name: distirl.cvar(level) for name, level in CVAR_LEVELS.items()}
    demos = gridworld.demonstrations(distortions, episodes=_GRIDWORLD_EPISODE_COUNT, seed=seed)
    transitions = gridworld.transitions()
    model = distirl.fit(demos, config, seed=seed, transitions=transitions, out=directory)

    reward = model.reward(states, "stay")
    maps = {"Mean, minus its median": reward.mean, "Std, minus its median": reward.std}
    _print_grids({k: map("{:4.1f}".format, x - np.median(x)) for k, x in maps.items()}, SIZE)
    policies = {name: model.act(states, group=name) for name in CVAR_LEVELS}
    _print_grids(
        {f"Policy: {k}": map(_ACTION_SYMBOLS.__getitem__, x) for k, x in policies.items()}, SIZE
    )
    difference = reward.std[RISKY_GOAL] - reward.std[SAFE_GOAL]
    print(f"\nStandard deviation at the top goal minus that at the bottom goal: {difference:.2f}")
    print("Choices identify only this difference, whose true value is 1.")
    return model, {
        "std_difference": difference,
        "reward_mean": reward.mean,
        "reward_std": reward.std,
        "policies": policies,
        "report": distirl.report(directory),
    }


def _run_pendulum(steps: int, seed: int) -> tuple[distirl.Model, dict[str, float]]:
    """Returns the model, and the mean returns of its policy and of planning on its reward."""
    from distirl_jax.envs import pendulum

    print(
        f"\nOn {pendulum.ENV_ID}, a policy and a reward now learn from {_PENDULUM_EPISODE_COUNT} "
        "demonstrations alone."
    )
    expert = pendulum.plan_policy(pendulum.compute_true_rewards)
    demos = pendulum.record_episodes(expert, _PENDULUM_EPISODE_COUNT, seed, _PENDULUM_ACTION_NOISE)
    config = distirl.Config(steps=steps, policy_layers=(64, 64), held_out=0)
    model = distirl.fit(demos, config, seed=seed)
    planner = pendulum.plan_policy(lambda *pair: model.reward(*pair).mean)
    policies = {
        "demonstrator_return": ("The demonstrator", expert),
        "policy_return": ("The learned policy", model.act),
        "planner_return": ("Value iteration on the learned reward", planner),
    }
    print("\nMean true return over 200 episodes")
    returns = {}
    for key, (title, policy) in policies.items():
        returns[key] = pendulum.compute_mean_return(policy)
        print(f"{title + ':':40}{returns[key]:6.0f}")
    return model, returns


def _print_grids(grids: dict[str, Iterable[str]], side_length: int) -> None:
    """Prints square grids side by side, each under its title."""
    print("\n" + "".join(f"{title:32}" for title in grids).rstrip())
    grid_texts = [list(grid) for grid in grids.values()]
    for start in range(0, side_length**2, side_length):
        lines = (" ".join(texts[start : start + side_length]) for texts in grid_texts)
        print("".join(f"{line:32}" for line in lines).rstrip())
