"""Asking a template what it shows, by rendering a chat of the same shape whose texts are numbers."""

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
MAX_SHAPES = 256  # that are remembered
_MARK = re.compile(r"mark(\d+)x")


class _Kind(NamedTuple):
    """What matters of a message to a template."""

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
    """The kinds, without the third and later repeats of any few in a row."""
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
    """Whether the ids are "plain" and each result has its call, or are "foreign" or "broken"."""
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
    """A chat of that shape, its tools, and how many marks they hold."""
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
    """What is known of one template. Several threads may find out the same thing at once."""

    def __init__(self) -> None:
        self._reshapings: dict[object, Rewrite] = {}
        self._shows_schemas: bool | None = None
        self._hidden: dict[bytes, tool_rewrites.Hidden] = {}
        self._nulls: tuple[str, ...] | None = None
        self._garbled: tuple[type, ...] | None = None

    def rewrite_for(
        self, messages: Messages, has_tools: bool, plain: bool, settings: object, render: Render
    ) -> Rewrite:
        """The least change after which the template shows everything. `settings` may sway it too.

        With `plain`, it is one that makes tools text.
        """
        shape, ids = _shape(messages), _ids(messages)
        key = shape, ids, has_tools, plain, _digest(settings)
        if (known := self._reshapings.get(key)) is None:
            example = _example(shape, ids, has_tools)
            ways = [way for way in REWRITES if way.tidies or ids != "broken"]
            ways = [way for way in ways if way.plain or not plain]
            known = next((way for way in ways if _shows_all(way, *example, render)), AS_GIVEN)
            if len(self._reshapings) >= MAX_SHAPES:
                self._reshapings = {}
            self._reshapings[key] = known
        return known

    def tools_to_show(self, tools: Tools, render: Render) -> Tools:
        """The tools in a form of which the template shows every parameter, choice and description."""
        if tools and self._shows_schemas is None:
            try:
                self._shows_schemas = "mark0x" in render(_GREETING, [_ODD_TOOL])[0]
            except InvalidInputError:
                render(_GREETING, [_tool("tool")])  # raises if the request's options are at fault
                self._shows_schemas = False
        if not tools or self._shows_schemas:
            return tools
        tools = simplified(tools)
        if (hidden := self._hidden.get(key := _digest(tools))) is None:
            hidden = tool_rewrites.hidden(tools, lambda marked: render(_GREETING, marked)[0])
            if len(self._hidden) >= MAX_SHAPES:
                self._hidden = {}
            self._hidden[key] = hidden
        return tool_rewrites.described(tools, hidden)

    def nulls(self, render: Render) -> tuple[str, ...]:
        """Where a format writes strings bare, the words that stand for null. Otherwise none."""
        if self._nulls is None:
            text, null = (_with_argument(value, render) for value in ("mark0x", None))
            before, found, after = text.partition("mark0x")
            is_bare = found and not before.endswith(('"', "'", '"|>'))
            own = null.removeprefix(before).removesuffix(after)
            self._nulls = ("null", own if own == "None" else "null") if is_bare else ()
        return self._nulls

    def garbled(self, render: Render) -> tuple[type, ...]:
        """The types of argument that the template prints bare. Upstream's Jinja then prints null and
        an object as nothing, and runs an array's items together."""
        if self._garbled is None:
            number, null = (_with_argument(value, render) for value in (90210, None))
            if "90210" not in number:  # perhaps by the fault of this request's options
                return ()
            is_garbled: dict[type, bool] = {
                type(None): number.replace("90210", "") == null,
                list: "9021090210" in _with_argument([90210, 90210], render),
                dict: "90210" not in _with_argument({"key": 90210}, render),
            }
            self._garbled = tuple(kind for kind, found in is_garbled.items() if found)
        return self._garbled


def _with_argument(value: object, render: Render) -> str:
    """The prompt after a call with this one argument, or nothing if the template refuses that."""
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
    way: Rewrite, messages: Messages, tools: Tools, n_marks: int, render: Render
) -> bool:
    try:
        text, form = render(way.apply(messages, tools), [] if way.plain else tools)
    except InvalidInputError:
        return False
    can_call = way.plain or not tools or bool(form.calls_grammar or form.grammar)
    return can_call and len(set(_MARK.findall(text))) == n_marks and _in_place(messages, text)


def _in_place(messages: Messages, text: str) -> bool:
    """Whether late system messages stay late. At the top, each would make the cached prefix useless."""
    reached = -1
    for message in (message for message in messages if message["content"]):
        if message["role"] not in ("system", "developer"):
            reached = max(reached, text.find(message["content"]))
        elif text.rfind(message["content"]) < reached:
            return False
    return True
