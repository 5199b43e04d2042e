"""Keeps a child running and writes to it, on a thread of its own so that no caller waits."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from llamabind.engine.isolation import wire
from llamabind.engine.isolation.lane import Lane
from llamabind.engine.isolation.process import Child
from llamabind.engine.reply import Reply
from llamabind.runtime.lifetime import Lifetime

FIRST_DELAY, LONGEST_DELAY = (
    0.25,
    15.0,
)  # seconds before a restart, after a child that answered nothing


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed
        return os.sep


class Supervisor:
    def __init__(self, life: Lifetime, setup: bytes, show_progress: bool) -> None:
        self._setup, self._cwd = setup, _working_directory()
        self._numbers = itertools.count(1)
        self._delay = 0.0
        self._life = life
        self._messages: dict[int, bytes] = {}  # each request's, until it is done
        self.child = Child(setup, self._cwd, show_progress)
        life.on_close.append(lambda: self.child.kill())
        life.on_free.append(lambda: self.child.reap())
        self._lane = Lane(life, "requests")

    def start(self, reply: Reply, verb: str, *arguments: Any) -> int:
        """Raises here, in the caller, if something cannot cross."""
        number = next(self._numbers)
        self._messages[number] = wire.frame(number, verb, *arguments)
        reply.watch(functools.partial(self._messages.pop, number, None))
        self._lane.put(functools.partial(self._start, number, reply))
        return number

    def tell(self, number: int, verb: str) -> None:
        self._lane.put(lambda: self.child.write(wire.frame(number, verb)))

    def _start(self, number: int, reply: Reply, first: bool = True) -> None:
        try:
            if not reply.done and not self.child.alive:
                self._restart()
            if error := self.child.hello.error:
                raise type(error)(*error.args)  # a copy, since each gets its own `partial`
        except Exception as error:
            return reply.fail(error)
        if (data := self._messages.get(number)) is None:
            return reply.finish("stop")  # it was stopped, and no child has any output of it
        again = functools.partial(self._start, number, reply, False)
        self.child.expect(number, reply, (lambda: self._lane.put(again)) if first else None)
        self.child.write(data + wire.frame(number, "stream") * reply.streaming)
        return None

    def _restart(self) -> None:
        self.child.reap()
        self._delay = (
            0 if self.child.answered else min(LONGEST_DELAY, max(FIRST_DELAY, 2 * self._delay))
        )
        restart_at = time.monotonic() + self._delay
        self._wait_until(lambda: time.monotonic() >= restart_at)
        self._life.check()
        self.child = Child(self._setup, self._cwd, False)
        self._wait_until(lambda: self.child.hello.done)
        if self.child.hello.error:
            self.child.reap()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._life.closed):
            time.sleep(0.01)
