import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.samplers import Dist, Greedy, MinP, Temperature, TopK, TopP
from tests.support import log_softmax, reference, rewrite_gguf, template, tiny_path

PHRASE = 'root ::= "one! END two"'


@pytest.fixture(scope="module", params=["Engine", "IsolatedEngine"])
def engine_class(request):
    return getattr(lb, request.param)


def test_greedy_text_and_scores_match_transformers(smol):
    with lb.Engine(smol, n_ctx=512) as llm:
        cases = reference("generation")
        running = [
            llm.generate(c["prompt"], temperature=0, max_tokens=24, logprobs=0) for c in cases
        ]
        for case, generation in zip(cases, running, strict=True):
            result = generation.result()
            assert result.text == case["text"]
            ours = [logprob.logprob for logprob in result.logprobs]
            np.testing.assert_allclose(ours, case["logprobs"][case["n_prompt"] - 1 :], atol=0.01)
            np.testing.assert_allclose(llm.score(case["tokens"]), case["logprobs"], atol=0.01)


def test_a_score_longer_than_a_step():
    tokens = [(i * i) % 128 for i in range(256)]
    with lb.Model(tiny_path("llama")) as model, lb.Engine(model) as llm, model.context() as ctx:
        batch = lb.Batch()
        rows = batch.add(tokens[:-1], logits="all")
        ctx.decode(batch)
        expected = [log_softmax(ctx.logits(row))[tokens[row + 1]] for row in rows]
        for _ in range(2):
            np.testing.assert_allclose(llm.score(tokens), expected, atol=0.01)
        assert llm.score([5]) == []


def test_logprobs_come_before_sampling_and_constraints(llm):
    result = llm.generate("The capital of France is", regex=" Rome", logprobs=3).result()
    [logprob] = result.logprobs
    assert (logprob.text, logprob.top[0].text, len(logprob.top)) == (" Rome", " Paris", 3)
    assert logprob.logprob < logprob.top[0].logprob - 3
    assert sum(math.exp(top.logprob) for top in logprob.top) < 1


def test_joined_chunks_equal_the_result(llm):
    full = llm.generate("Say:", grammar='root ::= "one! 鱻 END two"', temperature=0).result()
    spans = st.tuples(
        st.integers(0, len(full.text) - 1), st.integers(1, 5), st.sampled_from(["", "x"])
    )

    @settings(max_examples=40)
    @given(st.integers(0, len(full.tokens) + 1), st.lists(spans, max_size=2))
    def check(limit, spans):
        stops = [full.text[at : at + n] + miss for at, n, miss in spans]
        options = {"max_tokens": limit, "stop": stops, "temperature": 0, "logprobs": 1}
        generation = llm.generate("Say:", grammar='root ::= "one! 鱻 END two"', **options)
        chunks, result = list(generation), generation.result()
        assert "".join(chunk.text for chunk in chunks) == result.text
        assert (
            sum((chunk.tokens for chunk in chunks), ())
            == result.tokens
            == full.tokens[: len(result.tokens)]
        )
        assert tuple(logprob.token for logprob in result.logprobs) == result.tokens
        assert result.usage.completion_tokens == len(result.tokens) <= limit
        assert not any(stop in result.text for stop in stops)
        written = b"".join(logprob.piece for logprob in result.logprobs).decode(errors="replace")
        assert (
            written.startswith(result.text + result.stop) if result.stop else written == result.text
        )

    check()


@pytest.mark.parametrize(
    ("stop", "text"),
    [("END", "one! "), ("! E", "one"), ("ENDING", "one! END two"), (["END", "! E"], "one")],
)
def test_stop_strings(llm, stop, text):
    result = llm.generate("Say:", grammar=PHRASE, stop=stop, temperature=0).result()
    assert (result.text, result.finish_reason) == (text, "stop")


def test_a_limit_inside_a_partial_match_keeps_the_text(llm, quick):
    tokens = llm.generate("Say:", grammar=PHRASE, temperature=0).result().tokens
    for limit in range(1, len(tokens)):
        result = llm.generate(
            "Say:", grammar=PHRASE, temperature=0, stop=["ENDING", "! END two!"], max_tokens=limit
        ).result()
        assert (result.text, result.finish_reason) == (quick.detokenize(tokens[:limit]), "length")


def test_seeds(llm):
    def sample(**options):
        return llm.generate("Once", max_tokens=10, temperature=2, **options).result()

    first, second = sample(), sample()
    assert first.text != second.text
    assert sample(seed=first.seed).text == first.text
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.text = ""


def test_the_defaults_are_the_documented_chain(llm):
    steps = [TopK(40), TopP(0.95), MinP(0.05), Temperature(0.8), Dist()]
    results = [
        llm.generate("Once", max_tokens=16, seed=3, cache=False, **o).result()
        for o in ({}, {"sampler": steps})
    ]
    assert results[0] == results[1]


def test_the_model_supplies_defaults(tmp_path):
    path = rewrite_gguf(tiny_path("llama"), tmp_path / "m.gguf", {"general.sampling.top_k": 1})
    with lb.Engine(path) as llm:
        tokens = [
            llm.generate([1], max_tokens=9, **o).result().tokens
            for o in ({}, {"temperature": 0}, {"top_k": 40})
        ]
    assert tokens[0] == tokens[1] != tokens[2]


def test_a_repeat_penalty_breaks_a_loop(llm):
    def ask(**options):
        return (
            llm.generate("Key: red. " * 6 + "Key:", max_tokens=1, temperature=0, **options)
            .result()
            .text
        )

    assert ask() == " red" != ask(repeat_penalty=3)


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_cutoffs(llm, option):
    assert (
        llm.generate("The capital of France is", max_tokens=1, temperature=50, **option)
        .result()
        .text
        == " Paris"
    )


def test_bias_and_the_natural_end(llm):
    ended = llm.chat("Hi", logit_bias={2: 100}).result()
    assert (ended.text, ended.finish_reason) == ("", "stop")
    forced = llm.chat("Hi", logit_bias={2: 100}, ignore_eos=True, max_tokens=5).result()
    assert (len(forced.tokens), forced.finish_reason) == (5, "length")
    assert llm.chat("Say hello.", temperature=0).result().finish_reason == "stop"


def test_a_small_context(make):
    llm = make(n_ctx=256)
    with pytest.raises(lb.ContextOverflowError, match=r"300 tokens.* 256"):
        llm.generate(" a" * 300).result()
    result = llm.generate(" a" * 250, temperature=0).result()
    assert (result.finish_reason, len(result.tokens)) == ("length", 6)
    assert llm.chat("Hi", max_tokens=5, temperature=0).result().text


def test_mistakes_raise_from_the_call(llm):
    with pytest.raises(TypeError, match=r"'temprature'.*'temperature'"):
        llm.chat("Hi", temprature=0)
    with pytest.raises(TypeError, match="'tools'"):
        llm.generate("Hi", tools=[])
    for options in (
        {"temperature": math.nan},
        {"max_tokens": -1},
        {"top_p": 2},
        {"stop": ""},
        {"logit_bias": {10**6: 1}},
        {"logprobs": True},
        {"sampler": [Dist()], "top_k": 3},
        {"sampler": [Dist(1)], "seed": 2},
        {"regex": "a", "grammar": PHRASE},
        {"overflow": "ignore"},
    ):
        with pytest.raises(lb.InvalidInputError):
            llm.chat("Hi", **options)
    for prompt in ("", [], [-1], None):
        with pytest.raises(lb.InvalidInputError):
            llm.generate(prompt)


@pytest.mark.parametrize("name", [None, "Qwen-Qwen3-0.6B"])
def test_a_control_token_can_stop_an_answer_or_be_kept(shallow, name):
    with lb.Engine(shallow, n_ctx=256, chat_template=name and template(name)) as llm:

        def answer(**options):
            tokens = iter([*shallow.tokenize("a<|im_start|>b<filename>c", parse_special=True), 2])
            steps = [lambda _, logits: np.arange(len(logits)) == next(tokens), Greedy()]
            result = llm.chat("Hi", sampler=steps, **options).result()
            return result.text, result.stop

        assert answer() == ("abc", None)
        assert answer(stop="<|im_start|>") == ("a", "<|im_start|>")
        assert answer(stop="<filename>c") == ("ab", "<filename>c")
        assert answer(stop="start") == ("abc", None)
        assert answer(keep_special_tokens=True) == ("a<|im_start|>b<filename>c", None)


def test_an_error_that_ended_no_generation_has_no_partial():
    assert lb.DeadlineError("late").partial is None
