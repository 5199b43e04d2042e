"""HTTP clients that reach the app with no socket, for any SDK that takes an `http_client`."""

import asyncio
import concurrent.futures
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

from fastapi import FastAPI

from llamabind.errors import BackendError, ForkError
from llamabind.runtime.threads import start_thread
from llamabind.server.app import create_app
from llamabind.server.loopback import Loopback

T = TypeVar("T")
_BASE_URL = "http://llamabind"


def http_client(models: Mapping[str, Any] | FastAPI) -> Any:
    """Create an `http_client` for `openai.OpenAI` or `anthropic.Anthropic` that serves these models.

    Whatever its URL, no request leaves the process. Closing a response cancels its generation.

    Args:
        models: A dict as for `create_app`, in which case closing the client unloads the models that
            it loaded. Pass an app from `create_app` to set its options or share it between clients.
    """
    httpx = _httpx()
    transport = _Transport(httpx, _Server(models))
    return httpx.Client(transport=transport, base_url=_BASE_URL, timeout=None, trust_env=False)


def async_http_client(models: Mapping[str, Any] | FastAPI) -> Any:
    """Like `http_client`, for `openai.AsyncOpenAI` and `anthropic.AsyncAnthropic` on any asyncio loop.

    Args:
        models: As for `http_client`.
    """
    httpx = _httpx()
    transport = _AsyncTransport(httpx, _Server(models))
    return httpx.AsyncClient(transport=transport, base_url=_BASE_URL, timeout=None, trust_env=False)


def _httpx() -> Any:
    """The library that the SDK in use is built on: httpx2, or httpx in older releases."""
    installed = [name for name in ("anthropic", "openai") if importlib.util.find_spec(name)]
    for sdk in sorted(installed, key=lambda name: name not in sys.modules):
        for base in importlib.import_module(sdk).DefaultHttpxClient.__mro__:
            if (package := base.__module__.partition(".")[0]) in ("httpx2", "httpx"):
                return importlib.import_module(package)
    for package in ("httpx2", "httpx"):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(package)
    raise BackendError("No HTTP library is installed. Run: pip install openai")


class _Server:
    """The app behind a client. It is closed with the client only if the client created it."""

    def __init__(self, models: Mapping[str, Any] | FastAPI) -> None:
        self._is_ours = not isinstance(models, FastAPI)
        self._app = models if isinstance(models, FastAPI) else create_app(models)
        self._open: weakref.WeakSet[Loopback] = weakref.WeakSet()
        self._is_closed = False

    async def start(self, request: Any) -> tuple[Loopback, int, list[tuple[bytes, bytes]]]:
        if self._is_closed:
            raise ConnectionAbortedError
        timeout = request.extensions.get("timeout", {}).get("read")
        self._open.add(exchange := Loopback(self._app, request, timeout))
        return exchange, *await exchange.start()

    async def close(self) -> None:
        self._is_closed = True
        for exchange in list(self._open):
            await exchange.close()
        if self._is_ours:
            self._app.state.service.threads.close()
            await asyncio.to_thread(self._app.state.service.models.close)


@contextlib.contextmanager
def _as_httpx_errors(httpx: Any, request: Any) -> Iterator[None]:
    try:
        yield
    except asyncio.TimeoutError:
        raise httpx.ReadTimeout("The model did not answer in time.", request=request) from None
    except (ConnectionAbortedError, concurrent.futures.CancelledError):
        raise httpx.ReadError("The client was closed.", request=request) from None


@functools.cache
def _stream_class(base: type) -> Any:
    """A response body must subclass the HTTP library's stream class, which is known only at run time."""
    own = _Body if hasattr(base, "__iter__") else _AsyncBody
    return type(own.__name__, (own, base), {})


class _AsyncBody:
    """A response body that streams as the app writes it."""

    def __init__(self, httpx: Any, request: Any, exchange: Loopback) -> None:
        self._httpx, self._request, self._exchange = httpx, request, exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            with _as_httpx_errors(self._httpx, self._request):
                while (data := await self._exchange.read()) is not None:
                    yield data
        finally:
            self._exchange.disconnect()

    async def aclose(self) -> None:
        await self._exchange.close()


class _AsyncTransport(contextlib.AbstractAsyncContextManager["_AsyncTransport"]):
    """Runs the app on its caller's loop."""

    def __init__(self, httpx: Any, server: _Server) -> None:
        self._httpx, self._server = httpx, server

    async def handle_async_request(self, request: Any) -> Any:
        await request.aread()
        with _as_httpx_errors(self._httpx, request):
            exchange, status, headers = await self._server.start(request)
        body = _stream_class(self._httpx.AsyncByteStream)(self._httpx, request, exchange)
        return self._httpx.Response(status, headers=headers, stream=body)

    async def aclose(self) -> None:
        await self._server.close()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class _Body:
    """The blocking version of `_AsyncBody`."""

    def __init__(self, transport: "_Transport", request: Any, exchange: Loopback) -> None:
        self._transport, self._request, self._exchange = transport, request, exchange
        weakref.finalize(self, transport.disconnect, exchange)

    def __iter__(self) -> Iterator[bytes]:
        try:
            while (data := self._transport.wait(self._exchange.read(), self._request)) is not None:
                yield data
        finally:
            self.close()

    def close(self) -> None:
        self._transport.disconnect(self._exchange)  # without waiting, since a finalizer may call it


class _Transport(contextlib.AbstractContextManager["_Transport"]):
    """Runs the app on a loop and a thread of its own."""

    def __init__(self, httpx: Any, server: _Server) -> None:
        self._httpx, self._server, self._pid = httpx, server, os.getpid()
        self._loop = loop = asyncio.new_event_loop()
        self._thread = start_thread("client", functools.partial(_run, loop))
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._stopping = threading.Lock()  # so that no work is sent to a loop that has stopped

    def wait(self, work: Coroutine[Any, Any, T], request: Any = None) -> T:
        if os.getpid() != self._pid:
            work.close()
            raise ForkError(
                "This client was created before the process forked. Create a new one in this process."
            )
        with _as_httpx_errors(self._httpx, request):
            with self._stopping:
                if not self._stop.alive:
                    work.close()
                    raise ConnectionAbortedError
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
            try:
                return future.result()
            finally:
                future.cancel()  # after a Ctrl-C

    def disconnect(self, exchange: Loopback) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(exchange.disconnect)

    def handle_request(self, request: Any) -> Any:
        request.read()
        exchange, status, headers = self.wait(self._server.start(request), request)
        body = _stream_class(self._httpx.SyncByteStream)(self, request, exchange)
        return self._httpx.Response(status, headers=headers, stream=body)

    def close(self) -> None:
        if self._stop.alive and os.getpid() == self._pid:
            with contextlib.suppress(self._httpx.ReadError):  # another thread has closed it
                self.wait(self._server.close())
            with self._stopping:
                self._stop()
            self._thread.join()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        for task in (left := asyncio.all_tasks(loop)):
            task.cancel()
        if left:
            loop.run_until_complete(asyncio.wait(left))
