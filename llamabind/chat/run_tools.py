"""`run_tools`."""

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import pydantic
import pydantic_core

from llamabind import checks
from llamabind.chat.calls import ToolCall
from llamabind.errors import InvalidInputError
from llamabind.schema import from_pydantic


def run_tools(
    calls: Iterable[ToolCall], functions: Iterable[Callable[..., Any]]
) -> list[dict[str, str]]:
    """Make a model's calls, in order. Returns a "tool" message for each, to append to the history.

    Arguments are converted to their annotated types. A result that is no string becomes JSON. An unknown
    name, wrong arguments and an exception are reported to the model as that call's result.

    Args:
        calls: A result's `tool_calls`.
        functions: Those that may be called. With an `async` one, run this on a thread that has no
            event loop, as `asyncio.to_thread` does.
    """
    wanted = checks.items("calls", calls, "ToolCall")
    for call in wanted:
        if not isinstance(call, ToolCall):
            raise checks.wrong_type("Each of calls", call, "a ToolCall")
    given = checks.items("functions", functions, "functions")
    parsers = [from_pydantic.of_function(function).parse for function in given]
    tools = {f.__name__: (f, parse) for f, parse in zip(given, parsers, strict=True)}
    if len(tools) < len(given):
        raise InvalidInputError("Two tools have the same name. Rename one.")
    if any(map(inspect.iscoroutinefunction, given)) and _has_a_loop():
        raise InvalidInputError(
            "run_tools cannot wait for an async tool within an event loop. "
            "Use `await asyncio.to_thread(lb.run_tools, calls, functions)`."
        )
    return [
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": _run(call, tools)}
        for call in wanted
    ]


def _has_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run(call: ToolCall, tools: dict[str, tuple[Callable[..., Any], Callable[[str], Any]]]) -> str:
    if call.name not in tools:
        return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(tools)}."
    function, parse = tools[call.name]
    try:
        try:
            arguments = parse(json.dumps(call.arguments))
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: wrong arguments. {'; '.join(faults)}."
        result = function(**arguments)
        if inspect.isawaitable(result):
            result = asyncio.run(_wait(result))
        if not isinstance(result, str):
            plain = pydantic_core.to_jsonable_python(result, fallback=_fallback)
            result = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    except Exception as error:
        logging.getLogger("llamabind").info("The tool %s failed", call.name, exc_info=True)
        result = f"Error: {type(error).__name__}: {error}"
    return str(result.encode(errors="replace").decode())  # a lone surrogate could not be sent back


async def _wait(result: Awaitable[Any]) -> Any:
    return await result


def _fallback(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
