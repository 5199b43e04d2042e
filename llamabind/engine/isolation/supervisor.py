"""Keeps a child running and writes to it, on a thread of its own so that no caller waits."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamabind.engine.isolation import progress as relay
from llamabind.engine.isolation import wire
from llamabind.engine.isolation.process import Child, Pending
from llamabind.engine.isolation.serial_executor import SerialExecutor
from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.request import Request
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import Future

# Backoff in seconds before restarting a child that finished no request.
FIRST_DELAY = 0.25
LONGEST_DELAY = 15.0


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed
        return os.sep


class Supervisor:
    """Numbers the messages to the child, and starts a new child when one is sent after a crash."""

    def __init__(self, life: Lifetime, setup: bytes, show_progress: bool, grace: float) -> None:
        """`grace` is how many seconds the child gets to exit before it is killed."""
        self._setup, self._cwd = setup, _working_directory()
        self._numbers = itertools.count(1)
        self._delay = 0.0
        self._life = life
        self._messages: dict[int, bytes] = {}  # queued, and not yet sent or cancelled
        # For a restart: the file of each adapter that was loaded later, or None if it was unloaded.
        self.adapters: dict[str, Path | None] = {}
        self.child = Child(setup + wire.frame({}), self._cwd, show_progress)
        life.on_close.append(lambda: self.child.terminate() if grace else self.child.kill())
        life.on_free.append(lambda: self.child.reap(grace))
        self._writer = SerialExecutor(life, "requests")

    def start(self, reply: Reply, request: Request) -> int:
        """Returns the request's number. Raises in the caller if the request cannot be serialized."""
        number = self._queue(reply, "start", request)
        reply.watch(functools.partial(self._messages.pop, number, None))
        return number

    def call(self, future: Future[Any], method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the child's dispatcher."""
        self._queue(future, "call", method, arguments)
        return future

    def tell(self, number: int, verb: str) -> None:
        self._writer.put(lambda: self.child.write(wire.frame(number, verb)))

    def _queue(self, pending: Pending, *message: Any) -> int:
        number = next(self._numbers)
        self._messages[number] = wire.frame(number, *message)
        self._writer.put(functools.partial(self._send, number, pending))
        return number

    def _send(self, number: int, pending: Pending) -> None:
        """If the child dies before it acknowledges a message, the next child gets it, but only once."""
        data = self._messages.pop(number, None)
        if data is None:
            assert pending.error
            pending.fail(pending.error)  # it was stopped before any child saw it
            return
        again = functools.partial(self._write, number, pending, data, None)
        self._write(number, pending, data, lambda: self._writer.put(again))

    def _write(
        self, number: int, pending: Pending, data: bytes, resend: Callable[[], None] | None
    ) -> None:
        try:
            if not pending.done and not self.child.alive:
                self._restart()
            if error := pending.error or self.child.ready.error:
                raise type(error)(*error.args)  # a copy, since each reply sets `partial`
        except Exception as error:
            pending.fail(error)
            return
        self.child.expect(number, pending, resend)
        if isinstance(pending, Reply) and pending.streaming:
            data += wire.frame(number, "stream")
        self.child.write(data)

    def _restart(self) -> None:
        self.child.reap()
        self._delay = (
            0 if self.child.answered else min(LONGEST_DELAY, max(FIRST_DELAY, 2 * self._delay))
        )
        restart_at = time.monotonic() + self._delay
        self._wait_until(lambda: time.monotonic() >= restart_at)
        self._life.check()
        self.child = Child(self._setup + wire.frame(self.adapters.copy()), self._cwd, False)
        relay.wait_until_ready(self._life, self.child, None)
        if self.child.ready.error:
            self.child.reap()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._life.closed):
            time.sleep(0.01)
