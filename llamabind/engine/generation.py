"""`Generation`: the caller's side of a request."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from typing_extensions import Self

from llamabind.engine.reply import Reply
from llamabind.engine.results import Chunk, Result
from llamabind.errors import CancelledError, DeadlineError
from llamabind.runtime.lifetime import Handle


class Generation:
    """A request that has started. Iterate it for chunks, or `await` it or call `result()`.

    `cancel()`, leaving its `with` block, Ctrl-C, cancelling the task that waits for it and
    dropping it all stop it.
    """

    def __init__(
        self,
        engine: Handle,
        reply: Reply,
        conclude: Callable[[Result, bool], Result] = lambda result, _: result,
    ) -> None:
        self._engine, self._reply, self._conclude = engine, reply, conclude
        self._seen = 0
        self._result: Result | None = None

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        self._reply.expire(time.monotonic())
        return self._reply.done

    def cancel(self) -> None:
        """Stop it, unless it has ended."""
        if not self._engine._life.inherited:
            self._reply.cancel()

    def result(self) -> Result:
        """Wait for the end. Raises what stopped it, if anything did."""
        self._wait(None)
        return self._outcome()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._wait(self._seen)
        return self._next(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._wait_async(self._seen)
        return self._next(StopAsyncIteration)

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._wait_async(None).__await__()
        return self._outcome()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if "_reply" in self.__dict__:
            self.cancel()

    def _next(self, end: type[Exception]) -> Chunk:
        if self._seen < len(self._reply.chunks):
            self._seen += 1
            return self._reply.chunks[self._seen - 1]
        self._outcome()
        raise end

    def _outcome(self) -> Result:
        reply = self._reply
        if self._result is None:
            self._result = self._conclude(reply.result(), reply.loose)
        if isinstance(reply.error, CancelledError | DeadlineError):
            reply.error.partial = self._result
        if reply.error:
            raise reply.error
        return self._result

    def _ready(self, seen: int | None) -> bool:
        reply = self._reply
        if self._engine._life.inherited:
            self._engine._life.check()
        if seen is not None and not reply.streaming:
            reply.stream()
        return self.done or (seen is not None and seen < len(reply.chunks))

    def _patience(self) -> float:
        """How long to sleep. Windows cannot interrupt a wait, so it is never long."""
        return min(0.5, max(0.0, self._reply.deadline - time.monotonic()))

    def _wait(self, seen: int | None) -> None:
        try:
            if not self._ready(seen):
                woken = threading.Event()
                self._reply.watch(woken.set, seen)
                while not woken.wait(self._patience()):
                    self._reply.expire(time.monotonic())
        except BaseException:
            self.cancel()
            raise

    async def _wait_async(self, seen: int | None) -> None:
        import asyncio

        if self._ready(seen):
            return
        loop, woken, reply = asyncio.get_running_loop(), asyncio.Event(), self._reply

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        reply.watch(wake, seen)
        left = reply.deadline - time.monotonic()
        timer = loop.call_later(left, reply.expire, reply.deadline) if left < float("inf") else None
        try:
            await woken.wait()
        except BaseException:
            self.cancel()
            raise
        finally:
            if timer:
                timer.cancel()
