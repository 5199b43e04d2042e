"""A request's keywords, the engine's defaults, and what an engine says of itself."""

import itertools
import queue

import pytest

import llamabind as lb
from llamabind import samplers as s
from llamabind.testing import scripted_engine
from tests.support import PLAIN_TEMPLATE, TOLERANCE, fresh_logprobs, template, tiny_path

QWEN, GPT_OSS = template("Qwen3.5-4B"), template("openai-gpt-oss-120b")
ON = [{"thinking": True}, {"thinking": 50}, {"template_args": {"enable_thinking": True}}]
ON += [{"reasoning_effort": "high"}, {"reasoning_effort": "low"}]
OFF = [{"thinking": False}, {"thinking": 0}, {"template_args": {"enable_thinking": False}}]
OFF += [{"reasoning_effort": "none"}]


@pytest.fixture(scope="module", params=[lb.Engine, lb.IsolatedEngine])
def either(request):
    options = {"chat_template": QWEN, "max_parallel": 3, "defaults": {"stop": iter(["zz"])}}
    with request.param(tiny_path("llama"), n_ctx=512, **options) as engine:
        yield engine


def prompt_of(llm, **options):
    return llm.detokenize(llm.chat_tokens("Hi", **options))


def test_a_request_beats_a_default_on_reasoning_in_any_spelling(make):
    for default in ON + OFF:
        with make(chat_template=QWEN, defaults=default, n_ctx=256) as llm:
            assert prompt_of(llm).endswith("<think>\n") == (default in ON)
            for own in ON + OFF:
                assert prompt_of(llm, **own).endswith("<think>\n") == (own in ON), (default, own)


@pytest.mark.parametrize(
    "default", [{"reasoning_effort": "high"}, {"template_args": {"reasoning_effort": "high"}}]
)
def test_a_default_effort_stays_unless_the_request_overrides_it(make, default):
    llm = make(chat_template=GPT_OSS, defaults=default)
    assert "Reasoning: high" in prompt_of(llm, thinking=True)
    assert "Reasoning: high" not in prompt_of(llm, thinking=False)
    assert "Reasoning: low" in prompt_of(llm, reasoning_effort="low")
    assert "Reasoning: low" in prompt_of(llm, template_args={"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("default", "own"),
    [
        ({"thinking": 5}, {"reasoning_effort": "minimal"}),
        ({}, {"thinking": True, "reasoning_effort": "minimal"}),
    ],
)
def test_an_effort_is_the_budget(make, default, own):
    llm = make(chat_template=QWEN, defaults=default)
    usage = llm.chat("Hi", max_tokens=140, ignore_eos=True, temperature=0, **own).result().usage
    assert 128 <= usage.reasoning_tokens < 136


def test_template_arguments_merge_by_key(make):
    source = "{{ a }}-{{ b }}:" + PLAIN_TEMPLATE
    llm = make(chat_template=source, defaults={"template_args": {"a": 1, "b": 2}})
    assert prompt_of(llm, template_args={}).endswith("1-2:Hi")
    assert prompt_of(llm, template_args={"b": 3}).endswith("1-3:Hi")
    assert prompt_of(llm).endswith("1-2:Hi")


def test_an_iterator_is_not_used_up_by_a_check():
    with scripted_engine(itertools.repeat("a. b! c", 5), defaults={"stop": iter("!")}) as llm:
        assert [llm.chat("Hi").result().text for _ in range(2)] == ["a. b", "a. b"]
        assert [result.text for result in llm.map(["x", "y"], stop=iter("."))] == ["a", "a"]
    # A default that the request contradicts makes it be checked again.
    with scripted_engine(["b"], defaults={"min_tokens": 3}) as llm:
        assert llm.chat("Hi", choices=iter("ab")).result().choice_probs == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("keywords", "steps"),
    [
        ({"typical_p": 0.3}, [s.Typical(0.3), s.Temperature(2), s.Dist()]),
        ({"top_n_sigma": 0.5}, [s.TopNSigma(0.5), s.Temperature(2), s.Dist()]),
        (
            {"top_k": 9, "xtc_probability": 1, "xtc_threshold": 0.02},
            [s.TopK(9), s.XTC(1, 0.02), s.Temperature(2), s.Dist()],
        ),
        (
            {"top_k": 9, "dynatemp_range": 1.9, "dynatemp_exponent": 9},
            [s.TopK(9), s.DynamicTemperature(2, 1.9, 9), s.Dist()],
        ),
        ({"mirostat": 1, "mirostat_tau": 1}, [s.Temperature(2), s.Mirostat(1)]),
        ({"mirostat": 2, "mirostat_eta": 0.9}, [s.Temperature(2), s.MirostatV2(5, 0.9)]),
        (
            {"top_k": 1, "dry_multiplier": 9, "dry_base": 3, "dry_sequence_breakers": ["!"]},
            [s.Dry(9, 3, breakers=["!"]), s.Greedy()],
        ),
        (
            {"top_k": 1, "repeat_penalty": 9, "repeat_last_n": 4},
            [s.Penalties(9, last_n=4), s.Greedy()],
        ),
    ],
)
def test_a_sampling_keyword_is_its_step(llm, keywords, steps):
    def text(**options):
        prompt = "Key: red. " * 5 + "Key: red"
        return llm.generate(prompt, max_tokens=8, seed=3, cache=False, **options).result().text

    without = {"top_k": keywords.get("top_k")}
    assert text(temperature=2, **keywords) == text(sampler=steps) != text(temperature=2, **without)


def test_a_cutoff_overrides_a_default_mirostat(tiny):
    with lb.Engine(tiny, defaults={"mirostat": 2, "max_tokens": 9, "ignore_eos": True}) as llm:
        first, second = (
            llm.generate([1], **o).result() for o in ({"top_k": 1}, {"temperature": 0})
        )
    assert first.tokens == second.tokens


@pytest.mark.parametrize(
    "options",
    [
        {"mirostat": 3},
        {"typical_p": 2},
        {"dry_sequence_breakers": "ab"},
        {"dry_multiplier": 1, "choices": ["a", "b"]},
        {"xtc_probability": 1, "sampler": [s.Greedy()]},
    ],
)
def test_a_wrong_sampling_keyword_is_refused(llm, options):
    with pytest.raises(lb.InvalidInputError):
        llm.generate("Hi", **options)


def test_the_first_argument_has_the_usual_name(either):
    assert either.chat(messages=[{"role": "user", "content": "Hi"}], max_tokens=1).result().tokens
    assert either.generate(prompt=[1], max_tokens=1, ignore_eos=True).result().tokens


def test_an_engine_describes_itself(either, tiny):
    assert (either.n_ctx, either.max_length, either.max_parallel) == (512, 256, 3)
    either.defaults["stop"].clear()
    assert either.defaults == {"stop": ["zz"]}
    assert either.template.source == QWEN
    assert "enable_thinking" in either.template.variables
    assert either.tokenize("Hi there") == tiny.tokenize("Hi there")
    assert either.detokenize([1, 2, 9]) == tiny.detokenize([1, 2, 9], special=True)
    with pytest.raises(lb.InvalidInputError):
        either.detokenize([tiny.n_vocab])


@pytest.mark.parametrize(
    ("source", "reasons"),
    [
        (QWEN, True),
        (template("Qwen-Qwen3-0.6B"), True),
        (GPT_OSS, True),
        ("Think well. " + PLAIN_TEMPLATE, False),
        ("{% if %}", False),
    ],
    ids=["open", "optional", "hidden", "plain", "broken"],
)
def test_the_template_says_which_wishes_a_chat_can_have(make, source, reasons):
    def is_honoured(thinking):
        try:
            return bool(llm.chat("Hi", thinking=thinking, max_tokens=0).result())
        except lb.InvalidInputError:
            return False

    llm = make(chat_template=source)
    assert llm.template.can_think == is_honoured(True) == reasons
    assert llm.template.takes_budget == is_honoured(7)


def test_a_prompt_is_scored(either, tiny):
    prompt = [1, 5, 9, 7]
    result = either.prompt_logprobs(prompt, logprobs=2).result()
    expected = [
        row[t] for row, t in zip(fresh_logprobs(tiny, [1], prompt[1:]), prompt[1:], strict=True)
    ]
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=TOLERANCE)
    assert (list(result.tokens), result.usage.total_tokens) == (prompt, 4)
    assert {len(each.top) for each in result.logprobs} == {2}


def test_a_callback_gets_the_generation_and_harms_no_other(either, caplog):
    ended = queue.SimpleQueue()
    for _ in range(2):
        generation = either.generate([1, 2], max_tokens=20, ignore_eos=True)
        generation.add_done_callback(lambda done: 1 / 0)
        generation.add_done_callback(ended.put)
        del generation  # the callback keeps it running
        done = ended.get(timeout=60)
        assert (done.usage, done.timings) == (done.result().usage, done.result().timings)
        assert done.usage.completion_tokens == 20
    assert "ZeroDivisionError" in caplog.text
    late = either.generate([1], timeout=0)
    assert (late.done, late.usage.completion_tokens) == (True, 0)


def test_answers_to_one_prompt_share_a_copy_of_it_until_it_changes():
    messages = [{"role": "user", "content": "Hi"}]
    with scripted_engine(["a", "b"]) as llm, pytest.MonkeyPatch.context() as patch:
        queued = []
        patch.setattr(llm._dispatcher, "_dispatch", lambda request, reply: queued.append(request))
        generations = [llm.chat(messages, seed=seed) for seed in range(2)]
        messages[0]["content"] = "Bye"
        generations.append(llm.chat(messages))
    assert queued[0].prompt is queued[1].prompt
    assert [request.prompt[0]["content"] for request in queued] == ["Hi", "Hi", "Bye"]
