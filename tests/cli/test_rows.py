"""Every row of `llamabind batch` gives one record, or the run stops with that row's number."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamabind as lb
from llamabind.cli.batch import command as batch_command
from llamabind.cli.batch import requests
from llamabind.cli.batch.reader import Line, read_lines
from tests.cli import test_tables
from tests.cli.test_chat_and_batch import records
from tests.cli.test_commands import run
from tests.embed.test_embedder import MINILM

batch = test_tables.batch
CELLS = st.text(' a1é,;|\t"\r\n{', max_size=8).map("x{}".format)


def rows_of(folder, text, name="t.csv", encoding="utf-8"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return [line.parse() for line in read_lines(folder / name)]


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "Survey, wave 2\r\n\r\n", "Survey{0}\r\n"]),
)
def test_a_table_comes_back_whole(tmp_path_factory, rows, separator, encoding, title):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "prompt"), *rows])
    whole = title.format(separator) + text.getvalue()
    found = rows_of(tmp_path_factory.getbasetemp(), whole, encoding=encoding)
    assert [(row["id"], row["prompt"]) for row in found] == rows


@pytest.mark.parametrize("later", ["3,c\n4,d\n", '3,"c"\n4,d\n'])
def test_a_quote_that_is_never_closed_is_named(tmp_path, later):
    with pytest.raises(lb.InvalidInputError, match="line 3"):
        rows_of(tmp_path, 'id,prompt\n1,a\n2,"b\n' + later)


def test_quotes_within_a_line_stay_text(tmp_path):
    rows = rows_of(tmp_path, 'id\tprompt\n1\t"Hi" he said\n2\ta 5" nail\n', "t.tsv")
    assert [row["prompt"] for row in rows] == ['"Hi" he said', 'a 5" nail']


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["t.json", "input"])
def test_a_json_array(tmp_path, name, indent):
    rows = [{"prompt": "a"}, {"prompt": "b", "id": [1]}]
    assert rows_of(tmp_path, json.dumps(rows, indent=indent), name, "utf-8-sig") == rows


def test_a_list_among_json_lines_fails_alone(batch):
    _, rows = batch('[{"prompt": "Hi"}]\n{"prompt": "Hi"}\n', "-n", 1)
    assert ["error" in row for row in rows] == [True, False]


def test_an_encoding_that_is_not_unicode_is_named(batch):
    done, _ = batch("id,prompt\n1,café\n".encode() + b"2,it\x92s\n", "-n", 1)
    assert "line 3 is not UTF-8" in done.stderr
    assert "--encoding" in done.stderr


def asked(fields, template=None):
    return requests.read(Line(1, json.dumps(fields), is_row=True), template, None, {})


@pytest.mark.parametrize("column", ["Why did you leave?", "Price (€)", "Q1. Age", "#", "a/b: c"])
def test_a_template_takes_any_column(column):
    template = f'{{"label": 1}} {{{column}}}'
    assert asked({column: "x"}, template).prompt == '{"label": 1} x'


def test_a_misspelt_column_does_not_reach_the_model():
    with pytest.raises(lb.InvalidInputError, match="no such column"):
        asked({"Why did you leave?": "x"}, "{Why did you laeve?}")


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
