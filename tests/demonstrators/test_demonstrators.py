import gymnasium as gym
import minari
import numpy as np
import pytest
from scipy import stats

import distirl_jax as distirl
from distirl_jax.algorithms.sac import compute_scheduled_risk_weights
from distirl_jax.cli.main import main
from distirl_jax.demonstrators.recording import PRETRAINED_DIRECTORY
from distirl_jax.envs.risky import RISK_SPECS


class NoisyRewardEnv(gym.Env):
    """One step, whose reward is the action times N(1, 3²): positive in mean, negative in CVaR."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), action[0] * self.np_random.normal(1, 3), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("risk", "low", "high"), [("neutral", 0.7, 1), ("cvar:0.2", 0, 0.4)])
def test_train_demonstrator_takes_high_variance_action_only_when_risk_neutral(
    risk, low, high, tmp_path
):
    settings = {"policy_layers": (16,), "critic_layers": (32,), "huber_threshold": 0.1}
    replay_path = tmp_path / "replay.npz"
    model = distirl.train_demonstrator(
        NoisyRewardEnv, risk=risk, steps=2000, ramp=0.1, replay=replay_path, **settings
    )
    assert low <= model.act([0.0]).item() <= high
    assert model.learned == ("policy",)
    replay = distirl.load_demonstrations(replay_path)
    assert replay.rewards is None
    assert replay.num_episodes == len(replay) == 8 * (500 + 20 * 40)
    assert replay.actions[:400].mean() == pytest.approx(0.5, abs=0.05)  # The uniform warm-up.


def test_train_demonstrator_keeps_existing_replay_file_when_there_is_no_run_to_resume(tmp_path):
    (replay_path := tmp_path / "replay.npz").touch()
    with pytest.raises(distirl.DistIRLError, match="already exists"):
        distirl.train_demonstrator(
            NoisyRewardEnv, replay=replay_path, out=tmp_path / "run", resume=True
        )


@pytest.mark.parametrize(
    ("progress", "ramp", "optimism", "expected"),
    [
        (0.0, 0.0, 0.0, 1.0),
        (0.1, 0.4, 0.0, 0.25 * 1.0 + 0.75 * 0.5),
        (0.0, 0.0, 1.0, 2 * stats.norm.cdf(-1.0)),
        (0.4, 0.0, 1.0, 2 * stats.norm.cdf(-0.5)),
        (0.9, 0.4, 1.0, 1.0),
    ],
)
def test_compute_scheduled_risk_weights_moves_to_final_weights(progress, ramp, optimism, expected):
    weights = compute_scheduled_risk_weights(np.array([1.0, 0.0]), progress, ramp, optimism)
    np.testing.assert_allclose(weights, [expected, 1 - expected], atol=1e-6)


@pytest.mark.slow
def test_collect_command_records_minari_dataset_of_new_demonstrator(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    main(["collect", "--env=Pendulum-v1", "--out=mine/swing-v0", "--steps=3", "--episodes=21"])
    assert "4,200 steps in 21 episode(s)" in capsys.readouterr().out
    dataset = minari.load_dataset("mine/swing-v0")
    assert list(minari.list_local_datasets()) == ["mine/swing-v0"]

    episode, env = dataset[20], dataset.recover_environment()
    assert episode.truncations.nonzero()[0].tolist() == [199]
    np.testing.assert_array_equal(env.reset(seed=20)[0], episode.observations[0])
    replayed = [env.step(action)[1] for action in episode.actions]
    np.testing.assert_allclose(replayed, episode.rewards)

    demonstrator_path = tmp_path / "mine/swing-v0/demonstrator"
    main(
        [
            "collect",
            "--env=Pendulum-v1",
            f"--out={tmp_path}/deterministic",
            f"--run={demonstrator_path}",
            "--nosample",
        ]
    )
    deterministic = distirl.load_demonstrations(tmp_path / "deterministic")
    np.testing.assert_allclose(
        distirl.load(demonstrator_path).act(deterministic.observations),
        deterministic.actions,
        atol=1e-2,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env=Pendulum-v1", "no demonstrator comes with Pendulum-v1"),
        ("--env=Pendulum-v1 --risk=neutral", "add --steps"),
        ("--env=Pendulum-v1 --steps=1 --run=x", "not both"),
    ],
)
def test_collect_command_writes_nothing_when_flags_are_invalid(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["collect", f"--out={tmp_path}/data", *flags.split()])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", sorted(RISK_SPECS.keys() - {"RiskyHalfCheetahEasy-v0"}))
def test_load_demonstrator_returns_policy_safer_than_risk_neutral_one(env):
    pytest.importorskip("mujoco")
    averse, neutral = (
        distirl.evaluate(distirl.load_demonstrator(name), env, episodes=4)
        for name in (env, RISK_SPECS[env].base)
    )
    assert averse.mean > 1500
    assert averse.unsafe_fractions[0] < neutral.unsafe_fractions[0] / 2


def test_pretrained_directory_is_under_three_megabytes():
    assert 0 < sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.rglob("*")) < 3e6
