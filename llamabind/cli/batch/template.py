"""`--template`, a prompt that names columns in braces."""

import json
import re
from typing import Any

from llamabind.errors import InvalidInputError

BRACES = "For braces that are text, write {{ and }}."
# An example of JSON, such as {"label": 1}, names no column.
_PART = re.compile(r"""\{\{|\}\}|\{(?!\s*(["'])[^{}]*\1\s*:)\s*([^{}\s][^{}]*)\}""")


def columns_of(template: str) -> list[str]:
    return [found[2].strip() for found in _PART.finditer(template) if found[2]]


def filled(template: str, fields: dict[str, Any]) -> str:
    """Fill in the columns. It scans the template once, so that braces in a cell stay text."""
    by_name = {name.lower(): value for name, value in fields.items()}
    escapes = 0  # counts each open {{. When none is open, }} is the end of nested JSON

    def text_for(found: re.Match[str]) -> str:
        nonlocal escapes
        if not found[2]:
            if found[0] == "}}" and not escapes:
                return "}}"
            escapes += 1 if found[0] == "{{" else -1
            return found[0][0]
        if (name := found[2].strip()).lower() not in by_name:
            raise InvalidInputError(
                f"The template names {{{name}}}, and the line has no such column. "
                f"It has: {', '.join(fields)}. {BRACES}"
            )
        value = fields.get(name, by_name[name.lower()])
        if value is None:
            return ""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return _PART.sub(text_for, template)
