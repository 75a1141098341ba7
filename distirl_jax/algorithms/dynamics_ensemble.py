"""An ensemble of Gaussian networks that predict the next observation and termination."""

import functools
from typing import Any, NamedTuple, Self

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from distirl_jax.data.batch import Batch
from distirl_jax.data.dataset import Dataset
from distirl_jax.networks import MLP, Dense, Params

_MEMBER_COUNT, _HIDDEN_SIZES, _LEARNING_RATE = 4, (128, 128), 3e-3
_MIN_LOG_SCALE, _MAX_LOG_SCALE = -5.0, 1.0


class _Prediction(NamedTuple):
    """A Gaussian over the observation's change in units of `delta_std`, and termination logits."""

    mean: Float[Array, "*members rows observation_size"]
    scale: Float[Array, "*members rows observation_size"]
    termination_logits: Float[Array, "*members rows"]


class _DynamicsNetwork(nn.Module):
    @nn.compact
    def __call__(self, observations: Array, actions: Array) -> _Prediction:
        observation_size, groups = observations.shape[-1], jnp.zeros(len(actions), jnp.int32)
        hidden = MLP(_HIDDEN_SIZES, name="body")(observations, actions, groups)
        outputs = Dense(2 * observation_size + 1)(hidden)
        split_indices = [observation_size, 2 * observation_size]
        mean, raw_scale, logits = jnp.split(outputs, split_indices, axis=1)
        log_scale = _MIN_LOG_SCALE + (_MAX_LOG_SCALE - _MIN_LOG_SCALE) * nn.sigmoid(raw_scale)
        return _Prediction(mean, jnp.exp(log_scale), logits[:, 0])


class DynamicsEnsemble(NamedTuple):
    """A fitted dynamics model.

    Attributes:
      params: The networks' parameters, with a leading axis of members.
      delta_std: The standard deviation of each observation dimension's change in one step.
    """

    params: Params
    delta_std: Float[Array, "observation_size"]

    @classmethod
    def fit(cls, data: Dataset, steps: int) -> Self:
        """Fits the members by maximum likelihood, with a fixed key: all seeds of a run share them.

        Args:
          data: The demonstrations and any extra data.
          steps: The number of gradient steps for each member.

        Returns:
          The ensemble.
        """
        source = data.extra or data
        delta_std = jnp.std(source.next_observations - source.observations, axis=0) + 1e-6
        keys = jax.random.split(jax.random.key(0), _MEMBER_COUNT)
        return cls(_fit_members(keys, data, delta_std, steps), delta_std)

    def step(
        self, observations: Array, actions: Array, key: PRNGKeyArray
    ) -> tuple[Array, Bool[Array, "rows"], Float[Array, "rows"]]:
        """Samples one transition for each row from a random member.

        Args:
          observations: Shape [rows, observation_size].
          actions: Shape [rows, action_size].
          key: The source of the choice of members and of their noise.

        Returns:
          The next observations; whether each row terminates; and its uncertainty, the largest root
          mean square of any member's predicted standard deviations.
        """
        apply_members = jax.vmap(_DynamicsNetwork().apply, in_axes=(0, None, None))
        predictions: Any = apply_members(self.params, observations, actions)
        member_key, noise_key = jax.random.split(key)
        rows = jnp.arange(len(actions))
        members = jax.random.randint(member_key, rows.shape, 0, _MEMBER_COUNT)
        mean, scale, termination_logits = (field[members, rows] for field in predictions)
        deltas = mean + scale * jax.random.normal(noise_key, mean.shape, mean.dtype)
        uncertainty = jnp.sqrt(jnp.mean(predictions.scale**2, axis=-1)).max(axis=0)
        return observations + self.delta_std * deltas, termination_logits > 0, uncertainty


def _dynamics_loss(params: Params, batch: Batch, delta_std: Array) -> Float[Array, ""]:
    prediction: Any = _DynamicsNetwork().apply(params, batch.observations, batch.actions)
    deltas = (batch.next_observations - batch.observations) / delta_std
    # β-NLL (Seitzer et al. 2022): the plain likelihood underfits the rows of high variance.
    delta_losses = -distrax.Normal(prediction.mean, prediction.scale).log_prob(deltas)
    delta_losses = jnp.mean(delta_losses * jax.lax.stop_gradient(prediction.scale), axis=-1)
    termination_losses = optax.sigmoid_binary_cross_entropy(
        prediction.termination_logits, batch.terminals
    )
    return jnp.mean(delta_losses * (batch.has_next & ~batch.terminals) + termination_losses)


@functools.partial(jax.jit, static_argnames="steps")
def _fit_members(keys: PRNGKeyArray, data: Dataset, delta_std: Array, steps: int) -> Params:
    optimizer = optax.adamw(optax.cosine_decay_schedule(_LEARNING_RATE, steps), weight_decay=0.01)

    def compute_loss(params: Params, batch: Batch) -> Array:
        loss = _dynamics_loss(params, batch, delta_std)
        return loss + _dynamics_loss(params, batch.extra, delta_std) if batch.extra else loss

    def train_step(carry: Any, key: PRNGKeyArray) -> tuple[Any, None]:
        params, optimizer_state = carry
        gradients = jax.grad(compute_loss)(params, data.sample(key))
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), None

    def fit_member(key: PRNGKeyArray) -> Params:
        params = _DynamicsNetwork().init(key, data.observations[:1], data.actions[:1])
        carry = params, optimizer.init(params)
        (params, _), _ = jax.lax.scan(train_step, carry, jax.random.split(key, steps))
        return params

    return jax.lax.map(fit_member, keys)
