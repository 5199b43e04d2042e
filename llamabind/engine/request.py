"""A checked request, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

from llamabind.engine.options import Options


@dataclass
class Request:
    kind: Literal["generate", "chat", "score", "tokens"]
    prompt: str | list[int] | list[dict[str, Any]]
    options: Options
    add_special: bool = True
    parse_special: bool = False
