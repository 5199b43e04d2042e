"""The cases of test_determinism.py: python -m tests.kernels.same_answers FOLDER.

A process has one set of kernels, so each set runs this. It prints a line for each case that differs.
"""

import sys
from pathlib import Path

import numpy as np

import llamabind as lb
from benchmarks import slices
from llamabind.backend.determinism import WEIGHT_TYPES
from llamabind.engine.cache.saved import Speed
from llamabind.engine.speculation.planner import DraftPlanner
from tests.engine.cache.test_prefix_cache import error_of
from tests.support import is_exact, prepared, random_adapter, rewrite_gguf, tiny_path, worker_of

TINY = [("llama", "dense"), ("llama", "moe"), ("gemma2", "dense"), ("qwen35", "dense")]
SMALL = slices.Shape(layers=2, n_vocab=320, width=256, feed_forward=256, heads=2, kv_heads=1)
ENGINE = {"n_ctx": 2048, "threads": 1, "speculate": False}
RANDOM = np.random.default_rng(0)


def tokens(count):
    return RANDOM.integers(3, 128, count).tolist()


def answers(llm, prompts, **options):
    """The results of requests that share their steps from the first on."""
    options = {"max_tokens": 4, "logprobs": 3, "seed": 1, "ignore_eos": True} | options
    worker, started = worker_of(llm), []
    admit, worker.scheduler.admit = worker.scheduler.admit, lambda: None
    started += prepared([llm.generate(prompt, **options) for prompt in prompts])
    worker.scheduler.admit = admit
    return [generation.result() for generation in started]


def error(llm, prompts, context=None, **options):
    """How far the log-probabilities of these requests are from those of fresh contexts."""
    pairs = zip(prompts, answers(llm, prompts, **options), strict=True)
    return max(error_of(llm.model, *pair, **context or {}) for pair in pairs)


def evict(llm):
    worker = worker_of(llm)
    worker.call(lambda: list(iter(worker.cache.evict, False)))


def cache_cases(model, folder):
    prompt = tokens(90)
    with lb.Engine(model, **ENGINE) as llm:
        yield "the first request", error(llm, [prompt])
        yield "the same request again", error(llm, [prompt])
        yield "a prefix from the KV cache", error(llm, [prompt[:-9] + tokens(20)])
        evict(llm)
        yield "from RAM", error(llm, [prompt])
        assert llm.stats().ram_hits
        llm.save_cache(folder / "saved")
    with lb.Engine(model, cache_dir=folder, **ENGINE) as llm:
        llm.load_cache(folder / "saved")
        yield "from a saved cache", error(llm, [prompt])
        assert llm.stats().pool_hits
    with lb.Engine(model, cache_dir=folder, **ENGINE) as llm:
        yield "from disk", error(llm, [prompt])
        assert llm.stats().disk_hits


def batch_cases(model):
    with lb.Engine(model, n_batch=37, n_ubatch=33, **ENGINE) as llm:
        yield "in chunks", error(llm, [tokens(100)])
    with lb.Engine(model, cache_ram=0, **ENGINE) as llm:
        prompts = [tokens(count) for count in (1, 7, 20, 41)]
        results = answers(llm, prompts, max_tokens=20)  # their cells alternate
        yield "neighbours", max(map(error_of, [model] * 4, prompts, results))
        worker = worker_of(llm)
        worker.call(worker.cache.evict)
        longer = [*prompts[3], *results[3].tokens, *tokens(30)]
        yield "scattered cells", error(llm, [longer, tokens(30)])
        for length in (70, 530):
            shared = tokens(length)
            yield f"{length} shared tokens", error(llm, [shared + tokens(n) for n in (1, 5, 18)])
    with lb.Engine(model, **ENGINE | {"threads": 2}) as llm:
        yield "two threads", error(llm, [tokens(70), tokens(3)], max_tokens=2)


def preemption(model):
    with lb.Engine(model, **ENGINE | {"n_ctx": 256, "cache_ram": 0}) as llm:
        scheduler, preempted = worker_of(llm).scheduler, []
        preempt = scheduler.preempt
        scheduler.preempt = lambda: preempted.append(1) or preempt()
        yield "preemption", error(llm, [tokens(66) for _ in range(3)], max_tokens=26)
        assert preempted


def drafts(model):
    with lb.Engine(model, **ENGINE | {"speculate": "ngram"}) as llm:
        options = {"max_tokens": 24, "temperature": 2, "logit_bias": {5: 50, 6: 50}}
        prompts = [RANDOM.integers(5, 7, 40).tolist() for _ in range(2)]
        yield "drafts", error(llm, prompts, **options)
        assert worker_of(llm).speculator.accepted


def mixed_load(model, context=None, **options):
    """Chunked prompts with a shared prefix, while other requests generate."""
    shared, kv_type = tokens(66), (context or {}).get("kv_type", "f16")
    with lb.Engine(model, n_batch=40, kv_type=kv_type, **ENGINE) as llm:
        return error(llm, [shared + tokens(n) for n in (1, 4, 13)], context, **options)


def embeddings(model, pooling):
    texts = [" ".join(f"w{token % 50}" for token in tokens(n)) for n in (1, 2, 5, 9, 17)]
    with lb.Embedder(model, pooling=pooling, threads=1) as embedder:
        alone = np.concatenate([embedder.embed([text]) for text in texts])
        return np.abs(embedder.embed(texts) - alone).max()


def small_model(folder, weight_type):
    slices.llama(path := folder / f"{weight_type}.gguf", SMALL, weight_type).close()
    return path


def cases(folder, weight_types):
    for kind, layout in TINY:
        (own := folder / f"{kind}-{layout}").mkdir()
        path = rewrite_gguf(
            tiny_path(kind, layout), own / "m.gguf", {f"{kind}.context_length": 999}
        )
        with lb.Model(path, device="cpu") as model:
            assert is_exact(model)
            for group in (
                cache_cases(model, own),
                batch_cases(model),
                preemption(model),
                drafts(model),
            ):
                yield from ((f"{own.name}, {name}", found) for name, found in group)
    for weight_type in weight_types:
        with lb.Model(small_model(folder, weight_type), device="cpu") as model:
            assert is_exact(model)
            yield f"weights of {weight_type}", mixed_load(model)
    path = small_model(folder, "Q8_0")
    adapter = random_adapter(folder / "a.gguf", path, "attn_q|attn_v|ffn_down", 0.05)
    with lb.Model(path, device="cpu", adapters={"a": adapter}) as model:
        yield "an adapter", mixed_load(model, {"adapter": "a"}, adapter="a")
        for kv_type in ("q8_0", "q4_0"):
            yield f"a cache of {kv_type}", mixed_load(model, {"kv_type": kv_type})
        for pooling in ("mean", "last"):
            yield f"embeddings, {pooling}", embeddings(model, pooling)


if __name__ == "__main__":
    Speed.seconds = lambda self, size: 0.0  # so that restoring from a tier always beats recomputing
    DraftPlanner.length = lambda self, kind, limit, *rest: (min(limit, 5), 1.0)
    for name, found in cases(Path(sys.argv[1]), sys.argv[2:] or WEIGHT_TYPES):
        if found != 0:
            print(f"{name}: {found}", flush=True)
