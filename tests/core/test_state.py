import os

import numpy as np
import pytest

import llamabind as lb
from llamabind.backend import statefile
from llamabind.capi import _loader
from tests.core.test_context import TOKENS, assert_close, fresh_logits
from tests.support import MEMORY_KINDS, rewrite_gguf, tiny_path


@pytest.fixture
def saved(tiny, tmp_path):
    with tiny.context() as ctx:
        ctx.decode(TOKENS[:100])
        ctx.save(tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_round_trip(kind, tmp_path):
    with lb.Model(tiny_path(kind)) as model:
        first, second = model.context(n_seq=3), model.context(n_seq=4, n_ctx=512)
        batch = lb.Batch()
        batch.add(TOKENS[50:70], seq=2)
        batch.add(TOKENS[:100])
        first.decode(batch)
        first.save(tmp_path / "state")
        second.decode([9, 9])
        second.load(tmp_path / "state")
        assert [second.memory.tokens(i) for i in range(4)] == [TOKENS[:100], [], TOKENS[50:70], []]
        assert second._held.cached == [100, 0, 20, 0]
        assert (second.logits() == first.logits()).all()
        second.decode([5])
        assert_close(second.logits(), fresh_logits(model, [*TOKENS[:100], 5]))


def test_an_empty_context_round_trips(tiny, tmp_path):
    with tiny.context() as ctx:
        ctx.save(tmp_path / "state")
        ctx.decode([1])
        ctx.load(tmp_path / "state")
        assert ctx.memory.tokens() == []


def test_size_follows_the_tokens_used(tiny, saved):
    with tiny.context(n_ctx=4096) as ctx:
        ctx.decode(TOKENS[:10])
        ctx.save(saved.with_name("short"))
    assert 8 < saved.stat().st_size / saved.with_name("short").stat().st_size < 10


@pytest.mark.parametrize("change", ["engine", "settings"])
def test_another_engine_or_cache_format_recomputes(tiny, saved, monkeypatch, change):
    options = {"rope_freq_base": 50} if change == "settings" else {}
    if change == "engine":
        monkeypatch.setattr(_loader, "build_info", lambda: {"pin": "later"})
    with tiny.context(**options) as ctx:
        ctx.load(saved)
        assert ctx._held.cached == [0]
        assert_close(ctx.logits(), fresh_logits(tiny, TOKENS[:100], **options))
        assert ctx.memory.tokens() == TOKENS[:100]


def test_sequences_that_fit_only_by_sharing_load(tiny, tmp_path):
    with tiny.context(n_ctx=256, n_seq=3) as ctx:
        ctx.decode(TOKENS)
        ctx.memory.copy(0, 1)
        ctx.memory.copy(0, 2)
        ctx.save(tmp_path / "state")
        ctx.load(tmp_path / "state")
        batch = lb.Batch()
        batch.add([1], seq=1)
        batch.add([2], seq=2)
        ctx.decode(batch)
        assert_close(ctx.logits(), fresh_logits(tiny, [*TOKENS, 2]))


def assert_refused(model, path, message, **options):
    with model.context(**options) as ctx:
        ctx.decode([1, 2, 3])
        with pytest.raises(lb.InvalidInputError, match=message):
            ctx.load(path)
        ctx.decode([4])
        assert_close(ctx.logits(), fresh_logits(model, [1, 2, 3, 4]))


def test_state_of_other_weights_of_the_same_shape_is_refused(saved, tmp_path):
    tuned = {"output_norm.weight": np.full(256, 2, np.float32)}
    with lb.Model(rewrite_gguf(tiny_path("llama"), tmp_path / "m.gguf", tensors=tuned)) as model:
        assert_refused(model, saved, "another model")


def test_damaged_state_is_refused(tiny, saved):
    data = saved.read_bytes()
    flipped = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
    for damaged in (b"", data[:10], data[:100], data[:-1], flipped):
        saved.write_bytes(damaged)
        assert_refused(tiny, saved, "truncated or damaged")
    assert_refused(tiny, tiny.path, "not state")
    assert_refused(tiny, saved.with_name("absent"), "no such file")


def test_a_later_format_is_refused(tiny, saved, monkeypatch):
    monkeypatch.setattr(statefile, "VERSION", 0)
    assert_refused(tiny, saved, "Upgrade llamabind")


def test_state_that_does_not_fit_is_refused(tiny, saved):
    with tiny.context(n_ctx=512) as ctx:
        ctx.decode(TOKENS * 2)
        ctx.save(saved)
    assert_refused(tiny, saved, "400 tokens, and n_ctx is 256", n_ctx=256)


def test_a_failed_save_leaves_the_old_file(tiny, saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with tiny.context() as ctx, pytest.raises(lb.Error, match="No space"):
        ctx.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
