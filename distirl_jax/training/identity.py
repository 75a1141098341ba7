"""A run's identity: everything that determines its result, and that resuming must not change."""

import dataclasses
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from distirl_jax.algorithms.optimizers import fingerprint_optimizer
from distirl_jax.algorithms.problem import Problem
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.networks import Networks
from distirl_jax.storage import migrations
from distirl_jax.storage.records import FORMAT_VERSION
from distirl_jax.storage.remote import open_directory
from distirl_jax.storage.run_directory import read_run_identity
from distirl_jax.training.options import RunOptions

# The encoders hold the spaces. Training reads no other field of `Demonstrations`.
_FINGERPRINTED_FIELDS = (
    *("observations", "actions", "next_observations", "terminals", "has_next", "episode_starts"),
    *("groups", "subjects", "bouts", "gaps"),
)
_TEST_DATA_FIELDS = (*_FINGERPRINTED_FIELDS, "rewards", "successes")


def build_run_identity(
    problem: Problem, options: RunOptions, stored: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Builds the contents of a run's `start.json`.

    Args:
      problem: The run's problem.
      options: Supplies the seeds.
      stored: The identity of the run that is being resumed. The result then has that run's format,
        and only the entries that it recorded.

    Returns:
      Plain data.
    """
    components, coordinates = problem.components, problem.state_coordinates
    format_version = stored["format_version"] if stored else FORMAT_VERSION
    risk_weights = problem.hyperparameters.risk_weights
    identity = {
        "format_version": format_version,
        "sweep": None,
        "seed": options.seed,
        "seeds": options.seeds,
        **problem.config.used_settings,
        "custom_components": {
            k: _describe_component(x) for k, x in components.get_supplied().items()
        },
        "optimizer": components.optimizer and fingerprint_optimizer(components.optimizer),
        "distortion": components.distortion and zlib.crc32(risk_weights.tobytes()),
        "features": problem.features and problem.features.compute_digests(),
        "test_data": problem.test_data and _hash_test_data(problem.test_data),
        "state_coordinates": coordinates and zlib.crc32(json.dumps(coordinates).encode()),
        "env": problem.simulator and problem.simulator.name,
        "episodes": problem.demos.num_episodes,
        "data_fingerprint": compute_data_fingerprint(problem, format_version),
    }
    if "group_risk" in identity:
        identity["group_risk"] = dict(problem.config.group_risk)
    if stored is None or format_version == FORMAT_VERSION:
        return identity
    return {name: value for name, value in identity.items() if name in stored}


def restore_stored_defaults(configs: Mapping[str, Config], options: RunOptions) -> list[Config]:
    """Gives a resumed run of an earlier release the defaults that it was started with.

    Args:
      configs: The config of each run, by the name of its subdirectory in `options.out`.
      options: Says whether, and where, a run is resumed.

    Returns:
      `configs`, with those defaults as explicit settings where today's differ.
    """
    root_identity = read_resumed_identity(options)
    if root_identity is None or root_identity["format_version"] == FORMAT_VERSION:
        return list(configs.values())
    assert options.out is not None
    root, first = open_directory(options.out), next(iter(configs.values()))
    restored = []
    for name, config in configs.items():
        stored = read_run_identity(root / name)
        if stored is None:
            # It has not started. The sweep's identity records the defaults of its first config.
            shared = config.used_settings.items() & first.used_settings.items()
            stored = {k: x for k, x in root_identity.items() if k in dict(shared)}
        restored.append(_replace_defaults(config, stored))
    return restored


def read_resumed_identity(options: RunOptions) -> dict[str, Any] | None:
    """Returns the stored identity of the run or sweep that `options` resumes, if there is one."""
    return read_run_identity(options.out) if options.resume and options.out else None


def _replace_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    names = config.used_settings.keys() - config.explicit_settings - {"preset", "algorithm"}
    # Building a config converts the JSON values to the types of the fields.
    parsed = dataclasses.replace(config, **{x: stored[x] for x in names if x in stored})
    changes = {x: getattr(parsed, x) for x in names if getattr(parsed, x) != getattr(config, x)}
    return dataclasses.replace(config, **changes)


def compute_data_fingerprint(problem: Problem, format_version: int = FORMAT_VERSION) -> str:
    """Returns a SHA-256 of everything that a fit reads from the data and the transitions."""
    return problem.compute_once(_hash_data, format_version)


def _hash_data(problem: Problem, format_version: int) -> str:
    fields = _FINGERPRINTED_FIELDS + (("rewards",) if problem.encoders.rewards.recorded else ())
    columns = [
        {name: getattr(data, name) for name in fields}
        for data in (problem.demos, problem.extra_data)
        if data is not None
    ]
    mdp = problem.mdp and (problem.mdp.impossible, problem.mdp.known_transitions)
    encoders = migrations.downgrade_encoders(problem.encoders.to_json(), format_version)
    return _hash_arrays(jax.tree.leaves((columns, mdp)), prefix=json.dumps(encoders).encode())


def _hash_test_data(test_data: Demonstrations) -> str:
    return _hash_arrays(jax.tree.leaves([getattr(test_data, x) for x in _TEST_DATA_FIELDS]))


def _hash_arrays(arrays: Iterable[Any], prefix: bytes = b"") -> str:
    digest = hashlib.sha256(prefix)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _describe_component(component: Any) -> str:
    """Names a function or a class. Networks also show their attributes, but not their addresses."""
    if isinstance(component, Networks):
        return " ".join(re.sub(r" at 0x\w+|# attributes", "", repr(component)).split())
    return getattr(component, "__name__", type(component).__name__)
