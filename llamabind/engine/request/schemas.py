"""JSON Schemas: from Python types, back to values, and walking their keywords."""

import collections.abc as abc
import dataclasses
import enum
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from llamabind import checks
from llamabind.errors import InvalidInputError

MAX_BYTES = 1 << 20
Schema = dict[str, Any]

_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_UNIONS = (typing.Union, types.UnionType)
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ABOUT_ITEMS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
_ABOUT_PROPERTIES = ("additionalProperties", "propertyNames", "unevaluatedProperties")
_COMBINING = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_NESTED = (*_ABOUT_ITEMS, *_ABOUT_PROPERTIES, *_COMBINING)


def _is_pydantic(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_json_schema")


def json_schema(schema: Any) -> Schema:
    if isinstance(schema, type) and (_is_pydantic(schema) or dataclasses.is_dataclass(schema)):
        builder = Builder()
        schema = builder.finish(builder.describe(schema, schema.__name__))
    elif not isinstance(schema, Mapping):
        raise checks.wrong_type(
            "schema", schema, "a JSON Schema dict, a Pydantic model or a dataclass"
        )
    result: Schema = checks.plain("schema", schema, MAX_BYTES)
    checks.integer("The size of schema in bytes", len(json.dumps(result)), 0, MAX_BYTES)
    return result


def parser(schema: Any) -> Callable[[str], Any] | None:
    """What turns an answer under `schema` into `Result.parsed`."""
    if schema is None:
        return None
    return lambda text: _build(schema, json.loads(text))


class Builder:
    """Describes annotations, collecting the classes that they name as definitions."""

    def __init__(self) -> None:
        self._definitions: Schema = {}
        self._names: dict[Any, str] = {}

    def finish(self, schema: Schema) -> Schema:
        if "$ref" in schema:
            reference = schema["$ref"]
            name = reference.removeprefix("#/$defs/")
            schema = self._definitions[name]
            if json.dumps(reference) not in json.dumps(self._definitions, default=str):
                del self._definitions[name]
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def fields(self, hints: Mapping[str, Any], required: list[str], where: str) -> Schema:
        properties = {name: self.describe(hint, f"{where}.{name}") for name, hint in hints.items()}
        return {"type": "object", "properties": properties, "required": required}

    def describe(self, kind: Any, where: str) -> Schema:
        origin, args = get_origin(kind) or kind, get_args(kind)
        if origin is Annotated:
            if not all(isinstance(note, str) for note in args[1:]):
                raise InvalidInputError(f"{where} has {args[1]!r}, which needs a Pydantic model.")
            return {**self.describe(args[0], where), "description": " ".join(args[1:])}
        if kind is Any:
            return {}
        if isinstance(kind, type) and kind in _SIMPLE:
            return {"type": _SIMPLE[kind]}
        if origin is Literal or isinstance(kind, enum.EnumMeta):
            values = [getattr(value, "value", value) for value in args or list(kind)]
            return (
                {"type": "string", "enum": values}
                if all(isinstance(v, str) for v in values)
                else {"enum": values}
            )
        if origin in _UNIONS:
            return {"anyOf": [self.describe(arg, where) for arg in args]}
        if origin is tuple and args and args[-1] is not ...:
            items = [self.describe(arg, where) for arg in args]
            return {
                "type": "array",
                "prefixItems": items,
                "minItems": len(args),
                "maxItems": len(args),
            }
        if origin in (list, tuple, abc.Sequence):
            return {"type": "array", "items": self.describe(args[0] if args else Any, where)}
        if origin in (dict, abc.Mapping) and args[:1] in ((), (str,)):
            return {
                "type": "object",
                "additionalProperties": self.describe(args[1], where) if args else True,
            }
        if _is_pydantic(kind) or dataclasses.is_dataclass(kind) or is_typeddict(kind):
            return self._reference(kind)
        raise InvalidInputError(
            f"{where} has the type {kind!r}, which has no JSON form here. Use str, int, float, bool, "
            "None, Literal, Enum, list, tuple, dict, a union, a dataclass or a Pydantic model."
        )

    def _reference(self, kind: Any) -> Schema:
        if kind not in self._names:
            name = self._names[kind] = f"T{len(self._names)}"
            if _is_pydantic(kind):
                try:
                    schema = kind.model_json_schema(ref_template=f"#/$defs/{name}_{{model}}")
                except Exception as error:
                    raise InvalidInputError(
                        f"{kind.__name__} has no JSON Schema: {error}"
                    ) from error
                self._definitions |= {f"{name}_{k}": v for k, v in schema.pop("$defs", {}).items()}
            else:
                schema = self.fields(*_members(kind), kind.__name__)
            self._definitions[name] = schema
        return {"$ref": f"#/$defs/{self._names[kind]}"}


def hints_of(thing: Any) -> dict[str, Any]:
    try:
        return get_type_hints(thing, localns={thing.__name__: thing}, include_extras=True)
    except (NameError, TypeError, AttributeError) as error:
        raise InvalidInputError(
            f"The annotations of {thing!r} cannot be read: {error}. Define their types at module level."
        ) from None


def _members(kind: Any) -> tuple[dict[str, Any], list[str]]:
    hints = hints_of(kind)
    if is_typeddict(kind):
        return get_type_hints(kind), [name for name in hints if name in kind.__required_keys__]
    fields = [field for field in dataclasses.fields(kind) if field.init]
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required


def _build(kind: Any, value: Any) -> Any:
    """`value` as a `kind`. A mismatch raises, which is how a union finds its member."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if kind is Any or isinstance(kind, Mapping):
        return value
    if origin is Annotated:
        return _build(args[0], value)
    if origin in _UNIONS:
        for member in args[:-1]:
            try:
                return _build(member, value)
            except (ValueError, TypeError):
                continue
        return _build(args[-1], value)
    if _is_pydantic(kind):
        return kind.model_validate_json(json.dumps(value))
    if origin is Literal or isinstance(kind, enum.EnumMeta):
        options = args or list(kind)
        return options[[getattr(option, "value", option) for option in options].index(value)]
    if isinstance(value, dict) and (dataclasses.is_dataclass(kind) or is_typeddict(kind)):
        hints = _members(kind)[0]
        return origin(**{name: _build(hints.get(name), item) for name, item in value.items()})
    if isinstance(value, dict) and origin in (dict, abc.Mapping):
        return {key: _build(args[1] if args else Any, item) for key, item in value.items()}
    if isinstance(value, list) and origin in (list, tuple, abc.Sequence):
        fixed = origin is tuple and args and args[-1] is not ...
        kinds = args if fixed else [args[0] if args else Any] * len(value)
        items = [_build(k, item) for k, item in zip(kinds, value, strict=True)]
        return tuple(items) if origin is tuple else items
    if type(value) is kind or (kind is float and type(value) is int):
        return float(value) if kind is float else value
    raise TypeError(f"{value!r} is not a {kind}")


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
