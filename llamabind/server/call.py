"""One API call, as a handler sees it: its fields, its model and its generations."""

import hashlib
import hmac
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import llamabind as lb
from llamabind.server.fields import REQUIRED, Fields
from llamabind.server.metrics import Metrics
from llamabind.server.problems import Problem
from llamabind.server.registry import Registry
from llamabind.server.turns import Ticket

GENERATORS = (lb.Engine, lb.IsolatedEngine)
MAX_GENERATIONS = 64  # in one call
Answer = dict[str, Any] | AsyncIterator[str]
Handler = Callable[["Call"], Awaitable[Answer]]


@dataclass
class Service:
    models: Registry
    metrics: Metrics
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
    def __init__(self, service: Service, scope: str | bool, body: Any, cleanup: ExitStack) -> None:
        self.fields = Fields(body)
        self.name: str = self.fields.take("model", str, REQUIRED)
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self._service, self._scope, self._cleanup = service, scope, cleanup
        self._entry = service.models.find(self.name)
        self._began, self._generations = time.monotonic(), 0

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

    def start(
        self, method: Callable[..., lb.Generation], prompt: Any, options: dict[str, Any]
    ) -> lb.Generation:
        """Start a generation that is cancelled, and counted, when the call ends."""
        self._generations += 1
        if self._generations > MAX_GENERATIONS:
            raise Problem(400, f"One request can ask for at most {MAX_GENERATIONS} answers.")
        generation = method(prompt, cache=self._scope, **options)
        self._cleanup.callback(self._end, generation)
        waited = self._service.metrics.first_token.labels(self.name)
        reply = generation._reply

        def observe() -> None:
            if reply.chunks:
                waited.observe(time.monotonic() - self._began)

        reply.watch(observe, 0)
        return generation

    def _end(self, generation: lb.Generation) -> None:
        generation.cancel()
        self._service.metrics.count(self.name, generation._reply.result().usage)


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def event(value: Any, name: str | None = None) -> str:
    """A server-sent event."""
    return f"event: {name}\ndata: {dumps(value)}\n\n" if name else f"data: {dumps(value)}\n\n"
