import os
import shutil
import subprocess

import pytest

from tests import checkpoints, hub
from tests.support import python_command, rewrite_gguf, run_python, tiny_path

OPEN = """
    for name in sys.argv[1:]:
        name, _, revision = name.partition("@")
        try:
            print(lb.Model(name, revision=revision or None).path.name)
        except lb.ModelLoadError as error:
            print(*str(error).split())
"""


@pytest.fixture
def server(tmp_path):
    repo = tmp_path / "acme" / "tiny"
    (repo / "Q4_K_M").mkdir(parents=True)
    for name in ("tiny-Q8_0.gguf", "tiny.F16.gguf", "tiny.BF16.gguf", "mmproj-Q8_0.gguf"):
        shutil.copy(tiny_path("llama"), repo / name)
    rewrite_gguf(tiny_path("llama"), repo / "Q4_K_M" / "tiny.gguf", split_max_tensors=20)
    checkpoints.make(tmp_path / "acme" / "raw", shards=2)
    with hub.serve(tmp_path) as server:
        yield server


def open_models(server, *names, **env):
    return run_python(OPEN, *names, env=server.env | env).splitlines()


def downloads(server):
    return sorted({path.rpartition("/")[2] for _, path in server.requests if "/resolve/" in path})


def test_selectors_download_only_what_they_name(server):
    opened = open_models(
        server, "acme/tiny:q8_0", "acme/tiny:F16", "acme/tiny:Q4_K_M", "acme/tiny:tiny.F16.gguf"
    )
    shards = sorted(path.name for path in server.root.glob("acme/tiny/Q4_K_M/*"))
    assert opened == ["tiny-Q8_0.gguf", "tiny.F16.gguf", shards[0], "tiny.F16.gguf"]
    assert downloads(server) == [*shards, "tiny-Q8_0.gguf", "tiny.F16.gguf"]


def test_bad_names_are_answered(server):
    unknown, absent, revision = open_models(server, "acme/tiny:Q4_K", "acme/absent", "acme/tiny@v9")
    assert "matches no file" in unknown
    assert "acme/tiny:tiny-Q8_0.gguf" in unknown
    assert "mmproj" not in unknown
    assert "no such path or repository" in absent
    assert "no revision 'v9'" in revision
    assert downloads(server) == []


def test_the_cache_comes_first(server):
    first = open_models(server, "acme/tiny:Q8_0", "acme/raw:Q8_0")
    server.requests.clear()
    assert (
        open_models(server, "acme/tiny:Q8_0", "acme/raw:Q8_0")
        == first
        == ["tiny-Q8_0.gguf", "raw-Q8_0.gguf"]
    )
    assert server.requests == []


def test_a_file_added_later_is_found(server):
    open_models(server, "acme/tiny:Q8_0")
    shutil.copy(tiny_path("llama"), server.root / "acme/tiny/tiny-Q6_K.gguf")
    assert open_models(server, "acme/tiny:Q6_K") == ["tiny-Q6_K.gguf"]


def test_offline_uses_what_other_tools_downloaded(server):
    download = "from huggingface_hub import hf_hub_download; hf_hub_download('acme/tiny', 'tiny-Q8_0.gguf')"
    run_python(download, env=server.env | {"HF_HUB_DISABLE_PROGRESS_BARS": 1})
    server.requests.clear()
    cached, absent = open_models(server, "acme/tiny:Q8_0", "acme/raw", HF_HUB_OFFLINE=1)
    assert cached == "tiny-Q8_0.gguf"
    assert "HF_HUB_OFFLINE" in absent
    assert server.requests == []


def test_progress_is_shown_when_asked(server):
    command = python_command("lb.Model('acme/raw', progress=True)")
    done = subprocess.run(
        command, env=os.environ | server.env, capture_output=True, text=True, check=True
    )
    assert "safetensors: 100%" in done.stderr
    assert "Converting: 100%" in done.stderr


def test_an_unsupported_model_is_refused_before_its_weights_download(server):
    checkpoints.make(server.root / "acme" / "odd", architectures=["OddForCausalLM"])
    [message] = open_models(server, "acme/odd")
    assert "OddForCausalLM" in message
    assert "is not supported" in message
    assert downloads(server) == ["config.json"]


def test_the_projector_is_fetched_only_when_needed(server):
    code = "model = lb.Model('acme/tiny:Q8_0'); sys.argv[1:] and print(model._weights.projector.find().name)"
    run_python(code, env=server.env)
    assert downloads(server) == ["tiny-Q8_0.gguf"]
    assert run_python(code, "image", env=server.env) == "mmproj-Q8_0.gguf"
