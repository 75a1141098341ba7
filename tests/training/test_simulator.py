import gymnasium as gym
import jax
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.algorithms.base import load_algorithm
from distirl_jax.pytrees import to_arrays
from distirl_jax.training.problems import build_problems
from distirl_jax.training.runs import init_states

SMALL = {"policy_layers": (16,), "critic_layers": (16,), "reward_layers": (8,), "batch_size": 16}


class DriftEnv(gym.Env):
    """Adds the action to a random position, in one reused array, for seven steps."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.position = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:], self.step_count = self.np_random.uniform(-1, 1), 0
        return self.position, {}

    def step(self, action):
        self.position += action
        self.step_count += 1
        return self.position, "not a number", False, self.step_count == 7, {}


class UnseededDriftEnv(DriftEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def make_drift_demos():
    positions = np.float32(np.linspace(-1, 1, 10)[:, None] * 0.5 ** np.arange(7)).reshape(-1, 1)
    return distirl.Demonstrations.from_arrays(positions, -positions / 2, episode_length=7)


def collect_chunks(env, chunk_starts, states=None, **settings):
    config = distirl.Config(**SMALL | {"steps": 300, "env_steps": 309} | settings)
    (problem,) = build_problems(make_drift_demos(), [config], seed_count=2, env=env)
    if states is None:
        states = init_states(load_algorithm(problem), problem, None, [0, 1])
    with problem.simulator.open_collector(problem, [0, 1]) as collector:
        for step in chunk_starts:
            states, _ = collector(states.replace(step=np.full(2, step)))
    return jax.device_get(states)


def test_collector_stores_consecutive_histories_and_no_rewards():
    stored = collect_chunks(DriftEnv, [0, 100, 200], history=2).replay.transitions
    assert stored.rewards is None
    assert stored.group_sizes.tolist() == [[300], [300]]
    continues = stored.continues.reshape(2, 30, 10)
    assert (continues == (np.arange(1, 31) % 7 > 0)[:, None]).all()
    np.testing.assert_array_equal(stored.next_observations[..., 0], stored.observations[..., 1])
    chains = (stored.next_observations[:, :-10] == stored.observations[:, 10:]).all(axis=-1)
    np.testing.assert_array_equal(chains, stored.continues[:, :-10])
    assert len(np.unique(stored.observations[:, :10, 0])) == 20  # Every environment has its seed.


def test_collector_continues_exactly_when_recreated_within_an_episode():
    expected = collect_chunks(DriftEnv, [0, 100, 200]).replay
    resumed = collect_chunks(DriftEnv, [50, 100, 200], collect_chunks(DriftEnv, [0])).replay
    np.testing.assert_equal(to_arrays(resumed), to_arrays(expected))


def test_collector_ends_episodes_on_resume_when_seed_does_not_determine_environment():
    states = collect_chunks(UnseededDriftEnv, [100], collect_chunks(UnseededDriftEnv, [0]))
    continues = states.replay.transitions.continues.reshape(2, 30, 10)
    assert np.flatnonzero(~continues[:, :20].any(axis=(0, 2))).tolist() == [6, 9, 16]


@pytest.mark.slow
def test_fit_resumes_exactly_when_interrupted_in_a_simulator(tmp_path):
    def interrupt(progress):
        if progress.step == 200:
            raise KeyboardInterrupt

    demos, config = make_drift_demos(), distirl.Config(steps=300, **SMALL)
    options = {"env": DriftEnv, "env_steps": 309, "seeds": 2, "checkpoint_every": 150}
    expected = distirl.fit(demos, config, **options)
    with pytest.raises(KeyboardInterrupt):
        distirl.fit(demos, config, out=tmp_path, on_progress=interrupt, **options)
    distirl.fit(demos, config, out=tmp_path, resume=True, **options)

    model = distirl.load(tmp_path)
    assert (model.run_info["resumed_from_step"], model.run_info["env_steps"]) == (150, 300)
    np.testing.assert_equal(to_arrays(model.agents), to_arrays(expected.agents))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"env": DriftEnv}, "env requires env_steps"),
        ({}, {"env_steps": 100}, "requires env"),
        ({}, {"env": DriftEnv, "env_steps": 9}, "less than one step"),
        ({}, {"env": DriftEnv(), "env_steps": 100}, "several copies"),
        ({}, {"env": [DriftEnv] * 2, "env_steps": 100}, "2 entries, but seeds=1"),
        ({}, {"env": "Pendulum-v1", "env_steps": 100}, "state space of Pendulum-v1"),
        ({}, {"env": DriftEnv, "env_steps": 100, "seeds": 2, "devices": 2}, "one device"),
        ({"off_policy": True}, {}, "requires env or extra_data"),
        ({"held_out": 0.2}, {"env": DriftEnv, "env_steps": 100}, "second run"),
        ({"algorithm": "bc"}, {"env": DriftEnv, "env_steps": 100}, "does not use env"),
        ({"algorithm": "sac"}, {"env": DriftEnv, "env_steps": 100}, "use train_demonstrator"),
    ],
)
def test_fit_raises_error_when_simulator_arguments_are_invalid(settings, options, message):
    with pytest.raises(distirl.DistIRLError, match=message):
        distirl.fit(make_drift_demos(), distirl.Config(**settings), **options)
