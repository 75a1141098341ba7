import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.agents import SoftValue
from distirl_jax.algorithms.base import load_algorithm
from distirl_jax.algorithms.state import Noise
from distirl_jax.training.problems import build_problems


@pytest.mark.parametrize("backup", ["nested", "return"])
def test_compute_targets_discounts_each_step_of_a_multistep_transition(backup):
    steps = np.linspace(-1, 1, 60, dtype=np.float32)[:, None]
    demos = distirl.Demonstrations.from_arrays(
        steps, steps**2, terminals=np.arange(1, 61) % 6 == 0, episode_length=6
    )
    config = distirl.Config(
        off_policy=True,
        backup=backup,
        discount=0.5,
        entropy_scale=0,
        reward_family="deterministic",
        termination="failure",
        batch_size=32,
        **dict.fromkeys(["policy_layers", "critic_layers", "reward_layers"], (4,)),
    )
    (problem,) = build_problems(demos, [config], extra_data=demos)
    algorithm, key = load_algorithm(problem), jax.random.key(0)
    data = algorithm.prepare_data(problem)

    @jax.jit
    def compute_targets():
        state = algorithm.init(key, problem, data)
        agent = state.agent.replace(value_offsets=SoftValue(jnp.full(1, 3.0), jnp.zeros(1)))
        state = state.replace(agent=agent, target_critic=jax.tree.map(jnp.zeros_like, agent.critic))
        batch, noise = data.sample(key).extra, Noise.draw(key, agent.structure, 32)
        rewards = jax.vmap(agent.select_rewards)(*batch.multistep[:2]).quantile(jnp.array([0.5]))
        targets = agent.structure.objective.backup.compute_targets(state, batch, noise)
        return batch, rewards[..., 0], targets.values[:, 0]

    batch, rewards, targets = jax.device_get(compute_targets())
    lengths = batch.multistep.lengths
    assert set(lengths) == {1, 2, 3, 4}
    # A critic's output of 0 stands for the value 3 / (1 − γ) = 6, and the absorbing state has 0.
    returns = [
        sum(row[i] / 2**i for i in range(length)) + (0 if is_terminal else 6 / 2**length)
        for row, length, is_terminal in zip(rewards, lengths, batch.terminals, strict=True)
    ]
    np.testing.assert_allclose(targets - 3, np.subtract(returns, 6), atol=1e-5)


class CorridorEnv(gym.Env):
    """Action 0 moves left and 1 right, among states 0 to 5. Episodes start anywhere."""

    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = int(self.np_random.integers(6)), 0
        return self.state, {}

    def step(self, action):
        self.state, self.step_count = (
            np.clip(self.state + 2 * action - 1, 0, 5),
            self.step_count + 1,
        )
        return self.state, "not a number", False, self.step_count == 10, {}


@pytest.mark.slow
def test_fit_returns_to_demonstrated_states_from_states_that_only_simulator_shows(optimized):
    # The demonstration alternates between states 2 and 3, and shows no other.
    demos = distirl.Demonstrations.from_arrays([2, 3] * 20, [1, 0] * 20, episode_length=40)
    config = distirl.Config(steps=3000, discount=0.9, batch_size=64, quantiles=8, risk="neutral")
    model = distirl.fit(demos, config, env=CorridorEnv, env_steps=3000)
    assert model.act(np.arange(6)).tolist() == [1, 1, 1, 0, 0, 0]
