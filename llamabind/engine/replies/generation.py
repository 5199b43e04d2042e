"""`Generation`: the caller's side of a request."""

import contextlib
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic

from typing_extensions import Self

from llamabind.engine.replies.reply import Reply, Status
from llamabind.engine.replies.results import Chunk, Result, T, Timings, Usage
from llamabind.engine.replies.views import PartialJson, Stream
from llamabind.errors import Error
from llamabind.keyword_hints import with_hints
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import in_callback, is_own_thread, refuse_deadlock, waiting_for


@with_hints
class Generation(Generic[T]):
    """A request that has started. Iterate it for chunks, or `await` it or call `result()`.

    It stops when you call `cancel()`, leave its `with` block, press Ctrl-C while waiting for it,
    cancel the task that awaits it, or drop the last reference to it.
    """

    def __init__(
        self,
        engine: object,
        life: Lifetime,
        reply: Reply,
        checked_result: Callable[[Result], Result] = lambda result: result,
        *,
        validates: bool = False,
    ) -> None:
        """`validates` says that `checked_result` may be too slow for an event loop."""
        self._engine = engine  # keeps the engine from being garbage collected, which closes it
        self._life, self._reply, self._conclude = life, reply, checked_result
        self._validates, self._seen = validates, 0
        self._result: Result | Error | None = None

    def __repr__(self) -> str:
        reply = self._reply
        state = reply.status.name.lower()
        if reply.done:
            state = type(reply.error).__name__ if reply.error else reply.ending["finish_reason"]
        return f"<Generation {state}, {self.usage.completion_tokens} tokens>"

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        self._reply.expire(time.monotonic())
        return self._reply.done

    @property
    def usage(self) -> Usage:
        """The token counts so far. It never waits or raises."""
        return self._reply.usage_so_far()

    @property
    def timings(self) -> Timings:
        """The times so far. It never waits or raises."""
        return self._reply.timings()

    @property
    def prompt_progress(self) -> float:
        """The fraction of the prompt that has been processed, including any cached prefix.

        It goes from 0.0 to 1.0 and never decreases. Reading it never waits or raises.
        """
        return self._reply.prompt_progress

    def add_done_callback(self, function: Callable[[Self], object]) -> None:
        """Call `function` with this generation once it is `done`, or now if it already is.

        It may run on the engine's own thread, so it must be quick. What it raises is logged.
        """

        def call() -> None:
            in_callback.append(me := threading.get_ident())
            try:
                function(self)
            except BaseException as error:
                if not (isinstance(error, Exception) or is_own_thread()):
                    raise  # such as Ctrl-C
                logging.getLogger("llamabind").exception("A generation's callback failed")
            finally:
                in_callback.remove(me)

        self._reply.watch(call)

    def cancel(self) -> None:
        """Stop it, unless it has ended."""
        if not self._life.inherited:
            self._reply.cancel()

    def result(self) -> Result[T]:
        """Wait for the end. Raises what stopped it, if anything did."""
        self._wait(None)
        return self._outcome()

    @property
    def text_stream(self) -> Stream[str]:
        """The answer's text in pieces. Iterate over it with `for` or `async for`."""
        return Stream(self, lambda text: [text] if text else [])

    def partials(self) -> Stream[Any]:
        """Iterate over the answer's JSON as it grows, parsed into plain values. It is also async."""
        return Stream(self, PartialJson().feed)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._wait(self._seen)
        return self._next(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        await self._wait_async(self._seen)
        if self._seen == len(self._reply.chunks):
            await self._check_async()
        return self._next(StopAsyncIteration)

    def __await__(self) -> Generator[Any, None, Result[T]]:
        yield from self._wait_async(None).__await__()
        yield from self._check_async().__await__()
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

    def _check(self) -> Result | Error:
        """The checked result, or why it was refused. Only the first call is slow."""
        if self._result is None:
            written = self._reply.result()
            try:
                self._result = self._conclude(written)
            except Error as error:
                error.partial, self._result = written, error
        return self._result

    async def _check_async(self) -> None:
        import asyncio

        if self._validates and self._result is None:
            await asyncio.to_thread(self._check)

    def _outcome(self) -> Result:
        result, error = self._check(), self._reply.error
        if isinstance(result, Error):
            raise result
        if isinstance(error, Error):
            error.partial = result
        if error:
            raise error
        return result

    def _ready(self, seen: int | None) -> bool:
        reply = self._reply
        if self._life.inherited:
            self._life.check()
        if seen is not None and not reply.streaming:
            reply.stream()
        reply.expire(time.monotonic())
        return reply.status is Status.ENDED or (seen is not None and seen < len(reply.chunks))

    def _watch(self, wake: Callable[[], object], seen: int | None) -> None:
        """Call `wake` when `_ready` may have changed."""
        reply = self._reply
        with reply.lock:
            if reply.done:
                seen = len(reply.chunks) if seen is None else seen
            else:
                refuse_deadlock(reply.worker)
            reply.watch(wake, seen)

    def _wait(self, seen: int | None) -> None:
        try:
            while not self._ready(seen):
                # Not an Event: a Ctrl-C can leave its lock held, and the worker would then hang.
                woken: queue.SimpleQueue[None] = queue.SimpleQueue()
                with waiting_for(self._reply.worker):
                    self._watch(functools.partial(woken.put, None), seen)
                    while not self._sleep(woken):
                        if self._ready(seen):
                            return
        except BaseException:
            self.cancel()
            raise

    def _sleep(self, woken: "queue.SimpleQueue[None]") -> bool:
        """Returns whether it was woken. The wait is short, because Ctrl-C can't end one on Windows."""
        try:
            woken.get(timeout=min(0.5, max(0.0, self._reply.deadline - time.monotonic())))
        except queue.Empty:
            return False
        return True

    async def _wait_async(self, seen: int | None) -> None:
        try:
            while not self._ready(seen):
                alarm = Alarm()
                with waiting_for(self._reply.worker):
                    self._watch(alarm.ring, seen)
                    await alarm.wait(self._reply.deadline - time.monotonic())
        except BaseException:
            self.cancel()
            raise


class Alarm:
    """Lets any thread wake a task of the running event loop."""

    def __init__(self) -> None:
        import asyncio

        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._rung.set) if seconds < math.inf else None
        try:
            await self._rung.wait()
            self._rung.clear()
        finally:
            if timer:
                timer.cancel()
