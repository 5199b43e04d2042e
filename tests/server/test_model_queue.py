import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

import llamabind as lb
from llamabind.server import app, create_app
from llamabind.server.models.registry import Registry
from tests.server.test_operation import ask, loaded
from tests.support import serving, tiny_path, until, worker_of

PATHS = {"a": tiny_path("llama"), "b": tiny_path("gemma2"), "c": tiny_path("lfm2")}


@pytest.fixture
def server(monkeypatch, loads):
    """Starts a server of three models, each of which counts as `sizes[name]` bytes."""
    made = []
    monkeypatch.setattr(app, "Registry", lambda *args: made.append(Registry(*args)) or made[0])

    @contextmanager
    def start(budget=1, sizes=None, **options):
        by_path = {path: (sizes or {}).get(name, 1) for name, path in PATHS.items()}
        monkeypatch.setattr(lb, "estimate", lambda path, **_: SimpleNamespace(total=by_path[path]))
        models = {name: {"source": path, "threads": 1} for name, path in PATHS.items()}
        application = create_app(models, memory_budget=budget, **options)
        with ThreadPoolExecutor(8) as pool, serving(application) as url:
            yield Server(url, application, made[0], pool)

    return start


class Server:
    def __init__(self, url, application, registry, pool):
        self.url, self.app, self.registry, self.pool = url, application, registry, pool

    def waiting(self):
        return "".join(ticket.entry.name for ticket in self.registry._queue.waiting)

    def queue(self, name):
        """Send a request that has to wait."""
        expected, response = self.waiting() + name, self.pool.submit(ask, self.url, name)
        until(lambda: self.waiting() == expected, 10)
        until(lambda: any(entry.draining for entry in self.registry.entries.values()), 10)
        return response

    @contextmanager
    def busy(self, name):
        """Keep a request running on a model."""
        assert ask(self.url, name).status_code == 200
        runner = worker_of(self.registry.entries[name].model).runner
        step, entered, go_on = runner.step, threading.Event(), threading.Event()

        def held(*args):
            entered.set()
            go_on.wait()
            return step(*args)

        runner.step = held
        response = self.pool.submit(ask, self.url, name)
        try:
            assert entered.wait(10)
            yield
        finally:
            go_on.set()
        assert response.result().status_code == 200


def test_busy_clients_starve_no_other_model(server):
    stop, statuses = threading.Event(), []

    def hammer(url):
        body = {"model": "a", "prompt": [1], "max_tokens": 100, "ignore_eos": True}
        with httpx.Client(base_url=url, timeout=60) as http:
            while not stop.is_set():
                statuses.append(http.post("/v1/completions", json=body).status_code)

    with server() as s:
        clients = [s.pool.submit(hammer, s.url) for _ in range(4)]
        try:
            until(lambda: len(statuses) > 8)
            others = [s.pool.submit(ask, s.url, name) for name in "bcb"]
            assert [response.result().status_code for response in others] == [200] * 3
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert set(statuses) == {200}


def test_turns_go_in_order_of_arrival(server, loads):
    with server() as s:
        with s.busy("a"):
            responses = [s.queue(name) for name in "cabc"]
        assert [response.result().status_code for response in responses] == [200] * 4
    names = {path.name: name for name, path in PATHS.items()}
    assert "".join(names[model.source.name] for model in loads) == "acab"


def test_a_later_model_takes_only_memory_that_the_first_does_not_need(server):
    with server(budget=3, sizes={"a": 2, "b": 2}) as s:
        with s.busy("a"):
            first = s.queue("b")
            assert ask(s.url, "c").status_code == 200
        assert (first.result().status_code, loaded(s.url)) == (200, {"b", "c"})


def test_a_later_model_does_not_delay_the_first(server):
    with server(budget=3, sizes={"a": 2, "b": 3}) as s:
        with s.busy("a"):
            responses = [s.queue(name) for name in "bc"]
            until(lambda: s.registry.entries["c"].size)
            assert loaded(s.url) == {"a"}
        assert [response.result().status_code for response in responses] == [200] * 2


def test_a_disconnect_withdraws_a_waiter_and_ends_the_draining(server, loads):
    body = json.dumps({"model": "b", "prompt": [1]})
    with server() as s:
        with s.busy("a"):
            with socket.create_connection(("127.0.0.1", httpx.URL(s.url).port)) as client:
                head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
                client.sendall(f"{head}\r\n\r\n{body}".encode())
                until(lambda: s.registry.entries["a"].draining, 10)
                behind = s.queue("a")
            until(lambda: len(s.registry.entries["a"].users) == 2, 10)
        assert (behind.result().status_code, s.waiting(), len(loads)) == (200, "", 1)


def test_waiters_count_against_max_requests(server):
    with server(max_requests=2) as s:
        with s.busy("a"):
            responses = [s.queue(name) for name in "bb"]
            assert ask(s.url, "b").status_code == 429
        assert [response.result().status_code for response in responses] == [200] * 2


def test_closing_refuses_waiters(server, loads):
    with server() as s:
        assert ask(s.url, "a").status_code == 200
        s.registry.entries["a"].users.append(None)  # a request that never ends
        waiter = s.queue("b")
        s.registry.close()
        assert (waiter.result().status_code, loads[0].closed) == (503, True)
