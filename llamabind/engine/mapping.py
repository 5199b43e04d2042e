"""Runs many requests at once and yields their results in order, for `map` and `llamabind batch`."""

import contextlib
import functools
import queue
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llamabind import checks
from llamabind.engine.replies.generation import Alarm, Generation
from llamabind.engine.replies.results import Result
from llamabind.errors import CancelledError, ClosedError, Error, ForkError, OverloadedError
from llamabind.runtime.threads import is_own_thread, refuse_deadlock, waiting_for

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_MAX_HELD = 1024  # items that are running, or done and waiting for an earlier one
_POLL = 0.25  # seconds, so that a timeout or Ctrl-C is noticed


class Window(Generic[T]):
    """Keeps up to `limit` generations running. `start` may give None for an item that needs none.

    Items are read on the caller's thread, because a source such as a database cursor requires that.
    """

    def __init__(
        self,
        items: Iterable[T] | AsyncIterable[T],
        start: Callable[[T], Generation | None],
        limit: int,
    ) -> None:
        self._items, self._start, self._limit = items, start, limit
        self._may_block = not (isinstance(items, list | tuple) or hasattr(items, "__array__"))
        self._held: deque[tuple[T, Generation | Error | None]] = deque()
        self._running: list[Generation] = []
        self._unstarted: list[T] = []  # refused by a full queue, or just read by `_read`
        self._failure: BaseException | None = None  # of the items' iterator
        self._reader: asyncio.Task[None] | None = None
        self._worker: int | None = None  # the thread that runs the first generation

    def __iter__(self) -> Iterator[tuple[T, Result | Error | None]]:
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        if not isinstance(self._items, Iterable):
            raise checks.wrong_type(
                "inputs", self._items, "an iterable, unless you use `async for`"
            )
        items = self._items = iter(self._items)
        with contextlib.closing(self):
            while self._fill(items, functools.partial(woken.put, None)):
                if self._is_first_done():
                    yield self._pop()
                else:
                    with waiting_for(self._worker), contextlib.suppress(queue.Empty):
                        woken.get(timeout=_POLL)
                while not woken.empty():
                    woken.get()

    async def __aiter__(self) -> AsyncIterator[tuple[T, Result | Error | None]]:
        import asyncio

        alarm, started = Alarm(), asyncio.Event()
        with contextlib.closing(self):
            if isinstance(self._items, AsyncIterable):
                self._reader = asyncio.create_task(self._read(self._items, alarm, started))
                self._reader.add_done_callback(lambda _: alarm.ring())
                self._items, self._may_block = (), False
            items = self._items = iter(self._items)
            while self._fill(items, alarm.ring) or (self._reader and not self._reader.done()):
                if not self._unstarted:
                    started.set()
                if not self._is_first_done():
                    with waiting_for(self._worker):
                        await alarm.wait(_POLL)
                    continue
                if isinstance(first := self._held[0][1], Generation):
                    with contextlib.suppress(Exception):  # `_pop` gets the same error
                        await first  # which validates the answer off the event loop
                yield self._pop()

    async def _read(self, items: AsyncIterable[T], alarm: Alarm, started: "asyncio.Event") -> None:
        try:
            async for item in items:
                self._unstarted.append(item)
                started.clear()
                alarm.ring()
                await started.wait()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # even a cancellation, or the results would just end early
            self._failure = self._failure or error

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        for generation in self._running:
            generation.cancel()
        self._held.clear()
        self._items, self._unstarted = iter(()), []
        self._failure = CancelledError(
            "An earlier loop has already consumed or abandoned these results. Call map again."
        )

    def _fill(self, items: Iterator[T], wake: Callable[[], object]) -> bool:
        """Start as many items as there is room for. Returns whether any result is still to come."""
        self._running = [generation for generation in self._running if not generation.done]
        while (
            len(self._running) < self._limit and len(self._held) < _MAX_HELD and not self._failure
        ):
            if self._may_block and self._is_first_done():
                break
            try:
                item = self._unstarted.pop() if self._unstarted else next(items)
            except StopIteration:
                break
            except Exception as error:  # it is raised after the results of the items before it
                self._failure = error
                break
            try:
                started = self._start(item)
            except OverloadedError:
                if not self._held and is_own_thread("engine"):
                    raise  # this is a sampler function, which blocks the steps that would make room
                self._unstarted.append(item)
                break
            except (ClosedError, ForkError) as error:  # this item did not cause it
                self._failure = error
                break
            except Error as error:
                self._held.append((item, error))
                break  # so that a loop that stops at an error takes no more items
            self._held.append((item, started))
            if started:
                self._running.append(started)
                started.add_done_callback(lambda _: wake())
        if self._failure and not self._held:
            raise self._failure
        return bool(self._held or self._unstarted)

    def _is_first_done(self) -> bool:
        first = self._held[0][1] if self._held else None
        if not isinstance(first, Generation) or first.done:
            return bool(self._held)
        # These raise, as `result()` does, where the wait would never end.
        life, reply = first._life, first._reply  # noqa: SLF001
        if life.inherited:
            life.check()
        self._worker = reply.worker
        refuse_deadlock(reply.worker)
        return False

    def _pop(self) -> tuple[T, Result | Error | None]:
        item, started = self._held.popleft()
        try:
            if isinstance(started, Error):
                raise started
            return item, started.result() if started else None
        except ClosedError:
            raise  # this item did not cause it
        except Error as error:
            return item, error


class Results(Generic[T]):
    """What `map` returns. Use it in one `for` or `async for`."""

    def __init__(
        self, window: Window[Any], return_errors: bool, make_bar: Callable[[], Any]
    ) -> None:
        self._window, self._return_errors, self._make_bar = window, return_errors, make_bar
        self._index = 0

    def __iter__(self) -> Iterator[T]:
        with contextlib.closing(self._window), self._make_bar() as bar:
            for _, outcome in self._window:
                yield self._counted(outcome, bar)

    async def __aiter__(self) -> AsyncIterator[T]:
        with contextlib.closing(self._window), self._make_bar() as bar:
            async for _, outcome in self._window:
                yield self._counted(outcome, bar)

    def _counted(self, outcome: Any, bar: Any) -> Any:
        if isinstance(outcome, Error):
            outcome.args = (f"The input at index {self._index} failed. {outcome}",)
            if not self._return_errors:
                raise outcome
        self._index += 1
        bar.update()
        return outcome
