"""Name a wheel's backend in its version, as in 0.1.0+cu130: `python label_wheel.py WHEEL...`.

A CUDA wheel also gets NVIDIA's libraries as dependencies. Each wheel is replaced. Needs `wheel`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def label_of(build: dict[str, str]) -> str:
    return "cu" + build["cuda"].replace(".", "") if build["backend"] == "cuda" else build["backend"]


def requirements_of(build: dict[str, str]) -> list[str]:
    if build["backend"] != "cuda":
        return []
    major = int(build["cuda"].partition(".")[0])
    suffix = f"-cu{major}" if major < 13 else ""  # NVIDIA dropped it with version 13
    versions = f">={build['cuda']},<{major + 1}"
    return [f"nvidia-{name}{suffix}{versions}" for name in ("cuda-runtime", "cublas")]


def label(wheel: Path) -> Path:
    if "+" in wheel.name:
        return wheel
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
        tool = [sys.executable, "-m", "wheel"]
        subprocess.run([*tool, "unpack", "--dest", scratch, str(wheel)], check=True)
        [root] = Path(scratch).iterdir()
        build = json.loads((root / "llamabind/capi/native/build.json").read_bytes())
        [info] = root.glob("*.dist-info")
        info = info.rename(root / f"{info.stem}+{label_of(build)}.dist-info")

        added = "".join(f"\nRequires-Dist: {name}" for name in requirements_of(build))
        metadata = (info / "METADATA").read_text("utf-8")
        metadata = re.sub(
            r"(?m)^Version: .*", rf"\g<0>+{label_of(build)}{added}", metadata, count=1
        )
        (info / "METADATA").write_bytes(metadata.encode())

        subprocess.run([*tool, "pack", "--dest-dir", scratch, str(root)], check=True)
        [packed] = Path(scratch).glob("*.whl")
        labelled = packed.replace(wheel.with_name(packed.name))
    wheel.unlink()
    return labelled


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(label(Path(argument)))
