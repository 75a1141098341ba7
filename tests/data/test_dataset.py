import jax
import numpy as np

from distirl_jax import Dataset, Demonstrations, Encoders, sample


def sample_batch(demos, batch_size):
    data = Dataset.create(demos, Encoders.fit(demos), batch_size, window=4)
    return jax.device_get(jax.jit(sample)(data, jax.random.key(0)))


def test_sample_marks_discontinuities_within_windows():
    rows = np.arange(12)
    next_observations = np.where(rows == 8, 0, rows + 1)  # A gap after row 8.
    demos = Demonstrations.from_arrays(
        rows, rows, next_observations=next_observations, terminals=rows == 2, timeouts=rows == 3
    )
    batch = sample_batch(demos, 400)
    np.testing.assert_array_equal(batch.continues.ravel(), ~np.isin(batch.actions, [2, 3, 8, 11]))
    steps = np.diff(batch.actions.reshape(batch.continues.shape))
    assert np.all(steps[batch.continues[..., :-1]] == 1)


def test_sample_draws_rows_uniformly():
    demos = Demonstrations.from_arrays(np.arange(10), np.arange(10), episode_length=5)
    np.testing.assert_allclose(np.bincount(sample_batch(demos, 100_000).actions), 10_000, rtol=0.04)


def test_sample_gives_each_group_its_own_windows():
    groups = np.repeat(["b", "a", "b"], 4)
    demos = Demonstrations.from_arrays(
        [0] * 12, 1 * (groups == "b"), episode_length=4, groups=groups
    )
    batch = sample_batch(demos, 64)
    assert batch.continues.shape == (2, 8, 4)
    assert batch.groups.tolist() == batch.actions.tolist() == [0] * 32 + [1] * 32
    assert batch.untried[[0, -1]].tolist() == [[False, True], [True, False]]


def test_sample_never_draws_padding():
    rows = np.arange(1.0, 13)[:, None]
    demos = Demonstrations.from_arrays(rows, rows, episode_length=3, groups=list("aaabbbbbbaaa"))
    data = Dataset.create(demos, Encoders.fit(demos), 400, window=4)
    batches = (jax.jit(sample)(x, jax.random.key(0)) for x in (data, data.pad_rows(20)))
    jax.tree.map(np.testing.assert_array_equal, *batches)


def test_sample_draws_distinct_groups_uniformly_when_they_outnumber_the_windows():
    groups = np.repeat(np.arange(10), np.arange(4, 14))
    demos = Demonstrations.from_arrays(
        groups[:, None] / 2, groups, timeouts=np.diff(groups, append=10) > 0, groups=groups
    )
    data = Dataset.create(demos, Encoders.fit(demos), 12, window=4)
    keys = jax.random.split(jax.random.key(0), 2000)
    batches = jax.device_get(jax.jit(jax.vmap(sample, (None, 0)))(data, keys))
    assert batches.continues.shape == (2000, 3, 1, 4)
    np.testing.assert_array_equal(batches.groups, batches.actions)
    assert np.all(np.diff(np.sort(batches.groups[:, ::4])) > 0)
    np.testing.assert_allclose(np.bincount(batches.groups.ravel()), 2400, rtol=0.12)

    batch, values = jax.tree.map(lambda column: column[0], batches), jax.numpy.arange(10.0)
    np.testing.assert_array_equal(batch.select_groups(values), batch.groups[::4])
    replaced = batch.replace_groups(values, -batch.select_groups(values))
    np.testing.assert_array_equal(replaced, np.where(np.isin(values, batch.groups), -1, 1) * values)
