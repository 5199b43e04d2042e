"""The files of `llamabind batch`: input as people save it, and output that survives a kill."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
from typing_extensions import Self

from llamabind.checks import MAX_TEXT_BYTES
from llamabind.errors import InvalidInputError


class Line(NamedTuple):
    """One line of the input, not yet parsed."""

    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:12]

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_TEXT_BYTES:
            raise InvalidInputError(f"The line is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        try:
            self.text.encode()
            value = json.loads(self.text, strict=False, parse_constant=_no_constant)
        except UnicodeEncodeError:
            raise InvalidInputError("The line is not UTF-8. Save the file as UTF-8.") from None
        except ValueError as error:
            raise InvalidInputError(f"The line is not JSON: {error}.") from None
        if not isinstance(value, dict):
            raise InvalidInputError('A line must be a JSON object, such as {"prompt": "Hi"}.')
        return value


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Takes UTF-8, -16 or -32, byte order marks and any line ends."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 2), ""), 1):
            rest = text
            while len(rest) > MAX_TEXT_BYTES and not rest.endswith("\n"):
                rest = file.readline(MAX_TEXT_BYTES + 2)
            if text := text.strip(" \t\r\n\ufeff\x1a"):
                yield Line(number, text)


class Output:
    """Records in the order of the input. Opening it takes the lines already answered from `lines`."""

    def __init__(self, path: Path, lines: Iterator[Line]) -> None:
        self._path, self._lines = path, lines
        self.done = self.failed = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+b"))
            self._lock()
            self._resume()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._stack:
            os.fsync(self._file.fileno())

    def _lock(self) -> None:
        try:
            if sys.platform == "win32":
                import msvcrt

                self._file.seek(0)
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise click.ClickException(f"Another run is writing {self._path}.") from None

    def _resume(self) -> None:
        self._file.seek(0)
        whole = 0
        for raw in self._file:
            if not raw.endswith(b"\n") and b'{"line": '.startswith(raw[:9]):
                break  # a kill cut it short
            line = next(self._lines, None)
            try:
                record = json.loads(raw)
                ours = line is not None and record["input"] == line.digest
            except (ValueError, TypeError, KeyError):
                ours = False
            if not ours:
                raise click.ClickException(
                    f"Line {self.done + 1} of {self._path} does not answer this input. "
                    "Delete that file, or name another output."
                )
            whole += len(raw)
            self._count(record)
        self._file.truncate(whole)

    def write(self, line: Line, record: dict[str, Any]) -> None:
        record = {"line": line.number, **record, "input": line.digest}
        text = json.dumps(
            record, ensure_ascii=False, default=lambda piece: piece.decode(errors="replace")
        )
        # Some readers take these for line ends.
        text = text.translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)})
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._count(record)

    def _count(self, record: dict[str, Any]) -> None:
        self.done += 1
        self.failed += "error" in record
