"""Information about the native libraries, and llama.cpp's RPC server."""

import ctypes
import itertools
from pathlib import Path
from typing import NamedTuple

from llamabind.capi import _advice, _loader, _parts, _plugins
from llamabind.capi._library import ffi, lib
from llamabind.runtime import devices, native, upstream_text


class Build(NamedTuple):
    """The libraries that are loaded."""

    pin: str
    folder: Path
    has_gpu: bool  # whether a GPU backend is among them, or in a plug-in
    source: str  # the llama.cpp that was built, if it is not the pinned one
    left_out: list[str]  # a description of each optional part that did not compile
    unguarded: list[str]


def build() -> Build:
    info = _loader.build_info()
    return Build(
        str(info.get("pin")),
        _loader.folder(),
        info.get("backend") != "cpu" or bool(plugins()),
        info.get("source", ""),
        [_parts.PARTS[part][0] for part in _parts.listed(info, "left_out")],
        _parts.listed(info, "unguarded"),
    )


def plugins() -> dict[str, Path]:
    """The folder of each backend whose plug-in suits these libraries. It starts no driver."""
    found = {name: _plugins.find(name, _loader.build_info()) for name in _plugins.BACKENDS}
    return {name: each.folder for name, each in found.items() if each and not each.refusal}


def unsupported_cards(backend: str) -> list[str]:
    return list(_loader.unsupported_cards(backend).values())


def unused_gpus() -> dict[str, str]:
    """The command that installs a backend for each GPU that has none."""
    return _advice.unused_gpus([name for name in devices.GPU_BACKENDS if devices.handles(name)])


def describe_cpu() -> str:
    """The CPU backend's variant, and the instructions that it uses."""
    features = native.text(lib.llama_print_system_info()).partition(upstream_text.CPU_FEATURES)[2]
    variant = _cpu_module().stem.partition("ggml-cpu-")[2] or "native"
    return f"variant {variant}: {features.replace(' = 1 |', '').strip()}"


def kernels() -> str:
    """Which CPU kernels are in use, as a value of LLAMABIND_KERNELS."""
    in_use = getattr(ctypes.CDLL(str(_cpu_module())), "lb_kernels_in_use", None)
    if in_use is None:
        return "upstream"
    in_use.restype = ctypes.c_char_p
    return str(in_use().decode())


def available_kernels() -> list[str]:
    """The values of LLAMABIND_KERNELS that this CPU and build can use, the default first."""
    name_at = getattr(ctypes.CDLL(str(_cpu_module())), "lb_kernels_available", None)
    if name_at is None:
        return ["upstream"]
    name_at.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count()))]


def _cpu_module() -> Path:
    _loader.load()
    return next(a.path for a in _loader.attempts if a.backend == "cpu" and not a.problem)


def serve_rpc(address: str, device: str, threads: int) -> None:
    """Offer a device to RPC clients. This returns only if it cannot listen."""
    offered = list(devices.select(device).values()) or [devices.cpu()]
    serve = devices.rpc_function(
        "start_server", "void (*)(const char *, const char *, size_t, size_t, ggml_backend_dev_t *)"
    )
    serve(address.encode(), ffi.NULL, threads, len(offered), offered)
