"""Tool calls as values."""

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
    """More of call number `index`. The `arguments` of its deltas join into JSON."""

    index: int
    id: str
    name: str
    arguments: str
