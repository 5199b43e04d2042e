"""Keeps a child running and writes to it, on a thread of its own so that no caller waits."""

import functools
import itertools
import os
import threading
from typing import Any

from llamabind.engine.isolation import wire
from llamabind.engine.isolation.process import Child
from llamabind.engine.lanes import Lane
from llamabind.engine.reply import Reply
from llamabind.runtime.lifetime import Lifetime

FIRST_DELAY, LONGEST_DELAY = (
    0.25,
    15.0,
)  # seconds before a restart, after a child that answered nothing


class Supervisor:
    def __init__(self, life: Lifetime, setup: bytes, show_progress: bool) -> None:
        self._setup, self._cwd = setup, os.getcwd()
        self._numbers = itertools.count(1)
        self._delay = 0.0
        self._closed = threading.Event()
        self.child = Child(setup, self._cwd, show_progress)
        life.on_close += [self._closed.set, lambda: self.child.kill()]
        life.on_free.append(lambda: self.child.reap())
        self._lane = Lane(life, "requests")

    def start(self, reply: Reply, verb: str, *arguments: Any) -> int:
        """Raises here, in the caller, if something cannot cross."""
        number = next(self._numbers)
        self._lane.put(
            functools.partial(self._start, number, reply, wire.frame(number, verb, *arguments))
        )
        return number

    def tell(self, number: int, verb: str) -> None:
        self._lane.put(lambda: self.child.write(wire.frame(number, verb)))

    def _start(self, number: int, reply: Reply, data: bytes, first: bool = True) -> None:
        try:
            if not reply.done and not self.child.alive:
                self._restart()
            if error := self.child.hello.error:
                raise error
        except Exception as error:
            return reply.fail(error)
        if not reply.done:
            again = functools.partial(self._start, number, reply, data, False)
            self.child.expect(number, reply, (lambda: self._lane.put(again)) if first else None)
            self.child.write(data + wire.frame(number, "stream") * reply.streaming)
        return None

    def _restart(self) -> None:
        self.child.reap()
        self._delay = (
            0 if self.child.answered else min(LONGEST_DELAY, max(FIRST_DELAY, 2 * self._delay))
        )
        if self._closed.wait(self._delay):
            return
        self.child, ready = Child(self._setup, self._cwd, False), threading.Event()
        self.child.hello.watch(ready.set)
        while not ready.wait(0.1) and not self._closed.is_set():
            pass
        if self.child.hello.error:
            self.child.reap()
