"""Implements `progress=`. True shows a bar, None shows one only on a terminal, and a function
receives reports. The function is always called on the thread that is waiting for the work."""

import functools
import inspect
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from llamabind import checks
from llamabind.errors import WrongTypeError
from llamabind.keyword_hints import is_callable
from llamabind.runtime.threads import Future, let_greenlets_run, raisable, start_thread

P = ParamSpec("P")
T = TypeVar("T")
Stage: TypeAlias = Literal["download", "convert", "load"]
_STEPS = 1000  # of a conversion, whose passes have no unit in common


@dataclass(frozen=True)
class Progress:
    """The progress of one stage of opening a model. `done` is at most `total`, which is positive.

    Both count bytes for "download" and "load", and thousandths for "convert".
    """

    stage: Stage
    done: int
    total: int


ProgressOption: TypeAlias = bool | Callable[[Progress], object] | None


class _Cancelled(BaseException):
    """Carries a progress callback's exception past the handlers that are meant for our own errors."""


def check(progress: ProgressOption) -> ProgressOption:
    is_async = any(map(inspect.iscoroutinefunction, (progress, type(progress).__call__)))
    is_function = is_callable(progress) and not is_async
    if not (is_function or isinstance(progress, bool | None)):
        raise checks.wrong_type("progress", progress, "True, False or a function that is not async")
    return progress


def report(progress: ProgressOption, stage: Stage, done: int, total: int) -> None:
    """Call it only within a `cancellable` function."""
    let_greenlets_run()
    if callable(progress):
        try:
            progress(Progress(stage, min(done, total), max(total, 1)))
        except Exception as error:
            raise _Cancelled(raisable(error)) from None


def cancellable(function: Callable[P, T]) -> Callable[P, T]:
    """Let an exception from a progress callback propagate out of `function` unchanged."""

    @functools.wraps(function)
    def run(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except _Cancelled as cancelled:
            error = cancelled.args[0]
        raise error

    return run


def conversion_pass(progress: ProgressOption, index: int, count: int) -> ProgressOption:
    """Scale the progress of one of `count` passes, so that they are reported as one conversion."""
    if not callable(progress):
        return progress

    def scale(own: Progress) -> None:
        done = int(_STEPS * (index + own.done / own.total) / count)
        progress(Progress(own.stage, done, _STEPS))

    return scale


def watch(work: Callable[[], T], tick: Callable[[], None], stop: Callable[[], None]) -> T:
    """Run `work` on another thread, and `tick` on this one ten times a second.

    If `tick` raises or the user presses Ctrl-C, it calls `stop` until the work has ended.
    """
    future, pending = Future[T](), [work]

    def run() -> None:
        try:
            future.set_result(pending.pop()())
        except BaseException as error:
            future.fail(error)

    try:
        tick()
        start_thread("progress", run)
        return future.result(tick)
    except BaseException:
        try:
            pending.pop()
        except IndexError:  # the work has started; wait, or the caller might free what it uses
            while not future.done:
                with suppress(KeyboardInterrupt):
                    stop()
                    time.sleep(0.01)
        raise


def shows_bar(progress: ProgressOption) -> bool:
    """`sys.stderr` is None under pythonw, and an application may have closed or replaced it."""
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return False
    return getattr(sys.stderr, "isatty", bool)() if progress is None else progress is True


def bar_class(progress: ProgressOption) -> Any:
    if callable(progress):
        raise WrongTypeError(
            "Here progress must be True, False or None. A function is only for loading a model. "
            "To report progress yourself, count the results or pass the inputs in parts."
        )
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no background thread

        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            options["disable"] = not shows_bar(progress)
            super().__init__(*args, **options)

    return Bar
