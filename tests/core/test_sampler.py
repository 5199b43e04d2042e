import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamabind as lb
from llamabind import samplers as s
from llamabind.capi._library import lib
from tests.support import log_softmax

EXAMPLES = {
    "greedy": [s.Greedy()],
    "dist": [s.Dist(1)],
    "top_k": [s.TopK(5), s.Dist(1)],
    "top_p": [s.TopP(0.5), s.Dist(1)],
    "min_p": [s.MinP(0.2), s.Dist(1)],
    "typical": [s.Typical(0.5), s.Dist(1)],
    "temp": [s.Temperature(2), s.Dist(1)],
    "temp_ext": [s.DynamicTemperature(2, 0.5), s.Dist(1)],
    "xtc": [s.XTC(1, 0.02, seed=1), s.Dist(1)],
    "top_n_sigma": [s.TopNSigma(0.5), s.Dist(1)],
    "mirostat": [s.Mirostat(2, seed=1)],
    "mirostat_v2": [s.MirostatV2(2, seed=1)],
    "adaptive_p": [s.AdaptiveP(0.2, seed=1)],
    "penalties": [s.Penalties(5), s.Greedy()],
    "dry": [s.Dry(50, allowed_length=1), s.Greedy()],
    "logit_bias": [s.LogitBias({500: 100}), s.Greedy()],
    "infill": [s.Temperature(9), s.TopK(20), s.Infill(), s.Dist(1)],
    "grammar": [s.Grammar("root ::= [0-9]+"), s.Greedy()],
    "grammar_lazy_patterns": [
        s.Grammar('root ::= " the" [0-9]+', trigger_patterns=[" the"]),
        s.Greedy(),
    ],
}


@pytest.fixture(scope="module")
def ctx(quick):
    with quick.context(n_ctx=256) as ctx:
        ctx.decode(quick.tokenize("She looked at"))
        yield ctx


def samples(model, ctx, steps, n=12):
    with model.sampler(*steps) as sampler:
        return [ctx.sample(sampler) for _ in range(n)]


def test_there_is_a_step_for_every_sampler_of_the_engine():
    prefix = "llama_sampler_init_"
    assert {name.removeprefix(prefix) for name in dir(lib) if name.startswith(prefix)} == set(
        EXAMPLES
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_step_is_repeatable_and_has_an_effect(quick, ctx, name):
    tokens = samples(quick, ctx, EXAMPLES[name])
    assert tokens == samples(quick, ctx, EXAMPLES[name])
    for plain in {"greedy", "dist"} - {name}:
        assert tokens != samples(quick, ctx, EXAMPLES[plain])


def test_sampling_follows_the_distribution(quick, ctx):
    best = np.argsort(-ctx.logits())[:5]
    expected = np.exp(log_softmax(ctx.logits()[best] / 1.5)) * 4000
    counts = Counter(samples(quick, ctx, [s.TopK(5), s.Temperature(1.5), s.Dist(0)], 4000))
    assert set(counts) == set(best)
    assert (
        sum((counts[t] - e) ** 2 / e for t, e in zip(best, expected, strict=True)) < 18.5
    )  # p = 0.001


def test_the_shortlist_changes_no_sample(quick, ctx):
    likely = np.argsort(-ctx.logits())[:200].tolist()
    head = st.one_of(
        st.builds(
            s.Penalties, st.floats(0.3, 3), st.floats(-3, 3), st.floats(-3, 3), st.integers(0, 8)
        ),
        st.builds(
            s.LogitBias,
            st.dictionaries(st.sampled_from(likely), st.floats(-9, 9) | st.just(-math.inf)),
        ),
        st.builds(s.Temperature, st.floats(0.5, 3)),
        st.sampled_from([s.Grammar("root ::= [a-z ]*"), s.Grammar("root ::= [A-Z]*")]),
    )

    @given(st.lists(head, max_size=3), st.integers(1, 50), st.integers(0, 2**64 - 1))
    def check(steps, k, seed):
        # A function may change any logit, so its chain reads the whole vocabulary.
        tail = [s.TopK(k), s.TopP(0.99), s.Dist(seed)]
        whole = samples(quick, ctx, [lambda tokens, logits: None, *steps, *tail], 4)
        assert samples(quick, ctx, [*steps, *tail], 4) == whole

    check()


def test_unseeded_samplers_differ(quick, ctx):
    assert samples(quick, ctx, [s.Temperature(3), s.Dist()]) != samples(
        quick, ctx, [s.Temperature(3), s.Dist()]
    )


def test_a_function_sees_history_and_edits_logits(quick, ctx):
    def count_up(tokens, logits):
        assert np.isfinite(logits).all()
        logits[100 + len(tokens)] = 1e4

    assert samples(quick, ctx, [count_up, s.Greedy()], 3) == [100, 101, 102]
    negate = s.Custom(lambda tokens, logits: -logits)
    assert samples(quick, ctx, [negate, s.Greedy()], 1) == [ctx.logits().argmin()]


def test_a_function_that_raises_reaches_the_caller(quick, ctx):
    errors = [KeyError("mine")]

    def fail_once(tokens, logits):
        if errors:
            raise errors.pop()

    with quick.sampler(fail_once, s.Greedy()) as sampler:
        with pytest.raises(KeyError, match="mine"):
            ctx.sample(sampler)
        assert ctx.sample(sampler) == ctx.logits().argmax()


def test_accept_and_reset(quick, ctx):
    best = int(ctx.logits().argmax())
    with quick.sampler(s.Penalties(presence=100), s.Greedy()) as sampler:
        sampler.accept([best])
        assert ctx.sample(sampler) != best
        sampler.reset()
        assert ctx.sample(sampler) == best


def test_a_repetition_limit_is_enforced_or_refused():
    s.Grammar('root ::= "{0,5000}" [{,9999}] "a"{0,2000} # {1,3000}')
    with pytest.raises(lb.InvalidInputError, match="at most 2000"):
        s.Grammar('root ::= "a"{ 0, 2001 }')
