"""The file that `Context.save` writes. docs/formats.md describes it.

The tokens are always stored. The stored KV cache is used only with the same weights, llama.cpp version
and settings that wrote it. Any other reader evaluates the tokens again.
"""

import contextlib
import hashlib
import json
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend.weights import Weights
from llamabind.capi import _loader
from llamabind.errors import InvalidInputError
from llamabind.files.storage import replacing

MAGIC = b"LBSTATE\0"
VERSION = 1
MAX_HEADER_BYTES = 256 << 20
_PRELUDE = struct.Struct("<8sIQ")  # magic, version, header size
_DIGEST = 32

Blob = NDArray[np.uint8]


class SavedState(NamedTuple):
    """A saved file that has passed its checks."""

    header: dict[str, Any]
    sequences: list[list[int]]
    blobs: list[Blob]  # views of the file's bytes
    current: bool  # whether the blobs are valid for these weights, this build and these settings


def engine(settings: object) -> str:
    """Identify the llama.cpp version and the settings. Blobs are reused only if this matches."""
    build = _loader.build_info()
    return json.dumps([build.get("source") or build["pin"], settings])


def write(
    path: Path,
    weights: Weights,
    settings: object,
    header: dict[str, Any],
    blobs: Sequence[Callable[[], Blob]],
) -> None:
    """Write the file, making one blob at a time to bound memory. It holds prompts, so it is private."""
    origin = {"model": weights.fingerprint, "weights": weights.identity.record()}
    text = json.dumps({**origin, "engine": engine(settings), **header}).encode()
    digest = hashlib.sha256()
    try:
        with replacing(path, 0o600) as scratch, scratch.open("wb") as file:

            def put(data: Any) -> None:
                digest.update(data)
                file.write(data)

            put(_PRELUDE.pack(MAGIC, VERSION, len(text)) + text)
            for make in blobs:
                put(struct.pack("<Q", len(blob := make())))
                put(blob)
            file.write(digest.digest())
    except OSError as error:
        raise InvalidInputError(
            f"Could not write {path}: {error}. Check the folder and the free disk space."
        ) from error


def read(path: Path, weights: Weights, settings: object, kind: str) -> SavedState:
    header, blobs = _parse(path)
    if header.get("model") != weights.fingerprint:
        raise InvalidInputError(f"{path} was saved from another model. Load it with that model.")
    if header.get("kind") != kind:
        raise InvalidInputError(f"{path} holds a saved {header.get('kind')}, not a saved {kind}.")
    listed = checks.items(f"The sequences in {path}", header.get("sequences"), "token lists")
    sequences = [checks.items("A saved sequence", tokens, "token ids") for tokens in listed]
    for tokens in sequences:  # in an engine's saved cache, negative numbers stand for images
        checks.tokens(
            [t for t in tokens if not (kind != "context" and type(t) is int and t < 0)],
            weights.vocab.size,
        )
    current = (
        header.get("engine") == engine(settings)
        and len(blobs) >= len(sequences)
        and belongs_to(weights, path, header)
    )
    return SavedState(header, sequences, blobs, current)


def belongs_to(weights: Weights, path: Path, header: dict[str, Any]) -> bool:
    """Whether a file with this model's fingerprint was computed from exactly these weights."""
    if header.get("kind") == "prefix" and "weights" not in header:
        # The oldest saved prefixes have no digest, so trust them only if the model file is older.
        with contextlib.suppress(OSError):
            return weights.identity.modified <= path.stat().st_mtime_ns
    return weights.identity.matches(header.get("weights"))


def peek(path: Path) -> dict[str, Any]:
    """Read only the header, without verifying the checksum. Raises `ValueError` or `OSError`."""
    try:
        with path.open("rb") as file:
            magic, version, size = _PRELUDE.unpack(file.read(_PRELUDE.size))
            if (magic, version) != (MAGIC, VERSION) or size > MAX_HEADER_BYTES:
                raise ValueError("it is not saved state of this version")
            return dict(json.loads(file.read(size)))
    except (TypeError, RecursionError, struct.error) as error:
        raise ValueError(str(error)) from None


def _parse(path: Path) -> tuple[dict[str, Any], list[Blob]]:
    damaged = InvalidInputError(f"{path} is truncated or damaged. Save it again.")
    try:
        if not path.is_file():
            raise OSError("there is no such file")
        if path.stat().st_size < _PRELUDE.size + _DIGEST:
            raise damaged
        with path.open("rb") as file:
            magic, version, size = _PRELUDE.unpack(file.read(_PRELUDE.size))
            # Not mmap, because a read would crash the process if another program overwrote the file.
            # Not np.fromfile either, because it can turn Ctrl-C into a TypeError.
            data = np.empty(file.seek(0, os.SEEK_END) if magic == MAGIC else 0, np.uint8)
            file.seek(0)
            data = data[: file.readinto(data.data)]
    except struct.error:
        raise damaged from None
    except OSError as error:
        raise InvalidInputError(f"Could not read {path}: {error}.") from error
    if magic != MAGIC:
        raise InvalidInputError(f"{path} is not state that llamabind saved.")
    if version > VERSION:
        raise InvalidInputError(
            f"{path} has format version {version}. Upgrade llamabind to read it."
        )
    body = data[:-_DIGEST]
    if size > MAX_HEADER_BYTES or hashlib.sha256(body.data).digest() != data[-_DIGEST:].tobytes():
        raise damaged
    try:
        offset = _PRELUDE.size + size
        header = dict(json.loads(body[_PRELUDE.size : offset].tobytes()))
        blobs: list[Blob] = []
        while offset < len(body) and len(blobs) < 1 << 16:
            start = offset + 8
            offset = start + struct.unpack_from("<Q", body.data, offset)[0]
            blobs.append(body[start:offset])
    except (ValueError, TypeError, RecursionError, struct.error):
        raise damaged from None
    if offset != len(body):
        raise damaged
    return header, blobs
