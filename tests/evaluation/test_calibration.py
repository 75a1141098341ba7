import dataclasses

import numpy as np
import pytest
from scipy import special, stats

import distirl_jax as distirl
from distirl_jax.inference.calibration import TEMPERATURE_SCALES, fit_calibration
from tests import problems

UNIFORM_LOG_DENSITY = -2 * np.log(2)


def make_noise(seed):
    """Returns demonstrations whose actions cannot be predicted."""
    rng = np.random.default_rng(seed)
    observations, actions = rng.normal(size=(600, 30)), rng.uniform(-1, 1, (600, 2))
    return distirl.Demonstrations.from_arrays(observations, actions, episode_length=50)


def test_fit_calibration_recovers_temperature_and_uniform_weight():
    rng = np.random.default_rng(0)
    # The policy has a scale of 0.02, the data 0.08, and a fifth of the actions are uniform.
    actions = np.where(rng.random(2000) < 0.2, rng.uniform(-1, 1, 2000), rng.normal(0, 0.08, 2000))
    demos = distirl.Demonstrations.from_arrays(actions[:, None], actions[:, None], episode_length=9)
    log_probs = stats.norm.logpdf(actions[:, None], 0, 0.02 * np.sqrt(TEMPERATURE_SCALES))
    calibration = fit_calibration(log_probs, distirl.Encoders.fit(demos))
    assert calibration["temperature_scale"] == pytest.approx(16, rel=0.2)
    assert calibration["uniform_weight"] == pytest.approx(0.2, abs=0.06)


def test_fit_calibration_recovers_temperature_of_discrete_policy():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 12, (2000, 3))
    actions = np.argmax(logits / 4 + rng.gumbel(size=logits.shape), axis=1)
    demos = distirl.Demonstrations.from_arrays(logits, actions, episode_length=9)
    log_probs = special.log_softmax(logits[..., None] / TEMPERATURE_SCALES, axis=1)
    calibration = fit_calibration(log_probs[np.arange(2000), actions], distirl.Encoders.fit(demos))
    assert calibration["temperature_scale"] == pytest.approx(4, rel=0.2)
    assert calibration["uniform_weight"] < 0.03


@pytest.fixture(scope="module")
def noise_model(tmp_path_factory):
    """Fitted to three short episodes, which it overfits, and read back from disk."""
    demos, out = make_noise(0).first(3), tmp_path_factory.mktemp("run")
    config = problems.make_config(steps=600, held_out=0.3)
    distirl.fit(demos, config, out=out)
    return distirl.load(out)


@pytest.mark.slow
def test_assess_scores_model_and_baseline_near_uniform_density_on_noise(noise_model):
    demos = make_noise(1)
    pairs = demos.observations, demos.actions
    assert noise_model.action_log_prob(*pairs, calibrated=False).mean() < UNIFORM_LOG_DENSITY - 2
    for metrics in (
        distirl.assess(noise_model, demos).held_out,
        noise_model.diagnostics["held_out"],
    ):
        assert metrics["log_likelihood"] == pytest.approx(UNIFORM_LOG_DENSITY, abs=0.25)
        assert metrics["baseline_log_likelihood"] == pytest.approx(UNIFORM_LOG_DENSITY, abs=0.25)


def test_calibrated_density_is_the_stated_mixture(continuous_model):
    calibration = {"temperature_scale": 1.0, "uniform_weight": 0.25}
    run_info = continuous_model.run_info | {"calibration": calibration}
    model = dataclasses.replace(continuous_model, run_info=run_info)
    demos, encoder = problems.make_control_demos(), model.encoders.actions
    pairs = demos.observations[:5], demos.actions[[0, 1, 4, 3, 2]]
    density = np.exp(model.action_log_prob(*pairs, calibrated=False))
    expected = 0.75 * density + 0.25 / np.prod(encoder.high - encoder.low)
    np.testing.assert_allclose(np.exp(model.action_log_prob(*pairs)), expected, rtol=1e-4)


def test_assess_withholds_verdict_when_policy_is_uncalibrated(continuous_model):
    demos = problems.make_control_demos()
    demos = dataclasses.replace(demos, observations=demos.observations[::-1])
    summary = distirl.assess(
        dataclasses.replace(continuous_model, cloned=continuous_model.members[0]), demos
    ).summary()
    assert "not calibrated" in summary and "policy predicts" not in summary
