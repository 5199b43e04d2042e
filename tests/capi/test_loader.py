import json
import os
import platform
import shutil
import subprocess

import pytest

from llamabind.capi import _loader
from tests.support import python_command, run_python, tiny_path

REPORT = """
    try:
        print([device.name for device in lb.devices()])
    except lb.BackendError as error:
        print(error)
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(_loader.folder(), tmp_path / "lib")


def test_import_is_light():
    run_python("""
        assert not {"numpy", "cffi", "_cffi_backend", "huggingface_hub"} & set(sys.modules)
        import llamabind.capi, llamabind.samplers
        assert threading.active_count() == 1
        assert "libllamabind" not in open("/proc/self/maps").read()
    """)


def test_another_folder_can_be_selected(folder):
    maps = run_python(
        "lb.devices(); print(open('/proc/self/maps').read())", env={"LLAMABIND_LIB_DIR": folder}
    )
    assert str(folder / "libllamabind.so") in maps
    assert str(_loader.folder()) not in maps


def test_a_folder_from_other_headers_is_refused(folder):
    (folder / "build.json").write_text(json.dumps(_loader.build_info() | {"headers": "0"}))
    assert "other headers" in run_python(REPORT, env={"LLAMABIND_LIB_DIR": folder})
    assert "not a llamabind library folder" in run_python(
        REPORT, env={"LLAMABIND_LIB_DIR": folder.parent}
    )


def test_backends_never_load_from_the_working_directory(folder, tmp_path):
    for module in folder.glob("libggml-cpu*"):
        planted = module.rename(tmp_path / module.name)
    code = """
        from llamabind.capi import lib
        try:
            lib.llama_backend_init()
        except lb.BackendError as error:
            print(error)
        assert "libggml-cpu" not in open("/proc/self/maps").read()
    """
    env = {"LLAMABIND_LIB_DIR": folder, "GGML_BACKEND_PATH": planted}
    assert "No CPU backend" in run_python(code, env=env, cwd=tmp_path)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-user on x86-64",
)
def test_an_older_cpu_gets_an_error_or_a_fallback():
    code = """
        try:
            lb.Model(sys.argv[1]).context(threads=1).decode([1, 2, 3])
            print("ran")
        except lb.BackendError as error:
            print(error)
    """
    command = ["qemu-x86_64", "-cpu", "Nehalem", *python_command(code, tiny_path("llama"))]
    # numpy's OpenBLAS must detect the emulated CPU for itself.
    env = {key: value for key, value in os.environ.items() if key != "OPENBLAS_CORETYPE"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "ran\n" or "instructions that this CPU lacks" in done.stdout
