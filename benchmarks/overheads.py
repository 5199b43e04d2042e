"""What Python costs an `Engine`: long queues, a busy thread, the event loop, and constraints."""

import asyncio
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import llamabind as lb
from benchmarks import texts
from benchmarks.core import resident_mib
from benchmarks.harness import SMALL, THREADS, compare, seconds
from llamabind.engine.prepare.constraints import Compiler

VOCABULARY = Path(__file__).parents[1] / "vendor/llama.cpp/models/ggml-vocab-qwen2.gguf"


def queues(llm: lb.Engine) -> None:
    print("\nQueued requests of 8 tokens")
    for count in (100, 100, 1000):
        began = time.perf_counter()
        started = [
            llm.generate(texts.words(3, count, i), max_tokens=8, ignore_eos=True)
            for i in range(count)
        ]
        llm.score([1])  # returns once all of them are prepared
        memory = resident_mib()
        tokens = sum(len(generation.result().tokens) for generation in started)
        print(
            f"  {count:5}: {1000 * (time.perf_counter() - began) / tokens:.2f} ms a token, {memory:.0f} MiB"
        )


def busy_thread(llm: lb.Engine) -> None:
    def generate() -> float:
        return seconds(lambda: llm.generate("Once", max_tokens=64, ignore_eos=True).result())

    def beside() -> float:
        stop = threading.Event()

        def spin() -> None:
            while not stop.is_set():
                pass

        threading.Thread(target=spin).start()
        try:
            return generate()
        finally:
            stop.set()

    compare(
        "64 tokens, with a core left free",
        {"alone": generate, "beside a busy Python thread": beside},
    )


async def stalls(llm: lb.Engine) -> None:
    async def read(i: int) -> None:
        async for _ in llm.chat(texts.words(12, i), max_tokens=32, ignore_eos=True):
            pass

    streams, worst = asyncio.gather(*map(read, range(32))), 0.0
    while not streams.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        worst = max(worst, time.perf_counter() - began - 0.001)
    print(f"\nThe event loop's worst stall, with 32 streams: {1000 * worst:.1f} ms")


def between_steps(llm: lb.Engine) -> None:
    """The time from one native step to the next, in which a GPU would idle."""
    runner, gaps, ended = llm._dispatcher.worker.runner, [], 0.0
    step = runner.step

    def timed(spans: Any) -> Any:
        nonlocal ended
        if len(spans) == 32:
            gaps.append(time.perf_counter() - ended)
        sampled = step(spans)
        ended = time.perf_counter()
        return sampled

    runner.step = timed
    print("\nPython's time in a step of 32 streams")
    for regex in (None, "[a-z ]{500}", "[A-Za-z0-9 .,]{500}", "([a-z]+ ){100}"):
        gaps.clear()
        options = {"regex": regex} if regex else {"ignore_eos": True}
        for each in [llm.generate("Once", max_tokens=24, seed=i, **options) for i in range(32)]:
            each.result()
        print(f"  {regex or 'no constraint':<22} {1000 * statistics.median(gaps):.1f} ms")
    runner.step = step


def masks() -> None:
    answer = '{"name": "Maria Lopez", "age": 34, "job": "nurse", "city": "Madrid", "email": "maria@example.com"}'
    with lb.Model(VOCABULARY, vocab_only=True) as model:
        compiler, tokens = Compiler(model._weights), model.tokenize(answer)

        def follow() -> None:
            matcher = compiler.matcher(texts.SCHEMA, None)
            for token in tokens:
                matcher.mask()
                matcher.accept(token)
                matcher.forced()

        first, later = seconds(follow), min(seconds(follow) for _ in range(5))
        print(
            f"\nA schema on {model.n_vocab:,} tokens: {1000 * later / len(tokens):.3f} ms a token",
            end="",
        )
        print(f", and {first:.2f} s for an engine's first")


if __name__ == "__main__":
    with lb.Model(f"{SMALL}:Q8_0") as shared:
        with lb.Engine(shared, speculate=False) as engine:
            between_steps(engine)
            queues(engine)
            asyncio.run(stalls(engine))
        with lb.Engine(shared, threads=max(1, THREADS - 1), speculate=False) as engine:
            busy_thread(engine)
    masks()
