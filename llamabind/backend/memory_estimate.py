"""Measuring the memory that a model and a context would need, without allocating it."""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from llamabind.backend.placement import Placement
from llamabind.backend.settings import CELL_BLOCK, DEFAULT_N_CTX, Settings
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError, ModelLoadError, NativeError
from llamabind.files.header import Header
from llamabind.runtime import native

_IMPOSSIBLE_GRAPH = "its header is wrong"  # how errors from native/graph_check.cpp begin


class MemoryUse(NamedTuple):
    """Bytes on one device."""

    weights: int = 0
    kv_cache: int = 0
    compute: int = 0


def c_paths(headers: Sequence[Header]) -> list[Any]:
    return [ffi.new("char[]", os.fsencode(header.path)) for header in headers]


def default_n_ctx(header: Header) -> int:
    trained = header.key("context_length")
    return (
        min(trained, DEFAULT_N_CTX) if isinstance(trained, int) and trained > 0 else DEFAULT_N_CTX
    )


def measure(headers: Sequence[Header], placement: Placement, params: Any) -> dict[str, MemoryUse]:
    """The bytes of weights, KV cache and compute buffers on each device."""
    paths, packed = c_paths(headers), ffi.new("lb_fields *")
    status = lib.lb_measure(paths, len(paths), placement.params, params, packed)
    if status != lib.LB_OK:
        reason = native.reason()
        native.refuse_machine_fault("plan a context", reason)
        if status != lib.LB_INVALID:
            raise NativeError(f"Could not plan a context: {reason}")
        raise fault_of_file(headers, placement, reason) or InvalidInputError(
            f"Could not plan a context with these options: {reason}"
        )
    places: dict[str, MemoryUse] = {}
    rows = native.fields(packed)
    for device, sizes in zip(rows[::2], rows[1::2], strict=True):
        name = placement.our_name(device)
        pairs = zip(places.get(name, MemoryUse()), struct.unpack("3q", sizes), strict=True)
        places[name] = MemoryUse(*(a + b for a, b in pairs))
    return places


def fault_of_file(
    headers: Sequence[Header], placement: Placement, reason: str
) -> ModelLoadError | None:
    """A `ModelLoadError` if the file is why a context failed, or None if default options would work."""
    if _IMPOSSIBLE_GRAPH not in reason:
        paths, params = c_paths(headers), Settings().params(CELL_BLOCK)
        packed = ffi.new("lb_fields *")
        if lib.lb_measure(paths, len(paths), placement.params, params, packed) != lib.LB_INVALID:
            return None
    return ModelLoadError(
        f"{headers[0].path} cannot be run: {reason}. "
        "The file may be damaged: download or convert it again."
    )
