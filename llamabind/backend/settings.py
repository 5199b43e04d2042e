"""Context options, and what a context with them would cost."""

import dataclasses
import logging
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from llamabind import checks
from llamabind.backend.adapters import Blend
from llamabind.backend.placement import Placement
from llamabind.capi import ffi, lib
from llamabind.errors import InvalidInputError, ModelLoadError, NativeError
from llamabind.files.header import Header
from llamabind.runtime import host, native

KVType = Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
DEFAULT_N_CTX = 8192
MAX_N_CTX = 1 << 24
MAX_SEQUENCES = 256
CELL_BLOCK = 256  # llama.cpp rounds the pool up to this
_IMPOSSIBLE_GRAPH = "its header is wrong"  # how native/graph_check.cpp begins a refusal


@dataclass(frozen=True)
class RopeScaling:
    """Stretch positions by `factor`, to run past the length that the model was trained on."""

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
    n_ctx: int | None = None
    n_seq: int = 1
    threads: int | None = None
    kv_type: KVType = "f16"
    n_batch: int | None = None
    n_ubatch: int | None = None
    flash_attention: bool | None = None
    rope_scaling: RopeScaling | None = None
    rope_freq_base: float | None = None
    blend: Blend = ()
    heads: bool = False  # a context for the prediction heads alone
    earlier_states: int = 0  # for each sequence of a recurrent model to keep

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
        params.n_ctx = -(-n_ctx // CELL_BLOCK) * CELL_BLOCK
        params.n_batch = min(self.n_batch or max(2048, self.n_ubatch or 0), params.n_ctx)
        params.n_ubatch = min(self.n_ubatch or 512, params.n_batch)
        params.n_seq_max = self.n_seq
        # Each possible output reserves a row of logits, in the compute buffer too.
        params.n_outputs_max = min(max(self.n_seq, 64), params.n_batch)
        params.n_threads = params.n_threads_batch = self.threads or host.default_threads()
        params.type_k = params.type_v = getattr(lib, f"GGML_TYPE_{self.kv_type.upper()}")
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP if self.heads else params.ctx_type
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
        return [self.kv_type, self.flash_attention, scaling, self.rope_freq_base, *self.blend]


def c_paths(headers: Sequence[Header]) -> list[Any]:
    return [ffi.new("char[]", os.fsencode(header.path)) for header in headers]


def default_n_ctx(header: Header) -> int:
    trained = header.key("context_length")
    return (
        min(trained, DEFAULT_N_CTX) if isinstance(trained, int) and trained > 0 else DEFAULT_N_CTX
    )


def fit(headers: Sequence[Header], placement: Placement) -> None:
    """Keep on the GPUs only as much of the model as leaves room for the default context."""
    if not (placement.gpus and placement.flexible) or placement.params.vocab_only:
        return
    paths, context = c_paths(headers), Settings().params(default_n_ctx(headers[0]))
    split = placement.keep("float[]", lib.llama_max_devices())
    overrides = placement.keep(
        "struct llama_model_tensor_buft_override[]", lib.llama_max_tensor_buft_overrides()
    )
    if lib.lb_fit(paths, len(paths), placement.params, context[0], split, overrides) != lib.LB_OK:
        # Loading is tried anyway, and gives the better error if the file is at fault.
        logging.getLogger("llamabind").warning(
            "Could not fit the model to the GPUs: %s", native.reason()
        )


def measure(
    headers: Sequence[Header], placement: Placement, params: Any
) -> dict[str, tuple[int, ...]]:
    """Bytes of weights, cache and compute buffers on each device, without allocating them."""
    paths, packed = c_paths(headers), ffi.new("lb_fields *")
    status = lib.lb_measure(paths, len(paths), placement.params, params, packed)
    if status != lib.LB_OK:
        reason = native.reason()
        if status != lib.LB_INVALID:
            raise NativeError(f"Could not plan a context: {reason}")
        raise fault_of_file(headers, placement, reason) or InvalidInputError(
            f"Could not plan a context with these options: {reason}"
        )
    places: dict[str, tuple[int, ...]] = {}
    rows = native.fields(packed)
    for device, sizes in zip(rows[::2], rows[1::2], strict=True):
        name = placement.our_name(device)
        pairs = zip(places.get(name, (0, 0, 0)), struct.unpack("3q", sizes), strict=True)
        places[name] = tuple(a + b for a, b in pairs)
    return places


def fault_of_file(
    headers: Sequence[Header], placement: Placement, reason: str
) -> ModelLoadError | None:
    """The error for a context that failed for `reason`, unless plainer options would have worked."""
    if _IMPOSSIBLE_GRAPH not in reason:
        paths, params = c_paths(headers), Settings().params(CELL_BLOCK)
        packed = ffi.new("lb_fields *")
        if lib.lb_measure(paths, len(paths), placement.params, params, packed) != lib.LB_INVALID:
            return None
    return ModelLoadError(
        f"{headers[0].path} cannot be run: {reason}. "
        "The file may be damaged: download or convert it again."
    )
