"""What a chat certainly puts in its prompt, so that one that cannot fit need not be rendered."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from llamabind.chat.prompt.messages import Message

Turn = tuple[str, ...]  # roles, with "call" for an assistant's message that calls tools
EXCHANGE: Turn = ("user", "assistant")
_CALL: Turn = ("call", "tool")


def count(messages: list[Message]) -> Counter[Turn]:
    """How often each turn that can repeat occurs. No message is in two."""
    kinds = ["call" if "tool_calls" in m else m["role"] for m in messages[:-1]]
    found: Counter[Turn] = Counter()
    i = 0
    while i < len(kinds):
        pair = tuple(kinds[i : i + 2])
        if pair in (EXCHANGE, _CALL):
            found[pair] += 1
            i += 2
        else:
            if i and kinds[i - 1] == kinds[i]:
                found[(kinds[i],)] += 1
            i += 1
    return found


def example(turn: Turn, times: int) -> list[Message]:
    """A chat with that many of the turn, in which each text and name is one letter."""
    before = {EXCHANGE: [], ("system",): [], ("tool",): ["user", "call"]}.get(turn, ["user"])
    return [_example(kind) for kind in [*before, *turn * times, "user"]]


def _example(kind: str) -> Message:
    if kind == "call":
        call = {"id": "", "type": "function", "function": {"name": "f", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": kind, "content": "a"}


def texts_of_messages(messages: list[Message]) -> Iterator[str]:
    """Templates leave out old reasoning, which they also look for behind tags in an answer."""
    for message in messages:
        text = message["content"]
        plain = "tool_calls" not in message and "<" not in text and "[" not in text
        if message["role"] == "user" or (message["role"] == "assistant" and plain):
            yield text.strip()


def texts_of_tools(tools: list[dict[str, Any]]) -> Iterator[str]:
    """Templates differ in how much they show of a parameter, beyond its name."""
    for tool in tools:
        yield tool["function"].get("description", "").strip()
        properties = tool["function"]["parameters"].get("properties")
        if isinstance(properties, dict):
            yield from properties
