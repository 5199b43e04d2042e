"""The options of a request that affect its prompt or the parsing of its reply."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ChatSettings:
    """These values are already validated. The engine's `Options` extends this class."""

    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    keep_special_tokens: bool = False
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    forced_tools: list[str] = field(default_factory=list)  # the answer must call one of these
    parallel_tool_calls: bool = True
    thinking: bool | int | None = None
    reasoning_effort: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    overflow: str = "error"
