"""The tier on disk. Threads of its own do all the waiting, so that the worker does none."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable

from llamabind.engine.cache.folder import File, PrefixFolder
from llamabind.engine.cache.saved import Saved, Speed
from llamabind.errors import BackendError
from llamabind.runtime.threads import start_thread

MAX_UNWRITTEN = 512 << 20  # bytes, beyond which no further sequence is taken
_logger = logging.getLogger("llamabind")


class Disk:
    """A folder's sequences. `wake` is called when a read or a write has ended."""

    def __init__(self, folder: PrefixFolder) -> None:
        self.speed = Speed(5e8)
        self.wake: Callable[[], object] = lambda: None
        self._folder = folder
        self._files: dict[str, File] = {}  # replaced whole, so that reading it needs no lock
        self._scanning = threading.Lock()
        self._reading: set[File] = set()
        self._unusable: set[str] = set()  # names, in case that they cannot be removed
        self._unwritten: list[Saved] = []
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_warned = False

    def start(self) -> None:
        self._queue.put(self._folder.trim)
        self._queue.put(self.refresh)
        self._writer = start_thread("cache-writer", self._run)

    def close(self) -> None:
        """Waits for what is being written."""
        self._queue.put(None)
        self._writer.join()

    def refresh(self) -> None:
        """Learn what other processes have written. This waits, so it is not for the worker."""
        with self._scanning:
            self._files = self._folder.scan(self._files)

    @property
    def sequences(self) -> list[Saved]:
        # In this order, since a sequence becomes a file before it leaves the first list.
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

    def write(self, saved: Saved) -> None:
        if self.fits(saved.size):
            self._unwritten.append(saved)
            self._queue.put(functools.partial(self._write, saved))

    def fetch(self, file: File) -> None:
        """Begin to read it. In time it has its `content`, or is no longer among the sequences."""
        if file not in self._reading and file.content is None:
            self._reading.add(file)
            try:
                start_thread("cache-reader", functools.partial(self._read, file))
            except BackendError:
                self._reading.discard(file)
                self._unusable.add(file.name)

    def discard(self, file: File) -> None:
        self._unusable.add(file.name)
        self._queue.put(functools.partial(self._folder.remove, file.name))
        self._queue.put(self.refresh)

    def release(self) -> None:
        """Free what was read for requests that have gone."""
        for file in self._files.values():
            file.content = None

    def _read(self, file: File) -> None:
        began = time.perf_counter()
        try:
            file.content = self._folder.read(file)
            self.speed.record(file.size, time.perf_counter() - began)
        except Exception as error:
            _logger.info("A cached prefix is evaluated again: %s", error)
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
            del job  # it holds a sequence

    def _write(self, saved: Saved) -> None:
        try:
            outdated = [file for file in self._files.values() if file.is_outdated_by(saved)]
            self._folder.write(saved)
            for file in outdated:
                self._folder.remove(file.name)
            self.refresh()
        finally:
            self._unwritten.remove(saved)
            self.wake()
