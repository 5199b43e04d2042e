"""Restores the types of arguments in formats that write strings without quotes.

If a parameter may be a string, llama.cpp parses every value as one, even "null" or "[1, 2]".
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

# The types that a parameter takes besides strings, by their names in JSON Schema.
OtherTypes = Mapping[str, frozenset[str]]

_BEFORE_KEY = re.compile(r"\s*[{,]\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")
_decode = json.JSONDecoder().raw_decode
_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
_NAMES |= {list: "array", dict: "object"}
_STARTS = {"null": "nN", "boolean": "tf", "array": "[", "object": "{"}
_STARTS |= dict.fromkeys(("integer", "number"), "-0123456789")
ALL_TYPES = frozenset(_STARTS)


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "string")


def with_types(arguments: str, types: OtherTypes, nulls: Collection[str]) -> str:
    """Convert each string argument that spells a value of another allowed type to that value.

    The arguments may be unfinished. A value that could still be converted is held back, so that each result is a
    prefix of the next.
    """
    done, at = "", 0
    while before_key := _BEFORE_KEY.match(arguments, at):
        try:
            key, end = _decode(arguments, before_key.end())
        except ValueError:
            break
        if not (before_value := _BEFORE_VALUE.match(arguments, end)):
            break
        start, allowed = before_value.end(), types.get(str(key), frozenset())
        try:
            value, end = _decode(arguments, start)
        except (ValueError, RecursionError):
            first = arguments[start + 1 : start + 2]
            if arguments.startswith('"', start) and any(first in _STARTS[t] for t in allowed):
                arguments = arguments[:start]
            break
        typed = _typed(value, allowed, nulls) if isinstance(value, str) else None
        done += arguments[at:start] + (typed or arguments[start:end])
        at = end
    return done + arguments[at:]


def _typed(text: str, allowed: frozenset[str], nulls: Collection[str]) -> str | None:
    """Return the text as JSON if it spells a value of an allowed type, and None otherwise."""
    text = "null" if text in nulls else text
    if not any(text.startswith(tuple(_STARTS[name])) for name in allowed):
        return None
    try:
        value: Any = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    name = type_of(value)
    return text if name in allowed or (name == "integer" and "number" in allowed) else None
