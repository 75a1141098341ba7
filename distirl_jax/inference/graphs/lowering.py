"""Rewrites JAX primitives as the operations of a `Graph`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from distirl_jax.inference.graphs.graph import Graph, Node, Operand, View, create_view
from distirl_jax.inference.graphs.tracing import Equation, Variable, trace_program

# For each operation, the second operand with which it returns the first.
_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class UnsupportedOperationError(NotImplementedError):
    """A query uses a JAX primitive, named by the message, that a graph or its backend lacks."""


def apply_function(graph: Graph, function: Callable[..., Any], shared: Any, *inputs: View) -> Any:
    """Adds `function(shared, *inputs)` to a graph.

    Args:
      graph: The graph that holds `inputs`.
      function: A pure JAX function of one row.
      shared: A pytree of constant arrays.
      *inputs: The function's other arguments.

    Returns:
      The function's result, as a pytree of `View`.

    Raises:
      UnsupportedOperationError: If a primitive has no rule.
    """
    input_specs = tuple(jax.ShapeDtypeStruct(view.shape, view.dtype) for view in inputs)
    program, constants = jax.device_get(trace_program(function, shared, input_specs))
    values: dict[Variable | int, Operand] = dict(enumerate(constants))
    values.update(zip(program.inputs, inputs, strict=True))
    for equation in program.equations:
        operands = [values[operand] for operand in equation.operands]
        if equation.name in _MOVEMENTS:
            outputs = _lower_movement(graph, equation, operands)
        elif len(equation.results) == 1:
            outputs = [_RULES.get(equation.name, _lower_elementwise)(graph, equation, *operands)]
        else:
            raise UnsupportedOperationError(equation.name)
        values.update(zip(equation.results, outputs, strict=True))
    return program.result_structure.unflatten(graph.to_view(values[x]) for x in program.results)


def _broadcast_in_dim(ids: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    new_axes = set(range(len(params["shape"]))).difference(params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(ids, tuple(new_axes)), params["shape"])


def _slice_ids(ids: np.ndarray, params: dict[str, Any]) -> np.ndarray:
    strides = params["strides"] or [1] * ids.ndim
    return ids[*map(slice, params["start_indices"], params["limit_indices"], strides, strict=True)]


# The primitives that only move elements, as functions of the operands' ids and the parameters.
_MOVEMENTS: dict[str, Callable[[list[np.ndarray], dict[str, Any]], Sequence[np.ndarray]]] = {
    "broadcast_in_dim": lambda ids, params: [_broadcast_in_dim(ids[0], params)],
    "concatenate": lambda ids, params: [np.concatenate(ids, params["dimension"])],
    "copy": lambda ids, params: ids,
    "reshape": lambda ids, params: [
        np.transpose(ids[0], params["dimensions"] or range(ids[0].ndim))
    ],
    "rev": lambda ids, params: [np.flip(ids[0], params["dimensions"])],
    "slice": lambda ids, params: [_slice_ids(ids[0], params)],
    "split": lambda ids, params: np.split(ids[0], np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": lambda ids, params: ids,
    "stack": lambda ids, params: [np.stack(ids, params["axis"])],
    "stop_gradient": lambda ids, params: ids,
    "transpose": lambda ids, params: [ids[0].transpose(params["permutation"])],
    "unstack": lambda ids, params: np.unstack(ids[0], axis=params["axis"]),
}


def _lower_movement(graph: Graph, equation: Equation, operands: list[Operand]) -> list[View]:
    moved = _MOVEMENTS[equation.name]([graph.to_view(x).ids for x in operands], equation.params)
    pairs = zip(moved, equation.results, strict=True)
    return [View(np.reshape(ids, result.shape), result.dtype) for ids, result in pairs]


def _lower_elementwise(graph: Graph, equation: Equation, *operands: Operand) -> View:
    """Handles any other primitive too. A backend raises on those that it has no function for."""
    name, result = equation.name, equation.results[0]
    if name == "div" and result.dtype.kind in "iu":
        raise UnsupportedOperationError("integer div")
    try:
        nodes = [_broadcast_operand(graph, operand, result.shape) for operand in operands]
    except ValueError:
        raise UnsupportedOperationError(name) from None
    return create_view(_add_elementwise(graph, name, nodes, result.dtype), result.shape)


def _add_elementwise(graph: Graph, name: str, nodes: list[Node], dtype: Any) -> Node:
    if name in ("add", "mul") and nodes[0].operation == "constant":
        nodes = nodes[::-1]
    has_constant = name in _IDENTITY_ELEMENTS and nodes[1].operation == "constant"
    if has_constant and np.all(nodes[1].parameter == _IDENTITY_ELEMENTS[name]):
        return nodes[0]
    return graph.add_node(name, nodes, dtype)


def _broadcast_operand(graph: Graph, operand: Operand, shape: Sequence[int]) -> Node:
    """Returns a node with all elements of `shape`, or with one if they are all the same."""
    array = np.broadcast_to(operand.ids if isinstance(operand, View) else operand, shape).ravel()
    if np.all(array == array[0]):
        array = array[:1]
    return graph.to_node(View(array, operand.dtype) if isinstance(operand, View) else array)


def _lower_less(graph: Graph, equation: Equation, left: Operand, right: Operand) -> View:
    """Removes the test with which JAX wraps a negative index around, where none can occur."""
    if (
        not isinstance(right, View)
        and not right.any()
        and graph.to_node(left) in graph.valid_indices
    ):
        return graph.to_view(np.zeros(equation.results[0].shape, bool))
    return _lower_elementwise(graph, equation, left, right)


def _lower_cast(graph: Graph, equation: Equation, operand: View) -> View:
    result = equation.results[0]
    if operand.dtype == result.dtype:
        return operand
    node = _broadcast_operand(graph, operand, result.shape)
    return create_view(graph.cast_node(node, result.dtype), result.shape)


def _lower_power(graph: Graph, equation: Equation, base: View) -> View:
    exponent = {"square": 2, "rsqrt": -0.5}.get(equation.name) or equation.params["y"]
    if exponent == 2:
        return _lower_elementwise(graph, equation._replace(name="mul"), base, base)
    operands = base, np.array(exponent, base.dtype)
    return _lower_elementwise(graph, equation._replace(name="pow"), *operands)


def _lower_select(graph: Graph, equation: Equation, condition: Operand, *cases: Operand) -> View:
    if (node := graph.to_node(condition)).operation == "constant":
        choices = node.parameter.reshape(condition.shape)
        ids = np.choose(choices, [graph.to_view(case).ids for case in cases])
        return View(np.asarray(ids), cases[0].dtype)
    if condition.dtype != bool:
        raise UnsupportedOperationError("select_n of an integer")
    return _lower_elementwise(graph, equation._replace(name="where"), condition, *cases[::-1])


def _lower_reduction(graph: Graph, equation: Equation, operand: View) -> View:
    axes, result = equation.params["axes"], equation.results[0]
    ids = np.moveaxis(operand.ids, axes, range(-len(axes), 0))
    width, is_argmax = math.prod(result.shape), equation.name == "argmax"
    if ids.size == width and not is_argmax:
        return View(ids.reshape(result.shape), result.dtype)
    inputs = [graph.to_node(View(ids, operand.dtype))]
    dtype = np.int64 if is_argmax else result.dtype
    node = graph.add_node(equation.name, inputs, dtype, ids.size // width, width)
    return create_view(graph.cast_node(node, result.dtype), result.shape)


def _lower_dot(graph: Graph, equation: Equation, *operands: Operand) -> View:
    contracted_axes, batch_axes = equation.params["dimension_numbers"]
    result = equation.results[0]

    def arrange_axes(side: int) -> np.ndarray:
        """Returns one operand's ids with the shape [batch, free, contracted]."""
        ids = graph.to_view(operands[side]).ids
        batch, contracted = batch_axes[side], contracted_axes[side]
        free = [axis for axis in range(ids.ndim) if axis not in (*batch, *contracted)]
        sizes = [math.prod(ids.shape[x] for x in axes) for axes in (batch, free, contracted)]
        return ids.transpose(*batch, *free, *contracted).reshape(sizes)

    # With a constant on the right, one product serves all rows.
    is_swapped = not isinstance(operands[0], View)
    sides = (1, 0) if is_swapped else (0, 1)
    left, right = arrange_axes(sides[0]), arrange_axes(sides[1]).mT
    inputs = [
        graph.cast_node(graph.to_node(View(ids, operands[side].dtype)), result.dtype)
        for ids, side in zip((left, right), sides, strict=True)
    ]
    shape = *left.shape[:2], right.shape[2]
    node = graph.add_node("matmul", inputs, result.dtype, (*left.shape, shape[2]), math.prod(shape))
    ids = create_view(node, shape).ids
    return View((ids.mT if is_swapped else ids).reshape(result.shape), result.dtype)


def _lower_gather(graph: Graph, equation: Equation, table: Operand, starts: Operand) -> View:
    dimensions, rank = equation.params["dimension_numbers"], len(equation.results[0].shape)
    batch_axes = [axis for axis in range(rank) if axis not in dimensions.offset_dims]
    dropped_axes = *dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims
    sliced_axes = [axis for axis in range(len(table.shape)) if axis not in dropped_axes]
    result_axes = dict(zip(sliced_axes, dimensions.offset_dims, strict=True))
    batching_axes = [batch_axes[axis] for axis in dimensions.start_indices_batching_dims]
    result_axes.update(zip(dimensions.operand_batching_dims, batching_axes, strict=True))
    start_ids = np.unstack(graph.to_view(starts).ids, axis=-1)
    starts_by_axis: dict[int, Operand] = {
        axis: View(np.expand_dims(ids, dimensions.offset_dims), starts.dtype)
        for axis, ids in zip(dimensions.start_index_map, start_ids, strict=True)
    }
    return _read_slices(graph, equation, table, starts_by_axis, result_axes)


def _lower_dynamic_slice(
    graph: Graph, equation: Equation, table: Operand, *starts: Operand
) -> View:
    result_axes = {axis: axis for axis in range(len(starts))}
    return _read_slices(graph, equation, table, dict(enumerate(starts)), result_axes)


def _read_slices(
    graph: Graph,
    equation: Equation,
    table: Operand,
    starts: dict[int, Operand],
    result_axes: dict[int, int],
) -> View:
    """Looks up each element of the equation's result by its flat index in `table`.

    Args:
      graph, equation, table: The graph, the primitive and its first operand.
      starts: By axis of `table`, the start of each element's slice. It is clipped to the bounds.
      result_axes: By axis of `table`, the axis of the result whose index is added to that start.
    """
    result = equation.results[0]
    strides = [math.prod(table.shape[axis + 1 :]) for axis in range(len(table.shape))]
    coordinates, offsets = np.indices(result.shape, sparse=True), np.zeros(result.shape, np.int64)
    for axis, result_axis in result_axes.items():
        offsets += strides[axis] * coordinates[result_axis]

    terms = []  # The parts of the index that differ between rows, unlike `offsets`.
    for axis, start in starts.items():
        start_node = _broadcast_operand(graph, start, result.shape)
        node = graph.cast_node(start_node, np.int64)
        max_start = table.shape[axis] - equation.params["slice_sizes"][axis]
        if node.operation == "constant":
            indices = np.broadcast_to(node.parameter[0].clip(0, max_start), offsets.size)
            offsets += strides[axis] * indices.reshape(result.shape)
            continue
        bounds = {} if start_node in graph.valid_indices else {"max": 0, "min": max_start}
        for name, value in (bounds | {"mul": strides[axis]}).items():
            node = _add_elementwise(
                graph, name, [node, graph.add_constant(np.array(value))], np.int64
            )
        terms.append(node)
    if not terms:
        return View(np.asarray(graph.to_view(table).ids.take(offsets)), result.dtype)
    columns, *other_terms = *terms, _broadcast_operand(graph, offsets, result.shape)
    for term in other_terms:
        columns = _add_elementwise(graph, "add", [columns, term], np.int64)
    inputs = [graph.to_node(table), graph.repeat_rows(columns)]
    node = graph.add_node("gather", inputs, result.dtype, width=columns.width)
    return create_view(node, result.shape)


_REDUCTIONS = "argmax", "reduce_and", "reduce_max", "reduce_min", "reduce_sum"
_RULES: dict[str, Callable[..., View]] = {
    "convert_element_type": _lower_cast,
    "dot_general": _lower_dot,
    "dynamic_slice": _lower_dynamic_slice,
    "gather": _lower_gather,
    "integer_pow": _lower_power,
    "lt": _lower_less,
    "rsqrt": _lower_power,
    "select_n": _lower_select,
    "square": _lower_power,
    **dict.fromkeys(_REDUCTIONS, _lower_reduction),
}
