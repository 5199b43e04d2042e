"""One child process, from the parent's side."""

import codecs
import io
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeAlias

from llamabind.engine.isolation import wire
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Usage
from llamabind.errors import BackendError, WorkerCrashedError
from llamabind.runtime.threads import Future, start_thread

# The child imports what we import, and nothing from its working directory.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; import llamabind.engine.isolation.child as c; c.main()"
)


Pending: TypeAlias = Reply | Future[Any]  # what waits for an answer from the child


def _own_reader(pipe: Any) -> io.BufferedReader:
    """A new reader, because a forked process that closed Popen's own would block on its lock.

    It wraps the raw stream, since under gevent only that can wait for the descriptor.
    """
    return io.BufferedReader(pipe.raw)


class Child:
    """The process, with threads that read its messages and its stderr."""

    def __init__(self, setup: bytes, cwd: str, show_progress: bool) -> None:
        self.ready: Future[Any] = Future()  # the engine's facts, or why it did not start
        self.answered = False  # whether it has finished any request
        self.crash: WorkerCrashedError | None = None
        self._pending: dict[int, Pending] = {0: self.ready}
        self._unacknowledged: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._lines: deque[str] = deque(maxlen=40)  # enough for an error and its stack trace
        self._show_progress = show_progress
        self.reports: deque[tuple[Any, ...]] = deque()  # loading progress; each needs an answer
        paths = [os.path.join(cwd, path) for path in sys.path if isinstance(path, str)]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd if os.path.isdir(cwd) else None,
                # Ctrl-C is for the parent to handle. POSIX uses the first of these, and Windows the second.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise BackendError(f"Could not start the engine's process: {error}.") from error
        self.pid = self._process.pid
        try:
            self._errors = start_thread("stderr", self._read_errors)
            start_thread("replies", self._read)
        except BaseException:
            self.reap()
            raise
        self.write(setup)

    def expect(self, number: int, pending: Pending, resend: Callable[[], None] | None) -> None:
        """If the child dies before it acknowledges the request, call `resend` instead of failing it."""
        with self._lock:
            self._pending[number] = pending
            if resend:
                self._unacknowledged[number] = resend
            if not self.crash:
                return
        self._abandon()

    def _abandon(self) -> None:
        with self._lock:
            abandoned, self._pending = self._pending, {}
        for number, pending in abandoned.items():
            if resend := self._unacknowledged.pop(number, None):
                resend()
            else:
                pending.fail(WorkerCrashedError(str(self.crash)))

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # the reader reports the crash
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def kill(self) -> None:
        self._process.kill()

    @property
    def alive(self) -> bool:
        return self.crash is None and self._process.poll() is None

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self, grace: float = 0) -> None:
        if grace:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        self.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _read_errors(self) -> None:
        decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
        with _own_reader(self._process.stderr) as pipe:
            while data := pipe.read1(4096):
                text = decoder.decode(data)
                if self._show_progress and sys.stderr and not self.ready.done:
                    print(text, end="", file=sys.stderr, flush=True)
                # A line can arrive in pieces, as a fault handler's do.
                *lines, rest = re.split(r"[\r\n]", rest[-4096:] + text)
                self._lines.extend(filter(str.strip, lines))
        self._lines.extend(filter(str.strip, [rest]))

    def _read(self) -> None:
        try:
            with _own_reader(self._process.stdout) as pipe:
                self._skip_to_frames(pipe)
                while message := wire.read(pipe):
                    self._handle(*message)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        except Exception as error:
            self._lines.append(str(error))
        self.kill()
        code = self._process.wait()
        self._errors.join(1)
        names = {-number.value: f"was killed by {number.name}" for number in signal.Signals}
        text = f"The engine's process {names.get(code, f'exited with status {code}')}."
        text += "".join(f"\n  {line}" for line in list(self._lines))
        with self._lock:
            self.crash = WorkerCrashedError(text)
        self._abandon()

    def _skip_to_frames(self, pipe: IO[bytes]) -> None:
        while (line := pipe.readline()) and not line.endswith(wire.GREETING):
            self._lines.append(line[-4096:].decode(errors="replace").rstrip())

    def _handle(self, number: int, verb: str, *rest: Any) -> None:
        if verb == "log":
            self._lines.append(rest[1])
            logging.getLogger(rest[2]).log(rest[0], "%s", rest[1])
        elif verb == "taken":
            self._unacknowledged.pop(number, None)
        elif verb in ("result", "error"):
            future = self._pending.pop(number)
            assert isinstance(future, Future)
            if verb == "result":
                future.set_result(rest[0])
            else:
                future.fail(rest[0])
        elif verb == "progress":
            if isinstance(reply := self._pending.get(number), Reply):
                reply.set_progress(rest[0])
            else:
                self.reports.append(rest)
        elif verb == "chunks":
            reply = self._pending[number]
            assert isinstance(reply, Reply)
            chunks, reply.usage = rest
            for chunk in chunks:
                reply.add(chunk)
        else:
            self._end(self._pending.pop(number), *rest)

    def _end(
        self,
        reply: Pending,
        error: BaseException | None,
        ending: dict[str, Any],
        usage: Usage,
        timestamps: tuple[float | None, float | None],
    ) -> None:
        assert isinstance(reply, Reply)
        reply.usage = usage
        reply.began_at, reply.first_token_at = timestamps  # all processes share this clock
        if error:
            reply.fail(error)
        else:
            self.answered = True
            reply.finish(**ending)
