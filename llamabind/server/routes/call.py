"""One API call, as a handler sees it: its fields, its model and its generations."""

import asyncio
import functools
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import llamabind as lb
from llamabind.engine import tracing
from llamabind.engine.dispatcher import Dispatcher
from llamabind.engine.frontend import Started, dispatcher_of, start
from llamabind.engine.requests.request import Request
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.problems import Problem
from llamabind.protocols.requests import MAX_GENERATIONS, Method, requests_for
from llamabind.server.api_keys import ApiKeys
from llamabind.server.metrics import Metrics
from llamabind.server.models.model_queue import Ticket
from llamabind.server.models.registry import Registry
from llamabind.server.routes.bodies import dumps
from llamabind.server.routes.not_applied import Unapplied
from llamabind.server.threads import Threads

GENERATORS = (lb.Engine, lb.IsolatedEngine)
MAX_COPIED_BYTES = 256 << 20  # each answer sends an `IsolatedEngine` its own copy of the request
T = TypeVar("T")
Answer = dict[str, Any] | bytes | AsyncIterator[str]
Handler = Callable[["Call"], Awaitable[Answer]]


@dataclass
class Service:
    """What all of one app's requests share."""

    models: Registry
    metrics: Metrics
    threads: Threads
    keys: ApiKeys
    max_body_bytes: int
    large_bodies: threading.Semaphore  # as many as the models together take requests
    stall_timeout: float
    strict: bool
    parse_special: bool
    logged: set[str] = field(default_factory=set)  # fields that were not applied


class Arrival(NamedTuple):
    """What a call has from its HTTP exchange."""

    id: str
    scope: str | bool
    size: int  # of the body, in bytes
    unapplied: Unapplied
    numbers: Iterator[int]  # for a stream's events, the last of which may be an error
    headers: Mapping[str, str]


class Call:
    """What a route's handler works with. All that it holds is released when the request ends."""

    def __init__(
        self, service: Service, arrival: Arrival, fields: Fields, cleanup: ExitStack
    ) -> None:
        self.id, self._scope, self._size, self.unapplied, self.numbers, self._headers = arrival
        self.fields, self.created = fields, int(time.time())
        self.name: str = self.fields.take("model", str, REQUIRED)
        self.parse_special = service.parse_special
        self._service, self._cleanup = service, cleanup
        self._model: Any = None
        self._entry = service.models.find(self.name)
        self._ticket = Ticket(self._entry)
        self._began = time.monotonic()
        self._kind = "plain"  # of the threads that it needs
        self._started: list[Started] = []
        self._counted: list[Started] = []  # those that answer
        self._lock, self._ended = threading.Lock(), False

    async def model(self, *kinds: type) -> Any:
        """The model, which stays loaded until the call ends."""
        if self._model is None:
            self._cleanup.callback(self._release)
            self._model = await self._service.models.acquire(self._ticket)
            self._cleanup.callback(self._end)
            if probe := self._entry.probe:
                self._cleanup.push(lambda kind, error, traceback: probe.note(error))
        model = self._model
        if not isinstance(model, kinds):
            raise Problem(
                400,
                f"{self.name} is served as {type(model).__name__}, which this route cannot use.",
                param="model",
            )
        return model

    async def convert(self, work: Callable[[], T]) -> T:
        """Run a walk over the body."""
        return await self._service.threads.convert(self._size, work)

    async def compute(self, work: Callable[[], T], extra_size: int = 0) -> T:
        """Run a call that blocks on the model. `extra_size` is what it reads beyond the body."""
        size = self._size + extra_size
        return await self._service.threads.run(f"model {self.name}", size, work, threads=4)

    async def encode(self, size: int, answer: dict[str, Any]) -> bytes:
        """An answer that may be large: about `size` bytes. `dumps` says how to give its parts."""
        return await self._service.threads.convert(size, lambda: dumps(answer).encode())

    async def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        served = await self.model(*GENERATORS, lb.Embedder, lb.Reranker)
        if isinstance(served, GENERATORS):
            tokenize = dispatcher_of(served).tokenize
            return await self.compute(lambda: tokenize(text, add_special, parse_special))
        model: lb.Model = served.model
        return await self.compute(
            lambda: model.tokenize(text, add_special=add_special, parse_special=parse_special)
        )

    async def dispatcher(self) -> Dispatcher:
        return dispatcher_of(await self.model(*GENERATORS))

    async def unless_default(self, name: str, value: object) -> Any:
        """A protocol's own default, which the engine's overrides."""
        return None if name in (await self.dispatcher()).defaults.keywords else value

    async def note_reasoning(self, *fields: str) -> None:
        """These fields ask for reasoning, of which the model may know nothing."""
        if fields and not (await self.dispatcher()).facts.may_reason:
            self.unapplied.add(fields)

    async def chat(self, messages: Any, options: dict[str, Any]) -> lb.Generation:
        [generation] = await self.start(await self.check("chat", [messages], options))
        return generation

    async def check(
        self, method: Method, prompts: list[Any], options: dict[str, Any], n: int = 1
    ) -> list[Request]:
        """`n` requests for each prompt."""
        if len(prompts) * n > MAX_GENERATIONS:
            raise Problem(400, f"One request can ask for at most {MAX_GENERATIONS} answers.")
        engine = await self.model(*GENERATORS)
        if isinstance(engine, lb.IsolatedEngine) and n > 1 and n * self._size > MAX_COPIED_BYTES:
            raise Problem(
                413,
                f"The body's size times n is over the limit of {MAX_COPIED_BYTES:,} bytes.",
                "request_too_large",
            )
        dispatcher, options = dispatcher_of(engine), dict(options)
        # A key's own scope comes before the operator's, unless the cache is turned off.
        is_off = False in (options.get("cache"), dispatcher.defaults.keywords.get("cache"))
        if self._scope is not True and not is_off:
            options["cache"] = self._scope
        # Checking these can be slow however few bytes they take.
        constrained = any(options.get(key) for key in ("schema", "tools", "grammar", "regex"))
        self._kind = "constrained" if constrained else "plain"
        work = functools.partial(requests_for, dispatcher, method, prompts, options)
        requests = await self._service.threads.run(self._kind, self._size, work)
        return [request.variant(index) for request in requests for index in range(n)]

    async def start(self, requests: list[Request]) -> list[lb.Generation]:
        """The generations are cancelled, and counted, when the call ends."""
        engine, before = await self.model(*GENERATORS), len(self._started)
        parent = tracing.incoming(self._headers) if dispatcher_of(engine).tracer else None

        def start_all() -> None:
            for request in requests:
                if not self._ended:
                    self._adopt(start(engine, request, parent), request.kind != "score")

        await self._service.threads.run(self._kind, self._size, start_all)
        return [started.generation for started in self._started[before:]]

    def release_when_written(self) -> None:
        """For a stream, once all is started: its reader may be slow, and needs no model."""
        loop = asyncio.get_running_loop()

        def check() -> None:
            if all(started.reply.done for started in self._started):
                self._release()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(check)

        for started in self._started:
            started.reply.watch(wake)

    def _release(self) -> None:
        self._service.models.release(self._ticket)

    def usage_so_far(self) -> lb.Usage:
        """Of the call's first generation."""
        return self._started[0].reply.usage

    def _adopt(self, started: Started, is_counted: bool) -> None:
        """Runs on the thread that started the generation, which the call's end does not wait for."""
        with self._lock:
            if self._ended:
                started.generation.cancel()
                return
            self._started.append(started)
            if is_counted:
                self._counted.append(started)
        if not is_counted:
            return
        waited = self._service.metrics.first_token.labels(self.name)
        reply, began = started.reply, self._began

        def observe() -> None:
            if reply.chunks:
                waited.observe(time.monotonic() - began)

        reply.watch(observe, 0)

    def _end(self) -> None:
        with self._lock:
            self._ended = True
        for started in self._started:
            started.generation.cancel()
        for started in self._counted:
            self._service.metrics.count(self.name, started.reply.result().usage)
