"""Odd arguments, damaged files and full disks."""

import hashlib
import json
import os
import random
import signal
import struct
import subprocess
import sys

import pytest

import llamabind as lb
from tests import checkpoints, hub
from tests.support import ROOT, python_command, run_python, tiny_path


def test_every_public_call_gives_a_result_or_a_typed_error(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.odd_calls", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    *untyped, last = done.stdout.splitlines()
    assert (done.returncode, untyped) == (0, []), done.stderr[-2000:]
    assert int(last.removeprefix("called ")) > 200


def mutated(value, rng):
    """A JSON value with one part replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        copy, key = (
            value.copy(),
            rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
        )
        copy[key] = mutated(value[key], rng)
        return copy
    return rng.choice(
        [None, True, -1, 0, 3, 2**31, 2**70, 1.5, "", "x", [], [[]], [-5], {}, {"a": 1}]
    )


def fuzz_state(folder):
    """With the checksum made right again, so that the reader behind it is reached."""
    model, rng, refused = lb.Model(tiny_path("gemma2")), random.Random(0), 0
    ctx, llm = model.context(threads=1), lb.Engine(model, threads=1)
    ctx.decode([1, 2, 3])
    llm.generate([1, 2, 3], max_tokens=2).result()
    for save, load in ((ctx.save, ctx.load), (llm.save_cache, llm.load_cache)):
        save(path := folder / "state")
        data = path.read_bytes()
        end = 20 + struct.unpack_from("<Q", data, 12)[0]
        for _ in range(300):
            header = json.dumps(mutated(json.loads(data[20:end]), rng)).encode()
            body = (
                data[:12]
                + struct.pack("<Q", len(header))
                + header
                + data[end : -32 - rng.choice([0, 0, 0, 9])]
            )
            path.unlink()
            path.write_bytes(body + hashlib.sha256(body).digest())
            try:
                load(path)
            except lb.Error:
                refused += 1
            ctx.decode([4])
            ctx.memory.clear()
    return refused


def fuzz_checkpoint(folder):
    rng, refused = random.Random(0), 0
    checkpoints.make(folder)
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ] * 60:
        data = (folder / name).read_bytes()
        start, end = (
            (0, len(data)) if name.endswith("json") else (8, 8 + struct.unpack_from("<Q", data)[0])
        )
        text = json.dumps(mutated(json.loads(data[start:end]), rng)).encode()
        (folder / name).write_bytes(struct.pack("<Q", len(text))[:start] + text + data[end:])
        try:
            with lb.Model(lb.convert(folder, folder / "m.gguf")) as model:
                model.context(n_ctx=256, threads=1).decode(model.tokenize("Hello"))
        except lb.Error:
            refused += 1
        (folder / name).write_bytes(data)
    return refused


@pytest.mark.linux
@pytest.mark.parametrize("fuzz", ["fuzz_state", "fuzz_checkpoint"])
def test_damaged_files_under_a_memory_cap(tmp_path, fuzz):
    code = f"""
        import pathlib, resource, tests.test_robustness as here
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        print(here.{fuzz}(pathlib.Path(sys.argv[1])))
    """
    assert int(run_python(code, tmp_path, cwd=ROOT)) > 50


WRITERS = {
    "save": "ctx = lb.Model(sys.argv[1]).context(); ctx.decode([1] * 99); limit(); ctx.save('old')",
    "convert": "limit(); lb.convert('acme/raw', 'old')",
    "quantize": "limit(); lb.convert(sys.argv[1], 'old', quantize='Q8_0')",
    "download": "limit(); lb.Model('acme/tiny:m.gguf')",
}


@pytest.mark.linux
@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_breaks_off_leaves_the_old_file(tmp_path, writer, killed):
    """A limit on file size stands for the full disk. Its signal, unless ignored, kills mid-write."""
    checkpoints.make(tmp_path / "acme" / "raw")
    (remote := tmp_path / "remote" / "acme" / "tiny").mkdir(parents=True)
    (remote / "m.gguf").symlink_to(tiny_path("llama"))
    (tmp_path / "old").write_text("old")
    code = f"""
        import resource, signal
        def limit():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        try:
            {WRITERS[writer]}
        except lb.Error:
            sys.exit(3)
    """
    with hub.serve(tmp_path / "remote") as server:
        env = os.environ | server.env | {"PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            python_command(code, tiny_path("llama")), cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == (-signal.SIGXFSZ if killed else 3), done.stderr
        assert (tmp_path / "old").read_text() == "old"
        assert killed or not list(tmp_path.glob(".*"))
        for leftover in tmp_path.glob(".*"):
            with pytest.raises(lb.ModelLoadError):
                lb.Model(leftover)
        if writer == "download":
            assert (
                run_python("print(lb.Model('acme/tiny:m.gguf').n_vocab)", env=server.env) == "128"
            )
