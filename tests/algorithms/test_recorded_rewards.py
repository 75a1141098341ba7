"""Recorded outcomes, and the risk levels and temperatures that they let a fit learn."""

import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

import distirl_jax as distirl
from tests import problems

# Dollars, far outside the default range. The last deck's outcomes are never recorded.
DECKS = np.array(["a", "b", "c", "d", "e"])
MEAN, STD = np.array([900.0, 1000, 1100, 1250, 1000]), np.array([0.0, 300, 100, 400, 100])
SHIFTS, TEMPERATURES = {"averse": 0.8, "seeking": -0.5}, {"averse": 150.0, "seeking": 300.0}


def sample_deck_choices(step_count=8000):
    rng = np.random.default_rng(0)
    policies = [softmax((MEAN - SHIFTS[name] * STD) / TEMPERATURES[name]) for name in SHIFTS]
    decks = np.hstack([rng.choice(5, step_count, p=policy) for policy in policies])
    return distirl.Demonstrations.from_arrays(
        np.zeros(2 * step_count, int),
        DECKS[decks],
        episode_length=100,
        groups=np.repeat(list(SHIFTS), step_count),
        rewards=np.where(decks < 4, rng.normal(MEAN[decks], STD[decks]), np.nan),
    )


DEMOS = sample_deck_choices()


@pytest.mark.slow
def test_fit_learns_each_groups_level_and_temperature_in_the_users_units(tmp_path):
    config = distirl.Config(risk="learn:wang", use_rewards=True, held_out=0, bootstrap=8)
    distirl.fit(DEMOS, config).save(tmp_path)
    model = distirl.load(tmp_path)
    assert model.diagnostics["verdict"] == "measured"
    summary = " ".join(model.summary().split())
    assert (
        "1 of 5 rows of the reward table have fewer than two" in summary
        and "contradicts" not in summary
    )
    assert "do not explain" not in summary
    assert model.diagnostics["cells"]["spread_verdict"][:4] == ["measured"] * 4
    assert model.diagnostics["cells"]["spread_verdict"][4].startswith("contrasts")
    for name, group in model.diagnostics["groups"].items():
        assert group["level"] == pytest.approx(SHIFTS[name], abs=0.15)
        assert group["temperature"] == pytest.approx(TEMPERATURES[name], rel=0.15)
        low, high = group["level_interval"]
        assert low < group["level"] < high < low + 0.5
    reward = model.reward(0, DECKS)
    np.testing.assert_allclose(reward.mean, MEAN, atol=25)
    np.testing.assert_allclose(reward.std, STD, atol=25)
    assert reward.quantile(0.8413)[3] == pytest.approx(1650, abs=40)
    returns = model.return_quantiles(0, "b", group="seeking")
    assert 1000 < returns.mean() * (1 - config.discount) < 1400


@pytest.mark.slow
def test_fit_learns_a_cvar_level_beside_a_stated_risk():
    rng = np.random.default_rng(0)
    samples = np.stack([1 - rng.gamma(8, 0.4, 50_000) + 3, rng.normal(0, 0.3, 50_000)])
    risk_adjusted = np.sort(samples)[:, :15_000].mean(axis=1)
    policies = {"learned": softmax(risk_adjusted), "stated": softmax(samples.mean(axis=1))}
    arms = np.hstack([rng.choice(2, 10_000, p=policy) for policy in policies.values()])
    demos = distirl.Demonstrations.from_arrays(
        np.zeros(len(arms), int),
        arms,
        episode_length=100,
        groups=np.repeat(list(policies), 10_000),
        rewards=samples[arms, np.arange(len(arms))],
    )
    settings = {"reward_family": "skew_normal", "temperature": 1, "held_out": 0, "bootstrap": 0}
    risks = {"risk": "neutral", "group_risk": {"learned": "learn:cvar"}}
    model = distirl.fit(demos, distirl.Config(use_rewards=True, **risks, **settings))
    groups = model.diagnostics["groups"]
    assert groups["learned"]["level"] == pytest.approx(0.3, abs=0.05)
    assert not {"level", "temperature"} & groups["stated"].keys()
    assert model.reward(0, 0).skewness == pytest.approx(-0.71, abs=0.1)


@pytest.mark.slow
def test_three_way_update_fits_recorded_rewards_on_a_continuous_task():
    rng = np.random.default_rng(0)
    observations, actions = rng.uniform(-1, 1, (2, 4000, 1))
    rewards = rng.normal(500 + 100 * actions, np.where(observations > 0, 80, 20))[:, 0]
    rewards[::2] = np.nan
    demos = distirl.Demonstrations.from_arrays(
        observations, actions, rewards=rewards, episode_length=50
    )
    config = problems.make_config(use_rewards=True, steps=3000, reward_layers=(64, 64))
    reward = distirl.fit(demos, config).reward([[-0.5], [0.5]], [[-0.5], [0.5]])
    np.testing.assert_allclose(reward.mean, [450, 550], atol=15)
    np.testing.assert_allclose(reward.std, [20, 80], rtol=0.25)


def test_fit_ignores_recorded_rewards_without_use_rewards():
    config = problems.make_config(steps=20)
    models = [distirl.fit(x, config) for x in (DEMOS, dataclasses.replace(DEMOS, rewards=None))]
    np.testing.assert_array_equal(*(model.reward(0, DECKS).mean for model in models))
    assert models[0].diagnostics | {"reward_fit": None} == models[1].diagnostics


@pytest.mark.parametrize(
    ("settings", "rewards", "message"),
    [
        ({"use_rewards": False, "risk": "learn:cvar"}, 1.0, "requires use_rewards.*contrast"),
        ({"risk": "learn:cvar", "algorithm": "distirl"}, 1.0, "requires algorithm=exact"),
        ({"reward_range": (-5, 5)}, 900.0, "too narrow"),
        ({}, 1e6 + np.arange(len(DEMOS)) % 2, "subtract the mean"),
        ({}, np.nan, "no recorded rewards"),
    ],
)
def test_fit_raises_on_invalid_use_of_rewards(settings, rewards, message):
    demos = dataclasses.replace(DEMOS, rewards=np.full(len(DEMOS), rewards))
    with pytest.raises(distirl.DistIRLError, match=message):
        distirl.fit(demos, distirl.Config(**{"use_rewards": True} | settings))


def sample_bandit_with_outlier():
    rng, mean, std = np.random.default_rng(0), np.array([0, 0.5, 1]), np.array([0.2, 1.5, 0.5])
    arms = rng.choice(3, 4000, p=softmax(2 * mean))
    rewards = rng.normal(mean[arms], std[arms])
    # A second state, whose one rare outcome dwarfs everything else.
    states = np.arange(4000) < 40
    rewards[0] = 1000
    terminals = np.ones(4000)
    return (
        distirl.Demonstrations.from_arrays(1 * states, arms, terminals=terminals, rewards=rewards),
        mean,
        std,
    )


@pytest.mark.slow
def test_fit_keeps_measured_rewards_despite_an_outlier():
    demos, mean, std = sample_bandit_with_outlier()
    settings = {"algorithm": "exact", "use_rewards": True, "held_out": 0, "bootstrap": 0}
    model = distirl.fit(demos, distirl.Config(**settings))
    reward = model.reward(0, [0, 1, 2])
    np.testing.assert_allclose([reward.mean, reward.std], [mean, std], atol=0.1)


@pytest.mark.slow
def test_summary_reports_rewards_that_a_wrong_risk_biases_without_pooling():
    demos = sample_bandit_with_outlier()[0].select(np.arange(4000) >= 40)
    settings = {"algorithm": "exact", "use_rewards": True, "held_out": 0, "bootstrap": 0}
    model = distirl.fit(demos, distirl.Config(risk="cvar:0.05", partial_pooling=False, **settings))
    assert "contradicts the outcomes" in " ".join(model.summary().split())


@pytest.mark.slow
def test_fit_predicts_unmeasured_pairs_when_rewards_do_not_explain_choices():
    rng, label_count = np.random.default_rng(0), 8
    action_effects = rng.normal(0, 0.5, label_count)
    means = action_effects + rng.normal(0, 0.05, (label_count, label_count))
    policy = softmax(rng.normal(size=(label_count, label_count)), axis=1)
    is_measured = np.indices((label_count, label_count)).sum(axis=0) % 2 == 0
    states = rng.integers(label_count, size=20_000)
    actions = np.argmax(
        np.log(policy[states]) + rng.gumbel(size=(len(states), label_count)), axis=1
    )
    rewards = rng.normal(np.where(is_measured, means, np.nan)[states, actions])
    demos = distirl.Demonstrations.from_arrays(states, actions, rewards=rewards, episode_length=100)
    settings = {"use_rewards": True, "discount": 0.5, "held_out": 0, "bootstrap": 0}
    model = distirl.fit(demos, distirl.Config(algorithm="exact", **settings))

    unmeasured = np.nonzero(~is_measured)
    assert np.corrcoef(model.reward(*unmeasured).mean, means[unmeasured])[0, 1] > 0.9
    for fitted in (model, model.replan(temperature=model.diagnostics["groups"][""]["temperature"])):
        probabilities = np.exp(fitted.action_log_prob(*unmeasured))
        np.testing.assert_allclose(probabilities, policy[unmeasured], atol=0.04)
    assert "do not explain the choices" in " ".join(model.summary().split())
    expected_verdicts = np.where(is_measured, "measured", "prior only").ravel().tolist()
    assert model.diagnostics["cells"]["spread_verdict"] == expected_verdicts
