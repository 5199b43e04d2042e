"""Assembling streamed text. Pure logic: nothing here knows a model."""

import codecs
import re
from collections.abc import Sequence

_HIGH, _LOW = r"\\ud[89ab][0-9a-f]{2}", r"\\ud[c-f][0-9a-f]{2}"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|(?<!{_HIGH}){_LOW}", re.IGNORECASE)


def without_lone_surrogates(json_text: str) -> str:
    """JavaScript writes half of a pair where it cuts a string. That becomes U+FFFD."""
    if not _SURROGATE.search(json_text):
        return json_text
    # Then every backslash that is left begins an escape.
    return _LONE_SURROGATE.sub(r"\\ufffd", json_text.replace("\\\\", "\\u005c"))


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A decoder that holds back a character until the token with its last byte arrives."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopFilter:
    """Passes text on up to the first stop string, holding back what might begin one.

    The stop that is completed first wins, so the result does not depend on how the text is split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = self._behind = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        if self.found is not None:
            return ""
        text = self._held + text
        if hits := [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]:
            end, at, self.found = min(hits)
            self._held, self._behind = "", text[end:]
            return text[:at]
        at = min(partial_start(text, stop) for stop in self._stops)
        self._held = text[at:]
        return text[:at]

    def resume(self) -> str:
        """Go on after the stop that was found. Returns the text that came with it, behind it."""
        self.found = None
        return self._behind

    def flush(self) -> str:
        """What was held back for a stop that never came."""
        held, self._held = self._held, ""
        return held


def partial_start(text: str, stop: str) -> int:
    """Where the text ends in the beginning of `stop`; else its length."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
