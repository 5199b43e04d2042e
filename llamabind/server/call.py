"""One API call, as a handler sees it: its fields, its model and its generations."""

import hashlib
import hmac
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import llamabind as lb
from llamabind.engine.dispatcher import Dispatcher
from llamabind.engine.frontend import Started, dispatcher_of, start
from llamabind.engine.request.request import Request
from llamabind.server.bodies import dumps
from llamabind.server.fields import REQUIRED, Fields
from llamabind.server.metrics import Metrics
from llamabind.server.problems import Problem
from llamabind.server.registry import Registry
from llamabind.server.threads import Threads
from llamabind.server.turns import Ticket

GENERATORS = (lb.Engine, lb.IsolatedEngine)
MAX_GENERATIONS = 64  # in one call
MAX_COPIED_BYTES = 256 << 20  # each answer sends an `IsolatedEngine` its own copy of the request
T = TypeVar("T")
Method = Literal["chat", "generate"]
Answer = dict[str, Any] | bytes | AsyncIterator[str]
Handler = Callable[["Call"], Awaitable[Answer]]


@dataclass
class Service:
    """What all of one app's requests share."""

    models: Registry
    metrics: Metrics
    threads: Threads
    key_digests: list[bytes]
    max_body_bytes: int
    stall_timeout: float

    def caller(self, headers: Mapping[str, str]) -> str | bool:
        """The cache scope of whoever sent these headers."""
        if not self.key_digests:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        if not sum(hmac.compare_digest(digest, known) for known in self.key_digests):
            raise Problem(401, "The API key is missing or wrong.", "invalid_api_key")
        return digest.hex()


class Call:
    """What a route's handler works with. All that it holds is released when the request ends."""

    def __init__(
        self,
        service: Service,
        call_id: str,
        scope: str | bool,
        fields: Fields,
        size: int,
        cleanup: ExitStack,
    ) -> None:
        self.fields, self._size = fields, size  # of the body, in bytes
        self.name: str = self.fields.take("model", str, REQUIRED)
        self.id, self.created = call_id, int(time.time())
        self._service, self._scope, self._cleanup = service, scope, cleanup
        self._entry = service.models.find(self.name)
        self._began = time.monotonic()
        self._started: list[Started] = []
        self._lock, self._ended = threading.Lock(), False

    async def model(self, *kinds: type) -> Any:
        """The model, which stays loaded until the call ends."""
        ticket = Ticket(self._entry)
        self._cleanup.callback(self._service.models.release, ticket)
        model = await self._service.models.acquire(ticket)
        if probe := self._entry.probe:
            self._cleanup.push(lambda kind, error, traceback: probe.note(error))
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

    async def chat(self, messages: Any, options: dict[str, Any]) -> lb.Generation:
        [generation] = await self.start("chat", [messages], options)
        return generation

    async def start(
        self, method: Method, prompts: list[Any], options: dict[str, Any], n: int = 1
    ) -> list[lb.Generation]:
        """Start `n` generations for each prompt. They are cancelled, and counted, when the call ends."""
        if len(prompts) * n > MAX_GENERATIONS:
            raise Problem(400, f"One request can ask for at most {MAX_GENERATIONS} answers.")
        engine = await self.model(*GENERATORS)
        if isinstance(engine, lb.IsolatedEngine) and n > 1 and n * self._size > MAX_COPIED_BYTES:
            raise Problem(
                413,
                f"The body's size times n is over the limit of {MAX_COPIED_BYTES:,} bytes.",
                "request_too_large",
            )
        dispatcher = dispatcher_of(engine)
        # A key's own scope comes before the operator's, unless that turns the cache off.
        if self._scope is not True and dispatcher.defaults.keywords.get("cache") is not False:
            options = options | {"cache": self._scope}

        def check_and_start() -> None:
            for request in _check(dispatcher, method, prompts, dict(options)):
                for index in range(n):
                    if self._ended:
                        return
                    self._adopt(start(engine, request.variant(index)))

        self._cleanup.callback(self._end)
        # Checking these can be slow however few bytes they take.
        constrained = any(options.get(key) for key in ("schema", "tools", "grammar", "regex"))
        kind = "constrained" if constrained else "plain"
        await self._service.threads.run(kind, self._size, check_and_start)
        return [started.generation for started in self._started]

    def usage_so_far(self) -> lb.Usage:
        """Of the call's first generation."""
        return self._started[0].reply.usage

    def _adopt(self, started: Started) -> None:
        """Runs on the thread that started the generation, which the call's end does not wait for."""
        with self._lock:
            if self._ended:
                started.generation.cancel()
                return
            self._started.append(started)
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
        for started in self._started:
            self._service.metrics.count(self.name, started.reply.result().usage)


def _check(
    dispatcher: Dispatcher, method: Method, prompts: list[Any], options: dict[str, Any]
) -> list[Request]:
    """A request for each prompt. The options, which can be slow to check, are checked once."""
    if method == "chat":
        [messages] = prompts
        return [dispatcher.chat_request(messages, options)]
    parse_special = options.pop("parse_special", False)
    first = dispatcher.generate_request(prompts[0], options, parse_special)
    seeded = "seed" in options | dispatcher.defaults.keywords
    return [first] + [
        replace(first, prompt=dispatcher.check_prompt(prompt)).variant(
            0 if seeded else MAX_GENERATIONS * i
        )
        for i, prompt in enumerate(prompts[1:], 1)
    ]
