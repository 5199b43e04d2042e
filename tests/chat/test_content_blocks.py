"""Each provider's way to write a message means the same as OpenAI's, or is refused by name."""

import base64

import pytest
from anthropic.types import TextBlock, ToolUseBlock

import llamabind as lb
from llamabind.chat.prompt.messages import check

ASK = {"role": "user", "content": "Is it cold?"}
DATA = base64.b64encode(b"pixels").decode()
URL = f"data:image/png;base64,{DATA}"
PDF = {"type": "document", "source": {"type": "base64", "data": DATA}}


def text(value):
    return {"type": "text", "text": value}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **more}


def exchange(content):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}
    return [
        ASK,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": content},
    ]


def test_anthropic_s_blocks_and_its_sdk_s_objects():
    use = ToolUseBlock(type="tool_use", id="a", name="f", input={"x": 1})
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    answer = {"role": "assistant", "content": [thought, TextBlock(**text("Wait.")), use]}
    failed = user(result([text("No city")], is_error=True))
    assert check([ASK, answer, failed]) == check(exchange("Error:\nNo city"))


@pytest.mark.parametrize(
    ("call", "response"),
    [("functionCall", "functionResponse"), ("function_call", "function_response")],
)
def test_gemini_s_parts(call, response):
    parts = [{"text": "Hm.", "thought": True}, {"text": "Wait.", call: None}]
    parts.append({call: {"id": "a", "name": "f", "args": {"x": 1}}, "thoughtSignature": "s"})
    given = [
        {"role": "user", "parts": [{"text": "Is it cold?"}]},
        {"role": "model", "parts": parts},
        {"role": "user", "parts": [{response: {"id": "a", "name": "f", "response": {"c": 3}}}]},
    ]
    expected = exchange('{"c": 3}')
    expected[-1]["name"] = "f"
    assert check(given) == check(expected)


def test_langchain_s_messages():
    call = {"type": "tool_call", "id": "a", "name": "f", "args": {"x": 1}}
    answer = {"type": "ai", "content": ["Wait.", call], "tool_calls": [call]}
    given = [
        {"type": "human", "content": "Is it cold?", "response_metadata": {}},
        answer | {"additional_kwargs": {"reasoning_content": "Hm."}},
        {"type": "tool", "content": "No city", "tool_call_id": "a", "status": "error"},
    ]
    assert check(given) == check(exchange("Error:\nNo city"))


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ([{"type": "flight", "gate": "A10"}], '[{"type": "flight", "gate": "A10"}]'),
        ([{"type": "file", "name": "a.txt"}], '[{"type": "file", "name": "a.txt"}]'),
        ([text("Hi") | {"by": "Ann"}], '[{"type": "text", "text": "Hi", "by": "Ann"}]'),
        ([text("One:"), {"type": "flight"}, 2], 'One:\n{"type": "flight"}\n2'),
        ([text("Hi") | {"cache_control": {"type": "ephemeral"}}], "Hi"),
        ({"gate": None}, '{"gate": null}'),
        (0, "0"),
        (False, "false"),
    ],
)
def test_a_result_that_is_data_is_shown_as_json(content, shown):
    assert check(exchange(content))[-1]["content"] == shown
    assert check([ASK, user(result(content))])[-1]["content"] == shown


def test_documents_search_results_and_hosted_tools_are_text():
    blocks = [
        {"type": "document", "title": "a", "context": "b", "source": {"type": "text", "data": "c"}},
        {"type": "document", "source": {"type": "content", "content": [text("d")]}},
        {"type": "search_result", "title": "e", "source": "f", "content": [text("g")]},
    ]
    for message in (user(*blocks), user(result(blocks)), {"role": "system", "content": blocks}):
        assert check([message])[0]["content"] == "\n".join("abcdefg")
    hosted = {"type": "web_search_tool_result", "content": [{"url": "u", "encrypted_content": "x"}]}
    shown = '{"type": "web_search_tool_result", "content": [{"url": "u"}]}'
    assert check([{"role": "assistant", "content": [hosted]}])[0]["content"] == shown


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "data": DATA}},
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "image", "data": DATA, "mimeType": "image/png"},
        {"inlineData": {"mimeType": "image/png", "data": DATA}},
    ],
)
def test_each_provider_s_image(part):
    expected = check([user("See", {"type": "image_url", "image_url": {"url": URL}})])
    assert check([user("See", part)]) == expected
    assert expected[0]["media"] == [(3, False, b"pixels", True)]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (user(PDF), "PDF"),
        (user(result([PDF])), "PDF"),
        (user({"type": "image", "source": {"type": "url", "url": "a.png"}}), "never fetches"),
        (user({"type": "input_image", "file_id": "f"}), "never fetches"),
        (user({"type": "input_file", "file_data": DATA}), "input_file"),
        (user(result([{"type": "input_file", "file_id": "f"}])), "input_file"),
        (user({"type": "hologram"}), "hologram"),
        (user({"inlineData": {"mimeType": "video/mp4", "data": DATA}}), "file"),
        (user(result([result("x")])), "within a tool_result"),
        ({"role": "assistant", "content": [{"type": "video", "video": DATA}]}, "video"),
        ({"role": "assistant", "body": "Hello"}, "body"),
        (ASK | {"images": [DATA]}, "images"),
        (ASK | {"documents": [{"text": "Cold."}]}, "documents"),
    ],
)
def test_what_the_model_would_not_see_is_refused(message, named):
    with pytest.raises(lb.InvalidInputError, match=named):
        check([message, ASK])


def test_parts_that_repeat_the_content_are_shown_once():
    assert check([ASK | {"parts": [text(ASK["content"])]}]) == check([ASK])
    assert check([ASK | {"parts": [text("Now?")]}])[0]["content"] == "Is it cold?\nNow?"
