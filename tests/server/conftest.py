from types import SimpleNamespace

import pytest
from fastapi import FastAPI

import llamabind as lb
from llamabind.server import create_app
from llamabind.server.models import loading
from tests.embed.test_embedder import MINILM
from tests.embed.test_reranker import MARCO
from tests.support import serving, template


@pytest.fixture(scope="package")
def service(quick):
    """Our app, mounted in another."""
    with (
        lb.Engine(quick, n_ctx=4096) as chat,
        lb.Engine(quick, n_ctx=2048, chat_template=template("Qwen-Qwen2.5-7B-Instruct")) as tools,
        lb.Engine(quick, n_ctx=1024, chat_template=template("Qwen-Qwen3-0.6B")) as thinks,
    ):
        models = {"chat": chat, "tools": tools, "thinks": thinks, "embed": MINILM, "rank": MARCO}
        outer = FastAPI()
        outer.mount("/llm", create_app(models, api_keys=["ann", "bob"], max_body_bytes=100_000))
        with serving(outer) as url:
            yield SimpleNamespace(url=f"{url}/llm", chat=chat)


@pytest.fixture
def loads(monkeypatch):
    """The models that any server loads during the test, in order, each with its `source`."""
    models, load = [], loading.load

    def recording(spec):
        model = load(spec)
        model.source = spec["source"]
        models.append(model)
        return model

    monkeypatch.setattr(loading, "load", recording)
    return models
