"""Random Llamas as wide as an 8B, at Q4_K: `python -m tests.gpu.models FOLDER PRESET`."""

import sys
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEADS, KV_HEADS = 4096, 14336, 32, 8
RESERVED = 259  # tokens: three special ones, and the bytes
_BLOCK = np.dtype([("d", "<f2"), ("min", "<f2"), ("scales", "u1", 12), ("values", "u1", 128)])


def matrix(random, rows, columns, deviation=None):
    """Q4_K blocks, whose sixteen levels lie evenly around 0."""
    step = (deviation or columns**-0.5) / np.arange(16).std()
    blocks = np.empty((rows, columns // 256), _BLOCK)
    blocks["d"], blocks["min"] = step, 7.5 * step
    blocks["scales"] = [1] * 8 + [0x11] * 4  # every scale and every minimum is 1
    values = random.bit_generator.random_raw(16 * blocks.size).view(np.uint8)
    blocks["values"] = values.reshape(*blocks.shape, 128)
    return blocks


def write(path, layers, n_vocab):
    scratch = path.with_suffix(".new")
    writer, random = gguf.GGUFWriter(scratch, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    kinds, words = gguf.TokenType, n_vocab - RESERVED
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(special + [f"▁w{i}" for i in range(words)])
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * words]
    )

    def add(name, blocks):
        writer.add_tensor(name, blocks.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)

    ones, kv_width = np.ones(WIDTH, np.float32), WIDTH * KV_HEADS // HEADS
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (kv_width, WIDTH), "attn_v": (kv_width, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_down": (WIDTH, FEED_FORWARD)}
    shapes |= {"ffn_gate": (FEED_FORWARD, WIDTH), "ffn_up": (FEED_FORWARD, WIDTH)}
    add("token_embd.weight", matrix(random, n_vocab, WIDTH, 0.1))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, shape in shapes.items():
            add(f"blk.{layer}.{name}.weight", matrix(random, *shape))
    writer.add_tensor("output_norm.weight", ones)
    output = matrix(random, n_vocab, WIDTH)
    output["d"][:RESERVED] = output["min"][:RESERVED] = 0  # so that it writes only whole words
    add("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    scratch.replace(path)


if __name__ == "__main__":
    folder, rehearsal = Path(sys.argv[1]), sys.argv[2] == "cpu"
    write(folder / "wide.gguf", 2, 4096)  # shallow enough for the CPU to be the reference
    write(folder / "full.gguf", *((1, 4096) if rehearsal else (32, 128256)))
