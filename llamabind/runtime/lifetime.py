"""Deciding when native memory is freed.

A `Lifetime` is freed once it is closed, no call is using it, and its children are freed. It does
not refer to its `Handle`, so dropping the handle can close it and a worker thread can hold it.

Ctrl-C can raise on entry to any Python function and after any call. So nothing here relies on an
`__exit__` written in Python, such as those of `contextmanager` and `threading.Condition`, and it is
safe to repeat a `close` that was interrupted.
"""

from __future__ import annotations

import atexit
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

from typing_extensions import Self

from llamabind.errors import BusyError, ClosedError, Error, ForkError, WrongTypeError

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound="Handle")

CLOSE_TIMEOUT = 1.0  # seconds that `close` waits for calls that it may abandon

# Reentrant, since a finalizer can close something while its thread holds the lock.
_lock = threading.RLock()
_roots: dict[Lifetime, None] = {}


class Lifetime:
    """Tracks the calls and children that use some native memory, and frees it after the last."""

    def __init__(
        self, what: str, parent: Lifetime | None = None, owns_parent: bool = False
    ) -> None:
        self.what = what
        self.closed = False
        self.failure: Error | None = None  # the error that made it close itself
        self.survives_fork = False
        self.may_straggle = False  # whether `close` may stop waiting, and let the last call free it
        self.on_close: list[Callable[[], object]] = []  # ask running work to stop; may be repeated
        self.on_free: list[Callable[[], object]] = []  # run last to first
        self.inherited = self._freed = False
        self._freeing = threading.RLock()
        self._users: dict[object, int] = {}  # the thread of each call
        self._children: dict[Lifetime, None] = {}
        self._parent, self._owns_parent = parent, owns_parent
        with _lock:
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
        if self.closed and self.failure:
            raise ClosedError(f"This {self.what} has closed itself after an error. {self.failure}")
        if self.closed:
            raise ClosedError(f"This {self.what} is closed. Make a new one.")

    def run(self, work: Callable[[], T], *, alone: bool = False) -> T:
        """Run `work`, keeping the native memory alive. With `alone`, refuse any concurrent call."""
        call = object()
        try:
            with _lock:
                self.check()
                if alone and self._users:
                    raise BusyError(
                        f"This {self.what} is in use. Give each thread its own, or share an Engine."
                    )
                self._users[call] = threading.get_ident()
            return work()
        finally:
            self._users.pop(call, None)  # comes first, so that Ctrl-C cannot skip it
            if self.closed:
                self._free_if_unused()

    def build(self, work: Callable[[], T]) -> T:
        """Like `run`, for a constructor. If `work` fails, free what it has built so far."""
        try:
            return self.run(work)
        except BaseException:
            self.close(wait=False)
            raise

    def close(self, *, wait: bool = True, patience: float = CLOSE_TIMEOUT) -> None:
        if self.inherited:
            return
        self._close_family()
        if self._parent and self._owns_parent:
            self._parent.close(wait=wait, patience=patience)
        # Waiting inside a call, such as a sampler function, would deadlock. That call frees on return.
        elif wait and not _is_inside_a_call():
            self._wait(time.monotonic() + patience)

    def _close_family(self) -> None:
        with _lock:
            self.closed = True
        for stop in self.on_close:
            stop()
        for child in reversed(list(self._children)):
            child._close_family()
        self._free_if_unused()

    def _wait(self, deadline: float) -> None:
        while True:
            family = list(self._family())
            awaited = any(life._users and not life.may_straggle for life in family)
            for life in family:  # its last user may have been interrupted while leaving
                life._free_if_unused()
            if self._freed or (not awaited and time.monotonic() > deadline):
                return
            time.sleep(0.001)

    def _family(self) -> Iterator[Lifetime]:
        """The descendants, and then this one."""
        for child in list(self._children):
            yield from child._family()
        yield self

    def _free_if_unused(self) -> None:
        with _lock:
            if not self.closed or self._users or self._children:
                return
        with self._freeing:
            while self.on_free:
                self.on_free.pop()()
            self.on_close = []
            self._siblings().pop(self, None)
            self._freed = True
        if self._parent:
            self._parent._free_if_unused()

    def _after_fork(self, parent_survives: bool) -> None:
        survives = parent_survives and self.survives_fork and not self.closed
        me = threading.get_ident()
        self._users = {call: thread for call, thread in self._users.items() if thread == me}
        for child in list(self._children):
            child._after_fork(survives)
        if not survives:
            self.inherited = True
            self._siblings().pop(self, None)


def _is_inside_a_call() -> bool:
    me = threading.get_ident()
    return any(me in list(life._users.values()) for root in list(_roots) for life in root._family())


def keeps_open(method: Callable[Concatenate[H, P], T]) -> Callable[Concatenate[H, P], T]:
    """Make a handle's method refuse a closed handle, and keep its memory until it returns."""

    @functools.wraps(method)
    def wrapper(self: H, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._life.run(functools.partial(method, self, *args, **kwargs))

    return wrapper


class Handle:
    """An object that owns native memory: `close()` it, or use it in a `with` block."""

    _life: Lifetime

    def __repr__(self) -> str:
        life = self.__dict__.get("_life")
        if life is None or life.closed or life.inherited:
            return f"<{type(self).__name__}, closed>"
        return f"<{type(self).__name__} {self._describe()}>"

    def _describe(self) -> str:
        """For `repr`, while it is open. It must not wait for anything."""
        raise NotImplementedError

    @property
    def closed(self) -> bool:
        """Whether it, or what it was built on, has been closed."""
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
            f"A {type(self).__name__} cannot be copied or pickled. Pass the model's path or name, and load it there."
        )


@atexit.register
def _close_all() -> None:
    # Daemon threads may still be inside llama.cpp when its static objects are destroyed.
    for root in reversed(list(_roots)):
        root.close(patience=math.inf)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for root in list(_roots):
        root._after_fork(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
