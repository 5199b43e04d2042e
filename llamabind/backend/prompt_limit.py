"""Finding that a prompt cannot fit, at a cost that depends on the context and not on the prompt."""

from llamabind.backend.stopping import StopFlag
from llamabind.backend.vocab import Vocab

QUICK = 32_768  # characters; a text this short is tokenized whole, so its count is exact
_SLICE = 8192  # characters
_CUT_TOKENS = 8  # more than cutting a text in two can add to its tokens
_USUAL_WIDTH = 5  # characters in a token; a text with fewer for each free cell may well fit


class PromptOverLimitError(Exception):
    """The prompt has more tokens than the limit. Its preparer says so in the request's terms."""


class BoundedTokenizer:
    """Tokenizes the stretches of one prompt, and gives up on a long one that is over `limit`."""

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
        """Count a slice at a time, and only the tokens that the whole text certainly has."""
        for start in range(0, len(text) if len(text) > _USUAL_WIDTH * room else 0, _SLICE):
            self.stop.check()
            room -= len(self._vocab.tokenize(text[start : start + _SLICE], False, parse_special))
            room += _CUT_TOKENS if start else 0
            if room < 0:
                raise PromptOverLimitError
