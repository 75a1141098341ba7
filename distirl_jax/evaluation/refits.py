"""The separate fits behind the diagnostics: on part of the data, or on resampled data."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from distirl_jax.algorithms import exact
from distirl_jax.algorithms.problem import CustomComponents, Problem
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.history_encoders import get_suffixes
from distirl_jax.evaluation.calibration import compute_calibrated_metrics, cross_fit_calibration
from distirl_jax.evaluation.exact_refits import fit_exact_model, sample_bootstrap_fit
from distirl_jax.evaluation.offline import record_untried_actions
from distirl_jax.evaluation.resampling import ResamplingClusters
from distirl_jax.inference.model import Model
from distirl_jax.pytrees import stack_trees
from distirl_jax.storage.run_directory import RunDirectory
from distirl_jax.tabular.agent import FrequencyAgent
from distirl_jax.tabular.frequencies import compute_frequency_policy
from distirl_jax.training.loop import Progress
from distirl_jax.training.options import DiagnosticCallback
from distirl_jax.training.trainer import train_local_model

_MAX_FOLDS = 5
_MAX_THREADS = 4
_SHORT_FIT_DIVISOR, _MIN_SHORT_FIT_STEPS = 5, 1000
# Above this calibrated `temperature_scale`, a policy errs more on new states than on its own.
_MAX_SHORT_FIT_SCALE = 1.25


class FoldFit(NamedTuple):
    """A problem that omits a fold, its model, and its baseline, which may be that model."""

    problem: Problem
    model: Model
    baseline_model: Model


class Refits:
    """Fits of problems derived from one problem.

    Attributes:
      seed: The seed of every refit. It also draws the folds and the bootstrap.
      clusters: The sets of episodes that are split and resampled together.
      folds: Disjoint masks of held-out episodes, shape [episodes] each.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int,
        on_progress: DiagnosticCallback | None = None,
        directory: RunDirectory | None = None,
    ) -> None:
        self.problem, self.seed, self.rng = problem, seed, np.random.default_rng(seed)
        self._on_progress, self._directory = on_progress or (lambda *_: None), directory
        self.clusters = ResamplingClusters.create(problem.demos)
        fraction = problem.config.held_out
        self.folds = self.clusters.split_folds(fraction, self.rng)[:_MAX_FOLDS] if fraction else []

    @functools.cached_property
    def first_fold_fit(self) -> FoldFit:
        """The fits without the first fold: short ones, unless the baseline overfits even then.

        Otherwise further steps change the calibration and the gain little. After overfitting starts
        they make the policy worse on new states, which a short fit would hide.
        """
        problem = self.problem.select_episodes(~self.folds[0])
        if short_problem := shorten_problem(problem):
            baseline_model = self.fit_model("cloning, held out", to_bc_problem(short_problem))
            if not is_overfitted(baseline_model, self.problem.demos.select(self.folds[0])):
                model = self.fit_model("held out", short_problem)
                return FoldFit(short_problem, model, baseline_model)
        model = self.fit_model("held out", problem)
        return FoldFit(problem, model, self.fit_baseline("cloning, held out", problem) or model)

    def evaluate_first_fold(self) -> dict[str, Any]:
        """Returns `diagnostics["held_out"]`: the first fold's metrics, beside the baseline's."""
        problem, model, baseline_model = self.first_fold_fit
        model = record_untried_actions(model, problem)
        test_demos = self.problem.demos.select(self.folds[0])
        metrics = compute_calibrated_metrics(model, baseline_model, test_demos)
        if self._is_shortened(problem):
            metrics["fit_steps"] = problem.config.steps
        return metrics | {"split_by": self.clusters.name}

    def fit_baseline(self, name: str, problem: Problem) -> Model | None:
        """Returns the empirical frequencies or behavior cloning, or None if `problem` is BC."""
        if problem.mdp:
            return build_frequency_model(to_bc_problem(problem))
        if problem.config.algorithm == "bc":
            return None
        return self.fit_model(name, to_bc_problem(problem))

    def run_bootstrap(self) -> dict[str, np.ndarray]:
        """Returns the results of `sample_bootstrap_fit`, stacked over the refits."""
        problem, data = self.problem, exact.prepare_data(self.problem)

        def sample_fit(rng: np.random.Generator) -> dict[str, np.ndarray]:
            weights = self.clusters.sample_bootstrap_weights(problem.demos.episode_lengths, rng)
            return sample_bootstrap_fit(problem, data, weights, rng)

        rngs = self.rng.spawn(problem.config.bootstrap)
        return stack_trees(self.map_in_threads("bootstrap", sample_fit, rngs))

    def fit_model(self, name: str, problem: Problem) -> Model:
        """Fits one seed. A network refit can be long, so it has checkpoints under `name`."""
        if problem.config.spec.solves_mdp:
            model = fit_exact_model(problem, self.seed)
            self._on_progress(name, 1, 1)
            return model

        def report_progress(progress: Progress) -> None:
            self._on_progress(name, progress.step, progress.steps)

        # A checkpoint holds its learning-rate schedule, so fits of different lengths share none.
        key = f"{name}, short" if self._is_shortened(problem) else name
        model = train_local_model(problem, [self.seed], self._directory, key, report_progress)
        return dataclasses.replace(model, run_info={"seeds": model.run_info["seeds"]})

    def map_in_threads[Result](
        self, name: str, function: Callable[[Any], Result], items: Sequence[Any]
    ) -> list[Result]:
        """Applies `function` to each item in threads: one exact fit cannot use several cores."""
        results = [function(items[0])]  # Alone, since it may compile.
        thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
        with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
            for result in pool.map(function, items[1:]):
                results.append(result)
                self._on_progress(name, len(results), len(items))
        return results

    def _is_shortened(self, problem: Problem) -> bool:
        return problem.config.steps < self.problem.config.steps


def shorten_problem(problem: Problem) -> Problem | None:
    """Returns the problem with a fifth of its steps, or None if its comparison needs them all.

    Only a policy that learns from the demonstrated actions, at an annealed rate, converges as fast
    as cloning. A finite task's baseline is counted, so it has no steps to omit. A user
    who sets `held_out`, as a sweep must, compares runs by it, which fits of two lengths would bias.
    """
    config, settings = problem.config, problem.config.used_settings
    steps = max(config.steps // _SHORT_FIT_DIVISOR, _MIN_SHORT_FIT_STEPS)
    is_built_in = config.algorithm == "distirl" and not problem.components.get_supplied()
    is_supervised = settings.get("anchor") and not settings.get("off_policy")
    if not (is_built_in and is_supervised and config.schedule == "cosine") or problem.mdp:
        return None
    if "held_out" in config.explicit_settings:
        return None
    if 2 * steps > config.steps:  # Too little would be saved.
        return None
    return problem.with_config(dataclasses.replace(config, steps=steps))


def is_overfitted(model: Model, test_demos: Demonstrations) -> bool:
    """Returns whether a policy is overconfident on held-out steps, or they are too few to tell."""
    if len(test_demos) < 2:
        return True
    calibration, _ = cross_fit_calibration(model, test_demos)
    return calibration["temperature_scale"] > _MAX_SHORT_FIT_SCALE


def to_bc_problem(problem: Problem) -> Problem:
    """Returns behavior cloning at the problem's sizes, with default settings under any preset."""
    sizes = "steps", "batch_size", "policy_layers", "critic_layers", "history"
    decay = Config().policy_weight_decay
    config = problem.config.copy_settings(*sizes, algorithm="bc", policy_weight_decay=decay)
    networks = problem.components.networks
    components = CustomComponents(networks=networks and networks._replace(reward=None))
    return problem.with_config(config, components=components, extra_data=None)


def build_frequency_model(problem: Problem) -> Model:
    """Returns the empirical-frequency baseline of a finite problem."""
    assert problem.mdp is not None
    action_mask = problem.mdp.action_mask
    suffixes = get_suffixes(problem.encoders.observations)
    policy = compute_frequency_policy(problem.tabular_transitions.count(), action_mask, suffixes)
    log_probs = np.log(policy, out=np.full_like(policy, -np.inf), where=action_mask)
    agents = jax.device_put(stack_trees([FrequencyAgent(log_probs.astype(np.float32))]))  # type: ignore[arg-type]
    return Model(agents, problem.encoders, problem.config, {"seeds": [0]})
