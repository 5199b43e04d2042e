"""Whether an `IsolatedEngine` has a child that answers. The engine stays open when it has none."""

import threading
import time

import llamabind as lb

_SILENCE = 10  # seconds without an answer, after which a child counts as lost
_CHILD_FAILURES = (lb.WorkerCrashedError, lb.ModelLoadError, lb.BackendError)


class Probe:
    """The latest news of an isolated engine's child."""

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
        """Take the way a request ended as news of the child."""
        if error is None:
            self._failed = False
        elif isinstance(error, _CHILD_FAILURES):
            self._failed = True

    def ask(self) -> None:
        """Start asking the child, which also restarts a dead one. That can take as long as a load."""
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
