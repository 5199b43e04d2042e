import anthropic
import pytest

from tests.server.test_openai import FRANCE, PARIS, WEATHER

GREEDY = {"extra_body": {"temperature": 0}, "max_tokens": 60}


@pytest.fixture
def client(service):
    with anthropic.Anthropic(base_url=service.url, api_key="bob", max_retries=0) as client:
        yield client


def both(client, **options):
    with client.messages.stream(**options, **GREEDY) as stream:
        return stream.get_final_message(), client.messages.create(**options, **GREEDY)


def test_text_stops_and_counts(client):
    options = {
        "model": "chat",
        "messages": FRANCE,
        "system": [{"type": "text", "text": "Be brief."}],
    }
    count = client.messages.count_tokens(**options).input_tokens
    for message in both(client, **options, stop_sequences=["Paris"]):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")
        assert message.content[0].text == "The capital of France is "
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count


def test_tools(client):
    tools = [
        {
            "name": "weather",
            "description": WEATHER["description"],
            "input_schema": WEATHER["parameters"],
        }
    ]
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    for message in both(client, model="tools", messages=PARIS, tools=tools, tool_choice=choice):
        [use] = message.content
        assert (message.stop_reason, use.input) == ("tool_use", {"city": "Paris"})
        result = {
            "type": "tool_result",
            "tool_use_id": use.id,
            "content": [{"type": "text", "text": "It is 21 degrees."}],
        }
        history = [
            *PARIS,
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [result]},
        ]
        assert (
            "21"
            in client.messages.create(model="tools", messages=history, **GREEDY).content[0].text
        )


def test_thinking(client):
    for message in both(
        client, model="thinks", messages=FRANCE, thinking={"type": "enabled", "budget_tokens": 4}
    ):
        assert message.content[0].type == "thinking"


def test_errors_have_this_protocol_s_shape(client):
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(model="absent", messages=FRANCE, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match=r"(?i)url"):
        client.messages.create(
            model="chat", messages=[{"role": "user", "content": [image]}], max_tokens=1
        )
