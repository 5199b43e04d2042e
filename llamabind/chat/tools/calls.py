"""The tool calls that results and streamed chunks contain."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asks for."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A streamed piece of call number `index`. The `arguments` of a call's deltas concatenate into JSON."""

    index: int
    id: str
    name: str
    arguments: str
