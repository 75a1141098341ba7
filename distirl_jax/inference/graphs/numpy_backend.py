"""Runs a query in NumPy, for loops in which JAX's dispatch would cost more than the arithmetic."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from distirl_jax.inference import queries
from distirl_jax.inference.graphs.graph import Graph, Node
from distirl_jax.inference.graphs.lowering import UnsupportedOperationError, apply_function

type Step = Callable[[], Any]

# With more rows, the compiled query's fused loops outweigh its dispatch.
_MAX_HOST_ROWS = 256
_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "asinh": np.arcsinh,
    "cos": np.cos,
    "div": np.divide,
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_REDUCTION_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "reduce_and": np.logical_and.reduce,
    "reduce_max": np.maximum.reduce,
    "reduce_min": np.minimum.reduce,
    "reduce_sum": np.add.reduce,
}


class HostQuery:
    """`queries.apply_in_batches` for a query of one array, with shortcuts for few rows.

    A call to JAX takes several times as long as a small network's arithmetic. So few rows run in
    NumPy, unless the query uses an operation that graphs lack, and the result for a single row of
    labels is cached. The columns' types and widths must be the same in every call.
    """

    def __init__(self, query: Callable[..., Any], shared: Any) -> None:
        self._query, self._shared = query, shared
        self._run_on_device = partial(queries.apply_in_batches, query, shared)
        self._run_few_rows: Callable[..., np.ndarray] | None = None
        self._cache: dict[tuple[Any, ...], np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._query, self._shared)

    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        row_count = len(columns[0])
        if not 0 < row_count <= _MAX_HOST_ROWS:
            return self._run_on_device(*columns)
        if self._run_few_rows is None:
            self._run_few_rows = self._compile_query(columns)
            self._cache = {} if all(column.dtype.kind in "biu" for column in columns) else None
        if self._cache is None or row_count > 1:
            return self._run_few_rows(*columns)
        key = tuple([column.item() for column in columns])
        if key not in self._cache:
            self._cache[key] = self._run_few_rows(*columns)
        return self._cache[key].copy()

    def _compile_query(self, columns: Sequence[np.ndarray]) -> Callable[..., np.ndarray]:
        try:
            return NumPyQuery(self._query, self._shared, columns)
        except UnsupportedOperationError:
            return self._run_on_device


class NumPyQuery:
    """A query that treats each row alike, converted to NumPy calls on preallocated arrays.

    Args:
      query: Called as `query(shared, *columns)`. It returns one array of shape [rows, ...].
      shared: A pytree of constant arrays.
      columns: Examples of the arguments, each of shape [rows] or [rows, width]. Integers must be
        valid indices, as encoded labels are.

    Raises:
      UnsupportedOperationError: If the query uses an operation that has no NumPy form here.
    """

    def __init__(
        self, query: Callable[..., Any], shared: Any, columns: Sequence[np.ndarray]
    ) -> None:
        self._graph = graph = Graph()
        self._input_shapes = [column.shape[1:] for column in columns]
        inputs = [graph.add_input((1, *column.shape[1:]), column.dtype) for column in columns]
        graph.valid_indices.update(node for node in graph.inputs if node.dtype.kind == "i")
        result = apply_function(graph, query, shared, *inputs)
        self._output = graph.repeat_rows(graph.to_node(result))
        self._output_shape = result.shape[1:]
        self._plans = {1: self._build_plan(1)}
        self._lock = threading.Lock()  # Calls share the arrays.

    @np.errstate(all="ignore")  # Like JAX, which also computes the unused branch of a `where`.
    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        row_count = len(columns[0])
        # Powers of two bound the number of plans. The other rows keep an earlier call's values.
        padded_count = 1 << (row_count - 1).bit_length()
        with self._lock:
            if padded_count not in self._plans:
                self._plans[padded_count] = self._build_plan(padded_count)
            inputs, steps, output = self._plans[padded_count]
            for array, column in zip(inputs, columns):  # noqa: B905 (the keyword is slow)
                array[:row_count] = column
            for step in steps:
                step()
            return output[:row_count].copy()

    def _build_plan(self, row_count: int) -> tuple[list[np.ndarray], list[Step], np.ndarray]:
        """Returns the inputs' arrays, the calls that fill all others, and the output's array."""
        arrays = {x: np.zeros((row_count, x.width), x.dtype) for x in self._graph.inputs}
        inputs = [
            array.reshape(row_count, *shape)
            for array, shape in zip(arrays.values(), self._input_shapes, strict=True)
        ]
        steps = []
        for node in self._graph.select_nodes([self._output]):
            operands = [arrays[x] for x in node.inputs]
            if node.operation == "constant":
                arrays[node] = np.ascontiguousarray(node.parameter)
            elif (
                node.operation == "take" and row_count == 1 and (span := _to_slice(node.parameter))
            ):
                arrays[node] = operands[0][:, span]
            else:
                arrays[node] = np.zeros(
                    (row_count if node.is_batched else 1, node.width), node.dtype
                )
                steps += _build_steps(node, arrays[node], *operands)
        return inputs, steps, arrays[self._output].reshape(row_count, *self._output_shape)


def _to_slice(indices: np.ndarray) -> slice | None:
    """Returns the slice that equals `indices`, if they increase in equal steps."""
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and np.all(np.diff(indices) == step):
        return slice(indices[0], indices[-1] + 1, step)
    return None


def _build_steps(node: Node, out: np.ndarray, *operands: np.ndarray) -> list[Step]:
    """Returns the calls that compute `node` in `out`. Reshaping any of the arrays gives a view."""
    first, parameter = operands[0], node.parameter
    match node.operation:
        case name if name in _ELEMENTWISE_FUNCTIONS:
            operands = tuple(map(partial(_match_shape, out), node.inputs, operands, strict=True))
            if name in ("max", "min"):  # Only these require the keyword, which is slower.
                return [partial(_ELEMENTWISE_FUNCTIONS[name], *operands, out=out)]
            return [partial(_ELEMENTWISE_FUNCTIONS[name], *operands, out)]
        case "reduce_sum" if node.dtype.kind == "f":  # A product has less overhead.
            ones = np.ones(parameter, node.dtype)
            return [partial(first.reshape(-1, parameter).dot, ones, out.ravel())]
        case name if name in _REDUCTION_FUNCTIONS:
            groups = first.reshape(-1, parameter)
            return [partial(_REDUCTION_FUNCTIONS[name], groups, 1, None, out.ravel())]
        case "argmax":
            return [partial(first.reshape(-1, parameter).argmax, 1, out.ravel())]
        case "cast" | "repeat":
            return [partial(out.__setitem__, ..., first)]
        case "concatenate":
            parts = np.split(out, np.cumsum([x.width for x in node.inputs])[:-1], axis=1)
            return [partial(x.__setitem__, ..., y) for x, y in zip(parts, operands, strict=True)]
        case "where":
            condition, if_true, if_false = operands
            return [
                partial(out.__setitem__, ..., if_false),
                partial(np.copyto, out, if_true, "no", condition),
            ]
        case "take":
            return [partial(first.take, parameter, 1, out, "clip")]
        case "gather" if len(first) == 1:
            return [partial(first.take, operands[1], None, out, "clip")]
        case "gather":
            row_offsets = np.arange(0, first.size, first.shape[1])[:, None]
            return [lambda: first.take(operands[1] + row_offsets, None, out, "clip")]
        case "matmul":
            return [_build_matmul(node, out, *operands)]
    raise UnsupportedOperationError(node.operation)


def _match_shape(out: np.ndarray, node: Node, array: np.ndarray) -> np.ndarray:
    """NumPy is fastest on operands that are scalars or have the shape of `out`."""
    if array.size == 1 < out.size:
        return array.reshape(())
    return np.broadcast_to(array, out.shape).copy() if node.operation == "constant" else array


def _build_matmul(node: Node, out: np.ndarray, left: np.ndarray, right: np.ndarray) -> Step:
    b, m, k, n = node.parameter
    if len(right) == 1 and b == 1:
        return partial(left.reshape(-1, k).dot, right.reshape(k, n), out.reshape(-1, n))
    left, right = left.reshape(-1, b, m, k), right.reshape(-1, b, k, n)
    out = out.reshape(-1, b, m, n)
    if len(right) == 1 and m == 1:  # One product of all rows for each batch index, such as a seed.
        left, out = left.swapaxes(0, 2), out.swapaxes(0, 2)
    return partial(np.matmul, left, right, out)
