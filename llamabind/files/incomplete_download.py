"""Find the zeros that an unfinished download leaves in a file of the right size.

Valid models contain zeros too, in biases, new layers, padding rows and sparse matrices. Those zeros line
up with rows and tensors, and a download's do not. So we sample the file, and zeros are damage only if they

- cut a row of dense numbers short, or start one late;
- run through a norm's weights and on into other tensors;
- start inside one of an adapter's matrices, and run on into an A matrix; or
- are all that the file holds.
"""

import bisect
import contextlib
import io
import itertools
import math
import os
import re
from collections.abc import Iterator

from llamabind.errors import ModelLoadError
from llamabind.files.header import Header, Tensor

_SAMPLE = 4096
_LONG_RUN = 16 << 10  # shorter runs of zeros never count as damage
_GAP = 32  # dense weights never have this many consecutive zero bytes
_EVEN_SAMPLES = 256
_MAX_HOLES = 64
_NORM = re.compile(r"(norm|\bln)\w*\.weight$")


def refuse_unfinished(header: Header) -> None:
    """Raise if part of the weights was never written. Takes milliseconds at any size."""
    if not any(tensor.size for tensor in header.tensors):
        return
    with header.path.open("rb", buffering=0) as file:
        tensor = _Search(file, header.tensors).damaged_tensor()
    if tensor:
        raise ModelLoadError(
            f"{header.path} is damaged: it has zeros where the weights of {tensor.name} should be, "
            "as an unfinished download leaves them. Delete it and download it again."
        )


class _Search:
    """Searches one file for zeros where weights should be."""

    def __init__(self, file: io.FileIO, tensors: list[Tensor]) -> None:
        self._file = file
        self._tensors = sorted((t for t in tensors if t.size), key=lambda tensor: tensor.offset)
        self._start = self._tensors[0].offset
        self._end = self._tensors[-1].offset + self._tensors[-1].size

    def damaged_tensor(self) -> Tensor | None:
        if self._end - self._start < _LONG_RUN:
            return None
        blank = {place: self._is_zero(place, _SAMPLE) for place in self._places()}
        if not any(blank.values()):
            return None
        if all(blank.values()) and any(len(tensor.shape) > 1 for tensor in self._tensors):
            return self._tensors[0]
        for left, right in itertools.pairwise(blank):
            if blank[right] and not blank[left]:
                start = self._last_blank(right, towards=left)
                if self._stops_early(start) or self._cuts_adapter(start):
                    return self._tensor_at(start)
            elif blank[left] and not blank[right]:
                end = self._last_blank(left, towards=right) + _SAMPLE
                if self._starts_late(end):
                    return self._tensor_at(end)
        return next(filter(self._is_wiped_norm, self._tensors), None)

    def _places(self) -> list[int]:
        """Where to sample: where the fingerprint does, evenly over the file, and in its holes."""
        step = max(_LONG_RUN, (self._end - self._start) // _EVEN_SAMPLES)
        places = {*range(self._start, self._end, step), *self._holes()}
        for tensor in self._tensors:
            slack = max(0, tensor.size - _SAMPLE)
            places.update(tensor.offset + start for start in (0, slack // 2, slack))
        return sorted({min(place, self._end - _SAMPLE) for place in places})

    def _holes(self) -> Iterator[int]:
        """Ranges that were never written, and the data after each, if the file system reports them."""
        # Windows lacks the constants, and a hole with no data after it is an OSError.
        with contextlib.suppress(AttributeError, OSError):
            place = self._start
            for whence in (os.SEEK_HOLE, os.SEEK_DATA) * _MAX_HOLES:
                place = self._file.seek(place, whence)
                yield place

    def _last_blank(self, blank: int, towards: int) -> int:
        """Bisect between an all-zero sample and a non-zero one, to find where the zeros end."""
        while abs(towards - blank) > 1:
            middle = (blank + towards) // 2
            if self._is_zero(middle, _SAMPLE):
                blank = middle
            else:
                towards = middle
        return blank

    def _stops_early(self, start: int) -> bool:
        """Whether zeros from `start` on take the place of a row's last numbers."""
        tensor = self._tensor_at(start)
        row = _row_size(tensor)
        return (
            (tensor.offset - start) % row >= _GAP
            # A whole row back, since a matrix with padding columns has zeros in every row.
            and start - row >= tensor.offset
            and self._is_dense(start - row, row)
            and self._is_zero(start, _LONG_RUN)
        )

    def _cuts_adapter(self, start: int) -> bool:
        """The rows of LoRA's B matrices are too short to judge, but A is initialized randomly, never to zero."""
        tensor = self._tensor_at(start)
        if ".lora_" not in tensor.name or tensor.offset + tensor.size - start < _GAP:
            return False
        later = (t for t in self._tensors if t.offset > start and t.name.endswith(".lora_a"))
        following = next(later, None)
        return (
            following is not None
            and self._is_zero(start, _LONG_RUN)
            and self._is_zero(following.offset, min(following.size, _SAMPLE))
        )

    def _starts_late(self, end: int) -> bool:
        """Whether zeros up to `end` take the place of a row's first numbers."""
        tensor = self._tensor_at(end)
        row = _row_size(tensor)
        return (
            (end - tensor.offset) % row >= _GAP
            and end + row <= tensor.offset + tensor.size
            and self._is_dense(end, row)
            and self._is_zero(end - _LONG_RUN, _LONG_RUN)
        )

    def _is_wiped_norm(self, tensor: Tensor) -> bool:
        if not _NORM.search(tensor.name) or not self._is_zero(tensor.offset, tensor.size):
            return False
        reach = _LONG_RUN + tensor.size  # past the norm's own bias
        return self._is_zero(tensor.offset - reach, reach) or self._is_zero(
            tensor.offset + tensor.size, reach
        )

    def _tensor_at(self, place: int) -> Tensor:
        index = bisect.bisect_right(self._tensors, place, key=lambda tensor: tensor.offset)
        return self._tensors[index - 1]

    def _is_zero(self, place: int, size: int) -> bool:
        inside = self._start <= place and place + size <= self._end
        return inside and self._read(place, size) == bytes(size)

    def _is_dense(self, place: int, size: int) -> bool:
        return bytes(_GAP) not in self._read(place, size)

    def _read(self, place: int, size: int) -> bytes:
        self._file.seek(place)
        return self._file.read(size)


def _row_size(tensor: Tensor) -> int:
    return tensor.size // math.prod(tensor.shape[1:])
