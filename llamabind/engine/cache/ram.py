"""The tier in RAM. Only the worker changes it."""

from llamabind.engine.cache.saved import MAX_SEQUENCES, Saved
from llamabind.runtime import host

MAX_DEFAULT = 8 << 30


def default_limit() -> int:
    return min(MAX_DEFAULT, (host.available_memory() or 0) // 4)


class Ram:
    """Sequences up to `limit` bytes, the least recently used first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self.sequences: list[Saved] = []

    def room(self) -> int:
        """What it may hold now. Others may have taken the memory that was free at the start."""
        free = host.available_memory()
        return self.limit if free is None else min(self.limit, (self.size + free) // 2)

    def add(self, saved: Saved) -> list[Saved]:
        """Returns those that it evicted. One that could never fit displaces nothing."""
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

    def touch(self, saved: Saved) -> None:
        self.sequences.remove(saved)
        self.sequences.append(saved)

    def remove(self, saved: Saved) -> None:
        if saved in self.sequences:
            self.sequences.remove(saved)
            self.size -= saved.size
