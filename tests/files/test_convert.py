import hashlib
import json
import subprocess

import gguf
import numpy as np
import pytest

import llamabind as lb
from tests import checkpoints
from tests.support import SMOL, log_softmax, python_command, reference, run_python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMABIND_CACHE", str(tmp_path / "cache"))
    checkpoints.make(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.linux
@pytest.mark.parametrize("case", reference("converted"), ids=lambda case: case["type"])
def test_output_matches_upstreams_converter(smol, tmp_path, case):
    peak = run_python(
        """
        lb.convert(*sys.argv[1:3], quantize=sys.argv[3])
        assert not {"torch", "transformers"} & set(sys.modules)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """,
        SMOL,
        tmp_path / "m.gguf",
        case["type"],
    )
    assert int(peak) * 1024 < (tmp_path / "m.gguf").stat().st_size / 2

    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    tensors = hashlib.sha256()
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        tensors.update(f"{tensor.name} {tensor.tensor_type.name} {tensor.shape.tolist()}".encode())
        tensors.update(tensor.data.tobytes())
    assert tensors.hexdigest() == case["tensors"]
    vocabulary = [reader.fields[f"tokenizer.ggml.{key}"].contents() for key in case["keys"]]
    assert hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest() == case["vocabulary"]


@pytest.mark.parametrize("case", reference("families"), ids=lambda case: case["family"])
def test_each_family_matches_transformers(tmp_path, case):
    checkpoints.make(tmp_path, case["family"], shards=2)
    with lb.Model(lb.convert(tmp_path, tmp_path / "m.gguf")) as model, model.context() as ctx:
        assert [model.tokenize(t, parse_special=True) for t in checkpoints.TEXTS] == case["ids"]
        batch = lb.Batch()
        rows = batch.add(case["tokens"][:-1], logits="all")
        ctx.decode(batch)
        ours = [log_softmax(ctx.logits(row))[case["tokens"][row + 1]] for row in rows]
    np.testing.assert_allclose(ours, case["logprobs"], atol=0.01)


def test_quantization(folder, tmp_path):
    direct = lb.convert(folder, tmp_path / "a.gguf", quantize="q4_0")
    exact = lb.convert(folder, tmp_path / "b.gguf", quantize="F32")
    assert (
        lb.convert(exact, tmp_path / "c.gguf", quantize="Q4_0").read_bytes() == direct.read_bytes()
    )
    with lb.Model(f"{folder}:Q4_0") as model:
        assert model.path.read_bytes() == direct.read_bytes()
        assert model.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    with pytest.raises(lb.InvalidInputError, match="Q4_K_M"):
        lb.convert(folder, tmp_path / "d.gguf", quantize="Q9")
    with pytest.raises(lb.ModelLoadError, match="requantiz"):
        lb.convert(direct, exact, quantize="Q8_0")
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["a.gguf", "b.gguf", "c.gguf"]


def test_racing_processes_convert_once(folder):
    code = """
        from llamabind.files import conversion
        convert = conversion.from_safetensors
        conversion.from_safetensors = lambda *args: (print("converting"), time.sleep(1), convert(*args))
        lb.Model(sys.argv[1]).context().decode([1])
    """
    racers = [
        subprocess.Popen(python_command(code, folder), stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert sorted(racer.communicate()[0] for racer in racers) == ["", "converting\n"]
    assert [racer.returncode for racer in racers] == [0, 0]


def test_a_changed_folder_converts_again(folder):
    assert lb.Model(folder).n_ctx_train == 512
    checkpoints.make(folder, max_position_embeddings=1024)
    assert lb.Model(folder).n_ctx_train == 1024


def test_sha256_is_that_of_the_published_weights(folder):
    lb.Model(folder, sha256=hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest())
    with pytest.raises(lb.ModelLoadError, match=r"model\.safetensors has sha256"):
        lb.Model(folder, sha256="0" * 64)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-4], "truncated"),
        (
            "model.safetensors",
            lambda data: b"version https://git-lfs.github.com/spec/v1",
            "Git LFS",
        ),
        ("model.safetensors", lambda data: data[:-4] + np.float32(1e6).tobytes(), "BF16"),
        ("model.safetensors", lambda _: (2**25).to_bytes(8, "little") + b" " * 2**26, "25 MB"),
        ("config.json", lambda data: data[:-4], "not JSON"),
        ("config.json", lambda data: data.replace(b"hidden_size", b"x"), "hidden_size"),
        ("config.json", lambda data: data.replace(b'"llama3"', b'"longrope"'), "RoPE"),
        ("tokenizer.json", lambda data: data.replace(b"{1,3}", b"{1,4}"), "splits text"),
    ],
)
def test_bad_checkpoints_leave_no_file(folder, tmp_path, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(lb.ModelLoadError, match=message):
        lb.convert(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_missing_safetensors_shard(tmp_path):
    checkpoints.make(tmp_path, shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(lb.ModelLoadError, match="shard is missing"):
        lb.convert(tmp_path, tmp_path / "m.gguf")
