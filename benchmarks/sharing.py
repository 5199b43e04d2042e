"""Threads beside other programs: the slowest token on a busy machine, and the speed on a free one."""

import functools
import subprocess
import sys
import time
from contextlib import ExitStack

import llamabind as lb
from benchmarks.harness import SMALL, THREADS, compare


def token_times(model: lb.Model, threads: int, count: int) -> list[float]:
    """From a new context's first token."""
    times = []
    with model.context(n_ctx=256, threads=threads) as ctx:
        for token in range(count):
            began = time.perf_counter()
            ctx.decode([1000 + token])
            times.append(time.perf_counter() - began)
    return times


def main() -> None:
    with lb.Model(f"{SMALL}:Q8_0", device="cpu") as model, ExitStack() as stack:

        def total(threads: int) -> float:
            return sum(token_times(model, threads, 16))

        def slowest(threads: int) -> float:
            return max(token_times(model, threads, 16))

        free = {f"threads={n}": functools.partial(total, n) for n in (1, THREADS)}
        compare("16 tokens on a free machine", free)
        for _ in range(THREADS):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        taken = {f"threads={n}": functools.partial(slowest, n) for n in (1, THREADS, 4 * THREADS)}
        compare("The slowest of 16 tokens, with every core busy", taken)


if __name__ == "__main__":
    main()
