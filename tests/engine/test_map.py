"""`Engine.map`."""

import asyncio
import itertools
import sqlite3

import pandas as pd
import pytest

import llamabind as lb
from tests.support import PLAIN_TEMPLATE, run_python, tiny_path, until

OPTIONS = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module", params=[lb.Engine, lb.IsolatedEngine])
def llm(request):
    settings = {"chat_template": PLAIN_TEMPLATE, "max_parallel": 4, "max_queue": 0, "n_ctx": 16384}
    with request.param(tiny_path("llama"), **settings) as llm:
        yield llm


def test_results_come_in_the_order_of_a_column(llm):
    column = pd.Series(["a" * n for n in (900, 3, 500, 1, 40, 7, 300)], index=range(7, 0, -1))
    lengths = [len(llm.chat_tokens(text)) for text in column]

    async def later():
        return [result.usage.prompt_tokens async for result in llm.map(column, **OPTIONS)]

    assert [result.usage.prompt_tokens for result in llm.map(column, **OPTIONS)] == lengths
    assert asyncio.run(later()) == lengths


def test_a_bad_row_raises_in_its_place_or_is_returned(llm):
    column = pd.Series(["a", float("nan"), "b" * 10**6, "c"])
    kinds = [isinstance(each, lb.Error) for each in llm.map(column, return_errors=True, **OPTIONS)]
    assert kinds == [False, True, True, False]
    results = iter(llm.map(column, **OPTIONS))
    assert next(results).tokens
    with pytest.raises(lb.InvalidInputError, match="index 1 "):
        next(results)
    *_, too_long, _ = llm.map(column, return_errors=True, **OPTIONS)
    assert "index 2 " in str(too_long)
    assert too_long.tokens > too_long.limit > 0


def test_an_endless_input_is_read_a_little_ahead_and_leaves_room(llm):
    taken = itertools.count()
    results = llm.map((f"row {next(taken)}" for _ in itertools.count()), max_tokens=20, **ENDLESS)
    for index, _ in enumerate(results):
        assert llm.chat("Me too", max_tokens=1).result()  # with no queue, it needs a free place
        if index == 10:
            break
    assert next(taken) < 60
    until(lambda: llm.stats().active + llm.stats().queued == 0)
    with pytest.raises(lb.CancelledError, match="Call map again"):
        list(results)


def test_an_error_cancels_the_rest(llm):
    before = llm.stats().completion_tokens
    with pytest.raises(lb.ContextOverflowError):
        list(llm.map(["b" * 10**6, "a", "c"], **ENDLESS))
    until(lambda: llm.stats().active == 0)
    assert llm.stats().completion_tokens - before < 8000


def test_a_failing_iterator_comes_after_its_results(llm):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(llm.map((str(1 / n) for n in (2, 1, 0)), **OPTIONS))
    assert len(seen) == 2


def test_wrong_arguments_raise_at_once(llm):
    for inputs in ("one text", pd.DataFrame({"text": ["a"]}), {"a": 1}, 5):
        with pytest.raises(lb.InvalidInputError, match="an iterable of prompts"):
            llm.map(inputs)
    with pytest.raises(lb.InvalidInputError, match="temperature"):
        llm.map(["a"], temperature=-1, return_errors=True)


def test_a_bar_on_request(llm, capsys):
    list(llm.map(["a", "b"], progress=True, **OPTIONS))
    assert "2/2" in capsys.readouterr().err


def test_a_finished_result_comes_before_more_is_read(llm):
    events = []

    def slow():
        for index in range(5):
            events.append("read")
            yield str(index)
            # An isolated engine's statistics can show no work before the result has arrived.
            until(lambda: all(generation.done for generation in results._window._running))

    async def later():
        async for _ in results:
            events.append("result")

    def check():
        assert events.count("result") == 5
        # An input is read while the one before it runs, so one result may be outstanding.
        assert events[: events.index("result")].count("read") <= 2
        events.clear()

    results = llm.map(slow(), **OPTIONS)
    events.extend("result" for _ in results)
    check()
    results = llm.map(slow(), **OPTIONS)
    asyncio.run(later())
    check()


def test_a_source_that_is_bound_to_its_thread(llm):
    database = sqlite3.connect(":memory:")
    rows = (text for (text,) in database.execute("values ('a'), ('b'), ('c')"))
    assert len(list(llm.map(rows, **OPTIONS))) == 3
    database.close()


def test_an_asynchronous_source_may_wait_for_the_results(llm):
    async def converse():
        inbox, lengths = asyncio.Queue(), []

        async def source():
            while True:
                yield "a" * (6 // await inbox.get())

        inbox.put_nowait(2)
        with pytest.raises(ZeroDivisionError):
            async for result in llm.map(source(), **OPTIONS):
                lengths.append(result.usage.prompt_tokens)
                inbox.put_nowait(2 - len(lengths))
        return lengths

    expected = [len(llm.chat_tokens("a" * n)) for n in (3, 6)]
    assert asyncio.run(asyncio.wait_for(converse(), 60)) == expected


def test_an_asynchronous_source_is_read_in_order_and_left_with_the_loop(llm):
    async def source(count, left):
        try:
            for n in range(count):
                yield "a" * (n + 1)
            await asyncio.sleep(0 if count == 12 else 600)
        finally:
            left.set()

    async def main():
        results = [r async for r in llm.map(source(12, asyncio.Event()), **OPTIONS)]
        async for _ in llm.map(source(1, left := asyncio.Event()), **OPTIONS):
            break
        await left.wait()
        return [result.usage.prompt_tokens for result in results]

    expected = [len(llm.chat_tokens("a" * (n + 1))) for n in range(12)]
    assert asyncio.run(asyncio.wait_for(main(), 60)) == expected
    with pytest.raises(lb.InvalidInputError, match="async for"):
        list(llm.map(source(1, None)))


def test_an_asynchronous_source_that_is_cancelled_does_not_just_end(llm):
    async def source():
        yield "a"
        raise asyncio.CancelledError  # as when it awaits a task that was cancelled

    async def main():
        async for result in llm.map(source(), **OPTIONS):
            results.append(result)

    results = []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert len(results) == 1


@pytest.mark.posix
def test_a_wait_that_could_never_end_raises():
    code = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        llm = lb.Engine(sys.argv[1], chat_template=sys.argv[2], threads=1)

        def attempt(work):
            try:
                work()
            except lb.Error as error:
                print(type(error).__name__, flush=True)

        def processor(tokens, logits):
            list(llm.map(["a"], return_errors=True))

        attempt(llm.chat("Hi", logits_processor=processor).result)
        roomy, llm = llm, lb.Engine(llm.model, chat_template=sys.argv[2], max_parallel=1, max_queue=0)
        attempt(llm.chat("Hi", logits_processor=processor).result)
        llm = roomy

        release = threading.Event()
        unread = llm.map(["a"], return_errors=True)

        def forking():
            yield "a"
            if not os.fork():
                signal.alarm(60)
                return
            os.wait()
            os._exit(0)

        def held(tokens, logits):
            release.wait()

        attempt(lambda: list(llm.map(forking(), logits_processor=held, return_errors=True)))
        attempt(lambda: list(unread))
        os._exit(0)
    """
    printed = run_python(code, tiny_path("llama"), PLAIN_TEMPLATE)
    assert printed.split() == ["BusyError", "OverloadedError", "ForkError", "ForkError"]
