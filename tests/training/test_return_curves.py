"""`eval_env`: return curves that are logged and change nothing else."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from tests import problems
from tests.test_history import EXACT, RecallEnv, sample_recall


class ControlEnv(gym.Env):
    """Rewards the actions of `problems.compute_control`, for three steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(np.array([0, -0.1]), np.array([100, 0.1]), dtype=np.float64)

    def __init__(self, noise_scale=1.0):
        self.noise_scale = noise_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.observation = self.np_random.normal(size=2) * [10, 0.01] * self.noise_scale + [1e6, 0]
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        reward = -np.abs(action - problems.compute_control(self.observation)).sum()
        return self.observation, reward, False, self.step_count == 3, {}


def fit_control(**arguments):
    config = problems.make_config(steps=130)
    return distirl.fit(problems.make_control_demos(), config, seeds=3, **arguments)


def read_returns(directory):
    metrics = pd.read_csv(directory / "metrics.csv")
    return metrics.pivot(index="step", columns="seed", values="eval_return").dropna()


def test_fit_logs_returns_across_a_resume_without_changing_training(tmp_path):
    options = {"eval_env": ControlEnv, "eval_every": 40, "eval_episodes": 2}
    model = fit_control(out=tmp_path / "whole", **options)
    problems.assert_close(model, fit_control(), tolerance=0)
    returns = read_returns(tmp_path / "whole")
    assert returns.index.tolist() == [40, 80, 120, 130]
    assert (returns.loc[130] > returns.loc[40]).all()
    expected = distirl.evaluate(model, ControlEnv, episodes=2).returns.mean(axis=1)
    np.testing.assert_allclose(returns.loc[130], expected)
    assert model.run_info["final_metrics"]["2"]["eval_return"] == pytest.approx(expected[2])

    options |= {"out": tmp_path / "resumed", "checkpoint_every": 50}
    with pytest.raises(SystemExit):
        fit_control(**options, on_progress=problems.make_crash_callback(80))
    assert fit_control(**options, resume=True).run_info["resumed_from_step"] == 50
    pd.testing.assert_frame_equal(read_returns(tmp_path / "resumed"), returns, check_exact=True)


def test_fit_continues_when_policy_cannot_act_in_eval_env():
    with pytest.warns(UserWarning, match="eval_return is NaN.*NaN or infinity"):
        model = fit_control(eval_env=functools.partial(ControlEnv, np.inf), eval_episodes=1)
    assert model.run_info["seeds"] == [0, 1, 2]
    assert "eval_return" not in model.run_info["final_metrics"]["0"]


def test_sweep_logs_return_of_each_exact_fit():
    config = distirl.Config(**EXACT)
    result = distirl.sweep(sample_recall(0), config, {"history": [1, 2]}, eval_env=RecallEnv)
    without_history, with_history = result.table["final_eval_return"]
    assert without_history < 15
    assert with_history == RecallEnv.EPISODE_LENGTH


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eval_env": "CartPole-v1"}, "observation space"),
        ({"eval_env": ControlEnv()}, "not ControlEnv"),
        ({"eval_env": ControlEnv, "eval_every": 0}, "eval_every=0"),
    ],
)
def test_fit_raises_before_writing_when_evaluation_is_invalid(arguments, message, tmp_path):
    with pytest.raises(distirl.DistIRLError, match=message):
        fit_control(out=tmp_path / "run", **arguments)
    assert not list(tmp_path.iterdir())
