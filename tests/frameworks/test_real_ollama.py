"""Our server beside Ollama's, on a store that Ollama wrote. Run `make test-ollama`."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import llamabind as lb
from llamabind.server import create_app
from tests.embed.test_embedder import MINILM
from tests.embed.texts import MULTILINGUAL
from tests.support import SMOL, free_port, rewrite_gguf, serving, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama"),
]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "What is the capital of France?"}
# Ollama has a repetition penalty by default.
GREEDY = {"temperature": 0, "num_predict": 6, "repeat_penalty": 1}
PIRATE = """FROM smol
SYSTEM You are a pirate.
MESSAGE user Hi
MESSAGE assistant Arr!
PARAMETER temperature 0
PARAMETER num_predict 3
"""


def modelfiles(folder):
    """Each model's Modelfile and flags. Ollama itself quantizes one, and converts another."""
    checkpoint = Path(hf_hub_download(SMOL, "model.safetensors")).parent
    minilm = lb.inspect(MINILM).path
    raw = rewrite_gguf(minilm, folder / "raw.gguf", {"bert.normalize_embeddings": False})
    multilingual = lb.inspect(MULTILINGUAL).path
    return {
        "smol": [f"FROM {lb.inspect(f'{SMOL}:Q8_0').path}"],
        "me/pirate:v1": [PIRATE],
        "quantized": [f"FROM {lb.inspect(SMOL).path}", "--quantize", "q8_0"],
        "converted": [f"FROM {shutil.copytree(checkpoint, folder / 'checkpoint')}"],
        "minilm": [f"FROM {minilm}"],
        "raw": [f"FROM {raw}"],
        "multilingual": [f"FROM {multilingual}"],
    }


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, theirs = tmp_path_factory.mktemp("ollama"), f"http://127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}

    def run(url, *arguments):
        options = {"env": env | {"OLLAMA_HOST": url}, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.check_output(["ollama", *arguments], cwd=folder, **options)

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(theirs).is_success

    server = subprocess.Popen(["ollama", "serve"], env=env | {"OLLAMA_HOST": theirs})
    try:
        until(is_up)
        files = modelfiles(folder)
        for name, (text, *flags) in files.items():
            (folder / "Modelfile").write_text(text)
            run(theirs, "create", name, *flags)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OLLAMA_MODELS", str(folder / ".ollama/models"))
            with serving(create_app({name: f"ollama://{name}" for name in files})) as ours:
                yield SimpleNamespace(ours=ours, theirs=theirs, run=run)
    finally:
        server.terminate()
        server.wait()


def both(servers, route, **body):
    """Our answer and Ollama's."""
    urls = [f"{url}/api/{route}" for url in (servers.ours, servers.theirs)]
    return [httpx.post(url, json=body, timeout=120).raise_for_status().json() for url in urls]


def same_chat(servers, **body):
    ours, theirs = both(servers, "chat", stream=False, **body)
    keys = ["message", "done_reason", "prompt_eval_count"]
    assert [ours[key] for key in keys] == [theirs[key] for key in keys]
    return ours, theirs


@pytest.mark.parametrize("model", ["smol", "SMOL:Latest", "quantized", "converted"])
def test_a_chat(servers, model):
    answers = same_chat(
        servers, model=model, messages=[SYSTEM, QUESTION], options=GREEDY, logprobs=True
    )
    ours, theirs = ([each["logprob"] for each in answer["logprobs"]] for answer in answers)
    np.testing.assert_allclose(ours, theirs, atol=0.05)


@pytest.mark.parametrize("messages", [[QUESTION], [SYSTEM, QUESTION]])
def test_a_modelfile_is_applied(servers, messages):
    ours, _ = same_chat(
        servers, model="me/pirate:v1", messages=messages, options={"repeat_penalty": 1}
    )
    assert ours["eval_count"] == 3


@pytest.mark.parametrize("limit", [0, -1, -2])
def test_a_limit_below_one_is_no_limit(servers, limit):
    options = GREEDY | {"num_predict": limit, "stop": ["Paris"]}
    same_chat(servers, model="smol", messages=[SYSTEM, QUESTION], options=options)


def test_a_raw_prompt(servers):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ours, theirs = both(
        servers, "generate", model="smol", prompt=prompt, raw=True, options=GREEDY, stream=False
    )
    keys = ["response", "done_reason", "prompt_eval_count", "eval_count"]
    assert [ours[key] for key in keys] == [theirs[key] for key in keys]


@pytest.mark.parametrize("model", ["minilm", "raw", "multilingual"])
def test_embeddings(servers, model):
    for dimensions in (0, 64):
        ours, theirs = both(
            servers, "embed", model=model, input=["A ferry.", "Bread."], dimensions=dimensions
        )
        np.testing.assert_allclose(ours["embeddings"], theirs["embeddings"], atol=2e-3)
        assert ours["prompt_eval_count"] == theirs["prompt_eval_count"]
    ours, theirs = both(servers, "embeddings", model=model, prompt="A ferry.")
    np.testing.assert_allclose(ours["embedding"], theirs["embedding"], atol=0.01)


def test_ollama_s_command_line_is_a_client(servers):
    said = [
        servers.run(url, "run", "me/pirate:v1", QUESTION["content"])
        for url in (servers.ours, servers.theirs)
    ]
    assert said[0].split()[:2] == said[1].split()[:2] == ["The", "capital"]
    assert "smol:latest" in servers.run(servers.ours, "list")
    assert "Q8_0" in servers.run(servers.ours, "show", "smol")
    assert "Stopping" not in servers.run(servers.ours, "ps")
