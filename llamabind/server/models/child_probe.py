"""Health checks for an `IsolatedEngine`, which stays open even when its child process has died."""

import threading
import time

import llamabind as lb

_SILENCE = 10  # seconds without an answer, after which a child is unhealthy
_CHILD_FAILURES = (lb.WorkerCrashedError, lb.ModelLoadError, lb.BackendError)


class ChildProbe:
    """Tracks whether an isolated engine's child process is healthy."""

    def __init__(self, engine: lb.IsolatedEngine) -> None:
        self._engine = engine
        self._failed = False
        self._asked_at: float | None = None

    @property
    def pending(self) -> bool:
        return self._asked_at is not None

    @property
    def healthy(self) -> bool:
        asked_at = self._asked_at
        return not self._failed and (asked_at is None or time.monotonic() - asked_at < _SILENCE)

    def note(self, error: BaseException | None) -> None:
        """Update the child's health from the way that a request ended."""
        if error is None:
            self._failed = False
        elif isinstance(error, _CHILD_FAILURES):
            self._failed = True

    def ask(self) -> None:
        """Ping the child in the background. This restarts a dead child, which takes as long as a load."""
        if self.pending:
            return
        self._asked_at = time.monotonic()
        try:
            threading.Thread(target=self._ask, name="llamabind-probe", daemon=True).start()
        except BaseException:
            self._asked_at = None
            raise

    def _ask(self) -> None:
        try:
            self._engine.stats()
            self._failed = False
        except Exception:
            self._failed = True
        finally:
            self._asked_at = None
