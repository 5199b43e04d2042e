"""Web pages cannot use an open server, and callers learn nothing of each other."""

import hashlib
import shutil

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

import llamabind as lb
from llamabind.server import create_app, http_client
from llamabind.testing import scripted_engine
from tests.cli.test_commands import run
from tests.support import PLAIN_TEMPLATE, serving

BODY = {"model": "m", "prompt": list(range(5, 105)), "max_tokens": 1}
PAGE, NAME = {"origin": "https://page.example"}, {"host": "page.example:8000"}


@pytest.fixture
def llm(tiny):
    with lb.Engine(tiny, chat_template=PLAIN_TEMPLATE) as engine:
        yield engine


def post(url, headers):
    return httpx.post(f"{url}/v1/completions", json=BODY, headers=headers)


def test_an_open_server_refuses_web_pages(llm):
    with serving(create_app({"m": llm})) as url:
        for origin in ("https://page.example", "null", "http://127.0.0.1:1", f"{url}.page.example"):
            refused = post(url, {"origin": origin, "content-type": "text/plain"})
            assert (refused.status_code, "--allow-origin" in refused.text) == (403, True)
        for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example:80"):
            rebound = {"host": host, "origin": f"http://{host}"}
            for refused in (
                post(url, rebound),
                httpx.get(f"{url}/metrics", headers={"host": host}),
            ):
                assert (refused.status_code, "--allow-host" in refused.text) == (403, True)
        assert llm.stats().prompt_tokens == 0
        for headers in ({}, {"host": "localhost:9"}, {"host": "0.0.0.0:9"}, {"origin": url}):
            assert post(url, headers).status_code == 200


def test_the_flags_admit_a_page_and_a_name(tiny, monkeypatch):
    apps = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **options: apps.append(app))
    flags = ["--allow-origin", "https://Page.example:443/", "--allow-host", "page.example"]
    assert run("serve", f"m={tiny.path}", *flags).exit_code == 0
    assert run("serve", f"m={tiny.path}", "--host", "0.0.0.0", "--no-auth").exit_code == 0
    with serving(apps[0]) as url:
        asked = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        for answer in (
            httpx.options(f"{url}/v1/completions", headers=PAGE | asked),
            post(url, PAGE | NAME),
        ):
            assert answer.status_code == 200
            assert answer.headers["access-control-allow-origin"] == PAGE["origin"]
        assert post(url, {"origin": "https://other.example"}).status_code == 403
        assert post(url, {"host": "other.example"}).status_code == 403
    with serving(apps[1]) as url:
        assert post(url, NAME).status_code == 200
        assert post(url, NAME | {"origin": f"http://{NAME['host']}"}).status_code == 403


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_mounted_app_is_left_to_its_service(llm, prefix):
    outer = FastAPI()
    outer.mount(prefix or "/", create_app({"m": llm}))
    with serving(outer) as url:
        assert post(url + prefix, PAGE | NAME).status_code == 200


def test_a_key_behind_a_proxy_and_the_in_process_client_take_any_name(llm):
    with serving(create_app({"m": llm}, api_keys="ann")) as url:
        assert post(url, PAGE | NAME | {"x-api-key": "ann"}).status_code == 200
        assert post(url, PAGE | NAME).status_code == 401
    with http_client({"m": llm}) as http:
        assert http.post("/v1/completions", json=BODY, headers=PAGE | NAME).status_code == 200


@pytest.mark.parametrize(
    "option",
    [{"allow_origins": "page.example"}, {"allow_hosts": ["page.example:80"]}, {"allow_hosts": [3]}],
)
def test_a_name_that_could_never_match_is_refused(option):
    with pytest.raises(lb.InvalidInputError, match=next(iter(option))):
        create_app({"m": "m.gguf"}, **option)


def cached(llm, key):
    with http_client(create_app({"m": llm}, api_keys=["ann", "bob"])) as http:
        answer = http.post("/v1/completions", json=BODY, headers={"x-api-key": key})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_saved_cache_cannot_confirm_a_guess_at_the_key(tiny, llm, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMABIND_CACHE", str(tmp_path / "home"))
    cached(llm, "ann")
    llm.save_cache(saved := tmp_path / "saved")
    assert hashlib.sha256(b"ann").hexdigest().encode() not in saved.read_bytes()
    with lb.Engine(tiny) as restarted:
        restarted.load_cache(saved)
        assert (cached(restarted, "bob"), cached(restarted, "ann")) == (0, 99)
    shutil.rmtree(tmp_path / "home")  # whoever has only the file gets no hit for the right key
    with lb.Engine(tiny) as elsewhere:
        elsewhere.load_cache(saved)
        assert cached(elsewhere, "ann") == 0


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_a_salt_separates_users_behind_one_key(route):
    text = "A secret that is long enough to be cached. " * 3
    field = {"completions": "prompt", "responses": "input"}.get(route, "messages")
    body = {"model": "m", "max_output_tokens" if route == "responses" else "max_tokens": 1}
    body[field] = [{"role": "user", "content": text}] if field == "messages" else text
    callers = [("ann", "1"), ("ann", "2"), ("ann", None), ("bob", "1"), ("ann", "1")]
    hits = []
    with (
        scripted_engine(["a"] * len(callers)) as llm,
        http_client(create_app({"m": llm}, api_keys=["ann", "bob"])) as http,
    ):
        for key, salt in callers:
            sent = body | {"cache_salt": salt}
            http.post(f"/v1/{route}", json=sent, headers={"x-api-key": key}).raise_for_status()
            hits.append(llm.stats().cache_hits)
    assert hits == [0, 0, 0, 0, 1]
