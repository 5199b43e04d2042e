"""Lets pydantic use `typing.TypedDict`. Before Python 3.12 it accepts only `typing_extensions.TypedDict`."""

import contextlib
import dataclasses
import threading
import types
import typing
from typing import Any

import pydantic
import typing_extensions as extensions

_lock = threading.RLock()


def adapter(kind: Any) -> "pydantic.TypeAdapter[Any]":
    """Build an adapter, while a temporary pydantic hook points each `typing.TypedDict` at an accepted copy."""
    with _lock, contextlib.ExitStack() as hooks:
        for found in _classes_in(kind, set()):
            if type(found).__module__ == "typing" and typing.is_typeddict(found):
                found.__get_pydantic_core_schema__ = _hook_for(_twin(found))
                hooks.callback(delattr, found, "__get_pydantic_core_schema__")
        return pydantic.TypeAdapter(kind)


def hints(holder: Any) -> dict[str, Any]:
    return extensions.get_type_hints(holder, localns={holder.__name__: holder}, include_extras=True)


def _classes_in(kind: Any, seen: set[Any]) -> set[Any]:
    origin = typing.get_origin(kind) or kind
    inner = list(typing.get_args(kind))
    if isinstance(origin, extensions.TypeAliasType | type) and origin not in seen:
        seen.add(origin)
        if isinstance(origin, extensions.TypeAliasType):
            inner.append(origin.__value__)
        elif (
            extensions.is_typeddict(origin)
            or dataclasses.is_dataclass(origin)
            or issubclass(origin, tuple)
        ):
            inner += hints(origin).values()
    for each in inner:
        _classes_in(each, seen)
    return seen


def _twin(original: Any) -> Any:
    fields = {
        name: hint if name in original.__required_keys__ else extensions.NotRequired[hint]
        for name, hint in hints(original).items()
    }
    kept = ("__doc__", "__module__", "__pydantic_config__")
    body = {name: getattr(original, name) for name in kept if hasattr(original, name)}
    bases: list[Any] = [extensions.TypedDict]
    if parameters := getattr(original, "__parameters__", ()):
        generic: Any = typing.Generic
        bases.append(generic[parameters])
    body["__annotations__"] = fields
    return types.new_class(original.__name__, tuple(bases), None, lambda names: names.update(body))


def _hook_for(twin: Any) -> Any:
    def schema(source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(twin[arguments] if arguments else twin)

    return staticmethod(schema)
