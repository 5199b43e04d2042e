"""Long native calls under gevent's monkey patching, where every thread is really a greenlet.

Only the native call runs in gevent's pool of real threads. All Python code stays in its greenlet, so
the shim's thread-local results are copied back, and callbacks are sent back to run in the greenlet.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from llamabind.capi._loader import ffi

_LONG = """
    lb_embed lb_fit lb_mtp_draft lb_mtp_follow lb_measure lb_media_step lb_pieces lb_quantize
    lb_queue lb_render lb_sampler_add_grammar lb_step lb_tokenize
    llama_state_seq_get_data_ext llama_state_seq_set_data_ext
"""
# These long calls return an object, which must be freed here if their caller was interrupted.
_FREED_BY = {
    "lb_adapter_load": "llama_adapter_lora_free",
    "lb_context_new": "lb_context_free",
    "lb_gguf_open": "gguf_free",
    "lb_media_chunks": "mtmd_input_chunks_free",
    "lb_media_encode": "mtmd_batch_free",
    "lb_model_load": "llama_model_free",
    "lb_projector_new": "mtmd_free",
    "lb_templates_new": "lb_templates_free",
}
_LONG_CALLS = frozenset([*_LONG.split(), *_FREED_BY])
_local = threading.local()


def has_greenlets() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def wrap(name: str, value: Any, raw: Any) -> Any:
    """What the package uses in place of `raw`'s function or constant of this name."""
    if name in ("lb_error", "lb_error_status"):
        return lambda: getattr(_local, "error", {}).get(name, value())
    is_shim_call = name.startswith("lb_") and not name.endswith("_free") and "_log_" not in name
    return _Call(raw, value, name) if is_shim_call or name in _LONG_CALLS else value


class _Call:
    """A native function. Calling it clears the error that an earlier call copied from a pool thread."""

    def __init__(self, raw: Any, function: Any, name: str) -> None:
        self._raw, self._function = raw, function
        self._is_long, self._free = name in _LONG_CALLS, _FREED_BY.get(name)

    def __int__(self) -> int:  # for ffi.cast
        return int(ffi.cast("uintptr_t", self._function))

    def __call__(self, *arguments: Any) -> Any:
        _local.error = {}
        if not (self._is_long and has_greenlets()):
            return self._function(*arguments)
        outcome, interruption = _in_pool(functools.partial(self._run, arguments))
        result, _local.error, _local.buffers = outcome
        if interruption and self._free and result:
            getattr(self._raw, self._free)(result)
        return _unwrap(result, interruption)

    def _run(self, arguments: tuple[Any, ...]) -> tuple[Any, dict[str, Any], list[Any]]:
        result, buffers = self._function(*arguments), []
        for out in arguments:
            if isinstance(out, ffi.CData) and ffi.typeof(out).cname == "lb_fields *" and out.size:
                buffers.append(ffi.new("char[]", ffi.unpack(out.data, out.size)))
                out.data = buffers[-1]
        reason = ffi.new("char[]", ffi.string(self._raw.lb_error()))
        return result, {"lb_error": reason, "lb_error_status": self._raw.lb_error_status()}, buffers


def on_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a callback, so that it runs in the greenlet that is waiting for the native call."""

    def call(*arguments: Any) -> Any:
        if (post := getattr(_local, "post", None)) is None:
            return function(*arguments)
        outcome = sys.modules["gevent.monkey"].get_original("queue", "SimpleQueue")()
        post(lambda: outcome.put(_attempt(functools.partial(function, *arguments))))
        return _unwrap(*outcome.get())

    return call


def _in_pool(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """The result of `work`, and any Timeout or kill that arrived meanwhile."""
    gevent = sys.modules["gevent"]
    hub = gevent.get_hub()
    if gevent.getcurrent() is hub:  # the hub must not block on itself
        return work(), None
    inbox = importlib.import_module("gevent.queue").Queue()

    def run() -> tuple[Any, BaseException | None]:
        _local.post = functools.partial(hub.loop.run_callback_threadsafe, inbox.put)
        outcome = _attempt(work)
        _local.post = None
        return outcome

    task, interruption = hub.threadpool.spawn(run), None
    task.rawlink(lambda _: inbox.put(lambda: None))
    while not task.ready():  # a Timeout or a kill must wait, or the caller could free memory in use
        interruption = _attempt(lambda: inbox.get()())[1] or interruption
    result, error = task.get()
    return _unwrap(result, error and (interruption or error)), interruption


def _attempt(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except BaseException as error:
        return None, error


def _unwrap(result: Any, error: BaseException | None) -> Any:
    if error:
        raise error
    return result
