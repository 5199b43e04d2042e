"""`Context.memory`: reading and editing the sequences in a KV cache."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from llamabind import checks
from llamabind.core.sequences import Sequences
from llamabind.errors import InvalidInputError

T = TypeVar("T")


class Use(Protocol):
    """Runs a function with exclusive use of the context."""

    def __call__(self, work: Callable[[], T]) -> T: ...


class Memory:
    """The sequences in a context's KV cache. Positions count tokens from 0."""

    def __init__(self, use: Use, held: Sequences) -> None:
        self._use, self._held = use, held

    def tokens(self, seq: int = 0) -> list[int]:
        """The tokens that sequence `seq` holds."""
        return self._use(lambda: list(self._tokens(seq)))

    def remove(
        self, seq: int = 0, start: int = 0, end: int | None = None, *, shift: bool = False
    ) -> None:
        """Remove the tokens of sequence `seq` from `start` up to `end`, or by default to its end.

        The tokens after `end` close the gap, and the next decode evaluates them again. `shift=True`
        shifts their KV cache instead. That is faster, but the removed tokens still influence them.
        """

        def remove() -> None:
            last = self._end(seq, end)
            first = checks.integer("start", start, 0, last)
            edit = self._held.shift if checks.flag("shift", shift) else self._held.remove
            edit(seq, first, last)

        self._use(remove)

    def copy(self, source: int, target: int, end: int | None = None) -> None:
        """Replace sequence `target` with the first `end` tokens of `source`, sharing their cache."""

        def copy() -> None:
            if check_seq(self._held, source) == check_seq(self._held, target):
                raise InvalidInputError("source and target must be different sequences.")
            self._held.copy(source, target, self._end(source, end))

        self._use(copy)

    def keep(self, seq: int) -> None:
        """Empty every sequence but `seq`."""
        self._use(lambda: self._held.clear(but=check_seq(self._held, seq)))

    def clear(self) -> None:
        """Empty every sequence."""
        self._use(self._held.clear)

    def _tokens(self, seq: int) -> list[int]:
        return self._held.tokens[check_seq(self._held, seq)]

    def _end(self, seq: int, end: int | None) -> int:
        length = len(self._tokens(seq))
        return length if end is None else checks.integer("end", end, 0, length)


def check_seq(held: Sequences, seq: int) -> int:
    n_seq = len(held.tokens)
    return checks.integer(f"A sequence id (n_seq is {n_seq})", seq, 0, n_seq - 1)
