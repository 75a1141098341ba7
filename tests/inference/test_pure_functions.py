import jax
import jax.numpy as jnp
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.data.encodings import StandardScaler
from tests.inference.test_export import STORED, load_with_encoders


def test_pure_functions_match_model_under_jit_and_vmap():
    model, rng = distirl.load(STORED / "v1_continuous"), np.random.default_rng(0)
    functions, observations = distirl.PureFunctions(model), rng.normal(size=(4, 2))

    @jax.jit
    @jax.vmap
    def compute_outputs(observation):
        action = functions.policy(observation, group="b")
        candidates = action + jnp.zeros((3, 5, 1))  # One observation broadcasts over a batch.
        shaped = functions.shaped_reward(observation, action, observation, False, group="b")
        return action, functions.reward(observation, candidates), shaped

    actions, rewards, shaped = compute_outputs(observations)
    np.testing.assert_allclose(actions, model.act(observations, group="b"), atol=1e-5)
    expected = model.reward(observations, actions)
    np.testing.assert_allclose(rewards["std"][:, 2, 4], expected.std, atol=1e-5)
    expected_quantiles = expected.quantile(model.quantile_levels)
    np.testing.assert_allclose(rewards["quantiles"][:, 2, 4], expected_quantiles, atol=1e-5)
    # With continuous actions, the shaping of a step that does not terminate is a constant.
    assert np.ptp(shaped["mean"] - expected.mean) < 1e-5


def test_pure_function_gradients_match_finite_differences_with_float64_inputs():
    scaler = StandardScaler({"a/x": (), "b": (1,)}, np.array([1e6, 0]), np.array([0.01, 2]))
    model = load_with_encoders("v1_continuous", observations=scaler)
    functions, position, step = distirl.PureFunctions(model), 1e6 + 0.003, 1e-4

    def observe(x):
        return {"a": {"x": x}, "b": np.array([0.5])}

    def compute_objective(x):
        return functions.reward(observe(x), functions.policy(observe(x), group="a"))["mean"]

    with pytest.raises(distirl.DistIRLError, match="enable_x64"):
        compute_objective(position)
    with jax.enable_x64():
        gradient = float(jax.jit(jax.grad(compute_objective))(position))
    lower, upper = (
        model.reward(observe(x), model.act(observe(x), group="a")).mean
        for x in (position - step, position + step)
    )
    assert gradient == pytest.approx((upper - lower) / (2 * step), rel=0.02)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.zeros(3), np.zeros(1), r"observations: expected shape \(2,\)"),
        ({"x": np.zeros(2)}, np.zeros(1), "observations: expected an array"),
        (np.zeros((3, 2)), np.zeros((4, 1)), "do not broadcast"),
    ],
)
def test_pure_reward_raises_on_wrong_shapes(observations, actions, message):
    functions = distirl.PureFunctions(distirl.load(STORED / "v1_continuous"))
    with pytest.raises(distirl.DistIRLError, match=message):
        jax.eval_shape(functions.reward, observations, actions)
