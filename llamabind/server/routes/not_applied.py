"""Reports the fields of a request that were not applied, in a response header and in the log."""

import logging
from collections.abc import Iterable
from urllib.parse import quote

from llamabind.protocols.problems import Problem

HEADER = "llamabind-not-applied"
_MAX_HEADER_BYTES = 2000  # proxies refuse much larger headers
_MAX_LOGGED = 1000


class NotAppliedFields:
    """The fields of one request that were not applied. `logged` is shared by the app's requests."""

    def __init__(self, strict: bool, logged: set[str]) -> None:
        self._strict, self._logged = strict, logged
        self._names: dict[str, None] = {}

    def add(self, names: Iterable[str]) -> None:
        # Escape the names, because they come from the client and go into a header and a log.
        safe = [quote(name, safe=":", errors="replace") for name in names]
        if safe and self._strict:
            message = f"This server is strict, and does not support these fields: {', '.join(safe)}. Remove them."
            raise Problem(400, message, "not_applied", safe[0])
        for name in safe:
            self._names[name] = None
            if name not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(name)
                logging.getLogger("llamabind.server").warning("The field %s is not applied.", name)

    @property
    def headers(self) -> dict[str, str]:
        listed = ", ".join(self._names)
        if len(listed) > _MAX_HEADER_BYTES:
            listed = listed[:_MAX_HEADER_BYTES].rpartition(", ")[0] + ", ..."
        return {HEADER: listed} if listed else {}
