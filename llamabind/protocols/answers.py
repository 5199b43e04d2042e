"""What the answers of all protocols share."""

import dataclasses
import json
from typing import Any, NamedTuple

import llamabind as lb


class Addition(NamedTuple):
    """More of a block: "reasoning", "text", or a "call" with its id and name."""

    block: tuple[str, ...]
    text: str


def additions(chunk: lb.Chunk) -> list[Addition]:
    found = [
        Addition((kind,), text) for kind in ("reasoning", "text") if (text := getattr(chunk, kind))
    ]
    return found + [
        Addition(("call", call.id, call.name), call.arguments) for call in chunk.tool_calls
    ]


def timings(result: lb.Result) -> dict[str, dict[str, float]]:
    """The field that every protocol's answer has beside its own."""
    return {"timings": {k: round(v, 6) for k, v in dataclasses.asdict(result.timings).items()}}


def logprob(entry: lb.Logprob, outer: bool = True) -> dict[str, Any]:
    """A token as OpenAI's and Ollama's chats report it. JSON has no infinity."""
    own = {"token": entry.text, "logprob": max(entry.logprob, -9999), "bytes": list(entry.piece)}
    return own | {"top_logprobs": [logprob(top, False) for top in entry.top]} if outer else own


def dumps(value: Any) -> str:
    """A function in `value` stands for what it returns.

    Give the many parts of a large answer that way: other threads run between two parts, and only
    one part exists as Python objects at a time.
    """
    return json.dumps(value, separators=(",", ":"), default=lambda part: part())


def event(value: Any, name: str | None = None) -> str:
    """A server-sent event."""
    return f"event: {name}\ndata: {dumps(value)}\n\n" if name else f"data: {dumps(value)}\n\n"
