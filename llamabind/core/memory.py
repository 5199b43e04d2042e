"""`Context.memory`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from llamabind import checks
from llamabind.core.sequences import Sequences
from llamabind.errors import InvalidInputError


class Memory:
    """The sequences in a context's KV cache. Positions count tokens from 0."""

    def __init__(self, use: Callable[[], AbstractContextManager[Sequences]]) -> None:
        self._use = use

    def tokens(self, seq: int = 0) -> list[int]:
        """The tokens that a sequence holds."""
        with self._use() as held:
            return list(held.tokens[check_seq(held, seq)])

    def remove(
        self, seq: int = 0, start: int = 0, end: int | None = None, *, shift: bool = False
    ) -> None:
        """Remove the tokens from `start` up to `end`, which defaults to the last.

        Tokens after `end` move up, and are evaluated again by the next decode. `shift=True` moves
        their cache instead, which is quick but keeps a trace of what was removed.
        """
        with self._use() as held:
            length = len(held.tokens[check_seq(held, seq)])
            end = length if end is None else checks.integer("end", end, 0, length)
            start = checks.integer("start", start, 0, end)
            (held.shift if checks.flag("shift", shift) else held.remove)(seq, start, end)

    def copy(self, source: int, target: int, end: int | None = None) -> None:
        """Replace sequence `target` with the first `end` tokens of `source`, sharing their cache."""
        with self._use() as held:
            if check_seq(held, source) == check_seq(held, target):
                raise InvalidInputError("source and target must be different sequences.")
            length = len(held.tokens[source])
            held.copy(
                source, target, length if end is None else checks.integer("end", end, 0, length)
            )

    def keep(self, seq: int) -> None:
        """Empty every sequence but this one."""
        with self._use() as held:
            for other in set(range(len(held.tokens))) - {check_seq(held, seq)}:
                held.remove(other, 0, len(held.tokens[other]))

    def clear(self) -> None:
        """Empty every sequence."""
        with self._use() as held:
            for seq, tokens in enumerate(held.tokens):
                held.remove(seq, 0, len(tokens))


def check_seq(held: Sequences, seq: int) -> int:
    return checks.integer(f"A sequence (n_seq is {len(held.tokens)})", seq, 0, len(held.tokens) - 1)
