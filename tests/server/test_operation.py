import asyncio
import hashlib
import json
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.server import create_app, http_client
from tests.cli.test_commands import run
from tests.support import free_port, serving, tiny_path, until

ENDLESS = {"model": "chat", "prompt": "Once", "ignore_eos": True, "max_tokens": 4000}


@pytest.fixture
def http(service):
    with httpx.Client(
        base_url=service.url, headers={"Authorization": "Bearer ann"}, timeout=60
    ) as client:
        yield client


def test_rerank_tokenize_and_metrics(http, quick):
    body = {
        "model": "rank",
        "query": "Who barks?",
        "documents": ["Fish swim.", "Dogs bark."],
        "top_n": 1,
    }
    assert [result["index"] for result in http.post("/v1/rerank", json=body).json()["results"]] == [
        1
    ]
    assert http.post("/tokenize", json={"model": "chat", "content": "Hi there"}).json() == {
        "tokens": quick.tokenize("Hi there")
    }
    http.post("/v1/completions", json=ENDLESS | {"max_tokens": 2})
    metrics = dict(
        line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines() if line[0] != "#"
    )
    assert float(metrics['llamabind_tokens_total{kind="completion",model="chat"}']) >= 2
    assert float(metrics['llamabind_time_to_first_token_seconds_count{model="chat"}']) >= 1
    assert metrics['llamabind_queue{model="chat",state="queued"}'] == "0.0"


def test_keys_limits_and_no_cors(http, service):
    assert httpx.get(f"{service.url}/healthz").status_code == 200
    for response in (
        httpx.get(f"{service.url}/metrics"),
        httpx.post(f"{service.url}/v1/completions", json=ENDLESS),
    ):
        assert response.status_code == 401
    assert (
        "access-control-allow-origin"
        not in http.get("/v1/models", headers={"Origin": "http://127.0.0.1"}).headers
    )
    for content in (b" " * 100_001, iter([b" " * 60_000] * 2)):
        assert http.post("/v1/completions", content=content).status_code == 413
    assert http.post("/v1/completions", content=b"[" * 50_000).status_code == 400


def test_keys_do_not_share_prefixes(http):
    def cached(key):
        body = {"model": "chat", "prompt": "A secret that is some tokens long", "max_tokens": 1}
        response = http.post(
            "/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}
        )
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 2

    assert [cached(key) for key in ("ann", "bob", "ann")] == [False, False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(http, service, stream):
    before = service.chat.stats().completion_tokens
    with (
        suppress(httpx.ReadTimeout),
        http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"stream": stream}, timeout=0.5
        ) as response,
    ):
        next(response.iter_lines())
    until(lambda: service.chat.stats().active == 0)
    assert service.chat.stats().completion_tokens - before < 2000


def test_a_stalled_reader_loses_its_request(quick):
    async def main():
        messages = [
            {"type": "http.request", "body": json.dumps(ENDLESS | {"stream": True}).encode()}
        ]

        async def receive():
            return messages.pop() if messages else await asyncio.Event().wait()

        async def send(message):
            if message["type"] == "http.response.body":
                await asyncio.Event().wait()

        scope = {
            "type": "http",
            "method": "POST",
            "path": "/v1/completions",
            "headers": [],
            "query_string": b"",
        }
        await create_app({"chat": llm}, stall_timeout=0.1)(scope, receive, send)

    with lb.Engine(quick, n_ctx=4096) as llm:
        asyncio.run(main())
        assert llm.stats().active == 0
        assert llm.stats().completion_tokens < 2000


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "text", "user", "function", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function", "name", "text"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)
KEYS = """messages input prompt tools tool_choice response_format text system n stop logit_bias seed
stream_options thinking logprobs"""
BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 0},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 0},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 0},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 0},
}


def test_no_body_is_a_server_error(http):
    @settings(max_examples=400)
    @given(st.sampled_from(list(BODIES)), st.sampled_from(KEYS.split()), JSON)
    def check(route, key, value):
        response = http.post(
            route, content=json.dumps({"model": "chat", **BODIES[route], key: value})
        )
        assert response.status_code in (200, 400), response.text

    check()


def loaded(url):
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return {
        line.split('"')[1]
        for line in lines
        if line.startswith("llamabind_model_loaded") and line.endswith("1.0")
    }


def ask(url, name):
    return httpx.post(
        f"{url}/v1/completions", json={"model": name, "prompt": [1], "max_tokens": 1}, timeout=60
    )


def test_the_least_recently_used_idle_model_unloads(quick):
    tiny = tiny_path("llama")
    budget = lb.estimate(quick.path, n_ctx=4096).total + lb.estimate(tiny).total * 5 // 2
    models = {"chat": {"source": quick.path, "n_ctx": 4096}, "a": tiny, "b": tiny, "c": tiny}
    with serving(create_app(models, memory_budget=budget, max_requests=1)) as url:
        assert loaded(url) == set()
        with httpx.stream("POST", f"{url}/v1/completions", json=ENDLESS | {"stream": True}):
            assert [ask(url, name).status_code for name in "abac"] == [200] * 4
            assert loaded(url) == {"chat", "a", "c"}
            full = ask(url, "chat")
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")


def test_an_idle_model_unloads_and_comes_back():
    with serving(create_app({"a": tiny_path("llama")}, idle_timeout=0.1)) as url:
        for _ in range(2):
            assert ask(url, "a").status_code == 200
            until(lambda: not loaded(url))


def test_a_wrong_digest_is_never_ready(caplog):
    with serving(create_app({"a": {"source": tiny_path("llama"), "sha256": "0" * 64}})) as url:
        response = ask(url, "a")
        assert (response.status_code, httpx.get(f"{url}/readyz").status_code) == (500, 503)
    assert "llama-dense" in caplog.text
    assert "llama-dense" not in response.text


def test_serve_refuses_an_open_address_without_a_key():
    result = run("serve", tiny_path("llama"), "--host", "0.0.0.0", env={"LLAMABIND_API_KEY": None})
    assert (result.exit_code, "--api-key" in result.stderr) == (2, True)


@pytest.mark.posix
def test_serve_becomes_ready_and_drains_on_sigterm(quick):
    port, digest = free_port(), hashlib.sha256(quick.path.read_bytes()).hexdigest()
    options = [
        "--port",
        str(port),
        "--isolated",
        "--api-key",
        "hush",
        "--sha256",
        digest,
        "--n-ctx",
        "512",
    ]
    command = [sys.executable, "-m", "llamabind", "serve", f"chat={quick.path}", *options]
    with (
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"x-api-key": "hush"}) as http,
    ):

        def ready():
            with suppress(httpx.ConnectError):
                return http.get("/readyz").status_code == 200

        try:
            until(ready)
            with http.stream(
                "POST", "/v1/completions", json=ENDLESS | {"stream": True, "max_tokens": 100}
            ) as response:
                server.send_signal(signal.SIGTERM)
                *_, last, done = filter(None, response.iter_lines())
            assert ('"length"' in last, done) == (True, "data: [DONE]")
            assert "hush" not in server.communicate(timeout=60)[0]
        finally:
            server.kill()


def test_answers_have_timings_and_a_request_id(http):
    messages = [{"role": "user", "content": "Hi"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 2},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
        "/v1/messages": {"messages": messages, "max_tokens": 2},
    }
    for route, body in bodies.items():
        response = http.post(route, json=body | {"model": "chat"})
        assert response.json()["timings"]["total"] > 0
        assert response.json()["id"].endswith(response.headers["x-request-id"].removeprefix("req_"))
        assert '"timings"' in http.post(route, json=body | {"model": "chat", "stream": True}).text
    assert http.post("/v1/messages", json={}).headers["request-id"].startswith("req_")


def test_the_tiers_show_in_the_metrics_and_count_in_the_budget(quick, tmp_path):
    spec = {"source": quick.path, "n_ctx": 256, "cache_dir": tmp_path, "defaults": {"seed": 1}}
    with serving(create_app({"m": spec}, memory_budget=1 << 30)) as url:
        for first in (1000, 2000, 1000):
            body = {"model": "m", "prompt": list(range(first, first + 150)), "max_tokens": 1}
            httpx.post(f"{url}/v1/completions", json=body, timeout=60).raise_for_status()
        lines = httpx.get(f"{url}/metrics").text.splitlines()
    metrics = {name: float(n) for name, n in (x.rsplit(" ", 1) for x in lines if x[0] != "#")}
    assert metrics['llamabind_cache_tier_hits_total{model="m",tier="ram"}'] == 1
    assert metrics['llamabind_cache_tokens{model="m",tier="pool"}'] == 150
    assert all(metrics[f'llamabind_cache_bytes{{model="m",tier="{t}"}}'] for t in ("ram", "disk"))
    with serving(create_app({"m": spec | {"cache_ram": 1 << 30}}, memory_budget=1 << 30)) as url:
        assert httpx.post(f"{url}/v1/completions", json=body, timeout=60).status_code == 500


@pytest.mark.parametrize("path", ["/", "/health"])
def test_an_owners_route_replaces_ours_on_a_common_path(path):
    app = create_app({"m": tiny_path("llama")})
    with http_client(app) as http:
        assert http.get(path).status_code == 200
        app.get(path)(lambda: "mine")
        assert http.get(path).text == '"mine"'
        missing = http.get("/nothing")
        assert (missing.status_code, missing.json()) == (404, {"detail": "Not Found"})
