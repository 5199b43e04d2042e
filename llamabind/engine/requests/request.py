"""A checked request, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from llamabind.engine.requests.options import Options


@dataclass
class Request:
    """What a caller has asked for. It can cross to another process, but for `parse`."""

    kind: Literal["generate", "chat", "score", "tokens"]
    prompt: str | list[int] | list[dict[str, Any]]
    options: Options
    parse_special: bool | None = None  # None refuses a text that starts with a control token
    parse: Callable[[str], Any] | None = None  # makes `Result.parsed`, in the caller's process
    prefix: str | list[int] | None = None  # of a text to score: what comes before it
    suffix: str | None = None  # of a text to generate: what comes after it
    # Requests that were made from the very same objects share this. They are prepared one at a time.
    origin: int = 0

    def variant(self, index: int) -> "Request":
        """A copy with the `index`th seed after its own, for another answer."""
        old = self.options.seed
        new = (old + index) % 2**64
        steps: Any = self.options.sampler
        if steps:
            steps = [replace(s, seed=new) if getattr(s, "seed", None) == old else s for s in steps]
        return replace(self, options=replace(self.options, seed=new, sampler=steps))

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, list) and any(
            isinstance(m, dict) and "media" in m for m in self.prompt
        )
