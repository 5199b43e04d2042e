"""Serves one ASGI request: checks the key, reads the body, runs the handler and writes the response.

A disconnect cancels all of it.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from llamabind import protocols
from llamabind.engine.requests.fair_queue import is_full
from llamabind.protocols import problems
from llamabind.protocols.answers import dumps
from llamabind.protocols.problems import Problem
from llamabind.server.routes.bodies import parse
from llamabind.server.routes.call import Call, Handler, Service
from llamabind.server.routes.not_applied import NotAppliedFields

T = TypeVar("T")
KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = {
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # otherwise nginx buffers the events
}
_LARGE_BODY = 256 << 10
_WRITE_BYTES = 1 << 20  # at a time, since each layer below copies what it is given
_ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's clients look
_LONGEST_RUN = 0.005  # seconds that one stream may hold the event loop before yielding


class Endpoint:
    """A route as an ASGI app."""

    def __init__(self, service: Service, route: str, handler: Handler) -> None:
        self.service, self.route, self.handler = service, route, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.service.models.start()
        await Exchange(self, Headers(scope=scope), receive, send).run()


class Exchange:
    """One HTTP request and its response."""

    def __init__(self, endpoint: Endpoint, headers: Headers, receive: Receive, send: Send) -> None:
        self._endpoint, self._service = endpoint, endpoint.service
        self._headers, self._receive, self._send = headers, receive, send
        self._id = secrets.token_hex(12)
        self._status = 0  # until the response starts
        self._is_complete = False
        self._wrote_at = time.monotonic()
        self._writing = asyncio.Lock()
        self._numbers = itertools.count()  # of a stream's events
        self._unapplied = NotAppliedFields(self._service.strict, self._service.logged)
        self._watcher: asyncio.Task[None] | None = None
        self._pinger: asyncio.Task[None] | None = None

    async def run(self) -> None:
        self._work = asyncio.ensure_future(self._answer())
        try:
            await asyncio.wait([self._work])
            if self._work.cancelled() and not self._status:
                problem = Problem(
                    408, "The request was cancelled, because its client stalled or left."
                )
                await self._json(408, problem.body_for(self._endpoint.route), {})
        finally:
            self._work.cancel()
            for task in filter(None, (self._watcher, self._pinger)):
                task.cancel()
            self._service.metrics.requests.labels(self._endpoint.route, self._status).inc()

    async def _answer(self) -> None:
        route = self._endpoint.route
        try:
            with ExitStack() as cleanup:
                scope = self._service.keys.caller(self._headers)
                call = await self._call(scope, cleanup)
                answer = await self._endpoint.handler(call)
                if not isinstance(answer, dict | bytes):
                    await self._stream(answer)
            if isinstance(answer, dict | bytes):
                await self._json(200, answer, {})
            else:
                await self._event("", more=False)
        except Exception as error:
            problem = problems.from_error(error, f"req_{self._id}", route)
            async with self._writing:
                if not self._status:
                    body = problem.body_for(route)
                    await self._json(problem.status, body, problem.headers)
                    return
            if not isinstance(error, OSError):  # which is how ASGI says that the client has gone
                await self._event(problem.event(route, next(self._numbers)), more=False)

    async def _call(self, scope: str | bool, cleanup: ExitStack) -> Call:
        data = await self._body(scope, cleanup)
        self._watcher = asyncio.ensure_future(self._cancel_on_disconnect())
        body = await self._service.threads.convert(len(data), lambda: parse(data))
        if not isinstance(body, dict):
            raise Problem(400, "The body must be a JSON object.")
        self._wrote_at, route = time.monotonic(), self._endpoint.route
        if route == "/classify" and body.get("model") is None:  # vLLM's clients may leave it out
            names = {entry.name for entry in self._service.models.entries.values()}
            body["model"] = names.pop() if len(names) == 1 else None
        if route == "/api/show":
            body["model"] = body.get("model") or body.get("name")  # older clients' key
        if ping := protocols.keep_alive(route, body):
            self._pinger = asyncio.ensure_future(self._keep_alive(ping))
        request = self._headers, body, len(data), self._unapplied, self._numbers
        return Call(self._service, cleanup, route, self._id, scope, *request)

    async def _stream(self, events: AsyncIterator[str]) -> None:
        pause_at = time.monotonic() + _LONGEST_RUN
        async for text in events:
            await self._event(text)
            # While chunks are ready and the client keeps up, nothing above suspends this task.
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _LONGEST_RUN

    async def _keep_alive(self, ping: str) -> None:
        """A proxy drops a connection that is silent through a long load, queue or prompt."""
        with suppress(OSError):
            while not self._is_complete:
                await asyncio.sleep(self._wrote_at + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= self._wrote_at + KEEP_ALIVE_SECONDS:
                    await self._event(ping)

    async def _event(self, text: str, more: bool = True) -> None:
        async with self._writing:
            if self._is_complete:
                return
            if not self._status:  # delayed until now, so that an early error can set the status
                kind = protocols.stream_type(self._endpoint.route)
                await self._begin(200, {"content-type": kind, **_STREAM_HEADERS})
            self._wrote_at, self._is_complete = time.monotonic(), not more
            await self._write(text.encode(), more)

    async def _body(self, caller: object, cleanup: ExitStack) -> bytearray:
        limit, data = self._service.max_body_bytes, bytearray()
        declared = self._headers.get("content-length", "")
        too_large = Problem(
            413, f"The body is over the limit of {limit:,} bytes.", "request_too_large"
        )
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
            raise too_large
        message: Message = {"more_body": True}
        is_counted, large = False, self._service.large_bodies
        while message.get("more_body"):
            message = await self._unless_stalled(self._receive())
            data += message.get("body", b"")
            if len(data) > limit:
                raise too_large
            # A model's max_requests cannot apply yet, because the body names the model.
            if len(data) > _LARGE_BODY and not is_counted:
                if is_full(self._service.max_large_bodies, large, caller):
                    raise Problem(
                        429,
                        "There are too many large requests in progress. Try again later.",
                        "overloaded",
                    )
                is_counted = True
                large.append(caller)
                cleanup.callback(large.remove, caller)
        return data

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._work.cancel()

    async def _unless_stalled(self, io: Awaitable[T]) -> T:
        """Await I/O, and cancel the request if the client stalls for `stall_timeout` seconds."""
        timer = asyncio.get_running_loop().call_later(
            self._service.stall_timeout, self._work.cancel
        )
        try:
            return await io
        finally:
            timer.cancel()

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._status = status
        headers = headers | self._unapplied.headers | dict.fromkeys(_ID_HEADERS, f"req_{self._id}")
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, data: bytes, more: bool = False) -> None:
        await self._unless_stalled(
            self._send({"type": "http.response.body", "body": data, "more_body": more})
        )

    async def _json(
        self, status: int, value: dict[str, Any] | bytes, headers: dict[str, str]
    ) -> None:
        self._is_complete = True
        data = value if isinstance(value, bytes) else dumps(value).encode()
        await self._begin(
            status,
            {"content-type": "application/json", "content-length": str(len(data)), **headers},
        )
        for start in range(0, len(data), _WRITE_BYTES):
            if start:
                await asyncio.sleep(0)
            end = start + _WRITE_BYTES
            await self._write(data[start:end], more=end < len(data))
