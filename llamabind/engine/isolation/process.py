"""One child process, from the parent's side."""

import codecs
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
from typing import IO, Any

from llamabind.engine.isolation import wire
from llamabind.engine.reply import Reply
from llamabind.errors import BackendError, WorkerCrashedError
from llamabind.runtime.threads import start_thread

_logger = logging.getLogger("llamabind.native")
# The child imports what we import, and nothing from its working directory.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; import llamabind.engine.isolation.child as c; c.main()"
)


class Child:
    def __init__(self, setup: bytes, cwd: str, show_progress: bool) -> None:
        self.hello = Reply()  # ends when the child is ready, or has failed to start
        self.answered = False
        self.death: WorkerCrashedError | None = None
        self._replies: dict[int, Reply] = {0: self.hello}
        self._untaken: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._lines: deque[str] = deque(maxlen=20)
        self._show_progress = show_progress
        paths = [os.path.join(cwd, path) for path in sys.path if isinstance(path, str)]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd if os.path.isdir(cwd) else None,
                start_new_session=True,  # Ctrl-C is for the parent to handle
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

    def expect(self, number: int, reply: Reply, resend: Callable[[], None] | None) -> None:
        """`resend` is called, in place of a failure, if the child dies before taking the request."""
        with self._lock:
            self._replies[number] = reply
            if resend:
                self._untaken[number] = resend
            if not self.death:
                return
        self._abandon()

    def _abandon(self) -> None:
        with self._lock:
            replies, self._replies = self._replies, {}
        for number, reply in replies.items():
            if resend := self._untaken.pop(number, None):
                resend()
            else:
                reply.fail(WorkerCrashedError(str(self.death)))

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # the reader reports a death
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def kill(self) -> None:
        self._process.kill()

    @property
    def alive(self) -> bool:
        return self.death is None and self._process.poll() is None

    def reap(self) -> None:
        self.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _read_errors(self) -> None:
        assert self._process.stderr
        decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
        with self._process.stderr as pipe:
            while data := os.read(pipe.fileno(), 4096):
                text = decoder.decode(data)
                if self._show_progress and not self.hello.done:
                    print(text, end="", file=sys.stderr, flush=True)
                # A line can arrive in pieces, as a fault handler's do.
                *lines, rest = re.split(r"[\r\n]", rest[-4096:] + text)
                self._lines.extend(filter(str.strip, lines))
        self._lines.extend(filter(str.strip, [rest]))

    def _read(self) -> None:
        assert self._process.stdout
        try:
            # A reader of our own: a forked child that closed Popen's would wait for its lock.
            with open(self._process.stdout.fileno(), "rb", closefd=False) as pipe:
                self._skip_to_frames(pipe)
                while message := wire.read(pipe):
                    self._take(*message)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        except Exception as error:
            self._lines.append(str(error))
        self.kill()
        code = self._process.wait()
        self._process.stdout.close()
        self._errors.join(1)
        names = {-number.value: f"was killed by {number.name}" for number in signal.Signals}
        text = f"The engine's process {names.get(code, f'exited with status {code}')}."
        text += "".join(f"\n  {line}" for line in list(self._lines))
        with self._lock:
            self.death = WorkerCrashedError(text)
        self._abandon()

    def _skip_to_frames(self, pipe: IO[bytes]) -> None:
        while (line := pipe.readline()) and not line.endswith(wire.GREETING):
            self._lines.append(line[-4096:].decode(errors="replace").rstrip())

    def _take(self, number: int, verb: str, *rest: Any) -> None:
        if verb == "log":
            self._lines.append(rest[1])
            _logger.log(rest[0], "%s", rest[1])
        elif verb == "taken":
            self._untaken.pop(number, None)
        elif verb == "ready":
            self.hello.finish("stop", parsed=rest)
        elif verb == "failed":
            self.hello.fail(rest[0])
        elif verb == "chunks":
            reply = self._replies[number]
            chunks, reply.usage = rest
            for chunk in chunks:
                reply.add(chunk)
        else:
            reply = self._replies.pop(number)
            error, ending, usage, reply.loose = rest
            reply.usage, self.answered = (
                usage or reply.usage,
                self.answered or bool(usage and not error),
            )
            reply.fail(error) if error else reply.finish(**ending)
