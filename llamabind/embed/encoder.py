"""What `Embedder` and `Reranker` share: running many short sequences in packs."""

import functools
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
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

# An encoder's attention spans its whole pack, so on a CPU small packs are the fast ones.
CPU_PACK = 256
GPU_PACK = 2048
MAX_TOKENS = 1 << 16
_SEQUENCES = 128  # in a pack
_QUICK = 512  # tokens that are not worth a thread to keep Ctrl-C prompt


class Encoder(Handle):
    """A model with a context that pools, and that grows with the longest text."""

    _pooling: Pooling
    _width: int

    def _open(self, given: Model | Source, threads: int | None, load: LoadOptions) -> Lifetime:
        self._settings = Settings(n_seq=_SEQUENCES, threads=threads)
        self._model, self._weights, _, self._life = load_for(type(self).__name__, given, load)
        self._max_tokens = min(self._weights.n_ctx_train or 512, MAX_TOKENS)
        self._pack = GPU_PACK if self._weights.placement.gpus else CPU_PACK
        self._lock = threading.Lock()
        self._pooler: Pooler | None = None
        return self._life

    def _use_pooling(self, pooling: Pooling) -> None:
        self._pooling, self._width = pooling, width_of(self._weights, pooling)

    def _describe(self) -> str:
        return f"{self._model.path.name}, max_tokens={self._max_tokens}"

    @property
    def model(self) -> Model:
        """The model that it runs."""
        self._life.check()
        return self._model

    @property
    def max_tokens(self) -> int:
        """The most tokens in one input, special ones included."""
        self._life.check()
        return self._max_tokens

    def _texts(self, name: str, given: object) -> list[str]:
        texts = [given] if isinstance(given, str) else checks.items(name, given, "strings")
        for index, text in enumerate(texts):
            checks.utf8(f"The text at index {index}", text)
        return texts

    def _too_long(self, what: str, length: int, can_truncate: bool = True) -> ContextOverflowError:
        fix = ", or pass truncate=True" if can_truncate else ""
        return ContextOverflowError(
            f"{what} has {length} tokens, and the model takes {self._max_tokens}. Shorten it{fix}."
        )

    def _run(
        self,
        sequences: list[list[int]],
        progress: bool | None,
        segment: NDArray[np.float32] | None = None,
        first: int = 0,
    ) -> NDArray[np.float32]:
        """A pooled row for each sequence. `segment` is added to their tokens from index `first` on."""
        rows = np.empty((len(sequences), self._width), np.float32)
        bar = (
            None
            if check_progress(progress) is False
            else bar_class(progress)(total=len(sequences), unit="text")
        )
        try:
            for pack in self._packs(sequences):
                rows[pack] = self._run_pack([sequences[i] for i in pack], segment, first)
                if bar:
                    bar.update(len(pack))
        finally:
            if bar is not None:
                bar.close()
        if not np.isfinite(rows).all():
            raise NativeError("The model gave values that are not finite. Try it at BF16 or F32.")
        return rows

    def _packs(self, sequences: list[list[int]]) -> Iterator[list[int]]:
        pack: list[int] = []
        size = 0
        for index in sorted(range(len(sequences)), key=lambda i: -len(sequences[i])):
            if pack and (size + len(sequences[index]) > self._pack or len(pack) == _SEQUENCES):
                yield pack
                pack, size = [], 0
            pack.append(index)
            size += len(sequences[index])
        if pack:
            yield pack

    def _run_pack(
        self, sequences: list[list[int]], segment: NDArray[np.float32] | None, first: int
    ) -> NDArray[np.float32]:
        size = sum(map(len, sequences))
        with self._lock:  # for one pack only, so that a short call need not wait for a long one
            pooler = self._pooler_for(size)
            work = functools.partial(pooler.pool, sequences, segment, first)
            if size > _QUICK:
                work = functools.partial(native.interruptible, work, pooler.stop.set)
            pooler.stop.clear()
            self._life.check()  # after the line above, which may have undone close()'s signal
            try:
                return pooler.life.run(work)
            except Stopped:
                self._life.check()
                raise
            except DeviceLostError:  # the next call makes a new context
                self._pooler = None
                pooler.life.close(wait=False)
                raise

    def _pooler_for(self, size: int) -> Pooler:
        """A context for `size` tokens. It grows on demand, since one for the longest text is large."""
        if self._pooler and self._pooler.capacity >= size:
            return self._pooler
        outgrown, self._pooler = self._pooler, None
        if outgrown:
            outgrown.life.close(wait=False)
        capacity = max(self._pack, 1 << (size - 1).bit_length())
        life = Lifetime(self._life.what, self._life)
        self._pooler = life.build(
            lambda: Pooler(
                life, self._weights, self._settings, self._pooling, capacity, max(self._pack, 512)
            )
        )
        return self._pooler
