import pytest

import llamabind as lb
from llamabind.capi import _loader
from tests.support import (
    MEMORY_KINDS,
    TOLERANCE,
    engine_logprob,
    fresh_logits,
    is_exact,
    prepared,
    tiny_path,
    worker_of,
)

P = [(i * i + 5) % 128 for i in range(120)]


@pytest.fixture(params=MEMORY_KINDS)
def model(request):
    with lb.Model(tiny_path(request.param)) as model:
        yield model


def start(llm, prompt, **options):
    return llm.generate(prompt, **{"temperature": 0, "max_tokens": 40, "logprobs": 40} | options)


def error_of(model, prompt, result, **options):
    """How far the result's log-probabilities are from a lone fresh context's, at most."""
    rows = fresh_logits(model, prompt, result.tokens, **options)
    return max(
        abs(reported.logprob - engine_logprob(row, reported.token))
        for entry, row in zip(result.logprobs, rows, strict=True)
        for reported in (entry, *entry.top)
    )


def checked(model, prompt, generation, same_weights=True):
    """The result, once its log-probabilities are seen to be a fresh context's."""
    result = generation.result()
    assert error_of(model, prompt, result) <= (0 if same_weights and is_exact(model) else TOLERANCE)
    return result


def assert_history_shows(model, result):
    """`result` continues P. The tokens that stay are more than a convolution reaches back."""
    assert error_of(model, P, result) < TOLERANCE
    assert error_of(model, P[-9::-1] + P[-8:], result) > 100 * TOLERANCE


def cached(llm, model, prompt, **options):
    return checked(model, prompt, start(llm, prompt, **options)).usage.cached_tokens


def test_another_history_moves_the_checked_values(model):
    with lb.Engine(model, n_ctx=512) as llm:
        assert_history_shows(model, start(llm, P).result())


def test_the_same_prompt_and_its_variants(model):
    with lb.Engine(model, n_ctx=1024) as llm:
        first = checked(model, P, start(llm, P))
        assert first.usage.cached_tokens == 0
        assert cached(llm, model, P) == len(P) - 1
        assert cached(llm, model, [*P[:-1], 99]) == len(P) - 1
        assert cached(llm, model, [*P[:-3], 99, 98]) >= len(P) - 17
        assert cached(llm, model, [*P, *first.tokens, 1, 2]) == len(P) + 39
        cached(llm, model, [*P[:50], 1, 2, 3])
        assert cached(llm, model, [*P[:50], 4, 5, 6]) == 50
        assert llm.stats().cache_hits >= 5


def test_a_cache_that_copies_sequences_late():
    with lb.Model(tiny_path("deepseek41", "moe")) as model, lb.Engine(model, n_ctx=512) as llm:
        assert [cached(llm, model, P, max_tokens=3) for _ in range(2)] == [0, len(P) - 1]


def test_requests_that_arrive_together_share_their_prefix(model):
    with lb.Engine(model, n_ctx=2048) as llm:
        prompts = [[*P, i, i] for i in range(32)]

        def arrive():
            return prepared([start(llm, prompt, max_tokens=4) for prompt in prompts])

        generations = worker_of(llm).call(arrive)  # a tiny model would finish between two arrivals
        results = [checked(model, *pair) for pair in zip(prompts, generations, strict=True)]
    assert [result.usage.cached_tokens for result in results] == [0] + [len(P)] * 31


def test_requests_that_together_exceed_the_pool_all_finish_whole(model):
    with lb.Engine(model, n_ctx=256, max_parallel=6) as llm:
        prompts = [P[i : i + 20] for i in range(8)]
        generations = [start(llm, prompt, max_tokens=150) for prompt in prompts]
        for prompt, generation in zip(prompts, generations, strict=True):
            assert len(checked(model, prompt, generation).tokens) == 150


def test_scopes(tiny):
    with lb.Engine(tiny, n_ctx=1024) as llm:
        scopes = [False, True, False, "ann", "bob", "ann", True]
        assert [cached(llm, tiny, P, cache=scope) for scope in scopes] == [0, 0, 0, 0, 0, 119, 119]


@pytest.mark.parametrize("later_engine", [False, True])
def test_a_saved_cache_resumes(model, tmp_path, monkeypatch, later_engine):
    with lb.Engine(model, n_ctx=1024) as llm:
        turn = [*P, *start(llm, P, cache="ann").result().tokens, 7]
        start(llm, P[::-1], cache=False).result()
        llm.save_cache(tmp_path / "cache")
    if later_engine:
        monkeypatch.setattr(_loader, "build_info", lambda: {"pin": "later"})
    with lb.Engine(model, n_ctx=1024, max_parallel=2) as llm:
        llm.load_cache(tmp_path / "cache")
        assert cached(llm, model, turn, cache="ann") == len(turn) - 2
        # Another engine evaluates the tokens again, and has no checkpoint within them.
        lost = later_engine and worker_of(llm).runner.needs_checkpoints
        assert cached(llm, model, P, cache="ann") == (0 if lost else len(P) - 1)
        assert cached(llm, model, turn) == cached(llm, model, P[::-1]) == 0


def test_a_context_file_is_not_a_cache(tiny, tmp_path):
    tiny.context().save(tmp_path / "state")
    with lb.Engine(tiny) as llm, pytest.raises(lb.InvalidInputError, match="not a saved cache"):
        llm.load_cache(tmp_path / "state")
