"""The disk tier. It does all its I/O on background threads, so that the worker never blocks."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable

from llamabind.engine.cache.folder import PrefixFile, PrefixFolder
from llamabind.engine.cache.saved import SavedSequence, Speed
from llamabind.errors import BackendError
from llamabind.runtime.threads import start_thread

MAX_UNWRITTEN = 512 << 20  # bytes; while this much is queued, no more sequences are accepted
_logger = logging.getLogger("llamabind")


class DiskTier:
    """The sequences in a `cache_dir`. `wake` is called whenever a read or a write finishes."""

    def __init__(self, folder: PrefixFolder) -> None:
        self.speed = Speed(5e8)
        self.wake: Callable[[], object] = lambda: None
        self._folder = folder
        self._files: dict[str, PrefixFile] = {}  # replaced whole, so that reading it needs no lock
        self._scanning = threading.Lock()
        self._reading: set[PrefixFile] = set()
        self._unusable: set[str] = set()  # names of bad files, in case deleting them fails
        self._unwritten: list[SavedSequence] = []
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_warned = False

    def start(self) -> None:
        self._queue.put(self._folder.trim)
        self._queue.put(self.refresh)
        self._writer = start_thread("cache-writer", self._run)

    def close(self) -> None:
        """Wait for the queued writes to finish."""
        self._queue.put(None)
        self._writer.join()

    def refresh(self) -> None:
        """Pick up files that other processes wrote. This blocks, so the worker must not call it."""
        with self._scanning:
            self._files = self._folder.scan(self._files)

    @property
    def sequences(self) -> list[SavedSequence]:
        # Read `_unwritten` first: a sequence is added to `_files` before it is removed from there.
        unwritten = list(self._unwritten)
        return unwritten + [f for f in self._files.values() if f.name not in self._unusable]

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files.values())

    @property
    def is_busy(self) -> bool:
        return sum(saved.size for saved in list(self._unwritten)) >= MAX_UNWRITTEN

    @property
    def is_reading(self) -> bool:
        return bool(self._reading)

    def fits(self, size: int) -> bool:
        return size <= self._folder.limit

    def write(self, saved: SavedSequence) -> None:
        if self.fits(saved.size):
            self._unwritten.append(saved)
            self._queue.put(functools.partial(self._write, saved))

    def fetch(self, file: PrefixFile) -> None:
        """Start reading the file. It will either get its `content` or disappear from `sequences`."""
        if file not in self._reading and file.content is None:
            self._reading.add(file)
            try:
                start_thread("cache-reader", functools.partial(self._read, file))
            except BackendError:
                self._reading.discard(file)
                self._unusable.add(file.name)

    def discard(self, file: PrefixFile) -> None:
        self._unusable.add(file.name)
        self._queue.put(functools.partial(self._folder.remove, file.name))
        self._queue.put(self.refresh)

    def release(self) -> None:
        """Free the content that was read for requests that have since ended."""
        for file in self._files.values():
            file.content = None

    def _read(self, file: PrefixFile) -> None:
        began = time.perf_counter()
        try:
            file.content = self._folder.read(file)
            self.speed.record(file.size, time.perf_counter() - began)
        except Exception as error:
            _logger.info("Could not read a cached prefix, so it will be evaluated again: %s", error)
            self.discard(file)
        finally:
            self._reading.discard(file)
            self.wake()

    def _run(self) -> None:
        while job := self._queue.get():
            try:
                job()
            except Exception as error:
                level = logging.INFO if self._has_warned else logging.WARNING
                _logger.log(level, "A prefix was not cached in %s: %s", self._folder.path, error)
                self._has_warned = True
            del job  # it would keep a sequence in memory until the next job

    def _write(self, saved: SavedSequence) -> None:
        try:
            outdated = [file for file in self._files.values() if file.is_outdated_by(saved)]
            self._folder.write(saved)
            for file in outdated:
                self._folder.remove(file.name)
            self.refresh()
        finally:
            self._unwritten.remove(saved)
            self.wake()
