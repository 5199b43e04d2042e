"""Converts Python types and function signatures to JSON Schemas, through pydantic."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import NotRequired, TypedDict, get_type_hints

from llamabind.errors import InvalidInputError
from llamabind.schema import typed_dicts
from llamabind.schema.references import inlined, require_tags
from llamabind.schema.traversal import Schema, without


class Described(NamedTuple):
    """A JSON Schema and the function that parses JSON that matches it. The schema is shared, so do not change it."""

    schema: Schema
    parse: Callable[[str], Any]


class _ForModels(GenerateJsonSchema):
    """Describes what pydantic will accept, using keywords that a grammar can enforce."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles would only repeat the field names in a tool's prompt

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def set_schema(self, schema: Any) -> Any:
        return without(super().set_schema(schema), "uniqueItems")  # a set drops duplicates

    def frozenset_schema(self, schema: Any) -> Any:
        return without(super().frozenset_schema(schema), "uniqueItems")

    def dict_schema(self, schema: Any) -> Any:
        described = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            described["propertyNames"] = {"pattern": "^-?(0|[1-9][0-9]{0,18})$"}
        return described

    def tagged_union_schema(self, schema: Any) -> Any:
        described = super().tagged_union_schema(schema)
        # Members may overlap if the discriminator is a function.
        described["anyOf"] = described.pop("oneOf")
        return described

    def dataclass_schema(self, schema: Any) -> Any:
        return _with_notes(super().dataclass_schema(schema), schema.get("cls"))

    def typed_dict_schema(self, schema: Any) -> Any:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))


def _with_notes(schema: Schema, holder: Any) -> Schema:
    """Use the text in `Annotated[str, "..."]` as a description, which pydantic does not do."""
    with contextlib.suppress(NameError, TypeError, AttributeError):
        for name, hint in typed_dicts.hints(holder).items():
            while get_origin(hint) not in (None, Annotated) and len(get_args(hint)) == 1:
                [hint] = get_args(hint)  # unwrap NotRequired
            notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
            if notes and name in schema.get("properties", ()):
                schema["properties"][name].setdefault("description", " ".join(notes))
    return schema


def _adapter(kind: Any) -> "pydantic.TypeAdapter[Any]":
    if isinstance(kind, pydantic.TypeAdapter):
        return kind
    try:
        return pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError as error:
        if error.code != "typed-dict-version":
            raise
    return typed_dicts.adapter(kind)


def _describe(kind: Any, name: str) -> Described:
    try:
        adapter = _adapter(kind)
        schema = adapter.json_schema(schema_generator=_ForModels)
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(" Set `arbitrary")[0].rstrip(".")
        raise InvalidInputError(
            f"{name} has no JSON form: {reason}. Use types that pydantic knows, defined at module level."
        ) from error
    require_tags(schema)
    return Described(schema, adapter.validate_json)


def of_type(kind: Any) -> Described:
    try:
        hash(kind)
    except TypeError:
        return _describe(kind, repr(kind))
    return _of_hashable(kind)


@functools.lru_cache(256)
def _of_hashable(kind: Any) -> Described:
    return _describe(kind, getattr(kind, "__name__", None) or repr(kind))


def of_function(
    function: Callable[..., Any], name: str, doc: str, shown: Collection[str]
) -> Described:
    """Describe the `shown` parameters as an object, with the rest of `doc` as its "description"."""
    try:
        hints = _hints_of(function, shown)
    except (NameError, TypeError, AttributeError) as error:
        raise InvalidInputError(
            f"The annotations of {name} cannot be read: {error}. Define their types at module level."
        ) from None
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name in shown]
    fields = {parameter.name: _field(name, parameter, hints) for parameter in parameters}
    define: Any = TypedDict  # a type checker wants the fields written out
    arguments = define(name, fields)
    arguments.__pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    schema, parse = _describe(arguments, f"A parameter of the tool {name}")
    schema = inlined(without(schema, "title", "additionalProperties"))
    return Described(_documented(schema, doc, inspect.signature(function).parameters), parse)


def _hints_of(function: Any, names: Collection[str]) -> dict[str, Any]:
    """A hidden parameter's type, such as a connection's, may be imported only for type checkers."""
    annotations = {name: hint for name, hint in function.__annotations__.items() if name in names}
    holder = types.SimpleNamespace(__annotations__=annotations)
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(holder, scope, include_extras=True)


def of_model(model: type[pydantic.BaseModel]) -> Described:
    """Describe a pydantic class as a tool's parameters."""
    schema, parse = _describe(model, model.__name__)
    return Described(inlined(without(schema, "title")), parse)


def _field(tool: str, parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
    by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    if not by_name or parameter.name not in hints:
        raise InvalidInputError(
            f"The parameter {parameter} of the tool {tool} must have a type annotation, and "
            "it must be possible to pass it by keyword."
        )
    hint, default = hints[parameter.name], parameter.default
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    return hint if default is parameter.empty else NotRequired[hint]


def _documented(schema: Schema, docstring: str, parameters: Collection[str]) -> Schema:
    """Move what a docstring says of each parameter to that parameter."""
    with contextlib.suppress(Exception):  # then the model gets the docstring as it is
        parsed = docstring_parser.parse(docstring)
        known = [entry for entry in parsed.params if entry.arg_name in parameters]
        for entry in known:
            if entry.description and entry.arg_name in schema["properties"]:
                schema["properties"][entry.arg_name].setdefault("description", entry.description)
        if known:
            parsed.meta = [entry for entry in parsed.meta if entry not in known]
            docstring = docstring_parser.compose(parsed).strip()
    return schema | {"description": docstring} if docstring else schema
