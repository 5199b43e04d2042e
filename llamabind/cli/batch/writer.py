"""The output of `llamabind batch`, which survives a kill. docs/formats.md describes it."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from typing_extensions import Self

from llamabind.cli.batch.reader import Line
from llamabind.files.storage import replacing

Record = dict[str, Any]
_MEND_SECONDS = 2.0  # of retried answers, at least, are what a kill may lose


def encode(line: Line, record: Record, run: str) -> bytes:
    record = {"line": line.number, **record, "input": line.digest, "run": run}
    text = json.dumps(
        record, ensure_ascii=False, default=lambda piece: piece.decode(errors="replace")
    )
    # Some readers take these for line ends.
    text = text.translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)})
    return text.encode(errors="backslashreplace") + b"\n"


class Output:
    """Records in the order of the input. Opening it takes the lines already answered from `lines`."""

    def __init__(self, path: Path, lines: Iterator[Line], run: str, overwrite: bool) -> None:
        """`run` stands for the model and the options."""
        self._path, self._lines, self._run, self._overwrite = path, lines, run, overwrite
        self.done = 0
        self.failures: dict[int, Line] = {}  # by their records' places
        self.foreign = self.unmarked = 0  # answers of another run, and of a release that named none

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("a+b"))
            self._lock()
            self._resume()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._stack:
            if not self._file.closed:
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
        if self._overwrite:
            self._file.truncate(0)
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
                    "Name another output, or give --overwrite."
                )
            whole += len(raw)
            assert line
            self._count(line, record)
            if "error" not in record:
                self.unmarked += "run" not in record
                self.foreign += record.get("run", self._run) != self._run
        self._file.truncate(whole)

    def write(self, line: Line, record: Record) -> None:
        self._file.write(encode(line, record, self._run))
        self._file.flush()
        self._count(line, record)

    def mend(self, answers: Iterable[tuple[Line, Record]]) -> None:
        """Replace the records that failed, now and then, and when the run stops for any reason."""
        fresh: dict[int, Record] = {}
        due = time.monotonic() + _MEND_SECONDS
        try:
            for index, (_, record) in zip(list(self.failures), answers, strict=True):
                fresh[index] = record
                if (began := time.monotonic()) > due:
                    self._replace(fresh)
                    fresh = {}
                    # Each time the whole file is copied, which is to take a small share of the run.
                    due = began + max(_MEND_SECONDS, 20 * (time.monotonic() - began))
        finally:
            if fresh and not self._file.closed:
                self._replace(fresh)

    def _replace(self, fresh: dict[int, Record]) -> None:
        with replacing(self._path) as scratch:
            with scratch.open("wb") as new:
                self._file.seek(0)
                for index, raw in enumerate(self._file):
                    if index in fresh:
                        raw = encode(self.failures[index], fresh[index], self._run)
                    new.write(raw)
            if sys.platform == "win32":  # which replaces no open file
                self._file.close()
        self._file.close()
        for index, record in fresh.items():
            if "error" not in record:
                del self.failures[index]
        self._file = self._stack.enter_context(self._path.open("a+b"))
        self._lock()

    def _count(self, line: Line, record: Record) -> None:
        if "error" in record:
            self.failures[self.done] = line
        self.done += 1
