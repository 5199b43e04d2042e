"""`Context` beside llama-bench, the cost of the import, and of a second context."""

import math
import statistics
import subprocess
import sys
from pathlib import Path

import llamabind as lb
from benchmarks.harness import SMALL, compare, gguf, llama_bench, seconds
from llamabind.samplers import Greedy, LogitBias


def resident_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def import_ms() -> float:
    code = "import time; t = time.perf_counter(); import llamabind; print(time.perf_counter() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    path = gguf(f"{SMALL}:Q8_0")
    model = lb.Model(path)
    ctx = model.context(n_ctx=1024)
    endings = {token: -math.inf for token in range(model.n_vocab) if model.is_eog(token)}
    sampler = model.sampler(LogitBias(endings), Greedy())

    def stream() -> float:
        ctx.memory.clear()
        ctx.decode(model.tokenize("Once"))
        cost = seconds(lambda: list(ctx.stream("", sampler=sampler, max_tokens=128)))
        assert len(ctx.memory.tokens()) == 129
        return cost

    def decode() -> float:
        ctx.memory.clear()
        return seconds(lambda: ctx.decode(range(1000, 1512)))

    compare(
        "Generate 128 tokens",
        {"ctx.stream": stream, "llama-bench": lambda: llama_bench(path, generate=128)},
    )
    compare(
        "Read 512 tokens",
        {"ctx.decode": decode, "llama-bench": lambda: llama_bench(path, prompt=512)},
    )

    print(f"\nimport llamabind: {statistics.median(import_ms() for _ in range(9)):.1f} ms")
    before = resident_mib()
    with model.context(n_ctx=256) as second:
        second.decode([1000])
        added = resident_mib() - before
    print(
        f"A second context of 256 tokens: {added:.0f} MiB; the weights: {path.stat().st_size >> 20} MiB"
    )


if __name__ == "__main__":
    main()
