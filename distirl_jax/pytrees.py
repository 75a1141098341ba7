"""Conversions between pytrees, lists and named arrays. They use NumPy, so nothing compiles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np


def stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Stacks the corresponding leaves of `trees` along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack_tree[Tree](tree: Tree) -> list[Tree]:
    """Returns one tree for each index of the leading axis. Inverts `stack_trees`."""
    leaves, tree_definition = jax.tree.flatten(jax.device_get(tree))
    return [jax.tree.unflatten(tree_definition, row) for row in zip(*leaves, strict=True)]


def concatenate_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Concatenates the corresponding leaves of `trees` along their leading axis."""
    return map_on_host(lambda *leaves: np.concatenate(leaves), *trees)


def split_tree[Tree](tree: Tree, part_count: int) -> list[Tree]:
    """Splits every leaf into `part_count` equal parts along its leading axis."""
    leaves, tree_definition = jax.tree.flatten(tree)
    parts = [
        [_from_numpy(part, leaf) for part in np.split(_to_numpy(leaf), part_count)]
        for leaf in leaves
    ]
    return [
        jax.tree.unflatten(tree_definition, [leaf_parts[index] for leaf_parts in parts])
        for index in range(part_count)
    ]


def map_on_host[Tree](function: Callable[..., np.ndarray], *trees: Tree) -> Tree:
    """Applies `jax.tree.map` to NumPy copies of the leaves, including the data of PRNG keys."""
    return jax.tree.map(
        lambda *leaves: _from_numpy(function(*map(_to_numpy, leaves)), leaves[0]), *trees
    )


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Copies every leaf to NumPy, keyed by its dotted path. A PRNG key becomes its key data."""
    return {format_path(path): _to_numpy(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_arrays[Tree](arrays: Mapping[str, np.ndarray], template: Tree) -> Tree:
    """Builds a tree with the structure of `template` from the result of `to_arrays`."""
    return jax.tree.map_with_path(
        lambda path, leaf: _from_numpy(arrays[format_path(path)], leaf), template
    )


def format_path(path: jax.tree_util.KeyPath) -> str:
    """Returns the name under which `to_arrays` stores the leaf at `path`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf)


def _from_numpy(array: Any, template_leaf: Any) -> Any:
    return jax.random.wrap_key_data(array) if _is_prng_key(template_leaf) else array


def _is_prng_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
