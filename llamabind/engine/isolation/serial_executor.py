"""A thread that runs functions in order while a `Lifetime` is open."""

import contextlib
import queue
from collections.abc import Callable

from llamabind.errors import ClosedError
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import start_thread


class SerialExecutor:
    """A queue of functions, and its thread."""

    def __init__(self, life: Lifetime, name: str) -> None:
        self._life = life
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        life.on_close.append(lambda: self._jobs.put(None))
        start_thread(name, self._run)

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _run(self) -> None:
        with contextlib.suppress(ClosedError):
            self._life.run(self._loop)

    def _loop(self) -> None:
        while (job := self._jobs.get()) and not self._life.closed:
            job()
            del job  # or it would live until the next one came
