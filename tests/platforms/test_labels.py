import json
import re
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from wheel.wheelfile import WheelFile

import llamabind as lb
from tests.support import ROOT


def label(folder, backend):
    plain, info = folder / "llamabind-0.1.0-py3-none-win_amd64.whl", "llamabind-0.1.0.dist-info"
    with WheelFile(plain, "w") as wheel:
        wheel.writestr("llamabind/capi/native/build.json", json.dumps({"backend": backend}))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-win_amd64\n")
        wheel.writestr(f"{info}/METADATA", "Name: llamabind\nVersion: 0.1.0\n\nVersion: é")
    command = [sys.executable, ROOT / "release/label_wheel.py", plain]
    return subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("backend", ["cpu", "metal"])
def test_the_base_wheel_has_one_label_on_every_platform(tmp_path, backend):
    label(tmp_path, backend)
    [labelled] = tmp_path.iterdir()
    assert labelled.name == "llamabind-0.1.0+base-py3-none-win_amd64.whl"
    text = zipfile.ZipFile(labelled).read("llamabind-0.1.0+base.dist-info/METADATA")
    assert message_from_bytes(text)["Version"] == "0.1.0+base"
    assert text.decode().endswith("\nVersion: é")


def test_a_wheel_with_cuda_built_in_is_not_a_base_wheel(tmp_path):
    assert "pip wheel ./plugins/cuda" in label(tmp_path, "cuda")


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_an_extra_pins_the_plug_in_of_this_version(backend):
    plugin = (ROOT / "plugins" / backend / "pyproject.toml").read_text()
    [version] = re.findall(r'(?m)^version = "(.*)"', plugin)
    assert version.startswith(f"{lb.__version__}+")
    assert f'{backend} = ["llamabind-{backend}=={version};' in (ROOT / "pyproject.toml").read_text()
