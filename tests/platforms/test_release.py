"""The release's scripts, in a copy of the tree, with stand-ins for the programs that they call."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.checkout, pytest.mark.linux]

BASE = "llamabind-1.2.0-py3-none-any.whl"
PLUGIN = "llamabind_cuda-1.2.0+cu130-py3-none-any.whl"
PROGRAMS = {
    # A release is a folder. As gh does, it refuses to replace an asset or to download none.
    "gh": """
        cd "$TREE"; release=releases/$3
        case $2 in
        list) ls -r releases ;;
        view) ls "$release" ;;
        create) mkdir "$release" ;;
        upload) [ ! -e "$release/${4##*/}" ] && cp "$4" "$release" ;;
        download) mkdir -p "$7" && cp "$release"/$5 "$7" ;;
        esac""",
    "make": 'find "${2#WHEELS=}" -type f -printf "%P\\n" | sort >indexed',
    "git": "echo pyproject.toml",
    "python": """
        if [ "$2" = venv ]; then mkdir -p "$4/bin"; exec cp "$0" "$4/bin"; fi
        echo "devices=$GGML_METAL_DEVICES $*" >>"$TREE/calls" """,
    "nvcc": """
        [ "$1" != --version ] || exec cat "$TREE/toolkit"
        echo "$3" >>"$TREE/compiled"; cp "$3" "$5"; ! grep -q error "$3" """,
}


class Tree:
    def __init__(self, root):
        self.root = root
        shutil.copytree(Path(__file__).parents[2] / "release", root / "release")
        (root / "releases").mkdir()
        self.write("pyproject.toml", 'version = "1.2.0"\nminimum-version = "9"\n')
        self.write("cmake/pin.json", "a pin")
        self.write("toolkit", "13.0")
        for name, script in PROGRAMS.items():
            self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def write(self, name, text=""):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        return (self.root / name).read_text()

    def run(self, *command, **env):
        env = os.environ | env | {"TREE": str(self.root), "GGML_METAL_DEVICES": ""}
        env["PATH"] = f"{self.root}/bin:{env['PATH']}"
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)

    def publish(self, tag="v1.2.0"):
        return self.run("release/publish.sh", tag, "repository")

    def test_wheel(self, **env):
        """Returns the calls of the new environment's Python."""
        for name in ("models", "ggml", "include", "docs"):
            self.write(f"vendor/llama.cpp/{name}/file")
        self.write("build/tiny/done")
        done = self.run("release/test_wheel.sh", self.write(BASE), PYTHON="python", **env)
        assert done.returncode == 0, done.stderr
        return self.read("calls").splitlines()

    def build(self, sources, flag="-O3", part="", status=0):
        """Returns the sources that reached the compiler."""
        self.write("compiled")
        for source in sources:
            command = ["release/cuda_objects.py", "nvcc", flag, "-c", source, "-o", f"{source}.o"]
            assert self.run(sys.executable, "-S", *command, CUDA_PART=part).returncode == status
        return self.read("compiled").split()

    def keep_objects(self):
        store = self.root / "build/cuda-objects"
        (store / "used").rename(store / "known")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@pytest.mark.parametrize("tag", ["v1.2.1", "v1.2", "1.2.0", "v1.2.0rc1"])
def test_a_tag_that_is_not_the_version_publishes_nothing(tree, tag):
    tree.write(f"wheelhouse/{BASE}")
    done = tree.publish(tag)
    assert done.returncode == 1
    assert "Tag v1.2.0" in done.stderr
    assert not os.listdir(tree.root / "releases")


def test_no_release_is_made_when_no_wheel_passed(tree):
    tree.write("wheelhouse/cuda-objects-linux.tar")
    assert "No wheel passed" in tree.publish().stderr
    assert not os.listdir(tree.root / "releases")


def test_what_passed_is_published_and_a_second_run_only_adds(tree):
    tree.write(f"wheelhouse/{BASE}", "first")
    assert tree.publish().returncode == 0
    assert tree.read("indexed").split() == [f"v1.2.0/{BASE}"]

    for name in (BASE, PLUGIN, "cuda-objects-linux.tar"):
        tree.write(f"wheelhouse/{name}", "second")
    assert tree.publish().returncode == 0
    assert set(tree.read("indexed").split()) == {f"v1.2.0/{BASE}", f"v1.2.0/{PLUGIN}"}
    assert tree.read(f"releases/v1.2.0/{BASE}") == "first"
    assert tree.read("releases/v1.2.0/cuda-objects-linux.tar") == "second"


@pytest.mark.parametrize(("system", "chats"), [("Darwin arm64", True), ("Linux x86_64", False)])
def test_a_mac_wheel_chats_before_metal_is_turned_off(tree, system, chats):
    tree.write("bin/uname", f"#!/bin/sh\necho {system}").chmod(0o755)
    calls = tree.test_wheel()
    assert ("devices= release/chat_on.py metal" in calls) == chats
    assert calls[-1].startswith("devices=0 -m pytest")


def test_a_plugin_is_installed_through_the_extra_and_looked_for(tree):
    tree.write(f"wheelhouse/{PLUGIN}")
    calls = tree.test_wheel(PLUGINS="wheelhouse")
    assert calls[0].endswith(f"--find-links {tree.root}/wheelhouse ./{BASE}[dev,server,cuda]")
    assert any(call.endswith(" cuda") for call in calls[1:])


def test_objects_come_from_the_latest_release_that_has_them(tree):
    fetch = ("release/fetch_objects.sh", "objects.tar", "known")
    assert tree.run(*fetch).returncode == 0  # the first tag
    for tag in ("v1", "v2"):
        tree.write(f"releases/{tag}/{BASE}")
        tree.run("tar", "-cf", f"releases/{tag}/objects.tar", tree.write(f"of-{tag}").name)
    tree.write(f"releases/v3/{BASE}")
    assert tree.run(*fetch).returncode == 0
    assert os.listdir(tree.root / "known") == ["of-v2"]


def test_the_parts_compile_each_file_once_and_the_whole_build_none(tree):
    sources = [f"ggml-cuda/{name}.cu" for name in ("acc", "mmq", "fattn", "norm", "rope")]
    for source in sources:
        tree.write(source, source)
    first, second = (tree.build(sources, part=f"{n}-of-2") for n in (1, 2))
    assert first
    assert second
    assert sorted(first + second) == sorted(sources)
    tree.keep_objects()
    assert tree.build(sources) == []
    assert [tree.read(f"{source}.o") for source in sources] == sources
    assert len(os.listdir(tree.root / "build/cuda-objects/used")) == len(sources)


@pytest.mark.parametrize("changed", ["cmake/pin.json", "toolkit", "ggml-cuda/acc.cu", "flags"])
def test_an_object_is_not_reused_once_an_input_changes(tree, changed):
    sources = ["ggml-cuda/acc.cu"]
    tree.write(sources[0])
    tree.build(sources)
    tree.keep_objects()
    tree.write(changed, "other")
    assert tree.build(sources, "-O2" if changed == "flags" else "-O3") == sources


def test_a_failed_compile_is_not_kept(tree):
    tree.write("ggml-cuda/acc.cu", "error")
    tree.build(["ggml-cuda/acc.cu"], status=1)
    assert not (tree.root / "build/cuda-objects/used").exists()
