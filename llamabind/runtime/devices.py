"""The devices that the loaded backends offer, and choosing among them."""

import functools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llamabind import checks
from llamabind.capi import _advice, _loader
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError, InvalidInputError
from llamabind.runtime import native

GPU_BACKENDS = _loader.GPU_BACKENDS
why_missing = _advice.why_missing


@dataclass(frozen=True)
class Device:
    """A device that can run a model. `Model(device=...)` takes its `name`. Memory is in bytes."""

    name: str
    backend: str
    memory_total: int
    memory_free: int
    description: str


def cpu() -> Any:
    native.sync_logs()
    return lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)


def _gpus(backends: Sequence[str]) -> dict[str, Any]:
    """Map our name for each GPU to ggml's device. This starts the drivers of those backends."""
    found = {}
    for backend in backends:
        registry = _loader.start_gpu(backend)
        for index in range(lib.ggml_backend_reg_dev_count(registry) if registry else 0):
            if index not in _loader.unsupported_cards(backend):
                found[f"{backend}:{index}"] = lib.ggml_backend_reg_dev_get(registry, index)
    native.sync_logs()
    return found


def all_gpus() -> dict[str, Any]:
    """Every backend's GPUs. A card that CUDA and Vulkan both offer is listed once, as CUDA's."""
    gpus = _gpus(GPU_BACKENDS)
    cuda = [handle for name, handle in gpus.items() if name.startswith("cuda")]
    vulkan = [name for name in gpus if name.startswith("vulkan")]
    if not (cuda and vulkan):  # asking CUDA for a PCI address uses some of the card's memory
        return gpus
    taken = set(map(_pci_address, cuda)) - {""}
    repeated = {name for name in vulkan if _pci_address(gpus[name]) in taken}
    return {name: handle for name, handle in gpus.items() if name not in repeated}


def _pci_address(handle: Any) -> str:
    props = ffi.new("struct ggml_backend_dev_props *")
    # ggml_backend_dev_get_props aborts on a card that CUDA cannot select, so make a guarded call first.
    lib.lb_device_memory(handle, ffi.new("size_t *"), ffi.new("size_t *"))
    if lib.lb_error_status() != lib.LB_OK:
        return ""
    lib.ggml_backend_dev_get_props(handle, props)
    return native.text(props.device_id).lower()


def handles(backend: str) -> dict[str, Any]:
    return {"cpu": cpu()} if backend == "cpu" else _gpus([backend])


def describe(name: str, handle: Any) -> Device:
    """Describe a device. On CUDA, the query itself uses some GPU memory until the process ends."""
    free, total = ffi.new("size_t *"), ffi.new("size_t *")
    if lib.lb_device_memory(handle, free, total) != lib.LB_OK:
        why = native.reason()
        native.refuse_machine_fault(f"use {name}", why)
        raise BackendError(f"Could not use {name}: {why}")
    description = native.text(lib.ggml_backend_dev_description(handle)).strip()
    return Device(name, name.partition(":")[0], total[0], free[0], description)


def devices() -> list[Device]:
    """Every device that this installation can use on this machine. It starts the GPUs' drivers."""
    return [describe(*device) for device in ({"cpu": cpu()} | all_gpus()).items()]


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
    """Validate a device name, and return its backend or "auto"."""
    if not isinstance(device, str):
        raise checks.wrong_type("device", device, "a str")
    if not re.fullmatch(r"auto|(cpu|cuda|vulkan|metal)(:[0-9]{1,4})?", device):
        raise InvalidInputError(
            "device must be auto, cpu, cuda, vulkan or metal, with an optional :index; "
            f"not {checks.show(device)}."
        )
    return device.partition(":")[0]


def select(device: str) -> dict[str, Any]:
    """The GPUs that `device` selects. An empty result means that the model runs on the CPU."""
    backend = check_name(device)
    if device in ("cpu", "cpu:0"):
        return {}
    if backend == "cpu":
        raise BackendError(f"There is no device {device}. The CPU is device='cpu'.")
    if backend == "auto":
        if not (gpus := all_gpus()):
            _warn_of_unused_backends()
        # An integrated GPU would only slow a discrete one down.
        discrete = lib.GGML_BACKEND_DEVICE_TYPE_GPU
        return {n: h for n, h in gpus.items() if lib.ggml_backend_dev_type(h) == discrete} or gpus
    if not (gpus := _gpus([backend])):
        raise BackendError(f"The {backend} backend cannot be used: {why_missing(backend)}")
    if chosen := {name: handle for name, handle in gpus.items() if device in (name, backend)}:
        return chosen
    if reason := _loader.unsupported_cards(backend).get(int(device.partition(":")[2])):
        raise BackendError(f"{device} cannot be used: {reason}")
    raise BackendError(f"There is no device {device}. This machine has: cpu, {', '.join(gpus)}.")
