"""What each failure of a GPU becomes, on the stand-in. No failure may give a token."""

import subprocess

import pytest

import llamabind as lb
from tests.engine.schedule.test_cache import error_of
from tests.gpu.stand_in import Fault
from tests.support import (
    PLAIN_TEMPLATE,
    TOLERANCE,
    picture,
    python_command,
    random_adapter,
    random_projector,
    run_python,
    tiny_path,
)

LLAMA = tiny_path("llama")
PROMPT = list(range(5, 45))
LOST = "Insufficient Memory"  # the stand-in's cause of a failure at synchronization


def ask(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, **{"max_tokens": 3, "logprobs": 5, "ignore_eos": True} | options)


def run_to_its_end(code, *args):
    return subprocess.run(python_command(code, *args), capture_output=True, text=True, timeout=60)


def test_with_no_device_the_cause_is_given_and_auto_takes_the_cpu(gpu):
    gpu.fail(Fault.NO_DEVICE)
    with pytest.raises(lb.BackendError, match="no CUDA-capable device is detected"):
        lb.Model(LLAMA, device="cuda")
    done = run_to_its_end("print(lb.Model(sys.argv[1]).device)", LLAMA)
    assert done.stdout == "cpu\n"
    assert "built for cuda but runs on the CPU" in done.stderr


def test_a_busy_gpu_is_an_error_wherever_it_is_met(gpu):
    code = """
        from tests.gpu.stand_in import Controls, Fault
        import mmap
        gpu = Controls.from_buffer(mmap.mmap(os.open(os.environ["STAND_IN_CONTROLS"], os.O_RDWR), 0))
        path = sys.argv[1]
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
    failures = []
    for spared in range(30):
        gpu.fail(Fault.ALLOCATION, after=spared)
        try:
            with lb.Engine(LLAMA, n_ctx=512, **options) as llm:
                messages = [{"role": "user", "content": [picture()]}]
                llm.chat(messages, max_tokens=1, adapter="a").result()
        except lb.BackendError as error:
            failures.append(str(error))
        if gpu.fault:
            break
    assert gpu.fault and len(failures) >= 6
    assert all("cudaMalloc failed: out of memory" in failure for failure in failures), failures
    assert lb.devices()[1].memory_free == gpu.memory


def test_a_model_stays_usable_after_its_cache_did_not_fit(gpu, tiny):
    with lb.Model(LLAMA) as model:
        gpu.fail(Fault.ALLOCATION)
        with pytest.raises(lb.BackendError, match=r"cudaMalloc failed.*n_ctx"):
            model.context()
        with lb.Engine(model, n_ctx=256) as llm:
            assert error_of(tiny, PROMPT, ask(llm).result()) < TOLERANCE


def test_an_abort_prints_its_cause(gpu):
    gpu.fail(Fault.ABORT)
    done = run_to_its_end("lb.Model(sys.argv[1]).context().decode([1]); print('went on')", LLAMA)
    assert (done.returncode, done.stdout) == (-6, "")
    assert "an illegal memory access" in done.stderr
