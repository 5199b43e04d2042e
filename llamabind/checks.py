"""Argument checks. Each returns the value, normalised, or raises an error that names it."""

import enum
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from llamabind.errors import InvalidInputError, WrongTypeError
from llamabind.keyword_hints import VALUES

INT32_MAX = 2**31 - 1
MAX_TEXT_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000


def show(value: object) -> str:
    """A short repr, for messages."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print huge integers
        return "a huge number"


def wrong_type(name: str, value: object, wanted: str) -> WrongTypeError:
    return WrongTypeError(f"{name} must be {wanted}, not {type(value).__name__} ({show(value)}).")


def whole(value: Any) -> Any:
    """Turn 40.0 into 40, since JSON and pandas often give counts as floats. Other values are unchanged."""
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**63
        else value
    )


def integer(name: str, value: object, low: int = 0, high: int = INT32_MAX) -> int:
    hint = f" {VALUES[name]}" if name in VALUES else ""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        error = wrong_type(name, value, "an integer")
        raise WrongTypeError(f"{error}{hint}") if isinstance(value, bool) else error
    if not low <= int(value) <= high:
        hint = hint if int(value) < low else ""
        raise InvalidInputError(f"{name} must be from {low} to {high}, not {show(value)}.{hint}")
    return int(value)


def number(name: str, value: Any, low: float = -1e6, high: float = 1e6) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    if value < low or not value <= high:  # NaN fails the second test
        raise InvalidInputError(f"{name} must be from {low:g} to {high:g}, not {show(value)}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "True or False")
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}; not {show(value)}.")
    return value.encode().decode()  # turns a member of a (str, Enum) into a plain str


def utf8(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str")
    try:
        if len(value) <= MAX_TEXT_BYTES and len(data := value.encode()) <= MAX_TEXT_BYTES:
            return data
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"{name} has a lone surrogate at index {error.start}, which is not valid Unicode. "
            "Remove it, or decode the source with errors='replace'."
        ) from None
    raise InvalidInputError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Split it.")


def c_string(name: str, value: object) -> bytes:
    """Text for a C function that would stop reading at a NUL."""
    data = utf8(name, value)
    if not data or b"\0" in data:
        raise InvalidInputError(f"{name} must not be empty or contain a NUL character.")
    return data


def items(name: str, value: object, wanted: str) -> list[Any]:
    """The items of a list-like value. Strings and mappings are refused, since passing one is a mistake."""
    if hasattr(type(value), "columns"):  # iterating over a DataFrame gives its column names
        raise WrongTypeError(
            f"{name} must be a list of {wanted}, not a whole {type(value).__name__}. "
            "Pass one of its columns."
        )
    if not isinstance(value, str | bytes | bytearray | Mapping) and isinstance(value, Iterable):
        try:
            iterator = iter(value)
        except TypeError:  # a numpy array of no dimensions
            pass
        else:
            return list(iterator)
    raise wrong_type(name, value, f"a list of {wanted}")


def tokens(value: object, n_vocab: int = INT32_MAX) -> list[int]:
    ids = items("tokens", value, "token ids")
    if all(type(token) is int and 0 <= token < n_vocab for token in ids):
        return ids
    return [integer(f"The token id at index {i}", t, 0, n_vocab - 1) for i, t in enumerate(ids)]


def plain(name: str, value: object, max_size: int = MAX_TEXT_BYTES) -> Any:
    """A deep copy of a JSON-like value, so that the caller's later changes do not affect it."""
    return Copier(name, max_size).copy(name, value)


class Copier:
    """Makes `plain` copies that share one size limit.

    It counts while it copies, because a value that refers to one list many times can be small in
    memory and enormous as JSON.
    """

    def __init__(self, name: str, max_size: int = MAX_TEXT_BYTES) -> None:
        self._name, self._max_size = name, max_size
        self._size = self._values = 0

    def copy(self, name: str, value: object, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidInputError(f"{name} is nested over {MAX_DEPTH} deep. Flatten it.")
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, str):
            return self._text(name, value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | numbers.Integral):
            number(f"An integer in {name}", value, -1.7e308, 1.7e308)
            return int(value)
        if isinstance(value, float | numbers.Real):
            return number(f"A number in {name}", value, -1.7e308, 1.7e308)
        if isinstance(value, Mapping):
            self._count(len(value), len(value))
            keys = (self._text(f"A key in {name}", key) for key in value)
            return {key: self.copy(name, value[key], depth + 1) for key in keys}
        if isinstance(value, list | tuple):
            self._count(len(value), len(value))
            return [self.copy(name, item, depth + 1) for item in value]
        raise wrong_type(f"A value in {name}", value, "JSON-serializable")

    def _text(self, name: str, value: object) -> str:
        data = utf8(name, value)
        self._count(0, len(data))
        return data.decode()

    def _count(self, values: int, size: int) -> None:
        self._values += values
        self._size += size
        if self._size > self._max_size:
            raise InvalidInputError(
                f"The size of {self._name} is over the limit of {self._max_size >> 20} MiB. Shorten it."
            )
        if self._values > MAX_VALUES:
            raise InvalidInputError(
                f"There are over {MAX_VALUES:,} values in {self._name}, which is the limit. Send fewer."
            )


def path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise wrong_type(name, value, "a str or a Path")
    try:
        if text and b"\0" not in os.fsencode(text):
            return Path(os.path.expanduser(text)).absolute()
    except UnicodeEncodeError:
        pass
    raise InvalidInputError(f"{name} is not a usable path: {show(text)}.")
