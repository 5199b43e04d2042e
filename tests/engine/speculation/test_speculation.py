import threading
from collections import Counter

import pytest

import llamabind as lb
from llamabind.engine.speculation.planner import DraftPlanner
from tests.engine.cache.test_prefix_cache import P, checked, error_of, start
from tests.support import MEMORY_KINDS, TOLERANCE, prepared, tiny_path, worker_of

TEXT = "The keeper trimmed the lamp every evening and wrote the weather in a book. "
CPU_COSTS = {1: 15, 2: 35, 4: 47, 8: 55, 16: 88, 32: 150}


def test_the_planner_drafts_long_or_not_at_all():
    planner = DraftPlanner()
    for size, milliseconds in CPU_COSTS.items():
        planner.costs.record(size, milliseconds / 1000)
    for _ in range(10):
        planner.record("good", 15, 14)
        planner.record("poor", 7, 1)
    assert planner.length("good", 99, 1, 1, 0)[0] >= 7
    assert planner.length("good", 1, 1, 1, 0)[0] == 0
    assert planner.length("poor", 99, 1, 1, 0)[0] == 0
    assert planner.length("good", 99, 1, 1, per_token=0.012)[0] == 0


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize("drafter", ["ngram", "itself", "another"])
def test_rejected_drafts_are_rolled_back(always, monkeypatch, kind, drafter):
    drafts = []  # how many tokens each had, and how many of them were right
    monkeypatch.setattr(DraftPlanner, "record", lambda self, kind, *counts: drafts.append(counts))
    speculate = {"itself": tiny_path(kind), "another": tiny_path("gpt2")}.get(drafter, drafter)
    # Two tokens only, so that n-grams recur; and more than the KV cache holds.
    options = {"temperature": 1, "logit_bias": {5: 50, 6: 50}} if drafter == "ngram" else {}
    with (
        lb.Model(tiny_path(kind)) as model,
        lb.Engine(model, n_ctx=256, speculate=speculate) as llm,
    ):
        prompts = [P[i : i + 30] for i in range(4)]
        for prompt, generation in zip(
            prompts, [start(llm, p, seed=p[0], **options) for p in prompts], strict=True
        ):
            assert len(checked(model, prompt, generation).tokens) == 40
    offered, accepted = map(sum, zip(*drafts, strict=True))
    least, most = {"ngram": (0.05, 0.8), "itself": (0.9, 1), "another": (0, 0.2)}[drafter]
    assert offered > 50
    assert least <= accepted / offered <= most


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": "weather"},
        {"regex": r"[a-z ]{30}; fixed text; [a-zT .]{60}"},
        {"temperature": 0.9, "seed": 5},
    ],
    ids=["greedy", "stop", "constraint", "seeded"],
)
def test_the_output_is_the_plain_run_s(always, smol, options):
    results = []
    for speculate in (False, "ngram"):
        with lb.Engine(smol, n_ctx=256, speculate=speculate) as llm:
            results.append(
                llm.generate(
                    TEXT * 4 + "The keeper trimmed the",
                    **{"temperature": 0, "max_tokens": 24, "seed": 0} | options,
                ).result()
            )
    assert results[0] == results[1]
    assert worker_of(llm).speculator.accepted > 3


def test_sampling_keeps_its_distribution(always, tiny):
    options = {
        "logit_bias": {5: 50, 6: 50},
        "temperature": 2,
        "top_p": 1,
        "min_p": 0,
        "max_tokens": 4,
    }
    counts = []
    for base, speculate in ((0, False), (10_000, "ngram")):
        with lb.Engine(tiny, speculate=speculate, max_parallel=8) as llm:
            running = [
                llm.generate(
                    [5, 5, 5, 5, 6, 5, 5, 5, 5, 5, 6, 6, 5, 5, 5, 5], seed=base + i, **options
                )
                for i in range(1200)
            ]
            counts.append(Counter(generation.result().tokens for generation in running))
    assert worker_of(llm).speculator.accepted > 200
    plain, guessed = counts
    assert (
        sum((plain[k] - guessed[k]) ** 2 / (plain[k] + guessed[k]) for k in plain | guessed) < 37.7
    )  # p = 0.001


def test_a_draft_model_with_another_vocabulary_is_refused(quick):
    with pytest.raises(lb.InvalidInputError, match="different vocabulary"):
        lb.Engine(quick, n_ctx=256, speculate=tiny_path("llama"))


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_drafting_goes_on_while_a_prompt_is_read(always, kind):
    with lb.Model(tiny_path(kind)) as model, lb.Engine(model, speculate="ngram", n_batch=64) as llm:
        runner, mixed = worker_of(llm).runner, []
        step, has_arrived = runner.step, threading.Event()

        def watched(spans):
            if spans[0].n_outputs > 1:  # or the stream could end before the prompt comes
                has_arrived.wait(60)
            if len(spans) == 2 and max(span.n_outputs for span in spans) > 1:
                mixed.append(spans)
            return step(spans)

        runner.step, short, long = watched, [5] * 8, [i % 100 for i in range(200)]
        stream = llm.generate(short, max_tokens=200, logprobs=5, logit_bias={5: 50})
        next(stream)
        reading = llm.generate(long, max_tokens=1, logprobs=5)
        prepared([reading])
        has_arrived.set()
        assert error_of(model, long, reading.result()) < TOLERANCE
        assert error_of(model, short, stream.result()) < TOLERANCE
        assert mixed


def test_drafts_cost_a_windowed_hybrid_none_of_its_window(always):
    """Requests that arrive a step apart come to steps of uneven lengths, once the window has moved."""
    with (
        lb.Model(tiny_path("lfm2")) as model,
        lb.Engine(model, n_ctx=512, speculate="ngram") as llm,
    ):
        runner, waiting, gate = (
            worker_of(llm).runner,
            threading.Semaphore(0),
            threading.Semaphore(0),
        )
        step, prompts, generations = runner.step, [P[i : i + 30] for i in range(4)], []
        runner.step = lambda spans: (waiting.release(), gate.acquire(timeout=60), step(spans))[2]
        for prompt in prompts:
            options = {"seed": prompt[0], "temperature": 1, "logit_bias": {5: 50, 6: 50}}
            generations += prepared([start(llm, prompt, **options)])
            if len(generations) > 1:
                gate.release()
            assert waiting.acquire(timeout=60)
        gate.release(1000)
        for prompt, generation in zip(prompts, generations, strict=True):
            checked(model, prompt, generation)
