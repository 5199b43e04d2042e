"""A history means the same however a client wrote it, on each template that upstream ships."""

import random
import re

import pytest

from llamabind.chat.prompt import messages as message_checks
from llamabind.chat.prompt.rendering import Chat
from llamabind.chat.settings import ChatSettings
from llamabind.chat.tools import definitions as tool_specs
from tests.chat.test_message_rewrites import TEMPLATES
from tests.chat.test_tools import weather
from tests.support import template

each_template = pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
ASK = {"role": "user", "content": "Is it cold?"}


def call(n, call_id=None, name="weather"):
    function = {"name": name, "arguments": {"city": f"city{n}x"}}
    return {"id": f"call{n:05}" if call_id is None else call_id, "function": function}


def calling(*numbers):
    return {"role": "assistant", "tool_calls": list(map(call, numbers))}


def result(n, padding=""):
    return {"role": "tool", "tool_call_id": f"call{n:05}", "content": f"result{n}x{padding}"}


def renderer(model, source):
    chat = Chat(model._weights, source, None)

    def render(messages, n_ctx=8192, **options):
        options = ChatSettings(tools=tool_specs.check([weather]), **options)
        tokens = chat.prompt(message_checks.check(messages), options, n_ctx).tokens
        # Some templates print today's date and time.
        return re.sub(r"\d\d:\d\d(:\d\d)?", "", model.detokenize(tokens, special=True)), len(tokens)

    return render


@each_template
def test_the_order_of_results_and_an_empty_last_turn_change_nothing(shallow, path):
    render, rng = renderer(shallow, path.read_text("utf-8")), random.Random(path.stem)
    results = [result(n) for n in range(rng.choice([2, 3]))]
    start = [ASK, calling(*range(len(results)))]
    expected = render([*start, *results])
    assert render([*start, *results[::-1]]) == expected
    empty = {"role": "assistant", "content": rng.choice(["", None, []])}
    assert render([*start, *results, empty]) == expected
    assert render([ASK, empty, empty | {"reasoning": ""}]) == render([ASK])


@each_template
def test_dropping_old_turns_keeps_each_call_with_its_result(shallow, path):
    render, rng = renderer(shallow, path.read_text("utf-8")), random.Random(path.stem)
    messages, n = [{"role": "system", "content": "Be brief."}, ASK], 0
    while n < 10:
        numbers = range(n, n := n + rng.choice([1, 1, 2]))
        messages += [calling(*numbers), *(result(i, " cold" * 100) for i in reversed(numbers))]
        if n < 5 and rng.random() < 0.3:
            messages += [{"role": "assistant", "content": "Yes."}, ASK]
    n_ctx = render(messages[:2])[1] + 900
    prompt, length = render(messages, n_ctx, overflow="drop_oldest", max_tokens=1)
    calls, results = (set(re.findall(rf"{word}(\d+)x", prompt)) for word in ("city", "result"))
    assert length < n_ctx
    assert calls == results
    assert str(n - 1) in calls and "0" not in calls
    assert "Be brief." in prompt and ASK["content"] in prompt


def test_a_late_result_is_not_parted_from_its_call(shallow):
    render = renderer(shallow, template("Qwen-Qwen2.5-7B-Instruct"))
    long = {"role": "user", "content": "cold " * 300}
    waiting = {"role": "assistant", "content": "Wait."}
    messages = [long, waiting, ASK, calling(1), ASK, waiting, ASK, result(1)]
    prompt, _ = render(messages, 500, overflow="drop_oldest")
    assert "city1x" in prompt and "result1x" in prompt
    messages[4] = long | {"content": "cold " * 600}
    assert render(messages, 500, overflow="drop_oldest")[1] > 500  # which the engine refuses


def texts(messages):
    """Each message, as the numbers of its calls or its result, or as its role."""
    checked = message_checks.check(messages)
    return [
        " ".join(re.findall(r"(?:city|result)\d", str(message))) or message["role"]
        for message in checked
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([calling(1), calling(2), result(2), result(1)], "city1, result1, city2, result2"),
        ([calling(1, 2), result(2), ASK, result(1)], "city1 city2, result1, result2, user"),
        ([calling(1, 2), result(2)], "city2 city1, result2"),
        ([calling(1), result(1), calling(1), result(1)], "city1, result1, city1, result1"),
        ([calling(1, 2), result(9), result(1)], "city1 city2, result1, result9"),
        (
            [
                {"role": "assistant", "tool_calls": [call(1, "", "f"), call(2, "", "g")]},
                {"role": "tool", "name": "g", "content": "result2"},
                {"role": "tool", "name": "f", "content": "result1"},
            ],
            "city1 city2, result1, result2",
        ),
    ],
)
def test_results_follow_their_calls(given, expected):
    assert ", ".join(texts([ASK, *given])[1:]) == expected


def test_a_role_may_have_capitals():
    assert texts([{"role": "User", "content": "Hi"}, {"role": "AI", "content": "Ho"}]) == [
        "user",
        "assistant",
    ]


@pytest.mark.parametrize("bulk", ["list", "object", "reasoning"])
def test_dropping_old_rounds_keeps_a_good_part_of_the_context(shallow, bulk):
    render, words = renderer(shallow, template("Qwen-Qwen3-0.6B")), ["cold"] * 60
    messages = [ASK]
    for n in range(40):
        messages += [said := calling(n), result(n)]
        if bulk == "reasoning":
            said["reasoning_content"] = " ".join(words * 2)
        else:
            value = words if bulk == "list" else {"words": words}
            said["tool_calls"][0]["function"]["arguments"]["more"] = value
    assert 1100 < render(messages, 4096, overflow="drop_oldest")[1] <= 3072


def test_a_question_after_a_long_run_of_tools_keeps_its_last_rounds(shallow):
    render = renderer(shallow, template("Qwen-Qwen3-0.6B"))
    rounds = [message for n in range(80) for message in (calling(n), result(n, " cold" * 60))]
    ending = [{"role": "assistant", "content": "It is."}, {"role": "user", "content": "Why?"}]
    prompt, length = render([ASK, *rounds, *ending], 4096, overflow="drop_oldest")
    assert 1100 < length <= 3072
    assert all(text in prompt for text in (ASK["content"], "result79x", "It is.", "Why?"))


def test_a_schema_that_is_one_reference_is_shown(shallow):
    node = {
        "type": "object",
        "properties": {"leaf": {"type": "string"}, "kid": {"$ref": "#/$defs/Node"}},
    }
    parameters = {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}
    settings = ChatSettings(
        tools=tool_specs.check([{"function": {"name": "f", "parameters": parameters}}])
    )
    chat = Chat(shallow._weights, template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use"), None)
    assert "leaf" in shallow.detokenize(
        chat.prompt(message_checks.check([ASK]), settings, 8192).tokens
    )


def test_turns_that_fit_move_the_cut_at_most_once_each(shallow):
    render, messages, starts = renderer(shallow, template("Qwen-Qwen3-0.6B")), [], set()
    for turn in range(6):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        for n in range(4 * turn, 4 * turn + 4):
            messages += [calling(n), result(n, " cold" * 450)]
            prompt, _ = render(messages, 4096, overflow="drop_oldest")
            starts.add(re.search(r"result\d+x", prompt)[0])
        messages.append({"role": "assistant", "content": "Done."})
    assert starts == {f"result{4 * turn}x" for turn in range(6)}
