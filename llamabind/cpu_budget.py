"""Limits the CPU time that Python code spends on one request."""

import time


class CpuBudget:
    """Counts the calling thread's CPU time, except for the longest interval between two readings.

    Python runs its garbage collector on whichever thread allocates. With a large heap, one
    collection takes longer than a whole budget, and that must not fail a good request.
    """

    def __init__(self, seconds: float) -> None:
        self._left, self._longest, self._read_at = seconds, 0.0, time.thread_time()

    def left(self) -> float:
        now = time.thread_time()
        shorter, self._longest = sorted((now - self._read_at, self._longest))
        self._left, self._read_at = self._left - shorter, now
        return self._left
