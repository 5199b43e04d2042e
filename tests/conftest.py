import re
import sys

import gguf
import pytest
from hypothesis import HealthCheck, settings

import llamabind as lb
from llamabind.capi import _loader
from tests.gpu import stand_in
from tests.support import SMOL, rewrite_gguf, tiny_path

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--tiny-only", action="store_true", help="skip tests that need a real model")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("needs fork, signals or a terminal")
    if item.config.getoption("tiny_only") and {"smol", "quick"} & set(item.fixturenames):
        pytest.skip("needs a real model")


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct at 16 bits."""
    with lb.Model(SMOL, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def quick():
    """The same model at Q8_0, where exact figures do not matter."""
    with lb.Model(f"{SMOL}:Q8_0", device="cpu") as model:
        yield model


@pytest.fixture
def tiny():
    """A random Llama of two layers and 128 tokens."""
    with lb.Model(tiny_path("llama"), device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def shallow(quick, tmp_path_factory):
    """Its first layer alone, for replies that a test dictates."""
    names = [tensor.name for tensor in gguf.GGUFReader(quick.path).tensors]
    later = dict.fromkeys(name for name in names if re.match(r"blk\.[1-9]", name))
    path = tmp_path_factory.mktemp("shallow") / "m.gguf"
    rewrite_gguf(quick.path, path, {"llama.block_count": 1}, later)
    with lb.Model(path, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def built_stand_in(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    return stand_in.build(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def gpu(built_stand_in, monkeypatch):
    """Makes the stand-in the GPU of this process and of those that it starts."""
    _loader.load()
    built_stand_in.reset()
    monkeypatch.setenv("LLAMABIND_LIB_DIR", str(built_stand_in.folder))
    monkeypatch.setenv("STAND_IN_CONTROLS", str(built_stand_in.file))
    others = [a for a in _loader.attempts if a.backend not in _loader.GPU_BACKENDS]
    monkeypatch.setattr(_loader, "attempts", others)
    monkeypatch.setattr(_loader, "_gpu_starters", {})
    monkeypatch.setattr(_loader, "_gpus_are_registered", True)  # it would stay in ggml's list
    return built_stand_in
