"""What agents and their SDKs send, and what they look for in an answer."""

import json
import re

import anthropic
import openai
import pytest
from openai.types.responses import Response

import llamabind as lb
from llamabind.server import create_app, http_client
from tests.embed.test_embedder import MINILM
from tests.server.test_clients import CITY, HI, STRICT
from tests.support import script, template, tiny_path

WEATHER = {"name": "weather", "parameters": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@pytest.fixture
def saying(shallow):
    """The OpenAI and Anthropic clients of a model that tries to write this, once."""
    made = []

    def clients(text, name="Qwen-Qwen3-0.6B", yields=False):
        """With `yields`, it ends its reply where a grammar forbids the rest."""
        dictate, pick = script(shallow, text)

        def step(tokens, logits):
            end = logits[2]
            dictate(tokens, logits)
            if yields:
                logits[2] = max(logits[2], end - 1000)

        defaults = {"sampler": [step, pick]} if text else {"max_tokens": 1}
        llm = lb.Engine(shallow, n_ctx=1024, chat_template=template(name), defaults=defaults)
        made.extend([http := http_client({"m": llm}), llm])
        return (sdk(http_client=http, **STRICT) for sdk in (openai.OpenAI, anthropic.Anthropic))

    yield clients
    for each in made:
        each.close()


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_a_named_tool_is_called_once_unless_more_are_asked_for(saying, route, parallel):
    gpt, claude = saying(f"{CALL}\n{CALL}", "Qwen-Qwen2.5-7B-Instruct", yields=True)
    more = {"model": "m", "parallel_tool_calls": parallel or openai.omit}
    if route == "chat":
        tool = {"type": "function", "function": WEATHER}
        more["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
        answer = gpt.chat.completions.create(messages=HI, tools=[tool], **more)
        calls = answer.choices[0].message.tool_calls
    elif route == "responses":
        more["tool_choice"] = {"type": "function", "name": "weather"}
        calls = gpt.responses.create(
            input=HI, tools=[{"type": "function", **WEATHER}], **more
        ).output
    else:
        choice = {"type": "tool", "name": "weather"}
        choice |= {"disable_parallel_tool_use": False} if parallel else {}
        request = {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": choice}
        calls = claude.messages.create(model="m", messages=HI, max_tokens=200, **request).content
    assert len(calls) == 1 + parallel


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions(saying, stream):
    gpt, _ = saying(CALL)
    answer = gpt.chat.completions.create(model="m", messages=HI, functions=[WEATHER], stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    calls = [message.function_call for message in messages if message.function_call]
    assert "".join(call.name or "" for call in calls) == "weather"
    assert json.loads("".join(call.arguments for call in calls)) == {"city": "Paris"}
    assert choices[-1].finish_reason == "function_call"
    assert not any(message.tool_calls for message in messages)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("after", ["", "\n" + CALL])
@pytest.mark.parametrize("content", ["Paris", "think", "It is 21 °C 🌞 there."])
def test_logprobs_are_of_the_content_alone(saying, content, after, stream):
    gpt, _ = saying(f"<think>\n{content}, perhaps.\n</think>\n\n{content}{after}")
    tools = [{"type": "function", "function": WEATHER}] if after else openai.omit
    answer = gpt.chat.completions.create(
        model="m", messages=HI, tools=tools, logprobs=True, stream=stream
    )
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode().strip() == content


def test_a_billing_stamp_does_not_defeat_the_cache(saying):
    _, claude = saying("")

    def usage(stamp, block):
        header = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};"
        rules = "You are brief. " * 50
        system = [{"type": "text", "text": text} for text in (header, rules)]
        system = system if block else header + rules
        return claude.messages.create(model="m", system=system, messages=HI, max_tokens=1).usage

    assert usage("1a2b3", False).input_tokens > 200
    assert usage("9f8e7", False).input_tokens == usage("00000", True).input_tokens == 1


@pytest.mark.parametrize("words", [1100, 3000, 200_000])
def test_an_overflow_has_the_words_that_agents_compact_on(saying, words):
    gpt, claude = saying("")
    long = [{"role": "user", "content": "word " * words}]
    for create, key in [(gpt.chat.completions.create, "messages"), (gpt.responses.create, "input")]:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens"):
            create(model="m", **{key: long})
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.messages.create(model="m", messages=long, max_tokens=1)
    found = re.search(r"prompt is too long: (\d+) tokens > 1024 maximum", refusal.value.message)
    assert int(found[1]) > 1024


def test_an_overflow_in_a_child_has_its_figures():
    models = {"m": {"source": tiny_path("llama"), "n_ctx": 256, "isolated": True}}
    with http_client(models) as http:
        refusal = http.post("/v1/completions", json={"model": "m", "prompt": [5] * 300})
    assert re.findall(r"\d+", refusal.json()["error"]["message"]) == ["256", "300"]


def test_models_have_their_context_lengths(shallow):
    with lb.Engine(shallow, n_ctx=1024) as llm:
        models = {"own": llm, "set": {"source": tiny_path("llama"), "n_ctx": 256}, "embed": MINILM}
        with http_client(create_app(models, idle_timeout=0.01)) as http:

            def lengths():
                return [model["max_model_len"] for model in http.get("/v1/models").json()["data"]]

            assert lengths() == [1024, 256, None]
            http.post("/v1/embeddings", json={"model": "embed", "input": "Hi"})
            assert lengths() == [1024, 256, 256]
            claude = anthropic.Anthropic(http_client=http, **STRICT)
            assert claude.models.retrieve("own").max_input_tokens == 1024


def test_a_response_has_every_key_that_typed_clients_need(saying):
    gpt, _ = saying("")
    given = {"instructions": "Be brief.", "temperature": 0.5, "metadata": {"a": "b"}}
    tool = {"type": "function", "name": "weather"}
    body = {"model": "m", "input": "Hi", "tools": [tool], "max_output_tokens": 1} | given
    whole = gpt.responses.with_raw_response.create(**body).http_response.json()
    events = gpt.responses.create(**body, stream=True)
    nullable = """error incomplete_details top_p usage previous_response_id reasoning text store
        truncation completed_at max_tool_calls service_tier background top_logprobs"""
    for response in [whole, *(e.response.to_dict() for e in events if hasattr(e, "response"))]:
        assert set(nullable.split()) - response.keys() == set()
        assert {key: response[key] for key in given} == given
        assert response["tools"] == [tool | dict.fromkeys(["description", "parameters", "strict"])]
        Response.model_validate(
            response | {"created_at": float(response["created_at"])}, strict=True
        )


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00", "\ufffd\ufffd😀"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
        (r"\\\ud83d\\ude00", "\\\ufffd\\ude00"),
    ],
)
def test_half_of_a_surrogate_pair_is_a_replacement_character(shallow, escaped, text):
    with lb.Engine(shallow, n_ctx=256) as llm, http_client({"m": llm}) as http:
        answer = http.post("/tokenize", content=f'{{"model": "m", "content": "{escaped}"}}')
    assert shallow.detokenize(answer.json()["tokens"]) == text
