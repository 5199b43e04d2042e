import pytest

import llamabind as lb
from tests.support import script, template

OPTIONAL, OPEN, HIDDEN = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
THOUGHTFUL = {"temperature": 0, "logit_bias": {2: -100}, "max_tokens": 80}


def test_reasoning_arrives_apart(make, quick):
    llm = make(chat_template=template(OPTIONAL))
    generation = llm.chat("Hi", sampler=script(quick, "<think>\nLet me see.\n</think>\n\nHello"))
    chunks, result = list(generation), generation.result()
    assert (result.reasoning.strip(), result.text) == ("Let me see.", "Hello")
    assert (
        "".join(chunk.reasoning for chunk in chunks)
        == result.reasoning
        == result.message["reasoning_content"]
    )


def test_the_switch_reaches_the_template(make, quick):
    llm = make(chat_template=template(OPEN))
    on, off = (quick.detokenize(llm.chat_tokens("Hi", thinking=switch)) for switch in (True, False))
    assert on.endswith("<think>\n")
    assert off.endswith("</think>\n\n")
    assert llm.chat("Hi", thinking=False, max_tokens=8).result().reasoning == ""


def test_reasoning_that_a_template_always_opens_can_be_switched_off(make):
    result = (
        make(chat_template=template("Qwen-QwQ-32B"))
        .chat("Hi", thinking=False, **THOUGHTFUL | {"max_tokens": 12})
        .result()
    )
    assert (result.reasoning.strip(), bool(result.text)) == ("", True)


@pytest.mark.parametrize("name", [OPTIONAL, OPEN])
def test_a_budget_ends_the_reasoning(make, quick, name):
    result = (
        make(chat_template=template(name))
        .chat("Why is the sky blue?", thinking=6, **THOUGHTFUL | {"max_tokens": 20})
        .result()
    )
    assert 3 <= len(quick.tokenize(result.reasoning)) <= 7
    assert result.text
    assert "think>" not in result.reasoning


@pytest.mark.parametrize("name", [OPTIONAL, OPEN])
@pytest.mark.parametrize(
    "constraint",
    [
        {"schema": SCHEMA},
        {"regex": "yes|no"},
        {"choices": ["yes", "no"]},
        {"grammar": 'root ::= "yes" | "no"'},
    ],
    ids=lambda c: next(iter(c)),
)
def test_a_constraint_binds_the_answer_only(make, name, constraint):
    llm = make(chat_template=template(name))
    result = llm.chat("Why is the sky blue?", thinking=8, temperature=0, **constraint).result()
    assert len(result.reasoning.split()) > 2
    assert "think>" not in result.reasoning
    assert result.text in ("yes", "no", '{"ok": true}', '{"ok": false}')


def test_a_model_that_does_not_reason_answers_at_once(make):
    result = make(chat_template=template(OPTIONAL)).chat("Hi", regex="yes|no").result()
    assert (result.reasoning, result.text in ("yes", "no")) == ("", True)


def test_a_format_that_hides_the_answer(make, quick):
    llm = make(chat_template=template(HIDDEN))
    reply = '<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>{"ok": true}'
    result = llm.chat("Hi", schema=SCHEMA, sampler=script(quick, reply)).result()
    assert (result.reasoning, result.parsed) == ("Hmm.", {"ok": True})
    with pytest.raises(lb.InvalidInputError, match="ruled out"):
        llm.chat("Hi", schema=SCHEMA, sampler=script(quick, reply.replace("true", "1"))).result()
    for constraint in ({"regex": "a"}, {"choices": ["a"]}, {"grammar": 'root ::= "a"'}):
        with pytest.raises(lb.InvalidInputError, match="hides where the answer starts"):
            llm.chat("Hi", **constraint).result()
    with pytest.raises(lb.AnswerError, match="'multipleOf' at #"):
        steps = script(quick, "<|channel|>final<|message|>4")
        llm.chat("Hi", schema={"type": "integer", "multipleOf": 3}, sampler=steps).result()


def test_a_model_with_no_reasoning_refuses_to_be_asked(llm):
    assert llm.chat("Hi", thinking=False, max_tokens=1).result().text
    for wish in (True, 10):
        with pytest.raises(lb.InvalidInputError, match="cannot honour thinking"):
            llm.chat("Hi", thinking=wish).result()
