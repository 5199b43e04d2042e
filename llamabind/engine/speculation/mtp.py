"""Drafts from a model's own multi-token prediction (MTP) layers.

The MTP layers read the model's hidden state, so they run after every step and have their own KV
cache. Tokens that are missing from that cache make the drafts worse, but never change the output.
"""

import time
from collections.abc import Hashable, Sequence
from typing import Any

from llamabind.backend.mtp import MtpLayers
from llamabind.backend.runner import Runner, Span
from llamabind.engine.cache.prefix_cache import KVCache
from llamabind.engine.speculation.drafters import Drafter
from llamabind.engine.tasks.task import Task
from llamabind.runtime.lifetime import Lifetime

LONGEST = 3  # llama.cpp's default; each token costs a recurrent model another copy of its state


class MtpDrafter(Drafter):
    """Drafts with the model's own MTP layers."""

    def __init__(self, life: Lifetime, target: Runner, own: Runner) -> None:
        self.longest, self._own = LONGEST, own
        self._mtp = MtpLayers(life, target, own, LONGEST)

    def kv_cache(self, target: Runner) -> KVCache:
        return _PairedKVCache(target, self._own)

    def kind(self, task: Task) -> Hashable | None:
        # The MTP layers start from the hidden state of the token before the last.
        return "mtp" if task.evaluated == len(task.tokens) - 1 else None

    def draft(self, task: Task, length: int) -> list[int]:
        assert task.slot
        began, seq, pos = time.perf_counter(), task.slot.seq, task.position(task.evaluated)
        self._align(seq, pos)
        tokens = self._mtp.draft(seq, pos, task.tokens[-1], length)
        self._spent((time.perf_counter() - began) / length)
        return tokens

    def follow(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self._align(span.seq, span.pos)
        if not self._mtp.follow(spans):
            for span in spans:
                self._own.truncate(span.seq, 0)

    def accept(self, seq: int, count: int) -> None:
        self._mtp.accept(seq, count)

    def _align(self, seq: int, pos: int) -> None:
        """A sequence may start anywhere, but it may have no gap, as an image would leave."""
        if (length := self._own.length(seq)) != pos:
            self._own.truncate(seq, pos if length > pos else 0)


class _PairedKVCache:
    """The model's KV cache, with that of the MTP layers kept in sync."""

    def __init__(self, target: Runner, mtp: Runner) -> None:
        self._target, self._mtp = target, mtp
        self.n_seq, self.needs_checkpoints, self.recurrent = (
            target.n_seq,
            target.needs_checkpoints,
            target.recurrent,
        )

    def share(self, source: int, target: int) -> None:
        self._target.share(source, target)
        self._mtp.share(source, target)

    def length(self, seq: int) -> int:
        return self._target.length(seq)

    def truncate(self, seq: int, length: int) -> int:
        kept = self._target.truncate(seq, length)
        self._mtp.truncate(seq, kept)
        return kept

    def snapshot(self, seq: int, *, partial: bool = False) -> Any:
        return self._target.snapshot(seq, partial=partial)

    def restore(self, seq: int, data: Any, *, partial: bool = False) -> bool:
        return self._target.restore(seq, data, partial=partial)
