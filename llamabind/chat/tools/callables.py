"""Turns any Python callable into a tool."""

import functools
import gc
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import pydantic

from llamabind import checks
from llamabind.schema import from_pydantic

_CACHE = type(functools.cache(print))


@dataclass(frozen=True)
class Tool:
    """A callable tool. `parse` converts the model's JSON arguments, and `run` takes the result."""

    name: str
    schema: dict[str, Any]  # of the parameters, with the tool's "description"
    parse: Callable[[str], Any]
    run: Callable[[Any], Any]
    is_async: bool

    def __call__(self, **arguments: Any) -> Any:
        return self.run(arguments)


def resolve(given: Any) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, type) and issubclass(given, pydantic.BaseModel):
        schema, parse = from_pydantic.of_model(given)
        is_async = inspect.iscoroutinefunction(given.__call__)
        return Tool(
            given.__name__, schema, parse, lambda made: made() if callable(made) else made, is_async
        )
    layers = _layers(given) if callable(given) else []
    functions = [layer for layer in layers if inspect.isroutine(layer)]
    if not functions or any(isinstance(layer, type) for layer in layers):
        raise checks.wrong_type(
            "A tool", given, "a dict, a function, a callable object or a pydantic class"
        )
    if not hasattr(function := functions[-1], "__annotations__"):
        raise checks.wrong_type("A tool", given, "written in Python, with type annotations")
    name = next(filter(None, map(_name, layers)), "<lambda>")
    doc = _docstring(layers)
    schema, parse = from_pydantic.of_function(function, name, doc, _unbound_parameters(layers))
    is_async = inspect.iscoroutinefunction(functions[0])
    return Tool(name, schema, parse, lambda arguments: given(**arguments), is_async)


def _layers(outer: Any, above: tuple[Any, ...] = ()) -> list[Any]:
    """Return a callable and everything that it wraps, down to the function that does the work."""
    above = (*above, outer)
    if isinstance(outer, functools.partial):
        return [outer, *_layers(outer.func, above)]
    if inspect.ismethod(outer):
        return [outer, *_layers(outer.__func__, above)]
    if hasattr(outer, "__wrapped__"):
        # `update_wrapper` can point `__wrapped__` past a partial that the wrapper really calls.
        stated = _layers(outer.__wrapped__, above)
        held = [each for each in _held(outer) if not any(each is x for x in (*above, *stated))]
        chains = [_layers(each, above) for each in held]
        return [outer, *max([stated, *(c for c in chains if c[-1] is stated[-1])], key=_partials)]
    is_last = inspect.isroutine(outer) or isinstance(outer, type)
    return [outer] if is_last else [outer, *_layers(outer.__call__, above)]


def _held(wrapper: Any) -> list[Any]:
    """The functions and partials that a wrapper refers to."""
    if isinstance(wrapper, FunctionType):
        values = gc.get_referents(*wrapper.__closure__ or ())
        values += map(wrapper.__globals__.get, wrapper.__code__.co_names)
    else:  # `functools.cache` shows its function only to the garbage collector
        values = [*gc.get_referents(wrapper), *getattr(wrapper, "__dict__", {}).values()]
    kinds = (functools.partial, FunctionType, _CACHE)
    return [value for value in values if issubclass(type(value), kinds)]


def _partials(layers: list[Any]) -> int:
    return sum(isinstance(layer, functools.partial) for layer in layers)


def _unbound_parameters(layers: list[Any]) -> list[str]:
    """Return the parameters that no layer binds. The model can neither see nor set the others.

    `inspect.signature` is not enough: it skips a partial that has `__wrapped__`, and lets a caller override a
    partial's keywords.
    """
    names = list(inspect.signature(layers[-1]).parameters)
    for layer in reversed(layers[:-1]):
        if isinstance(layer, functools.partial):
            names = [name for name in names[len(layer.args) :] if name not in layer.keywords]
        elif inspect.ismethod(layer):
            names = names[1:]
        elif inspect.isfunction(layer) or hasattr(layer, "__signature__"):
            own = inspect.signature(layer, follow_wrapped=False).parameters
            if not any(p.kind == p.VAR_KEYWORD for p in own.values()):
                names = [name for name in names if name in own]
    return names


def _is_object(layer: Any) -> bool:
    is_wrapper = isinstance(layer, functools.partial) or hasattr(layer, "__wrapped__")
    return not (is_wrapper or inspect.isroutine(layer))


def _name(layer: Any) -> str | None:
    name = getattr(layer, "__name__", type(layer).__name__ if _is_object(layer) else None)
    return None if name == "<lambda>" else name


def _docstring(layers: list[Any]) -> str:
    """Return the outermost function's docstring, or else an inherited one or that of the object's class."""
    own = [inspect.cleandoc(layer.__doc__ or "") for layer in layers if not _is_object(layer)]
    of_partial = inspect.getdoc(functools.partial)  # a wrapper around a partial copies this
    found = [*own, inspect.getdoc(next(x for x in layers if not isinstance(x, functools.partial)))]
    return next((doc for doc in found if doc and doc != of_partial), "")
