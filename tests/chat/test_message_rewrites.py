"""A chat with tools shows all of its text, on each template that upstream ships."""

import random

import pytest

from llamabind.backend.chain import Chain, FormatGrammar
from llamabind.chat.prompt import messages as message_checks
from llamabind.chat.prompt.rendering import Chat
from llamabind.chat.settings import ChatSettings
from llamabind.chat.tools import definitions as tool_specs
from tests.chat.test_tools import weather
from tests.support import UPSTREAM

# Those for speech synthesis are no chats.
TEMPLATES = sorted(
    p for p in (UPSTREAM / "models/templates").glob("*.jinja") if "-tts" not in p.name
)
CALL = {"id": "toolu_01", "function": {"name": "weather", "arguments": {"city": "Tromso"}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "system", "content": "Use Celsius."},
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "toolu_01", "content": "Minus nine"},
]
TEXTS = ["Be brief.", "Use Celsius.", "Is it cold?", "Tromso", "Minus nine", "Get the weather"]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_text_is_dropped(quick, path):
    chat = Chat(quick._weights, path.read_text(encoding="utf-8"), None)
    options = ChatSettings(tools=tool_specs.check([weather]))
    prompt = quick.detokenize(chat.prompt(message_checks.check(CHAT), options, 8192).tokens)
    assert [text for text in TEXTS if text not in prompt] == []


def irregular_history(rng):
    """Turns in any order, as providers and proxies leave them. Also returns the texts that must show."""
    texts, messages, open_ids = [], [], []

    def text():
        texts.append(f"text{len(texts)}q")
        return texts[-1]

    def call():
        open_ids.append(rng.choice(["", "call_9", f"toolu_{len(texts)}", f"id{len(texts):07}"]))
        arguments = rng.choice(['{"city": "%s"}', '{"city": "%s', '["%s"]']) % text()
        return {"id": open_ids[-1], "function": {"name": "weather", "arguments": arguments}}

    for _ in range(rng.randint(2, 7)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool"])
        role = "tool" if open_ids and rng.random() < 0.7 else role
        message = {
            "role": role,
            "content": text() if rng.random() < 0.8 else rng.choice(["", None]),
        }
        if role == "tool":
            message["tool_call_id"] = open_ids.pop(0) if open_ids else "lost"
        elif role == "assistant":
            message[rng.choice(["reasoning", "reasoning_content"])] = rng.choice(["Hm.", "", None])
            message["tool_calls"] = [call() for _ in range(rng.choice([0, 0, 1, 2]))]
        messages.append(message)
    if messages[-1]["role"] == "assistant":  # that one would be continued
        messages.append({"role": "user", "content": text()})
    return messages, texts


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_text_of_an_irregular_history_is_dropped(quick, path):
    chat, rng = (
        Chat(quick._weights, path.read_text(encoding="utf-8"), None),
        random.Random(path.stem),
    )
    for _ in range(6):
        messages, texts = irregular_history(rng)
        options = ChatSettings(tools=tool_specs.check(rng.choice([[weather], []])))
        prompt = quick.detokenize(chat.prompt(message_checks.check(messages), options, 8192).tokens)
        assert [text for text in texts if text not in prompt] == [], messages


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_required_call_cannot_be_left_out(shallow, path):
    chat = Chat(shallow._weights, path.read_text(encoding="utf-8"), None)
    options = ChatSettings(tools=tool_specs.check([weather]), forced_tools=["weather"])
    prompt = chat.prompt(message_checks.check("Hi"), options, 8192)
    form = prompt.plain_calls or prompt.format
    chain = Chain(shallow._weights, [FormatGrammar(form.calls_grammar or form.grammar)])
    assert not chain.allowed() >> 2 & 1  # the end of the answer
