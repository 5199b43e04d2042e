"""A checked request, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

from llamabind.engine.options import Options


@dataclass
class Request:
    kind: Literal["generate", "chat", "score", "tokens"]
    prompt: str | list[int] | list[dict[str, Any]]
    options: Options
    parse_special: bool = False

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, list) and any(
            isinstance(m, dict) and "media" in m for m in self.prompt
        )
