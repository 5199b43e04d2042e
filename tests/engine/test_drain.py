import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamabind as lb
from llamabind.testing import scripted_engine
from tests.support import tiny_path, until

OPTIONS = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
SMALL = {"device": "cpu", "threads": 1, "max_parallel": 2}


class Gate:
    """A logits processor that holds the worker until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, tokens, logits):
        self.reached.set()
        assert self.opened.wait(60)


def refuses(llm):
    try:
        llm.generate([1], max_tokens=1).cancel()
    except lb.ClosedError:
        return True
    return False


@pytest.fixture(params=[lb.Engine, lb.IsolatedEngine])
def llm(request):
    with request.param(tiny_path("llama"), **SMALL) as llm:
        yield llm


@pytest.fixture
def held():
    """An engine, a generation that is stuck in a step, and the gate that lets it go on."""
    with lb.Engine(tiny_path("llama"), **SMALL) as llm:
        gate = Gate()
        generation = llm.generate([1, 2], logits_processor=gate, **OPTIONS)
        assert gate.reached.wait(60)
        yield llm, generation, gate
        gate.opened.set()


def test_running_and_queued_requests_finish_unread(llm):
    expected = [llm.generate([1, i], **OPTIONS).result().tokens for i in range(8)]
    running = [llm.generate([1, i], **OPTIONS) for i in range(8)]
    next(running[0])
    llm.close(drain=True)
    assert llm.closed
    assert [each.result().tokens for each in running] == expected
    assert sum(len(chunk.tokens) for chunk in running[-1]) == 60
    llm.close(drain=True)


def test_a_callback_can_begin_the_drain(llm):
    running = [llm.generate([1, i], **OPTIONS) for i in range(8)]
    running[0].add_done_callback(lambda _: llm.close(drain=True))
    running[-1].add_done_callback(lambda _: llm.close(drain=True))
    running.pop().cancel()
    until(lambda: llm.closed)
    assert [len(each.result().tokens) for each in running] == [60] * 7


def test_a_sampler_function_can_begin_the_drain(held):
    llm, first, gate = held
    second = llm.generate([1], logits_processor=lambda *_: llm.close(drain=True), max_tokens=1)
    gate.opened.set()
    until(lambda: llm.closed)
    assert (len(first.result().tokens), second.result().finish_reason is None) == (60, False)


def test_new_requests_are_refused_while_an_event_loop_waits(held):
    llm, generation, gate = held

    async def main():
        closing = asyncio.create_task(asyncio.to_thread(llm.close, drain=True))
        await asyncio.to_thread(until, lambda: refuses(llm))
        assert (llm.closed, llm.stats().active) == (False, 1)
        gate.opened.set()
        await closing
        return await generation

    assert len(asyncio.run(main()).tokens) == 60


@pytest.mark.parametrize("how", ["close", pytest.param("interrupt", marks=pytest.mark.posix)])
def test_cutting_the_drain_short(held, how, request):
    llm, generation, gate = held
    # A suite that runs as a shell's background job starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    generation.add_done_callback(lambda _: gate.opened.set())

    def cut():
        until(lambda: refuses(llm))
        llm.close() if how == "close" else os.kill(os.getpid(), signal.SIGINT)

    (thread := threading.Thread(target=cut)).start()
    if how == "close":
        llm.close(drain=True)
    else:
        with pytest.raises(KeyboardInterrupt):
            llm.close(drain=True)
    thread.join()
    assert llm.closed
    with pytest.raises(lb.ClosedError):
        generation.result()


def test_a_list_of_texts_is_scored_to_its_end():
    texts = [f"text {i}" for i in range(9)]
    with scripted_engine(["Hi"], max_parallel=2) as llm, ThreadPoolExecutor(2) as pool:
        expected, gate = llm.score(texts), Gate()
        first = llm.generate("x")
        first.result()
        blocker = pool.submit(llm._dispatcher.worker.call, lambda: gate(None, None))
        assert gate.reached.wait(60)
        scores = pool.submit(llm.score, texts)
        until(lambda: llm.stats().queued == 2)
        (thread := threading.Thread(target=lambda: llm.close(drain=True))).start()
        until(lambda: refuses(llm))
        gate.opened.set()
        assert scores.result() == [pytest.approx(each, abs=1e-2) for each in expected]
        blocker.result()
        thread.join()


def test_a_map_gives_what_it_had_started_and_then_raises():
    with scripted_engine(map(str, range(50)), max_parallel=4) as llm:
        results = iter(llm.map(itertools.repeat("Hi"), return_errors=True))
        texts = [next(results).text]
        llm.close(drain=True)
        with pytest.raises(lb.ClosedError):
            texts.extend(result.text for result in results)
        assert texts == [str(i) for i in range(len(llm.requests))]
