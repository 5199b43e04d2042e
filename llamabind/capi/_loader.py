"""Find the library folder, check that it matches our declarations, and open it once."""

import contextlib
import ctypes
import json
import logging
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamabind.capi import _declarations, _nvidia, _parts, _plugins
from llamabind.capi._backends import Attempt, find_modules, start_best
from llamabind.errors import BackendError, ForkError

GPU_BACKENDS = ("cuda", "vulkan", "metal")

_generated = _declarations.find()
ffi: Any = _generated.ffi
# These structs refer to each other, and cffi aborts if it first builds them while looking up a function.
for _name in ("struct llama_sampler_i", "struct llama_sampler"):
    _ = ffi.typeof(_name).fields

_KERNELS = ("amx", "avx512", "vnni", "avx2", "upstream")
_DEPENDENCIES_FIRST = ("-ggml-base", "-ggml", "-llama", "-mtmd", "")
_BASE, _GGML, _SHIM = 0, 1, 4  # indices in that order
_FILE = {"win32": "llamabind{}.dll", "darwin": "libllamabind{}.dylib"}.get(
    sys.platform, "libllamabind{}.so"
)
_lock = threading.RLock()
_libraries: list[Any] = []
_mode = 0  # for dlopen
_gpu_starters: dict[str, int] = {}  # the process that started each GPU backend
_gpus_are_registered = False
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


def has_part(part: str) -> bool:
    return part not in _parts.listed(build_info(), "left_out")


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


def start_gpu(backend: str) -> Any:
    """A GPU backend's own registry of devices, or None. The first call starts its driver.

    It stays out of ggml's list of backends, which other threads read without a lock.
    """
    load()
    with _lock:
        if backend not in _gpu_starters:
            attempts.extend(_try_gpu(backend))
            _gpu_starters[backend] = os.getpid()
        registry = next((a.registry for a in attempts if a.backend == backend and a.registry), None)
    forked = _gpu_starters[backend] != os.getpid()
    if forked and registry and _libraries[_BASE].ggml_backend_reg_dev_count(registry):
        raise ForkError(
            f"The {backend} driver was started before the process forked, and cannot be used in "
            "the child. Fork first, use the 'spawn' start method, or pass device='cpu'."
        )
    return registry


def _try_gpu(backend: str) -> list[Attempt]:
    """A module in our own library folder takes precedence over a plug-in's."""
    build, paths = build_info(), find_modules(folder()).get(backend, [])
    if not paths and (plugin := _plugins.find(backend, build)):
        if plugin.refusal:
            return [Attempt(backend, plugin.folder, plugin.refusal, is_refused=True)]
        build, paths = plugin.build, find_modules(plugin.folder).get(backend, [])
    cards = _nvidia.cards() if paths and backend == "cuda" else []
    reasons = [_nvidia.why_unsupported(card, build) for card in cards]
    unsupported = {index: reason for index, reason in enumerate(reasons) if reason}
    if cards and all(reasons):
        tried = [Attempt(backend, paths[0], reasons[0], is_refused=True)]
    else:
        toolkit = [Path(entry) for entry in _parts.listed(build, "toolkit")]
        tried = start_best(backend, paths, _mode, ffi, _libraries[_SHIM], toolkit)
    return [attempt._replace(build=build, unsupported=unsupported) for attempt in tried]


def unsupported_cards(backend: str) -> Mapping[int, str]:
    """The devices that a started backend has no code for, by index, each with the reason."""
    return next((a.unsupported for a in attempts if a.backend == backend), {})


def load_with_gpus() -> list[Any]:
    """The open libraries, with every backend registered in ggml as it would be in a C program."""
    global _gpus_are_registered
    load()
    with _lock:
        if not _gpus_are_registered:
            _gpus_are_registered = True
            for backend in GPU_BACKENDS:
                with contextlib.suppress(ForkError):  # the CPU still works
                    start_gpu(backend)
                    _libraries.extend(_register(backend, _libraries))
    return _libraries


def _register(backend: str, libraries: list[Any]) -> list[Any]:
    """Add a started backend to ggml's list. Returns its module, for the functions that it exports."""
    started = [a for a in attempts if a.backend == backend and a.registry]
    for attempt in started:
        libraries[_GGML].ggml_backend_register(attempt.registry)
    return [_dlopen(attempt.path, _mode) for attempt in started]


def _open() -> list[Any]:
    global _mode
    if build_info().get("headers") != _generated.HEADERS:
        raise BackendError(
            f"{folder()} was built from other headers than this llamabind. "
            "Run build_lib.sh from this version, or unset LLAMABIND_LIB_DIR."
        )
    if (kernels := os.environ.get("LLAMABIND_KERNELS")) and kernels not in _KERNELS:
        raise BackendError(
            f"LLAMABIND_KERNELS is {kernels!r}. Set it to one of {', '.join(_KERNELS)}, or unset it."
        )
    if kernels and kernels != "upstream":
        _parts.require(build_info(), "kernels")
    for guard in _parts.listed(build_info(), "unguarded"):
        logging.getLogger("llamabind").warning(
            "The patch in %s may not work with this llama.cpp, because the code it targets has changed.",
            guard,
        )
    mode = ffi.RTLD_NOW | ffi.RTLD_LOCAL
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "ggml_init"):
        # Another package made its ggml global, and our libraries would bind to it.
        mode |= getattr(os, "RTLD_DEEPBIND", 0)
    # Otherwise ggml replaces the whole process's std::terminate as it loads.
    is_set_by_us = "GGML_NO_BACKTRACE" not in os.environ
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    try:
        libraries = [_dlopen(folder() / _FILE.format(name), mode) for name in _DEPENDENCIES_FIRST]
    except OSError as error:
        raise BackendError(f"llamabind's libraries did not load: {error}. Reinstall it.") from None
    finally:
        if is_set_by_us:
            del os.environ["GGML_NO_BACKTRACE"]
    _mode = mode
    libraries[_SHIM].lb_log_start()
    attempts.clear()
    for backend, paths in find_modules(folder()).items():
        if backend not in GPU_BACKENDS:
            attempts.extend(start_best(backend, paths, mode, ffi, libraries[_SHIM]))
            libraries += _register(backend, libraries)
    return libraries


def _dlopen(path: Path, mode: int) -> Any:
    # Given a handle, cffi never unloads the library, which other threads may be running at exit.
    return ffi.dlopen(ffi.cast("void *", ctypes.CDLL(str(path), mode)._handle))  # noqa: SLF001
