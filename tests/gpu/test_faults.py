"""What each failure of a GPU becomes, on the stand-in. No failure may give a token."""

import subprocess

import httpx
import numpy as np
import pytest

import llamabind as lb
from llamabind.server import create_app
from tests.engine.cache.test_prefix_cache import error_of
from tests.gpu.stand_in import Fault
from tests.support import (
    PLAIN_TEMPLATE,
    TOLERANCE,
    picture,
    python_command,
    random_adapter,
    random_projector,
    run_python,
    serving,
    tiny_path,
    trained_longer,
    until,
    write_adapter,
)

LLAMA = tiny_path("llama")
PROMPT = list(range(5, 45))
LOST = "Insufficient Memory"  # Metal's cause of a failure at synchronization


def ask(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, **{"max_tokens": 3, "logprobs": 5, "ignore_eos": True} | options)


def run_to_its_end(code, *args):
    return subprocess.run(python_command(code, *args), capture_output=True, text=True, timeout=60)


def test_with_no_device_the_cause_is_given_and_auto_takes_the_cpu(gpu, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    gpu.fail(Fault.NO_DEVICE)
    with pytest.raises(lb.BackendError, match="no CUDA-capable device is detected"):
        lb.Model(LLAMA, device="cuda")
    done = run_to_its_end("print(lb.Model(sys.argv[1]).device)", LLAMA)
    assert done.stdout == "cpu\n"
    assert "built for cuda but runs on the CPU" in done.stderr


def test_a_busy_gpu_is_an_error_wherever_it_is_met(gpu):
    code = """
        from tests.gpu.stand_in import Fault, attach
        gpu, path = attach(), sys.argv[1]
        model = lb.Model(path)
        gpu.fail(Fault.BUSY)
        for attempt in [
            lambda: lb.Model(path),
            lambda: lb.Model(path, gpu_layers=-1),
            lambda: lb.Engine(path),
            lambda: lb.Embedder(path),
            lambda: lb.estimate(path),
            model.context,
            lb.devices,
        ]:
            try:
                attempt()
            except lb.BackendError as error:
                print(error)
        gpu.fail(Fault.NONE)
        model.context().decode([1])
    """
    lines = run_python(code, LLAMA).splitlines()
    assert len(lines) == 7
    for line in lines:
        assert "busy or unavailable" in line
        assert "damaged" not in line


def test_a_full_card_is_an_error_and_a_model_in_ram_says_where_it_is(gpu):
    gpu.memory = 100 << 20
    with pytest.raises(lb.BackendError, match="cuda:0: out of memory: 100 MiB is free"):
        lb.Engine(LLAMA)
    gpu.memory = 900 << 20
    with lb.Model(LLAMA) as model:
        assert (model.device, model.layer_devices) == ("cpu", ("cpu", "cpu"))


def test_an_error_that_llama_cpp_recovers_from_loses_no_device(gpu, tiny):
    with lb.Engine(LLAMA, n_ctx=512, threads=1) as llm:
        gpu.fail(Fault.RECOVERED)
        assert error_of(tiny, PROMPT, ask(llm).result()) < TOLERANCE
        assert not gpu.fault


@pytest.mark.parametrize(("mode", "cause"), [("metal", LOST), ("vulkan", "ErrorDeviceLost")])
def test_a_failure_early_in_a_queued_prompt_gives_no_token(gpu, tmp_path, mode, cause):
    gpu.use(mode)
    with lb.Engine(trained_longer("llama", tmp_path), n_ctx=1024, n_batch=64, threads=1) as llm:
        gpu.fail(Fault.AT_SYNCHRONIZATION, after=1)
        with pytest.raises(lb.BackendError, match=cause) as failure:
            ask(llm, PROMPT * 20).result()
        assert not failure.value.partial.tokens


def test_doctor_reports_a_busy_gpu(gpu):
    gpu.fail(Fault.BUSY)
    printed = run_python("from llamabind.cli import main; main(['doctor'])")
    assert "busy or unavailable" in printed
    assert "kernels" in printed


def test_each_allocation_that_fails_is_a_backend_error(gpu, tiny, tmp_path):
    """The weights, an adapter, the cache, the compute buffers and a projector, in turn."""
    options = {
        "adapters": {"a": random_adapter(tmp_path / "a", LLAMA, "attn_v", 0.1)},
        "projector": random_projector(tmp_path / "p", tiny.metadata["llama.embedding_length"]),
        "chat_template": PLAIN_TEMPLATE,
    }
    path, failures = trained_longer("llama", tmp_path), []
    for spared in range(30):
        gpu.fail(Fault.ALLOCATION, after=spared)
        try:
            with lb.Engine(path, n_ctx=512, **options) as llm:
                messages = [{"role": "user", "content": [picture()]}]
                llm.chat(messages, max_tokens=1, adapter="a").result()
        except lb.BackendError as error:
            failures.append(str(error))
        if gpu.fault:
            break
    assert gpu.fault
    for what in (
        "error loading model",
        "the adapter",
        "kv cache",
        "compute buffers",
        "the projector",
    ):
        assert any(what in failure for failure in failures), what
    assert all("cudaMalloc failed: out of memory" in failure for failure in failures), failures
    assert lb.devices()[1].memory_free == gpu.memory


@pytest.mark.parametrize("needs_more", ["an image", "an adapter"])
def test_a_step_that_runs_out_of_memory_fails_alone(gpu, tiny, tmp_path, needs_more):
    code = """
        from tests.gpu.test_faults import *
        from tests.gpu.stand_in import attach
        gpu, (adapter, projector, needs_more) = attach(), sys.argv[1:]
        options = {"adapters": {"a": adapter}, "projector": projector, "chat_template": PLAIN_TEMPLATE}
        with lb.Engine(LLAMA, n_ctx=512, **options) as llm:
            look = [{"role": "user", "content": [picture()]}]
            llm.chat_tokens(look)  # loads the projector
            request = {"an image": lambda: llm.chat(look, max_tokens=1), "an adapter": lambda: ask(llm, adapter="a")}
            gpu.memory = 0
            for _ in range(2):
                with pytest.raises(lb.BackendError, match="out of memory"):
                    request[needs_more]().result()
            gpu.memory = 4 << 30
            assert request[needs_more]().result().tokens
            print(error_of(lb.Model(LLAMA, device="cpu"), PROMPT, ask(llm).result()))
    """
    width = tiny.metadata["llama.embedding_length"]
    wide = np.full((8192, width), 1e-4, np.float32)  # a rank that outgrows the compute buffer
    adapter = write_adapter(tmp_path / "a", "llama", {"blk.0.attn_q.weight": (wide, wide.T.copy())})
    projector = random_projector(tmp_path / "p", width)
    assert float(run_python(code, adapter, projector, needs_more)) < TOLERANCE


def test_a_model_stays_usable_after_its_cache_did_not_fit(gpu, tiny):
    with lb.Model(LLAMA) as model:
        gpu.fail(Fault.ALLOCATION)
        with pytest.raises(lb.BackendError, match=r"cudaMalloc failed.*n_ctx"):
            model.context()
        with lb.Engine(model, n_ctx=256) as llm:
            assert error_of(tiny, PROMPT, ask(llm).result()) < TOLERANCE


@pytest.mark.parametrize("options", [{}, {"gpu_layers": 2}, {"speculate": "ngram"}], ids=str)
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_failure_at_synchronization_closes_the_engine(gpu, tiny, options, good_steps):
    gpu.use("metal")
    with lb.Engine(LLAMA, n_ctx=512, **options) as llm:
        gpu.graphs = 0
        ask(llm, PROMPT[::-1]).result()  # whose logits would be taken for the next request's
        gpu.fail(Fault.AT_SYNCHRONIZATION, after=good_steps and gpu.graphs)
        with pytest.raises(lb.BackendError, match=LOST) as failure:
            ask(llm, max_tokens=50).result()
        partial = failure.value.partial
        assert bool(partial.tokens) == bool(good_steps)
        assert not good_steps or error_of(tiny, PROMPT, partial) < TOLERANCE
        assert llm.closed
        with pytest.raises(lb.ClosedError, match=LOST):
            ask(llm)
    assert lb.devices()[1].memory_free == gpu.memory


def test_a_broken_context_stays_broken_and_a_new_one_works(gpu):
    gpu.use("metal")
    with lb.Model(LLAMA) as model, model.context(n_ctx=256) as ctx:
        ctx.decode([1, 2])
        gpu.fail(Fault.AT_SYNCHRONIZATION)
        for _ in range(2):
            with pytest.raises(lb.BackendError, match=LOST):
                ctx.decode([3])
        assert ctx.memory.tokens() == [1, 2]
        model.context(n_ctx=256).decode([1, 2, 3])


def test_an_embedder_gives_no_stale_vector_and_recovers(gpu):
    gpu.use("metal")
    with lb.Embedder(LLAMA, pooling="mean") as embedder:
        first, _ = embedder.embed(["a cat"]), embedder.embed(["a dog"])
        gpu.fail(Fault.AT_SYNCHRONIZATION)
        with pytest.raises(lb.BackendError, match=LOST):
            embedder.embed(["a cat"])
        assert embedder.embed(["a cat"]) == pytest.approx(first)


@pytest.mark.parametrize("good_graphs", [1, 2], ids=["the encoder", "the model"])
def test_a_failure_in_an_image_gives_no_token(gpu, tiny, tmp_path, good_graphs):
    gpu.use("metal")
    projector = random_projector(tmp_path / "p", tiny.metadata["llama.embedding_length"])
    with lb.Engine(LLAMA, n_ctx=512, projector=projector, chat_template=PLAIN_TEMPLATE) as llm:

        def look(shade):
            content = [{"type": "text", "text": "See"}, picture(shade)]
            return llm.chat([{"role": "user", "content": content}], max_tokens=1, cache=False)

        look(0).result()
        gpu.fail(Fault.AT_SYNCHRONIZATION, after=good_graphs)
        with pytest.raises(lb.BackendError, match=LOST) as failure:
            look(255).result()
        assert not failure.value.partial.tokens


def test_nothing_from_a_broken_gpu_is_kept_on_disk(gpu, tmp_path):
    gpu.use("metal")
    with lb.Engine(trained_longer("llama", tmp_path), n_ctx=1024, cache_dir=tmp_path) as llm:
        gpu.fail(Fault.AT_SYNCHRONIZATION)
        with pytest.raises(lb.BackendError):
            ask(llm, PROMPT * 20).result()
    assert not list(tmp_path.glob("*.prefix"))


def test_an_abort_prints_its_cause(gpu):
    gpu.fail(Fault.ABORT)
    done = run_to_its_end("lb.Model(sys.argv[1]).context().decode([1]); print('went on')", LLAMA)
    assert (done.returncode, done.stdout) == (-6, "")
    assert "an illegal memory access" in done.stderr


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (Fault.ABORT, lb.WorkerCrashedError, "an illegal memory access"),
        (Fault.AT_SYNCHRONIZATION, lb.BackendError, LOST),
    ],
)
def test_an_isolated_engine_names_the_cause_and_starts_again(gpu, tiny, fault, error, cause):
    gpu.use("cuda" if fault is Fault.ABORT else "metal")
    with lb.IsolatedEngine(LLAMA, n_ctx=512) as llm:
        ask(llm, PROMPT[::-1]).result()
        pid = llm.pid
        gpu.fail(fault)
        with pytest.raises(error, match=cause) as failure:
            ask(llm).result()
        assert not failure.value.partial.tokens
        assert error_of(tiny, PROMPT, ask(llm).result()) < TOLERANCE
        assert llm.pid != pid


@pytest.mark.parametrize(
    ("fault", "isolated"),
    [(Fault.AT_SYNCHRONIZATION, False), (Fault.AT_SYNCHRONIZATION, True), (Fault.ABORT, True)],
)
def test_the_server_answers_503_and_loads_the_model_again(gpu, fault, isolated):
    gpu.use("cuda" if fault is Fault.ABORT else "metal")
    spec = {"source": LLAMA, "n_ctx": 512, "isolated": isolated}
    with serving(create_app({"a": spec})) as url:

        def complete():
            body = {"model": "a", "prompt": PROMPT, "max_tokens": 3, "temperature": 0}
            return httpx.post(f"{url}/v1/completions", json=body, timeout=60)

        expected = complete().json()["choices"]
        gpu.fail(fault)
        assert complete().status_code == 503
        assert complete().json()["choices"] == expected
        until(lambda: httpx.get(f"{url}/readyz").status_code == 200)
