import json

import numpy as np
import openai
import pytest

import llamabind as lb
from llamabind.server import http_client
from tests.engine.prepare.test_constraints import Person
from tests.support import reference

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = [{"role": "user", "content": "What is the weather in Paris?"}]
WEATHER = {
    "name": "weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
FORCED = {
    "model": "tools",
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "temperature": 0,
}


@pytest.fixture
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="ann", max_retries=0) as client:
        yield client


def test_chat_streamed_and_not(client):
    options = {
        "model": "chat",
        "messages": FRANCE,
        "temperature": 0,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": {"2": 2},  # after the first sentence, ending and going on are a near tie
    }
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        assert [(c.index, c.finish_reason) for c in completion.choices] == [
            (0, "stop"),
            (1, "stop"),
        ]
        choice = completion.choices[1]
        assert (
            "Paris"
            in choice.message.content
            == "".join(entry.token for entry in choice.logprobs.content)
        )
        assert len(choice.logprobs.content[0].top_logprobs) == 2
        assert completion.usage.completion_tokens == 2 * len(choice.logprobs.content)
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_chat_tools(client):
    tools = [{"type": "function", "function": WEATHER}]
    whole = client.chat.completions.create(messages=PARIS, tools=tools, **FORCED).choices[0]
    with client.chat.completions.stream(messages=PARIS, tools=tools, **FORCED) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(call.function.arguments)) == (
            "tool_calls",
            {"city": "Paris"},
        )
        history = [
            *PARIS,
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."},
        ]
        assert client.chat.completions.create(model="tools", messages=history, max_tokens=2).choices


def test_schemas_and_reasoning(client):
    ann = "Ann, 31, lives in Paris. Give JSON."
    parsed = client.chat.completions.parse(
        model="chat",
        messages=[{"role": "user", "content": ann}],
        response_format=Person,
        temperature=0,
    )
    assert parsed.choices[0].message.parsed.age == 31
    assert (
        client.responses.parse(
            model="chat", input=ann, text_format=Person, temperature=0
        ).output_parsed.age
        == 31
    )
    options = {"model": "thinks", "temperature": 0, "extra_body": {"ignore_eos": True}}
    message = (
        client.chat.completions.create(
            messages=FRANCE, reasoning_effort="low", max_tokens=12, **options
        )
        .choices[0]
        .message
    )
    assert (bool(message.reasoning_content), message.content) == (True, "")
    response = client.responses.create(
        input=FRANCE, reasoning={"effort": "low"}, max_output_tokens=12, **options
    )
    assert (response.output[0].type, response.status) == ("reasoning", "incomplete")


def test_completions(client):
    options = {
        "model": "chat",
        "prompt": ["The capital of France is", "a b c d e"],
        "max_tokens": 1,
        "temperature": 0,
    }
    whole = client.completions.create(**options, logprobs=1)
    assert [choice.text for choice in whole.choices] == [" Paris", " f"]
    assert list(whole.choices[0].logprobs.top_logprobs[0]) == [" Paris"]
    texts = ["", ""]
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [" Paris", " f"]


def test_responses(client):
    options = {
        "model": "chat",
        "input": FRANCE[0]["content"],
        "instructions": "Be brief.",
        "temperature": 0,
    }
    with client.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "Paris" in "".join(deltas) == stream.get_final_response().output_text
    assert client.responses.create(**options).output_text == "".join(deltas)

    with client.responses.stream(
        input=PARIS, tools=[{"type": "function", **WEATHER}], **FORCED
    ) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Paris"}
    history = [
        *PARIS,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "It is 21 degrees."},
    ]
    assert (
        "21"
        in client.responses.create(
            model="tools", input=history, temperature=0, max_output_tokens=40
        ).output_text
    )


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings(client, encoding):
    cases = reference("embeddings")[:2]
    response = client.embeddings.create(
        model="embed", input=[case["text"] for case in cases], encoding_format=encoding
    )
    for item, case in zip(response.data, cases, strict=True):
        assert np.dot(item.embedding, case["vector"]) > 0.999


def test_refusals(client, service):
    assert [model.id for model in client.models.list()] == [
        "chat",
        "tools",
        "thinks",
        "embed",
        "rank",
    ]
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="HuggingFaceTB/SmolLM2-135M-Instruct", messages=FRANCE)
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="eve").models.list()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAAAAAA"}}
    for problem, extra in {
        "audio": {"audio": {"voice": "alloy", "format": "wav"}},
        "temperature": {"temperature": -1},
        "cannot be enforced": {"extra_body": {"regex": "(a"}, "stream": True},
        "no projector": {"messages": [{"role": "user", "content": [image]}]},
        "maximum context length": {
            "messages": [{"role": "user", "content": " a" * 5000}],
            "stream": True,
        },
        "Embedder": {"model": "embed"},
    }.items():
        with pytest.raises(openai.BadRequestError, match=problem):
            client.chat.completions.create(**{"model": "chat", "messages": FRANCE} | extra)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="chat", input="Hi", previous_response_id="resp_1")


def test_penalties_ignore_the_prompt_but_a_repetition_penalty_covers_all_of_it(client):
    def following(prompt, **body):
        options = {"model": "chat", "prompt": prompt, "max_tokens": 1, "temperature": 0}
        return client.completions.create(**options, extra_body=body).choices[0].text

    assert following("Anna met Tom. Then Anna met", frequency_penalty=2) == " Tom"
    far = "Paris is in France. Paris" + " a" * 70 + ".\nThe capital of France is the city of"
    assert following(far, repeat_penalty=9) == " Paris" != following(far, repetition_penalty=9)


def test_a_leading_control_token_needs_parse_special(client):
    options = {"model": "chat", "prompt": "<|im_start|>user", "max_tokens": 1}
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="parse_special"):
            client.completions.create(**options, stream=stream)
    parsed, plain = (
        client.completions.create(**options, extra_body={"parse_special": on}).usage.prompt_tokens
        for on in (True, False)
    )
    assert parsed == 2 < plain


def test_a_stream_opens_every_choice_in_order(client):
    stream = client.chat.completions.create(
        model="chat", messages=FRANCE, n=3, max_tokens=3, stream=True
    )
    opening = [chunk.choices[0] for chunk in stream][:3]
    assert [(c.index, c.delta.role) for c in opening] == [(i, "assistant") for i in range(3)]


def test_scoring_a_prompt_is_not_a_cache_hit(tiny):
    body = {
        "model": "m",
        "prompt": list(range(5, 45)),
        "max_tokens": 1,
        "echo": True,
        "logprobs": 1,
    }
    with lb.Engine(tiny, threads=1) as llm, http_client({"m": llm}) as http:
        usages = [http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    first, second = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert first == 0 < second
