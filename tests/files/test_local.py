import hashlib
import shutil
import sys
from pathlib import Path

import pytest

import llamabind as lb
from tests.support import rewrite_gguf, tiny_path

TINY = tiny_path("llama")


def logits(source, **options):
    with lb.Model(source, **options) as model, model.context() as ctx:
        ctx.decode([1, 2, 3])
        return ctx.logits().tolist()


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def shards(tmp_path):
    rewrite_gguf(TINY, tmp_path / "m.gguf", split_max_tensors=20)
    paths = sorted(tmp_path.glob("*.gguf"))
    assert len(paths) > 1
    return paths


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (TINY.read_bytes()[:2], "truncated"),
        (TINY.read_bytes()[:300], "truncated"),
        (TINY.read_bytes()[:-1000], "is truncated: it has"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF"),
    ],
    ids=["empty", "magic", "header", "weights", "lfs", "html"],
)
def test_bad_files_say_what_they_are(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(lb.ModelLoadError, match=message):
        lb.Model(tmp_path / "m.gguf")


def test_an_unknown_architecture(tmp_path):
    path = rewrite_gguf(TINY, tmp_path / "m.gguf", {"general.architecture": "future9"})
    with pytest.raises(lb.ModelLoadError, match="unknown architecture, 'future9'"):
        lb.Model(path)


def test_a_failure_carries_the_native_reason(tmp_path):
    path = rewrite_gguf(TINY, tmp_path / "m.gguf", tensors={"output_norm.weight": None})
    with pytest.raises(lb.ModelLoadError, match=r"output_norm\.weight"):
        lb.Model(path)


@pytest.mark.parametrize("source", ["models/absent.gguf", Path("owner/repo"), "./absent"])
def test_a_missing_path_is_not_tried_on_the_hub(source):
    with pytest.raises(lb.ModelLoadError, match="does not exist"):
        lb.Model(source)


def test_unusual_paths(tmp_path):
    only_on_linux = ["a:b/m:Q8_0.gguf", "latin-\udce9/model"] if sys.platform == "linux" else []
    for name in ("Zoë 測試/m.gguf", *only_on_linux):
        (tmp_path / name).parent.mkdir()
        shutil.copy(TINY, tmp_path / name)
        assert logits(str(tmp_path / name)) == logits(TINY)


def test_any_shard_opens_a_split_model(shards):
    assert logits(shards[-1]) == logits(shards[0].parent) == logits(TINY)


def test_a_missing_shard(shards):
    shards[1].unlink()
    with pytest.raises(lb.ModelLoadError, match=f"shard is missing: {shards[1].name}"):
        lb.Model(shards[0])
    with pytest.raises(lb.ModelLoadError, match="Shards are missing or misnamed"):
        lb.Model(shards[0].rename(shards[0].with_name("m.gguf")))


def test_sha256(shards):
    assert logits(TINY, sha256=digest(TINY).upper()) == logits(
        shards[0], sha256=list(map(digest, shards))
    )
    with pytest.raises(lb.ModelLoadError, match=f"has sha256 {digest(TINY)}"):
        lb.Model(TINY, sha256="0" * 64)
    with pytest.raises(lb.InvalidInputError, match="must list"):
        lb.Model(shards[0], sha256=digest(shards[0]))


def test_a_revision_is_refused_for_a_path():
    with pytest.raises(lb.InvalidInputError, match="hub names"):
        lb.Model(TINY, revision="main")


def test_metadata_is_typed(quick):
    assert quick.metadata["general.architecture"] == "llama"
    assert quick.metadata["llama.block_count"] == 30
    assert quick.metadata["tokenizer.ggml.add_bos_token"] is False
    assert (quick.n_vocab, quick.n_ctx_train, quick.device) == (49152, 8192, "cpu")
