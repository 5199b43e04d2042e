"""`make index`, with pip as its judge."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from wheel.wheelfile import WheelFile

from tests.platforms.installed import Installed, wheel_of
from tests.support import ROOT


@contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_index(*arguments):
    command = [sys.executable, ROOT / "release/make_index.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def empty_wheel(folder, version, python=">=3.10"):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"llamabind-{version}-py3-none-any.whl", f"llamabind-{version}.dist-info"
    with WheelFile(path, "w") as wheel:
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        fields = f"Name: llamabind\nVersion: {version}\nRequires-Python: {python}\n"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\n{fields}")
    return path


def chosen_by_pip(index):
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--dry-run"]
    command += ["--ignore-installed", "--no-cache-dir", "--report=-", f"--index-url={index}"]
    [item] = json.loads(subprocess.check_output([*command, "llamabind"]))["install"]
    return item["metadata"]["version"]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_each_backend_has_an_index_of_its_own(tmp_path, elsewhere):
    wheels = tmp_path / "the wheels"
    for version in ("0.1.0+cpu", "0.1.0+cu130", "0.1.0+vulkan"):
        empty_wheel(wheels / "v0.1", version)
    empty_wheel(wheels / "v0.2", "0.2.0+cu130")
    empty_wheel(wheels / "v0.3", "0.3.0+cu130", python=">=4")
    with served(tmp_path) as url:
        for _ in range(2):  # the second replaces the first
            options = [f"--url={url}/the%20wheels/"] if elsewhere else []
            assert make_index(wheels, tmp_path / "site", *options).returncode == 0
        assert chosen_by_pip(f"{url}/site/cpu") == "0.1.0+cpu"
        assert chosen_by_pip(f"{url}/site/cuda") == "0.2.0+cu130"
    assert bool(list((tmp_path / "site").rglob("*.whl"))) != elsewhere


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
        user = Installed(tmp_path / "env", "llamabind", f"--extra-index-url={url}/cpu")
    assert "+cpu" in user.call(user.python, "-m", "pip", "show", "llamabind")
    question = "What is the capital of France?"
    chat = [user.folder / "bin/llamabind", "chat", quick.path, question, "--temperature=0", "-n20"]
    assert "Paris" in user.call(*chat, PATH="")
