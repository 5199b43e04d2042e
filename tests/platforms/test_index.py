"""`make index`, with pip as its judge."""

import importlib.metadata
import json
import shutil
import subprocess
import sys

import pytest
from wheel.wheelfile import WheelFile

import llamabind as lb
from tests.platforms.installed import Installed, make_index, served, wheel_of


def empty_wheel(folder, version, name="llamabind", python=">=3.10", fields=""):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    path, info = folder / f"{stem}-py3-none-any.whl", f"{stem}.dist-info"
    with WheelFile(path, "w") as wheel:
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        fields = f"Name: {name}\nVersion: {version}\nRequires-Python: {python}\n{fields}"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\n{fields}")
    return path


def chosen_by_pip(requirement, *options):
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--dry-run"]
    command += ["--ignore-installed", "--no-cache-dir", "--report=-", *options, requirement]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return done.stderr
    return sorted(item["metadata"]["version"] for item in json.loads(done.stdout)["install"])


@pytest.mark.parametrize("elsewhere", [False, True])
def test_one_index_serves_every_backend(tmp_path, elsewhere):
    wheels = tmp_path / "the wheels"
    for version in ("0.1.0", "0.2.0"):
        extra = f"Provides-Extra: cuda\nRequires-Dist: llamabind-cuda=={version}+cu130; extra == 'cuda'\n"
        empty_wheel(wheels / version, f"{version}+base", fields=extra)
    empty_wheel(wheels / "0.1.0", "0.1.0+cu130", "llamabind-cuda")  # the later one failed to build
    empty_wheel(wheels / "0.3.0", "0.3.0+base", python=">=4")
    with served(tmp_path) as url:
        for _ in range(2):  # the second replaces the first
            options = [f"--url={url}/the%20wheels/"] if elsewhere else []
            assert make_index(wheels, tmp_path / "site", *options).returncode == 0
        index = f"--index-url={url}/site"
        assert chosen_by_pip("llamabind", index) == ["0.2.0+base"]
        assert chosen_by_pip("llamabind[cuda]", index) == ["0.1.0+base", "0.1.0+cu130"]
    assert bool(list((tmp_path / "site").rglob("*.whl"))) != elsewhere


@pytest.mark.skipif(sys.platform == "darwin", reason="the extras are empty on macOS")
@pytest.mark.parametrize("name", ["llamabind-cuda", "llamabind-vulkan"])
def test_a_package_of_that_name_on_a_public_index_satisfies_no_extra(tmp_path, name):
    [pin] = [r.partition(";")[0] for r in importlib.metadata.requires("llamabind") if name in r]
    for version in (lb.__version__, "99"):
        empty_wheel(tmp_path, version, name)
    refusal = chosen_by_pip(pin, "--no-index", f"--find-links={tmp_path}")
    assert f"from versions: {lb.__version__}, 99" in refusal


def test_what_would_make_a_wrong_index_is_refused(tmp_path):
    wheels, site = tmp_path / "wheels", tmp_path / "site"
    assert "has no wheels" in make_index(wheels, site).stderr
    plain = empty_wheel(wheels, "0.1.0")
    assert "label_wheel.py" in make_index(wheels, site).stderr
    plain.write_bytes(plain.read_bytes()[:-30])
    assert "not a whole wheel" in make_index(wheels, site).stderr
    assert "not an index" in make_index(wheels, tmp_path).stderr
    assert not site.exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_one_command_installs_with_no_compiler_and_chats(tmp_path, quick):
    (tmp_path / "wheels").mkdir()
    shutil.copy(wheel_of("portable"), tmp_path / "wheels")
    assert make_index(tmp_path / "wheels", tmp_path / "site").returncode == 0
    with served(tmp_path / "site") as url:
        user = Installed(tmp_path / "env", "llamabind", f"--extra-index-url={url}")
    assert "+base" in user.call(user.python, "-m", "pip", "show", "llamabind")
    question = "What is the capital of France?"
    chat = [user.folder / "bin/llamabind", "chat", quick.path, question, "--temperature=0", "-n20"]
    assert "Paris" in user.call(*chat, PATH="")
