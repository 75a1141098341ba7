"""Trains a custom reward network in a hand-written loop, and differentiates the learned reward.

The demonstrator steers a point in the plane to the origin. Run it with

    python examples/custom_network_and_loop.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import distirl_jax as distirl

EPISODE_COUNT, EPISODE_LENGTH = 50, 20


class ResidualBody(nn.Module):
    """Replaces the reward's hidden layers. The library adds the linear head."""

    width: int = 64

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array, groups: jax.Array) -> jax.Array:
        hidden = nn.Dense(self.width)(jnp.hstack([observations, actions]))
        return nn.silu(hidden + nn.Dense(self.width)(nn.silu(hidden)))


def sample_demonstrations() -> distirl.Demonstrations:
    """Records a noisy proportional controller, whose action is the velocity -tanh(position)."""
    rng = np.random.default_rng(0)
    positions = np.zeros((EPISODE_COUNT, EPISODE_LENGTH + 1, 2))
    positions[:, 0] = rng.uniform(-2, 2, (EPISODE_COUNT, 2))
    actions = rng.normal(0, 0.05, (EPISODE_COUNT, EPISODE_LENGTH, 2))
    for step in range(EPISODE_LENGTH):
        actions[:, step] -= np.tanh(positions[:, step])
        positions[:, step + 1] = positions[:, step] + 0.1 * actions[:, step]
    return distirl.Demonstrations.from_arrays(
        positions[:, :-1].reshape(-1, 2),
        actions.reshape(-1, 2),
        next_observations=positions[:, 1:].reshape(-1, 2),
        episode_length=EPISODE_LENGTH,
    )


def train_model(
    demos: distirl.Demonstrations, config: distirl.Config, seed_count: int
) -> distirl.Model:
    """Does what `distirl.fit` does, without its checkpoints and diagnostics."""
    encoders = distirl.Encoders.fit(demos)
    data = distirl.Dataset.create(demos, encoders, config.batch_size, config.window)
    networks = distirl.Networks(reward=ResidualBody())
    structure = distirl.Structure.create(config, encoders, networks=networks)
    hyperparameters = distirl.Hyperparameters.create(config, encoders)

    def take_step(state: distirl.TrainState, key: jax.Array) -> tuple[distirl.TrainState, dict]:
        sample_key, update_key = jax.random.split(key)
        return distirl.update(state, distirl.sample(data, sample_key), update_key)

    def train_seed(key: jax.Array) -> tuple[distirl.TrainState, dict]:
        init_key, loop_key = jax.random.split(key)
        state = distirl.init(init_key, structure, hyperparameters)
        return jax.lax.scan(take_step, state, jax.random.split(loop_key, config.steps))

    states, metrics = jax.jit(jax.vmap(train_seed))(jax.random.split(jax.random.key(0), seed_count))
    print("Final action error of each seed:", metrics["action_error"][:, -1])
    return distirl.Model.from_states(states, encoders, config)


def main(steps: int = 300, seed_count: int = 2) -> None:
    model = train_model(sample_demonstrations(), distirl.Config(steps=steps), seed_count)
    position = np.array([1.0, -1.0])
    print(f"At {position}, the demonstrator's mean action is {-np.tanh(position).round(2)}")
    print(f"The policy's action is {model.act(position).round(2)}")

    functions = distirl.PureFunctions(model)
    compute_gradient = jax.jit(jax.grad(lambda action: functions.reward(position, action)["mean"]))
    print("From a zero action, the reward rises along", compute_gradient(jnp.zeros(2)))


if __name__ == "__main__":
    main()
