"""The child's main program: an `Engine` behind its standard input and output."""

import faulthandler
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from llamabind.engine.engine import Engine
from llamabind.engine.isolation import wire
from llamabind.engine.reply import Reply
from llamabind.engine.request.request import Request
from llamabind.engine.results import Chunk

CALLS = ("stats", "save_cache", "load_cache", "_tokenize")
_INTERVAL = 0.2  # seconds between messages to a caller who is not streaming
Send = Callable[..., None]


class Relay(Reply):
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

    def _flush(self) -> None:
        with self.lock:
            chunks, self._sent = self.chunks[self._sent :], len(self.chunks)
            if chunks:
                self._due = time.monotonic() + _INTERVAL
                self._send("chunks", chunks, self.usage)

    def _send_end(self) -> None:
        self._flush()
        self._send("end", self.error, self.ending, self.usage, self.loose)


class _LogRelay(logging.Handler):
    send: Send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(0, "log", record.levelno, self.format(record))


def _exit_with(parent: int) -> None:
    # The pipe alone is not enough: a fork of the parent keeps it open.
    while sys.platform == "win32" or os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _call(send: Send, function: Callable[..., Any], arguments: list[Any]) -> None:
    try:
        send("end", None, {"finish_reason": "stop", "parsed": function(*arguments)}, None, False)
    except Exception as error:
        send("end", error, {}, None, False)


def main() -> None:
    # Descriptors of our own, since a site's customization may have replaced the streams.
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
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    handler, logger = _LogRelay(), logging.getLogger("llamabind")
    handler.send = send
    logger.addHandler(handler)
    logger.setLevel(min(level, logging.WARNING))
    try:
        engine = Engine(source, **options)
    except Exception as error:
        return send(0, "failed", error)
    send(0, "ready", engine._n_vocab, engine._n_ctx, engine._adapters, engine._parallel)

    replies: dict[int, Relay] = {}
    while message := wire.read(incoming):
        number, verb, *rest = message
        answer = functools.partial(send, number)
        if verb == "start" or verb in CALLS:
            answer("taken")
        if verb == "start":
            reply = replies[number] = Relay(answer, rest[0])
            reply.watch(functools.partial(replies.pop, number, None))
            engine._open.add(reply)
            engine._submit(rest[0], reply)
        elif verb in CALLS:
            threading.Thread(
                target=_call, args=[answer, getattr(engine, verb), rest], daemon=True
            ).start()
        elif running := replies.get(number):
            running.cancel() if verb == "cancel" else running.stream()
    os._exit(0)
