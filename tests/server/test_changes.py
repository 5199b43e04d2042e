"""`app.state.models`, and aliases."""

import asyncio
import functools
import os
import shutil
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

import llamabind as lb
from llamabind.server import create_app
from llamabind.server.models import loading
from llamabind.server.routes.call import Call
from tests.support import random_adapter, tiny_path, worker_of

OLD = {"source": tiny_path("llama"), "threads": 1, "n_ctx": 256}
NEW = {"source": tiny_path("gemma2"), "threads": 1, "n_ctx": 512}
NEW["rope_scaling"] = lb.RopeScaling("linear", 2)  # so that its length tells it from the old one
COMPLETED = 'llamabind_tokens_total{kind="completion",model="chat"}'
HITS = 'llamabind_cache_tier_hits_total{model="chat",tier="pool"}'


def engine():
    return lb.Engine(OLD["source"], threads=1, n_ctx=256)


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 15))

    return run


class Client:
    def __init__(self, http):
        self.http = http

    async def ask(self, name="chat", **fields):
        body = {"model": name, "prompt": list(range(5, 25)), "max_tokens": 8, "ignore_eos": True}
        return await self.http.post("/v1/completions", json=body | fields)

    async def status(self, name="chat", **fields):
        return (await self.ask(name, **fields)).status_code

    async def listed(self):
        data = (await self.http.get("/v1/models")).json()["data"]
        return {model["id"]: model["max_model_len"] for model in data}

    async def metrics(self):
        lines = (await self.http.get("/metrics")).text.splitlines()
        return {name: float(n) for name, n in (x.rsplit(" ", 1) for x in lines if x[0] != "#")}


@asynccontextmanager
async def mounted(models, **options):
    app, outer = create_app(models, **options), FastAPI()
    outer.mount("/llm", app)
    transport = httpx.ASGITransport(outer)
    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost/llm") as http:
            yield app.state.models, Client(http)
    finally:
        app.state.service.models.close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def gate(monkeypatch, owner, name):
    """Hold a function's callers until `opened` is set."""
    work, entered, opened = getattr(owner, name), threading.Event(), threading.Event()

    def held(*args):
        entered.set()
        assert opened.wait(30)
        return work(*args)

    monkeypatch.setattr(owner, name, held)
    return SimpleNamespace(entered=lambda: until(entered.is_set), open=opened.set)


@pytest.mark.parametrize("has_room", [True, False])
@in_a_loop
async def test_replacements_under_load_fail_no_request(loads, monkeypatch, has_room):
    monkeypatch.setattr(loading, "size", lambda spec: 1)
    load, resident, statuses, counts, is_done = loading.load, [], [], [], False

    def counting(spec):
        resident.append(sum(not model.closed for model in loads))
        return load(spec)

    async def hammer(name, stream):
        while not is_done:
            response = await client.ask(name, stream=stream)
            statuses.append((response.status_code, '"length"' in response.text))

    async def more_answers():
        goal = len(statuses) + 8
        await until(lambda: len(statuses) >= goal)
        metrics = await client.metrics()
        counts.append((metrics[COMPLETED], metrics[HITS]))

    monkeypatch.setattr(loading, "load", counting)
    first = {"chat": OLD | {"aliases": ["gpt"]}}
    async with mounted(first, memory_budget=None if has_room else 1) as (models, client):
        clients = asyncio.gather(*(hammer(n, s) for n in ("chat", "gpt") for s in (False, True)))
        for spec in (NEW, OLD, NEW):
            await more_answers()
            await models.set("chat", spec)
            assert [model._life._freed for model in loads] == [True] * (len(loads) - 1) + [False]
        await more_answers()
        with pytest.raises(lb.ModelLoadError):
            await models.set("chat", OLD | {"kv_type": "none such"})
        await more_answers()
        is_done = True
        await clients
        assert await client.listed() == {"chat": 512, "gpt": 512}
        assert (await client.metrics())[COMPLETED] == 8 * len(statuses)
        assert (await client.http.get("/readyz")).status_code == 200
    assert set(statuses) == {(200, True)}
    assert all(list(series) == sorted(series) for series in zip(*counts, strict=True))
    assert max(resident) == has_room


@in_a_loop
async def test_hits_that_no_scrape_saw_outlive_their_model():
    async with mounted({"chat": OLD}) as (models, client):
        for _ in range(2):
            assert [await client.status() for _ in range(3)] == [200] * 3
            await models.set("chat", OLD)
        assert (await client.metrics())[HITS] == 4
        await models.remove("chat")
        metrics = await client.metrics()
        assert (metrics[HITS], [name for name in metrics if "model_loaded" in name]) == (4, [])


@pytest.mark.parametrize("replacement", [None, NEW])
@in_a_loop
async def test_an_object_finishes_its_requests_and_stays_open(monkeypatch, replacement):
    with engine() as llm:
        async with mounted({}) as (models, client):
            assert await client.listed() == {}
            await models.set("chat", {"source": llm, "aliases": "gpt"})
            step = gate(monkeypatch, worker_of(llm).runner, "step")
            running = asyncio.ensure_future(client.status("gpt"))
            await step.entered()
            change = asyncio.ensure_future(
                models.set("chat", replacement) if replacement else models.remove("chat")
            )
            while 256 in (await client.listed()).values():
                await asyncio.sleep(0.005)
            assert await client.status("gpt") == (200 if replacement else 404)
            assert not change.done()
            step.open()
            await change
            assert (await running, llm.closed, llm.stats().requests) == (200, False, 1)


@in_a_loop
async def test_a_request_that_has_found_the_old_model_gets_the_new(loads, monkeypatch):
    model = Call.model

    async def late(call, *kinds):
        await models.set("chat", NEW)
        return await model(call, *kinds)

    monkeypatch.setattr(Call, "model", late)
    async with mounted({"chat": OLD}) as (models, client):
        assert await client.status() == 200
    assert [model.source for model in loads] == [NEW["source"]]


@in_a_loop
async def test_a_cancelled_load_changes_nothing_and_is_freed(loads, monkeypatch):
    async with mounted({"chat": OLD}) as (models, client):
        assert await client.status() == 200
        load = gate(monkeypatch, loading, "load")
        change = asyncio.ensure_future(models.set("chat", NEW))
        await load.entered()
        assert await client.status() == 200
        change.cancel()
        await asyncio.wait([change])
        load.open()
        await until(lambda: len(loads) == 2 and loads[1].closed)
        assert (await client.listed(), await client.status()) == ({"chat": 256}, 200)
        assert not loads[0].closed


@in_a_loop
async def test_changes_to_a_name_keep_their_order_and_hold_up_no_other(loads, monkeypatch):
    with engine() as llm:
        async with mounted({}) as (models, client):
            load = gate(monkeypatch, loading, "load")
            calls = [models.set("a", NEW), models.remove("a"), models.set("a", NEW)]
            changes = asyncio.gather(*map(asyncio.ensure_future, [*calls, models.set("a", llm)]))
            await load.entered()
            await models.set("b", llm)
            assert await client.listed() == {"b": 256}
            load.open()
            await changes
            assert await client.listed() == {"a": 256, "b": 256}
            assert [model.closed for model in loads] == [True, True]


@in_a_loop
async def test_aliases(loads):
    async with mounted({"chat": OLD | {"aliases": ["x", "y", "z"]}}) as (models, client):
        assert ([(await client.ask(n)).json()["model"] for n in "xy"], len(loads)) == (
            ["x", "y"],
            1,
        )
        await models.remove("x")
        await models.set("y", NEW)
        await models.set("lazy", NEW | {"preload": False})
        assert await client.listed() == {"chat": 256, "y": 512, "z": 256, "lazy": 512}
        assert [model.closed for model in loads] == [False, False]
        await models.set("chat", OLD | {"aliases": ["w"]})
        assert [await client.status(name) for name in "wxyz"] == [200, 404, 200, 404]


@in_a_loop
async def test_a_bad_change_is_refused_and_the_old_model_serves(tmp_path):
    (tmp_path / "bad.gguf").write_bytes(OLD["source"].read_bytes()[:5000])
    with engine() as closed:
        pass

    def cancel(progress):
        raise asyncio.CancelledError

    async with mounted({"chat": OLD, "other": OLD}) as (models, client):
        for model, error, reason in [
            (OLD | {"progress": cancel}, lb.ModelLoadError, "CancelledError"),
            (tmp_path / "bad.gguf", lb.ModelLoadError, "bad.gguf"),
            (OLD | {"sha256": "0" * 64}, lb.ModelLoadError, "llama-dense"),
            (OLD | {"max_tokens": 5}, lb.ModelLoadError, "max_tokens is not an option"),
            (OLD | {"revision": "main"}, lb.ModelLoadError, "chat was not loaded"),
            (OLD | {"n_cxt": 5}, lb.InvalidInputError, "n_cxt"),
            (OLD | {"aliases": ["other"]}, lb.InvalidInputError, "already names"),
            ({"source": closed, "n_ctx": 5}, lb.InvalidInputError, "n_ctx"),
            (closed, lb.ClosedError, "closed"),
        ]:
            with pytest.raises(error, match=reason):
                await models.set("chat", model)
        with pytest.raises(lb.InvalidInputError, match="chat, other"):
            await models.remove("none")
        assert (await client.status(), (await client.http.get("/readyz")).status_code) == (200, 200)
    with pytest.raises(lb.InvalidInputError, match="already names"):
        create_app({"a": OLD | {"aliases": ["b"]}, "b": OLD})


@in_a_loop
async def test_replacing_a_failed_preload_makes_the_server_ready(tmp_path):
    path = tmp_path / "late.gguf"
    async with mounted({"chat": {"source": path, "preload": True}}) as (models, client):
        assert await client.status() == 500
        await models.set("chat", OLD | {"source": shutil.copy(OLD["source"], path)})
        assert (await client.status(), (await client.http.get("/readyz")).status_code) == (200, 200)


@in_a_loop
async def test_an_adapter_that_is_loaded_later_is_served(tmp_path):
    adapter = random_adapter(tmp_path / "a.gguf", OLD["source"], "ffn_up", 0.5)
    with engine() as llm:
        async with mounted({"chat": llm}) as (_, client):
            statuses = [await client.status(adapter="mine")]
            llm.load_adapter("mine", adapter)
            statuses.append(await client.status(adapter="mine"))
            llm.unload_adapter("mine")
            assert [*statuses, await client.status(adapter="mine")] == [400, 200, 400]


@pytest.mark.posix
@in_a_loop
async def test_replacing_an_isolated_engine_under_load(loads):
    statuses, is_done = [], False

    async def hammer(stream):
        while not is_done:
            response = await client.ask(stream=stream)
            statuses.append((response.status_code, '"length"' in response.text))

    async with mounted({"chat": OLD | {"isolated": True}}) as (models, client):
        clients = asyncio.gather(hammer(False), hammer(True))
        await until(lambda: statuses)
        pid = loads[0].pid
        await models.set("chat", NEW | {"isolated": True})
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
        is_done = True
        await clients
        assert (await client.status(), await client.listed()) == (200, {"chat": 512})
        assert (await client.metrics())[COMPLETED] == 8 * (len(statuses) + 1)
    assert set(statuses) == {(200, True)}


@in_a_loop
async def test_a_slow_download_holds_up_no_other_model(monkeypatch):
    locate, entered, opened = loading.source.locate, threading.Event(), threading.Event()

    def slow(source, *options):
        if source == NEW["source"]:
            entered.set()
            assert opened.wait(10)
        return locate(source, *options)

    monkeypatch.setattr(loading.source, "locate", slow)
    async with mounted({"chat": OLD}) as (models, client):
        change = asyncio.ensure_future(models.set("new", NEW))
        await until(entered.is_set)
        assert await client.status() == 200
        await models.remove("chat")
        assert not change.done()
        opened.set()
        await change
        assert await client.listed() == {"new": 512}


@in_a_loop
async def test_one_key_cannot_fill_the_limit_on_requests(monkeypatch):
    load = gate(monkeypatch, loading, "load")
    async with mounted({"chat": OLD}, api_keys=["ann", "bob"], max_requests=2) as (models, client):
        body = {"model": "chat", "prompt": [5], "max_tokens": 1}
        waiting, asked = models._registry._queue.waiting, []
        # The large bodies also count toward their own limit.
        for key, padding in [("ann", 1 << 19)] * 3 + [("ann", 0), ("bob", 1 << 19), ("bob", 0)]:
            sent = {"json": body | {"user": " " * padding}, "headers": {"x-api-key": key}}
            count = len(waiting)
            asked.append(asyncio.ensure_future(client.http.post("/v1/completions", **sent)))
            await until(lambda count=count: asked[-1].done() or len(waiting) > count)
        load.open()
        assert [(await each).status_code for each in asked] == [200, 200, 429, 429, 200, 429]
