"""A tag in the reasoning begins a call only when a call follows."""

import pytest

from tests.chat.test_calls import ANSWER
from tests.chat.test_tools import GEMMA_CALL, GLM_CALL, JSON_CALL, ONE, XML_CALL, weather
from tests.support import script, template

QWEN, GLM = "Qwen3.5-4B", "GLM-4.7-Flash"
GEMMA, MINISTRAL = "google-gemma-4-31B-it", "mistralai-Ministral-3-14B-Reasoning-2512"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def reply(request, make, shallow):
    def reply(name, written, **options):
        llm = make(shallow, chat_template=template(name))
        options = {"tools": [weather], "sampler": script(shallow, written)} | options
        generation = llm.chat("Hi", max_tokens=150, **options)
        if request.param:
            list(generation)
        result = generation.result()
        cities = [call.arguments["city"] for call in result.tool_calls]
        return result.reasoning.strip(), result.text.strip(), cities

    return reply


@pytest.mark.parametrize(
    ("name", "start", "mention", "end"),
    [
        (QWEN, "", "I need no <tool_call> tag, nor <tool_call>\nhere.", "\n</think>\n\n"),
        (GLM, "", f"I could write {GLM_CALL('Oslo')}, but no.", "</think>"),
        (GEMMA, "<|channel>thought\n", "No <|tool_call> now.", "<channel|>"),
        (MINISTRAL, "[THINK]", "No [TOOL_CALLS] now.", "[/THINK]"),
    ],
)
@pytest.mark.parametrize("tools", [[weather], None])
def test_a_mention_stays_in_the_reasoning(reply, name, start, mention, end, tools):
    assert reply(name, f"{start}{mention}{end}Warm.", tools=tools) == (mention, "Warm.", [])


@pytest.mark.parametrize(
    ("name", "written", "cities"),
    [
        (GLM, f"Hm.{GLM_CALL('Oslo')}", ["Oslo"]),
        (GLM, f"Hm.{GLM_CALL('Oslo')}\n{GLM_CALL('Bonn')}\n", ["Oslo", "Bonn"]),
        ("Qwen-Qwen3-0.6B", f"<think>\nHm.\n{JSON_CALL(ONE)}", ["Zürich"]),
        (QWEN, f"Hm.\n{XML_CALL('Oslo')}", ["Oslo"]),
        (GEMMA, f"<|channel>thought\nHm.{GEMMA_CALL('Oslo')}", ["Oslo"]),
    ],
)
def test_a_call_ends_reasoning_that_was_left_open(reply, name, written, cities):
    assert reply(name, written) == ("Hm.", "", cities)


@pytest.mark.parametrize("options", [{}, {"schema": ANSWER}], ids=["alone", "beside a schema"])
def test_a_mention_and_then_a_call(reply, options):
    thought = "Use <tool_call> now."
    assert reply(QWEN, f"{thought}\n{XML_CALL('Oslo')}", **options) == (thought, "", ["Oslo"])


def test_a_reply_that_ends_after_a_mention_keeps_its_reasoning(reply):
    for name in (GLM, QWEN):
        assert reply(name, "No <tool_call> here.") == ("No <tool_call> here.", "", [])


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", MINISTRAL, None])
def test_a_required_call_cannot_be_empty(make, quick, name):
    llm = make(chat_template=name and template(name))
    options = {"tool_choice": "required", "logit_bias": {2: 50}, "temperature": 0, "max_tokens": 70}
    generation = llm.chat("The weather in Paris?", tools=[weather], **options)
    assert [delta.name for chunk in generation for delta in chunk.tool_calls][:1] == ["weather"]
