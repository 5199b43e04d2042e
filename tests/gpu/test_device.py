"""A GPU against the CPU. `make gpu-check` runs these, and names the device.

The printed figures go into the report.
"""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import llamabind as lb
from llamabind.backend.settings import MAX_N_CTX, KVType
from llamabind.backend.weights import Weights
from llamabind.runtime import devices
from tests.engine import test_machine
from tests.engine.cache.test_prefix_cache import error_of
from tests.support import (
    MEMORY_KINDS,
    PLAIN_TEMPLATE,
    fresh_logprobs,
    log_softmax,
    picture,
    python_command,
    random_projector,
    rpc_workers,
    run_python,
    tiny_path,
)

pytestmark = pytest.mark.slow

DEVICE = os.environ.get("LLAMABIND_TEST_DEVICE", "cuda:0")
MODELS = Path(os.environ.get("LLAMABIND_TEST_MODELS", "."))
TOLERANCE = (
    0.1  # for log-probabilities: a GPU multiplies in 16 bits, and rounds activations otherwise
)
# Rounding the cache costs the CPU up to 0.05, 0.6 and 1.5 in the last three groups.
KV_TOLERANCES = {
    **dict.fromkeys(["f32", "f16"], TOLERANCE),
    **dict.fromkeys(["bf16", "q8_0"], 2 * TOLERANCE),
    **dict.fromkeys(["f8_e4m3", "q5_1"], 1.2),
    **dict.fromkeys(["q5_0", "q4_1", "q4_0", "iq4_nl"], 2.5),
}
PROMPT = np.random.default_rng(0).integers(0, 128, 48).tolist()


@contextmanager
def device_options():
    """The options that put a model on the device. An RPC worker serves one process at a time."""
    if DEVICE == "rpc":
        with rpc_workers(1) as workers:
            yield {"device": "cpu", "rpc": list(workers)}
    else:
        yield {"device": DEVICE}


@pytest.fixture(scope="module")
def on_gpu():
    with device_options() as options:
        yield options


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
def test_logits(on_gpu, kind):
    with lb.Model(path_of(kind), **on_gpu) as model, on_cpu(model.path) as reference:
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
def test_state_machine(on_gpu, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(test_machine, "TOLERANCE", TOLERANCE)
    test_machine.run_machine(kind, tmp_path, monkeypatch, examples=10, steps=8, **on_gpu)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_embeddings(on_gpu, pooling):
    texts, path = ["a cat", "another text, which is longer"], path_of("llama")
    with lb.Embedder(path, pooling=pooling, **on_gpu) as embedder:
        rows = embedder.embed(texts)
    with lb.Embedder(path, pooling=pooling, device="cpu") as embedder:
        expected = embedder.embed(texts)
    cosines = rows @ expected.T
    print(f"{pooling}: cosines of {cosines.diagonal()}")
    assert cosines.diagonal().min() > 0.999 > cosines[0, 1]


@pytest.mark.parametrize(
    ("kind", "options"), [("wide", {"gpu_layers": 2}), ("experts", {"cpu_experts": True})]
)
def test_offload_in_part(on_gpu, kind, options):
    with lb.Model(path_of(kind), **on_gpu, **options) as model, on_cpu(model.path) as reference:
        assert model.layer_devices.count("cpu") == ("gpu_layers" in options)
        assert error_of(reference, PROMPT, answer(model)) < tolerance_of(kind)


def test_offload_follows_the_context(on_gpu, monkeypatch):
    path = path_of("llama")
    with lb.Model(path, **on_gpu) as model, model.context(n_ctx=256):
        [(name, handle)] = model._weights.placement.gpus.items()
        free = devices.describe(name, handle).memory_free
    # Each of the two layers needs 256 MiB for the longer context.
    monkeypatch.setattr("llamabind.backend.offload.MARGIN", free - (400 << 20))
    for n_ctx, fits in [(4096, True), (1 << 18, False)]:
        with lb.Engine(path, n_ctx=n_ctx, n_ubatch=32, **on_gpu) as llm:
            assert ("cpu" not in llm.model.layer_devices) is fits


def test_options_work_or_are_refused(on_gpu):
    with lb.Model(path_of("llama"), **on_gpu) as model, on_cpu(model.path) as reference:
        for kv_type in get_args(KVType):
            try:
                result = answer(model, kv_type=kv_type)
            except lb.InvalidInputError as refusal:
                print(f"{kv_type}: {refusal}")
                assert kv_type not in ("f16", "q8_0")
            else:
                error = error_of(reference, PROMPT, result)
                print(f"{kv_type}: off by {error:.4f}")
                # The bound is tight enough to show a cache that has lost the prompt.
                assert error < KV_TOLERANCES[kv_type] < error_of(reference, PROMPT[-1:], result)


def test_memory_runs_out(on_gpu, monkeypatch):
    with lb.Model(MODELS / "full.gguf", gpu_layers=-1, **on_gpu) as model:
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


def test_memory_comes_back(on_gpu):
    def cycle():
        with lb.Model(path_of("wide"), **on_gpu) as model:
            [device] = model._weights.placement.gpus.items()
            model.context(n_ctx=2048).decode([1])
        return devices.describe(*device).memory_free

    assert cycle() - min(cycle() for _ in range(2)) < 32 << 20


only_cuda = pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs CUDA")
FILLING = """
    from llamabind.capi import lib
    kind = lib.ggml_backend_dev_buffer_type(lib.ggml_backend_dev_by_name(b"CUDA0"))
    for size in (1 << 32, 1 << 28, 1 << 24):
        while lib.ggml_backend_buft_alloc_buffer(kind, size):
            pass
    print(flush=True)
    sys.stdin.read()
"""
WAITING = """
    for attempt in (lb.Model, lb.Engine, lambda path: lb.devices()):
        try:
            attempt(sys.argv[1])
        except lb.BackendError as error:
            print(error)
    print("freed?", flush=True)
    input()
    lb.Model(sys.argv[1], gpu_layers=-1).context(n_ctx=256).decode([1, 2])
    print("ran")
"""


@only_cuda
def test_memory_that_another_process_has_filled():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python_command(FILLING), **pipes) as filler:
        filler.stdout.readline()
        with subprocess.Popen(python_command(WAITING, path_of("llama")), **pipes) as user:
            errors = []
            while (line := user.stdout.readline()) not in ("freed?\n", ""):
                errors.append(line)
            print(*errors)
            filler.communicate()
            assert user.communicate("\n")[0] == "ran\n"
    assert len(errors) == 3
    assert all("out of memory" in error for error in errors)


@only_cuda
@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
def test_offload_to_two_devices(split_mode):
    """Upstream can show one card as several devices."""
    code = """
        from tests.gpu.test_device import *
        with lb.Model(path_of("wide"), split_mode=sys.argv[1], tensor_split=[1, 2]) as model:
            print(json.dumps([model.layer_devices, error_of(on_cpu(model.path), PROMPT, answer(model))]))
    """
    layers, error = json.loads(run_python(code, split_mode, env={"GGML_CUDA_DEVICES": 2}))
    print(f"split by {split_mode}: {layers}, off by {error:.4f}")
    assert error < tolerance_of("wide")
    assert split_mode == "tensor" or layers == ["cuda:0", "cuda:1"]


def test_images(on_gpu, tmp_path):
    path, projector = path_of("llama"), random_projector(tmp_path / "p.gguf", 256)

    def scores(shade, **options):
        with lb.Engine(path, projector=projector, chat_template=PLAIN_TEMPLATE, **options) as llm:
            content = [picture(shade), {"type": "text", "text": "?"}]
            messages = [{"role": "user", "content": content}]
            result = llm.chat(messages, choices=["a", "b", "c", "d"]).result()
        return np.log(list(result.choice_probs.values()))

    expected = scores(0, device="cpu")
    error = np.abs(scores(0, **on_gpu) - expected).max()
    other = np.abs(scores(255, **on_gpu) - expected).max()
    print(f"an image: off by {error:.4f}, and another image by {other:.4f}")
    assert error < min(TOLERANCE, other)


def test_constraints(on_gpu):
    with lb.Engine(path_of("wide"), **on_gpu) as llm:
        patterns = [f"( w{n}[0-9]){{8}}" for n in range(1, 33)]
        started = [llm.generate(PROMPT, regex=pattern) for pattern in patterns]
        for pattern, generation in zip(patterns, started, strict=True):
            assert re.fullmatch(pattern, generation.result().text)


def test_saved_state_moves_between_devices(on_gpu, tmp_path):
    with lb.Model(path_of("llama"), **on_gpu) as model, on_cpu(model.path) as reference:
        [expected] = fresh_logprobs(reference, PROMPT, [1])
        for saver, loader in [(model, reference), (reference, model)]:
            with saver.context(n_ctx=256) as first, loader.context(n_ctx=256) as second:
                first.decode(PROMPT[:-1])
                first.save(tmp_path / "state")
                second.load(tmp_path / "state")
                second.decode(PROMPT[-1:])
                assert np.abs(log_softmax(second.logits()) - expected).max() < TOLERANCE


@only_cuda
def test_threads_load_run_and_close_at_once(on_gpu):
    """CUDA records a step as a graph, which another thread's calls can spoil."""

    def cycle(kind):
        with lb.Engine(path_of(kind), n_ctx=512, **on_gpu) as llm:
            return llm.generate(PROMPT, max_tokens=40, logprobs=5, ignore_eos=True).result()

    kinds = MEMORY_KINDS * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(cycle, kinds))
    for kind, result in zip(kinds, results, strict=True):
        with on_cpu(path_of(kind)) as reference:
            assert error_of(reference, PROMPT, result) < TOLERANCE


def test_exit_while_it_computes():
    code = """
        import contextlib, json, threading
        path, gpu = sys.argv[1], json.loads(sys.argv[2])
        llm = lb.Engine(path, n_ctx=4096, **gpu)
        ctx, has_run = llm.model.context(n_ctx=4096), threading.Event()

        def decode():
            with contextlib.suppress(lb.Error):
                while True:
                    ctx.decode([1])
                    has_run.set()

        threading.Thread(target=decode, daemon=True).start()
        next(iter(llm.generate([1], max_tokens=4000, ignore_eos=True)))
        print(has_run.wait())
    """
    with device_options() as gpu:
        assert run_python(code, path_of("wide"), json.dumps(gpu)) == "True"


def test_isolation(on_gpu):
    with (
        lb.IsolatedEngine(path_of("llama"), **on_gpu) as llm,
        on_cpu(path_of("llama")) as reference,
    ):
        for _ in range(2):
            result = llm.generate(PROMPT, max_tokens=6, logprobs=5).result()
            assert error_of(reference, PROMPT, result) < TOLERANCE
            os.kill(llm.pid, signal.SIGKILL)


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
    with device_options() as gpu:
        env = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # about forking with threads
        printed = run_python(FORKING, path_of("llama"), json.dumps(gpu), env=env)
    assert printed.split() == ["ran", "refused", "ran", "ran" if DEVICE == "rpc" else "refused"]
