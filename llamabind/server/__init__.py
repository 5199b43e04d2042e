"""The HTTP server. It needs the extra `server`, and only `create_app` is public."""

from llamabind.server.app import create_app

__all__ = ["create_app"]
