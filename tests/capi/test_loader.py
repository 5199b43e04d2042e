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


@pytest.mark.linux
def test_import_is_light():
    run_python("""
        assert not {"numpy", "cffi", "_cffi_backend", "huggingface_hub"} & set(sys.modules)
        import llamabind.capi, llamabind.samplers
        assert threading.active_count() == 1
        assert "libllamabind" not in open("/proc/self/maps").read()
    """)


@pytest.mark.linux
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


@pytest.mark.linux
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


FAKE_GPU = """
    #include <stdio.h>
    void * ggml_backend_init(void) { puts("started"); fflush(stdout); return 0; }
"""


@pytest.mark.linux
@pytest.mark.parametrize(
    ("code", "starts"),
    [
        ("lb.Engine(path, device='cpu').generate([1], max_tokens=1).result()", 0),
        ("lb.Model(path, gpu_layers=0).context(); lb.Model(path, vocab_only=True)", 0),
        ("lb.inspect(path); lb.estimate(path, device='cpu')", 0),
        ("from llamabind.cli import main; main(['inspect', path], standalone_mode=False)", 0),
        ("lb.devices(); lb.devices()", 1),
        ("import warnings; warnings.simplefilter('ignore'); lb.Model(path); lb.Model(path)", 1),
        ("from llamabind.capi import lib; lib.llama_backend_init(); lb.devices()", 1),
    ],
)
def test_a_gpu_module_starts_only_when_it_is_needed(folder, code, starts):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libggml-cuda.so"]
    subprocess.run(compiler, input=FAKE_GPU, text=True, check=True)
    printed = run_python(
        f"path = sys.argv[1]; {code}", tiny_path("llama"), env={"LLAMABIND_LIB_DIR": folder}
    )
    assert printed.count("started") == starts
