"""`load_adapter` and `unload_adapter`, judged by fresh engines that were made with the adapter."""

import os
import shutil
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import llamabind as lb
from llamabind.testing import scripted_engine
from tests.engine.test_drain import Gate
from tests.support import random_adapter, tiny_path, until, worker_of, write_adapter

MODEL, PROMPT = tiny_path("llama"), [1 + i * 7 % 100 for i in range(90)]
SMALL = {"device": "cpu", "threads": 1, "max_parallel": 2, "n_ctx": 256}


def start(llm, adapter, **options):
    options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 0} | options
    return llm.generate(PROMPT, adapter=adapter, **options)


def values(generation):
    return np.array([entry.logprob for entry in generation.result().logprobs])


def loaded(llm):
    return len(worker_of(llm).runner.weights.adapters.raw)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The adapters `a` and `b`, and `which` of them wrote an answer, or None for neither."""
    folder = tmp_path_factory.mktemp("adapters")
    paths = {
        name: random_adapter(folder / f"{name}.gguf", MODEL, "attn_v|ffn_up", size)
        for name, size in (("a", 0.3), ("b", 0.6))
    }
    with lb.Engine(MODEL, adapters=paths, **SMALL) as fresh:
        known = {name: values(start(fresh, name)) for name in (None, "a", "b")}

    def which(generation):
        found = values(generation)
        [name] = [name for name in known if np.abs(known[name] - found).max() < 2e-4]
        return name

    return SimpleNamespace(**paths, which=which)


@pytest.fixture(params=[lb.Engine, lb.IsolatedEngine])
def llm(request):
    with request.param(MODEL, **SMALL) as llm:
        yield llm


def test_loading_replacing_and_unloading(llm, files, tmp_path):
    path = shutil.copy(files.a, tmp_path / "mine.gguf")
    llm.load_adapter("mine", path)
    assert llm.adapters == ("mine",)
    before = [start(llm, "mine") for _ in range(8)]
    llm.load_adapter("mine", shutil.copy(files.b, path))
    first = start(llm, "mine")
    assert (files.which(first), first.usage.cached_tokens) == ("b", 0)
    after = [start(llm, "mine") for _ in range(8)]
    llm.unload_adapter("mine")
    assert llm.adapters == ()
    with pytest.raises(lb.InvalidInputError, match="no adapters"):
        start(llm, "mine")
    assert [files.which(each) for each in before + after] == ["a"] * 8 + ["b"] * 8
    assert files.which(start(llm, None)) is None


def test_a_failed_load_leaves_the_old_adapter(llm, files, tmp_path):
    llm.load_adapter("mine", files.a)
    pair = np.ones((4, 3), np.float32), np.ones((3, 4), np.float32)
    misfit = write_adapter(tmp_path / "misfit.gguf", "llama", {"blk.0.ffn_up.weight": pair})
    (cut := tmp_path / "cut.gguf").write_bytes(files.b.read_bytes()[:-100])
    for source in (misfit, cut, MODEL, tmp_path / "missing.gguf"):
        for name in ("mine", "new"):
            with pytest.raises(lb.ModelLoadError, match=source.name):
                llm.load_adapter(name, source)
    with pytest.raises(lb.InvalidInputError, match="mine"):
        llm.unload_adapter("new")
    with pytest.raises(TypeError):
        llm.load_adapter("mine", None)
    assert (llm.adapters, files.which(start(llm, "mine"))) == (("mine",), "a")


def test_an_adapter_is_freed_after_its_last_request(files):
    with lb.Engine(MODEL, adapters={"mine": files.a}, **SMALL) as llm:
        gate, worker = Gate(), worker_of(llm)
        running = start(llm, "mine", logits_processor=gate)
        assert gate.reached.wait(60)
        with ThreadPoolExecutor(1) as pool:
            waiting = worker._inbox.qsize()
            unloading = pool.submit(llm.unload_adapter, "mine")
            until(lambda: worker._inbox.qsize() > waiting)
            counts = []
            worker.post(lambda: counts.append((running.done, loaded(llm))))
            gate.opened.set()
            unloading.result()
        assert files.which(running) == "a"
        assert counts == [(False, 1)]
        until(lambda: loaded(llm) == 0)


@pytest.mark.linux
def test_the_memory_goes_back_to_the_system(tmp_path):
    pair = np.ones((1 << 18, 32), np.float32), np.ones((32, 1 << 18), np.float32)
    path = write_adapter(tmp_path / "large.gguf", "llama", {"blk.0.ffn_up.weight": pair})
    with scripted_engine(["Hi"]) as llm:
        llm.load_adapter("large", path)
        assert llm.chat("Hello", adapter={"large": 0}).result().text == "Hi"
        before = psutil.Process().memory_info().rss
        llm.unload_adapter("large")
        assert before - psutil.Process().memory_info().rss > 0.9 * path.stat().st_size


def test_a_saved_prefix_is_evaluated_again_with_its_own_adapter(files, tmp_path):
    with lb.Engine(MODEL, kv_type="f32", **SMALL) as llm:
        llm.load_adapter("mine", files.a)
        start(llm, "mine").result()
        llm.save_cache(tmp_path / "saved")
    with lb.Engine(MODEL, **SMALL) as llm:  # another type of KV cache cannot use the saved one
        llm.load_adapter("mine", files.a)
        llm.load_cache(tmp_path / "saved")
        generation = start(llm, "mine")
        assert (files.which(generation), bool(generation.usage.cached_tokens)) == ("a", True)


def test_stored_prefixes_belong_to_the_weights_and_not_to_the_name(files, tmp_path):
    options = SMALL | {"cache_dir": tmp_path / "prefixes"}
    with lb.Engine(MODEL, **options) as llm:
        llm.load_adapter("mine", files.a)
        start(llm, "mine").result()
        llm.save_cache(tmp_path / "saved")
    for keywords in (options, SMALL):
        with lb.Engine(MODEL, **keywords) as llm:
            if keywords is SMALL:
                llm.load_cache(tmp_path / "saved")
            for name in "ba":
                llm.load_adapter("mine", getattr(files, name))
                generation = start(llm, "mine")
                assert files.which(generation) == name
                assert bool(generation.usage.cached_tokens) == (name == "a")


def test_a_default_adapter_can_be_replaced_but_not_unloaded(files):
    with lb.Engine(MODEL, adapters={"x": files.a}, defaults={"adapter": "x"}, **SMALL) as llm:
        with pytest.raises(lb.InvalidInputError, match="defaults use"):
            llm.unload_adapter("x")
        llm.load_adapter("x", files.b)
        assert files.which(start(llm, None)) == "b"


def test_a_callback_cannot_wait_for_a_load(llm, files, caplog):
    running = [start(llm, None) for _ in range(8)]
    running[-1].add_done_callback(lambda _: llm.load_adapter("mine", files.a))
    until(lambda: "BusyError" in caplog.text)
    assert llm.adapters == ()


def test_engines_on_one_model_change_their_adapters_under_load(files):
    stop = threading.Event()

    def ask(llm):
        seen = set()
        while not stop.is_set() or not seen:
            running = [start(llm, adapter) for adapter in ("x", None, "x")]
            running.pop().cancel()
            seen.add(tuple(map(files.which, running)))
        return seen

    with lb.Model(MODEL, device="cpu", adapters={"x": files.a}) as model:
        changing, other = (lb.Engine(model, threads=1, n_ctx=256) for _ in range(2))
        with ThreadPoolExecutor(2) as pool:
            asking = [pool.submit(ask, llm) for llm in (changing, other)]
            try:
                for name in "ba" * 8 + "b":
                    changing.load_adapter("x", getattr(files, name))
                    assert files.which(start(changing, "x")) == name
            finally:
                stop.set()
        assert asking[0].result() <= {("a", None), ("b", None)}
        assert asking[1].result() == {("a", None)}
        changing.close()
        assert loaded(other) == 1


def test_a_restarted_child_has_the_current_adapters(files, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    given = {"kept": files.a, "replaced": files.a, "removed": files.a}
    with lb.IsolatedEngine(MODEL, adapters=given, **SMALL) as llm:
        monkeypatch.chdir(tmp_path)
        llm.load_adapter("replaced", files.a)
        for name in ("replaced", "added"):
            llm.load_adapter(name, shutil.copy(files.b, "mine.gguf"))
            os.remove("mine.gguf")
        llm.unload_adapter("removed")
        assert len(list(scratch.iterdir())) == 2
        late = llm._dispatcher.generate_request(PROMPT, {})
        late.options.adapter = {"removed": 1.0}  # as if it had been checked just before
        pid = llm.pid
        with pytest.raises(lb.InvalidInputError, match="removed"):
            llm._start(late).result()
        assert llm.pid == pid
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        until(lambda: llm._dispatcher.supervisor.child.crash)
        assert llm.adapters == ("kept", "replaced", "added")
        assert [files.which(start(llm, name)) for name in llm.adapters] == ["a", "b", "b"]
    assert not list(scratch.iterdir())
