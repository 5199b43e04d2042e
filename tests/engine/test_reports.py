"""What an operator sees of a request, and sets for all of them."""

import dataclasses
import time

import pytest

import llamabind as lb
from llamabind.samplers import Greedy
from tests.support import script, template


@pytest.fixture(scope="module", params=["Engine", "IsolatedEngine"])
def engine_class(request):
    return getattr(lb, request.param)


def test_timings_divide_the_time_that_the_caller_saw(make):
    llm = make(max_parallel=1)
    began = time.monotonic()
    first = llm.generate(range(1000, 1060), max_tokens=12, ignore_eos=True)
    next(first)
    second = llm.generate("Hi", max_tokens=1).result()
    waited, timings = time.monotonic() - began, first.result().timings
    assert min(dataclasses.astuple(timings)) > 0
    assert timings.queued + timings.prompt + timings.generation == pytest.approx(timings.total)
    assert timings.total < waited
    assert timings.tokens_per_second == pytest.approx(11 / timings.generation)
    assert second.timings.tokens_per_second == 0
    assert second == dataclasses.replace(second, timings=timings)
    assert first.result().usage.total_tokens == 72


def test_reasoning_is_counted(quick):
    with lb.Engine(quick, n_ctx=256, chat_template=template("Qwen3.5-4B")) as llm:
        thought = "Let me see.\n</think>"
        result = llm.chat("Hi", sampler=script(quick, f"{thought}\n\nHello")).result()
    assert result.usage.reasoning_tokens == len(quick.tokenize(thought))


def test_defaults_apply_until_a_request_sets_or_contradicts_them(make):
    llm = make(defaults={"max_tokens": 3, "temperature": 0, "ignore_eos": True, "thinking": False})
    plain = llm.generate("The capital of France is", max_tokens=None).result()
    assert (plain.text.split(".")[0], len(plain.tokens)) == (" Paris", 3)
    assert len(llm.chat("Hi", max_tokens=5).result().tokens) == 5
    assert llm.generate("The capital of France is", sampler=[Greedy()]).result().text == plain.text
    assert llm.chat("Yes?", choices=["yes", "no"]).result().text in ("yes", "no")
    with pytest.raises(lb.InvalidInputError, match="top_p"):
        llm.chat("Hi", top_p=7)


def test_a_default_type_is_parsed(make):
    answer = dataclasses.make_dataclass("Answer", [("ok", bool)])
    assert isinstance(make(defaults={"schema": answer}).chat("Ok?").result().parsed, answer)


def test_wrong_defaults_are_refused_at_once(make):
    with pytest.raises(TypeError, match="Did you mean 'temperature'"):
        make(defaults={"temprature": 0})
    with pytest.raises(lb.InvalidInputError, match="temperature"):
        make(defaults={"temperature": -1})
