"""A model's returns in an environment."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from distirl_jax.envs.rollouts import EVALUATION_SEED, EnvFactory, open_environments, run_episodes
from distirl_jax.errors import DataError
from distirl_jax.evaluation.statistics import (
    compute_bootstrap_interval,
    compute_interquartile_mean,
    compute_trimmed_mean,
)
from distirl_jax.inference.model import Model
from distirl_jax.validation import Fraction, PositiveInt, Seed, validate


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Undiscounted returns in an environment.

    Attributes:
      returns: Of each seed's own policy, shape [seeds, episodes].
      pooled_returns: Of the pooled policy, shape [episodes].
      unsafe_fractions: Each seed's fraction of steps with a true `info["unsafe"]`, shape [seeds].
        None if the environment does not report that key.
      seeds: The training seed of each row of `returns`.
    """

    returns: np.ndarray
    pooled_returns: np.ndarray
    unsafe_fractions: np.ndarray | None = None
    seeds: Sequence[int] = ()

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval for `mean`, over seeds and episodes."""
        return compute_bootstrap_interval(np.mean, self.returns)

    @property
    def iqm(self) -> float:
        """The interquartile mean of `returns`."""
        return compute_interquartile_mean(self.returns)

    def cvar(self, alpha: float = 0.05) -> float:
        """Returns the mean of the lowest fraction `alpha` of `returns`."""
        return compute_trimmed_mean(self.returns, 0.0, validate("alpha", alpha, Fraction))

    def summary(self) -> str:
        """Formats the returns as text, starting with their mean."""
        seed_count, episode_count = self.returns.shape
        scope = f"{episode_count:,} episode(s)"
        if seed_count > 1:
            scope += f" of each of {seed_count:,} seeds"
        lines = [f"Mean return: {self.mean:.1f}, over {scope}"]
        if self.returns.size > 1:
            lines.append("  95% interval of the mean: {:.1f} to {:.1f}".format(*self.interval))
            lines.append(f"  Standard deviation: {self.returns.std():.1f}")
            lines.append(f"  Interquartile mean (IQM): {self.iqm:.1f}")
            lines.append(f"  Mean of the worst 5% (CVaR): {self.cvar(0.05):.1f}")
        if self.unsafe_fractions is not None:
            lines.append(f"  Unsafe steps: {self.unsafe_fractions.mean():.1%}")
        if seed_count == 1:
            return "\n".join(lines)
        names = [f"seed {seed}" for seed in self.seeds or range(seed_count)]
        lines.append(f"{'Policy':16}{'Mean return':>12}{'Standard deviation':>20}")
        policies = zip([*names, "seeds pooled"], [*self.returns, self.pooled_returns], strict=True)
        lines += [f"{name:16}{x.mean():12.1f}{x.std():20.1f}" for name, x in policies]
        return "\n".join(lines)


def evaluate(
    model: Model,
    env: EnvFactory,
    *,
    episodes: int = 20,
    seed: int = EVALUATION_SEED,
    group: str | None = None,
) -> Evaluation:
    """Runs the deterministic policy of each seed, and the pooled one, in an environment.

    Args:
      model: The model to evaluate.
      env: A Gymnasium id, or a function that creates the environment.
      episodes: Number of episodes for each policy.
      seed: Every policy's episodes are reset with the seeds `seed`, `seed + 1` and so on.
      group: The group whose policy acts, if the model has several.

    Returns:
      The returns and their statistics.
    """
    model.require_convergence()
    validate("episodes", episodes, PositiveInt)
    validate("seed", seed, Seed)
    with open_environments(env, episodes, model.encoders) as envs:

        def run_policy(policy: Model) -> np.ndarray:
            try:
                act = functools.partial(policy.act, group=group)
                rollouts = run_episodes(act, envs, seed, policy.build_state)
            except DataError as error:
                raise DataError(f"the model cannot act in this environment: {error}") from None
            return np.transpose([(sum(x.rewards), sum(x.unsafe), len(x.unsafe)) for x in rollouts])

        per_seed = np.stack([run_policy(member) for member in model.members], axis=1)
        returns, unsafe_counts, flag_counts = per_seed
        pooled_returns = run_policy(model)[0] if len(returns) > 1 else returns[0]
    fractions = unsafe_counts.sum(axis=1) / flag_counts.sum(axis=1) if flag_counts.any() else None
    return Evaluation(returns, pooled_returns, fractions, model.run_info["seeds"])
