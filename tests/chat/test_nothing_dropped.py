"""Each piece of a request holds a unique marker, which must be in the prompt.

The default suite takes a seeded sample of upstream's templates, and the others are marked slow.
"""

import random
import re
from typing import Literal

import pydantic
import pytest

import llamabind as lb
from llamabind.chat.prompt import messages as message_checks
from llamabind.chat.prompt.rendering import Chat
from llamabind.chat.settings import ChatSettings
from llamabind.chat.tools import definitions
from tests.chat.test_message_rewrites import TEMPLATES, irregular_history
from tests.support import template

GEMMA = "google-gemma-4-31B-it"
QUICK = {GEMMA, "openai-gpt-oss-120b", *random.Random(0).sample([p.stem for p in TEMPLATES], 4)}
CASES = [
    pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
    for path in TEMPLATES
]
# The kinds of marker that a template leaves out by its own fault, by its name. None does at present.
# Templates leave out the reasoning of past turns on purpose, so that has no marker.
EXCEPTIONS = {}


class Markers(dict):
    """Makes markers, and remembers the kind of content that each stands for."""

    def __call__(self, kind):
        self[marker := f"q{len(self)}z"] = kind
        return marker


def text(value):
    return {"type": "text", "text": value}


def blocks(mark):
    source = {"type": "text", "data": mark("document")}
    found = {"title": mark("title"), "source": mark("source"), "content": [text(mark("result"))]}
    return [
        mark("string"),
        text(mark("text")),
        {"type": "input_text", "text": mark("input_text")},
        {"type": "document", "title": mark("title"), "context": mark("context"), "source": source},
        {"type": "search_result", **found},
    ]


def arguments(mark):
    nested = {mark("nested key"): [mark("nested value"), {mark("deep key"): mark("deep value")}]}
    return {mark("key"): mark("value"), mark("key"): nested, mark("key"): [mark("item")]}


def history(mark, rng):
    def openai(n):
        call = {"id": f"call_{n}", "function": {"name": "f", "arguments": arguments(mark)}}
        data = [{"type": mark("data"), mark("data"): mark("data")}]
        yield {"role": "assistant", "content": mark("text beside a call"), "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": f"call_{n}", "content": data}

    def anthropic(n):
        ids = [f"toolu_{n}{i}" for i in range(2)]
        uses = [{"type": "tool_use", "id": i, "name": "f", "input": arguments(mark)} for i in ids]
        hosted = {"type": "server_tool_use", "input": {"query": mark("hosted")}}
        yield {"role": "assistant", "content": [hosted, *uses]}
        results = [{"type": "tool_result", "tool_use_id": i, "content": blocks(mark)} for i in ids]
        yield {"role": "user", "content": [*results, *[text(mark("text")) for _ in range(n % 2)]]}

    def gemini(_):
        yield {"role": "model", "parts": [{"functionCall": {"name": "f", "args": arguments(mark)}}]}
        response = {"name": "f", "response": {"output": mark("data")}}
        yield {"role": "user", "parts": [{"functionResponse": response}]}

    def talk(_):
        yield {"role": "assistant", "content": [{"type": "refusal", "refusal": mark("refusal")}]}
        yield {"role": rng.choice(["system", "developer", "user"]), "content": mark("late system")}
        yield {"role": "user", "parts": [{"text": mark("parts")}]}

    messages = [{"role": role, "content": blocks(mark)} for role in ("system", "user")]
    for n, turn in enumerate(rng.sample([openai, anthropic, gemini, talk], rng.randint(1, 4))):
        messages += turn(n)
    return messages


def schema(mark, rng, known, where="", depth=0):
    """A random parameter. `known` gets its definitions."""
    kinds = ["enum", "const", "any", "number", "array", "object", "$ref", "null", "union"]
    kind = rng.choice(kinds if depth < 3 else kinds[:4])
    where += f" {kind}"

    def inner():
        return schema(mark, rng, known, where, depth + 1)

    if kind == "$ref":
        known[name := f"D{rng.getrandbits(32)}"] = inner()
        return {"$ref": f"#/$defs/{name}"}
    made = {
        "enum": lambda: {"type": "string", "enum": [mark(where), mark(where)]},
        "const": lambda: {"const": mark(where)},
        "any": dict,
        "number": lambda: {"type": "integer"},
        "array": lambda: {"type": "array", "items": inner()},
        "object": lambda: {"type": "object", "properties": {mark(where): inner()}},
        "null": lambda: {"anyOf": [inner(), {"type": "null"}]},
        "union": lambda: {"anyOf": [inner(), inner()]},
    }[kind]()
    # Of two descriptions of one value, the outer one overrides the inner.
    if "$ref" not in where and "null" not in where and rng.random() < 0.5:
        made["description"] = mark(where + " description")
    return made or True


def tool(mark, rng, name):
    known = {}
    named = {mark("parameter"): schema(mark, rng, known) for _ in range(4)}
    parameters = {"type": "object", "properties": named, "$defs": known}
    return {
        "function": {"name": name, "description": mark("description"), "parameters": parameters}
    }


def prompt_of(model, chat, messages, tools=(), **options):
    options = ChatSettings(tools=definitions.check(tools), **options)
    tokens = chat.prompt(message_checks.check(messages), options, 1 << 16).tokens
    return model.detokenize(tokens, special=True)


@pytest.mark.parametrize("path", CASES)
def test_every_marker_is_in_the_prompt(shallow, path):
    chat, rng = Chat(shallow._weights, path.read_text("utf-8"), None), random.Random(path.stem)
    missing = set()
    for has_tools in (True, True, True, False):
        mark = Markers()
        messages = history(mark, rng)
        tools = [tool(mark, rng, "f"), tool(mark, rng, mark("name"))] if has_tools else []
        shown = set(re.findall(r"q\d+z", prompt_of(shallow, chat, messages, tools)))
        missing |= {kind.strip() for marker, kind in mark.items() if marker not in shown}
    assert missing <= EXCEPTIONS.get(path.stem, set())


class Place(pydantic.BaseModel):
    harbour: str


def sail(place: Place, sea: Literal["calm", "rough"] | None = None):
    """Set sail."""


def test_references_and_optional_choices_are_in_the_template_s_own_notation(shallow):
    prompt = prompt_of(shallow, Chat(shallow._weights, template(GEMMA), None), "Hi", [sail])
    assert 'enum:[<|"|>calm<|"|>,<|"|>rough<|"|>]' in prompt
    assert "properties:{harbour:{" in prompt
    assert "JSON Schema" not in prompt


@pytest.mark.parametrize("name", [p.stem for p in TEMPLATES if "DeepSeek-V4" in p.stem])
def test_a_late_system_message_leaves_the_prompt_before_it_unchanged(shallow, name):
    chat = Chat(shallow._weights, template(name), None)
    said = {"system": "Be brief.", "user": "Hi", "assistant": "Hello"}
    start = [{"role": role, "content": content} for role, content in said.items()]
    before = prompt_of(shallow, chat, [*start, start[1]]).partition("Hello")[0]
    after = prompt_of(
        shallow, chat, [*start, {"role": "system", "content": "It is late."}, start[1]]
    )
    assert after.startswith(before) and "It is late." in after


def test_a_part_s_languages_reach_the_template(shallow):
    [path] = (path for path in TEMPLATES if "translategemma" in path.stem)
    chat = Chat(shallow._weights, path.read_text("utf-8"), None)
    part = text("Hallo") | {"source_lang_code": "de", "target_lang_code": "ja"}
    ask = {"role": "user", "content": [part]}
    assert "German (de) to Japanese (ja)" in prompt_of(shallow, chat, [ask])
    other = {"role": "user", "content": [part | {"target_lang_code": "fr"}]}
    with pytest.raises(lb.InvalidInputError, match="different languages"):
        prompt_of(shallow, chat, [ask, {"role": "assistant", "content": "Yo"}, other])
    with pytest.raises(lb.InvalidInputError, match="source_lang_code"):
        prompt_of(shallow, Chat(shallow._weights, template(GEMMA), None), [ask])


@pytest.mark.parametrize("path", CASES)
def test_a_long_chat_that_just_fits_is_not_refused(shallow, path):
    chat, rng = Chat(shallow._weights, path.read_text("utf-8"), None), random.Random(path.stem)
    messages = []
    while len(messages) < 70:  # so that an excerpt is tried first
        messages += irregular_history(rng)[0]
    messages, options = message_checks.check(messages), ChatSettings()
    tokens = chat.prompt(messages, options, 1, must_fit=False).tokens
    assert len(chat.prompt(messages, options, len(tokens)).tokens) == len(tokens)
