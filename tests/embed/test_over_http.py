"""A checkpoint's settings, and the fields that choose among them, on the server's routes."""

import numpy as np
import pytest
from starlette.testclient import TestClient

from llamabind.server import create_app
from tests.embed import variants
from tests.embed.test_variants import converted
from tests.support import reference

NAMES = ["prompts", "plain", "truncation_side", "dot product"]


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    models = {
        name: converted(tmp_path_factory.mktemp("model"), *variants.EMBEDDERS[name])
        for name in NAMES
    }
    with TestClient(create_app(models), base_url="http://localhost") as http:
        yield lambda model, **fields: http.post(
            "/v1/embeddings", json={"model": model, "input": variants.TEXTS} | fields
        )


def vectors(response):
    return np.array([item["embedding"] for item in response.json()["data"]])


def expected(name, prompt_name=None):
    cases = (case for case in reference("variants") if case.get("embedder") == name)
    return next(np.array(case["starts"]) for case in cases if case["prompt_name"] == prompt_name)


@pytest.mark.parametrize(
    ("fields", "prompt_name"),
    [
        ({}, None),
        ({"prompt_name": "query"}, "query"),
        ({"prompt_name": "document"}, "document"),
        ({"input_type": "query"}, "query"),
        ({"input_type": "search_query"}, "query"),
        ({"input_type": "document"}, "passage"),
        ({"input_type": "search_document"}, "passage"),
        ({"input_type": "title"}, "title"),
    ],
)
def test_a_named_prompt(post, fields, prompt_name):
    response = post("prompts", **fields)
    np.testing.assert_allclose(
        vectors(response)[:, :6], expected("prompts", prompt_name), atol=2e-3
    )
    assert "llamabind-not-applied" not in response.headers


def test_the_usage_counts_the_prompt(post):
    assert post("prompts", input="six", input_type="query").json()["usage"]["prompt_tokens"] == 5


def test_input_type_is_only_a_hint_to_a_model_without_prompts(post):
    response = post("plain", input_type="query")
    assert response.headers["llamabind-not-applied"] == "input_type"
    np.testing.assert_allclose(vectors(response)[:, :6], expected("plain"), atol=2e-3)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("prompts", {"input_type": "clustering"}),
        ("prompts", {"prompt_name": "question"}),
        ("prompts", {"input_type": "query", "prompt_name": "query"}),
        ("plain", {"prompt_name": "query"}),
        ("plain", {"truncate_prompt_tokens": 8}),
        ("plain", {"add_special_tokens": False}),
        ("plain", {"embd_normalize": -1}),
        ("plain", {"output_dtype": "int8"}),
    ],
)
def test_a_field_that_cannot_be_applied_is_refused_by_name(post, model, fields):
    response = post(model, **fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


def test_normalizing_follows_the_checkpoint_unless_the_request_decides(post):
    np.testing.assert_allclose(
        vectors(post("dot product"))[:, :6], expected("dot product"), atol=5e-3
    )
    np.testing.assert_allclose(
        vectors(post("dot product", normalize=True))[:, :6], expected("plain"), atol=2e-3
    )


def test_a_very_long_text_is_cut_on_the_checkpoint_s_side(post):
    response = post("truncation_side", input="and " * 5000 + variants.TEXTS[3], truncate=True)
    np.testing.assert_allclose(vectors(response)[0, :6], expected("truncation_side")[3], atol=2e-3)
