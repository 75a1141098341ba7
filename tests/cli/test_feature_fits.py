import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import distirl_jax as distirl
from distirl_jax.cli.main import main
from tests import problems

pytestmark = pytest.mark.slow
STATES = np.arange(6)
TRAIN = ["train", "--data=train.npz", "--discount=0", "--risk=neutral"]


def save_choices(path, seed, step_count):
    """Saves one-step episodes in which the log-odds of action 1 are 0.5 · state − 1."""
    rng = np.random.default_rng(seed)
    states = rng.choice(STATES, step_count)
    actions = 1 * (rng.random(step_count) < special.expit(0.5 * states - 1))
    np.savez(path, observations=states, actions=actions, timeouts=np.arange(step_count) % 20 == 19)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains the runs `restricted`, with a constant, and `full`, which adds a slope."""
    with contextlib.chdir(tmp_path_factory.mktemp("features")):
        save_choices("train.npz", 0, 600)
        save_choices("test.npz", 1, 100)
        pairs = pd.MultiIndex.from_product([STATES, [0, 1]], names=["state", "action"]).to_frame()
        features = pairs.assign(**{"<constant>": pairs["action"]})
        features.to_csv("restricted.csv", index=False)
        features.assign(slope=pairs["state"] * pairs["action"]).to_csv("full.csv", index=False)
        pd.DataFrame({"state": STATES, "x": STATES, "y": STATES**2}).to_csv("xy.csv", index=False)
        main([*TRAIN, "--reward_features=restricted.csv", "--out=restricted", "--held_out=0"])
        flags = ["--test_data=test.npz", "--state_coordinates=xy.csv"]
        main([*TRAIN, "--reward_features=full.csv", "--out=full", *flags])
        return Path.cwd()


def test_train_scores_final_model_on_test_data(directory):
    model, arrays = distirl.load(directory / "full"), np.load(directory / "test.npz")
    expected = model.action_log_prob(arrays["observations"], arrays["actions"]).mean()
    assert model.diagnostics["held_out"]["log_likelihood"] == pytest.approx(expected, rel=1e-5)


def test_train_repeats_feature_fit_bit_for_bit(directory, tmp_path):
    main(["train", f"--config={directory}/full/run.json", f"--out={tmp_path}"])
    problems.assert_same_run(tmp_path, directory / "full")


def test_report_lists_coefficients_and_maps_coordinates(directory):
    page = (directory / "full/report.html").read_text("utf-8")
    slope = distirl.load(directory / "full").coefficients.loc["slope"]
    assert slope["ci_low"] < 0.5 < slope["ci_high"]
    assert f"<td>slope</td><td>{slope['estimate']:.4g} <small>({slope['ci_low']:.3g} to" in page
    assert "&lt;constant&gt;" in page and "at your coordinates" in page
    assert "Observed and fitted choices" in page


def test_compare_tests_nested_features_without_held_out_data(directory, monkeypatch):
    monkeypatch.chdir(directory)
    main(["compare", "--runs=restricted", "--runs=full", "--out=comparison"])
    table = pd.read_csv("comparison/compare.csv")
    (test,) = pd.read_csv("comparison/likelihood_ratio_tests.csv").itertuples()
    frequency = np.load("train.npz")["actions"].mean()
    restricted, full = table["total_log_likelihood"]
    assert restricted == pytest.approx(-600 * stats.bernoulli.entropy(frequency), abs=0.01)
    assert (test.restricted, test.full, test.degrees_of_freedom) == ("restricted", "full", 1)
    assert test.statistic == pytest.approx(2 * (full - restricted))
    assert table["aic"].tolist() == pytest.approx([2 - 2 * restricted, 4 - 2 * full])


def test_train_exits_nonzero_when_exact_fit_does_not_converge(directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    with pytest.raises(SystemExit, match="3"):
        main([*TRAIN, "--reward_features=full.csv", "--out=unconverged", "--steps=1"])
    assert "did not converge" in capsys.readouterr().err
    page = Path("unconverged/report.html").read_text("utf-8")
    assert "has not converged" in page and "<td>slope" not in page
    with pytest.raises(SystemExit, match="2"):
        main(["score", "--run=unconverged", "--data=test.npz", "--out=scores.csv"])
    (error,) = capsys.readouterr().err.splitlines()
    assert "NOT CONVERGED" in error
