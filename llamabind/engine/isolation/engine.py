"""`IsolatedEngine`."""

import dataclasses
import functools
import logging
import os
import sys
from typing import Any

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.settings import KVType, RopeScaling
from llamabind.core.loading import LoadOptions
from llamabind.engine.frontend import Frontend, OpenReplies
from llamabind.engine.generation import Generation
from llamabind.engine.isolation import wire
from llamabind.engine.isolation.supervisor import Supervisor
from llamabind.engine.reply import Reply
from llamabind.engine.request.request import Request
from llamabind.engine.results import Stats
from llamabind.errors import BackendError, CancelledError, DeadlineError
from llamabind.files.source import Source
from llamabind.runtime.lifetime import Lifetime


class EngineOptions(LoadOptions, total=False):
    """The keywords of `Engine`."""

    n_ctx: int | None
    max_parallel: int | None
    max_queue: int | None
    threads: int | None
    kv_type: KVType
    chat_template: str | None
    speculate: Source | None
    flash_attention: bool | None
    rope_scaling: RopeScaling | None


class IsolatedEngine(Frontend):
    """An `Engine` in a child process, so that a crash in llama.cpp or a driver is an exception.

    Requests in flight raise `WorkerCrashedError`, and the next one starts a new child.
    """

    def __init__(self, source: Source, **options: Unpack[EngineOptions]) -> None:
        checks.path("source", source)
        if getattr(sys, "frozen", False):
            raise BackendError("A frozen program has no Python to start. Use an Engine.")
        max_queue = options.pop("max_queue", None)
        max_queue = None if max_queue is None else checks.integer("max_queue", max_queue)
        if options.get("progress") is None:
            options["progress"] = bool(sys.stderr and sys.stderr.isatty())
        level = logging.getLogger("llamabind.native").getEffectiveLevel()
        setup = wire.frame(os.getpid(), level, source, options)

        self._life = Lifetime("IsolatedEngine")

        def build() -> None:
            self._supervisor = Supervisor(self._life, setup, options["progress"] is True)
            hello = Generation(self, self._supervisor.child.hello).result().parsed
            self._n_vocab, self._n_ctx, self._adapters, parallel = hello
            self._open = OpenReplies(
                self._life, None if max_queue is None else parallel + max_queue
            )
            self._life.on_close.reverse()  # open requests are closed, not crashed

        self._life.build(build)

    @property
    def pid(self) -> int:
        """The process id of the latest child."""
        self._life.check()
        return self._supervisor.child.pid

    def stats(self) -> Stats:
        """The totals are those of the present child."""
        stats: Stats = self._call("stats")
        return stats

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Write the prefix cache to a file, atomically. Requests pause meanwhile."""
        self._life.check()
        self._call("save_cache", checks.path("path", path))

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Add a saved cache to the present child's."""
        self._life.check()
        self._call("load_cache", checks.path("path", path))

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        return list(self._call("_tokenize", text, add_special, parse_special))

    def _call(self, verb: str, *arguments: Any) -> Any:
        reply = Reply()
        self._open.add(reply, limited=False)
        self._supervisor.start(reply, verb, *arguments)
        return Generation(self, reply).result().parsed

    def _submit(self, request: Request, reply: Reply) -> None:
        number = self._supervisor.start(reply, "start", dataclasses.replace(request, parse=None))
        reply.on_stream = functools.partial(self._supervisor.tell, number, "stream")
        reply.hand_over = functools.partial(_pass_on_stop, self._supervisor, number, reply)


def _pass_on_stop(supervisor: Supervisor, number: int, reply: Reply) -> bool:
    """The child answers a cancel with the rest of its output, which ends the reply."""
    if not isinstance(reply.error, CancelledError | DeadlineError):
        return True
    supervisor.tell(number, "cancel")
    return False
