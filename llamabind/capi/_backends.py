"""Load each backend module of one folder, and remember why any did not load."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any, NamedTuple


class Attempt(NamedTuple):
    backend: str
    path: Path
    problem: str | None


def load_backends(folder: Path, mode: int, ffi: Any, shim: Any) -> list[Attempt]:
    modules: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if name := re.fullmatch(r"(?:lib)?ggml-([a-z]+)(?:-[\w.]+)?\.(?:so|dll)", path.name):
            modules.setdefault(name[1], []).append(path)

    attempts = []
    for backend, paths in modules.items():
        scores = {}
        for path in paths:
            try:
                module = ctypes.CDLL(str(path), mode)
            except OSError as error:
                attempts.append(Attempt(backend, path, str(error)))
                continue
            scores[path] = (
                module.ggml_backend_score() if hasattr(module, "ggml_backend_score") else 1
            )
        best = max(scores, key=scores.__getitem__, default=None)
        for path, score in scores.items():
            problem = None
            if score <= 0:
                problem = "it needs instructions that this CPU lacks"
            elif path != best:
                problem = "a faster variant was chosen"
            elif not shim.lb_backend_load(os.fsencode(path)):
                problem = ffi.string(shim.lb_error()).decode(errors="replace").strip()
            attempts.append(Attempt(backend, path, problem))
    return attempts
