"""Loads models on first use or after they die, and unloads them when idle or when memory is needed.

The loader thread does all the slow work, one job at a time and outside the lock. It runs only while
there is a job to do or to wait for. Every public method except `close` is safe on an event loop.

A model that is replaced or removed is retired: it takes no new requests, and is closed after its last.
"""

import asyncio
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.engine.requests.fair_queue import is_full
from llamabind.protocols.problems import Problem
from llamabind.runtime.threads import raisable
from llamabind.server.models import loading
from llamabind.server.models.model_entry import ModelEntry, configure
from llamabind.server.models.model_queue import ModelQueue, ModelTicket

_logger = logging.getLogger("llamabind.server")
LONGEST_WAIT = 300.0  # seconds that a request waits for busy models to make room
_PROBE_WAIT = 0.5  # seconds that a readiness check waits for child processes
_TICK = 0.25  # seconds between the loader's checks of backoff delays and idle times


class Registry:
    """Gives requests their models, and loads and unloads those on a background thread."""

    def __init__(
        self,
        models: Mapping[str, Any],
        budget: int | None,
        idle: float | None,
        max_requests: int,
        on_unload: Callable[[str, Any], None],
    ) -> None:
        if not isinstance(models, Mapping):
            raise checks.wrong_type("models", models, "a dict of name to model")
        # By name and by alias. It is replaced and never changed, so it can be read without the lock.
        self.entries = {name: configure(name, model) for name, model in models.items()}
        self._budget, self._idle, self._max_requests = budget, idle, max_requests
        self._queue, self._on_unload = ModelQueue(budget), on_unload
        self._to_verify: set[ModelEntry] = set()
        self._changed = threading.Condition()
        self._loader: threading.Thread | None = None
        self._started = self._closing = False
        for entry in list(self.entries.values()):
            self.add(entry)
            self.entries |= dict.fromkeys(entry.aliases or (), entry)

    def start(self) -> None:
        """Begin preloading. The constructor cannot do this, because it may run before a fork."""
        with self._changed:
            if self._started:
                return
            self._started = True
            for entry in self.entries.values():
                if entry.spec and entry.model is None:
                    entry.missing = bool(entry.spec.get("preload"))
                    entry.unverified = bool(entry.spec.get("sha256"))
            self._start_recovery()

    async def ready(self) -> bool:
        """Whether all models are ready. It also starts recovery, since an unready server gets no requests."""
        with self._changed:
            self._start_recovery()
            probes = [entry.probe for entry in self.entries.values() if entry.probe]
            for probe in probes:
                probe.ask()
        deadline = time.monotonic() + _PROBE_WAIT
        while any(probe.pending for probe in probes) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        with self._changed:
            return all(entry.ready for entry in self.entries.values())

    def find(self, name: str) -> ModelEntry:
        entries = self.entries
        if entry := entries.get(name) or entries.get(name.removesuffix(":latest")):
            return entry
        similar = {entry for key, entry in entries.items() if _folded(key) == _folded(name)}
        if len(similar) != 1:
            raise _not_found(name)
        return similar.pop()

    def add(self, entry: ModelEntry) -> None:
        """Register a model so that it can be loaded. Requests reach it only after `assign`."""
        with self._changed:
            for alias in entry.aliases or ():
                if (other := self.entries.get(alias)) and other.name != entry.name:
                    raise lb.InvalidInputError(
                        f"{alias} cannot be an alias of {entry.name}, because it already names the "
                        f"model {other.name}. Choose another alias, or remove that name first."
                    )
            self._queue.entries.append(entry)

    def assign(self, name: str, entry: ModelEntry | None) -> ModelEntry | None:
        """Point a name at a model, or remove it with None. Return the model that this retires, if any."""
        with self._changed:
            entries = dict(self.entries)
            old = entries[name] if name in entries and entries[name].name == name else None
            if entry is None:
                entries.pop(name, None)
            else:
                inherited = [alias for alias, other in entries.items() if other is old]
                aliases = inherited if entry.aliases is None else entry.aliases
                entries |= dict.fromkeys([name, *aliases], entry)
            self.entries = {key: other for key, other in entries.items() if other is not old}
            if old:
                old.successor = entry
                self.retire(old)
            return old

    def retire(self, entry: ModelEntry) -> None:
        with self._changed:
            entry.retired = True
            self._to_verify.discard(entry)
            for ticket in self._queue.waiters(entry):
                if not ticket.for_request:
                    self._queue.leave(ticket)
                elif entry.successor:
                    ticket.entry = entry.successor
            self._reschedule()

    def seconds_until_unloaded(self, entry: ModelEntry) -> float:
        """How long a loaded model will stay if no more requests come."""
        if self._idle is None or entry.spec is None:
            return math.inf
        return self._idle - (0 if entry.users else time.monotonic() - entry.last_used)

    def holds(self, entry: ModelEntry) -> bool:
        """Whether a retired model is still in use, or has yet to be closed."""
        with self._changed:
            return entry in self._queue.entries

    async def acquire(self, ticket: ModelTicket) -> Any:
        """Wait for the ticket's model and return it. Always `release` the ticket, even if this raises."""
        with self._changed:
            if self._closing:
                raise _shutting_down()
            while ticket.entry.successor:
                ticket.entry = ticket.entry.successor
            entry = ticket.entry
            if entry.retired:
                raise _not_found(entry.name)
            callers = entry.users + [t.caller for t in self._queue.waiters(entry) if t.for_request]
            if is_full(self._max_requests, callers, ticket.caller):
                raise Problem(
                    429,
                    f"{entry.name} has {len(callers)} requests, which fills its queue. Try again later.",
                    "overloaded",
                )
            self._queue.join(ticket)
            self._reschedule()
        if ticket.model.done():
            return ticket.model.result()
        model = asyncio.wrap_future(ticket.model)
        try:
            # Only a wait for busy models times out. A load or a download does not.
            while not (await asyncio.wait([model], timeout=LONGEST_WAIT))[0]:
                if any(other.draining and other.users for other in list(self._queue.entries)):
                    message = (
                        f"{entry.name} is waiting for memory that a long request is using. "
                        "Try again later."
                    )
                    raise Problem(503, message, "overloaded")
            return model.result()
        finally:
            model.cancel()

    def release(self, ticket: ModelTicket) -> None:
        with self._changed:
            self._queue.leave(ticket)
            self._reschedule()

    def close(self) -> None:
        """Unload all models. This waits for a load in progress, but not for requests."""
        with self._changed:
            self._closing, loader = True, self._loader
            for entry in self._queue.entries:
                self._queue.refuse(entry, _shutting_down())
            self._to_verify.clear()
            self._changed.notify_all()
        if loader:
            loader.join()
        with self._changed:
            models = [e.unload() for e in self._queue.entries if e.spec and e.model is not None]
        for model in models:
            model.close()
        with self._changed:
            self._started = self._closing = False
            self._reschedule()  # the loader has yet to forget the retired models

    def _start_recovery(self) -> None:
        if self._closing:
            return
        for entry in self.entries.values():
            if entry.missing or entry.dead:
                if all(ticket.for_request for ticket in self._queue.waiters(entry)):
                    self._queue.join(ModelTicket(entry, for_request=False))
            elif entry.unverified:
                self._to_verify.add(entry)
        self._reschedule()

    def _reschedule(self) -> None:
        self._queue.reschedule()
        if self._loader is None and self._has_work():
            loader = threading.Thread(target=self._run_loader, name="llamabind-loader", daemon=True)
            loader.start()
            self._loader = loader
        elif self._queue.waiting or self._finished():
            self._changed.notify_all()

    def _has_work(self) -> bool:
        if self._closing:
            return False
        loaded = any(entry.spec and entry.model is not None for entry in self.entries.values())
        may_expire = loaded and self._idle is not None
        return bool(self._queue.waiting or self._to_verify or may_expire or self._finished())

    def _finished(self) -> ModelEntry | None:
        """A retired model whose last request has ended."""
        idle = (entry for entry in self._queue.entries if entry.retired and not entry.users)
        return next((entry for entry in idle if not self._queue.waiters(entry)), None)

    def _run_loader(self) -> None:
        while True:
            with self._changed:
                if not self._has_work():
                    self._loader = None
                    return
                self._queue.reschedule()
                job = self._next_job()
                if job is None:
                    self._changed.wait(_TICK)
                    continue
            try:
                job()
            except Exception:  # this thread must survive, because all waiting requests depend on it
                _logger.exception("Closing a model failed")

    def _next_job(self) -> Callable[[], object] | None:
        """Choose what to do outside the lock, and record that it has begun."""
        now = time.monotonic()
        finished = self._finished()
        if unwanted := finished or self._queue.drained() or self._dead_or_idle(now):
            return functools.partial(self._close, unwanted, unwanted.unload(), bool(finished))
        for entry in self._queue.waiting_models():
            if entry.model is not None:
                continue
            if self._budget is not None and entry.size is None:
                return functools.partial(self._attempt, self._measure, entry)
            if self._queue.fits(entry):
                entry.loading = True
                return functools.partial(self._attempt, self._load, entry)
        for entry in list(self._to_verify):
            if not entry.unverified:
                self._to_verify.remove(entry)
            elif entry.retry_at(for_request=False) <= now:
                return functools.partial(self._attempt, self._verify, entry)
        return None

    def _dead_or_idle(self, now: float) -> ModelEntry | None:
        for entry in self._queue.entries:
            expired = self._idle is not None and now - entry.last_used > self._idle
            if entry.dead or (entry.spec and entry.open and not entry.users and expired):
                return entry
        return None

    def _close(self, entry: ModelEntry, model: Any, is_finished: bool) -> None:
        try:
            self._on_unload(entry.name, model)
            if entry.spec and model is not None:
                model.close()
        finally:
            if is_finished:
                with self._changed:
                    self._queue.entries.remove(entry)

    def _attempt(self, job: Callable[[ModelEntry], None], entry: ModelEntry) -> None:
        try:
            job(entry)
        except BaseException as error:  # a progress callback may raise anything
            _logger.error("Loading %s failed: %s", entry.name, error)
            reason = raisable(error)
            if not isinstance(error, Exception):  # it would cancel or exit the tasks that wait
                reason = lb.ModelLoadError(f"Loading was stopped by {type(error).__name__}.")
            if isinstance(error, lb.InvalidInputError):  # the operator's input, not the client's
                reason = lb.ModelLoadError(str(error))
            with self._changed:
                entry.failed()
                self._to_verify.discard(entry)
                self._queue.refuse(entry, reason)
                self._queue.reschedule()

    def _verify(self, entry: ModelEntry) -> None:
        assert entry.spec
        loading.verify(entry.spec)
        with self._changed:
            entry.unverified = False
            self._to_verify.discard(entry)

    def _measure(self, entry: ModelEntry) -> None:
        assert entry.spec
        assert self._budget is not None
        # In a shared budget, spare memory is kept for other models instead of a longer context or cache.
        is_shared = any(other.spec and other.name != entry.name for other in self.entries.values())
        chosen_options = loading.choose_context(entry.spec, 0 if is_shared else self._budget)
        size = loading.size(entry.spec | chosen_options)
        cache_ram = loading.cache_ram(entry.spec, 0 if is_shared else self._budget - size)
        size += cache_ram
        if size > self._budget:
            raise lb.BackendError(
                f"{entry.name} needs {size >> 20} MiB, over the budget of {self._budget >> 20} MiB. "
                "Raise memory_budget, or use a smaller n_ctx or model."
            )
        with self._changed:
            entry.size, entry.chosen_options = size, chosen_options | {"cache_ram": cache_ram}

    def _load(self, entry: ModelEntry) -> None:
        assert entry.spec
        chosen_options = (
            loading.choose_context(entry.spec, None)
            if self._budget is None
            else entry.chosen_options
        )
        model = loading.load(entry.spec | chosen_options)
        if isinstance(model, lb.Engine | lb.IsolatedEngine):
            _logger.info("%s is loaded, with a context of %d tokens.", entry.name, model.n_ctx)
        with self._changed:
            entry.loaded(model)
            self._queue.admit(entry)
            self._queue.reschedule()


def _folded(name: str) -> str:
    """To Ollama's clients, a name is the same in any case, and with or without its default tag."""
    return name.lower().removesuffix(":latest")


def _not_found(name: str) -> Problem:
    message = f"There is no model {checks.show(name)}. See /v1/models."
    return Problem(404, message, "model_not_found", "model")


def _shutting_down() -> Problem:
    return Problem(503, "The server is shutting down.")
