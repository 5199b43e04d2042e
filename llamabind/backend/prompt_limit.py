"""Rejecting a prompt that is too long, in time that depends on the context's size and not the prompt's."""

from llamabind.backend.stopping import StopFlag
from llamabind.backend.vocab import Vocab

QUICK = 32_768  # characters; a text this short is tokenized whole, so its count is exact
_CHUNK = 8192  # characters
_CUT_TOKENS = 8  # an upper bound on the tokens that cutting a text in two can add
_USUAL_WIDTH = 5  # characters per token; a text with fewer per free cell may well fit


class PromptOverLimitError(Exception):
    """The prompt has more tokens than the limit. The caller turns this into the user's error."""


class BoundedTokenizer:
    """Tokenizes the parts of one prompt, and gives up early on a long prompt that is over `limit`."""

    def __init__(self, vocab: Vocab, limit: int | None, stop: StopFlag) -> None:
        self._vocab, self._limit, self.stop = vocab, limit, stop
        self._characters = self._tokens = 0

    def tokenize(self, text: str, parse_special: bool) -> list[int]:
        self.stop.check()
        self._characters += len(text)
        if self._limit is not None and self._characters > QUICK:
            self._refuse_if_over(self._limit - self._tokens, text, parse_special)
        tokens = self._vocab.tokenize(text, False, parse_special, self._tokens > 0)
        self._tokens += len(tokens)
        return tokens

    def _refuse_if_over(self, room: int, text: str, parse_special: bool) -> None:
        """Count a chunk at a time, so that the count is a lower bound for the whole text."""
        for start in range(0, len(text) if len(text) > _USUAL_WIDTH * room else 0, _CHUNK):
            self.stop.check()
            room -= len(self._vocab.tokenize(text[start : start + _CHUNK], False, parse_special))
            room += _CUT_TOKENS if start else 0
            if room < 0:
                raise PromptOverLimitError
