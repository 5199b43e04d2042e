"""Finding the tokens that were added to a vocabulary, as the tokenizers library does."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import regex

_WORD_CHARACTER = regex.compile(r"\w")  # with marks, which `re` leaves out


@dataclass(frozen=True)
class AddedToken:
    """A token that is found by its text, before the rest is split into words."""

    id: int
    content: str
    normalized: bool = False  # it is looked for in the normalized text
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class AddedTokens:
    """Splits a text into the ids of added tokens and the normalized text between them."""

    def __init__(self, tokens: Iterable[AddedToken], normalize: Callable[[str], str]) -> None:
        listed, self._normalize = list(tokens), normalize
        self._raw = _Finder({t.content: t for t in listed if not t.normalized})
        self._normalized = _Finder({normalize(t.content): t for t in listed if t.normalized})

    def split(self, text: str) -> Iterator[int | str]:
        for part in self._raw.split(text):
            if isinstance(part, int):
                yield part
            else:
                yield from self._normalized.split(self._normalize(part))


class _Finder:
    """Matches the leftmost token, and the longest one if several start there."""

    def __init__(self, tokens: dict[str, AddedToken]) -> None:
        self._tokens = tokens
        longest_first = sorted(filter(None, tokens), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")

    def split(self, text: str) -> Iterator[int | str]:
        done, strips_next = 0, False
        for match in self._pattern.finditer(text):
            token, (start, end) = self._tokens[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token.single_word and _WORD_CHARACTER.search(neighbours):
                continue
            before = text[done:start].lstrip() if strips_next else text[done:start]
            if before := before.rstrip() if token.lstrip else before:
                yield before
            yield token.id
            done, strips_next = end, token.rstrip
        if rest := text[done:].lstrip() if strips_next else text[done:]:
            yield rest
