"""The spaces that a Metaspace step adds, for a SentencePiece vocabulary.

llama.cpp adds a space at the start of a text and after every special token. transformers adds none
where there already is one, and with the scheme "first" it adds none after a special token.
"""

import re
from collections.abc import Callable, Mapping

# This character is in no vocabulary. It absorbs the space that llama.cpp adds, and merges with nothing.
_SHIELD = "\U0010fffd"


class Metaspace:
    """`specials` has the tokens that are matched by their text, for each value of `parse_special`."""

    def __init__(
        self,
        scheme: str,
        specials: Mapping[bool, Mapping[str, int]],
        tokenize_plain: Callable[[str], list[int]],
    ) -> None:
        self._always, self._specials, self._plain = scheme == "always", specials, tokenize_plain
        self._shield_length = len(tokenize_plain(_SHIELD))
        self._patterns = {
            parse: re.compile(
                f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})"
            )
            for parse, texts in specials.items()
        }

    def tokenize(self, text: str, parse_special: bool, continues: bool) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._patterns[parse_special].split(text)):
            if index % 2:
                tokens.append(self._specials[parse_special][part])
            elif part:
                is_first = index == 0 and not continues
                space = " " if (self._always or is_first) and part[0] not in " ▁" else ""
                tokens += self._plain(_SHIELD + space + part)[self._shield_length :]
        return tokens
