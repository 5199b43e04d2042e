"""Finds out what a template includes, by rendering a chat of the same shape with numbered markers as text."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llamabind.backend.template import Format
from llamabind.chat.prompt import tool_rewrites
from llamabind.chat.prompt.message_rewrites import AS_GIVEN, PLAIN_ID, REWRITES, Messages, Rewrite
from llamabind.chat.prompt.messages import Message
from llamabind.chat.tools.tool_parameters import simplified
from llamabind.errors import InvalidInputError

Tools = list[dict[str, Any]]
Render = Callable[[Messages, Tools], tuple[str, Format]]
MAX_SHAPES = 256  # entries in each of the probe's caches
_INDIRECT = {"$ref", "allOf", "anyOf", "oneOf"}
_MARK = re.compile(r"mark(\d+)x")


class _Kind(NamedTuple):
    """The properties of a message that affect how a template treats it."""

    role: str
    has_text: bool
    has_reasoning: bool
    n_calls: int
    has_name: bool


def _kind(message: Message) -> _Kind:
    has_text, n_calls = bool(message["content"].strip()), len(message.get("tool_calls", ()))
    return _Kind(
        message["role"],
        has_text,
        "reasoning_content" in message,
        min(n_calls, 3),
        "name" in message,
    )


def _shape(messages: Messages) -> tuple[_Kind, ...]:
    """Return each message's kind. A short pattern that repeats is cut to two repeats, so long chats share a shape."""
    kinds: list[_Kind] = []
    for message in messages:
        kinds.append(_kind(message))
        for n in (1, 2, 3, 4):
            if kinds[-n:] == kinds[-2 * n : -n] == kinds[-3 * n : -2 * n]:
                if n > 1 or kinds[-1].role != "tool" or kinds[-4:-3] == kinds[-1:]:
                    del kinds[-n:]
                break
    return tuple(kinds)


def _ids(messages: Messages) -> str:
    """Classify call ids: "broken" if one is missing or unmatched, "plain" if all match `PLAIN_ID`, else "foreign"."""
    called = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    answered = {m.get("tool_call_id") for m in messages if m["role"] == "tool"}
    if not all(called) or not answered <= set(called):
        return "broken"
    return "plain" if all(map(PLAIN_ID.fullmatch, called)) else "foreign"


def _tool(name: str, description: str = "") -> dict[str, Any]:
    properties = {"value": {"type": "string", "description": "A value"}}
    parameters = {"type": "object", "properties": properties, "required": ["value"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_GREETING = [{"role": "user", "content": "Hi"}]
# A template shows this constant only if it prints a schema whole, as JSON.
_ODD_TOOL = _tool("tool")
_ODD_TOOL["function"]["parameters"]["$defs"] = {"other": {"const": "mark0x"}}


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()


def _call(call_id: str, value: object) -> dict[str, Any]:
    function = {"name": "tool", "arguments": {"value": value}}
    return {"id": call_id, "type": "function", "function": function}


def _example(shape: tuple[_Kind, ...], ids: str, has_tools: bool) -> tuple[Messages, Tools, int]:
    """Build a chat of that shape. Return it with its tools and the number of markers that they hold."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    messages: Messages = []
    open_ids: list[str] = []
    for kind in shape:
        message: Message = {"role": kind.role, "content": mark() if kind.has_text else ""}
        if kind.has_reasoning:
            message["reasoning_content"] = "Hm."  # templates leave out old reasoning on purpose
        if kind.has_name:
            message["name"] = "tool"
        if kind.n_calls:
            prefix = "call" if ids == "plain" else "call_0123"
            open_ids = [f"{prefix}{len(marks) + i:05}" for i in range(kind.n_calls)]
            message["tool_calls"] = [_call(call_id, mark()) for call_id in open_ids]
        if kind.role == "tool":
            message["tool_call_id"] = open_ids.pop(0) if open_ids else "unknown00"
        messages.append(message)
    return messages, [_tool("tool", mark())] if has_tools else [], len(marks)


class TemplateProbe:
    """Caches what probing has shown about one template. Several threads may run the same probe at once."""

    def __init__(self) -> None:
        self._rewrites: dict[object, Rewrite] = {}
        self._shows_schemas: bool | None = None
        self._hidden: dict[bytes, tool_rewrites.Hidden] = {}
        self._nulls: tuple[str, ...] | None = None
        self._misprinted: tuple[type, ...] | None = None

    def rewrite_for(
        self, messages: Messages, has_tools: bool, plain: bool, settings: object, render: Render
    ) -> Rewrite:
        """Return the smallest rewrite after which the template includes everything.

        `settings` is part of the cache key, because it can change what the template does. With `plain`, only rewrites
        that turn tools into text are tried.
        """
        shape, ids = _shape(messages), _ids(messages)
        key = shape, ids, has_tools, plain, _digest(settings)
        if (known := self._rewrites.get(key)) is None:
            example = _example(shape, ids, has_tools)
            candidates = [rewrite for rewrite in REWRITES if rewrite.tidies or ids != "broken"]
            candidates = [rewrite for rewrite in candidates if rewrite.plain or not plain]
            known = next(
                (rewrite for rewrite in candidates if _shows_all(rewrite, *example, render)),
                AS_GIVEN,
            )
            if len(self._rewrites) >= MAX_SHAPES:
                self._rewrites = {}
            self._rewrites[key] = known
        return known

    def tools_to_show(self, tools: Tools, render: Render) -> Tools:
        """Return the tools in a form in which the template shows every parameter, enum value and description."""
        if not tools:
            return tools
        if self._shows_schemas is None:
            try:
                self._shows_schemas = "mark0x" in render(_GREETING, [_ODD_TOOL])[0]
            except InvalidInputError:
                render(_GREETING, [_tool("tool")])  # raises if the request's options are at fault
                self._shows_schemas = False
        if self._shows_schemas:
            # Even a template that prints JSON may skip a schema that has no `properties` at its top.
            is_indirect = any(tool["function"]["parameters"].keys() & _INDIRECT for tool in tools)
            if not (is_indirect and self._omitted(tools, render)):
                return tools
        tools = simplified(tools)
        return tool_rewrites.described(tools, self._omitted(tools, render))

    def _omitted(self, tools: Tools, render: Render) -> tool_rewrites.Hidden:
        if (hidden := self._hidden.get(key := _digest(tools))) is None:
            hidden = tool_rewrites.hidden(tools, lambda marked: render(_GREETING, marked)[0])
            if len(self._hidden) >= MAX_SHAPES:
                self._hidden = {}
            self._hidden[key] = hidden
        return hidden

    def nulls(self, render: Render) -> tuple[str, ...]:
        """Return the words that mean null in a format that writes strings unquoted, and () for other formats."""
        if self._nulls is None:
            text, null = (_with_argument(value, render) for value in ("mark0x", None))
            before, found, after = text.partition("mark0x")
            is_bare = found and not before.endswith(('"', "'", '"|>'))
            own = null.removeprefix(before).removesuffix(after)
            self._nulls = ("null", own if own == "None" else "null") if is_bare else ()
        return self._nulls

    def misprinted_types(self, render: Render) -> tuple[type, ...]:
        """Return the argument types that the template corrupts by printing them without `tojson`.

        llama.cpp's Jinja then prints null and objects as nothing, and joins an array's items with no separator.
        """
        if self._misprinted is None:
            number, null = (_with_argument(value, render) for value in (90210, None))
            if "90210" not in number:  # this request's options may be the cause, so do not cache
                return ()
            is_misprinted: dict[type, bool] = {
                type(None): number.replace("90210", "") == null,
                list: "9021090210" in _with_argument([90210, 90210], render),
                dict: "90210" not in _with_argument({"key": 90210}, render),
            }
            self._misprinted = tuple(kind for kind, found in is_misprinted.items() if found)
        return self._misprinted


def _with_argument(value: object, render: Render) -> str:
    """Render a chat whose one call has this argument. Return "" if the template rejects it."""
    exchange: Messages = [
        *_GREETING,
        {"role": "assistant", "content": "", "tool_calls": [_call("call00000", value)]},
        {"role": "tool", "content": "Done", "tool_call_id": "call00000", "name": "tool"},
    ]
    try:
        return render(exchange, [_tool("tool")])[0]
    except InvalidInputError:
        return ""


def _shows_all(
    rewrite: Rewrite, messages: Messages, tools: Tools, n_marks: int, render: Render
) -> bool:
    try:
        text, form = render(rewrite.apply(messages, tools), [] if rewrite.plain else tools)
    except InvalidInputError:
        return False
    can_call = rewrite.plain or not tools or bool(form.calls_grammar or form.grammar)
    return can_call and len(set(_MARK.findall(text))) == n_marks and _in_place(messages, text)


def _in_place(messages: Messages, text: str) -> bool:
    """Whether later system messages stay in place. Moving one to the top would invalidate the cached prefix."""
    reached = -1
    for message in (message for message in messages if message["content"]):
        if message["role"] not in ("system", "developer"):
            reached = max(reached, text.find(message["content"]))
        elif text.rfind(message["content"]) < reached:
            return False
    return True
