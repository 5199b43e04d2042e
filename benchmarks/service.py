"""A long-running service: python -m benchmarks.service [WORKLOAD...]"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import llamabind as lb
from benchmarks.contenders import Contender, Library, Server, llama_server
from benchmarks.engine import request
from benchmarks.harness import MAIN, SMALL, compare, gguf


def chats() -> None:
    model, histories = gguf(f"{SMALL}:Q8_0"), {}

    def turn(contender: Contender) -> float:
        """The median time to the first token, over one turn of each chat."""
        own = histories.setdefault(contender, [request(1000, 1, i) for i in range(20)])
        for chat in own:
            chat["prompt"] += request(20, 1, len(chat["prompt"]))["prompt"]
        return statistics.median(contender.run([chat])[0] for chat in own)

    with Library("llamabind", model, n_ctx=4096) as ours, llama_server(model, "-c", 4096) as server:
        contenders = {"llamabind": partial(turn, ours), "llama-server": partial(turn, server)}
        compare("20 chats of 1,000 tokens in n_ctx=4096, first token, the 135M", contenders)


def restart() -> None:
    model, costs = gguf(MAIN), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(4):
            began = time.perf_counter()
            with Library("llamabind", model, n_ctx=4096, cache_dir=folder) as ours:
                ours.run([request(4000, 1)])
                costs.append(time.perf_counter() - began)
                ours.process.communicate()  # an ordinary exit
    cold, warm = costs[0], statistics.median(costs[1:])
    print(f"\nA 4,000-token prompt with loading: cold {cold:.1f} s, after a restart {warm:.2f} s")
    print(f"  x{cold / warm:.1f}")


def sharing() -> None:
    model = gguf(MAIN)

    def together(processes: list[Library]) -> float:
        with ThreadPoolExecutor(len(processes)) as pool:
            job = [request(1, 48 // len(processes), time.time_ns())]
            return statistics.mean(pool.map(lambda process: process.run(job)[0], processes))

    for count in (1, 2, 4):
        with ExitStack() as stack:
            if count == 1:
                busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(busy.kill)
            contenders = {}
            for name, threads in [("default threads", None), ("threads=1", 1)]:
                start = partial(Library, "llamabind", model, n_ctx=256, threads=threads)
                group = [stack.enter_context(start()) for _ in range(count)]
                contenders[name] = partial(together, group)
            compare(f"{count} processes" if count > 1 else "Beside a busy process", contenders)


Stream = Callable[[dict[str, Any]], Iterable[object]]


def _from_server(server: Server, job: dict[str, Any]) -> Iterable[object]:
    body = json.dumps(job | {"stream": True}).encode()
    with urllib.request.urlopen(f"{server.url}/completion", body) as response:
        yield from (line for line in response if line.startswith(b"data:"))


def mixed() -> None:
    model, depth, gaps = gguf("llama8b"), 2048, {}

    def load(name: str, stream: Stream) -> float:
        def times(job: dict[str, Any]) -> list[float]:
            return [time.perf_counter() for _ in stream(job)]

        began = time.perf_counter()
        with ThreadPoolExecutor(5) as pool:
            streams = [pool.submit(times, request(depth, 48, i)) for i in range(4)]
            if name in gaps:  # the first round reads the streams' own prompts
                time.sleep(0.5)
                pool.submit(times, request(depth, 1, time.time_ns())).result()
        gaps[name] = max(b - a for future in streams for a, b in pairwise(future.result()))
        return time.perf_counter() - began

    with (
        lb.Engine(model, n_ctx=16384, speculate=False) as llm,
        llama_server(model, "-c", 16384, "-np", 6, "-kvu", "--no-cache-idle-slots") as server,
    ):

        def ours(job: dict[str, Any]) -> Iterable[object]:
            return llm.generate(job["prompt"], max_tokens=job["n_predict"], ignore_eos=True)

        streams: dict[str, Stream] = {
            "llamabind": ours,
            "llama-server": partial(_from_server, server),
        }
        title = "Four streams 2,048 deep while a prompt of 2,048 arrives, the slice"
        compare(title, {name: partial(load, name, stream) for name, stream in streams.items()})
    for name, gap in gaps.items():
        print(f"  {name:<44} {gap:8.3f} s, the worst gap between tokens")


if __name__ == "__main__":
    for workload in (chats, restart, sharing, mixed):
        if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
            workload()
