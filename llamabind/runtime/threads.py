"""Starting the library's own threads."""

import threading
from collections.abc import Callable

from llamabind.errors import BackendError


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"llamabind-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BackendError(
            f"Could not start a thread: {error}. Free some memory, or raise the limit on threads."
        ) from None
    return thread
