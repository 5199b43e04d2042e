"""Reads GGUF headers, and explains what is wrong with a bad file."""

import hashlib
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamabind.capi._library import ffi, lib
from llamabind.errors import ModelLoadError
from llamabind.runtime import native
from llamabind.runtime.upstream_text import too_new

SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.S)
_MAX_ARRAY = 1024  # longer arrays, such as the vocabulary, are not copied into Python
_SAMPLE = 4096
# Indexed by enum gguf_type.
_C_TYPES = (
    "uint8_t int8_t uint16_t int16_t uint32_t int32_t float int8_t - - uint64_t int64_t double"
)


@dataclass(frozen=True)
class Tensor:
    """A tensor's entry in a file. `size` and `offset` are in bytes."""

    name: str
    type: str
    shape: tuple[int, ...]
    size: int
    offset: int


@dataclass(frozen=True)
class Header:
    """One GGUF file's metadata and table of tensors."""

    path: Path
    metadata: dict[str, Any]
    tensors: list[Tensor]

    def key(self, name: str, default: Any = None) -> Any:
        """Return the metadata value `ARCHITECTURE.name`."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{name}", default)


def shard_names(name: str) -> list[str]:
    """The names of all of a model's shards, given the name of any one."""
    if (match := SHARD.fullmatch(name)) and int(match[3]):
        return [f"{match[1]}-{i + 1:05}-of-{match[3]}.gguf" for i in range(int(match[3]))]
    return [name]


def read_model(path: Path) -> list[Header]:
    """The header of each shard, given any of them."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if not os.path.exists(path):
        raise ModelLoadError(f"{path} does not exist. Check the path.")
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise ModelLoadError(
            f"A shard is missing: {missing[0]} ({len(missing)} of {len(paths)} in all). "
            f"Put every part of the model in {path.parent}."
        )
    headers = [read_header(shard) for shard in paths]
    if (count := headers[0].metadata.get("split.count") or 1) != len(paths):
        raise ModelLoadError(
            f"Shards are missing or misnamed: {path.name} is one of {count}. "
            "Keep their names in the form NAME-00001-of-00002.gguf."
        )
    return headers


def read_header(path: Path) -> Header:
    size = _check_start(path)
    native.sync_logs()
    gguf = lib.lb_gguf_open(os.fsencode(path))
    if not gguf:
        if advice := too_new(reason := native.reason()):
            raise ModelLoadError(f"Could not read {path}: {advice}")
        raise ModelLoadError(
            f"{path} is truncated or damaged ({reason}). Download or convert it again."
        )
    try:
        pairs = (
            (lib.gguf_get_key(gguf, i), _value(gguf, i)) for i in range(lib.gguf_get_n_kv(gguf))
        )
        metadata = {native.text(key): value for key, value in pairs if value is not None}
        rows = native.fields(lib.lb_gguf_tensors(gguf))
    finally:
        lib.gguf_free(gguf)
    tensors = []
    for name, row in zip(rows[::2], rows[1::2], strict=True):
        kind, offset, length, *shape = struct.unpack("7q", row)
        while len(shape) > 1 and shape[-1] == 1:
            shape.pop()
        kind = native.text(lib.ggml_type_name(kind)).upper()
        tensors.append(Tensor(name.decode(errors="replace"), kind, tuple(shape), length, offset))
    if (needed := max((t.offset + t.size for t in tensors), default=0)) > size:
        raise ModelLoadError(
            f"{path} is truncated: it has {size:,} bytes of {needed:,}. Download it again."
        )
    return Header(path, metadata, tensors)


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raise if a file's first bytes show that a download left something else in its place."""
    if not start:
        raise ModelLoadError(f"{path} is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelLoadError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def _check_start(path: Path) -> int:
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {error}.") from None
    refuse_placeholder(path, start)
    if not any(start):
        raise ModelLoadError(
            f"{path} is damaged: it starts with zeros, as an unfinished download does. "
            "Delete it and download it again."
        )
    if not b"GGUF".startswith(start[:4]):
        raise ModelLoadError(
            f"{path} is not a GGUF file: it starts with {start[:8]!r}. "
            "For safetensors, give the model's folder."
        )
    return path.stat().st_size


def _value(gguf: Any, key: int) -> Any:
    kind = lib.gguf_get_kv_type(gguf, key)
    if kind == lib.GGUF_TYPE_STRING:
        return native.text(lib.gguf_get_val_str(gguf, key))
    if kind != lib.GGUF_TYPE_ARRAY:
        return _numbers(kind, lib.gguf_get_val_data(gguf, key), 1)[0]
    kind, count = lib.gguf_get_arr_type(gguf, key), lib.gguf_get_arr_n(gguf, key)
    if count > _MAX_ARRAY:
        return None
    if kind == lib.GGUF_TYPE_STRING:
        return tuple(native.text(lib.gguf_get_arr_str(gguf, key, i)) for i in range(count))
    return _numbers(kind, lib.gguf_get_arr_data(gguf, key), count) if count else ()


def _numbers(kind: int, data: Any, count: int) -> tuple[Any, ...]:
    values = ffi.unpack(ffi.cast(f"{_C_TYPES.split()[kind]} *", data), count)
    return tuple(map(bool, values) if kind == lib.GGUF_TYPE_BOOL else values)


def fingerprint(headers: Sequence[Header]) -> str:
    """Identify weights in milliseconds, by each tensor's name, type, shape and three samples.

    Saved state stores this value, so the way it is computed must never change.
    """
    digests = []
    for header in headers:
        with header.path.open("rb", buffering=0) as file:
            for tensor in header.tensors:
                digest = hashlib.sha256(f"{tensor.name} {tensor.type} {tensor.shape}".encode())
                slack = max(0, tensor.size - _SAMPLE)
                for start in (0, slack // 2, slack):
                    file.seek(tensor.offset + start)
                    digest.update(file.read(min(_SAMPLE, tensor.size)))
                digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
