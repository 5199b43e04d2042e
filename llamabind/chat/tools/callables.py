"""Turns any Python callable into a tool."""

import functools
import gc
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import pydantic

from llamabind import checks
from llamabind.errors import InvalidInputError
from llamabind.schema import from_pydantic

_CACHE = type(functools.cache(print))
_WRAPPERS = (functools.partial, FunctionType, _CACHE)
_MAX_DEPTH = 32  # references between a wrapper and the partial that it calls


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


def _layers(outer: Any, searches: bool = True) -> list[Any]:
    """Return a callable and everything that it wraps, down to the function that does the work."""
    if isinstance(outer, functools.partial):
        return [outer, *_layers(outer.func, searches)]
    if inspect.ismethod(outer):
        return [outer, *_layers(outer.__func__, searches)]
    if hasattr(outer, "__wrapped__"):
        stated = _layers(outer.__wrapped__, searches)
        return [outer, *(_really_called(outer, stated) if searches else stated)]
    is_last = inspect.isroutine(outer) or isinstance(outer, type)
    return [outer] if is_last else [outer, *_layers(outer.__call__, searches)]


def _really_called(wrapper: Any, stated: list[Any]) -> list[Any]:
    """`update_wrapper` can point `__wrapped__` past a partial, so look at what the wrapper refers to."""
    seen, level = {id(wrapper): wrapper}, [wrapper]
    for _ in range(_MAX_DEPTH):
        found = {
            id(each): each for holder in level for each in _held(holder) if id(each) not in seen
        }
        seen |= found
        level = list(found.values())
        forms = [
            _layers(each, searches=False) for each in level if issubclass(type(each), _WRAPPERS)
        ]
        forms = [f for f in forms if f[-1] is stated[-1] and not any(x is wrapper for x in f)]
        chains = {_partials(form): form for form in forms if _partials(form)}
        if id(stated[0]) in found:
            chains[_partials(stated)] = stated
        if len(chains) > 1:
            raise InvalidInputError(
                f"The tool {_name(wrapper)} refers to a partial and to another form of the same function, "
                "so it is unclear which parameters the model may set. Remove functools.wraps, and "
                "give the wrapper annotated parameters of its own."
            )
        if chains:
            return chains.popitem()[1]
    return stated


def _partials(layers: list[Any]) -> tuple[int, ...]:
    return tuple(id(layer) for layer in layers if isinstance(layer, functools.partial))


def _held(holder: Any) -> list[Any]:
    """The callables that a function or an object refers to, except through `__wrapped__`."""
    if type(holder) is FunctionType:
        values = gc.get_referents(*holder.__closure__ or ())
        values += map(holder.__globals__.get, holder.__code__.co_names)
    elif type(holder) in (_CACHE, MethodType):
        values = gc.get_referents(holder)  # the only way to see into these
    else:
        try:
            values = [value for name, value in vars(holder).items() if name != "__wrapped__"]
        except Exception:  # it has slots, or is a proxy, which may raise anything
            values = gc.get_referents(holder)
    return [value for value in values if callable(value) and not issubclass(type(value), type)]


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
