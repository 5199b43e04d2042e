"""A GPU against the CPU. `make gpu-check` runs these, and names the device.

The printed figures go into the report.
"""

import json
import os
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import llamabind as lb
from llamabind.backend.settings import MAX_N_CTX, KVType
from llamabind.backend.weights import Weights
from llamabind.runtime import devices
from tests.engine import test_machine
from tests.engine.schedule.test_cache import error_of
from tests.support import MEMORY_KINDS, fresh_logprobs, rpc_workers, run_python, tiny_path

pytestmark = pytest.mark.slow

DEVICE = os.environ.get("LLAMABIND_TEST_DEVICE", "cuda:0")
MODELS = Path(os.environ.get("LLAMABIND_TEST_MODELS", "."))
TOLERANCE = (
    0.1  # for log-probabilities: a GPU multiplies in 16 bits, and rounds activations otherwise
)
PROMPT = np.random.default_rng(0).integers(0, 128, 48).tolist()


@pytest.fixture(scope="module")
def gpu():
    """The options that put a model on the device."""
    if DEVICE == "rpc":
        with rpc_workers(1) as workers:
            yield {"device": "cpu", "rpc": list(workers)}
    else:
        yield {"device": DEVICE}


def on_cpu(path):
    return lb.Model(path, device="cpu")


def path_of(kind):
    return {"wide": MODELS / "wide.gguf", "experts": tiny_path("llama", "moe")}.get(
        kind, tiny_path(kind)
    )


def tolerance_of(kind):
    """Quantized weights round the activations too: two of the CPU's own kernels differ by 0.06."""
    return 3 * TOLERANCE if kind == "wide" else TOLERANCE


def answer(model, **options):
    with lb.Engine(model, n_ctx=512, **options) as llm:
        return llm.generate(PROMPT, max_tokens=6, logprobs=5, ignore_eos=True, seed=0).result()


@pytest.mark.parametrize("kind", [*MEMORY_KINDS, "experts", "wide"])
def test_logits(gpu, kind):
    with lb.Model(path_of(kind), **gpu) as model, on_cpu(model.path) as reference:
        assert "cpu" not in model.layer_devices
        for flash_attention in (None, False):
            result = answer(model, flash_attention=flash_attention)
            error = error_of(reference, PROMPT, result)
            print(f"{kind}, flash_attention={flash_attention}: off by {error:.4f}")
            assert error < tolerance_of(kind)
        # The comparison would have shown a wrong history.
        right, wrong = (fresh_logprobs(reference, p, [1])[0] for p in (PROMPT, PROMPT[-8:]))
        assert np.abs(right - wrong).max() > 10 * TOLERANCE


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_state_machine(gpu, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(test_machine, "TOLERANCE", TOLERANCE)
    examples = 10 if DEVICE.startswith("cuda") else 2  # the others are emulated
    test_machine.run_machine(kind, tmp_path, monkeypatch, examples, steps=8, **gpu)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_embeddings(gpu, pooling):
    texts, path = ["a cat", "another text, which is longer"], path_of("llama")
    with lb.Embedder(path, pooling=pooling, **gpu) as embedder:
        rows = embedder.embed(texts)
    with lb.Embedder(path, pooling=pooling, device="cpu") as embedder:
        expected = embedder.embed(texts)
    cosines = rows @ expected.T
    print(f"{pooling}: cosines of {cosines.diagonal()}")
    assert cosines.diagonal().min() > 0.999 > cosines[0, 1]


@pytest.mark.parametrize(
    ("kind", "options"), [("wide", {"gpu_layers": 2}), ("experts", {"cpu_experts": True})]
)
def test_offload_in_part(gpu, kind, options):
    with lb.Model(path_of(kind), **gpu, **options) as model, on_cpu(model.path) as reference:
        assert model.layer_devices.count("cpu") == ("gpu_layers" in options)
        assert error_of(reference, PROMPT, answer(model)) < tolerance_of(kind)


def test_offload_follows_the_context(gpu, monkeypatch):
    path = path_of("llama")
    with lb.Model(path, **gpu) as model, model.context(n_ctx=256):
        [(name, handle)] = model._weights.placement.gpus.items()
        free = devices.describe(name, handle).memory_free
    # Each of the two layers needs 256 MiB for the longer context.
    monkeypatch.setattr("llamabind.backend.offload.MARGIN", free - (400 << 20))
    for n_ctx, on_gpu in [(4096, True), (1 << 18, False)]:
        with lb.Engine(path, n_ctx=n_ctx, n_ubatch=32, **gpu) as llm:
            assert ("cpu" not in llm.model.layer_devices) is on_gpu


def test_options_work_or_are_refused(gpu):
    with lb.Model(path_of("llama"), **gpu) as model, on_cpu(model.path) as reference:
        for kv_type in get_args(KVType):
            try:
                error = error_of(reference, PROMPT, answer(model, kv_type=kv_type))
            except lb.InvalidInputError as refusal:
                print(f"{kv_type}: {refusal}")
                assert kv_type not in ("f16", "q8_0")
            else:
                print(f"{kv_type}: off by {error:.4f}")
                assert error < TOLERANCE or kv_type not in ("f32", "f16")


def test_memory_runs_out(gpu, monkeypatch):
    with lb.Model(MODELS / "full.gguf", gpu_layers=-1, **gpu) as model:
        [(name, handle)] = model._weights.placement.gpus.items()
        per_cell = 2 * 4 * 1024 * len(model.layer_devices)
        n_ctx = min(MAX_N_CTX, devices.describe(name, handle).memory_total * 5 // 4 // per_cell)
        too_large = {"n_ctx": n_ctx, "kv_type": "f32", "n_ubatch": 32}
        with pytest.raises(lb.BackendError, match=f"MiB on {name}"):
            model.context(**too_large)
        if DEVICE.startswith("cuda"):  # as if another process had taken the memory after our check
            with monkeypatch.context() as patch, pytest.raises(lb.BackendError):
                patch.setattr(Weights, "shortfall", lambda *_: None)
                model.context(**too_large)
        assert len(answer(model).tokens) == 6


def test_memory_comes_back(gpu):
    def cycle():
        with lb.Model(path_of("wide"), **gpu) as model:
            [device] = model._weights.placement.gpus.items()
            model.context(n_ctx=2048).decode([1])
        return devices.describe(*device).memory_free

    assert cycle() - min(cycle() for _ in range(2)) < 32 << 20


FORKING = """
    import json
    path, gpu = sys.argv[1], json.loads(sys.argv[2])

    def in_a_child(work):
        if not os.fork():
            try:
                work()
                print("ran", flush=True)
            except lb.ForkError:
                print("refused", flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    def run(**options):
        lb.Model(path, **options).context(n_ctx=256).decode([1, 2])

    run(device="cpu")
    assert not any(f"ggml-{name}" in open("/proc/self/maps").read() for name in ("cuda", "vulkan"))
    in_a_child(lambda: run(**gpu))
    model = lb.Model(path, **gpu)
    in_a_child(model.context)
    in_a_child(lambda: run(device="cpu"))
    in_a_child(lambda: run(device="auto"))
    model.context(n_ctx=256).decode([1, 2])
"""


def test_fork():
    # A worker of its own, since one serves a single process at a time.
    with rpc_workers(DEVICE == "rpc") as workers:
        gpu = {"device": "cpu", "rpc": list(workers)} if workers else {"device": DEVICE}
        env = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # about forking with threads
        printed = run_python(FORKING, path_of("llama"), json.dumps(gpu), env=env)
    assert printed.split() == ["ran", "refused", "ran", "ran" if workers else "refused"]
