"""Slow work is held on an event, so these tests measure no time."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest

import llamabind as lb
from llamabind.engine.requests import keywords
from llamabind.protocols.anthropic import messages_input
from llamabind.protocols.openai import choices_input, choices_output, responses_input
from llamabind.protocols.problems import Problem
from llamabind.schema import limits, python_types
from llamabind.server import create_app
from llamabind.server.routes import bodies, generating
from tests.embed.test_embedder import MINILM
from tests.support import TOLERANCE, serving, tiny_path, until, worker_of

PLAIN = {"model": "a", "prompt": [1], "max_tokens": 1}
SCHEMA = {"response_format": {"type": "json_object"}}
LONG = "x" * 20_000
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm():
    with lb.Engine(tiny_path("llama"), threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(llm):
    with serving(create_app({"a": llm})) as url, httpx.Client(base_url=url, timeout=10) as client:
        yield client


@contextmanager
def holding(owner, name, when=lambda *args: True):
    """Calls of a function wait until the block ends. Yields a list that grows with each."""
    function, entered, go_on = getattr(owner, name), [], threading.Event()

    def held(*args, **options):
        if when(*args):
            entered.append(args)
            go_on.wait()
        return function(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, held)
        try:
            yield entered
        finally:
            go_on.set()


@pytest.mark.parametrize(
    ("owner", "name", "route", "body"),
    [
        (python_types, "json_schema", "/v1/completions", PLAIN | SCHEMA),
        (python_types, "json_schema", "/v1/chat/completions", {"messages": HI} | SCHEMA),
        (
            messages_input,
            "_without_billing",
            "/v1/messages",
            {"system": LONG, "messages": HI, "max_tokens": 1},
        ),
        (
            messages_input,
            "_without_billing",
            "/v1/messages/count_tokens",
            {"system": LONG, "messages": HI},
        ),
        (responses_input, "_messages", "/v1/responses", {"input": LONG}),
        (choices_input, "effort", "/v1/chat/completions", {"user": LONG, "messages": []}),
        (choices_output, "_top_by_text", "/v1/completions", PLAIN | {"logprobs": 100, "n": 4}),
    ],
)
def test_many_slow_requests_hold_up_no_plain_one(http, owner, name, route, body):
    with ThreadPoolExecutor(8) as pool:
        with holding(owner, name) as entered:
            slow = [pool.submit(http.post, route, json=body | {"model": "a"}) for _ in range(8)]
            until(lambda: len(entered) >= 2, 10)
            assert http.get("/healthz").status_code == 200
            assert http.post("/v1/completions", json=PLAIN).status_code == 200
        assert {response.result().status_code for response in slow} <= {200, 400}


def test_a_schema_is_checked_once_and_too_many_prompts_never(http, monkeypatch):
    checked, check = [], limits.check
    keywords._check_limits.cache_clear()
    monkeypatch.setattr(limits, "check", lambda *args: checked.append(1) or check(*args))
    response = http.post("/v1/completions", json=PLAIN | SCHEMA | {"prompt": [[1]] * 65})
    assert (response.status_code, "64 answers" in response.text, checked) == (400, True, [])
    http.post("/v1/completions", json=PLAIN | SCHEMA | {"prompt": [[1], [2]], "n": 32})
    assert checked == [1]


def test_each_prompt_and_seed_gets_its_own_answer(http, llm):
    prompts, options = [[1, 5], [9, 8, 7]], {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}
    body = {"model": "a", "prompt": prompts, "n": 2, "seed": 7} | options
    choices = http.post("/v1/completions", json=body).json()["choices"]
    alone = [llm.generate(p, seed=seed, **options).result() for p in prompts for seed in (7, 8)]
    np.testing.assert_allclose(
        [choice["logprobs"]["token_logprobs"] for choice in choices],
        [[entry.logprob for entry in result.logprobs] for result in alone],
        atol=TOLERANCE,
    )


def test_a_generation_started_after_its_client_left_is_cancelled(http, llm, monkeypatch):
    started, start = [], llm.generate
    monkeypatch.setattr(
        llm, "generate", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    with holding(worker_of(llm).runner, "step"):
        with holding(llm, "generate") as entered:
            with suppress(httpx.ReadTimeout):
                http.post("/v1/completions", json=PLAIN | {"n": 3}, timeout=0.2)
            until(lambda: entered and 'status="408"' in http.get("/metrics").text, 10)
        until(lambda: started and started[0].done, 10)
    with pytest.raises(lb.CancelledError):
        started[0].result()
    assert len(started) == 1


def test_copies_for_a_child_are_bounded(monkeypatch):
    monkeypatch.setattr(generating, "MAX_COPIED_BYTES", 200)
    with serving(create_app({"a": {"source": tiny_path("llama"), "isolated": True}})) as url:
        responses = [
            httpx.post(f"{url}/v1/completions", json=PLAIN | {"n": n}, timeout=60) for n in (2, 8)
        ]
    assert [response.status_code for response in responses] == [200, 413]


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("[" + "[]," * 340_000 + "0]", "1,000,000 JSON values"),
        ("[" + '"",' * 1_000_001 + "0]", "1,000,000 JSON values"),
        ('["\\\\",' + "0," * 1_000_000 + '"\\""]', "1,000,000 JSON values"),
        (json.dumps([{"arguments": "[" + "0," * 600_000 + "0]"}] * 2), "1,000,000 JSON values"),
        ("9" * 1001, "1,000 characters"),
    ],
    ids=["arrays", "strings", "escapes", "arguments", "digits"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_that_is_slow_to_parse_is_refused(http, value, limit, encoding):
    response = http.post("/v1/completions", content=f'{{"user":{value}}}'.encode(encoding))
    assert (response.status_code, limit in response.text) == (413, True)


def test_punctuation_in_strings_is_not_counted(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_VALUES", 7)
    value = {"a": ['[{,:"\\' * 100, 1.5, 2, "\\"]}
    assert bodies.parse(json.dumps(value).encode()) == value
    with pytest.raises(Problem):
        bodies.parse(json.dumps(value | {"b": 0}).encode())


def test_many_batches_hold_up_no_single_embedding():
    with (
        lb.Embedder(MINILM, threads=1) as embedder,
        serving(create_app({"e": embedder})) as url,
        httpx.Client(base_url=url, timeout=10) as http,
        ThreadPoolExecutor(8) as pool,
    ):
        body, one = {"model": "e", "input": ["a"] * 300}, embedder.embed("a")
        embedder.embed = lambda texts, **_: np.repeat(one, len(texts), axis=0)
        with holding(embedder, "embed", lambda texts: len(texts) > 1) as entered:
            slow = [pool.submit(http.post, "/v1/embeddings", json=body) for _ in range(8)]
            until(lambda: len(entered) >= 4, 10)
            assert http.post("/v1/embeddings", json=body | {"input": "a"}).status_code == 200
        assert {len(response.result().json()["data"]) for response in slow} == {300}


def test_a_huge_text_is_not_tokenized_whole(monkeypatch):
    text = "".join(f"word {i} " for i in range(450_000))
    with (
        lb.Embedder(MINILM, threads=1) as embedder,
        serving(create_app({"e": embedder})) as url,
        httpx.Client(base_url=url, timeout=60) as http,
    ):
        expected = embedder.embed(text[:30_000], truncate=True)[0]
        vocab, lengths = embedder.model._weights.vocab, []
        tokenize = vocab.tokenize
        monkeypatch.setattr(
            vocab, "tokenize", lambda t, *flags: lengths.append(len(t)) or tokenize(t, *flags)
        )
        body = {"model": "e", "input": text}
        cut = http.post("/v1/embeddings", json=body | {"truncate": True}).json()
        np.testing.assert_allclose(cut["data"][0]["embedding"], expected, atol=1e-6)
        assert cut["usage"]["prompt_tokens"] == embedder.max_tokens
        assert http.post("/tokenize", json={"model": "e", "content": text}).status_code == 413

        monkeypatch.setattr(embedder, "embed", None)  # nothing is evaluated before a refusal
        for given in (text, " " * len(text), ["a"] * 300 + ["a " * 600]):
            error = http.post("/v1/embeddings", json=body | {"input": given}).json()["error"]
            assert error["code"] == "context_length_exceeded"
        assert "index 300" in error["message"]
        assert max(lengths) <= 1000 * embedder.max_tokens
