"""How far each choice of kernels is from float arithmetic: python -m benchmarks.accuracy [SOURCE...]

A source is a Llama model with a type, such as "HuggingFaceTB/SmolLM2-360M-Instruct:Q6_K". The references are computed
in NumPy, with float activations: one on the same quantized weights, and one on the original weights.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGUFReader, dequantize

import llamabind as lb
from benchmarks.harness import BUILD, MAIN, gguf
from llamabind.backend import system

TEXT = (BUILD.parent / "vendor/llama.cpp/docs/build.md").read_text("utf-8")[:2400]
OUR_LOGITS = """
import sys, numpy as np, llamabind as lb
with lb.Model(sys.argv[1], device="cpu") as model, model.context(n_ctx=1024) as ctx:
    places = (batch := lb.Batch()).add(list(map(int, sys.argv[3:])), logits="all")
    ctx.decode(batch)
    np.save(sys.argv[2], [ctx.logits(place) for place in places])
"""


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted.clip(-60)).sum(-1, keepdims=True, dtype=np.float64))


@functools.lru_cache(2)
def reference(path: Path, tokens: tuple[int, ...]) -> np.ndarray:
    """The log-probabilities after each token. One layer's weights are in memory at a time."""
    reader, count = GGUFReader(path), len(tokens)
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}

    def key(name: str) -> float:
        return reader.fields[f"llama.{name}"].contents()

    def weight(name: str) -> np.ndarray:
        return np.asarray(dequantize(tensors[name].data, tensors[name].tensor_type), np.float32)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        epsilon = np.float32(key("attention.layer_norm_rms_epsilon"))
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight(name)

    heads = int(key("attention.head_count"))
    size = int(key("embedding_length")) // heads
    angles = np.outer(np.arange(count), key("rope.freq_base") ** (-np.arange(0, size, 2) / size))
    rotation = np.exp(1j * angles).astype(np.complex64)[:, None]

    def by_head(x: np.ndarray, rotates: bool) -> np.ndarray:
        x = x.reshape(count, -1, size)
        x = (x.view(np.complex64) * rotation).view(np.float32) if rotates else x
        return np.repeat(x, heads // x.shape[1], 1).swapaxes(0, 1)

    x, future = weight("token_embd")[list(tokens)], np.triu(np.full((count, count), -1e9, "f4"), 1)
    for layer in (f"blk.{i}." for i in range(int(key("block_count")))):
        h = norm(x, f"{layer}attn_norm")
        q, k, v = (by_head(h @ weight(f"{layer}attn_{n}").T, n != "v") for n in "qkv")
        scores = q @ k.swapaxes(1, 2) * np.float32(size**-0.5) + future
        scores = np.exp((scores - scores.max(-1, keepdims=True)).clip(-60))
        mixed = (scores @ v / scores.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(count, -1)
        x = x + mixed @ weight(f"{layer}attn_output").T
        h = norm(x, f"{layer}ffn_norm")
        gate, up = (h @ weight(f"{layer}ffn_{name}").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate.clip(-60))) * up) @ weight(f"{layer}ffn_down").T
    output = weight("output" if "output" in tensors else "token_embd")
    return log_softmax(norm(x, "output_norm") @ output.T)


def measure(source: str) -> None:
    path = gguf(source)
    with lb.Model(path, vocab_only=True) as model:
        tokens = tuple(model.tokenize(TEXT))
    original = reference(gguf(f"{source.partition(':')[0]}:BF16"), tokens)
    references = {"the same weights": reference(path, tokens), "the original": original}
    print(f"\n{source}: mean KL divergence over {len(tokens)} tokens, and the same top token")
    for kernels in os.environ.get("KERNELS", "").split() or system.available_kernels():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", OUR_LOGITS, path, f"{folder}/l.npy", *map(str, tokens)]
            subprocess.run(command, env=os.environ | {"LLAMABIND_KERNELS": kernels}, check=True)
            ours = log_softmax(np.load(f"{folder}/l.npy"))
        for name, exact in references.items():
            divergence = (np.exp(exact.clip(-60)) * (exact - ours)).sum(-1).mean()
            same = (exact.argmax(-1) == ours.argmax(-1)).mean()
            print(f"  {kernels:<10} from {name:<18} {divergence:.7f} {same:7.1%}", flush=True)


if __name__ == "__main__":
    for source in sys.argv[1:] or [MAIN]:
        measure(source)
