"""One HTTP exchange with an ASGI app in this process. The app runs as a task, so its answer streams."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message


class Loopback:
    """A request in progress on one event loop. Each wait raises `asyncio.TimeoutError` after `timeout` seconds."""

    def __init__(self, app: ASGIApp, request: Any, timeout: float | None) -> None:
        """`request` is an httpx request whose body has been read."""
        self._app, self._request, self._timeout = app, request, timeout
        self._task: asyncio.Future[None] | None = None
        self._body: bytes | None = request.content
        self._is_aborted = False

    async def start(self) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Send the request, and return the response's status and headers."""
        url = self._request.url
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": self._request.method,
            "scheme": url.scheme,
            "path": url.path,
            "raw_path": url.raw_path.partition(b"?")[0],
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in self._request.headers.raw],
        }
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue()
        self._disconnected = asyncio.Event()
        self._task = asyncio.ensure_future(self._app(scope, self._receive, self._sent.put))
        self._task.add_done_callback(lambda _: self._sent.put_nowait(None))
        message = await self._next()
        assert message, "the app gave no response"
        return message["status"], message["headers"]

    async def read(self) -> bytes | None:
        """Return the next part of the body, or None at its end."""
        message = await self._next()
        return None if message is None else bytes(message.get("body", b""))

    def disconnect(self) -> None:
        """Tell the app that the client has disconnected, so that it cancels its work."""
        if self._task:
            self._disconnected.set()

    async def close(self) -> None:
        """End the exchange. A reader of an unfinished response gets `ConnectionAbortedError`."""
        self.disconnect()
        if self._task:
            self._is_aborted = self._is_aborted or not self._task.done()
            await asyncio.wait([self._task])

    async def _next(self) -> Message | None:
        assert self._task
        try:
            message = await asyncio.wait_for(self._sent.get(), self._timeout)
        except BaseException:
            self.disconnect()
            raise
        if self._is_aborted:
            raise ConnectionAbortedError
        if message is None:
            self._task.result()  # raises what the app raised
        return message

    async def _receive(self) -> Message:
        if self._body is None:
            await self._disconnected.wait()
            return {"type": "http.disconnect"}
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}
