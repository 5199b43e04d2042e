"""Inputs that would take minutes or end the process. Each is refused, or works."""

import functools
import itertools
import json
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamabind as lb
from llamabind import checks, samplers
from llamabind.backend import escaping
from llamabind.backend.prompt_limit import PromptOverLimitError
from llamabind.backend.stopping import StopFlag
from llamabind.chat.prompt import messages as message_checks
from llamabind.chat.prompt import truncation
from llamabind.chat.prompt.rendering import Chat
from llamabind.chat.settings import ChatSettings
from llamabind.schema import validation
from tests.support import run_python, script, template, vocab_path

ARITHMETIC = """
root ::= e
e ::= t "+" e | t "-" e | t
t ::= a "*" t | a "/" t | a
a ::= [0-9] | "(" e ")"
"""
GEMMA, QWEN = "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B"
WORDS = "lorem ipsum dolor " * 100_000


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(arguments):
    return assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def tool(parameters=None, description=None):
    return {"function": {"name": "f", "description": description, "parameters": parameters}}


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(length, link, reference="#/$defs/d{}".format, last=None):
    """Definitions, of which each is `link` of a reference to the next."""
    links = [link({"$ref": reference(i + 1)}) for i in range(length)] + [last or {"const": 1}]
    definitions = {f"d{i}": {"$anchor": f"d{i}", **node} for i, node in enumerate(links)}
    return holding(a={"$ref": reference(0)}) | {"$defs": definitions}


def optional(count):
    return {"type": "object", "properties": {f"p{i}": {} for i in range(count)}}


# Grammars and samplers


def test_a_grammar_whose_stacks_multiply_fails_its_request_alone(llm, quick):
    slow = llm.generate("1", grammar=ARITHMETIC, sampler=script(quick, "(" * 12))
    plain = llm.generate("The capital of France is", max_tokens=1, temperature=0)
    with pytest.raises(lb.InvalidInputError, match="one token takes over the limit"):
        slow.result()
    assert plain.result().text == " Paris"


def test_a_sampler_that_ran_out_of_time_is_where_it_was(quick):
    grammar = samplers.Grammar(ARITHMETIC.replace("root ::= e", 'root ::= "x" e'))
    with quick.sampler(grammar, samplers.Greedy()) as sampler:
        sampler.accept(quick.tokenize("x"))
        with pytest.raises(lb.InvalidInputError, match="one token takes over the limit"):
            sampler.accept(quick.tokenize("(") * 12)
        with pytest.raises(lb.InvalidInputError, match=r"does not allow"):
            sampler.accept(quick.tokenize("x"))
        sampler.reset()
        sampler.accept(quick.tokenize("x1+2"))


@pytest.mark.parametrize("rule", ['r{0} ::= r{1} "a" | r{1} "b"', "r{0} ::= r{1} | r{1}"])
def test_a_grammar_that_multiplies_before_any_token_is_refused(tiny, rule):
    rules = [rule.format(i, i + 1) for i in range(60)]
    gbnf = "\n".join(["root ::= r0", *rules, 'r60 ::= "a"'])
    with pytest.raises(lb.InvalidInputError, match="compiling the grammar takes over the limit"):
        tiny.sampler(samplers.Grammar(gbnf), samplers.Greedy())


def test_a_trigger_pattern_that_backtracks_is_refused(quick):
    grammar = samplers.Grammar('root ::= "b"', trigger_patterns=["(a*)*b"])
    with quick.sampler(grammar, samplers.Greedy()) as sampler:
        with pytest.raises(lb.InvalidInputError):
            sampler.accept(quick.tokenize("a" * 64))
        sampler.accept(quick.tokenize("b"))


@pytest.mark.parametrize("written", ["", "A", "é"])
@pytest.mark.parametrize("letters", ["[^b-mé<]", "[n-zü中—]"])
def test_pruning_by_prefix_allows_the_same_tokens(quick, letters, written):
    def allowed(gbnf):
        rows = []
        steps = (
            samplers.Grammar(gbnf),
            lambda _, logits: rows.append(logits > -1),
            samplers.Greedy(),
        )
        with quick.sampler(*steps) as sampler:
            sampler.accept(quick.tokenize(written) if written else [])
            sampler._chain.sample(np.zeros(quick.n_vocab, np.float32))
        return rows[0].nonzero()[0].tolist()

    gbnf = f'root ::= "A" ("nt" | {letters}*) | "é" [а-я ]* | " the" [a-z]+ | "Pari" "s"?'
    # A rule that names a token turns pruning off. This one is unused, and names an end token.
    assert allowed(gbnf) == allowed(gbnf + "\nunused ::= <[2]>") != []


def test_a_thousand_names_work_on_a_large_vocabulary():
    names = ("".join(letters).title() for letters in itertools.product("aeiourstln", repeat=3))
    grammar = samplers.Grammar("root ::= " + " | ".join(f'"{name}"' for name in names))
    with (
        lb.Model(vocab_path("qwen2"), vocab_only=True) as model,
        model.sampler(grammar, samplers.Dist(1)) as sampler,
    ):
        assert model.detokenize(
            [sampler._chain.sample(np.zeros(model.n_vocab, np.float32))]
        ).istitle()


def test_many_biases_under_a_mask_all_apply(llm, quick):
    [wanted] = quick.tokenize("z")
    biases = dict.fromkeys(range(100, 49_000), -1.0) | {wanted: 50.0}
    result = llm.generate("A", regex="[a-z ]+", logit_bias=biases, max_tokens=3).result()
    assert result.text == "zzz"


def test_infill_wants_few_candidates(llm):
    with pytest.raises(lb.InvalidInputError, match="Put TopK before"):
        llm.generate("A", sampler=[samplers.Infill(), samplers.Greedy()]).result()


def test_an_interrupted_sample_leaves_no_error_for_the_next(tiny, monkeypatch):
    errors = [ValueError("of the first sample")]

    def step(tokens, logits):
        if errors:
            raise errors.pop()

    def interrupt(status):
        raise KeyboardInterrupt

    with tiny.context() as ctx, tiny.sampler(step, samplers.Greedy()) as sampler:
        ctx.decode([1])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sampler._chain, "error", interrupt)
            ctx.sample(sampler)
        assert ctx.sample(sampler) >= 0


# Templates


def test_endless_templates_end(quick):
    code = """
        def fail(source, **options):
            source = "{% if n %}" + source + "{% endif %}{{ messages[0].content }}"
            with lb.Engine(sys.argv[1], n_ctx=256, chat_template=source) as llm:
                try:
                    llm.chat("Hi", template_args={"n": 10**5}, **options).result()
                except lb.Error as error:
                    print(type(error).__name__)
                assert llm.chat_tokens("Hi")

        fail("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")
        fail("{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}", timeout=0.3)
    """
    lines = run_python(code, quick.path).splitlines()
    assert lines == ["InvalidInputError", "DeadlineError"]


def test_a_template_gives_up_with_its_request(quick):
    chat, stop = Chat(quick._weights, template(GEMMA), None), StopFlag()
    escaper = chat.template(stop).escaper
    escaper.hide = lambda value, _: stop.set() or value  # the last step before the native call
    with pytest.raises(lb.CancelledError):
        chat.render([user("Hi")] * 2000, ChatSettings(), stop)


@pytest.mark.linux
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_memory_for_a_thread_is_not_the_templates_fault(quick):
    code = """
        import resource
        with lb.Engine(sys.argv[1], n_ctx=256, threads=1) as llm:
            llm.generate("Hi", max_tokens=1).result()
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + (40 << 20), resource.RLIM_INFINITY))
            try:
                llm.chat("Hi", max_tokens=1).result()
            except lb.NativeError as error:
                print(error)
    """
    assert "could not start a thread" in run_python(code, quick.path)


# Prompts that cannot fit


@pytest.fixture
def tokenized(quick, monkeypatch):
    """The length of each text that is tokenized."""
    vocab, lengths = quick._weights.vocab, []
    tokenize = vocab.tokenize
    monkeypatch.setattr(
        vocab, "tokenize", lambda text, *flags: lengths.append(len(text)) or tokenize(text, *flags)
    )
    return lengths


@pytest.mark.parametrize("text", [WORDS, "<|im_end|>" * 180_000], ids=["words", "controls"])
def test_a_long_text_is_refused_from_its_start_wherever_it_is(make, tokenized, text):
    llm = make(chat_template=template(QWEN))
    for start in [
        lambda: llm.generate(text, parse_special=False),
        lambda: llm.chat(text),
        lambda: llm.chat(text, overflow="drop_oldest"),
        lambda: llm.chat([user("a"), assistant(text), user("b")]),
        lambda: llm.chat([user("a"), assistant("b", reasoning_content=text)]),
        lambda: llm.chat([user("a"), calling({"a": text}), {"role": "tool", "content": "b"}]),
        lambda: llm.chat("a", tools=[tool(description=text[:1_000_000])]),
    ]:
        tokenized.clear()
        with pytest.raises(lb.ContextOverflowError):
            start().result()
        assert sum(tokenized) < 200_000


def test_a_long_text_that_the_template_leaves_out_is_no_reason_to_refuse(make):
    llm = make(chat_template=template(QWEN))
    for old in (assistant("b", reasoning_content=WORDS), assistant(f"<think>{WORDS}</think>b")):
        assert llm.chat([user("a"), old, user("c")], max_tokens=0).result().usage.prompt_tokens < 40
    llm = make(chat_template="{{ messages[-1].content }}")
    assert llm.chat([user(WORDS), assistant("b"), user("c")], max_tokens=1).result().tokens


@pytest.mark.parametrize(
    "turn",
    [
        [user("Hi"), assistant("Yo")],
        [user("Hi")] * 2,
        [calling({}), {"role": "tool", "content": "a"}],
    ],
)
def test_many_messages_are_refused_unrendered_only_if_they_cannot_fit(quick, monkeypatch, turn):
    chat, lengths = Chat(quick._weights, template(GEMMA), None), []
    messages = message_checks.check([user("Hi"), *turn * 55, user("Hi")])
    tokens = chat.prompt(messages, ChatSettings(), 1, must_fit=False).tokens
    assert chat.prompt(messages, ChatSettings(), len(tokens)).tokens == tokens
    template_ = chat.template(StopFlag())
    render = template_.render
    monkeypatch.setattr(
        template_, "render", lambda m, **rest: lengths.append(len(m)) or render(m, **rest)
    )
    with pytest.raises(PromptOverLimitError):
        chat.prompt(messages, ChatSettings(), len(tokens) // 2)
    assert 0 < max(lengths) < 0.7 * len(messages)
    lengths.clear()
    with pytest.raises(PromptOverLimitError):
        chat.prompt(
            message_checks.check([user("Hi"), *turn * 4000, user("Hi")]), ChatSettings(), 4096
        )
    assert 0 < sum(lengths) < 1000


def test_a_prompt_that_fits_is_never_refused(make, quick):
    """Each has far more characters than its prompt has tokens."""
    llm = make(chat_template=template(QWEN), n_ctx=256)
    for old in (assistant(f"<think>{WORDS}</think>b"), assistant("b", reasoning_content=WORDS)):
        assert llm.chat([user("a"), old, user("c")], max_tokens=1).result().tokens
    # Without the second question, the template would show the reasoning before it.
    result = {"role": "tool", "content": "a"}
    old = [user("a"), calling({}) | {"reasoning_content": WORDS}, result, calling({}), result]
    rounds = [*old, user("c"), *[calling({}), result] * 40]
    chat = Chat(quick._weights, template(QWEN), None)
    assert len(chat.prompt(message_checks.check(rounds), ChatSettings(), 4096).tokens) < 4096
    llm = make(chat_template=template(GEMMA), n_ctx=256)
    padded = assistant(f"<|channel>{WORDS}<channel|>b" + " " * 100_000)
    assert llm.chat([user("a"), padded, user("c")], max_tokens=1).result().tokens


def test_dropping_the_oldest_reads_only_the_end_of_a_long_history(llm, tokenized):
    messages = [user(WORDS[:2000]), assistant(WORDS[:2000])] * 2000 + [user("Hi")]
    assert 4 < len(llm.chat_tokens(messages, overflow="drop_oldest")) <= 3072
    assert sum(tokenized) < 400_000


def test_a_long_history_keeps_its_cut_as_it_grows():
    def cut(length):
        roles = ["system", *["user", "assistant"] * length, "user"]
        sizes = truncation.measure(roles, [400] * len(roles), lambda _: 100, 8000)
        return next(truncation.cuts(roles, sizes, 8000))

    assert len({cut(length) for length in range(1000, 1400)}) <= 400 // 20 + 3


@given(st.lists(st.text("<a|", min_size=1, max_size=50), min_size=1, unique=True), st.text("<a|"))
def test_the_search_for_control_tokens_finds_the_longest(controls, text):
    text += "".join(controls)
    flat = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
    assert re.findall(escaping._longest_of(sorted(controls)), text) == re.findall(flat, text)


def test_a_control_token_is_found_across_the_edge_of_a_window(quick):
    escaper = escaping.Escaper(quick._weights.vocab)
    for before in range(escaping._WINDOW - 11, escaping._WINDOW + 2):
        text = "a" * before + "<|im_end|>" * 2
        hidden = escaper.hide(text, StopFlag())
        assert "<" not in hidden
        assert escaper.reveal(hidden) == text


# Schemas

TOO_MUCH = {
    "references": (chain(1000, lambda next: holding(a=next)), "512 deep"),
    "anchors": (chain(1000, lambda next: holding(a=next), "#d{}".format), "512 deep"),
    "allOf": (chain(1000, lambda next: {"allOf": [next]}), "512 deep"),
    "a ring": (chain(1000, lambda next: {"items": next}, last={"$ref": "#"}), "512 deep"),
    "properties": (optional(10_000), "limit is 2,000"),
    "a constant": (holding(a={"const": "a" * 100_000}), "shortest value"),
    "a count": (holding(a={"items": {"const": 1}, "minItems": 10**8}), "shortest value"),
    "doubling": (chain(40, lambda next: holding(a=next, b=next)), "shortest value"),
    "a pattern": (holding(a={"pattern": "((a{999}){999}){999}"}), "written out"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_schema_that_multiplies_is_refused_before_it_is_compiled(llm, monkeypatch, name):
    schema, reason = TOO_MUCH[name]
    monkeypatch.setattr(llm._dispatcher, "submit", None)  # a compiler could end the process
    for options in ({"schema": schema}, {"tools": [tool(schema)]}):
        with pytest.raises(lb.InvalidInputError, match=reason):
            llm.chat("Hi", **options)


def test_tools_and_regexes_have_limits_of_their_own(llm, monkeypatch):
    monkeypatch.setattr(llm._dispatcher, "submit", None)
    with pytest.raises(lb.InvalidInputError, match="limit is 1,000"):
        llm.chat("Hi", tools=[tool(optional(1500))])
    with pytest.raises(lb.InvalidInputError, match="branches"):
        llm.chat("Hi", tools=[tool(chain(40, lambda next: {"anyOf": [next, next]}))])
    with pytest.raises(lb.InvalidInputError, match="written out"):
        llm.chat("Hi", regex="a" * 10**6)
    with pytest.raises(lb.InvalidInputError, match="optional parts"):
        llm.chat("Hi", regex="a?" * 30_000)


def test_deep_and_recursive_schemas_within_the_limits_work(llm):
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}}
    for schema in (tree, chain(250, lambda next: holding(a=next))):
        assert llm.generate("JSON:", schema=schema, max_tokens=2).result().text.startswith("{")


def test_a_value_that_holds_one_list_many_times_is_refused():
    bomb = functools.reduce(lambda inner, _: [inner, inner], range(60), [])
    with pytest.raises(lb.InvalidInputError, match="over 200,000 values"):
        checks.plain("template_args", bomb)
    with pytest.raises(lb.InvalidInputError, match="limit of 64 MiB"):
        checks.plain("template_args", ["a" * 2**20] * 1000)


def test_validation_that_would_not_end_is_refused():
    slow, text = "^(a|aa)+$", "a" * 80 + "!"
    cases = [
        (
            {"a": text},
            holding(a={"$schema": "http://json-schema.org/draft-07/schema#", "pattern": slow}),
        ),
        ({text: 1}, {"unevaluatedProperties": False, "allOf": [{"patternProperties": {slow: {}}}]}),
        (
            {"a": {}},
            chain(
                40,
                lambda next: {"allOf": [next, next], "unevaluatedProperties": False},
                last={"type": "object"},
            ),
        ),
    ]
    code = """
        import json
        from llamabind.engine.replies.answer_check import _validate
        for value, schema in json.loads(sys.argv[1]):
            try:
                _validate(value, schema, "It", "")
            except lb.AnswerError as error:
                print("takes over the limit" in str(error))
    """
    assert run_python(code, json.dumps(cases)).split() == ["True"] * 3


def test_patterns_of_properties_keep_their_meaning():
    schema = {
        "patternProperties": {"^x": {"type": "integer"}, "^y": {"$ref": "#/patternProperties/^x"}},
        "additionalProperties": False,
    }
    assert validation.first_error({"x.": 1, "y": 2}, schema) is None
    assert validation.first_error({"y": "a"}, schema)[1] == ["patternProperties", "^y", "type"]
    assert validation.first_error({"x.": 1, "ax": 1}, schema)[1] == ["additionalProperties"]
