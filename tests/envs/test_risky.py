import numpy as np
import pytest
from scipy import stats

from distirl_jax.environments import make_env
from distirl_jax.envs.risky import RISK_SPECS, make_skewed_noise

pytest.importorskip("mujoco")
PITCH, SPEED = ("qpos", 2), ("qvel", 0)


@pytest.mark.parametrize(
    ("name", "coordinate", "safe", "unsafe", "penalty"),
    [
        ("RiskyHalfCheetah-v0", SPEED, 3, 5, 70),
        ("RiskyHalfCheetahEasy-v0", SPEED, 8, 12, 70),
        ("RiskyHopper-v0", PITCH, 0.08, -0.12, 50),
        ("RiskyWalker2d-v0", PITCH, -0.45, 0.55, 30),
    ],
)
def test_risky_env_penalizes_a_tenth_of_unsafe_steps(name, coordinate, safe, unsafe, penalty):
    risky, base = make_env(name), make_env(RISK_SPECS[name].base)
    assert risky.spec.max_episode_steps == 1000
    risky.reset(seed=0), base.reset(seed=0)

    def step_from(env, value):
        simulator = env.unwrapped
        state = {
            "qpos": simulator.init_qpos + np.eye(len(simulator.init_qpos))[1],
            "qvel": 0 * simulator.init_qvel,
        }
        state[coordinate[0]][coordinate[1]] = value
        simulator.set_state(**state)  # In mid-air, where one step changes little.
        _, reward, _, _, info = env.step(np.zeros(env.action_space.shape))
        return reward, info.get("unsafe")

    for value, probability in ((safe, 0.0), (unsafe, 0.1)):
        rewards, flags = np.transpose([step_from(risky, value) for _ in range(1000)])
        noise = np.round(rewards - step_from(base, value)[0], 3)
        assert set(noise) <= {0, -penalty} and set(flags) == {probability > 0}
        assert np.mean(noise < 0) == pytest.approx(probability, abs=0.03)


def test_make_skewed_noise_samples_centered_skew_normal():
    rng, sample_noise, standard = (
        np.random.default_rng(0),
        make_skewed_noise(20, 4),
        stats.skewnorm(4),
    )
    samples = np.array([sample_noise(rng) for _ in range(5000)])
    assert stats.kstest(samples / 20 * standard.std() + standard.mean(), standard.cdf).pvalue > 0.05


def test_graded_env_adds_zero_mean_noise_whose_std_is_a_tenth_of_squared_velocity():
    graded, base = make_env("GradedHalfCheetah-v0"), make_env("HalfCheetah-v5")
    graded.reset(seed=0), base.reset(seed=0)
    scores = []
    for action in np.random.default_rng(0).uniform(-1, 1, (500, 6)):
        _, reward, _, _, info = base.step(action)
        scores.append((graded.step(action)[1] - reward) / (0.1 * info["x_velocity"] ** 2))
    assert stats.kstest(scores, "norm").pvalue > 0.05
