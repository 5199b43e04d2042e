"""The SDKs on an engine in the same process. They validate every response against their own types."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import llamabind as lb
from llamabind.server import async_http_client, create_app, http_client
from llamabind.server.routes import exchange
from tests.embed.test_embedder import MINILM
from tests.support import rewrite_gguf, template, until

HI = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
HEADER = "llamabind-not-applied"


@pytest.fixture(scope="module")
def engine(quick):
    with lb.Engine(quick, n_ctx=2048) as llm:
        yield llm


@pytest.fixture(scope="module")
def http(engine):
    with http_client({"m": engine, "embed": MINILM}) as client:
        yield client


@pytest.fixture
def gpt(http):
    return openai.OpenAI(http_client=http, **STRICT)


@pytest.fixture
def claude(http):
    return anthropic.Anthropic(http_client=http, **STRICT)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("calls", [False, True])
def test_every_route_answers_in_the_types_of_its_sdk(gpt, claude, stream, calls):
    def ask(create, tool, choice, **fields):
        tools = {"tools": [tool], "tool_choice": choice} if calls else {}
        answer = create(model="m", stream=stream, **tools, **fields)
        text = "".join(item.to_json() for item in (answer if stream else [answer]))
        assert ('"weather"' in text) == calls

    function = {"name": "weather", "parameters": CITY}
    limit = 40 if calls else 3
    tool = {"type": "function", "function": function}
    ask(gpt.chat.completions.create, tool, "required", messages=HI, max_tokens=limit)
    tool = {"type": "function", "strict": False, **function}
    ask(gpt.responses.create, tool, "required", input=HI, max_output_tokens=limit)
    tool = {"name": "weather", "input_schema": CITY}
    ask(claude.messages.create, tool, {"type": "any"}, messages=HI, max_tokens=limit)


def test_the_small_routes_answer_in_their_types(gpt, claude):
    assert (
        [m.id for m in gpt.models.list()] == [m.id for m in claude.models.list()] == ["m", "embed"]
    )
    assert claude.messages.count_tokens(model="m", messages=HI).input_tokens > 7
    options = {"dimensions": 32, "encoding_format": "float"}
    [vector] = gpt.embeddings.create(model="embed", input="Hi", **options).data
    assert (len(vector.embedding), sum(x * x for x in vector.embedding)) == (
        32,
        pytest.approx(1, 1e-3),
    )


def test_what_is_not_applied_is_named_or_refused(http, engine):
    body = {"model": "m", "input": "Hi", "max_output_tokens": 1, "never\r\nheard": 1}
    body |= {"tools": [{"type": "web_search"}], "client_metadata": {"a": "b"}}
    answer = http.post("/v1/responses", json=body)
    assert answer.status_code == 200
    assert answer.headers[HEADER] == "never%0D%0Aheard, tools:web_search, client_metadata"
    with http_client(create_app({"m": engine}, strict=True)) as strict:
        refusal = strict.post("/v1/responses", json=body)
    assert (refusal.status_code, "client_metadata" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("messages", {"context_management": {"edits": []}, "output_config": {"effort": "high"}}),
        ("messages", {"thinking": {"type": "adaptive", "display": "omitted"}}),
        ("chat/completions", {"repetition_penalty": 1.1, "top_k": -1, "stop": ""}),
        ("chat/completions", {"stop": "x", "response_format": {"type": "json_object"}}),
        ("chat/completions", {"top_k": 40.0, "max_tokens": 2.0, "seed": 1.0, "mirostat": 0.0}),
        ("messages", {"top_k": 40.0, "max_tokens": 2.0}),
        ("chat/completions", {"mirostat": 2, "dry_multiplier": 0.8, "reasoning_effort": "low"}),
        ("chat/completions", {"typical_p": 0.9, "xtc_probability": 0.5, "dynatemp_range": 0.2}),
    ],
)
def test_what_agents_send_is_answered(http, route, fields):
    answer = http.post(
        f"/v1/{route}", json={"model": "m", "messages": HI, "max_tokens": 2} | fields
    )
    assert answer.status_code == 200, answer.text


def test_a_function_within_a_namespace_is_called(gpt):
    function = {"type": "function", "name": "weather", "parameters": CITY}
    space = {"type": "namespace", "name": "sky", "description": "The sky", "tools": [function]}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 60}
    [call] = gpt.responses.create(model="m", input=HI, tools=[space], **options).output
    assert (call.namespace, call.name) == ("sky", "weather")


def test_a_foreign_history_keeps_its_text(engine, quick):
    cut = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Par'}}
    history = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [cut], "provider_specific_fields": {}},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "x", "content": "Rain"}],
        },
        {"role": "assistant", "content": "", "reasoning": "Hm."},
        {"role": "user", "content": "And now?", "cache_control": {"type": "ephemeral"}},
    ]
    prompt = quick.detokenize(engine.chat_tokens(history))
    assert [text for text in ('\\"Par', "Rain", "And now?") if text not in prompt] == []


@pytest.mark.parametrize("result", [{"degrees": None}, [{"degrees": 21}], 21.5, False])
def test_a_result_that_is_data_is_shown_as_json(http, engine, quick, result):
    call = {"id": 1, "function": {"name": "weather", "arguments": {}}}
    history = [*HI, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": 1, "content": result})
    tokens = engine.chat_tokens(history)
    assert json.dumps(result) in quick.detokenize(tokens)
    answer = http.post(
        "/v1/chat/completions", json={"model": "m", "messages": history, "max_tokens": 1}
    )
    assert answer.json()["usage"]["prompt_tokens"] == len(tokens)


def test_an_effort_reaches_the_template_that_reads_it(quick):
    with lb.Engine(quick, n_ctx=512, chat_template=template("openai-gpt-oss-120b")) as llm:
        assert "Reasoning: high" in quick.detokenize(llm.chat_tokens(HI, reasoning_effort="high"))


def test_echo_and_a_prefix_give_the_scores_of_the_whole_text(http, engine):
    question, answers = "The capital of France is", [" Paris", " a small dog"]
    body = {"model": "m", "prompt": [question + a for a in answers], "max_tokens": 0}
    choices = http.post("/v1/completions", json=body | {"echo": True, "logprobs": 1}).json()[
        "choices"
    ]
    behind = engine.score(answers, prefix=question)
    assert [len(scores) for scores in behind] == [1, 3]
    for answer, choice, scores in zip(answers, choices, behind, strict=True):
        first, *echoed = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first) == (question + answer, None)
        assert echoed[-len(scores) :] == pytest.approx(scores, abs=0.3)
    assert behind[0][0] > -2 > sum(behind[1])


def test_a_suffix_is_put_between_the_model_s_marks(http, shallow, tmp_path):
    body = {"model": "m", "prompt": "def f(", "suffix": "):", "max_tokens": 4, "temperature": 0}
    assert "filling in the middle" in http.post("/v1/completions", json=body).text
    marks = {
        f"tokenizer.ggml.fim_{name}_token_id": i for i, name in enumerate(["pre", "suf", "mid"], 3)
    }
    path = rewrite_gguf(shallow.path, tmp_path / "m.gguf", marks)
    with lb.Engine(path, n_ctx=256) as llm, http_client({"m": llm}) as filling:
        answer = filling.post("/v1/completions", json=body).json()
        prompt = [3, *shallow.tokenize("def f("), 4, *shallow.tokenize("):"), 5]
        expected = llm.generate(prompt, max_tokens=4, temperature=0).result()
    assert answer["choices"][0]["text"] == expected.text
    assert answer["usage"]["prompt_tokens"] == len(prompt) == expected.usage.cached_tokens + 1


def test_a_stream_that_waits_is_kept_alive(http, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.005)
    body = {"model": "m", "prompt": "alive " * 200, "max_tokens": 1, "stream": True}
    assert http.post("/v1/completions", json=body).text.startswith(": keep-alive\n\n")


ENDLESS = {"model": "m", "messages": HI, "stream": True, "extra_body": {"ignore_eos": True}}


def wait_until_idle(engine, before):
    while engine.stats().active:
        time.sleep(0.01)
    assert engine.stats().completion_tokens - before < 1000


def test_a_stream_arrives_while_it_runs_and_closing_cancels_it(gpt, engine):
    before = engine.stats().completion_tokens
    with gpt.chat.completions.create(**ENDLESS) as stream:
        next(stream)
        assert engine.stats().active == 1
    wait_until_idle(engine, before)


def test_the_same_from_an_event_loop(engine):
    async def main():
        async with (
            openai.AsyncOpenAI(http_client=async_http_client({"m": engine}), **STRICT) as gpt,
            await gpt.chat.completions.create(**ENDLESS) as stream,
        ):
            await anext(stream)
            assert engine.stats().active == 1

    before = engine.stats().completion_tokens
    asyncio.run(main())
    wait_until_idle(engine, before)


def test_closing_a_client_in_use_gives_errors(engine):
    body = {"model": "m", "prompt": "Hi", "max_tokens": 1900, "ignore_eos": True}

    def post(stream):
        try:
            return http.post("/v1/completions", json=body | {"stream": stream}).status_code
        except Exception as error:
            return type(error).__name__

    pool, http = ThreadPoolExecutor(4), http_client({"m": engine})
    ends = [pool.submit(post, stream) for stream in (False, True, False, True)]
    until(lambda: engine.stats().active == 4)
    http.close()
    assert [end.result(10) for end in ends] == ["ReadError"] * 4
    pool.shutdown()
