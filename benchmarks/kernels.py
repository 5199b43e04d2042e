"""Each family and type of weights against llama-bench: python -m benchmarks.kernels [SOURCE...]

A source is a model, or a slice such as "gemma4:Q4_0". Every value of LLAMABIND_KERNELS that is ours takes part,
or those in KERNELS. To race on AVX2 alone, set KERNELS=avx2 and give `make peers` PEER_OPTIONS=-DGGML_NATIVE=OFF.
"""

import os
import statistics
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.contenders import Contender, Library
from benchmarks.engine import request
from benchmarks.harness import MAIN, compare, gguf, llama_bench
from llamabind.backend import system

SOURCES = [MAIN, "qwen35", "qwen35:IQ4_XS", "gptoss", "gemma4", "gemma4:Q4_0", "gemma4moe"]
SOURCES += [f"qwen35:{kind}" for kind in ("IQ3_XXS", "IQ3_S", "IQ2_S", "Q3_K", "Q2_K", "F16")]
SIZES = {"a prompt of 256": 256, "a step of 4": 4, "one stream": 1}


def step(context: Contender, size: int) -> float:
    repeats = 1 if size > 64 else 5  # as llama_bench does
    return statistics.median(context.run([request(size, 0, i)])[0] for i in range(repeats))


def race(source: str) -> None:
    model = gguf(source)
    start = partial(Library, "llamabind_context", model, n_ctx=256)
    with ExitStack() as stack:
        ours = [name for name in system.available_kernels() if name != "upstream"]
        names = os.environ.get("KERNELS", "").split() or ours
        running = {name: stack.enter_context(start(kernels=name)) for name in names}
        for title, size in SIZES.items():
            runs = {f"llamabind, {name}": partial(step, one, size) for name, one in running.items()}
            runs["llama-bench"] = partial(llama_bench, model, prompt=size)
            compare(f"{source}, {title}", runs)


if __name__ == "__main__":
    for source in sys.argv[1:] or SOURCES:
        race(source)
