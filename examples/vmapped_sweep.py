"""Fits a grid of settings and several seeds as one vmapped program, and compares their returns.

The demonstrator is a noisy controller for CartPole. Run it with

    python examples/vmapped_sweep.py
"""

import gymnasium as gym
import numpy as np

import distirl_jax as distirl

ENV_ID = "CartPole-v1"
# Neither setting changes an array's shape, so all combinations share one compilation.
GRID = {"risk": ["neutral", "cvar:0.25"], "critic_learning_rate": [1e-4, 3e-3]}


def record_demonstrations(step_count: int = 2000) -> distirl.Demonstrations:
    """Records a controller that pushes the cart under the pole, and errs one time in ten."""
    env, rng, rows = gym.make(ENV_ID), np.random.default_rng(0), []
    observation, _ = env.reset(seed=0)
    for _ in range(step_count):
        pushes_right = observation @ [0.05, 0.2, 2.0, 0.5] > 0
        action = int(pushes_right != (rng.random() < 0.1))
        next_observation, _, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, next_observation, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    observations, actions, next_observations, terminals, timeouts = zip(*rows, strict=True)
    return distirl.Demonstrations.from_arrays(
        observations,
        actions,
        next_observations=next_observations,
        terminals=terminals,
        timeouts=timeouts,
    )


def main(steps: int = 500, seed_count: int = 2) -> None:
    # `eval_env` only logs returns. Training itself sees nothing but the demonstrations.
    result = distirl.sweep(
        record_demonstrations(),
        distirl.Config(steps=steps),
        over=GRID,
        seeds=seed_count,
        eval_env=ENV_ID,
    )
    print(result.table[[*GRID, "seed", "final_eval_return"]].to_string(index=False))

    model = result.model(risk="cvar:0.25", critic_learning_rate=3e-3)
    print("The action when the pole leans right:", model.act([0.0, 0.0, 0.05, 0.0]))


if __name__ == "__main__":
    main()
