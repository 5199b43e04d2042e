"""The build's checks. Those that compile everything run with `make test-slow`."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import llamabind as lb
from llamabind.capi import _loader
from tests.support import ROOT, tiny_path

pytestmark = pytest.mark.checkout

PIN = json.loads((ROOT / "cmake" / "pin.json").read_text())


def run(*command, cwd=ROOT, check=True, **env):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == check, done.stdout[-4000:]
    return " ".join(done.stdout.split())


def configure(folder, *options, **env):
    return run("cmake", "-S", ROOT, "-B", folder, "-GNinja", *options, check=False, **env)


def test_the_pin_matches_the_submodule_and_the_build():
    assert run("git", "ls-files", "--stage", "vendor").split()[:2] == ["160000", PIN["commit"]]
    assert _loader.build_info()["pin"] == PIN["commit"]
    assert lb.__version__ == importlib.metadata.version("llamabind")


def test_a_missing_compiler_says_what_to_install(tmp_path):
    assert "apt install build-essential" in configure(tmp_path, CC="absent-cc", CXX="absent-c++")


def test_an_unknown_backend_lists_the_known(tmp_path):
    assert "Use cpu, cuda, vulkan or metal" in configure(tmp_path, "-DLLAMABIND_BACKEND=gpu")


@pytest.mark.parametrize(
    ("backend", "package", "advice"),
    [
        ("cuda", "CUDAToolkit", "cuda-toolkit"),
        ("vulkan", "Vulkan", "glslc"),
        ("metal", "None", "needs macOS"),
    ],
)
def test_a_missing_toolkit_says_what_to_install(tmp_path, backend, package, advice):
    assert advice in configure(
        tmp_path, f"-DLLAMABIND_BACKEND={backend}", f"-DCMAKE_DISABLE_FIND_PACKAGE_{package}=ON"
    )


def test_a_missing_source_says_how_to_supply_it(tmp_path):
    shutil.copy(ROOT / "cmake" / "fetch_source.py", tmp_path)
    (tmp_path / "pin.json").write_text(json.dumps(PIN | {"url": str(tmp_path / "absent")}))
    script, target = tmp_path / "fetch_source.py", tmp_path / "source"
    output = run(sys.executable, script, target, check=False, PIP_INDEX_URL=tmp_path.as_uri())
    assert f"git -C {target} checkout {PIN['commit']}" in output
    assert not target.exists()


def install_and_run(tmp_path, requirement, **env):
    """Into an empty environment, and then from outside the checkout and from within it."""
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(tmp_path / "env/bin/pip", "install", "--no-cache-dir", requirement, **env)
    code = "import sys, llamabind as lb; lb.Model(sys.argv[1]).context().decode([1]); print(lb.__file__)"
    assert str(tmp_path / "env") in run(
        tmp_path / "env/bin/python", "-c", code, tiny_path("llama"), cwd=tmp_path
    )
    inside = run(tmp_path / "env/bin/python", "-c", code, tiny_path("llama"), cwd=ROOT)
    assert str(ROOT / "llamabind") in inside


@pytest.mark.linux
def test_a_wheel_from_a_prebuilt_folder_needs_no_compiler(tmp_path):
    env = {"LLAMABIND_LIB_DIR": str(_loader.folder()), "CC": "absent-cc", "CXX": "absent-c++"}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT, **env)
    [wheel] = tmp_path.glob("llamabind-*-py3-none-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "llamabind/py.typed" in names
    assert {"LICENSE", "llama.cpp"} <= {
        n.rpartition("/")[2] for n in names if ".dist-info/licenses/" in n
    }
    install_and_run(tmp_path, wheel)


@pytest.mark.slow
def test_uv_builds_again_when_the_backend_changes(tmp_path):
    uv = [sys.executable, "-m", "uv"]
    env = {"LLAMABIND_LIB_DIR": str(_loader.folder()), "UV_CACHE_DIR": str(tmp_path / "cache")}
    run(*uv, "venv", "--python", sys.executable, tmp_path / "env", cwd=tmp_path)
    install = [*uv, "pip", "install", "--no-deps", "--python", tmp_path / "env", "-r", "needs.txt"]
    (tmp_path / "needs.txt").write_text(f"llamabind @ {ROOT.as_uri()}")
    run(*install, cwd=tmp_path, **env)
    # Only a second build can notice that the folder is another backend's.
    other = "vulkan" if _loader.build_info()["backend"] == "cuda" else "cuda"
    said = run(*install, cwd=tmp_path, check=False, LLAMABIND_BACKEND=other, **env)
    assert f"LLAMABIND_BACKEND is {other}" in said


@pytest.mark.slow
def test_uv_locks_a_checkout_without_our_index(tmp_path):
    shutil.copytree(ROOT / "plugins", tmp_path / "plugins")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    run(sys.executable, "-m", "uv", "lock", "--python", sys.executable, cwd=tmp_path)
    assert 'directory = "plugins/cuda"' in (tmp_path / "uv.lock").read_text()


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("route", ["folder", "git", "sdist"])
def test_install_from_source(tmp_path, clone, route):
    requirement = f"git+{clone.as_uri()}" if route == "git" else clone
    if route == "sdist":
        run(sys.executable, "-m", "build", "--sdist", cwd=clone)
        [requirement] = clone.glob("dist/*.tar.gz")
        with tarfile.open(requirement) as sdist:
            assert sum(member.size for member in sdist) < 35 << 20
            assert any(name.endswith("llama.cpp/include/llama.h") for name in sdist.getnames())
    install_and_run(tmp_path, requirement)
