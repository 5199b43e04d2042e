"""Moves sequences between the KV cache, RAM and disk, when that is faster than evaluating them again.

It runs on the worker's thread. A sequence goes to disk as soon as its request ends, so that it
survives a killed process. It goes to RAM only when it is evicted from the KV cache.
"""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from llamabind.backend.runner import Runner
from llamabind.engine.cache.disk import DiskTier
from llamabind.engine.cache.folder import PrefixFile
from llamabind.engine.cache.prefix_cache import PrefixCache, Slot
from llamabind.engine.cache.ram import RamTier
from llamabind.engine.cache.saved import MIN_TOKENS, SavedContent, SavedSequence, Speed, longest
from llamabind.errors import BackendError, NativeError

if TYPE_CHECKING:
    from llamabind.engine.scheduler import Job

MIN_ON_DISK = 64  # tokens that a sequence must add to those on disk
GROWTH = 8  # 1/8 of a sequence must also be new, so that a chat is not written on every turn
_TIMED_STEP = 32  # tokens; a smaller step says little about a prompt's cost


class TierManager:
    """Stores the sequences that are evicted from the KV cache, and restores them."""

    def __init__(
        self, cache: PrefixCache, runner: Runner, ram: RamTier, disk: DiskTier | None
    ) -> None:
        self.ram, self.disk = ram, disk
        self._cache, self._runner, self._needs_checkpoints = cache, runner, runner.needs_checkpoints
        self._copying = Speed(2e9)
        self._token_seconds: float | None = None
        self._to_back_up: dict[Slot, None] = {}
        cache.on_evict, cache.on_release = self._keep, self._note_release

    def __enter__(self) -> None:
        if self.disk:
            self.disk.start()

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        """Flush to disk and wait. After a failure the KV cache may be corrupt, so it is not written."""
        try:
            if self.disk and failure is None:
                self._write_all(self.disk)
        finally:
            self.ram.sequences, self.ram.size = [], 0
            if self.disk:
                self.disk.close()

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= _TIMED_STEP:
            latest = seconds / tokens
            self._token_seconds = (latest + (self._token_seconds or latest)) / 2

    def _saving(self, tokens: int, size: int, speed: Speed) -> float:
        """The seconds saved by moving `size` bytes instead of evaluating `tokens` tokens."""
        if tokens < MIN_TOKENS:
            return 0
        # Until a prompt has been timed, assume that evaluating is slow.
        saving = tokens * (self._token_seconds or 1) - speed.seconds(size)
        if saving <= 0:
            speed.raise_estimate()
        return saving

    def _new_tokens(self, sequence: Slot | SavedSequence, held: Iterable[SavedSequence]) -> int:
        tokens = sequence.tokens
        return (
            len(tokens)
            - longest(held, tokens, len(tokens), sequence.scope, self._needs_checkpoints)[1]
        )

    # Out of the KV cache.

    def _keep(self, slot: Slot) -> None:
        self._to_back_up.pop(slot, None)
        if slot.scope.private or len(slot.tokens) < MIN_TOKENS:
            return
        for_disk = self._disk_wants(slot)
        for_ram = self._ram_wants(slot)
        if not (for_ram or for_disk) or not (saved := self._copy(slot)):
            return
        if self.disk and for_disk:
            self.disk.write(saved)
        for displaced in self.ram.add(saved) if for_ram else ():
            if self.disk and self._disk_wants(displaced):
                self.disk.write(displaced)

    def _ram_wants(self, slot: Slot) -> bool:
        if not self.ram.limit:
            return False
        length = len(slot.tokens)
        in_kv_cache = self._cache.match(slot.tokens, length, slot.scope, but=slot).usable
        new = min(length - in_kv_cache, self._new_tokens(slot, self.ram.sequences))
        if new < MIN_TOKENS:
            return False
        size = self._size(slot)  # it is copied twice, out and back
        return self._saving(new, 2 * size, self._copying) > 0 and size <= self.ram.room()

    def _disk_wants(self, sequence: Slot | SavedSequence, at_least: int = 0) -> bool:
        disk = self.disk
        if not disk or disk.is_busy:
            return False
        new = self._new_tokens(sequence, disk.sequences)
        if new < max(MIN_ON_DISK, at_least):
            return False
        size = sequence.size if isinstance(sequence, SavedSequence) else self._size(sequence)
        return disk.fits(size) and self._saving(new, size, disk.speed) > 0

    def _size(self, slot: Slot) -> int:
        return self._runner.snapshot_size(slot.seq) + sum(map(len, slot.checkpoints.values()))

    def _copy(self, slot: Slot) -> SavedSequence | None:
        began = time.perf_counter()
        try:
            state = self._runner.snapshot(slot.seq)
        except (MemoryError, NativeError, BackendError):  # caching must never fail a request
            return None
        self._copying.record(len(state), time.perf_counter() - began)
        points = dict(slot.checkpoints)
        size = len(state) + sum(map(len, points.values()))
        return SavedSequence(
            list(slot.tokens), slot.scope, list(points), size, SavedContent(state, points)
        )

    def _note_release(self, slot: Slot) -> None:
        if self.disk and not slot.scope.private and len(slot.tokens) >= MIN_ON_DISK:
            self._to_back_up[slot] = None

    def back_up(self) -> None:
        """Queue the sequences of finished requests for writing, until the disk's queue is full."""
        while self._to_back_up and self.disk and not self.disk.is_busy:
            slot = next(iter(self._to_back_up))
            del self._to_back_up[slot]
            self._write(slot, len(slot.tokens) // GROWTH)

    def _write(self, slot: Slot, at_least: int = 0) -> None:
        wanted = not slot.scope.private and self._disk_wants(slot, at_least)
        if wanted and self.disk and (saved := self._copy(slot)):
            self.disk.write(saved)

    def on_idle(self) -> None:
        """Call this when no request is left."""
        if self.disk:
            self.disk.release()

    def _write_all(self, disk: DiskTier) -> None:
        for slot in sorted(self._cache.slots, key=lambda slot: (slot.busy, slot.used)):
            while disk.is_busy:
                time.sleep(0.01)
            self._write(slot)

    # Into the KV cache.

    def recall(self, job: "Job", in_kv_cache: int) -> bool:
        """Restore a longer prefix of the job, if that saves time. Returns False while it is being read."""
        while best := self._best(job, in_kv_cache):
            tier, saved = best
            if not (content := saved.content):
                assert self.disk
                assert isinstance(saved, PrefixFile)
                self.disk.fetch(saved)
                return False
            if isinstance(saved, PrefixFile):  # leave it to the OS to cache the file
                saved.content = None
                content = SavedContent(content.state, _copies(content))
            elif tier == "ram":
                self.ram.touch(saved)
            if self._cache.restore(saved.tokens, saved.scope, *content):
                job.tier = tier
                return True
            if any(slot.busy for slot in self._cache.slots):  # there may just be no room
                return True
            if not isinstance(saved, PrefixFile):
                self.ram.remove(saved)
                return True
            assert self.disk
            self.disk.discard(saved)
        return True

    def _best(self, job: "Job", in_kv_cache: int) -> tuple[str, SavedSequence] | None:
        if job.scratch or job.scope.private or job.first_logit - in_kv_cache < MIN_TOKENS:
            return None
        tiers = {"ram": (self.ram.sequences, self._copying)}
        if self.disk:
            tiers["disk"] = self.disk.sequences, self.disk.speed
        if not any(sequences for sequences, _ in tiers.values()):
            return None
        room = min(self._runner.max_length, self._runner.n_ctx - self._cache.busy_cells())
        best, most = None, 0.0
        for tier, (sequences, speed) in tiers.items():
            fitting = (saved for saved in sequences if len(saved.tokens) <= room)
            saved, usable = longest(
                fitting, job.tokens, job.first_logit, job.scope, self._needs_checkpoints
            )
            if saved and (saving := self._saving(usable - in_kv_cache, saved.size, speed)) > most:
                best, most = (tier, saved), saving
        return best


def _copies(content: SavedContent) -> dict[int, object]:
    """Copy the checkpoints, so that they do not keep the whole file's buffer alive."""
    return {at: np.array(data) for at, data in content.checkpoints.items()}
