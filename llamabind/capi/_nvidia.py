"""Ask NVIDIA's driver for its cards, and tell which of them a CUDA build has code for.

On any other card, the first kernel launch aborts the process. These calls take no GPU memory.
"""

import ctypes
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Card(NamedTuple):
    """Versions are (major, minor). `driver` is the newest CUDA that its driver supports."""

    name: str
    capability: tuple[int, int]
    driver: tuple[int, int]


def driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def cards() -> list[Card]:
    """The cards in CUDA's order, or none if the driver does not answer. This starts the driver."""
    cuda = driver()
    count, version, device, major, minor = (ctypes.c_int() for _ in range(5))
    name, to = ctypes.create_string_buffer(256), ctypes.byref
    if cuda is None or not hasattr(cuda, "cuInit"):
        return []
    if cuda.cuInit(0) or cuda.cuDriverGetVersion(to(version)) or cuda.cuDeviceGetCount(to(count)):
        return []
    supported = divmod(version.value // 10, 100)
    found = []
    for index in range(count.value):
        if (
            cuda.cuDeviceGet(to(device), index)
            or cuda.cuDeviceGetName(name, len(name), device)
            or cuda.cuDeviceGetAttribute(to(major), _MAJOR, device)
            or cuda.cuDeviceGetAttribute(to(minor), _MINOR, device)
        ):
            return []
        found.append(
            Card(name.value.decode(errors="replace"), (major.value, minor.value), supported)
        )
    return found


def why_unsupported(card: Card, build: Mapping[str, str]) -> str | None:
    """Why the build cannot run on this card, or None if it can.

    The build's architectures are in CMake's form, such as 89-real, 90 or 120a-virtual.
    """
    listed = build.get("cuda_architectures", "")
    has_ptx = False
    for entry in listed.split(";"):
        if not (match := re.fullmatch(r"([0-9]+)([af]?)(-real|-virtual)?", entry)):
            return None  # such as "all", which names no card
        built, suffix, kind = divmod(int(match[1]), 10), match[2], match[3]
        if built > card.capability or (suffix == "a" and built != card.capability):
            continue
        same_family = built[0] == card.capability[0]
        if kind != "-virtual" and same_family:
            return None
        has_ptx |= kind != "-real" and (same_family or not suffix)
    major, minor = card.capability
    rebuild = (
        "build for this card with `LLAMABIND_BACKEND=cuda pip install --force-reinstall "
        '--no-cache-dir .`, or run `pip install "llamabind[vulkan]"`.'
    )
    if not has_ptx:
        return (
            f"{card.name} has compute capability {major}.{minor}, and this build has code only for "
            f"{listed.replace(';', ', ')}. With a CUDA Toolkit that supports it, {rebuild}"
        )
    if card.driver < tuple(map(int, build["cuda"].split("."))):
        return (
            f"this build has only PTX for {card.name}, which a driver older than CUDA "
            f"{build['cuda']} cannot compile. Update the driver, or {rebuild}"
        )
    return None
