"""Drafts from a model's own multi-token-prediction heads.

The heads read the model's hidden state, so they follow every step, into a cache of their own. What
that cache lacks makes their guesses worse, and never the output.
"""

import logging
import time
from collections.abc import Hashable, Sequence
from typing import Any

from llamabind.backend.runner import Runner, Span, packed
from llamabind.capi import ffi, lib
from llamabind.engine.schedule.cache import Pool
from llamabind.engine.speculation.drafters import Drafter
from llamabind.engine.tasks.task import Task
from llamabind.errors import NativeError
from llamabind.runtime import native
from llamabind.runtime.lifetime import Lifetime

LONGEST = 3  # upstream's default; each token costs a recurrent model another copy of its state


class HeadsDrafter(Drafter):
    def __init__(self, life: Lifetime, target: Runner, own: Runner) -> None:
        self.longest, self._own = LONGEST, own
        self._raw = raw = lib.lb_heads_new(target.context, own.context, LONGEST)
        if not raw:
            raise NativeError(f"Could not start the prediction heads: {native.reason()}")
        life.on_free.append(lambda: lib.lb_heads_free(raw))

    def pool(self, target: Runner) -> Pool:
        return _Paired(target, self._own)

    def kind(self, task: Task) -> Hashable | None:
        # They start from the hidden state of the token before the last.
        return "heads" if task.evaluated == len(task.tokens) - 1 else None

    def draft(self, task: Task, length: int) -> list[int]:
        assert task.slot
        began, seq, pos = time.perf_counter(), task.slot.seq, task.position(task.evaluated)
        self._align(seq, pos)
        tokens = ffi.new("llama_token[]", length)
        count = lib.lb_heads_draft(self._raw, seq, pos, task.tokens[-1], tokens, length)
        native.sync_logs(logging.DEBUG)
        self._spent((time.perf_counter() - began) / length)
        return list(ffi.unpack(tokens, count))

    def follow(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self._align(span.seq, span.pos)
        if lib.lb_heads_follow(self._raw, *packed(spans)) != lib.LB_OK:
            native.sync_logs(logging.DEBUG)
            for span in spans:
                self._own.truncate(span.seq, 0)

    def accept(self, seq: int, count: int) -> None:
        lib.lb_heads_accept(self._raw, seq, count)

    def _align(self, seq: int, pos: int) -> None:
        """A sequence may start anywhere, but it may have no gap, as an image would leave."""
        if (length := self._own.length(seq)) != pos:
            self._own.truncate(seq, pos if length > pos else 0)


class _Paired:
    """The model's pool, with the heads' sequences kept in step."""

    def __init__(self, target: Runner, heads: Runner) -> None:
        self._target, self._heads = target, heads
        self.n_seq, self.forgets, self.recurrent = target.n_seq, target.forgets, target.recurrent

    def share(self, source: int, target: int) -> None:
        self._target.share(source, target)
        self._heads.share(source, target)

    def truncate(self, seq: int, length: int) -> int:
        kept = self._target.truncate(seq, length)
        self._heads.truncate(seq, kept)
        return kept

    def snapshot(self, seq: int, *, partial: bool = False) -> Any:
        return self._target.snapshot(seq, partial=partial)

    def restore(self, seq: int, data: Any, *, partial: bool = False) -> bool:
        return self._target.restore(seq, data, partial=partial)
