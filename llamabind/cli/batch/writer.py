"""The output of `llamabind batch`, which survives a kill. docs/formats.md describes it."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
from typing_extensions import Self

from llamabind.cli.batch.reader import Line
from llamabind.files.storage import remove, replacing

Record = dict[str, Any]
_RETRY_SECONDS = 2.0  # the shortest interval between two saves of retried answers
_START = b'{"line": '  # of every record


class Failure(NamedTuple):
    """A line whose record has an error."""

    line: Line
    error: str


def is_output(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.startswith(file.read(len(_START)))


def encode(line: Line, record: Record, run: str) -> bytes:
    return _encode({"line": line.number, **record, "input": line.digest, "run": run})


def _encode(record: Record) -> bytes:
    text = json.dumps(
        record, ensure_ascii=False, default=lambda piece: piece.decode(errors="replace")
    )
    # Some readers take these for line ends.
    text = text.translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)})
    return text.encode(errors="backslashreplace") + b"\n"


class BatchOutput:
    """Records in the order of the input. Opening it matches those in the file with their lines."""

    def __init__(self, path: Path, lines: Iterator[Line], run: str, overwrite: bool) -> None:
        """`run` identifies the model and the options."""
        self._path, self._run, self._overwrite = path, run, overwrite
        self.unanswered = lines
        self.done = 0
        self.failures: dict[int, Failure] = {}  # by the index of the record in the output
        self.edited: list[int] = []  # the failures whose lines have changed since
        self.foreign = self.unmarked = 0  # answers with another run id, and with none

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self._lock()
            self._open()
            if not self._overwrite:
                self._resume()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        with self._stack:
            if not self._file.closed:
                if kind is None:
                    self._start_again()
                os.fsync(self._file.fileno())

    def _open(self) -> None:
        self._file = self._stack.enter_context(self._path.open("a+b"))

    def _start_again(self) -> None:
        """Apply --overwrite. It is delayed, so that a run that fails to start loses nothing."""
        if self._overwrite:
            self._file.truncate(0)
            self._overwrite = False

    def _lock(self) -> None:
        """The lock is a file beside the output, since a rewrite replaces the output itself."""
        from filelock import FileLock, Timeout

        real = Path(os.path.realpath(self._path))
        path = real.with_name(f".{real.name[-200:]}.lock")
        try:
            self._stack.enter_context(FileLock(path, timeout=0))
        except Timeout:
            raise click.ClickException(f"Another run is writing {self._path}.") from None
        self._stack.callback(remove, path)  # while it is still held

    def _resume(self) -> None:
        """Match the records to the input. Only a failed line may have been edited or removed."""
        line = next(self.unanswered, None)
        unmatched: list[tuple[int, Record]] = []  # failures that wait for the next match
        numbers: dict[int, int | None] = {}  # new line numbers by place. None removes the record

        def take(place: int, record: Record) -> None:
            nonlocal line
            assert line
            if record["input"] != line.digest:
                self.edited.append(self.done)
            if record["line"] != line.number:
                numbers[place] = line.number
            if "error" not in record:
                self.unmarked += "run" not in record
                self.foreign += not self._run.startswith(str(record.get("run", "")))
            self._count(line, record)
            line = next(self.unanswered, None)

        def take_unmatched(until: str | None) -> None:
            for place, record in unmatched:
                if line and line.digest != until:
                    take(place, record)
                else:
                    numbers[place] = None
            unmatched.clear()

        self._file.seek(0)
        whole = 0
        for place, raw in enumerate(self._file):
            if not raw.endswith(b"\n") and _START.startswith(raw[: len(_START)]):
                break  # a kill cut it short
            whole += len(raw)
            record = self._parse(place, raw)
            if "error" in record and not (line and line.digest == record["input"]):
                unmatched.append((place, record))
                continue
            take_unmatched(record["input"])
            if not line or line.digest != record["input"]:
                raise self._mismatch(place)
            take(place, record)
        take_unmatched(None)
        self.unanswered = itertools.chain([line] if line else [], self.unanswered)
        self._file.truncate(whole)

        def renumbered(place: int, raw: bytes) -> bytes:
            if place not in numbers:
                return raw
            return _encode(json.loads(raw) | {"line": numbers[place]}) if numbers[place] else b""

        if numbers:
            self._rewrite(renumbered)

    def _parse(self, place: int, raw: bytes) -> Record:
        try:
            record = json.loads(raw)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or not {"line", "input"} <= record.keys():
            raise self._mismatch(place)
        return record

    def _mismatch(self, place: int) -> click.ClickException:
        return click.ClickException(
            f"Line {place + 1} of {self._path} does not answer this input. "
            "Name another output, or give --overwrite."
        )

    def write(self, line: Line, record: Record) -> None:
        self._start_again()
        self._file.write(encode(line, record, self._run))
        self._file.flush()
        self._count(line, record)

    def retry(self, places: list[int], answers: Iterable[tuple[Line, Record]]) -> None:
        """Replace these failed records. Save at intervals, and when the run stops for any reason."""
        fresh: dict[int, Record] = {}
        due = time.monotonic() + _RETRY_SECONDS
        try:
            for place, (_, record) in zip(places, answers, strict=True):
                fresh[place] = record
                if (began := time.monotonic()) > due:
                    self._replace(fresh)
                    fresh = {}
                    # Each save copies the whole file, so limit saving to about 5% of the time.
                    due = began + max(_RETRY_SECONDS, 20 * (time.monotonic() - began))
        finally:
            if fresh and not self._file.closed:
                self._replace(fresh)

    def _replace(self, fresh: dict[int, Record]) -> None:
        encoded = {at: encode(self.failures[at].line, fresh[at], self._run) for at in fresh}
        self._rewrite(encoded.get)
        for place, record in fresh.items():
            if "error" in record:
                self.failures[place] = self.failures[place]._replace(error=record["error"])
            else:
                del self.failures[place]

    def _rewrite(self, edit: Callable[[int, bytes], bytes]) -> None:
        # The old file closes before it is replaced, which Windows requires.
        with replacing(self._path) as scratch, self._file as old, scratch.open("wb") as new:
            old.seek(0)
            new.writelines(itertools.starmap(edit, enumerate(old)))
        self._open()

    def _count(self, line: Line, record: Record) -> None:
        if "error" in record:
            self.failures[self.done] = Failure(line, str(record["error"]))
        self.done += 1
