"""Threads for the work that must stay off the event loop.

Each kind and size of work has its own thread pool, so slow work never delays quick work.
The pools are small, because every thread that runs Python slows the loop and the engines.
"""

import asyncio
import bisect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llamabind.runtime.threads import raisable

T = TypeVar("T")
_SMALL = 16 << 10  # bytes
_SIZES = (_SMALL, 256 << 10, 4 << 20)  # the boundaries between size classes


def _guarded(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:
        raise raisable(error) from error


class Threads:
    """One small thread pool for each kind and size class of work."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, int], ThreadPoolExecutor] = {}
        self._lock = threading.Lock()

    async def run(self, kind: str, size: int, work: Callable[[], T], threads: int = 2) -> T:
        """Cancelling this drops work that has not begun. `size` is in bytes."""
        key = kind, bisect.bisect_left(_SIZES, size)
        with self._lock:
            if key not in self._pools:
                self._pools[key] = ThreadPoolExecutor(threads, "llamabind-server")
            future = self._pools[key].submit(_guarded, work)
        return await asyncio.wrap_future(future)

    async def convert(self, size: int, work: Callable[[], T]) -> T:
        """Run work whose time is proportional to `size`. A small amount runs on the event loop itself."""
        return work() if size <= _SMALL else await self.run("convert", size, work)

    def forget(self, kind: str) -> None:
        """Drop the pools of one kind. Their threads exit after finishing the queued work."""
        with self._lock:
            self._pools = {key: pool for key, pool in self._pools.items() if key[0] != kind}

    def close(self) -> None:
        with self._lock:
            pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
