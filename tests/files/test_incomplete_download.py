"""Zeros that an unfinished download leaves are refused, and a model's own zeros are not."""

import os

import gguf
import numpy as np
import pytest

import llamabind as lb
from tests import checkpoints
from tests.support import rewrite_gguf, tiny_path

TINY = tiny_path("llama")
DAMAGED = "is damaged: it has zeros where the weights of .* download it again"


def zeroed(source, target, start, end):
    """A copy with zeros between two fractions of its size, in whole pages."""
    data = bytearray(source.read_bytes())
    first = int(len(data) * start) // 4096 * 4096
    last = len(data) if end == 1 else int(len(data) * end) // 4096 * 4096
    data[first:last] = bytes(last - first)
    target.write_bytes(data)
    return target


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def write(path, architecture, strings, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in strings.items():
        writer.add_string(key, value)
    for name, data in tensors.items():
        writer.add_tensor(name, data.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapter(path, b_scale):
    random, tensors = np.random.default_rng(0), {}
    for name, weight in tensors_of(TINY).items():
        if name.startswith("blk.") and weight.ndim == 2:
            tensors[f"{name}.lora_a"] = random.normal(size=(8, weight.shape[1]))
            tensors[f"{name}.lora_b"] = b_scale * random.random((len(weight), 8))
    return write(path, "llama", {"general.type": "adapter", "adapter.type": "lora"}, tensors)


PARTS = [(0.99, 1), (0.95, 1), (0.5, 1), (0.4, 0.42), (0.7, 0.71)]


@pytest.mark.parametrize("part", PARTS, ids=str)
@pytest.mark.parametrize("architecture", ["llama", "mamba", "gpt2"])
def test_an_unfinished_download(tmp_path, architecture, part):
    path = zeroed(tiny_path(architecture), tmp_path / "m.gguf", *part)
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.Model(path)


@pytest.mark.parametrize("part", [(0.99, 1), (0.1, 0.11)], ids=str)
def test_an_unfinished_download_of_a_quantized_model(tmp_path, quick, part):
    path = zeroed(quick.path, tmp_path / "m.gguf", *part)
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.Model(path)
    path.unlink()


def test_a_hole_between_the_samples_is_found_where_the_file_system_knows_it(tmp_path, quick):
    data, path = quick.path.read_bytes(), tmp_path / "m.gguf"
    start, end = 5 << 20, (5 << 20) + (32 << 10)
    with path.open("wb", buffering=0) as file:
        file.write(data[:start])
        file.seek(end)
        file.write(data[end:])
        if not hasattr(os, "SEEK_HOLE") or file.seek(0, os.SEEK_HOLE) != start:
            pytest.skip("this file system does not report holes")
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.Model(path)
    path.unlink()


@pytest.mark.parametrize("keep_header", [True, False])
def test_a_shard_of_zeros(tmp_path, keep_header):
    rewrite_gguf(TINY, tmp_path / "m.gguf", split_max_tensors=20)
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    kept = gguf.GGUFReader(second).data_offset if keep_header else 0
    data = second.read_bytes()
    second.write_bytes(data[:kept].ljust(len(data), b"\0"))
    with pytest.raises(lb.ModelLoadError, match=f"{second.name} is damaged.*zeros"):
        lb.Model(first)


@pytest.mark.parametrize("start", [0.5, 0.6, 0.7, 0.8])
def test_an_unfinished_adapter(tmp_path, start):
    path = zeroed(adapter(tmp_path / "a.gguf", 1), tmp_path / "cut.gguf", start, 1)
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.Model(TINY, adapters={"a": path})


def test_an_unfinished_projector(tmp_path):
    tensors = {"mm.0.weight": np.random.default_rng(0).normal(size=(300, 300))}
    path = zeroed(write(tmp_path / "p.gguf", "clip", {}, tensors), tmp_path / "cut.gguf", 0.9, 1)
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.Model(TINY, projector=path)


def test_an_unfinished_download_is_not_quantized(tmp_path):
    checkpoints.make(tmp_path / "model")
    whole = lb.convert(tmp_path / "model", tmp_path / "m.gguf", quantize="F32")
    path = zeroed(whole, tmp_path / "cut.gguf", 0.5, 1)
    with pytest.raises(lb.ModelLoadError, match=DAMAGED):
        lb.convert(path, tmp_path / "q.gguf", quantize="Q8_0")


def test_what_reads_no_weights_still_works(tmp_path):
    path = zeroed(TINY, tmp_path / "m.gguf", 0.5, 1)
    assert lb.inspect(path).architecture == "llama"
    lb.Model(path, vocab_only=True).close()


def padding_rows(matrix):
    matrix[len(matrix) // 2 :] = 0


def padding_columns_and_rows(matrix):
    matrix[:, -24:] = 0
    padding_rows(matrix)


def leading_rows_and_columns(matrix):
    matrix[:, :24] = 0
    matrix[: len(matrix) // 2] = 0


def all_zeros(matrix):
    matrix[...] = 0


def diagonal(matrix):
    matrix[...] = np.eye(*matrix.shape)


def triangle(matrix):
    matrix[...] = np.triu(matrix, matrix.shape[1] // 2)


def pruned_with_padding(matrix):
    matrix[np.abs(matrix) < np.median(np.abs(matrix))] = 0
    padding_rows(matrix)


@pytest.mark.parametrize(
    "change",
    [
        *(padding_rows, padding_columns_and_rows, leading_rows_and_columns),
        *(all_zeros, diagonal, triangle, pruned_with_padding),
    ],
)
def test_a_model_may_have_zeros_of_its_own(tmp_path, change):
    tensors = tensors_of(TINY)
    for name, data in tensors.items():
        if data.ndim == 2:
            change(data)
        elif name.endswith(".bias"):
            data[...] = 0
    lb.Model(rewrite_gguf(TINY, tmp_path / "m.gguf", tensors=tensors)).close()


def test_a_norm_of_zeros_among_other_weights(tmp_path):
    zeros = {name: 0 * data for name, data in tensors_of(TINY).items() if "blk.1.ffn_norm" in name}
    assert zeros
    lb.Model(rewrite_gguf(TINY, tmp_path / "m.gguf", tensors=zeros)).close()


def test_an_untrained_adapter(tmp_path):
    lb.Model(TINY, adapters={"a": adapter(tmp_path / "a.gguf", 0)}).close()
