import json
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest

import llamabind as lb
from llamabind.backend.template import Template
from llamabind.chat.reply import reply_parsers
from llamabind.chat.reply.phases import Phase, Place
from llamabind.chat.tools import definitions as tool_specs
from llamabind.engine.replies.reply import Reply
from tests.support import script, template

QWEN = "Qwen-Qwen2.5-7B-Instruct"


def weather(city: Annotated[str, "The city's name"]):
    """Get the weather in a city."""
    return f"It is 21 degrees in {city}."


def clock():
    """Get the time."""


def light(state: Literal["on", "off"]):
    """Switch the light."""


TOOLS = [weather, clock]
ONE, TWO = '{"city": "Zürich"}', '{"city": "東京"}'
CALLS = [("weather", {"city": "Zürich"}), ("weather", {"city": "東京"})]
JSON_CALL = '<tool_call>\n{{"name": "weather", "arguments": {}}}\n</tool_call>'.format
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>".format
GLM_CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>{}</arg_value></tool_call>".format
DEEPSEEK_CALL = (
    '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">{}'
    "</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
).format
GEMMA_CALL = '<|tool_call>call:weather{{city:<|"|>{}<|"|>}}<tool_call|>'.format

# A reply in each family's format, its reasoning, and how many of CALLS it makes.
FAMILIES = {
    QWEN: (f"{JSON_CALL(ONE)}\n{JSON_CALL(TWO)}", "", 2),
    "Qwen-Qwen3-0.6B": (
        f"<think>\nHmm é.\n</think>\n\n{JSON_CALL(ONE)}\n{JSON_CALL(TWO)}",
        "Hmm é.",
        2,
    ),
    "Qwen3.5-4B": (f"Hmm é.\n</think>\n\n{XML_CALL('Zürich')}\n{XML_CALL('東京')}", "Hmm é.", 2),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (f"{JSON_CALL(ONE)}\n{JSON_CALL(TWO)}", "", 2),
    "meta-llama-Llama-3.1-8B-Instruct": (f'{{"name": "weather", "parameters": {ONE}}}', "", 1),
    "google-gemma-4-31B-it": (
        f"<|channel>thought\nHmm é.<channel|>{GEMMA_CALL('Zürich')}{GEMMA_CALL('東京')}",
        "Hmm é.",
        2,
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": (
        f"[THINK]Hmm é.[/THINK][TOOL_CALLS]weather[ARGS]{ONE}[TOOL_CALLS]weather[ARGS]{TWO}",
        "Hmm é.",
        2,
    ),
    "deepseek-ai-DeepSeek-V3.2": (
        "Hmm é.</think>\n\n<｜DSML｜function_calls>\n"
        f"{DEEPSEEK_CALL('Zürich')}{DEEPSEEK_CALL('東京')}</｜DSML｜function_calls>",
        "Hmm é.",
        2,
    ),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>Hmm é.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ONE}",
        "Hmm é.",
        1,
    ),
    "GLM-4.7-Flash": (f"Hmm é.</think>{GLM_CALL('Zürich')}{GLM_CALL('東京')}", "Hmm é.", 2),
}


def summary(result):
    return (
        result.text.strip(),
        result.reasoning.strip(),
        [(c.name, c.arguments) for c in result.tool_calls],
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_every_split_point_gives_the_same_reply(quick, name, monkeypatch):
    monkeypatch.setattr(reply_parsers, "_PARSE_INTERVAL_FACTOR", 0)
    text, reasoning, n_calls = FAMILIES[name]
    messages, data = [{"role": "user", "content": "Hi"}], text.encode()
    form = Template(quick._weights, template(name)).render(messages, tools=tool_specs.check(TOOLS))[
        1
    ]

    def read(pieces, eager):
        vocab = SimpleNamespace(piece=lambda token, special: pieces[token - 1000])
        reader, reply = reply_parsers.MarkupParser(vocab, form), Reply()
        for i in range(len(pieces)):
            reply.add(lb.Chunk(*reader.feed(1000 + i, Place(Phase.ANSWER), eager)))
        reply.add(lb.Chunk(*reader.finish(True)))
        return reply.result()

    whole = read([data], False)
    assert summary(whole) == ("", reasoning, CALLS[:n_calls])
    for pieces in [[bytes([b]) for b in data], *([data[:i], data[i:]] for i in range(len(data)))]:
        streamed = read(pieces, True)
        assert (streamed.text, streamed.reasoning, summary(streamed)) == (
            whole.text,
            whole.reasoning,
            summary(whole),
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_through_the_engine_and_back_into_history(make, quick, shallow, name):
    text, reasoning, n_calls = FAMILIES[name]
    llm, messages = make(shallow, chat_template=template(name)), [{"role": "user", "content": "Hi"}]
    generation = llm.chat(messages, tools=TOOLS, sampler=script(quick, text))
    deltas, result = (
        [delta for chunk in generation for delta in chunk.tool_calls],
        generation.result(),
    )
    assert (summary(result), result.finish_reason) == (
        ("", reasoning, CALLS[:n_calls]),
        "tool_calls",
    )
    messages.append(result.message)
    for i, call in enumerate(result.tool_calls):
        assert (
            json.loads("".join(d.arguments for d in deltas if (d.index, d.id) == (i, call.id)))
            == call.arguments
        )
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "21 degrees"})
    assert "21 degrees" in quick.detokenize(llm.chat_tokens(messages, tools=TOOLS))


@pytest.mark.parametrize("name", [*FAMILIES, "LFM2.5-Instruct", "upstage-Solar-Open-100B"])
def test_a_forced_call_starts_at_once_and_is_the_tool_named(make, name):
    llm = make(chat_template=template(name))
    options = {
        "tools": [light, clock],
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 120,
    }
    result = llm.chat("Switch the light on.", tool_choice="clock", **options).result()
    assert (summary(result), result.finish_reason) == (("", "", [("clock", {})]), "tool_calls")


def test_a_real_tool_loop(make):
    llm = make(chat_template=template(QWEN))
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    result = llm.chat(
        messages,
        tools=[weather],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=80,
    ).result()
    [call] = result.tool_calls
    assert call.arguments == {"city": "Paris"}
    messages += [
        result.message,
        {"role": "tool", "tool_call_id": call.id, "content": weather(**call.arguments)},
    ]
    assert (
        "21"
        in llm.chat(messages, tools=[weather], tool_choice="none", temperature=0, max_tokens=60)
        .result()
        .text
    )


def test_output_that_breaks_the_format_fails_that_request_alone(make, quick):
    llm = make(chat_template=template("openai-gpt-oss-120b"))
    broken = llm.chat("Hi", sampler=script(quick, "<|channel|>nonsense!"))
    sound = llm.chat("Hi", sampler=script(quick, "<|channel|>final<|message|>Hello"))
    with pytest.raises(lb.AnswerError, match="format"):
        broken.result()
    assert sound.result().text == "Hello"


def test_a_call_that_is_cut_short_is_not_a_call(make, quick):
    llm, text = make(chat_template=template(QWEN)), f"{JSON_CALL(ONE)}\n{JSON_CALL(TWO)}"
    limit = len(quick.tokenize(text[: text.index("東")]))
    result = llm.chat("Hi", tools=TOOLS, sampler=script(quick, text), max_tokens=limit).result()
    assert (summary(result), result.finish_reason) == (("", "", CALLS[:1]), "length")


def test_parsing_work_stays_a_share_of_the_time(make, quick, monkeypatch):
    clock_, parses = [0.0], []

    def parse(self, partial):
        parses.append(len(self._text))
        clock_[0] += len(self._text) * 1e-6
        return reply_parsers.Parsed("", "", [])

    monkeypatch.setattr(
        reply_parsers,
        "time",
        SimpleNamespace(perf_counter=lambda: clock_[0], thread_time=lambda: clock_[0]),
    )
    monkeypatch.setattr(reply_parsers.MarkupParser, "_parse", parse)
    reader = reply_parsers.MarkupParser(
        quick._weights.vocab, SimpleNamespace(preserved=[], stops=[])
    )
    for _ in range(20_000):
        clock_[0] += 0.001
        reader.feed(500, Place(Phase.ANSWER), True)
    assert sum(parses) * 1e-6 < 0.05 * 20


def test_what_cannot_be_honoured_is_refused(llm):
    for options in (
        {"regex": "a"},
        {"tool_choice": "absent"},
        {"tools": [lambda x: x]},
        {"tools": [weather] * 2},
    ):
        with pytest.raises(lb.InvalidInputError):
            llm.chat("Hi", **{"tools": TOOLS} | options)
    with pytest.raises(lb.InvalidInputError, match="tool_choice"):
        llm.chat("Hi", tool_choice="required")


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("pattern", {"type": "string", "pattern": "abc"}, "xabc", "ab"),
        ("pattern", {"type": "string", "pattern": "^(?=a)[ab]+$"}, "ab", "ba"),
        ("maximum", {"type": "number", "maximum": 1}, 0.5, 1.5),
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
    ],
)
def test_a_keyword_that_the_tool_grammar_drops_is_checked(
    make, quick, capfd, keyword, schema, good, bad
):
    llm = make(chat_template=template(QWEN))

    def call(value, **extra):
        function = {"name": "weather", "parameters": {"properties": {"a": schema}}, **extra}
        steps = script(quick, JSON_CALL(json.dumps({"a": value})))
        return (
            llm.chat("Hi", tools=[{"function": function}], sampler=steps)
            .result()
            .tool_calls[0]
            .arguments["a"]
        )

    assert call(good) == good
    with pytest.raises(lb.AnswerError, match=f"'{keyword}' at #/properties/a"):
        call(bad)
    assert call(bad, strict=False) == bad
    assert capfd.readouterr().err == ""
