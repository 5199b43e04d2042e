"""Start one backend from its modules, and remember why any of them did not start."""

import ctypes
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Attempt(NamedTuple):
    """The result of starting one module: ggml's `registry` of its devices, or else a `problem`."""

    backend: str
    path: Path
    problem: str | None
    registry: Any = None
    is_refused: bool = False  # we did not open it, and `problem` says what to do
    build: Mapping[str, str] = {}  # the build.json beside a GPU's module
    unsupported: Mapping[int, str] = {}  # why it has no code for a device, by the device's index


def find_modules(folder: Path) -> dict[str, list[Path]]:
    """The module files of each backend. The CPU backend may have several variants."""
    modules: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if name := re.fullmatch(r"(?:lib)?ggml-([a-z]+)(?:-[\w.]+)?\.(?:so|dll)", path.name):
            modules.setdefault(name[1], []).append(path)
    return modules


def start_best(
    backend: str, paths: list[Path], mode: int, ffi: Any, shim: Any, toolkit: Sequence[Path] = ()
) -> list[Attempt]:
    """Start the variant with the best score.

    Python opens the files, because ggml would read a path in Windows' code page instead of UTF-8.
    """
    attempts, modules, scores = [], {}, {}
    for path in paths:
        try:
            module = modules[path] = _open(path, mode, toolkit)
        except OSError as error:
            attempts.append(Attempt(backend, path, str(error)))
            continue
        scores[path] = module.ggml_backend_score() if hasattr(module, "ggml_backend_score") else 1
    best = max(scores, key=scores.__getitem__, default=None)
    for path, score in scores.items():
        problem, registry = None, None
        if score <= 0:
            problem = "it needs instructions that this CPU lacks"
        elif path != best:
            problem = "a faster variant was chosen"
        elif not hasattr(modules[path], "ggml_backend_init"):
            problem = f"{path.name} is not a ggml backend"
        else:
            address = ctypes.cast(modules[path].ggml_backend_init, ctypes.c_void_p).value
            init = ffi.cast("ggml_backend_reg_t (*)(void)", address)
            if not (registry := shim.lb_backend_start(init) or None):
                problem = ffi.string(shim.lb_error()).decode(errors="replace").strip()
                problem = problem or "its driver did not start"
        attempts.append(Attempt(backend, path, problem, registry))
    return attempts


def missing_library(problem: str) -> str | None:
    """The name of the missing library in an error from the dynamic loader, if there is one."""
    match = re.match(r"([\w.+-]+): cannot open shared object", problem)
    return match[1] if match else None


def _open(path: Path, mode: int, toolkit: Sequence[Path]) -> ctypes.CDLL:
    """Load a module. NVIDIA's libraries that the system lacks come from the folders of the toolkit
    that built it, or else from pip's packages."""
    packages = [Path(entry, "nvidia") for entry in sys.path if os.path.isabs(entry)]
    if sys.platform == "win32" and "cuda" in path.name:
        current = [Path(root) for root in [os.environ.get("CUDA_PATH")] if root]
        roots = [*toolkit, *packages, *current]
        for folder in {dll.parent for root in roots for dll in root.rglob("cu*64_*.dll")}:
            os.add_dll_directory(str(folder))
    tried = set()
    while True:
        try:
            return ctypes.CDLL(str(path), mode)
        except OSError as error:
            name = missing_library(str(error))
            folders = [*toolkit, *(folder for root in packages for folder in root.glob("*/lib"))]
            found = [folder / name for folder in folders if name and (folder / name).exists()]
            if not found or name in tried:
                raise
            tried.add(name)
            _open(found[0], mode, toolkit)  # once loaded, it is found by name
