"""A checked request, as plain data."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llamabind.engine.request.options import Options


@dataclass
class Request:
    """What a caller has asked for. It can cross to another process, but for `parse`."""

    kind: Literal["generate", "chat", "score", "tokens"]
    prompt: str | list[int] | list[dict[str, Any]]
    options: Options
    parse_special: bool = False
    parse: Callable[[str], Any] | None = None  # makes `Result.parsed`, in the caller's process
    # Copies of a request share this. They are prepared one at a time, so they hold up no other.
    origin: int = field(default_factory=lambda: secrets.randbits(62))

    def with_seed(self, seed: int | None) -> "Request":
        """A copy, for another answer to a request that has no `sampler`. None draws a new seed."""
        seed = secrets.randbits(31) if seed is None else seed
        return replace(self, options=replace(self.options, seed=seed))

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, list) and any(
            isinstance(m, dict) and "media" in m for m in self.prompt
        )
