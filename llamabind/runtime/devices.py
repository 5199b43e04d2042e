"""The devices that the loaded backends offer, and choosing among them."""

import ctypes
import functools
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llamabind import checks
from llamabind.capi import _loader
from llamabind.capi._backends import missing_library
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError, InvalidInputError
from llamabind.runtime import native

GPU_BACKENDS = _loader.GPU_BACKENDS


@dataclass(frozen=True)
class Device:
    """Somewhere a model can run. `name` is what `Model(device=...)` takes; memory is in bytes."""

    name: str
    backend: str
    memory_total: int
    memory_free: int
    description: str


def cpu() -> Any:
    native.sync_logs()
    return lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)


def _gpus(backends: Sequence[str]) -> dict[str, Any]:
    """ggml's device for each of our names. This starts those backends' drivers."""
    found = {}
    for backend in backends:
        registry = _loader.start_gpu(backend)
        for index in range(lib.ggml_backend_reg_dev_count(registry) if registry else 0):
            found[f"{backend}:{index}"] = lib.ggml_backend_reg_dev_get(registry, index)
    native.sync_logs()
    return found


def handles(backend: str) -> dict[str, Any]:
    return {"cpu": cpu()} if backend == "cpu" else _gpus([backend])


def describe(name: str, handle: Any) -> Device:
    """Asking a CUDA device for its free memory takes some of it, until the process ends."""
    free, total = ffi.new("size_t *"), ffi.new("size_t *")
    if lib.lb_device_memory(handle, free, total) != lib.LB_OK:
        why = native.reason()
        native.refuse_machine_fault(f"use {name}", why)
        raise BackendError(f"Could not use {name}: {why}")
    description = native.text(lib.ggml_backend_dev_description(handle)).strip()
    return Device(name, name.partition(":")[0], total[0], free[0], description)


def devices() -> list[Device]:
    """Every device that this installation can use on this machine. It starts the GPUs' drivers."""
    backends = ("cpu", *GPU_BACKENDS)
    return [describe(*device) for backend in backends for device in handles(backend).items()]


def why_missing(backend: str) -> str:
    """Why a GPU backend offers no device, and what to do about it."""
    _loader.start_gpu(backend)
    attempt = next((a for a in _loader.attempts if a.backend == backend), None)
    if attempt is None:
        return (
            f"it is not built in. Install llamabind's {backend} wheel, or in its source folder run "
            f"`LLAMABIND_BACKEND={backend} pip install --force-reinstall --no-cache-dir .`"
        )
    missing = missing_library(attempt.problem or "")
    if backend == "cuda" and not _has_nvidia_driver():
        return (
            "there is no NVIDIA driver. Install it; in a container, pass the GPU in (--gpus all)."
        )
    if missing:
        fix = _cuda_libraries() if backend == "cuda" else "the Vulkan loader (libvulkan1)"
        return f"the library {missing} is missing. Install {fix}."
    hider = {"cuda": "CUDA_VISIBLE_DEVICES", "vulkan": "GGML_VK_VISIBLE_DEVICES"}.get(backend)
    advice = (
        f" Check that the GPU's driver is installed and recent, and check {hider}." if hider else ""
    )
    return f"{attempt.problem or 'it found no device'}.{advice}"


def _cuda_libraries() -> str:
    """Those of the major version that built the backend, since no other will load."""
    major = _loader.build_info().get("cuda", "").partition(".")[0]
    names = [f"nvidia-{name}" for name in ("cuda-runtime", "cublas")]
    # NVIDIA dropped the suffix with version 13.
    packages = [f"{name}-cu12" if major == "12" else f'"{name}=={major}.*"' for name in names]
    return f"the CUDA {major} Toolkit, or run `pip install {' '.join(packages)}`"


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def _warn_of_unused_backends() -> None:
    for backend in {a.backend for a in _loader.attempts} & set(GPU_BACKENDS):
        warnings.warn(
            f"llamabind was built for {backend} but runs on the CPU: {why_missing(backend)} "
            "Pass device='cpu' if that is intended.",
            RuntimeWarning,
            stacklevel=5,
        )


def remote(endpoints: Sequence[str]) -> dict[str, Any]:
    """The devices of RPC workers. They stay out of ggml's registry, so no other model uses them."""
    found: list[Any] = []
    for endpoint in checks.items("rpc", endpoints, "'host:port' strings"):
        address = checks.c_string("An rpc address", endpoint)
        if not (match := re.fullmatch(r"[\w.-]+:([0-9]{1,5})", endpoint)) or int(match[1]) > 65535:
            raise InvalidInputError(
                f"An rpc address must be host:port, not {checks.show(endpoint)}."
            )
        registry = rpc_function("add_server", "ggml_backend_reg_t (*)(const char *)")(address)
        if not registry:
            raise BackendError(
                f"No RPC worker answers at {endpoint}. Start `llamabind rpc-worker` there."
            )
        found += [
            lib.ggml_backend_reg_dev_get(registry, i)
            for i in range(lib.ggml_backend_reg_dev_count(registry))
        ]
    if len(set(found)) < len(found) or len(found) > lib.llama_max_devices() // 2:
        raise InvalidInputError(
            f"rpc must name each worker once, and at most {lib.llama_max_devices() // 2} devices."
        )
    return {f"rpc:{index}": handle for index, handle in enumerate(found)}


def rpc_function(name: str, ctype: str) -> Any:
    native.sync_logs()
    if not (registry := lib.ggml_backend_reg_by_name(b"RPC")):
        raise BackendError("The RPC backend did not load. See `llamabind doctor`, and reinstall.")
    return ffi.cast(
        ctype, lib.ggml_backend_reg_get_proc_address(registry, f"ggml_backend_rpc_{name}".encode())
    )


def check_name(device: str) -> str:
    """The backend that `device` names, or "auto"."""
    if not isinstance(device, str):
        raise checks.wrong_type("device", device, "a str")
    if not re.fullmatch(r"auto|(cpu|cuda|vulkan|metal)(:[0-9]{1,4})?", device):
        raise InvalidInputError(
            "device must be auto, cpu, cuda, vulkan or metal, with an optional :index; "
            f"not {checks.show(device)}."
        )
    return device.partition(":")[0]


def select(device: str) -> dict[str, Any]:
    """The GPUs that `device` stands for; with none, the model runs on the CPU."""
    backend = check_name(device)
    if device in ("cpu", "cpu:0"):
        return {}
    if backend == "cpu":
        raise BackendError(f"There is no device {device}. The CPU is device='cpu'.")
    if backend == "auto":
        if not (gpus := _gpus(GPU_BACKENDS)):
            _warn_of_unused_backends()
        # An integrated GPU would only slow a discrete one down.
        discrete = lib.GGML_BACKEND_DEVICE_TYPE_GPU
        return {n: h for n, h in gpus.items() if lib.ggml_backend_dev_type(h) == discrete} or gpus
    if not (gpus := _gpus([backend])):
        raise BackendError(f"The {backend} backend cannot be used: {why_missing(backend)}")
    if chosen := {name: handle for name, handle in gpus.items() if device in (name, backend)}:
        return chosen
    raise BackendError(f"There is no device {device}. This machine has: cpu, {', '.join(gpus)}.")
