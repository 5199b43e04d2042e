"""`app.state.models`: adding, replacing and removing the models of a running app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.protocols.problems import Problem
from llamabind.server.models.model_entry import Entry, configure
from llamabind.server.models.model_queue import ModelTicket
from llamabind.server.models.registry import Registry
from llamabind.server.threads import Threads

_POLL = (
    0.02  # seconds. Callers may be on different event loops, so they cannot share asyncio's locks.
)


class Models:
    """Changes an app's models. Changes to one name take effect in the order of the calls."""

    def __init__(self, registry: Registry, threads: Threads) -> None:
        self._registry, self._threads = registry, threads
        self._pending: dict[object, list[str]] = {}  # the names of each change, in order of arrival

    async def set(self, name: str, model: Any) -> None:
        """Load a model, given as for `create_app`, and then send the name's new requests to it.

        This returns once the model that it replaces has finished its requests. If the load fails or
        is cancelled, the name keeps its old model.
        """
        entry, registry = configure(name, model), self._registry
        if entry.spec is None and not entry.open:
            raise lb.ClosedError(f"The model for {name} is closed. Make a new one.")
        async with self._turn(name, *entry.aliases or ()):
            registry.start()
            registry.add(entry)
            ticket = ModelTicket(entry)  # it keeps the model loaded until that has its name
            try:
                if name in registry.entries or (entry.spec or {}).get("preload", True):
                    await registry.acquire(ticket)
                old = registry.assign(name, entry)
            except BaseException as error:
                registry.retire(entry)
                if isinstance(error, Problem):
                    raise lb.ModelLoadError(f"{name} was not loaded. {error}") from None
                raise
            finally:
                registry.release(ticket)
        await self._drained(old)

    async def remove(self, name: str) -> None:
        """Remove a model with its aliases, and wait for its requests. For an alias, remove only that."""
        async with self._turn(name):
            checks.choice("The name of the model to remove", name, self._registry.entries)
            old = self._registry.assign(name, None)
        await self._drained(old)

    @asynccontextmanager
    async def _turn(self, *names: str) -> AsyncIterator[None]:
        """Wait for the earlier changes to any of these names."""
        self._pending[mine := object()] = list(names)
        try:
            for change, theirs in self._pending.copy().items():
                if change is mine:
                    break
                while change in self._pending and any(name in theirs for name in names):
                    await asyncio.sleep(_POLL)
            yield
        finally:
            del self._pending[mine]

    async def _drained(self, old: Entry | None) -> None:
        if old:
            while self._registry.holds(old):
                await asyncio.sleep(_POLL)
            self._threads.forget(f"model {old.name}")
