"""`Problem`: demonstrations, settings and custom components, as an algorithm receives them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from distirl_jax.algorithms.optimizers import Optimizer
from distirl_jax.algorithms.state import Loss, Update
from distirl_jax.algorithms.structure import Structure
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import NO_GROUPS, Encoders
from distirl_jax.data.replay import ReplayBuffer, ReplayShape
from distirl_jax.distributions import RewardFamily
from distirl_jax.hyperparameters import TRACED_SETTINGS, Hyperparameters
from distirl_jax.networks import Networks
from distirl_jax.risk import Distortion
from distirl_jax.settings import DiagnosticsSettings, get_setting_names
from distirl_jax.tabular.counts import TabularTransitions
from distirl_jax.tabular.features import RewardFeatures
from distirl_jax.tabular.mdp import TabularMDP
from distirl_jax.tabular.structure import TabularStructure
from distirl_jax.tabular.transitions import Dynamics

# The settings that can differ between runs of one compiled program.
_PER_RUN_SETTINGS = (
    TRACED_SETTINGS - {"steps"} | get_setting_names(DiagnosticsSettings) | {"preset"}
)
# Each run steps this many environments, or the next multiple of its number of groups.
MIN_ENV_COUNT = 10


class CustomComponents(NamedTuple):
    """The user's replacements for built-in components. `fit` describes them."""

    family: type[RewardFamily] | None = None
    distortion: Distortion | None = None
    networks: Networks | None = None
    optimizer: Optimizer | None = None
    critic_loss: Loss | None = None
    policy_loss: Loss | None = None
    reward_loss: Loss | None = None
    update: Update | None = None

    def get_supplied(self) -> dict[str, Any]:
        """Returns the components that are not None, by name."""
        return {name: value for name, value in self._asdict().items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything that determines a fit except its seeds. `build_problems` validates it.

    Attributes:
      mdp: What is known of the transitions, if states and actions are finite.
      extra_data: Transitions of any quality, without rewards or groups.
      features: What the reward is linear in, if it is not a table.
      test_data: The user's own held-out episodes.
      state_coordinates: Each state's [x, y] or None, for the report.
      padded_row_count: If set, the dataset is padded to this length to reuse a compiled program.
      simulator: The `training.simulator.Simulator` that fills the replay buffer, if there is one.
    """

    demos: Demonstrations
    config: Config
    encoders: Encoders
    mdp: TabularMDP | None = None
    components: CustomComponents = CustomComponents()  # noqa: RUF009 (immutable)
    extra_data: Demonstrations | None = None
    features: RewardFeatures | None = None
    test_data: Demonstrations | None = None
    state_coordinates: list[list[float] | None] | None = None
    padded_row_count: int | None = None
    simulator: Any = None
    _data_results: dict[Hashable, Any] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    @functools.cached_property
    def structure(self) -> Structure:
        """The networks and the objective."""
        components = self.components
        return Structure.create(self.config, self.encoders, components.family, components.networks)

    @functools.cached_property
    def tabular_structure(self) -> TabularStructure:
        """The sizes of an exact fit."""
        return TabularStructure.create(self.config, self.encoders, self.components.family)

    @functools.cached_property
    def hyperparameters(self) -> Hyperparameters:
        """The traced settings."""
        return Hyperparameters.create(self.config, self.encoders, self.components.distortion)

    @functools.cached_property
    def tabular_transitions(self) -> TabularTransitions:
        """The demonstrations as indices, if states and actions are finite."""
        return TabularTransitions.create(self.demos, self.encoders)

    @functools.cached_property
    def dynamics(self) -> Dynamics | None:
        """The transitions that the algorithm plans with, if it solves an MDP."""
        if self.mdp is None or not self.config.spec.solves_mdp:
            return None
        return self.mdp.build_dynamics(
            self.tabular_transitions, self.tabular_structure.terminal_mode
        )

    @property
    def assumes_goal(self) -> bool:
        """Whether termination is taken for the goal only because most episodes terminate."""
        config, demos = self.config, self.demos
        if "termination" not in config.spec.settings or self.encoders.finite:
            return False
        is_unmarked = config.absorbing and config.termination == "auto" and demos.successes is None
        return is_unmarked and 2 * int(demos.terminals.sum()) > demos.num_episodes

    @property
    def group_risks(self) -> list[str]:
        """The name of each group's risk measure."""
        default = "custom" if self.components.distortion else self.config.risk
        overrides = dict(self.config.group_risk)
        return [overrides.get(name, default) for name in self.encoders.groups.labels]

    @property
    def compilation_key(self) -> Hashable:
        """Problems on the same data with equal keys share one program and one dataset."""
        if self.config.spec.solves_mdp or (self.mdp and self.config.use_rewards):
            return self.config  # Its data holds estimates that depend on all of the settings.
        settings = self.config.used_settings
        static_settings = [item for item in settings.items() if item[0] not in _PER_RUN_SETTINGS]
        return *static_settings, self.structure

    @property
    def replay_shape(self) -> ReplayShape:
        """The shape of a run's replay buffer, which has at most `config.env_steps` rows."""
        group_count = self.encoders.groups.size
        env_count = group_count * math.ceil(MIN_ENV_COUNT / group_count)
        return ReplayShape(self.config.env_steps // env_count, env_count)

    def create_replay_buffer(self) -> ReplayBuffer | None:
        """Returns one run's empty replay buffer, or None if training has no simulator."""
        if not self.config.env_steps:
            return None
        has_rewards = self.config.spec.requires_environment
        return ReplayBuffer.create(self.replay_shape, self.encoders, has_rewards=has_rewards)

    def compute_once[Result](self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Returns `function(self, *arguments)`, which may read only the data, encoders and MDP.

        The problems that derive from one another, as those of a sweep do, share the result.
        """
        inputs = self.demos, self.extra_data, self.encoders, self.mdp
        key = function, arguments, *map(id, inputs)
        if key not in self._data_results:
            # Holding the inputs keeps their ids from being reused.
            self._data_results[key] = function(self, *arguments), inputs
        return self._data_results[key][0]

    def with_config(self, config: Config, **changes: Any) -> Self:
        """Returns the problem with other settings, and with any other fields changed."""
        return dataclasses.replace(self, config=config, **changes)

    def select_episodes(self, mask: np.ndarray) -> Self:
        """Returns the problem on the episodes that `mask` marks, shape [episodes]."""
        row_count = self.padded_row_count or len(self.demos)
        demos = self.demos.select(mask)
        mdp = self.mdp and self.mdp.restrict_to(demos)
        return dataclasses.replace(self, demos=demos, mdp=mdp, padded_row_count=row_count)

    def merge_groups(self) -> Self:
        """Returns the problem with every episode in one group."""
        demos = dataclasses.replace(self.demos, groups=None)
        encoders = dataclasses.replace(self.encoders, groups=NO_GROUPS)
        return dataclasses.replace(self, demos=demos, encoders=encoders)
