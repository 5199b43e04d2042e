"""`Embedder` beside ONNX Runtime and llama-server."""

import random
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Library, llama_server
from benchmarks.harness import THREADS, compare, gguf, seconds
from benchmarks.texts import words

MANUAL = Path(__file__).parents[1] / "docs"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ours = partial(Library, "llamabind_embedder")
onnx = partial(Library, "onnxruntime", "Xenova/all-MiniLM-L6-v2", threads=THREADS)
REFERENCE = "ONNX Runtime, F32"
CONTENDERS = {
    "llamabind, Q8_0": partial(ours, f"{MODEL}:Q8_0"),
    "llamabind, Q5_K_M": partial(ours, f"{MODEL}:Q5_K_M"),
    "llamabind, Q5_0": partial(ours, f"{MODEL}:Q5_0"),
    "llamabind, Q8_0, upstream's kernels": partial(ours, f"{MODEL}:Q8_0", kernels="upstream"),
    "llamabind, its default type": partial(ours, MODEL),
    "ONNX Runtime, int8, batches of 4": partial(onnx, file="onnx/model_quantized.onnx", batch=4),
    "ONNX Runtime, int8, batches of 16": partial(onnx, file="onnx/model_quantized.onnx", batch=16),
    REFERENCE: partial(onnx, file="onnx/model.onnx", batch=8),
}


def retrieve(libraries: dict[str, Library]) -> None:
    """Find each section of the manual by its heading, and compare the ranks with the float model's."""
    manual = "".join(page.read_text("utf-8") for page in sorted(MANUAL.glob("*.md")))
    sections = re.findall(r"(?m)^## (.+)\n+((?s:.{400}))", manual)
    ranks = {}
    for name, library in libraries.items():
        headings, bodies = (
            np.array(library.run(list(part))[1]) for part in zip(*sections, strict=True)
        )
        ranks[name] = np.argsort(-headings @ bodies.T)[:, :5]
    for name, top in ranks.items():
        found = (top == np.arange(len(top))[:, None]).any(axis=1).sum()
        same = (top[:, 0] == ranks[REFERENCE][:, 0]).sum()
        print(f"  {name:<44} of {len(top)}: {found} in the top 5, {same} with F32's first")


def main() -> None:
    texts: list[Any] = [words(random.Random(i).randint(8, 56), i) for i in range(256)]
    vectors = {}

    def embed(name: str, library: Library) -> float:
        cost, vectors[name] = library.run(texts)
        return cost

    with ExitStack() as stack:
        libraries = {name: stack.enter_context(start()) for name, start in CONTENDERS.items()}
        contenders = {name: partial(embed, name, library) for name, library in libraries.items()}
        server = stack.enter_context(llama_server(gguf(f"{MODEL}:Q8_0"), "--embeddings"))
        post = partial(server.post, "/v1/embeddings", {"input": texts})
        compare("Embed 256 sentences", {**contenders, "llama-server, Q8_0": partial(seconds, post)})
        retrieve(libraries)
    for name, rows in vectors.items():
        cosines = np.multiply(rows, vectors[REFERENCE]).sum(axis=1)
        print(f"  {name:<44} cosine to F32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
