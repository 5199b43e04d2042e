"""Identifies files by all of their bytes, whereas `header.fingerprint` only samples them.

Reading gigabytes is slow, so the cache keeps a large file's digest for as long as the file system
shows that the file is unchanged.
"""

import contextlib
import functools
import hashlib
import json
import secrets
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from llamabind.files.header import Header
from llamabind.files.storage import cache_path, replacing, stamp

_BLOCK = 1 << 20
_LARGE = 4 << 20  # bytes; a smaller file is read every time
_SECOND = 10**9
_YEAR_2001 = 10**9 * _SECOND
# These keys do not change what the network computes from given tokens.
_DESCRIPTIVE = ("general.", "tokenizer.", "llamabind.", "split.", "quantize.")


class Identity:
    """Identifies the content that a GGUF's files had when they were loaded."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._headers = headers
        self._stamps = self._current_stamps()
        self.modified = max(modified for *_, modified, _ in self._stamps)  # in nanoseconds
        shaping = {k: v for k, v in headers[0].metadata.items() if not k.startswith(_DESCRIPTIVE)}
        self.metadata = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()

    def _current_stamps(self) -> list[list[int]]:
        return [stamp(header.path) for header in self._headers]

    def record(self) -> dict[str, object]:
        """A record to store with saved state. The first call may read all the weights."""
        return {"files": self._stamps, "digest": self.digest, "metadata": self.metadata}

    def matches(self, record: object) -> bool:
        """Whether a record was made from exactly these weights and hyperparameters."""
        if not isinstance(record, Mapping):
            return False
        # Only prefix files have a record without this key, and their names cover the metadata.
        if record.get("metadata", self.metadata) != self.metadata:
            return False
        is_same_file = record.get("files") == self._stamps and all(map(_is_reliable, self._stamps))
        return is_same_file or record.get("digest") == self.digest

    @functools.cached_property
    def digest(self) -> str:
        """A digest of every byte of the tensors."""
        with contextlib.suppress(OSError):
            digests = sorted(
                bytes.fromhex(each)
                for header in self._headers
                for each in _cached_digests(
                    header.path, "tensors", functools.partial(_of_tensors, header)
                )
            )
            if self._current_stamps() == self._stamps:
                return hashlib.sha256(b"".join(digests)).hexdigest()
        return secrets.token_hex(32)  # the files changed or vanished, so match nothing


def file_digest(path: Path) -> str:
    """A digest of every byte of a file. Raises `OSError`."""
    return _cached_digests(
        path, "file", lambda file: [_of_range(file, "", 0, path.stat().st_size)]
    )[0]


def _cached_digests(path: Path, kind: str, compute: Callable[[BinaryIO], list[str]]) -> list[str]:
    """Digests of a file, from the cache if the file has not changed since they were computed."""
    began, before = time.time_ns(), stamp(path)
    _, inode, size, modified, changed = before
    facts = [inode, size, modified, changed]  # the device's number can differ at each mount
    record = cache_path("digests", f"{kind}.json", str(path.resolve()))
    can_keep = size >= _LARGE and _is_reliable(before)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if can_keep and (kept := json.loads(record.read_bytes()))["file"] == facts:
            return [bytes.fromhex(each).hex() for each in kept["digests"]]
    with path.open("rb") as file:
        digests = compute(file)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = _SECOND // 50 if changed % _SECOND else 2 * _SECOND
    if can_keep and abs(began - changed) > tick and stamp(path) == before:
        with contextlib.suppress(OSError):  # a read-only cache costs only time
            record.parent.mkdir(parents=True, exist_ok=True)
            with replacing(record) as scratch:
                scratch.write_text(json.dumps({"file": facts, "digests": digests}))
    return digests


def _is_reliable(its_stamp: list[int]) -> bool:
    """A reproducible disk image gives every file the same early ctime, which cannot show a change."""
    return its_stamp[-1] > _YEAR_2001


def _of_tensors(header: Header, file: BinaryIO) -> list[str]:
    return [_of_range(file, tensor.name, tensor.offset, tensor.size) for tensor in header.tensors]


def _of_range(file: BinaryIO, name: str, offset: int, size: int) -> str:
    """Hash the CRC of each block, which is several times faster than hashing the bytes with SHA-256."""
    digest = hashlib.sha256(name.encode())
    file.seek(offset)
    for start in range(0, size, _BLOCK):
        digest.update(zlib.crc32(file.read(min(_BLOCK, size - start))).to_bytes(4, "little"))
    return digest.hexdigest()
