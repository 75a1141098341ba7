import dataclasses

import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.data.coverage import DataCoverage
from distirl_jax.data.encoders import Encoders
from distirl_jax.reports import reward_projections


@pytest.fixture
def plot_known_reward(labeled_model, monkeypatch):
    """Plots a reward that is a given function of the observations and the actions."""

    def plot_reward(reward_function, observations, actions):
        demos = distirl.Demonstrations.from_arrays(observations, actions, episode_length=50)
        encoders = Encoders.fit(demos)
        coverage = DataCoverage.create(demos, encoders)
        model = dataclasses.replace(
            labeled_model, encoders=encoders, coverage=coverage, diagnostics={}
        )
        monkeypatch.setattr(
            reward_projections,
            "compute_statistics",
            lambda _, *pairs: {"mean": reward_function(*pairs)},
        )
        return distirl.plot_rewards(model).axes

    return plot_reward


def get_contour_band(contours, point):
    """Returns the limits of the filled band that contains `point`, or None."""
    for index, path in enumerate(contours.get_paths()):
        polygons = [type(path)(vertices) for vertices in path.to_polygons()]
        if sum(polygon.contains_point(point) for polygon in polygons) % 2:
            return contours.levels[index : index + 2]
    return None


def test_plot_rewards_maps_most_important_dimensions_in_original_units(plot_known_reward):
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(1000, 4)) * [1, 10, 1, 0.1] + [0, 500, 0, 0]
    panels = plot_known_reward(
        lambda x, a: (x[:, 1] - 500) / 2 + 30 * x[:, 3] + 1e-3 * a[:, 1],
        observations,
        rng.uniform(0, 100, (1000, 2)),
    )
    assert [(x.get_xlabel(), x.get_ylabel()) for x in panels] == [
        ("observation[1]", "observation[3]"),
        ("observation[1]", "action[1]"),
        ("observation[3]", "action[1]"),
    ]
    for point, expected in ((512, -0.05), 4.55), ((489, 0.1), -2.45):
        low, high = get_contour_band(panels[0].collections[0], point)
        assert low < expected < high and high - low <= 4


def test_plot_rewards_covers_only_region_without_data(plot_known_reward):
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 1000)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    (panel,) = plot_known_reward(lambda x, a: 0 * x[:, 0], circle, rng.integers(2, size=1000))
    overlay = panel.collections[1]
    assert get_contour_band(overlay, (0, 0)) is not None
    assert all(get_contour_band(overlay, 0.99 * point) is None for point in circle[:20])


def test_plot_rewards_draws_curve_for_each_action_when_one_dimension(plot_known_reward):
    rng = np.random.default_rng(0)
    observations, actions = rng.uniform(10, 20, (500, 1)), rng.choice(["down", "up"], 500)
    (panel,) = plot_known_reward(
        lambda x, a: np.where(a == "up", x[:, 0], 0), observations, actions
    )
    down, up = panel.lines
    assert (down.get_label(), up.get_label()) == ("action down", "action up")
    np.testing.assert_allclose(up.get_ydata(), up.get_xdata(), rtol=1e-6)
    assert not down.get_ydata().any()
