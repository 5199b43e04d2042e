"""When native memory is freed.

A `Lifetime` is freed once it is closed, no call is using it, and its children are freed. It does
not refer to its `Handle`, so dropping the handle can close it and a worker thread can hold it.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from typing_extensions import Self

from llamabind.errors import BusyError, ClosedError, ForkError, WrongTypeError

# Reentrant, since a finalizer can close something while its thread holds the lock.
_changed = threading.Condition(threading.RLock())
_roots: dict[Lifetime, None] = {}


class Lifetime:
    def __init__(
        self, what: str, parent: Lifetime | None = None, owns_parent: bool = False
    ) -> None:
        self.what = what
        self.closed = False
        self.survives_fork = False
        self.on_close: list[Callable[[], object]] = []  # ask running work to stop
        self.on_free: list[Callable[[], object]] = []  # run last to first
        self.inherited = self._freeing = self._freed = False
        self._users: list[int] = []
        self._children: dict[Lifetime, None] = {}
        self._parent, self._owns_parent = parent, owns_parent
        with _changed:
            if parent:
                parent.check()
            self._siblings()[self] = None

    def _siblings(self) -> dict[Lifetime, None]:
        return self._parent._children if self._parent else _roots

    def check(self) -> None:
        if self.inherited:
            raise ForkError(
                f"This {self.what} was made before the process forked. Make a new one in the "
                "child; only a Model on the CPU can be inherited."
            )
        if self.closed:
            raise ClosedError(f"This {self.what} is closed. Make a new one.")

    @contextmanager
    def use(self, *, alone: bool = False) -> Iterator[None]:
        """Keep the native memory alive for the length of a call."""
        me = threading.get_ident()
        with _changed:
            self.check()
            if alone and self._users:
                raise BusyError(
                    f"This {self.what} is in use. Give each thread its own, or share an Engine."
                )
            self._users.append(me)
        try:
            yield
        finally:
            with _changed:
                self._users.remove(me)
            if self.closed:
                self._free_if_unused()

    @contextmanager
    def building(self) -> Iterator[None]:
        """`use` for a constructor: a failure frees what was built so far."""
        try:
            with self.use():
                yield
        except BaseException:
            self.close(wait=False)
            raise

    def close(self, *, wait: bool = True) -> None:
        if self.inherited:
            return
        with _changed:
            first, self.closed = not self.closed, True
            children = list(self._children)
        if first:
            for stop in self.on_close:
                stop()
        for child in reversed(children):
            child.close(wait=False)
        self._free_if_unused()
        if self._parent and self._owns_parent and (first or wait):
            self._parent.close(wait=wait)
        if wait:
            with _changed:
                # From inside a call, such as a sampler step, the end of that call frees instead.
                if not any(root._used_by(threading.get_ident()) for root in list(_roots)):
                    _changed.wait_for(lambda: self._freed)

    def _used_by(self, thread: int) -> bool:
        return thread in self._users or any(c._used_by(thread) for c in list(self._children))

    def _free_if_unused(self) -> None:
        with _changed:
            if not self.closed or self._users or self._children or self._freeing:
                return
            self._freeing = True
        try:
            while self.on_free:
                self.on_free.pop()()
        finally:
            with _changed:
                self.on_close = []
                self._siblings().pop(self, None)
                self._freed = True
                _changed.notify_all()
        if self._parent:
            self._parent._free_if_unused()

    def _after_fork(self, parent_survives: bool) -> None:
        survives = parent_survives and self.survives_fork and not self._freeing
        self._users = [user for user in self._users if user == threading.get_ident()]
        for child in list(self._children):
            child._after_fork(survives)
        if not survives:
            self.inherited = True
            self._siblings().pop(self, None)


class Handle:
    """An object that owns native memory: `close()` it, or use it in a `with` block."""

    _life: Lifetime

    @property
    def closed(self) -> bool:
        return self._life.closed

    def close(self) -> None:
        """Stop the work in progress, close what was built on this object, and free it."""
        self._life.close()

    def __enter__(self) -> Self:
        self._life.check()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        if (life := self.__dict__.get("_life")) and not life.closed:
            life.close(wait=False)

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(
            f"A {type(self).__name__} cannot be copied or pickled. Pass its source instead."
        )


@atexit.register
def _close_all() -> None:
    # Daemon threads may still be inside llama.cpp when its static objects are destroyed.
    for root in reversed(list(_roots)):
        root.close()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition(threading.RLock())
    for root in list(_roots):
        root._after_fork(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
