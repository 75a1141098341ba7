"""The flax modules of the policy, the critic and the reward.

Each network is a *body*, which the user may replace, and a linear head, which the library owns.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from distirl_jax.matmul import matmul
from distirl_jax.policies import Categorical, TanhGaussian, select_by_index

__all__ = [
    "MLP",
    "Categorical",
    "Networks",
    "PolicyNetwork",
    "Space",
    "StateActionNetwork",
    "StateActionTable",
    "TanhGaussian",
]

type Params = Any
type Readout = Float[Array, "groups outputs results"]

# Adam moves a parameter by about its learning rate each step. A network's output depends on
# thousands of parameters and a table's entry on one, so entries are scaled up to learn as fast.
TABLE_GAIN = 10.0
_MIN_LOG_SCALE, _MAX_LOG_SCALE = -5.0, 1.0
# With more groups, looking up each row's own is faster than a product over all of them.
_MAX_DENSE_GROUPS = 32


class Networks(NamedTuple):
    """The user's own network bodies. One that is None stays the built-in `MLP` or table.

    Each is a deterministic flax.linen module that maps `(observations, actions, groups)` to
    features of shape [rows, features]. Observations are standardized or one-hot, shape
    [rows, observation_size]. Actions lie in [−1, 1], shape [rows, action_size]; they are None for
    the policy and whenever actions are discrete. Groups are indices, shape [rows], and are all zero
    for the reward, which the groups share.
    """

    policy: nn.Module | None = None
    critic: nn.Module | None = None
    reward: nn.Module | None = None


class Space(NamedTuple):
    """An encoded space: indices below `size` if discrete, else vectors of length `size`.

    Attributes:
      lags: If the elements are histories of labels, `HistoryEncoder.lags` as int32 bytes, which
        are hashable.
    """

    size: int
    discrete: bool
    lags: bytes | None = None

    @property
    def axis_size(self) -> int:
        """The length of the action axis that this space gives a network's outputs."""
        return self.size if self.discrete else 1

    def create_zeros(self, row_count: int) -> Array:
        """Returns `row_count` placeholder elements."""
        if self.discrete:
            return jnp.zeros(row_count, jnp.int32)
        return jnp.zeros((row_count, self.size))

    def to_features(self, values: Array) -> Float[Array, "rows size"]:
        """Returns indices as one-hot vectors, one for each lag of a history, and vectors as is."""
        if self.lags is not None:
            lags = np.frombuffer(self.lags, np.int32).reshape(self.size, -1)
            one_hot = jax.nn.one_hot(jnp.asarray(lags)[values], int(lags.max()) + 1)
            return one_hot.reshape(len(values), -1)
        return jax.nn.one_hot(values, self.size) if self.discrete else values


class Dense(nn.Module):
    """`flax.linen.Dense`, on this package's `matmul`.

    With `one_hot_size`, it acts as if the one-hot vectors of `indices` followed the inputs.
    """

    features: int
    precision: str = "float32"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    one_hot_size: int = 0

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "rows inputs"], indices: Int[Array, "rows"] | None = None
    ) -> Float[Array, "rows features"]:
        input_size = inputs.shape[-1]
        shape = input_size + self.one_hot_size, self.features
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.one_hot_size:
            assert indices is not None
            kernel, bias = (
                kernel[:input_size],
                bias + kernel[input_size + indices].astype(self.precision),
            )
        return matmul(inputs, kernel, self.precision) + bias


class MLP(nn.Module):
    """The built-in body: dense layers on the concatenated inputs, and on the group if needed."""

    hidden_sizes: tuple[int, ...]
    group_count: int = 1
    precision: str = "float32"
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(
        self, observations: Array, actions: Array | None, groups: Int[Array, "rows"]
    ) -> Float[Array, "rows features"]:
        inputs = [observations] if actions is None else [observations, actions]
        uses_lookup = self.group_count > _MAX_DENSE_GROUPS and len(self.hidden_sizes) > 0
        if self.group_count > 1 and not uses_lookup:
            inputs.append(jax.nn.one_hot(groups, self.group_count))
        hidden = jnp.concatenate(inputs, axis=-1)
        for index, hidden_size in enumerate(self.hidden_sizes):
            one_hot_size = self.group_count if uses_lookup and index == 0 else 0
            layer = Dense(hidden_size, self.precision, one_hot_size=one_hot_size)
            hidden = self.activation(layer(hidden, groups))
        return hidden


class LayerNormMLP(MLP):
    """A critic body whose layer normalization bounds its extrapolation at high learning rates."""

    activation: Callable[[Array], Array] = lambda inputs: nn.relu(jax.nn.standardize(inputs))

    def __call__(
        self, observations: Array, actions: Array | None, groups: Int[Array, "rows"]
    ) -> Float[Array, "rows features"]:
        # Returns are hundreds of times a reward, which a head on unit features would reach slowly.
        return 10.0 * super().__call__(observations, actions, groups)


class PolicyNetwork(nn.Module):
    """A tanh-Gaussian head on a body.

    With `detach_scale`, the scale's gradient does not reach the body, so fitting the scale leaves
    the deterministic action unchanged.
    """

    body: nn.Module
    observation_space: Space
    action_size: int
    precision: str = "float32"
    detach_scale: bool = False

    @nn.compact
    def __call__(self, observations: Array, groups: Int[Array, "rows"]) -> TanhGaussian:
        hidden = self.body(self.observation_space.to_features(observations), None, groups)
        location = Dense(self.action_size, self.precision, name="location")(hidden)
        if self.detach_scale:
            hidden = jax.lax.stop_gradient(hidden)
        raw = Dense(self.action_size, self.precision, nn.initializers.zeros, name="scale")(hidden)
        log_scale = _MIN_LOG_SCALE + (_MAX_LOG_SCALE - _MIN_LOG_SCALE) * nn.sigmoid(raw)
        return TanhGaussian(location, jnp.exp(log_scale))


class StateActionNetwork(nn.Module):
    """A linear head on a body: the form of the critic and of the reward.

    `squash`, if set, is applied to the observations, so that one outlying coordinate cannot
    dominate the others.
    """

    body: nn.Module
    observation_space: Space
    action_space: Space
    output_size: int
    precision: str = "float32"
    squash: Callable[[Array], Array] | None = None

    @nn.compact
    def __call__(
        self,
        observations: Array,
        actions: Array | None,
        groups: Int[Array, "rows"],
        readout: Readout | None = None,
    ) -> Float[Array, "rows actions _"]:
        """Computes the outputs or, more cheaply, their product with the group's `readout`."""
        features = self.observation_space.to_features(observations)
        if self.squash is not None:
            features = self.squash(features)
        hidden = self.body(features, None if self.action_space.discrete else actions, groups)
        shape = (self.action_space.axis_size, self.output_size)
        kernel_init = nn.initializers.normal(0.1 / hidden.shape[-1] ** 0.5)
        kernel = self.param("kernel", kernel_init, hidden.shape[-1:] + shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        if readout is None or len(readout) > _MAX_DENSE_GROUPS:
            outputs = _apply_affine(hidden, kernel, bias, self.precision)
            return outputs if readout is None else outputs @ readout[groups]
        # The head is linear, so the readout folds into its weights.
        kernel, bias = (jnp.einsum("...ao,gor->...gar", x, readout) for x in (kernel, bias))
        return select_by_index(_apply_affine(hidden, kernel, bias, self.precision), groups)


class StateActionTable(nn.Module):
    """A lookup table with the interface of `StateActionNetwork`, for finite states and actions."""

    group_count: int
    state_count: int
    action_count: int
    output_size: int

    @nn.compact
    def __call__(
        self,
        observations: Int[Array, "rows"],
        actions: Array | None,
        groups: Int[Array, "rows"],
        readout: Readout | None = None,
    ) -> Float[Array, "rows actions _"]:
        shape = (self.group_count, self.state_count, self.action_count, self.output_size)
        table = self.param("table", nn.initializers.zeros, shape)
        if readout is not None and math.prod(shape[:2]) <= len(groups):
            # For a small table, one product is much faster than one for each row.
            table, readout = jnp.einsum("gsao,gor->gsar", table, readout), None
        outputs = TABLE_GAIN * table[groups, observations]
        return outputs if readout is None else outputs @ readout[groups]


def _apply_affine(hidden: Array, kernel: Array, bias: Array, precision: str) -> Array:
    outputs = matmul(hidden, kernel.reshape(len(kernel), -1), precision) + bias.ravel()
    return outputs.reshape(len(hidden), *bias.shape)
