"""`Embedder` beside ONNX Runtime and llama-server."""

import random
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import Library, llama_server
from benchmarks.harness import THREADS, compare, gguf, seconds
from benchmarks.texts import words

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ours = partial(Library, "llamabind_embedder")
onnx = partial(Library, "onnxruntime", "Xenova/all-MiniLM-L6-v2", threads=THREADS)
REFERENCE = "ONNX Runtime, F32"
CONTENDERS = {
    "llamabind, Q8_0": partial(ours, f"{MODEL}:Q8_0"),
    "llamabind, Q8_0, upstream's kernels": partial(ours, f"{MODEL}:Q8_0", kernels="upstream"),
    "llamabind, its default type": partial(ours, MODEL),
    "ONNX Runtime, int8, batches of 4": partial(onnx, file="onnx/model_quantized.onnx", batch=4),
    "ONNX Runtime, int8, batches of 16": partial(onnx, file="onnx/model_quantized.onnx", batch=16),
    REFERENCE: partial(onnx, file="onnx/model.onnx", batch=8),
}


def main() -> None:
    texts: list[Any] = [words(random.Random(i).randint(8, 56), i) for i in range(256)]
    vectors = {}

    def embed(name: str, library: Library) -> float:
        cost, vectors[name] = library.run(texts)
        return cost

    with ExitStack() as stack:
        contenders = {
            name: partial(embed, name, stack.enter_context(start()))
            for name, start in CONTENDERS.items()
        }
        server = stack.enter_context(llama_server(gguf(f"{MODEL}:Q8_0"), "--embeddings"))
        post = partial(server.post, "/v1/embeddings", {"input": texts})
        compare("Embed 256 sentences", {**contenders, "llama-server, Q8_0": partial(seconds, post)})
    for name, rows in vectors.items():
        cosines = np.multiply(rows, vectors[REFERENCE]).sum(axis=1)
        print(f"  {name:<44} cosine to F32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
