import dataclasses

import numpy as np
import pytest

from distirl_jax.evaluation.reward_fit import compare_rewards, summarize_reward_fit
from tests import problems


def test_summarize_reward_fit_lies_on_diagonal_when_model_is_calibrated():
    rng = np.random.default_rng(0)
    means, stds = rng.uniform(-1, 1, 200_000), rng.uniform(1, 2, 200_000)
    summary = summarize_reward_fit(means, stds, rng.normal(means, stds))
    np.testing.assert_allclose(summary["learned_mean"], np.linspace(-0.95, 0.95, 20), atol=0.01)
    np.testing.assert_allclose(summary["recorded_mean"], summary["learned_mean"], atol=0.06)
    np.testing.assert_allclose(summary["residual_rms"], summary["learned_std"], rtol=0.03)
    # The means have variance 1/3, and the noise E[std²] = 7/3.
    assert summary["correlation"] == pytest.approx(np.sqrt(1 / 8), abs=0.01)


def test_summarize_reward_fit_returns_none_when_recorded_reward_is_constant():
    assert summarize_reward_fit(np.arange(50), np.ones(50), np.ones(50)) is None


def test_compare_rewards_uses_only_steps_with_recorded_reward(labeled_model):
    demos = problems.make_choice_demos()
    rewards = 3 - 2 * labeled_model.reward(demos.observations, demos.actions).mean
    rewards[::2] = np.nan
    summary = compare_rewards(labeled_model, dataclasses.replace(demos, rewards=rewards))
    assert (summary["steps"], summary["correlation"]) == (2000, pytest.approx(-1))
    rewards[58:] = np.nan
    assert compare_rewards(labeled_model, dataclasses.replace(demos, rewards=rewards)) is None
