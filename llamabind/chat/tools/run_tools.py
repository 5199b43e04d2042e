"""Runs the tool calls that a model asks for."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

import pydantic

from llamabind import checks
from llamabind.chat.tools.callables import Tool, resolve
from llamabind.chat.tools.calls import ToolCall
from llamabind.chat.tools.results import Parts, content_of
from llamabind.errors import InvalidInputError, ToolError


def run_tools(
    calls: Iterable[ToolCall], functions: Iterable[Callable[..., Any]]
) -> list[dict[str, Any]]:
    """Run a model's tool calls in order, and return a "tool" message for each, to append to the history.

    Arguments are converted to their annotated types, and a result that is not a string becomes JSON. If a call
    names an unknown tool, has wrong arguments or raises `ToolError`, its result explains that to the model.
    For any other exception the model sees only the class, since the text may hold a secret, and the
    traceback is logged.

    Args:
        calls: A result's `tool_calls`.
        functions: The functions that the model may call. Inside an event loop, `async` ones need `arun_tools`.
    """
    wanted, tools = _checked(calls, functions)
    if any(tool.is_async for tool in tools.values()) and _has_a_loop():
        raise InvalidInputError(
            "run_tools cannot wait for an async tool within an event loop. "
            "Use `await lb.arun_tools(calls, functions)`."
        )
    messages = []
    for call in wanted:
        if inspect.isawaitable(result := _begin(call, tools)):
            result = asyncio.run(_awaited(call, result))
        messages.append(_message(call, result))
    return messages


async def arun_tools(
    calls: Iterable[ToolCall], functions: Iterable[Callable[..., Any]]
) -> list[dict[str, Any]]:
    """Like `run_tools`, but concurrent: `async` tools run on this event loop, and the others on threads.

    Args:
        calls: A result's `tool_calls`. The returned messages are in the same order.
        functions: The functions that the model may call.
    """
    wanted, tools = _checked(calls, functions)

    async def run(call: ToolCall) -> dict[str, Any]:
        if call.name in tools and tools[call.name].is_async:
            result = _begin(call, tools)
        else:
            result = await asyncio.to_thread(_begin, call, tools)
        return _message(call, await _awaited(call, result))

    return list(await asyncio.gather(*map(run, wanted)))


def _checked(calls: object, functions: object) -> tuple[list[ToolCall], dict[str, Tool]]:
    wanted = checks.items("calls", calls, "ToolCall")
    for call in wanted:
        if not isinstance(call, ToolCall):
            raise checks.wrong_type("Each of calls", call, "a ToolCall")
    given = [resolve(each) for each in checks.items("functions", functions, "functions")]
    tools = {tool.name: tool for tool in given}
    if len(tools) < len(given):
        raise InvalidInputError("Two tools have the same name. Rename one.")
    return wanted, tools


def _has_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _begin(call: ToolCall, tools: dict[str, Tool]) -> Any:
    """Return the result's content or an awaitable. This never raises, since a future cannot hold StopIteration."""
    if call.name not in tools:
        return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(tools)}."
    try:
        try:
            arguments = tools[call.name].parse(json.dumps(call.arguments))
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: wrong arguments. {'; '.join(faults)}."
        result = tools[call.name].run(arguments)
        return result if inspect.isawaitable(result) else content_of(result)
    except Exception as error:
        return _failure(call, error)


async def _awaited(call: ToolCall, result: Any) -> str | Parts:
    try:
        return content_of(await result if inspect.isawaitable(result) else result)
    except Exception as error:
        return _failure(call, error)


def _failure(call: ToolCall, error: Exception) -> str:
    if isinstance(error, ToolError):
        return f"Error: {error}"
    logging.getLogger("llamabind").error("The tool %s failed.", call.name, exc_info=error)
    return f"Error: the tool failed with {type(error).__name__}."


def _message(call: ToolCall, content: str | Parts) -> dict[str, Any]:
    # Replace lone surrogates, which `chat` would reject when the message is sent back.
    sent = content.encode(errors="replace").decode() if isinstance(content, str) else list(content)
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": sent}
