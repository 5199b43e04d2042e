"""Whether a token's logits are the same, bit for bit, whatever else is in its batch.

That holds only if every sum runs in native/kernels, so these conditions mirror what those kernels accept.
"""

from llamabind.backend import system
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.files.header import Tensor

KERNELS = ("avx2", "vnni", "avx512")
KV_TYPES = ("f16", "q8_0", "q4_0")
WEIGHT_TYPES = (  # as in native/kernels/formats.h
    *("F32", "F16", "BF16", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "IQ4_NL", "IQ4_XS"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)
# llama.cpp turns flash attention off for Grok, and gives the others ALiBi with no key in the file.
_OTHER_ATTENTION = ("grok", "baichuan", "bloom", "refact", "jina-bert-v2")
_LANES = 8  # our attention takes heads whose size is a multiple of this


def is_batch_invariant(weights: Weights, settings: Settings) -> bool:
    """Whether a context with these settings has the guarantee of docs/determinism.md."""
    return (
        not weights.placement.gpus
        and system.kernels() in KERNELS
        and settings.kv_type in KV_TYPES
        and settings.flash_attention is not False
        and _has_our_attention(weights)
        and all(_is_ours(tensor) for _, tensor in weights.tensors.values())
    )


def _has_our_attention(weights: Weights) -> bool:
    heads = weights.key("attention.head_count")
    most_heads = max(heads, default=0) if isinstance(heads, tuple) else heads
    usual = weights.key("embedding_length", 0) // most_heads if most_heads else 0
    sizes = [weights.key(f"attention.{name}_length", usual) for name in ("key", "value")]
    return (
        weights.metadata.get("general.architecture") not in _OTHER_ATTENTION
        and not weights.key("attention.max_alibi_bias")
        and not weights.key("attention.indexer.head_count")  # sparse attention uses llama.cpp's ops
        and all(isinstance(size, int) and size % _LANES == 0 for size in sizes)
    )


def _is_ours(tensor: Tensor) -> bool:
    """Whether our kernels multiply it. Of 3D tensors they take only experts, not latent attention's."""
    is_stack = sum(size > 1 for size in tensor.shape) > 2
    return tensor.type in WEIGHT_TYPES and (not is_stack or "exps." in tensor.name)
