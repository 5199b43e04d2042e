"""What `Model.detokenizer` returns."""

import functools

from llamabind import checks
from llamabind.backend.vocab import Vocab
from llamabind.runtime.lifetime import Lifetime
from llamabind.text import utf8_decoder


class Detokenizer:
    """Turns tokens into text one at a time. Each continues the text, so its leading space is kept."""

    def __init__(self, life: Lifetime, vocab: Vocab, special: bool) -> None:
        self._life, self._vocab, self._special = life, vocab, checks.flag("special", special)
        self._decoder = utf8_decoder()

    def push(self, token: int) -> str:
        """Add `token`, and return the characters that it completes."""
        token = checks.integer("token", token, 0, self._vocab.size - 1)
        piece = self._life.run(functools.partial(self._vocab.piece, token, self._special))
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """Call this at the end. It returns U+FFFD if a character was left unfinished, or else an empty string."""
        return self._decoder.decode(b"", True)
