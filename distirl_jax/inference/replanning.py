"""`Model.replan`. An exact fit is solved here, and a network model in `training.replanning`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from distirl_jax.config import LEARNED_RISKS
from distirl_jax.data.encoders import NO_GROUPS
from distirl_jax.errors import ConfigError
from distirl_jax.hyperparameters import parse_distortion
from distirl_jax.inference.summary import get_identifiability_warning
from distirl_jax.pytrees import stack_trees, unstack_tree
from distirl_jax.risk import distortion_weights
from distirl_jax.tabular.agent import GroupParameters
from distirl_jax.tabular.histories import read_transitions
from distirl_jax.tabular.likelihood import ExactSolution
from distirl_jax.tabular.planning import get_solution, plan_agent

if TYPE_CHECKING:  # `Model.replan` calls this module.
    from distirl_jax.inference.model import Model, RunInfo


def replan_models(
    model: Model,
    risks: Sequence[str | None],
    transitions: Any,
    temperature: float | None,
    on_progress: Any,
    options: dict[str, Any],
) -> list[Model]:
    """Implements `Model.replan`. `options` are those of its arguments that only networks take."""
    if not risks or len(set(risks)) < len(risks):
        raise ConfigError(f"risk must list one or more distinct risk measures, not {list(risks)}")
    if learned := [risk for risk in risks if risk in LEARNED_RISKS]:
        raise ConfigError(
            f"replanning requires a risk with a level, such as cvar:0.2, not {learned[0]}"
        )
    options = {name: value for name, value in options.items() if value is not None}
    if model.dynamics is None:
        if transitions is not None:
            raise ConfigError("transitions requires a model that was fitted with algorithm=exact")
        if temperature is not None:
            options["temperature"] = temperature
        models = _replan_networks(model, risks, options | {"on_progress": on_progress})
    elif options:
        raise ConfigError(f"an exact fit is replanned without {' or '.join(options)}")
    else:
        models = [_replan_exact_fit(model, risk, transitions, temperature) for risk in risks]
    if any(risks) and (reason := get_identifiability_warning(model.diagnostics)):
        message = f"the effect of a new risk depends on the reward's standard deviation, {reason}"
        warnings.warn(message, stacklevel=3)
    return models


def _replan_networks(
    model: Model, risks: Sequence[str | None], options: dict[str, Any]
) -> list[Model]:
    from distirl_jax.training.replanning import train_replanned_models  # It imports `Model`.

    has_distortion = "distortion" in model.run_info.get("custom_components", ())
    if None in risks and (model.config.group_risk or has_distortion):
        raise ConfigError(
            "the model was fitted with group_risk or a custom distortion, so replanning requires "
            "risk"
        )
    names = [risk or model.config.risk for risk in risks]
    models = train_replanned_models(model, names, **options)
    source = "in a simulator" if "env" in options else "from extra data"
    return [
        dataclasses.replace(x, run_info=_record_changes(x, [f"risk {name} {source}"]))
        for x, name in zip(models, names, strict=True)
    ]


def _record_changes(model: Model, changes: list[str]) -> RunInfo:
    return model.run_info | {"replanned": model.run_info.get("replanned", []) + changes}


def _replan_exact_fit(
    model: Model, risk: str | None, transitions: Any, temperature: float | None
) -> Model:
    config, encoders, dynamics = model.config, model.encoders, model.dynamics
    assert dynamics is not None
    solutions = [get_solution(agent) for agent in unstack_tree(model.agents)]
    structure, changes = solutions[0].structure, []

    if risk is not None:
        # A learned risk may be what selected the algorithm, which must not change with it.
        config = dataclasses.replace(config, algorithm=config.algorithm, risk=risk, group_risk=())
        encoders = dataclasses.replace(encoders, groups=NO_GROUPS)
        solutions = [_replace_risk(solution, risk) for solution in solutions]
        changes.append(f"risk {risk}")
    if transitions is not None:
        if not structure.state_reward:
            raise ConfigError(
                "a state-action reward is confounded with the old transitions; "
                "to replan for new ones, fit with reward_inputs=state"
            )
        edges = read_transitions(transitions, encoders)
        edges = edges.apply_constraints(dynamics.constraints, structure.terminal_mode)
        dynamics = dynamics._replace(transitions=edges)
        changes.append("new transitions")
    if temperature is not None:
        config = dataclasses.replace(config, temperature=temperature)
        encoded_temperature = temperature / encoders.rewards.scale
        solutions = [_replace_temperature(x, encoded_temperature) for x in solutions]
        changes.append(f"temperature {temperature}")

    agents = stack_trees([plan_agent(solution, dynamics.transitions) for solution in solutions])
    return dataclasses.replace(
        model,
        agents=jax.device_put(agents),
        encoders=encoders,
        config=config,
        dynamics=dynamics,
        run_info=_record_changes(model, changes),
        cloned=None,
    )


def _replace_risk(solution: ExactSolution, risk: str) -> ExactSolution:
    """Merges the groups into one, whose temperature is the geometric mean of theirs."""
    weights = distortion_weights(parse_distortion(risk), solution.structure.quantile_count)
    temperatures = np.exp(np.log(solution.group_parameters.temperatures).mean(keepdims=True))
    return solution.replace(
        hyperparameters=solution.hyperparameters.replace(risk_weights=np.float32(weights[None])),
        group_parameters=GroupParameters(temperatures, np.zeros_like(temperatures)),  # type: ignore[arg-type]
        structure=dataclasses.replace(solution.structure, group_count=1),
    )


def _replace_temperature(solution: ExactSolution, temperature: float) -> ExactSolution:
    groups = solution.group_parameters
    temperatures: Any = np.full_like(groups.temperatures, temperature)
    return solution.replace(group_parameters=groups._replace(temperatures=temperatures))
