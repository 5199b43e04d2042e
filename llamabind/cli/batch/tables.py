"""The rows of a CSV or TSV file, as spreadsheets and editors save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.errors import InvalidInputError

PADDING = " \t\r\n\ufeff\x1a"
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 10
# What a spreadsheet writes where it writes no Unicode.
_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)]
_CODE_PAGES += ["big5hkscs", "gb18030"]


def code_page(path: Path) -> tuple[str, int] | None:
    """For a file that is not UTF-8: a guess, and the first line that shows it."""
    import chardet

    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if re.search("[\udc80-\udcff]", text):
                sample = (text + file.read(100_000)).encode(errors="surrogateescape")
                guess = chardet.detect(sample, include_encodings=_CODE_PAGES, compat_names=False)
                is_noise = guess["confidence"] < 0.05  # as from a few accents in Western names
                return "cp1252" if is_noise else str(guess["encoding"]), number
    return None


def rows(
    path: Path, encoding: str, wanted: Collection[str]
) -> Iterator[tuple[int, dict[str, str] | list[str]]]:
    """Each row that is not empty, with the line on which it begins. One with too many cells is a list.

    The header is the first row that has one of the `wanted` names, in lower case; else the first.
    """
    csv.field_size_limit(MAX_TEXT_BYTES)
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        skipped, separator = _find_header(file, wanted)
        file.seek(0)
        names = None
        for number, cells in _records(path, file, skipped, separator):
            if not any(cell.strip(PADDING) for cell in cells):
                continue
            if names is None:
                names = _names(cells)
            elif any(cell.strip() for cell in cells[len(names) :]):
                yield number, cells
            else:
                yield number, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _find_header(file: TextIO, wanted: Collection[str]) -> tuple[int, str]:
    """The count of the lines above it, and the separator."""
    filled = ((i, text) for i, text in enumerate(file) if text.strip(PADDING + _SEPARATORS))
    lines = [(i, t.strip("\r\n\ufeff")) for i, t in itertools.islice(filled, _MAX_TITLE_LINES + 1)]
    declared = None
    if lines and re.fullmatch("sep=.", lines[0][1], re.I):  # as Excel reads it
        declared = lines.pop(0)[1][4]
    found = [(index, declared or _separator(text), text) for index, text in lines]
    for index, separator, text in found:
        if any(cell.strip(PADDING).lower() in wanted for cell in _split(text, separator)):
            return index, separator
    return found[0][:2] if found else (0, ",")


def _separator(heading: str) -> str:
    """With one column there is none, and a comma in a cell need not have quotes."""
    outside_quotes = "".join(heading.split('"')[::2])
    best = max(_SEPARATORS, key=outside_quotes.count)
    return best if best in outside_quotes else "\x1f"


def _records(
    path: Path, file: TextIO, skipped: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []  # the lines of one record

    def lines() -> Iterator[str]:
        for text in itertools.islice(file, skipped, None):
            taken.append(text)
            yield text
        taken.append("")  # a quote is still open, if the reader asks for more

    reader, number = csv.reader(lines(), delimiter=separator, strict=True), skipped + 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if len(taken) > 1 or len(taken[0]) > MAX_TEXT_BYTES:
                raise InvalidInputError(
                    f"{path} is not CSV, in the row at line {number}: {error}. If a cell begins with "
                    'a quote, it must end with one, and a quote within it is written "".'
                ) from None
            cells = _split(taken[0].rstrip("\r\n"), separator)
        if cells is None:
            return
        yield number, cells
        number += len(taken)
        taken.clear()


def _split(text: str, separator: str) -> list[str]:
    """One line, in which quotes that do not enclose a whole cell are text."""
    mark = re.escape(separator)
    cell = rf'{mark}(?:"((?:[^"]|"")*)"[ \x1a]*(?={mark}|$)|([^{mark}]*))'
    return [
        quoted.replace('""', '"') or bare for quoted, bare in re.findall(cell, separator + text)
    ]


def _names(cells: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip(PADDING) or f"column {number}"
        names.append(f"{name} {number}" if name.lower() in map(str.lower, names) else name)
    return names
