"""Calls arrive as the model wrote them, on any template and beside a schema."""

import json
import random

import pytest

import llamabind as lb
from tests.chat.test_tools import GLM_CALL, JSON_CALL, ONE, QWEN, weather
from tests.support import script, spell, template

HI = {"role": "user", "content": "Hi"}
ANSWER = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
KINDS = {
    "integer": lambda rng: rng.choice([1187654321098765432, -(2**63), rng.getrandbits(64), 0]),
    "number": lambda rng: rng.choice([48.8583701, -1.2345678901234567e-300, rng.random()]),
    "string": lambda rng: rng.choice(["Zürich 東京", "<filename>", 'a "b" \\c', "<|im_start|>x"]),
    "boolean": lambda rng: rng.random() < 0.5,
    "null": lambda rng: None,
}


def written(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_json(arguments):
    return JSON_CALL(json.dumps(arguments, ensure_ascii=False))


def as_xml(arguments):
    tags = "".join(f"<parameter={k}>\n{written(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"Hm.\n</think>\n\n<tool_call>\n<function=weather>\n{tags}</function>\n</tool_call>"


def as_glm(arguments):
    tags = (
        f"<arg_key>{k}</arg_key><arg_value>{written(v)}</arg_value>" for k, v in arguments.items()
    )
    return f"Hm.</think><tool_call>weather{''.join(tags)}</tool_call>"


def as_mistral(arguments):
    return f"[TOOL_CALLS]weather[ARGS]{json.dumps(arguments, ensure_ascii=False)}"


def as_llama(arguments):
    return json.dumps({"name": "weather", "parameters": arguments}, ensure_ascii=False)


def as_gemma(arguments):
    def value(item):
        if isinstance(item, dict):
            return "{" + ",".join(f"{k}:{value(v)}" for k, v in item.items()) + "}"
        return f'<|"|>{item}<|"|>' if isinstance(item, str) else json.dumps(item)

    return f"<|tool_call>call:weather{value(arguments)}<tool_call|>"


WRITERS = {
    None: as_json,  # the model's own template, which has no tools
    QWEN: as_json,
    "Qwen3.5-4B": as_xml,
    "GLM-4.7-Flash": as_glm,
    "mistralai-Ministral-3-14B-Reasoning-2512": as_mistral,
    "meta-llama-Llama-3.1-8B-Instruct": as_llama,
    "google-gemma-4-31B-it": as_gemma,
}


def tool_of(properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"function": {"name": "weather", "description": "Get it.", "parameters": parameters}}


def history(result):
    answers = [{"role": "tool", "tool_call_id": c.id, "content": "21 C"} for c in result.tool_calls]
    return [HI, result.message, *answers]


@pytest.mark.parametrize("name", WRITERS)
def test_random_arguments_survive_a_round_trip(make, quick, shallow, name):
    llm, rng = make(shallow, chat_template=name and template(name)), random.Random(str(name))
    for _ in range(3):
        kinds = dict(zip("abc", rng.sample(list(KINDS), 3), strict=True))
        tools = [tool_of({k: {"type": v} for k, v in kinds.items()}, rng.sample("abc", 2))]
        arguments = {key: KINDS[kinds[key]](rng) for key in rng.sample("abc", 3)}
        steps = script(quick, WRITERS[name](arguments))
        result = llm.chat([HI], tools=tools, sampler=steps, max_tokens=250).result()
        assert [call.arguments for call in result.tool_calls] == [arguments]
        prompt = quick.detokenize(llm.chat_tokens(history(result), tools=tools))
        for value in arguments.values():
            if not isinstance(value, bool | None):  # templates spell these in their own ways
                assert written(value) in prompt or json.dumps(value, ensure_ascii=False) in prompt


def test_gemma_s_members_are_free_in_their_order_alone(make, shallow):
    llm = make(shallow, chat_template=template("google-gemma-4-31B-it"))
    number = {"type": "integer"}
    members = {"x": number, "y": number, "z": {"type": "object", "properties": {"k": number}}}
    inner = {"type": "object", "properties": members, "required": ["x"]}
    tools = [tool_of({"a": number, "b": inner, "c d": {"type": "string"}}, "b")]

    def call(arguments):
        steps = script(shallow, as_gemma(arguments))
        return (
            llm.chat("Hi", tools=tools, sampler=steps, max_tokens=99)
            .result()
            .tool_calls[0]
            .arguments
        )

    arguments = {"c d": "e", "b": {"y": 1, "x": 2}, "a": 3}
    assert json.dumps(call(arguments)) == json.dumps(arguments)
    assert call({"b": {"x": 1, "z": {}}}) == {"b": {"x": 1, "z": {}}}
    for forbidden in ({"a": 1}, {"b": {"y": 1}}, {"b": {"x": 1}, "z": 1}):
        with pytest.raises(lb.InvalidInputError, match="ruled out every token"):
            call(forbidden)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "array"]}, '["a", "b"]', ["a", "b"]),
        ({"type": ["string", "array"]}, "[a] 1", "[a] 1"),
        ({"type": ["string", "array"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({"enum": ["auto", False]}, "false", False),
        ({"anyOf": [{"type": "string"}, {"type": "object"}]}, '{"city": "a"}', {"city": "a"}),
        ({"type": "string", "enum": ["<filename>"]}, "<filename>", "<filename>"),
    ],
)
def test_a_bare_string_is_read_by_its_schema(make, shallow, schema, text, value):
    llm = make(shallow, chat_template=template("GLM-4.7-Flash"))
    steps = script(shallow, f"Hm.</think>{GLM_CALL(text)}")
    generation = llm.chat("Hi", tools=[tool_of({"city": schema})], sampler=steps)
    list(generation)  # what was streamed cannot be taken back
    assert generation.result().tool_calls[0].arguments == {"city": value}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("google-gemma-4-31B-it", 48.8583701, "{north:48.8583701}"),
        ("google-gemma-4-31B-it", [None], "{north:[null]}"),
        ("openbmb-MiniCPM5-1B", [1, 2], ">[1, 2]<"),
        ("openbmb-MiniCPM5-1B", {"a": "<|im_start|>"}, '>{"a": "<|im_start|>"}<'),
    ],
)
def test_a_past_argument_is_rendered_whole(make, quick, name, value, shown):
    """Control tokens are left out of the text that is searched, so that one's text must stay text."""
    llm = make(chat_template=template(name))
    call = {"id": "a", "function": {"name": "weather", "arguments": {"north": value}}}
    chat = [HI, {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "a", "content": "21 C"})
    with pytest.raises(lb.InvalidInputError):  # which must teach the engine nothing of its template
        llm.chat_tokens(chat, template_args={"never_read": 1})
    assert shown in quick.detokenize(llm.chat_tokens(chat))


def test_a_schema_that_the_template_cannot_describe_is_described_in_text(make, quick):
    llm = make(chat_template=template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use"))
    tools, steps = [tool_of({"city": {"type": "null"}})], script(quick, JSON_CALL('{"city": null}'))
    assert llm.chat("Hi", tools=tools, sampler=steps).result().tool_calls[0].arguments == {
        "city": None
    }


@pytest.mark.parametrize("name", [None, "ibm-granite-granite-3.3-2B-Instruct"])
def test_a_template_without_tools_streams_a_call_and_shows_its_result(make, quick, name):
    llm = make(chat_template=name and template(name))
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    generation = llm.chat("The weather in Paris?", tools=[weather], max_tokens=80, **options)
    streamed = "".join(delta.arguments for chunk in generation for delta in chunk.tool_calls)
    result = generation.result()
    assert [call.arguments for call in result.tool_calls] == [json.loads(streamed)]
    prompt = quick.detokenize(llm.chat_tokens(history(result), tools=[weather]))
    assert "Get the weather in a city." in prompt
    assert "21 C" in prompt


@pytest.mark.parametrize("name", [None, QWEN])
def test_with_a_schema_the_model_calls_or_answers_in_it(make, quick, name):
    llm = make(chat_template=name and template(name))

    def ask(**options):
        return llm.chat("Hi", tools=[weather], schema=ANSWER, max_tokens=80, **options).result()

    called = ask(sampler=script(quick, JSON_CALL(ONE)))
    assert (called.tool_calls[0].arguments, called.parsed) == ({"city": "Zürich"}, None)
    answered = ask(sampler=spell(quick, '{"warm": true}'))
    assert (list(answered.tool_calls), answered.parsed) == ([], {"warm": True})


def test_stop_works_beside_a_constraint(llm):
    assert llm.generate("A", regex="ab(-cd)?", stop="x").result().text in ("ab", "ab-cd")
    with pytest.raises(lb.AnswerError, match="stop string") as caught:
        llm.generate("A", regex="ab-cd", stop="-").result()
    assert caught.value.partial.text == "ab"
