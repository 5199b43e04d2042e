"""What a process boundary costs: `IsolatedEngine`, and HTTP beside llama-server."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.contenders import Library, Server, llama_server
from benchmarks.engine import N_CTX, race, write
from benchmarks.harness import SMALL, compare, gguf, seconds
from benchmarks.texts import words


def stream(server: Server, prompt: str) -> None:
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 32,
        "ignore_eos": True,
    }
    events = server.post(
        "/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    assert json.loads(events.split(b"data: ")[-2])["usage"]["completion_tokens"] == 32


def clients(server: Server, rounds: Any) -> float:
    prompts = [words(12, next(rounds)) for _ in range(32)]
    with ThreadPoolExecutor(32) as pool:
        return seconds(lambda: list(pool.map(partial(stream, server), prompts)))


if __name__ == "__main__":
    model = gguf(f"{SMALL}:Q8_0")
    both: Any = {
        f"llamabind{name}": partial(Library, "llamabind", model, isolated=bool(name))
        for name in (", isolated", "")
    }
    race("One stream, 128 tokens", both, lambda _: [write("Once", 128)])
    race("32 at once", both, lambda round_: [write(words(12, round_, i), 32) for i in range(32)])
    serve = [sys.executable, "-m", "llamabind", "serve", "--speculate=off", f"m={model}"]
    with (
        Server(*serve, health="/readyz") as ours,
        llama_server(model, "-c", N_CTX, "-np", 32, "-kvu") as theirs,
    ):
        servers = {"llamabind serve": ours, "llama-server, 32 slots": theirs}
        compare(
            "32 streaming clients over HTTP",
            {name: partial(clients, s, itertools.count()) for name, s in servers.items()},
        )
