import json
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from wheel.wheelfile import WheelFile

from tests.support import ROOT


@pytest.mark.parametrize(
    ("backend", "cuda", "version", "added"),
    [
        ("cpu", "", "0.1.0+cpu", []),
        (
            "cuda",
            "13.0",
            "0.1.0+cu130",
            ["nvidia-cuda-runtime>=13.0,<14", "nvidia-cublas>=13.0,<14"],
        ),
        (
            "cuda",
            "12.8",
            "0.1.0+cu128",
            ["nvidia-cuda-runtime-cu12>=12.8,<13", "nvidia-cublas-cu12>=12.8,<13"],
        ),
    ],
)
def test_a_wheel_is_labelled_with_its_backend(tmp_path, backend, cuda, version, added):
    plain, info = tmp_path / "llamabind-0.1.0-py3-none-win_amd64.whl", "llamabind-0.1.0.dist-info"
    with WheelFile(plain, "w") as wheel:
        wheel.writestr(
            "llamabind/capi/native/build.json", json.dumps({"backend": backend, "cuda": cuda})
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-win_amd64\n")
        wheel.writestr(
            f"{info}/METADATA", "Name: llamabind\nVersion: 0.1.0\nRequires-Dist: cffi\n\nVersion: é"
        )
    subprocess.run([sys.executable, ROOT / "release/label_wheel.py", plain], check=True)

    [labelled] = tmp_path.iterdir()
    assert labelled.name == f"llamabind-{version}-py3-none-win_amd64.whl"
    text = zipfile.ZipFile(labelled).read(f"llamabind-{version}.dist-info/METADATA")
    metadata = message_from_bytes(text)
    assert (metadata["Version"], metadata.get_all("Requires-Dist")) == (version, [*added, "cffi"])
    assert text.decode().endswith("\nVersion: é")
