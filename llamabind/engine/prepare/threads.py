"""Threads that prepare requests in the order of a `FairQueue`, but let others pass a slow one."""

import contextlib
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.fair_queue import FairQueue, Ticket
from llamabind.errors import BackendError, ClosedError
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import start_thread

PATIENCE = 0.05  # seconds after which the next request may pass a slow one
KEPT_THREADS = 2
MAX_THREADS = 4


@dataclass(eq=False)
class _Preparation:
    """`work` is dropped as soon as its request ends, and with it the request's memory."""

    work: Callable[[], None] | None
    origin: int
    ticket: Ticket

    def drop(self) -> None:
        self.work = None


class PreparingThreads:
    """A queue of preparations, which starts more threads when slow ones occupy them all."""

    def __init__(self, life: Lifetime, name: str) -> None:
        self._life, self._name = life, name
        # Callers touch only this queue, which Ctrl-C cannot leave half changed. None ends the threads.
        self._arrivals: queue.SimpleQueue[_Preparation | None] = queue.SimpleQueue()
        self._turn = threading.Lock()  # held by the one thread that waits for the next job
        self._jobs: FairQueue[_Preparation] = FairQueue()  # guarded by `_turn`
        self._latest = threading.Event(), 0.0  # the previous job's end, and when to pass it
        self._lock = threading.Lock()
        # The jobs that wait behind each origin that is being prepared.
        self._backlogs: dict[int, deque[_Preparation]] = {}
        self._threads = KEPT_THREADS
        life.on_close.append(lambda: self._arrivals.put(None))
        for _ in range(KEPT_THREADS):
            start_thread(name, self._run)

    def put(self, work: Callable[[], None], reply: Reply, origin: int, ticket: Ticket) -> None:
        """Jobs of one `origin` run one after another, so that together they take one thread."""
        job = _Preparation(work, origin, ticket)
        reply.watch(job.drop)
        self._arrivals.put(job)

    def _run(self) -> None:
        with contextlib.suppress(ClosedError):
            while self._run_next():
                with self._lock:
                    if self._threads - len(self._backlogs) > KEPT_THREADS:
                        self._threads -= 1
                        return

    def _run_next(self) -> bool:
        with self._turn:
            job = self._take()
            if job is None:
                self._arrivals.put(None)  # for the next thread
                return False
            finished = threading.Event()
            self._latest = finished, time.monotonic() + PATIENCE
        while job:
            if job.work:
                self._life.run(job.work)
            job.drop()
            job = self._next_in_backlog(job.origin)
        finished.set()
        return True

    def _take(self) -> _Preparation | None:
        while True:
            finished, deadline = self._latest
            finished.wait(max(0.0, deadline - time.monotonic()))
            while not (self._jobs.items and self._arrivals.empty()):
                if (arrival := self._arrivals.get()) is None:
                    return None
                self._jobs.add(arrival)
            self._jobs.take(job := self._jobs.first(Counter()))
            if job.work and self._claim(job):
                return job

    def _claim(self, job: _Preparation) -> bool:
        with self._lock:
            if job.origin in self._backlogs:
                self._backlogs[job.origin].append(job)
                return False
            self._backlogs[job.origin] = deque()
            if len(self._backlogs) == self._threads < MAX_THREADS:
                with contextlib.suppress(BackendError):  # the next jobs then wait longer
                    start_thread(self._name, self._run)
                    self._threads += 1
            return True

    def _next_in_backlog(self, origin: int) -> _Preparation | None:
        with self._lock:
            if self._backlogs[origin]:
                return self._backlogs[origin].popleft()
            del self._backlogs[origin]
            return None
