"""Turns the `schema=` option into a JSON Schema and a parser. pydantic is imported only for a Python type."""

import inspect
import json
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any

from llamabind import checks
from llamabind.schema.traversal import MAX_BYTES, Schema


def json_schema(schema: Any) -> Schema:
    if not isinstance(schema, Mapping):
        schema = _described(schema).schema
    result: Schema = checks.plain("schema", schema, MAX_BYTES)
    checks.integer("The size of schema in bytes", len(json.dumps(result)), 0, MAX_BYTES)
    return result


def parser(schema: Any) -> Callable[[str], Any] | None:
    """Return the function that turns an answer's text into `Result.parsed`."""
    if schema is None:
        return None
    return loads if isinstance(schema, Mapping) else _described(schema).parse


def loads(text: str) -> Any:
    return json.loads(text, parse_float=_finite)


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{text} is too large for a float")
    return value


def _described(kind: Any) -> Any:
    is_value = isinstance(kind, str | bytes | int | float | list | tuple | set)
    if is_value or (inspect.isroutine(kind) and not typing.get_origin(kind)):
        raise checks.wrong_type("schema", kind, "a JSON Schema dict, or a type that pydantic knows")
    from llamabind.schema import from_pydantic

    return from_pydantic.of_type(kind)
