"""A chat with tools shows all of its text, on each template that upstream ships."""

import pytest

from llamabind.engine.prepare.prompt import Chat
from llamabind.engine.request import messages as message_checks
from llamabind.engine.request import tools as tool_specs
from llamabind.engine.request.options import Options
from tests.engine.request.test_tools import weather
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
    options = Options(0, tools=tool_specs.check([weather]))
    prompt = quick.detokenize(chat.prompt(message_checks.check(CHAT), options, 8192).tokens)
    assert [text for text in TEXTS if text not in prompt] == []
