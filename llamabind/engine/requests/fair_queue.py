"""The order in which requests are prepared and admitted.

Callers take turns, and a priority orders only its own caller's requests. The oldest request is passed
a limited number of times, so none waits forever.
"""

import itertools
from bisect import insort
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

MAX_DELAYS = 16
_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    """A request's place in the queue, which all of its jobs share."""

    priority: int = 0
    caller: str = ""
    arrival: int = field(default_factory=_arrivals.__next__)
    delays: int = 0  # how often it was preempted, or passed while it was the oldest

    @property
    def overdue(self) -> bool:
        return self.delays >= MAX_DELAYS


def is_full(limit: int, callers: Sequence[object], caller: object) -> bool:
    """Whether to refuse a request. `callers` has the caller of each open one.

    A caller with less than an equal share may go over the limit, so that nobody can shut it out.
    """
    return len(callers) >= limit and callers.count(caller) >= limit // len({*callers, caller})


class _Ticketed(Protocol):
    ticket: Ticket


T = TypeVar("T", bound=_Ticketed)


class FairQueue(Generic[T]):
    """Items that wait for their turn. It is not thread-safe."""

    def __init__(self) -> None:
        self.items: list[T] = []  # oldest first
        self.ahead: list[T] = []  # those that go before all others
        self._callers: dict[str, list[T]] = {}  # in the order of their turns

    def add(self, item: T, *, ahead: bool = False) -> None:
        insort(self.items, item, key=lambda each: each.ticket.arrival)
        line = self.ahead if ahead else self._callers.setdefault(item.ticket.caller, [])
        insort(line, item, key=lambda each: (each.ticket.priority, each.ticket.arrival))

    def first(self, running: Counter[str]) -> T:
        """The item whose turn it is. The caller with the fewest `running` requests goes first."""
        if self.ahead:
            return self.ahead[0]
        if self.items[0].ticket.overdue:
            return self.items[0]
        return self._callers[min(self._callers, key=running.__getitem__)][0]

    def take(self, item: T) -> None:
        if item in self.ahead:
            self.ahead.remove(item)
        else:
            self._callers[item.ticket.caller].remove(item)
            self.end_turn(item.ticket.caller)
            if item is not self.items[0]:
                self.items[0].ticket.delays += 1
        self.items.remove(item)

    def end_turn(self, caller: str) -> None:
        if line := self._callers.pop(caller, None):
            self._callers[caller] = line

    def withdraw(self, unwanted: Callable[[T], bool]) -> list[T]:
        """Take some items out, and return them."""
        gone = dict.fromkeys(filter(unwanted, self.items))
        for line in (self.items, self.ahead, *self._callers.values()):
            line[:] = [item for item in line if item not in gone]
        self._callers = {caller: line for caller, line in self._callers.items() if line}
        return list(gone)
