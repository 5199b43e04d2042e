"""Splits a text into chunks that fit a token limit."""

import bisect
import re
from collections.abc import Callable

from llamabind.errors import ContextOverflowError

Fits = Callable[[str], bool]
# Where to split, in order of preference: after a paragraph, a sentence, a line or a word.
_BREAKS = [re.compile(p) for p in (r"\n\s*\n\s*", r"[.!?]\s+|[\u3002\uff01\uff1f]", r"\n", r"\s+")]


def split(text: str, fits: Fits, may_repeat: Fits | None) -> list[str]:
    """`may_repeat` says whether the end of one chunk is short enough to repeat in the next."""
    chunks, start, done = [], 0, 0
    while done < len(text):
        end = _end(text, start, fits)
        if end <= done:
            if start == done:
                raise ContextOverflowError(
                    f"The character at index {start} alone has too many tokens. Raise max_tokens."
                )
            start = done  # the overlap left no room for anything new
            continue
        chunks.append(text[start:end])
        start, done = _overlap(text, start, end, may_repeat) if may_repeat else end, end
    return chunks


def _end(text: str, start: int, fits: Fits) -> int:
    """Where to end the chunk that begins at `start`: at the best break in the second half of what fits."""
    length = 256
    while fits(text[start : start + length]):
        if start + length >= len(text):
            return len(text)
        length *= 2
    ends = range(start + 1, start + length + 1)
    limit = start + bisect.bisect_left(ends, True, key=lambda end: not fits(text[start:end]))
    for pattern in _BREAKS:
        found = list(pattern.finditer(text, (start + limit) // 2, limit))
        if found and fits(text[start : found[-1].end()]):  # a shorter text can have more tokens
            return found[-1].end()
    return limit


def _overlap(text: str, start: int, end: int, may_repeat: Fits) -> int:
    """Where the next chunk begins: at the earliest word that keeps the overlap within its limit."""
    places = [found.end() for found in _BREAKS[-1].finditer(text, start + 1, end)]
    if len(places) < 2:  # a script without spaces
        places = list(range(start + 1, end))
    index = bisect.bisect_left(places, True, key=lambda place: may_repeat(text[place:end]))
    return places[index] if index < len(places) else end
