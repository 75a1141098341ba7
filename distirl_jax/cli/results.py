"""What a command returns, and how it is printed: as text, or as JSON."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """The result of a command.

    Attributes:
      text: The result for people to read.
      data: The same for `--json`: dicts, lists, dataclasses, paths, NumPy values and DataFrames.
      failure: If set, it is printed on stderr after the result, and the exit status is 3.
    """

    text: str
    data: dict[str, Any]
    failure: str | None = None


def format_json(data: Any) -> str:
    """Serializes `data` as strict JSON. NaN and infinity are null, and a table is its rows."""
    import pydantic  # Deferred, so that `--help` does not pay for it.

    adapter = pydantic.TypeAdapter(Any, config=pydantic.ConfigDict(ser_json_inf_nan="null"))
    return adapter.dump_json(data, indent=1, ensure_ascii=True, fallback=_to_builtin).decode()


def _to_builtin(value: Any) -> Any:
    return value.to_dict("records") if hasattr(value, "columns") else value.tolist()
