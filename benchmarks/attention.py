"""What a shared prefix and the fixed order of sums cost: python -m benchmarks.attention [WORKLOAD...]

`order` needs another build to compare with: copy its folder of libraries to build/before/lib. Commit 2b66f7a
is the last whose attention chose its order of sums freely.
"""

import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.contenders import Contender, Library
from benchmarks.engine import Field, Requests, exactly, race, request
from benchmarks.harness import BUILD, MAIN, SMALL, compare, gguf

STREAMS, STEPS, SHARED = 16, 24, 1536


def step_behind(engine: Contender, prefix: list[int]) -> float:
    """Seconds for one step of all streams. Their prompts are cached, and their first step is left out."""

    def streams(tokens: int) -> Requests:
        own = [request(2, tokens, i) for i in range(STREAMS)]
        return [{**one, "prompt": prefix + one["prompt"]} for one in own]

    engine.run(streams(1))
    short, _ = engine.run(streams(1))
    long, answers = engine.run(requests := streams(1 + STEPS))
    assert exactly(requests, answers)
    return (long - short) / STEPS


def shared() -> None:
    for source in f"{SMALL}:Q8_0", "llama8b":
        start = partial(Library, "llamabind", gguf(source), n_ctx=4096)
        with start() as alone, start() as behind:
            behind.run([prefix := request(SHARED, 1)])
            runs = {
                "no prefix": partial(step_behind, alone, []),
                f"behind {SHARED} shared tokens": partial(step_behind, behind, prefix["prompt"]),
            }
            compare(f"{source}, a step of {STREAMS} streams", runs)


def both_builds(source: str, n_ctx: int) -> Field:
    ours = partial(Library, "llamabind", gguf(source), n_ctx=n_ctx)
    return {"llamabind": ours, "llamabind, before": partial(ours, preset="before")}


def order() -> None:
    if not (BUILD / "before/lib").exists():
        print("\nThere is no build/before/lib to compare with.")
        return
    race("A prompt of 256 tokens", both_builds(MAIN, 2048), lambda n: [request(256, 1, n)])
    race("One stream, 32 tokens", both_builds(MAIN, 2048), lambda n: [request(1, 32, n)])
    race(
        "32 streams, 12 tokens each",
        both_builds(MAIN, 4096),
        lambda n: [request(4, 12, n, i) for i in range(32)],
    )

    def run(engine: Contender, tokens: int) -> float:
        return engine.run([request(6144, tokens)])[0]

    with ExitStack() as stack:
        builds = both_builds("llama8b", 6400)
        running = {name: stack.enter_context(start()) for name, start in builds.items()}
        runs = {name: partial(run, engine, 1) for name, engine in running.items()}
        compare("A prompt of 6,144 tokens, the slice", runs, once=True)
        runs = {name: partial(run, engine, 24) for name, engine in running.items()}
        compare("One stream, 24 tokens, 6,144 deep", runs)


if __name__ == "__main__":
    for workload in shared, order:
        if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
            workload()
