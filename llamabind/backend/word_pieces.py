"""BERT's tokenizer, for text beyond ASCII.

llama.cpp keeps only the first character of a decomposition, so Korean loses its vowels, and it strips
spacing marks as well as accents, so Indic scripts lose theirs.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping

import regex

MAX_WORD = 100  # characters; a longer one is unknown
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
_HAN += r"\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
_ALONE = rf"\p{{P}}!-/:-@\[-`{{-~{_HAN}"  # each of these is a word
_WORD = regex.compile(rf"[{_ALONE}]|[^\s{_ALONE}]+")
_CONTROL = regex.compile(r"(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]")
_ACCENT = regex.compile(r"\p{Mn}")


class WordPieces:
    """`pieces` start with a space where they start a word. `whole` are matched before anything else."""

    def __init__(
        self, pieces: Mapping[str, int], unknown: int, lowercase: bool, strip_accents: bool
    ) -> None:
        self._pieces, self._unknown = pieces, unknown
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def tokenize(self, text: str, whole: Mapping[str, int]) -> Iterator[int]:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        for index, part in enumerate(re.split(f"({longest_first or '(?!)'})", text)):
            if index % 2:
                yield whole[part]
                continue
            for word in _WORD.finditer(self._normalized(part)):
                yield from self._word(word[0])

    def _normalized(self, text: str) -> str:
        text = _CONTROL.sub("", text)
        if self._strip_accents:
            text = _ACCENT.sub("", unicodedata.normalize("NFD", text))
        # A character at a time, so that a final sigma is like any other.
        return "".join(map(str.lower, text)) if self._lowercase else text

    def _word(self, word: str) -> list[int]:
        if len(word) > MAX_WORD:
            return [self._unknown]
        rest, tokens = f" {word}", []
        while rest:
            end = next((n for n in range(len(rest), 0, -1) if rest[:n] in self._pieces), 0)
            if rest[:end] in ("", " "):
                return [self._unknown]
            tokens.append(self._pieces[rest[:end]])
            rest = rest[end:]
        return tokens
