"""Keep web pages away from a server that has no API key.

A browser lets any page send a POST to a local port, and names that page in `Origin`. A page can also point its own
domain name at 127.0.0.1 and then read the responses (DNS rebinding). The `Host` header reveals that.
"""

import asyncio
import ipaddress
import re
from collections.abc import Iterable

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from llamabind import checks
from llamabind.errors import InvalidInputError
from llamabind.protocols.problems import Problem
from llamabind.server.routes import not_applied

_LOCAL_HOSTS = ["localhost", "*.localhost", "127.0.0.1", "[::1]", "0.0.0.0"]
_HOST = r"[\w.-]+|\[[0-9a-f:.]+\]"
_EXPOSED_HEADERS = [not_applied.HEADER, "x-request-id", "request-id", "retry-after"]


def install(
    app: FastAPI, has_keys: bool, origins: str | Iterable[str], hosts: str | Iterable[str]
) -> None:
    origins = _validated(
        "allow_origins", origins, rf"[a-z][\w+.-]*://({_HOST})(:\d+)?", "https://app.example.com"
    )
    # Browsers leave a default port out of the header.
    origins = [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", url) for url in origins]
    hosts = _validated("allow_hosts", hosts, rf"(\*\.)?({_HOST})", "llm.example.com, with no port")
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    app.add_middleware(BrowserGuard, has_keys=has_keys, origins=origins, hosts=hosts)


def _validated(name: str, given: str | Iterable[str], pattern: str, example: str) -> list[str]:
    listed = [given] if isinstance(given, str) else checks.items(name, given, "strings")
    values = [checks.utf8(name, value).decode().lower().removesuffix("/") for value in listed]
    for value in values:
        if value != "*" and not re.fullmatch(pattern, value):
            raise InvalidInputError(
                f"{name} cannot hold {checks.show(value)}. Use a value such as {example}."
            )
    return values


class BrowserGuard:
    """Refuses foreign origins and host names. Hosts that the operator lists are always enforced."""

    def __init__(self, app: ASGIApp, has_keys: bool, origins: list[str], hosts: list[str]) -> None:
        self._app, self._has_keys, self._origins = app, has_keys, origins
        self._lists_hosts, self._limits_hosts = bool(hosts), "*" not in hosts
        self._hosts = TrustedHostMiddleware(_accept, _LOCAL_HOSTS + hosts, www_redirect=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The in-process clients have no socket, and so no "server".
        is_checked = scope["type"] == "http" and "server" in scope
        if is_checked and (reason := await self._refusal(scope, receive)):
            body = Problem(403, reason, "forbidden").body_for(scope["path"], Headers(scope=scope))
            await JSONResponse(body, 403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _refusal(self, scope: Scope, receive: Receive) -> str | None:
        # A service that mounts this app has its own rules for who may call it.
        is_open = not (self._has_keys or "router" in scope or scope.get("root_path"))
        headers, address = Headers(scope=scope), (scope["server"] or [""])[0]
        host, origin = headers.get("host"), headers.get("origin")
        # Only on loopback do we know every name that the server has.
        checks_host = self._lists_hosts or (is_open and _is_loopback(address))
        if checks_host and host and not await self._is_allowed_host(host, address, scope, receive):
            return (
                f"This server does not accept the host name {checks.show(host)}. "
                "Allow it with --allow-host (allow_hosts in Python), or give the server an API key."
            )
        own = f"{scope.get('scheme')}://{host}" if checks_host and self._limits_hosts else None
        if is_open and origin not in (None, own, *self._origins) and "*" not in self._origins:
            return (
                f"This server does not accept requests from the web page at {checks.show(origin)}. "
                "Allow it with --allow-origin (allow_origins in Python)."
            )
        return None

    async def _is_allowed_host(
        self, host: str, address: str, scope: Scope, receive: Receive
    ) -> bool:
        if re.sub(r":\d+$", "", host) in (address, f"[{address}]"):
            return True
        # Discard Starlette's own error response, because it does not say how to allow the host.
        refusal: asyncio.Queue[object] = asyncio.Queue()
        await self._hosts(scope, receive, refusal.put)
        return refusal.empty()


async def _accept(scope: Scope, receive: Receive, send: Send) -> None:
    pass


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:  # a Unix socket, or a test client
        return False
