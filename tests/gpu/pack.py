"""Gather all that `make gpu-check` needs on a machine with no network, into one archive.

Usage: python -m tests.gpu.pack [PYTHON_VERSION], with the version that the other machine has.
"""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import requires
from pathlib import Path

from tests.gpu.check import ROOT, TOOLS

LIMIT = 55_000_000  # bytes
ARCHIVE = ROOT / "dist" / "gpu-check.tar.gz"
UPSTREAM = "vendor/llama.cpp"
NOT_NEEDED = ("docs/", "models/ggml-", "media/", "benches/", "examples/")
# pip takes only the tags that it is given.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]


def files_of(folder):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=folder, text=True).split("\0")
    return [name for name in names if (folder / name).is_file()]


def download(folder, python):
    needed = [requirement for requirement in requires("llamabind") if ";" not in requirement]
    command = [sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*command, "--dest", folder, "pip", *needed, *TOOLS], check=True)


def main(python="3.12"):
    upstream = [name for name in files_of(ROOT / UPSTREAM) if not name.startswith(NOT_NEEDED)]
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ARCHIVE.parent) as scratch:
        wheels, packed = Path(scratch, "wheels"), Path(scratch, ARCHIVE.name)
        download(wheels, python)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            for name in [*files_of(ROOT), *(f"{UPSTREAM}/{name}" for name in upstream)]:
                archive.add(ROOT / name, f"llamabind/{name}")
            archive.add(wheels, "llamabind/build/wheels")
        size = packed.stat().st_size
        if size > LIMIT:
            sys.exit(f"The archive has {size:,} bytes, and the limit is {LIMIT:,}.")
        packed.replace(ARCHIVE)
    print(f"{ARCHIVE}: {size / 1e6:.1f} MB, for Python {python}")


if __name__ == "__main__":
    main(*sys.argv[1:])
