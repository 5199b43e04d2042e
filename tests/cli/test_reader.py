"""Each row of a table gives one record with its own cells, or the run stops and names that row."""

import csv
import io
import json
import re

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.cli.batch.reader import read_lines

STOPS = (lb.InvalidInputError, click.UsageError)
PIECES = st.sampled_from([*' a1é,;|\t"\r\n{\u2028', "text", "prompt", "\r\n", ", "])
CELLS = st.lists(PIECES, max_size=4).map("".join)
SEPARATORS = st.sampled_from(",;\t|")
NAMES = st.sampled_from([("id", "prompt"), ("id", "note", "prompt"), ("id", "Prompt", "a\nb")])
TITLES = ["", "Survey, wave 2\r\n\r\n", "Survey{0}\r\n", "sep={0}\r\n", '"Two\nlines"\n\n']


def rows_of(folder, text, name="t.csv", encoding="utf-8", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return [line.parse() for line in read_lines(folder / name, **options)]


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def named_line(error):
    return int(re.search(r"[Ll]ine (\d+)", str(error))[1])


def count_lines(text):
    return len(io.StringIO(text, newline="").readlines())


@settings(max_examples=300)
@given(
    NAMES,
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    SEPARATORS,
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(TITLES),
    st.sampled_from(["", "\r\n", "{0}\r\n"]),
    st.sampled_from(["t.csv", "input"]),
)
def test_a_spreadsheet_s_table_comes_back_whole(
    tmp_path_factory, names, cells, separator, quoting, encoding, title, blank, name
):
    rows = [(str(i), *pair)[: len(names)] for i, pair in enumerate(cells)]
    parts = [saved([row], delimiter=separator, quoting=quoting) for row in (names, *rows)]
    parts = [title.format(separator), *(part + blank.format(separator) for part in parts)]
    try:
        found = rows_of(tmp_path_factory.getbasetemp(), "".join(parts), name, encoding)
    except lb.InvalidInputError as error:  # a cell of TSV that looks like rows of its own
        starts = {count_lines("".join(parts[: i + 2])) + 1: row for i, row in enumerate(rows)}
        assert separator == "\t"
        assert re.search(r"[\r\n][^\t\r\n]+\t", "\t".join(starts[named_line(error)]), re.S)
    else:
        assert found == [dict(zip(names, row, strict=True)) for row in rows]


@settings(max_examples=300)
@given(
    st.lists(st.text(' a1é,;\t"', max_size=5), min_size=1, max_size=5),
    SEPARATORS,
    st.sampled_from(["{}", '"Hi" {}.', '"{}x']),
)
def test_a_row_typed_with_no_quoting_is_read_or_named(tmp_path_factory, texts, separator, form):
    texts = [f"x{text}x" for text in texts]
    texts[0] = form.format(texts[0].replace('"', ""))
    rows = [(str(i), text, "Ann") for i, text in enumerate(texts)]
    table = "".join(separator.join(row) + "\n" for row in [("id", "prompt", "name"), *rows])
    try:
        found = rows_of(tmp_path_factory.getbasetemp(), table)
    except lb.InvalidInputError as error:
        text = texts[named_line(error) - 2]
        assert separator in text or text.startswith('"')
    else:
        assert [tuple(row.values()) for row in found] == rows


@settings(max_examples=300)
@given(
    st.sampled_from([("id", "type", "body"), ("", "type", "body"), ("type", "body"), ("body",)]),
    st.lists(st.tuples(*[st.sampled_from(["text", "Prompt", "", "a, text, b", "a\ntext"])] * 3)),
    SEPARATORS,
    st.sampled_from(["\r\n", "\r\r\n"]),  # as Python writes it on Windows without newline=""
)
def test_a_row_of_data_never_becomes_the_header(tmp_path_factory, names, rows, separator, end):
    rows = [names, ("1", "a", "b"), *rows]
    table = saved([row[: len(names)] for row in rows], delimiter=separator, lineterminator=end)
    with pytest.raises(click.UsageError, match="No column is named prompt"):
        rows_of(tmp_path_factory.getbasetemp(), table)


@pytest.mark.parametrize(
    "table",
    [
        'id,prompt,name\n1, "Hello, how are you?", Ann\n',
        'id, prompt, name\n1, "Hello, how are you?", Ann',
        'id,prompt,name\n1,"Hello, how are you?"   ,Ann\n',
        'id,prompt,name\r1,"Hello, how are you?",Ann,\r',
        "# Exported today\n# By Ann\nid;prompt;name\n;;\n1;Hello, how are you?;Ann\n;;\n",
        "Exported\t2024-05-01\t\n\t\t\nid\tprompt\tname\n1\tHello, how are you?\tAnn\n",
        '"sep=:"\nid:prompt:name\n1:Hello, how are you?:Ann\n\x1a',
    ],
)
def test_a_table_as_people_type_it(tmp_path, table):
    assert rows_of(tmp_path, table) == [{"id": "1", "prompt": "Hello, how are you?", "name": "Ann"}]


def test_one_column_needs_no_quotes(tmp_path):
    rows = rows_of(tmp_path, 'Questions\n\nprompt\nHi, text, you\n"Hi," he said\n  a 5" nail\n')
    assert [row["prompt"] for row in rows] == ["Hi, text, you", '"Hi," he said', '  a 5" nail']


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ('id,prompt\n1,a\n2,"b\n3,c\n4,d\n', 3),
        ('id,prompt\n1,a\n2,"b\n3,"c"\n4,d\n', 3),
        ('id\tprompt\n1\ta\n2\t"b\n3\tc\n4\ta nail of 5"\n', 3),
        ('id,prompt,name\n1,"a, b" c\n', 2),
        ("id,prompt\n1,a\n2,Hello, world\n", 3),
        ('id,prompt,name,note\n1,\t"Hello, world",Ann\n', 2),
        ('id;prompt;name;note\n1; \xa0"Hello; world";Ann\n', 2),
        ("id,prompt,note\n1,Hello, world,\n2,b,\n", 2),
        ('id,prompt,note\n1,\u200b"Hello, world"\n', 2),
        ("id,prompt\n1,a\n2;b\n", 3),
        ("id,prompt,Prompt\n1,a,b\n", 1),
        ("Messages,\nid,prompt\n1,a\n", 1),
        ("What is the capital of France?\n", 1),
        ("body\nHi\ntitle,text,author\nBye\n", 1),
        ("Translate this\nGive the title, text, author\nSay yes, no, or maybe\n", 1),
    ],
)
def test_an_ambiguous_row_is_named(tmp_path, table, line):
    with pytest.raises(STOPS) as caught:
        rows_of(tmp_path, table)
    assert named_line(caught.value) == line


def test_columns_of_one_name_keep_their_cells(tmp_path):
    [row] = rows_of(tmp_path, "prompt,a 4,a,a\n1,2,3,4\n")
    assert list(row.values()) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["t.json", "input"])
def test_a_json_array(tmp_path, name, indent):
    rows = [{"prompt": "a"}, {"prompt": "b", "id": [1]}]
    assert rows_of(tmp_path, json.dumps(rows, indent=indent), name, "utf-8-sig") == rows


def test_a_row_s_digest_is_that_of_its_cells_as_typed(tmp_path):
    """Stored outputs name their rows by it. This one was recorded with version 2 of the format."""
    (tmp_path / "t.csv").write_text('id, prompt\n1, Hi\n2,"a\nb"\n')
    assert [line.digest for line in read_lines(tmp_path / "t.csv")] == [
        "bf16d2846ae2",
        "f51bde1d80a1",
    ]
