"""`llamabind.testing`, as an application's tests use it."""

from typing import Literal

import openai
import pydantic
import pytest

import llamabind as lb
from llamabind.server import http_client
from llamabind.testing import scripted_engine


class Dish(pydantic.BaseModel):
    name: str
    minutes: int


class Review(pydantic.BaseModel):
    mood: Literal["negative", "positive"]


def add(a: int, b: int = 0) -> int:
    """Add."""
    return a + b


def test_each_kind_of_reply():
    calls = [lb.ToolCall("first", "add", {"a": 1}), lb.ToolCall("second", "add", {"b": 3, "a": 2})]
    dish = Dish(name="Phở bò", minutes=5)
    script = [
        "Hi 👋 there",
        calls[0],
        calls,
        dish,
        '{"name":"A","minutes":1}',
        "No",
        lb.DeadlineError("late"),
        " on",
    ]
    with scripted_engine(script) as llm:
        assert llm.chat("Hello", temperature=0.5).result().text == "Hi 👋 there"
        assert llm.chat("Sum", tools=[add], tool_choice="required").result().tool_calls == (
            calls[0],
        )
        assert llm.chat("Sums", tools=[add]).result().tool_calls == tuple(calls)
        assert llm.chat("Cook", schema=Dish).result().parsed == dish
        assert llm.chat("Cook", schema=Dish).result().parsed.minutes == 1
        assert llm.chat("Well?", choices=["Yes", "No"]).result().choice_probs == {"Yes": 0, "No": 1}
        with pytest.raises(lb.DeadlineError, match="late"):
            llm.chat("Slow").result()
        assert llm.generate("Go").result().text == " on"
        with pytest.raises(lb.InvalidInputError, match="no reply for request 9"):
            llm.chat("More")
    assert llm.requests[0].messages == [{"role": "user", "content": "Hello"}]
    assert (llm.requests[0].options["temperature"], llm.requests[7].prompt) == (0.5, "Go")


def test_a_reply_can_say_something_and_then_call():
    call = lb.ToolCall("id", "add", {"a": 1})
    with scripted_engine([["Let me add.", call], {"mood": "negative"}]) as llm:
        result = llm.chat("Sum", tools=[add]).result()
        assert (result.text, result.tool_calls) == ("Let me add.", (call,))
        assert len(llm.score("abc")) == 3  # this takes no reply
        assert llm.chat("How was it?", schema=Review).result().parsed.mood == "negative"


def test_options_are_checked_and_applied():
    with scripted_engine(["one. two", "abcdef"]) as llm:
        with pytest.raises(lb.InvalidInputError):
            llm.chat("Hi", temperature=-1)
        assert llm.chat("Hi", stop=".").result().text == "one"
        assert llm.chat("Hi", max_tokens=3).result().finish_reason == "length"


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        ({"name": 5}, {"schema": Dish}),
        ({"other": "a"}, {"schema": Dish}),
        ({"mood": "neutral"}, {"schema": Review}),
        ({"mood": "negative", "more": 1}, {"schema": Review}),
        ("yes!", {"regex": "yes|no"}),
        ("yellow", {"regex": "yes|no"}),
        (["Wait.", lb.ToolCall("id", "add", {"a": 1})], {"tools": [add], "tool_choice": "add"}),
        ([5, lb.ToolCall("id", "add", {"a": 1})], {"tools": [add]}),
        ("Maybe", {"choices": ["Yes"]}),
        (lb.ToolCall("id", "add", {}), {}),
    ],
)
def test_a_reply_that_the_request_forbids_is_an_error(reply, options):
    with scripted_engine([reply]) as llm, pytest.raises(lb.InvalidInputError, match="script"):
        llm.chat("Hi", **options).result()


def test_it_works_behind_the_server():
    with scripted_engine(["Hello you"]) as llm, http_client({"m": llm}) as http:
        client = openai.OpenAI(
            api_key="unused", base_url="http://llamabind.invalid/v1", http_client=http
        )
        stream = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Hi"}], stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello you"
