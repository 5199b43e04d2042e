"""Making a JSON number end. llguidance allows any number of digits, and some models would write them."""

import re

import numpy as np

MAX_DIGITS = 24  # before or after the point: any 64-bit integer, and any double as Python writes it
MAX_EXPONENT_DIGITS = 3
_DIGITS = b"0123456789"
_STRINGS = re.compile(rb'"(?:[^"\\]|\\.)*(?P<end>"|\\?\Z)', re.DOTALL)
_TAIL = re.compile(rb"(?P<exponent>[0-9][eE][-+]?)?(?P<digits>[0-9]*)\Z")


class DigitMasks:
    """For a vocabulary: which tokens fit into what is left of a run of digits."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self._leading = np.array([len(piece) - len(piece.lstrip(_DIGITS)) for piece in pieces])
        self.longest = int(self._leading.max(initial=0))

    def limited(self, mask: bytes, room: int) -> bytes:
        """The mask without tokens of more digits, unless only those may come."""
        allowed = np.frombuffer(mask, np.uint8).copy()
        too_long = np.packbits(self._leading > room, bitorder="little")
        allowed[: len(too_long)] &= ~too_long
        return allowed.tobytes() if allowed.any() else mask


class NumberWatch:
    """Follows one JSON text, for the digits at its end."""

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
