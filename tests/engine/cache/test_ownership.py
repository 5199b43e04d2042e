"""Saved state serves only what it was computed from, and only its owner can read it."""

import os
import shutil

import gguf
import numpy as np
import pytest

import llamabind as lb
from llamabind.backend import statefile
from llamabind.files.header import fingerprint, read_model
from tests.support import (
    PLAIN_TEMPLATE,
    TOLERANCE,
    picture,
    random_adapter,
    random_projector,
    rewrite_gguf,
    tiny_path,
    write_adapter,
)

TINY = tiny_path("llama")
PROMPT = [*range(3, 100)]


def with_unsampled_change(source, target, name):
    """A copy that differs a quarter of the way into one tensor, where no fingerprint looks."""
    [values] = [t.data.copy() for t in gguf.GGUFReader(source).tensors if t.name == name]
    start = values.size // 4
    values.reshape(-1)[start : start + 128] += np.linspace(-3, 3, 128, dtype=values.dtype)
    rewrite_gguf(source, target, {}, {name: values})
    assert fingerprint(read_model(source)) == fingerprint(read_model(target))
    return target


@pytest.fixture
def tiny(tmp_path_factory):
    """Rewritten as the other models here are, so that each differs from it in one thing only."""
    with lb.Model(rewrite_gguf(TINY, tmp_path_factory.mktemp("base") / "m.gguf")) as model:
        yield model


@pytest.fixture(params=["row", "rope"])
def other(request, tiny, tmp_path):
    if request.param == "row":
        return with_unsampled_change(tiny.path, tmp_path / "m.gguf", "token_embd.weight")
    return rewrite_gguf(tiny.path, tmp_path / "m.gguf", {"llama.rope.freq_base": 5.0})


def answer(llm, **options):
    result = llm.generate(PROMPT, max_tokens=1, temperature=0, logprobs=5, **options).result()
    return [each.logprob for each in result.logprobs[0].top], result.usage.cached_tokens


def test_a_context_of_nearly_the_same_model_is_evaluated_again(tiny, other, tmp_path):
    with tiny.context() as ctx:
        ctx.decode(PROMPT)
        ctx.save(tmp_path / "state")
        theirs = ctx.logits()
    with lb.Model(other) as model, model.context() as ctx, model.context() as fresh:
        ctx.load(tmp_path / "state")
        fresh.decode(PROMPT)
        assert np.abs(theirs - fresh.logits()).max() > 2 * TOLERANCE
        np.testing.assert_allclose(ctx.logits(), fresh.logits(), atol=TOLERANCE)


def test_a_cache_of_nearly_the_same_model_is_evaluated_again(tiny, other, tmp_path):
    with lb.Engine(tiny) as llm:
        answer(llm)
        llm.save_cache(tmp_path / "state")
    with lb.Engine(other) as llm:
        llm.load_cache(tmp_path / "state")
        loaded, reused = answer(llm)
        assert reused == len(PROMPT) - 1
        np.testing.assert_allclose(loaded, answer(llm, cache=False)[0], atol=TOLERANCE)


def test_a_copy_with_another_description_uses_the_saved_cache(tiny, tmp_path):
    with tiny.context() as ctx:
        ctx.decode(PROMPT)
        ctx.save(tmp_path / "state")
    described = {"general.name": "Copy", "general.sampling.temp": 0.5, "llamabind.prompt": "a"}
    with lb.Model(rewrite_gguf(TINY, tmp_path / "m.gguf", described)) as model:
        (ctx := model.context()).load(tmp_path / "state")
        assert ctx._held.cached == [len(PROMPT)]


def test_adapters_that_differ_in_a_few_values_are_two_adapters(tiny, tmp_path):
    random, width = np.random.default_rng(0), tiny.metadata["llama.embedding_length"]
    pair = [random.normal(0, 0.1, s).astype(np.float32) for s in [(64, width), (width, 64)]]
    first = write_adapter(tmp_path / "a.gguf", "llama", {"blk.0.attn_output.weight": pair})
    second = with_unsampled_change(first, tmp_path / "b.gguf", "blk.0.attn_output.weight.lora_a")

    def logits(adapters, name):
        with lb.Model(TINY, adapters=adapters) as model, model.context(adapter=name) as ctx:
            ctx.decode(PROMPT)
            return ctx.logits().tolist()

    both = {"a": first, "b": second}
    assert logits({"a": first}, "a") == logits(both, "a") != logits(both, "b")


def test_an_earlier_releases_cache_keeps_its_adapter(tmp_path):
    adapters = {"a": random_adapter(tmp_path / "a.gguf", TINY, "attn_v", 0.1)}
    with lb.Engine(TINY, adapters=adapters) as llm:
        earlier_id = f"{fingerprint(read_model(adapters['a']))}/8.0"
        slot = {"scope": {"name": "", "blend": [[earlier_id, 1.0]]}, "checkpoints": []}
        header = {"kind": "cache", "weights": None, "sequences": [PROMPT], "slots": [slot]}
        statefile.write(tmp_path / "state", llm.model._weights, [], header, [])
        llm.load_cache(tmp_path / "state")
        assert answer(llm, adapter="a")[1] == len(PROMPT) - 1


def test_an_image_is_cached_for_one_projector(tiny, tmp_path):
    first = random_projector(tmp_path / "p.gguf", tiny.metadata["llama.embedding_length"])

    def tokens(projector):
        with lb.Engine(TINY, projector=projector, chat_template=PLAIN_TEMPLATE, n_ctx=1024) as llm:
            ids = llm.chat_tokens([{"role": "user", "content": [picture(0)]}])
            return {token for token in ids if token < 0}

    tuned = with_unsampled_change(first, tmp_path / "q.gguf", "v.patch_embd.weight")
    other_eps = {"clip.vision.attention.layer_norm_epsilon": 0.1}
    assert tokens(first) == tokens(shutil.copy(first, tmp_path / "copy.gguf"))
    for other in (tuned, rewrite_gguf(first, tmp_path / "r.gguf", other_eps)):
        assert tokens(first).isdisjoint(tokens(other))


@pytest.mark.posix
def test_every_file_and_new_folder_is_private(tiny, tmp_path, request):
    request.addfinalizer(lambda before=os.umask(0o022): os.umask(before))  # noqa: B008
    (tmp_path / "earlier").touch(0o644)
    with lb.Engine(tiny, cache_dir=tmp_path / "a" / "b") as llm, tiny.context() as ctx:
        answer(llm)
        llm.save_cache(tmp_path / "cache")
        llm.save_cache(tmp_path / "earlier")
        ctx.save(tmp_path / "context")
    modes = sorted((path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*"))
    assert modes == [(False, 0o600)] * 4 + [(True, 0o700)] * 2
