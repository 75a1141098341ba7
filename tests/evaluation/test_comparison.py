import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from tests import problems

CHOICES = problems.make_choice_demos()


class BanditEnv(gym.Env):
    """One step, whose reward is the action plus noise."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, action + self.np_random.normal(0, 0.1), True, False, {}


def fit_constant_policy(action):
    actions = np.r_[1 - action, np.full(39, action)]
    demos = distirl.Demonstrations.from_arrays(np.arange(40) % 2, actions, episode_length=10)
    return distirl.fit(demos, distirl.Config(algorithm="bc", steps=100, held_out=0), seeds=3)


def test_compare_reports_iqm_and_probability_of_improvement_in_environment():
    models = {
        "poor": fit_constant_policy(0),
        "good": fit_constant_policy(1),
        "poor again": fit_constant_policy(0),
    }
    table = distirl.compare(models, env=BanditEnv).set_index("run")
    assert table["iqm"].diff()["good"] == pytest.approx(1)
    assert table["iqm"].between(table["iqm_low"], table["iqm_high"], "neither").all()
    np.testing.assert_array_equal(table["improvement"], [np.nan, 1, 0.5])
    assert len(distirl.plot_comparison(table.reset_index()).axes) == 2
    single_seed = {name: model.members[0] for name, model in models.items()}
    assert "improvement" not in distirl.compare(single_seed, env=BanditEnv)


@pytest.fixture(scope="module")
def models():
    step_counts = {"short": 5, "long": 1000}
    return {
        name: distirl.fit(CHOICES, problems.make_config(steps=steps, held_out=0.2), episodes=30)
        for name, steps in step_counts.items()
    }


def test_compare_reports_likelihoods_from_diagnostics_or_given_data(models):
    from_diagnostics = distirl.compare(models)
    assert from_diagnostics["baseline"].tolist() == ["counting"] * 2
    assert from_diagnostics["gain"].is_monotonic_increasing
    other = distirl.compare(models, data=CHOICES)
    assert other["episodes"].tolist() == [10, 10]
    assert other["gain"][0] == 0 < other["gain_low"][1] < other["gain"][1]


def test_compare_command_ranks_by_gain_when_held_out_fits_differ_in_length(
    models, tmp_path, capsys
):
    for name, metrics in {
        "short": {"fit_steps": 2, "log_likelihood": -2.0, "baseline_log_likelihood": -2.5},
        "full": {"log_likelihood": -1.0, "baseline_log_likelihood": -1.1},
    }.items():
        diagnostics = models["short"].diagnostics
        diagnostics = diagnostics | {"held_out": diagnostics["held_out"] | metrics}
        dataclasses.replace(models["short"], diagnostics=diagnostics).save(tmp_path / name)
    main(["compare", f"--runs={tmp_path}/full,{tmp_path}/short", f"--out={tmp_path}/out"])
    output = capsys.readouterr()
    assert f"over its baseline: {tmp_path}/short, with 0.5" in output.out
    assert "compare only the gains" in output.err
    assert pd.read_csv(tmp_path / "out/compare.csv")["fit_steps"].tolist() == [5, 2]


def test_compare_raises_when_runs_have_no_common_held_out_episodes(models):
    first = models["short"]
    other = dataclasses.replace(first, run_info=first.run_info | {"seeds": [1]})
    with pytest.raises(distirl.DistIRLError, match="held out different episodes"):
        distirl.compare({"a": first, "b": other})
    with pytest.raises(distirl.DistIRLError, match="fitted to every one"):
        distirl.compare(models, data=CHOICES.first(30))


@pytest.mark.slow
def test_compare_keeps_split_and_error_scale_when_extra_data_has_wider_actions():
    control, config = problems.make_control_demos(), problems.make_config(held_out=0.25)
    demos, test_demos = control.first(8), control.select(np.arange(12) >= 8)
    wide = dataclasses.replace(test_demos, actions=5 * test_demos.actions)
    models = {
        "alone": distirl.fit(demos, config),
        "more": distirl.fit(demos, config, extra_data=wide),
    }
    assert len(distirl.compare(models)) == 2
    errors = [x.act(test_demos.observations) - test_demos.actions for x in models.values()]
    expected = np.mean(np.square(2 * np.array(errors) / np.ptp(test_demos.actions, axis=0)), (1, 2))
    assert distirl.compare(models, data=test_demos)["action_error"].tolist() == pytest.approx(
        expected
    )
    assert distirl.assess(models["more"], wide).unseen == 0


def test_compare_raises_type_error_for_misspelled_keyword(models):
    with pytest.raises(TypeError, match="dat"):
        distirl.compare(models, dat=CHOICES)


def test_compare_scores_all_models_on_the_steps_that_all_can_encode(models):
    states = np.where(np.arange(4000) % 10, CHOICES.observations, "attic")
    demos = distirl.Demonstrations.from_arrays(states, CHOICES.actions, episode_length=50)
    with_attic = distirl.fit(demos, problems.make_config(), episodes=20)
    table = distirl.compare({"a": with_attic, "b": models["long"]}, data=demos)
    assert table["unknown_steps"].tolist() == [300, 300]
    rows = (np.arange(4000) >= 1000) & (states != "attic")
    expected = with_attic.action_log_prob(states[rows], CHOICES.actions[rows]).mean()
    assert table["log_likelihood"][0] == pytest.approx(expected, rel=1e-5)


def make_demos(actions):
    actions = list(actions)
    return distirl.Demonstrations.from_arrays(
        np.arange(len(actions)) % 2, actions, episode_length=10
    )


def test_compare_includes_steps_that_untried_rules_out():
    # State 0 only has action "a", and state 1 only "b", so each state has one untried action.
    demos, config = make_demos("ab" * 20), problems.make_config(algorithm="bc")
    masked = distirl.fit(demos, config, impossible="untried")
    models = {"masked": masked, "unmasked": distirl.fit(demos, config)}
    test_demos = make_demos("ab" * 4 + "ba")
    table = distirl.compare(models, data=test_demos)
    expected = 0.8 * np.log(0.8) + 0.2 * np.log(0.2)
    all_steps = models["unmasked"].action_log_prob(test_demos.observations, test_demos.actions)
    assert table["log_likelihood"].tolist() == pytest.approx([expected, all_steps.mean()], rel=1e-5)
    assert table["untried_steps"][0] == 2
    assert distirl.assess(masked, test_demos).held_out["log_likelihood"] == pytest.approx(expected)


def test_compare_identifies_test_sets_by_their_episodes():
    def fit(actions, test_actions):
        config = problems.make_config(algorithm="bc")
        return distirl.fit(make_demos(actions), config, test_data=make_demos(test_actions))

    first = fit("ab" * 20, "aababbabaa")
    assert len(distirl.compare({"a": first, "b": fit("ba" * 20, "aababbabaa")})) == 2
    with pytest.raises(distirl.DistIRLError, match="held out different episodes"):
        distirl.compare({"a": first, "b": fit("ab" * 20, "aababbabbb")})
    # Only the first has no label for the last step, so their means are over different steps.
    models = {"a": fit("ab" * 20, "aababbabac"), "b": fit("abcb" * 10, "aababbabac")}
    with pytest.raises(distirl.DistIRLError, match="held out different episodes"):
        distirl.compare(models)
