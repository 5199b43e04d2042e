"""Reaching the C API from the thin binding, and cloning a sampler."""

import numpy as np
import pytest

import llamabind as lb
from llamabind import samplers as s
from llamabind.capi import lib


def test_handles_work_until_their_objects_close(tiny):
    ctx = tiny.context(n_ctx=512)
    assert (lib.llama_n_ctx(ctx.handle), lib.llama_get_model(ctx.handle)) == (512, tiny.handle)
    tiny.close()
    for closed in (tiny, ctx):
        with pytest.raises(lb.ClosedError):
            _ = closed.handle


@pytest.mark.parametrize(
    "steps",
    [
        [s.Dist()],
        [s.Penalties(1.5, 2, 2), s.Greedy()],
        [s.Dry(5, allowed_length=1), s.Greedy()],
        [s.XTC(0.5, 0.01), s.Dist()],
        [s.Mirostat()],
        [s.MirostatV2()],
        [s.Grammar("root ::= ([a-z] [0-9])+"), s.Dist()],
        [lambda tokens, logits: logits + len(tokens) * np.sin(np.arange(len(logits))), s.Dist()],
    ],
    ids=lambda steps: type(steps[0]).__name__,
)
def test_a_clone_goes_on_as_the_original_would(shallow, steps):
    logits = np.full(shallow.n_vocab, -30, np.float32)
    logits[30:110] = np.random.default_rng(0).normal(0, 1, 80)

    def sampled(sampler, count):
        return [sampler._chain.sample(logits) for _ in range(count)]

    with shallow.sampler(*steps) as original:
        sampled(original, 7)
        clone, expected = original.clone(), sampled(original, 20)
    assert sampled(clone, 20) == expected
