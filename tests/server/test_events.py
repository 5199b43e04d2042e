"""The rarer events of a stream, as the SDKs' own types read them: reasoning, and an error part of the way."""

import json

import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types import ErrorObject
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

import llamabind as lb
from llamabind.server import http_client
from tests.support import template

HI = [{"role": "user", "content": "Hi"}]
# No grammar can enforce `not`, so this fails only once its answer has been streamed.
IMPOSSIBLE = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "not": {"required": ["a"]},
}


@pytest.fixture(scope="module")
def http(quick):
    with (
        lb.Engine(quick, n_ctx=512, chat_template=template("Qwen3.5-4B")) as llm,
        http_client({"m": llm}) as client,
    ):
        yield client


def events(http, route, **fields):
    answer = http.post(f"/v1/{route}", json={"model": "m", "stream": True} | fields)
    assert answer.status_code == 200, answer.text
    lines = [line[6:] for line in answer.text.split("\n") if line.startswith("data: {")]
    return list(map(json.loads, lines))


def typed(kind, events):
    return TypeAdapter(list[kind]).validate_python(events)


def test_reasoning(http):
    found = events(http, "responses", input=HI, reasoning={"effort": "low"}, max_output_tokens=8)
    assert "response.reasoning_text.delta" in {e.type for e in typed(ResponseStreamEvent, found)}
    thinking = {"type": "enabled", "budget_tokens": 4}
    found = events(http, "messages", messages=HI, thinking=thinking, max_tokens=16)
    deltas = [
        e.delta
        for e in typed(RawMessageStreamEvent, found)
        if hasattr(e, "index") and hasattr(e, "delta")
    ]
    assert deltas[0].type == "thinking_delta"
    found = events(http, "chat/completions", messages=HI, max_tokens=8)
    assert any(c.choices[0].delta.model_extra for c in typed(ChatCompletionChunk, found))


def test_an_error_after_the_first_token(http):
    form = {"name": "it", "schema": IMPOSSIBLE}
    quiet = {"reasoning": {"effort": "none"}}
    found = events(
        http, "responses", input=HI, text={"format": {"type": "json_schema"} | form}, **quiet
    )
    last = typed(ResponseStreamEvent, found)[-1]
    assert (last.type, "not" in last.message) == ("error", True)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))

    config = {"format": {"type": "json_schema", "schema": IMPOSSIBLE}}
    *found, error = events(http, "messages", messages=HI, output_config=config, max_tokens=40)
    assert typed(RawMessageStreamEvent, found)
    assert ErrorResponse.model_validate(error).error.type == "api_error"

    wanted = {
        "response_format": {"type": "json_schema", "json_schema": form},
        "reasoning_effort": "none",
    }
    *found, error = events(http, "chat/completions", messages=HI, **wanted)
    assert typed(ChatCompletionChunk, found)
    assert ErrorObject.model_validate(error["error"]).type == "server_error"
