"""The tokens that a context holds, kept consistent with its KV cache.

The token lists are the source of truth. The KV cache holds a prefix of each sequence, and any tokens
that are missing from it are evaluated again when that sequence is next used.

Before an edit starts, it marks the sequences that it touches as dirty. It then changes their tokens in
one assignment. So if Ctrl-C interrupts an edit, `recover` leaves it either complete or not done at all.
"""

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from llamabind.backend.runner import KVCacheFull, Runner, Span, Stopped
from llamabind.backend.statefile import SavedState
from llamabind.errors import BackendError, ContextOverflowError, InvalidInputError, NativeError
from llamabind.tokens import common_length, distinct_cells

MAX_LOGIT_BYTES = 4 << 30
_NO_LOGITS = np.empty((0, 0), np.float32)


class Sequences:
    """A context's tokens, how many of them are cached, and the last logits."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.tokens: list[list[int]] = [[] for _ in range(runner.n_seq)]
        self.cached = [0] * runner.n_seq
        self.edits = 0
        self._dirty: Collection[int] = ()
        self.forget_logits()

    def recover(self) -> None:
        """Drop the KV cache of the sequences that an interrupted edit left dirty."""
        if len(self._dirty) == self.runner.n_seq:
            self.runner.clear()
        for seq in self._dirty:
            self.cached[seq] = self.runner.truncate(seq, 0)
        self._dirty = ()

    def forget_logits(self) -> None:
        self.logits: NDArray[np.float32] = _NO_LOGITS
        self.continues_first = False  # whether the last row follows the end of sequence 0
        self.logits_due = False  # whether that row is wanted, and has yet to be computed
        self.edits += 1

    def append(self, parts: list[tuple[int, list[int], int]]) -> None:
        """Evaluate parts given as (sequence, tokens, number of outputs). On any error, none is added.

        A part with no tokens evaluates its sequence's last token again, for its logits.
        """
        n_vocab, n_outputs = self.runner.weights.vocab.size, sum(part[2] for part in parts)
        if n_outputs * n_vocab * 4 > MAX_LOGIT_BYTES:
            raise InvalidInputError(
                f"{n_outputs:,} rows of logits are over the limit of {MAX_LOGIT_BYTES >> 30} GiB. "
                "Decode fewer tokens at a time."
            )
        extended = list(self.tokens)
        for seq, tokens, _ in parts:
            extended[seq] = extended[seq] + tokens
        ends = {seq: len(extended[seq]) for seq, _, _ in parts}
        if max(ends.values()) > self.runner.max_length:
            raise self._overflow(parts)
        continues_first = parts[-1][0] == 0 and parts[-1][2] > 0

        everything = range(self.runner.n_seq)
        self._dirty = everything if self.runner.moves_idle_states(ends) else ends
        logits, row = np.empty((n_outputs, n_vocab), np.float32), 0
        try:
            for batch in self._batches(self._spans(parts)):
                self.runner.step(batch, logits=logits[row:])
                row += sum(span.n_outputs for span in batch)
        except (KVCacheFull, Stopped, NativeError, BackendError) as error:
            if self.runner.must_clear_kv(error, ends):
                self.recover()
            for seq in ends:
                kept = 0 if self.runner.recurrent else self.cached[seq]
                self.cached[seq] = self.runner.truncate(seq, kept)
            self._dirty = ()
            if isinstance(error, KVCacheFull):
                raise self._overflow(parts) from None
            raise
        for seq, end in ends.items():
            self.cached[seq] = end
        self.tokens, self.logits = extended, logits
        self.continues_first, self.logits_due = continues_first, False
        self.edits += 1
        self._dirty = ()

    def _spans(self, parts: list[tuple[int, list[int], int]]) -> list[Span]:
        """Turn the parts into spans, preceded by the tokens that are missing from the KV cache."""
        positions: dict[int, int] = {}
        spans = []
        for seq, tokens, n_outputs in parts:
            if seq not in positions:
                held = self.tokens[seq]
                if not tokens:
                    held, tokens = held[:-1], held[-1:]
                self._borrow(seq, held)
                spans.append(Span(seq, self.cached[seq], held[self.cached[seq] :], 0))
                positions[seq] = len(held)
            spans.append(Span(seq, positions[seq], tokens, n_outputs))
            positions[seq] += len(tokens)
        return spans

    def _borrow(self, seq: int, tokens: list[int]) -> None:
        """Cache as long a prefix of `tokens` as possible by sharing the cells of other sequences."""
        if self.cached[seq] > len(tokens):
            self.cached[seq] = self.runner.truncate(seq, len(tokens))
        if self.cached[seq] == len(tokens) or self.runner.needs_checkpoints:
            return
        for other, theirs in enumerate(self.tokens):
            length = min(common_length(tokens, theirs), self.cached[other])
            if length > self.cached[seq]:
                self.runner.share(other, seq)
                self.cached[seq] = self.runner.truncate(seq, length)

    def _batches(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Split the spans into batches that are within the context's limits on tokens and outputs."""
        batch: list[Span] = []
        room, rows = self.runner.n_batch, self.runner.n_outputs
        for seq, pos, tokens, n_outputs, _ in spans:
            start, silent = 0, len(tokens) - n_outputs
            while start < len(tokens):
                if not room or not rows:
                    yield batch
                    batch, room, rows = [], self.runner.n_batch, self.runner.n_outputs
                first_output = max(start, silent)
                end = min(len(tokens), start + room, first_output + rows)
                batch.append(Span(seq, pos + start, tokens[start:end], max(0, end - first_output)))
                room -= end - start
                rows -= max(1, batch[-1].n_outputs)  # the shim checks one row of each span for NaN
                start = end
        yield batch

    def _overflow(self, parts: list[tuple[int, list[int], int]]) -> ContextOverflowError:
        return ContextOverflowError(
            f"{sum(len(part[1]) for part in parts)} more tokens do not fit: the context holds "
            f"{distinct_cells(self.tokens)} of {self.runner.max_length}. "
            "Raise n_ctx, or free some with ctx.memory.remove()."
        )

    def remove(self, seq: int, start: int, end: int) -> None:
        if start < end:
            self.forget_logits()
            self._dirty = [seq]
            if start < self.cached[seq]:
                self.cached[seq] = self.runner.truncate(seq, start)
            del self.tokens[seq][start:end]
            self._dirty = ()

    def clear(self, but: int | None = None) -> None:
        emptied = [seq for seq, tokens in enumerate(self.tokens) if tokens and seq != but]
        if emptied:
            self.forget_logits()
            self._dirty = emptied
            self.tokens = [t if seq == but else [] for seq, t in enumerate(self.tokens)]
            self.recover()

    def shift(self, seq: int, start: int, end: int) -> None:
        if not self.runner.can_shift:
            raise InvalidInputError(
                "This model's KV cache cannot be shifted. Leave out shift=True."
            )
        tokens = self.tokens[seq]
        # Moving cells that another sequence shares would move them for both.
        shared = any(t is not tokens and common_length(t, tokens) > end for t in self.tokens)
        if shared or not start < end < self.cached[seq]:
            self.remove(seq, start, end)
            return
        self.forget_logits()
        self._dirty = [seq]
        self.runner.cut(seq, start, end)
        self.cached[seq] -= end - start
        del tokens[start:end]
        self._dirty = ()

    def copy(self, source: int, target: int, end: int) -> None:
        self.edits += 1
        if target == 0:
            self.continues_first = self.logits_due = False
        self._dirty = [target]
        self.runner.share(source, target)
        self.tokens[target], self.cached[target] = self.tokens[source][:end], self.cached[source]
        if end < self.cached[target]:
            self.cached[target] = self.runner.truncate(target, end)
        self._dirty = ()

    def restore(self, state: SavedState) -> None:
        """Load saved state. The caller has checked that it fits."""
        n_seq = self.runner.n_seq
        tokens = state.sequences + [[] for _ in range(len(state.sequences), n_seq)]
        follows = bool(state.header.get("continues_first") and tokens[0])
        self.forget_logits()
        self._dirty = range(n_seq)
        self.tokens, self.logits_due = tokens, follows
        self.recover()
        if not state.current:
            return
        # Restored sequences share no cells. If they do not fit that way, restore only the first.
        # The others then share its cells when they are next used.
        apart = sum(map(len, state.sequences)) <= self.runner.n_ctx
        self._dirty = range(len(state.sequences) if apart else 1)
        for seq in self._dirty:
            if self.runner.restore(seq, state.blobs[seq]):
                self.cached[seq] = self.runner.length(seq)
                if self.cached[seq] > len(self.tokens[seq]):
                    self.cached[seq] = self.runner.truncate(seq, 0)
        self._dirty = ()
        if state.blobs and len(state.blobs[-1]) == 4 * self.runner.weights.vocab.size:
            self.logits = np.array(state.blobs[-1]).view(np.float32)[None]
            self.continues_first, self.logits_due = follows, False
