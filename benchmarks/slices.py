"""Models with random weights and a real model's widths, for timing what cannot be downloaded."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llamabind.capi import ffi, lib

Type = gguf.GGMLQuantizationType
RESERVED = 259  # tokens: three special ones, and the bytes
HEAD_SIZE = 128
# What llama-quantize uses for rows that are no multiple of 256. The other types become IQ4_NL.
NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


@functools.cache
def _pool(kind: Type, deviation: float) -> Any:
    """Quantized rows of 256 Gaussian weights, as pieces of at least 32. Drawing from them is quick."""
    size, n_bytes = gguf.GGML_QUANT_SIZES[kind]
    values = np.random.default_rng(1).normal(0, deviation, (2048, 256)).astype(np.float32)
    blocks = np.empty(values.size // size * n_bytes, np.uint8)
    floats = functools.partial(ffi.from_buffer, "float[]")
    needs_importance = lib.ggml_quantize_requires_imatrix(kind)
    importance = floats(np.ones(256, np.float32)) if needs_importance else ffi.NULL
    lib.ggml_quantize_chunk(
        kind, floats(values), ffi.from_buffer(blocks), 0, *values.shape, importance
    )
    return blocks.reshape(values.size // max(size, 32), -1)


class Slice:
    """A file being written. Its matrices are of the type `main`, or else mixed as in Q4_K_M."""

    def __init__(self, path: Path, architecture: str, layers: int, main: str | None) -> None:
        self.path, self.architecture, self.layers, self.main = path, architecture, layers, main
        self.writer = gguf.GGUFWriter(path.with_suffix(".new"), architecture)
        self.random = np.random.default_rng(0)

    def describe(self, n_vocab: int, **keys: object) -> None:
        """In a key, two underscores stand for a dot."""
        writer = self.writer
        keys |= {"block_count": self.layers, "context_length": 32768}
        keys["attention__layer_norm_rms_epsilon"] = 1e-6
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for name, value in keys.items():
            add = adders.get(type(value), writer.add_array)
            add(f"{self.architecture}.{name.replace('__', '.')}", value)
        writer.add_tokenizer_model("llama")
        kinds, words = gguf.TokenType, n_vocab - RESERVED
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        # Without a token of its own, a space would be spelt as the bytes of its mark.
        writer.add_token_list([*special, "▁", *(f"▁w{i}" for i in range(1, words))])
        writer.add_token_types(
            [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * words]
        )

    def matrix(self, name: str, shape: tuple[int, ...], kind: str, deviation: float = 0) -> None:
        if shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = NARROW.get(kind, "IQ4_NL")
        pieces = _pool(Type[kind], deviation or shape[-1] ** -0.5)
        count = lib.ggml_row_size(Type[kind], shape[-1]) // pieces.shape[1]
        picks = self.random.integers(len(pieces), size=(*shape[:-1], count), dtype=np.int32)
        data = pieces[picks].reshape(*shape[:-1], -1)
        if name == "output":
            data[:RESERVED] = 0  # so that it writes only whole words
        self.writer.add_tensor(f"{name}.weight", data, raw_dtype=Type[kind])

    def matrices(self, layer: int, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            is_finer = layer % 4 in (0, 3) and name.startswith(("attn_v", "ffn_down"))
            mixed = "Q6_K" if is_finer else "Q5_K" if name == "attn_qkv" else "Q4_K"
            self.matrix(f"blk.{layer}.{name}", shape, self.main or mixed)

    def floats(
        self, name: str, shape: int | tuple[int, ...], mean: float = 1, deviation: float = 0
    ) -> None:
        self.writer.add_tensor(name, self.random.normal(mean, deviation, shape).astype(np.float32))

    def norms(self, layer: int, size: int, *names: str, mean: float = 1) -> None:
        for name in names:
            self.floats(f"blk.{layer}.{name}.weight", size, mean)

    def head(self) -> str:
        """The type of the output matrix."""
        return self.main if self.main in ("F32", "F16", "BF16", "Q8_0") else "Q6_K"

    def close(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()
        self.path.with_suffix(".new").replace(self.path)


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


def llama(path: Path, shape: Shape, main: str | None = None) -> Slice:
    file, width, hidden = Slice(path, "llama", shape.layers, main), shape.width, shape.feed_forward
    queries, keys = shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    file.describe(
        shape.n_vocab,
        embedding_length=width,
        feed_forward_length=hidden,
        attention__head_count=shape.heads,
        attention__head_count_kv=shape.kv_heads,
        attention__key_length=HEAD_SIZE,
        attention__value_length=HEAD_SIZE,
        expert_count=shape.experts,
        expert_used_count=shape.experts_used,
    )
    file.matrix("token_embd", (shape.n_vocab, width), main or "Q4_K", 1.0)
    feed_forward = {"down": (width, hidden), "gate": (hidden, width), "up": (hidden, width)}
    for i in range(shape.layers):
        file.norms(i, width, "attn_norm", "ffn_norm")
        file.matrices(i, attn_q=(queries, width), attn_k=(keys, width), attn_v=(keys, width))
        file.matrices(i, attn_output=(width, queries))
        if shape.experts:
            file.floats(f"blk.{i}.ffn_gate_inp.weight", (shape.experts, width), 0, width**-0.5)
        for name, size in feed_forward.items():
            if shape.experts:
                file.matrices(i, **{f"ffn_{name}_exps": (shape.experts, *size)})
            else:
                file.matrices(i, **{f"ffn_{name}": size})
    file.floats("output_norm.weight", width)
    file.matrix("output", (shape.n_vocab, width), file.head())
    return file
