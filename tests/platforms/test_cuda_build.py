"""What a CUDA build chooses and finds, with scripts in place of NVIDIA's programs."""

import json
import os
import shutil
import subprocess

import pytest

from llamabind.capi import _loader
from tests.support import ROOT, run_python

pytestmark = pytest.mark.linux

CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]
CUDA_12_4 = [50, 52, 60, 61, 70, 75, 80, 86, 89, 90]
COMMON = "75-real;80-real;86-real;89-real;90;100-real;120-real"


def choose(folder, known, cards, portable=False):
    listings = {"nvcc": [f"compute_{n}" for n in known], "nvidia-smi": cards}
    for name, lines in listings.items():
        failing = "echo 'NVIDIA-SMI has failed, 580.9'; exit 9"
        (folder / name).write_text(f"#!/bin/sh\n{'; '.join(f'echo {x}' for x in lines) or failing}")
        (folder / name).chmod(0o755)
    (folder / "choose.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include({ROOT}/cmake/cuda_architectures.cmake)
        set(LLAMABIND_PORTABLE {portable})
        choose_cuda_architectures(nvcc chosen)
        message(STATUS "${{chosen}}")
    """)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = ["cmake", "-P", folder / "choose.cmake"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.stdout.removeprefix("-- ").strip(), " ".join(done.stderr.split())


@pytest.mark.checkout
@pytest.mark.parametrize(
    ("known", "cards", "chosen"),
    [
        (CUDA_13, ["9.0"], "90"),
        (CUDA_13, ["8.9", "12.0", "8.9"], "89;120-real"),
        (CUDA_13, ["6.1", "8.6"], "86"),
        (CUDA_12_4, ["12.0"], "90-virtual"),
    ],
)
def test_a_build_is_for_the_cards_that_are_present(tmp_path, known, cards, chosen):
    assert choose(tmp_path, known, cards) == (chosen, "")


@pytest.mark.checkout
def test_a_wheel_has_machine_code_for_the_common_cards(tmp_path):
    assert choose(tmp_path, CUDA_13, ["9.0"], portable=True) == (COMMON, "")
    assert choose(tmp_path, CUDA_12_4, [], portable=True)[0].endswith("89-real;90")


@pytest.mark.checkout
def test_no_card_or_too_old_a_card_is_explained(tmp_path):
    chosen, warning = choose(tmp_path, CUDA_13, [])
    assert (chosen, "set CUDAARCHS" in warning) == (COMMON, True)
    chosen, error = choose(tmp_path, CUDA_13, ["6.1"])
    assert (chosen, "Install an older CUDA Toolkit" in error) == ("", True)


@pytest.mark.parametrize(
    ("major", "advice"), [(12, "nvidia-cublas-cu12"), (13, '"nvidia-cublas==13.*"')]
)
def test_the_toolkit_that_built_it_is_found_or_its_version_is_named(tmp_path, major, advice):
    folder, toolkit = shutil.copytree(_loader.folder(), tmp_path / "lib"), tmp_path / "tool kit"
    toolkit.mkdir()

    def compile_(path, code, *needs):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name},--no-as-needed", "-o", path]
        subprocess.run(["cc", *flags, *needs, "-xc", "-"], input=code, text=True, check=True)
        return path

    inner = compile_(toolkit / f"libtestblasLt.so.{major}", "")
    outer = compile_(toolkit / f"libtestblas.so.{major}", "", inner)
    compile_(folder / "libggml-cuda.so", "void * ggml_backend_init(void) { return 0; }", outer)
    compile_(tmp_path / "libcuda.so.1", "")

    def why_missing(folders):
        build = _loader.build_info() | {"cuda": f"{major}.0", "toolkit": folders}
        (folder / "build.json").write_text(json.dumps(build))
        code = "from llamabind.runtime import devices; print(devices.why_missing('cuda'))"
        return run_python(code, env={"LLAMABIND_LIB_DIR": folder, "LD_LIBRARY_PATH": tmp_path})

    assert "its driver did not start" in why_missing(f"{tmp_path / 'gone'};{toolkit}")
    assert f"{outer.name} is missing" in why_missing("")
    assert advice in why_missing("")
