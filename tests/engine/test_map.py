"""`Engine.map`."""

import asyncio
import itertools

import pandas as pd
import pytest

import llamabind as lb
from tests.support import PLAIN_TEMPLATE, tiny_path, until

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
    with pytest.raises(lb.InvalidInputError):
        next(results)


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
