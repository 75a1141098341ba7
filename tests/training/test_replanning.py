import dataclasses
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main

RISKS = ["neutral", "cvar:0.1"]
SMALL = {"policy_layers": (8,), "critic_layers": (16,), "batch_size": 32, "steps": 1000}


class ConstantEnv(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), "not a number", False, False, {}


@pytest.fixture(scope="module")
def logs():
    """The reward is N(a, (1.2 + a)²): the mean is best at a = 1, and the CVaR at 0.1 at a = −1."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, 2000).astype(np.float32)
    return distirl.Demonstrations.from_arrays(
        np.zeros((2000, 1), np.float32),
        actions[:, None],
        rewards=rng.normal(actions, 1.2 + actions),
        groups=np.repeat(["a", "b"], 1000),
        episode_length=100,
        action_space=ConstantEnv.action_space,
    )


@pytest.fixture(scope="module")
def model(logs):
    config = distirl.Config(
        use_rewards=True, discount=0.5, held_out=0, reward_layers=(16,), **SMALL
    )
    return distirl.fit(logs, config)


@pytest.mark.slow
def test_replan_avoids_noisy_action_only_when_risk_averse_in_simulator(model, tmp_path):
    neutral, averse = model.replan(
        RISKS, env=ConstantEnv, env_steps=2000, policy_learning_rate=0.01, **SMALL
    )
    assert neutral.act([0.0]).item() > 0.5 > -0.5 > averse.act([0.0]).item()
    assert (averse.run_info["env_steps"], averse.run_info["replanning_env_steps"]) == (0, 2000)
    frontier = averse.diagnostics["risk_frontier"]
    assert frontier["mean"][0] > frontier["mean"][1] > frontier["tail"][1] > frontier["tail"][0]

    averse.save(tmp_path)
    loaded = distirl.load(tmp_path)
    assert (loaded.config.risk, loaded.act([0.0])) == ("cvar:0.1", averse.act([0.0]))
    for moment in ("mean", "std"):
        expected, actual = (getattr(x.reward([0.0], [0.3]), moment) for x in (model, loaded))
        assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_replan_command_saves_model_for_each_risk_from_logs(model, logs, tmp_path, capsys):
    model.save(tmp_path / "run")
    path = tmp_path / "logs.npz"
    np.savez(path, observations=logs.observations, actions=logs.actions)
    flags = [f"--run={tmp_path}/run", f"--out={tmp_path}/new", f"--extra_data={path}"]
    main(
        [
            "replan",
            *flags,
            "--episode_length=100",
            "--risk=neutral,cvar:0.1",
            "--steps=1000",
            "--json",
        ]
    )
    result = json.loads(capsys.readouterr().out)
    neutral, averse = (distirl.load(result["models"][risk]).act([0.0]).item() for risk in RISKS)
    assert neutral > 0.1 > -0.1 > averse
    assert "The policy was replanned" in Path(result["reports"]["neutral"]).read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "requires env or extra_data"),
        ({"risk": ["neutral", "neutral"]}, "distinct"),
        ({"env": ConstantEnv, "transitions": "next_state"}, "algorithm=exact"),
        ({"env": ConstantEnv, "reward_layers": (4,)}, "cannot change reward_layers"),
        ({"env": "Pendulum-v1"}, "observation space"),
    ],
)
def test_replan_raises_error_when_arguments_are_invalid(continuous_model, arguments, message):
    with pytest.raises(distirl.DistIRLError, match=message):
        continuous_model.replan(**{"risk": "neutral"} | arguments)


def test_replan_requires_risk_when_model_has_custom_distortion(continuous_model):
    run_info = continuous_model.run_info | {"custom_components": ["distortion"]}
    with pytest.raises(distirl.DistIRLError, match="replanning requires risk"):
        dataclasses.replace(continuous_model, run_info=run_info).replan(env=ConstantEnv)
