"""Helpers that walk and combine the keywords of a JSON Schema."""

from collections.abc import Callable, Iterator
from typing import Any

MAX_BYTES = 1 << 20
Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS)
_ABOUT_ITEMS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
_ABOUT_PROPERTIES = ("additionalProperties", "propertyNames", "unevaluatedProperties")
_COMBINING = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_NESTED = (*_ABOUT_ITEMS, *_ABOUT_PROPERTIES, *_COMBINING)


def children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield the direct subschemas of a schema, each with its relative JSON Pointer."""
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
    """Yield each subschema with its JSON Pointer, innermost first."""
    for step, child in children(schema):
        yield from walk(child, path + step)
    yield path, schema


def mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """Return a copy with `change` applied to the value at each position that holds a subschema."""
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            result[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in _NESTED:
            result[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
    return result


def typed(node: Schema, keyword: str, kind: type) -> Any:
    """Return the keyword's value if it has this type, or else an empty one. The compilers report wrong types."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def branches(node: Schema) -> list[Any]:
    return [part for key in ("anyOf", "oneOf", "allOf") for part in typed(node, key, list)]


def without(schema: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keywords}


def merged(inner: Schema, outer: Schema) -> Schema:
    """Merge the keywords of two schemas. The result has the properties of both."""
    both = inner | outer
    if properties := typed(inner, "properties", dict) | typed(outer, "properties", dict):
        both["properties"] = properties
    if required := typed(inner, "required", list) + typed(outer, "required", list):
        both["required"] = list(dict.fromkeys(map(str, required)))
    return both
