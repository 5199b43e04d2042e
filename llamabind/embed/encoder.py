"""The base of `Embedder`, `Reranker` and `Classifier`. It runs many short sequences in batches."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend import defaults
from llamabind.backend.pooling import Pooler, Pooling, width_of
from llamabind.backend.runner import Stopped
from llamabind.backend.settings import Settings
from llamabind.core.loading import LoadOptions, load_for
from llamabind.core.model import Model
from llamabind.errors import ContextOverflowError, DeviceLostError, NativeError
from llamabind.files.progress import bar_class
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Source
from llamabind.runtime import native
from llamabind.runtime.lifetime import Handle, Lifetime
from llamabind.runtime.threads import when_free

MAX_TOKENS = 1 << 16
_INLINE_TOKENS = 512  # a larger batch runs on another thread, so that Ctrl-C can interrupt it
_Job = Callable[[Pooler, list[int]], None]  # runs the sequences with these indexes


class Encoder(Handle):
    """A model and a pooling context, which grows to fit the longest text so far."""

    _pooling: Pooling
    _width: int

    def _open(
        self, given: Model | Source, threads: int | None, max_tokens: int | None, load: LoadOptions
    ) -> Lifetime:
        if max_tokens is not None:
            checks.integer("max_tokens", max_tokens, 1)
        settings = Settings(threads=threads)
        self._model, self._weights, _, self._life = load_for(type(self).__name__, given, load)
        self._batch_tokens, texts = defaults.packing(
            self._weights.headers[0], self._weights.placement
        )
        self._settings = dataclasses.replace(settings, n_seq=texts)
        self._lock = threading.Lock()
        self._poolers: dict[Pooling, Pooler] = {}
        self._life.build(lambda: self._limit(max_tokens))
        return self._life

    def _limit(self, max_tokens: int | None) -> None:
        """Use the caller's limit, or else the checkpoint's, or else the model's context length."""
        self._has_own_limit = max_tokens is not None
        self._positions = min(self._weights.n_ctx_train or 512, MAX_TOKENS)
        if max_tokens is None:
            stated = checks.integer("max_seq_length", self._setting("max_tokens") or MAX_TOKENS, 1)
            self._max_tokens = min(stated, self._positions)
        else:
            least = len(self._tokenize("")) + 1
            self._max_tokens = checks.integer("max_tokens", max_tokens, least, self._positions)

    def _use_pooling(self, pooling: Pooling) -> None:
        self._pooling, self._width = pooling, width_of(self._weights, pooling)

    def _describe(self) -> str:
        return f"{self._model.path.name}, max_tokens={self._max_tokens}"

    @property
    def model(self) -> Model:
        """The underlying `Model`."""
        self._life.check()
        return self._model

    @property
    def max_tokens(self) -> int:
        """The maximum number of tokens in one input, including special tokens."""
        self._life.check()
        return self._max_tokens

    def _setting(self, name: str) -> Any:
        """A checkpoint setting that our converter stored in the GGUF, or None."""
        return self._weights.metadata.get(f"llamabind.{name}")

    def _tokenize(self, text: str, add_special: bool = True) -> list[int]:
        return self._weights.vocab.tokenize(text, add_special, False)

    def _truncates(self, truncate: bool | None) -> bool:
        return self._has_own_limit if truncate is None else checks.flag("truncate", truncate)

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        """Truncate to `length` tokens, on the checkpoint's `truncation_side`."""
        if self._setting("truncates_left"):
            return tokens[max(len(tokens) - length, 0) :]
        return tokens[:length]

    def _cut_between(self, tokens: list[int], before: int, after: int) -> list[int]:
        """Truncate a sequence to the limit, but keep its first `before` and last `after` tokens."""
        end = len(tokens) - after
        kept = self._cut(tokens[before:end], max(self._max_tokens - before - after, 0))
        return tokens[:before] + kept + tokens[end:]

    def _texts(self, name: str, given: object) -> list[str]:
        texts = [given] if isinstance(given, str) else checks.items(name, given, "strings")
        for index, text in enumerate(texts):
            checks.utf8(f"The text at index {index}", text)
        return texts

    def _too_long(self, what: str, length: int, can_truncate: bool = True) -> ContextOverflowError:
        fix = ", or pass truncate=True" if can_truncate else ""
        if length <= self._positions:
            fix += f", or load the model with max_tokens={self._positions}"
        return ContextOverflowError(
            f"{what} has {length} tokens, and the model takes {self._max_tokens}. Shorten it{fix}."
        )

    def _run(
        self,
        sequences: list[list[int]],
        progress: bool | None,
        segment: NDArray[np.float32] | None = None,
        second_starts: list[int] | None = None,
    ) -> NDArray[np.float32]:
        """A pooled row for each sequence. `segment` is added to the tokens of each one's second text."""
        rows = np.empty((len(sequences), self._width), np.float32)
        starts = second_starts or [0] * len(sequences)

        def pool(pooler: Pooler, batch: list[int]) -> None:
            texts = [sequences[i] for i in batch]
            rows[batch] = _finite(pooler.pool(texts, segment, [starts[i] for i in batch]))

        self._run_batches(sequences, progress, self._pooling, pool)
        return rows

    def _states(
        self, sequences: list[list[int]], progress: bool | None
    ) -> list[NDArray[np.float32]]:
        """For each sequence, a row for each of its tokens."""
        states: dict[int, NDArray[np.float32]] = {}

        def keep(pooler: Pooler, batch: list[int]) -> None:
            texts = [sequences[i] for i in batch]
            ends = np.cumsum([len(tokens) for tokens in texts])
            states.update(
                zip(batch, np.split(_finite(pooler.states(texts)), ends[:-1]), strict=True)
            )

        self._run_batches(sequences, progress, Pooling.NONE, keep)
        return [states[i] for i in range(len(sequences))]

    def _run_batches(
        self, sequences: list[list[int]], progress: bool | None, pooling: Pooling, job: _Job
    ) -> None:
        bar = (
            None
            if check_progress(progress) is False
            else bar_class(progress)(total=len(sequences), unit="text")
        )
        try:
            for batch in self._batches(sequences):
                self._run_batch(batch, sum(len(sequences[i]) for i in batch), pooling, job)
                if bar:
                    bar.update(len(batch))
        finally:
            if bar is not None:
                bar.close()

    def _batches(self, sequences: list[list[int]]) -> Iterator[list[int]]:
        batch: list[int] = []
        size = 0
        for index in sorted(range(len(sequences)), key=lambda i: -len(sequences[i])):
            if batch and (
                size + len(sequences[index]) > self._batch_tokens
                or len(batch) == self._settings.n_seq
            ):
                yield batch
                batch, size = [], 0
            batch.append(index)
            size += len(sequences[index])
        if batch:
            yield batch

    def _run_batch(self, batch: list[int], size: int, pooling: Pooling, job: _Job) -> None:
        # The lock covers only one batch, so that a short call need not wait for a long one.
        with when_free(self._lock):
            pooler = self._pooler_for(size, pooling)
            work = functools.partial(job, pooler, batch)
            if size > _INLINE_TOKENS:
                work = functools.partial(native.interruptible, work, pooler.stop.set)
            pooler.stop.clear()
            self._life.check()  # the line above may have cleared close()'s stop signal
            try:
                pooler.life.run(work)
            except Stopped:
                self._life.check()
                raise
            except DeviceLostError:  # the next call makes a new context
                del self._poolers[pooling]
                pooler.life.close(wait=False)
                raise

    def _pooler_for(self, size: int, pooling: Pooling) -> Pooler:
        """A context for `size` tokens. It grows on demand, because a full-size one takes much memory."""
        if pooler := self._poolers.get(pooling):
            if pooler.capacity >= size:
                return pooler
            self._poolers.pop(pooling).life.close(wait=False)
        capacity = max(self._batch_tokens, 1 << (size - 1).bit_length())
        life = Lifetime(self._life.what, self._life)
        self._poolers[pooling] = life.build(
            lambda: Pooler(
                life, self._weights, self._settings, pooling, capacity, max(self._batch_tokens, 512)
            )
        )
        return self._poolers[pooling]


def _finite(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(rows).all():
        raise NativeError(
            "The model's output is not finite (NaN or infinity). Convert the model to BF16 or F32."
        )
    return rows
