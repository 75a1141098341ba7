"""Does the reward from Pendulum demonstrations resemble the true one, and can it be optimized?"""

import functools
from typing import Any

import numpy as np
import pandas as pd

import distirl_jax as distirl
from distirl_jax.envs import pendulum
from distirl_jax.inference import reward_shaping
from experiments import tables

_ACTION_NOISE, _PAIR_COUNT = 0.3, 5000
_REWARD_KINDS = "risk_adjusted", "mean"


def compute_shaped_rewards(
    model: distirl.Model, kind: str, observations: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Returns what `LearnedReward(kind=kind)` gives for each pair, shape [rows]."""
    states, _ = model.encoders.observations.encode(observations)
    row_count = len(states)
    rewards = reward_shaping.compute_shaped_rewards(
        reward_shaping.RewardShaper.create(model),
        states,
        model.encoders.actions.encode(actions)[0],
        states,
        np.zeros(row_count, bool),
        np.zeros(row_count, np.int32),
        np.zeros((row_count, 1), np.float32),
    )
    return np.asarray(rewards[kind])


def measure_reward(seed: int, episode_count: int = 50, **settings: Any) -> tables.Row:
    """Fits demonstrations of the optimal policy with action noise, and tests the learned reward.

    Args:
      seed: Seeds the demonstrations, the fit and the uniform state-action pairs.
      episode_count: The number of demonstrations.
      **settings: Fields of `Config`.

    Returns:
      The optimal return and the model's. For two kinds of shaped reward, the correlation with the
      true reward on uniform pairs, and the true return of value iteration on it.
    """
    expert = pendulum.plan_policy(pendulum.compute_true_rewards)
    demos = pendulum.record_episodes(expert, episode_count, seed, _ACTION_NOISE)
    model = distirl.fit(demos, distirl.Config(held_out=0, **settings), seed=seed)

    bounds = np.array([np.pi, pendulum.MAX_SPEED, pendulum.MAX_TORQUE])
    angles, speeds, torques = (
        np.random.default_rng(seed).uniform(-bounds, bounds, (_PAIR_COUNT, 3)).T
    )
    pairs = pendulum.build_observations(angles, speeds), torques[:, None]
    row = {
        "optimal_return": pendulum.compute_mean_return(expert),
        "policy_return": pendulum.compute_mean_return(model.act),
    }
    for kind in _REWARD_KINDS:
        compute_rewards = functools.partial(compute_shaped_rewards, model, kind)
        correlations = np.corrcoef(compute_rewards(*pairs), pendulum.compute_true_rewards(*pairs))
        row[f"{kind}_correlation"] = correlations[0, 1]
        row[f"{kind}_return"] = pendulum.compute_mean_return(pendulum.plan_policy(compute_rewards))
    return row


def format_table(results: pd.DataFrame) -> str:
    """Formats a row for each kind of shaped reward, with the range over seeds."""

    def format_range(column: str, format_spec: str) -> str:
        return f"{results[column].min():{format_spec}} to {results[column].max():{format_spec}}"

    return tables.format_markdown_table(
        [
            {
                f"`kind` ({len(results)} seeds)": f"`{kind}`",
                "Correlation with the true reward": format_range(f"{kind}_correlation", ".2f"),
                "Return of value iteration": format_range(f"{kind}_return", ".1f"),
                "The same on the true reward": f"{results['optimal_return'].mean():.1f}",
            }
            for kind in _REWARD_KINDS
        ]
    )


if __name__ == "__main__":
    tables.run_variant_script("pendulum", measure_reward, {"default": {}}, default_draw_count=3)
