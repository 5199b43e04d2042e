"""Telling weights apart by every byte. The fingerprint only samples them."""

import contextlib
import functools
import hashlib
import secrets
import zlib
from collections.abc import Sequence

from llamabind.files.header import Header
from llamabind.files.storage import stamp

_BLOCK = 1 << 20


class Identity:
    """Of a model's files as they were when it was loaded."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._headers = headers
        self._stamps = self._current_stamps()

    def _current_stamps(self) -> list[list[int]]:
        return [stamp(header.path) for header in self._headers]

    def record(self) -> dict[str, object]:
        """To store with what was computed. The first call reads all the weights."""
        return {"files": self._stamps, "digest": self._digest}

    def matches(self, record: dict[str, object]) -> bool:
        """The files that made a record need not be read again."""
        return record["files"] == self._stamps or record["digest"] == self._digest

    @functools.cached_property
    def _digest(self) -> str:
        with contextlib.suppress(OSError):
            digests = sorted(each for header in self._headers for each in _of_tensors(header))
            if self._current_stamps() == self._stamps:
                return hashlib.sha256(b"".join(digests)).hexdigest()
        return secrets.token_hex(32)  # what was loaded can no longer be read


def _of_tensors(header: Header) -> list[bytes]:
    """By each block's CRC, which is several times as quick as its SHA-256."""
    digests = []
    with header.path.open("rb", buffering=0) as file:
        for tensor in header.tensors:
            digest = hashlib.sha256(tensor.name.encode())
            file.seek(tensor.offset)
            for start in range(0, tensor.size, _BLOCK):
                block = file.read(min(_BLOCK, tensor.size - start))
                digest.update(zlib.crc32(block).to_bytes(4, "little"))
            digests.append(digest.digest())
    return digests
