"""Finding plug-ins, and the cards that they have code for. tests/platforms runs the real ones."""

import json
import subprocess

import pytest

from llamabind.backend import system
from llamabind.capi import _advice, _loader, _nvidia
from tests.support import run_python, tiny_path

pytestmark = pytest.mark.linux

MODULE = """
    #include <stdio.h>
    __attribute__((constructor)) static void opened(void) { puts("opened"); fflush(stdout); }
    void * ggml_backend_init(void) { return 0; }
"""
# The signatures and numbers are those of cuda.h. CARDS holds two digits for each card.
DRIVER = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    int cuInit(unsigned flags) { return *getenv("CARDS") ? 0 : 100; }
    int cuDriverGetVersion(int * version) { *version = 13010; return 0; }
    int cuDeviceGetCount(int * count) { *count = strlen(getenv("CARDS")) / 2; return 0; }
    int cuDeviceGet(int * device, int ordinal) { *device = ordinal; return 0; }
    int cuDeviceGetName(char * name, int size, int d) { snprintf(name, size, "Card %d", d); return 0; }
    int cuDeviceGetAttribute(int * value, int attribute, int device) {
        if (attribute != 75 && attribute != 76) return 1;
        *value = getenv("CARDS")[2 * device + attribute - 75] - '0';
        return 0;
    }
"""
LOAD = """
    try:
        lb.Model(sys.argv[1], device="cuda")
    except lb.BackendError as error:
        print(error)
    print(lb.Model(sys.argv[1], device="cpu").device)
"""
WHEEL = "75-real;80-real;86-real;89-real;90;100-real;120a-real"


def compile_(code, path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=code, text=True, check=True)


@pytest.fixture
def run(tmp_path):
    """Runs code on a machine that has those cards."""
    if system.build().has_gpu:
        pytest.skip("needs an installation with no GPU backend")
    compile_(DRIVER, tmp_path / "libcuda.so.1")
    env = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": tmp_path}
    return lambda code, cards="": run_python(code, tiny_path("llama"), env=env | {"CARDS": cards})


def install(site, **changes):
    package, info = site / "llamabind_cuda", site / "llamabind_cuda-1.dist-info"
    for folder in (package, info):
        folder.mkdir()
    (info / "METADATA").write_text("Name: llamabind-cuda\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[llamabind.backends]\ncuda = llamabind_cuda\n")
    (package / "__init__.py").touch()
    build = _loader.build_info() | {"cuda": "13.0", "cuda_architectures": "86", "headers": "other"}
    (package / "build.json").write_text(json.dumps(build | changes))
    compile_(MODULE, package / "libggml-cuda.so")
    return package


def test_a_plug_in_is_opened_only_when_a_gpu_is_asked_for(tmp_path, run):
    install(tmp_path)
    code = """
        from llamabind.backend import system
        print(lb.Model(sys.argv[1], device="cpu").device, system.build().has_gpu, flush=True)
        lb.devices()
    """
    assert run(code, "89").split() == ["cpu", "True", "opened"]


@pytest.mark.parametrize(
    ("changes", "cards", "message"),
    [
        ({"pin": "0ld"}, "86", "built from llama.cpp 0ld, and llamabind from"),
        ({"source": "content 1"}, "86", "the same LLAMABIND_LLAMA_CPP"),
        ({}, "70", "Card 0 has compute capability 7.0, and this build has code only for 86"),
        ({"cuda": "13.2"}, "90", "Update the driver"),
    ],
)
def test_a_plug_in_that_would_crash_is_never_opened(tmp_path, run, changes, cards, message):
    install(tmp_path, **changes)
    refusal, device = run(LOAD, cards).splitlines()
    assert message in refusal
    assert device == "cpu"


def test_a_damaged_plug_in_is_named(tmp_path, run):
    (install(tmp_path) / "build.json").write_text("{")
    assert "llamabind-cuda is damaged" in run(LOAD)


def test_an_old_card_does_not_cost_a_new_one_its_backend(tmp_path, run):
    install(tmp_path)
    code = "lb.devices(); print(list(lb.capi._loader.unsupported_cards('cuda')))"
    assert run(code, "6186").split() == ["opened", "[0]"]


@pytest.mark.parametrize(
    ("architectures", "runs", "fails"),
    [
        (WHEEL, [75, 87, 90, 103, 120, 130], [61, 70]),
        ("86-real", [86, 89], [80, 90]),
        ("89", [89, 90, 120], [86]),
        ("120a-real;90a", [90, 120], [100, 121]),
        ("100f-virtual", [100, 103], [120]),
        ("all-major", [50], []),
    ],
)
def test_which_cards_a_build_runs_on(architectures, runs, fails):
    build = {"cuda": "13.0", "cuda_architectures": architectures}
    cards = {number: _nvidia.Card("", divmod(number, 10), (13, 0)) for number in runs + fails}
    assert [n for n, card in cards.items() if _nvidia.why_unsupported(card, build)] == fails


@pytest.mark.parametrize(("cards", "extra"), [("89", "cuda"), ("70", "vulkan")])
def test_doctor_names_the_extra_for_a_card_that_no_backend_uses(run, cards, extra):
    said = run("from llamabind.cli import main; main(['doctor'])", cards)
    [line] = [line for line in said.splitlines() if "No backend uses the Card 0" in line]
    assert line.endswith(f'pip install "llamabind[{extra}]"')


def test_cards_with_no_driver_are_seen_on_the_bus(tmp_path, monkeypatch):
    bus = {"1": (0x1002, 0x030000), "2": (0x10DE, 0x030200), "3": (0x8086, 0x020000)}
    for address, (vendor, kind) in (bus | {"4": (0x1A03, 0x030000)}).items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(f"{vendor:#06x}\n")
        (tmp_path / address / "class").write_text(f"{kind:#08x}\n")
    monkeypatch.setattr(_advice, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(_nvidia, "cards", list)
    monkeypatch.setattr(_loader, "attempts", [])
    amd = {"AMD GPU at 1": 'pip install "llamabind[vulkan]"'}
    assert _advice.unused_gpus([]) == amd | {"NVIDIA GPU at 2": 'pip install "llamabind[cuda]"'}
    assert _advice.unused_gpus(["cuda"]) == amd
    assert _advice.unused_gpus(["vulkan"]) == {}
