"""`Embedder` beside llama-server and sentence-transformers."""

import json
import random
import subprocess
from functools import partial

import llamabind as lb
from benchmarks.contenders import llama_server
from benchmarks.harness import PEERS, THREADS, compare, gguf, seconds
from benchmarks.texts import words

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TORCH = f"""
import json, sys, time, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads({THREADS})
model = SentenceTransformer({MODEL!r}, device="cpu")
for line in sys.stdin:
    began = time.perf_counter()
    model.encode(json.loads(line))
    print(time.perf_counter() - began, flush=True)
"""


def sentences(count: int) -> list[str]:
    return [words(random.Random(i).randint(8, 56), i) for i in range(count)]


def main() -> None:
    texts, half = sentences(256), gguf(f"{MODEL}:F16")
    python = PEERS.parents[1] / "reference" / "bin" / "python"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        lb.Embedder(MODEL) as default,
        lb.Embedder(half) as same_file,
        llama_server(half, "--embeddings") as server,
        subprocess.Popen([python, "-c", TORCH], text=True, **pipes) as torch,
    ):

        def reference() -> float:
            print(json.dumps(texts), file=torch.stdin, flush=True)
            return float(torch.stdout.readline())

        contenders = {
            f"llamabind ({lb.inspect(default.model.path).quantization})": partial(
                seconds, lambda: default.embed(texts)
            ),
            "llamabind, on llama-server's file": partial(seconds, lambda: same_file.embed(texts)),
            "llama-server (F16)": partial(
                seconds, lambda: server.post("/v1/embeddings", {"input": texts})
            ),
            "sentence-transformers": reference,
        }
        compare("Embed 256 sentences", contenders)
        for count in (500, 5000):
            print(
                f"  {count} sentences: {1000 * seconds(partial(default.embed, sentences(count))) / count:.2f} ms each"
            )


if __name__ == "__main__":
    main()
