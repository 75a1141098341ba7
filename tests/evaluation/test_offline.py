import dataclasses

import numpy as np
import pytest
from scipy import stats

import distirl_jax as distirl
from tests import problems

CONTROL, CHOICES = problems.make_control_demos(), problems.make_choice_demos()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Fitted to 8 of the 12 episodes, and read back."""
    out = tmp_path_factory.mktemp("run")
    distirl.fit(CONTROL, problems.make_config(steps=600, held_out=0.25), episodes=8, out=out)
    return distirl.load(out)


def test_assess_compares_with_bc_on_unseen_episodes_only(model):
    result, rows = distirl.assess(model, CONTROL), slice(400, None)
    assert (result.unseen, result.held_out["episodes"]) == (4, 4)
    for prefix, policy in {"": model, "baseline_": model.cloned}.items():
        errors = policy.act(CONTROL.observations[rows]) - CONTROL.actions[rows]
        expected = np.mean((2 * errors / np.ptp(CONTROL.actions[rows], axis=0)) ** 2)
        assert result.held_out[f"{prefix}action_error"] == pytest.approx(expected, rel=1e-4)
    assert model.cloned.learned == ("policy",)
    assert "Measured on 4 episode(s)" in result.summary() and "Excluded: 8" in result.summary()


def test_assess_returns_held_out_diagnostic_for_training_data(model):
    result = distirl.assess(model, CONTROL.first(8))
    assert (result.unseen, result.held_out) == (0, model.diagnostics["held_out"])


def test_assess_reports_no_metrics_when_nothing_is_held_out(continuous_model):
    assert "prediction: skipped" in distirl.assess(continuous_model, CONTROL).summary()


def test_assess_ranks_noisier_episodes_lower(model):
    noise_scales = np.repeat(np.linspace(0, 0.6, 12), 50)
    noise = np.random.default_rng(0).normal(size=(600, 2)) * [50, 0.1] * noise_scales[:, None]
    # Every episode has the same states, so that the reward's state term is the same for all.
    observations = np.tile(CONTROL.observations[:50], (12, 1))
    actions = problems.compute_control(observations) + noise
    noisy = dataclasses.replace(
        CONTROL, observations=observations, actions=actions, rewards=-noise_scales
    )
    result = distirl.assess(model, dataclasses.replace(noisy, successes=np.arange(12) < 5))
    assert result.return_correlation > 0.8 and result.success_auc > 0.85
    assert "no better than chance" not in result.summary()
    assert "no better than chance" in dataclasses.replace(result, success_auc=0.5).summary()
    distances = distirl.score(model, noisy).groupby("episode")["distance"].mean()
    assert stats.spearmanr(distances, range(12)).statistic > 0.8


def test_assess_uses_frequency_baseline_for_labels():
    model = distirl.fit(CHOICES, problems.make_config(held_out=0.2), episodes=30)
    probabilities = np.exp(model.cloned.action_log_prob(["hall", "nest"], "left"))
    assert probabilities == pytest.approx([0.8, 0.3], abs=0.03)
    metrics = distirl.assess(model, CHOICES).held_out
    assert metrics["baseline_action_error"] == pytest.approx(0.25, abs=0.04)
    assert metrics["gain_interval"][1] < 0  # Five updates learn little.
    assert "worse than" in " ".join(model.summary().split())


def test_assess_makes_no_claim_of_unseen_episodes_without_coverage(model):
    result = distirl.assess(dataclasses.replace(model, coverage=None), CONTROL)
    assert result.unseen is None and "cannot verify" in result.summary()


def test_assess_counts_masked_actions():
    def make_sequence(labels):
        return distirl.Demonstrations.from_arrays(labels[:-1], labels[1:], episode_length=10)

    demos = make_sequence(np.random.default_rng(0).integers(1, 3, 101).cumsum() % 3)
    model = distirl.fit(demos, distirl.Config(algorithm="exact", bootstrap=0), impossible="stay")
    metrics = distirl.assess(model, make_sequence([0, 0, 1, 2, 2, 2, 1, 0, 1, 2, 0])).held_out
    assert metrics["impossible_steps"] == 3 and np.isfinite(metrics["log_likelihood"])
    assert distirl.assess(model, demos).held_out
    assert distirl.assess(model.replan(temperature=2.0), demos).held_out is None


def test_assess_gives_no_advantage_to_a_model_with_more_seeds(continuous_model):
    demos = dataclasses.replace(CONTROL, observations=CONTROL.observations[::-1])
    members = continuous_model.members
    per_seed = [distirl.assess(member, demos).held_out["log_likelihood"] for member in members]
    result = distirl.assess(dataclasses.replace(continuous_model, cloned=members[0]), demos)
    assert result.held_out["log_likelihood"] == pytest.approx(np.mean(per_seed))
    assert result.held_out["baseline_log_likelihood"] == pytest.approx(per_seed[0])


def test_assess_counts_steps_with_unknown_labels(labeled_model):
    states, actions = ["hall", "attic", "nest", "attic"], ["left", "left", "jump", "right"]
    demos = distirl.Demonstrations.from_arrays(
        states, actions, rewards=[0, 1, 2, 3], episode_length=1
    )
    result = distirl.assess(labeled_model, demos)
    expected = np.mean([x.action_log_prob("hall", "left") for x in labeled_model.members])
    assert result.held_out["log_likelihood"] == pytest.approx(expected, rel=1e-5)
    assert "3 step(s) with an unknown label" in result.summary()
