"""Small problems with known answers, and helpers that tests share."""

import jax
import numpy as np
import optax
import pytest

import distirl_jax as distirl
from distirl_jax.pytrees import to_arrays
from distirl_jax.training.problems import build_problems

# The probabilities of ("left", "right") in each state of `make_choice_demos`.
CHOICE_PROBABILITIES = {"hall": (0.8, 0.2), "nest": (0.3, 0.7)}


def make_config(**settings):
    """Returns a config with small sizes, of which it sets those that the algorithm reads."""
    sizes = {"policy_layers": (32,), "critic_layers": (16,), "reward_layers": (16,)}
    sizes |= {"batch_size": 64, "quantiles": 8, "risk": "cvar:0.125", "steps": 5, "held_out": 0}
    used = distirl.Config(**settings).used_settings
    return distirl.Config(**{name: x for name, x in sizes.items() if name in used} | settings)


def compute_control(observations):
    """Maps observations on two very different scales to actions on two very different scales."""
    standardized = (observations - [1e6, 0]) / [10, 0.01]
    return np.tanh(standardized / 2) * [50, 0.1] + [50, 0]


def make_control_demos():
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(600, 2)) * [10, 0.01] + [1e6, 0]
    actions = compute_control(observations)
    return distirl.Demonstrations.from_arrays(observations, actions, episode_length=50)


def make_choice_demos():
    rng = np.random.default_rng(0)
    states = rng.choice(list(CHOICE_PROBABILITIES), 4000)
    goes_left = rng.random(4000) < [CHOICE_PROBABILITIES[state][0] for state in states]
    actions = np.where(goes_left, "left", "right")
    return distirl.Demonstrations.from_arrays(states, actions, episode_length=100)


def make_grouped_demos():
    """Returns data that reaches every loss term that is not a mean over rows."""
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(240, 3))
    return distirl.Demonstrations.from_arrays(
        observations,
        np.tanh(observations[:, :2] + rng.normal(size=(240, 2))),
        terminals=rng.random(240) < 0.15,
        rewards=np.where(rng.random(240) < 0.3, rng.normal(size=240), np.nan),
        groups=np.arange(240) // 80,
    )


def build_sgd(learning_rate, weight_decay):
    """Unlike Adam, it exposes a gradient of the wrong scale."""
    return optax.sgd(learning_rate)


def assert_close(actual, expected, tolerance=1e-5):
    """Asserts that two models have the same parameters, up to rounding."""
    expected_arrays = to_arrays(expected.agents)
    for name, array in to_arrays(actual.agents).items():
        np.testing.assert_allclose(array, expected_arrays[name], tolerance, tolerance, err_msg=name)


def assert_same_run(actual_directory, expected_directory):
    """Asserts that two run directories have identical weights, diagnostics and settings."""
    actual, expected = distirl.load(actual_directory), distirl.load(expected_directory)
    np.testing.assert_equal(to_arrays(actual.agents), to_arrays(expected.agents))
    assert (actual.config, actual.diagnostics) == (expected.config, expected.diagnostics)
    assert actual.run_info["final_metrics"] == expected.run_info["final_metrics"]


def require_devices(count):
    """Returns a skip mark that is evaluated late, so that importing a test does not start JAX."""
    return pytest.mark.skipif(f"__import__('jax').device_count() < {count}", reason="few devices")


def make_crash_callback(step):
    def on_progress(progress):
        if progress.step == step:
            raise SystemExit

    return on_progress


def init_state(demos, config, *, seed=0, family=None, **components):
    """Returns a fresh TrainState and its dataset, through the pure layer."""
    (problem,) = build_problems(demos, [config], family=family)
    structure, hyperparameters = problem.structure, problem.hyperparameters
    init = jax.jit(lambda key: distirl.init(key, structure, hyperparameters, **components))
    data = distirl.Dataset.create(demos, problem.encoders, config.batch_size, config.window)
    return init(jax.random.key(seed)), data


def build_untrained_model(demos, config, seed_count=2, networks=None):
    """Returns a model with random networks, which takes far less time to compile than a fit."""
    (problem,) = build_problems(demos, [config], networks=networks)
    init = jax.jit(
        jax.vmap(lambda key: distirl.init(key, problem.structure, problem.hyperparameters))
    )
    states = init(jax.random.split(jax.random.key(0), seed_count))
    return distirl.Model.from_states(states, problem.encoders, config)
