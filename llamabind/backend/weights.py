"""A loaded llama_model, and what contexts need to know about it."""

import contextlib
import enum
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamabind.backend import defaults, offload
from llamabind.backend.adapters import Adapters
from llamabind.backend.memory_estimate import c_paths, default_n_ctx, fault_of_file, measure
from llamabind.backend.placement import Placement
from llamabind.backend.projector import Projector
from llamabind.backend.settings import CELL_BLOCK, Settings
from llamabind.backend.stopping import StopFlag
from llamabind.backend.vocab import Vocab
from llamabind.capi import _loader
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError, Error, InvalidInputError
from llamabind.files.header import Header, fingerprint
from llamabind.files.identity import Identity
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import ProgressOption, report, watch
from llamabind.files.zero_sizes import refuse_zero_sizes
from llamabind.runtime import host, native
from llamabind.runtime.lifetime import Lifetime

_RANKING_HEAD = {"cls.weight", "cls.output.weight"}


class Kind(enum.Enum):
    """What a model is for. The values are for messages."""

    GENERATOR = "a text generator"
    EMBEDDER = "an embedding model"
    RERANKER = "a reranker"
    DIFFUSION = "a diffusion model"
    ENCODER_DECODER = "a model with an encoder, such as T5"


def kind_of(headers: list[Header]) -> Kind:
    """What a model is for, as far as its header tells."""
    pooling, encoder = headers[0].key("pooling_type"), headers[0].key("attention.causal") is False
    has_head = any(tensor.name in _RANKING_HEAD for header in headers for tensor in header.tensors)
    if pooling == lib.LLAMA_POOLING_TYPE_RANK or (encoder and has_head):
        return Kind.RERANKER
    if encoder or pooling in range(lib.LLAMA_POOLING_TYPE_MEAN, lib.LLAMA_POOLING_TYPE_RANK):
        return Kind.EMBEDDER
    return Kind.GENERATOR


class Weights:
    """A model in memory, with its vocabulary, adapters and projector. `life` frees it."""

    def __init__(
        self,
        life: Lifetime,
        headers: list[Header],
        placement: Placement,
        adapters: dict[str, Header],
        find_projector: Callable[[], Path | None],
        demand: defaults.Demand,
        progress: ProgressOption = False,
    ) -> None:
        self.headers, self.placement = headers, placement
        self.metadata, self.key = headers[0].metadata, headers[0].key
        self.tensors = {t.name: (header, t) for header in headers for t in header.tensors}
        self.vocab_only: bool = placement.params.vocab_only
        if not self.vocab_only:
            refuse_zero_sizes(headers)
            for header in headers:
                refuse_unfinished(header)
        self.fingerprint, self.identity = fingerprint(headers), Identity(headers)
        if not self.vocab_only:
            placement.free_memory()  # raises for a busy GPU, which llama.cpp would treat as full
        self._demand = demand
        self._sizes = defaults.place(headers, placement, demand, find_projector)
        self.raw = self._load(life, progress)
        if self._sizes and placement.params.n_gpu_layers >= 0:
            n_ctx = self._sizes.settings.n_ctx or default_n_ctx(headers[0])
            offload.report(headers[0].path.name, placement, self.layer_devices(), n_ctx)
        self.has_mtp: bool = placement.params.load_mtp
        if self.has_mtp and not lib.lb_has_mtp(self.raw):
            raise InvalidInputError(
                f"{headers[0].path.name} has no MTP layers that llama.cpp can run. Use a GGUF "
                "that was converted with them, or speculate='ngram' in place of 'mtp'."
            )
        if self.key("attention.causal") is False:
            with contextlib.suppress(BackendError):  # a build without that part is only slower
                lib.lb_mark_encoder(self.raw)
        self.vocab = Vocab(self.raw, self.metadata)
        self._warn_of_missing_pre_tokenizer()
        self.adapters = Adapters(self.raw, adapters)
        self.projector = Projector(life, self.raw, placement, find_projector)
        self.creating = threading.Lock()  # a new context can write to the model

        # From the header, since a vocabulary-only load leaves the native sizes at 0.
        self.n_ctx_train: int = lib.llama_model_n_ctx_train(self.raw) or self.key(
            "context_length", 0
        )
        self.traits = offload.Traits.of(self.raw)
        self.recurrent, self.window = self.traits
        self.rotary: bool = lib.llama_model_rope_type(self.raw) != lib.LLAMA_ROPE_TYPE_NONE

    def _load(self, life: Lifetime, progress: ProgressOption) -> Any:
        paths, stop = c_paths(self.headers), StopFlag()
        params = ffi.new("struct llama_model_params *", self.placement.params[0])
        params.progress_callback_user_data = done = ffi.new("float *")

        def load() -> Any:
            raw = lib.lb_model_load(paths, len(paths), params[0], stop.raw)
            if not raw:
                raise native.load_error(self.headers[0].path)
            life.on_free.append(lambda: lib.llama_model_free(raw))
            native.sync_logs()
            return raw

        if not callable(progress):
            return native.interruptible(load, stop.set)
        size = sum(tensor.size for _, tensor in self.tensors.values()) or 1
        raw = watch(load, lambda: report(progress, "load", int(size * done[0]), size), stop.set)
        report(progress, "load", size, size)
        return raw

    def _warn_of_missing_pre_tokenizer(self) -> None:
        """llama.cpp warns of this too, but in its own log, which is quiet by default."""
        is_bpe = self.metadata.get("tokenizer.ggml.model") in ("gpt2", "hybriddna", "whitespace")
        if is_bpe and not self.metadata.get("tokenizer.ggml.pre"):
            logging.getLogger("llamabind").warning(
                "%s names no pre-tokenizer, so llama.cpp may split text differently from the original "
                "tokenizer, and the quality will be degraded. Convert it again, or use a newer GGUF.",
                self.headers[0].path.name,
            )

    @property
    def kind(self) -> Kind:
        if lib.llama_model_is_diffusion(self.raw):
            return Kind.DIFFUSION
        kind = kind_of(self.headers)
        if kind is Kind.GENERATOR and lib.llama_model_has_encoder(self.raw):
            return Kind.ENCODER_DECODER
        return kind

    def require(self, kind: Kind) -> None:
        name = self.headers[0].path.name
        if self.vocab_only:
            raise InvalidInputError(f"{name} has no weights loaded. Leave out vocab_only=True.")
        if self.kind is not kind:
            raise InvalidInputError(
                f"{name} is {self.kind.value}, but this call needs {kind.value}."
            )

    def sizes_for(self, demand: defaults.Demand) -> defaults.Sizes:
        """The sizes chosen at load time if `demand` is the same, or else sizes that fit the free memory."""
        if self._sizes and demand is self._demand:
            return self._sizes
        return defaults.size(self.headers, self.placement, demand, self.traits)

    def plan(self, settings: Settings) -> Any:
        """Context parameters that fit in memory. Only a default `n_ctx` is lowered to fit."""
        self.placement.check_cache(settings.kv_type)
        n_ctx = settings.n_ctx or default_n_ctx(self.headers[0])
        while shortfall := self.shortfall(params := settings.params(n_ctx)):
            if settings.n_ctx or n_ctx <= CELL_BLOCK:
                raise BackendError(f"{shortfall}. Lower n_ctx, or use kv_type='q8_0'.")
            n_ctx //= 2
        return params

    def shortfall(self, params: Any) -> str | None:
        """Why a context does not fit, or None. llama.cpp touches its whole KV cache, and would be OOM-killed."""
        free = self.placement.free_memory()
        if (ram := host.available_memory()) is not None:
            free["cpu"] = ram
        # Measuring reads the vocabulary again, so it is skipped where a generous bound fits.
        width = max(lib.llama_model_n_embd(self.raw), 1)
        per_cell = 16 * width * lib.llama_model_n_layer(self.raw) + 512 * params.n_ubatch
        if self.placement.is_metal:
            per_cell += 8 * width * params.n_seq_max
        cells = params.n_ctx
        if self.recurrent:
            cells += 256 * params.n_seq_max * (1 + params.n_rs_seq)
        bound = cells * per_cell + 1024 * width * params.n_ubatch
        if self._cache_width() <= 2 * width and bound < min(free.values(), default=1 << 62):
            return None
        if not _loader.has_part("fit"):
            logging.getLogger("llamabind").warning(
                "This build cannot check that a context fits in memory."
            )
            return None
        for name, use in measure(self.headers, self.placement, params).items():
            needed = use.kv_cache + use.compute
            if name in free and needed > free[name]:
                return (
                    f"A context of {params.n_ctx:,} tokens needs {needed >> 20:,} MiB on {name}, "
                    f"and {free[name] >> 20:,} MiB is available"
                )
        return None

    def _cache_width(self) -> int:
        """The most keys or values that a layer caches per token. A header can claim more than its tensors have."""

        def largest(*names: str) -> int:
            values = [self.key(f"attention.{name}") for name in names]
            flat = [n for value in values for n in (value if isinstance(value, tuple) else [value])]
            return max((n for n in flat if isinstance(n, int)), default=0)

        heads = largest("head_count_kv") or largest("head_count")
        size = largest("key_length", "value_length", "key_length_swa", "value_length_swa")
        return heads * (size or lib.llama_model_n_embd(self.raw) // max(largest("head_count"), 1))

    def context_error(self) -> Error:
        """The error for a failed `lb_context_new`. The cause can be the machine, the file or the options."""
        status, reason = lib.lb_error_status(), native.reason()
        native.refuse_machine_fault("create a context", reason)
        if status == lib.LB_FAILED:
            return BackendError(f"Could not create a context: {reason}")
        if error := fault_of_file(self.headers, self.placement, reason):
            return error
        return InvalidInputError(f"Could not create a context with these options: {reason}")

    @property
    def computes_on_cpu(self) -> bool:
        placement = self.placement
        if not placement.gpus or placement.has_experts_in_ram or not _loader.has_part("layers"):
            return True
        return "cpu" in self.layer_devices()

    def layer_devices(self) -> tuple[str, ...]:
        return tuple(map(self.placement.our_name, native.fields(lib.lb_layer_devices(self.raw))))
