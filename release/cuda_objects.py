"""A compiler launcher that lets several machines share a CUDA build, and later releases reuse it.

Usage: python cuda_objects.py NVCC ARGUMENT...

An object in build/cuda-objects/known is not compiled again, and each object of this build is copied
to build/cuda-objects/used. With CUDA_PART=2-of-5 only that share of the files is compiled, and the
other objects are left empty. ccache is not used because it would have to serve nvcc on Windows too.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORE = ROOT / "build" / "cuda-objects"


def name_of(command: list[str], source: Path) -> str:
    """The pinned commit identifies llama.cpp's headers, and nvcc's version the toolkit's."""
    version = subprocess.check_output([command[0], "--version"])
    inputs = (command, version, (ROOT / "cmake/pin.json").read_bytes(), source.read_bytes())
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def is_in_part(source: Path) -> bool:
    part, count = map(int, (os.environ.get("CUDA_PART") or "1-of-1").split("-of-"))
    return zlib.crc32(source.name.encode()) % count == part - 1


def main(command: list[str]) -> int:
    source, target = (Path(command[command.index(flag) + 1]) for flag in ("-c", "-o"))
    if "ggml-cuda" not in source.parts:  # such as CMake's tests of the compiler
        return subprocess.call(command)
    if not is_in_part(source):
        target.write_bytes(b"")
        return 0
    name = name_of(command, source)
    if (STORE / "known" / name).exists():
        shutil.copyfile(STORE / "known" / name, target)
    elif status := subprocess.call(command):
        return status
    (STORE / "used").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(target, STORE / name)  # so that "used" never holds half a file
    (STORE / name).replace(STORE / "used" / name)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
