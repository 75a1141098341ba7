import numpy as np
import optax
import pytest

import distirl_jax as distirl
from distirl_jax.evaluation.refits import Refits, shorten_problem
from distirl_jax.training.problems import build_problems
from tests import problems


def build_problem(demos, config, **components):
    return build_problems(demos, [config], **components)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 2000),
        ({"steps": 3000}, 1000),
        ({"steps": 1500}, None),
        ({"held_out": 0.2}, None),
        ({"anchor": False}, None),
        ({"schedule": "constant"}, None),
        ({"preset": "paper"}, None),
        ({"algorithm": "birl"}, None),
    ],
)
def test_shorten_problem_applies_only_to_long_anchored_annealed_fits(settings, expected):
    config = distirl.Config(**{"steps": 10_000} | settings)
    short_problem = shorten_problem(build_problem(problems.make_control_demos(), config))
    assert (short_problem and short_problem.config.steps) == expected


def test_shorten_problem_returns_none_for_finite_task_or_custom_optimizer():
    config, demos = distirl.Config(), problems.make_control_demos()
    assert shorten_problem(build_problem(problems.make_choice_demos(), config)) is None
    assert shorten_problem(build_problem(demos, config, optimizer=optax.adam(0.1))) is None


@pytest.mark.slow
@pytest.mark.parametrize(("distinct_row_count", "expected_steps"), [(None, 1000), (10, 2000)])
def test_first_fold_fit_is_short_unless_baseline_overfits(distinct_row_count, expected_steps):
    demos, rng = problems.make_control_demos(), np.random.default_rng(0)
    observations = rng.uniform(-1, 1, demos.observations.shape)
    actions = np.tanh(observations[:, :1] / 2 + rng.normal(0, 0.2, demos.actions.shape))
    if distinct_row_count:  # Each episode repeats one step, whose noise a network memorizes.
        rows = np.arange(len(demos)) * distinct_row_count // len(demos)
        observations, actions = observations[rows], actions[rows]
    demos = distirl.Demonstrations.from_arrays(
        observations, actions, episode_length=len(demos) // 10
    )
    settings = problems.make_config(steps=2000).explicit_settings
    config = distirl.Config(**{name: x for name, x in settings.items() if name != "held_out"})
    problem = build_problem(demos, config)
    totals = {}
    refits = Refits(problem, 0, lambda name, _, total: totals.update({name: total}))
    held_out = refits.evaluate_first_fold()
    assert totals == {"held out": expected_steps, "cloning, held out": expected_steps}
    assert held_out.get("fit_steps", 2000) == expected_steps
