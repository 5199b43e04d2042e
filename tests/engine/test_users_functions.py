"""Where a user's function runs, and what becomes of its StopIteration."""

import asyncio
import threading

import pydantic
import pytest

import llamabind as lb
from llamabind.samplers import Greedy
from llamabind.server.threads import Threads
from llamabind.testing import scripted_engine
from tests.support import until


async def drain(stream):
    return [item async for item in stream]


async def wait(generation):
    return await generation


READERS = {
    "result": lambda generation: generation.result(),
    "for": list,
    "text": lambda generation: list(generation.text_stream),
    "await": lambda generation: asyncio.run(wait(generation)),
    "async for": lambda generation: asyncio.run(drain(generation)),
    "async text": lambda generation: asyncio.run(drain(generation.text_stream)),
}


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration])
def test_a_sampler_function_cannot_end_a_stream_silently(tiny, kind):
    def step(tokens, logits):
        raise kind

    with lb.Engine(tiny, threads=1) as llm:
        for read in READERS.values():
            with pytest.raises(RuntimeError, match=kind.__name__) as caught:
                read(llm.generate("Hi", sampler=[step, Greedy()]))
            assert isinstance(caught.value.__cause__, kind)
    with tiny.context(threads=1) as context:
        context.decode([5])
        with pytest.raises(RuntimeError, match=kind.__name__):
            list(map(context.sample, [tiny.sampler(step, Greedy())]))


@pytest.mark.parametrize("reader", READERS)
def test_a_validator_runs_once_and_off_the_event_loop(reader):
    threads = []

    class Answer(pydantic.BaseModel):
        ok: bool

        @pydantic.field_validator("ok")
        def check(cls, value):
            threads.append(threading.current_thread())
            raise StopIteration

    with scripted_engine(['{"ok": true}'], threads=1) as llm:
        generation = llm.chat("Hi", schema=Answer)
        for read in (READERS[reader], READERS["result"]):
            with pytest.raises(lb.AnswerError, match="was refused"):
                read(generation)
    assert [thread is threading.current_thread() for thread in threads] == [reader[0] != "a"]


def test_an_async_map_validates_off_the_event_loop():
    class Answer(pydantic.BaseModel):
        ok: bool

        @pydantic.field_validator("ok")
        def check(cls, value):
            return threading.current_thread() is not threading.main_thread()

    with scripted_engine(['{"ok": false}'] * 2, threads=1) as llm:
        results = asyncio.run(drain(llm.map(["a", "b"], schema=Answer)))
    assert [result.parsed.ok for result in results] == [True, True]


def test_work_on_the_server_s_threads_cannot_hang_its_request():
    work = Threads().run("plain", 0, lambda: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(work, 30))


@pytest.mark.parametrize("kind", [asyncio.CancelledError, SystemExit])
def test_no_exception_from_a_callback_ends_the_engine(tiny, kind, caplog):
    def callback(generation):
        raise kind

    def held(tokens, logits):
        release.wait()

    release = threading.Event()
    with lb.Engine(tiny, threads=1) as llm:
        llm.generate([1], max_tokens=1, logits_processor=held).add_done_callback(callback)
        release.set()
        until(lambda: "callback failed" in caplog.text or llm.closed, patience=10)
        assert llm.generate([1], max_tokens=1, ignore_eos=True).result().tokens
