"""Streams, `min_tokens`, `logits_processor`, `suffix` and spans."""

import asyncio
import json

import numpy as np
import pydantic_core
import pytest
from fastapi.testclient import TestClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import llamabind as lb
from llamabind.engine.replies.views import PartialJson
from llamabind.server import create_app
from llamabind.testing import scripted_engine
from tests.support import rewrite_gguf, tiny_path, until


def test_text_stream_gives_strings():
    async def gathered(generation):
        return [text async for text in generation.text_stream]

    with scripted_engine(["Grüße", "Grüße"]) as llm:
        assert "".join(llm.chat("Hi").text_stream) == "Grüße"
        assert "".join(asyncio.run(gathered(llm.chat("Hi")))) == "Grüße"


def test_partials_grow_into_the_answer():
    value = {"name": "Soup", "steps": ["chop", "boil"]}
    with scripted_engine([value, "Not JSON"]) as llm:
        assert list(llm.chat("Hi", schema={"type": "object"}).partials())[-1] == value
        with pytest.raises(lb.AnswerError, match="not JSON"):
            list(llm.chat("Hi").partials())
    parser = PartialJson()
    drafts = [draft for piece in [*json.dumps(value), None] for draft in parser.feed(piece)]
    assert {"name": "So"} in drafts
    assert {"name": "Soup", "steps": ["chop", "b"]} in drafts


@pytest.mark.parametrize("value", ["12.5", "-1.5e-3", "2E+10", r'"a\n\u00e9\ud83d\ude00b"'])
@pytest.mark.parametrize("form", ['{"price": %s}', "[true, [%s]]"])
def test_a_draft_never_loses_a_value(form, value):
    def innermost(draft):
        while draft and isinstance(draft, dict | list):
            draft = list(draft.values() if isinstance(draft, dict) else draft)[-1]
        return None if isinstance(draft, dict | list | bool) else draft

    parser = PartialJson()
    drafts = [draft for piece in [*form % value, None] for draft in parser.feed(piece)]
    has_value = [innermost(draft) is not None for draft in drafts]
    assert has_value == sorted(has_value)
    assert drafts[-1] == json.loads(form % value)


def test_a_long_answer_is_parsed_in_linear_time(monkeypatch):
    parse, read = pydantic_core.from_json, []
    monkeypatch.setattr(
        pydantic_core, "from_json", lambda text, **k: read.append(len(text)) or parse(text, **k)
    )
    text, parser = json.dumps(["word"] * 50_000), PartialJson()
    for at in range(0, len(text), 4):
        parser.feed(text[at : at + 4])
    assert parser.feed(None) == [["word"] * 50_000]
    assert sum(read) < 40 * len(text)


def test_a_result_s_repr_is_short():
    with scripted_engine(["word " * 300]) as llm:
        shown = repr(llm.chat("Hi", logprobs=5).result())
    assert shown.startswith("Result(text='word word")
    assert len(shown) < 200


def test_min_tokens_holds_the_end_back(llm):
    eager = {"logit_bias": {2: 100}, "temperature": 0}
    assert [len(llm.chat("Hi", min_tokens=n, **eager).result().tokens) for n in (0, 5)] == [0, 5]
    body = {"model": "m", "prompt": "Hi", "min_tokens": 4, "logit_bias": {"2": 100}}
    answer = TestClient(create_app({"m": llm})).post("/v1/completions", json=body).json()
    assert answer["usage"]["completion_tokens"] == 4
    for clash in ({"max_tokens": 2}, {"regex": "a"}):
        with pytest.raises(lb.InvalidInputError, match="min_tokens"):
            llm.chat("Hi", min_tokens=5, **clash)


def test_a_logits_processor_keeps_the_usual_sampling(llm):
    def two_tokens(tokens, logits):
        logits[:] = -np.inf
        logits[[1000, 2000]] = 0, -0.1

    def written(**options):
        return set(
            llm.generate("A", logits_processor=two_tokens, max_tokens=20, **options).result().tokens
        )

    assert (written(seed=1), written(top_k=1)) == ({1000, 2000}, {1000})


def test_suffix_fills_in_the_middle(llm, shallow, tmp_path):
    marks = {
        f"tokenizer.ggml.fim_{name}_token_id": i for i, name in enumerate(["pre", "suf", "mid"], 3)
    }
    seen = []
    with lb.Engine(rewrite_gguf(shallow.path, tmp_path / "m.gguf", marks), n_ctx=256) as coder:
        for before in ("def f(", ""):
            note = lambda tokens, logits: seen.append(tokens)  # noqa: E731
            coder.generate(before, suffix="): pass", max_tokens=1, logits_processor=note).result()
            assert seen[-1] == [3, *shallow.tokenize(before), 4, *shallow.tokenize("): pass"), 5]
    with pytest.raises(lb.InvalidInputError, match="filling in the middle"):
        llm.generate("a", suffix="b")


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("test"), exporter.get_finished_spans


@pytest.mark.parametrize("kind", [lb.Engine, lb.IsolatedEngine])
def test_each_request_has_a_span_under_the_caller_s(traced, kind):
    tracer, spans = traced
    with (
        kind(tiny_path("llama"), tracer=tracer, n_ctx=8192) as llm,
        tracer.start_as_current_span("job") as job,
    ):
        result = llm.generate("secret", max_tokens=3, ignore_eos=True, temperature=0).result()
        llm.generate("secret", ignore_eos=True).cancel()
        until(lambda: len(spans()) == 2)
    done, cancelled = sorted(spans()[:2], key=lambda span: span.start_time)
    assert done.name == "text_completion llama-dense.gguf"
    assert done.parent.span_id == cancelled.parent.span_id == job.get_span_context().span_id
    assert done.attributes["gen_ai.usage.input_tokens"] == result.usage.prompt_tokens
    assert done.attributes["gen_ai.usage.output_tokens"] == 3
    assert done.attributes["gen_ai.response.finish_reasons"] == ("length",)
    assert cancelled.status.is_unset
    assert "error.type" not in cancelled.attributes
    assert "secret" not in done.to_json() + cancelled.to_json()


def test_the_server_continues_a_trace(traced):
    tracer, spans = traced
    headers = {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    with scripted_engine(["Hi"], tracer=tracer) as llm:
        body = {"model": "m", "input": "Hello"}
        assert (
            TestClient(create_app({"m": llm}))
            .post("/v1/responses", json=body, headers=headers)
            .is_success
        )
        until(spans)
    assert (spans()[0].context.trace_id, spans()[0].parent.span_id) == (7, 9)
