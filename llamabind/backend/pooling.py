"""Embedding contexts, which give a pooled vector for each sequence or a hidden state for each token."""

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
    """How the hidden states of a sequence become one vector."""

    NONE = "none"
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


class Pooler:
    """An embedding context. It takes whole sequences, with up to `capacity` tokens in total."""

    def __init__(
        self,
        life: Lifetime,
        weights: Weights,
        settings: Settings,
        pooling: Pooling,
        capacity: int,
        n_ubatch: int,
    ) -> None:
        """A causal model with last-token pooling, or with none, runs in micro-batches of `n_ubatch` tokens."""
        params = settings.params(capacity)
        params.embeddings, params.pooling_type, params.n_outputs_max = True, pooling.raw, 0
        params.n_batch = params.n_ubatch = params.n_ctx
        # With any other pooling, llama.cpp would keep only a sequence's last micro-batch.
        if pooling in (Pooling.LAST, Pooling.NONE) and weights.key("attention.causal", True):
            params.n_ubatch = min(params.n_ctx, n_ubatch)
        if shortfall := weights.shortfall(params):
            raise BackendError(f"{shortfall}. Use shorter texts.")
        self._runner = Runner(life, weights, params)
        self._width, self._n_ubatch = width_of(weights, pooling), params.n_ubatch
        self.life, self.stop, self.capacity = life, self._runner.stop, self._runner.n_batch

    def pool(
        self,
        sequences: Sequence[list[int]],
        segment: NDArray[np.float32] | None,
        second_starts: Sequence[int],
    ) -> NDArray[np.float32]:
        """Return a vector for each sequence. `segment` is added to the embeddings of a pair's second text."""
        pairs = enumerate(zip(sequences, second_starts, strict=True))
        spans = [Span(seq, 0, tokens, len(tokens) - start) for seq, (tokens, start) in pairs]
        return self._embed(spans, segment, len(spans))

    def states(self, sequences: Sequence[list[int]]) -> NDArray[np.float32]:
        """Return the hidden state of every token of every sequence."""
        if len(sequences) > 1:
            spans = [Span(seq, 0, tokens, 0) for seq, tokens in enumerate(sequences)]
            return self._embed(spans, None, sum(map(len, sequences)))
        # One micro-batch at a time, because llama.cpp also keeps a causal model's logits for a whole call.
        [tokens], size = sequences, self._n_ubatch
        parts = [Span(0, pos, tokens[pos : pos + size], 0) for pos in range(0, len(tokens), size)]
        return np.concatenate([self._embed([part], None, len(part.tokens)) for part in parts])

    def _embed(
        self, spans: list[Span], segment: NDArray[np.float32] | None, n_rows: int
    ) -> NDArray[np.float32]:
        rows = np.empty((n_rows, self._width), np.float32)
        added = ffi.NULL if segment is None else ffi.from_buffer("float[]", segment)
        out = ffi.from_buffer("float[]", rows)
        self._runner.check(
            lib.lb_embed(self._runner.context, *packed(spans), added, out, self._width)
        )
        return rows
