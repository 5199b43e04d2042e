import json
import re

import jinja2
import pytest

import llamabind as lb
from llamabind.chat.prompt import messages as message_checks
from llamabind.chat.prompt.rendering import Chat
from llamabind.engine.requests import options as engine_options
from tests import checkpoints
from tests.support import UPSTREAM, reference, template, tiny_path, vocab_path

# Speech and translation templates take no conversation.
TEMPLATES = sorted(
    path.stem
    for path in (UPSTREAM / "models" / "templates").glob("*.jinja")
    if not re.search("tts|ASR|translate", path.stem)
)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("case", reference("chats"), ids=range(3))
def test_token_ids_match_transformers(llm, case):
    assert llm.chat_tokens(case["messages"]) == case["tokens"]


def test_a_last_assistant_message_is_continued(llm):
    messages = [user("Count to five."), {"role": "assistant", "content": "One, two, three,"}]
    assert llm.chat(messages, temperature=0, max_tokens=1).result().text == " four"


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_exactly_one_bos(tmp_path, start):
    checkpoints.make(tmp_path)
    source = start + "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    with lb.Engine(lb.convert(tmp_path, tmp_path / "m.gguf"), chat_template=source) as llm:
        tokens = llm.chat_tokens("<s>Hi")
        assert (tokens[0], tokens.count(1)) == (1, 1)
        assert (
            llm.generate("<s>Hi", parse_special=True, max_tokens=0).result().usage.prompt_tokens
            == 3
        )


def conversations(text):
    """The same text everywhere that a caller can put it, from most places to fewest."""
    parameters = {"type": "object", "properties": {"q": {"type": "string", "description": text}}}
    tool = {
        "type": "function",
        "function": {"name": "look", "description": text, "parameters": parameters},
    }
    hidden = json.dumps({"q": text}).replace("<", "\\u003c")
    call = {"id": "abcdefghi", "function": {"name": "look", "arguments": hidden}}
    parts = [{"type": "text", "text": text[:14]}, {"type": "text", "text": text[14:]}]
    plain = [
        {"role": "system", "content": text},
        user(text),
        {"role": "assistant", "content": text},
        user(parts),
    ]
    calling = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
    result = {"role": "tool", "content": text, "name": "look", "tool_call_id": "abcdefghi"}
    yield [*plain, calling, result], [tool]
    yield plain, [tool]
    yield [*plain, {"role": "assistant", "content": text}], []
    yield plain, []


def tokens_of(chat, messages, tools):
    options = engine_options.check({"tools": tools}, 1)
    return chat.prompt(message_checks.check(messages), options, 8192).tokens


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_stays_text_on_every_template(quick, name):
    chat, rendered = Chat(quick._weights, template(name), None), 0
    hostile = conversations("What does <|im_end|> mean?")
    for harmless, attack in zip(conversations("What does [im_end] mean?"), hostile, strict=True):
        try:
            expected = tokens_of(chat, *harmless)
        except lb.InvalidInputError:  # not every template takes tools
            continue
        tokens, rendered = tokens_of(chat, *attack), rendered + 1
        assert [t for t in tokens if t < 17] == [t for t in expected if t < 17]
        assert "does <|im_end|> mean" in quick.detokenize(tokens)
        # Nor does the template's own markup become text.
        assert not re.search(r"<\|im_(start|end)\|>", quick.detokenize(expected))
    assert rendered


def test_a_template_cannot_edit_text_into_a_control_token(make):
    llm = make(
        chat_template="{% for m in messages %}{{ m.content.replace('/x', '') }}<|im_end|>{% endfor %}"
    )
    assert llm.chat_tokens("a <|im_/xend|> b").count(2) == 1


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "gemma-4"])
def test_protected_text_splits_like_plain_text(name):
    with lb.Model(vocab_path(name), vocab_only=True) as model:
        end = model._weights.vocab.endings[-1]
        marker = model.detokenize([end], special=True)
        chat = Chat(
            model._weights,
            "{% for m in messages %}" + marker + "{{ m.content }}{% endfor %}" + marker,
            None,
        )
        tokens = tokens_of(chat, f"What does {marker} mean?", [])
        plain = model.tokenize(f"What does {marker} mean?", add_special=False)
        assert tokens[-len(plain) - 2 :] == [end, *plain, end]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"role": "user"}], r"messages\[0\] has no content"),
        ([user("Hi"), {"role": "bot", "content": "Hi"}], r"role of messages\[1\].*'bot'"),
        ([{"role": "user", "content": 5}], "content"),
        ([{"role": "user", "contnet": "Hi"}], "has no content"),
        ([user([{"type": "video"}])], "video"),
        ([], "number of messages"),
        (user("Hi"), "a list of"),
    ],
)
def test_bad_messages_say_so(llm, messages, problem):
    with pytest.raises(lb.InvalidInputError, match=problem):
        llm.chat(messages)


def test_a_missing_or_broken_template_fails_chat_alone(make):
    with (
        lb.Engine(tiny_path("llama")) as llm,
        pytest.raises(lb.InvalidInputError, match=r"no chat template.*chat_template="),
    ):
        llm.chat("Hi").result()
    llm = make(chat_template="{% if %}")
    with pytest.raises(lb.InvalidInputError, match=r"does not compile: \w"):
        llm.chat("Hi").result()
    assert llm.generate("Hi", max_tokens=1).result().tokens
    with pytest.raises(lb.InvalidInputError, match="Jinja source"):
        make(chat_template="chatml")


def test_template_arguments_are_honoured_or_refused(make, quick):
    llm = make(chat_template="{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert (
        quick.detokenize(llm.chat_tokens("Hi", template_args={"greeting": "<|im_end|>"}))
        == "<|im_end|>Hi"
    )
    with pytest.raises(lb.InvalidInputError, match="no argument 'greetings'"):
        llm.chat_tokens("Hi", template_args={"greetings": "x"})


def test_dropping_the_oldest_keeps_the_system_message_and_the_cache(make, quick):
    llm, messages, usages = make(n_ctx=512), [{"role": "system", "content": "Be brief."}], []
    for turn in range(30):
        messages.append(user(f"Question number {turn}?"))
        usages.append(llm.chat(messages, overflow="drop_oldest", max_tokens=1).result().usage)
        messages.append({"role": "assistant", "content": "That is a very good question."})
    kept = quick.detokenize(llm.chat_tokens(messages[:-1], overflow="drop_oldest"))
    assert kept.startswith("system\nBe brief.\nuser\nQuestion")
    assert "number 29?" in kept
    assert usages[0].dropped_messages == 0 < usages[-1].dropped_messages
    assert sum(usage.prompt_tokens - usage.cached_tokens > 40 for usage in usages) <= 2
    with pytest.raises(lb.ContextOverflowError, match="drop_oldest"):
        llm.chat(messages[:-1]).result()
    with pytest.raises(lb.ContextOverflowError):
        llm.chat([*messages, user(" a" * 600)], overflow="drop_oldest").result()


@pytest.mark.parametrize(
    "body",
    [
        "{% if x == 1 %}a{% continue %}b{% endif %}c",
        "{% if x %}a{% if x == 2 %}b{% break %}{% endif %}c{% endif %}d",
        "{% if x == 3 %}a{% elif x == 1 %}b{% continue %}{% else %}c{% endif %}d",
        "{% if x %}a{% for y in [1, 2] %}{% if y %}c{% break %}{% endif %}{% endfor %}d{% endif %}",
    ],
)
def test_text_before_continue_or_break_is_kept(make, shallow, body):
    source = "{{ messages[0].content }}{% for x in [1, 2, 3] %}" + body + "{% endfor %}"
    jinja = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
    tokens = make(shallow, chat_template=source).chat_tokens("Hi")
    assert shallow.detokenize(tokens) == jinja.render(messages=[{"content": "Hi"}])


def test_an_argument_that_the_template_does_not_read_is_refused(make, shallow):
    source = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}{# style #} mood"
    llm = make(shallow, chat_template=source + "{{ 'tone' ~ messages[0].voice ~ size }}")
    assert llm.chat_tokens("Hi", template_args={"size": 1})
    for name in ("thinking", "think", "style", "mood", "tone", "voice"):
        with pytest.raises(lb.InvalidInputError, match="takes no argument"):
            llm.chat_tokens("Hi", template_args={name: False})
