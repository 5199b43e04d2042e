"""`Embedder`."""

import os
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from llamabind import checks
from llamabind.capi import lib
from llamabind.core.loading import LoadOptions
from llamabind.core.model import Model
from llamabind.embed.encoder import Encoder
from llamabind.errors import InvalidInputError
from llamabind.files.source import Source, locate
from llamabind.runtime import devices
from llamabind.runtime.lifetime import keeps_open


class Embedder(Encoder):
    """Turns texts into vectors. It is safe from any thread.

    `pooling` overrides the model's own, and lets a text generator embed.
    """

    def __init__(
        self,
        model_or_source: Model | Source,
        *,
        threads: int | None = None,
        pooling: Literal["mean", "cls", "last"] | None = None,
        **load: Unpack[LoadOptions],
    ) -> None:
        if pooling is not None:
            checks.choice("pooling", pooling, ("mean", "cls", "last"))
        life = self._open(_fastest(model_or_source, load), threads, load)
        life.build(lambda: self._choose_pooling(pooling))

    def _choose_pooling(self, pooling: str | None) -> None:
        weights = self._weights
        weights.require(
            weights.kind if pooling and weights.kind == "a text generator" else "an embedding model"
        )
        own = weights.key("pooling_type")
        usable = own in (lib.LLAMA_POOLING_TYPE_CLS, lib.LLAMA_POOLING_TYPE_LAST)
        self._pooling = (
            own
            if usable and not pooling
            else getattr(lib, f"LLAMA_POOLING_TYPE_{(pooling or 'mean').upper()}")
        )
        self._width = lib.llama_model_n_embd_out(weights.raw)

    @property
    def dim(self) -> int:
        self._life.check()
        return self._width

    @keeps_open
    def count_tokens(self, text: str) -> int:
        """A text's length as `max_tokens` counts it."""
        return len(self._weights.vocab.tokenize(text, True, False))

    @keeps_open
    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        truncate: bool = False,
        progress: bool | None = False,
    ) -> NDArray[np.float32]:
        """A row for each text, in order. One string gives one row."""
        checks.flag("normalize", normalize)
        checks.flag("truncate", truncate)
        sequences = [
            self._tokens(i, text, truncate) for i, text in enumerate(self._texts("texts", texts))
        ]
        rows = self._run(sequences, progress)
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows

    def _tokens(self, index: int, text: str, truncate: bool) -> list[int]:
        vocab = self._weights.vocab
        tokens = vocab.tokenize(text, True, False)
        if not tokens:
            raise InvalidInputError(
                f"The text at index {index} is empty, which this model cannot embed."
            )
        if len(tokens) <= self._max_tokens:
            return tokens
        if not truncate:
            raise self._too_long(f"The text at index {index}", len(tokens))
        closing = vocab.tokenize("", True, False)[len(vocab.start) :]
        return tokens[: self._max_tokens - len(closing)] + closing


def _fastest(model: Model | Source, load: LoadOptions) -> Model | Source:
    """Safetensors convert to BF16 on a CPU that multiplies it natively, which is much faster."""
    if (
        isinstance(model, Model)
        or devices.select(load.get("device", "auto"))
        or not lib.ggml_cpu_has_avx512_bf16()
    ):
        return model
    found = locate(model, load.get("revision"), load.get("progress"))
    return model if found.gguf or found.quantization else f"{os.fspath(model)}:BF16"
