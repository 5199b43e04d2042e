import json
import os
import subprocess
import sys
import time

import gguf
import pytest

import llamabind as lb
from tests import checkpoints
from tests.cli.test_commands import run
from tests.support import rewrite_gguf, tiny_path

GREEDY = ("--temperature", 0, "-n", 12, "--n-ctx", 512)
QUESTION = "What is the capital of France?"


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_chat_takes_an_argument_a_pipe_or_both(quick):
    assert "Paris" in run("chat", quick.path, QUESTION, *GREEDY).stdout
    assert "Paris" in run("chat", quick.path, *GREEDY, input=QUESTION).stdout
    assert (
        "Paris"
        in run(
            "chat", quick.path, "What is the capital of this country?", *GREEDY, input="France"
        ).stdout
    )
    assert run("chat", quick.path, input="").exit_code == 2


@pytest.mark.posix
def test_chat_converses_on_a_terminal(quick):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "llamabind", "chat", quick.path, *map(str, GREEDY)]
    os.write(ours, f"{QUESTION}\nAnd of Italy?\n\x04".encode())
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 0
    assert done.stdout.index("Paris") < done.stdout.index("Rome")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_batch_reads_files_as_people_save_them(quick, tmp_path, encoding):
    lines = [
        json.dumps({"id": "é", "prompt": QUESTION}, ensure_ascii=False),
        "",
        "{not json",
        json.dumps({"text": "The capital of France is", "max_tokens": 1, "logprobs": 1}),
        json.dumps({"prompt": "Hi", "temprature": 1}),
        json.dumps({"messages": [{"role": "user", "content": " a" * 600}]}),
        "  ",
    ]
    (tmp_path / "in").write_bytes("\r\n".join(lines).encode(encoding))
    result = run(
        "batch", quick.path, tmp_path / "in", "-o", tmp_path / "out", "--progress", *GREEDY
    )
    first, broken, text, typo, long = rows = records(tmp_path / "out")
    assert [row["line"] for row in rows] == [1, 3, 4, 5, 6]
    assert (first["id"], "Paris" in first["text"], text["text"]) == ("é", True, " Paris")
    assert "not JSON" in broken["error"]
    assert "temprature" in typo["error"]
    assert "context holds 512" in long["error"]
    assert "5/5" in result.stderr
    assert "3 with an error" in result.stderr


def test_batch_resumes_after_a_kill(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text(
        "".join(
            json.dumps({"id": i, "text": [i % 128], "max_tokens": 9}) + "\n" for i in range(1500)
        )
    )
    arguments = ["batch", tiny_path("llama"), source, "-o", out]
    with subprocess.Popen([sys.executable, "-m", "llamabind", *arguments]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 5000):
            time.sleep(0.005)
        process.kill()
    before = out.read_bytes()
    assert 0 < before.count(b"\n") < 1500
    out.write_bytes(before + b'{"line": 9')
    assert run(*arguments).exit_code == 0
    assert [row["id"] for row in records(out)] == list(range(1500))
    assert out.read_bytes().startswith(before)

    finished = out.read_bytes()
    source.write_text('{"text": [1]}\n')
    assert "does not answer this input" in run(*arguments).stderr
    assert out.read_bytes() == finished


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--cpu-experts"], {"cpu_experts": True}),
        (["--cpu-experts", "3", "--gpu-layers", "0"], {"cpu_experts": 3, "gpu_layers": 0}),
        (["--kv-type", "q8_0", "--projector", "auto"], {"kv_type": "q8_0", "projector": "auto"}),
    ],
)
def test_placement_flags_reach_the_engine(flags, expected, tmp_path, monkeypatch):
    seen, engine, path = [], lb.Engine, tiny_path("llama")
    monkeypatch.setattr(lb, "Engine", lambda model, **k: seen.append(k) or engine(model, **k))
    monkeypatch.setattr("llamabind.server.create_app", lambda specs, **_: seen.append(specs["m"]))
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: None)
    (tmp_path / "in").write_text('{"text": [1], "max_tokens": 1}')
    run("chat", *flags, path, "Hello", "-n", 1)
    assert run("batch", *flags, path, tmp_path / "in", "-o", tmp_path / "out").exit_code == 0
    assert run("serve", *flags, f"m={path}").exit_code == 0
    assert [{key: options[key] for key in expected} for options in seen] == [expected] * 3


def test_batch_does_not_resume_the_answers_of_a_nearly_equal_model(tmp_path):
    checkpoints.make(tmp_path)
    original = lb.convert(tmp_path, tmp_path / "m.gguf", quantize="F32")
    [rows] = [t.data.copy() for t in gguf.GGUFReader(original).tensors if "embd" in t.name]
    rows[100] += 1  # which the fingerprint does not sample
    changes = {
        "same": {"metadata": {"general.name": "Another name"}},
        "row": {"tensors": {"token_embd.weight": rows}},
        "rope": {"metadata": {"llama.rope.freq_base": 123.0}},
        "sampling": {"metadata": {"general.sampling.temp": 0.1}},
    }
    (tmp_path / "in").write_text('{"text": "Hi"}\n')
    arguments = tmp_path / "in", "-o", tmp_path / "out", "-n", 1
    assert run("batch", original, *arguments).exit_code == 0
    for name, change in changes.items():
        done = run("batch", rewrite_gguf(original, tmp_path / f"{name}.gguf", **change), *arguments)
        assert ("another model" in done.output) == (name != "same"), name
