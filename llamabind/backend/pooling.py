"""Contexts that give one pooled row for each sequence, for embedding and ranking."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamabind.backend.runner import Runner, Span, packed
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError
from llamabind.runtime.lifetime import Lifetime


class Pooling(enum.Enum):
    """How a sequence's states become one row."""

    MEAN = "mean"
    CLS = "cls"
    LAST = "last"
    RANK = "rank"

    @property
    def raw(self) -> int:
        return int(getattr(lib, f"LLAMA_POOLING_TYPE_{self.name}"))


def own_pooling(weights: Weights) -> Pooling:
    """The pooling that an embedding model asks for, or else the mean."""
    for pooling in (Pooling.CLS, Pooling.LAST):
        if weights.key("pooling_type") == pooling.raw:
            return pooling
    return Pooling.MEAN


def width_of(weights: Weights, pooling: Pooling) -> int:
    if pooling is Pooling.RANK:
        return int(lib.llama_model_n_cls_out(weights.raw))
    return int(lib.llama_model_n_embd_out(weights.raw))


def cpu_multiplies_bf16() -> bool:
    return bool(lib.ggml_cpu_has_avx512_bf16())


class Pooler:
    """A context that takes whole sequences, of up to `capacity` tokens together."""

    def __init__(
        self,
        life: Lifetime,
        weights: Weights,
        settings: Settings,
        pooling: Pooling,
        capacity: int,
        pass_size: int,
    ) -> None:
        """A causal model that is pooled at its last token runs in passes of `pass_size` tokens."""
        params = settings.params(capacity)
        params.embeddings, params.pooling_type, params.n_outputs_max = True, pooling.raw, 0
        params.n_batch = params.n_ubatch = params.n_ctx
        # Any other pooling keeps only the last pass over a sequence.
        if pooling is Pooling.LAST and weights.key("attention.causal", True):
            params.n_ubatch = min(params.n_ctx, pass_size)
        if shortfall := weights.shortfall(params):
            raise BackendError(f"{shortfall}. Use shorter texts.")
        self._runner = Runner(life, weights, params)
        self._width = width_of(weights, pooling)
        self.life, self.stop, self.capacity = life, self._runner.stop, self._runner.n_batch

    def pool(
        self, sequences: Sequence[list[int]], segment: NDArray[np.float32] | None, first: int
    ) -> NDArray[np.float32]:
        """A row for each sequence. `segment` is added to their embeddings from index `first` on."""
        rows = np.empty((len(sequences), self._width), np.float32)
        spans = [Span(seq, 0, tokens, len(tokens) - first) for seq, tokens in enumerate(sequences)]
        added = ffi.NULL if segment is None else ffi.from_buffer("float[]", segment)
        out = ffi.from_buffer("float[]", rows)
        self._runner.check(
            lib.lb_embed(self._runner.context, *packed(spans), added, out, self._width)
        )
        return rows
