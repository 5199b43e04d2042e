"""Find the library folder, check that it matches our declarations, and open it once."""

import ctypes
import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from llamabind.capi._backends import Attempt, load_backends
from llamabind.errors import BackendError

try:
    _generated = importlib.import_module("llamabind.capi._ffi")
except ModuleNotFoundError as error:
    if error.name != "llamabind.capi._ffi":
        raise
    raise BackendError(
        f"The llamabind at {Path(__file__).parents[1]} is a source tree that has not been built. "
        "Run `pip install .` there, and then run Python from another folder."
    ) from None

ffi: Any = _generated.ffi
# These two refer to each other, and cffi aborts if a function's lookup is what first builds them.
for _name in ("struct llama_sampler_i", "struct llama_sampler"):
    _ = ffi.typeof(_name).fields

_DEPENDENCIES_FIRST = ("-ggml-base", "-ggml", "-llama", "-mtmd", "")
_FILE = {"win32": "llamabind{}.dll", "darwin": "libllamabind{}.dylib"}.get(
    sys.platform, "libllamabind{}.so"
)
_lock = threading.RLock()
_libraries: list[Any] = []
attempts: list[Attempt] = []


def folder() -> Path:
    bundled = Path(str(_generated.__file__)).with_name("native")
    return Path(os.environ.get("LLAMABIND_LIB_DIR") or bundled).absolute()


def build_info() -> dict[str, str]:
    try:
        return dict(json.loads((folder() / "build.json").read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise BackendError(
            f"{folder()} is not a llamabind library folder ({error}). Point LLAMABIND_LIB_DIR at "
            "the folder that build_lib.sh prints, or unset it and reinstall llamabind."
        ) from None


def load() -> list[Any]:
    """The open libraries. Without a CPU backend llama.cpp would search the working directory."""
    with _lock:
        if not _libraries:
            _libraries.extend(_open())
    if not any(a.backend == "cpu" and a.problem is None for a in attempts):
        reasons = "; ".join(str(a.problem) for a in attempts if a.backend == "cpu")
        raise BackendError(
            f"No CPU backend could be loaded from {folder()}: {reasons or 'there is none'}. "
            "Reinstall llamabind on this machine with `pip install --force-reinstall "
            "--no-cache-dir`, or build it with LLAMABIND_PORTABLE=ON."
        )
    return _libraries


def _open() -> list[Any]:
    if build_info().get("headers") != _generated.HEADERS:
        raise BackendError(
            f"{folder()} was built from other headers than this llamabind. "
            "Run build_lib.sh from this version, or unset LLAMABIND_LIB_DIR."
        )
    mode = ffi.RTLD_NOW | ffi.RTLD_LOCAL
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "ggml_init"):
        # Another package made its ggml global, and ours would bind to it.
        mode |= getattr(os, "RTLD_DEEPBIND", 0)
    # Otherwise ggml replaces the whole process's std::terminate as it loads.
    ours = "GGML_NO_BACKTRACE" not in os.environ
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    try:
        libraries = [_dlopen(folder() / _FILE.format(name), mode) for name in _DEPENDENCIES_FIRST]
    except OSError as error:
        raise BackendError(f"llamabind's libraries did not load: {error}. Reinstall it.") from None
    finally:
        if ours:
            del os.environ["GGML_NO_BACKTRACE"]
    shim = libraries[-1]
    shim.lb_log_start()
    attempts[:] = load_backends(folder(), mode, ffi, shim)
    return libraries + [_dlopen(a.path, mode) for a in attempts if a.problem is None]


def _dlopen(path: Path, mode: int) -> Any:
    # Given a handle, cffi never unloads the library, which other threads may be running at exit.
    return ffi.dlopen(ffi.cast("void *", ctypes.CDLL(str(path), mode)._handle))
