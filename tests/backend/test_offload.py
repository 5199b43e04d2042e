"""Placement on a device with little room. The stand-in is the GPU."""

import logging
import subprocess

import pytest

import llamabind as lb
from llamabind.backend.runner import Runner
from llamabind.capi._library import lib
from llamabind.engine.scheduler import CPU_STEPS
from llamabind.runtime import devices
from tests.engine.cache.test_prefix_cache import error_of
from tests.engine.speculation.test_mtp import counting_model
from tests.gpu.stand_in import GPU
from tests.support import (
    TOLERANCE,
    python_command,
    random_projector,
    rpc_workers,
    run_python,
    tiny_path,
    trained_longer,
    worker_of,
)

LLAMA = tiny_path("llama")


def need(path, **options):
    return lb.estimate(path, gpu_layers=-1, **options).devices[GPU].total


def layers(path, **options):
    with lb.Engine(path, threads=1, **options) as llm:
        return llm.model.layer_devices


def test_layers_move_to_ram_for_a_long_context_and_one_line_says_so(gpu, caplog, tiny):
    gpu.leave(need(LLAMA, n_ctx=65536) * 0.99)
    assert layers(LLAMA, n_ctx=8192) == (GPU, GPU)
    assert layers(LLAMA, n_ctx=65536, kv_type="q4_0") == (GPU, GPU)
    assert not [record for record in caplog.records if record.name == "llamabind"]

    with lb.Engine(LLAMA, n_ctx=65536, threads=1) as llm:
        assert llm.model.layer_devices == ("cpu", GPU)
        assert llm.model._weights.computes_on_cpu
        result = llm.generate([5, 6, 7], max_tokens=4, logprobs=5).result()
        assert error_of(tiny, [5, 6, 7], result) < TOLERANCE
    [record] = [record for record in caplog.records if record.name == "llamabind"]
    assert record.levelno == logging.WARNING
    assert "65536 tokens, so 1 of its 2 layers" in record.message


def test_a_script_that_sets_up_no_logging_is_told_too(gpu):
    gpu.leave(need(LLAMA, n_ctx=65536) * 0.99)
    command = python_command("lb.Engine(sys.argv[1], n_ctx=65536, threads=1)", LLAMA)
    [line] = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert "1 of its 2 layers are in RAM" in line


def test_a_cache_that_the_gpu_cannot_attend_to_is_refused(gpu):
    with pytest.raises(lb.InvalidInputError, match="cuda:0 lacks kv_type='iq4_nl'"):
        lb.Engine(LLAMA, kv_type="iq4_nl")
    assert layers(LLAMA, kv_type="iq4_nl", device="cpu") == ("cpu", "cpu")


@pytest.mark.parametrize(
    ("options", "warns"),
    [({"kv_type": "q8_0"}, True), ({"flash_attention": True}, True), ({}, False)],
)
def test_attention_that_falls_back_to_the_cpu_is_reported(gpu, shallow, caplog, options, warns):
    gpu.smallest_head = 128  # and this model's has 64
    assert layers(shallow.path, n_ctx=256, **options) == (GPU,)
    assert ("attention runs on the CPU" in caplog.text) is warns


def test_a_recurrent_model_is_planned_with_its_sequences(gpu):
    path = tiny_path("mamba")
    gpu.leave((need(path, n_ctx=512, n_seq=9) + need(path, n_ctx=512, n_seq=256)) / 2)
    assert "cpu" not in layers(path, n_ctx=512)
    assert "cpu" in layers(path, n_ctx=512, max_parallel=250)


def test_room_is_left_for_a_draft_model(gpu):
    gpu.leave(need(LLAMA, n_ctx=65536) * 1.995)
    assert layers(LLAMA, n_ctx=65536) == (GPU, GPU)
    with lb.Engine(LLAMA, n_ctx=65536, threads=1, speculate=LLAMA) as llm:
        assert "cpu" in llm.model.layer_devices
        assert worker_of(llm).speculator._drafter._runner.weights.layer_devices() == (GPU, GPU)


def test_room_is_left_for_mtp_layers(gpu, tmp_path):
    headless = tiny_path("glm4moe", "moe")
    path = counting_model(headless, tmp_path / "m.gguf")
    gpu.leave(need(headless, n_ctx=65536) * 1.2)
    assert "cpu" not in layers(path, n_ctx=65536, mtp=True)
    assert "cpu" in layers(path, n_ctx=65536, speculate="mtp")


def test_room_is_left_for_a_projector(gpu, tiny, tmp_path):
    projector = random_projector(tmp_path / "p", tiny.metadata["llama.embedding_length"], 1024)
    gpu.leave(need(LLAMA, n_ctx=2048, n_seq=48) + projector.stat().st_size / 2)
    assert layers(LLAMA, n_ctx=2048) == (GPU, GPU)
    assert "cpu" in layers(LLAMA, n_ctx=2048, projector=projector)


def test_only_a_model_that_computes_on_the_cpu_takes_turns(gpu):
    for options, expected in [
        ({}, False),
        ({"gpu_layers": 2}, True),
        ({"cpu_experts": True}, True),
    ]:
        with lb.Model(tiny_path("llama", "moe"), **options) as model:
            assert model._weights.computes_on_cpu is expected
            assert ("cpu" in model.layer_devices) is ("gpu_layers" in options)


def test_steps_follow_the_device_and_a_gpu_is_warmed_up(gpu, tmp_path, monkeypatch):
    sizes, step, queue = [], Runner.step, Runner.queue

    def record(self, spans):
        sizes.append(sum(len(span.tokens) for span in spans))
        return step(self, spans)

    def record_queued(self, span):
        sizes.append(len(span.tokens))
        return queue(self, span)

    def steps(**options):
        sizes.clear()
        with lb.Engine(trained_longer("llama", tmp_path), n_ctx=4096, threads=1, **options) as llm:
            warm_up = list(sizes)
            assert worker_of(llm).runner.length(0) == 0
            llm.generate([1] * 2100, max_tokens=1).result()
        return warm_up, max(sizes)

    monkeypatch.setattr(Runner, "step", record)
    monkeypatch.setattr(Runner, "queue", record_queued)
    assert steps() == ([64, 1], 2048)
    assert steps(n_batch=1024, n_ubatch=256) == ([64, 1], 1024)
    assert steps(device="cpu") == ([], CPU_STEPS.alone)
    assert steps(device="cpu", n_batch=1024) == ([], 1024)
    assert steps(device="cpu", n_batch=32) == ([], 32)


def test_what_a_device_lacks_is_an_error(gpu):
    with pytest.raises(lb.InvalidInputError, match="one of layer, tensor"):
        lb.Model(LLAMA, split_mode="row")
    assert lib.lb_device_can_cache(devices.cpu(), lib.GGML_TYPE_Q8_0)
    assert not lib.lb_device_can_cache(devices.cpu(), lib.GGML_TYPE_IQ2_XXS)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba", "qwen35"])
def test_the_smallest_steps_give_the_same_answers(kind):
    prompts = [[(7 * i + j) % 128 for j in range(3 + 9 * i)] for i in range(12)]
    with lb.Engine(tiny_path(kind), n_ctx=2048, n_batch=32, n_ubatch=32, threads=1) as llm:
        asked = [llm.generate(prompt, max_tokens=3, logprobs=5) for prompt in prompts]
        for prompt, generation in zip(prompts, asked, strict=True):
            assert error_of(llm.model, prompt, generation.result()) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"n_batch": 8},
        {"n_ubatch": 1},
        {"n_batch": 64, "n_ubatch": 128},
        {"n_batch": 32, "max_parallel": 33},
    ],
)
def test_step_sizes_are_checked(options):
    with pytest.raises(lb.InvalidInputError, match=r"n_u?batch"):
        lb.Engine(LLAMA, **options)


def test_closing_one_context_on_a_worker_spares_another():
    code = """
        with lb.Model(sys.argv[1], device="cpu", rpc=sys.argv[2:]) as model:
            ctx = model.context(n_ctx=256)
            for token in range(4):
                ctx.decode([token])
                model.context(n_ctx=256).close()
            print(len(ctx.logits()))
    """
    with rpc_workers(1) as workers:
        assert run_python(code, LLAMA, *workers) == "128"
