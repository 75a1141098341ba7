"""The shaped reward of the wrapper and the exported files, and what a learner does with it."""

import dataclasses
import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.agents import SoftValue
from distirl_jax.data.encodings import LabelEncoder
from distirl_jax.data.reward_scaler import RewardScaler
from distirl_jax.inference import reward_shaping
from experiments import exported_reward
from experiments.mazes import Maze, collect_transitions, sample_demonstrations
from tests import problems

STORED = Path(__file__).parents[1] / "stored"


@functools.cache
def fit_maze(reward_inputs):
    """Fits the task with a goal and a cliff. Many quantiles resolve its transitions."""
    settings = {"reward_inputs": reward_inputs, "quantiles": 2000, "held_out": 0, "bootstrap": 0}
    config = distirl.Config(algorithm="exact", **settings)
    return distirl.fit(sample_demonstrations(Maze("both"), 100, seed=1), config)


def compute_rewards(model, states, actions, next_states, terminated):
    row_count = len(states)
    groups, normal_scores = np.zeros(row_count, int), np.zeros((row_count, 1), np.float32)
    columns = states, actions, next_states, np.broadcast_to(terminated, row_count), groups
    rewards = reward_shaping.compute_shaped_rewards(
        reward_shaping.RewardShaper.create(model), *columns, normal_scores
    )
    return np.asarray(rewards["risk_adjusted"])


@pytest.mark.parametrize("reward_inputs", ["state_action", "state"])
def test_value_iteration_on_shaped_reward_recovers_exact_advantages(reward_inputs):
    model = fit_maze(reward_inputs)
    edges = model.dynamics.transitions
    states, actions = np.divmod(edges.pairs, edges.num_actions)
    next_states = np.where(edges.successors == edges.num_states, states, edges.successors)
    terminated = (edges.successors == edges.num_states) | Maze("both").is_terminal[next_states]
    rewards, values = (
        compute_rewards(model, states, actions, next_states, terminated),
        np.zeros(edges.shape),
    )
    for _ in range(1500):
        targets = rewards + 0.99 * ~terminated * values.max(axis=1)[next_states]
        values = np.bincount(edges.pairs, edges.probabilities * targets).reshape(edges.shape)
    logits = model.action_log_prob(*np.indices(edges.shape).reshape(2, -1)).reshape(edges.shape)
    expected, actual = (x - x.max(axis=1, keepdims=True) for x in (logits, values))
    is_nonterminal = ~Maze("both").is_terminal
    np.testing.assert_allclose(actual[is_nonterminal], expected[is_nonterminal], atol=0.05)


def test_shaped_reward_gives_unseen_termination_no_advantage():
    env = Maze("both")
    wrapped = distirl.LearnedReward(env, fit_maze("state_action"))
    steps = exported_reward.collect_random_transitions(wrapped, seed=1, min_count=1500)
    moves = exported_reward.run_q_learning(steps, steps["rewards"], 0.99)
    assert exported_reward.evaluate_policy(env, moves.__getitem__, 50)["success"] > 0.8


@pytest.mark.slow
def test_learner_reaches_goal_on_shaped_reward_but_not_on_raw_reward():
    row = exported_reward.measure_policies(0, "goal", episode_count=20, steps=1500)
    assert row["exported_success"] == row["wrapper_success"] == 1
    assert row["exported_steps"] < row["demonstrator_steps"]
    assert row["raw_success"] < 0.5


@pytest.mark.slow
def test_mean_kind_does_not_reward_falling_off_cliff():
    row = exported_reward.measure_policies(0, "cliff", episode_count=20, steps=1500)
    assert row["mean_success"] > 0.8


def make_falling_demos(**fields):
    """Returns episodes that all terminate once the position reaches 1."""
    rng = np.random.default_rng(0)
    positions = np.tile(np.linspace(0, 1, 10), 30)[:, None] + rng.normal(0, 0.01, (300, 1))
    terminals = np.arange(300) % 10 == 9
    return distirl.Demonstrations.from_arrays(
        positions,
        rng.uniform(-1, 1, (300, 1)),
        terminals=terminals,
        timeouts=np.zeros(300),
        **fields,
    )


def compute_termination_advantage(model):
    """Returns what the last step gains by terminating, over repeating itself for ever."""
    states = np.repeat(model.encoders.observations.encode([1.0])[0], 2, axis=0)
    actions, terminated = np.zeros((2, 1), np.float32), np.array([False, True])
    continuing, terminating = compute_rewards(model, states, actions, states, terminated)
    return terminating - continuing / (1 - model.config.discount)


@pytest.mark.slow
@pytest.mark.parametrize("is_success", [False, True])
def test_success_marks_decide_whether_termination_is_rewarded(is_success):
    demos = make_falling_demos(successes=np.full(300, is_success))
    model = distirl.fit(demos, problems.make_config(steps=1500, reward_learning_rate=3e-3))
    assert (compute_termination_advantage(model) > 0) == is_success
    assert "termination=failure" not in model.summary()


@pytest.mark.slow
def test_unmarked_terminations_count_as_goal_with_warning():
    model = distirl.fit(
        make_falling_demos(), problems.make_config(steps=1500, reward_learning_rate=3e-3)
    )
    assert "termination=failure" in model.summary()
    with pytest.warns(UserWarning, match="termination=failure"):
        assert compute_termination_advantage(model) > 0


@pytest.mark.slow
def test_termination_setting_overrides_assumed_goal():
    config = problems.make_config(steps=1500, reward_learning_rate=3e-3, termination="failure")
    assert compute_termination_advantage(distirl.fit(make_falling_demos(), config)) < 0


def test_continuous_shaped_reward_matches_hand_computation():
    model = distirl.load(STORED / "v1_continuous").members[0]
    agents, groups = model.agents, np.ones((1, 2), np.float32)
    agents = agents.replace(
        value_offsets=SoftValue(3 * groups, groups),
        reward=agents.reward
        | {"terminal_value": np.float32([5]), "absorbing_reward": 0.2 * groups},
        hyperparameters=agents.hyperparameters.replace(discount=np.float32([0.5])),
    )
    encoders = dataclasses.replace(model.encoders, rewards=RewardScaler(scale=10.0))
    model = dataclasses.replace(model, agents=agents, encoders=encoders)
    states, actions = np.zeros((2, 2), np.float32), np.zeros((2, 1), np.float32)
    reward = model.reward(encoders.observations.mean, encoders.actions.centers)
    adjusted = reward.quantile(model.quantile_levels) @ agents.hyperparameters.risk_weights[0, 0]
    # In units of 10: the absorbing state earns 2 for each step, and termination is worth 0.5 × 5.
    rewards = compute_rewards(model, states, actions, states, np.array([False, True]))
    np.testing.assert_allclose(rewards, [adjusted - 20, adjusted - 20 + 25], atol=1e-3)


def test_shaped_reward_penalizes_impossible_action_by_reward_range():
    model = fit_maze("state_action")
    action_mask = np.array(model.agents.action_mask)
    action_mask[0, 20, 2] = False  # Off the cliff, which the policy hardly ever chose anyway.
    strict = dataclasses.replace(model, agents=model.agents.replace(action_mask=action_mask))
    step = np.array([20]), np.array([2]), np.array([21]), False
    assert compute_rewards(strict, *step) == pytest.approx(
        compute_rewards(model, *step) - np.ptp(model.config.reward_range), abs=0.1
    )


def test_sampled_reward_follows_seed_without_changing_environment():
    def collect_episodes(env, seed):
        return collect_transitions(env, lambda _: 1, episode_count=4, seed=seed)

    with pytest.warns(UserWarning, match="prior only"):
        sampled, mean = (
            distirl.LearnedReward(Maze("both"), fit_maze("state_action"), kind)
            for kind in ("sample", "mean")
        )
    first, again, other = (collect_episodes(sampled, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first["rewards"], again["rewards"])
    assert first["rewards"][0] != other["rewards"][0]
    np.testing.assert_array_equal(
        first["observations"], collect_episodes(Maze("both"), 0)["observations"]
    )
    noise = first["rewards"] - collect_episodes(mean, 0)["rewards"]
    assert noise.std() == pytest.approx(fit_maze("state_action").reward(20, 1).std, rel=0.25)
    assert abs(noise.mean()) < 0.25 * noise.std()


def test_wrapper_raises_on_incompatible_arguments():
    model = fit_maze("state_action")

    def replace_labels(role, label_count):
        encoders = dataclasses.replace(
            model.encoders, **{role: LabelEncoder(role, np.arange(label_count))}
        )
        return dataclasses.replace(model, encoders=encoders)

    for message, arguments in {
        "kind=.median": (Maze("both"), model, "median"),
        "unknown label 'shy'": (Maze("both"), model, "mean", "shy"),
        "observation space": (gym.make("CartPole-v1"), model),
        "has only 3": (Maze("both"), replace_labels("actions", 3)),
    }.items():
        with pytest.raises(distirl.DistIRLError, match=message):
            distirl.LearnedReward(*arguments)

    env = distirl.LearnedReward(Maze("both"), replace_labels("observations", 20))
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    with pytest.raises(distirl.DistIRLError, match=r"unknown label 20.*observation_space"):
        env.reset()


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_continuous_learner_does_not_stall_before_goal():
    row = exported_reward.measure_policies(
        0, episode_count=20, **exported_reward.VARIANTS["goal_continuous"]
    )
    assert row["exported_success"] == 1
    assert row["exported_steps"] < row["demonstrator_steps"]
