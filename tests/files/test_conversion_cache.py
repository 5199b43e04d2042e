"""A cached conversion belongs to the files that it was made from."""

import os
import time
import zlib

import pytest

import llamabind as lb
from llamabind.files import conversion, identity
from llamabind.files.converter import generation_config
from llamabind.files.repository import ModelFolder
from llamabind.files.storage import cache_path
from tests import checkpoints
from tests.files.test_convert import folder  # noqa: F401
from tests.files.test_local import logits


@pytest.fixture
def source(request):
    return request.getfixturevalue("folder")


def edit(path, change):
    """As in Nix or a container image, the size and the modification time stay the same."""
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(changed := change(data))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (changed != data, len(changed)) == (True, len(data))


def content(path):
    return lb.inspect(path).path.read_bytes()


CHANGES = {
    "model.safetensors": lambda data: data[:-400] + bytes(4) + data[-396:],
    "config.json": lambda data: data.replace(b"1000.0", b"5000.0"),
    "tokenizer.json": lambda data: data.replace(b'"o r"', b'"o x"').replace(b'"or"', b'"ox"'),
    "tokenizer_config.json": lambda data: data.replace(b'"<|end|>"', b'"<unk>"  '),
    "chat_template.jinja": lambda data: data.replace(b"A", b"B"),
    "generation_config.json": lambda data: data.replace(b"0.5", b"0.7"),
}


def add_optional_files(source):
    (source / "chat_template.jinja").write_text("A{{ messages[0].content }}")
    (source / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')


@pytest.mark.parametrize("name", CHANGES)
def test_each_changed_input_is_converted_again(source, tmp_path, name):
    add_optional_files(source)
    before = content(source)
    edit(source / name, CHANGES[name])
    assert before != content(source) == lb.convert(source, tmp_path / "fresh.gguf").read_bytes()


@pytest.mark.parametrize(
    "name", ["vocab.txt", "merges.txt", "tokenizer.model", "1_Pooling/config.json"]
)
def test_other_families_files_count_too(source, name):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text("[1]")
    before = lb.inspect(source).path
    edit(source / name, lambda data: b"[2]")
    assert lb.inspect(source).path != before


def test_what_is_not_read_or_not_changed_converts_nothing(source):
    before = lb.inspect(source).path
    (source / "notes.txt").write_text("Better than the last run.")
    (source / "._config.json").write_bytes(b"\0\5\26\7")
    checkpoints.make(source / "checkpoint-500")
    checkpoints.make(source)
    assert lb.inspect(source).path == before


@pytest.mark.posix
def test_a_large_file_is_read_again_only_after_a_write(source, monkeypatch):
    monkeypatch.setattr(identity, "_LARGE", 1)
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 10**10)
    before, blocks = content(source), []
    monkeypatch.setattr(zlib, "crc32", lambda data, crc=zlib.crc32: blocks.append(1) or crc(data))
    assert (content(source), blocks) == (before, [])
    edit(source / "model.safetensors", CHANGES["model.safetensors"])
    assert content(source) != before


def test_a_folder_that_changes_during_its_conversion_leaves_none(source, monkeypatch):
    before, convert = (source / "config.json").read_bytes(), conversion.from_safetensors
    with monkeypatch.context() as patch:
        change = lambda: edit(source / "config.json", CHANGES["config.json"])  # noqa: E731
        patch.setattr(conversion, "from_safetensors", lambda *args: (change(), convert(*args)))
        with pytest.raises(lb.ModelLoadError, match="changed while"):
            lb.inspect(source)
    (source / "config.json").write_bytes(before)
    assert lb.inspect(source).metadata["llama.rope.freq_base"] == 1000


def converted_by_version_3(source):
    """Put a conversion where that version did."""
    files = [
        f for f in ModelFolder(source).files if f.endswith((".json", ".jinja", ".safetensors"))
    ]
    facts = [(f, (source / f).stat().st_size, (source / f).stat().st_mtime_ns) for f in files]
    path = cache_path("models", "model-F16.gguf", 3, (str(source.resolve()), facts), "F16")
    path.parent.mkdir(parents=True)
    time.sleep(0.02)  # past a tick of the file system's clock
    return lb.convert(source, path)


def test_an_earlier_conversion_is_kept_until_its_source_changes(source):
    earlier = converted_by_version_3(source)
    assert lb.inspect(source).path.samefile(earlier)
    edit(source / "model.safetensors", CHANGES["model.safetensors"])
    assert content(source) != earlier.read_bytes()


def test_an_earlier_conversion_that_lacks_something_is_made_again(source, monkeypatch, tmp_path):
    earlier = converted_by_version_3(source)
    with lb.Model(earlier) as model, model.context() as ctx:
        ctx.decode([1, 2, 3])
        ctx.save(tmp_path / "state")
    monkeypatch.setattr(generation_config, "changed_since", lambda checkpoint, version: True)
    with lb.Model(source) as model, model.context() as ctx:
        assert not model.path.samefile(earlier)
        ctx.load(tmp_path / "state")
        assert (ctx._held.cached, ctx.logits().tolist()) == ([3], logits(earlier))


def test_an_earlier_conversion_does_not_hide_that_the_source_broke(source):
    earlier = converted_by_version_3(source)
    edit(source / "config.json", lambda data: data.replace(b"hidden_size", b"xxxxxx_size"))
    with pytest.raises(lb.ModelLoadError, match="hidden_size") as caught:
        lb.inspect(source)
    assert str(earlier) in str(caught.value)


@pytest.mark.parametrize("architecture", ["MPNetModel", "WhisperForConditionalGeneration"])
def test_no_gguf_is_suggested_for_what_llama_cpp_cannot_run(source, architecture):
    checkpoints.make(source, architectures=[architecture])
    with pytest.raises(lb.ModelLoadError, match=f"{architecture}, is not supported") as caught:
        lb.Model(source)
    assert "GGUF" not in str(caught.value)


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": {"quant_method": "awq"}},
        {"architectures": ["WrapperModel"], "llm_config": {"architectures": ["Qwen2ForCausalLM"]}},
    ],
)
def test_a_gguf_is_suggested_for_what_only_the_converter_refuses(source, config):
    checkpoints.make(source, **config)
    with pytest.raises(lb.ModelLoadError, match="Look for a GGUF"):
        lb.Model(source)
