import dataclasses

import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.evaluation.reward_fit import summarize_reward_fit
from distirl_jax.reports import drawing, reward_maps


def with_diagnostics(model, **diagnostics):
    return dataclasses.replace(model, diagnostics=model.diagnostics | diagnostics)


def test_plot_rewards_keeps_rarely_visited_extremes_when_labels_are_dropped(monkeypatch):
    states = np.repeat(np.arange(30), np.where(np.arange(30) < 25, 40, 8))
    # The rare states always choose action 0, which gives them the most extreme rewards.
    actions = np.where(states < 25, np.arange(len(states)) % 2, 0)
    demos = distirl.Demonstrations.from_arrays(states, actions, terminals=np.ones(len(states)))
    config = distirl.Config(algorithm="exact", risk="neutral", held_out=0, bootstrap=0)
    model = distirl.fit(demos, config)
    monkeypatch.setattr(reward_maps, "MAX_LABELS", 12)
    panel = distirl.plot_rewards(model).axes[0]
    labels = {int(label.get_text()) for label in panel.get_yticklabels()}
    rewards = model.reward(states, actions).mean
    assert len(labels) == 12 and labels >= {25, 26, 27, 28, 29}
    assert panel.images[0].get_array().max() == pytest.approx(rewards.max(), rel=1e-5)


def test_plot_rewards_draws_each_action_at_given_coordinates(labeled_model):
    model = with_diagnostics(labeled_model, coordinates=[[2.5, -1.0], None], verdict="measured")
    left_panel, panel, std_panel, _ = distirl.plot_rewards(model).axes
    assert (panel.get_title(), std_panel.get_title()) == (
        "Mean, action right",
        "Standard deviation, action left",
    )
    points = panel.collections[-1]
    assert points.get_clim() == left_panel.collections[-1].get_clim()
    assert points.get_offsets().tolist() == [[2.5, -1.0]]
    assert points.get_array()[0] == pytest.approx(model.reward("hall", "right").mean, rel=1e-5)


def test_plot_rewards_weights_states_at_one_position_by_visits(labeled_model):
    model = with_diagnostics(labeled_model, coordinates=[[0.0, 0.0]] * 2, verdict="measured")
    points = distirl.plot_rewards(model).axes[0].collections[-1]
    left_visits = model.diagnostics["cells"]["visits"][::2]
    expected = np.average(model.reward(["hall", "nest"], "left").mean, weights=left_visits)
    assert points.get_array().tolist() == pytest.approx([expected], rel=1e-5)


def test_plot_coefficients_draws_intervals_only_for_identified_features(labeled_model):
    coefficients = {
        "feature": ["cost", "constant"],
        "estimate": [2.0, None],
        "standard_error": [0.5, None],
        "ci_low": [1.0, None],
        "ci_high": [3.0, None],
    }
    (panel,) = distirl.plot_coefficients(
        with_diagnostics(labeled_model, coefficients=coefficients)
    ).axes
    segments = [x.tolist() for x in panel.collections[0].get_segments() if x.size]
    assert segments == [[[1, 0], [3, 0]]]
    assert [label.get_text() for label in panel.get_yticklabels()] == ["cost", "constant"]


def test_plot_choice_fit_puts_fitted_on_x_and_observed_on_y(labeled_model):
    choice_fit = {"state_visits": [10, 10], "observed": [0.9, 0.1], "fitted": [0.7, 0.3]}
    (panel,) = distirl.plot_choice_fit(with_diagnostics(labeled_model, choice_fit=choice_fit)).axes
    assert panel.collections[0].get_offsets().tolist() == [[0.7, 0.9], [0.3, 0.1]]


def test_plot_reward_fit_checks_standard_deviation_only_when_measured(labeled_model):
    means = np.repeat([0.0, 1.0, 2.0], 10)
    bins = summarize_reward_fit(means, 1 + means, 5 * means)
    (panel,) = distirl.plot_reward_fit(with_diagnostics(labeled_model, reward_fit=bins)).axes
    assert panel.lines[0].get_xydata().tolist() == [[0, 0], [1, 5], [2, 10]]
    model = with_diagnostics(labeled_model, reward_fit=bins, verdict="measured")
    _, std_panel = distirl.plot_reward_fit(model).axes
    assert std_panel.lines[0].get_xydata().tolist() == [[1, 0], [2, 4], [3, 8]]


def test_plot_curves_joins_points_when_metric_skips_steps():
    metrics = pd.DataFrame({"step": [1, 2, 3], "seed": 0, "eval_return/a": [5, np.nan, 7]})
    (panel,) = distirl.plot_curves(metrics).axes
    assert panel.get_title() == "Return of group a"
    assert panel.lines[-1].get_xydata().tolist() == [[1, 5], [3, 7]]


def test_plot_risk_frontier_puts_tail_on_x_and_mean_on_y():
    frontier = {"risk": ["neutral", "cvar:0.1"], "mean": [9, 7], "tail": [1, 4], "tail_level": 0.05}
    (panel,) = distirl.plot_risk_frontier(frontier).axes
    assert panel.lines[0].get_xydata().tolist() == [[1, 9], [4, 7]]
    points = {line.get_label(): line.get_xydata().tolist() for line in panel.lines[1:]}
    assert points == {"neutral": [[1, 9]], "cvar:0.1": [[4, 7]]}
    assert "worst 5%" in panel.get_xlabel()


def test_create_row_panels_keeps_long_labels_inside_figure():
    figure, _ = drawing.create_row_panels(["W" * 100, "i"], panel_count=3)
    content, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert content.min.min() >= 0 and content.x1 <= width and content.y1 <= height
