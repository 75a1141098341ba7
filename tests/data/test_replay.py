import jax
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.data.dataset import Dataset
from distirl_jax.data.replay import ReplayBuffer, ReplayShape, Transitions
from distirl_jax.data.sampling import sample_multistep


def make_encoders(groups=None):
    columns = np.float32([[-1], [1]]), np.float32([[-0.5], [0.5]])
    demos = distirl.Demonstrations.from_arrays(*columns, episode_length=1, groups=groups)
    return demos, distirl.Encoders.fit(demos)


def make_buffer(encoders):
    """Environment 0 terminates at step 1 and times out at step 3. Environment 1 never ends."""
    steps = np.float32([10 + np.arange(6), 20 + np.arange(6)]).T.reshape(-1, 1)
    rewards = steps[:, 0]
    rows = Transitions(
        steps, -steps, steps + 0.5, rewards == 11, ~np.isin(rewards, [11, 13]), rewards
    )
    buffer = ReplayBuffer.create(ReplayShape(9, 2), encoders, has_rewards=True)
    for part in np.s_[:4], np.s_[4:]:
        buffer = buffer.append(jax.tree.map(lambda column, part=part: column[part], rows))
    return buffer


def test_sample_multistep_ends_windows_at_terminal_timeout_or_newest_step():
    data = make_buffer(make_encoders()[1]).transitions
    batch = jax.jit(sample_multistep, static_argnums=2)(data, jax.random.key(0), (1, 70, 3))

    steps = batch.multistep
    np.testing.assert_array_equal(steps.actions, -steps.observations)
    rows = np.column_stack([steps.rewards, steps.lengths, batch.next_observations, batch.terminals])
    assert np.unique(rows, axis=0).tolist() == [
        [10, 11, 11, 2, 11.5, True],
        [11, 11, 11, 1, 11.5, True],
        [12, 13, 13, 2, 13.5, False],
        [13, 13, 13, 1, 13.5, False],
        [14, 15, 15, 2, 15.5, False],
        [15, 15, 15, 1, 15.5, False],
        [20, 21, 22, 3, 22.5, False],
        [21, 22, 23, 3, 23.5, False],
        [22, 23, 24, 3, 24.5, False],
        [23, 24, 25, 3, 25.5, False],
        [24, 25, 25, 2, 25.5, False],
        [25, 25, 25, 1, 25.5, False],
    ]


def test_sample_gives_each_group_its_own_environments_and_demonstrations():
    demos, encoders = make_encoders(groups=["a", "b"])
    data = Dataset.create(demos, encoders, batch_size=16, window=2).replace(off_policy=True)
    buffer = make_buffer(encoders).transitions.replace(rewards=None)
    sample = jax.jit(lambda extra: data.replace(extra=extra).sample(jax.random.key(0)).extra)

    # The first digit of a state is its environment's index plus 1. Demonstrated states are ±1.
    batch = sample(buffer)
    assert np.floor(batch.observations[:, 0] / 10).tolist() == [1, 1, 1, -1] * 2 + [2, 2, 2, 0] * 2
    assert batch.multistep.is_demonstration.tolist() == [False, False, False, True] * 4
    empty = buffer.replace(group_sizes=0 * buffer.group_sizes)
    assert sample(empty).observations[:, 0].tolist() == [-1] * 8 + [1] * 8


@pytest.mark.parametrize(("episode_length", "expected"), [(2, 1e-3), (10, 1.0), (30, 1.0)])
def test_sample_refutes_goal_when_learner_terminates_sooner_than_demonstrator(
    episode_length, expected
):
    steps = np.linspace(-1, 1, 10, dtype=np.float32)[:, None]
    demos = distirl.Demonstrations.from_arrays(
        steps, steps, terminals=np.arange(10) == 9, episode_length=20
    )
    encoders = distirl.Encoders.fit(demos)
    replay = ReplayBuffer.create(ReplayShape(200, 1), encoders, has_rewards=False).transitions
    replay = replay.replace(terminals=np.arange(1, 201) % episode_length == 0)
    data = Dataset.create(demos, encoders, batch_size=100, window=2)
    data = data.replace(extra=replay, off_policy=True, tests_goal=True)
    batch = jax.jit(Dataset.sample)(data, jax.random.key(0))
    assert batch.goal_probabilities.max() == pytest.approx(expected)
