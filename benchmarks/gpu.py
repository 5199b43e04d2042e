"""`Engine` beside llama.cpp's programs, on any vocabulary: python -m benchmarks.gpu MODEL WORKLOAD

Prompts are token ids, so the model's weights may be random.
"""

import os
import sys
from functools import partial
from pathlib import Path

from benchmarks.contenders import Library, llama_server
from benchmarks.engine import N_CTX, Field, race, request
from benchmarks.harness import llama_bench

PROMPT = int(os.environ.get("PROMPT_TOKENS", 2048))


def field(model: Path) -> Field:
    return {
        "llamabind": partial(Library, "llamabind", model, n_ctx=N_CTX),
        "llama-server": partial(llama_server, model, "-c", N_CTX),
    }


def one(model: Path) -> None:
    bench = {"llama-bench": partial(llama_bench, model, generate=128)}
    race("One stream, 128 tokens", field(model), lambda n: [request(1, 128, n)], others=bench)


def prompt(model: Path) -> None:
    contenders = field(model)
    for size in (1024, 2048):  # to tune the default by
        wider = partial(Library, "llamabind", model, n_ctx=N_CTX, n_ubatch=size)
        contenders[f"llamabind, n_ubatch={size}"] = wider
    bench = {"llama-bench": partial(llama_bench, model, prompt=PROMPT)}
    race(
        f"A prompt of {PROMPT} tokens", contenders, lambda n: [request(PROMPT, 1, n)], others=bench
    )


def many(model: Path) -> None:
    contenders, tokens = field(model), PROMPT // 16
    contenders["llama-server, 32 slots"] = partial(
        llama_server, model, "-c", N_CTX, "-np", 32, "-kvu"
    )
    race(
        f"32 at once, {tokens} tokens each",
        contenders,
        lambda n: [request(tokens // 4, tokens, n, i) for i in range(32)],
    )


if __name__ == "__main__":
    {"one": one, "prompt": prompt, "many": many}[sys.argv[2]](Path(sys.argv[1]))
