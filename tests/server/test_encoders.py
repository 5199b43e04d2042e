"""Classifiers, and the options of served encoders."""

import numpy as np
import pytest
import uvicorn

import llamabind as lb
from llamabind.server import http_client
from tests.cli.test_commands import run
from tests.embed import texts
from tests.embed.test_classifier import logits_of
from tests.embed.test_embedder import MINILM
from tests.support import tiny_path

MOOD, MARCO = texts.CLASSIFIERS
LONG = "The ferry leaves at six. " * 3000


@pytest.fixture(scope="module")
def post():
    models = {
        "mood": {"source": MOOD},
        "marco": {"source": MARCO, "truncate": True, "max_tokens": 32},
        "plain": {"source": MINILM},
        "cuts": {"source": MINILM, "truncate": True},
        "short": {"source": MINILM, "max_tokens": 16, "pooling": "cls"},
        "generator": {"source": tiny_path("llama"), "pooling": "last"},
    }
    with http_client({name: spec | {"threads": 1} for name, spec in models.items()}) as http:
        yield lambda route, model, **fields: http.post(route, json={"model": model} | fields)


def probs(response):
    return np.array([item["probs"] for item in response.json()["data"]])


def test_classify_matches_transformers_in_vllm_s_shape(post):
    given, logits = texts.TO_CLASSIFY[:3], logits_of(MOOD)[:3]
    response = post("/classify", "mood", input=given)
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(probs(response), softmax, atol=0.01)
    answer = response.json()
    assert set(answer) == {"id", "object", "created", "model", "data", "usage"}
    assert (answer["id"][:9], answer["usage"]["prompt_tokens"]) == ("classify-", 5 + 7 + 8)
    assert [(item["index"], item["label"], item["num_classes"]) for item in answer["data"]] == [
        (index, ["NEGATIVE", "POSITIVE"][row.argmax()], 2) for index, row in enumerate(logits)
    ]
    raw = post("/classify", "mood", input=given, use_activation=False)
    np.testing.assert_allclose(probs(raw), logits, atol=0.05)


def test_classify_cuts_only_when_asked(post):
    assert post("/classify", "mood", input=LONG).status_code == 400
    cut = post("/classify", "mood", input="I love it" + LONG[3:], truncate_prompt_tokens=5)
    np.testing.assert_array_equal(probs(cut), probs(post("/classify", "mood", input="I love it")))
    assert cut.json()["usage"]["prompt_tokens"] == 5
    whole = post("/classify", "marco", input=LONG, truncate_prompt_tokens=-1)
    assert whole.json()["usage"]["prompt_tokens"] == 32


@pytest.mark.parametrize(
    "fields",
    [
        {"input": [1, 2]},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"add_special_tokens": False},
        {"truncate_prompt_tokens": 513},
        {"use_activation": "no"},
    ],
)
def test_classify_refuses_by_name(post, fields):
    response = post("/classify", "mood", **{"input": "Hi"} | fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


def test_the_labels_decide_which_routes_a_model_serves(post):
    def statuses(model):
        ranked = post("/v1/rerank", model, query="When?", documents=[LONG])
        return post("/classify", model, input="Hi").status_code, ranked.status_code

    assert list(map(statuses, ["mood", "marco", "plain"])) == [(200, 400), (200, 200), (400, 400)]
    assert "Classifier" in post("/v1/rerank", "mood", query="When?", documents=["Six"]).text


@pytest.mark.parametrize(
    ("model", "fields", "tokens"),
    [
        ("plain", {}, None),
        ("plain", {"truncate_prompt_tokens": -1}, 256),
        ("cuts", {}, 256),
        ("cuts", {"truncate": False}, None),
        ("short", {}, 16),
    ],
)
def test_a_long_text_is_cut_if_the_model_or_the_request_says_so(post, model, fields, tokens):
    response = post("/v1/embeddings", model, input=LONG, **fields)
    assert response.status_code == (200 if tokens else 400)
    assert response.json().get("usage", {}).get("prompt_tokens") == tokens


def test_an_embedder_s_keywords_apply(post):
    for name, source, options in [
        ("short", MINILM, {"max_tokens": 16, "pooling": "cls"}),
        ("generator", tiny_path("llama"), {"pooling": "last"}),
    ]:
        with lb.Embedder(source, threads=1, **options) as embedder:
            (item,) = post("/v1/embeddings", name, input=LONG[:100]).json()["data"]
            np.testing.assert_allclose(item["embedding"], embedder.embed(LONG[:100])[0], atol=1e-6)


def test_a_request_may_refuse_the_truncation_that_max_tokens_brings(post):
    for route, model, fields in [
        ("/v1/embeddings", "short", {"input": LONG[:200]}),
        ("/v1/rerank", "marco", {"query": "Why?", "documents": [LONG[:400]]}),
    ]:
        assert post(route, model, **fields).status_code == 200
        assert (
            "Shorten it" in post(route, model, **fields, truncate=False).json()["error"]["message"]
        )


def test_a_model_may_have_a_limit_and_refuse_what_is_longer():
    spec = {"source": MINILM, "threads": 1, "max_tokens": 16, "truncate": False}
    with http_client({"m": spec}) as http:
        assert (
            http.post("/v1/embeddings", json={"model": "m", "input": LONG[:200]}).status_code == 400
        )


def test_the_command_line(monkeypatch):
    apps = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **options: apps.append(app))
    flags = ["--set", "max_tokens=8", "--set", "m.truncate=true", "--set", "m.aliases=mood"]
    assert run("serve", f"m={MOOD}", "--threads", "1", *flags).exit_code == 0
    assert run("serve", "ollama://llama3.2:1b", "b=ollama://me/b:q4").exit_code == 0
    assert list(apps[1].state.service.models.entries) == ["llama3.2:1b", "b"]
    try:
        with http_client(apps[0]) as http:
            assert http.get("/health").json() == http.get("/healthz").json() == {"status": "ok"}
            for body in ({"model": "mood"}, {}):
                answer = http.post("/classify", json=body | {"input": LONG}).json()
                assert answer["usage"]["prompt_tokens"] == 8
    finally:
        apps[0].state.service.models.close()


def test_truncate_for_all_models_leaves_a_generating_one_working(caplog):
    with http_client({"m": {"source": tiny_path("llama"), "threads": 1, "truncate": True}}) as http:
        body = {"model": "m", "prompt": [5], "max_tokens": 1}
        assert http.post("/v1/completions", json=body).status_code == 200
    assert "truncate is not applied" in caplog.text
