"""Say why a GPU is not in use, and what to install."""

from collections.abc import Collection, Mapping
from pathlib import Path

from llamabind.capi import _loader, _nvidia, _plugins
from llamabind.capi._backends import missing_library

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_OLDEST_CUDA_CARD = (7, 5)  # for CUDA 13, which builds the plug-in


def why_missing(backend: str) -> str:
    """Why a GPU backend offers no device, and what to do about it."""
    _loader.start_gpu(backend)
    attempt = next((a for a in _loader.attempts if a.backend == backend), None)
    if attempt is None:
        build = f"`LLAMABIND_BACKEND={backend} pip install --force-reinstall --no-cache-dir .`"
        if backend not in _plugins.BACKENDS:
            return f"it is not built in. It needs macOS, where {build} builds it."
        return (
            f"it is not built in. Run `{_plugins.install_command(backend)}` with llamabind's index, "
            f"or in its source folder run {build}"
        )
    if attempt.is_refused:
        return str(attempt.problem)
    if backend == "cuda" and not _nvidia.driver():
        return (
            "there is no NVIDIA driver. Install it; in a container, pass the GPU in (--gpus all)."
        )
    if missing := missing_library(attempt.problem or ""):
        is_cuda = backend == "cuda"
        fix = _cuda_libraries(attempt.build) if is_cuda else "the Vulkan loader (libvulkan1)"
        return f"the library {missing} is missing. Install {fix}."
    variable = {"cuda": "CUDA_VISIBLE_DEVICES", "vulkan": "GGML_VK_VISIBLE_DEVICES"}.get(backend)
    advice = (
        f" Check that the GPU's driver is installed and recent, and check {variable}."
        if variable
        else ""
    )
    return f"{attempt.problem or 'it found no device'}.{advice}"


def _cuda_libraries(build: Mapping[str, str]) -> str:
    """How to install the CUDA libraries. Only the major version that built the backend will load."""
    major = build.get("cuda", "").partition(".")[0]
    names = [f"nvidia-{name}" for name in ("cuda-runtime", "cublas")]
    # NVIDIA dropped the suffix with version 13.
    packages = [f"{name}-cu12" if major == "12" else f'"{name}=={major}.*"' for name in names]
    return f"the CUDA {major} Toolkit, or run `pip install {' '.join(packages)}`"


def unused_gpus(backends_in_use: Collection[str]) -> dict[str, str]:
    """Each GPU whose backend is not installed, and the command that installs it.

    Call it after the backends have started. For an installed backend, use `why_missing`.
    """
    if "vulkan" in backends_in_use:  # it supports every vendor's GPUs
        return {}
    wanted = {
        card.name: "cuda" if card.capability >= _OLDEST_CUDA_CARD else "vulkan"
        for index, card in enumerate(_nvidia.cards())
        if "cuda" not in backends_in_use or index in _loader.unsupported_cards("cuda")
    }
    has_nvidia = bool(wanted) or "cuda" in backends_in_use
    for device in sorted(_PCI_DEVICES.glob("*")):
        vendor = _VENDORS.get((device / "vendor").read_text().strip())
        is_display = (device / "class").read_text().startswith("0x03")
        if is_display and vendor and not (vendor == "NVIDIA" and has_nvidia):
            wanted[f"{vendor} GPU at {device.name}"] = "cuda" if vendor == "NVIDIA" else "vulkan"
    installed = {attempt.backend for attempt in _loader.attempts}
    return {
        name: _plugins.install_command(backend)
        for name, backend in wanted.items()
        if backend not in installed
    }
