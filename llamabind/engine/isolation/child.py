"""The child's main program: it runs an `Engine`, and talks to the parent over stdin and stdout."""

import contextlib
import faulthandler
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from llamabind.engine.dispatcher import Dispatcher, Method
from llamabind.engine.engine import Engine
from llamabind.engine.isolation import progress as relay
from llamabind.engine.isolation import wire
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk
from llamabind.engine.requests.request import Request
from llamabind.errors import InvalidInputError
from llamabind.runtime.threads import start_thread

_INTERVAL = 0.2  # seconds between messages to a caller who is not streaming
Send = Callable[..., None]


class RelayedReply(Reply):
    """Passes a reply's output to the parent."""

    def __init__(self, send: Send, request: Request) -> None:
        super().__init__(request.options.seed, request.options.timeout)
        self._send, self._sent, self._due = send, 0, 0.0
        self.watch(self._send_end)

    def stream(self) -> None:
        super().stream()
        self._flush()

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        if self.streaming or time.monotonic() >= self._due:
            self._flush()

    def set_progress(self, share: float) -> bool:
        with self.lock:  # so that no message follows the "end" message
            if rises := super().set_progress(share):
                self._send("progress", share)
            return rises

    def _flush(self) -> None:
        with self.lock:
            chunks, self._sent = self.chunks[self._sent :], len(self.chunks)
            if chunks:
                self._due = time.monotonic() + _INTERVAL
                self._send("chunks", chunks, self.usage)

    def _send_end(self) -> None:
        self._flush()
        timestamps = self.began_at, self.first_token_at
        self._send("end", self.error, self.ending, self.usage, timestamps)


class _LogRelay(logging.Handler):
    """Passes log records to the parent."""

    send: Send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(0, "log", record.levelno, self.format(record), record.name)


def _exit_with(parent: int) -> None:
    # The pipe alone is not enough: a fork of the parent keeps it open.
    while sys.platform == "win32" or os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _close_and_exit(engine: Engine, *signal_and_frame: object) -> None:
    """Closing writes `cache_dir`. A new thread does it, since the interrupted one may hold a lock."""

    def close() -> None:
        engine.close()
        os._exit(0)

    start_thread("close", close)


def _answer_call(send: Send, dispatcher: Dispatcher, method: Method, arguments: tuple[Any]) -> None:
    try:
        send("result", dispatcher.call(method, *arguments))
    except Exception as error:
        send("error", error)


def _serve(incoming: IO[bytes], send: Send, dispatcher: Dispatcher) -> None:
    replies: dict[int, RelayedReply] = {}
    while message := wire.read(incoming):
        if dispatcher.life.failure:  # the parent resends this message to a new child
            dispatcher.life.close()
            return
        number, verb, *rest = message
        answer = functools.partial(send, number)
        if verb == "start":
            answer("taken")
            reply = replies[number] = RelayedReply(answer, rest[0])
            reply.watch(functools.partial(replies.pop, number, None))
            with contextlib.suppress(InvalidInputError):  # the reply already holds this error
                dispatcher.submit(rest[0], reply)
        elif verb == "call":
            answer("taken")
            start_thread("call", functools.partial(_answer_call, answer, dispatcher, *rest))
        elif running := replies.get(number):
            if verb == "cancel":
                running.cancel()
            else:
                running.stream()


def main() -> None:
    # Use the descriptors directly, since sitecustomize may have replaced sys.stdin and sys.stdout.
    incoming, output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code may print
    faulthandler.enable(2, all_threads=False)
    output.write(wire.GREETING)
    lock = threading.RLock()

    def send(*message: Any) -> None:
        data = wire.frame(*message)
        with lock:
            try:
                output.write(data)
                output.flush()
            except OSError:
                os._exit(0)

    parent, level, source, options = wire.read(incoming) or os._exit(0)
    [changes] = wire.read(incoming) or os._exit(0)
    if changes:
        adapters = {**(options.get("adapters") or {}), **changes}
        options["adapters"] = {name: path for name, path in adapters.items() if path}
    start_thread("watch", functools.partial(_exit_with, parent))
    handler, logger = _LogRelay(), logging.getLogger("llamabind")
    handler.send = send
    logger.addHandler(handler)
    logger.setLevel(min(level, logging.WARNING))
    if options["progress"] == relay.RELAYED:
        options["progress"] = relay.reporter(incoming, send)
    try:
        engine = Engine(source, **options)
    except Exception as error:
        send(0, "error", error)
        return
    if options.get("cache_dir") is not None:
        signal.signal(signal.SIGTERM, functools.partial(_close_and_exit, engine))
    dispatcher = engine._dispatcher  # noqa: SLF001
    send(0, "result", dispatcher.facts)
    _serve(incoming, send, dispatcher)
    os._exit(0)
