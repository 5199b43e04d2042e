"""Llama, and the models that differ from it only in biases and norms."""

import re
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llamabind.files.converter import generation_config
from llamabind.files.converter.checkpoint import Checkpoint, StoredTensor
from llamabind.files.converter.output import GgufOutput
from llamabind.files.converter.sentence_config import add_settings
from llamabind.files.converter.tokenizer import add_vocabulary

_FAMILIES = {"Llama": "LLAMA", "Mistral": "LLAMA", "Qwen2": "QWEN2", "Qwen3": "QWEN3"}
ARCHITECTURES = {
    family + head: gguf.MODEL_ARCH[name]
    for family, name in _FAMILIES.items()
    for head in ("ForCausalLM", "Model")
}


def describe(checkpoint: Checkpoint) -> GgufOutput:
    config, architecture = checkpoint.config, ARCHITECTURES[checkpoint.architecture]
    output = start(checkpoint, config, architecture)
    # A model that was saved without its head has no "model." in its names.
    tensors = {
        re.sub(r"^(?!model\.|lm_head\.)", "model.", n): t for n, t in checkpoint.tensors().items()
    }
    return add_tensors(output, config, tensors, rotate=architecture == gguf.MODEL_ARCH.LLAMA)


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def start(
    checkpoint: Checkpoint, config: dict[str, Any], architecture: gguf.MODEL_ARCH
) -> GgufOutput:
    """Add the metadata first, so that an unsupported model is refused before its weights are downloaded."""
    if config.get("hidden_act", "silu") != "silu":
        raise checkpoint.unsupported(f"its activation is {config['hidden_act']}")
    heads = config["num_attention_heads"]
    head_size = _head_size(config)
    output = GgufOutput(checkpoint, architecture, config["num_hidden_layers"])
    writer = output.writer
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(_context_length(config))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    _add_rope(output, checkpoint, config, head_size)
    add_settings(writer, generation_config.settings(checkpoint))
    add_vocabulary(writer, checkpoint, config["vocab_size"])
    return output


def add_tensors(
    output: GgufOutput, config: dict[str, Any], tensors: dict[str, StoredTensor], rotate: bool
) -> GgufOutput:
    for stored_name, tensor in tensors.items():
        name = output.name(stored_name)
        rotated = rotate and (".attn_q." in name or ".attn_k." in name)
        output.add(name, tensor, head_size=_head_size(config) if rotated else 0)
    return output


def _context_length(config: dict[str, Any]) -> Any:
    # These architectures run without a sliding window, so they are exact only within it.
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    return min(config["max_position_embeddings"], window or config["max_position_embeddings"])


def _add_rope(
    output: GgufOutput, checkpoint: Checkpoint, config: dict[str, Any], size: int
) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    output.writer.add_rope_dimension_count(size)
    output.writer.add_rope_freq_base(base)
    tuned = rope.keys() & {"attention_factor", "beta_fast", "beta_slow", "mscale"}
    if kind == "llama3" and size <= 4096:
        output.add_values("rope_freqs.weight", _llama3_factors(rope, base, size))
    elif kind in ("linear", "yarn") and not tuned:
        output.writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        output.writer.add_rope_scaling_factor(rope["factor"])
        if original := rope.get("original_max_position_embeddings"):
            output.writer.add_rope_scaling_orig_ctx_len(original)
    elif kind != "default":
        raise checkpoint.unsupported(f"its RoPE scaling is {rope}")


def _llama3_factors(rope: dict[str, Any], base: float, size: int) -> NDArray[np.float32]:
    """Low frequencies are scaled by `factor`, high ones are kept, and those between are interpolated."""
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * base ** (np.arange(0, size, 2) / size)
    )
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
