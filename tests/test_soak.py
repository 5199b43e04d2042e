"""10,000 mixed requests through each boundary: `make soak`."""

import gc
import json
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import llamabind as lb
from llamabind.server import create_app
from tests import checkpoints
from tests.support import serving, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
ENDLESS = {"ignore_eos": True}


def through_engine(llm, n, rng):
    prompt, action = "shared " * rng.randrange(8) + str(n), rng.random()
    if action < 0.55:
        assert llm.chat(prompt, regex=f"{n}:[a-z]{{4}}").result().text.startswith(f"{n}:")
    elif action < 0.6:  # a few of these overfill the pool
        assert len(llm.generate(prompt, max_tokens=150, **ENDLESS).result().tokens) == 150
    elif action < 0.7:
        with llm.generate(prompt, **ENDLESS) as generation:
            next(generation, None)
    elif action < 0.8:
        llm.generate(prompt, **ENDLESS)
    elif action < 0.9:
        llm.generate(prompt, timeout=0.002, **ENDLESS).result()
    else:
        llm.chat(
            *rng.choice([["x" * 600], [[{"role": "bot"}]], [prompt]]), grammar="root ::= ("
        ).result()


def through_http(http, n, rng):
    body = {
        "model": rng.choice(["here", "child"]),
        "messages": [{"role": "user", "content": str(n)}],
    }
    action = rng.random()
    if action < 0.7:
        response = http.post("/v1/chat/completions", json=body | {"regex": f"{n}:[a-z]{{4}}"})
        assert response.status_code == 503 or response.json()["choices"][0]["message"][
            "content"
        ].startswith(f"{n}:")
    elif action < 0.9:
        with http.stream(
            "POST", "/v1/chat/completions", json=body | ENDLESS | {"stream": True}
        ) as response:
            next(response.iter_lines())
    else:
        assert http.post("/v1/chat/completions", content=json.dumps(body)[:-1]).status_code == 400


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return resident, threading.active_count(), len(os.listdir("/proc/self/fd"))


def test_soak(tmp_path, caplog):
    caplog.set_level("CRITICAL", "llamabind")  # pytest would keep every record
    checkpoints.make(tmp_path)
    path, outcomes = lb.convert(tmp_path, tmp_path / "m.gguf"), Counter()
    options = {"n_ctx": 512, "max_parallel": 6, "threads": 1, "chat_template": TEMPLATE}
    with (
        lb.Engine(path, speculate="ngram", **options) as here,
        lb.IsolatedEngine(path, **options) as child,
        serving(create_app({"here": here, "child": child})) as url,
    ):

        def request(n, http):
            rng = random.Random(n)
            if n % 1000 == 500:
                os.kill(child.pid, signal.SIGKILL)
            try:
                through_http(http, n, rng) if n % 3 == 2 else through_engine(
                    (here, child)[n % 3], n, rng
                )
            except (lb.InvalidInputError, lb.DeadlineError, lb.WorkerCrashedError) as error:
                return type(error).__name__
            return "answered"

        def run(numbers):
            with httpx.Client(base_url=url, timeout=120) as http, ThreadPoolExecutor(12) as pool:
                outcomes.update(pool.map(lambda n: request(n, http), numbers))
            for llm in (here, child):
                until(lambda: llm.stats().active + llm.stats().queued == 0)  # noqa: B023
            until(lambda: not any(slot.busy for slot in here._worker.cache.slots))
            return usage()

        warm, end = run(range(2000)), run(range(2000, 10_000))
    print(outcomes, warm, end)
    assert outcomes["answered"] > 8000
    assert outcomes["WorkerCrashedError"]
    assert end[0] - warm[0] < 32 << 20
    assert end[1] <= warm[1]
    assert end[2] <= warm[2] + 2  # sockets that the server has yet to close
