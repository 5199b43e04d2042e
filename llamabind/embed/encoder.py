"""What `Embedder` and `Reranker` share: running many short sequences in packs."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend.runner import Runner, Stopped
from llamabind.backend.settings import Settings
from llamabind.capi import ffi, lib
from llamabind.core.loading import LoadOptions, model_for
from llamabind.core.model import Model
from llamabind.errors import BackendError, ContextOverflowError, NativeError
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


class Encoder(Handle):
    _pooling: int
    _width: int

    def _open(self, given: Model | Source, threads: int | None, load: LoadOptions) -> Lifetime:
        self._settings = Settings(n_seq=_SEQUENCES, threads=threads)
        self._model, owned = model_for(given, load)
        self._weights = self._model._weights
        self._max_tokens = min(self._weights.n_ctx_train or 512, MAX_TOKENS)
        self._pack = GPU_PACK if self._weights.placement.gpus else CPU_PACK
        self._lock = threading.Lock()
        self._context: tuple[Lifetime, Runner] | None = None
        self._life = Lifetime(type(self).__name__, self._model._life, owns_parent=owned)
        return self._life

    @property
    def model(self) -> Model:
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
        fix = ", or pass truncate=True" * can_truncate
        return ContextOverflowError(
            f"{what} has {length} tokens, and the model takes {self._max_tokens}. Shorten it{fix}."
        )

    def _run(
        self,
        sequences: list[list[int]],
        progress: bool | None,
        segment: Any = ffi.NULL,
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
                spans = [
                    (seq, 0, len(sequences[i]), len(sequences[i]) - first)
                    for seq, i in enumerate(pack)
                ]
                rows[pack] = self._run_pack(spans, [t for i in pack for t in sequences[i]], segment)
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

    def _run_pack(self, spans: list[Any], tokens: list[int], segment: Any) -> NDArray[np.float32]:
        rows = np.empty((len(spans), self._width), np.float32)
        out = ffi.from_buffer("float[]", rows)
        with self._lock:  # for one pack only, so that a short call need not wait for a long one
            life, runner = self._runner(len(tokens))

            def run() -> None:
                runner.check(
                    lib.lb_embed(
                        runner.context, spans, len(spans), tokens, segment, out, self._width
                    )
                )

            runner.stop[0] = 0
            self._life.check()
            try:
                life.run(
                    run if len(tokens) <= 512 else lambda: native.interruptible(run, runner.stop)
                )
            except Stopped:
                self._life.check()
                raise
        return rows

    def _runner(self, size: int) -> tuple[Lifetime, Runner]:
        """A context for `size` tokens. It grows on demand, since one for the longest text is large."""
        if self._context and self._context[1].n_batch >= size:
            return self._context
        if self._context:
            outgrown, self._context = self._context[0], None
            outgrown.close(wait=False)
        params = self._settings.params(max(self._pack, 1 << (size - 1).bit_length()))
        params.embeddings, params.pooling_type, params.n_outputs_max = True, self._pooling, 0
        params.n_batch = params.n_ubatch = params.n_ctx
        # Any other pooling keeps only the last pass over a sequence.
        if self._pooling == lib.LLAMA_POOLING_TYPE_LAST and self._weights.key(
            "attention.causal", True
        ):
            params.n_ubatch = min(params.n_ctx, max(self._pack, 512))
        if shortfall := self._weights.shortfall(params):
            raise BackendError(f"{shortfall}. Use shorter texts.")
        life = Lifetime(self._life.what, self._life)
        self._context = life, life.build(lambda: Runner(life, self._weights, params))
        return self._context
