"""Reading the input of `llamabind batch`, which is JSON or a table."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.cli import text_files
from llamabind.cli.batch import tables
from llamabind.cli.batch.template import BRACES
from llamabind.errors import InvalidInputError
from llamabind.text import without_lone_surrogates

PROMPTS = ("messages", "prompt", "text")
MAX_ARRAY_BYTES = 256 << 20  # it is read whole
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a ZIP archive. Save the sheet as CSV (UTF-8)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV (UTF-8)",
    b"PAR1\x15": "a Parquet file. Save it as CSV or as JSON lines",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}


class Line(NamedTuple):
    """One line of the input, not yet parsed. A table's row is converted to a line of JSON."""

    number: int
    text: str
    is_row: bool = False  # whether every value is a cell's text
    as_typed: str = ""  # the row with its cells' leading spaces, which the stored digest includes

    @property
    def digest(self) -> str:
        text = self.as_typed or self.text
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_TEXT_BYTES:
            raise InvalidInputError(f"The line is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        try:
            value = json.loads(
                without_lone_surrogates(self.text), strict=False, parse_constant=_constant
            )
        except ValueError as error:
            raise InvalidInputError(f"The line is not JSON: {error}.") from None
        if not isinstance(value, dict):
            raise InvalidInputError('A line must be a JSON object, such as {"prompt": "Hi"}.')
        return value


def _constant(name: str) -> None:
    """Read NaN as null, because pandas writes it for a missing value."""
    if name != "NaN":
        raise ValueError(f"{name} is not a JSON value")


def read_lines(
    path: Path,
    encoding: str | None = None,
    columns: Collection[str] | None = None,
    tell: Callable[[str], object] = lambda note: None,
) -> Iterator[Line]:
    """Read the input. `columns` are the template's; without them, a table needs a prompt column."""
    with path.open("rb") as file:
        start = file.read(8)
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise InvalidInputError(f"The input is {kind}.")
    lines = functools.partial(_text, path, encoding)
    suffix = path.suffix.lower()
    first = [line.text[:1000] for line in itertools.islice(_json_lines(lines()), 5)]
    may_be_json = suffix not in (".csv", ".tsv")
    if may_be_json and re.match(r"\[\s*[{\]]", "".join(first[:2])):
        return _items(path, lines)
    if suffix in (".jsonl", ".ndjson", ".json") or (may_be_json and "".join(first)[:1] == "{"):
        return _json_lines(lines())
    wanted = {name.lower() for name in columns or PROMPTS}
    if not (header := tables.find_header(lines(), wanted)):
        return iter(())
    known = {name.lower() for name in header.names}
    if may_be_json and known.isdisjoint(wanted) and any(text[0] == "{" for text in first):
        return _json_lines(lines())  # its first line is broken
    _check_columns(header, known, columns)
    if header.start:
        tell(f"The header is line {header.start + 1}. The lines above it are not rows.")
    return (
        Line(row.number, _as_json(row.cells), True, _as_json(row.as_typed))
        for row in tables.rows(lines(), header, wanted)
    )


def _as_json(cells: dict[str, str]) -> str:
    return json.dumps(cells, ensure_ascii=False)


def _check_columns(
    header: tables.TableHeader, known: set[str], columns: Collection[str] | None
) -> None:
    listed = f"The columns, at line {header.start + 1}, are: {', '.join(header.names)[:2000]}."
    titles = "If the header is further down, remove the lines above it."
    if not columns and known.isdisjoint(PROMPTS):
        raise click.UsageError(
            f"No column is named prompt. {listed} Rename one, or give a --template. {titles}"
        )
    if missing := [name for name in columns or () if name.lower() not in known]:
        raise click.UsageError(f"--template names {{{missing[0]}}}. {listed} {BRACES} {titles}")


def _text(path: Path, encoding: str | None) -> Iterator[str]:
    with path.open("rb") as file:
        yield from text_files.lines(
            file, "the input", encoding, text_files.USE_ENCODING, MAX_ARRAY_BYTES
        )


def _json_lines(lines: Iterator[str]) -> Iterator[Line]:
    """The lines that are not blank."""
    for number, text in enumerate(lines, 1):
        if text := text.strip(tables.PADDING):
            yield Line(number, text)


def _items(path: Path, lines: Callable[[], Iterator[str]]) -> Iterator[Line]:
    """The items of one JSON array, numbered from 1."""
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise InvalidInputError(
            f"The input is a JSON array over the limit of {MAX_ARRAY_BYTES >> 20} MiB. "
            "Save it as JSON lines."
        )
    text = "".join(lines()).rstrip(tables.PADDING)
    try:
        items = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        # The file may be JSON lines whose first line is a list.
        if (
            getattr(error, "msg", "") == "Extra data"
            and text.partition("\n")[0].strip()[-1:] == "]"
        ):
            return _json_lines(lines())
        raise InvalidInputError(f"The input is not a JSON array: {error}.") from None
    return (Line(number, json.dumps(item)) for number, item in enumerate(items, 1))
