import dataclasses
import json

import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.training.loop import run_chunk
from experiments import risk_levels
from experiments.ten_states import (
    GROUP_RISKS,
    STATE_ACTIONS,
    Demonstrator,
    TrueReward,
    build_config,
)
from tests import problems

CONFIG = build_config(algorithm="exact", group_risk=GROUP_RISKS, held_out=0.2, bootstrap=10)


def unwrap_lines(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_diagnostics_identify_contrasts_under_three_risk_measures():
    truth, stages = TrueReward.sample(0), set()
    demos = truth.sample_demonstrations()
    model = distirl.fit(demos, CONFIG, on_check=lambda name, *_: stages.add(name))
    diagnostics = json.loads(json.dumps(model.diagnostics, allow_nan=False))
    assert diagnostics["verdict"] == "contrasts, given the risks you stated"
    assert not diagnostics["temperature_only"]["sufficient"]
    assert stages == {"held out", "temperature only", "bootstrap"}
    held_out = diagnostics["held_out"]
    assert held_out["log_likelihood"] == pytest.approx(
        held_out["baseline_log_likelihood"], abs=0.01
    )

    reward_table = {name: np.array(column) for name, column in diagnostics["cells"].items()}
    np.testing.assert_array_equal(
        reward_table["visits"], np.bincount(10 * demos.observations + demos.actions)
    )
    assert np.corrcoef(reward_table["std"], truth.std)[0, 1] > 0.88
    assert (
        np.mean((reward_table["mean_low"] < truth.mean) & (truth.mean < reward_table["mean_high"]))
        > 0.9
    )
    assert (
        np.median(reward_table["mean_high"] - reward_table["mean_low"])
        < 2 * 1.96 * truth.mean.std()
    )
    differences = truth.std - truth.std[reward_table["visits"].argmax()]
    low, high = reward_table["std_difference_low"], reward_table["std_difference_high"]
    assert np.mean((low <= differences) & (differences <= high)) > 0.9
    assert "std_low" not in reward_table

    predicted = np.exp(model.replan("cvar:0.2").action_log_prob(*STATE_ACTIONS))
    assert np.abs(predicted - truth.compute_policy(Demonstrator(0.2)).ravel()).max() < 0.04

    # The final model saw everything, whatever was held out for the diagnostics.
    undiagnosed = distirl.fit(demos, dataclasses.replace(CONFIG, held_out=0, bootstrap=0))
    np.testing.assert_array_equal(
        undiagnosed.reward(*STATE_ACTIONS).std, model.reward(*STATE_ACTIONS).std
    )
    assert "was not checked" in unwrap_lines(undiagnosed.summary())


@pytest.mark.slow
def test_diagnostics_report_groups_that_differ_only_in_temperature():
    demos = TrueReward.sample(0).sample_demonstrations(risk_levels.DIFFERENT_TEMPERATURES)
    model = distirl.fit(demos, dataclasses.replace(CONFIG, bootstrap=0))
    contrast = distirl.contrast_groups(demos, CONFIG, permutations=99)
    assert contrast.p_value == 0.01
    for result, check in (
        (model, model.diagnostics["temperature_only"]),
        (contrast, contrast.temperature_only),
    ):
        assert "may differ only in temperature" in unwrap_lines(result.summary())
        temperatures = check["relative_temperatures"]
        assert temperatures["neutral"] / temperatures["fearful"] == pytest.approx(
            1.5 / 0.6, rel=0.1
        )
    assert "no evidence of any reward variance" in unwrap_lines(model.summary())
    assert {model.diagnostics["verdict"], *model.diagnostics["cells"]["spread_verdict"]} == {
        "prior only"
    }
    with pytest.warns(UserWarning, match="only in temperature"):
        model.replan("cvar:0.2")


@pytest.mark.slow
def test_contrast_groups_follows_the_std_for_a_risk_averse_group():
    truth = TrueReward.sample(0)
    contrast = distirl.contrast_groups(truth.sample_demonstrations(), CONFIG, permutations=99)
    assert not contrast.temperature_only["sufficient"]
    fearful = contrast.table.query("group == 'fearful'")
    assert np.corrcoef(fearful["contrast"], truth.std)[0, 1] < -0.85


@pytest.mark.slow
def test_diagnostics_give_wide_intervals_to_unvisited_pairs_under_one_risk_measure():
    demos = TrueReward.sample(0).sample_demonstrations(
        {"all": Demonstrator(0.5)}, episode_count=3, episode_length=10
    )
    model = distirl.fit(demos, build_config(algorithm="exact", risk="cvar:0.5", bootstrap=10))
    assert model.diagnostics["verdict"] == "prior only"
    reward_table = {name: np.array(column) for name, column in model.diagnostics["cells"].items()}
    widths = reward_table["risk_adjusted_high"] - reward_table["risk_adjusted_low"]
    assert (
        np.median(widths[reward_table["visits"] == 0])
        > 3 * model.diagnostics["prior_scales"]["residual"]
    )
    # The worse half of a standard normal distribution has the mean −0.798.
    np.testing.assert_allclose(
        reward_table["risk_adjusted"], reward_table["mean"] - 0.798, atol=0.01
    )
    with pytest.warns(UserWarning, match="prior only"):
        model.replan("neutral")
    assert "std_low" not in reward_table


def test_fit_keeps_the_model_when_a_diagnostic_fails():
    def raise_memory_error(*_):
        raise MemoryError

    with pytest.warns(UserWarning, match="diagnostic is skipped"):
        model = distirl.fit(
            problems.make_choice_demos(),
            problems.make_config(held_out=0.2),
            on_check=raise_memory_error,
        )
    assert model.diagnostics["held_out"] is None


def test_fit_holds_nothing_out_of_a_single_episode():
    model = distirl.fit(
        problems.make_choice_demos(), problems.make_config(held_out=0.2), episodes=1
    )
    assert model.diagnostics["held_out"] is None
    assert "skipped" in model.summary()
    assert "algorithm=exact is faster" in model.summary()


def test_held_out_likelihood_does_not_beat_chance_on_noise_when_untried_pairs_are_impossible():
    states, actions = np.random.default_rng(0).integers(20, size=(2, 300))
    demos = distirl.Demonstrations.from_arrays(states, actions, episode_length=10)
    config = problems.make_config(algorithm="bc", held_out=0.2)
    held_out = distirl.fit(demos, config, impossible="untried").diagnostics["held_out"]
    assert held_out["untried_steps"] > 20
    assert held_out["baseline_log_likelihood"] == pytest.approx(-np.log(20), abs=0.15)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.slow
def test_diagnostics_compare_networks_with_cloning_and_temperature_alone(discrete):
    rng = np.random.default_rng(0)
    observations, noise = rng.uniform(-1, 1, (2, 4000, 1))
    scales = np.repeat([0.05, 0.15], 2000)[:, None]
    actions = observations / 4 + scales * rng.logistic(size=noise.shape)
    demos = distirl.Demonstrations.from_arrays(
        observations,
        actions[:, 0] > 0 if discrete else actions,
        episode_length=50,
        groups=np.repeat(["precise", "noisy"], 2000),
    )
    settings = problems.make_config(steps=1000, held_out=0.25, group_risk={"precise": "neutral"})
    diagnostics = distirl.fit(demos, settings).diagnostics
    held_out, check = diagnostics["held_out"], diagnostics["temperature_only"]
    assert (held_out["baseline"], held_out["episodes"], diagnostics["cells"]) == (
        "cloning",
        20,
        None,
    )
    assert held_out["log_likelihood"] == pytest.approx(held_out["baseline_log_likelihood"], abs=0.1)
    assert check["sufficient"]
    assert check["relative_temperatures"]["noisy"] > 2 * check["relative_temperatures"]["precise"]


@pytest.mark.slow
def test_diagnostics_compile_only_one_more_loop():
    before = run_chunk._cache_size()
    distirl.fit(
        problems.make_control_demos(), problems.make_config(steps=2, batch_size=20, held_out=0.2)
    )
    assert run_chunk._cache_size() - before == 2
