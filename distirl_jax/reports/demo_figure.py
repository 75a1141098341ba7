"""The figure that `distirl demo` writes: the rewards learned on the gridworld and on Pendulum."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distirl_jax.envs import gridworld, pendulum
from distirl_jax.inference.model import Model
from distirl_jax.reports.drawing import add_colorbar, create_figure, get_color_options, set_labels

_FIGURE_SIZE = 10.7, 3.7
# In inches: the side of each square panel, their bottom edge, and each one's left edge.
_PANEL_SIZE, _PANEL_BOTTOM, _PANEL_LEFTS = 2.0, 0.88, (0.1, 2.8, 5.95, 8.05)
_ANGLE_COUNT, _SPEED_COUNT, _TORQUE_COUNT = 61, 41, 9
_GRID_LABELS = {
    gridworld.START: "start",
    gridworld.RISKY_GOAL: "risky\ngoal",
    gridworld.SAFE_GOAL: "safe\ngoal",
}


def plot_demo(
    gridworld_model: Model,
    pendulum_model: Model,
    demonstrator_return: float,
    policy_return: float,
    planner_return: float,
) -> Figure:
    """Plots both tasks' learned rewards side by side.

    Args:
      gridworld_model: A fit to the groups of `gridworld.CVAR_LEVELS`, with a reward of the state.
      pendulum_model: A fit to Pendulum.
      demonstrator_return, policy_return, planner_return: Pendulum's mean true returns for the
        demonstrator, the learned policy, and value iteration on the learned reward.

    Returns:
      A figure with four panels.
    """
    figure = create_figure(_FIGURE_SIZE)
    boxes = [(left, _PANEL_BOTTOM, _PANEL_SIZE, _PANEL_SIZE) for left in _PANEL_LEFTS]
    panels = [figure.add_axes(tuple(box / np.tile(_FIGURE_SIZE, 2))) for box in boxes]
    for panel in panels:
        panel.spines[:].set_visible(False)
        panel.tick_params(labelsize=8)
    reward = gridworld_model.reward(np.arange(gridworld.SIZE**2), "stay")
    _draw_grid(panels[0], reward.mean, "mean", "Learned mean reward")
    _draw_grid(panels[1], reward.std, "std", "Learned standard deviation")
    std_difference = reward.std[gridworld.RISKY_GOAL] - reward.std[gridworld.SAFE_GOAL]
    _add_texts(
        panels[0],
        "Gridworld with a risky goal",
        "From the transitions, and the choices of groups that differ in risk aversion",
        "The goals' true means are equal, and their true standard deviations\n"
        f"differ by 1. The learned ones differ by {std_difference:.1f}.",
    )
    _draw_pendulum(panels[2], panels[3], pendulum_model)
    _add_texts(
        panels[2],
        "Pendulum",
        "From demonstrations alone. Maps show the maximum over torques",
        f"Mean return: demonstrator {demonstrator_return:.0f}, "
        f"learned policy {policy_return:.0f},\n"
        f"planning on the learned reward {planner_return:.0f}.".replace("-", "−"),
    )
    return figure


def _draw_grid(panel: Axes, values: np.ndarray, statistic: str, title: str) -> None:
    image = panel.imshow(values.reshape(gridworld.SIZE, -1), **get_color_options(statistic))
    add_colorbar(panel, image)
    panel.set(xticks=[], yticks=[])
    set_labels(panel, title)
    for state, label in _GRID_LABELS.items():
        row, column = divmod(state, gridworld.SIZE)
        color = "black" if values[state] > values.min() + 0.6 * np.ptp(values) else "white"
        panel.text(column, row, label, color=color, size=8.5, ha="center", va="center")


def _draw_pendulum(true_panel: Axes, learned_panel: Axes, model: Model) -> None:
    """Draws the reward of the best torque in each state, scaled to [0, 1]."""
    angles = np.linspace(-np.pi, np.pi, _ANGLE_COUNT)
    speeds = np.linspace(-pendulum.MAX_SPEED, pendulum.MAX_SPEED, _SPEED_COUNT)
    torques = np.linspace(-pendulum.MAX_TORQUE, pendulum.MAX_TORQUE, _TORQUE_COUNT)
    grid = np.meshgrid(angles, speeds, torques)
    pairs = pendulum.build_observations(grid[0].ravel(), grid[1].ravel()), grid[2].reshape(-1, 1)
    for panel, rewards, title in (
        (true_panel, pendulum.compute_true_rewards(*pairs), "True reward"),
        (learned_panel, model.reward(*pairs).mean, "Learned mean reward"),
    ):
        values = rewards.reshape(grid[0].shape).max(axis=-1)
        values = (values - values.min()) / np.ptp(values)
        contours = panel.contourf(np.degrees(angles), speeds, values, np.linspace(0, 1, 21))
        panel.set_xticks([-120, 0, 120], ["−120°", "upright", "120°"])
        set_labels(panel, title, "Angle")
    true_panel.set_ylabel("Angular velocity (rad/s)", fontsize=9)
    true_panel.set_yticks([-8, -4, 0, 4, 8])
    learned_panel.set_yticks([])
    add_colorbar(learned_panel, contours).set_ticks([0, 1], labels=["min", "max"])


def _add_texts(panel: Axes, heading: str, subheading: str, note: str) -> None:
    """Writes a task's texts above and below its first `panel`."""
    panel.text(0, 1.3, heading, size=12, weight="bold", transform=panel.transAxes)
    panel.text(0, 1.19, subheading, size=9, color="#444444", transform=panel.transAxes)
    panel.text(0, -0.24, note, size=9, color="#444444", va="top", transform=panel.transAxes)
