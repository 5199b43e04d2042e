"""Names and helpers that the tests share."""

import functools
import io
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gguf
import numpy as np
import pytest
from PIL import Image

import llamabind as lb
from llamabind.backend.determinism import is_batch_invariant
from llamabind.backend.settings import Settings
from llamabind.capi._library import ffi, lib
from llamabind.engine.replies.reply import Status
from llamabind.samplers import Greedy
from llamabind.testing import force

ROOT = Path(__file__).parents[1]
UPSTREAM = ROOT / "vendor" / "llama.cpp"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One of each kind of memory: plain, sliding-window, recurrent, and two hybrids.
MEMORY_KINDS = ["llama", "gemma2", "mamba", "lfm2", "qwen35"]
TOLERANCE = 0.005  # for a tiny model's log-probabilities, however they were batched
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
# A shell makes its background jobs ignore SIGINT, and Python would inherit that.
_PRELUDE = """\
import os, signal, sys, time, threading
import llamabind as lb
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def tiny_path(architecture, layout="dense"):
    return ROOT / "build" / "tiny" / f"{architecture}-{layout}.gguf"


def vocab_path(name):
    return UPSTREAM / "models" / f"ggml-vocab-{name}.gguf"


def template(name):
    return (UPSTREAM / "models" / "templates" / f"{name}.jinja").read_text("utf-8")


def script(model, text):
    """Sampler steps that make a model write `text` and stop, if its grammar lets it."""
    planned, position = [*model.tokenize(text, add_special=False), 2], itertools.count()

    def step(tokens, logits):
        token = planned[min(next(position), len(planned) - 1)]
        force(logits, [token])

    return [step, Greedy()]


def spell(model, text):
    """As `script`, under a constraint, which may write some of the text itself or split it otherwise."""

    def step(tokens, logits):
        so_far = model.detokenize(tokens)
        rest = text[max(n for n in range(len(text) + 1) if so_far.endswith(text[:n])) :]
        starts = (model.tokenize(rest[: n + 1], add_special=False) for n in range(len(rest)))
        wanted = [start[0] for start in starts] or [2]
        force(logits, wanted)

    return [step, Greedy()]


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text("utf-8"))


def python_command(code, *args):
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, env=None, cwd=None, timeout=120):
    """Run code in a fresh process, which must exit with 0 and print nothing to stderr."""
    done = subprocess.run(
        python_command(code, *args),
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits)
    return shifted - np.log(np.exp(shifted).sum())


def is_exact(model):
    """Whether its answers must not depend on the batch at all, with the default settings."""
    return is_batch_invariant(model._weights, Settings())


def fresh_logits(model, prompt, tokens, **options):
    """A row of logits for the place of each of `tokens`, from a context of their own."""
    with model.context(n_ctx=len(prompt) + len(tokens), threads=1, **options) as ctx:
        batch = lb.Batch()
        batch.add(prompt)
        batch.add(tokens, logits="all")
        ctx.decode(batch)
        return [np.array(ctx.logits(i)) for i in range(len(tokens))]


def fresh_logprobs(model, prompt, tokens):
    return [log_softmax(row) for row in fresh_logits(model, prompt, tokens)]


def engine_logprob(logits, token):
    """A token's log-probability, rounded as the engine rounds it."""
    sample_request = ffi.new("lb_sample_request *", {"token": token, "n_top": 0})
    lib.lb_sample_from(sample_request, ffi.from_buffer("float[]", logits), len(logits))
    assert sample_request.status == lib.LB_OK
    return sample_request.logprob


def rewrite_gguf(source, target, metadata=None, tensors=None, **options):
    """Copy a GGUF with upstream's reader and writer. A value of None removes a key or tensor."""
    reader = gguf.GGUFReader(source)
    metadata = dict(metadata or {})
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture", architecture), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in metadata:
            value = field.contents()
            if value != []:
                writer.add_key_value(key, value, field.types[0], field.types[-1])
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    types = {t.name: t.tensor_type for t in reader.tensors if t.data.dtype == np.uint8}  # quantized
    for name, data in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=types[name] if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def trained_longer(kind, folder):
    """A tiny model that takes requests of over 256 tokens."""
    return rewrite_gguf(tiny_path(kind), folder / "long.gguf", {f"{kind}.context_length": 4096})


def write_adapter(path, architecture, pairs):
    """A LoRA adapter with an alpha of 8. `pairs` has the matrices A and B for each weight's name."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    for name, (a, b) in pairs.items():
        writer.add_tensor(f"{name}.lora_a", a)
        writer.add_tensor(f"{name}.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_adapter(path, model_path, names, size):
    """An adapter of rank 4, with values of about `size`, for the weights whose names match."""
    reader, random = gguf.GGUFReader(model_path), np.random.default_rng(0)
    pairs = {
        tensor.name: [
            random.normal(0, size, shape).astype(np.float32)
            for shape in [(4, tensor.shape[0]), (tensor.shape[1], 4)]
        ]
        for tensor in reader.tensors
        if re.search(rf"\.({names})\.weight", tensor.name)
    }
    return write_adapter(path, reader.fields["general.architecture"].contents(), pairs)


def skip_unless_served(name):
    """For models that a hub mirror may refuse."""
    try:
        lb.inspect(name)
    except lb.ModelLoadError as error:
        if "403" not in str(error):
            raise
        pytest.skip(str(error))


def until(condition, patience=60, pause=0.02):
    """Wait for something that another thread or process does."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(pause)


def worker_of(llm):
    return llm._dispatcher.worker


def prepared(generations):
    """Wait until the engine's worker has been sent each of these."""

    def is_sent(reply):
        with reply.lock:
            return reply.status is not Status.PREPARING

    until(lambda: all(is_sent(generation._reply) for generation in generations), pause=0.001)
    return generations


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(app):
    """Run an ASGI app on loopback, and yield its URL."""
    import uvicorn

    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_level="warning", timeout_graceful_shutdown=5)
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    until(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def rpc_workers(count, threads=1):
    """Yields each worker's process, under its address."""

    def listening(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [
        sys.executable,
        "-m",
        "llamabind",
        "rpc-worker",
        "--device=cpu",
        f"--threads={threads}",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        started = {}
        for port in (free_port() for _ in range(count)):
            process = stack.enter_context(subprocess.Popen([*command, f"--port={port}"], **quiet))
            stack.callback(process.kill)
            until(functools.partial(listening, port))
            started[f"127.0.0.1:{port}"] = process
        yield started


def random_projector(path, n_embd, width=32):
    """Gemma 4's encoder without layers, which reads an image of up to 1,120 tokens in one pass."""
    writer, random, patch = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0), 3 * 48 * 48
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.vision.projector_type", "gemma4uv")
    sizes = {"embedding_length": width, "feed_forward_length": width, "projection_dim": n_embd}
    sizes |= {"attention.head_count": 1, "block_count": 0, "image_size": 224, "patch_size": 16}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    shapes = {"v.patch_embd.weight": (width, patch), "v.patch_embd.bias": (width,)}
    shapes |= {
        "v.position_embd.weight": (2, 1120, width),
        "mm.input_projection.weight": (n_embd, width),
    }
    for index, size in enumerate([patch, width, width], 1):
        shapes |= {f"v.patch_norm.{index}.{part}": (size,) for part in ("weight", "bias")}
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def picture(shade=0):
    """A part of a message, with a small image of one colour."""
    file = io.BytesIO()
    Image.new("RGB", (96, 96), (shade, 90, 200)).save(file, "PNG")
    return {"type": "image", "image": file.getvalue()}
