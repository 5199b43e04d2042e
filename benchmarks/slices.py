"""Models with random weights and a real model's widths, for timing what cannot be downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

RESERVED = 259  # tokens: three special ones, and the bytes
HEAD_SIZE = 128
_Q4_K = np.dtype([("d", "<f2"), ("min", "<f2"), ("scales", "u1", 12), ("values", "u1", 128)])
_Q6_K = np.dtype([("values", "u1", 192), ("scales", "i1", 16), ("d", "<f2")])


@dataclass(frozen=True)
class Shape:
    """The defaults are an 8B Llama's."""

    layers: int = 4
    n_vocab: int = 32000
    width: int = 4096
    feed_forward: int = 14336
    heads: int = 32
    kv_heads: int = 8
    experts: int = 0
    experts_used: int = 0


SLICES = {
    "slice": Shape(),
    # As wide as Qwen3-30B-A3B.
    "experts": Shape(3, width=2048, feed_forward=768, kv_heads=4, experts=128, experts_used=8),
}


def matrix(
    random: np.random.Generator, kind: Any, shape: tuple[int, ...], deviation: float | None = None
) -> Any:
    """Blocks whose levels lie evenly around 0."""
    deviation = deviation or shape[-1] ** -0.5
    blocks = np.empty((*shape[:-1], shape[-1] // 256), kind)
    if kind is _Q4_K:
        step = deviation / np.arange(16).std()
        blocks["d"], blocks["min"] = step, 7.5 * step
        blocks["scales"] = [1] * 8 + [0x11] * 4  # every scale and every minimum is 1
    else:
        blocks["d"], blocks["scales"] = deviation / np.arange(64).std(), [1, -1] * 8
    values = random.bit_generator.random_raw(blocks["values"].size // 8).view(np.uint8)
    blocks["values"] = values.reshape(blocks["values"].shape)
    return blocks


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(16384)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
    writer.add_tokenizer_model("llama")
    kinds, words = gguf.TokenType, shape.n_vocab - RESERVED
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(special + [f"▁w{i}" for i in range(words)])
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * words]
    )


def _layer_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, hidden = shape.width, shape.feed_forward
    queries, keys = shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
    attention["output"] = (width, queries)
    feed_forward = {"down": (width, hidden), "gate": (hidden, width), "up": (hidden, width)}
    shapes: dict[str, tuple[int, ...]] = {f"attn_{name}": size for name, size in attention.items()}
    for name, size in feed_forward.items():
        if shape.experts:
            shapes[f"ffn_{name}_exps"] = (shape.experts, *size)
        else:
            shapes[f"ffn_{name}"] = size
    return shapes


def write(path: Path, shape: Shape) -> None:
    """Write it as Q4_K_M: Q6_K for the output, and for two matrices of every other layer."""
    scratch = path.with_suffix(".new")
    writer, random = gguf.GGUFWriter(scratch, "llama"), np.random.default_rng(0)
    _describe(writer, shape)

    def add(name: str, blocks: Any) -> None:
        kind = gguf.GGMLQuantizationType["Q4_K" if blocks.dtype == _Q4_K else "Q6_K"]
        writer.add_tensor(f"{name}.weight", blocks.view(np.uint8), raw_dtype=kind)

    ones = np.ones(shape.width, np.float32)
    add("token_embd", matrix(random, _Q4_K, (shape.n_vocab, shape.width), 1.0))
    for layer in range(shape.layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        if shape.experts:
            router = random.normal(0, shape.width**-0.5, (shape.experts, shape.width))
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router.astype(np.float32))
        for name, size in _layer_shapes(shape).items():
            is_finer = layer % 2 == 0 and name.startswith(("attn_v", "ffn_down"))
            add(f"blk.{layer}.{name}", matrix(random, _Q6_K if is_finer else _Q4_K, size))
    writer.add_tensor("output_norm.weight", ones)
    output = matrix(random, _Q6_K, (shape.n_vocab, shape.width))
    output["d"][:RESERVED] = 0  # so that it writes only whole words
    add("output", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    scratch.replace(path)
