"""The prefix cache: it tracks the tokens in each sequence of the KV cache, and holds no native handle.

A model that `needs_checkpoints` (sliding-window, recurrent or hybrid) overwrites its state as it runs,
so it cannot rewind. It resumes only at the end of a sequence, or at a checkpoint of that state.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from llamabind.tokens import common_length, distinct_cells, position

MAX_CHECKPOINT_BYTES = 1 << 30
MAX_CHECKPOINTS = 8  # in a slot


class KVCache(Protocol):
    """The KV cache operations that `Runner` provides."""

    n_seq: int
    needs_checkpoints: bool
    recurrent: bool

    def share(self, source: int, target: int) -> None: ...
    def length(self, seq: int) -> int: ...
    def truncate(self, seq: int, length: int) -> int: ...
    def snapshot(self, seq: int, *, partial: bool = False) -> Any: ...
    def restore(self, seq: int, data: Any, *, partial: bool = False) -> bool: ...


class Scope(NamedTuple):
    """A cache namespace. Requests share cached tokens only if their scopes are equal."""

    name: Hashable = ""
    adapter_set: tuple[tuple[str, float], ...] = ()  # its LoRA adapters

    @property
    def private(self) -> bool:
        """Whether it belongs to one request, and is dropped when that request ends."""
        return not isinstance(self.name, str)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "blend": self.adapter_set}  # saved files use these keys

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Scope":
        adapter_set = tuple((str(key), float(scale)) for key, scale in stored["blend"])
        return cls(str(stored["name"]), adapter_set)


def resumable(wanted: int, held: int, checkpoints: Iterable[int]) -> int:
    """How many of a sequence's first `wanted` tokens a model that `needs_checkpoints` can reuse."""
    return wanted if wanted == held else max((at for at in checkpoints if at <= wanted), default=0)


@dataclass(eq=False)
class Slot:
    """A sequence in the KV cache, and the tokens that it holds."""

    seq: int
    tokens: list[int] = field(default_factory=list)
    scope: Scope = field(default_factory=Scope)
    checkpoints: dict[int, Sized] = field(default_factory=dict)
    busy: bool = False
    used: int = 0  # the cache's clock at its last use; 0 while it is empty


class Match(NamedTuple):
    """The result of looking up a list of tokens in the cache."""

    slot: Slot | None
    usable: int  # how many tokens can be reused from that slot
    common: int  # the longest prefix that any slot shares with them, reusable or not


class PrefixCache:
    """Manages the slots. Idle slots keep their tokens, and the least recently used is evicted first."""

    def __init__(self, kv_cache: KVCache, n_scratch: int = 0) -> None:
        """The last `n_scratch` slots keep no prefix, so that scratch work always finds one empty."""
        self.kv_cache = kv_cache
        self.slots = [Slot(seq) for seq in range(kv_cache.n_seq)]
        self._keeping = self.slots[: kv_cache.n_seq - n_scratch]
        self._clock = itertools.count(1)
        self.on_evict: Callable[[Slot], None] = lambda slot: None  # before its tokens are evicted
        self.on_release: Callable[[Slot], None] = lambda slot: None

    def match(self, tokens: list[int], limit: int, scope: Scope, but: Slot | None = None) -> Match:
        """Find the slot with the longest reusable prefix of `tokens`, up to `limit` tokens."""
        best, usable, common = None, 0, 0
        for slot in self.slots:
            if slot.scope != scope or slot is but:
                continue
            length = min(limit, common_length(slot.tokens, tokens))
            if not length:
                continue
            common = max(common, length)
            if self.kv_cache.needs_checkpoints:
                length = resumable(length, len(slot.tokens), slot.checkpoints)
            # On a tie, prefer a slot that can be continued in place, since that needs no copy.
            in_place = length == len(slot.tokens) and not slot.busy
            if length > usable or (length == usable and in_place):
                best, usable = slot, length
        return Match(best, usable, common)

    def take(
        self, source: Slot | None, length: int, scope: Scope, scratch: bool = False
    ) -> Slot | None:
        """Claim a slot with the first `length` tokens of `source`. If copying fails, the slot is empty.

        For `scratch` work it evicts nothing. Returns None if no slot is available.
        """
        in_place = source and not (scratch or source.busy) and length == len(source.tokens)
        if source:
            source.used = next(self._clock)
        slot = source if in_place else self._free_slot(scratch)
        if slot is None:
            return None
        if slot.tokens and not in_place:
            self.on_evict(slot)
        if not source:
            self.clear(slot)
        elif not in_place:
            self._rewind(source, slot, length, self._state_at(source, length))
        slot.scope, slot.busy = scope, True
        return slot

    def _free_slot(self, scratch: bool) -> Slot | None:
        if scratch:
            return next((s for s in reversed(self.slots) if not (s.busy or s.tokens)), None)
        return min((s for s in self._keeping if not s.busy), key=lambda s: s.used, default=None)

    def _state_at(self, slot: Slot, length: int) -> Sized | None:
        """For a model that `needs_checkpoints`, the state to restore in order to resume at `length`."""
        if not self.kv_cache.needs_checkpoints:
            return None
        if length < len(slot.tokens):
            return slot.checkpoints[length]
        # Copy even at the end, because shared cells would stay pinned in the small sliding-window cache.
        state: Sized = self.kv_cache.snapshot(slot.seq, partial=True)
        return state

    def _rewind(self, source: Slot, slot: Slot, length: int, state: Sized | None) -> None:
        kv_cache = self.kv_cache
        if slot is not source:
            kv_cache.share(source.seq, slot.seq)
        slot.tokens = source.tokens[:length]
        slot.checkpoints = {at: data for at, data in source.checkpoints.items() if at <= length}
        restored = state is None or kv_cache.restore(slot.seq, state, partial=True)
        if not restored or not kv_cache.truncate(slot.seq, position(slot.tokens, length)):
            self.clear(slot)

    def release(self, slot: Slot) -> None:
        slot.busy = False
        slot.used = next(self._clock) if slot.tokens else 0
        self.on_release(slot)

    def restore(
        self, tokens: list[int], scope: Scope, state: Any, checkpoints: Mapping[int, Any]
    ) -> bool:
        """Put a saved sequence into an idle slot, evicting others until it fits."""
        if not (slot := self.take(None, 0, scope)):
            return False
        try:
            while not self.kv_cache.restore(slot.seq, state):
                if not self.evict():
                    return False
            if self.kv_cache.length(slot.seq) != position(tokens, len(tokens)):
                self.clear(slot)
                return False
            slot.tokens, slot.checkpoints = list(tokens), dict(checkpoints)
            self._bound_checkpoints(slot)
            return True
        finally:
            self.release(slot)

    def busy_cells(self) -> int:
        """A lower bound on the number of cells that the busy slots hold."""
        return distinct_cells(slot.tokens for slot in self.slots if slot.busy)

    def evict_slot(self, slot: Slot) -> None:
        """Offer a slot's tokens to the RAM and disk tiers, and then clear it."""
        self.on_evict(slot)
        self.clear(slot)

    def clear(self, slot: Slot) -> None:
        self.kv_cache.truncate(slot.seq, 0)
        slot.tokens, slot.checkpoints, slot.used = [], {}, 0

    def repair(self, slot: Slot) -> None:
        """Undo what a failed step added. A recurrent state returns to its last checkpoint."""
        if not self.kv_cache.recurrent:
            if not self.kv_cache.truncate(slot.seq, position(slot.tokens, len(slot.tokens))):
                self.clear(slot)
        elif slot.checkpoints:
            latest = max(slot.checkpoints)
            self._rewind(slot, slot, latest, slot.checkpoints[latest])
        else:
            self.clear(slot)

    def evict(self) -> bool:
        """Free the least recently used idle slot, if there is one."""
        idle = [slot for slot in self.slots if slot.tokens and not slot.busy]
        if idle:
            self.evict_slot(min(idle, key=lambda slot: slot.used))
        return bool(idle)

    def evict_idle(self) -> int:
        """Evict every idle prefix that no open request owns, and return how many cells that freed."""
        idle = [s for s in self.slots if s.tokens and not (s.busy or s.scope.private)]
        if not idle:
            return 0
        before = self._cells()
        for slot in sorted(idle, key=lambda slot: slot.used):
            self.evict_slot(slot)
        return before - self._cells()

    def _cells(self) -> int:
        scopes = {slot.scope for slot in self.slots}
        return sum(
            distinct_cells(slot.tokens for slot in self.slots if slot.scope == scope)
            for scope in scopes
        )

    def compact(self, slot: Slot) -> None:
        """Move the only non-empty sequence to the start of the KV cache. On failure, it is cleared."""
        state = self.kv_cache.snapshot(slot.seq)
        self.kv_cache.truncate(slot.seq, 0)
        if not self.kv_cache.restore(slot.seq, state):
            self.clear(slot)

    def forget(self, scope: Scope) -> None:
        for slot in self.slots:
            if slot.scope == scope and not slot.busy:
                self.clear(slot)

    def checkpoint(self, slot: Slot) -> None:
        slot.checkpoints[len(slot.tokens)] = self.kv_cache.snapshot(slot.seq, partial=True)
        if len(slot.checkpoints) > MAX_CHECKPOINTS:
            second = sorted(slot.checkpoints)[1]  # the first is often a system prompt's
            del slot.checkpoints[second]
        self._bound_checkpoints(slot)

    def _bound_checkpoints(self, newest: Slot) -> None:
        for victim in sorted(self.slots, key=lambda s: (s is newest, s.busy, s.used)):
            while victim.checkpoints and self._checkpoint_bytes() > MAX_CHECKPOINT_BYTES:
                del victim.checkpoints[min(victim.checkpoints)]

    def _checkpoint_bytes(self) -> int:
        # Slots that share a prefix share its checkpoints.
        sizes = {id(data): len(data) for slot in self.slots for data in slot.checkpoints.values()}
        return sum(sizes.values())
