"""A GPU for machines that have none: stand_in.cpp, as the GPU modules of library folders."""

import ctypes
import enum
import mmap
import os
import shutil
import subprocess
from pathlib import Path

from llamabind.backend.offload import MARGIN
from llamabind.capi import _loader
from tests.support import UPSTREAM

GPU = "cuda:0"
MODES = ("cuda", "metal", "vulkan")


class Fault(enum.IntEnum):
    NONE = 0
    NO_DEVICE = 1
    BUSY = 2
    ALLOCATION = 3
    ABORT = 4  # CUDA only
    AT_SYNCHRONIZATION = 5  # Metal and Vulkan only
    RECOVERED = 6


class Controls(ctypes.Structure):
    """The module's `controls`, with the `folder` that holds it and the `file` that they lie in."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("memory", "fault", "spared", "smallest_head"),
            *("copies_to_host", "bytes_to_host", "synchronizations", "cells_read", "graphs"),
            "two_cards",
        )
    ]

    def reset(self):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        self.memory = 4 << 30

    def use(self, *modes):
        """Be these backends in place of CUDA. Call it before anything asks for a GPU."""
        os.environ["LLAMABIND_LIB_DIR"] = str(
            self.folder / "+".join(modes)
        )  # the fixture undoes it

    def leave(self, room):
        """Give it this many bytes beyond the margin that placement keeps."""
        self.memory = MARGIN + int(room)

    def fail(self, fault, after=0):
        self.spared, self.fault = after, fault

    def cost_of(self, work):
        """The copies to the host, their bytes and the synchronizations."""
        self.copies_to_host = self.bytes_to_host = self.synchronizations = 0
        work()
        return self.copies_to_host, self.bytes_to_host, self.synchronizations


def build(folder):
    """Fill a folder with links to our libraries, the module, and a driver that does nothing."""
    ours = _loader.folder()
    for path in ours.iterdir():
        if not path.name.startswith(("libggml-cuda", "libggml-vulkan")):
            (folder / path.name).symlink_to(path)
    compiler = ["c++", "-shared", "-fPIC", "-std=c++17"]
    module = [Path(__file__).with_suffix(".cpp"), "-o", folder / "libggml-cuda.so"]
    module += [f"-I{ours / 'include'}", f"-I{UPSTREAM / 'ggml/src'}", f"-L{ours}"]
    driver = ["-xc++", "/dev/null", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    libraries = [
        "-lllamabind-ggml",
        "-lllamabind-ggml-base",
        "-ldl",
        "-Wl,--no-as-needed,-rpath,$ORIGIN",
    ]
    subprocess.run([*compiler, *driver], check=True)
    subprocess.run([*compiler, *module, *libraries, folder / "libcuda.so.1"], check=True)

    shared = [path for path in folder.iterdir() if path.name != "libggml-cuda.so"]
    for modes in [*MODES, "cuda+vulkan"]:
        (folder / modes).mkdir()
        for path in shared:
            (folder / modes / path.name).symlink_to(path)
        for mode in modes.split("+"):
            shutil.copy(folder / "libggml-cuda.so", folder / modes / f"libggml-{mode}.so")

    file = folder / "controls"
    file.write_bytes(bytes(ctypes.sizeof(Controls)))
    controls = attach(file)
    controls.folder, controls.file = folder, file
    return controls


def attach(file=None):
    """With no file, the controls of the test that started this process."""
    with open(file or os.environ["STAND_IN_CONTROLS"], "r+b") as opened:
        return Controls.from_buffer(mmap.mmap(opened.fileno(), 0))
