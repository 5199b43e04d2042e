"""The options of a context."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from llamabind import checks
from llamabind.backend.adapters import AdapterSet
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.runtime import host

KVType = Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
DEFAULT_N_CTX = 8192
MAX_N_CTX = 1 << 24
MAX_SEQUENCES = 256
CELL_BLOCK = 256  # llama.cpp rounds the size of the KV cache up to a multiple of this


@dataclass(frozen=True)
class RopeScaling:
    """Scale RoPE by `factor`, to run past the context length that the model was trained on."""

    kind: Literal["none", "linear", "yarn"]
    factor: float = 1.0
    original_n_ctx: int | None = None

    def __post_init__(self) -> None:
        checks.choice("RopeScaling.kind", self.kind, ("none", "linear", "yarn"))
        checks.number("RopeScaling.factor", self.factor, 1, 1 if self.kind == "none" else 1024)
        if self.original_n_ctx is not None:
            checks.integer("RopeScaling.original_n_ctx", self.original_n_ctx, 1, MAX_N_CTX)
            if self.kind != "yarn":
                raise InvalidInputError("RopeScaling.original_n_ctx applies only to 'yarn'.")


@dataclass(frozen=True)
class Settings:
    """A context's validated options."""

    n_ctx: int | None = None
    n_seq: int = 1
    threads: int | None = None
    kv_type: KVType = "f16"
    n_batch: int | None = None
    n_ubatch: int | None = None
    flash_attention: bool | None = None
    rope_scaling: RopeScaling | None = None
    rope_freq_base: float | None = None
    adapter_set: AdapterSet = ()
    mtp: bool = False  # whether the context runs only the MTP layers
    earlier_states: int = 0  # rollback states that a recurrent model keeps for each sequence
    n_outputs: int | None = None  # rows of logits in one step

    def __post_init__(self) -> None:
        limits = {"n_ctx": MAX_N_CTX, "threads": 512, "n_batch": 1 << 16, "n_ubatch": 1 << 16}
        for name, limit in limits.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.integer(name, value, 1, limit))
        object.__setattr__(self, "n_seq", checks.integer("n_seq", self.n_seq, 1, MAX_SEQUENCES))
        checks.choice("kv_type", self.kv_type, get_args(KVType))
        if self.flash_attention is not None:
            checks.flag("flash_attention", self.flash_attention)
        if self.rope_freq_base is not None:
            checks.number("rope_freq_base", self.rope_freq_base, 1.001, 1e12)
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise checks.wrong_type("rope_scaling", self.rope_scaling, "a RopeScaling")
        if self.n_batch and self.n_batch < max(self.n_seq, self.n_ubatch or 0):
            raise InvalidInputError(
                f"n_batch ({self.n_batch}) must be at least n_seq and n_ubatch."
            )

    def params(self, n_ctx: int) -> Any:
        params = ffi.new("struct llama_context_params *", lib.llama_context_default_params())
        params.n_ctx = math.ceil(n_ctx / CELL_BLOCK) * CELL_BLOCK
        params.n_batch = min(self.n_batch or max(2048, self.n_ubatch or 0), params.n_ctx)
        params.n_ubatch = min(self.n_ubatch or 512, params.n_batch)
        params.n_seq_max = self.n_seq
        # Each possible output reserves a row of logits, in the compute buffer too.
        params.n_outputs_max = min(self.n_outputs or max(self.n_seq, 64), params.n_batch)
        params.n_threads = params.n_threads_batch = self.threads or host.default_threads()
        params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{self.kv_type.upper()}")
        if self.mtp:
            params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        params.n_rs_seq = self.earlier_states
        params.kv_unified = True
        params.swa_full = False
        if self.flash_attention is not None:
            params.flash_attn_type = int(self.flash_attention)
        params.rope_freq_base = self.rope_freq_base or 0
        if scaling := self.rope_scaling:
            params.rope_scaling_type = getattr(
                lib, f"LLAMA_ROPE_SCALING_TYPE_{scaling.kind.upper()}"
            )
            params.rope_freq_scale = 1 / scaling.factor
            params.yarn_orig_ctx = scaling.original_n_ctx or 0
        return params

    def cache_format(self) -> list[object]:
        """The options that change what a KV cache holds for the same tokens."""
        scaling = self.rope_scaling and dataclasses.astuple(self.rope_scaling)
        return [self.kv_type, self.flash_attention, scaling, self.rope_freq_base, *self.adapter_set]
