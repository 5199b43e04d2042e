"""`app.state.models`: adding, replacing and removing the models of a running app."""

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.protocols.problems import Problem
from llamabind.server.models import loading
from llamabind.server.models.model_entry import ModelEntry, configure
from llamabind.server.models.model_queue import ModelTicket
from llamabind.server.models.registry import Registry
from llamabind.server.threads import Threads

# Callers may be on different event loops, so they poll instead of sharing an asyncio lock.
_POLL_SECONDS = 0.02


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
            raise lb.ClosedError(f"The model for {name} is closed. Pass an open one, or a source.")
        async with self._in_order(name, *entry.aliases or ()):
            registry.start()
            registry.add(entry)
            ticket = ModelTicket(entry)  # keeps the model loaded until it is assigned its name
            try:
                if name in registry.entries or (entry.spec or {}).get("preload", True):
                    if entry.spec:  # download it here, since the loader does one job at a time
                        fetch = functools.partial(loading.kind, entry.spec)
                        await self._threads.run("download", 0, fetch, threads=8)
                    await registry.acquire(ticket)
                old = registry.assign(name, entry)
            except BaseException as error:
                registry.retire(entry)
                if isinstance(error, Problem | lb.InvalidInputError):
                    raise lb.ModelLoadError(f"{name} was not loaded. {error}") from None
                raise
            finally:
                registry.release(ticket)
        await self._wait_until_drained(old)

    async def remove(self, name: str) -> None:
        """Remove a model with its aliases, and wait for its requests. Given an alias, remove only the alias."""
        async with self._in_order(name):
            checks.choice("The name of the model to remove", name, self._registry.entries)
            old = self._registry.assign(name, None)
        await self._wait_until_drained(old)

    @asynccontextmanager
    async def _in_order(self, *names: str) -> AsyncIterator[None]:
        """Wait for the earlier changes to any of these names."""
        self._pending[mine := object()] = list(names)
        try:
            for change, theirs in self._pending.copy().items():
                if change is mine:
                    break
                while change in self._pending and any(name in theirs for name in names):
                    await asyncio.sleep(_POLL_SECONDS)
            yield
        finally:
            del self._pending[mine]

    async def _wait_until_drained(self, old: ModelEntry | None) -> None:
        if old:
            while self._registry.holds(old):
                await asyncio.sleep(_POLL_SECONDS)
            self._threads.forget(f"model {old.name}")
