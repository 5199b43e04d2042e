"""What the build changes: a step's cost beside upstream's own build, and the portable build's speed."""

from functools import partial
from typing import Any

import llamabind as lb
from benchmarks.contenders import Library
from benchmarks.engine import race, write
from benchmarks.harness import SMALL, compare, gguf, llama_bench, seconds
from benchmarks.texts import words


def step(ctx: lb.Context, size: int) -> float:
    """As llama-bench does it: the second of two runs on an empty context."""
    for _ in range(2):
        ctx.memory.clear()
        cost = seconds(lambda: ctx.decode(range(1000, 1000 + size)))
    return cost


def milliseconds(measure: Any, *arguments: Any, **options: Any) -> float:
    return 1000 * float(measure(*arguments, **options))


if __name__ == "__main__":
    path = gguf(f"{SMALL}:Q8_0")
    with lb.Model(path) as model:
        ctx = model.context(n_ctx=256)
        for size in (1, 2, 4, 8, 16, 64):
            contenders: Any = {
                "ctx.decode": partial(milliseconds, step, ctx, size),
                "llama-bench": partial(milliseconds, llama_bench, path, prompt=size),
            }
            compare(f"A step of {size}", contenders, "ms")

    builds: Any = {
        f"llamabind, {preset}": partial(Library, "llamabind", path, preset)
        for preset in ("portable", "cpu")
    }
    race("One stream, 128 tokens", builds, lambda _: [write("Once", 128)])
    race("A 400-word prompt", builds, lambda round_: [write(words(400, round_), 1)])
