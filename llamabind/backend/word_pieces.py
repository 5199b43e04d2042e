"""BERT's tokenizer, which we use in place of llama.cpp's.

llama.cpp keeps only the first character of a decomposition, so Korean loses its vowels, and it strips
spacing marks as well as accents, so Indic scripts lose theirs. It also has no limit on a word's length.
"""

import unicodedata
from collections.abc import Mapping
from typing import Any

import regex

MAX_WORD = 100  # characters; a longer one is unknown
_CHINESE = regex.compile(
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    r"\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"  # each of these is a word
_WORD = regex.compile(rf"[{_PUNCTUATION}]|[^ {_PUNCTUATION}]+")
_CONTROL = regex.compile(r"[[\p{Cc}\p{Cf}\p{Co}\ufffd]--[\t\n\r]]", regex.V1)
_OTHER_SPACE = regex.compile(r"[^\S ]")
_ACCENT = regex.compile(r"\p{Mn}")


def lowercased(text: str) -> str:
    """As the tokenizers library does it, for which a final sigma is like any other."""
    return text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()


class WordPieces:
    """WordPiece. A piece that starts a word starts with a space. `unknown` is the fallback unknown token."""

    def __init__(self, metadata: Mapping[str, Any], pieces: dict[str, int], unknown: int) -> None:
        self._pieces = pieces
        self._unknown: int = metadata.get("tokenizer.ggml.unknown_token_id", unknown)
        self._lowercase = lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", True)
        self._strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase)
        self._split_chinese = not metadata.get("llamabind.joins_chinese_chars")

    def normalize(self, text: str) -> str:
        # Without concurrent=False, `regex` gives up the GIL at each match and waits to get it back.
        text = _OTHER_SPACE.sub(" ", _CONTROL.sub("", text, concurrent=False), concurrent=False)
        if self._split_chinese:
            text = _CHINESE.sub(r" \g<0> ", text, concurrent=False)
        if self._strip_accents:
            text = _ACCENT.sub("", unicodedata.normalize("NFD", text), concurrent=False)
        return lowercased(text) if self._lowercase else text

    def tokenize(self, normalized: str) -> list[int]:
        words = _WORD.finditer(normalized, concurrent=False)
        return [token for word in words for token in self._word(word[0])]

    def _word(self, word: str) -> list[int]:
        if len(word) > MAX_WORD:
            return [self._unknown]
        rest, tokens = f" {word}", []
        while rest:
            end = len(rest)
            while end and rest[:end] not in self._pieces:
                end -= 1
            if rest[:end] in ("", " "):
                return [self._unknown]
            tokens.append(self._pieces[rest[:end]])
            rest = rest[end:]
        return tokens
