import gguf
import numpy as np
import pytest

import llamabind as lb
from tests import checkpoints
from tests.core.test_context import TOKENS, assert_close, fresh_logits
from tests.engine.cache.test_prefix_cache import checked, start
from tests.support import rewrite_gguf, tiny_path, write_adapter

PROMPT = TOKENS[:40]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model with the adapters "a" and "b", and a function that merges one into the weights."""
    folder = tmp_path_factory.mktemp("lora")
    checkpoints.make(folder, "qwen2")
    base = lb.convert(folder, folder / "base.gguf", quantize="F32")
    weights = {
        t.name: t.data
        for t in gguf.GGUFReader(base).tensors
        if "attn_v.weight" in t.name or "ffn_up" in t.name
    }
    deltas = {}
    for seed, name in enumerate("ab"):
        random, pairs = np.random.default_rng(seed), {}
        for key, weight in weights.items():
            pairs[key] = a, b = [
                random.normal(0, 0.15, s).astype(np.float32)
                for s in [(4, weight.shape[1]), (len(weight), 4)]
            ]
            deltas[name, key] = 8 / 4 * b @ a
        write_adapter(folder / f"{name}.gguf", "qwen2", pairs)

    def merged(**scales):
        tensors = {
            k: w + sum(s * deltas[name, k] for name, s in scales.items())
            for k, w in weights.items()
        }
        return lb.Model(
            rewrite_gguf(base, tmp_path_factory.mktemp("merged") / "m.gguf", tensors=tensors)
        )

    with lb.Model(base, adapters={name: folder / f"{name}.gguf" for name in "ab"}) as model:
        yield model, merged


def test_contexts_match_merged_weights(models):
    model, merged = models
    for adapter, scales in [
        (None, {}),
        ("a", {"a": 1}),
        ({"a": 0.5, "b": -1}, {"a": 0.5, "b": -1}),
    ]:
        assert_close(
            fresh_logits(model, PROMPT, adapter=adapter), fresh_logits(merged(**scales), PROMPT)
        )
    assert (
        np.abs(fresh_logits(model, PROMPT, adapter="a") - fresh_logits(model, PROMPT)).max() > 0.5
    )


def test_state_saved_under_another_adapter_is_recomputed(models, tmp_path):
    first, second = models[0].context(adapter="a"), models[0].context(adapter="b")
    first.decode(PROMPT)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert_close(second.logits(), fresh_logits(models[0], PROMPT, adapter="b"))


def test_requests_share_neither_a_step_nor_a_prefix(models):
    model, merged = models
    choices = [{}, {"a": 1}, {"b": 1}, {"a": 0.5}]
    with lb.Engine(model) as llm:
        for cached in (0, len(PROMPT) - 1):
            running = [
                start(llm, PROMPT, adapter=scales, max_tokens=20, ignore_eos=True)
                for scales in choices
            ]
            for scales, generation in zip(choices, running, strict=True):
                result = checked(merged(**scales), PROMPT, generation, same_weights=False)
                assert result.usage.cached_tokens == cached


def test_mistakes(models):
    with pytest.raises(lb.InvalidInputError, match="one of a, b"):
        models[0].context(adapter="c")
    with pytest.raises(lb.ModelLoadError, match="not a plain LoRA"):
        lb.Model(tiny_path("llama"), adapters={"a": tiny_path("llama")})
    with pytest.raises(lb.ModelLoadError, match="arch"):
        lb.Model(tiny_path("llama"), adapters={"a": models[0].path.with_name("a.gguf")})
