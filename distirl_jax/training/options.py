"""`RunOptions`: how problems are trained, as opposed to what is learned."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from annotated_types import Le

from distirl_jax.errors import ConfigError
from distirl_jax.storage.paths import PathLike
from distirl_jax.storage.records import Command
from distirl_jax.validation import PositiveInt, Seed, require_extra, validate

if TYPE_CHECKING:  # The command line validates its options before it imports JAX.
    from distirl_jax.envs.rollouts import EnvFactory
    from distirl_jax.training.loop import ProgressCallback

_MAX_SEEDS = 100_000
# Each episode has an environment of its own.
_MAX_EVAL_EPISODES = 1000
_INTEGER_OPTIONS = {
    "seeds": Annotated[PositiveInt, Le(_MAX_SEEDS)],
    "seed": Seed,
    "checkpoint_every": PositiveInt,
    "eval_every": PositiveInt,
    "eval_episodes": Annotated[PositiveInt, Le(_MAX_EVAL_EPISODES)],
    "devices": PositiveInt | None,
    "slice_size": PositiveInt | None,
}

# Called with a diagnostic's name, its completed work and its total work.
type DiagnosticCallback = Callable[[str, int, int], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments of `fit` with the same names, and `sweep`'s `slice_size`, validated."""

    seeds: int = 1
    seed: int = 0
    out: PathLike | None = None
    checkpoint_every: int = 1000
    resume: bool = False
    devices: int | None = None
    parallel: str = "seeds"
    slice_size: int | None = None
    on_progress: ProgressCallback | None = None
    on_check: DiagnosticCallback | None = None
    command: Command | None = None
    wandb_project: str | None = None
    eval_env: EnvFactory | None = None
    eval_every: int = 1000
    eval_episodes: int = 5

    def __post_init__(self) -> None:
        for name, annotation in _INTEGER_OPTIONS.items():
            # This also converts NumPy integers, which JSON cannot store.
            object.__setattr__(self, name, validate(name, getattr(self, name), annotation))
        if self.resume and self.out is None:
            raise ConfigError("resume requires out, the directory of the run")
        if not (isinstance(self.eval_env, str | None) or callable(self.eval_env)):
            raise ConfigError(
                "eval_env must be a Gymnasium id or a function that creates the environment, "
                f"not {type(self.eval_env).__name__}"
            )
        if validate("wandb_project", self.wandb_project, str | None):
            require_extra("wandb", "wandb_project")

    @property
    def seed_range(self) -> range:
        """The seeds of each problem's runs."""
        return range(self.seed, self.seed + self.seeds)
