"""Times one update: the package's, the plain JAX one's, and that of its matrix products alone."""

import functools
import itertools
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import distirl_jax as distirl
from distirl_jax.training.loop import run_chunk
from experiments import tables
from experiments.benchmarks import plain

# (observation size, action size)
INPUT_SIZES = {"small": (17, 6), "humanoid": (348, 17)}
_ROW_COUNT = 10_000

# Runs a fixed amount of work, and blocks until it has finished.
type Runner = Callable[[], Any]


class Case(NamedTuple):
    """One row of the benchmark. All other settings are the paper preset's."""

    quantiles: int = 200
    seeds: int = 1
    inputs: str = "small"
    actions: str = "continuous"
    family: str = "gaussian"
    precision: str = "float32"

    @property
    def base_case(self) -> Case:
        """The case of the same size with continuous actions, a Gaussian reward and float32."""
        return Case(self.quantiles, self.seeds, self.inputs)

    @property
    def has_baselines(self) -> bool:
        """Whether the other implementations support this case."""
        return self == self.base_case

    def build_config(self, **overrides: Any) -> distirl.Config:
        """Builds the case's config."""
        settings = {"quantiles": self.quantiles, "reward_family": self.family} | overrides
        return distirl.Config(preset="paper_literal", precision=self.precision, **settings)


def sample_demonstrations(
    inputs: str = "small", actions: str = "continuous"
) -> distirl.Demonstrations:
    """Samples random data of `INPUT_SIZES[inputs]`, with "continuous" or "discrete" actions."""
    rng, (observation_size, action_size) = np.random.default_rng(0), INPUT_SIZES[inputs]
    observations = rng.normal(size=(_ROW_COUNT, observation_size)).astype(np.float32)
    action_values = rng.uniform(-1, 1, (_ROW_COUNT, action_size)).astype(np.float32)
    if actions == "discrete":
        action_values = action_values.argmax(axis=1)
    return distirl.Demonstrations.from_arrays(observations, action_values, episode_length=1000)


def count_multiplications(config: distirl.Config, observation_size: int, action_size: int) -> int:
    """Counts the multiplications that an update's matrix products need, in the given config.

    It is the default or `paper_literal`, with continuous actions and a Gaussian reward.
    """
    pair_size = observation_size + action_size
    policy = _count_weights(observation_size, *config.policy_layers, 2 * action_size)
    critic = _count_weights(pair_size, *config.critic_layers, config.quantiles)
    reward = _count_weights(pair_size, *config.reward_layers, 3)
    # The forward pass, the weights' gradient, and the inputs' gradient in all but the first layer.
    total = sum(3 * sum(layers) - layers[0] for layers in (policy, critic, reward, reward))
    total += sum(policy) + sum(critic)  # The Bellman targets.
    if config.preset == "paper_literal":
        action_gradient = sum(critic[1:-1]) + action_size * config.critic_layers[0]
        return config.batch_size * (total + action_gradient)

    state_term = _count_weights(observation_size, 64, 64, 1)
    total += 2 * (3 * sum(state_term) - state_term[0])
    total += sum(reward) + sum(state_term)  # The reward in the Bellman targets.
    total += 2 * sum(reward)  # The policy's action gradient.
    # On a quarter of the rows: both gradient penalties, of four passes each, and the broad pairs.
    total += (4 * sum(reward) + 4 * sum(state_term) + 3 * sum(reward) + sum(state_term)) // 4
    total += 3 * 2 * sum(state_term) // 2  # Three ascent steps on half of the rows.
    return config.batch_size * total


def _count_weights(*layer_sizes: int) -> list[int]:
    return [fan_in * fan_out for fan_in, fan_out in itertools.pairwise(layer_sizes)]


def build_dataset(
    demos: distirl.Demonstrations, config: distirl.Config
) -> tuple[distirl.Encoders, distirl.Dataset]:
    """Fits the encoders, and blocks until the encoded data is on the device."""
    encoders = distirl.Encoders.fit(demos)
    dataset = distirl.Dataset.create(demos, encoders, config.batch_size, config.window)
    return encoders, jax.block_until_ready(dataset)


def init_states(
    config: distirl.Config, encoders: distirl.Encoders, seed_count: int
) -> distirl.TrainState:
    """Initializes training states, with a leading axis of seeds."""
    structure = distirl.Structure.create(config, encoders)
    hyperparameters = distirl.Hyperparameters.create(config)
    keys = jax.random.split(jax.random.key(0), seed_count)
    return jax.jit(jax.vmap(lambda key: distirl.init(key, structure, hyperparameters)))(keys)


def build_runner(states: distirl.TrainState, dataset: distirl.Dataset, step_count: int) -> Runner:
    """Builds a function that advances `states` by `step_count` of the package's updates."""
    return _carry_state(
        lambda states: run_chunk(distirl.update, states, dataset, step_count)[0], states
    )


def build_plain_runner(
    config: distirl.Config, states: distirl.TrainState, dataset: distirl.Dataset, step_count: int
) -> Runner:
    """Builds a function that advances a copy of `states` by `step_count` of `plain.update`."""
    optimizer, structure = optax.adam(config.critic_learning_rate), states.agent.structure
    keys = jax.random.split(jax.random.key(0), len(states.step))

    def convert_state(state):
        params = plain.get_parameters(state.agent)
        return params, params["critic"], {name: optimizer.init(params[name]) for name in params}

    @functools.partial(jax.jit, donate_argnums=0)
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def run_steps(state, key, dataset):
        def run_step(state, step_keys):
            batch = distirl.sample(dataset, step_keys[0])
            noise = distirl.Noise.draw(step_keys[1], structure, config.batch_size)
            # Dropping the losses lets XLA skip their values, which would cost several steps' time.
            return plain.update(config, optimizer, state, batch, noise)[0], None

        return jax.lax.scan(run_step, state, jax.random.split(key, (step_count, 2)))[0]

    plain_states = jax.tree.map(jnp.copy, jax.vmap(convert_state)(states))
    return _carry_state(lambda states: run_steps(states, keys, dataset), plain_states)


def _carry_state[State](advance: Callable[[State], State], state: State) -> Runner:
    """Feeds each result into the next call, because `advance` donates its argument."""

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(advance(state))

    return run


def time_interleaved(runners: dict[str, Runner], round_count: int) -> dict[str, np.ndarray]:
    """Calls each runner once per round, after a warm-up round. Returns seconds, shape [rounds]."""
    seconds = np.array(
        [[timeit.timeit(run, number=1) for run in runners.values()] for _ in range(round_count + 1)]
    )
    return dict(zip(runners, seconds[1:].T, strict=True))


def measure_step(case: Case, update_count: int, round_count: int, **settings: Any) -> tables.Row:
    """Times `case` beside its baselines or, if it has none, beside its base case.

    Args:
      case: The case to time.
      update_count: The number of updates in a timed call, summed over seeds.
      round_count: The number of timed calls of each implementation.
      **settings: Fields of `Config` that override the case's.

    Returns:
      The case, and each implementation's median and standard deviation of milliseconds per update.
    """
    step_count = max(update_count // case.seeds, 1)

    def prepare_case(case: Case) -> tuple[distirl.Config, distirl.TrainState, distirl.Dataset]:
        config = case.build_config(**settings)
        encoders, dataset = build_dataset(sample_demonstrations(case.inputs, case.actions), config)
        return config, init_states(config, encoders, case.seeds), dataset

    config, states, dataset = prepare_case(case)
    runners = {"ours": build_runner(states, dataset, step_count)}
    updates_per_call = dict.fromkeys(("ours", "plain", "base"), step_count * case.seeds)
    if case.has_baselines:
        runners["plain"] = build_plain_runner(config, states, dataset, step_count)
        runners["lower_bound"], updates_per_call["lower_bound"] = _build_matmul(config, case.inputs)
    else:
        _, base_states, base_dataset = prepare_case(case.base_case)
        runners["base"] = build_runner(base_states, base_dataset, step_count)

    return case._asdict() | _time_updates(runners, updates_per_call, round_count)


def measure_default_step(inputs: str, update_count: int, round_count: int) -> tables.Row:
    """Times one seed's update under the default settings, beside its lower bound."""
    config = distirl.Config()
    encoders, dataset = build_dataset(sample_demonstrations(inputs), config)
    runners = {"ours": build_runner(init_states(config, encoders, 1), dataset, update_count)}
    updates_per_call: dict[str, float] = {"ours": update_count}
    runners["lower_bound"], updates_per_call["lower_bound"] = _build_matmul(config, inputs)
    return {"inputs": inputs} | _time_updates(runners, updates_per_call, round_count)


def _build_matmul(config: distirl.Config, inputs: str) -> tuple[Runner, float]:
    """Builds one large product, and returns it with the number of updates that it is worth."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, matmul = jnp.ones((size, size)), jax.jit(jnp.matmul)
    update_count = size**3 / count_multiplications(config, *INPUT_SIZES[inputs])
    return lambda: matmul(matrix, matrix).block_until_ready(), update_count


def _time_updates(
    runners: dict[str, Runner], updates_per_call: dict[str, float], round_count: int
) -> tables.Row:
    row = {}
    for name, seconds in time_interleaved(runners, round_count).items():
        milliseconds = 1e3 * seconds / updates_per_call[name]
        row |= {f"{name}_ms": np.median(milliseconds), f"{name}_sd": np.std(milliseconds)}
    return row
