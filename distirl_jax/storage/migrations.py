"""All knowledge of storage formats 1 to 3. Other modules see only the current one.

The constants here describe released files, so they never follow the package's own defaults.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from distirl_jax.data.arrays import get_arrays_by_key
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.episode_matching import HASH_FUNCTIONS
from distirl_jax.storage.directories import Directory, translate_storage_errors
from distirl_jax.storage.records import FORMAT_VERSION, Arrays, ModelRecord

# The settings that a later format added, with the values that reproduce the earlier behaviour.
_ADDED_SETTINGS = {
    "reward_inputs": "state_action",
    "use_rewards": False,
    "held_out": 0.2,
    "bootstrap": 20,
    "reward_objective": "dominance",
    "critic_objective": "quantile",
    "precision": "float32",
    "uncertainty_weight": 10.0,
    "history": 1,
    "partial_pooling": False,
    "dominance_margin": 0.0,
    "gradient_penalty": 0.0,
    "smooth_reward": False,
    "residual_critic": False,
    "entropy_scale": 1.0,
    "termination": "auto",
    "momentum": 0.9,
    "off_policy": False,
}
# From the old name to the current one.
_ENCODER_NAMES = {
    "Labels": "LabelEncoder",
    "Standardised": "StandardScaler",
    "Bounded": "ActionScaler",
    "RewardUnits": "RewardScaler",
    "two_valued": "binary_dimensions",
    "centre": "mean",
    "unit": "scale",
    "reach": "half_range",
}
_ARCHIVE_NAMES = {
    "centres": "centroids",
    "centre_keys": "centroid_label_codes",
    "keys": "label_codes",
    "final": "terminal_states",
    "ending_chances": "termination_probabilities",
}
_PYTREE_PATH_NAMES = {
    "hyper": "hyperparameters",
    "baseline": "value_offsets",
    "total": "value",
    "bonus": "entropy_bonus",
    "possible": "action_mask",
    "attitudes": "group_parameters",
    "levels": "risk_levels",
    "ending": "terminal_value",
    "Trunk_0": "body",
}
# Exact fits were stored as flax tables, whose entries were divided by this.
_TABLE_GAIN = 10.0
_ADDED_HYPERPARAMETERS = ("dominance_margin", "gradient_penalty", "entropy_scale", "momentum")
# With continuous actions, termination counted as the goal if this fraction of the episodes
# terminated. It then earned this many prior scales for each step of the horizon.
_GOAL_TERMINATION_FRACTION, _GOAL_REWARD = 0.9, 2.0
_INITIAL_TERMINATION_LOGIT = -4.0
# The quantile family had 8 outputs. With zeros in the 14 that now follow them, it is unchanged.
_QUANTILE_OUTPUT_COUNT, _ADDED_QUANTILE_OUTPUT_COUNT = 8, 14
_HASH_FUNCTION = "sampled_word_sum"


def has_diagnostics_file(format_version: int) -> bool:
    """Returns whether models of `format_version` have a `diagnostics.json`."""
    return format_version > 1


def migrate_model(record: ModelRecord) -> ModelRecord:
    """Converts a stored model to the current format, so that it gives the same answers.

    Args:
      record: A model of any format version.

    Returns:
      The record with the current names and shapes, or `record` itself if it has them already.
    """
    if record.description["format_version"] == FORMAT_VERSION:
        return record
    description = migrate_description(record.description)
    weights = _rename_pytree_paths(record.weights)
    if description["config"]["reward_family"] == "quantile" and not description["custom_family"]:
        heads = [f"reward.network.params.{name}" for name in ("kernel", "bias", "table")]
        if description["agent"] == "ExactAgent":
            heads.append("reward.terminal_value")
        weights |= {path: _add_quantile_outputs(weights[path]) for path in heads if path in weights}
    seed_count = len(description["run_info"]["seeds"])
    for name in _ADDED_HYPERPARAMETERS:
        weights[f"hyperparameters.{name}"] = np.full(seed_count, _ADDED_SETTINGS[name], np.float32)
    if description["agent"] == "ExactAgent":
        weights = _migrate_exact_weights(weights)
    else:
        weights |= _migrate_network_weights(weights, description)
    if "critic.params.table" in weights and "action_mask" not in weights:
        # In format 1 every action was possible. Axes: [seeds, groups, states, actions, outputs].
        weights["action_mask"] = np.ones_like(weights["critic.params.table"][:, 0, ..., 0], bool)
    return record._replace(
        description=description,
        weights=weights,
        dynamics=record.dynamics and _rename_keys(record.dynamics, _ARCHIVE_NAMES),
        coverage=record.coverage and _migrate_coverage(record.coverage),
    )


def migrate_checkpoint(arrays: Arrays, template: Mapping[str, np.ndarray]) -> Arrays:
    """Converts a training checkpoint to the current format.

    Args:
      arrays: The checkpoint's arrays by their path.
      template: Those of a freshly initialized state, which supplies what older formats lack.

    Returns:
      Arrays with the paths of `template`.
    """
    if not any(path.startswith(("hyper.", "agent.hyper.")) for path in arrays):
        return arrays
    renamed = _rename_pytree_paths(arrays)
    if "search.line.origin" in renamed:
        return _migrate_exact_checkpoint(renamed, template)
    for path in renamed.keys() & template.keys():
        added_sizes = np.subtract(np.shape(template[path])[-1:], np.shape(renamed[path])[-1:])
        if _ADDED_QUANTILE_OUTPUT_COUNT in added_sizes:
            renamed[path] = _add_quantile_outputs(renamed[path])
    migrated = {path: renamed.get(path, array) for path, array in template.items()}
    for path, array in migrated.items():
        is_critic = "critic" in path and path.endswith(("params.kernel", "params.bias"))
        if is_critic and array.shape[-1] + 1 == template[path].shape[-1]:
            migrated[path] = _insert_premium_output(array)
    return migrated


def migrate_run_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Converts the contents of a `start.json`. Its `format_version` stays unchanged."""
    if identity.get("format_version") == FORMAT_VERSION:
        return identity
    identity = _rename_keys(identity, {"own_parts": "custom_components"})
    added_inputs = dict.fromkeys(("sweep", "features", "test_data", "state_coordinates"))
    return _ADDED_SETTINGS | {"format_version": 0} | added_inputs | identity


def downgrade_encoders(encoders: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Returns the encoders' JSON as `format_version` hashed it for a run's data fingerprint."""
    if format_version == FORMAT_VERSION:
        return encoders
    old_names = {new: old for old, new in _ENCODER_NAMES.items()}
    # Only the reward's scaler had these two fields under other names.
    shared_names = {new: old for new, old in old_names.items() if new not in ("mean", "scale")}
    return {
        role: _rename_encoder(encoder, old_names if role == "rewards" else shared_names)
        for role, encoder in encoders.items()
    }


def migrate_description(description: dict[str, Any]) -> dict[str, Any]:
    """Converts the contents of a `run.json` of any format version."""
    if description["format_version"] == FORMAT_VERSION:
        return description
    config = _ADDED_SETTINGS | description["config"]
    if config["preset"] == "paper":
        config["preset"] = "paper_literal"
    if "demonstrator" in description["run_info"]:
        config["algorithm"] = "sac"
    return {
        "format_version": FORMAT_VERSION,
        "run_info": _rename_keys(description["run_info"], {"own_parts": "custom_components"}),
        "config": config,
        "explicit_settings": [],  # Not recorded: those that differ from their defaults count.
        "agent": "ExactAgent" if config["algorithm"] == "exact" else "NetworkAgent",
        "custom_family": description["own_family"],
        "custom_networks": {},
        "encoders": {
            role: _rename_encoder(encoder, _ENCODER_NAMES)
            for role, encoder in description["encoders"].items()
        },
    }


def _migrate_network_weights(weights: Arrays, description: dict[str, Any]) -> Arrays:
    """Returns the weights that format 4 added or resized, with values that change no answer."""
    config, changes = description["config"], {}
    if config["absorbing"]:
        changes["excess_premiums"] = np.zeros_like(weights["value_offsets.value"])
    if "critic.params.table" in weights:
        return changes
    if config["absorbing"]:
        changes |= _build_absorbing_weights(weights, description["run_info"])
    if config["comparison_noise"] > 0:
        changes |= _build_zero_state_term(weights)
    if config["backup"] == "nested":
        for path in ("critic.params.kernel", "critic.params.bias"):
            changes[path] = _insert_premium_output(weights[path])
    return changes


def _build_absorbing_weights(weights: Arrays, run_info: dict[str, Any]) -> Arrays:
    """Converts the old rules: the absorbing reward was the critic's offset, the goal's fixed."""
    discount = weights["hyperparameters.discount"]
    terminal_count = run_info.get("terminations", 0)
    goal_reward = goal_log_odds = np.zeros_like(discount)
    is_goal = terminal_count and terminal_count >= _GOAL_TERMINATION_FRACTION * run_info["episodes"]
    if is_goal and "policy.params.location.bias" in weights:
        goal_reward = (
            _GOAL_REWARD * weights["hyperparameters.prior.scale"] / np.maximum(discount, 1e-6)
        )
        log_odds = np.log(terminal_count / (run_info["transitions"] - terminal_count + 1))
        goal_log_odds = np.full_like(discount, log_odds - _INITIAL_TERMINATION_LOGIT)
    offsets = weights["value_offsets.value"] - weights["value_offsets.entropy_bonus"]
    return {
        "reward.absorbing_reward": offsets / _TABLE_GAIN,
        "reward.goal_reward": goal_reward / _TABLE_GAIN,
        "reward.goal_log_odds": goal_log_odds / _TABLE_GAIN,
    }


def _build_zero_state_term(weights: Arrays) -> Arrays:
    prefix = "reward.network.params"
    first_kernel = weights.get(f"{prefix}.body.Dense_0.kernel", weights[f"{prefix}.kernel"])
    seed_count, observation_size = first_kernel.shape[:2]
    if "policy.params.location.bias" in weights:  # Continuous actions were inputs too.
        observation_size -= weights["policy.params.location.bias"].shape[-1]
    shapes = {
        "body.Dense_0.kernel": (observation_size, 64),
        "body.Dense_0.bias": (64,),
        "body.Dense_1.kernel": (64, 64),
        "body.Dense_1.bias": (64,),
        "kernel": (64, 1, 1),
        "bias": (1, 1),
    }
    return {
        f"reward.state_term.params.{path}": np.zeros((seed_count, *shape), np.float32)
        for path, shape in shapes.items()
    }


def _insert_premium_output(array: np.ndarray) -> np.ndarray:
    """Adds a nested critic's output for later risk premiums, as zero, before its last output."""
    return np.insert(array, -1, 0, axis=-1)


def _migrate_exact_weights(weights: Arrays) -> Arrays:
    """Unpacks the flax tables. The last output is the entropy bonus, or unused for the reward."""
    weights = dict(weights)
    critic = _TABLE_GAIN * weights.pop("critic.params.table")
    rewards = _TABLE_GAIN * weights.pop("reward.network.params.table")[:, 0, ..., :-1]
    absorbing = weights.pop("reward.terminal_value")[:, None, None]
    absorbing = np.broadcast_to(absorbing, rewards[:, :1].shape)
    quantiles, risk_weights = critic[..., :-1], weights["hyperparameters.risk_weights"]
    return weights | {
        "reward_table": np.concatenate([rewards, absorbing], axis=1),
        "choice_offsets": np.zeros_like(critic[:, 0, ..., 0]),
        "action_values": np.einsum("ngsaq,ngq->ngsa", quantiles, risk_weights),
        "value_quantiles": quantiles,
        "entropy_bonuses": critic[..., -1],
    }


def _migrate_exact_checkpoint(arrays: Arrays, template: Mapping[str, np.ndarray]) -> Arrays:
    """Starts a new search, centered on the best point of the stored one."""
    scales = [arrays[f"units.{name}"] for name in ("table", "risk_levels", "log_temperatures")]
    center = arrays["search.line.origin"] * np.hstack([x.reshape(len(x), -1) for x in scales])
    if center.shape != template["center"].shape:  # The quantile family has gained outputs.
        table = center[:, : scales[0][0].size].reshape(scales[0].shape)
        table = _add_quantile_outputs(table).reshape(len(table), -1)
        center = np.hstack([table, center[:, scales[0][0].size :]])
    start = np.zeros_like(template["center"])
    stored = {
        "center": np.float64(center),
        "search.descent.current.point": start,
        "step": arrays["step"],
    }
    return dict(template) | stored


def _add_quantile_outputs(array: np.ndarray) -> np.ndarray:
    return np.insert(array, [_QUANTILE_OUTPUT_COUNT] * _ADDED_QUANTILE_OUTPUT_COUNT, 0, axis=-1)


def _migrate_coverage(arrays: Arrays) -> Arrays:
    return _rename_keys(arrays, _ARCHIVE_NAMES) | {"hash_function": np.array(_HASH_FUNCTION)}


def _hash_episodes(demos: Demonstrations) -> np.ndarray:
    """Hashes each episode's length and 16 evenly spaced steps, as the stored hashes did."""
    lengths, arrays = demos.episode_lengths, get_arrays_by_key(demos.observations)
    hashes = lengths.astype(np.uint64)
    for index in range(16):
        rows = demos.episode_starts + index * lengths // 16
        for column in [*(arrays[key] for key in sorted(arrays)), demos.actions]:
            hashes = (hashes ^ _sum_words(column[rows])) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
    return hashes


HASH_FUNCTIONS[_HASH_FUNCTION] = _hash_episodes


def _sum_words(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.kind == "U":
        labels, indices = np.unique_inverse(rows.ravel())
        return np.array([zlib.crc32(label.encode()) for label in labels], np.uint64)[indices]
    return rows.astype(np.float32).reshape(len(rows), -1).view(np.uint32).sum(1, np.uint64)


def _rename_pytree_paths(arrays: Arrays) -> Arrays:
    """Also drops the fields that were None, which older formats stored."""
    return {
        ".".join(_PYTREE_PATH_NAMES.get(name, name) for name in path.split(".")): array
        for path, array in arrays.items()
        if array is not None
    }


def _rename_encoder(encoder: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return _rename_keys(encoder, names) | {"kind": names.get(encoder["kind"], encoder["kind"])}


def _rename_keys(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


# Up to format 3, a bucket had a journal, and checkpoints had orbax's `CheckpointManager` layout.
JOURNAL_FILE = ".journal.json"
# Maps the file that marks such a checkpoint as committed to the subdirectory of its arrays.
CHECKPOINT_COMMIT_FILES = {"default/_METADATA": "default"}


def list_uncommitted_files(directory: Directory) -> list[str]:
    """Returns the files that a journal marks as part of an unfinished upload or deletion."""
    journal = directory.read_bytes(JOURNAL_FILE)
    if journal is None:
        return []
    with translate_storage_errors(f"{directory}/{JOURNAL_FILE} is damaged"):
        ignored = set(json.loads(journal)["ignore"])
    return [name for name in directory.iterate_files() if name in ignored]
