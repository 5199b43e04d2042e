"""Many mixed requests at once: `make soak`."""

import ctypes
import gc
import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import llamabind as lb
from llamabind.server import create_app
from tests import checkpoints
from tests.support import fresh_logprobs, serving, until, worker_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
WARM_UP, MEASURED = 2000, 8000  # requests; the first fill every bounded cache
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


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in names.split()]


def usage():
    """Free memory that the allocators keep is resident too, so what is in use shows smaller leaks."""
    sys._clear_type_cache()  # it keeps up to 4,096 names of attributes
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    heap = mallinfo2()
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * 4096,
        "malloc bytes": heap.uordblks + heap.hblkhd,
        "Python objects": sys.getallocatedblocks(),
        "threads": threading.active_count(),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def test_soak(tmp_path, caplog):
    for logger in ("llamabind", "asyncio"):  # pytest would keep every record
        caplog.set_level("CRITICAL", logger)
    checkpoints.make(tmp_path)
    path, outcomes = lb.convert(tmp_path, tmp_path / "m.gguf"), Counter()
    options = {"n_ctx": 512, "max_parallel": 6, "threads": 1, "chat_template": TEMPLATE}
    options["cache_ram"] = 1 << 20  # so that it is full before the first measurement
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
            until(lambda: not any(slot.busy for slot in worker_of(here).cache.slots))
            return usage()

        warm, end = run(range(WARM_UP)), run(range(WARM_UP, WARM_UP + MEASURED))
    growth = {name: end[name] - warm[name] for name in warm}
    print(outcomes, warm, growth)
    assert outcomes["answered"] > 0.8 * (WARM_UP + MEASURED)
    assert outcomes["WorkerCrashedError"]
    assert growth["Python objects"] < MEASURED / 2
    assert growth["malloc bytes"] < 128 * MEASURED
    assert growth["resident bytes"] < 32 << 20
    assert growth["threads"] <= 0
    assert growth["open files"] <= 2  # sockets that the server has yet to close


def test_a_mixed_load_on_a_real_model(smol):
    """Each answer's first token is checked against a lone context, while all kinds of request run."""
    words = ["red", "cat", "Rome", "seven", "oak", "iron", "blue", "moon"]
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    prompts = {word: smol.tokenize(f"Key: {word}. " * 6 + "Key:") for word in words}
    expected = {word: fresh_logprobs(smol, prompts[word], [0])[0] for word in words}

    def request(n):
        rng = random.Random(n)
        word, action = rng.choice(words), rng.random()
        if action < 0.4:
            result = llm.generate(prompts[word], temperature=0, max_tokens=6, logprobs=0).result()
            first = result.logprobs[0]
            assert first.text == f" {word}"
            assert first.logprob == pytest.approx(expected[word][first.token], abs=0.02)
        elif action < 0.5:
            assert llm.chat(f"Count {word}.", schema=schema).result().parsed["n"] in (1, 2)
        elif action < 0.6:
            labels = [f" {other}. Key" for other in words]
            result = llm.generate(prompts[word], choices=labels, temperature=0).result()
            assert result.text == f" {word}. Key"
        elif action < 0.8:
            with llm.chat(f"Tell of {word}. " * rng.randrange(1, 30), **ENDLESS) as generation:
                next(generation)
        elif action < 0.9:
            with pytest.raises(lb.DeadlineError):
                llm.generate(f"{word} " * 300, timeout=rng.random() / 5, **ENDLESS).result()
        else:
            with pytest.raises(lb.ContextOverflowError):
                llm.chat(f"{word} " * 100_000).result()

    with lb.Engine(smol, n_ctx=1024, speculate="ngram") as llm, ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(200)))
        assert (llm.stats().active, llm.stats().queued) == (0, 0)
