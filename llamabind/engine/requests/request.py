"""A checked request, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from llamabind.engine.requests.fair_queue import Ticket
from llamabind.engine.requests.options import Options

Kind = Literal["generate", "chat", "score", "tokens"]


@dataclass
class Request:
    """What a caller has asked for. Everything except `parse` can be sent to another process."""

    kind: Kind
    prompt: str | list[int] | list[dict[str, Any]]
    options: Options
    parse_special: bool | None = None  # None refuses a text that starts with a control token
    parse: Callable[[str], Any] | None = None  # makes `Result.parsed`, in the caller's process
    prefix: str | list[int] | None = None  # of a text to score: what comes before it
    suffix: str | None = None  # of a text to generate: what comes after it
    # Requests that were made from identical objects share this. They are prepared one at a time.
    origin: int = 0

    def new_ticket(self) -> Ticket:
        return Ticket(self.options.priority, self.options.caller)

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, list) and any(
            isinstance(m, dict) and "media" in m for m in self.prompt
        )
