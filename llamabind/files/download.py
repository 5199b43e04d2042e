"""Downloads one file from the hub, and reports progress to a bar or a callback."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamabind.errors import CancelledError
from llamabind.files.progress import ProgressOption, bar_class, report, watch


def download(fetch: Callable[[Any], str], progress: ProgressOption, before: int) -> Path:
    """`fetch` takes a tqdm class. `before` is the bytes of the model that were already downloaded."""
    if not callable(progress):
        return Path(fetch(bar_class(progress)))
    bars: list[Any] = []  # Xet has one for the network, and one for the disk
    is_reported = is_stopped = False

    class Counter(bar_class(False)):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            bars.append(self)
            while not (is_reported or is_stopped):  # the first report may cancel it
                time.sleep(0.005)
            self._check()

        def update(self, n: int = 1) -> None:
            self.n += n
            if len(bars) == 1:  # Xet would print the exception and go on
                self._check()

        def _check(self) -> None:
            if is_stopped:
                raise CancelledError("The download was cancelled.")

    def tick() -> None:
        nonlocal is_reported
        if bars:
            done = max(bar.n for bar in bars)
            report(progress, "download", before + done, before + (bars[0].total or done))
            is_reported = True

    def stop() -> None:
        nonlocal is_stopped
        is_stopped = True
        if (
            len(bars) > 1
        ):  # Xet can be stopped only by the call that huggingface_hub makes on Ctrl-C
            with suppress(ImportError):  # with an older library, the file is completed first
                from huggingface_hub.utils._xet import abort_xet_session

                abort_xet_session()  # type: ignore[no-untyped-call]

    path = Path(watch(lambda: fetch(Counter), tick, stop))
    if bars:
        size = before + path.stat().st_size
        report(progress, "download", size, size)
    return path
