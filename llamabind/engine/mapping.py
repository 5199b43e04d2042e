"""Many requests at once, with their results in order. `Engine.map` and `llamabind batch` share this."""

import contextlib
import functools
import queue
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from llamabind.engine.replies.generation import Alarm, Generation
from llamabind.engine.replies.results import Result
from llamabind.errors import CancelledError, ClosedError, Error, OverloadedError

T = TypeVar("T")
_MAX_HELD = 1024  # items that are running, or done and waiting for an earlier one
_POLL = 0.25  # seconds, so that a timeout or Ctrl-C is noticed


class Window(Generic[T]):
    """Keeps up to `limit` generations running. `start` may give None for an item that needs none."""

    def __init__(
        self, items: Iterable[T], start: Callable[[T], Generation | None], limit: int
    ) -> None:
        self._items, self._start, self._limit = iter(items), start, limit
        self._held: deque[tuple[T, Generation | Error | None]] = deque()
        self._running: list[Generation] = []
        self._refused: list[T] = []  # by a full queue, to try again
        self._failure: Exception | None = None  # of the items' iterator

    def __iter__(self) -> Iterator[tuple[T, Result | Error | None]]:
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        with contextlib.closing(self):
            while self._fill(functools.partial(woken.put, None)):
                if self._is_first_done():
                    yield self._pop()
                else:
                    with contextlib.suppress(queue.Empty):
                        woken.get(timeout=_POLL)
                while not woken.empty():
                    woken.get()

    async def __aiter__(self) -> AsyncIterator[tuple[T, Result | Error | None]]:
        alarm = Alarm()
        with contextlib.closing(self):
            while self._fill(alarm.ring):
                if self._is_first_done():
                    yield self._pop()
                else:
                    await alarm.wait(_POLL)

    def close(self) -> None:
        for generation in self._running:
            generation.cancel()
        self._held.clear()
        self._items, self._refused = iter(()), []
        self._failure = CancelledError(
            "An earlier loop has used these results up, or left them. Call map again."
        )

    def _fill(self, wake: Callable[[], object]) -> bool:
        """Start what there is room for. Returns whether any result is still to come."""
        self._running = [generation for generation in self._running if not generation.done]
        while (
            len(self._running) < self._limit and len(self._held) < _MAX_HELD and not self._failure
        ):
            try:
                item = self._refused.pop() if self._refused else next(self._items)
            except StopIteration:
                break
            except Exception as error:  # it is raised after the results of the items before it
                self._failure = error
                break
            try:
                started = self._start(item)
            except OverloadedError:
                self._refused.append(item)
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
        return bool(self._held or self._refused)

    def _is_first_done(self) -> bool:
        first = self._held[0][1] if self._held else None
        return bool(self._held) and (not isinstance(first, Generation) or first.done)

    def _pop(self) -> tuple[T, Result | Error | None]:
        item, started = self._held.popleft()
        try:
            if isinstance(started, Error):
                raise started
            return item, started.result() if started else None
        except ClosedError:
            raise  # no fault of this item
        except Error as error:
            return item, error


class Results(Generic[T]):
    """What `map` returns. Use it in one `for` or `async for`."""

    def __init__(
        self, window: Window[Any], return_errors: bool, make_bar: Callable[[], Any]
    ) -> None:
        self._window, self._return_errors, self._make_bar = window, return_errors, make_bar

    def __iter__(self) -> Iterator[T]:
        with contextlib.closing(self._window), self._make_bar() as bar:
            for _, outcome in self._window:
                yield self._counted(outcome, bar)

    async def __aiter__(self) -> AsyncIterator[T]:
        with contextlib.closing(self._window), self._make_bar() as bar:
            async for _, outcome in self._window:
                yield self._counted(outcome, bar)

    def _counted(self, outcome: Any, bar: Any) -> Any:
        if isinstance(outcome, Error) and not self._return_errors:
            raise outcome
        bar.update()
        return outcome
