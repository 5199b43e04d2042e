"""`Engine` beside llama.cpp's programs, on any vocabulary: python -m benchmarks.gpu MODEL WORKLOAD

Prompts are token ids, so the model's weights may be random.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llamabind as lb
from benchmarks.contenders import Contender, Library, Server, llama_server
from benchmarks.engine import N_CTX, Field, Requests, exactly, race, request
from benchmarks.harness import PEERS, ROUNDS, llama_bench
from llamabind.backend import system
from llamabind.capi import _loader

PROMPT = int(os.environ.get("PROMPT_TOKENS", 2048))
STREAM = PROMPT // 16  # the tokens that a stream generates
OUR_DEFAULTS = """
import collections, sys, llamabind as lb
with lb.Engine(sys.argv[1]) as llm:
    layers = dict(collections.Counter(llm.model.layer_devices))
    print(f"  llamabind chose n_ctx={llm.n_ctx}, {llm.max_parallel} at once, layers on {layers}")
"""
Timings = Iterator[tuple[str, float]]


def check_peers() -> None:
    # The peers would silently take the CPU where they cannot find the toolkit's libraries.
    build = _loader.build_info()
    folders = [*build["toolkit"].split(";"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    listed = subprocess.check_output([PEERS / "llama-bench", "--list-devices"], text=True)
    assert build["backend"] == "cpu" or f"{build['backend']}0" in listed.lower(), listed


def field(model: Path) -> Field:
    """Both sides with the same small context, so that they fit on the card together."""
    return {
        "llamabind": partial(Library, "llamabind", model, n_ctx=N_CTX),
        "llama-server": partial(llama_server, model, "-c", N_CTX),
    }


def timed(contender: Contender, requests: Requests) -> float:
    seconds, answers = contender.run(requests)
    if not exactly(requests, answers):
        raise AssertionError(f"The contender did other work: {answers}")
    return seconds


def median(contender: Contender, make: Callable[[int], Requests]) -> float:
    """Of three rounds at most, which is enough to leave out a cold first one."""
    return statistics.median(timed(contender, make(n)) for n in range(min(ROUNDS, 3)))


def one_at_a_time(title: str, contenders: Field, measure: Callable[[Contender], Timings]) -> None:
    """Each side has the card to itself, since each sizes itself by the memory that is free."""
    print(f"\n{title}")
    ours: dict[str, float] = {}
    for name, start in contenders.items():
        with start() as contender:
            for work, seconds in measure(contender):
                ratio = seconds / ours.setdefault(work, seconds)
                print(f"  {name:<14}{work:<46} {seconds:8.3f} s  x{ratio:.2f}", flush=True)


def under_load(contender: Contender) -> Timings:
    if isinstance(contender, Server):
        chosen = contender.get("/props")
        n_ctx, slots = chosen["default_generation_settings"]["n_ctx"], chosen["total_slots"]
        print(f"  llama-server chose n_ctx={n_ctx}, {slots} at once")

    def together(count: int, prompt: int, tokens: int) -> tuple[str, float]:
        seconds = median(
            contender,
            lambda n: [request(prompt, tokens, count, prompt, n, i) for i in range(count)],
        )
        return f"{count} at once, {prompt} tokens in and {tokens} out", seconds

    yield together(1, 1, STREAM)
    yield together(1, PROMPT, 1)
    yield together(32, STREAM // 4, STREAM)
    yield together(16, PROMPT, STREAM // 2)


def defaults(model: Path) -> None:
    """What a user gets who gives nothing but the model."""
    contenders: Field = {
        "llamabind": partial(Library, "llamabind", model),
        "llama-server": partial(Server, PEERS / "llama-server", "-m", model),
    }
    subprocess.run([sys.executable, "-c", OUR_DEFAULTS, model], check=True)
    one_at_a_time("Default settings", contenders, under_load)


def before_and_after_filling(n_ctx: int, contender: Contender) -> Timings:
    stream = [request(STREAM // 4, STREAM)]  # always the same, so that it displaces no other prefix
    yield "one stream, empty cache", median(contender, lambda _: stream)
    for i in range(4):  # llama-server has four slots
        timed(contender, [request(n_ctx // 4 - STREAM, 1, i)])
    # This one pays for moving the idle prefixes, on a side that moves them.
    yield "one stream, the first after filling the cache", timed(contender, stream)
    yield "one stream, later ones", median(contender, lambda _: stream)


def full_cache(model: Path) -> None:
    """Idle prefixes must not slow a step, though some backends read the whole cache in each."""
    n_ctx = 16 * PROMPT
    for kind in ("f16", "q8_0"):
        contenders: Field = {
            "llamabind": partial(Library, "llamabind", model, n_ctx=n_ctx, kv_type=kind),
            "llama-server": partial(llama_server, model, "-c", n_ctx, "-ctk", kind, "-ctv", kind),
        }
        title = f"{STREAM} tokens beside idle prefixes that fill {n_ctx} tokens of {kind} KV cache"
        one_at_a_time(title, contenders, partial(before_and_after_filling, n_ctx))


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
    check_peers()
    workloads = (defaults, full_cache, one, prompt, many, constrained, kernels)
    {each.__name__: each for each in workloads}[sys.argv[2]](Path(sys.argv[1]))
