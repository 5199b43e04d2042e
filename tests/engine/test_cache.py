import numpy as np
import pytest

import llamabind as lb
from llamabind.capi import _loader
from tests.support import MEMORY_KINDS, log_softmax, tiny_path

P = [(i * i + 5) % 128 for i in range(120)]


@pytest.fixture(params=MEMORY_KINDS)
def model(request):
    with lb.Model(tiny_path(request.param)) as model:
        yield model


def start(llm, prompt, **options):
    return llm.generate(prompt, **{"temperature": 0, "max_tokens": 40, "logprobs": 0} | options)


def checked(model, prompt, generation):
    """The result, once its log-probabilities are seen to be a fresh context's."""
    result = generation.result()
    with model.context(n_ctx=512, threads=1) as ctx:
        batch = lb.Batch()
        batch.add(prompt)
        batch.add(result.tokens, logits="all")
        ctx.decode(batch)
        expected = [log_softmax(ctx.logits(i))[token] for i, token in enumerate(result.tokens)]
    np.testing.assert_allclose(
        [logprob.logprob for logprob in result.logprobs], expected, atol=0.005
    )
    return result


def cached(llm, model, prompt, **options):
    return checked(model, prompt, start(llm, prompt, **options)).usage.cached_tokens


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
            generations = [start(llm, prompt, max_tokens=4) for prompt in prompts]
            llm.score([1])  # needs no step, and is prepared after them
            return generations

        generations = llm._worker.call(arrive)  # a tiny model would finish between two arrivals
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
        assert cached(llm, model, P, cache="ann") == len(P) - 1 or later_engine
        assert cached(llm, model, turn) == cached(llm, model, P[::-1]) == 0


def test_a_context_file_is_not_a_cache(tiny, tmp_path):
    tiny.context().save(tmp_path / "state")
    with lb.Engine(tiny) as llm, pytest.raises(lb.InvalidInputError, match="not a saved cache"):
        llm.load_cache(tmp_path / "state")
