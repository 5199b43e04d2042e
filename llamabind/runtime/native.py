"""Helpers for calls into the C++ shim: start-up, logs, failure reasons and Ctrl-C."""

import _thread
import contextlib
import functools
import logging
import queue
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from llamabind.capi._cooperative import has_greenlets
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError, InvalidInputError, ModelLoadError, NativeError
from llamabind.runtime.upstream_text import LOG_LEVELS, NO_BACKEND, OUT_OF_MEMORY, too_new

T = TypeVar("T")

# If a program does not configure logging, Python prints our own warnings but not llama.cpp's.
_logger = logging.getLogger("llamabind.native")
_logger.addHandler(logging.NullHandler())


@functools.cache
def _start() -> Any:
    lib.llama_backend_init()
    return lib.lb_log_length()


def sync_logs(highest: int = logging.ERROR) -> None:
    """Pass llama.cpp's queued log lines to `logging`, at no higher a level than `highest`."""
    _set_level(_logger.getEffectiveLevel())
    if _start()[0]:
        for line in fields(lib.lb_log_drain()):
            _logger.log(
                min(LOG_LEVELS[line[0]], highest), "%s", line[1:].decode(errors="replace").rstrip()
            )


@functools.lru_cache(maxsize=1)
def _set_level(level: int) -> None:
    lib.lb_log_level(min((ours for ours in LOG_LEVELS if LOG_LEVELS[ours] >= level), default=5))


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def fields(packed: Any) -> list[bytes]:
    """Unpack an `lb_fields`."""
    data, offset, result = ffi.unpack(packed.data, packed.size), 0, []
    while offset < len(data):
        start = offset + 4
        offset = start + struct.unpack_from("I", data, offset)[0]
        result.append(data[start:offset])
    return result


def reason() -> str:
    """Why this thread's last shim call failed."""
    lines = text(lib.lb_error()).splitlines()
    sync_logs()
    return "; ".join(dict.fromkeys(filter(None, map(str.strip, lines)))) or "no reason was given"


def is_out_of_memory(why: str) -> bool:
    return bool(OUT_OF_MEMORY.search(why))


def refuse_machine_fault(doing: str, why: str) -> None:
    """Raise `BackendError` if this thread's last shim call failed because of a GPU or lack of memory."""
    if lib.lb_error_status() == lib.LB_DEVICE or NO_BACKEND.search(why):
        raise BackendError(
            f"Could not {doing}: the GPU failed: {why}. "
            "Check whether another process is using it or has filled its memory, or pass device='cpu'."
        )
    if is_out_of_memory(why):
        raise BackendError(
            f"Could not {doing}: out of memory: {why}. Free some memory, or lower n_ctx or gpu_layers."
        )


def load_error(what: object) -> ModelLoadError:
    """The error for a file that failed to load. If the machine was at fault, raise `BackendError`."""
    why = reason()
    refuse_machine_fault(f"load {what}", why)
    if "cannot use these values" in why:
        why += ". The file may be damaged: download or convert it again."
    return ModelLoadError(f"Could not load {what}: {too_new(why) or why}")


def check(status: int, doing: str) -> None:
    if status != lib.LB_OK:
        kind = InvalidInputError if status == lib.LB_INVALID else NativeError
        raise kind(f"Could not {doing}: {reason()}")


def interruptible(work: Callable[[], T], stop: Callable[[], None]) -> T:
    """Run long native work so that Ctrl-C calls `stop`, which the work must obey.

    Python runs signal handlers only on the main thread, and not during a native call. Under
    gevent, a timeout can interrupt any greenlet.
    """
    if threading.current_thread() is not threading.main_thread() and not has_greenlets():
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    pending = [work]
    working = threading.Lock()
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        try:
            with working:
                results.append(pending.pop()())
        except BaseException as error:
            errors.append(error)
        finished.put(None)

    try:
        try:
            _thread.start_new_thread(run, ())  # Ctrl-C can make `Thread.start` hang
        except RuntimeError:  # no new threads: the interpreter is exiting
            run()
        while True:
            with contextlib.suppress(queue.Empty):
                finished.get(timeout=0.5)  # Windows cannot interrupt an endless wait
                break
    except BaseException:
        while True:  # the caller may free what the work uses, so a second Ctrl-C must wait too
            try:
                stop()
                with working:
                    pending.clear()
                break
            except BaseException:
                continue
        raise
    if errors:
        raise errors.pop()
    return results[0]
