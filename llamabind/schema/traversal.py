"""JSON Schemas, and walking their keywords."""

from collections.abc import Iterator
from typing import Any

MAX_BYTES = 1 << 20
Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ABOUT_ITEMS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
_ABOUT_PROPERTIES = ("additionalProperties", "propertyNames", "unevaluatedProperties")
_COMBINING = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_NESTED = (*_ABOUT_ITEMS, *_ABOUT_PROPERTIES, *_COMBINING)


def children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The subschemas directly within a schema, each with its JSON Pointer from there."""
    for keyword, value in schema.items():
        found: list[tuple[str, Any]] = []
        if keyword in _MAPS and isinstance(value, dict):
            found = [(f"/{k.replace('~', '~0').replace('/', '~1')}", v) for k, v in value.items()]
        elif keyword in _NESTED and isinstance(value, list):
            found = [(f"/{i}", child) for i, child in enumerate(value)]
        elif keyword in _NESTED:
            found = [("", value)]
        for step, child in found:
            if isinstance(child, dict):
                yield f"/{keyword}{step}", child


def walk(schema: Schema, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """Each subschema and its JSON Pointer, innermost first."""
    for step, child in children(schema):
        yield from walk(child, path + step)
    yield path, schema
