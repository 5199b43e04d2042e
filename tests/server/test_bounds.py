"""A limit is asked before the memory is spent, and a slow client holds no model."""

import asyncio
import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest

import llamabind as lb
from llamabind.files import source
from llamabind.server import create_app, http_client
from llamabind.server.models import registry
from tests.server import test_model_queue
from tests.server.test_model_queue import PATHS
from tests.support import until

server = test_model_queue.server


async def post(app, body, receive=None, send=None):
    """The status of a request whose client reads and writes as it likes."""
    sent, parts = [], [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def next_part():
        return parts.pop() if parts else await asyncio.Future()

    async def take(message):
        sent.append(message)
        if send:
            await send(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    await app(scope | {"headers": []}, receive or next_part, take)
    return sent[0]["status"]


def test_a_client_that_sips_a_finished_stream_holds_no_model(server):
    async def main(app):
        body, began = {"prompt": [5], "max_tokens": 3, "ignore_eos": True}, asyncio.Event()

        async def sip(message):
            if message.get("body"):
                began.set()
                await asyncio.Future()

        slow = asyncio.ensure_future(post(app, body | {"model": "a", "stream": True}, send=sip))
        await began.wait()
        assert await asyncio.wait_for(post(app, body | {"model": "b"}), 20) == 200
        slow.cancel()

    with server() as running:
        asyncio.run(main(running.app))


def test_a_wait_for_memory_has_a_bound(server, monkeypatch):
    monkeypatch.setattr(registry, "LONGEST_WAIT", 0.5)
    with server() as running, running.busy("a"):
        refusal = running.queue("b").result(20)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        until(lambda: not running.registry.entries["a"].draining, 10)


def test_large_bodies_past_max_requests_are_not_read():
    app, read = create_app({"a": PATHS["a"]}, max_requests=2), []

    async def upload():
        """A body that stalls after 8 MiB."""
        parts = iter(range(32))

        async def receive():
            if next(parts, None) is None:
                await asyncio.Future()
            read.append(1 << 18)
            return {"type": "http.request", "body": b" " * read[-1], "more_body": True}

        return await post(app, None, receive)

    async def main():
        uploads = [asyncio.ensure_future(upload()) for _ in range(24)]
        done, waiting = await asyncio.wait(uploads, timeout=1)
        assert [task.result() for task in done] == [429] * 22
        assert sum(read) < 32 << 20
        assert await post(app, {"model": "a", "prompt": [5], "max_tokens": 1}) == 200
        for task in waiting:
            task.cancel()
        await asyncio.sleep(0.1)
        assert await post(app, {"model": "a", "prompt": [5], "user": " " * 2**20}) == 200

    asyncio.run(main())
    app.state.service.models.close()


def test_weights_are_hashed_once(tmp_path, monkeypatch):
    path, blocks = shutil.copy(PATHS["a"], tmp_path / "m.gguf"), []
    data = path.read_bytes()
    spec = {"source": path, "sha256": hashlib.sha256(data).hexdigest()}
    sha256 = hashlib.sha256
    counting = SimpleNamespace(sha256=lambda *args: blocks.append(args) or sha256(*args))
    monkeypatch.setattr(source, "hashlib", counting)
    with http_client(create_app({"a": spec}, memory_budget=1 << 30)) as http:
        body = {"model": "a", "prompt": [5], "max_tokens": 1}
        assert http.post("/v1/completions", json=body).status_code == 200
    assert len(blocks) == 1
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(lb.ModelLoadError, match="has sha256"):
        lb.Model(path, sha256=spec["sha256"])
