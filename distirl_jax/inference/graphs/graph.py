"""A graph of operations on matrices of shape [rows, width], for any number of rows.

Each array of a query for one row is flattened to one row of a matrix. A `View` lists where its
elements lie, so reshaping, slicing or transposing it adds no operation to the graph.
"""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One operation, and the matrix that it computes.

    Besides JAX's elementwise primitives, which broadcast a width of 1, the operations are:

    - `input`; `constant`, whose parameter is the matrix; and `cast`.
    - `repeat`: the first input's single row, once for each row of the second.
    - `concatenate`; and `take`, whose parameter lists the columns.
    - `gather`: the first input's columns that the same row of the second lists.
    - `reduce_*` and `argmax`, over consecutive columns: as many as the parameter says.
    - `matmul`, whose parameter is the sizes (b, m, k, n) of the product [b, m, k] @ [b, k, n].

    Attributes:
      first_id: The id of column 0. Each column in a graph has its own id.
      is_batched: Whether it depends on an input. If not, it has a single row.
    """

    operation: str
    inputs: tuple[Node, ...]
    parameter: Any
    width: int
    dtype: np.dtype
    first_id: int
    is_batched: bool


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array of one row's query, as the column id of each of its elements."""

    ids: Int[np.ndarray, "*shape"]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape


type Operand = View | np.ndarray


class Graph:
    """The nodes in an order of execution. Adding an equal node again returns the first.

    Attributes:
      inputs: The input nodes, in order.
      valid_indices: Nodes that are known to be nonnegative, and in bounds wherever they index.
    """

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.valid_indices: set[Node] = set()
        self._nodes: list[Node] = []
        self._nodes_by_key: dict[Any, Node] = {}

    def add_input(self, shape: Sequence[int], dtype: Any) -> View:
        """Adds the next input, of which one row has `shape`."""
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        self.inputs.append(self.add_node("input", [], dtype, len(self.inputs), math.prod(shape)))
        return create_view(self.inputs[-1], shape)

    def add_node(
        self,
        operation: str,
        inputs: Sequence[Node],
        dtype: Any,
        parameter: Any = None,
        width: int | None = None,
    ) -> Node:
        """Adds an operation. By default it is as wide as its widest input."""
        is_array = isinstance(parameter, np.ndarray)
        digest = hashlib.blake2b(parameter.tobytes()).digest() if is_array else parameter
        key = operation, tuple(inputs), np.dtype(dtype), digest
        if key not in self._nodes_by_key:
            width = max(node.width for node in inputs) if width is None else width
            first_id = self._nodes[-1].first_id + self._nodes[-1].width if self._nodes else 0
            is_batched = operation == "input" or any(node.is_batched for node in inputs)
            fields = parameter, width, np.dtype(dtype), first_id, is_batched
            self._nodes.append(Node(operation, tuple(inputs), *fields))
            self._nodes_by_key[key] = self._nodes[-1]
        return self._nodes_by_key[key]

    def add_constant(self, array: np.ndarray) -> Node:
        """Adds `array`, flattened to one row."""
        return self.add_node("constant", [], array.dtype, array.reshape(1, -1), array.size)

    def cast_node(self, node: Node, dtype: Any) -> Node:
        """Returns `node` converted to `dtype`."""
        if node.dtype == dtype:
            return node
        if node.operation == "constant":
            return self.add_constant(node.parameter.astype(dtype))
        return self.add_node("cast", [node], dtype)

    def repeat_rows(self, node: Node) -> Node:
        """Returns `node` with as many rows as the inputs."""
        if node.is_batched:
            return node
        return self.add_node("repeat", [node, self.inputs[0]], node.dtype, width=node.width)

    def to_view(self, operand: Operand) -> View:
        """Returns a view unchanged, and adds a constant to the graph."""
        if isinstance(operand, View):
            return operand
        return create_view(self.add_constant(operand), operand.shape)

    def to_node(self, operand: Operand) -> Node:
        """Returns a node whose columns are the elements of `operand`, in row-major order."""
        if not isinstance(operand, View):
            return self.add_constant(operand)
        ids, first_ids = operand.ids.ravel(), np.array([node.first_id for node in self._nodes])
        node_indices = np.searchsorted(first_ids, ids, side="right") - 1
        source_indices = list(dict.fromkeys(node_indices.tolist()))
        sources = [self._nodes[index] for index in source_indices]
        offsets = np.zeros_like(first_ids)
        offsets[source_indices] = np.cumsum([0, *(source.width for source in sources[:-1])])
        columns = ids - first_ids[node_indices] + offsets[node_indices]
        if all(source.operation == "constant" for source in sources):
            return self.add_constant(np.hstack([x.parameter for x in sources])[0, columns])
        node = sources[0]
        if len(sources) > 1:
            width, parts = sum(x.width for x in sources), [self.repeat_rows(x) for x in sources]
            node = self.add_node("concatenate", parts, node.dtype, width=width)
        if np.array_equal(columns, np.arange(node.width)):
            return node
        return self.add_node("take", [node], node.dtype, columns, len(columns))

    def select_nodes(self, outputs: Iterable[Node]) -> list[Node]:
        """Returns the operations that `outputs` depend on, in order and without the inputs."""
        used = set(outputs)
        for node in reversed(self._nodes):
            if node in used:
                used.update(node.inputs)
        return [node for node in self._nodes if node in used and node.operation != "input"]


def create_view(node: Node, shape: Sequence[int]) -> View:
    """Returns the columns of `node` as an array of `shape`. A single column is broadcast."""
    ids = node.first_id + np.arange(node.width)
    return View(np.full(shape, ids[0]) if node.width == 1 else ids.reshape(shape), node.dtype)
