"""`Engine` beside llama.cpp's programs, on any vocabulary: python -m benchmarks.gpu MODEL WORKLOAD

Prompts are token ids, so the model's weights may be random.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import llamabind as lb
from benchmarks.contenders import Library, llama_server
from benchmarks.engine import N_CTX, Field, race, request
from benchmarks.harness import PEERS, llama_bench
from llamabind.backend import system
from llamabind.capi import _loader

PROMPT = int(os.environ.get("PROMPT_TOKENS", 2048))


def field(model: Path) -> Field:
    # The peers would silently take the CPU where they cannot find the toolkit's libraries.
    build = _loader.build_info()
    folders = [*build["toolkit"].split(";"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    listed = subprocess.check_output([PEERS / "llama-bench", "--list-devices"], text=True)
    assert build["backend"] == "cpu" or f"{build['backend']}0" in listed.lower(), listed
    return {
        "llamabind": partial(Library, "llamabind", model, n_ctx=N_CTX),
        "llama-server": partial(llama_server, model, "-c", N_CTX),
    }


def one(model: Path) -> None:
    bench = {"llama-bench": partial(llama_bench, model, generate=128)}
    race("One stream, 128 tokens", field(model), lambda n: [request(1, 128, n)], others=bench)
    with lb.Engine(model, n_ctx=N_CTX) as llm:
        began, worked = time.perf_counter(), time.process_time()
        llm.generate([1], max_tokens=256, ignore_eos=True).result()
        cores = (time.process_time() - worked) / (time.perf_counter() - began)
    print(f"  It keeps {cores:.1f} CPU cores busy")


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


def constrained(model: Path) -> None:
    tokens = PROMPT // 16
    ours = field(model)["llamabind"]
    contenders = {"llamabind": ours, "llamabind, one thread": partial(ours, threads=1)}
    words = {"regex": "( w[0-9]{1,6}){500}", "ignore_eos": None}  # what the slices' vocabulary has
    race(
        f"32 at once under a regex, {tokens} tokens each",
        contenders,
        lambda n: [request(tokens // 4, tokens, n, i) | words for i in range(32)],
    )


def kernels(model: Path) -> None:
    """A machine with a GPU often has a newer CPU than our own figures are from."""
    print(system.describe_cpu())
    on_cpu = partial(Library, "llamabind", model, n_ctx=N_CTX, device="cpu")
    contenders = {
        f"llamabind, kernels={name}": partial(on_cpu, kernels=name)
        for name in system.available_kernels()
    }
    depth = PROMPT // 4
    race(f"A prompt of {depth} tokens", contenders, lambda n: [request(depth, 1, n)])
    race(
        "4 streams, 32 tokens each", contenders, lambda n: [request(1, 32, n, i) for i in range(4)]
    )
    race("One stream, 32 tokens", contenders, lambda n: [request(1, 32, n)])
    race(f"One stream, 32 tokens, {PROMPT} deep", contenders, lambda _: [request(PROMPT, 32)])


if __name__ == "__main__":
    workloads = {each.__name__: each for each in (one, prompt, many, constrained, kernels)}
    workloads[sys.argv[2]](Path(sys.argv[1]))
