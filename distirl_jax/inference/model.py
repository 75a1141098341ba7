"""`Model`: queries of a fitted model, in the user's own units and labels."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict

import jax
import numpy as np

from distirl_jax.algorithms.state import TrainState
from distirl_jax.algorithms.structure import Structure
from distirl_jax.config import Config
from distirl_jax.data import history
from distirl_jax.data.coverage import DataCoverage
from distirl_jax.data.encoders import Encoders
from distirl_jax.distributed import is_primary_process
from distirl_jax.distributions import RewardFamily
from distirl_jax.errors import ConfigError, ConvergenceWarning, DataError, RunError
from distirl_jax.inference import queries, serialization
from distirl_jax.inference.calibration import Calibration, mix_with_uniform
from distirl_jax.inference.diagnostics import Diagnostics
from distirl_jax.inference.graphs.numpy_backend import HostQuery
from distirl_jax.inference.replanning import replan_models
from distirl_jax.inference.reward_distribution import (
    RandomSource,
    RewardDistribution,
    to_numpy_generator,
)
from distirl_jax.inference.summary import format_convergence, format_summary, is_converged
from distirl_jax.networks import Networks
from distirl_jax.pytrees import split_tree
from distirl_jax.registry import Output
from distirl_jax.storage.models import read_model, write_model
from distirl_jax.storage.remote import PathLike
from distirl_jax.tabular.transitions import Dynamics

if TYPE_CHECKING:
    import pandas as pd


class RunInfo(TypedDict, total=False):
    """Plain data about a model's training. Only `seeds`, those that it holds, is always present."""

    seeds: list[int]
    diverged: list[dict[str, int]]
    steps: int
    resumed_from_step: int
    custom_components: list[str]
    devices: int
    parallel: str
    hosts: int
    backend: str
    episodes: int
    transitions: int
    extra_transitions: int
    env_steps: int
    terminations: int
    assumed_goal: bool
    data_fingerprint: str
    seconds: float
    final_metrics: dict[str, dict[str, float]]
    calibration: Calibration
    replanned: list[str]
    replanning_env_steps: int
    demonstrator: dict[str, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A reward distribution, a quantile critic and a policy, as an ensemble over seeds.

    Every query takes one row or a batch and answers likewise, in NumPy. Its `group` is a group's
    name, or one for each row, and is required only if the demonstrations had several groups.
    If `config.history` exceeds 1, its `observations` are the states that `build_state` returns.

    Attributes:
      agents: An `Agent` whose arrays are stacked over seeds.
      dynamics: The transitions that an exact fit planned with.
      coverage: Where the training data lies.
      cloned: The baseline that `assess` compares with, fitted to the same demonstrations.
    """

    agents: Any = dataclasses.field(repr=False)
    encoders: Encoders = dataclasses.field(repr=False)
    config: Config = dataclasses.field(repr=False)
    run_info: RunInfo
    diagnostics: Diagnostics = dataclasses.field(default_factory=Diagnostics, repr=False)
    dynamics: Dynamics | None = dataclasses.field(default=None, repr=False)
    coverage: DataCoverage | None = dataclasses.field(default=None, repr=False)
    cloned: Model | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_states(cls, states: TrainState, encoders: Encoders, config: Config) -> Self:
        """Builds a model from the result of a hand-written training loop.

        Args:
          states: One `TrainState`, or several stacked over one axis of seeds.
          encoders: Those of the training data.
          config: The one that the states' `Structure` was created from.

        Returns:
          A model without diagnostics, whose seeds are numbered from 0.
        """
        if states.step.ndim > 1:
            raise ConfigError(f"states must have at most one batch axis, not {states.step.shape}")
        agents, networks = states.agent, states.agent.structure.networks
        expected = Structure.create(config, encoders, networks.family, networks.custom_bodies)
        if agents.structure != expected:
            raise ConfigError("states were initialized with another config or other encoders")
        if states.step.ndim == 0:
            agents = jax.tree.map(lambda leaf: leaf[None], agents)
        run_info = RunInfo(seeds=list(range(states.step.size)), steps=int(states.step.max()))
        return cls(jax.device_put(agents), encoders, config, run_info)

    @functools.cached_property
    def members(self) -> tuple[Model, ...]:
        """A model for each seed, in the order of `run_info["seeds"]`."""
        seeds = self.run_info["seeds"]
        # On the host, because slicing on the device compiles a program for each shape and index.
        per_seed = jax.device_put(split_tree(self.agents, len(seeds)))
        return tuple(
            dataclasses.replace(self, agents=agents, run_info=self.run_info | {"seeds": [seed]})
            for seed, agents in zip(seeds, per_seed, strict=True)
        )

    @property
    def quantile_levels(self) -> np.ndarray:
        """The levels of `return_quantiles`, shape [quantiles]."""
        return (np.arange(self.config.quantiles, dtype=np.float32) + 0.5) / self.config.quantiles

    @property
    def learned(self) -> tuple[Output, ...]:
        """Which of "policy", "reward" and "critic" it has. Baselines lack some."""
        return self.config.spec.outputs

    @property
    def converged(self) -> bool:
        """False only for an exact fit that failed its convergence checks."""
        return is_converged(self.diagnostics)

    @property
    def reward_family(self) -> type[RewardFamily]:
        """The class of the reward distributions."""
        return self.agents.reward_family

    @property
    def coefficients(self) -> pd.DataFrame | None:
        """A feature fit's `estimate`, `standard_error`, `ci_low` and `ci_high`, by feature.

        A feature that is not identified has NaN. It is None without features or convergence.
        """
        import pandas as pd  # Loading a model and acting do not need it.

        columns = self.diagnostics.get("coefficients")
        return columns and pd.DataFrame(columns).set_index("feature").astype(float)

    def require(self, output: Output) -> None:
        """Raises `ConfigError` unless the model has learned `output`."""
        if output not in self.learned:
            learned = " and a ".join(self.learned)
            raise ConfigError(f"this model has learned no {output}, only a {learned}")

    def build_state(self, observations: Any) -> Any:
        """Converts an episode's recent observations to the state that the other queries take.

        Args:
          observations: A sequence, oldest first, that ends with the current observation. Only the
            last `config.history` are read. Pass fewer at the start of an episode.

        Returns:
          With a history, a name such as "57>116" for labels, and else the observations stacked
          along a first axis of length `config.history`. Without one, the last observation.
        """
        return history.build_state(observations, self.encoders.observations)

    def require_convergence(self) -> Self:
        """Returns the model, or raises `RunError` if it is an exact fit that has not converged."""
        if not self.converged:
            raise RunError(format_convergence(self.diagnostics))
        return self

    def act(
        self, observations: Any, key: RandomSource | None = None, *, group: Any = None
    ) -> np.ndarray:
        """Chooses actions.

        Args:
          observations: One observation, or a batch of them.
          key: A JAX key or a NumPy generator. With one, each row samples a random seed's policy.
            Without, it takes the deterministic action that most seeds agree on.
          group: Whose policy to use.

        Returns:
          One action, or a batch of them, in the demonstrations' units or labels.
        """
        columns, is_single = _broadcast_rows(
            self.encoders.observations.encode(observations), self.encoders.encode_group(group)
        )
        if key is None:
            actions = self._policy_query(*columns)
        else:
            actions = self._sample_actions(*columns, rng=to_numpy_generator(key))
        actions = self.encoders.actions.decode(actions)
        return actions[0] if is_single else actions

    def reward(self, observations: Any, actions: Any) -> RewardDistribution:
        """Computes the distribution of the one-step reward, which all groups share.

        Args:
          observations, actions: Each is one row or a batch. One row is repeated to match a batch.

        Returns:
          The distribution, with scalar moments or moments of shape [rows].
        """
        self.require("reward")
        columns, is_single = _broadcast_rows(*self._encode_pairs(observations, actions))
        per_seed, moments = queries.apply_in_batches(queries.compute_rewards, self.agents, *columns)
        scale = self.encoders.rewards.scale
        moments = queries.scale_moments(moments, scale)
        moments = {name: values[0] if is_single else values for name, values in moments.items()}
        return RewardDistribution(**moments, _per_seed=per_seed, _scale=scale)

    def return_quantiles(self, observations: Any, actions: Any, *, group: Any = None) -> np.ndarray:
        """Computes the critic's quantiles of the return, without the entropy bonus.

        With `backup="return"` the return is the discounted sum of all rewards. With "nested" it is
        this step's reward plus the next state's discounted, risk-adjusted value, added quantile by
        quantile, so later risk lowers the quantiles and does not widen them.

        Args:
          observations, actions: Each is one row or a batch.
          group: Whose critic to use.

        Returns:
          The quantiles at `quantile_levels`, shape [quantiles] or [rows, quantiles].
        """
        self.require("critic")
        quantiles = self._run_query(queries.compute_return_quantiles, observations, actions, group)
        return quantiles * self.encoders.rewards.scale

    def action_log_prob(
        self, observations: Any, actions: Any, *, group: Any = None, calibrated: bool = True
    ) -> np.ndarray:
        """Computes the log probability of actions under an equal mixture of the seeds' policies.

        Args:
          observations, actions: Each is one row or a batch.
          group: Whose policy to use.
          calibrated: Whether to apply `run_info["calibration"]`, if the model has one. It corrects
            the policy's overconfidence on new states. `act` samples the uncalibrated policy.

        Returns:
          A scalar, or shape [rows]. For continuous actions it is a log density in their own units.
        """
        if calibrated and (calibration := self.run_info.get("calibration")):
            scales = np.array([calibration["temperature_scale"]], np.float32)
            log_probs = self.compute_tempered_log_probs(observations, actions, scales, group=group)
            log_probs = mix_with_uniform(
                log_probs[..., 0], calibration["uniform_weight"], self.encoders
            )
        else:
            log_probs = self._run_query(queries.compute_log_probs, observations, actions, group)
        return log_probs - self.encoders.log_action_volume

    def compute_tempered_log_probs(
        self, observations: Any, actions: Any, scales: np.ndarray, *, group: Any = None
    ) -> np.ndarray:
        """Computes the log probability of the encoded actions at several temperatures.

        Args:
          observations, actions: Each is one row or a batch.
          scales: Factors on the policy's temperature, shape [scales].
          group: Whose policy to use.

        Returns:
          Shape [scales] or [rows, scales].
        """
        query = functools.partial(queries.compute_log_probs_at_scales, temperature_scales=scales)
        return self._run_query(query, observations, actions, group)

    def summary(self) -> str:
        """Returns the diagnostics as text: the results first, then the details of the fit."""
        return format_summary(dict(self.run_info), self.diagnostics)

    def replan(
        self,
        risk: str | Sequence[str] | None = None,
        *,
        transitions: Any = None,
        temperature: float | None = None,
        demos: Any = None,
        extra_data: Any = None,
        env: Any = None,
        on_progress: Callable[..., None] | None = None,
        **settings: Any,
    ) -> Any:
        """Keeps the reward distribution, and finds a critic and a policy for other conditions.

        An exact fit is solved again. A network model is trained on `extra_data` or in `env`.

        Args:
          risk: A risk measure, or a list of them. The new model has one group, which needs no name.
          transitions: Exact fits: an array, a table or a file. The reward must be a state reward.
          temperature: By default each group's own or, with `risk`, their geometric mean.
          demos: The episodes that the new policy first clones. By default, those of `extra_data`,
            or one that each group's policy records in `env`.
          extra_data, env, on_progress: As for `fit`. The environment's reward is never read.
          **settings: Fields of `Config`, such as `steps`. `env_steps` defaults to 50,000.

        Returns:
          A model with the same reward, or a list of them if `risk` is a list.
        """
        is_single = risk is None or isinstance(risk, str)
        risks: Any = [risk] if is_single else risk
        options = {"demos": demos, "extra_data": extra_data, "env": env} | settings
        self.require_convergence()
        models = replan_models(self, risks, transitions, temperature, on_progress, options)
        return models[0] if is_single else models

    def save(self, directory: PathLike) -> None:
        """Writes the model for `load`. On several hosts, process 0 writes.

        Args:
          directory: A path or a bucket's URL that does not hold a model yet.
        """
        if is_primary_process():
            write_model(directory, serialization.to_record(self))

    @functools.cached_property
    def _policy_query(self) -> HostQuery:
        return HostQuery(queries.compute_deterministic_actions, self.agents)

    def _sample_actions(self, *columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        row_count, encoder = len(columns[0]), self.encoders.actions
        seed_indices = rng.integers(len(self.run_info["seeds"]), size=row_count, dtype=np.int32)
        noise = rng.standard_normal(
            (row_count, 1 if encoder.discrete else encoder.size), np.float32
        )
        query = queries.sample_actions
        return queries.apply_in_batches(query, self.agents, *columns, seed_indices, noise)

    def _run_query(
        self, query: Callable[..., Any], observations: Any, actions: Any, group: Any
    ) -> Any:
        columns, is_single = _broadcast_rows(
            *self._encode_pairs(observations, actions), self.encoders.encode_group(group)
        )
        results = queries.apply_in_batches(query, self.agents, *columns)
        return results[0] if is_single else results

    def _encode_pairs(self, observations: Any, actions: Any) -> list[tuple[np.ndarray, bool]]:
        encoders = self.encoders
        return [encoders.observations.encode(observations), encoders.actions.encode(actions)]


def load(
    directory: PathLike,
    *,
    family: type[RewardFamily] | None = None,
    networks: Networks | None = None,
) -> Model:
    """Opens a run or a saved model, of this release or of any earlier one.

    Args:
      directory: A path or a bucket's URL.
      family, networks: The custom components that it was fitted with, if any. Code is never stored.

    Returns:
      The model.
    """
    model = serialization.from_record(Model, read_model(directory), family, networks)
    if not model.converged:
        message = f"{directory}: {format_convergence(model.diagnostics)}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return model


def _broadcast_rows(*encoded: tuple[np.ndarray, bool]) -> tuple[list[np.ndarray], bool]:
    """Repeats single rows to the batches' length, and returns whether all were single rows."""
    lengths = {len(column) for column, is_single in encoded if not is_single}
    if len(lengths) > 1:
        raise DataError(f"the arguments differ in their number of rows: {sorted(lengths)}")
    row_count = max(lengths, default=1)
    columns = [x if len(x) == row_count else np.repeat(x, row_count, axis=0) for x, _ in encoded]
    return columns, not lengths
