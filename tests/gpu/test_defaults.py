"""The defaults on each kind of GPU, against llama.cpp's own fitting with llama-server's settings."""

import logging

import gguf
import numpy as np
import pytest

import llamabind as lb
from llamabind.backend import defaults
from llamabind.backend.memory_estimate import c_paths, measure
from llamabind.backend.offload import MARGIN
from llamabind.backend.placement import Placement
from llamabind.backend.runner import Runner
from llamabind.backend.settings import Settings
from llamabind.capi._library import ffi, lib
from llamabind.files.header import read_model
from llamabind.server.models import loading
from tests.engine import test_machine
from tests.engine.cache.test_prefix_cache import error_of
from tests.gpu.stand_in import MODES
from tests.support import (
    MEMORY_KINDS,
    TOLERANCE,
    rewrite_gguf,
    tiny_path,
    trained_longer,
    worker_of,
)

GIB = 1 << 30
LLAMA = tiny_path("llama")


@pytest.fixture(params=MODES)
def mode(gpu, request):
    gpu.use(request.param)
    return request.param


def hollow_8b(path, experts=0):
    """The header of an 8B Llama in Q4_K. Its weights are a hole in the file, so it can only be planned."""
    writer, width, hidden, n_vocab = gguf.GGUFWriter(path, "llama"), 4096, 14336, 128256
    keys = {"block_count": 32, "context_length": 131072, "vocab_size": n_vocab}
    keys |= {"embedding_length": width, "feed_forward_length": hidden}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    keys |= {"expert_count": experts, "expert_used_count": min(experts, 2)}
    for key, value in keys.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    layer = {"attn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
    layer |= {"ffn_norm": (width,), "attn_k": (1024, width), "attn_v": (1024, width)}
    for name, shape in {
        "up": (hidden, width),
        "gate": (hidden, width),
        "down": (width, hidden),
    }.items():
        layer |= {f"ffn_{name}_exps": (experts, *shape)} if experts else {f"ffn_{name}": shape}
    if experts:
        layer["ffn_gate_inp"] = (experts, width)
    shapes = {"token_embd": (n_vocab, width), "output": (n_vocab, width), "output_norm": (width,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(32) for name, shape in layer.items()}
    total = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["Q4_K" if len(shape) > 1 else "F32"]
        size = lib.ggml_row_size(kind, int(np.prod(shape)))
        writer.add_tensor_info(f"{name}.weight", shape, np.float32, size, kind)
        total += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + total + 64)
    return read_model(path)


def planned(headers, **options):
    placement = Placement()
    demand = defaults.Demand(Settings(**options), defaults.Serving())
    return placement, defaults.place(headers, placement, demand, lambda: None)


def layers(placement):
    return placement.params.n_gpu_layers % 34  # -1 is all 32 and the output


def llama_server(headers, n_ctx):
    """Where llama-server puts the layers when it is given only -c."""
    placement, context = Placement(), ffi.new("struct llama_context_params *")
    context[0] = lib.llama_context_default_params()
    context.n_ctx, context.n_seq_max, context.n_outputs_max = n_ctx, 4, 4
    context.kv_unified, context.swa_full = True, False
    paths, margins = c_paths(headers), [GIB] * lib.llama_max_devices()
    split = placement.keep("float[]", lib.llama_max_devices())
    overrides = placement.keep(
        "struct llama_model_tensor_buft_override[]", lib.llama_max_tensor_buft_overrides()
    )
    assert not lib.lb_fit(paths, 1, placement.params, context[0], margins, split, overrides)
    return placement


@pytest.mark.parametrize(("gib", "n_ctx"), [(10.7, 32768), (8, 32768), (5.3, None), (24, None)])
def test_as_many_layers_fit_as_with_llama_server(gpu, mode, tmp_path, gib, n_ctx):
    gpu.memory, headers = int(gib * GIB), hollow_8b(tmp_path / "m.gguf")
    placement, sizes = planned(headers, n_ctx=n_ctx)
    n_ctx = sizes.settings.n_ctx or 8192
    assert layers(placement) >= layers(llama_server(headers, n_ctx))
    assert (layers(placement) == 33) is (gib > 10)
    used = sum(measure(headers, placement, sizes.settings.params(n_ctx))[f"{mode}:0"])
    assert gpu.memory - used >= MARGIN - defaults.SEQUENCE_ALLOWANCE
    assert sizes.parallel >= (3 if mode == "metal" else 32 if gib > 10 else 18)


def test_metal_takes_memory_for_each_sequence(gpu, mode, tmp_path):
    headers = hollow_8b(tmp_path / "m.gguf")
    few, many = (
        measure(headers, Placement(), Settings(n_seq=n).params(32768))[f"{mode}:0"].compute
        for n in (4, 48)
    )
    one_layer = 32768 * 4096
    assert round((many - few) / one_layer) == pytest.approx(44 if mode == "metal" else 0, abs=2)


def test_the_context_grows_with_the_free_memory(gpu, mode, tmp_path):
    headers, lengths = hollow_8b(tmp_path / "m.gguf"), []
    for gib in (7, 16, 80):
        gpu.memory = gib * GIB
        lengths.append(planned(headers)[1].settings.n_ctx or 8192)
    assert lengths[0] < 16384 < 32768 < lengths[1] < lengths[2] == 131072


def test_an_engine_and_the_server_get_the_same_sizes(mode, tmp_path):
    path = rewrite_gguf(LLAMA, tmp_path / "m.gguf", {"llama.context_length": 2048})
    spec = {"source": path, "threads": 1}
    with lb.Model(path) as model:
        for make in [
            lambda: lb.Engine(path, threads=1),
            lambda: lb.Engine(model, threads=1),
            lambda: loading.load(spec | loading.choose_context(spec, None)),
        ]:
            with make() as llm:
                assert llm.max_parallel == (12 if mode == "metal" else 32)
                assert (llm.n_ctx, llm.max_length) == (llm.max_parallel * 2048, 2048)
    assert loading.choose_context(spec, 0) == {"n_ctx": 2048}  # a budget that models share
    with lb.Engine(path, threads=1, device="cpu") as llm:
        assert (llm.n_ctx, llm.max_parallel, worker_of(llm).runner.n_seq) == (2048, 32, 48)


def test_the_fewest_sequences_still_serve_every_kind_of_request(gpu, tiny):
    gpu.use("metal")
    gpu.leave(lb.estimate(LLAMA, n_ctx=1 << 17, n_seq=4, gpu_layers=-1).devices["metal:0"].total)
    prompts = [[5 + i, 6, 7] for i in range(6)]
    with lb.Engine(LLAMA, n_ctx=1 << 17, threads=1) as llm:
        assert "cpu" not in llm.model.layer_devices
        assert llm.max_parallel <= 4
        asked = [llm.generate(prompt, max_tokens=3, logprobs=5) for prompt in prompts]
        for prompt, generation in zip(prompts, asked, strict=True):
            assert error_of(tiny, prompt, generation.result()) < TOLERANCE


def test_layers_in_ram_do_not_turn_flash_attention_off(mode, caplog):
    caplog.set_level(logging.INFO, "llamabind.native")
    with lb.Engine(LLAMA, gpu_layers=2, threads=1):
        assert "Flash Attention enabled" in caplog.text
        assert "Flash Attention not supported" not in caplog.text


def test_experts_in_ram_get_a_larger_micro_batch(gpu, mode, tmp_path):
    gpu.memory, headers = 16 * GIB, hollow_8b(tmp_path / "m.gguf", experts=8)
    placement, sizes = planned(headers)
    assert placement.has_experts_in_ram
    assert sizes.settings.n_ubatch == 2048
    assert layers(placement) >= layers(llama_server(headers, 8192))
    assert planned(headers, n_ubatch=256)[1].settings.n_ubatch == 256
    for options, expected in [({"cpu_experts": True}, 2048), ({}, 512)]:
        with lb.Engine(tiny_path("llama", "moe"), n_ctx=2048, threads=1, **options) as llm:
            assert worker_of(llm).runner.n_ubatch == expected


def test_an_embedder_on_metal_takes_little_more_memory(gpu, mode):
    texts = [f"text {i}" for i in range(20)]
    with lb.Embedder(LLAMA, pooling="mean", threads=1) as embedder:
        rows = embedder.embed(texts)
        assert embedder._settings.n_seq == (8 if mode == "metal" else 128)
    with lb.Embedder(LLAMA, pooling="mean", threads=1, device="cpu") as embedder:
        assert rows == pytest.approx(embedder.embed(texts), abs=TOLERANCE)


@pytest.mark.parametrize("options", [{}, {"kv_type": "q8_0"}, {"flash_attention": False}], ids=str)
def test_idle_prefixes_make_no_step_dearer(gpu, mode, tmp_path, options, monkeypatch):
    # The tiny model evaluates a token faster than any real one, so copying would not seem to pay.
    monkeypatch.setattr("llamabind.engine.cache.saved.Speed.seconds", lambda self, size: 0)
    path = trained_longer("llama", tmp_path)
    prompts = [[5 + i] + [5 + j % 100 for j in range(299)] for i in range(5)]

    def follow_up(llm):
        gpu.cells_read = 0
        result = llm.generate(
            prompts[-1] + [9] * 40, max_tokens=4, temperature=0, ignore_eos=True
        ).result()
        assert result.usage.cached_tokens == 300
        return gpu.cells_read, result.tokens

    with lb.Engine(path, n_ctx=2048, threads=1, **options) as llm:
        llm.generate(prompts[-1], max_tokens=1).result()
        alone = follow_up(llm)
    with lb.Engine(path, n_ctx=2048, threads=1, **options) as llm:
        for generation in [llm.generate(prompt, max_tokens=1) for prompt in prompts]:
            generation.result()
        assert follow_up(llm) == alone
        assert llm.generate([*prompts[0], 9], max_tokens=1).result().usage.cached_tokens == 300
        assert (
            llm.stats().ram_hits == 0 if mode != "vulkan" and not options else llm.stats().ram_hits
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_the_state_machine_holds_where_idle_prefixes_leave(gpu, kind, tmp_path, monkeypatch):
    gpu.use("vulkan")
    test_machine.run_machine(kind, tmp_path, monkeypatch, examples=10, steps=8, device="vulkan")


def test_labels_are_scored_from_the_prompt_where_idle_prefixes_leave(gpu, shallow):
    gpu.use("vulkan")
    answers = []
    for device in ("cpu", "vulkan"):
        with lb.Engine(shallow.path, n_ctx=1024, threads=1, device=device) as llm:
            llm.generate("Earlier " * 50, max_tokens=1).result()
            labels = [f"the colour {i} of the sky" for i in range(12)]
            answers.append(llm.generate("It is " * 20, choices=labels).result().text)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba"])
def test_a_long_prompt_is_not_waited_for_at_every_batch(gpu, tmp_path, monkeypatch, kind):
    waits, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda *call: waits.append(1) or step(*call))
    path, prompt = trained_longer(kind, tmp_path), [5 + i % 100 for i in range(700)]
    with lb.Engine(path, n_ctx=1024, n_batch=32, threads=1) as llm:
        waits.clear()
        result = llm.generate(prompt, max_tokens=1, logprobs=5).result()
    assert len(waits) <= 4
    monkeypatch.setattr(Runner, "step", step)
    with lb.Model(path, device="cpu") as model:
        assert error_of(model, prompt, result) < TOLERANCE


def test_one_card_is_listed_once_and_cuda_is_preferred(gpu):
    gpu.use("cuda", "vulkan")
    assert [device.name for device in lb.devices()] == ["cpu", "cuda:0"]
    for device, expected in [("auto", "cuda:0"), ("vulkan", "vulkan:0")]:
        with lb.Model(LLAMA, device=device) as model:
            assert model.device == expected
    gpu.two_cards = True
    assert [device.name for device in lb.devices()] == ["cpu", "cuda:0", "vulkan:0"]


def test_only_a_model_on_a_gpu_logs_offloaded_layers(gpu, caplog):
    caplog.set_level(logging.INFO, "llamabind.native")
    lb.estimate(LLAMA, device="cpu")
    lb.Model(LLAMA, device="cpu").close()
    assert "load_tensors" in caplog.text
    assert "to GPU" not in caplog.text
    lb.Model(LLAMA).close()
    assert "offloaded 3/3 layers to GPU" in caplog.text
