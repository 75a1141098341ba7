"""The wrappers' bookkeeping, against rewards computed from each whole episode."""

import dataclasses
import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import distirl_jax as distirl
from distirl_jax.inference import reward_shaping
from tests.problems import build_untrained_model, make_config


class RandomWalkEnv(gym.Env):
    """Episodes of random length, which terminate at either end or are truncated."""

    def __init__(self, has_vectors):
        self.has_vectors, self.episodes = has_vectors, []
        self.observation_space, self.action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
        if has_vectors:
            boxes = {"x": gym.spaces.Box(0, 4, (1,)), "y": gym.spaces.Box(-9, 9, (2,))}
            self.observation_space = gym.spaces.Dict(boxes)
            self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(1, 4))
        self.episodes.append([self.get_observation()])
        return self.episodes[-1][-1], {}

    def step(self, action):
        self.position += 1 if np.sum(action) > self.np_random.uniform(-0.5, 1.2) else -1
        observations = self.episodes[-1]
        observations.append(self.get_observation())
        terminated = self.position in (0, 4)
        self.last_step = list(observations), action, terminated
        return observations[-1], 7.0, terminated, len(observations) == 5, {}

    def get_observation(self):
        if not self.has_vectors:
            return self.position
        noise = self.np_random.standard_normal(2, np.float32)
        return {"x": np.float32([self.position]), "y": noise}


@functools.cache
def build_model(has_vectors):
    env, steps = RandomWalkEnv(has_vectors), []
    env.reset(seed=0)
    env.action_space.seed(0)
    while len(env.episodes) < 40:
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        observations, action, _ = env.last_step
        steps.append((observations[-2], action, observations[-1], terminated, truncated))
        if terminated or truncated:
            env.reset()
    names = "observations", "actions", "next_observations", "terminals", "timeouts"
    columns = {
        name: {key: [row[key] for row in rows] for key in "xy"} if type(rows[0]) is dict else rows
        for name, rows in zip(names, zip(*steps, strict=True), strict=True)
    }
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    demos = distirl.Demonstrations.from_arrays(**columns, **spaces)
    # A state reward on labels is the case that reads the terminal state.
    settings = {"history": 3} if has_vectors else {"history": 2, "reward_inputs": "state"}
    model = build_untrained_model(demos, make_config(**settings))
    # Lookup tables start at zero, where every state would have the same reward.
    rng = np.random.default_rng(0)
    perturbed = {
        name: jax.tree.map(
            lambda x: x + rng.normal(0, 0.03, x.shape).astype(x.dtype),
            jax.device_get(getattr(model.agents, name)),
        )
        for name in ("critic", "reward")
    }
    return dataclasses.replace(model, agents=model.agents.replace(**perturbed))


@functools.cache
def get_shaper(model):
    return reward_shaping.RewardShaper.create(model)


def compute_expected_reward(model, env):
    """Returns the reward of the last step of `env`, from its whole episode and in JAX."""
    observations, action, terminated = env.last_step
    state, next_state = (
        model.encoders.observations.encode(model.build_state(x))[0]
        for x in (observations[:-1], observations)
    )
    row = state, model.encoders.actions.encode(action)[0], next_state, np.array([terminated])
    groups, normal_scores = np.zeros(1, int), np.zeros((1, 1), np.float32)
    rewards = reward_shaping.compute_shaped_rewards(get_shaper(model), *row, groups, normal_scores)
    return pytest.approx(rewards["risk_adjusted"].item(), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("has_vectors", [False, True])
def test_learned_reward_matches_whole_episodes(has_vectors):
    model, env = build_model(has_vectors), RandomWalkEnv(has_vectors)
    wrapped = distirl.LearnedReward(env, model)
    wrapped.reset(seed=1)
    wrapped.action_space.seed(1)
    for _ in range(40):
        _, reward, terminated, truncated, _ = wrapped.step(wrapped.action_space.sample())
        assert reward == compute_expected_reward(model, env)
        if terminated or truncated:
            wrapped.reset()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("has_vectors", [False, True])
def test_vector_learned_reward_matches_whole_episodes(has_vectors, mode):
    model = build_model(has_vectors)
    envs = SyncVectorEnv([lambda: RandomWalkEnv(has_vectors)] * 3, copy=False, autoreset_mode=mode)
    wrapped = distirl.LearnedReward(envs, model)
    with pytest.raises(gym.error.ResetNeeded):
        wrapped.step(wrapped.action_space.sample())
    wrapped.reset(seed=1)
    wrapped.action_space.seed(1)
    resets_next, end_counts = np.zeros(3, bool), np.zeros(2)
    for _ in range(40):
        actions = wrapped.action_space.sample()
        actions[resets_next] = np.nan if has_vectors else 99  # The environment ignores these.
        _, rewards, terminations, truncations, info = wrapped.step(actions)
        expected = [compute_expected_reward(model, env) for env in envs.envs]
        assert rewards.tolist() == [
            0 if x else y for x, y in zip(resets_next, expected, strict=True)
        ]
        np.testing.assert_array_equal(info["env_reward"], np.where(resets_next, 0, 7))
        has_ended = terminations | truncations
        end_counts += terminations.sum(), (truncations & ~terminations).sum()
        if mode == AutoresetMode.NEXT_STEP:
            resets_next = has_ended
        elif mode == AutoresetMode.DISABLED and has_ended.any():
            wrapped.reset(options={"reset_mask": has_ended})
    assert end_counts.all()


def test_vector_learned_reward_samples_independently_and_follows_seed():
    def sample_noise(seed):
        rewards = []
        for kind in ("sample", "mean"):
            envs = SyncVectorEnv([lambda: RandomWalkEnv(True)] * 200)
            wrapped = distirl.LearnedReward(envs, build_model(True), kind=kind)
            wrapped.reset(seed=seed)
            rewards.append(wrapped.step(np.zeros((200, 1), np.float32))[1])
        return rewards[0] - rewards[1]

    noise = sample_noise(0)
    np.testing.assert_array_equal(noise, sample_noise(0))
    assert abs(np.corrcoef(noise, sample_noise(list(range(1, 201))))[0, 1]) < 0.25
    assert noise.std() == pytest.approx(1, rel=0.2)  # An untrained reward has the prior's scale.
