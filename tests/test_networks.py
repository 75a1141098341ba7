import jax
import numpy as np

from distirl_jax.networks import MLP, Space, StateActionNetwork


def test_network_with_many_groups_equals_one_hot_product_and_readout(float32_products):
    rng, groups = np.random.default_rng(0), np.array([0, 39, 7, 7])
    observations, readout = rng.normal(size=(4, 2)), rng.normal(size=(40, 5, 2))
    network = StateActionNetwork(MLP((3,), 40), Space(2, False), Space(1, True), output_size=5)
    shapes = jax.eval_shape(network.init, jax.random.key(0), observations, None, groups)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    actual = jax.jit(network.apply)(variables, observations, None, groups, readout)

    head, layer = variables["params"], variables["params"]["body"]["Dense_0"]
    inputs = np.hstack([observations, np.eye(40)[groups]])
    hidden = np.maximum(inputs @ layer["kernel"] + layer["bias"], 0)
    outputs = hidden @ head["kernel"][:, 0] + head["bias"]
    np.testing.assert_allclose(actual, outputs[:, None] @ readout[groups], atol=1e-4)
