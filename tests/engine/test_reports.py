"""What an operator sees of a request, and sets for all of them."""

import collections
import dataclasses
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import llamabind as lb
from llamabind.engine.replies.reply import Reply
from llamabind.samplers import Greedy
from tests.support import script, template, until, worker_of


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


@pytest.fixture
def progress(monkeypatch):
    """Every value that each generation's `prompt_progress` has had, so that no step is missed."""
    values = collections.defaultdict(list)

    def note(reply, name, value):
        if name == "prompt_progress":
            values[reply].append(value)
        object.__setattr__(reply, name, value)

    monkeypatch.setattr(Reply, "__setattr__", note)
    return lambda generation: list(values[generation._reply])


def test_prompt_progress_follows_the_steps_and_counts_a_cached_prefix(make, tiny, progress):
    llm, prompt = make(tiny, n_ctx=256, n_batch=32, threads=1), list(range(3, 103))
    first = llm.generate(prompt, max_tokens=2, ignore_eos=True)
    next(first)
    assert first.prompt_progress == 1
    first.result()
    assert progress(first)[:5] == [0, 0.32, 0.64, 0.96, 1]
    second = llm.generate(prompt[:50] + prompt[:50], max_tokens=1)
    assert second.result().usage.cached_tokens == 50
    assert progress(second)[:4] == [0, 0.5, 0.82, 1]
    with pytest.raises(lb.ContextOverflowError):
        (refused := llm.generate(prompt * 3)).result()
    assert refused.prompt_progress == 0


def test_prompt_progress_never_goes_back(tiny, progress, monkeypatch):
    """The request is preempted partway through its prompt, and reads it again."""
    with lb.Engine(tiny, n_ctx=256, n_batch=32, threads=1, cache_ram=0) as llm:
        scheduler, starts = worker_of(llm).scheduler, []
        record = scheduler.record

        def preempt_once(job, part):
            record(job, part)
            starts.append(part.start)
            if starts == [0, 32]:
                scheduler.cache.evict_slot(job.slot)
                scheduler._send_back(job)

        monkeypatch.setattr(scheduler, "record", preempt_once)
        (generation := llm.generate(range(3, 103), max_tokens=1)).result()
    assert starts == [0, 32, 0, 32, 64, 96]
    assert progress(generation)[:5] == [0, 0.32, 0.64, 0.96, 1]


def test_a_cancelled_request_s_span_is_no_error(make, tiny):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    llm = make(tiny, threads=1, tracer=provider.get_tracer("test"))
    llm.generate("Hi", ignore_eos=True).cancel()
    with pytest.raises(lb.ContextOverflowError) as caught:
        llm.generate([5] * 3000).result()
    until(lambda: len(exporter.get_finished_spans()) == 2)
    cancelled, failed = exporter.get_finished_spans()
    assert cancelled.status.is_unset and "error.type" not in cancelled.attributes
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (
        False,
        type(caught.value).__name__,
    )
    for span in (cancelled, failed):
        assert span.attributes["gen_ai.response.model"] == tiny.path.name
        assert span.attributes["gen_ai.response.finish_reasons"] == ("error",)
