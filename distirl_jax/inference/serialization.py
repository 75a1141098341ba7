"""Converts between a `Model` and the plain `ModelRecord` that `storage` reads and writes."""

import dataclasses
import importlib.metadata
import sys
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

import distirl_jax
from distirl_jax.agents import PolicyAgent, SoftValue
from distirl_jax.algorithms.agent import NetworkAgent
from distirl_jax.algorithms.structure import Structure
from distirl_jax.config import Config, restore_config
from distirl_jax.data.coverage import DataCoverage
from distirl_jax.data.encoders import Encoders
from distirl_jax.distributions import FAMILIES, RewardFamily
from distirl_jax.errors import RunError
from distirl_jax.hyperparameters import Hyperparameters
from distirl_jax.inference.diagnostics import Diagnostics
from distirl_jax.networks import Networks
from distirl_jax.pytrees import format_path, from_arrays, to_arrays
from distirl_jax.storage.records import FORMAT_VERSION, ModelRecord
from distirl_jax.tabular.agent import ExactAgent, FrequencyAgent, GroupParameters
from distirl_jax.tabular.structure import TabularStructure
from distirl_jax.tabular.transitions import Dynamics

if TYPE_CHECKING:  # `Model.save` calls this module.
    from distirl_jax.inference.model import Model

_LIBRARIES = ("jax", "flax", "optax", "distrax", "orbax-checkpoint", "numpy")


def to_record(model: Model) -> ModelRecord:
    """Returns everything that is stored of `model`."""
    versions = {"distirl_jax": distirl_jax.__version__, "python": sys.version.split()[0]}
    description = {
        "format_version": FORMAT_VERSION,
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "run_info": model.run_info,
        "config": dataclasses.asdict(model.config),
        "explicit_settings": list(model.config.explicit_settings),
        "agent": type(model.agents).__name__,
        "custom_family": _get_custom_family_name(model),
        "custom_networks": _get_custom_network_names(model.agents),
        "encoders": model.encoders.to_json(),
    }
    return ModelRecord(
        description=description,
        weights=to_arrays(model.agents),
        diagnostics=dict(model.diagnostics),
        dynamics=model.dynamics and model.dynamics.to_arrays(),
        coverage=model.coverage and model.coverage._asdict(),
        baseline=to_record(model.cloned) if model.cloned else None,
    )


def from_record(
    model_class: type[Model],
    record: ModelRecord,
    family: type[RewardFamily] | None = None,
    networks: Networks | None = None,
) -> Model:
    """Rebuilds a model. Of `family` and `networks`, it uses those that it was fitted with."""
    description = record.description
    config = restore_config(description["config"], description["explicit_settings"])
    encoders = Encoders.from_json(description["encoders"])
    components = _select_components(description, family, networks or Networks())
    template = _build_template(description["agent"], config, encoders, *components)
    _require_matching_weights(record.weights, template, len(description["run_info"]["seeds"]))
    return model_class(
        agents=jax.device_put(from_arrays(record.weights, template)),
        encoders=encoders,
        config=config,
        run_info=description["run_info"],
        diagnostics=cast(Diagnostics, record.diagnostics),
        dynamics=Dynamics.from_arrays(record.dynamics) if record.dynamics else None,
        coverage=DataCoverage(**record.coverage) if record.coverage else None,  # type: ignore[arg-type]
        cloned=record.baseline and from_record(model_class, record.baseline, family, networks),
    )


def _get_custom_family_name(model: Model) -> str | None:
    if "reward" not in model.learned or model.reward_family is FAMILIES[model.config.reward_family]:
        return None
    return model.reward_family.__qualname__


def _get_custom_network_names(agents: PolicyAgent) -> dict[str, str]:
    if not isinstance(agents, NetworkAgent):
        return {}
    bodies = agents.structure.networks.custom_bodies._asdict()
    return {name: type(body).__qualname__ for name, body in bodies.items() if body is not None}


def _select_components(
    description: dict[str, Any], family: type[RewardFamily] | None, networks: Networks
) -> tuple[type[RewardFamily] | None, Networks]:
    family_name, network_names = description["custom_family"], description["custom_networks"]
    if family_name and family is None:
        raise RunError(f"the model has a custom reward family: use load(..., family={family_name})")
    if any(getattr(networks, name) is None for name in network_names):
        arguments = ", ".join(f"{name}={module}(...)" for name, module in network_names.items())
        raise RunError(
            f"the model has custom networks: use load(..., networks=Networks({arguments}))"
        )
    bodies = Networks(**{name: getattr(networks, name) for name in network_names})
    return family if family_name else None, bodies


def _build_template(
    agent_name: str,
    config: Config,
    encoders: Encoders,
    family: type[RewardFamily] | None,
    networks: Networks,
) -> PolicyAgent:
    """Returns one seed's agent, with the right structure and shapes but without values."""

    def build_leaf(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.float32)

    def build_hyperparameters() -> Hyperparameters:
        return Hyperparameters.create(config, encoders)

    if agent_name == NetworkAgent.__name__:
        structure = Structure.create(config, encoders, family, networks)
        return jax.eval_shape(
            lambda: NetworkAgent.create(jax.random.key(0), structure, build_hyperparameters())
        )
    sizes = TabularStructure.create(config, encoders, family)
    shape = sizes.group_count, sizes.state_count, sizes.action_count
    if agent_name == FrequencyAgent.__name__:
        return FrequencyAgent(build_leaf(*shape))
    per_group = build_leaf(sizes.group_count)
    return ExactAgent(
        hyperparameters=jax.eval_shape(build_hyperparameters),
        reward_table=build_leaf(*sizes.reward_table_shape),
        choice_offsets=build_leaf(*shape[1:]),
        action_values=build_leaf(*shape),
        value_quantiles=build_leaf(*shape, sizes.quantile_count),
        entropy_bonuses=build_leaf(*shape),
        value_offsets=SoftValue(per_group, per_group),
        action_mask=build_leaf(*shape[1:]),
        group_parameters=GroupParameters(per_group, per_group),
        structure=sizes,
    )


def _require_matching_weights(
    weights: dict[str, np.ndarray], template: PolicyAgent, seed_count: int
) -> None:
    expected = {
        format_path(path): (seed_count, *leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(template)
    }
    actual = {name: array.shape for name, array in weights.items()}
    for name in sorted(expected.keys() | actual.keys()):
        if actual.get(name) != expected.get(name):
            raise RunError(
                f"the model is damaged, or its custom components differ: weight {name} has shape "
                f"{actual.get(name)}, expected {expected.get(name)}"
            )
