"""Which of a folder's files are taken for the model and for its projector."""

import shutil

import pytest

import llamabind as lb
from llamabind.files import file_selection
from llamabind.files.source import locate
from tests.support import rewrite_gguf, tiny_path, vocab_path

TINY = tiny_path("llama")
GENERIC = "mmproj-model-f16"


def fill(folder, *names):
    for name in names:
        shutil.copy(TINY, folder / f"{name}.gguf")


def projector_of(source):
    path = locate(source).projector(None)
    return path and path.name.removesuffix(".gguf")


@pytest.mark.parametrize(
    ("model", "beside", "chosen"),
    [
        ("vl-tuned.Q8_0", "vl-tuned.mmproj-f16 vl.mmproj-Q8_0", "vl-tuned.mmproj-f16"),
        ("vl.F16", "vl-tuned.mmproj-f16 vl.mmproj-Q8_0", "vl.mmproj-Q8_0"),
        ("vl-tuned.Q8_0", "vl.Q8_0 vl.mmproj-Q8_0", None),
        ("vl-tuned.Q8_0", "mmproj-Q8_0 mmproj-VL_Tuned-BF16", "mmproj-VL_Tuned-BF16"),
        ("vl-UD-Q4_K_XL", "mmproj-vl-F16 other-Q8_0", "mmproj-vl-F16"),
        ("vl-7b.i1-IQ4_XS", "vl-7b.mmproj-f16 vl-72b.mmproj-f16", "vl-7b.mmproj-f16"),
        ("vl-1.5B-Q8_0", "mmproj-vl-15B-Q8_0 mmproj-vl-1_5B-f16", "mmproj-vl-1_5B-f16"),
        ("vl-Q4_K_M", f"vl-Q8_0 {GENERIC}", GENERIC),
        ("vl-Q4_K_M", f"other-Q8_0 {GENERIC}", None),
        ("vl-Q4_K_M", f"other-Q8_0 mmproj-other-f16 {GENERIC}", GENERIC),
        ("ggml-model-q4_k", GENERIC, GENERIC),
        ("vl-Q4_K_M", "._mmproj-vl-Q4_K_M mmproj-vl-f16", "mmproj-vl-f16"),
    ],
)
def test_a_model_gets_its_own_projector_or_none(tmp_path, model, beside, chosen):
    fill(tmp_path, model, *beside.split())
    assert projector_of(tmp_path / f"{model}.gguf") == chosen
    assert projector_of(f"{tmp_path}:{model}.gguf") == chosen


def test_only_a_repository_vouches_for_a_projector_of_another_name(tmp_path):
    fill(tmp_path, "vl-tuned.Q8_0", "vl.mmproj-f16")
    assert projector_of(tmp_path / "vl-tuned.Q8_0.gguf") is None
    assert projector_of(tmp_path) == "vl.mmproj-f16"
    published = ["m-Quality.gguf", "m-Compact.gguf", "mmproj-F16.gguf"]
    assert file_selection.projector(published, published[0], bool) == "mmproj-F16.gguf"


@pytest.mark.parametrize(("stated", "chosen"), [("VL 2B", GENERIC), ("Other 2B", None)])
def test_headers_say_whose_a_generic_projector_is(tmp_path, stated, chosen):
    model = rewrite_gguf(TINY, tmp_path / "m.gguf", {"general.name": "Vl-2b"})
    rewrite_gguf(TINY, tmp_path / "wider.gguf", {"llama.embedding_length": 4096})
    header = {"general.type": "mmproj", "general.name": stated}
    rewrite_gguf(TINY, tmp_path / f"{GENERIC}.gguf", header)
    assert projector_of(model) == chosen


def test_the_files_that_macos_adds_are_not_models(tmp_path):
    fill(tmp_path, "m-Q4_K_M")
    (tmp_path / ".AppleDouble").mkdir()
    for name in ("._m-Q4_K_M.gguf", ".AppleDouble/m-Q4_K_M.gguf"):
        (tmp_path / name).write_bytes(b"\0\5\26\7" + bytes(100))
    for source in (tmp_path, f"{tmp_path}:Q4_K_M"):
        assert lb.inspect(source).path == tmp_path / "m-Q4_K_M.gguf"


@pytest.mark.parametrize("source", ["s3://bucket/m.gguf", "gs://bucket/m", "file:///m.gguf"])
def test_other_addresses_are_not_taken_for_hub_names(source):
    with pytest.raises(lb.ModelLoadError, match=":// address is not supported"):
        lb.Model(source)


@pytest.mark.checkout
def test_a_missing_pre_tokenizer_is_reported(caplog):
    def warnings(path):
        caplog.clear()
        lb.Model(path, vocab_only=True).close()
        ours = any(r.name == "llamabind" and "degraded" in r.message for r in caplog.records)
        return ours, "QUALITY WILL BE DEGRADED" in caplog.text

    # This file names none, and llama.cpp's own log is the reference.
    assert warnings(vocab_path("gpt-neox")) == (True, True)
    assert warnings(vocab_path("gpt-2")) == warnings(vocab_path("llama-spm")) == (False, False)
