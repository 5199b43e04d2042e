import os
import shutil
import stat
import sys
import zipfile
from pathlib import Path

import pytest

from tests.platforms.installed import SMOKE, Installed, wheel_of
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def wheel():
    return wheel_of("portable")


@pytest.fixture(scope="module")
def tools(tmp_path_factory, wheel):
    return Installed(tmp_path_factory.mktemp("tools"), wheel, "pyinstaller")


def test_the_wheel_is_self_contained_and_small(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert not any(stat.S_ISLNK(entry.external_attr >> 16) for entry in archive.infolist())
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
        assert not any(b"libgomp" in archive.read(name) for name in libraries)
    assert sum("ggml-cpu" in name for name in libraries) == 14
    assert "py3-none-manylinux" in wheel.name
    assert wheel.stat().st_size < 30e6


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_each_python_with_no_compiler(wheel, tmp_path, version):
    managed = Path(sys.base_prefix).parent.glob(f"{version}.*/bin/python")
    python = (
        next(managed, None)
        or shutil.which(f"python{version}")
        or pytest.skip(f"no Python {version}")
    )
    installed = Installed(tmp_path, wheel, python=python)
    assert installed.call(installed.python, SMOKE).startswith("ran")


def test_an_old_cpu(tools):
    old = shutil.which("qemu-x86_64"), "-cpu", "Nehalem", tools.python
    assert "variant sse42" in tools.call(*old, "-m", "llamabind", "doctor")
    assert tools.call(*old, SMOKE).startswith("ran")


def test_a_frozen_program(tools):
    tools.call(tools.folder / "bin/pyinstaller", "--noconfirm", "--paths", ROOT / "tests", SMOKE)
    assert tools.call(tools.folder / "dist/smoke/smoke").startswith("ran")


@pytest.mark.parametrize("other", ["torch", "llama_cpp"])
@pytest.mark.parametrize("order", ["ours, theirs, ours", "theirs, ours, theirs"])
def test_beside_other_libraries(tools, quick, other, order):
    if other == "torch":
        tools.install("torch==2.13.0")
    else:  # on a llama.cpp of its own, from `make peers`
        tools.install(
            "llama-cpp-python==0.3.38", CMAKE_ARGS="-DLLAMA_BUILD=OFF", PATH=os.environ["PATH"]
        )
    code = f"""
        def ours():
            assert list(lb.Model(sys.argv[1]).context().stream("The capital of France is", max_tokens=1)) == [" Paris"]

        def theirs():
            import {other} as other
            if other.__name__ == "torch":
                assert (other.ones(300, 300) @ other.ones(300, 300)).sum() == 300**3
            else:
                llm = other.Llama(sys.argv[1], verbose=False)
                assert llm("The capital of France is", max_tokens=1, temperature=0)["choices"][0]["text"] == " Paris"

        for use in ({order}):
            use()
        print(len(lb.devices()))
    """
    assert tools.run(code, quick.path, LLAMA_CPP_LIB_PATH=str(ROOT / "build/peers/bin")) == "1"
