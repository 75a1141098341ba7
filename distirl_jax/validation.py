"""Constrained types for settings and arguments, and the function that validates against them."""

import functools
import importlib.util
from collections.abc import Mapping
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt

from distirl_jax.errors import ConfigError

FiniteFloat = float
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
Fraction = Annotated[float, Gt(0), Le(1)]
FractionBelowOne = Annotated[float, Ge(0), Lt(1)]
PositiveInt = Annotated[int, Gt(0)]
Seed = Annotated[int, Ge(0), Lt(2**31)]


def validate(name: str, value: Any, annotation: Any) -> Any:
    """Checks a value against a Pydantic annotation, strictly: "5" and True are not integers.

    Args:
      name: The parameter's name, for the error message.
      value: The value. NumPy values count as built-in ones, lists as tuples and mappings as tuples
        of pairs.
      annotation: A type with its constraints. Floats must be finite.

    Returns:
      The value in hashable built-in types.

    Raises:
      ConfigError: If the value violates the annotation.
    """
    import pydantic  # Deferred, so that `--help` does not pay for it.

    try:
        return _get_adapter(annotation).validate_python(_to_hashable(value))
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{name}={value!r}: {reason[0].lower()}{reason[1:]}") from None


def require_extra(name: str, feature: str) -> None:
    """Raises `ConfigError` if the package of the extra `name`, which `feature` needs, is absent."""
    if importlib.util.find_spec(name) is None:
        raise ConfigError(f"{feature} requires the package {name}: install distirl_jax[{name}]")


@functools.cache
def _get_adapter(annotation: Any) -> Any:
    import pydantic

    options = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(annotation, config=options)


def _to_hashable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return tuple((str(key), item) for key, item in value.items())
    return tuple(map(_to_hashable, value)) if isinstance(value, list | tuple) else value
