"""Relays loading progress from the child to the user's callback in the parent.

The child waits for an answer to each report, so that a cancelled load removes its scratch files
before the child exits.
"""

import threading
import time
from collections.abc import Callable
from typing import IO

from llamabind.engine.isolation import wire
from llamabind.engine.isolation.process import Child
from llamabind.errors import CancelledError
from llamabind.files.progress import Progress, ProgressOption
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import raisable

RELAYED = "relayed"  # replaces the callback in the child's options


def reporter(incoming: IO[bytes], send: Callable[..., None]) -> Callable[[Progress], None]:
    def report(progress: Progress) -> None:
        # Other threads fetch files only after loading, when the pipe carries requests.
        if threading.current_thread() is threading.main_thread():
            send(0, "progress", progress.stage, progress.done, progress.total)
            if wire.read(incoming) != [0, "continue"]:
                raise CancelledError("Loading was cancelled.")

    return report


def wait_until_ready(life: Lifetime, child: Child, progress: ProgressOption) -> None:
    while not (child.ready.done or life.closed):
        if not child.reports:
            time.sleep(0.005)
            continue
        report = Progress(*child.reports.popleft())
        try:
            if callable(progress):
                progress(report)
        except Exception as error:
            child.write(wire.frame(0, "cancel"))
            wait_until_ready(life, child, None)
            if (other := raisable(error)) is not error:
                raise other from error
            raise
        child.write(wire.frame(0, "continue"))
