import shutil
import subprocess

import pytest

import llamabind as lb
from tests.platforms.installed import GREEDY, SMOKE, Installed, index_of
from tests.support import tiny_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
HAS_GPU = (
    shutil.which("nvidia-smi") and not subprocess.run("nvidia-smi", capture_output=True).returncode
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """With NVIDIA's libraries, which the plug-in depends on."""
    with index_of("cuda", tmp_path_factory.mktemp("site")) as url:
        folder = tmp_path_factory.mktemp("cuda")
        return Installed(
            folder, f"llamabind[cuda]=={lb.__version__}+base", f"--extra-index-url={url}"
        )


@pytest.mark.skipif(bool(HAS_GPU), reason="needs a machine with no driver")
def test_with_no_driver_the_cpu_runs_and_cuda_explains_itself(installed):
    assert installed.call(installed.python, SMOKE).startswith("ran")
    code = """
        try:
            lb.Model(sys.argv[1], device="cuda")
        except lb.BackendError as error:
            print(error)
    """
    assert "no NVIDIA driver" in installed.run(code, tiny_path("llama"))


def test_libraries_from_pip_are_found(installed):
    code = """
        from llamabind.capi import _backends, _loader
        lb.devices()
        [problem] = [attempt.problem for attempt in _loader.attempts if attempt.backend == "cuda"]
        print(problem and _backends.missing_library(problem))
    """
    # The driver's library is the last that the module asks for.
    assert installed.run(code, LD_LIBRARY_PATH="") == ("None" if HAS_GPU else "libcuda.so.1")


@needs_gpu
def test_the_same_tokens_as_the_cpu(installed, quick):
    code = (
        GREEDY
        + """
    assert greedy("cuda:0") == (("cuda:0",) * 30, greedy("cpu")[1])
    print("same")
    """
    )
    assert installed.run(code, quick.path) == "same"


@needs_gpu
def test_two_models_at_once_and_memory_comes_back(installed, quick):
    code = """
        def cycle():
            with lb.Engine(sys.argv[1], device="cuda:0") as a, lb.Engine(sys.argv[1], device="cuda:0") as b:
                running = [llm.generate("The capital of France is", temperature=0, max_tokens=1) for llm in (a, b)]
                assert [generation.result().text for generation in running] == [" Paris"] * 2
            return next(device.memory_free for device in lb.devices() if device.name == "cuda:0")

        print(cycle() - min(cycle() for _ in range(3)))
    """
    assert int(installed.run(code, quick.path)) < 32 << 20
