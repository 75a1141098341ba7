"""`TrainingRun`: one problem's states, checkpoints and diverged seeds while it trains."""

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import numpy as np

from distirl_jax.algorithms.base import Algorithm
from distirl_jax.algorithms.problem import Problem
from distirl_jax.errors import DivergenceError
from distirl_jax.inference.diagnostics import Diagnostics
from distirl_jax.inference.model import Model, RunInfo
from distirl_jax.pytrees import map_on_host
from distirl_jax.storage.run_directory import MAIN_FIT, RunDirectory
from distirl_jax.training.loop import RETURN_METRIC, Progress

_create_key = jax.jit(jax.random.key)


def init_states(algorithm: Algorithm, problem: Problem, data: Any, seeds: Sequence[int]) -> Any:
    """Returns the algorithm's initial states, stacked over `seeds`."""
    # Not vmapped, so that every number of seeds shares one program and no constant compiles.
    states = [algorithm.init(_create_key(np.uint32(seed)), problem, data) for seed in seeds]
    return map_on_host(lambda *leaves: np.stack(leaves), *states)


class TrainingRun:
    """All seeds of one problem, from the start or from the last checkpoint in `directory`.

    Attributes:
      states: The training states, stacked over seeds.
      first_step: The step from which this process trains.
      checkpoint_metadata: Plain data that is saved with each checkpoint: the elapsed `seconds`, the
        last `metrics` and, in `diverged`, the step at which each seed stopped being finite.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        problem: Problem,
        data: Any,
        seeds: Sequence[int],
        directory: RunDirectory | None,
        checkpoint_name: str = MAIN_FIT,
    ) -> None:
        self.algorithm, self.problem, self.data = algorithm, problem, data
        self.seeds, self.directory = list(seeds), directory
        self.states = init_states(algorithm, problem, data, seeds)
        self.checkpoint_metadata: dict[str, Any] = {}
        if directory:
            self.checkpoints = directory.get_checkpoints(checkpoint_name)
            self.states = self.checkpoints.restore(self.states)
            self.checkpoint_metadata = self.checkpoints.metadata
        self.first_step = int(np.asarray(self.states.step)[0])
        # The keys are text, as JSON stores them.
        self._divergence_steps: dict[str, int] = self.checkpoint_metadata.setdefault("diverged", {})
        self._start_time = time.perf_counter() - self.checkpoint_metadata.get("seconds", 0.0)

    @property
    def has_finite_seed(self) -> bool:
        """Whether any seed has not diverged."""
        return len(self._divergence_steps) < len(self.seeds)

    def record_progress(self, progress: Progress) -> None:
        """Records the elapsed time, the latest metrics and any seed that has diverged."""
        # A return that is not finite says nothing about the training, and is not recorded.
        training_metrics = (
            x for k, x in progress.metrics.items() if not k.startswith(RETURN_METRIC)
        )
        self._record_nonfinite_seeds(training_metrics, progress.step)
        self.checkpoint_metadata["seconds"] = time.perf_counter() - self._start_time
        self.checkpoint_metadata["metrics"] = {
            str(seed): {
                name: float(values[index])
                for name, values in progress.metrics.items()
                if np.isfinite(values[index])
            }
            for index, seed in enumerate(self.seeds)
            if str(seed) not in self._divergence_steps
        }

    def build_agents(self, states: Any) -> Any:
        """Returns the agents of this run's `states`, stacked over seeds, in NumPy arrays."""
        return jax.device_get(self.algorithm.build_agents(states, self.problem, self.data))

    def build_model(self) -> Model:
        """Returns the model of the seeds that stayed finite, or raises `DivergenceError`."""
        problem = self.problem
        self._require_finite_seed()
        agents = self.build_agents(self.states)
        self._record_nonfinite_seeds(jax.tree.leaves(agents), problem.config.steps)
        self._require_finite_seed()
        diverged = [{"seed": int(x), "step": step} for x, step in self._divergence_steps.items()]
        for entry in diverged:
            warnings.warn(
                "seed {seed} diverged by step {step} and is excluded".format(**entry), stacklevel=1
            )
        is_finite = ~np.isin(self.seeds, [entry["seed"] for entry in diverged])
        agents = jax.device_put(jax.tree.map(lambda leaf: leaf[is_finite], agents))
        run_info = RunInfo(seeds=np.array(self.seeds)[is_finite].tolist(), diverged=diverged)
        diagnostics = cast(Diagnostics, self.algorithm.diagnose(self.states, problem, self.data))
        return Model(
            agents, problem.encoders, problem.config, run_info, diagnostics, problem.dynamics
        )

    def _record_nonfinite_seeds(self, arrays: Iterable[np.ndarray], step: int) -> None:
        for array in arrays:
            is_finite = np.isfinite(array).reshape(len(self.seeds), -1).all(axis=1)
            for seed in np.array(self.seeds)[~is_finite].tolist():
                self._divergence_steps.setdefault(str(seed), step)

    def _require_finite_seed(self) -> None:
        if not self.has_finite_seed:
            step = max(self._divergence_steps.values())
            raise DivergenceError(f"every seed diverged by step {step}; lower the learning rates")
