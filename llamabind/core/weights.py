"""A loaded llama_model, and what contexts need to know about it."""

import threading
from typing import Any

from llamabind.capi import ffi, lib
from llamabind.core.placement import Placement
from llamabind.core.settings import CELL_BLOCK, DEFAULT_N_CTX, Settings, c_paths, measure
from llamabind.core.vocab import Vocab
from llamabind.errors import BackendError, InvalidInputError, ModelLoadError
from llamabind.files.header import Header, fingerprint
from llamabind.runtime import host, native
from llamabind.runtime.lifetime import Lifetime

_RANKING_HEAD = {"cls.weight", "cls.output.weight"}


class Weights:
    def __init__(self, life: Lifetime, headers: list[Header], placement: Placement) -> None:
        self.headers, self.placement = headers, placement
        self.metadata = headers[0].metadata
        self.vocab_only: bool = placement.params.vocab_only
        self.fingerprint = fingerprint(headers)
        self.raw = self._load(life)
        self.vocab = Vocab(self.raw)
        self.creating = threading.RLock()  # a new context can write to the model

        # From the header, since a vocabulary-only load leaves the native sizes at 0.
        self.n_ctx_train: int = lib.llama_model_n_ctx_train(self.raw) or self.key(
            "context_length", 0
        )
        self.recurrent: bool = any(
            test(self.raw) for test in (lib.llama_model_is_recurrent, lib.llama_model_is_hybrid)
        )
        self.window: int = lib.llama_model_n_swa(self.raw)
        self.rotary: bool = lib.llama_model_rope_type(self.raw) != lib.LLAMA_ROPE_TYPE_NONE

    def key(self, name: str, default: Any = None) -> Any:
        """A metadata value under the architecture's name."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{name}", default)

    def _load(self, life: Lifetime) -> Any:
        paths, stop = c_paths(self.headers), ffi.new("int32_t *")

        def load() -> Any:
            raw = lib.lb_model_load(paths, len(paths), self.placement.params[0], stop)
            if raw:
                life.on_free.append(lambda: lib.llama_model_free(raw))
                native.sync_logs()
                return raw
            reason = native.reason()
            architecture = self.metadata.get("general.architecture")
            if "unknown model architecture" in reason:
                reason = (
                    f"it has an unknown architecture, {architecture!r}. "
                    "It may need a newer llamabind."
                )
            raise ModelLoadError(f"Could not load {self.headers[0].path}: {reason}")

        return native.interruptible(load, stop)

    @property
    def kind(self) -> str:
        """What the model is for, in words for a message."""
        names = {tensor.name for header in self.headers for tensor in header.tensors}
        pooling, encoder = self.key("pooling_type"), self.key("attention.causal") is False
        if pooling == lib.LLAMA_POOLING_TYPE_RANK or (encoder and names & _RANKING_HEAD):
            return "a reranker"
        if encoder or pooling in range(lib.LLAMA_POOLING_TYPE_MEAN, lib.LLAMA_POOLING_TYPE_RANK):
            return "an embedding model"
        if lib.llama_model_has_encoder(self.raw) or lib.llama_model_is_diffusion(self.raw):
            return "an encoder or diffusion model"
        return "a text generator"

    def require(self, kind: str) -> None:
        name = self.headers[0].path.name
        if self.vocab_only:
            raise InvalidInputError(f"{name} has no weights loaded. Leave out vocab_only=True.")
        if self.kind != kind:
            raise InvalidInputError(f"{name} is {self.kind}, and this needs {kind}.")

    def plan(self, settings: Settings) -> Any:
        """Context parameters that fit in memory. Only a default `n_ctx` is lowered to fit."""
        n_ctx = settings.n_ctx or min(self.n_ctx_train or DEFAULT_N_CTX, DEFAULT_N_CTX)
        while shortfall := self.shortfall(params := settings.params(n_ctx)):
            if settings.n_ctx or n_ctx <= CELL_BLOCK:
                raise BackendError(f"{shortfall}. Lower n_ctx, or use kv_type='q8_0'.")
            n_ctx //= 2
        return params

    def shortfall(self, params: Any) -> str | None:
        """Why RAM cannot hold a context. llama.cpp fills its cache at once, and would be killed."""
        available = host.available_memory()
        # Measuring reads the vocabulary again, so it is skipped where a generous bound fits.
        width = max(lib.llama_model_n_embd(self.raw), 1)
        per_cell = 16 * width * lib.llama_model_n_layer(self.raw) + 512 * params.n_ubatch
        if available is None or (params.n_ctx + 256 * params.n_seq_max) * per_cell < available:
            return None
        needed = sum(measure(self.headers, self.placement, params)["cpu"][1:])
        if needed <= available:
            return None
        return (
            f"A context of {params.n_ctx:,} tokens needs {needed >> 20:,} MiB of memory, "
            f"and {available >> 20:,} MiB is available"
        )
