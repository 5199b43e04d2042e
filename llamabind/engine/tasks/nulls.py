"""Null, in the formats that write a string argument bare. Upstream reads it as the string "null"."""

import json
import re
from collections.abc import Collection

_BEFORE_KEY = re.compile(r"\s*[{,]\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")
_decode = json.JSONDecoder().raw_decode


def with_nulls(arguments: str, keys: Collection[str], words: Collection[str]) -> str:
    """Arguments, perhaps unfinished, in which those keys' `words` are null.

    A value that may yet become one is held back, so that a later result begins with an earlier.
    """
    done, at = "", 0
    while before_key := _BEFORE_KEY.match(arguments, at):
        try:
            key, end = _decode(arguments, before_key.end())
        except ValueError:
            break
        if not (before_value := _BEFORE_VALUE.match(arguments, end)):
            break
        start = before_value.end()
        try:
            value, end = _decode(arguments, start)
        except (ValueError, RecursionError):
            if key in keys and any(f'"{word}"'.startswith(arguments[start:]) for word in words):
                arguments = arguments[:start]
            break
        is_null = key in keys and isinstance(value, str) and value in words
        done += arguments[at:start] + ("null" if is_null else arguments[start:end])
        at = end
    return done + arguments[at:]
