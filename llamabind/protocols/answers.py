"""Helpers for writing the responses of every protocol."""

import dataclasses
import json
from typing import Any, NamedTuple

import llamabind as lb


class BlockDelta(NamedTuple):
    """New text for a content block, which is "reasoning", "text", or a "call" with its id and name."""

    block: tuple[str, ...]
    text: str


def block_deltas(chunk: lb.Chunk) -> list[BlockDelta]:
    found = [
        BlockDelta((kind,), text)
        for kind in ("reasoning", "text")
        if (text := getattr(chunk, kind))
    ]
    return found + [
        BlockDelta(("call", call.id, call.name), call.arguments) for call in chunk.tool_calls
    ]


def timings(result: lb.Result) -> dict[str, dict[str, float]]:
    """The `timings` field, which we add to each protocol's own fields."""
    return {"timings": {k: round(v, 6) for k, v in dataclasses.asdict(result.timings).items()}}


def logprob(entry: lb.Logprob, outer: bool = True) -> dict[str, Any]:
    """A token as OpenAI's and Ollama's chats report it. -9999 stands for -inf, which JSON lacks."""
    own = {"token": entry.text, "logprob": max(entry.logprob, -9999), "bytes": list(entry.piece)}
    return own | {"top_logprobs": [logprob(top, False) for top in entry.top]} if outer else own


def dumps(value: Any) -> str:
    """Serialize to JSON. A function in `value` is called, and its result is written in its place.

    Pass the parts of a large answer that way. Other threads can then run between parts, and only
    one part exists as Python objects at a time.
    """
    return json.dumps(value, separators=(",", ":"), default=lambda part: part())


def event(value: Any, name: str | None = None) -> str:
    """A server-sent event."""
    return f"event: {name}\ndata: {dumps(value)}\n\n" if name else f"data: {dumps(value)}\n\n"
