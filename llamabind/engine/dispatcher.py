"""Checks and submits the requests of an engine's public methods, locally or to a child process."""

import abc
import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from llamabind import checks
from llamabind.backend.adapters import check_choice
from llamabind.chat.prompt import messages as message_checks
from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.defaults import Defaults, Keywords
from llamabind.engine.requests.fair_queue import is_full
from llamabind.engine.requests.keywords import ChatOptions, GenerateOptions
from llamabind.engine.requests.options import Options
from llamabind.engine.requests.options import check as check_options
from llamabind.engine.requests.request import Kind, Request
from llamabind.errors import BusyError, ClosedError, InvalidInputError, OverloadedError
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import in_callback, refuse_deadlock, start_thread, waiting_for
from llamabind.schema import python_types

T = TypeVar("T")
Method = Literal[
    "tokenize",
    "detokenize",
    "describe_template",
    "files",
    "stats",
    "save_cache",
    "load_cache",
    "find_adapter",
    "set_adapter",
]


class Facts(NamedTuple):
    """What the calling thread needs to know about an engine to check a request."""

    name: str  # of the model's file
    n_vocab: int
    n_ctx: int
    adapters: list[str]
    parallel: int
    infill: list[int]  # the fill-in-the-middle tokens (prefix, suffix, middle), if it has them
    max_length: int  # the most tokens in one request, with its answer
    seed: int | None = None  # the model's default


class Intake:
    """The checked options that stay in the caller's process, whichever process has the model."""

    def __init__(self, max_queue: object, defaults: object, tracer: Any) -> None:
        self.max_queue = None if max_queue is None else checks.integer("max_queue", max_queue)
        self.defaults, self.tracer = Defaults(defaults), tracer
        if tracer is not None and not hasattr(tracer, "start_span"):
            raise checks.wrong_type("tracer", tracer, "an OpenTelemetry Tracer")


class Dispatcher(abc.ABC):
    """Checks requests and submits them. Any thread may call it."""

    reply_class = Reply
    thread: int | None = None  # the worker's, if that is in this process

    def __init__(self, life: Lifetime, facts: Facts, intake: Intake) -> None:
        self.life, self.facts = life, facts
        self.defaults, self.tracer = intake.defaults, intake.tracer
        if facts.seed is not None:
            self.defaults.keywords.setdefault("seed", facts.seed)
        self._check_keywords(self.defaults.keywords)
        capacity = None if intake.max_queue is None else facts.parallel + intake.max_queue
        self._open = OpenReplies(life, capacity)
        self._adapters_lock = threading.Lock()
        self._pending = WeakValueDictionary[int, Request]()

    def generate_request(
        self,
        prompt: str | Iterable[int],
        keywords: Mapping[str, Any],
        parse_special: bool | None = None,
        suffix: str | None = None,
    ) -> Request:
        request = self._request("generate", keywords, GenerateOptions)
        if suffix is not None:
            request.suffix = checks.utf8("suffix", suffix).decode()
            if not isinstance(prompt, str):
                raise checks.wrong_type("A prompt with a suffix", prompt, "a str")
            if not self.facts.infill:
                raise InvalidInputError(
                    "This model has no tokens for filling in the middle. Leave out suffix, or use a code model."
                )
        request.prompt = "" if suffix and prompt == "" else self.check_prompt(prompt)
        if parse_special is not None:
            request.parse_special = checks.flag("parse_special", parse_special)
        return request

    def chat_request(self, messages: object, keywords: Mapping[str, Any]) -> Request:
        request = self._request("chat", keywords, ChatOptions)
        request.prompt = message_checks.check(messages)
        return request

    def check_prompt(self, prompt: str | Iterable[int]) -> str | list[int]:
        checked: str | list[int]
        if isinstance(prompt, str):
            data = checks.utf8("The prompt", prompt)
            checked = prompt if type(prompt) is str else data.decode()
        else:
            checked = checks.tokens(prompt, self.facts.n_vocab)
        if not checked:
            raise InvalidInputError("The prompt is empty. Give some text or tokens.")
        return checked

    def _request(self, kind: Kind, own: Mapping[str, Any], allowed: Any) -> Request:
        """A request with checked options, but no prompt yet."""
        self.life.check()
        keywords, options = self.defaults.apply(own, allowed, self._check_keywords)
        return Request(kind, "", options, parse=python_types.parser(keywords.get("schema")))

    def _check_keywords(self, keywords: Keywords) -> Options:
        return check_options(keywords, self.facts.n_vocab, self.facts.adapters)

    def submit(self, request: Request, reply: Reply) -> None:
        """Start a request, whose status and output go to `reply`."""
        # Requests of one origin usually have equal prompts, and one copy is enough.
        if (first := self._pending.setdefault(request.origin, request)).prompt == request.prompt:
            request.prompt = first.prompt
        try:
            self._open.add(reply, request.options.caller, limited=request.kind != "tokens")
            self._dispatch(request, reply)
        except BaseException as error:
            if isinstance(error, Exception):  # so that its tracing span records the error
                reply.fail(error)
            reply.cancel()
            raise

    def finish_first(self, work: Callable[[], T]) -> T:
        """Run a call that a drain must wait for, along with the requests that it has yet to make."""
        return self._open.run(work)

    def with_adapters_locked(self, work: Callable[[], T]) -> T:
        """As `finish_first`, and no other thread loads or unloads an adapter meanwhile."""
        with waiting_for(self.thread):
            self.refuse_to_wait()
            with self._adapters_lock:
                return self.finish_first(work)

    def unload_adapter(self, name: str) -> None:
        check_choice(name, self.facts.adapters)
        if name in check_choice(self.defaults.keywords.get("adapter"), self.facts.adapters):
            raise InvalidInputError(
                f"The engine's defaults use the adapter {name!r}, so it cannot be unloaded. "
                "To replace it, call load_adapter with the same name."
            )
        self.set_adapter(name, None)

    def drain(self) -> None:
        """Refuse new requests, and close once the open ones have ended."""
        self._open.refuse_more()
        with waiting_for(self.thread):
            try:
                self.refuse_to_wait()
            except BusyError:
                start_thread("drain", self._open.close_when_empty)
            else:
                self._open.close_when_empty()

    def refuse_to_wait(self) -> None:
        """Raise if waiting for the engine on this thread would deadlock."""
        refuse_deadlock(self.thread)
        if threading.get_ident() in in_callback:
            raise BusyError(
                "A generation's callback cannot wait for an engine. Use another thread."
            )

    @abc.abstractmethod
    def _dispatch(self, request: Request, reply: Reply) -> None: ...

    @abc.abstractmethod
    def set_adapter(self, name: str, path: Path | None) -> None:
        """Load an adapter under a name, or unload it, and update `facts`."""

    @abc.abstractmethod
    def call(self, method: Method, *arguments: Any) -> Any:
        """Run a method of the `LocalDispatcher`, in whichever process has it."""


class OpenReplies:
    """The unfinished requests. They count toward `max_queue`, and `close` drains or fails them."""

    def __init__(self, life: Lifetime, capacity: int | None) -> None:
        self._life, self._capacity = life, capacity
        self._replies: dict[Reply, str] = {}  # with the caller of each
        self._calls: dict[object, int] = {}  # the thread of each call of `run`
        self._draining = False
        self._lock = threading.RLock()
        life.on_close.insert(0, self._close)  # first, so that they all fail with the same error

    def list(self) -> list[Reply]:
        return [reply for reply in self._replies.copy() if not reply.done]

    def add(self, reply: Reply, caller: str = "", *, limited: bool) -> None:
        with self._lock:
            self._check()
            if limited and self._capacity is not None and len(self._replies) >= self._capacity:
                for other in self.list():
                    other.expire(time.monotonic())
                callers = [its for other, its in self._replies.copy().items() if not other.done]
                if is_full(self._capacity, callers, caller):
                    raise OverloadedError(
                        f"The engine has {len(callers)} requests, which fills its queue. "
                        "Try again later, or raise max_queue."
                    )
            self._replies[reply] = caller
        reply.watch(functools.partial(self._replies.pop, reply, None))

    def run(self, work: Callable[[], T]) -> T:
        call = object()
        try:
            with self._lock:
                self._check()
                self._calls[call] = threading.get_ident()
            return work()
        finally:
            self._calls.pop(call, None)

    def _check(self) -> None:
        self._life.check()
        if self._draining and threading.get_ident() not in self._calls.copy().values():
            raise ClosedError(f"This {self._life.what} is closing, so it takes no new requests.")

    def refuse_more(self) -> None:
        with self._lock:
            self._draining = True

    def close_when_empty(self) -> None:
        try:
            while (self._calls or self.list()) and not self._life.closed:
                for reply in self.list():
                    reply.expire(time.monotonic())
                time.sleep(0.005)
        finally:  # Ctrl-C stops what is left
            self._life.close()

    def _close(self) -> None:
        with self._lock:
            replies = self.list()
        error = self._life.failure or ClosedError(
            "The engine was closed before this generation ended."
        )
        for reply in replies:
            reply.fail(type(error)(*error.args))  # a copy, since each gets its own `partial`
