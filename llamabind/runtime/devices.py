"""The devices that the loaded backends offer, and choosing among them."""

import re
from dataclasses import dataclass
from typing import Any

from llamabind import checks
from llamabind.capi import _loader, ffi, lib
from llamabind.errors import BackendError, InvalidInputError
from llamabind.runtime import native

GPU_BACKENDS = ("cuda", "vulkan", "metal")


@dataclass(frozen=True)
class Device:
    """Somewhere a model can run. `name` is what `Model(device=...)` takes; memory is in bytes."""

    name: str
    backend: str
    memory_total: int
    memory_free: int
    description: str


def handles() -> dict[str, Any]:
    """ggml's device for each of our names."""
    native.sync_logs()
    found = {}
    for i in range(lib.ggml_backend_reg_count()):
        registry = lib.ggml_backend_reg_get(i)
        backend = native.text(lib.ggml_backend_reg_name(registry)).lower().replace("mtl", "metal")
        if backend in ("cpu", *GPU_BACKENDS):
            for index in range(lib.ggml_backend_reg_dev_count(registry)):
                name = backend if backend == "cpu" else f"{backend}:{index}"
                found[name] = lib.ggml_backend_reg_dev_get(registry, index)
    return found


def devices() -> list[Device]:
    """Every device that this installation can use on this machine."""
    result = []
    for name, handle in handles().items():
        free, total = ffi.new("size_t *"), ffi.new("size_t *")
        lib.ggml_backend_dev_memory(handle, free, total)
        description = native.text(lib.ggml_backend_dev_description(handle)).strip()
        result.append(Device(name, name.partition(":")[0], total[0], free[0], description))
    return result


def why_missing(backend: str) -> str:
    """Why a GPU backend offers no device, and what to do about it."""
    attempt = next((a for a in _loader.attempts if a.backend == backend), None)
    if attempt is None:
        return (
            "it is not built in. Reinstall from llamabind's source folder with "
            f"`LLAMABIND_BACKEND={backend} pip install --force-reinstall --no-cache-dir .`"
        )
    return attempt.problem or "it found no device."


def select(device: str) -> dict[str, Any]:
    """The GPUs that `device` stands for; with none, the model runs on the CPU."""
    if not isinstance(device, str):
        raise checks.wrong_type("device", device, "a str")
    match = re.fullmatch(r"auto|(cpu|cuda|vulkan|metal)(?::([0-9]{1,4}))?", device)
    if not match:
        raise InvalidInputError(
            "device must be auto, cpu, cuda, vulkan or metal, with an optional :index; "
            f"not {checks.show(device)}."
        )
    if device in ("cpu", "cpu:0"):
        return {}
    known = handles()
    gpus = {name: handle for name, handle in known.items() if name != "cpu"}
    if device == "auto":
        # An integrated GPU would only slow a discrete one down.
        discrete = lib.GGML_BACKEND_DEVICE_TYPE_GPU
        return {n: h for n, h in gpus.items() if lib.ggml_backend_dev_type(h) == discrete} or gpus
    if chosen := {n: h for n, h in gpus.items() if device in (n, n.partition(":")[0])}:
        return chosen
    if any(name.startswith(match[1]) for name in known):
        raise BackendError(f"There is no device {device}. This machine has: {', '.join(known)}.")
    raise BackendError(f"The {match[1]} backend cannot be used: {why_missing(match[1])}")
