"""Rewrites that put a chat into a shape that a strict template accepts.

No rewrite loses any text, except the reasoning of past turns.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llamabind.chat.prompt.messages import Message
from llamabind.chat.tools import plain_tools

Messages = list[Message]
PLAIN_ID = re.compile("[A-Za-z0-9]{9}")  # the only form of id that some templates accept


def tidy(messages: Messages) -> Messages:
    """Leave a single system message at the start, and give calls and their results matching ids and names."""
    tidied: Messages = []
    unanswered: dict[str, tuple[str, str]] = {}  # each call's new id and name, by its old id
    for index, message in enumerate(messages):
        if message["role"] in ("system", "developer"):
            message = message | {"role": "user" if tidied and _has_begun(tidied) else "system"}
            if tidied and not _has_begun(tidied):
                message = _joined(tidied.pop(), message)
        elif "tool_calls" in message:
            unanswered, calls = {}, []
            for number, call in enumerate(message["tool_calls"]):
                new = _plain_id(call["id"] or f"{index} {number}")
                unanswered[call["id"] or new] = new, call["function"]["name"]
                calls.append(call | {"id": new})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            old = message.get("tool_call_id", "")
            old = old if old in unanswered else next(iter(unanswered), old)
            new, name = unanswered.pop(old, (_plain_id(old), message.get("name", "tool")))
            message = message | {"tool_call_id": new, "name": name}
        tidied.append(message)
    return tidied


def _has_begun(messages: Messages) -> bool:
    return bool(messages[-1]["role"] != "system")


def _plain_id(given: str) -> str:
    return given if PLAIN_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _joined(first: Message, second: Message) -> Message:
    joined = first | second | {"content": ""}
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in (first, second) if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined


def alternate(messages: Messages) -> Messages:
    """Make the user speak first, and merge consecutive messages of the same role."""
    turns: Messages = []
    for message in messages:
        role, last = message["role"], turns[-1] if turns else {"role": "system"}
        if role == last["role"] and role in ("user", "assistant") and "tool_calls" not in last:
            message = _joined(turns.pop(), message)
        elif role == "assistant" and last["role"] == "system":
            turns.append({"role": "user", "content": ""})
        turns.append(message)
    return turns if _has_begun(turns) else [*turns, {"role": "user", "content": ""}]


def one_call_each(messages: Messages) -> Messages:
    """Give each call its own message with no text, and put its result right after it."""
    turns: Messages = []
    moved: set[int] = set()
    for index, message in enumerate(messages):
        if index in moved:
            continue
        if "tool_calls" not in message:
            turns.append(message)
            continue
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results = {messages[i]["tool_call_id"]: i for i in range(index + 1, end)}
        rest = {k: v for k, v in message.items() if k not in ("tool_calls", "content")}
        if message["content"].strip():
            turns.append({"role": "assistant", "content": message["content"]})
        for call in message["tool_calls"]:
            turns.append(rest | {"content": "", "tool_calls": [call]})
            rest = {"role": "assistant"}
            if (result := results.pop(call["id"], None)) is not None:
                moved.add(result)
                turns.append(messages[result])
    return turns


def without_system(messages: Messages) -> Messages:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]


def without_reasoning(messages: Messages) -> Messages:
    """Drop past reasoning, for a template that would show it in place of the turn's text."""
    *past, last = messages
    return [*({k: v for k, v in m.items() if k != "reasoning_content"} for m in past), last]


class Rewrite(NamedTuple):
    """The steps to apply after `tidy`. With `plain`, tools and calls are first turned into text."""

    steps: tuple[Callable[[Messages], Messages], ...] = ()
    plain: bool = False
    tidies: bool = True

    def apply(
        self, messages: Messages, tools: list[dict[str, Any]], schema: object = None
    ) -> Messages:
        messages = tidy(messages) if self.tidies else messages
        if self.plain:
            messages = plain_tools.into_turns(messages, tools, schema)
        for step in self.steps:
            messages = step(messages)
        return messages


AS_GIVEN = Rewrite(tidies=False)
_KEEPING_REASONING = (
    Rewrite(),
    Rewrite((alternate,)),
    Rewrite((one_call_each,)),
    Rewrite((alternate, one_call_each)),
    Rewrite((without_system, alternate)),
    Rewrite((without_system, alternate, one_call_each)),
    Rewrite((alternate,), plain=True),
    Rewrite((without_system, alternate), plain=True),
)
# Ordered from the smallest change to the largest.
REWRITES = (
    AS_GIVEN,
    *_KEEPING_REASONING,
    *(
        rewrite._replace(steps=(without_reasoning, *rewrite.steps))
        for rewrite in _KEEPING_REASONING
    ),
)
