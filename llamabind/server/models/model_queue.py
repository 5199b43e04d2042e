"""Tracks which requests use a model, which wait for one, and which models must make room. It has no thread.

- A ticket first waits, then uses its model, and then leaves. A model that has users stays loaded.
- Models are loaded in the order of their oldest waiting tickets. A later model goes ahead of the
  first only if it fits in memory that the first does not need.
- Models whose memory the first one needs are drained: their new requests wait.
- Once a model is loaded, all its waiting tickets become users at once, before it can drain again.
"""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any

from llamabind.server.models.model_entry import ModelEntry


class ModelState(Enum):
    """Whether a ticket is waiting for its model, using it, or neither."""

    OUTSIDE = auto()
    WAITING = auto()
    USING = auto()


class ModelTicket:
    """A claim on a model. It belongs to a request, or to the server when it preloads or reloads a model."""

    def __init__(self, entry: ModelEntry, for_request: bool = True, caller: object = None) -> None:
        self.entry, self.for_request, self.caller = entry, for_request, caller
        self.state = ModelState.OUTSIDE
        self.model: Future[Any] = Future()
        self.model.set_running_or_notify_cancel()  # only `ModelQueue.leave` withdraws a ticket

    @property
    def due_at(self) -> float:
        return self.entry.retry_at(self.for_request)


class ModelQueue:
    """The queue of requests whose models are not loaded, in order of arrival."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self.entries: list[ModelEntry] = []  # including unnamed and retired ones
        self.waiting: list[ModelTicket] = []

    def waiters(self, entry: ModelEntry) -> list[ModelTicket]:
        return [ticket for ticket in self.waiting if ticket.entry is entry]

    def join(self, ticket: ModelTicket) -> None:
        ticket.state = ModelState.WAITING
        self.waiting.append(ticket)

    def leave(self, ticket: ModelTicket) -> None:
        if ticket.state is ModelState.WAITING:
            self.waiting.remove(ticket)
        elif ticket.state is ModelState.USING:
            ticket.entry.users.remove(ticket.caller)
            ticket.entry.last_used = time.monotonic()
        ticket.state = ModelState.OUTSIDE

    def admit(self, entry: ModelEntry) -> None:
        for ticket in self.waiters(entry):
            self.leave(ticket)
            if ticket.for_request:
                ticket.state = ModelState.USING
                entry.users.append(ticket.caller)
            ticket.model.set_result(entry.model)

    def refuse(self, entry: ModelEntry, error: BaseException) -> None:
        for ticket in self.waiters(entry):
            self.leave(ticket)
            ticket.model.set_exception(error)

    def reschedule(self) -> None:
        """Call this after any change. It chooses the models to drain, and admits the tickets that can run."""
        while (wanted := self.waiting_models()) and _available(wanted[0]):
            self.admit(wanted[0])
        victims = self._victims(wanted[0]) if wanted else []
        for entry in self.entries:
            entry.draining = entry in victims
        for entry in wanted:
            if _available(entry) and not entry.draining:
                self.admit(entry)

    def waiting_models(self) -> list[ModelEntry]:
        """The models that tickets wait for, in order. One that is backing off after a failed load is skipped."""
        now = time.monotonic()
        return list(dict.fromkeys(ticket.entry for ticket in self.waiting if ticket.due_at <= now))

    def drained(self) -> ModelEntry | None:
        """Return a model to unload, but only once all draining ones are idle: the waiter may still disconnect."""
        draining = [entry for entry in self.entries if entry.draining]
        if draining and all(entry.open and not entry.users for entry in draining):
            return draining[0]
        return None

    def fits(self, entry: ModelEntry) -> bool:
        """Whether a waiting model can be loaded now, without delaying the first one."""
        if self._budget is None:
            return True
        resident, first = self._resident(), self.waiting_models()[0]
        if _total([*resident, entry]) > self._budget:
            return False
        staying = [other for other in resident if not other.draining]
        return _total({*staying, first, entry}) <= self._budget

    def _resident(self) -> list[ModelEntry]:
        return [entry for entry in self.entries if entry.spec and (entry.open or entry.loading)]

    def _victims(self, entry: ModelEntry) -> list[ModelEntry]:
        if self._budget is None or entry.size is None or entry.loading:
            return []
        resident = self._resident()
        shortage = _total([*resident, entry]) - self._budget
        # Among busy models, prefer those already draining. Otherwise none would ever become idle.
        resident.sort(key=lambda e: (bool(e.users) or e.loading, not e.draining, e.last_used))
        victims: list[ModelEntry] = []
        for other in resident:
            if _total(victims) < shortage:
                victims.append(other)
        for other in victims[::-1]:  # unloading a large model may spare a small one
            if _total(victims) - _total([other]) >= shortage:
                victims.remove(other)
        return victims


def _available(entry: ModelEntry) -> bool:
    """A caller's own model is handed out even when closed, since waiting would not reopen it."""
    return entry.open or entry.spec is None


def _total(entries: Iterable[ModelEntry]) -> int:
    return sum(entry.size or 0 for entry in entries)
