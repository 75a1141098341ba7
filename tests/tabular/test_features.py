"""Linear rewards, against an independent maximum-likelihood fit of an engine-replacement model."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import distirl_jax as distirl
from distirl_jax.evaluation.likelihood_ratio import compute_likelihood_ratio_tests
from distirl_jax.tabular.features import FeatureTable, RewardFeatures
from distirl_jax.training.problems import build_problems

STATE_COUNT, EPISODE_COUNT, EPISODE_LENGTH = 12, 600, 5
# Action 0 keeps the engine, whose mileage may then rise. Action 1 replaces it.
ADVANCE = 0.5 * np.eye(STATE_COUNT) + 0.5 * np.eye(STATE_COUNT)[np.r_[1:STATE_COUNT, -1]]
TRANSITIONS = np.stack([ADVANCE, ADVANCE[[0] * STATE_COUNT]], axis=1)
STATES, ACTIONS = np.indices((STATE_COUNT, 2)).reshape(2, -1)
FEATURES = pd.DataFrame(
    {"state": STATES, "action": ACTIONS, "RC": ACTIONS, "mileage": 0.001 * STATES * (1 - ACTIONS)}
)
DESIGN = FEATURES[["RC", "mileage"]].to_numpy().reshape(STATE_COUNT, 2, 2)


def compute_log_policy(coefficients, discount):
    """Soft policy iteration with dense linear solves."""
    rewards, log_policy = DESIGN @ coefficients, np.full((STATE_COUNT, 2), np.log(0.5))
    for _ in range(30):
        policy = np.exp(log_policy)
        chain = np.einsum("sa,sat->st", policy, TRANSITIONS)
        step_rewards = np.sum(policy * (rewards - log_policy), axis=1)
        values = np.linalg.solve(np.eye(STATE_COUNT) - discount * chain, step_rewards)
        logits = rewards + discount * TRANSITIONS @ (values - values[0])
        log_policy = special.log_softmax(logits, axis=1)
    return log_policy


def sample_demonstrations():
    rng, policy = np.random.default_rng(0), np.exp(compute_log_policy([-8, -250], 0.9999))
    states, actions = rng.integers(STATE_COUNT, size=(2, EPISODE_COUNT, EPISODE_LENGTH + 1))
    for step in range(EPISODE_LENGTH):
        actions[:, step] = rng.random(EPISODE_COUNT) < policy[states[:, step], 1]
        mileages = states[:, step] * (1 - actions[:, step]) + rng.integers(2, size=EPISODE_COUNT)
        states[:, step + 1] = np.minimum(mileages, STATE_COUNT - 1)
    steps = states[:, :-1].ravel(), actions[:, :-1].ravel()
    return distirl.Demonstrations.from_arrays(*steps, episode_length=EPISODE_LENGTH)


DEMOS = sample_demonstrations()


def fit_model(features=FEATURES, demos=DEMOS, discount=0.9999, steps=1000, **arguments):
    config = distirl.Config(risk="neutral", discount=discount, steps=steps, held_out=0, bootstrap=0)
    arguments = {"transitions": TRANSITIONS, "reward_features": features} | arguments
    return distirl.fit(demos, config, **arguments)


def compute_step_log_probs(coefficients, discount):
    return compute_log_policy(coefficients, discount)[DEMOS.observations, DEMOS.actions]


@pytest.mark.parametrize("discount", [0.9999, 0.0])
def test_fit_matches_independent_estimates_and_standard_errors(discount):
    scales = np.array([1, 100])
    expected = optimize.minimize(
        lambda x: -compute_step_log_probs(x * scales, discount).sum(), [-5, -2], method="Powell"
    )
    estimates = expected.x * scales
    scores = optimize.approx_fprime(estimates, compute_step_log_probs, 1e-5 * scales, discount)
    errors = np.sqrt(np.diag(np.linalg.inv(scores.T @ scores)))
    for seed in range(2):
        model = fit_model(discount=discount, seed=seed)
        table, diagnostics = model.coefficients, model.diagnostics
        assert table.index.tolist() == ["RC", "mileage"]
        np.testing.assert_allclose(table["estimate"], estimates, rtol=5e-3)
        np.testing.assert_allclose(table["standard_error"], errors, rtol=1e-2)
        np.testing.assert_allclose(table["ci_high"] - table["ci_low"], 3.92 * errors, rtol=1e-2)
        assert diagnostics["log_likelihood"] == pytest.approx(-expected.fun, abs=0.01)
        assert diagnostics["aic"] == pytest.approx(2 * expected.fun + 4, abs=0.02)
        assert diagnostics["bic"] == pytest.approx(2 * expected.fun + 2 * np.log(3000), abs=0.02)


def test_saved_model_keeps_coefficients_and_rewards_beyond_the_default_range(tmp_path):
    fit_model(out=tmp_path)
    model = distirl.load(tmp_path)
    stored = pd.read_csv(tmp_path / "coefficients.csv", index_col="feature")
    np.testing.assert_allclose(stored, model.coefficients)
    expected = DESIGN @ stored["estimate"].to_numpy()
    assert expected.min() < -5
    np.testing.assert_allclose(model.reward(STATES, ACTIONS).mean, expected.ravel(), atol=1e-4)
    with pytest.raises(distirl.DistIRLError, match="features"):
        fit_model(FEATURES.assign(mileage=STATES), out=tmp_path, resume=True)


def test_clustered_errors_ignore_duplicated_episodes():
    # Each subject repeats one episode four times, which adds no information.
    repeated = (np.tile(x, 4) for x in (DEMOS.observations, DEMOS.actions))
    demos = distirl.Demonstrations.from_arrays(*repeated, episode_length=EPISODE_LENGTH)
    subjects = np.tile(np.arange(EPISODE_COUNT), 4).astype(str)
    expected = fit_model().coefficients["standard_error"]
    np.testing.assert_allclose(
        fit_model(demos=demos).coefficients["standard_error"], expected / 2, rtol=0.01
    )
    clustered = fit_model(demos=dataclasses.replace(demos, subjects=subjects))
    np.testing.assert_allclose(clustered.coefficients["standard_error"], expected, rtol=0.15)


@pytest.mark.slow
def test_fit_names_features_that_are_collinear_or_without_effect():
    with pytest.warns(UserWarning, match="not identified: RC, twice, constant$"):
        model = fit_model(FEATURES.assign(twice=2 * ACTIONS, constant=1))
    expected = fit_model().coefficients.loc["mileage"]
    np.testing.assert_allclose(model.coefficients.loc["mileage"], expected, rtol=1e-2)
    assert model.coefficients.drop("mileage").isna().all(axis=None)
    assert model.diagnostics["parameter_count"] == 2
    assert "RC, twice, constant" in model.summary()


def test_likelihood_ratio_tests_compare_only_nested_fits():
    with pytest.warns(UserWarning, match="not identified: mileage"):
        restricted = fit_model(FEATURES.assign(mileage=FEATURES["RC"] * 0))
    # The zero column shares the other fits' compiled program.
    del restricted.diagnostics["feature_digests"]["mileage"]
    models = {"restricted": restricted, "full": fit_model(), "myopic": fit_model(discount=0.0)}
    (test,) = compute_likelihood_ratio_tests(models)
    null_log_likelihood = stats.bernoulli.logpmf(DEMOS.actions, DEMOS.actions.mean()).sum()
    statistic = 2 * (models["full"].diagnostics["log_likelihood"] - null_log_likelihood)
    assert (test["restricted"], test["full"], test["degrees_of_freedom"]) == (
        "restricted",
        "full",
        1,
    )
    assert test["statistic"] == pytest.approx(statistic, abs=0.01)
    assert test["p_value"] == pytest.approx(stats.chi2.sf(statistic, 1), rel=0.01, abs=0)


def test_compute_digests_ignores_action_axis_when_feature_depends_on_state_alone():
    by_state = np.arange(3.0).reshape(3, 1, 1)
    tables = by_state, np.tile(by_state, (1, 2, 1)), by_state + np.array([[0], [1]])
    digests = [RewardFeatures(FeatureTable(("x",), x), None).compute_digests() for x in tables]
    assert digests[0] == digests[1] != digests[2]


def test_unconverged_fit_presents_no_result(tmp_path):
    with pytest.warns(UserWarning, match="NOT CONVERGED.*raise steps"):
        model = fit_model(steps=3, out=tmp_path)
    assert model.diagnostics["converged"] is False
    assert model.summary().startswith("NOT CONVERGED")
    assert model.coefficients is None
    assert not {"rewards.csv", "coefficients.csv"} & {path.name for path in tmp_path.iterdir()}
    with pytest.warns(UserWarning, match="NOT CONVERGED"):
        distirl.load(tmp_path)
    for use_model in (
        lambda: distirl.score(model, None),
        lambda: distirl.assess(model, None),
        lambda: distirl.evaluate(model, "FrozenLake-v1"),
        lambda: distirl.export(model, tmp_path / "exported"),
        lambda: model.replan("neutral"),
    ):
        with pytest.raises(distirl.DistIRLError, match="NOT CONVERGED"):
            use_model()


def test_fit_reports_no_held_out_metrics_when_test_data_is_training_data():
    with pytest.warns(UserWarning, match="every episode of test_data is in the training data"):
        model = fit_model(test_data=DEMOS.first(100))
    assert model.diagnostics["held_out"] is None


@pytest.mark.slow
def test_std_features_match_least_squares_on_recorded_rewards():
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=4000)
    rewards = rng.normal(500 + 30 * arms, np.where(arms, 80, 20))
    demos = distirl.Demonstrations.from_arrays(0 * arms, arms, rewards=rewards, episode_length=50)
    features = {"state": [0, 0], "action": [0, 1], "second": [0, 1]}
    config = distirl.Config(use_rewards=True, discount=0.0, held_out=0, bootstrap=0)
    model = distirl.fit(
        demos, config, reward_features=features | {"constant": [1, 1]}, std_features=features
    )
    first, second = rewards[arms == 0], rewards[arms == 1]
    expected = {
        "second": (second.mean() - first.mean(), np.hypot(stats.sem(first), stats.sem(second))),
        "constant": (first.mean(), stats.sem(first)),
        "log_std:intercept": (np.log(first.std()), (2 * len(first)) ** -0.5),
        "log_std:second": (np.log(second.std() / first.std()), 2000**-0.5),
    }
    for name, (estimate, error) in expected.items():
        assert model.coefficients.loc[name, "estimate"] == pytest.approx(estimate, abs=error / 2)
        assert model.coefficients.loc[name, "standard_error"] == pytest.approx(error, rel=0.1)
    np.testing.assert_allclose(model.reward(0, [0, 1]).std, [first.std(), second.std()], rtol=0.02)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"reward_features": FEATURES[1:]}, "no row for state 0 and action 0"),
        ({}, {"reward_features": pd.concat([FEATURES] * 2)}, "more than one row for state 0"),
        ({}, {"reward_features": FEATURES[["state", "action"]]}, "1 to 500 features, found 0"),
        ({}, {"reward_features": FEATURES.drop(columns="state")}, "missing state"),
        ({}, {"reward_features": FEATURES.assign(RC="high")}, "high"),
        ({}, {"reward_features": None, "std_features": FEATURES}, "requires reward_features"),
        ({}, {"std_features": FEATURES}, "nothing else identifies it"),
        ({"algorithm": "bc"}, {}, "cannot be combined with algorithm=bc"),
        ({"reward_inputs": "state"}, {}, "must have no action column"),
    ],
)
def test_build_problems_raises_on_invalid_features(settings, arguments, message):
    with pytest.raises(distirl.DistIRLError, match=message):
        build_problems(
            DEMOS, [distirl.Config(**settings)], **{"reward_features": FEATURES} | arguments
        )
