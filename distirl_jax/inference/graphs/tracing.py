"""Traces a function to the primitives that depend on its inputs, and precomputes all the others."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

# The primitives that only call another jaxpr, and the parameter that holds it.
_CALL_PARAMETERS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An array that depends on the function's inputs."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Equation(NamedTuple):
    """One primitive, of which at least one operand is a `Variable`."""

    name: str
    operands: list[Any]
    params: dict[str, Any]
    results: list[Variable]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Equations in their order of execution. An integer operand is an index in the constants."""

    inputs: list[Variable]
    equations: list[Equation]
    results: list[Variable | int]
    result_structure: Any


# One compiled program computes all constants, and models of one structure share it and the trace.
@functools.partial(jax.jit, static_argnums=(0, 2))
def trace_program(
    function: Callable[..., Any], shared: Any, input_specs: tuple[Any, ...]
) -> tuple[Program, list[Any]]:
    """Traces `function(shared, *inputs)`, with nested calls inlined and unused results removed.

    Args:
      function: A pure function of JAX arrays.
      shared: A pytree of constant arrays, such as a model's parameters.
      input_specs: A `jax.ShapeDtypeStruct` for each input.

    Returns:
      The program, and the constants that it reads.
    """
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(shared, *input_specs)
    inputs = [Variable(spec.shape, spec.dtype) for spec in input_specs]
    equations: list[Equation] = []
    constants: list[Any] = []

    def index_constant(operand: Any) -> Variable | int:
        if isinstance(operand, Variable):
            return operand
        constants.append(operand)
        return len(constants) - 1

    results = _inline_jaxpr(jaxpr, [*jax.tree.leaves(shared), *inputs], equations)
    equations = [
        equation._replace(operands=list(map(index_constant, equation.operands)))
        for equation in _select_used_equations(equations, results)
    ]
    results = list(map(index_constant, results))
    return Program(inputs, equations, results, jax.tree.structure(result_shapes)), constants


def _inline_jaxpr(jaxpr: Any, arguments: Sequence[Any], equations: list[Equation]) -> list[Any]:
    """Evaluates the primitives of constants, and appends the others to `equations`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read_value(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = [read_value(atom) for atom in equation.invars]
        if primitive.name in _CALL_PARAMETERS:
            results = _inline_jaxpr(params[_CALL_PARAMETERS[primitive.name]], operands, equations)
        elif any(isinstance(operand, Variable) for operand in operands):
            results = [Variable(x.aval.shape, x.aval.dtype) for x in equation.outvars]
            equations.append(Equation(primitive.name, operands, params, results))
        else:
            result = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return [read_value(atom) for atom in jaxpr.outvars]


def _select_used_equations(equations: list[Equation], results: list[Any]) -> list[Equation]:
    used_ids, selected = set(map(id, results)), []
    for equation in reversed(equations):
        if used_ids.intersection(map(id, equation.results)):
            used_ids.update(map(id, equation.operands))
            selected.append(equation)
    return selected[::-1]
