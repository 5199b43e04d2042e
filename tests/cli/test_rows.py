"""What the lines of `llamabind batch` ask for."""

import json

import numpy as np
import pytest

import llamabind as lb
from llamabind.cli.batch import command as batch_command
from llamabind.cli.batch import requests
from tests.cli import test_tables
from tests.cli.test_chat_and_batch import records
from tests.cli.test_commands import run
from tests.embed.test_embedder import MINILM

batch = test_tables.batch


def test_a_list_among_json_lines_fails_alone(batch):
    _, rows = batch('[{"prompt": "Hi"}]\n{"prompt": "Hi"}\n', "-n", 1)
    assert ["error" in row for row in rows] == [True, False]


def asked(fields, template=None, is_row=True):
    return requests.read(fields, is_row, template, None, {})


@pytest.mark.parametrize("column", ["Why did you leave?", "Price (€)", "Q1. Age", "#", "a/b: c"])
def test_a_template_takes_any_column(column):
    template = f'{{"label": 1}} {{{column}}}'
    assert asked({column: "x"}, template).prompt == '{"label": 1} x'


@pytest.mark.parametrize("name", ["Why did you laeve?", "Why leave?", "#", "yes|no", '"Why?"'])
def test_an_unknown_column_does_not_reach_the_model(name):
    with pytest.raises(lb.InvalidInputError, match=r"no such column\. It has: a, Why did you"):
        asked({"a": "x", "Why did you leave?": "x"}, f"{{a}} {{{name}}}")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ('{"a": {"b": {"c": 1}}} {x}', '{"a": {"b": {"c": 1}}} {x}!'),
        ('{{"a": {{"b": {x}}}}}', '{"a": {"b": {x}!}}'),
        ('{"text": "{ X }"} {} {{yes|no}}', '{"text": "{x}!"} {} {yes|no}'),
    ],
)
def test_braces_that_are_text(template, prompt):
    assert asked({"x": "{x}!"}, template).prompt == prompt


@pytest.mark.parametrize("is_row", [True, False])
def test_options_that_are_written_as_text(is_row):
    written = {"max_tokens": "2", "top_p": ".5", "ignore_eos": "TRUE", "seed": " ", "stop": "1"}
    written |= {"choices": "['a', 'b']", "messages": str([{"role": "user", "content": "Hi"}])}
    request = asked(written, is_row=is_row)
    assert request.prompt == [{"role": "user", "content": "Hi"}]
    assert request.options == {
        "max_tokens": 2,
        "top_p": 0.5,
        "ignore_eos": True,
        "stop": "1",
        "choices": ["a", "b"],
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "a", "max_new_tokens": "2"}, "Did you mean 'max_tokens'"),
        ({"prompt": "a", "Max tokens": "2", "max_tokens": "3"}, "twice"),
        ({"messages": '[{"role": "user", "content": "cut sho'}, "not valid JSON"),
    ],
)
def test_a_setting_is_never_dropped(fields, cause):
    with pytest.raises(lb.InvalidInputError, match=cause):
        asked(fields)


@pytest.mark.parametrize("cell", ["1,000", "1.000", "1 000", "1\xa0000", "1000", "1000,0"])
def test_a_count_with_its_thousands_set_off(cell):
    assert asked({"prompt": "a", "max_tokens": cell}).options == {"max_tokens": 1000}


def test_a_line_for_responses_is_answered(batch):
    body = {"model": "m", "input": "Hi \ud83d", "instructions": "Be brief.", "max_output_tokens": 2}
    _, [row] = batch(json.dumps({"custom_id": "a", "url": "/v1/responses", "body": body}))
    assert row["usage"]["completion_tokens"] == 2


def test_an_interrupted_retry_keeps_its_answers(batch, monkeypatch):
    lines = "\n".join(json.dumps({"text": " a" * 300, "max_tokens": 1, "id": i}) for i in range(4))
    batch(lines, "--n-ctx", 256)
    answers = batch_command._answers

    def interrupted(*arguments):
        for line, record in answers(*arguments):
            if line.number == 3:
                raise KeyboardInterrupt
            yield line, record

    with monkeypatch.context() as patch:
        patch.setattr(batch_command, "_answers", interrupted)
        _, rows = batch(lines, "--retry-failed")
    assert [(row["id"], "error" in row) for row in rows] == [(i, i >= 2) for i in range(4)]
    _, rows = batch(lines, "--retry-failed")
    assert [(row["id"], "error" in row) for row in rows] == [(i, False) for i in range(4)]


def test_lines_for_embeddings_are_answered(tmp_path):
    texts = ["Hi", ["A cat", "A dog"], [1, 2]]
    lines = [{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": t}} for t in texts]
    run("batch", MINILM, "-", "-o", tmp_path / "out", input="\n".join(map(json.dumps, lines)))
    one, two, refused = records(tmp_path / "out")
    with lb.Embedder(MINILM) as embedder:
        expected = embedder.embed(["Hi", "A cat", "A dog"])
    np.testing.assert_allclose(one["embeddings"] + two["embeddings"], expected, atol=0.01)
    assert "error" in refused


def test_a_line_for_embeddings_can_ask_for_truncation(tmp_path):
    bodies = [{"input": "cat " * 600} | more for more in ({}, {"truncate_prompt_tokens": -1})]
    lines = [json.dumps({"url": "/v1/embeddings", "body": body}) for body in bodies]
    run("batch", MINILM, "-", "-o", tmp_path / "out", input="\n".join(lines))
    assert ["error" in record for record in records(tmp_path / "out")] == [True, False]
