"""A header with impossible values is an error, and the process lives."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

import llamabind as lb
from tests import checkpoints, tiny
from tests.support import ROOT, rewrite_gguf, run_python, tiny_path

TINY = {
    "dense": tiny_path("llama"),
    "window": tiny_path("gemma2"),
    "recurrent": tiny_path("mamba"),
    "hybrid": tiny_path("qwen35"),
    "convolution": tiny_path("lfm2"),
    "experts": tiny_path("llama", "moe"),
}
CONVERTED = ["qwen2", "mistral"]  # a tokenizer of each kind
REFUSAL = """
    try:
        with lb.Model(sys.argv[1], device="cpu") as model, model.context(threads=1) as ctx:
            ctx.decode([1, 2, 3])
    except lb.ModelLoadError as error:
        print(error)
    with lb.Model(sys.argv[2], device="cpu") as model, model.context(threads=1) as ctx:
        ctx.decode([1, 2, 3])
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = dict(TINY)
    for family in CONVERTED:
        folder = tmp_path_factory.mktemp(family)
        checkpoints.make(folder, family)
        paths[family] = lb.convert(folder, folder / "m.gguf")
    return paths


def refusal(path):
    """The ModelLoadError's message, from a process that then runs an intact model."""
    return run_python(REFUSAL, path, TINY["dense"])


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("dense", {"llama.block_count": 1 << 20}, "n_layer_all"),
        ("qwen2", {"qwen2.attention.head_count": 5}, "cannot use these values"),
        ("qwen2", {"qwen2.attention.key_length": 1 << 20}, "n_embd_head"),
        ("qwen2", {"qwen2.attention.head_count": 0}, "head_count is 0"),
        ("qwen2", {"qwen2.attention.head_count_kv": 0}, "head_count_kv is 0"),
        ("window", {"gemma2.rope.dimension_count": 4096}, "cannot rotate 4096"),
        ("hybrid", {"qwen35.rope.dimension_count": 0}, "rotates no dimensions"),
        ("convolution", {"lfm2.rope.dimension_count_swa": 0}, "rotates no dimensions"),
        ("dense", {"llama.attention.layer_norm_rms_epsilon": -1e-5}, "epsilon is negative"),
    ],
)
def test_impossible_values(tmp_path, models, name, metadata, message):
    said = refusal(rewrite_gguf(models[name], tmp_path / "m.gguf", metadata))
    assert message in said
    assert "download or convert it again" in said.lower()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("output_norm.weight", np.float16),
        ("token_embd.weight", np.int8),
        ("blk.0.ffn_up.weight", np.int32),
    ],
)
def test_a_type_that_no_kernel_takes(tmp_path, models, name, dtype):
    data = next(t.data for t in gguf.GGUFReader(models["mistral"]).tensors if t.name == name)
    path = rewrite_gguf(models["mistral"], tmp_path / "m.gguf", tensors={name: data.astype(dtype)})
    assert f"{name} has type" in refusal(path)


def test_an_estimate_blames_the_file(tmp_path, models):
    path = rewrite_gguf(models["qwen2"], tmp_path / "m.gguf", {"qwen2.attention.head_count": 5})
    code = """
        try:
            lb.estimate(sys.argv[1])
        except lb.ModelLoadError as error:
            print(error)
    """
    assert "may be damaged" in run_python(code, path)


def test_options_that_an_intact_file_cannot_take_are_not_blamed_on_it(models):
    with lb.Model(models["qwen2"]) as model, pytest.raises(lb.InvalidInputError, match="options"):
        model.context(kv_type="q8_0")  # its heads are smaller than a block


@pytest.mark.linux
def test_a_thread_pool_that_cannot_start():
    code = """
        import resource
        model = lb.Model(sys.argv[1], device="cpu")
        model.context(n_ctx=256, threads=1).close()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20), resource.RLIM_INFINITY))
        before = len(os.listdir("/proc/self/task"))
        try:
            model.context(n_ctx=256, threads=512)  # their stacks do not fit
        except lb.BackendError as error:
            print(error)
        while len(os.listdir("/proc/self/task")) > before:  # a joined thread is listed briefly
            time.sleep(0.01)
        with model.context(n_ctx=256, threads=2) as ctx:
            ctx.decode([1, 2, 3])
    """
    assert "Lower threads" in run_python(code, TINY["dense"])


def assert_flips_are_survived(path, count, seed):
    command = [sys.executable, "-m", "tests.files.flips", path, str(count), str(seed)]
    report = json.loads(
        subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    )
    assert report["deaths"] == []
    assert report["counts"]["ModelLoadError"] > 0
    assert report["counts"]["ran"] > 0


@pytest.mark.linux
@pytest.mark.parametrize("name", [*TINY, *CONVERTED])
def test_flipped_bits(models, name):
    assert_flips_are_survived(models[name], 70, seed=1)


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [*TINY, *CONVERTED])
def test_many_flipped_bits(models, name):
    assert_flips_are_survived(models[name], 1000, seed=2)


@pytest.mark.checkout
def test_a_sliding_window_of_zero_where_it_would_abort(tmp_path):
    paths = tiny.generate(ROOT / "build/cpu/test-llama-archs", tmp_path, ("llama4", "afmoe"))
    assert len(paths) >= 2
    for path in paths:
        key = f"{path.stem.partition('-')[0]}.attention.sliding_window"
        assert "sliding_window is 0" in refusal(rewrite_gguf(path, tmp_path / "zero", {key: 0}))
