"""`convert` never writes over its own input, or over data that is not an earlier output."""

import os

import gguf
import pytest

import llamabind as lb
from tests import checkpoints, hub
from tests.support import random_projector, run_python


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(folder, source, target):
    before = contents(folder)
    with pytest.raises(lb.InvalidInputError, match="Name another output"):
        lb.convert(source, target, quantize="Q8_0")
    assert contents(folder) == before


@pytest.fixture
def model(tmp_path):
    checkpoints.make(tmp_path / "raw")
    (tmp_path / "gguf").mkdir()
    return lb.convert(tmp_path / "raw", tmp_path / "gguf" / "m.gguf")


@pytest.mark.parametrize("link", [None, os.link, pytest.param(os.symlink, marks=pytest.mark.posix)])
def test_a_gguf_under_any_name(model, tmp_path, link):
    target = tmp_path / "raw" / ".." / "gguf" / "m.gguf"
    if link:
        link(model, target := tmp_path / "link.gguf")
    assert_refused(tmp_path, model, target)
    assert_refused(tmp_path, model.parent, target)


def test_each_file_of_a_checkpoint(model, tmp_path):
    for path in (tmp_path / "raw").iterdir():
        assert_refused(tmp_path, tmp_path / "raw", path)
    assert_refused(tmp_path, model, tmp_path / "raw" / "model.safetensors")


def test_each_shard(model, tmp_path):
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(tmp_path / "s.gguf", "llama", split_max_tensors=15)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, *others = sorted(tmp_path.glob("s-*.gguf"))
    assert others
    for shard in others:
        assert_refused(tmp_path, first, shard)
        assert_refused(tmp_path, shard, first)


def test_a_projector_and_a_model_never_replace_each_other(model, tmp_path):
    assert_refused(tmp_path, model, random_projector(model.with_name("mmproj-m.gguf"), 64))
    (tmp_path / "raw" / "preprocessor_config.json").write_text("{}")
    model.rename(tmp_path / "mmproj-new.gguf")
    assert_refused(tmp_path, tmp_path / "raw", tmp_path / "new.gguf")


def test_a_download_in_the_hub_s_cache(tmp_path):
    checkpoints.make(tmp_path / "remote" / "acme" / "raw")
    code = """
        import os, pathlib
        lb.convert("acme/raw", "m.gguf")
        [config] = pathlib.Path(sys.argv[1]).rglob("snapshots/*/config.json")
        try:
            lb.convert("acme/raw", config.resolve())
        except lb.InvalidInputError:
            print(config.read_text()[0])
    """
    with hub.serve(tmp_path / "remote") as server:
        assert run_python(code, server.env["HF_HOME"], env=server.env, cwd=tmp_path) == "{"


def test_an_earlier_output_is_replaced(model, tmp_path):
    before = model.read_bytes()
    assert lb.convert(tmp_path / "raw", model, quantize="Q8_0").read_bytes() != before


def test_a_path_through_a_missing_folder(model, tmp_path):
    assert_refused(tmp_path, model, model.parent / "missing" / ".." / model.name)


def test_a_new_safetensors_file_is_not_written(model, tmp_path):
    assert_refused(tmp_path, tmp_path / "raw", tmp_path / "raw" / "new.safetensors")


def test_a_folder_is_converted_from_its_checkpoint_and_not_from_an_earlier_output(tmp_path, caplog):
    checkpoints.make(folder := tmp_path / "raw")
    inside = lb.convert(folder, folder / "m.gguf")
    assert (lb.inspect(folder).path, caplog.text) == (inside, "")
    checkpoints.make(folder, max_position_embeddings=300)
    os.utime(inside, (0, 0))
    assert lb.inspect(lb.convert(folder, tmp_path / "q.gguf", quantize="Q8_0")).n_ctx_train == 300
    assert (lb.inspect(f"{folder}:m.gguf").path, caplog.text) == (inside, "")
    assert lb.inspect(folder).path == inside
    assert "is older than the checkpoint" in caplog.text
    assert lb.inspect(lb.convert(folder, inside)).n_ctx_train == 300
    for _ in range(2):
        assert (
            lb.inspect(lb.convert(f"{folder}:Q8_0", folder / "m-Q8_0.gguf")).quantization == "Q8_0"
        )
