import os
import shutil
import signal
import threading
from collections import namedtuple

import gguf
import pytest

import llamabind as lb
from llamabind.engine.cache.folder import PrefixFolder
from llamabind.files.header import fingerprint, read_model
from tests.engine.cache.test_prefix_cache import cached, model, start  # noqa: F401
from tests.engine.cache.test_ram import crowd_out, prompt
from tests.support import SMOL, rewrite_gguf, run_python, tiny_path, until


def leave(source, folder, *seeds, **options):
    with lb.Engine(source, n_ctx=512, cache_dir=folder, **options) as llm:
        crowd_out(llm, seeds)
    return sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)


def test_a_new_engine_starts_warm(model, tmp_path):  # noqa: F811
    with lb.Engine(model, n_ctx=512, cache_dir=tmp_path) as llm:
        first = start(llm, prompt(0)).result()
    for following, least in [([*first.tokens, 1, 2], 150 + 39), ([], 149), ([1, 2], 149)]:
        with lb.Engine(model, n_ctx=512, cache_dir=tmp_path) as llm:
            assert cached(llm, model, prompt(0) + following, max_tokens=3) >= least
            assert llm.stats().disk_hits == 1
            assert llm.stats().disk_bytes > 0


def test_a_script_that_never_closes_leaves_its_prefix(tmp_path):
    code = """
    llm = lb.Engine(sys.argv[1], n_ctx=512, cache_dir=sys.argv[2])
    print(llm.generate(range(1000, 1100), max_tokens=1).result().usage.cached_tokens)
    """
    assert [run_python(code, f"{SMOL}:Q8_0", tmp_path) for _ in range(2)] == ["0", "99"]


@pytest.mark.posix
def test_a_child_comes_back_warm_from_a_kill_and_from_a_close(quick, tmp_path):
    def reused(llm, first):
        return llm.generate(range(first, first + 100), max_tokens=1).result().usage.cached_tokens

    with lb.IsolatedEngine(quick.path, n_ctx=512, cache_dir=tmp_path) as llm:
        reused(llm, 1000)
        until(lambda: llm.stats().disk_bytes)
        os.kill(llm.pid, signal.SIGKILL)
        assert [reused(llm, 1000), reused(llm, 2000)] == [99, 0]
    with lb.Engine(quick, n_ctx=512, cache_dir=tmp_path) as llm:
        assert reused(llm, 2000) == 99


def test_two_engines_share_the_folder_but_not_their_scopes(tiny, tmp_path):
    with lb.Engine(tiny, cache_dir=tmp_path) as a, lb.Engine(tiny, cache_dir=tmp_path) as b:
        start(a, prompt(1), cache=False).result()
        start(a, prompt(0), cache="ann").result()
        until(lambda: a.stats().disk_bytes)
        assert len(list(tmp_path.iterdir())) == 1
        found = [cached(b, tiny, prompt(0), cache=scope) for scope in ("bob", False, True, "ann")]
        assert found == [0, 0, 0, 149]


@pytest.mark.posix
def test_files_are_private(tiny, tmp_path):
    [file] = leave(tiny, tmp_path / "new", 0)
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_folder_is_bounded_and_others_files_stay(tiny, tmp_path):
    [first] = leave(tiny, tmp_path, 0)
    limit = int(2.5 * first.stat().st_size)
    leave(tiny, tmp_path, 1, cache_disk=limit)
    leave(tiny, tmp_path, 0, cache_disk=limit)  # reading it makes it the latest
    (tmp_path / "notes.prefix").write_text("mine")
    abandoned = tmp_path / f".llamabind-{'0' * 16}.tmp"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    left = leave(tiny, tmp_path, 2, cache_disk=limit)
    assert len(left) == 3
    assert {first, tmp_path / "notes.prefix"} < set(left)


def test_a_growing_chat_keeps_one_file(tiny, tmp_path):
    for length in (70, 140, 210):
        with lb.Engine(tiny, cache_dir=tmp_path) as llm:
            llm.generate(prompt(0, 210)[:length], max_tokens=1).result()
    assert len(list(tmp_path.iterdir())) == 1


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: flipped(data, len(data) // 2),
        lambda data: flipped(data, 15),
        lambda data: data.replace(b'"sequences": [[', b'"sequences": {[', 1),
        lambda data: data.replace(b'"checkpoints": []', b'"checkpoints": 77', 1),
        lambda data: bytes(len(data)),
    ],
)
def test_damage_costs_only_the_time(tiny, tmp_path, damage):
    [file] = leave(tiny, tmp_path, 0)
    file.write_bytes(damage(file.read_bytes()))
    for expected in (0, 149):
        with lb.Engine(tiny, cache_dir=tmp_path) as llm:
            assert cached(llm, tiny, prompt(0)) == expected
    assert not file.exists()


def test_another_models_or_settings_file_is_not_used(tiny, tmp_path):
    [ours] = leave(tiny, tmp_path / "cache", 0)
    stretched = rewrite_gguf(tiny.path, tmp_path / "m.gguf", {"llama.rope.freq_base": 500.0})
    for source, options in [(stretched, {}), (tiny.path, {"kv_type": "f32"})]:
        with lb.Engine(source, cache_dir=ours.parent, **options) as llm:
            assert start(llm, prompt(0)).result().usage.cached_tokens == 0
    [foreign] = leave(tiny_path("mamba"), tmp_path / "other", 0)
    foreign.replace(ours)
    with lb.Engine(tiny, cache_dir=ours.parent) as llm:
        assert cached(llm, tiny, prompt(0)) == 0


def test_a_full_or_vanished_folder_costs_only_the_time(tiny, tmp_path, monkeypatch, caplog):
    leave(tiny, folder := tmp_path / "cache", 0)
    with lb.Engine(tiny, cache_dir=folder) as llm:
        shutil.rmtree(folder)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Disk", "free")(0))
        assert [cached(llm, tiny, prompt(seed)) for seed in (0, 1)] == [0, 0]
    assert caplog.text.count("the disk is nearly full") == 1
    assert not list(folder.iterdir())


def test_streams_do_not_wait_for_the_disk(tiny, tmp_path, monkeypatch):
    leave(tiny, tmp_path, 0)
    stuck, freed = set(), threading.Event()

    def stall(name):
        real = getattr(PrefixFolder, name)
        monkeypatch.setattr(
            PrefixFolder, name, lambda *a: (stuck.add(name), freed.wait(20), real(*a))[2]
        )

    stall("read")
    stall("write")
    with lb.Engine(tiny, n_ctx=1024, cache_dir=tmp_path) as llm:
        waiting, cancelled = start(llm, prompt(0)), start(llm, prompt(0))
        start(llm, prompt(1)).result()
        until(lambda: stuck == {"read", "write"})
        cancelled.cancel()
        assert len(start(llm, prompt(2)).result().tokens) == 40
        assert not waiting.done
        freed.set()
        assert waiting.result().usage.cached_tokens == 149


def test_a_folder_that_cannot_be_made_is_refused(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(lb.InvalidInputError, match="cache_dir"):
        lb.Engine(tiny, cache_dir=tmp_path / "file")


def test_fine_tunes_that_differ_in_one_row_share_nothing(tmp_path):
    [rows] = [t.data for t in gguf.GGUFReader(tiny_path("llama")).tensors if "token_embd" in t.name]
    changed = rows.copy()
    changed[len(rows) // 4] += 1
    first, second, copy = (
        rewrite_gguf(tiny_path("llama"), tmp_path / f"{i}.gguf", {}, {"token_embd.weight": data})
        for i, data in enumerate([rows, changed, rows])
    )
    assert fingerprint(read_model(first)) == fingerprint(read_model(second))
    leave(first, folder := tmp_path / "cache", 0)
    for path, hits in [(second, 0), (copy, 1), (first, 1)]:
        with lb.Engine(path, n_ctx=512, cache_dir=folder) as llm:
            llm.generate(prompt(0), max_tokens=1).result()
            assert llm.stats().disk_hits == hits


def test_the_oldest_go_when_the_disk_is_full(tiny, tmp_path, monkeypatch):
    old = leave(tiny, tmp_path, 0, 1, 2)
    capacity = 4.5 * old[0].stat().st_size

    def disk_usage(path):
        used = sum(file.stat().st_size for file in tmp_path.iterdir())
        return namedtuple("Disk", "free")(capacity - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    now = leave(tiny, tmp_path, 3)
    assert (now[:2], len(now)) == (old[1:], 3)


def test_a_file_that_is_overwritten_after_its_check_is_harmless(tmp_path):
    [file] = leave(tiny_path("llama"), tmp_path, 0)
    code = """
        from pathlib import Path
        from llamabind.backend import statefile
        _, [blob, *_] = statefile._parse(Path(sys.argv[1]))
        before = blob.sum()
        os.truncate(sys.argv[1], 0)
        print(blob.sum() == before)
    """
    assert run_python(code, file) == "True"
