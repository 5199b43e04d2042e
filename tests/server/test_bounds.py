"""A limit is asked before the memory is spent, and a slow client holds no model."""

import asyncio
import json

from llamabind.server import create_app, registry
from tests.server import test_turns
from tests.server.test_turns import PATHS
from tests.support import until

server = test_turns.server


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
