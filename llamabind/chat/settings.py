"""What a request's options mean for its prompt and for parsing its reply."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ChatSettings:
    """Checked values. The engine's `Options` extends this."""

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
