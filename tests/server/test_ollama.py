"""Ollama's API, through Ollama's own client."""

import asyncio
import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import ollama
import pytest
from ollama import _types as types

import llamabind as lb
from llamabind import protocols
from llamabind.protocols.ollama import ollama_tables
from llamabind.protocols.problems import Problem
from llamabind.server import create_app, http_client
from llamabind.server.models import loading
from llamabind.server.routes import exchange
from tests import ollama_store
from tests.embed.test_embedder import MINILM
from tests.support import (
    PLAIN_TEMPLATE,
    picture,
    random_projector,
    rewrite_gguf,
    script,
    serving,
    template,
    tiny_path,
    until,
)

ASK = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 8}
SAME = {"temperature": 0, "max_tokens": 8}
KEY = {"authorization": "Bearer ann"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


def weather(city: str, days: int | float | None = None):
    """Get the weather in a city."""


@pytest.fixture(scope="module")
def served(quick):
    with lb.Engine(quick, n_ctx=512, threads=1) as llm, lb.Embedder(MINILM, threads=1) as embedder:
        models = {"chat": llm, "embed:v1": embedder}
        with (
            serving(create_app(models, api_keys="ann", max_body_bytes=100_000)) as url,
            ollama.Client(url, headers=KEY) as client,
            httpx.Client(base_url=url, headers=KEY, timeout=60) as http,
        ):
            yield SimpleNamespace(url=url, llm=llm, embedder=embedder, client=client, http=http)


@pytest.fixture
def serve():
    """Gives the URL and the client of a server with this model as "m"."""
    with ExitStack() as stack:

        def start(model, **options):
            if isinstance(model, lb.Engine | lb.IsolatedEngine):
                stack.enter_context(model)
            url = stack.enter_context(serving(create_app({"m": model}, **options)))
            return url, stack.enter_context(ollama.Client(url))

        yield start


def saying(model, text):
    options = {"chat_template": template("Qwen-Qwen3-0.6B"), "n_ctx": 1024, "threads": 1}
    return lb.Engine(model, defaults={"sampler": script(model, text)}, **options)


def asked(route="/api/chat", **body):
    return protocols.read(route, {"model": "m", **body})


def test_a_chat_is_the_engine_s_whole_and_streamed(served):
    expected = served.llm.chat(ASK, logprobs=2, **SAME).result()
    more = {"options": GREEDY, "logprobs": True, "top_logprobs": 2}
    whole = served.client.chat("chat:latest", ASK, **more)
    parts = list(served.client.chat("chat", ASK, stream=True, **more))
    assert whole.message.content == "".join(p.message.content for p in parts) == expected.text
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for last in (whole, parts[-1]):
        assert last.done_reason == expected.finish_reason
        assert last.prompt_eval_count == expected.usage.prompt_tokens
        assert last.eval_count == expected.usage.completion_tokens
    for entries in (whole.logprobs, [e for part in parts for e in part.logprobs or ()]):
        assert [e.token for e in entries] == [e.text for e in expected.logprobs]
        wanted = [top.logprob for e in expected.logprobs for top in e.top]
        assert [t.logprob for e in entries for t in e.top_logprobs] == pytest.approx(
            wanted, abs=0.2
        )


def test_the_async_client(served):
    async def main():
        async with ollama.AsyncClient(served.url, headers=KEY) as client:
            stream = await client.chat("chat", ASK, stream=True, options=GREEDY)
            streamed = "".join([part.message.content async for part in stream])
            whole = await client.generate("chat", ASK[0]["content"], options=GREEDY)
            assert streamed == whole.response == (await served.llm.chat(ASK, **SAME)).text
            assert len((await client.embed("embed:v1", "Hi")).embeddings[0]) == 384
            assert len((await client.list()).models) == 2

    asyncio.run(main())


def test_curl_s_request_streams_by_default(served):
    body = json.dumps({"model": "chat", "prompt": "Hi", "options": {"num_predict": 2}})
    form = {"content-type": "application/x-www-form-urlencoded"}
    answer = served.http.post("/api/generate", content=body, headers=form)
    assert answer.headers["content-type"] == "application/x-ndjson"
    *parts, last = map(json.loads, answer.text.splitlines())
    assert (parts[0]["done"], last["done"], last["done_reason"]) == (False, True, "length")


def test_generate_with_a_system_prompt_a_context_and_raw(served):
    generate, texts = served.client.generate, ['Be "brief".\n', "I am Zoë.", "Who am I?"]
    first = generate("chat", texts[1], system=texts[0], options=GREEDY)
    *_, second = parts = list(
        generate("chat", texts[2], context=first.context, options=GREEDY, stream=True)
    )
    turns = zip(
        ["system", "user", "assistant", "user"], [*texts[:2], first.response, texts[2]], strict=True
    )
    messages = [{"role": role, "content": text} for role, text in turns]
    assert (
        asked("/api/generate", prompt=texts[2], context=first.context).prompts[0][:3]
        == messages[:3]
    )
    expected = served.llm.chat(messages, **SAME).result()
    assert "".join(part.response for part in parts) == expected.text
    assert second.prompt_eval_count == expected.usage.prompt_tokens

    raw = generate(
        "chat", served.llm.detokenize(served.llm.chat_tokens(messages)), raw=True, options=GREEDY
    )
    assert (raw.response, raw.prompt_eval_count) == (expected.text, second.prompt_eval_count)


def test_a_context_of_version_1_is_read():
    context = [1, *np.frombuffer(b'user "Hi"\nassistant "Yes" \x20\x20', "<i4").tolist()]
    [messages] = asked("/api/generate", prompt="So?", context=context).prompts
    assert [message["content"] for message in messages] == ["Hi", "Yes", "So?"]


def test_a_suffix_is_filled_in_before(serve, tmp_path):
    tokens = {f"tokenizer.ggml.fim_{n}_token_id": i for i, n in enumerate(["pre", "suf", "mid"], 5)}
    llm = lb.Engine(rewrite_gguf(tiny_path("llama"), tmp_path / "m.gguf", tokens), threads=1)
    answer = serve(llm)[1].generate("m", "a", suffix="b", options=GREEDY)
    expected = llm.generate("a", suffix="b", **SAME).result()
    assert (answer.response, answer.prompt_eval_count) == (
        expected.text,
        expected.usage.prompt_tokens,
    )


def test_format(served):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    answer = served.client.chat("chat", ASK, format=schema, options={"temperature": 0})
    assert json.loads(answer.message.content) == {"city": "Oslo"}
    assert served.client.generate("chat", "Hi", format="json", options=GREEDY).response[0] == "{"


def test_options_become_the_engine_s_keywords():
    same = {"top_k": 3, "top_p": 0.5, "min_p": 0.1, "typical_p": 0.9, "temperature": 0, "seed": 0}
    same |= {"repeat_last_n": 0, "repeat_penalty": 1.2, "presence_penalty": 1, "stop": ["x"]}
    same |= {"frequency_penalty": 2, "mirostat": 0, "mirostat_tau": 4, "mirostat_eta": 0.2}
    call = asked(
        messages=ASK, options=same | {"num_predict": 1}, think="low", truncate=True, priority=2
    )
    more = {"max_tokens": 1, "reasoning_effort": "low", "overflow": "drop_oldest", "priority": 2}
    assert (call.options, call.not_applied) == (same | more, [])
    for limit in (0, -2):
        endless = asked(messages=ASK, options={"num_predict": limit})
        assert endless.options == {"max_tokens": 2**31 - 1}


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls(serve, shallow, stream):
    text = f"<think>\nHm.\n</think>\n\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"
    answer = serve(saying(shallow, text))[1].chat("m", ASK, tools=[weather], stream=stream)
    parts = list(answer) if stream else [answer]
    calls = [call.function for part in parts for call in part.message.tool_calls or ()]
    assert [(c.name, c.arguments["city"]) for c in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    assert "".join(part.message.thinking or "" for part in parts).strip() == "Hm."
    assert parts[-1].done_reason == "stop"


def test_a_seed_of_minus_one_overrides_a_default_seed(serve):
    _, client = serve({"source": tiny_path("llama"), "threads": 1, "defaults": {"seed": 7}})

    def texts(**options):
        options |= {"num_predict": 16, "temperature": 2}
        return {client.generate("m", "a", raw=True, options=options).response for _ in range(4)}

    assert len(texts()) == 1 < len(texts(seed=-1))


@pytest.mark.parametrize("content", [0, False])
def test_a_tool_result_that_is_false_is_kept(content):
    [[message]] = asked(messages=[{"role": "tool", "content": content}]).prompts
    assert message["content"] is content


def test_think_false_changes_the_prompt(serve, shallow):
    llm = saying(shallow, "Yes")
    answer = serve(llm)[1].chat("m", ASK, think=False)
    assert answer.prompt_eval_count == len(llm.chat_tokens(ASK, thinking=False))
    assert answer.prompt_eval_count > len(llm.chat_tokens(ASK))


def test_results_without_ids_are_paired_by_name(shallow):
    def history(order, key):
        calls = [{"function": {"name": name, "arguments": {}}} for name in ("rain", "wind")]
        results = [{"role": "tool", "content": f"No {name}.", key: name} for name in order]
        return [*ASK, {"role": "assistant", "thinking": "Hm.", "tool_calls": calls}, *results]

    call = asked(messages=history(["wind", "rain"], "tool_name"))
    with saying(shallow, "") as llm:
        assert llm.chat_tokens(call.prompts[0]) == llm.chat_tokens(
            history(["rain", "wind"], "name")
        )
    assert call.not_applied == []


def test_images(serve, tiny, tmp_path):
    path = rewrite_gguf(tiny.path, tmp_path / "m.gguf", {"llama.context_length": 2048})
    random_projector(tmp_path / "mmproj-m.gguf", tiny.metadata["llama.embedding_length"])
    llm = lb.Engine(path, chat_template=PLAIN_TEMPLATE, n_ctx=2048, threads=1)
    client, image = serve(llm)[1], picture()
    content = [image, {"type": "text", "text": "What?"}]
    expected = llm.chat([{"role": "user", "content": content}], **SAME).result()
    message = {"role": "user", "content": "What?", "images": [image["image"]]}
    chatted = client.chat("m", [message], options=GREEDY)
    generated = client.generate("m", "What?", images=[image["image"]], options=GREEDY)
    assert chatted.message.content == generated.response == expected.text
    assert chatted.prompt_eval_count == generated.prompt_eval_count == expected.usage.prompt_tokens
    assert "vision" in client.show("m").capabilities
    with pytest.raises(ollama.ResponseError, match="from a turn with an image"):
        client.generate("m", "And?", context=generated.context)


def test_embeddings(served):
    texts, embed = ["A ferry.", "Bread."], served.client.embed
    expected = served.embedder.embed(texts, normalize=True)
    answer = embed("embed:v1", texts, options={"temperature": 0})
    np.testing.assert_allclose(answer.embeddings, expected, atol=1e-4)
    assert answer.prompt_eval_count == sum(map(served.embedder.count_tokens, texts))
    assert len(embed("embed:v1", "Hi", dimensions=8).embeddings[0]) == 8
    assert embed("embed:v1", []).embeddings == embed("embed:v1").embeddings == []
    older = served.client.embeddings("embed:v1", texts[0]).embedding
    np.testing.assert_allclose(older, expected[0], atol=1e-4)
    with pytest.raises(ollama.ResponseError, match="tokens"):
        embed("embed:v1", "word " * 600)
    assert len(embed("embed:v1", "word " * 600, truncate=True).embeddings) == 1


def test_the_older_route_leaves_some_models_unnormalized(serve, served, tmp_path):
    path = rewrite_gguf(
        served.embedder.model.path, tmp_path / "m.gguf", {"bert.normalize_embeddings": False}
    )
    _, client = serve({"source": path, "threads": 1})
    raw = served.embedder.embed(["Hi"], normalize=False)[0]
    np.testing.assert_allclose(client.embeddings("m", "Hi").embedding, raw, atol=1e-3)
    assert np.linalg.norm(client.embed("m", "Hi").embeddings) == pytest.approx(1)


def test_what_clients_ask_as_they_start(served):
    assert served.http.head("/").status_code == 200
    assert served.http.get("/").text == "Ollama is running"
    assert served.http.get("/api/version").json()["llamabind"] == lb.__version__
    assert [m.model for m in served.client.list().models] == ["chat:latest", "embed:v1"]
    assert served.client.ps().models[0].context_length == 512
    shown = served.client.show("chat:latest")
    assert (shown.details.parameter_size, shown.details.quantization_level) == ("135M", "Q8_0")
    assert (shown.modelinfo["llama.context_length"], shown.capabilities) == (
        512,
        ["completion", "tools"],
    )
    assert served.client.show("embed:v1").capabilities == ["embedding"]
    assert (
        served.http.post("/api/show", json={"name": "chat"}).json()["details"]["family"] == "llama"
    )


def test_a_name_may_differ_in_case_unless_that_is_ambiguous(served):
    with (
        serving(create_app({"Ab": served.llm, "aB": served.embedder, "c:1B": served.llm})) as url,
        ollama.Client(url) as client,
    ):
        kinds = [client.show(name).capabilities[0] for name in ("Ab", "aB:latest", "C:1b")]
        assert kinds == ["completion", "embedding", "completion"]
        with pytest.raises(ollama.ResponseError, match="no model"):
            client.show("ab")


def test_only_an_empty_prompt_loads(serve, loads):
    source = {"source": tiny_path("llama"), "threads": 1}
    _, client = serve(source | {"chat_template": template("Qwen-Qwen3-0.6B")})
    assert client.show("m").capabilities == ["completion", "tools", "thinking"]
    assert client.generate("m", keep_alive=0).done
    assert (len(client.list().models), client.ps().models, loads) == (1, [], [])
    assert client.generate("m").done_reason == "load"
    assert [part.done_reason for part in client.chat("m", stream=True)] == ["load"]
    assert ([m.name for m in client.ps().models], len(loads)) == (["m:latest"], 1)


@pytest.mark.parametrize(("idle_timeout", "least", "most"), [(600, 0, 600), (None, 1e9, 1e10)])
def test_a_loaded_model_says_how_long_it_stays(serve, idle_timeout, least, most):
    _, client = serve({"source": tiny_path("llama"), "threads": 1}, idle_timeout=idle_timeout)
    client.generate("m")
    assert least < client.ps().models[0].expires_at.timestamp() - time.time() <= most


def test_an_isolated_engine(serve):
    llm = lb.IsolatedEngine(tiny_path("llama"), chat_template=PLAIN_TEMPLATE, threads=1)
    _, client = serve(llm)
    assert (
        client.generate("m", "Hi", options=GREEDY).response == llm.chat("Hi", **SAME).result().text
    )
    assert (
        client.show("m").modelinfo["llama.context_length"] == client.ps().models[0].context_length
    )


def test_vision_follows_the_projector_that_a_model_would_use(tiny, tmp_path, monkeypatch):
    eyes = random_projector(tmp_path / "p.gguf", tiny.metadata["llama.embedding_length"])
    ears = rewrite_gguf(eyes, tmp_path / "ears.gguf", {"clip.has_vision_encoder": False})
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    ollama_store.add(tmp_path / "store", "eyes/latest", model=tiny.path, projector=eyes)
    ollama_store.add(tmp_path / "store", "text/latest", model=tiny.path)
    small = {"threads": 1, "n_ctx": 256}
    with (
        lb.Engine(tiny.path, projector=eyes, **small) as own,
        lb.IsolatedEngine("ollama://eyes", **small) as isolated,
    ):
        seeing = {"own": own, "isolated": isolated, "stored": "ollama://eyes"}
        seeing["named"] = {"source": tiny.path, "projector": eyes}
        blind = {"text": "ollama://text", "off": {"source": "ollama://eyes", "projector": None}}
        blind["audio"] = {"source": tiny.path, "projector": ears}
        with http_client(seeing | blind) as http:
            shown = {n: http.post("/api/show", json={"model": n}).json() for n in seeing | blind}
    assert [name for name in shown if "vision" in shown[name]["capabilities"]] == list(seeing)


def test_a_slow_load_is_bridged_with_valid_lines(serve, monkeypatch):
    def slow(spec, load=loading.load):
        time.sleep(0.3)
        return load(spec)

    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(loading, "load", slow)
    *beats, last = serve({"source": tiny_path("llama"), "threads": 1})[1].chat("m", stream=True)
    assert ({beat.message.content for beat in beats}, last.done_reason) == ({""}, "load")


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        (types.ChatRequest, ollama_tables.CHAT),
        (types.GenerateRequest, ollama_tables.GENERATE),
        (types.EmbedRequest, ollama_tables.EMBED),
        (types.EmbeddingsRequest, ollama_tables.EMBEDDINGS),
        (types.ShowRequest, ollama_tables.SHOW),
        (types.Options, ollama_tables.OPTIONS),
        (types.Message, ollama_tables.CHAT["messages"].keys),
        (types.Tool.Function, ollama_tables.CHAT["tools"].rules["function"]["function"]),
    ],
)
def test_every_field_of_the_client_has_a_place(kind, table):
    assert kind.model_fields.keys() <= table.keys()


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [5, 6, 7]}, "context"),
        ({"context": [1, "x"]}, "context"),
        ({"context": [1]}, "context"),
        ({"raw": True, "system": "Hi"}, "system"),
        ({"suffix": "x", "images": ["AAAA"]}, "images"),
        ({"format": "yaml"}, "format"),
        ({"width": 64}, "width"),
        ({"temperature": 0}, "temperature"),
        ({"messages": ASK}, "messages"),
        ({"options": {"tfs_z": 0.5}}, "options.tfs_z"),
        ({"options": {"format": "json"}}, "options.format"),
        ({"options": {"num_predict": "3"}}, "options.num_predict"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(body, name):
    with pytest.raises(Problem, match=f"^{name} "):
        asked("/api/generate", prompt="Hi", **body)


def test_hints_are_reported(served):
    options = {"num_ctx": 8192, "num_predict": 1, "tfs_z": 1, "use_mmap": False}
    body = {"model": "chat", "messages": ASK, "keep_alive": 0, "think": True, "options": options}
    names = served.http.post("/api/chat", json=body).headers["llamabind-not-applied"]
    assert names == "keep_alive, options.num_ctx, options.use_mmap, think"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "text", "status", "words"),
    [
        ("other", "Hi", 404, "There is no model"),
        ("embed:v1", "Hi", 400, "Embedder"),
        ("chat", "word " * 600, 400, '"truncate": true'),
        ("chat", "word " * 30_000, 413, "over the limit"),
    ],
    ids=["unknown", "embedder", "long", "large"],
)
def test_an_error_before_the_answer(served, model, text, status, words, stream):
    with pytest.raises(ollama.ResponseError) as caught:
        list(served.client.chat(model, [{"role": "user", "content": text}], stream=stream))
    assert (caught.value.status_code, words in caught.value.error) == (status, True)


def test_an_error_within_a_stream(serve, shallow):
    llm = saying(shallow, "word " * 900)
    stream = serve(llm)[1].chat("m", ASK, think=False, stream=True)
    assert not next(stream).done
    llm.close()
    with pytest.raises(ollama.ResponseError, match=r"^The model failed"):
        list(stream)


def test_a_client_that_leaves_stops_its_answer_and_is_counted(served):
    before, endless = served.llm.stats().completion_tokens, {"ignore_eos": True}
    stream = served.client.generate("chat", "Hi", options=endless, stream=True)
    next(stream)
    stream.close()
    until(lambda: served.llm.stats().active == 0)
    assert served.llm.stats().completion_tokens - before < 400
    until(lambda: 'route="/api/generate",status="200"' in served.http.get("/metrics").text)
    assert 'kind="completion",model="chat"' in served.http.get("/metrics").text


def test_models_cannot_be_changed(served):
    client = served.client
    for change in (
        client.pull,
        client.push,
        client.create,
        client.delete,
        lambda m: client.copy(m, "b"),
    ):
        with pytest.raises(ollama.ResponseError, match=r"^Only the operator.*403"):
            change("chat")


def test_keys_and_the_browser_guard(served, serve):
    url, _ = serve({"source": tiny_path("llama")})
    posts = [("POST", name) for name in ("chat", "generate", "embed", "embeddings", "show", "pull")]
    page = {"origin": "https://example.com", "content-type": "text/plain"}
    with httpx.Client() as http:
        for method, name in [*posts, ("GET", "tags"), ("GET", "ps"), ("GET", "version")]:
            for base, headers, status in [(served.url, {}, 401), (url, page, 403)]:
                answer = http.request(
                    method, f"{base}/api/{name}", headers=headers, content='{"model": "m"}'
                )
                assert (answer.status_code, type(answer.json()["error"])) == (status, str)
