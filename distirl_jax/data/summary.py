"""Describes demonstrations and their inferred spaces as text."""

import numpy as np

from distirl_jax.data.arrays import Column, get_arrays_by_key
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.data.encoders import Encoders
from distirl_jax.data.encodings import ActionScaler, JointLabelEncoder, LabelEncoder
from distirl_jax.data.readers.messages import format_list


def summarize_demonstrations(
    demos: Demonstrations, encoders: Encoders, *, names: bool
) -> dict[str, list[str]]:
    """Summarizes the episodes, spaces, groups and rewards.

    Args:
      demos: The demonstrations.
      encoders: The encoders fitted to them.
      names: Whether to include names of files and subjects, and unused rewards. A stored model
        may be shared, so its summary omits them.

    Returns:
      Lines of text by topic.
    """
    lengths, counts = demos.episode_lengths, count_episodes(demos)
    summary = {
        "Episodes": ["{episodes:,}, with {steps:,} steps".format_map(counts)],
        "Lengths": [f"{lengths.min():,} to {lengths.max():,}, median {np.median(lengths):,.10g}"],
        "Ends": ["{terminated:,} terminated, {truncated:,} truncated".format_map(counts)],
        "Gaps": [
            f"{counts['gaps']:,} within episodes; "
            f"{counts['steps_without_next_state']:,} step(s) without a next state"
        ],
        "Observations": _describe_observations(demos, encoders),
        "Actions": _describe_actions(demos, encoders),
        "Groups": _describe_episode_labels(demos.groups, names=True),
        "Subjects": _describe_episode_labels(demos.subjects, names=names),
        "Rewards": _describe_rewards(demos) if names or encoders.rewards.recorded else ["not used"],
    }
    if demos.successes is not None:
        summary["Successes"] = [f"{demos.successes.sum():,}"]
    if names and demos.names is not None:
        summary["Episodes"].append(f"named {format_list(demos.names)}")
    if names and demos.dropped:
        summary["Dropped"] = list(demos.dropped)
    return summary


def count_episodes(demos: Demonstrations) -> dict[str, int]:
    """Counts the episodes, how they end, their steps and their gaps."""
    terminated_count = int(demos.terminals[demos.episode_starts + demos.episode_lengths - 1].sum())
    return {
        "episodes": demos.num_episodes,
        "steps": len(demos),
        "terminated": terminated_count,
        "truncated": demos.num_episodes - terminated_count,
        "gaps": len(demos) - demos.num_episodes - int(demos.continues.sum()),
        "steps_without_next_state": int(np.sum(~demos.has_next)),
    }


def _describe_observations(demos: Demonstrations, encoders: Encoders) -> list[str]:
    if isinstance(encoders.observations, LabelEncoder):
        return [_describe_labels(encoders.observations, demos.observations)]
    lines = []
    for key, array in sorted(get_arrays_by_key(demos.observations).items()):
        low, high = array.min(axis=0), array.max(axis=0)
        line = f"{low.size} number(s), from {low.min():g} to {high.max():g}"
        if len(constant_columns := np.flatnonzero(low == high)):
            line += f"; constant: column {format_list(constant_columns)}"
        lines.append(f"{key}: {line}" if key else line)
    return lines


def _describe_actions(demos: Demonstrations, encoders: Encoders) -> list[str]:
    if isinstance(encoders.actions, ActionScaler):
        return _describe_bounds(encoders.actions, declared=demos.action_space is not None)
    lines = [_describe_labels(encoders.actions, demos.actions)]
    if demos.bouts:
        lines.append(
            "each is the next label; repeats are merged into bouts, so none is a self-transition"
        )
    elif demos.actions_are_next_states:
        repeat_count = np.sum(demos.actions == demos.observations)
        remark = ", which --bouts would merge" if repeat_count else ""
        lines.append(f"each is the next label; {repeat_count:,} self-transition(s){remark}")
    return lines


def _describe_labels(encoder: LabelEncoder, column: Column) -> str:
    counts = np.bincount(encoder.encode(column)[0], minlength=encoder.size)
    noun = "joint label(s)" if isinstance(encoder, JointLabelEncoder) else "label(s)"
    return f"{encoder.size:,} {noun}, with their steps: {_format_counts(encoder.labels, counts)}"


def _format_counts(labels: np.ndarray, counts: np.ndarray) -> str:
    pairs = zip(labels.tolist(), counts, strict=True)
    return format_list([f"{label!r} ({count:,})" for label, count in pairs])


def _describe_bounds(encoder: ActionScaler, declared: bool) -> list[str]:
    ranges = [
        f"[{low:.4g}, {high:.4g}]" for low, high in zip(encoder.low, encoder.high, strict=True)
    ]
    return [
        f"{encoder.size} number(s), with bounds {'as declared' if declared else 'from the data'}",
        ranges[0] if len(set(ranges)) == 1 else format_list(ranges),
        *(
            f"column {index} is {low:g} or {high:g}"
            for index, low, high in encoder.binary_dimensions
        ),
    ]


def _describe_episode_labels(labels: np.ndarray | None, *, names: bool) -> list[str]:
    if labels is None:
        return ["none"]
    distinct, counts = np.unique(labels, return_counts=True)
    if not names:
        return [f"{len(distinct):,}"]
    return [f"{len(distinct):,}, with their episodes: {_format_counts(distinct, counts)}"]


def _describe_rewards(demos: Demonstrations) -> list[str]:
    if demos.rewards is None or np.isnan(demos.rewards).all():
        return ["none recorded"]
    recorded = demos.rewards[~np.isnan(demos.rewards)]
    returns = demos.episode_sums(np.nan_to_num(demos.rewards))
    return [
        f"{len(recorded):,} recorded, {len(demos) - len(recorded):,} missing; "
        f"from {recorded.min():g} to {recorded.max():g}",
        f"episode returns: mean {returns.mean():g}, standard deviation {returns.std():g}",
    ]
