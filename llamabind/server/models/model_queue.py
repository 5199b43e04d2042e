"""Who uses a model now, who waits, and which models must make room. It starts no thread.

- A ticket waits, then is a user of its model, then has left. A model with users stays loaded.
- Models get their turns in the order of their first waiters. A later one is loaded ahead of the
  first only into memory that the first does not need.
- The models that are in the first one's way drain: their new requests wait.
- When a model's turn comes, all its waiters become users at once, before it can drain again.
"""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any

from llamabind.server.models.model_entry import Entry


class ModelState(Enum):
    """Where a request stands with its model."""

    OUTSIDE = auto()
    WAITING = auto()
    USING = auto()


class ModelTicket:
    """A claim on a model: a request's, or else the server's own wish to have it loaded."""

    def __init__(self, entry: Entry, for_request: bool = True) -> None:
        self.entry, self.for_request = entry, for_request
        self.state = ModelState.OUTSIDE
        self.model: Future[Any] = Future()
        self.model.set_running_or_notify_cancel()  # only `Turns.leave` withdraws a ticket

    @property
    def due_at(self) -> float:
        return self.entry.retry_at(self.for_request)


class Turns:
    """The queue of requests whose models are not loaded, in order of arrival."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self.entries: list[Entry] = []  # also those that have no name yet, or none any more
        self.waiting: list[ModelTicket] = []

    def waiters(self, entry: Entry) -> list[ModelTicket]:
        return [ticket for ticket in self.waiting if ticket.entry is entry]

    def join(self, ticket: ModelTicket) -> None:
        ticket.state = ModelState.WAITING
        self.waiting.append(ticket)

    def leave(self, ticket: ModelTicket) -> None:
        if ticket.state is ModelState.WAITING:
            self.waiting.remove(ticket)
        elif ticket.state is ModelState.USING:
            ticket.entry.users -= 1
            ticket.entry.last_used = time.monotonic()
        ticket.state = ModelState.OUTSIDE

    def admit(self, entry: Entry) -> None:
        for ticket in self.waiters(entry):
            self.leave(ticket)
            if ticket.for_request:
                ticket.state = ModelState.USING
                entry.users += 1
            ticket.model.set_result(entry.model)

    def refuse(self, entry: Entry, error: BaseException) -> None:
        for ticket in self.waiters(entry):
            self.leave(ticket)
            ticket.model.set_exception(error)

    def settle(self) -> None:
        """After any change: choose the models that drain, and admit whoever need not wait."""
        while (line := self.line()) and _available(line[0]):
            self.admit(line[0])
        victims = self._victims(line[0]) if line else []
        for entry in self.entries:
            entry.draining = entry in victims
        for entry in line:
            if _available(entry) and not entry.draining:
                self.admit(entry)

    def line(self) -> list[Entry]:
        """The models that are waited for, in order. One that is backing off holds up no other."""
        now = time.monotonic()
        return list(dict.fromkeys(ticket.entry for ticket in self.waiting if ticket.due_at <= now))

    def drained(self) -> Entry | None:
        """A model to unload. None is, until all are idle: the waiter may yet withdraw."""
        draining = [entry for entry in self.entries if entry.draining]
        if draining and all(entry.open and not entry.users for entry in draining):
            return draining[0]
        return None

    def fits(self, entry: Entry) -> bool:
        """Whether a model in the line can be loaded now, without delaying the first one."""
        if self._budget is None:
            return True
        resident, first = self._resident(), self.line()[0]
        if _total([*resident, entry]) > self._budget:
            return False
        staying = [other for other in resident if not other.draining]
        return _total({*staying, first, entry}) <= self._budget

    def _resident(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.spec and (entry.open or entry.loading)]

    def _victims(self, entry: Entry) -> list[Entry]:
        if self._budget is None or entry.size is None or entry.loading:
            return []
        resident = self._resident()
        shortage = _total([*resident, entry]) - self._budget
        # Those that drain already come before other busy ones, or none would ever become idle.
        resident.sort(key=lambda e: (e.users > 0 or e.loading, not e.draining, e.last_used))
        victims: list[Entry] = []
        for other in resident:
            if _total(victims) < shortage:
                victims.append(other)
        for other in victims[::-1]:  # a large model can make a small one's memory unnecessary
            if _total(victims) - _total([other]) >= shortage:
                victims.remove(other)
        return victims


def _available(entry: Entry) -> bool:
    """A caller's own model is handed out even when closed, since waiting would not reopen it."""
    return entry.open or entry.spec is None


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.size or 0 for entry in entries)
