"""The HTTP server. It needs the extra `server`, and only the names in `__all__` are public."""

from llamabind.server.app import create_app
from llamabind.server.clients import async_http_client, http_client

__all__ = ["async_http_client", "create_app", "http_client"]
