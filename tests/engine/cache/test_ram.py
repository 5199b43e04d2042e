import numpy as np
import pytest

import llamabind as lb
from llamabind.engine.cache.saved import Speed
from llamabind.runtime import host
from tests.engine.cache.test_prefix_cache import cached, checked, model, start  # noqa: F401
from tests.support import prepared, random_adapter, tiny_path, worker_of


def prompt(seed, length=150):
    return np.random.default_rng(seed).integers(3, 128, length).tolist()


def crowd_out(llm, seeds=range(100, 110)):
    """More tokens and more sequences than a small KV cache holds."""
    for seed in seeds:
        llm.generate(prompt(seed), max_tokens=1).result()


def test_what_was_pushed_out_comes_back(model):  # noqa: F811
    with lb.Engine(model, n_ctx=512) as llm:
        first = start(llm, prompt(0)).result()
        crowd_out(llm)
        assert llm.stats().ram_bytes > 0
        assert cached(llm, model, [*prompt(0), *first.tokens, 1, 2]) == 150 + 39
        crowd_out(llm, range(110, 120))
        assert cached(llm, model, [*prompt(0)[:-3], 1, 2]) >= 150 - 17
        stats = llm.stats()
        assert (stats.ram_hits, stats.disk_hits) == (2, 0)
        assert stats.cache_hits == stats.pool_hits + stats.ram_hits
        assert stats.pool_tokens > 0


def test_it_is_off_at_zero_and_takes_nothing_until_the_pool_is_full(tiny):
    with lb.Engine(tiny, n_ctx=512, cache_ram=0) as off, lb.Engine(tiny, n_ctx=4096) as roomy:
        for llm, expected in [(off, 0), (roomy, 149)]:
            crowd_out(llm)
            assert cached(llm, tiny, prompt(100)) == expected
            assert llm.stats().ram_bytes == 0


def test_the_least_recently_used_goes_first(tiny):
    with lb.Engine(tiny, n_ctx=256) as llm:
        crowd_out(llm, [0, 1])
        one = llm.stats().ram_bytes
    with lb.Engine(tiny, n_ctx=256, cache_ram=3 * one) as llm:
        crowd_out(llm, [0, 1, 2, 0, 3, 4])
        assert llm.stats().ram_bytes == 3 * one
        assert [cached(llm, tiny, prompt(seed), max_tokens=1) for seed in (0, 1)] == [149, 0]


def test_it_leaves_the_machine_its_memory(tiny, monkeypatch):
    with lb.Engine(tiny, n_ctx=256, cache_ram=1 << 40) as llm:
        monkeypatch.setattr(host, "available_memory", lambda: 1000)
        crowd_out(llm)
        assert llm.stats().ram_bytes == 0


def test_a_copy_that_costs_more_than_evaluating_is_not_used(tiny, monkeypatch):
    with lb.Engine(tiny, n_ctx=256) as llm:
        crowd_out(llm)
        monkeypatch.setattr(Speed, "seconds", lambda self, size: 1e6)
        assert cached(llm, tiny, prompt(100)) == 0


def test_scopes_and_adapters_stay_apart(tmp_path):
    adapter = random_adapter(tmp_path / "a.gguf", tiny_path("llama"), "attn_v", 0.1)
    kinds = [{}, {"cache": "ann"}, {"adapter": "a"}, {"cache": False}]
    with lb.Engine(tiny_path("llama"), n_ctx=256, adapters={"a": adapter}) as llm:
        rounds = [[start(llm, prompt(0), **kind).result() for kind in kinds] for _ in range(2)]
        counts = [[result.usage.cached_tokens for result in results] for results in rounds]
        assert counts == [[0, 0, 0, 0], [149, 149, 149, 0]]
        for before, after in zip(*rounds, strict=True):
            assert after.logprobs[0].logprob == pytest.approx(before.logprobs[0].logprob, abs=0.005)


def test_a_request_that_was_set_aside_is_not_evaluated_again(tiny):
    with lb.Engine(tiny, n_ctx=256, threads=1) as llm:
        runner, evaluated = worker_of(llm).runner, []
        step = runner.step

        def counted(spans):
            sampled = step(spans)
            evaluated.extend(token for span in spans for token in span.tokens)
            return sampled

        runner.step = counted
        prompts = [prompt(seed, 100) for seed in (0, 1)]
        generations = worker_of(llm).call(
            lambda: prepared([start(llm, tokens, max_tokens=100) for tokens in prompts])
        )
        for tokens, generation in zip(prompts, generations, strict=True):
            checked(tiny, tokens, generation)
        assert len(evaluated) == 2 * 199


@pytest.mark.parametrize(
    "options", [{"cache_ram": -1}, {"cache_ram": "1G"}, {"cache_disk": 5}, {"cache_dir": 5}]
)
def test_wrong_sizes_are_refused(tiny, options):
    with pytest.raises(lb.InvalidInputError, match=next(iter(options))):
        lb.Engine(tiny, **options)
