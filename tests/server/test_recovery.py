import os
import shutil
import signal
import time

import httpx
import pytest

import llamabind as lb
from llamabind.server import create_app
from llamabind.server.models import loading
from tests.server.test_operation import ask, loaded
from tests.support import serving, tiny_path, until, worker_of

TINY = tiny_path("llama")


def ready(url):
    return httpx.get(f"{url}/readyz").status_code == 200


def kill_worker(url, llm):
    def fail():
        raise MemoryError

    worker_of(llm).step = fail
    assert ask(url, "a").status_code == 503
    assert llm.closed


@pytest.mark.parametrize("by_polling", [False, True])
def test_a_dead_engine_is_loaded_again(loads, by_polling):
    with serving(create_app({"a": TINY})) as url:
        assert ask(url, "a").status_code == 200
        kill_worker(url, loads[0])
        assert loaded(url) == set()
        if by_polling:
            assert not ready(url)
            until(lambda: ready(url), 10)
        else:
            assert ask(url, "a").status_code == 200
        assert (ready(url), loaded(url), len(loads)) == (True, {"a"}, 2)


@pytest.mark.parametrize("by_polling", [False, True])
def test_a_failed_preload_is_tried_again(tmp_path, by_polling):
    path = tmp_path / "late.gguf"
    with serving(create_app({"a": {"source": path, "preload": True}})) as url:
        assert (ask(url, "a").status_code, ready(url)) == (500, False)
        shutil.copy(TINY, path)
        if by_polling:
            until(lambda: ready(url), 10)
        assert (ask(url, "a").status_code, ready(url)) == (200, True)


def test_attempts_to_load_back_off(monkeypatch):
    attempts = []

    def fail(spec):
        attempts.append(time.monotonic())
        raise MemoryError

    monkeypatch.setattr(loading, "load", fail)
    with serving(create_app({"a": {"source": TINY, "preload": True}})) as url:
        until(lambda: ready(url) or len(attempts) >= 3, 10)
        assert not ready(url)
    assert attempts[1] - attempts[0] >= 0.25
    assert attempts[2] - attempts[1] >= 0.5


def test_a_closed_engine_of_the_callers_is_not_ready():
    with lb.Engine(TINY) as llm, serving(create_app({"a": llm})) as url:
        assert ready(url)
        llm.close()
        assert (ready(url), loaded(url), ask(url, "a").status_code) == (False, set(), 503)


def test_an_unloaded_preload_stays_ready_and_unloaded(loads):
    with serving(create_app({"a": {"source": TINY, "preload": True}}, idle_timeout=0.05)) as url:
        until(lambda: loads and loads[0].closed)
        assert (ready(url), ready(url), len(loads)) == (True, True, 1)


def test_a_child_that_cannot_restart_is_not_ready(tmp_path):
    path = shutil.copy(TINY, tmp_path / "model.gguf")
    with lb.IsolatedEngine(path) as llm, serving(create_app({"a": llm})) as url:
        assert ready(url)
        path.rename(tmp_path / "away")
        os.kill(llm.pid, signal.SIGTERM)
        until(lambda: not ready(url), 20)
        assert loaded(url) == set()
        (tmp_path / "away").rename(path)
        until(lambda: ready(url))
        assert ask(url, "a").status_code == 200
