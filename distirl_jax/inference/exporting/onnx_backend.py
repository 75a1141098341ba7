"""Writes a function's `Graph` as an ONNX model. This module requires the extra `onnx`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

import distirl_jax
from distirl_jax.errors import ConfigError
from distirl_jax.inference.graphs.graph import Graph, Node
from distirl_jax.inference.graphs.lowering import UnsupportedOperationError, apply_function

OPSET_VERSION = 18
_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "div": "Div",
    "eq": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
    "where": "Where",
}
_BOOLEAN_OPERATORS = {"and": "And", "not": "Not", "or": "Or"}
# Not every runtime has these for float64.
_FLOAT32_OPERATORS = {"asinh": "Asinh", "cos": "Cos", "erf": "Erf", "sin": "Sin"}
_REDUCTION_OPERATORS = {
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_sum": "ReduceSum",
}


def convert_function(
    function: Callable[..., Any], specs: Mapping[str, Any], result_name: str
) -> onnx.ModelProto:
    """Converts a JAX function of one row to an ONNX model of any number of rows.

    Args:
      function: Returns an array, or a dict of arrays, whose keys name the outputs.
      specs: Each argument's `jax.ShapeDtypeStruct`, or dict of them, in order and by name. The
        input for a dict's key is named `argument/key`.
      result_name: The output's name, if `function` returns one array.

    Returns:
      The model. All of its integers have 64 bits, as is usual in ONNX.

    Raises:
      UnsupportedOperationError: If the function uses an operation that has no ONNX form here.
    """
    leaves, structure = jax.tree.flatten(list(specs.values()))
    input_names = [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for name, spec in specs.items()
        for path, _ in jax.tree.leaves_with_path({name: spec})
    ]
    graph = Graph()
    views = [graph.add_input(spec.shape, spec.dtype) for spec in leaves]
    results = apply_function(
        graph, lambda _, *x: function(*jax.tree.unflatten(structure, x)), None, *views
    )
    results = results if isinstance(results, dict) else {result_name: results}
    outputs = {name: graph.repeat_rows(graph.to_node(view)) for name, view in results.items()}

    writer = _NodeWriter()
    for node, name in zip(graph.inputs, input_names, strict=True):
        writer.names[node] = writer.add_reshape(name, node.width)
    for node in graph.select_nodes(outputs.values()):
        writer.names[node] = writer.convert_node(node)
    for name, node in outputs.items():
        reshaped = writer.add_reshape(writer.names[node], *results[name].shape)
        writer.nodes.append(helper.make_node("Identity", [reshaped], [name]))
    byte_count = sum(constant.nbytes for constant in writer.constants.values())
    if byte_count > onnx.checker.MAXIMUM_PROTOBUF:
        raise ConfigError("the model is over the 2 GiB limit of an ONNX file; use format=jax")

    onnx_graph = helper.make_graph(
        writer.nodes,
        function.__name__,
        [_describe_tensor(name, view) for name, view in zip(input_names, views, strict=True)],
        [_describe_tensor(name, view) for name, view in results.items()],
        [numpy_helper.from_array(array, name) for name, array in writer.constants.items()],
    )
    return helper.make_model_gen_version(
        onnx_graph,
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        producer_name="distirl_jax",
        producer_version=distirl_jax.__version__,
    )


def widen_dtype(dtype: Any) -> np.dtype:
    """Returns the type that `dtype` has in an ONNX model."""
    return np.dtype(np.int64 if np.dtype(dtype).kind in "iu" else dtype)


def _get_tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(widen_dtype(dtype))


def _describe_tensor(name: str, view: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_tensor_type(view.dtype), ["rows", *view.shape])


class _NodeWriter:
    """Collects ONNX nodes and constants. Each method returns the name of the value that it adds."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.names: dict[Node, str] = {}

    def add_operator(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(values, widen_dtype(dtype))
        return name

    def add_reshape(self, value: str, *row_shape: int) -> str:
        return self.add_operator("Reshape", value, self.add_constant([-1, *row_shape]))

    def add_cast(self, value: str, dtype: Any) -> str:
        return self.add_operator("Cast", value, to=_get_tensor_type(dtype))

    def add_reduction(self, operator: str, value: str, node: Node) -> str:
        groups = self.add_reshape(value, node.width, node.parameter)
        if operator == "ArgMax":
            return self.add_operator(operator, groups, axis=2, keepdims=0)
        return self.add_operator(operator, groups, self.add_constant([2]), keepdims=0)

    def convert_node(self, node: Node) -> str:
        add, dtype, inputs = self.add_operator, node.dtype, [self.names[x] for x in node.inputs]
        match node.operation:
            case name if name in _OPERATORS:
                return add(_OPERATORS[name], *inputs)
            case name if name in _BOOLEAN_OPERATORS and dtype.kind == "b":
                return add(_BOOLEAN_OPERATORS[name], *inputs)
            case name if name in _FLOAT32_OPERATORS:
                result = add(_FLOAT32_OPERATORS[name], self.add_cast(inputs[0], np.float32))
                return self.add_cast(result, dtype)
            case name if name in _REDUCTION_OPERATORS:
                return self.add_reduction(_REDUCTION_OPERATORS[name], inputs[0], node)
            case "argmax":
                return self.add_reduction("ArgMax", inputs[0], node)
            case "reduce_and":
                flags = self.add_cast(inputs[0], np.float32)
                return self.add_cast(self.add_reduction("ReduceMin", flags, node), bool)
            case "constant":
                return self.add_constant(node.parameter, dtype)
            case "cast":
                return self.add_cast(inputs[0], dtype)
            case "repeat":
                shape = add(
                    "Concat", add("Shape", inputs[1], end=1), self.add_constant([1]), axis=0
                )
                return add("Expand", inputs[0], shape)
            case "concatenate":
                return add("Concat", *inputs, axis=1)
            case "take":
                return add("Gather", inputs[0], self.add_constant(node.parameter), axis=1)
            case "gather" if node.inputs[0].is_batched:
                return add("GatherElements", *inputs, axis=1)
            case "gather":
                return add("Gather", self.add_reshape(inputs[0]), inputs[1])
            case "matmul":
                b, m, k, n = node.parameter
                if b == 1 and not node.inputs[1].is_batched:  # One product for all rows.
                    left, right = self.add_reshape(inputs[0], k), self.add_reshape(inputs[1], n)
                else:
                    left = self.add_reshape(inputs[0], b, m, k)
                    right = self.add_reshape(inputs[1], b, k, n)
                return self.add_reshape(add("MatMul", left, right), node.width)
            case "ne":
                return add("Not", add("Equal", *inputs))
            case "is_finite":
                infinity = self.add_constant(np.inf, node.inputs[0].dtype)
                return add("Less", add("Abs", inputs[0]), infinity)
            case "log1p":
                return add("Log", add("Add", inputs[0], self.add_constant(1, dtype)))
            case "expm1":
                return add("Sub", add("Exp", inputs[0]), self.add_constant(1, dtype))
            case "erfc":
                erf = self.add_cast(add("Erf", self.add_cast(inputs[0], np.float32)), dtype)
                return add("Sub", self.add_constant(1, dtype), erf)
        raise UnsupportedOperationError(node.operation)
