"""A tag in the answer begins a call only when a call follows."""

import pytest

from llamabind.backend.template import Template
from llamabind.chat.reply.call_watch import tags_of
from llamabind.chat.tools import definitions
from tests.chat.test_calls_in_reasoning import GEMMA, GLM, MINISTRAL, QWEN, reply  # noqa: F401
from tests.chat.test_message_rewrites import TEMPLATES
from tests.chat.test_tools import GEMMA_CALL, GLM_CALL, JSON_CALL, XML_CALL, weather
from tests.support import force, script, template

OSLO = '{"city": "Oslo"}'
HERMES, CODER = "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"
# How an answer starts in each format, its tag, and a call.
FORMATS = {
    CODER: ("", "<tool_call>", XML_CALL("Oslo")),
    QWEN: ("</think>\n\n", "<tool_call>", XML_CALL("Oslo")),
    GLM: ("</think>\n", "<tool_call>", GLM_CALL("Oslo")),
    HERMES: ("", "<tool_call>", JSON_CALL(OSLO)),
    GEMMA: ("", "<|tool_call>", GEMMA_CALL("Oslo")),
    MINISTRAL: ("", "[TOOL_CALLS]", f"[TOOL_CALLS]weather[ARGS]{OSLO}"),
    "microsoft-Phi-3.5-mini-instruct": ("", "<tool_call>", JSON_CALL(OSLO)),  # our plain format
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_mention_is_text(reply, name):  # noqa: F811
    start, tag, call = FORMATS[name]
    text = f"Calls go in {tag} tags. With `{tag}` we begin, and {tag} we end:\n{tag}\nlike {tag}"
    assert reply(name, start + text) == ("", text, [])
    text = f"{tag} begins a call."
    assert reply(name, f"{start}{text}\n{call}") == ("", text, ["Oslo"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "Ann", "age": 3}'),
        ("fireworks-ai-llama-3-firefunction-v2", "import functools\n\nfunctools.cache(f)"),
    ],
)
def test_ordinary_code_is_text(reply, name, text):  # noqa: F811
    assert reply(name, text) == ("", text, [])


@pytest.mark.parametrize("begun", ["<tool_call>\n", "See <tool_call> tags.\n<tool_call>\n<"])
def test_a_call_that_has_begun_keeps_to_its_grammar(make, shallow, begun):
    [wrong], tokens, allowed = shallow.tokenize("!"), shallow.tokenize(begun), []

    def step(history, logits):
        allowed.append(logits[wrong] > -1e30)
        if len(allowed) <= len(tokens):
            force(logits, [tokens[len(allowed) - 1]])

    llm = make(shallow, chat_template=template(CODER))
    steps = [step, script(shallow, "")[-1]]
    llm.chat("Hi", tools=[weather], sampler=steps, max_tokens=len(tokens) + 1).result()
    assert (allowed[0], allowed[-1]) == (True, False)


def test_a_mention_leaves_the_sampler_its_history(make, shallow):
    lengths, llm = [], make(shallow, chat_template=template(CODER))
    steps = [lambda tokens, _: lengths.append(len(tokens)), *script(shallow, "A <tool_call> b c")]
    llm.chat("Hi", tools=[weather], sampler=steps).result()
    assert lengths == list(range(lengths[0], lengths[0] + len(lengths)))


@pytest.mark.slow
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_mention_is_text_in_every_format(make, shallow, path):
    source, tools = path.read_text("utf-8"), definitions.check([weather])
    _, form = Template(shallow._weights, source).render(
        [{"role": "user", "content": "Hi"}], tools=tools
    )
    if not tags_of(form) or any(name in path.stem for name in ("gpt-oss", "Inkling", "GigaChat3-")):
        pytest.skip("the format has no calls, or begins a new message for one")
    if "command-r-plus" in path.stem:
        pytest.skip("with tools, upstream's parser takes no plain text at all")
    text = f"Use {tags_of(form)[0]} for it."
    llm = make(shallow, chat_template=source)
    around = "<|START_RESPONSE|>{}<|END_RESPONSE|>" if "<|START_RESPONSE|>" in source else "{}"
    around = "<|START_TEXT|>{}<|END_TEXT|>" if "<|START_TEXT|>" in source else around
    options = {"sampler": script(shallow, around.format(text)), "thinking": False}
    assert llm.chat("Hi", tools=tools, **options).result().text.strip() == text
