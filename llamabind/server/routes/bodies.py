"""Reading a JSON body.

The json module holds the GIL until it finishes or calls back into Python, so parsing on a thread is not
enough to keep the event loop running. We therefore limit the number of values before parsing.
"""

import json
from typing import Any

from llamabind.protocols.problems import Problem
from llamabind.text import without_lone_surrogates

MAX_VALUES = 1_000_000  # a key counts too, and an array twice: arrays are the slowest to read
MAX_NUMBER_LENGTH = 1000  # parsing an integer takes time quadratic in its length


def parse(data: bytes | bytearray) -> Any:
    room = MAX_VALUES

    def count_arguments(found: dict[str, Any]) -> dict[str, Any]:
        """A tool call's arguments are JSON inside a string, which the engine will parse."""
        nonlocal room
        if isinstance(arguments := found.get("arguments"), str):
            room = _room_after(arguments, room)
        return found

    try:
        text = data.decode(json.detect_encoding(data))
        room = _room_after(text, room)
        text = without_lone_surrogates(text)
        return json.loads(text, object_hook=count_arguments, parse_int=_integer, parse_float=_float)
    except (ValueError, RecursionError) as error:
        raise Problem(400, f"The body is not valid JSON: {error}.") from None


def _room_after(text: str, room: int) -> int:
    """Subtract a text's JSON values from `room`. They are counted by the punctuation before each."""
    if '"' in text:
        if "\\" in text:
            text = text.replace("\\\\", "__").replace('\\"', "__")
        if text.count('"') > 2 * room + 2:
            raise _too_many_values()
        text = "".join(text.split('"')[::2])  # what is outside strings
    room -= sum(map(text.count, "[]{,:"))
    if room < 0:
        raise _too_many_values()
    return room


def _too_many_values() -> Problem:
    return Problem(
        413, f"The body is over the limit of {MAX_VALUES:,} JSON values.", "request_too_large"
    )


def _integer(text: str) -> int:
    return int(_number(text))


def _float(text: str) -> float:
    return float(_number(text))


def _number(text: str) -> str:
    if len(text) > MAX_NUMBER_LENGTH:
        raise Problem(
            413,
            f"A number in the body is over the limit of {MAX_NUMBER_LENGTH:,} characters.",
            "request_too_large",
        )
    return text
