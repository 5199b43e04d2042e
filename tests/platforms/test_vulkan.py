"""On the first Vulkan device, which is lavapipe (mesa-vulkan-drivers) where there is no GPU."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

import llamabind as lb
from tests.gpu.test_device import FORKING
from tests.platforms.installed import GREEDY, Installed, index_of
from tests.support import tiny_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
REQUIREMENT = f"llamabind[vulkan]=={lb.__version__}+base"
FIRST = {"GGML_VK_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with index_of("vulkan", tmp_path_factory.mktemp("site")) as url:
        yield url


@pytest.fixture(scope="module")
def installed(tmp_path_factory, index):
    return Installed(tmp_path_factory.mktemp("vulkan"), REQUIREMENT, f"--extra-index-url={index}")


def test_doctor_shows_the_plug_in(installed):
    said = installed.call(installed.folder / "bin/llamabind", "doctor", **FIRST)
    assert "llamabind_vulkan" in said
    assert "vulkan:0: " in said


def test_a_locked_uv_project_chats_with_no_compiler(tmp_path, index, quick):
    (tmp_path / "pyproject.toml").write_text(f"""
        [project]
        name = "service"
        version = "1"
        requires-python = ">=3.10"
        dependencies = ["llamabind[vulkan]"]

        [[tool.uv.index]]
        url = "{index}"
    """)

    def uv(*arguments):
        env = os.environ | FIRST | {"PATH": "", "UV_PYTHON": sys.executable}
        done = subprocess.run(
            [find_uv_bin(), *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv("lock")
    assert f'"{lb.__version__}+vulkan"' in (tmp_path / "uv.lock").read_text()
    uv("sync", "--locked", "--no-build")
    code = """if True:
        import sys, llamabind as lb
        with lb.Engine(sys.argv[1], device="vulkan", n_ctx=256, threads=1) as llm:
            reply = llm.chat("What is the capital of France?", temperature=0, max_tokens=8).result()
            print(set(llm.model.layer_devices), reply.text)
    """
    said = uv("run", "--locked", "python", "-c", code, quick.path)
    assert said.startswith("{'vulkan:0'}")
    assert "Paris" in said


def test_the_same_tokens_as_the_cpu(installed, quick):
    code = (
        GREEDY
        + """
    layers, text = greedy("vulkan")
    assert layers == ("vulkan:0",) * 30, layers
    print(text == greedy("cpu")[1], text)
    """
    )
    assert installed.run(code, quick.path, **FIRST).startswith("True  Paris")


def test_placement(installed):
    code = """
        print(lb.Model(sys.argv[1]).layer_devices, lb.Model(sys.argv[1], gpu_layers=2).layer_devices)
        whole, split = lb.estimate(sys.argv[1]), lb.estimate(sys.argv[1], gpu_layers=2)
        assert whole.devices["vulkan:0"].weights > split.devices["vulkan:0"].weights > 0
        model = lb.Model(sys.argv[1], cpu_experts=True)
        model.context().decode([1, 2])
        if not os.fork():
            try:
                model.context()
            except lb.ForkError:
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
    """
    layers = installed.run(code, tiny_path("llama", "moe"), **FIRST)
    assert layers == "('vulkan:0', 'vulkan:0') ('cpu', 'vulkan:0')"


def test_no_device_is_explained_and_warned_of_once(installed):
    code = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [lb.Model(sys.argv[1]).device for _ in range(2)] == ["cpu", "cpu"]
        assert len(caught) == 1
        try:
            lb.Model(sys.argv[1], device="vulkan")
        except lb.BackendError as error:
            print(error)
    """
    assert "driver is installed" in installed.run(
        code, tiny_path("llama"), VK_ICD_FILENAMES="absent.json"
    )


def test_a_cache_type_that_vulkan_lacks(installed):
    code = """
        try:
            lb.Model(sys.argv[1], device="vulkan").context(kv_type="f8_e4m3")
        except lb.InvalidInputError as error:
            print(error)
    """
    assert "vulkan:0 lacks kv_type='f8_e4m3'" in installed.run(code, tiny_path("llama"), **FIRST)


def test_the_driver_starts_late_and_is_refused_after_a_fork(installed):
    env = FIRST | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    printed = installed.run(FORKING, tiny_path("llama"), '{"device": "vulkan"}', **env)
    assert printed.split() == ["ran", "refused", "ran", "refused"]
