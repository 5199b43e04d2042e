"""Gather all that `make gpu-check` needs on a machine with no network, into one archive.

Usage: python -m tests.gpu.pack [PYTHON_VERSION], with the version that the other machine has.
"""

import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import requires
from pathlib import Path

from tests.gpu.check import ROOT, TOOLS

LIMIT = 60 << 20  # bytes. With this tree beside it, that is under 64 MiB
ARCHIVE = ROOT / "dist" / "gpu-check.tar.gz"
UPSTREAM = "vendor/llama.cpp"
NOT_NEEDED = re.compile(
    r"(docs|media|benches|examples|\.github)/|models/(?!templates/)|ui/(?!apps/chat/(CMakeLists|ui\.))"
    r"|tests/(?!test-llama-archs)|ggml/src/ggml-(?!cpu/|cuda/|rpc/|vulkan/)\w+/"
)
# pip takes only the tags that it is given.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)]
PLATFORMS += ["manylinux2014_x86_64", "manylinux1_x86_64"]


def files_of(folder):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=folder, text=True).split("\0")
    return [name for name in names if (folder / name).is_file()]


def requirements():
    return [requirement for requirement in requires("llamabind") if ";" not in requirement]


def download(folder, python):
    command = [sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*command, "--dest", folder, "pip", *requirements(), *TOOLS], check=True)


def pack(target, python):
    upstream = [name for name in files_of(ROOT / UPSTREAM) if not NOT_NEEDED.match(name)]
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        wheels, packed = Path(scratch, "wheels"), Path(scratch, target.name)
        download(wheels, python)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            for name in [*files_of(ROOT), *(f"{UPSTREAM}/{name}" for name in upstream)]:
                archive.add(ROOT / name, f"llamabind/{name}")
            archive.add(wheels, "llamabind/build/wheels")
        size = packed.stat().st_size
        if size > LIMIT:
            sys.exit(f"The archive has {size:,} bytes, and the limit is {LIMIT:,}.")
        packed.replace(target)


if __name__ == "__main__":
    version = sys.argv[1] if sys.argv[1:] else "3.12"
    pack(ARCHIVE, version)
    print(f"{ARCHIVE}: {ARCHIVE.stat().st_size / 2**20:.1f} MiB, for Python {version}")
