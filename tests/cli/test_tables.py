"""`llamabind batch` on what spreadsheets, pandas and OpenAI's tools write."""

import json

import pytest

from tests.cli.test_chat_and_batch import GREEDY, QUESTION, records
from tests.cli.test_commands import run


@pytest.fixture
def batch(quick, tmp_path):
    def batch(data, *flags):
        done = run("batch", quick.path, "-", "-o", tmp_path / "out", *GREEDY, *flags, input=data)
        return done, records(tmp_path / "out") if (tmp_path / "out").exists() else None

    return batch


@pytest.mark.parametrize(
    ("separator", "encoding"), [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")]
)
def test_a_table_fills_a_template_and_its_columns_are_carried(batch, separator, encoding):
    table = "ID|Country|Note\r\n||\r\n7|France|café {Country}\r\n".replace("|", separator)
    flags = ["--template", "What is the capital of {country}?", "--encoding", "cp1252"]
    _, [row] = batch(table.encode(encoding), *flags)  # a byte order mark overrides --encoding
    assert (row["id"], row["Note"], "Paris" in row["text"]) == ("7", "café {Country}", True)


def test_lines_of_pandas_and_of_openai(batch):
    body = {"model": "other", "messages": [{"role": "user", "content": QUESTION}]}
    lines = [
        {"prompt": QUESTION, "messages": None, "max_tokens": None},
        {"prompt": QUESTION, "max_tokens": 1.0},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
    ]
    _, rows = batch("\n".join(map(json.dumps, lines)), "-n", 2, "--system", "Be brief.")
    assert [row["usage"]["completion_tokens"] for row in rows] == [2, 1, 2]
    assert rows[2]["custom_id"] == "a"


def test_a_line_of_openai_s_is_read_as_the_server_reads_it(batch):
    bodies = [
        {"stop": "", "seed": -1, "top_k": -1, "repetition_penalty": 1.1, "typical_p": 0.9},
        {"safety_identifier": "a", "never_heard": 1, "modalities": ["text"]},
        {"modalities": ["text", "audio"]},
        {"n": 2},
    ]
    common = {"model": "gpt", "messages": [{"role": "user", "content": QUESTION}]}
    lines = [{"custom_id": "a", "body": common | body} for body in bodies]
    lines.append({"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "1, 2, 3,"}})
    _, (tuned, hinted, spoken, twice, continued) = batch("\n".join(map(json.dumps, lines)), "-n", 2)
    assert (tuned["usage"]["completion_tokens"], "not_applied" in tuned) == (2, False)
    assert hinted["not_applied"] == ["safety_identifier", "never_heard"]
    assert spoken["error"].startswith("modalities is not supported")
    assert twice["error"].startswith("n works only")
    assert continued["text"] == " 4"


def test_a_schema_binds_every_line(batch):
    _, [row] = batch("Prompt\nYes, or no?\n", "--schema", '{"type": "boolean"}')
    assert isinstance(row["parsed"], bool)


def test_a_wrong_flag_fails_before_any_work(batch):
    done, rows = batch('{"prompt": "Hi"}', "--temperature", -1)
    assert (done.exit_code != 0, "temperature" in done.stderr, rows) == (True, True, None)


def test_other_options_do_not_resume_silently(batch):
    _, first = batch('{"prompt": "Hi"}')
    done, rows = batch('{"prompt": "Hi"}', "-n", 1)
    assert (done.exit_code, "other options" in done.stderr, rows) == (1, True, first)
    _, [row] = batch('{"prompt": "Hi"}', "-n", 1, "--overwrite")
    assert row["usage"]["completion_tokens"] == 1


def test_a_run_in_which_all_fails_says_so_and_can_be_retried(batch):
    line = json.dumps({"text": " a" * 300, "max_tokens": 1})
    done, [row] = batch(line, "--n-ctx", 256)
    assert (done.exit_code, "error" in row) == (1, True)
    done, [row] = batch(line, "--retry-failed")
    assert (done.exit_code, "error" in row) == (0, False)


@pytest.mark.parametrize(("flags", "tokens"), [((), 16), (("-n", 20), 20)])
def test_a_completions_line_stops_where_the_server_does(quick, tmp_path, flags, tokens):
    body = {"prompt": "1, 2, 3,", "ignore_eos": True}
    line = json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body})
    run("batch", quick.path, "-", "-o", tmp_path / "out", "--n-ctx", 512, *flags, input=line)
    [row] = records(tmp_path / "out")
    assert row["usage"]["completion_tokens"] == tokens
