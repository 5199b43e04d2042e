"""Assembling streamed text. Pure logic: nothing here knows a model."""

import codecs
from collections.abc import Sequence


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A decoder that holds back a character until the token with its last byte arrives."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopFilter:
    """Passes text on up to the first stop string, holding back what might begin one.

    The stop that is completed first wins, so the result does not depend on how the text is split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        if self.found is not None:
            return ""
        text = self._held + text
        if hits := [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]:
            _, at, self.found = min(hits)
            self._held = ""
            return text[:at]
        at = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        """What was held back for a stop that never came."""
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
