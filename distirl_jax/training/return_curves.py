"""The policy's return in an environment during training, which is only ever logged."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from distirl_jax import pytrees
from distirl_jax.data.encoders import Encoders
from distirl_jax.envs.rollouts import EVALUATION_SEED, open_environments, run_episodes
from distirl_jax.errors import DataError
from distirl_jax.inference.model import Model
from distirl_jax.training.loop import RETURN_METRIC, EvaluationPolicy
from distirl_jax.training.options import RunOptions
from distirl_jax.training.runs import TrainingRun


class ReturnEvaluator:
    """Runs each seed's deterministic policy for one episode in each of `envs`, like `evaluate`."""

    def __init__(self, envs: Sequence[gym.Env], interval: int) -> None:
        self._envs, self._interval = envs, interval
        # A model is queried in the caller's precision, not in that of an algorithm's context.
        self._is_x64 = jax.enable_x64.value

    def build_policy(self, runs: Sequence[TrainingRun]) -> EvaluationPolicy:
        """Returns the loop's hook for `runs`, whose states the loop has concatenated."""
        return EvaluationPolicy(self._interval, functools.partial(self._compute_metrics, runs))

    def _compute_metrics(self, runs: Sequence[TrainingRun], states: Any) -> dict[str, np.ndarray]:
        per_run = pytrees.split_tree(states, len(runs))
        with jax.enable_x64(self._is_x64):
            models = [
                Model(agents, run.problem.encoders, run.problem.config, {})
                for run, run_states in zip(runs, per_run, strict=True)
                for agents in pytrees.split_tree(run.build_agents(run_states), len(run.seeds))
            ]
            groups = runs[0].problem.encoders.groups.labels.tolist()
            names = [f"{RETURN_METRIC}/{x}" for x in groups] if len(groups) > 1 else [RETURN_METRIC]
            return {
                name: np.array([self._compute_mean_return(model, group) for model in models])
                for name, group in zip(names, groups, strict=True)
            }

    def _compute_mean_return(self, model: Model, group: str) -> float:
        """Returns NaN if the policy cannot act, since an evaluation must not end the training."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model.agents)):
            return np.nan
        act = functools.partial(model.act, group=group)
        try:
            episodes = run_episodes(act, self._envs, EVALUATION_SEED, model.build_state)
        except DataError as error:
            message = f"{RETURN_METRIC} is NaN where the policy cannot act in eval_env: {error}"
            warnings.warn(message, stacklevel=1)
            return np.nan
        return float(np.mean([sum(episode.rewards) for episode in episodes]))


@contextlib.contextmanager
def open_evaluator(options: RunOptions, encoders: Encoders) -> Iterator[ReturnEvaluator | None]:
    """Creates the environments of `options.eval_env`, if it is set, and checks their spaces."""
    if options.eval_env is None:
        yield None
        return
    with open_environments(options.eval_env, options.eval_episodes, encoders) as envs:
        yield ReturnEvaluator(envs, options.eval_every)
