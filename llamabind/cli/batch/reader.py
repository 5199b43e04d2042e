"""The input of `llamabind batch`, as people and their programs save it: JSON or a table."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.cli.batch import tables
from llamabind.errors import InvalidInputError
from llamabind.text import without_lone_surrogates

PROMPTS = ("messages", "prompt", "text")
MAX_ARRAY_BYTES = 256 << 20  # it is read whole


class Line(NamedTuple):
    """One line of the input, not yet parsed. A row of a table is a line of JSON too."""

    number: int
    text: str
    is_row: bool = False  # whether every value is a cell's text

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:12]

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_TEXT_BYTES:
            raise InvalidInputError(f"The line is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        try:
            self.text.encode()
            value = json.loads(
                without_lone_surrogates(self.text), strict=False, parse_constant=_constant
            )
        except UnicodeEncodeError:
            raise InvalidInputError("The line is not UTF-8. Save the file as UTF-8.") from None
        except ValueError as error:
            raise InvalidInputError(f"The line is not JSON: {error}.") from None
        if self.is_row and isinstance(value, list):
            raise InvalidInputError(
                "The row has more cells than the header. Put quotes around one that holds the separator."
            )
        if not isinstance(value, dict):
            raise InvalidInputError('A line must be a JSON object, such as {"prompt": "Hi"}.')
        return value


def _constant(name: str) -> None:
    """NaN is how pandas says that a value is missing."""
    if name != "NaN":
        raise ValueError(f"{name} is not a JSON value")


def read_lines(
    path: Path,
    encoding: str | None = None,
    columns: Collection[str] = PROMPTS,
    tell: Callable[[str], object] = lambda note: None,
) -> Iterator[Line]:
    """`encoding` is a table's, in place of a guess. Its header has one of `columns`."""
    suffix = path.suffix.lower()
    first = [line.text for line in itertools.islice(_text_lines(path), 5)]
    if suffix not in (".csv", ".tsv"):
        if re.match(r"\[\s*[{\]]", "".join(first[:2])[:1000]):
            return _items(path)
        if suffix in (".jsonl", ".ndjson", ".json") or any(text[0] == "{" for text in first):
            return _text_lines(path)
    return _rows(path, encoding, {name.lower() for name in columns}, tell)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _text_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Takes UTF-8, -16 or -32, byte order marks and any line ends."""
    encoding = _encoding(path)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 2), ""), 1):
            rest = text
            while len(rest) > MAX_TEXT_BYTES and not rest.endswith("\n"):
                rest = file.readline(MAX_TEXT_BYTES + 2)
            if text := text.strip(tables.PADDING):
                yield Line(number, text)


def _items(path: Path) -> Iterator[Line]:
    """The items of one JSON array, numbered from 1."""
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise InvalidInputError(
            f"{path} is a JSON array over the limit of {MAX_ARRAY_BYTES >> 20} MiB. Save it as JSON lines."
        )
    try:
        items = json.loads(path.read_bytes(), strict=False)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # JSON lines, of which the first is a list
            return _text_lines(path)
        raise InvalidInputError(f"{path} is not a JSON array: {error}.") from None
    return (Line(number, json.dumps(item)) for number, item in enumerate(items, 1))


def _rows(
    path: Path, encoding: str | None, wanted: Collection[str], tell: Callable[[str], object]
) -> Iterator[Line]:
    if not encoding:
        encoding = _encoding(path)
        if encoding == "utf-8" and (guess := tables.code_page(path)):
            encoding, number = guess
            tell(
                f"Reading the table as {encoding}, a guess, since line {number} is not UTF-8. "
                "If that is wrong, give --encoding."
            )
    for number, row in tables.rows(path, encoding, wanted):
        yield Line(number, json.dumps(row, ensure_ascii=False), is_row=True)
