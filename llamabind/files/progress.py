"""Progress bars that follow a `progress=` argument: True, False, or None for 'on a terminal'."""

import sys
from typing import Any

from llamabind import checks


def check(progress: bool | None) -> bool | None:
    return None if progress is None else checks.flag("progress", progress)


def bar_class(progress: bool | None) -> Any:
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no background thread

        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            options["disable"] = None if progress is None else not progress
            if sys.stderr is None:  # as under pythonw
                options["disable"] = True
            super().__init__(*args, **options)

    return Bar
