"""Learns a reward from demonstrations, and trains a new Q-learning agent on that reward alone.

The demonstrator crosses FrozenLake on a shortest path. Run it with

    python examples/train_on_learned_reward.py
"""

import gymnasium as gym
import numpy as np

import distirl_jax as distirl

ENV_ID, ENV_OPTIONS = "FrozenLake-v1", {"is_slippery": False}
# The cells that the demonstrator visits, and its moves: 1 is down and 2 is right.
PATH, MOVES = [0, 4, 8, 9, 13, 14, 15], [1, 1, 2, 1, 2, 2]


def fit_model(env: gym.Env, episode_count: int = 10) -> distirl.Model:
    """Fits the demonstrations. The spaces declare the states and actions that they never show."""
    demos = distirl.Demonstrations.from_arrays(
        observations=PATH[:-1] * episode_count,
        actions=MOVES * episode_count,
        next_observations=PATH[1:] * episode_count,
        terminals=[cell == PATH[-1] for cell in PATH[1:]] * episode_count,
        observation_space=env.observation_space,
        action_space=env.action_space,
    )
    return distirl.fit(demos, distirl.Config(algorithm="exact", held_out=0, bootstrap=0))


def run_q_learning(envs: gym.vector.VectorEnv, discount: float, steps: int) -> np.ndarray:
    """Returns action values of shape [states, actions], learned from uniformly random actions."""
    values = np.zeros((envs.single_observation_space.n, envs.single_action_space.n))
    states, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_states, rewards, terminated, truncated, _ = envs.step(actions)
        targets = rewards + discount * ~terminated * values[next_states].max(axis=1)
        values[states, actions] += 0.5 * (targets - values[states, actions])
        states, has_ended = next_states, terminated | truncated
        if has_ended.any():
            states, _ = envs.reset(options={"reset_mask": has_ended})
    return values


def main(steps: int = 1000, env_count: int = 32) -> None:
    env = gym.make(ENV_ID, **ENV_OPTIONS)
    model = fit_model(env)

    vector_options = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
    envs = gym.make_vec(ENV_ID, env_count, "sync", vector_options, **ENV_OPTIONS)
    values = run_q_learning(distirl.LearnedReward(envs, model), model.config.discount, steps)

    path, has_ended = [env.reset(seed=0)[0]], False
    while not has_ended:
        state, true_reward, terminated, truncated, _ = env.step(int(values[path[-1]].argmax()))
        path.append(state)
        has_ended = terminated or truncated
    print(f"The new agent visits the cells {path}, and its true final reward is {true_reward}.")


if __name__ == "__main__":
    main()
