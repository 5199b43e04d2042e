import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamabind as lb
from llamabind.samplers import Greedy
from tests.core.test_lifetime import assert_refuses_everything
from tests.support import run_python, tiny_path, worker_of

LONG = [500] * 8000
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module", params=["Engine", "IsolatedEngine"])
def engine_class(request):
    return getattr(lb, request.param)


def assert_works(llm):
    assert (
        llm.generate("The capital of France is", temperature=0, max_tokens=1).result().text
        == " Paris"
    )


def test_threads_get_their_own_answers(llm):
    def ask(word):
        return (
            llm.generate(f"Key: {word}. " * 6 + "Key:", temperature=0, max_tokens=1).result().text
        )

    words = ["red", "cat", "Rome", "seven", "oak", "iron", "blue", "moon"]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, words)) == [f" {word}" for word in words]


def test_tasks_get_their_own_answers_and_wait_on_no_thread(llm):
    async def ask(n):
        generation = llm.generate("Say:", regex=f"n{n}[a-z]", max_tokens=9)
        if n % 2:
            return (await generation).text
        async with generation:
            return "".join([chunk.text async for chunk in generation])

    async def main():
        threads = threading.active_count()
        texts = await asyncio.gather(*map(ask, range(100)))
        assert threading.active_count() <= threads
        return texts

    assert [text[:-1] for text in asyncio.run(main())] == [f"n{n}" for n in range(100)]


def test_two_streams_alternate_in_one_thread(llm):
    letters, digits = (
        llm.generate(p, temperature=0, max_tokens=4)
        for p in ("a b c d e", "one, two, three, four,")
    )
    assert [(a.text, b.text) for a, b in zip(letters, digits, strict=True)][:2] == [
        (" f", " five"),
        (" g", ","),
    ]


def test_the_one_slot_always_comes_back(make):
    llm = make(max_parallel=1, max_queue=0, n_ctx=8192)

    def complete():
        llm.generate("Once", max_tokens=2).result()

    def leave():
        for _ in llm.generate("Once", **ENDLESS):
            break

    def throw():
        with contextlib.suppress(KeyError), llm.generate("Once", **ENDLESS) as generation:
            next(generation)
            raise KeyError

    def cancel():
        generation = llm.generate("Once", **ENDLESS)
        first = next(generation)
        generation.cancel()
        with pytest.raises(lb.CancelledError) as caught:
            generation.result()
        assert caught.value.partial.text.startswith(first.text)
        assert caught.value.partial.finish_reason is None

    def drop():
        llm.generate("Once", **ENDLESS)

    for end in [complete, leave, throw, cancel, drop] * 10:
        end()
        assert (llm.stats().active, llm.stats().queued) == (0, 0)
    assert_works(llm)
    assert llm.stats().completion_tokens < 1000


def test_a_full_queue(make):
    llm = make(max_parallel=1, max_queue=1)
    running, queued = llm.generate("Once", **ENDLESS), llm.generate("Once", max_tokens=1)
    next(running)
    assert (llm.stats().active, llm.stats().queued) == (1, 1)
    with pytest.raises(lb.OverloadedError, match="max_queue"):
        llm.generate("Once")
    running.cancel()
    assert queued.result().tokens
    assert llm.stats().tokens_per_second > 0


@pytest.mark.parametrize("how", ["cancel", "timeout", "task", "async timeout"])
def test_a_long_prompt_stops_mid_way(make, how):
    llm = make(n_ctx=8192)
    generation = llm.generate(LONG, timeout=0.3 if "timeout" in how else None)

    async def wait():
        await asyncio.wait_for(generation, 0.3 if how == "task" else None)

    if how == "cancel":
        threading.Timer(0.3, generation.cancel).start()
    elif how != "timeout":
        with pytest.raises((asyncio.TimeoutError, lb.DeadlineError)):
            asyncio.run(wait())
    with pytest.raises(lb.DeadlineError if "timeout" in how else lb.CancelledError):
        generation.result()
    assert_works(llm)
    assert llm.generate(LONG[:600], max_tokens=0).result().usage.cached_tokens < 599


def test_a_queued_request_times_out(make):
    llm = make(max_parallel=1)
    with llm.generate("Once", **ENDLESS), pytest.raises(TimeoutError):
        llm.generate("Once", timeout=0.1).result()


def test_one_bad_request_harms_no_other(make, engine_class):
    def explode(tokens, logits):
        raise KeyError("mine")

    llm = make()
    good = llm.generate("a b c d e", temperature=0, max_tokens=3)
    bad = [
        llm.generate("Hi", grammar="root ::= ("),
        llm.generate("Hi", grammar='root ::= "a"', logit_bias={81: float("-inf")}),
        llm.generate(LONG),
    ]
    with pytest.raises(KeyError if engine_class is lb.Engine else lb.InvalidInputError):
        llm.generate("Hi", sampler=[explode, Greedy()]).result()
    for generation in bad:
        with pytest.raises(lb.InvalidInputError):
            generation.result()
    assert good.result().text == " f g h"


def test_a_step_that_fails_is_blamed_on_its_cause(tiny, monkeypatch):
    with lb.Engine(tiny) as llm:
        step = worker_of(llm).runner.step

        def failing(spans):
            if any(span.tokens[:2] == [66, 66] for span in spans):
                raise lb.NativeError("poison")
            return step(spans)

        expected = llm.generate([1], temperature=0, max_tokens=200).result()
        monkeypatch.setattr(worker_of(llm).runner, "step", failing)
        good, bad = llm.generate([1], temperature=0, max_tokens=200), llm.generate([66, 66])
        with pytest.raises(lb.NativeError, match="poison"):
            bad.result()
        assert good.result().tokens == expected.tokens


def test_closing(quick):
    llm = lb.Engine(quick, n_ctx=8192)
    generations = [llm.generate(LONG), llm.chat("Hi", **ENDLESS)]
    time.sleep(0.1)
    llm.close()
    for generation in generations:
        with pytest.raises(lb.ClosedError):
            generation.result()
    assert_refuses_everything(llm)
    assert not quick.closed
    with pytest.raises(TypeError, match="already loaded"):
        lb.Engine(quick, device="cpu")


def test_an_engine_and_its_model_close_together(tiny):
    child, owner = lb.Engine(tiny), lb.Engine(tiny.path)
    model = owner.model
    tiny.close()
    owner.close()
    assert child.closed
    assert model.closed


@pytest.mark.linux
def test_ctrl_c_fork_dropping_and_exit(quick):
    assert run_python(
        """
        assert lb.Engine(sys.argv[2]).generate([1], max_tokens=1).result().tokens
        while threading.active_count() > 1 or sys.argv[2] in open("/proc/self/maps").read():
            time.sleep(0.01)

        llm = lb.Engine(sys.argv[1])
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        long = llm.generate([500] * 8000)
        try:
            long.result()
        except KeyboardInterrupt:
            assert long.done
        print(llm.generate("The capital of France is", temperature=0, max_tokens=1).result().text, flush=True)

        endless = llm.generate("Once", ignore_eos=True)
        if not os.fork():
            for call in (endless.result, lambda: llm.chat("Hi")):
                try:
                    call()
                except lb.ForkError:
                    print("refused")
            llm.close()
            sys.exit()
        assert os.wait()[1] == 0
        next(endless)
    """,
        quick.path,
        tiny_path("llama"),
        env={"PYTHONWARNINGS": "ignore"},
    ).split() == ["Paris", "refused", "refused"]


def test_the_core_imports_none_of_the_engine():
    run_python(
        """
        lb.Model(sys.argv[1]).context().decode([1])
        assert not [name for name in sys.modules if name.startswith(("llamabind.engine", "llguidance"))]
    """,
        tiny_path("llama"),
    )
