"""A sequence that is stored outside the KV cache, and the cost of moving one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from llamabind.engine.cache.prefix_cache import Scope, resumable
from llamabind.tokens import common_length

MIN_TOKENS = 16  # fewer than these are not worth a copy
MAX_SEQUENCES = 1024  # in a tier, since each request is compared with all of them
_MEASURABLE = 1 << 20  # bytes; timing a smaller copy measures mostly overhead


class SavedContent(NamedTuple):
    """llama.cpp's state of a sequence, and its checkpoints, keyed by their length in tokens."""

    state: Any
    checkpoints: Mapping[int, Any]


@dataclass(eq=False)
class SavedSequence:
    """A sequence in the RAM or disk tier. One on disk has no `content` until it is read."""

    tokens: list[int]
    scope: Scope
    checkpoints: list[int]
    size: int  # in bytes
    content: SavedContent | None = None

    def is_outdated_by(self, newer: "SavedSequence") -> bool:
        shared = common_length(self.tokens, newer.tokens)
        return self.scope == newer.scope and len(self.tokens) - shared < MIN_TOKENS


S = TypeVar("S", bound=SavedSequence)


def longest(
    candidates: Iterable[S], tokens: list[int], limit: int, scope: Scope, needs_checkpoints: bool
) -> tuple[S | None, int]:
    """Return the candidate with the longest usable prefix of `tokens`, up to `limit`, and its length."""
    best, usable = None, 0
    for saved in candidates:
        if saved.scope == scope:
            length = min(limit, common_length(saved.tokens, tokens))
            if needs_checkpoints:
                length = resumable(length, len(saved.tokens), saved.checkpoints)
            if length > usable:
                best, usable = saved, length
    return best, usable


class Speed:
    """A moving average of a tier's transfer rate, in bytes per second."""

    def __init__(self, guess: float) -> None:
        self._rate = guess

    def record(self, size: int, seconds: float) -> None:
        if size >= _MEASURABLE and seconds > 0:
            self._rate = (self._rate + size / seconds) / 2

    def seconds(self, size: int) -> float:
        return size / self._rate

    def raise_estimate(self) -> None:
        """Call this when a tier is skipped as too slow, so that one slow copy does not disable it forever."""
        self._rate *= 1.05
