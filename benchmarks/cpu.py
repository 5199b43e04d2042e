"""Real-sized models on the CPU: python -m benchmarks.cpu [WORKLOAD...]

With QUICK=1 it leaves out the longest workloads and sizes. PEERS and ROUNDS are as for benchmarks.engine.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from benchmarks import texts
from benchmarks.contenders import Answers, Contender, Library, llama_server
from benchmarks.engine import Field, Requests, entered, exactly, race, request, write
from benchmarks.harness import BUILD, MAIN, THREADS, compare, dasllama, gguf, llama_bench

QUICK = bool(os.environ.get("QUICK"))
UPSTREAM = "upstream's kernels"


def field(model: Path, n_ctx: int = 2048, *options: object, driver: str = "llamabind") -> Field:
    ours = partial(Library, driver, model, n_ctx=n_ctx)
    return {
        "llamabind": ours,
        UPSTREAM: partial(ours, kernels="upstream"),
        "llama-server": partial(llama_server, model, "-c", n_ctx, *options),
    }


def with_python(model: Path, n_ctx: int = 2048, *options: object) -> Field:
    """Also llama-cpp-python, on the same llama.cpp and at its best settings."""
    python = partial(Library, "llama_cpp_python", model, n_ctx=n_ctx, flash_attn=True)
    return field(model, n_ctx, *options) | {"llama-cpp-python": partial(python, n_threads=THREADS)}


def without_server(contenders: Field) -> Field:
    return {name: start for name, start in contenders.items() if name != "llama-server"}


def programs(model: Path, **sizes: int) -> dict[str, Callable[[], float]]:
    runs = {"llama-bench": llama_bench, "dasllama": dasllama}
    return entered({name: partial(run, model, **sizes) for name, run in runs.items()})


def limits() -> None:
    source, program = Path(__file__).with_name("limits.c"), BUILD / "limits"
    subprocess.run(["cc", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
    read, small, floats = map(float, subprocess.check_output([program, str(THREADS)]).split())
    print(f"\nLimits, on {THREADS} threads: {read / 1e9:.0f} GB/s of reading; each second,")
    print(f"  {small / 1e9:.0f} billion 8-bit and {floats / 1e9:.0f} billion float multiply-adds")


def one() -> None:
    model = gguf(MAIN)
    contenders, others = with_python(model), programs(model, generate=32)
    race("One stream, 32 tokens", contenders, lambda n: [request(1, 32, n)], others=others)


def steps() -> None:
    model = gguf(MAIN)

    def step(context: Contender, size: int) -> float:
        return statistics.median(context.run([request(size, 0, i)])[0] for i in range(5))

    with ExitStack() as stack:
        contenders = entered(without_server(field(model, 256, driver="llamabind_context")))
        running = {name: stack.enter_context(start()) for name, start in contenders.items()}
        for size in (2, 4) if QUICK else (2, 3, 4, 7):
            runs = {name: partial(step, context, size) for name, context in running.items()}
            bench = partial(llama_bench, model, prompt=size)
            compare(f"A step of {size}", {**runs, "llama-bench": bench})


def prompt(source: str = MAIN) -> None:
    model, length = gguf(source), 128 if QUICK else 512
    others = programs(model, prompt=length)
    title = f"A prompt of {length} tokens"
    if source != MAIN:
        others.pop("dasllama", None)
        title += f", {source}"
    race(title, with_python(model), lambda n: [request(length, 1, n)], others=others)


def experts() -> None:
    prompt("experts")


def deep() -> None:
    model, depth = gguf("llama8b"), 2048 if QUICK else 6144
    contenders = field(model, depth + 256)
    contenders["llamabind, q8_0"] = partial(contenders["llamabind"], kv_type="q8_0")

    def run(contender: Contender, tokens: int) -> float:
        seconds, answers = contender.run(requests := [request(depth, tokens)])
        assert exactly(requests, answers)
        return seconds

    with ExitStack() as stack:
        running = {
            name: stack.enter_context(start()) for name, start in entered(contenders).items()
        }
        runs = {name: partial(run, contender, 1) for name, contender in running.items()}
        compare(f"A prompt of {depth} tokens, the slice", runs, once=True)
        runs = {name: partial(run, contender, 24) for name, contender in running.items()}
        compare(f"One stream, 24 tokens, {depth} deep", runs)
        bench = partial(
            llama_bench, model, generate=24, depth=depth
        )  # it reads the prompt each time
        compare("The same", {"llamabind": runs["llamabind"], "llama-bench": bench}, once=True)


def streams(count: int = 4, tokens: int = 24) -> None:
    contenders = with_python(gguf(MAIN), 4096, "-np", count, "-kvu")
    title = f"{count} streams, {tokens} tokens each"
    race(title, contenders, lambda n: [request(4, tokens, n, i) for i in range(count)])


def many() -> None:
    streams(32, 12)


def with_and_without_drafts(n_ctx: int = 2048) -> Field:
    ours = partial(Library, "llamabind", gguf(MAIN), n_ctx=n_ctx)
    return {
        "llamabind": partial(ours, speculate="auto"),
        "llamabind, speculate=False": partial(ours, speculate=False),
    }


def edit() -> None:
    passage = texts.PASSAGE[: texts.PASSAGE.index(" The buildings")]
    question = texts.ask(f"Copy this text, but change Skerry Point to Raven Point.\n\n{passage}")

    def edits(requests: Requests, answers: Answers) -> bool:
        likeness = SequenceMatcher(None, answers[0][1].split(), passage.split()).ratio()
        return exactly(requests, answers) and "Raven" in answers[0][1] and likeness > 0.8

    title = "An edit of 110 tokens, its prompt cached"
    race(
        title, with_and_without_drafts(), lambda n: [write(question, 110, seed=n)], same_work=edits
    )


def chat() -> None:
    """Each round has its own seed, so both contenders write the same text."""
    question = texts.ask("Why do lighthouses flash, and how did their keepers live?")
    race(
        "A chat of 128 tokens", with_and_without_drafts(), lambda n: [write(question, 128, seed=n)]
    )


def many_plain() -> None:
    def stories(round_: int) -> Requests:
        return [write(texts.ask("Tell me a story."), 32, seed=32 * round_ + i) for i in range(32)]

    race("32 streams of prose, 32 tokens each", with_and_without_drafts(4096), stories)


def footprint() -> None:
    model, n_ctx = gguf(MAIN), 1024
    contenders = entered(with_python(model, n_ctx))
    cache_mib = 192  # 24 layers, with 4,096 F16 values in each cell

    def started(start: Callable[[], Contender]) -> float:
        began = time.perf_counter()
        with start() as contender:
            contender.run([request(1, 1)])
            return time.perf_counter() - began

    def peak(start: Callable[[], Contender]) -> float:
        with start() as contender:
            contender.run([request(128 if QUICK else 512, 4)])
            return float(contender.peak_mib() - cache_mib) / (model.stat().st_size >> 20)

    compare("Process start to first token", {n: partial(started, s) for n, s in contenders.items()})
    peaks = {name: partial(peak, start) for name, start in contenders.items()}
    compare("Peak memory beyond the KV cache", peaks, "files", once=True)


WORKLOADS = [limits, one, steps, prompt, experts, deep, streams, footprint]
LONG = [many, edit, chat, many_plain]

if __name__ == "__main__":
    for workload in itertools.chain(WORKLOADS, [] if QUICK and not sys.argv[1:] else LONG):
        if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
            workload()
