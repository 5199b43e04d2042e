"""One API call, as a handler sees it: its body, its model and its generations."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import llamabind as lb
from llamabind.protocols.answers import dumps
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.problems import Problem
from llamabind.protocols.rules import Table, apply_rules
from llamabind.server.api_keys import ApiKeys
from llamabind.server.metrics import Metrics
from llamabind.server.models.model_entry import ModelEntry
from llamabind.server.models.model_queue import ModelTicket
from llamabind.server.models.registry import Registry
from llamabind.server.routes.not_applied import NotAppliedFields
from llamabind.server.threads import Threads

GENERATORS = (lb.Engine, lb.IsolatedEngine)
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
    max_large_bodies: int  # max_requests for each model that the app began with
    stall_timeout: float
    strict: bool
    parse_special: bool
    large_bodies: list[object] = field(default_factory=list)  # the caller of each
    logged: set[str] = field(default_factory=set)  # not-applied fields that have been logged


@dataclass
class Call:
    """What a route's handler works with. All that it holds is released when the request ends."""

    _service: Service
    _cleanup: ExitStack
    route: str
    id: str
    scope: str | bool  # the API key's namespace in the prefix cache, or True with no keys
    headers: Mapping[str, str]
    body: dict[str, Any]
    size: int  # of the body, in bytes
    unapplied: NotAppliedFields
    numbers: Iterator[int]  # sequence numbers for a stream's events, including a final error

    def __post_init__(self) -> None:
        self.name: str = Fields({"model": self.body.get("model")}).take("model", str, REQUIRED)
        self.parse_special = self._service.parse_special
        self._model: Any = None
        self._ticket = ModelTicket(self._service.models.find(self.name), caller=self.scope)
        self._began = time.monotonic()
        self._started: list[lb.Generation] = []
        # The generations that count in the metrics, each with the seconds before it started.
        self._counted: list[tuple[lb.Generation, float]] = []
        self._lock, self._ended = threading.Lock(), False

    @property
    def entry(self) -> ModelEntry:
        """The model's configuration. Until `model` returns, a replacement can change it."""
        return self._ticket.entry

    async def fields(self, table: Table) -> Fields:
        """Return the body's fields that the table supports, and report the rest as not applied."""
        body, unapplied = await self.convert(lambda: apply_rules(self.body, table))
        self.unapplied.add(unapplied)
        return Fields(body)

    async def model(self, *kinds: type) -> Any:
        """Return the model, which stays loaded until the call ends."""
        if self._model is None:
            self._cleanup.callback(self._release)
            self._model = await self._service.models.acquire(self._ticket)
            self._cleanup.callback(self._end)
            if probe := self.entry.probe:
                self._cleanup.push(lambda kind, error, traceback: probe.note(error))
        model = self._model
        if not isinstance(model, kinds):
            raise Problem(
                400,
                f"The model {self.name} is of the kind {type(model).__name__}, which this route "
                "cannot use. Choose another model or route.",
                param="model",
            )
        return model

    async def convert(self, work: Callable[[], T]) -> T:
        """Run work that is proportional to the body's size, on a thread if the body is large."""
        return await self._service.threads.convert(self.size, work)

    async def compute(self, work: Callable[[], T], extra_size: int = 0) -> T:
        """Run a call that blocks on the model. `extra_size` is what it reads beyond the body."""
        size = self.size + extra_size
        return await self._service.threads.run(f"model {self.entry.name}", size, work, threads=4)

    async def encode(self, size: int, answer: dict[str, Any]) -> bytes:
        """Serialize an answer of about `size` bytes, on a thread if it is large. See `dumps` for lazy parts."""
        return await self._service.threads.convert(size, lambda: dumps(answer).encode())

    async def run(self, kind: str, work: Callable[[], T]) -> T:
        """Run work on the threads for requests of this kind and size."""
        return await self._service.threads.run(kind, self.size, work)

    def adopt(self, starting: Iterator[lb.Generation], is_counted: bool) -> list[lb.Generation]:
        """Start generations, which are cancelled when the call ends. That may happen while this runs."""
        adopted: list[lb.Generation] = []
        while not self._ended and (generation := next(starting, None)):
            adopted.append(generation)
            with self._lock:
                self._started.append(generation)
                if is_counted:
                    self._counted.append((generation, time.monotonic() - self._began))
                if self._ended:
                    generation.cancel()
        return adopted

    def release_when_generated(self) -> None:
        """Release the model when the started generations finish, so that a slow reader does not hold it."""
        loop, left = asyncio.get_running_loop(), set(self._started)

        def finish(generation: lb.Generation) -> None:
            left.remove(generation)
            if not left:
                self._release()

        def wake(generation: lb.Generation) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(finish, generation)

        for generation in self._started:
            generation.add_done_callback(wake)

    def _release(self) -> None:
        self._service.models.release(self._ticket)

    def _end(self) -> None:
        with self._lock:
            self._ended = True
        for generation in self._started:
            generation.cancel()
        for generation, delay in self._counted:
            self._service.metrics.count(self.entry.name, generation, delay)
