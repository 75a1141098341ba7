"""Queries that were converted to graphs must agree with JAX."""

import concurrent.futures
import copy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.inference import queries
from distirl_jax.inference.graphs.lowering import UnsupportedOperationError
from distirl_jax.inference.graphs.numpy_backend import HostQuery, NumPyQuery

STORED = Path(__file__).parents[1] / "stored"


@jax.jit
def apply_many_primitives(weights, vectors, indices):
    """Uses every rule of `lowering`, as a user's network or reward family might."""
    cube = vectors.reshape(-1, 2, 3)
    normalized = jax.nn.standardize(vectors)
    hidden = jnp.einsum("sio,rsi->rso", weights, cube)
    results = [
        jax.nn.gelu(hidden, approximate=False) + jax.nn.softplus(hidden[:, ::-1]),
        jax.nn.silu(normalized)[:, ::2] ** 3 + jax.nn.elu(normalized[:, 1:4]),
        jnp.einsum("rmk,rnk->rmn", cube, jnp.tanh(cube)),
        cube @ weights[0]
        + jnp.einsum("rsmk,skn->rsmn", jnp.stack([cube, -cube], 1), weights)[:, 1],
        weights[:, indices].swapaxes(0, 1) * weights[1, indices, indices][:, None, None],
        vectors[jnp.arange(len(vectors)), 4 * indices],  # JAX clips an index that is out of bounds.
        jnp.take_along_axis(cube, indices[:, None, None], axis=2),
        cube[jnp.arange(len(cube)), :, indices - 3] + vectors[:, np.array([4, 1])],
        jnp.where(np.arange(6) < 2, vectors, jax.nn.log_softmax(vectors)),
        jnp.concatenate([jnp.unstack(cube, axis=1)[1], jnp.ones((len(cube), 2))], axis=1),
        jnp.split(vectors, [1], axis=1)[1].min(axis=1) + cube.argmax(axis=2).sum(axis=1),
        jax.nn.one_hot(indices, 3) + (vectors > -1).all(axis=1, keepdims=True),
        jnp.sin(vectors) + jnp.cos(2 * vectors),
    ]
    return jnp.concatenate([x.reshape(len(vectors), -1) for x in results], axis=1)


def sample_arguments(row_count):
    rng = np.random.default_rng(row_count)
    weights = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    vectors = rng.standard_normal((row_count, 6), np.float32)
    return weights, vectors, rng.integers(3, size=row_count, dtype=np.int32)


@pytest.mark.usefixtures("float32_products")
def test_numpy_query_matches_jax_for_any_row_count_and_in_threads():
    weights, *columns = sample_arguments(8)
    query = NumPyQuery(apply_many_primitives, weights, columns)
    expected = apply_many_primitives(weights, *columns)
    row_slices = [slice(start, start + count) for start in range(4) for count in (1, 3, 4, 8)] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: query(*(x[rows] for x in columns)), row_slices)
    for rows, actual in zip(row_slices, results, strict=True):
        np.testing.assert_allclose(actual, expected[rows], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "query",
    [
        lambda _, vectors, indices: jnp.sort(vectors),
        lambda _, vectors, indices: jax.lax.top_k(vectors, 2)[0],
        lambda _, vectors, indices: jax.lax.div(indices, 2),
    ],
)
def test_host_query_uses_jax_when_an_operation_is_unsupported(query):
    weights, *columns = sample_arguments(1)
    with pytest.raises(UnsupportedOperationError):
        NumPyQuery(query, weights, columns)
    np.testing.assert_array_equal(HostQuery(query, weights)(*columns), query(weights, *columns))


@pytest.mark.parametrize("name", ["v1_continuous", "v1_table", "v3_default_vl", "v3_exact"])
def test_stored_policy_converts_to_numpy(name):
    model, rng = distirl.load(STORED / name), np.random.default_rng(0)
    encoder, groups = model.encoders.observations, np.arange(4) % model.encoders.groups.size
    states = rng.standard_normal((4, encoder.size), np.float32)
    columns = states.argmax(axis=1) if encoder.discrete else states, groups
    query = queries.compute_deterministic_actions
    actual = NumPyQuery(query, model.agents, columns)(*columns)
    np.testing.assert_allclose(actual, query(model.agents, *columns), atol=1e-5)


def test_model_can_be_copied_after_acting():
    model = distirl.load(STORED / "v1_table")
    state = model.encoders.observations.labels[0]
    action = model.act(state, group="a")
    assert copy.deepcopy(model).act(state, group="a") == action
