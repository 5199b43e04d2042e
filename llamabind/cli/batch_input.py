"""The input of `llamabind batch`, as people and their programs save it: JSON lines or CSV."""

import codecs
import csv
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.cli import code_pages
from llamabind.errors import InvalidInputError

_SEPARATORS = ",;\t|"
_PADDING = " \t\r\n\ufeff\x1a"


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
            value = json.loads(self.text, strict=False, parse_constant=_constant)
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


def read_lines(path: Path, encoding: str | None = None) -> Iterator[Line]:
    """`encoding` is a table's, in place of a guess."""
    suffix = path.suffix.lower()
    first = [line.text for line in itertools.islice(_text_lines(path), 5)]
    is_json = suffix in (".jsonl", ".ndjson", ".json") or any(text[0] == "{" for text in first)
    return (
        _text_lines(path) if is_json and suffix not in (".csv", ".tsv") else _rows(path, encoding)
    )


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
            if text := text.strip(_PADDING):
                yield Line(number, text)


def _table_encoding(path: Path) -> str:
    encoding = _encoding(path)
    if encoding != "utf-8":
        return encoding
    decoder = codecs.getincrementaldecoder(encoding)()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            try:
                decoder.decode(block)
            except UnicodeDecodeError:
                return code_pages.guess(block)
    return encoding


def _rows(path: Path, encoding: str | None) -> Iterator[Line]:
    """Each row that is not empty, under the header's names, with the line on which it begins."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    encoding = encoding or _table_encoding(path)
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        filled = (text for text in file if text.strip(_PADDING + _SEPARATORS))
        heading = next(filled, "").strip("\r\n\ufeff")
        is_declared = heading.lower().startswith("sep=") and len(heading) == 5  # as Excel reads it
        separator = heading[4] if is_declared else _separator(heading)
        file.seek(0)
        reader, names, end = csv.reader(file, delimiter=separator), None, 0
        try:
            for cells in reader:
                start, end = end + 1, reader.line_num
                if not any(cell.strip(_PADDING) for cell in cells) or (is_declared and start == 1):
                    continue
                if names is None:
                    names = _names(cells)
                    continue
                is_too_long = any(cell.strip() for cell in cells[len(names) :])
                row = (
                    cells
                    if is_too_long
                    else dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
                )
                yield Line(start, json.dumps(row, ensure_ascii=False), is_row=True)
        except csv.Error as error:
            raise InvalidInputError(f"{path} is not CSV, at line {end + 1}: {error}.") from None


def _separator(heading: str) -> str:
    """With one column there is none, and a comma in a cell need not have quotes."""
    outside_quotes = "".join(heading.split('"')[::2])
    best = max(_SEPARATORS, key=outside_quotes.count)
    return best if best in outside_quotes else "\x1f"


def _names(cells: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip(_PADDING) or f"column {number}"
        names.append(f"{name} {number}" if name.lower() in map(str.lower, names) else name)
    return names
