"""The RAM tier. Only the worker changes it."""

from llamabind.engine.cache.saved import MAX_SEQUENCES, SavedSequence
from llamabind.runtime import host

MAX_DEFAULT = 8 << 30


def default_limit() -> int:
    return min(MAX_DEFAULT, (host.available_memory() or 0) // 4)


class RamTier:
    """Holds up to `limit` bytes of sequences, ordered from least to most recently used."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self.sequences: list[SavedSequence] = []

    def room(self) -> int:
        """The bytes that it may hold now. Memory that was free at startup may be in use by now."""
        free = host.available_memory()
        return self.limit if free is None else min(self.limit, (self.size + free) // 2)

    def add(self, saved: SavedSequence) -> list[SavedSequence]:
        """Return the sequences that this one evicts. One that is too large is dropped and evicts nothing."""
        room = self.room()
        if saved.size > room:
            return []
        self.sequences = [old for old in self.sequences if not old.is_outdated_by(saved)] + [saved]
        size, displaced = sum(each.size for each in self.sequences), []
        while size > room or len(self.sequences) > MAX_SEQUENCES:
            displaced.append(self.sequences.pop(0))
            size -= displaced[-1].size
        self.size = size
        return displaced

    def touch(self, saved: SavedSequence) -> None:
        self.sequences.remove(saved)
        self.sequences.append(saved)

    def remove(self, saved: SavedSequence) -> None:
        if saved in self.sequences:
            self.sequences.remove(saved)
            self.size -= saved.size
