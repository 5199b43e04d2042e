"""`IsolatedEngine`, and the dispatcher that forwards its requests to the child process."""

import dataclasses
import functools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from llamabind import checks
from llamabind.backend.settings import KVType, RopeScaling
from llamabind.core.loading import LoadOptions
from llamabind.docstrings import also_takes
from llamabind.engine.dispatcher import Dispatcher, Facts, Intake, Method
from llamabind.engine.engine import Engine
from llamabind.engine.frontend import Frontend
from llamabind.engine.isolation import progress as relay
from llamabind.engine.isolation import wire
from llamabind.engine.isolation.supervisor import Supervisor
from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.keywords import ChatOptions
from llamabind.engine.requests.request import Request
from llamabind.engine.speculation.setup import Speculate
from llamabind.errors import BackendError, CancelledError, DeadlineError, Error, WorkerCrashedError
from llamabind.files import progress as reporting
from llamabind.files.source import Source
from llamabind.keyword_hints import explained
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import Future

_GRACE_SECONDS = 60  # how long a closing child may take to write its `cache_dir`


class EngineOptions(LoadOptions, total=False):
    """The keywords of `Engine`."""

    n_ctx: int | None
    max_parallel: int | None
    max_queue: int | None
    threads: int | None
    kv_type: KVType
    chat_template: str | None
    speculate: Speculate
    flash_attention: bool | None
    rope_scaling: RopeScaling | None
    n_batch: int | None
    n_ubatch: int | None
    cache_ram: int | None
    cache_dir: str | os.PathLike[str] | None
    cache_disk: int | None
    defaults: ChatOptions | Mapping[str, Any] | None
    max_image_tokens: int | None
    tracer: Any


@also_takes(Engine)
class IsolatedEngine(Frontend):
    """An `Engine` in a child process, which turns a crash in llama.cpp or a driver into an exception.

    After a crash, the running requests raise `WorkerCrashedError`, and the next request starts a new
    child process.

    Args:
        source: As for `Model`.
    """

    _dispatcher: "ChildDispatcher"

    @explained(EngineOptions)
    def __init__(self, source: Source, **options: Unpack[EngineOptions]) -> None:
        checks.path("source", source)
        if getattr(sys, "frozen", False):
            raise BackendError(
                "A frozen program has no Python interpreter to start, so it cannot use IsolatedEngine. "
                "Use an Engine."
            )
        intake = Intake(
            options.pop("max_queue", None),
            options.pop("defaults", None),
            options.pop("tracer", None),
        )
        progress = reporting.check(options.get("progress"))
        shows_bar = reporting.shows_bar(progress)
        sent = {**options, "progress": relay.RELAYED if callable(progress) else shows_bar}
        level = logging.getLogger("llamabind.native").getEffectiveLevel()
        setup = wire.frame(os.getpid(), level, source, sent)

        self._life = life = Lifetime("IsolatedEngine")
        grace = 0 if options.get("cache_dir") is None else _GRACE_SECONDS

        def start() -> ChildDispatcher:
            supervisor = Supervisor(life, setup, shows_bar, grace)
            relay.wait_until_ready(life, supervisor.child, progress)
            return ChildDispatcher(life, supervisor, intake)

        self._dispatcher = life.build(start)

    @property
    def pid(self) -> int:
        """The process id of the latest child."""
        self._life.check()
        return self._dispatcher.supervisor.child.pid


class _AdapterChange(Future[None]):
    """Records an adapter change as soon as the child has made it, even if Ctrl-C has ended the wait."""

    def __init__(self, record: Callable[[], None]) -> None:
        super().__init__()
        self._record = record

    def set_result(self, result: None) -> None:
        self._record()
        super().set_result(result)


class ChildDispatcher(Dispatcher):
    """Passes requests and calls to the dispatcher in the child."""

    def __init__(self, life: Lifetime, supervisor: Supervisor, intake: Intake) -> None:
        self.supervisor = supervisor
        facts = Facts(*self.supervisor.child.ready.result(life.check))
        super().__init__(life, facts, intake)

    def _dispatch(self, request: Request, reply: Reply) -> None:
        number = self.supervisor.start(reply, dataclasses.replace(request, parse=None))
        reply.on_stream = functools.partial(self.supervisor.tell, number, "stream")
        reply.flush = functools.partial(self._forward_stop, number, reply)

    def _forward_stop(self, number: int, reply: Reply) -> bool:
        """The child answers a cancel with the rest of its output, which ends the reply."""
        if not isinstance(reply.error, CancelledError | DeadlineError):
            return True
        self.supervisor.tell(number, "cancel")
        return False

    def set_adapter(self, name: str, path: Path | None) -> None:
        copy = self._copy(path) if path else None

        def record() -> None:
            old, self.supervisor.adapters[name] = self.supervisor.adapters.get(name), copy
            names = dict.fromkeys([*self.facts.adapters, name])
            self.facts = self.facts._replace(adapters=[n for n in names if copy or n != name])
            _discard(old)

        try:
            self._ask(_AdapterChange(record), "set_adapter", name, path)
        except Error:
            _discard(copy)
            raise

    def _copy(self, path: Path) -> Path:
        """A restarted child must load the same weights, even if the user's file has changed."""
        copy = None
        try:
            copy = Path(tempfile.mkdtemp(prefix="llamabind-adapter-"), path.name)
            self.life.on_free.append(functools.partial(_discard, copy))
            return shutil.copyfile(path, copy)
        except OSError as error:
            _discard(copy)
            raise BackendError(
                f"Could not keep a copy of the adapter {path} for restarts: {error}. "
                "Set TMPDIR to a folder that has room."
            ) from None

    def call(self, method: Method, *arguments: Any) -> Any:
        return self._ask(Future(), method, *arguments)

    def _ask(self, answer: Future[Any], method: Method, *arguments: Any) -> Any:
        try:
            return self.supervisor.call(answer, method, *arguments).result(self.life.check)
        except WorkerCrashedError:
            self.life.check()  # closing kills the child
            raise


def _discard(copy: Path | None) -> None:
    if copy:
        shutil.rmtree(copy.parent, ignore_errors=True)
