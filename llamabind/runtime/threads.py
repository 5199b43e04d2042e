"""Starting the library's own threads, and waiting for them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from llamabind.capi._cooperative import has_greenlets
from llamabind.errors import BackendError, BusyError

T = TypeVar("T")


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"llamabind-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BackendError(
            f"Could not start a thread: {error}. Free some memory, or raise the limit on threads."
        ) from None
    return thread


def is_own_thread(name: str = "") -> bool:
    return threading.current_thread().name.startswith(f"llamabind-{name}")


def let_greenlets_run() -> None:
    """Call this in a long Python loop. gevent polls its sockets and timers only during a real sleep."""
    if has_greenlets():
        time.sleep(1e-4)


def when_free(lock: threading.Lock) -> threading.Lock:
    """Return the lock once it is free. Blocking on a lock that gevent has not patched stops every greenlet."""
    while has_greenlets() and lock.locked():
        time.sleep(0.001)
    return lock


def raisable(error: BaseException) -> BaseException:
    """Wrap a `StopIteration`, which would silently end the caller's loop or hang an asyncio future."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapped = RuntimeError(f"A function raised {type(error).__name__}.")  # as a generator does
    wrapped.__cause__ = error
    return wrapped


class Future(Generic[T]):
    """A result that one thread sets and one waits for.

    The standard library's `Future` waits on a `Condition`, whose lock Ctrl-C can leave held.
    """

    def __init__(self) -> None:
        self._results: list[T] = []
        self.error: BaseException | None = None
        self._ready: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def done(self) -> bool:
        return bool(self._results) or self.error is not None

    def set_result(self, result: T) -> None:
        self._results.append(result)
        self._ready.put(None)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self._ready.put(None)

    def result(self, check: Callable[[], None]) -> T:
        """Wait for the result. `check` is called periodically, and raises if no result will come."""
        while not self.done:
            check()
            with contextlib.suppress(queue.Empty):
                self._ready.get(timeout=0.1)
        if self.error:
            raise self.error
        return self._results[0]


in_callback: list[int] = []  # the threads that are inside a generation's callback
# Each engine thread whose sampler function is waiting, with the engine thread that it waits for.
_waits: list[tuple[int, int | None]] = []


def refuse_deadlock(worker: int | None) -> None:
    """Raise if that worker is this thread, or is itself waiting for this thread."""
    needed, waits = {worker}, _waits.copy()
    for _ in waits:
        needed |= {awaited for waiting, awaited in waits if waiting in needed}
    if threading.get_ident() in needed:
        raise BusyError(
            "A sampler function runs on its engine's thread, so it cannot wait for that "
            "engine, or for one that is waiting for it. Use a Context, or an Engine with no such function."
        )


@contextlib.contextmanager
def waiting_for(worker: int | None) -> Iterator[None]:
    """Record a wait for that worker. Call `refuse_deadlock` inside, before blocking.

    Only an engine's thread can be part of a cycle. Others record nothing, so Ctrl-C leaves nothing behind.
    """
    if not is_own_thread("engine"):
        yield
        return
    _waits.append(wait := (threading.get_ident(), worker))
    try:
        yield
    finally:
        _waits.remove(wait)
