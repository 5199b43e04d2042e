"""Decoding streamed text, and finding stop strings in it. Nothing here depends on a model."""

import codecs
import re
from collections.abc import Sequence

_HIGH, _LOW = r"\\ud[89ab][0-9a-f]{2}", r"\\ud[c-f][0-9a-f]{2}"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|(?<!{_HIGH}){_LOW}", re.IGNORECASE)


def without_lone_surrogates(json_text: str) -> str:
    """Replace unpaired surrogate escapes with U+FFFD. JavaScript writes them when it cuts a string."""
    if not _SURROGATE.search(json_text):
        return json_text
    # With escaped backslashes rewritten, every remaining backslash begins an escape.
    return _LONE_SURROGATE.sub(r"\\ufffd", json_text.replace("\\\\", "\\u005c"))


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A decoder that holds back a character until the token with its last byte arrives."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopFilter:
    """Passes text through up to the first stop string, and holds back text that might begin one.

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
        """Continue after the stop string that was found. Returns the text that followed it."""
        self.found = None
        return self._behind

    def flush(self) -> str:
        """Return the text that was held back because it might have begun a stop string."""
        held, self._held = self._held, ""
        return held


def partial_start(text: str, stop: str) -> int:
    """The index at which `text` ends with a prefix of `stop`, or its length if it does not."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
