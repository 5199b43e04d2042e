"""The configured models: loaded on first use, and unloaded when idle or in the way."""

import asyncio
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.engine.isolation.engine import EngineOptions
from llamabind.runtime.lifetime import Handle
from llamabind.server import loading
from llamabind.server.problems import Problem

_logger = logging.getLogger("llamabind.server")
_PATIENCE = 30  # seconds to wait for a busy model to make room


@dataclass(eq=False)
class Entry:
    name: str
    spec: dict[str, Any] | None  # None for an object that the caller owns
    model: Any = None
    size: int = 0
    users: int = 0
    last_used: float = 0
    loading: "Future[None] | None" = field(default=None)


class Registry:
    def __init__(
        self, models: Mapping[str, Any], budget: int | None, idle: float | None, max_requests: int
    ) -> None:
        if not isinstance(models, Mapping) or not models:
            raise checks.wrong_type("models", models, "a dict of name to model, with at least one")
        self.entries = {name: _entry(name, model) for name, model in models.items()}
        self._budget, self._idle, self._max_requests = budget, idle, max_requests
        self._changed = threading.Condition()
        self._loader = ThreadPoolExecutor(1, "llamabind-loader")  # starts no thread until used
        self._preloads: list[Future[None]] | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        """Not in the constructor, which may run before a fork."""
        with self._changed:
            if self._preloads is not None:
                return
            self._closed.clear()
            specs = [(e, e.spec) for e in self.entries.values() if e.spec]
            self._preloads = [
                self._loader.submit(loading.verify, spec)
                for _, spec in specs
                if spec.get("sha256") and not spec.get("preload")
            ]
            self._preloads += [
                self._load_soon(entry) for entry, spec in specs if spec.get("preload")
            ]
        for future in self._preloads:
            future.add_done_callback(_report)
        if self._idle is not None:
            threading.Thread(
                target=self._unload_idle, args=[self._idle], name="llamabind-idle", daemon=True
            ).start()

    @property
    def ready(self) -> bool:
        given_open = all(
            not entry.model.closed for entry in self.entries.values() if not entry.spec
        )
        return given_open and all(f.done() and not f.exception() for f in self._preloads or ())

    def find(self, name: str) -> Entry:
        if name not in self.entries:
            raise Problem(
                404,
                f"There is no model {checks.show(name)}. See /v1/models.",
                "model_not_found",
                "model",
            )
        return self.entries[name]

    def hold(self, entry: Entry) -> None:
        with self._changed:
            if entry.users >= self._max_requests:
                raise Problem(
                    429, f"{entry.name} has {entry.users} requests. Try again later.", "overloaded"
                )
            entry.users += 1

    async def model(self, entry: Entry) -> Any:
        """The held entry's model."""
        with self._changed:
            pending = None if entry.model else self._load_soon(entry)
        if pending:
            await asyncio.shield(asyncio.wrap_future(pending))
        return entry.model

    def release(self, entry: Entry) -> None:
        with self._changed:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        for entry in self.entries.values():  # behind any load in progress
            self._loader.submit(self._unload, entry).result()
        self._preloads = None

    def _load_soon(self, entry: Entry) -> "Future[None]":
        if entry.loading is None or entry.loading.done():
            entry.loading = self._loader.submit(self._load, entry)
        return entry.loading

    def _load(self, entry: Entry) -> None:
        assert entry.spec
        try:
            if self._budget is not None:
                entry.size = entry.size or loading.size(entry.spec)
                self._make_room(entry, self._budget)
            model = loading.load(entry.spec)
        except lb.InvalidInputError as error:  # the operator's input, not the client's
            raise lb.ModelLoadError(str(error)) from error
        with self._changed:
            entry.model, entry.last_used = model, time.monotonic()

    def _make_room(self, entry: Entry, budget: int) -> None:
        if entry.size > budget:
            raise lb.BackendError(
                f"{entry.name} needs {entry.size >> 20} MiB, over the budget of {budget >> 20} MiB."
            )
        deadline = time.monotonic() + _PATIENCE
        while True:
            with self._changed:
                loaded = [e for e in self.entries.values() if e.spec and e.model]
                if sum(e.size for e in loaded) + entry.size <= budget:
                    return
                victim = min(
                    (e for e in loaded if not e.users), key=lambda e: e.last_used, default=None
                )
                if not victim and not self._changed.wait(deadline - time.monotonic()):
                    raise lb.OverloadedError(
                        f"Other models are using the memory that {entry.name} needs."
                    )
            if victim:
                self._unload(victim)

    def _unload(self, entry: Entry) -> None:
        with self._changed:
            if not (entry.spec and entry.model) or entry.users:
                return
            model, entry.model = entry.model, None
        model.close()

    def _unload_idle(self, idle: float) -> None:
        while not self._closed.wait(min(5, idle / 4)):
            for entry in self.entries.values():
                if time.monotonic() - entry.last_used > idle:
                    self._unload(entry)


def _report(preload: "Future[None]") -> None:
    if error := preload.exception():
        _logger.error("A model did not load: %s", error)


def _entry(name: str, model: Any) -> Entry:
    checks.c_string("A model's name", name)
    if isinstance(model, Handle):
        if not isinstance(model, lb.Engine | lb.IsolatedEngine | lb.Embedder | lb.Reranker):
            raise checks.wrong_type(name, model, "an engine, an Embedder, a Reranker or a source")
        return Entry(name, None, model)
    spec = dict(model) if isinstance(model, Mapping) else {"source": model}
    checks.path(f"The source of {name}", spec.get("source"))
    for key in spec:
        checks.choice(
            f"An option of {name}",
            key,
            ["source", "preload", "isolated", *EngineOptions.__annotations__],
        )
    return Entry(name, spec)
