"""Limits the digits of a JSON number. llguidance allows any number of them, and some models would never stop."""

import re

import numpy as np

# On each side of the point. This fits any 64-bit integer, and any double as Python writes it.
MAX_DIGITS = 24
MAX_EXPONENT_DIGITS = 3
_DIGITS = b"0123456789"
_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*(?P<end>"|\\?\Z)', re.DOTALL)
_TAIL = re.compile(rb"(?P<exponent>[0-9][eE][-+]?)?(?P<digits>[0-9]*)\Z")


class DigitMasks:
    """Knows which tokens of a vocabulary fit into the remaining length of a run of digits."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self._leading = np.array([len(piece) - len(piece.lstrip(_DIGITS)) for piece in pieces])
        self.longest = int(self._leading.max(initial=0))

    def limited(self, mask: bytes, room: int) -> bytes:
        """Remove tokens that start with more than `room` digits from the mask, unless that would leave none."""
        allowed = np.frombuffer(mask, np.uint8).copy()
        too_long = np.packbits(self._leading > room, bitorder="little")
        allowed[: len(too_long)] &= ~too_long
        return allowed.tobytes() if allowed.any() else mask


class NumberWatch:
    """Tracks the run of digits at the end of one JSON text as it is generated."""

    def __init__(self, masks: DigitMasks) -> None:
        self._masks = masks
        self._tail = b""  # the end of the text, or the start of a string that is still open

    def accept(self, token: int) -> None:
        text = self._tail + self._masks.pieces[token]
        if b'"' in text:
            *_, last = _STRINGS.finditer(text)
            text = text[last.end() :] if last["end"] == b'"' else b'"' + last["end"]
        self._tail = text[-(MAX_DIGITS + 3) :]

    def limit(self, mask: bytes) -> bytes:
        tail = self._tail
        if not tail[-1:].isdigit():
            return mask
        found = _TAIL.search(tail)
        assert found
        room = (MAX_EXPONENT_DIGITS if found["exponent"] else MAX_DIGITS) - len(found["digits"])
        return mask if room >= self._masks.longest else self._masks.limited(mask, max(0, room))
