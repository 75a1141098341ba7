"""Tests whether groups differ, without assuming their risk measures."""

import dataclasses
import textwrap
from typing import Any

import numpy as np
import pandas as pd

from distirl_jax.algorithms import exact
from distirl_jax.algorithms.problem import Problem
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.errors import DataError
from distirl_jax.evaluation.exact_refits import fit_exact_model
from distirl_jax.evaluation.permutation import compute_group_p_value
from distirl_jax.evaluation.refits import Refits
from distirl_jax.evaluation.reward_table import build_reward_table
from distirl_jax.evaluation.temperature_test import SIGNIFICANCE_LEVEL, run_group_difference_test
from distirl_jax.inference.summary import format_temperature_test
from distirl_jax.training.problems import build_problems, require_demonstrations
from distirl_jax.validation import PositiveInt, Seed, validate

_COLUMN_LEGEND = """\
reward: the group's risk-adjusted reward. contrast: that, minus the mean of the other groups'.
visits, others_visits: the number of steps in this group, and in the others."""


@dataclasses.dataclass(frozen=True, eq=False)
class GroupContrast:
    """The result of `contrast_groups`.

    Attributes:
      p_value: Of the hypothesis that all groups have the same policy.
      min_p_value: The lowest p-value that this many subjects and permutations could have given.
      table: For each group and pair: its visits, its risk-adjusted `reward`, and the `contrast` of
        that with the mean of the other groups'.
      permuted: "subject", or "episode" if the data names no subjects.
      temperature_only: As in a model's diagnostics; None if nothing was held out.
    """

    p_value: float
    min_p_value: float
    table: pd.DataFrame = dataclasses.field(repr=False)
    permuted: str
    temperature_only: dict[str, Any] | None

    def summary(self) -> str:
        """Returns the test's result and the clearest contrasts, as text."""
        test = f"p = {self.p_value:.2g}, permuting {self.permuted}s"
        if self.min_p_value > SIGNIFICANCE_LEVEL:
            text = f"There are too few {self.permuted}s to test whether the groups differ ({test})."
            text += " Untested, the largest contrasts are:"
        elif self.p_value > SIGNIFICANCE_LEVEL:
            return f"There is no evidence that the groups differ ({test})."
        else:
            text = f"The groups differ ({test}). {format_temperature_test(self.temperature_only)} "
            text += "Either risk attitudes or preferences can cause a contrast. The clearest are:"
        visits = self.table[["visits", "others_visits"]].min(axis=1)
        z_scores = self.table["contrast"].abs() * np.sqrt(visits)
        clearest = self.table.loc[z_scores.nlargest(8).index]
        table = clearest.round(2).to_string(index=False)
        return f"{textwrap.fill(text, 100)}\n{table}\n{_COLUMN_LEGEND}"


def contrast_groups(
    demos: Demonstrations,
    config: Config | None = None,
    *,
    permutations: int = 1999,
    seed: int = 0,
    transitions: Any = None,
    impossible: Any = None,
) -> GroupContrast:
    """Fits each group its own deterministic reward, and tests the groups by permuting subjects.

    Args:
      demos: Two groups or more, with finite states and actions.
      config: Supplies `history`, `discount`, `temperature`, `reward_inputs` and `held_out`.
      permutations: The number of permutations.
      seed: Seeds the permutations and the fits.
      transitions, impossible: As for `fit`.

    Returns:
      The p-value and the table of contrasts.
    """
    validate("permutations", permutations, PositiveInt)
    validate("seed", seed, Seed)
    require_demonstrations(demos)
    encoders = Encoders.fit(demos)
    if encoders.groups.size < 2 or not encoders.finite:
        raise DataError(
            "a contrast needs two groups or more, and states and actions that are labels"
        )
    # Prior scales estimated for each group would shrink the groups unequally, and fake contrasts.
    config = (config or Config()).copy_settings(
        *("discount", "temperature", "reward_inputs", "history", "held_out"),
        algorithm="exact",
        risk="neutral",
        reward_family="deterministic",
        partial_pooling=False,
    )
    (problem,) = build_problems(demos, [config], transitions=transitions, impossible=impossible)
    # A reward for every pair fits any one policy, so only differences between groups can misfit.
    saturated_problem = problem.with_config(
        dataclasses.replace(config, reward_inputs="state_action")
    )
    refits, rng = Refits(saturated_problem, seed), np.random.default_rng(seed)
    return GroupContrast(
        *compute_group_p_value(demos, problem.tabular_transitions, permutations, rng),
        table=_build_contrast_table(problem, seed),
        permuted="episode" if demos.subjects is None else "subject",
        temperature_only=run_group_difference_test(refits) if refits.folds else None,
    )


def _build_contrast_table(problem: Problem, seed: int) -> pd.DataFrame:
    steps, merged_problem, tables = problem.tabular_transitions, problem.merge_groups(), []
    for index, name in enumerate(problem.encoders.groups.labels):
        weights = np.float64(steps.groups == index)
        data = exact.prepare_data(merged_problem, step_weights=weights)
        model = fit_exact_model(merged_problem, seed, data)
        columns = build_reward_table(problem, model, dataclasses.replace(steps, weights=weights))
        labels: dict[str, Any] = {
            key: columns[key] for key in ("state", "action", "visits") if key in columns
        }
        tables.append(pd.DataFrame({"group": name, **labels, "reward": columns["mean"]}))
    rewards, visits = (np.array([x[name] for x in tables]) for name in ("reward", "visits"))
    table = pd.concat(tables, ignore_index=True)
    table["contrast"] = ((rewards - rewards.mean(axis=0)) * len(tables) / (len(tables) - 1)).ravel()
    table["others_visits"] = (visits.sum(axis=0) - visits).ravel()
    return table
