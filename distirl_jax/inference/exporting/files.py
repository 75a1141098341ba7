"""The exported directory: a serialized function in each file, and `export.json`."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, Literal

import jax

import distirl_jax
from distirl_jax.errors import ConfigError
from distirl_jax.inference.exporting.encoders import get_invalid_label
from distirl_jax.inference.exporting.functions import ExportFunctions
from distirl_jax.inference.graphs.lowering import UnsupportedOperationError
from distirl_jax.inference.model import Model
from distirl_jax.storage.paths import atomic_write_directory, require_empty_directory
from distirl_jax.validation import require_extra, validate

FORMAT_VERSION = 1
# By the learned output that each file requires.
_JAX_FILES = {"policy": "policy.jax", "reward": "reward.jax", "critic": "payment.jax"}
_ONNX_FILES = {"policy": "policy.onnx", "reward": "reward.onnx", "critic": "shaped_reward.onnx"}
# Small enough that the rounding of float32 inputs leaves the outputs within about 1e-4.
_MAX_ONNX_ROUNDING_ERROR = 2e-5


def export(
    model: Model, directory: str | os.PathLike[str], format: Literal["jax", "onnx"] = "jax"
) -> None:
    """Writes the pooled policy and reward as files that run without this package.

    Args:
      model: The model to export. Its encoders are included in the functions.
      directory: A new or empty directory, which is written atomically.
      format: "jax" files need only jax and flatbuffers. "onnx" files need only an ONNX runtime;
        writing them requires the extra `onnx`.
    """
    validate("format", format, Literal["jax", "onnx"])
    model.require_convergence()
    path, files = require_empty_directory(directory), _serialize_model(model, format)
    with atomic_write_directory(path) as temporary_path:
        for name, content in files.items():
            (temporary_path / name).write_bytes(content)


def _serialize_model(model: Model, format: str) -> dict[str, bytes]:
    if format == "onnx":
        require_extra("onnx", "format=onnx")
        functions, serialize = ExportFunctions(model, _MAX_ONNX_ROUNDING_ERROR), _serialize_onnx
    else:
        functions, serialize = ExportFunctions(model), _serialize_jax
    with jax.enable_x64(functions.x64):
        files, format_description = serialize(functions)
        no_action = get_invalid_label() if model.encoders.actions.discrete else "NaN"
    description = {
        "format_version": FORMAT_VERSION,
        "format": format,
        "versions": {"distirl_jax": distirl_jax.__version__, "jax": jax.__version__},
        "needs_x64": functions.x64,
        **format_description,
        "no_action": no_action,
        "history": model.config.history,
        "discount": model.config.discount,
        "verdict": model.diagnostics.get("verdict"),
        "quantile_levels": functions.levels.tolist(),
    } | {role: encoder.to_json() for role, encoder in functions.encoders.items()}
    return files | {"export.json": json.dumps(description, indent=1, ensure_ascii=False).encode()}


def _serialize_jax(functions: ExportFunctions) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the files by name, and their entries of `export.json`."""
    platforms = ["cpu", "cuda"] if functions.x64 else ["cpu", "cuda", "tpu"]  # No TPU float64.
    signatures = functions.get_signatures(*jax.export.symbolic_shape("rows"))
    files, arguments = {}, {}
    for output, (function, specs) in signatures.items():
        with _omit_source_locations():
            exported = jax.export.export(jax.jit(function), platforms=platforms)(*specs.values())
        files[_JAX_FILES[output]] = bytes(exported.serialize())
        arguments[_JAX_FILES[output]] = [
            {"name": name, "form": jax.tree.map(lambda x: _format_array(x.dtype, x.shape), spec)}
            for name, spec in specs.items()
        ]
    return files, {"platforms": platforms, "arguments": arguments}


def _serialize_onnx(functions: ExportFunctions) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the files by name, and their entries of `export.json`."""
    from distirl_jax.inference.exporting import onnx_backend

    files, arguments = {}, {}
    for output, (function, specs) in functions.get_signatures().items():
        file_name = _ONNX_FILES[output]
        try:
            onnx_model = onnx_backend.convert_function(function, specs, "actions")
        except UnsupportedOperationError as error:
            raise ConfigError(
                f"cannot write {file_name}: the JAX operation {error} has no conversion; "
                "use format=jax"
            ) from None
        files[file_name] = onnx_model.SerializeToString()
        arguments[file_name] = [
            {
                "name": tensor.name,
                "form": _format_array(onnx_backend.widen_dtype(spec.dtype), ("rows", *spec.shape)),
            }
            for tensor, spec in zip(
                onnx_model.graph.input, jax.tree.leaves(list(specs.values())), strict=True
            )
        ]
    return files, {"opset": onnx_backend.OPSET_VERSION, "arguments": arguments}


@contextlib.contextmanager
def _omit_source_locations() -> Iterator[None]:
    """By default, a serialized function holds the absolute paths of the code that traced it."""
    name = "jax_traceback_in_locations_limit"
    previous_limit = getattr(jax.config, name)
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, previous_limit)


def _format_array(dtype: Any, shape: tuple[Any, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"
