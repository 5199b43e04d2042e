"""The tokens that a context holds, kept in step with its KV cache.

The tokens are the truth. The cache holds a prefix of each sequence, and whatever it has lost, or
could not be made to hold, is evaluated again when that sequence is next used.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llamabind.core.runner import PoolFull, Runner, Span
from llamabind.core.statefile import State
from llamabind.errors import ContextOverflowError, InvalidInputError
from llamabind.prefix import common_length, distinct_cells

MAX_LOGIT_BYTES = 4 << 30


class Sequences:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.tokens: list[list[int]] = [[] for _ in range(runner.n_seq)]
        self.cached = [0] * runner.n_seq
        self.edits = 0
        self.forget_logits()

    def forget_logits(self) -> None:
        self.logits: NDArray[np.float32] = np.empty((0, 0), np.float32)
        self.continues_first = False  # whether the last row follows the end of sequence 0
        self.logits_due = False  # whether that row is wanted, and has yet to be computed
        self.edits += 1

    def append(self, parts: list[tuple[int, list[int], int]]) -> None:
        """Evaluate (sequence, tokens, outputs) parts: all of them or, on any error, none."""
        n_vocab, n_outputs = self.runner.weights.vocab.size, sum(part[2] for part in parts)
        if n_outputs * n_vocab * 4 > MAX_LOGIT_BYTES:
            raise InvalidInputError(
                f"{n_outputs:,} rows of logits are over the limit of {MAX_LOGIT_BYTES >> 30} GiB. "
                "Decode fewer tokens at a time."
            )
        ends: dict[int, int] = {}
        spans = []
        for seq, tokens, outputs in parts:
            if seq not in ends:
                ends[seq] = len(self.tokens[seq])
                spans += self._lost(seq)
            spans.append(Span(seq, ends[seq], tokens, outputs))
            ends[seq] += len(tokens)
        if max(ends.values()) > self.runner.max_length:
            raise self._overflow(parts)

        logits, row = np.empty((n_outputs, n_vocab), np.float32), 0
        try:
            for piece in self._pieces(spans):
                self.runner.step(piece, logits=logits[row:])
                row += sum(span.n_outputs for span in piece)
        except BaseException as error:
            for seq in ends if isinstance(error, PoolFull) else self.runner.spoilt_by(error, ends):
                kept = 0 if self.runner.recurrent else self.cached[seq]
                self.cached[seq] = self.runner.truncate(seq, kept)
            if isinstance(error, PoolFull):
                raise self._overflow(parts) from None
            raise
        for seq, tokens, _ in parts:
            self.tokens[seq] += tokens
            self.cached[seq] = ends[seq]
        self.logits, self.continues_first = logits, parts[-1][0] == 0 and parts[-1][2] > 0
        self.logits_due = False
        self.edits += 1

    def _lost(self, seq: int) -> list[Span]:
        """What must be evaluated again, once any other sequence has lent what it can."""
        tokens = self.tokens[seq]
        if self.cached[seq] == len(tokens):
            return []
        if not self.runner.forgets:
            for other, theirs in enumerate(self.tokens):
                length = min(common_length(tokens, theirs), self.cached[other])
                if length > self.cached[seq]:
                    self.runner.share(other, seq)
                    self.cached[seq] = self.runner.truncate(seq, length)
        return [Span(seq, self.cached[seq], tokens[self.cached[seq] :], 0)]

    def _pieces(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Batches within the context's limits on tokens and outputs."""
        piece: list[Span] = []
        room, rows = self.runner.n_batch, self.runner.n_outputs
        for seq, pos, tokens, n_outputs in spans:
            start, silent = 0, len(tokens) - n_outputs
            while start < len(tokens):
                if not room or not rows:
                    yield piece
                    piece, room, rows = [], self.runner.n_batch, self.runner.n_outputs
                first_output = max(start, silent)
                end = min(len(tokens), start + room, first_output + rows)
                piece.append(Span(seq, pos + start, tokens[start:end], max(0, end - first_output)))
                room -= end - start
                rows -= max(1, piece[-1].n_outputs)  # the shim checks a row of every span
                start = end
        yield piece

    def _overflow(self, parts: list[tuple[int, list[int], int]]) -> ContextOverflowError:
        return ContextOverflowError(
            f"{sum(len(part[1]) for part in parts)} more tokens do not fit: the context holds "
            f"{distinct_cells(self.tokens)} of {self.runner.max_length}. "
            "Raise n_ctx, or free some with ctx.memory.remove()."
        )

    def remove(self, seq: int, start: int, end: int) -> None:
        if start < end:
            self.forget_logits()
            if start < self.cached[seq]:
                self.cached[seq] = self.runner.truncate(seq, start)
            del self.tokens[seq][start:end]

    def shift(self, seq: int, start: int, end: int) -> None:
        if not self.runner.can_shift:
            raise InvalidInputError("This model's cache cannot be shifted. Leave out shift=True.")
        tokens = self.tokens[seq]
        # Moving cells that another sequence shares would move them for both.
        shared = any(t is not tokens and common_length(t, tokens) > end for t in self.tokens)
        if shared or not start < end < self.cached[seq]:
            self.remove(seq, start, end)
            return
        self.forget_logits()
        self.runner.cut(seq, start, end)
        self.cached[seq] -= end - start
        del tokens[start:end]

    def copy(self, source: int, target: int, end: int) -> None:
        self.edits += 1
        self.continues_first &= target != 0
        self.logits_due &= target != 0
        self.runner.share(source, target)
        self.tokens[target], self.cached[target] = self.tokens[source][:end], self.cached[source]
        if end < self.cached[target]:
            self.cached[target] = self.runner.truncate(target, end)

    def restore(self, state: State) -> None:
        """Take on saved state, which the caller has checked for room."""
        for seq, tokens in enumerate(self.tokens):
            self.remove(seq, 0, len(tokens))
        self.forget_logits()
        self.tokens[: len(state.sequences)] = state.sequences
        follows = bool(state.header.get("continues_first") and self.tokens[0])
        self.logits_due = follows
        if not state.current:
            return
        # Restored sequences share no cells. If that is too many, the rest borrow from the first.
        apart = sum(map(len, state.sequences)) <= self.runner.n_ctx
        for seq in range(len(state.sequences) if apart else 1):
            if self.runner.restore(seq, state.blobs[seq]):
                self.cached[seq] = self.runner.length(seq)
                if self.cached[seq] > len(self.tokens[seq]):
                    self.cached[seq] = self.runner.truncate(seq, 0)
        if state.blobs and len(state.blobs[-1]) == 4 * self.runner.weights.vocab.size:
            self.logits = np.array(state.blobs[-1]).view(np.float32)[None]
            self.continues_first, self.logits_due = follows, False
