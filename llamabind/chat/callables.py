"""Whatever Python can call, as a tool."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic

from llamabind import checks
from llamabind.schema import from_pydantic


@dataclass(frozen=True)
class Tool:
    """`run` takes what `parse` makes of the model's arguments, which are JSON."""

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
    target, bound = given, set[str]()
    while isinstance(target, functools.partial):
        bound.update(target.keywords)
        target = target.func
    if not callable(target) or isinstance(target, type):
        raise checks.wrong_type(
            "A tool", given, "a dict, a function, a callable object or a pydantic class"
        )
    function = (
        target if inspect.isroutine(target) or hasattr(target, "__wrapped__") else target.__call__
    )
    if not hasattr(function, "__annotations__"):
        raise checks.wrong_type("A tool", given, "written in Python, with type annotations")
    name = getattr(given, "__name__", None) or getattr(target, "__name__", type(target).__name__)
    doc = inspect.cleandoc(function.__doc__ or "") or inspect.getdoc(target) or ""
    # What a partial binds is neither shown to the model nor taken from it.
    shown = inspect.signature(given).parameters.keys() - bound
    schema, parse = from_pydantic.of_function(function, name, doc, shown)
    return Tool(
        name,
        schema,
        parse,
        lambda arguments: given(**arguments),
        inspect.iscoroutinefunction(function),
    )
