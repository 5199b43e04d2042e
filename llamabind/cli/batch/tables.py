"""The rows of a CSV or TSV file, as spreadsheets and editors save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.errors import InvalidInputError

PADDING = " \t\r\n\ufeff\x1a"
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # with one column, a comma in a cell needs no quotes
_MAX_TITLE_ROWS = 10
_MAX_TOP_LINES = 1000  # how far to search for the header, counting blank lines


class TableHeader(NamedTuple):
    """A row at the top of a table, read with one separator."""

    start: int  # the index of its first line
    end: int
    separator: str
    cells: list[str]
    text: str

    @property
    def names(self) -> list[str]:
        """A distinct name for each column."""
        names: list[str] = []
        for number, cell in enumerate(self.cells, 1):
            name = cell.strip(PADDING) or f"column {number}"
            while name.lower() in map(str.lower, names):
                name = f"{name} {number}"
            names.append(name)
        return names

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip(PADDING)]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator."""
        return self.text.count(f"{self.separator} ") >= len(self.filled) - 1 > 0


class Row(NamedTuple):
    """A row's cells by column. `as_typed` keeps the spaces that follow the separators."""

    number: int
    cells: dict[str, str]
    as_typed: dict[str, str]


def find_header(lines: Iterable[str], wanted: Collection[str]) -> TableHeader | None:
    """The first row with one of the `wanted` names, in lower case, if only titles are above it.

    Otherwise it is the row that looks most like a header, so that an error can list its columns.
    """
    csv.field_size_limit(MAX_TEXT_BYTES)
    top = [text.lstrip("\ufeff") for text in itertools.islice(lines, _MAX_TOP_LINES)]
    separators = _NO_SEPARATOR + _SEPARATORS
    if top and (declared := re.match(r'"?sep=([^\r\n"])"?[,;\s]*$', top[0], re.I)):
        separators, top[0] = declared[1], ""

    def named(row: TableHeader) -> list[str]:
        return [name for cell in row.cells if (name := cell.strip(PADDING).lower()) in wanted]

    found: list[TableHeader] = []
    start = 0
    while start < len(top) and len(found) < _MAX_TITLE_ROWS + 2:  # the header, and a row below it
        if top[start].strip(PADDING + _SEPARATORS + '"'):
            readings = [_parse_header(top, start, separator) for separator in separators]
            found.append(max(readings, key=lambda row: (bool(named(row)), len(row.cells))))
            start = found[-1].end
        else:
            start += 1
    for index, (row, below) in enumerate(itertools.zip_longest(found, found[1:])):
        if not (names := named(row)):
            continue
        if index > _MAX_TITLE_ROWS or not _are_titles(found[:index], row, below):
            return _likeliest(found[:index])
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidInputError(
                f"The header at line {row.start + 1} has two columns named {twice[0]}. Rename one."
            )
        is_alone = len(row.filled) == 1 and below and len(below.filled) > 1
        if is_alone and named(below) and not below.is_spaced:
            raise InvalidInputError(
                f"Either line {row.start + 1} or line {below.start + 1} could be the header. "
                "Remove the title, or put quotes around the cell."
            )
        return row
    return _likeliest(found) if found else None


def _likeliest(rows: list[TableHeader]) -> TableHeader:
    for row, below in itertools.zip_longest(rows, rows[1:]):
        if len(row.filled) > 1 or (len(row.cells) == 1 and below and below.start == row.end):
            return row
    return rows[0]


def _parse_header(top: list[str], start: int, separator: str) -> TableHeader:
    reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        raise _bad_quotes(start + 1, error) from None
    end = start + reader.line_num
    return TableHeader(start, end, separator, cells, "".join(top[start:end]))


def _are_titles(above: list[TableHeader], header: TableHeader, below: TableHeader | None) -> bool:
    """Whether the rows `above` cannot be part of a table in which `header` is a row of data."""
    if not above:
        return True
    is_set_off = above[-1].end < header.start  # by a blank row
    has_table_below = below is not None and len(below.cells) > 1
    if len(header.cells) == 1 or header.is_spaced or not has_table_below:
        # This could be one column of texts, in which the header is a word or a sentence.
        return is_set_off and len(above) == 1 and len(above[0].filled) == 1

    def is_title(row: TableHeader) -> bool:
        if len(row.filled) <= 1:
            return True
        if row.is_spaced:  # a sentence with commas
            return is_set_off or row.separator != header.separator
        is_narrower = row.separator == header.separator and row.filled[-1] < header.filled[-1]
        return is_set_off and is_narrower  # such as "Exported,2024-05-01"

    return all(map(is_title, above))


def rows(lines: Iterator[str], header: TableHeader, wanted: Collection[str]) -> Iterator[Row]:
    """Yield each row that is not blank. An ambiguous row raises an error."""
    names = header.names
    needed = min(index for index, name in enumerate(names) if name.lower() in wanted)
    is_spaced = header.is_spaced
    first: tuple[int, int] | None = None  # the first row's line and width
    for number, cells, as_typed in _records(lines, header):
        if not any(cell.strip(PADDING) for cell in cells):
            continue
        first = first or (number, len(cells))
        if len(cells) <= needed or any(cell.strip(PADDING) for cell in cells[len(names) :]):
            raise _bad_width(number, len(cells), len(names))
        # Empty cells beyond the header are harmless only if every row has them.
        if len(cells) != first[1] and max(len(cells), first[1]) > len(names):
            raise _bad_width(*max((number, len(cells)), first, key=lambda row: row[1]), len(names))
        by_name = [
            dict(zip(names, itertools.chain(values, itertools.repeat("")), strict=False))
            for values in (cells if is_spaced else as_typed, as_typed)
        ]
        yield Row(number, *by_name)


def _records(
    lines: Iterator[str], header: TableHeader
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each record's first line, and its cells without and with their leading spaces."""
    taken: list[str] = []  # the lines of one record

    def taking() -> Iterator[str]:
        for text in itertools.islice(lines, header.start, None):
            taken.append(text)
            yield text
        taken.append("")  # a quote is still open, if the reader asks for more

    separator, number = header.separator, header.start + 1
    reader = csv.reader(taking(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if len(taken) > 1 or not (cells := _with_stray_quotes(taken[0], separator)):
                raise _bad_quotes(number, error) from None
            as_typed = cells
        else:
            if cells is None:
                return
            as_typed = _with_leading_spaces(cells, taken, separator)
        if len(cells) > 1 and any(_is_cut_quote(cell, taken) for cell in cells):
            raise _bad_quotes(number, "a tab or a special space comes before an opening quote")
        if separator == "\t" and _could_be_rows(taken, len(header.cells)):
            raise _bad_quotes(number, f"a quote joins {len(taken)} lines that look like rows")
        if number > header.start + 1:
            yield number, cells, as_typed
        number += len(taken)
        taken.clear()


def _with_leading_spaces(cells: list[str], lines: list[str], separator: str) -> list[str]:
    """Keep the leading spaces of unquoted cells. Spaces before a quote are only padding."""
    exact = next(csv.reader(lines, delimiter=separator), [])
    is_same = [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in cells]
    return exact if is_same else cells


def _with_stray_quotes(line: str, separator: str) -> list[str] | None:
    """The cells of a line that is not strict CSV, or None if the line is ambiguous."""
    line = line.rstrip("\r\n\x1a")
    plain = line.split(separator)
    try:  # spaces after a closing quote, as in aligned columns
        padded = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        tight = next(csv.reader([line.replace(" ", "")], delimiter=separator, strict=True))
        if [cell.replace(" ", "") for cell in padded] == tight:
            return [cell if cell in plain else cell.rstrip(" ") for cell in padded]
    except csv.Error:
        pass
    # A program that quotes nothing wrote a text that begins with a quotation: "Hi," he said.
    opened = [text for cell in plain if (text := cell.strip()).startswith('"')]
    is_text = all(text.count('"') % 2 == 0 and not text.endswith('"') for text in opened)
    return plain if is_text and len(line) <= MAX_TEXT_BYTES else None


def _is_cut_quote(cell: str, lines: list[str]) -> bool:
    """`csv` skips only plain spaces before a quote. After others, it splits the quoted text."""
    if not (re.match(r'[\s\u200b-\u200f\u2060\ufeff]+"', cell) and cell.count('"') % 2):
        return False
    as_quoted = '"' + cell.replace('"', '""') + '"'
    return as_quoted not in "".join(lines)


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Many programs write TSV with no quoting, so two stray quotes can enclose whole rows."""
    return len(lines) > 1 and all(
        text.count("\t") == width - 1 and not text.startswith("\t") for text in lines
    )


def _bad_quotes(number: int, cause: object) -> InvalidInputError:
    return InvalidInputError(
        f"The row at line {number} cannot be read: {cause}. If a cell begins with a quote, it must "
        'end with one, and a quote within it is written "".'
    )


def _bad_width(number: int, cells: int, columns: int) -> InvalidInputError:
    return InvalidInputError(
        f"The header has {columns} columns, but the row at line {number} has {cells}. "
        "Put quotes around a cell that holds the separator or a line break, or remove the row."
    )
