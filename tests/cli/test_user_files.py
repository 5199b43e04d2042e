"""Commands never guess a file's encoding, and never write over what they read."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import llamabind as lb
from llamabind.cli.conversation import Conversation
from tests import checkpoints
from tests.cli.test_chat_and_batch import records
from tests.cli.test_commands import run

SMALL = ("-n", 1, "--n-ctx", 256, "--threads", 1)


@pytest.fixture
def batch(shallow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(data, *flags, output="out"):
        (tmp_path / "in").write_bytes(data if isinstance(data, bytes) else data.encode())
        done = run("batch", shallow.path, "in", "-o", output, *SMALL, *flags)
        return done, records(tmp_path / "out") if (tmp_path / "out").exists() else None

    return batch


@pytest.mark.parametrize(
    "data",
    [
        "prompt,name\nHi,Zoë\n".encode() + b"it\x92s,Ann\n",
        "prompt;name\r\nHi;Ann\r\nHi;Wrocław\r\n".encode("cp1250"),
        "prompt,name\rHi,Ann\rHi,Zoë\r".encode("mac_roman"),
        '{"prompt": "Hi"}\n\n{"prompt": "Zoë"}\n'.encode("cp1252"),
        '[\n{"prompt": "Hi"},\n{"prompt": "Zoë"}]\n'.encode("cp1252"),
        "prompt\nHi\nZoë".encode("utf-16")[:-1],
    ],
)
def test_bytes_that_are_not_unicode_stop_the_run(batch, data):
    done, rows = batch(data)
    assert (done.exit_code, rows) == (1, None)
    assert "Line 3 of the input" in done.stderr
    assert "--encoding" in done.stderr


@pytest.mark.parametrize("text", ["prompt,id\nHi,Łódź\n", '{"prompt": "Hi", "id": "Łódź"}'])
def test_an_encoding_that_is_named_is_used(batch, text):
    _, [row] = batch(text.encode("cp1250"), "--encoding", "cp1250")
    assert row["id"] == "Łódź"


def test_a_workbook_is_refused_with_advice(batch, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    done, rows = batch((tmp_path / "t.xlsx").read_bytes())
    assert (done.exit_code, "as CSV" in done.stderr, rows) == (1, True, None)


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--schema", '{\r\n"const": "é"}'), ("--chat-template", "{{ messages[0].content }}\r\né")],
)
def test_the_file_of_an_option_is_read_in_the_same_way(batch, tmp_path, flag, text):
    (tmp_path / "file").write_bytes(text.encode("cp1252"))
    done, rows = batch("prompt\nHi\n", flag, "file")
    assert ("Line 2 of file is not UTF-8" in done.stderr, rows) == (True, None)
    for encoding in ("utf-8", "utf-16"):  # the second resumes only if it reads the same text
        (tmp_path / "file").write_bytes(text.encode(encoding))
        done, rows = batch("prompt\nHi\n", flag, "file", "-n", 8)
        assert (done.exit_code, len(rows)) == (0, 1)


def test_chat_reads_a_pipe_in_the_same_way(shallow, monkeypatch):
    seen = []
    monkeypatch.setattr(Conversation, "answer", lambda self, text: seen.append(text))
    done = run("chat", shallow.path, input="Hi\nZoë".encode("cp1252"))
    assert "Line 2" in done.stderr
    assert "--encoding" in done.stderr
    run("chat", shallow.path, *SMALL, "--encoding", "cp1252", input="Zoë".encode("cp1252"))
    run("chat", shallow.path, *SMALL, input="Zoë".encode("utf-32"))
    assert seen == ["Zoë", "Zoë"]


@pytest.mark.parametrize("template", ["Classify: {Why leave?}", "{id}: {Why leave?}"])
def test_a_template_s_unknown_column_stops_the_run(batch, template):
    done, rows = batch("id,reason\n1,Pay\n", "--template", template)
    assert (done.exit_code, "are: id, reason." in done.stderr, rows) == (2, True, None)


def test_a_template_must_name_a_column(batch):
    done, rows = batch("id,text\n1,Pay\n", "--template", "Classify: {{text}}")
    assert (done.exit_code, "names no column" in done.stderr, rows) == (2, True, None)


def test_every_cell_is_carried(batch):
    _, [row] = batch("line,input_line,text\na,b,c\n", "--template", "{text}")
    assert (row["input_input_line"], row["input_line"], row["input_text"]) == ("a", "b", "c")


def test_the_first_error_is_printed(batch):
    done, _ = batch('{"prompt": "Hi", "max_tokens": "two"}')
    assert (done.exit_code, "at line 1: max_tokens" in done.stderr) == (1, True)


@pytest.mark.parametrize("flags", [(), ("--retry-failed",)])
def test_only_corrected_rows_are_answered_again(batch, flags):
    table = "id,prompt,top_p\na,Hi,\nb,Hi,2\nc,Hi,3\nd,Hi,\ne,Hi,4\nf,Hi,\ng,Hi,5\n"
    _, before = batch(table)
    assert [row["id"] for row in before if "error" in row] == [*"bceg"]
    table = table.replace("b,Hi,2", 'b,"Two\nlines",1').replace("e,Hi,4\n", "").replace("5", "1")
    done, after = batch(table + "h,Hi,\n", *flags)
    assert done.exit_code == 0
    assert [(row["id"], row["line"]) for row in after] == [
        *zip("abcdfgh", (2, 3, 5, 6, 7, 8, 9), strict=True)
    ]
    assert [row["id"] for row in after if "error" in row] == ["c"]
    for old, new in ((0, 0), (3, 3), (5, 4)):  # an answer's seed and timings show that it is kept
        assert before[old] | {"line": 0} == after[new] | {"line": 0}
    done, unchanged = batch(table.replace("d,Hi", "d,Ho") + "h,Hi,\n", *flags)
    assert ("Line 4 of out does not answer" in done.stderr, unchanged) == (True, after)


def test_a_run_that_cannot_start_overwrites_nothing(batch):
    _, before = batch("prompt\nHi\n")
    done, after = batch("prompt\nHo\n", "--overwrite", "--kv-type", "none")
    assert (done.exit_code, after) == (1, before)
    assert batch("prompt\n", "--overwrite")[1] == []


@pytest.mark.parametrize(
    "name", ["in", "link", "schema", "template", "m/config.json", "m/model.safetensors", "m.gguf"]
)
def test_batch_never_overwrites_what_it_reads(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    checkpoints.make(tmp_path / "m")
    lb.convert("./m", "m.gguf")
    texts = {"in": '{"text": "Hi"}', "schema": "{}", "template": "{{ messages[0].content }}"}
    for file, text in texts.items():
        (tmp_path / file).write_text(text)
    os.link("in", "link")
    before = (tmp_path / name).read_bytes()
    flags = ["--schema", "schema", "--chat-template", "template", "--overwrite", *SMALL]
    done = run("batch", "m.gguf" if name == "m.gguf" else "./m", "in", "-o", name, *flags)
    assert (done.exit_code, (tmp_path / name).read_bytes()) == (2, before)


def test_batch_never_overwrites_its_input_through_a_missing_folder(shallow, tmp_path):
    (path := tmp_path / "in").write_text('{"text": "Hi"}')
    output = tmp_path / "missing" / ".." / "in"
    done = run("batch", str(shallow.path), str(path), "-o", str(output), "--overwrite", *SMALL)
    assert (done.exit_code, path.read_text()) == (2, '{"text": "Hi"}')


def test_batch_never_overwrites_its_standard_input(shallow, tmp_path):
    (path := tmp_path / "in").write_text('{"text": "Hi"}')
    command = [sys.executable, "-m", "llamabind", "batch", shallow.path, "-", "-o", path]
    with path.open() as file:
        done = subprocess.run([*command, "--overwrite", "-n", "1"], stdin=file, capture_output=True)
    assert (done.returncode, path.read_text()) == (2, '{"text": "Hi"}')


def test_saving_replaces_only_this_conversation(shallow, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    with lb.Engine(shallow, n_ctx=256) as llm:
        conversation = Conversation(llm, None, {"max_tokens": 1}, False)
        conversation.save(first)
        conversation.answer("Hi")
        conversation.save(first)
        shutil.copy(first, second)
        conversation.clear()
        with pytest.raises(lb.InvalidInputError, match="Name another file"):
            conversation.save(first)
        conversation.load(second)
        conversation.answer("Ho")
        with pytest.raises(lb.InvalidInputError, match="Name another file"):
            conversation.save(first)
        conversation.save(second)
    assert [len(json.loads(path.read_text())["messages"]) for path in (first, second)] == [2, 4]
